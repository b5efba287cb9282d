"""Import of draws that another program produced."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats
from support.synthetic_draws import make_synthetic_draws, make_synthetic_posterior

import frmstan as fs


def test_from_draws_reads_chains_from_index_or_columns(sleep):
    input_draws = make_synthetic_draws(sleep, 3, 5)
    expected = sleep.from_draws(input_draws).as_draws()
    r_style_draws = input_draws.reset_index().rename(columns={"chain": ".chain", "draw": ".iteration"})
    interleaved_draws = r_style_draws.sort_values(".iteration", ascending=False, kind="stable")
    for table in (
        r_style_draws,
        interleaved_draws,
        input_draws.swaplevel().sort_index(),
        pl.from_pandas(r_style_draws),
        dict(r_style_draws),
    ):
        pd.testing.assert_frame_equal(sleep.from_draws(table).as_draws(), expected)
    assert sleep.from_draws(input_draws.reset_index(drop=True)).nchains == 1
    with pytest.warns(fs.FrmstanWarning, match="unequal lengths"):
        assert list(sleep.from_draws(input_draws.iloc[[9, 0, 1]]).as_draws()["sigma"]) == list(
            input_draws["sigma"].iloc[[9, 0, 1]]
        )


def test_from_draws_with_either_intercept_derives_the_other(sleep):
    complete_draws = make_synthetic_posterior(sleep).as_draws()
    np.testing.assert_allclose(
        complete_draws["Intercept"], complete_draws["b_Intercept"] + 4.5 * complete_draws["b_Days"]
    )
    for frame in (complete_draws.drop(columns="b_Intercept"), complete_draws.assign(Intercept=0.0, note="ignored")):
        pd.testing.assert_frame_equal(sleep.from_draws(frame).as_draws(), complete_draws)


def test_from_draws_with_constant_coefficient_computes_log_prior():
    priors = "prior(normal(0, 2), class = b) + prior(constant(1), class = b, coef = period2) + flat"
    model = fs.Model("incidence ~ period + size", fs.load_dataset("cbpp"), "poisson", priors)
    draws = make_synthetic_draws(model).assign(b_period2=1.0)
    expected = stats.norm(0, 2).logpdf(draws[["b_period3", "b_period4", "b_size"]]).sum(axis=1)
    np.testing.assert_allclose(model.from_draws(draws).log_prior(), expected)


@pytest.mark.parametrize(
    ("modify_draws", "message"),
    [
        (lambda draws: draws.rename(columns={"b_Days": "b_days"}), "lack 'b_Days'.*Did you mean 'b_days'"),
        (lambda draws: draws.drop(columns="b_Intercept"), "lack 'b_Intercept'"),
        (lambda draws: draws.drop(columns="r_Subject[330,Days]"), r"lack 'r_Subject\[330,Days\]'\."),
        (lambda draws: draws.assign(sigma=-1.0), "values of 'sigma' in draw 1"),
        (lambda draws: draws.assign(cor_Subject__Intercept__Days=1.5), "values of 'cor_Subject__Intercept__Days'"),
        (lambda draws: draws.assign(b_Days=[0, np.nan, 0]), "'b_Days' is nan in draw 2"),
        (lambda draws: draws.assign(sigma="1"), "'sigma' are not numbers"),
        (lambda draws: pd.concat([draws, draws["sigma"]], axis=1), "'sigma' twice"),
        (lambda draws: draws.iloc[:0], "no rows"),
        (lambda draws: draws.to_numpy(), "not a ndarray"),
    ],
)
def test_from_draws_invalid_table_raises(sleep, modify_draws, message):
    with pytest.raises(fs.FrmstanError, match=message):
        sleep.from_draws(modify_draws(make_synthetic_draws(sleep, 1, 3)))
