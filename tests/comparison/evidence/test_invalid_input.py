"""Fits without a marginal likelihood, and pairs of fits without a Bayes factor, raise an error."""

import numpy as np
import pandas as pd
import pytest
from support import group_cases, term_data

import frmstan as fs
from frmstan.comparison.evidence.marginal_likelihood import validate_bridge_sampling_fit

pytestmark = pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")
DATA = term_data.make_term_data().assign(censored=lambda data: (data.z > 3).astype(int))


def make_random_posterior(formula, family=None, prior=None, data=DATA, draws=100, **options):
    model = fs.Model(formula, data, family, prior, **options)
    return model.from_draws(term_data.make_random_draws(model, draws))


@pytest.mark.parametrize(
    ("formula", "prior", "message"),
    [
        ("y ~ x + z", "prior(normal(0, 1), coef = x)", r'class = "b" \(\'z\'\)'),
        ("y ~ 1; sigma ~ x", None, 'dpar = "sigma"'),
        ("y ~ 1", "flat", 'class = "sigma"'),
        ("y ~ s(x, k = 4)", None, "sx_1"),
        ("y ~ me(x, sx)", "prior(normal(0, 1))", "meanme"),
        ("y ~ (x | g)", "prior('', class = cor)", "cor"),
        ("y ~ ar(month, g)", None, 'class = "ar"'),
        ("y ~ rr(x + z | g, d = 1)", None, "symmetric modes"),
    ],
)
def test_marginal_likelihood_with_improper_prior_raises_and_names_it(formula, prior, message):
    with pytest.raises(fs.FrmstanError, match=message):
        fs.log_marginal_likelihood(make_random_posterior(formula, prior=prior))


def test_marginal_likelihood_with_disconnected_areas_raises():
    levels = group_cases.GROUP_LEVELS
    adjacency = pd.DataFrame(np.kron(np.eye(2), group_cases.make_path_adjacency(3)), levels, levels)
    with pytest.raises(fs.FrmstanError, match="rcar"):
        fs.log_marginal_likelihood(
            make_random_posterior("y ~ car(W, g, 'icar')", data=group_cases.DATA, data2={"W": adjacency})
        )


def test_marginal_likelihood_with_exchangeable_components_raises():
    family = "mixture(gaussian, gaussian, order = 'none')"
    for formula in ("y ~ 1", "y ~ 1; sigma2 = 'sigma1'"):
        with pytest.raises(fs.FrmstanError, match="symmetric modes"):
            fs.log_marginal_likelihood(make_random_posterior(formula, family))
    distinct_prior = "prior(normal(5, 1), class = Intercept, dpar = mu2)"
    validate_bridge_sampling_fit(make_random_posterior("y ~ 1", family, distinct_prior).draws)


def test_marginal_likelihood_with_cyclic_mi_terms_raises():
    prior = "prior(normal(0, 1), resp = y) + prior(normal(0, 1), resp = z)"
    with pytest.raises(fs.FrmstanError, match="cycle of mi"):
        fs.log_marginal_likelihood(make_random_posterior("bf(y | mi() ~ mi(z)) + bf(z | mi() ~ mi(y))", prior=prior))


def test_bayes_factor_with_different_censored_responses_raises():
    template = "bf(y {} ~ 1) + bf(z {} ~ 1) + set_rescor(FALSE)"
    first = make_random_posterior(template.format("| cens(censored)", ""))
    second = make_random_posterior(template.format("", "| cens(censored)"))
    with pytest.raises(fs.FrmstanError, match="censoring"):
        fs.bayes_factor(first, second)


def test_marginal_likelihood_with_priors_against_threshold_order_raises():
    prior = "prior(normal(30, 1), class = Intercept, coef = 1) + prior(normal(-30, 1), class = Intercept, coef = 2)"
    with pytest.raises(fs.FrmstanError, match="order a negligible probability"):
        fs.log_marginal_likelihood(make_random_posterior("o ~ 1", "cumulative", prior))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": DATA.iloc[1:]}, "48 rows and the other 47"),
        ({"formula": "log1p(count) ~ 1"}, "differ in value"),
        ({"formula": "count | cens(censored) ~ 1"}, "censoring"),
        ({"formula": "count | weights(sx) ~ 1"}, "weights"),
        ({"family": "poisson"}, "a probability"),
        ({"family": "hurdle_gamma"}, "a probability"),
        ({"sample_prior": "only"}, "ignores the data"),
    ],
)
def test_bayes_factor_with_different_data_raises(changes, message):
    with pytest.raises(fs.FrmstanError, match=message):
        fs.bayes_factor(make_random_posterior("count ~ 1"), make_random_posterior(**{"formula": "count ~ 1"} | changes))


def test_marginal_likelihood_with_unsuitable_draws_raises():
    post = make_random_posterior("y ~ 1")
    with pytest.raises(fs.FrmstanError, match="not a Model"):
        fs.bayes_factor(post, post.model)
    with pytest.raises(fs.FrmstanError, match="at least 100 draws"):
        fs.log_marginal_likelihood(make_random_posterior("y ~ 1", draws=20))
    with pytest.raises(fs.FrmstanError, match="constant across draws"):
        fs.log_marginal_likelihood(post.model.from_draws(post.as_draws().assign(sigma=1.0)))
    post.provenance["approximate"] = True
    with pytest.raises(fs.FrmstanError, match="exact posterior"):
        fs.log_marginal_likelihood(post)
