"""Simulation-based calibration accepts a correct posterior and rejects an incorrect one."""

import numpy as np
import pandas as pd
import pytest

import frmstan as fs

DATA = pd.DataFrame({"y": np.arange(1.0, 9.0), "w": 2.0})
SAMPLER_ARGUMENTS = {"chains": 1, "draws": 200, "progress": False, "seed": 1}
pytestmark = pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")


@pytest.mark.slow
def test_calibrate_correct_posterior_passes_and_plots():
    result = fs.Model("y ~ 1", DATA).calibrate(30, **SAMPLER_ARGUMENTS)
    assert result.ok and list(result.ranks) == ["b_Intercept", "sigma", "log_lik"] and len(result.ranks) == 30
    assert "consistent with uniformity" in repr(result)
    assert [len(result.plot(kind).axes) for kind in ("hist", "ecdf")] == [3, 3]


def test_calibrate_posterior_ignoring_data_fails_on_log_lik(monkeypatch):
    model = fs.Model("y ~ 1", DATA)
    prior_draws = model.update(sample_prior="only").sample(chains=1, draws=200, seed=1, progress=False).as_draws()
    original_sample = fs.Model.sample

    def sample_ignoring_data(self, *arguments, **options):
        is_prior_only = self.specification.sample_prior == "only"
        return original_sample(self, *arguments, **options) if is_prior_only else self.from_draws(prior_draws)

    sample_ignoring_data.__wrapped__ = original_sample
    monkeypatch.setattr(fs.Model, "sample", sample_ignoring_data)
    result = model.calibrate(30, **SAMPLER_ARGUMENTS)
    assert not result.ok and result.table.p_holm["log_lik"] < 1e-4 and "'log_lik' are not uniform" in repr(result)


def test_refitted_to_new_data_keeps_default_priors():
    model = fs.Model("y ~ 1", DATA)
    rescaled_data = DATA.assign(y=DATA.y * 100)
    assert model.refitted_to(rescaled_data).prior_summary().equals(model.prior_summary())
    assert not model.update(data=rescaled_data).prior_summary().equals(model.prior_summary())


@pytest.mark.parametrize(
    ("formula", "family", "arguments", "message"),
    [
        ("y ~ 0 + w", None, {}, "are flat"),
        ("y | weights(w) ~ 1", None, {}, "weighted"),
        ("y ~ 1; sigma = 0.5", "shifted_lognormal", {}, "depends on the response"),
        ("y ~ 1", None, {"draws": 50}, "99 draws"),
        ("y ~ 1", None, {"iter": 50}, "no argument 'iter'"),
        ("y ~ 1", None, {"variable": "sigm"}, "Did you mean 'sigma'"),
    ],
)
def test_calibrate_invalid_input_raises(formula, family, arguments, message):
    with pytest.raises(fs.FrmstanError, match=message):
        fs.Model(formula, DATA, family).calibrate(2, **SAMPLER_ARGUMENTS | arguments)
