"""The length of the adaptive warm-up."""

import numpy as np
import pytest

import frmstan as fs


def test_warmup_of_simple_posterior_is_short_unless_length_is_given(sleepstudy_model):
    settings = {"draws": 200, "seed": 1, "progress": False}
    assert sleepstudy_model.sample(**settings).provenance["warmup_iterations"] < 250
    assert sleepstudy_model.sample(**settings, warmup=300).provenance["warmup_iterations"] == 300


@pytest.mark.filterwarnings("ignore:The chains have not converged")
@pytest.mark.slow
def test_warmup_with_well_identified_latent_residuals_is_short():
    rng = np.random.default_rng(0)
    data = {"t": np.tile(np.arange(5), 120), "g": np.repeat(np.arange(120), 5)}
    data["y"] = rng.poisson(np.exp(1 + 0.6 * rng.standard_normal(600)))
    model = fs.Model("y ~ ar(t, g, cov = TRUE)", data, "poisson")
    for seed in (1, 2):
        posterior = model.sample(chains=2, draws=100, seed=seed, backend="stanli", progress=False)
        assert posterior.provenance["warmup_iterations"] < 600
        assert posterior.as_draws()["sderr"].mean() == pytest.approx(0.6, abs=0.1)
