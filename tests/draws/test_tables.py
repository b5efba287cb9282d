"""Draws as arrays and tables."""

import numpy as np
import pandas as pd
from support.synthetic_draws import make_synthetic_draws


def test_variables_follow_brms_order(post):
    names = post.variables
    assert names[:9] == [
        *("b_Intercept", "b_Days", "sd_Subject__Intercept", "sd_Subject__Days", "cor_Subject__Intercept__Days"),
        *("sigma", "Intercept", "r_Subject[308,Intercept]", "r_Subject[309,Intercept]"),
    ]
    assert names[-2:] == ["lprior", "lp__"]
    assert list(post.as_draws().columns) == names


def test_draws_accessors_keep_chain_and_draw_axes(sleep):
    input_draws = make_synthetic_draws(sleep, 3, 5)
    post, variables = sleep.from_draws(input_draws), ["r_Subject[330,Days]", "sigma", "r_Subject[309,Intercept]"]
    pd.testing.assert_frame_equal(post.as_draws(variables), input_draws[variables])
    np.testing.assert_array_equal(post.as_matrix(variables), input_draws[variables])
    np.testing.assert_array_equal(post.as_array(variables)[:, 2], input_draws.loc[2, variables])
    np.testing.assert_array_equal(post.as_mcmc(variables)[1], input_draws.loc[1, variables])
    assert post.as_mcmc(combine_chains=True).shape == (15, len(post.variables))
    np.testing.assert_array_equal(post.ranef(summary=False)["Subject"][:, 3, 1], input_draws["r_Subject[330,Days]"])
    assert post.as_draws("r_Subject").shape == (15, 36)
    assert list(post.as_draws("^sd_", regex=True)) == ["sd_Subject__Intercept", "sd_Subject__Days"]


def test_draws_accessors_return_independent_copies(sleep):
    input_draws = make_synthetic_draws(sleep, 1, 5)
    post = sleep.from_draws(input_draws)
    expected = post.as_draws()
    input_draws.iloc[:] = 0.5
    for array in (post.as_matrix(), post.log_prior(), post.ranef(summary=False)["Subject"]):
        array[:] = 0
    pd.testing.assert_frame_equal(post.as_draws(), expected)
