"""Skew centering: a non-linear change of variables for a varying intercept whose levels have few discrete responses.

If a level has only failures or only successes, its likelihood is a smooth step, and its standardized effect `u` is
nearly a truncated normal variable. The step moves with the other parameters and sharpens as the `sd` grows, so no
linear map makes `u` independent of them. This map has the slope 1 where the likelihood is flat, and `slope` elsewhere.
With the `direction`, `location` and `width` of `level_likelihood`, and the level's mean `x` of the other terms,

    variance = sd^2 + width^2,    shift = sd (x - location) / variance,    a = shift + (1 - slope) z,
    u = slope z - shift + (|direction| a + direction sqrt(a^2 + smoothing)) / 2.

The last term is a smooth maximum or minimum of `a` and 0. Where `direction` is 0, the map is partial centering. It is
strictly increasing and onto for any summary of the likelihood, so an error in that summary affects only efficiency.
"""

from dataclasses import dataclass

import numpy as np

from frmstan.families.distributions.continuous import std_normal
from frmstan.ir.constraints.bounds import REAL
from frmstan.ir.evaluator import evaluate_constant
from frmstan.ir.expr import Array, Data, Expr, FunctionScope, Parameter, const, let, sum_exprs
from frmstan.ir.functions.arrays import matmul, sum_elements, take
from frmstan.ir.functions.elementwise import log, sqrt, square
from frmstan.ir.model import Density, GroupEffectTerm, PopulationTerm, PredictorTerm, Response
from frmstan.ir.traversal import derive_name, has_any_node
from frmstan.passes.analysis.linear_structure import GroupBlockSet
from frmstan.passes.analysis.segment_sums import make_level_sum_function
from frmstan.passes.analysis.standardization import STANDARDIZED_COMMENT, build_scale_log_jacobian
from frmstan.passes.plan import Plan
from frmstan.passes.reparameterize.marginal_scale import sample_on_marginal_scale
from frmstan.passes.working_model.level_likelihood import LevelLikelihoods
from frmstan.passes.working_model.result import WorkingModel

SKEW_CENTERED = "skew-centred"
SKEW_CENTERING_DESCRIPTION = (
    "{} is skew-centered: a monotone map makes each level's conditional distribution nearly standard normal, even if "
    "all its responses are at one extreme. The weights of the map are data and do not affect the posterior."
)
_FUNCTION_COMMENT = (
    "Skew centering: maps z to the effects sd * u, where u ~ std_normal(). The map is strictly increasing for any "
    "values of its data, which affect only the speed. The last result is the log prior density with the log-Jacobian."
)
_BINARY_FAMILIES = ("bernoulli", "binomial")
# The likelihoods that are log-concave in the linear predictor, so that each level's is unimodal or monotone.
_LINKS_BY_FAMILY = {
    **dict.fromkeys((*_BINARY_FAMILIES, "cumulative"), ("logit", "probit", "cloglog")),
    **dict.fromkeys(("poisson", "negbinomial", "nbinom2", "geometric"), ("log",)),
}
_MIN_LEVELS = 20
_MIN_MONOTONE_FRACTION, _MIN_COUNT_MONOTONE_FRACTION = 0.25, 0.5  # of the levels
_MIN_VARIANCE = 1  # below it, partial centering is as fast for counts and ordinal responses
_MAX_SUMMED_ROWS = 10  # per level, if the map has to evaluate a term in each row, which prevents gains from pooling
# These minimize the Fisher information that `z` has about the sd and `x`, for logistic likelihoods and sds up to 12.
_SMOOTHING = 1.8
_SLOPE_REDUCTION = 0.4


