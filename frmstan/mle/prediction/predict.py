"""Predictions and coefficient tables of a maximum likelihood fit, in the same formats as those of a posterior."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from frmstan.draws.columns import NameSelection
from frmstan.draws.container import Draws
from frmstan.errors import FrmstanError
from frmstan.families.links import LINKS
from frmstan.ir.correlated_response import CorrelatedResponse
from frmstan.ir.expr import Array
from frmstan.ir.model import GroupBlock, GroupLevelTerm
from frmstan.ir.traversal import expand_definitions, has_any_node
from frmstan.mle.prediction import delta_method
from frmstan.mle.prediction.wald_inference import WaldInference
from frmstan.mle.solution import MLSolution
from frmstan.plots.effects import ConditionalEffects
from frmstan.posterior import coefficients, sections, varcorr
from frmstan.prediction import quantities
from frmstan.prediction.arguments import PredictionOptions
from frmstan.prediction.context import PredictionContext
from frmstan.prediction.effects import conditional
from frmstan.prediction.new_levels import find_excluded_group_terms, get_group_effect_terms, get_predictor_terms
from frmstan.prediction.predict import report_fitted, report_predictions, report_residuals
from frmstan.prediction.tables import tabulate_row_statistics
from frmstan.stats.summaries import DEFAULT_PROBS, compute_interval_probs, format_statistic_names, validate_probs
from frmstan.terms.gp.exact import ExactGPTerm
from frmstan.validation import make_rng, validate_choice

_REAL_LINE = (-math.inf, math.inf)


@dataclass(frozen=True)
class _WaldSummaryOptions(coefficients.SummaryOptions):
    """Summary options that give delta-method statistics instead of sample statistics."""

    summarizer: delta_method.WaldSummarizer

    @classmethod
    def from_summarizer(cls, summarizer: delta_method.WaldSummarizer) -> _WaldSummaryOptions:
        return cls(True, False, summarizer.probs, summarizer)

    def summarize_draws(self, draws: Array, names: Sequence[str] | None) -> pd.DataFrame:
        return pd.DataFrame(
            self.summarizer(draws),
            None if names is None else list(names),
            format_statistic_names(self.summarizer.probs),
        )


class _PointSummaryOptions(coefficients.SummaryOptions):
    """Summary options that give only the point estimate, which is the first draw."""

    def summarize_draws(self, draws: Array, names: Sequence[str] | None) -> pd.DataFrame:
        return pd.DataFrame({"Estimate": draws[0]}, None if names is None else list(names))


def summarize_fitted(
    solution: MLSolution,
    newdata: object,
    re_formula: object,
    scale: str,
    dpar: str | None,
    probs: Sequence[float],
    options: PredictionOptions,
) -> pd.DataFrame:
    """Return the expected response or `dpar` for each row of `newdata` on `scale`, with its uncertainty.

    The standard error and the quantiles at `probs` come from the delta method. They are simulated instead if the rows
    have new levels or other latent values that `solution` does not estimate.
    """
    _reject_draw_options(options)
    is_linear = validate_choice("scale", scale, ("response", "linear")) == "linear"
    build_expr = quantities.build_linpred_expr if is_linear else quantities.build_mean_expr
    point_context = PredictionContext(delta_method.build_point_estimate_draws(solution), newdata, re_formula, **options)
    blocks = _find_included_blocks(solution, re_formula)
    point_context.prepare_expr(expand_definitions(build_expr(point_context, dpar)))
    has_new_levels = options.get("allow_new_levels") and any(
        block.get_grouping(point_context.frame).new_levels for block in blocks
    )
    if has_new_levels or point_context.has_simulated_latents:
        draws = delta_method.simulate_normal_draws(solution, True, point_context.rng)
        context = PredictionContext(draws, newdata, re_formula, **options)
        return report_fitted(context, scale, dpar, summary=True, robust=True, probs=probs)
    context = PredictionContext(delta_method.perturb_estimates(solution, bool(blocks)), newdata, re_formula, **options)
    summarizer = _create_summarizer(solution, probs, _REAL_LINE if is_linear else _get_value_range(context, dpar))
    quantity = quantities.to_quantity(build_expr(context, dpar))
    statistics = np.concatenate([summarizer(values) for _, values in context.evaluator.iterate_row_blocks(quantity)])
    return tabulate_row_statistics(context, statistics, summarizer.probs)


def summarize_predictions(
    solution: MLSolution, newdata: object, re_formula: object, probs: Sequence[float], options: PredictionOptions
) -> pd.DataFrame:
    """Summarize responses for `newdata` that are simulated with the uncertainty of the estimates in `solution`."""
    _reject_draw_options(options)
    solution.require_maximum("predict()")
    has_group_effects = bool(_find_included_blocks(solution, re_formula))
    draws = delta_method.simulate_normal_draws(solution, has_group_effects, _spawn_parameter_rng(options))
    return report_predictions(
        PredictionContext(draws, newdata, re_formula, **options), summary=True, robust=False, probs=probs
    )


def compute_residuals(solution: MLSolution, newdata: object, re_formula: object, resp: str | None) -> Any:
    """Return the response `resp` minus its expected value at the estimates in `solution`, for each row of `newdata`."""
    context = PredictionContext(delta_method.build_point_estimate_draws(solution), newdata, re_formula, resp=resp)
    table = report_residuals(context, "posterior_epred", summary=True, robust=False, probs=DEFAULT_PROBS)
    return table["Estimate"].rename("residual")


def compute_conditional_effects(
    solution: MLSolution,
    effects: str | Sequence[str] | None,
    conditions: object,
    int_conditions: Any,
    re_formula: object,
    prob: float,
    options: Mapping[str, Any],
) -> ConditionalEffects:
    """Return the conditional `effects` with intervals of level `prob`. `options` has the public method's keywords."""
    _reject_draw_options(options)
    method = options.get("method", "posterior_epred")
    has_random_effects = bool(_find_included_blocks(solution, re_formula))
    has_random_effects |= any(isinstance(term, ExactGPTerm) for term in get_predictor_terms(solution.model.ir))
    if has_random_effects or options.get("spaghetti") or quantities.METHOD_ALIASES.get(method) == "posterior_predict":
        solution.require_maximum("conditional_effects() with simulated intervals")
        draws = delta_method.simulate_normal_draws(solution, has_random_effects, _spawn_parameter_rng(options))
        interval = conditional.IntervalMethod(
            "simulated", conditional.make_credible_interval_method(prob, True).summarize
        )
    else:
        draws = delta_method.perturb_estimates(solution, False)
        if quantities.METHOD_ALIASES.get(method) == "posterior_linpred":
            value_range = _REAL_LINE
        else:
            value_range = _get_value_range(PredictionContext(draws, resp=options.get("resp")), options.get("dpar"))
        summarizer = _create_summarizer(solution, compute_interval_probs(prob), value_range)
        interval = conditional.IntervalMethod("wald", summarizer)
    return conditional.conditional_effects(draws, interval, effects, conditions, int_conditions, re_formula, **options)


