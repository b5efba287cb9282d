"""The errors for names from brms, lme4 and related R packages, which state frmstan's equivalents."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from frmstan.errors import format_likely_names

_PRIOR_CALL = 'fs.set_prior("normal(0, 1)", class_="b"), or brms\'s syntax as text: prior="prior(normal(0, 1), b)"'
_SAMPLE_CALL = "fs.Model(formula, data, family).sample()"
_FIT_METHODS = """
    coef conditional_effects conditional_smooths emmeans emtrends fitted fixef hypothesis kfold log_lik loo mcmc_plot
    plot posterior_epred posterior_linpred posterior_predict pp_check predict prior_summary ranef residuals rhat summary
    update vcov waic
"""
_COMMON_FAMILIES = """
    bernoulli binomial categorical cumulative gaussian lognormal mixture negbinomial poisson student weibull
"""

# The equivalent of each R function that takes a fit, by class name.
_FIT_CALLS = {
    "VarCorr": "varcorr()",
    "marginal_effects": "conditional_effects() or avg_slopes()",
    **dict.fromkeys(("allEffects", "ggpredict", "plot_predictions"), "conditional_effects()"),
    "lsmeans": "emmeans()",
    "dotplot": "caterpillar_plot()",
    "forest": "forest_plot()",
    "resid": "residuals()",
    "standata": "model.standata()",
}
METHOD_EQUIVALENTS = {
    "Posterior": {
        **_FIT_CALLS,
        **dict.fromkeys(("as_draws_df", "posterior_samples"), "as_draws()"),
        **dict.fromkeys(("add_criterion", "LOO", "WAIC"), "loo(), waic() or kfold(), and keep the result"),
        **dict.fromkeys(("loo_epred", "loo_predictive_interval"), "loo_predict()"),
        **dict.fromkeys(("posterior_interval", "confint"), "posterior_summary(probs=...)"),
        **dict.fromkeys(("parnames", "get_variables"), "variables"),
        **dict.fromkeys(("stanplot", "mcmc_intervals"), "mcmc_plot()"),
        **dict.fromkeys(("traceplot", "mcmc_trace"), 'mcmc_plot("trace")'),
        "as_draws_array": "as_array()",
        "as_draws_matrix": "as_matrix()",
        "bayes_R2": "bayes_r2()",
        "loo_R2": "loo_r2()",
        "reloo": "loo(reloo=True)",
        "loo_moment_match": "loo(moment_match=True)",
        **{name: f"fs.{name}(a, b)" for name in ("model_weights", "pp_average", "posterior_average")},
        "pairs": 'mcmc_plot("pairs")',
        "predictive_error": "residuals(summary=False)",
        "posterior_smooths": "conditional_smooths(spaghetti=True)",
        "marginal_smooths": "conditional_smooths()",
        "log_posterior": 'as_draws("lp__")',
        "prior_samples": "prior_draws()",
        "add_epred_draws": "epred_draws(data)",
        "add_predicted_draws": "predicted_draws(data)",
        "simulate": "posterior_predict()",
    },
    "MLFit": {
        **_FIT_CALLS,
        "anova": "fs.anova(a, b)",
        "logLik": "loglik",
        "AIC": "aic",
        "BIC": "bic",
        "isSingular": "convergence.singular",
        "profile": 'confint(method="profile")',
        "update": "model.update(...).mle()",
    },
    "Model": {
        "fit": "sample() for the posterior, or mle() for maximum likelihood",
        "make_stancode": "stancode()",
        "make_standata": "standata()",
        "default_prior": "get_prior()",
    },
}
FUNCTION_EQUIVALENTS = {
    **{name: f"the method of a fit, as in fit.{name}()" for name in _FIT_METHODS.split()},
    **{
        name: f"the fit's {call}"
        for name, call in (METHOD_EQUIVALENTS["MLFit"] | METHOD_EQUIVALENTS["Posterior"]).items()
        if not call.startswith("fs.")
    },
    **{name: f"fs.families.{name}" for name in _COMMON_FAMILIES.split()},
    **dict.fromkeys(("brm", "stan_glm", "stan_glmer", "stan_lmer"), _SAMPLE_CALL),
    **dict.fromkeys(("lm", "glm", "lmer", "glmer", "nlmer", "glmmTMB"), "fs.Model(formula, data, family).mle()"),
    **dict.fromkeys(("prior", "prior_", "prior_string", "Prior"), _PRIOR_CALL),
    **dict.fromkeys(("get_prior", "default_prior"), "fs.Model(formula, data).get_prior()"),
    **dict.fromkeys(("make_stancode", "stancode"), "fs.Model(formula, data).stancode()"),
    **dict.fromkeys(("make_standata", "standata"), "fs.Model(formula, data).standata()"),
    **dict.fromkeys(("loo_compare", "compare_ic"), "fs.compare(a=a, b=b)"),
    "validate_prior": "fs.Model(formula, data, prior=prior).prior_summary()",
    "brm_multiple": "fs.sample_many(model, datasets)",
    "brmsformula": "fs.bf()",
    "mvbrmsformula": "fs.mvbf()",
    "brmsfamily": "family=\"binomial(link = 'probit')\", or fs.families",
    "bridge_sampler": "fs.log_marginal_likelihood(fit)",
    "update": "the method of a model or a posterior, as in fit.update()",
    "readRDS": "fs.load(path) for a fit, or fs.read_data(path) for data",
    "saveRDS": "fit.save(path)",
    "data": "fs.load_dataset(name)",
}


def build_attribute_error(
    owner: str, name: str, equivalents: Mapping[str, str], valid_names: Iterable[str]
) -> AttributeError:
    """Return the error for the attribute `name` of `owner`, with its entry in `equivalents` or among `valid_names`."""
    if name in equivalents:
        hint = f"Use {equivalents[name]}."
    else:
        hint = format_likely_names(name, (valid for valid in valid_names if not valid.startswith("_")))
    # An explicit `name` stops Python from appending its own, looser suggestion.
    return AttributeError(f"{owner} has no attribute '{name}'. {hint}".rstrip(), name=None)


class EquivalentNames:
    """A base class whose error for an unknown attribute states the equivalent in `METHOD_EQUIVALENTS`."""

    if not TYPE_CHECKING:  # with __getattr__, a type checker would accept any attribute name

        def __getattr__(self, name: str) -> Any:
            class_name = type(self).__name__
            if name.startswith("_") or hasattr(type(self), name):  # a property's own error must propagate
                return object.__getattribute__(self, name)
            raise build_attribute_error(class_name, name, METHOD_EQUIVALENTS.get(class_name, {}), dir(self))