@dataclass(frozen=True)
class SkewCentering:
    """The skew centering of block set `set_index` of `fit`, a varying intercept in the mean of `response`."""

    fit: WorkingModel
    set_index: int
    response: Response
    levels: LevelLikelihoods

    @property
    def block_set(self) -> GroupBlockSet:
        return self.fit.block_sets[self.set_index]

    @property
    def is_binary(self) -> bool:
        return self.response.family in _BINARY_FAMILIES

    @property
    def monotone_fraction(self) -> float:
        """The fraction of the levels whose likelihood is monotone."""
        return float(np.mean(self.levels.direction != 0))

    @property
    def is_profitable(self) -> bool:
        """Whether the gain in mixing is expected to exceed the cost of the map."""
        block_set, terms = self.block_set, _find_other_terms(self.block_set, self.response)
        if block_set.level_count < _MIN_LEVELS or (
            len(block_set.index.value) > _MAX_SUMMED_ROWS * block_set.level_count
            and any(self._build_term_mean(term) is None for term in terms)
        ):
            return False
        if self.is_binary:
            return self.monotone_fraction >= _MIN_MONOTONE_FRACTION
        min_fraction = _MIN_MONOTONE_FRACTION if self.levels.thresholds else _MIN_COUNT_MONOTONE_FRACTION
        return float(self.fit.variances[self.set_index][0]) >= _MIN_VARIANCE and self.monotone_fraction >= min_fraction

    def apply_to_plan(self, plan: Plan) -> Plan:
        """Return `plan` with `z` sampled instead of the effects."""
        if self.is_binary:
            plan = sample_on_marginal_scale(plan, self.fit, self.set_index, self.response, self.levels)
        block_set, levels, declare = self.block_set, self.levels, self._declare_level_data
        (block,), is_monotone = block_set.blocks, np.abs(levels.direction)

        def bind_name(prefix: str, value: Expr, comment: str = "") -> Expr:
            return let(block_set.make_name(prefix), value, comment, block_set.label)

        direction = declare(
            "direction", levels.direction, "direction of a level's likelihood: 1 rising, -1 falling, 0 unimodal"
        )
        location = declare("location", levels.location, "location of its step or its mode")
        squared_width = declare("squared_width", levels.width**2, "squared width of its step or its mode")
        monotone_mask = declare("is_monotone", is_monotone, "abs(direction)")
        reduction = _SLOPE_REDUCTION * is_monotone * levels.width
        slope_numerator = declare("slope_numerator", levels.width - reduction, "width minus slope_offset")
        slope_offset = declare("slope_offset", reduction, "reduces the slope of a monotone level's map")

        sd, comment = block.scale, "mean of the other terms of the linear predictor"
        level_mean = bind_name("level_mean", self._build_level_mean(), comment)
        variance = bind_name("variance", square(sd) + squared_width)
        weight = bind_name("weight", sd / variance)
        shift = bind_name("shift", weight * (level_mean - location))
        slope = bind_name("slope", slope_numerator / (sqrt(variance) - slope_offset), "where the likelihood is steep")
        smoothing = bind_name("smoothing", _SMOOTHING * sd * weight)

        z = Parameter(f"z_{block_set.name}", REAL, shape=shift.shape, comment="skew-centered", section=block_set.label)
        extra_slope = bind_name("extra_slope", 1 - slope, "where the likelihood is flat")
        distance = bind_name("distance", shift + extra_slope * z, "from the step")
        radius = bind_name("radius", sqrt(square(distance) + smoothing))
        comment = "smooth maximum or minimum of the distance and 0"
        ramp = bind_name("ramp", 0.5 * (monotone_mask * distance + direction * radius), comment)
        u = bind_name("u", slope * z - shift + ramp, STANDARDIZED_COMMENT)
        log_jacobian = sum_elements(log(slope + extra_slope * direction * ramp / radius))

        # Given `u`, the ramp is a root of a quadratic, and has the same form in `inverse_distance`.
        shifted_u = block.effects / sd + shift
        inverse_distance = slope * shift + extra_slope * shifted_u
        inverse_radius = sqrt(square(inverse_distance) + slope * smoothing)
        inverse = (shifted_u - 0.5 * (monotone_mask * inverse_distance + direction * inverse_radius)) / slope

        summary = "normal prior, with the Jacobian of the skew centering"
        scope = FunctionScope(
            "skew_center", _FUNCTION_COMMENT, summary=summary, suffix=block_set.name, section=block_set.label
        )
        plan = plan.reparameterize(
            {block.effects: sd * u}, {z: inverse}, build_scale_log_jacobian(block) + log_jacobian, scope
        )
        return plan.replace_density(
            block.density,
            Density("latent", std_normal().log_density(u), section=block_set.label),
            Density("latent", log_jacobian, "Jacobian of the skew centering", block_set.label),
            scope=scope,
        )

    def _declare_level_data(self, prefix: str, values: Array, comment: str) -> Data:
        """Declare the vector `values`, with an element for each level, as data named with `prefix`."""
        block_set = self.block_set
        name, shape = block_set.make_name(prefix), (block_set.level_dim,)
        return Data(name, values, shape=shape, comment=comment, section=block_set.label)

    def _build_level_mean(self) -> Expr:
        """Return each level's weighted mean of the other terms of the linear predictor."""
        block_set, row_dim = self.block_set, self.response.row_count
        level_terms, row_terms = [], []
        for term in _find_other_terms(block_set, self.response):
            if (level_term := self._build_term_mean(term)) is None:
                row_terms.append(term.expr)
            else:
                level_terms.append(level_term)
        if row_terms:
            name, comment = block_set.make_name("row_weight"), "weight of each row in its level's mean"
            weights = Data(name, self.levels.row_weights, shape=(row_dim,), comment=comment, section=block_set.label)
            level_terms.append(make_level_sum_function(block_set, row_dim)(weights, sum_exprs(row_terms)))
        if (thresholds := self.levels.thresholds) is not None:
            threshold_weights = self.levels.compute_threshold_weights(thresholds)
            name, shape = block_set.make_name("threshold_weights"), (block_set.level_dim, *thresholds.shape)
            weights = Data(
                name,
                threshold_weights,
                shape=shape,
                comment="weight of each threshold in each level",
                section=block_set.label,
            )
            level_terms.append(-matmul(weights, thresholds))
        return sum_exprs(level_terms)

    def _build_term_mean(self, term: PredictorTerm) -> Expr | None:
        """Return each level's weighted mean of `term`, or None if that requires the value of `term` in each row."""
        if not term.expr.shape or not term.expr.depends_on_parameters:
            return self._average_data(term.expr)
        if not isinstance(term, PopulationTerm | GroupEffectTerm) or term.covariate.depends_on_parameters:
            return None
        covariate, block_set = self._average_data(term.covariate), self.block_set
        if isinstance(term, PopulationTerm):
            return matmul(covariate, term.coefficient) if term.coefficient.shape else term.coefficient * covariate
        other = GroupBlockSet((term.block,))
        if (parents := block_set.find_parent_levels(other)) is None:
            return None
        name, shape = f"{other.index.name}_of_{block_set.index.name}", (block_set.level_dim,)
        comment = f"level of {other.index.name} that contains each level of {block_set.index.name}"
        index = Data(
            name, parents, shape=shape, kind="index", upper=other.level_dim, comment=comment, section=block_set.label
        )
        return take(term.block.select_effect(term.coefficient_index), index) * covariate

    def _average_data(self, expr: Expr) -> Expr:
        """Return each level's weighted mean of `expr`, which is a scalar or has a row of data for each observation."""
        if not expr.shape:
            return expr
        block_set = self.block_set
        means = block_set.sum_by_level((evaluate_constant(expr).T * self.levels.row_weights).T)
        name, shape = block_set.make_name(derive_name(expr)), (block_set.level_dim, *expr.shape[1:])
        comment = f"level means of {derive_name(expr)}"
        return Data(name, means, shape=shape, comment=comment, section=block_set.label)