def prepare_wald_inference(
    solution: MLSolution, re_formula: object, options: Mapping[str, Any]
) -> tuple[Draws, WaldInference]:
    """Return the delta method's steps for a quantity of `solution` with the terms of `re_formula`, and their summary.

    `options` has the public method's keywords.
    """
    _reject_draw_options(options)
    if options.get("allow_new_levels"):
        raise FrmstanError(
            "The delta method does not apply to the simulated effects of new levels. Omit allow_new_levels, and set "
            'the effects to zero or integrate over them with groups="marginal".'
        )
    has_group_effects = bool(_find_included_blocks(solution, re_formula))
    other_terms = (term for term in get_predictor_terms(solution.model.ir) if not isinstance(term, GroupLevelTerm))
    if has_group_effects or any(has_any_node(term.expr, solution.objective.latent_parameters) for term in other_terms):
        draws = delta_method.perturb_estimates(solution, True)
    else:
        draws = delta_method.perturb_outer_estimates(solution)
    probs = _create_summarizer(solution, options.get("probs", DEFAULT_PROBS), _REAL_LINE).probs
    return draws, WaldInference(
        solution.uncertainty, bool(solution.convergence.separation), draws.ndraws, probs, _resolve_df(solution, options)
    )


def _resolve_df(solution: MLSolution, options: Mapping[str, Any]) -> float:
    """Return the degrees of freedom "df" in `options`, which default to infinity.

    None selects glmmTMB's rule: the residual degrees of freedom if `solution` is an ordinary linear regression.
    """
    df = options.get("df", math.inf)
    if df is None:
        response, *others = solution.model.ir.responses
        is_independent = not (others or solution.objective.laplace or isinstance(response, CorrelatedResponse))
        is_regression = is_independent and response.family == "gaussian" and "sigma" not in response.predictors
        residual_df = max(solution.model.frame.row_count - len(solution.theta), 1)
        return residual_df if is_regression and options.get("dpar") in (None, "mu") else math.inf
    if not isinstance(df, Real) or not float(df) >= 1:
        raise FrmstanError(f"df must be a number of at least 1, or math.inf for the normal distribution, not {df!r}.")
    return float(df)


