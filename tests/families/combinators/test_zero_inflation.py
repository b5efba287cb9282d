"""Edge cases of zero-inflated and hurdle families."""

import numpy as np
import pytest
from families.examples import build_posterior, make_response_table
from families.stan_density import assert_stan_density_matches

import frmstan as fs


def test_hurdle_with_tiny_mean_keeps_precision():
    posterior = build_posterior(
        "y ~ 1", make_response_table([0, 1, 1]), "hurdle_negbinomial", b_Intercept=-35, shape=0.37, hu=0.2
    )
    np.testing.assert_allclose(posterior.log_lik()[0], np.log([0.2, 0.8, 0.8]))


@pytest.mark.parametrize(
    ("lhs", "family"), [("y", "zero_inflated_poisson"), ("y", "hurdle_negbinomial"), ("y | cens(c)", "poisson")]
)
def test_count_model_with_only_zero_or_censored_rows_matches_stan(lhs, family):
    data = {"y": np.zeros(30, int), "x": np.linspace(0, 1, 30), "c": -np.ones(30)}
    assert_stan_density_matches(fs.Model(f"{lhs} ~ x", data, family, rewrite={"pool rows": False}))
