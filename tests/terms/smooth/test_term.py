"""Cyclic smooths, and the display of smooth terms."""

import numpy as np
from support.term_data import build_term_model, find_terms, make_random_draws, make_term_data

from frmstan.ir.penalized_terms import PenalizedBasisTerm


def test_cyclic_smooth_has_period_of_its_knots():
    model = build_term_model("s(month, bs = 'cc', k = 6)", knots={"month": [0.5, 12.5]})
    post = model.update(prior="flat").from_draws(make_random_draws(model))
    predictions = post.posterior_epred({"month": [1, 13, -11, 12]})
    np.testing.assert_allclose(predictions[:, 1:3], predictions[:, [0, 0]])
    assert not np.allclose(predictions[:, 3], predictions[:, 0])


def test_t2_cyclic_margin_prior_covariance_is_independent_of_units():
    rhs, data = "t2(month, z, bs = c('cc', 'cr'), k = c(8, 4))", make_term_data()
    month_basis, day_basis = (
        find_terms(build_term_model(rhs, data.assign(month=data.month * scale)), PenalizedBasisTerm)[0].basis.value
        for scale in (1, 30)
    )
    np.testing.assert_allclose(day_basis @ day_basis.T, month_basis @ month_basis.T, atol=1e-9)


def test_conditional_smooths_with_zero_intercept_match_posterior_epred():
    model = build_term_model("s(x, k = 5)")
    post = model.from_draws(make_random_draws(model).assign(b_Intercept=0.0, Intercept=0.0))
    (smooth,) = post.conditional_smooths().values()
    np.testing.assert_allclose(smooth["estimate__"], np.median(post.posterior_epred(smooth[["x"]]), axis=0))
