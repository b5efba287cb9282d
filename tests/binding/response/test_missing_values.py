"""Responses with missing values or measurement error, against SciPy and closed forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support.composite_cases import (
    DATA,
    NO_RESCOR,
    ROW_COUNT,
    add_proper_priors,
    get_first_draw,
    make_composite_posterior,
    make_random_posterior,
)
from support.densities import assert_same_density
from support.group_cases import compute_log_density_at_draws

import frmstan as fs
from frmstan.prediction.predict import compute_total_log_lik

pytestmark = pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")
W, X = DATA["w"].to_numpy(), DATA["x"].to_numpy()


def impute_column(post, name):
    """Return the column `name` with its missing values taken from the first draw of `post`."""
    values = DATA[name].to_numpy().copy()
    values[np.isnan(values)] = get_first_draw(post).filter(like=f"Ymi_{name}")
    return values


def test_mi_imputed_values_enter_likelihood_but_not_log_lik():
    post = make_random_posterior("bf(y ~ mi(zmis) * w) + bf(zmis | mi() ~ x)" + NO_RESCOR)
    draw, z = get_first_draw(post), impute_column(post, "zmis")
    mu = draw["b_y_Intercept"] + draw["b_y_w"] * W + (draw["bsp_y_mizmis"] + draw["bsp_y_mizmis:w"] * W) * z
    y_log_lik = stats.norm.logpdf(DATA["y"], mu, draw["sigma_y"])
    z_log_lik = stats.norm.logpdf(z, draw["b_zmis_Intercept"] + draw["b_zmis_x"] * X, draw["sigma_zmis"])
    log_density = compute_log_density_at_draws(post.model, post.as_draws(), "likelihood")[0]
    assert log_density == pytest.approx(np.sum(y_log_lik + z_log_lik))
    assert_allclose(post.log_lik()[0], y_log_lik + z_log_lik * DATA["zmis"].notna())
    assert compute_total_log_lik(post.draws)[0] == pytest.approx(post.log_lik()[0].sum())


def test_mi_measurement_error_adds_to_gaussian_variance():
    post = make_random_posterior("ymis | mi(sx) ~ w")
    draw, is_observed = get_first_draw(post), DATA["ymis"].notna()
    latent_values, mu = draw.filter(like="Yl[").to_numpy(), draw["b_Intercept"] + draw["b_w"] * W
    expected_joint = stats.norm.logpdf(latent_values, mu, draw["sigma"]).sum()
    expected_joint += stats.norm.logpdf(DATA["ymis"], latent_values, DATA["sx"])[is_observed].sum()
    assert compute_log_density_at_draws(post.model, post.as_draws(), "likelihood")[0] == pytest.approx(expected_joint)
    expected_marginal = stats.norm.logpdf(DATA["ymis"], mu, np.hypot(draw["sigma"], DATA["sx"]))
    assert_allclose(post.log_lik()[0], np.where(is_observed, expected_marginal, 0))


@pytest.mark.parametrize(("family", "error_column"), [("gaussian", ""), ("gaussian", "sx"), ("student", "")])
def test_mi_with_rescor_log_lik_is_marginal_density_of_observed_responses(family, error_column):
    formula = f"bf(ymis | mi({error_column}) ~ w) + bf(x ~ 1) + bf(zmis | mi() ~ 1) + set_rescor(TRUE)"
    post = make_random_posterior(formula, family=family)
    draw, names, upper_triangle = get_first_draw(post), ["ymis", "x", "zmis"], np.eye(3)
    upper_triangle[np.triu_indices(3, 1)] = draw[["rescor__ymis__x", "rescor__ymis__zmis", "rescor__x__zmis"]]
    sds = draw[[f"sigma_{name}" for name in names]].to_numpy()
    covariance = (upper_triangle + upper_triangle.T - np.eye(3)) * np.outer(sds, sds)
    residuals = DATA[names].to_numpy() - post.posterior_epred()[0]

    def compute_log_density(row, response_mask):
        if not response_mask.any():
            return 0
        error_variance = DATA[error_column][row] ** 2 if error_column else 0
        matrix = (covariance + np.diag([error_variance, 0, 0]))[np.ix_(response_mask, response_mask)]
        if family == "student":
            return stats.multivariate_t(shape=matrix, df=draw["nu"]).logpdf(residuals[row, response_mask])
        return stats.multivariate_normal(cov=matrix).logpdf(residuals[row, response_mask])

    for resp, is_selected in ((None, [True] * 3), (["zmis", "ymis"], [True, False, True])):
        expected = [compute_log_density(row, np.isfinite(residuals[row]) & is_selected) for row in range(ROW_COUNT)]
        assert_allclose(post.log_lik(resp=resp)[0], expected)


def test_mi_average_effects_use_imputed_values():
    post = make_random_posterior("bf(y ~ mi(zmis) * w) + bf(zmis | mi() ~ w)" + NO_RESCOR)
    draw = get_first_draw(post)
    expected_slope = draw["b_y_w"] + draw["bsp_y_mizmis:w"] * impute_column(post, "zmis").mean()
    assert post.avg_slopes("w", resp="y").draws[0, 0] == pytest.approx(expected_slope)
    difference = post.avg_comparisons({"zmis": [0, 1]}, resp="y").draws[0, 0]
    assert difference == pytest.approx(draw["bsp_y_mizmis"] + draw["bsp_y_mizmis:w"] * W.mean())
    with pytest.raises(fs.FrmstanError, match="'zmis' has missing values"):
        post.avg_slopes("zmis", resp="y")


@pytest.mark.parametrize(
    ("formula", "resp", "responses"),
    [
        ("ymis | mi() ~ 1; sigma = 1", None, DATA["ymis"]),
        ("bf(y | subset(!early) ~ 1, sigma = 1) + bf(z ~ 1)" + NO_RESCOR, "y", DATA["y"][~DATA["early"]]),
    ],
)
def test_kfold_and_reloo_score_only_observed_rows(formula, resp, responses):
    model = fs.Model(formula, DATA, prior=fs.set_prior("", "Intercept", resp=resp or ""))
    post, folds = model.sample(chains=1, draws=1500, seed=1, progress=False), np.arange(len(responses)) % 2

    def compute_elpd(splits):
        """Return the log predictive density of each observed held-out value, under a flat prior on the mean."""
        return [
            stats.norm.logpdf(held_out, training.mean(), np.sqrt(1 + 1 / training.count()))
            for held_out, training in splits
            if not np.isnan(held_out)
        ]

    expected_kfold = compute_elpd((y, responses[folds != fold]) for y, fold in zip(responses, folds, strict=True))
    assert_allclose(post.kfold(folds=folds, resp=resp, seed=1).pointwise["elpd_kfold"], expected_kfold, atol=0.08)
    second_largest_k = np.sort(post.loo(resp=resp).pareto_k)[-2]
    loo = post.loo(reloo=True, k_threshold=second_largest_k, resp=resp, seed=1)
    assert len(loo.refitted) == 1
    expected_loo = compute_elpd((y, responses.drop(row)) for row, y in responses.items())
    assert_allclose(loo.pointwise["elpd_loo"], expected_loo, atol=0.08)


@pytest.mark.parametrize("name", ["missing chained", "measurement error rescor"])
def test_mi_prior_only_optimized_density_matches_unoptimized(name):
    assert_same_density(add_proper_priors(make_composite_posterior(name).model).update(sample_prior="only"))
