"""Invalid or unsupported combinations of formulas and families raise a FrmstanError that names the cause."""

import pytest
from support.composite_cases import DATA, NO_RESCOR
from support.term_data import make_random_draws

import frmstan as fs

GAUSSIAN_MIXTURE = "mixture(gaussian, gaussian)"


@pytest.mark.parametrize(
    ("formula", "family", "message"),
    [
        ("y ~ a * w; a ~ 1", None, "set nl=True"),
        ("y ~ a * b; a ~ 1; nl = TRUE", None, "'b' is not a column"),
        ("y ~ a * w; a + b ~ 1; nl = TRUE", None, "no parameter 'b'"),
        ("y ~ a + (1 | g); a ~ 1; nl = TRUE", None, "can contain only arithmetic"),
        ("y ~ a * mo(o); a ~ 1; nl = TRUE", None, "can contain only arithmetic"),
        ("y ~ a * f; a ~ 1; nl = TRUE", None, "numeric or a factor with two levels"),
        ("y ~ a * sigma; a + sigma ~ 1; nl = TRUE", None, "another name"),
        ("y ~ nothing(a); a ~ 1; nl = TRUE", None, "Unknown function 'nothing'"),
        ("bf(y ~ a, nl = TRUE) + nlf(a ~ b) + nlf(b ~ a)", None, "depends on itself"),
        ("bf(y ~ w) + nlf(sigma ~ a * mu, a ~ 1)", None, "cannot use mu"),
        ("bf(y ~ w, decomp = 'QR')", None, "'decomp' is not supported"),
        ("bf(y ~ w, sparse = TRUE)", None, "write center = FALSE"),
        ("bf(y ~ w) + bf(y ~ x)", None, "both be called 'y'"),
        ("bf(y ~ w) + bf(z ~ x) + lf(sigma ~ w)", None, "specify which"),
        ("bf(y ~ w) + set_rescor(TRUE)", None, "needs several responses"),
        ("bf(y ~ w) + bf(count ~ w, family = poisson) + set_rescor(TRUE)", None, "all gaussian or all student"),
        ("bf(y | cens(cut) ~ w) + bf(z ~ w)", None, r"cens\(\) cannot be combined with correlated"),
        ("bf(y | subset(early) ~ w) + bf(z ~ w)", None, r"subset\(\) cannot be combined with correlated"),
        ("bf(y | weights(sx) ~ w) + bf(z ~ w)", None, "one weight"),
        ("bf(y ~ w, nu ~ w) + bf(z ~ w)", "student", "share one nu"),
        ("mvbind(y, z) ~ cosy(t, g)", None, "residual correlation structure"),
        ("mvbind(y, z) ~ w", ["gaussian"], "lists 1"),
        ("y | subset(early) ~ w", None, "several responses"),
        ("bf(y | subset(w) ~ 1) + bf(z ~ 1)" + NO_RESCOR, None, "TRUE or FALSE"),
        ("y ~ 0 + w", GAUSSIAN_MIXTURE, "order = 'none'"),
        ("y ~ ar(t, g)", GAUSSIAN_MIXTURE, "cannot be combined with a mixture"),
        ("y ~ 1; theta1 ~ w; theta2 ~ w", GAUSSIAN_MIXTURE, "all but one"),
        ("y ~ 1; theta1 = 0.3", GAUSSIAN_MIXTURE, "fix them all"),
        ("y ~ 1; sigma ~ w", GAUSSIAN_MIXTURE, "no parameter 'sigma'"),
        ("y ~ 1; mu1 = 'mu2'", GAUSSIAN_MIXTURE, "cannot be set equal"),
        ("count ~ 1", "mixture(gaussian, poisson)", "same type of response"),
        ("size ~ 1", "mixture(hurdle_gamma, lognormal)", "has a point mass where"),
        ("o ~ 1", "mixture(cumulative, cumulative)", "cannot be a component"),
        ("count | mi() ~ w", "poisson", "continuous response"),
        ("ymis | mi() + cens(cut) ~ w", None, "cannot be combined"),
        ("ymis | mi() ~ ar(t, g)", None, r"cannot be combined with mi\(\)"),
        ("ymis | mi() ~ mi(ymis)", None, "its own predictor"),
        ("ymis | mi(w) ~ 1", None, "must be positive"),
        ("y ~ mi(zmis)", None, "needs a model for its missing values"),
        ("bf(y | subset(early) ~ mi(zmis)) + bf(zmis | mi() ~ 1)", None, "rows differ"),
        ("bf(y ~ mi(zmis, idx = t)) + bf(zmis | mi() ~ 1)", None, "idx"),
    ],
)
def test_model_with_invalid_specification_raises(formula, family, message):
    with pytest.raises(fs.FrmstanError, match=message):
        fs.Model(formula, DATA, family)


@pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")
@pytest.mark.parametrize(
    ("formula", "call_method", "message"),
    [
        ("y ~ w", lambda post: post.pp_mixture(), "requires a mixture family"),
        ("bf(y ~ mi(zmis)) + bf(zmis | mi() ~ 1) + set_rescor(TRUE)", fs.Posterior.log_lik, "is also a predictor"),
        (
            "bf(ymis | mi() ~ mi(zmis)) + bf(zmis | mi() ~ mi(ymis))",
            lambda post: post.predict(DATA),
            "depends on the response itself",
        ),
        ("ymis | mi() ~ w", lambda post: post.model.mle(), r"cannot integrate out mi\(\)"),
        ("ymis | mi(sx) ~ w", lambda post: post.model.simulate(1, post), r"mi\(\) cannot be simulated"),
        ("bf(y ~ z) + bf(z ~ w)" + NO_RESCOR, lambda post: post.model.simulate(1, post), "each in turn"),
    ],
)
def test_method_on_unsupported_model_raises(formula, call_method, message):
    model = fs.Model(formula, DATA)
    with pytest.raises(fs.FrmstanError, match=message):
        call_method(model.from_draws(make_random_draws(model)))
