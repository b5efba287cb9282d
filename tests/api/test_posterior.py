"""The methods of `Posterior`, and `posterior_summary`."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import frmstan as fs


@pytest.mark.parametrize(
    ("call_method", "message"),
    [
        (lambda post: post.as_draws("b_days"), "Did you mean 'b_Days'"),
        (lambda post: post.as_draws("r_Subject[", regex=True), "not a valid regular expression"),
        (lambda post: post.as_draws(3), "string or a list"),
        (lambda post: post.summary(prob=95), "between 0 and 1"),
        (lambda post: post.summary(0.9), "priors must be True or False"),
        (lambda post: post.fixef("Day"), "Did you mean 'Days'"),
        (lambda post: post.ranef(groups="subject"), "Did you mean 'Subject'"),
        (lambda post: post.update(iter=100), "draws=50"),
        (lambda post: post.update(newdata={}), "Use 'data'"),
        (lambda post: post.as_draws(inc_warmup=True), "Warm-up draws are not saved"),
        (lambda post: post.mcmc_plot(pars="sigma"), "Use 'variable'"),
        (lambda post: post.fitted(new_data={}), "Did you mean 'newdata'"),
        (lambda post: post.mcmc_plot("pie"), "type must be one of"),
        (lambda post: post.mcmc_plot("pairs", "r_Subject"), "at most 7 variables"),
    ],
)
def test_posterior_methods_invalid_argument_raises(post, call_method, message):
    with pytest.raises(fs.FrmstanError, match=message):
        call_method(post)


def test_posterior_summary_of_array_matches_exponential_distribution():
    draws = stats.expon.ppf((np.arange(4000) + 0.5) / 4000)
    table = fs.posterior_summary(draws[:, None, None] * np.arange(1, 7).reshape(2, 3), hdi=0.9)
    np.testing.assert_allclose(table.loc[(1, 0), ["Estimate", "Q97.5"]], [4, 4 * np.log(40)], rtol=0.01)
    np.testing.assert_allclose(table.loc[(0, 0), ["l-90% HDI", "u-90% HDI"]], [0, np.log(10)], atol=0.01)
    assert list(fs.posterior_summary(pd.Series(draws, name="wait")).index) == ["wait"]


def test_update_keeps_previous_sampler_arguments(post):
    without_prior_draws = post.update(sample_prior="no")
    pd.testing.assert_frame_equal(without_prior_draws.as_draws(), post.as_draws(without_prior_draws.variables))
    assert without_prior_draws.prior_draws().empty
    simpler_fit = post.update(formula="Reaction ~ Days", chains=1)
    assert (simpler_fit.nchains, simpler_fit.ndraws, simpler_fit.provenance["seed"]) == (1, 600, 1)
    assert simpler_fit.stancode() == simpler_fit.model.stancode() != post.stancode()


def test_sizes_and_vcov_match_data_and_draws(post):
    assert (post.nobs, post.ngrps) == (180, {"Subject": 18})
    draws = post.as_matrix(["b_Intercept", "b_Days"]).T
    np.testing.assert_allclose(post.vcov().loc[["Intercept", "Days"]], np.cov(draws))
    np.testing.assert_allclose(post.vcov(correlation=True), np.corrcoef(draws))


def test_brms_method_or_argument_name_raises_with_replacement(post):
    with pytest.raises(AttributeError, match=r"Use varcorr\(\)"):
        post.VarCorr()
    with pytest.raises(fs.FrmstanError, match=r"Model\(\.\.\.\)\.sample"):
        fs.Model("Reaction ~ Days", post.model.data, chains=4)