def find_skew_centering(plan: Plan, fit: WorkingModel, set_index: int) -> SkewCentering | None:
    """Return the skew centering of block set `set_index` of `fit`, or None if the structure of `plan` prevents it."""
    block_set = fit.block_sets[set_index]
    block, predictors = block_set.blocks[0], [*filter(block_set.get_terms, plan.model.predictors)]
    if len(block_set.coefficients) > 1 or block.centered_only_reason or not block.scale.depends_on_parameters:
        return None
    for response in plan.model.responses:
        if (
            response.links.get("mu") in _LINKS_BY_FAMILY.get(response.family, ())
            and predictors == [response.predictors.get("mu")]
            and block_set.get_covariates(predictors[0]) == [const(1)]
            and plan.has_original_density(response.likelihood)
            and (response.family != "cumulative" or predictors[0] in fit.thresholds)
        ):
            inputs = [term.expr for term in _find_other_terms(block_set, response)]
            inputs += filter(None, [fit.thresholds.get(predictors[0])])
            # The Jacobian is triangular only if no input of the map depends on the effects.
            if not any(has_any_node(plan.substitute_parameters(expr), {block.effects}) for expr in inputs):
                return SkewCentering(fit, set_index, response, LevelLikelihoods(fit, set_index, response))
    return None


def _find_other_terms(block_set: GroupBlockSet, response: Response) -> list[PredictorTerm]:
    """Return the terms of the predictor of the mean of `response` that do not belong to `block_set`."""
    predictor = response.predictors["mu"]
    return [term for term in predictor.terms if term not in block_set.get_terms(predictor)]
