"""Leave-one-out and K-fold cross-validation against closed forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from support.prediction_cases import get_case_posterior, get_training_data, make_posterior

import frmstan as fs
from frmstan.comparison.folds import assign_folds
from frmstan.stats import psis

pytestmark = pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")
GROUPS = np.repeat(np.arange(3), 4)
Y = np.array([0.3, -0.4, 0.9, 0.1, 1.5, 2.2, 1.1, 1.8, -1.0, -0.2, -0.7, 3.5])
COVARIANCE = 1 + 0.7**2 * (GROUPS[:, None] == GROUPS) + np.eye(len(Y))


@pytest.fixture(scope="module")
def conjugate_post():
    """A fit with both sds fixed, so the responses are jointly normal and held-out densities have a closed form."""
    prior = fs.set_prior("normal(0, 1)", "Intercept") + fs.set_prior("constant(0.7)", "sd")
    model = fs.Model("y ~ (1 | g); sigma = 1", {"y": Y, "g": GROUPS}, prior=prior)
    return model.sample(chains=2, draws=2000, seed=1, progress=False)


def compute_exact_elpd(test_rows, training_rows):
    """Return the log density of the responses in `test_rows`, conditional on those in `training_rows`."""

    def compute_log_density(rows):
        return stats.multivariate_normal.logpdf(Y[rows], cov=COVARIANCE[np.ix_(rows, rows)])

    return compute_log_density([*training_rows, *test_rows]) - compute_log_density(training_rows)


def test_loo_with_and_without_refits_matches_closed_form(conjugate_post):
    rows = np.arange(len(Y))
    expected = [compute_exact_elpd([row], np.delete(rows, row)) for row in rows]
    psis_loo = conjugate_post.loo()
    refitted_loo = conjugate_post.loo(reloo=True, k_threshold=np.sort(psis_loo.pareto_k)[-2], seed=1)
    assert refitted_loo.refitted == (psis_loo.pareto_k.argmax(),)
    assert refitted_loo.elpd != psis_loo.elpd
    for result in (psis_loo, refitted_loo):
        assert_allclose(result.pointwise["elpd_loo"], expected, atol=0.25)
    assert "refitting: 1" in str(refitted_loo)


def test_kfold_by_group_matches_closed_form_for_new_groups(conjugate_post):
    training_rows = [np.flatnonzero(group != GROUPS) for group in range(3)]
    by_row = conjugate_post.kfold(group="g", seed=1)
    expected = [compute_exact_elpd([row], training_rows[group]) for row, group in enumerate(GROUPS)]
    assert_allclose(by_row.pointwise["elpd_kfold"], expected, atol=0.15)
    joint = conjugate_post.kfold(group="g", joint="group", seed=1)
    expected = [compute_exact_elpd(np.flatnonzero(group == GROUPS), training_rows[group]) for group in range(3)]
    assert_allclose(joint.pointwise["elpd_kfold"], expected, atol=0.15)
    with pytest.raises(fs.FrmstanError, match="different sets"):
        fs.compare(by_row, joint)


def test_refitted_to_subset_keeps_priors_levels_and_bases():
    data = get_training_data()
    model = fs.Model("y ~ scale(x) + s(z, k = 5) + (1 | g)", data.assign(y=data["y"] * 50))
    subset_model = model.refitted_to(model.data[9:])
    assert subset_model.nobs == model.nobs - 9
    assert subset_model.prior_summary().equals(model.prior_summary())
    draws = make_posterior(model.formula).as_draws()
    assert_allclose(subset_model.from_draws(draws).posterior_epred(data), model.from_draws(draws).posterior_epred())
    assert_allclose(subset_model.from_draws(draws).log_prior(), model.from_draws(draws).log_prior())


def test_kfold_holding_out_level_with_flat_prior_raises():
    with pytest.raises(fs.FrmstanError, match="no row where f is 'a'"):
        get_case_posterior("varying slopes").kfold(group="f")


@pytest.mark.parametrize("seed", range(5))
def test_assign_folds_balances_sizes_and_respects_groups(seed):
    rng = np.random.default_rng(seed)
    groups = np.unique(rng.integers(7, size=50), return_inverse=True)[1]
    assert np.ptp(np.bincount(assign_folds(50, 4, None, None, rng))) <= 1
    grouped, stratified = (assign_folds(50, 3, kind, groups, rng) for kind in ("grouped", "stratified"))
    assert set(grouped) == {0, 1, 2}
    for group in set(groups):
        assert len(set(grouped[groups == group])) == 1
        assert np.ptp(np.bincount(stratified[groups == group], minlength=3)) <= 1
    assert_array_equal(assign_folds(3, None, ["b", "a", "b"], None, rng), [1, 0, 1])


def test_psis_weights_reproduce_pointwise_loo():
    post = get_case_posterior("offset")
    log_lik, result = post.log_lik().T, post.loo()
    log_weights, pareto_k = psis.compute_log_weights(-log_lik, result.pointwise["r_eff"].to_numpy())
    assert_allclose(pareto_k, result.pareto_k)
    assert_allclose(np.log(np.exp(log_weights + log_lik).sum(axis=1)), result.pointwise["elpd_loo"])


def test_loo_with_high_pareto_k_warns_except_for_zero_weight_rows():
    with pytest.warns(fs.FrmstanWarning, match=r"Pareto k is above 0\.63 in \d+ of 36 rows"):
        assert "very bad" in str(make_posterior("y ~ x; sigma = 0.1").loo())
    result = make_posterior("y | weights(dose) ~ 1").loo()
    assert not set(result.unreliable) & set(np.flatnonzero(get_training_data()["dose"] == 0))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda post: post.loo(moment_match="yes"), "moment_match must be True or False"),
        (lambda post: post.loo(moment_match=True, draws=100), "accepts 'draws' only with reloo=True"),
        (lambda post: post.loo(draws=100), "accepts 'draws' only with reloo=True"),
        (lambda post: post.kfold(1), "from 2 to 36"),
        (lambda post: post.kfold(5, group="g"), "from 2 to 4"),
        (lambda post: post.kfold(folds=[1, 2]), "each of the 36 rows"),
        (lambda post: post.kfold(folds="stratified"), "group="),
        (lambda post: post.kfold(folds="random", group="g"), "group has no effect"),
        (lambda post: post.kfold(group="gg"), "Did you mean 'g'"),
    ],
)
def test_cross_validation_with_invalid_arguments_raises(call, message):
    with pytest.raises(fs.FrmstanError, match=message):
        call(get_case_posterior("varying slopes"))


def test_loo_predict_and_loo_r2_match_conditional_normals(conjugate_post):
    precision = np.linalg.inv(COVARIANCE)
    errors, sds = precision @ Y / np.diag(precision), np.diag(precision) ** -0.5
    estimates = conjugate_post.loo_predict("posterior_epred")["Estimate"].to_numpy()
    assert_allclose(estimates, Y - errors, atol=0.08)
    simulated = conjugate_post.loo_predict(probs=[0.75], seed=1)
    assert_allclose(simulated, np.column_stack([Y - errors, sds, stats.norm.ppf(0.75, Y - errors, sds)]), atol=0.25)
    weights = np.random.default_rng(1).dirichlet(np.ones(len(Y)), 20_000)
    residual_variance, total_variance = (weights @ values**2 - (weights @ values) ** 2 for values in (Y - estimates, Y))
    expected_r2 = 1 - np.median(residual_variance / total_variance)
    assert conjugate_post.loo_r2(robust=True, seed=1).iloc[0, 0] == pytest.approx(expected_r2, abs=0.02)
