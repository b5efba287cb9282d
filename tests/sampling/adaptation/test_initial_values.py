"""Initial values supplied by the user."""

import numpy as np
import pandas as pd
import pytest

import frmstan as fs


@pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")
def test_init_with_brms_names_sets_initial_point_of_each_chain():
    data = pd.DataFrame({"y": np.repeat([-20.0, 20.0], 10), "g": np.arange(20) % 2, "x": np.arange(20) % 5})
    prior = "prior(normal(0, 0.1), class = sd) + prior(normal(0, 0.1), class = b)"
    model = fs.Model("y ~ x + I(x^2) + (1 | g); sigma = 1; nu = 2", data, "student", prior)
    init = [{"b_Intercept": 20}, {"Intercept": -20, "r_g[0,Intercept]": 0}]
    draws = model.sample(chains=2, draws=50, init=init, seed=1, progress=False).as_draws()
    np.testing.assert_allclose(draws["Intercept"].groupby("chain").mean(), [20, -20], atol=1)
