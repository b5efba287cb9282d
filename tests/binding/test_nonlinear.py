"""Non-linear formulas, against the same expressions in NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from support.composite_cases import (
    DATA,
    get_first_draw,
    make_composite_posterior,
    make_random_posterior,
)

pytestmark = pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")
W = DATA["w"].to_numpy()


@pytest.mark.parametrize(
    ("expression", "compute_mean"),
    [
        ("a^(1/3 * 3) * k / 3 - -w^2", lambda a, data: a * data.k / 3 + data.w**2),
        ("a * (two == 'yes') + early * two", lambda a, data: (a + data.early) * (data.two == "yes")),
        (
            "ifelse(w > a / 9, a, pmax(z, a)) + step(w)",
            lambda a, data: np.where(data.w > a / 9, a, data.z.clip(a)) + (data.w >= 0),
        ),
        (
            "Phi(a * w) + inv_logit(a) * sin(pi() * x)",
            lambda a, data: special.ndtr(a * data.w) + special.expit(a) * np.sin(np.pi * data.x),
        ),
        ("a * scale(x) + (w < a) / 2", lambda a, data: a * (data.x - data.x.mean()) / data.x.std() + (data.w < a) / 2),
    ],
)
def test_nonlinear_mean_matches_expression_in_numpy_and_stan(expression, compute_mean):
    post = make_random_posterior(f"y ~ {expression}; a ~ 1; nl = TRUE")
    expected = np.asarray(compute_mean(get_first_draw(post)["b_a_Intercept"], DATA), float)
    assert_allclose(post.posterior_epred()[0], expected)
    assert_allclose(post.posterior_epred(DATA[3:5])[0], expected[3:5])
    # sample() checks the log density of the Stan program against that of NumPy.
    post.model.sample(chains=1, draws=10, warmup=10, max_treedepth=2, seed=1, progress=False)


def test_nonlinear_ar_uses_residuals_from_nonlinear_mean():
    post = make_composite_posterior("nl ar")
    draw = get_first_draw(post)
    residuals = DATA["y"] - draw["b_a_Intercept"] * np.exp(draw["b_b_Intercept"] * W)
    innovations = residuals - draw["ar[1]"] * residuals.groupby(DATA["g"]).shift(fill_value=0)
    assert_allclose(post.log_lik()[0], stats.norm.logpdf(innovations, 0, draw["sigma"]))
