"""The intraclass correlation (ICC) on the link scale, by Nakagawa, Johnson and Schielzeth (2017)."""

import math
from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd

from frmstan.binding.response.additions import read_likelihood_weights
from frmstan.draws.container import Draws
from frmstan.errors import FrmstanError
from frmstan.estimates.estimates import Estimates, Inference
from frmstan.ir.correlated_response import AutocorrelationTerm, CorrelatedResponse
from frmstan.ir.evaluator import Evaluator
from frmstan.ir.expr import Array, Expr, const, sum_exprs
from frmstan.ir.functions.elementwise import exp, greater, inv, log1p, square, where
from frmstan.ir.model import EffectBlock, GenericTerm, GroupLevelTerm
from frmstan.prediction.context import PredictionContext
from frmstan.prediction.imputations import build_imputation_contexts
from frmstan.reporting import variance_components
from frmstan.reporting.coefficients import has_addition
from frmstan.terms.category_specific import find_category_specific_calls

_LOGISTIC_VARIANCE, _GUMBEL_VARIANCE = math.pi**2 / 3, math.pi**2 / 6
_LATENT_VARIANCES = {"logit": _LOGISTIC_VARIANCE, "probit": 1, "cloglog": _GUMBEL_VARIANCE}
# By family and link: the residual variance of a row on the link scale, from its distributional parameters.
_RESIDUAL_VARIANCES: dict[tuple[str, str], Callable[[Mapping[str, Expr]], Expr]] = {
    **{(name, "identity"): lambda dpars: square(dpars["sigma"]) for name in ("gaussian", "skew_normal", "lognormal")},
    ("student", "identity"): lambda dpars: where(
        greater(dpars["nu"], 2), square(dpars["sigma"]) * dpars["nu"] / (dpars["nu"] - 2), math.inf
    ),
    ("Gamma", "log"): lambda dpars: log1p(inv(dpars["shape"])),
    ("exponential", "log"): lambda dpars: const(_GUMBEL_VARIANCE),
    ("cox", "log"): lambda dpars: const(_GUMBEL_VARIANCE),
    ("weibull", "log"): lambda dpars: _GUMBEL_VARIANCE / square(dpars["shape"]),
    ("loglogistic", "log"): lambda dpars: _LOGISTIC_VARIANCE / square(dpars["shape"]),
}
# By family, for the log link: the squared coefficient of variation at the `mean`, from the other parameters.
_SQUARED_VARIATIONS: dict[str, Callable[[float, Mapping[str, Array]], Array | float]] = {
    "poisson": lambda mean, dpars: 1 / mean,
    "geometric": lambda mean, dpars: 1 / mean + 1,
    "negbinomial": lambda mean, dpars: 1 / mean + 1 / dpars["shape"],
    "nbinom2": lambda mean, dpars: 1 / mean + 1 / dpars["shape"],
    "negbinomial2": lambda mean, dpars: 1 / mean + dpars["sigma"],
    "nbinom1": lambda mean, dpars: (1 + dpars["phi"]) / mean,
    "nbinom12": lambda mean, dpars: (1 + dpars["phi"]) / mean + 1 / dpars["psi"],
    "tweedie": lambda mean, dpars: dpars["phi"] * mean ** (dpars["power"] - 2),
}


