"""A posterior that is improper because some rows are fitted exactly raises an error before sampling."""

import numpy as np
import pandas as pd
import pytest

import frmstan as fs
from frmstan.sampling.exact_fit import reject_exact_fits

RNG = np.random.default_rng(0)
SCORES = 50 + 8 * RNG.normal(size=(30, 3)).cumsum(axis=1)
TRIAL = pd.DataFrame(
    {
        "y": SCORES.ravel(),
        "baseline": SCORES[:, 0].repeat(3),
        "visit": ["v0", "v1", "v2"] * 30,
        "id": np.arange(30).repeat(3),
    }
)


@pytest.mark.parametrize("term", ["", "+ unstr(visit, id)"])
def test_sample_with_baseline_as_predictor_and_response_raises(term):
    model = fs.Model(f"y ~ baseline + visit {term}; sigma ~ 0 + visit", TRIAL)
    with pytest.raises(fs.FrmstanError, match="improper: the predictors fit 'y' exactly in 30 rows"):
        model.sample(progress=False)


@pytest.mark.parametrize(
    ("data", "prior"),
    [
        (TRIAL[TRIAL["visit"] != "v0"], None),
        (TRIAL.assign(y=TRIAL["y"] + 1e-6 * RNG.normal(size=90)), None),
        (TRIAL, fs.set_prior("normal(2, 1)", "b", dpar="sigma")),
    ],
)
def test_reject_exact_fits_with_proper_posterior_returns(data, prior):
    assert reject_exact_fits(fs.Model("y ~ baseline + visit; sigma ~ 0 + visit", data, prior=prior).ir) is None
