"""Validation and normalization of sampler options."""

import numpy as np
import pytest

from frmstan.engines import SamplerOptions
from frmstan.errors import FrmstanError

INVALID_VALUES = {
    "chains": [0, -1, 2.0, True, "4", None],
    "draws": [0, 2**31, np.True_],
    "warmup": [-5, 1.5],
    "seed": [-1, 2**32, 1.0, False],
    "cores": [0, True],
    "adapt_delta": [0, 1, 2, np.nan, "0.9", True],
    "max_treedepth": [0, 31],
    "thin": [0, 2**30],
    "init": ["zero", -1, np.inf, True, [], [{}], [1, 2, 3, 4]],
    "progress": [1, None],
}


@pytest.mark.parametrize(
    ("name", "value"), [(name, value) for name, values in INVALID_VALUES.items() for value in values]
)
def test_sampler_options_invalid_value_raises_with_option_name(name, value):
    with pytest.raises(FrmstanError, match=name):
        SamplerOptions(**{name: value})


@pytest.mark.parametrize("value", [np.nan, "1", [[1], [1, 2]], None])
def test_sampler_options_invalid_initial_value_raises_with_parameter_name(value):
    with pytest.raises(FrmstanError, match="'mu'"):
        SamplerOptions(init={"mu": value})


def test_sampler_options_numpy_scalars_convert_to_builtin_types():
    options = SamplerOptions(chains=np.int8(2), draws=np.int16(30000), thin=np.int16(2), init=np.int64(0))
    assert (options.iterations_per_chain, options.init_radius, type(options.chains)) == (61000, 0.0, int)


def test_sampler_options_without_seed_draws_random_integer():
    seeds = {SamplerOptions().seed for _ in range(3)}
    assert len(seeds) > 1 and all(isinstance(seed, int) for seed in seeds)
