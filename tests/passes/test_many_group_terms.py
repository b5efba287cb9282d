"""Models with many group terms, or with many coefficients in one."""

import numpy as np
import pytest
from families.stan_density import assert_stan_density_matches

import frmstan as fs


def build_crossed_model(term_count, effects="1"):
    rng = np.random.default_rng(0)
    data = {f"g{index}": rng.integers(0, 5, 300) for index in range(term_count)}
    data |= {"y": rng.poisson(5, 300), "x": rng.normal(size=300)}
    return fs.Model("y ~ x + " + " + ".join(f"({effects} | g{index})" for index in range(term_count)), data, "poisson")


def test_program_with_crossed_terms_grows_linearly():
    length_at_10, length_at_20 = (len(build_crossed_model(term_count).stancode()) for term_count in (10, 20))
    assert length_at_20 < 2.1 * length_at_10


def test_summed_means_of_crossed_terms_preserve_density():
    model = build_crossed_model(7, "1 + x")  # the first four terms are jointly centered
    assert "cumulative_mean" in model.stancode()
    assert_stan_density_matches(model)


@pytest.mark.parametrize("term", ["(0 + id | g)", "(id || g)", "diag(0 + id | g)"])
def test_group_term_above_coefficient_limit_raises(term):
    data = {"id": [f"i{index}" for index in range(1001)], "g": np.arange(1001) % 10, "y": np.arange(1001.0)}
    with pytest.raises(fs.FrmstanError, match="1,001 coefficients, and the limit is 1,000"):
        fs.Model(f"y ~ {term}", data)
