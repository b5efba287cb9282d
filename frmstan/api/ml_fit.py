"""`MLFit`, the result of `Model.mle`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Unpack, overload

import numpy as np
import pandas as pd

from frmstan.api.equivalent_names import EquivalentNames
from frmstan.api.fit_arguments import collect_fits
from frmstan.api.level_plot_methods import LevelPlotMethods
from frmstan.api.model import Model
from frmstan.api.posterior import Posterior, wrap_draws
from frmstan.api.report_methods import ReportMethods
from frmstan.draws.columns import NameSelection
from frmstan.draws.container import Draws
from frmstan.errors import FrmstanError, emit_warning, format_names
from frmstan.estimates.estimates import Inference
from frmstan.ir.expr import Array
from frmstan.mle.convergence import MLConvergence
from frmstan.mle.intervals import compute_confidence_intervals
from frmstan.mle.likelihood_ratio import tabulate_likelihood_ratio_tests
from frmstan.mle.objective.parameter_space import warn_of_ineffective_priors
from frmstan.mle.prediction import predict
from frmstan.mle.solution import MLSolution
from frmstan.mle.summary import MLFitSummary, summarize_solution
from frmstan.notation.equation import Equation, build_equation
from frmstan.plots.effects import ConditionalEffects
from frmstan.posterior import sections
from frmstan.posterior.coefficients import select_names
from frmstan.prediction.arguments import PredictionOptions
from frmstan.priors.user_priors import Priors, as_priors
from frmstan.stats.summaries import DEFAULT_PROBS, validate_interval_prob
from frmstan.validation import validate_boolean, validate_choice, validate_method_keywords


@validate_method_keywords
class MLFit(EquivalentNames, LevelPlotMethods, ReportMethods):
    """A maximum likelihood or maximum a posteriori (MAP) fit, as returned by `Model.mle`.

    Random effects, smooths and Gaussian processes are integrated out by the Laplace approximation. `estimates` and `se`
    are on the natural scale. `theta`, `marginal_loglik` and `vcov(full=True)` use the internal scale, on which the
    optimizer works, and all have the same parameter order.
    """

    def __init__(self, model: Model, priors: Priors) -> None:
        self.model, self._solution = model, MLSolution(model.bound_model, priors)

    @classmethod
    def of(cls, model: Model, prior: object) -> "MLFit":
        """Fit `model` by maximum likelihood, or by MAP estimation with `prior`, as `model.mle(prior)` does."""
        priors = as_priors(prior)
        warn_of_ineffective_priors(priors, model.bound_model)
        fit = cls(model, priors)
        for problem in fit.convergence.problems:
            emit_warning(problem)
        return fit

    def __reduce__(self) -> tuple[Any, ...]:
        return MLFit, (self.model, self._solution.priors)

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    @property
    def convergence(self) -> MLConvergence:
        """Convergence diagnostics: `converged`, `singular`, `boundary`, `separation`, `problems` and others."""
        return self._solution.convergence

    @property
    def loglik(self) -> float:
        """The marginal log likelihood at the estimates, including its constants. It never includes a prior."""
        return self._solution.point.loglik

    @property
    def nobs(self) -> int:
        """The number of observations."""
        return self.model.nobs

    @property
    def df(self) -> int:
        """The number of estimated parameters, excluding the effects that are integrated out."""
        return len(self._solution.theta)

    @property
    def aic(self) -> float:
        """The Akaike information criterion: -2 * loglik + 2 * df."""
        return self._solution.aic

    @property
    def bic(self) -> float:
        """The Bayesian information criterion: -2 * loglik + log(nobs) * df."""
        return self._solution.bic

    @property
    def estimates(self) -> "pd.Series[float]":
        """The estimates on the natural scale, indexed by brms's parameter names."""
        return pd.Series(self._solution.estimates, self._solution.labels, name="estimate", copy=True)

    @property
    def se(self) -> "pd.Series[float]":
        """The standard errors of `estimates`, by the delta method. They are NaN where `convergence` has a problem."""
        return pd.Series(self._solution.standard_errors, self._solution.labels, name="se", copy=True)

    @property
    def theta(self) -> "pd.Series[float]":
        """The estimates on the internal scale, such as `b_x`, `log_sigma` and the covariance parameter `theta_1`."""
        return pd.Series(self._solution.theta, self._solution.theta_map.labels, name="theta", copy=True)

    def summary(self, prob: float = 0.95) -> MLFitSummary:
        """Return a summary of the estimates, with standard errors and Wald confidence intervals of level `prob`."""
        return summarize_solution(self._solution, validate_interval_prob(prob))

    def equation(self) -> Equation:
        """Return the model in mathematical notation, as `Model.equation` does, with the priors that this fit used."""
        note = "The estimates maximize the marginal likelihood times these priors. A flat prior has no effect."
        return build_equation(self._solution.model_with_fit_priors, [note])

    def vcov(self, full: bool = False) -> pd.DataFrame:
        """Return the covariance matrix of the fixed effects or, with `full=True`, of all of `theta`."""
        solution = self._solution
        labels = solution.theta_map.labels
        table = pd.DataFrame(solution.covariance, labels, labels, copy=True)
        if validate_boolean("full", full):
            return table
        fixed_effects = (
            variable
            for variable in solution.variables
            if sections.get_section_title(variable, solution.model.ir) == sections.COEFFICIENTS_TITLE
        )
        fixed_effect_labels = {label for variable in fixed_effects for label in variable.labels}
        coefficient_labels = [label for label in labels if label in fixed_effect_labels]
        return table.loc[coefficient_labels, coefficient_labels]

    def confint(self, parm: NameSelection = None, level: float = 0.95, method: str = "wald") -> pd.DataFrame:
        """Return confidence intervals of `level` for the parameters in `parm`, or all in `estimates` and `theta`.

        `method` is "wald" or "profile". Profile likelihood intervals are slower to compute, but are more accurate for a
        skewed likelihood, and also work for an sd that is estimated as 0.
        """
        solution, probability = self._solution, validate_interval_prob(level, "level")
        estimates = dict(zip(solution.labels, solution.estimates, strict=True))
        estimates |= dict(zip(solution.theta_map.labels, solution.theta, strict=True))
        labels = select_names(parm, list(estimates), "parm", "parameter")
        if use_profile := validate_choice("method", method, ("wald", "profile")) == "profile":
            solution.require_maximum("Profiling")
        lower, upper = compute_confidence_intervals(solution, labels, probability, use_profile).T
        point_estimates = [estimates[label] for label in labels]
        return pd.DataFrame({"lower": lower, "upper": upper, "estimate": point_estimates}, labels)

    @overload
    def marginal_loglik(self, theta: object, gradient: Literal[False] = False) -> float: ...

    @overload
    def marginal_loglik(self, theta: object, gradient: Literal[True]) -> tuple[float, Array]: ...

    def marginal_loglik(self, theta: object, gradient: bool = False) -> float | tuple[float, Array]:
        """Return the marginal log likelihood at `theta` or, with `gradient=True`, a pair of it and its gradient.

        `theta` is on the internal scale, and has either the order or the names of `fit.theta`. The result is minus
        infinity where the model is undefined, and outside the priors' bounds.
        """
        solution = self._solution
        theta_map, parameter_vector = solution.theta_map, solution.objective.parameter_vector
        with np.errstate(all="ignore"):
            x = theta_map.to_unstandardized(self._validate_theta(theta))
        if validate_boolean("gradient", gradient):
            point = solution.unstandardized_objective.evaluate(x, solution.unstandardized_point, include_priors=False)
            return point.value if parameter_vector.is_feasible(
                x
            ) else -math.inf, point.gradient @ theta_map.inverse_matrix
        with np.errstate(all="ignore"):
            x = parameter_vector.standardize_points(x[None])[0]
        return (
            solution.objective.evaluate(x, solution.point, include_priors=False).value
            if parameter_vector.is_feasible(x)
            else -math.inf
        )

    def _validate_theta(self, theta: Any) -> Array:
        """Return `theta`, which is a sequence or is keyed by name, as an array in the order of `self.theta`."""
        labels = self._solution.theta_map.labels
        if isinstance(theta, Mapping) or (isinstance(theta, pd.Series) and not isinstance(theta.index, pd.RangeIndex)):
            if set(theta.keys()) != set(labels):
                raise FrmstanError(f"theta must have the names of fit.theta, which are {format_names(labels, 20)}.")
            theta = [theta[label] for label in labels]
        values = np.asarray(theta)
        if values.shape != (len(labels),) or values.dtype.kind not in "iuf":
            raise FrmstanError(
                f"theta must be {len(labels)} numbers, in the order of fit.theta: {format_names(labels, 20)}."
            )
        return values.astype(float)

    def fitted(
        self,
        newdata: object = None,
        re_formula: object = None,
        *,
        scale: str = "response",
        dpar: str | None = None,
        probs: Sequence[float] = DEFAULT_PROBS,
        **options: Unpack[PredictionOptions],
    ) -> pd.DataFrame:
        """Return the expected response of each observation, with Wald standard errors and confidence intervals.

        `dpar` selects a distributional parameter instead, and scale="linear" the linear predictor. `probs` sets the
        limits of the intervals. See `Posterior.posterior_epred` for the other arguments.

        If the rows have a new group (`allow_new_levels=True`), a new point of an exact `gp()` or a new latent residual,
        the result is instead the median, median absolute deviation and quantiles of a simulation.
        """
        return predict.summarize_fitted(self._solution, newdata, re_formula, scale, dpar, probs, options)

    def predict(
        self,
        newdata: object = None,
        re_formula: object = None,
        *,
        probs: Sequence[float] = DEFAULT_PROBS,
        **options: Unpack[PredictionOptions],
    ) -> pd.DataFrame:
        """Return a summary of simulated new responses for each observation, with prediction intervals at `probs`.

        The simulation includes the uncertainty of the estimates. `fitted` gives the expected response without
        simulation error. See `Posterior.posterior_epred` for the other arguments.
        """
        return predict.summarize_predictions(self._solution, newdata, re_formula, probs, options)

    def residuals(self, newdata: object = None, re_formula: object = None, *, resp: str | None = None) -> Any:
        """Return the response minus its expected value at the estimates, for each observation.

        See `Posterior.posterior_epred` for `newdata`, `re_formula` and `resp`.
        """
        return predict.compute_residuals(self._solution, newdata, re_formula, resp)

    def conditional_effects(
        self,
        effects: str | Sequence[str] | None = None,
        conditions: object = None,
        int_conditions: Any = None,
        re_formula: object = "~0",
        *,
        prob: float = 0.95,
        **options: Any,
    ) -> ConditionalEffects:
        """Return conditional effects, with the curve at the estimates and a Wald confidence band of level `prob`.

        The tables and the other arguments are those of `Posterior.conditional_effects`. The curve and the band are
        simulated instead for random effects in `re_formula`, an exact `gp()`, `spaghetti=True` or
        method="posterior_predict".
        """
        return predict.compute_conditional_effects(
            self._solution, effects, conditions, int_conditions, re_formula, prob, options
        )

    def _prepare_inference(self, re_formula: object, options: Mapping[str, Any]) -> tuple[Draws, Inference]:
        return predict.prepare_wald_inference(self._solution, re_formula, options)

    def fixef(self, pars: NameSelection = None, probs: Sequence[float] = DEFAULT_PROBS) -> pd.DataFrame:
        """Return the fixed effects, or those in `pars`, with Wald standard errors and intervals at `probs`."""
        return predict.summarize_coefficients(self._solution, pars, probs)

    def ranef(
        self, pars: NameSelection = None, groups: NameSelection = None, probs: Sequence[float] = DEFAULT_PROBS
    ) -> dict[str, Any]:
        """Return the conditional modes of the random effects, by grouping factor: `ranef()["g"]["x"]` is a table.

        `pars` selects coefficients, `groups` selects grouping factors, and `probs` sets the limits of the intervals.
        The standard errors include the uncertainty of the other parameters.
        """
        return predict.summarize_group_effects(self._solution, False, pars, groups, probs)

    def coef(
        self, pars: NameSelection = None, groups: NameSelection = None, probs: Sequence[float] = DEFAULT_PROBS
    ) -> dict[str, Any]:
        """Return the sums of the fixed and random effects, with the same arguments and format as `ranef`."""
        return predict.summarize_group_effects(self._solution, True, pars, groups, probs)

    def varcorr(self) -> dict[str, Any]:
        """Return the estimated standard deviations, correlations and covariances of the random effects.

        The format is that of `Posterior.varcorr`, with point estimates only. Use `confint` for intervals.
        """
        return predict.tabulate_covariances(self._solution)

    def sample(
        self,
        *args: Any,
        prior: object = None,
        sample_prior: str | bool | None = None,
        laplace: bool = False,
        bounds: float | None = None,
        **arguments: Any,
    ) -> Posterior:
        """Sample with NUTS, starting near the estimates, and return a `Posterior` that also has `theta`'s variables.

        By default, the target is the posterior of `model.sample()`, including default priors.

        - `prior`: for each parameter, it overrides the prior of a MAP fit, which overrides that of the model.
          prior="likelihood" samples the likelihood alone, which implies flat priors on the internal scale.
        - `sample_prior`: the same as in `Model`.
        - `laplace`: True integrates the random effects out by the Laplace approximation. It requires nutpie.
        - `bounds`: with prior="likelihood", restricts each internal parameter to its estimate plus or minus this many
          standard errors.

        Other arguments are those of `Model.sample`.
        """
        from frmstan.mle.mcmc import dispatch

        solution, sample_arguments = self._solution, dispatch.bind_sample_arguments(args, arguments)
        laplace = validate_boolean("laplace", laplace)
        if isinstance(prior, str) and prior == "likelihood":
            return wrap_draws(dispatch.sample_likelihood(solution, sample_prior, laplace, bounds, sample_arguments))
        if bounds is not None:
            raise FrmstanError(
                'bounds requires prior="likelihood". For the bounds of a prior, use set_prior(lb=, ub=).'
            )
        changes = dispatch.resolve_prior_changes(solution, self.model.bound_model, prior, sample_prior)
        model = self.model.update(**changes) if changes else self.model
        if laplace:
            draws = dispatch.sample_marginal_posterior(solution, model.bound_model, sample_arguments)
        else:
            draws = dispatch.sample_posterior(
                solution,
                model.bound_model,
                sample_arguments,
                lambda updated: model.sample(**updated.to_keywords()).draws,
            )
        return wrap_draws(draws, model)

    def metropolis(
        self,
        chains: int = 4,
        draws: int = 1000,
        warmup: int = 200,
        seed: int | None = None,
        *,
        thin: int = 3,
        tune: object = None,
    ) -> Posterior:
        """Sample the fit's objective by random-walk Metropolis, and return a `Posterior`.

        The target is the marginal likelihood, times the priors of a MAP fit. Each of `chains` discards `warmup`
        iterations, and then keeps one in `thin` until it has `draws`. `seed` makes the draws reproducible.

        Proposals are normal with covariance `vcov(full=True)`, and their sds are multiplied by `tune`: one number, or
        one per parameter. Its default is 2.38 divided by the square root of the number of parameters.
        """
        from frmstan.mle.mcmc import metropolis

        post = wrap_draws(metropolis.run_metropolis(self._solution, chains, draws, warmup, seed, thin, tune))
        post.warn_of_trouble()
        return post

    def check_laplace(self, chains: int = 2, draws: int = 500, **arguments: Any) -> pd.DataFrame:
        """Check the Laplace approximation against NUTS on the same density, with the random effects sampled.

        The result has one row per internal parameter. `z_shift` is the posterior mean minus the estimate, in posterior
        sds, and `sd_ratio` is the posterior sd divided by the Wald standard error. A large discrepancy gives a warning.
        `chains`, `draws` and other `arguments` are those of `Model.sample`.
        """
        from frmstan.mle.mcmc import laplace_check

        return laplace_check.compare_with_nuts(self._solution, {"chains": chains, "draws": draws, **arguments})


def anova(*fits: object, **named_fits: object) -> pd.DataFrame:
    """Return likelihood-ratio tests of nested `MLFit`s to the same data, in the layout of lme4's `anova`.

    To name the models, pass them as keyword arguments or in a dict. They are sorted by their number of parameters, and
    each is tested against the one before it. A pair that is known not to be nested gets a warning and no p-value.
    `attrs["notes"]`, which is printed too, says where nesting is unverified or the p-value is conservative.
    """
    return tabulate_likelihood_ratio_tests(collect_fits(anova, fits, named_fits, _get_solution))


def _get_solution(name: str, fit: object) -> MLSolution:
    """Return the solution of the `MLFit` `fit`. `name` identifies it in the error message."""
    if not isinstance(fit, MLFit):
        raise FrmstanError(
            f"'{name}' is a {type(fit).__name__}. anova() takes results of model.mle(). For posteriors, use compare()."
        )
    return fit._solution