def summarize_coefficients(solution: MLSolution, pars: NameSelection, probs: Sequence[float]) -> pd.DataFrame:
    """Return the population-level coefficients in `pars`, with Wald quantiles at `probs` clipped to their bounds."""
    options = _WaldSummaryOptions.from_summarizer(_create_summarizer(solution, probs, _REAL_LINE))
    table = coefficients.fixef(delta_method.perturb_estimates(solution, False), None, options)
    if solution.objective.parameter_vector.has_bounds:
        ir = solution.model.ir
        labels = [
            label
            for variable in ir.variables
            if sections.get_section_title(variable, ir) == sections.COEFFICIENTS_TITLE
            for label in variable.labels
        ]
        lower, upper = np.transpose([solution.get_bounds(label) for label in labels])
        table.iloc[:, 2:] = table.iloc[:, 2:].clip(lower, upper, axis=0)
    return table.loc[coefficients.select_names(pars, list(table.index), "pars", "coefficient")]


def summarize_group_effects(
    solution: MLSolution, include_population: bool, pars: NameSelection, groups: NameSelection, probs: Sequence[float]
) -> dict[str, Any]:
    """Return the conditional modes of `pars` in `groups`. `include_population` adds the fixed effects."""
    options = _WaldSummaryOptions.from_summarizer(_create_summarizer(solution, probs, _REAL_LINE))
    return coefficients.summarize_by_level(
        delta_method.perturb_estimates(solution, False), include_population, pars, groups, options
    )


def tabulate_covariances(solution: MLSolution) -> dict[str, Any]:
    """Return the estimated sds, correlations and covariances in `solution`."""
    return varcorr.varcorr(delta_method.build_point_estimate_draws(solution), _PointSummaryOptions(True, False, ()))


def _find_included_blocks(solution: MLSolution, re_formula: object) -> list[GroupBlock]:
    """Return the blocks of group effects in `solution` that `re_formula` includes."""
    model = solution.model
    excluded_terms = find_excluded_group_terms(model.ir, model.frame, re_formula)
    return [term.block for term in get_group_effect_terms(model.ir) if term not in excluded_terms]


def _create_summarizer(
    solution: MLSolution, probs: object, value_range: tuple[float, float]
) -> delta_method.WaldSummarizer:
    """Validate `probs`, and return the summarizer for a quantity of `solution` that lies in `value_range`."""
    validated_probs = validate_probs(probs)
    if not all(0 < prob < 1 for prob in validated_probs):
        raise FrmstanError(f"probs must be strictly between 0 and 1 for a Wald interval, not {probs!r}.")
    return delta_method.WaldSummarizer(validated_probs, value_range, solution)


def _get_value_range(context: PredictionContext, dpar: str | None) -> tuple[float, float]:
    """Return the range of the inverse link for `dpar`, or by default for the expected response in `context`."""
    if dpar is None and quantities.has_categories(context):
        return 0, 1
    lower, upper = LINKS.get(context.response.links.get(dpar or "mu", ""), LINKS["identity"]).inverse_range.endpoints
    # An expected number of successes is not a probability, even where it is below 1.
    return lower, math.inf if dpar is None and context.response.observed.value.max() > 1 else upper


def _spawn_parameter_rng(options: Any) -> np.random.Generator:
    """Return a generator for the seed in `options`, independent of the one that simulates new levels and responses."""
    return make_rng(options.get("seed")).spawn(1)[0]


def _reject_draw_options(options: Any) -> None:
    """Raise `FrmstanError` if `options` has an argument that applies only to posterior draws."""
    for name in ("ndraws", "draw_ids", "robust", "hdi"):
        if name in options:
            raise FrmstanError(f"A maximum-likelihood fit has no draws, so omit {name}, or use fit.sample().")
