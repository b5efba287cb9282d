"""The approximate fit on which the optimizer bases its choices."""

import numpy as np

import frmstan as fs
from frmstan.passes.working_model.fit import fit_working_model


def test_fit_working_model_on_sleepstudy_approximates_lme4():
    prior = "prior(normal(0, 1e4), class = Intercept)"
    model = fs.Model("Reaction ~ Days + (Days || Subject)", fs.load_dataset("sleepstudy"), prior=prior)
    fit = fit_working_model(model.ir)
    np.testing.assert_allclose(fit.coefficients, [298.508, 10.467], rtol=1e-3)
    np.testing.assert_allclose(np.sqrt(fit.variances[0]), [24.17, 5.80], rtol=0.1)


def simulate_ratings(discrimination):
    rng = np.random.default_rng(1)
    person, item = np.divmod(np.arange(750), 5)
    latent = rng.normal(size=150)[person] + 0.2 * (item - 2) + rng.logistic(size=750) / discrimination
    return {"person": person, "item": item, "rating": np.digitize(latent, [-1, 0, 1]) + 1}


def test_working_model_with_constant_sd_estimates_discrimination_and_thresholds():
    formula, prior = "rating ~ (1 | item) + (1 | person); disc ~ (1 | item)", "prior(constant(1), sd, group = person)"
    fit = fit_working_model(fs.Model(formula, simulate_ratings(2), "cumulative", prior, rewrite=False).ir)
    (thresholds,) = fit.thresholds.values()
    assert fit.variances[-1] == 1
    np.testing.assert_allclose(fit.coefficients, np.log(2), atol=0.3)
    np.testing.assert_allclose(fit.auxiliary_estimates[thresholds][0], [-1, 0, 1], atol=0.5)  # 3 standard errors


def test_working_model_of_categorical_response_has_multinomial_information():
    data = {"y": np.tile(list("aabc"), 200), "g": np.repeat(np.arange(8), 100)}
    fit = fit_working_model(fs.Model("y ~ (1 | p | g)", data, "categorical", rewrite=False).ir)
    expected = 100 * (np.diag([0.25, 0.25]) - 0.25**2)
    np.testing.assert_allclose(fit.information[0], [expected] * 8, rtol=0.02)