class _VarianceDecomposition:
    """The variances of the predictor of mu over the rows of `context`, in each of its draws."""

    def __init__(self, context: PredictionContext) -> None:
        self._context = context
        self._submodel, self._response = context.submodel, context.response
        self._validate_model()
        terms_by_block: dict[EffectBlock, list[GroupLevelTerm]] = {}
        self._fixed_terms = []
        for term in self._response.predictors["mu"].terms:
            if isinstance(term, GroupLevelTerm):
                terms_by_block.setdefault(term.block, []).append(term)
            else:
                self._fixed_terms.append(term)
        self.variance_by_group: dict[str, Array] = {}
        self._observation_variance = np.zeros(context.ndraws)
        for block, terms in terms_by_block.items():
            variance = variance_components.compute_random_variance(context, block, terms)
            if variance_components.is_observation_level(block, terms):
                self._observation_variance += variance
            else:
                self.variance_by_group[block.group] = self.variance_by_group.get(block.group, 0) + variance
        if not self.variance_by_group:
            raise FrmstanError("icc() needs a random effect in the main formula whose levels have several rows.")
        self.random_variance: Array = np.sum(list(self.variance_by_group.values()), axis=0)

    @property
    def fixed_variance(self) -> Array:
        """The variance of all terms but the random effects and the offsets."""
        terms = [term for term in self._fixed_terms if term.expr.depends_on_parameters or type(term) is not GenericTerm]
        return variance_components.compute_fixed_variance(self._context, terms)

    def compute_mean(self) -> Array:
        """Return the overall mean of a response with a log link."""
        fixed_mean = exp(sum_exprs(term.expr for term in self._fixed_terms))
        return variance_components.compute_row_mean(self._context, fixed_mean) * np.exp(self.random_variance / 2)

    def compute_residual_variance(self, mean: float | None, per_trial: bool) -> Array:
        """Return the residual variance. `mean` replaces the observed mean count, and `per_trial` ignores `trials()`."""
        context, dpars = self._context, self._response.dpars
        family, link = self._submodel.family.name, self._submodel.family.link
        if (family, link) in _RESIDUAL_VARIANCES:
            variance = variance_components.compute_row_mean(context, _RESIDUAL_VARIANCES[family, link](dpars))
        elif family in ("bernoulli", "binomial", "cumulative") and link in _LATENT_VARIANCES:
            latent_variance = _LATENT_VARIANCES[link] / square(dpars.get("disc", const(1)))
            variance = variance_components.compute_row_mean(context, latent_variance)
            variance = variance if per_trial else variance / self.mean_trial_count
        elif family in _SQUARED_VARIATIONS and link == "log":
            if any(value.shape for name, value in dpars.items() if name != "mu"):
                raise FrmstanError(f"icc() needs one dispersion for the {family} family. Remove its formula.")
            values = {name: context.evaluate_full(value) for name, value in dpars.items() if name != "mu"}
            if mean is None and has_addition(self._submodel, "cens"):
                raise FrmstanError("icc() needs the mean count, which censoring biases. Pass null_model.")
            mean = self._compute_observed_mean() if mean is None else mean
            variance = np.asarray(np.log1p(_SQUARED_VARIATIONS[family](mean, values)))
        else:
            raise FrmstanError(
                f"The {family} family with the {link} link has no residual variance on the link scale, so it has no "
                "ICC. Use varcorr() for the variances of the random effects."
            )
        return variance + self._observation_variance

    @property
    def mean_trial_count(self) -> float:
        """The mean number of trials in a row, which is 1 for any family but the binomial."""
        if self._submodel.family.name != "binomial":
            return 1
        response = self._response
        return float(Evaluator({response.dpars["mu"]: np.ones(1)})(response.distribution.mean()).mean())

    def _compute_observed_mean(self) -> float:
        """Return the mean of the non-missing responses, with the weights of the likelihood."""
        values = self._response.observed.value
        weights = read_likelihood_weights(self._submodel.formula, self._submodel.frame)
        return float(np.nansum(weights * values) / weights[~np.isnan(values)].sum())

    def _validate_model(self) -> None:
        """Raise an error unless the response is a sum of independent terms on the link scale."""
        submodel, response, effects = self._submodel, self._response, self._context.model.ir.user_effects
        terms = response.predictors["mu"].terms if "mu" in response.predictors else ()
        user_code = effects.likelihood_change or effects.predictor_change
        obstacles = {
            "a non-linear formula": submodel.formula.is_nonlinear or "mu" in submodel.formula.nlf_parameters,
            f"the {response.family} family": "mu" not in response.dpars,
            "an autocorrelation structure": isinstance(response, CorrelatedResponse)
            or any(isinstance(term, AutocorrelationTerm) for term in terms),
            "cs()": any(map(find_category_specific_calls, submodel.predictor_builders)),
            "se(), trunc() or rate()": has_addition(submodel, "se", "trunc", "rate"),
            user_code: user_code,
        }
        if reason := next((reason for reason, is_present in obstacles.items() if is_present), None):
            raise FrmstanError(f"icc() is not defined for a model with {reason}. Use varcorr() for its variances.")


def estimate_icc(
    draws: Draws, inference: Inference, resp: str | None, by_group: bool, per_trial: bool, mean: float | None
) -> Estimates:
    """Return the adjusted and unadjusted ICC of the response `resp` in `draws`, in total or `by_group`.

    `inference` summarizes them. See `_VarianceDecomposition.compute_residual_variance` for `per_trial` and `mean`.
    """
    blocks = []
    for decomposition in map(_VarianceDecomposition, build_imputation_contexts(draws, resp=resp)):
        adjusted_total = decomposition.random_variance + decomposition.compute_residual_variance(mean, per_trial)
        totals = {"adjusted": adjusted_total, "unadjusted": adjusted_total + decomposition.fixed_variance}
        variances = decomposition.variance_by_group if by_group else {"": decomposition.random_variance}
        blocks.append(np.array([variance / total for variance in variances.values() for total in totals.values()]).T)
    labels = pd.DataFrame([(group, kind) for group in variances for kind in totals], columns=pd.Index(["group", "ICC"]))
    labels = labels if by_group else labels[["ICC"]]
    notes = []
    if not per_trial and (trial_count := decomposition.mean_trial_count) != 1:
        notes.append(f"The ICC is that of a row of {trial_count:.3g} trials. For single trials, pass per_trial=True.")
    return Estimates(
        labels, np.vstack(blocks), inference, "ICC", tuple(labels.columns), notes=tuple(notes), value_range=(0, 1)
    )


def estimate_mean(draws: Draws, resp: str | None) -> float:
    """Return the median over `draws` of the overall mean of the response `resp`, which has a log link."""
    contexts = build_imputation_contexts(draws, resp=resp)
    return float(np.median([_VarianceDecomposition(context).compute_mean() for context in contexts]))
