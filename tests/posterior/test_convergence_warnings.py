"""A summary warns of chains that have not converged."""

import numpy as np
import pandas as pd
import pytest
from scipy import signal

import frmstan as fs


def make_posterior(slope_chains, prior=None):
    rng = np.random.default_rng(0)
    model = fs.Model("y ~ 0 + x + z", dict(zip("xyz", rng.normal(size=(3, 10)), strict=True)), prior=prior)
    index = pd.MultiIndex.from_product([range(4), range(1000)], names=["chain", "draw"])
    columns = {"b_x": slope_chains.ravel(), "b_z": rng.normal(size=4000), "sigma": rng.lognormal(size=4000)}
    return model.from_draws(pd.DataFrame(columns, index))


def test_summary_with_rhat_just_above_limit_warns():
    chains = np.random.default_rng(1).normal(size=(4, 1000)) + np.array([[0.4], [0], [0], [0]])
    posterior = make_posterior(chains)
    assert 1.01 < posterior.rhat("b_x").item() < 1.03
    with pytest.warns(fs.FrmstanWarning) as records:
        assert "Warning: The chains have not converged" in str(posterior.summary())
    assert "R-hat is above 1.01 for 'b_x'" in str(records[0].message)


def test_summary_with_constant_draws_warns_unless_prior_fixes_them():
    with pytest.warns(fs.FrmstanWarning, match="R-hat is undefined for 'b_x'"):
        make_posterior(np.ones((4, 1000))).summary()
    fixed = make_posterior(np.ones((4, 1000)), "prior(constant(1), coef = x)")
    assert fixed.summary().warnings == () and fixed.diagnose().ok


def test_summary_with_low_bfmi_warns():
    rng = np.random.default_rng(0)
    posterior = make_posterior(rng.normal(size=(4, 1000)))
    posterior.draws.stats["energy__"] = signal.lfilter([1], [1, -0.95], rng.normal(size=(4, 1500)))[:, 500:]
    with pytest.warns(fs.FrmstanWarning, match="E-BFMI"):
        assert "E-BFMI" in str(posterior.summary())
