"""Integrates out the per-row latent values of `mi()` and `me()`, and recovers them from their conditional posterior.

Suppose that a row's latent value is normal with mean `m` and sd `t`, and that it enters the mean of one other normal
density with slope `d`. If that density has sd `s`, its marginal has the latent value replaced by `m`, and the variance
`s^2 + (d t)^2`.
"""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from frmstan.families.distributions.continuous import normal, std_normal
from frmstan.ir.evaluator import Evaluator
from frmstan.ir.expr import (
    Array,
    Data,
    Expr,
    Let,
    Parameter,
    Size,
    StdNormalDraw,
    const,
    get_concrete_shape,
    is_call_to,
    let,
)
from frmstan.ir.functions.arrays import broadcast_like, sum_elements
from frmstan.ir.functions.elementwise import log, sqrt, square
from frmstan.ir.model import Density, is_unbounded
from frmstan.ir.traversal import has_any_node, substitute
from frmstan.passes.analysis.linear_structure import find_linear_coefficient, match_imputed_column
from frmstan.passes.analysis.row_dependence import RowSubset
from frmstan.passes.plan import MARGINALIZATION_DESCRIPTION, Plan
from frmstan.passes.scopes import make_draw_scope

_MAX_SEGMENTS = 8  # per density; each variable with missing values doubles their number


@dataclass(frozen=True, eq=False)
class _NormalSegment:
    """A normal density restricted to the rows in `row_mask`. `y`, `mean` and `sd` are defined on all rows."""

    y: Expr
    mean: Expr
    sd: Expr
    row_mask: Array
    subset_labels: tuple[str, ...] = ()  # one for each restriction; they name the subset in Stan

    def has_parameter(self, parameter: Parameter) -> bool:
        return any(has_any_node(expr, {parameter}) for expr in (self.y, self.mean, self.sd))

    def restrict_rows(self, row_mask: Array, label: str) -> _NormalSegment:
        """Return the part of this segment that lies in `row_mask`, with `label` added to its name."""
        return replace(self, row_mask=self.row_mask & row_mask, subset_labels=(*self.subset_labels, label))

    def build_density(self, original: Density) -> Density:
        """Return this segment as a density with the role and section of `original`."""
        y, mean, sd = self.y, self.mean, self.sd
        if self.subset_labels:
            name = "_".join(self.subset_labels)
            subset = RowSubset(y.shape[0], np.flatnonzero(self.row_mask), name, "rows by missingness pattern")
            y, mean, sd = map(subset.restrict_expr, (y, mean, sd))
        comment = f"rows with {' and '.join(self.subset_labels)}" if self.subset_labels else original.comment
        return replace(original, expr=normal(mean, sd).log_density(y), comment=comment)


type SegmentsByDensity = dict[Density, list[_NormalSegment]]


def marginalize_latent_values(plan: Plan) -> Plan:
    """Integrate out each latent column in `plan` that is normal and enters only the means of normal densities.

    Columns that appear in the fewest densities go first, because removing one can make its own predictors eligible.
    """
    densities = plan.model.densities
    segments = {
        density: [segment]
        for density in densities
        if plan.has_original_density(density) and (segment := _match_normal_density(plan, density))
    }
    original_segments = dict(segments)
    candidates = [
        latent for density, (segment,) in segments.items() if (latent := _LatentColumn.from_density(density, segment))
    ]

    def count_uses(latent: _LatentColumn) -> int:
        return sum(has_any_node(density.expr, {latent.parameter}) for density in densities)

    for latent in sorted(candidates, key=count_uses):
        parameter = latent.parameter
        other_exprs = (density.expr for density in densities if density not in segments)
        if not plan.has_other_parameters([parameter]) or any(has_any_node(expr, {parameter}) for expr in other_exprs):
            continue
        key = f"integrate out {parameter.name}"
        if rejection_reason := latent.find_rejection_reason(segments):
            plan = plan.record_skipped_pass(key, rejection_reason)
            continue
        decision = plan.make_decision(key, (False, True), True, "all densities that involve this variable are normal")
        plan = plan.record_decision(decision, MARGINALIZATION_DESCRIPTION.format(parameter.name))
        if decision.value:
            plan, segments = latent.marginalize(plan, segments)
    for density in (density for density in segments if segments[density] != original_segments[density]):
        plan = plan.replace_density(density, *(segment.build_density(density) for segment in segments[density]))
    return plan


def _match_normal_density(plan: Plan, density: Density) -> _NormalSegment | None:
    """Return `density` as one segment if it is normal over the rows of a response in `plan`, else None."""
    expr = density.expr
    if not is_call_to(expr, normal.log_density, std_normal.log_density):
        return None
    if all(expr.args[0].shape != (response.row_count,) for response in plan.model.responses):
        return None
    y, mean, sd = expr.args if is_call_to(expr, normal.log_density) else (*expr.args, const(0), const(1))
    return _NormalSegment(y, mean, sd, np.ones(get_concrete_shape(y), dtype=bool))


@dataclass(frozen=True, eq=False)
class _LatentColumn:
    """A `column` with a normal `density`, whose rows in `missing_mask` are the elements of `parameter`."""

    parameter: Parameter
    column: Expr
    density: Density
    observed_values: Data | None  # the column with 0 in the missing rows, or None if all rows are latent
    missing_mask: Array

    @classmethod
    def from_density(cls, density: Density, segment: _NormalSegment) -> _LatentColumn | None:
        """Return the outcome of `density`, given as `segment`, or None unless it has unbounded latent values."""
        column = segment.y
        definition = column.definition if isinstance(column, Let) else column
        if isinstance(definition, Parameter) and is_unbounded(definition):
            return cls(definition, column, density, None, segment.row_mask)
        if (match := match_imputed_column(definition)) is None or not is_unbounded(match[1]):
            return None
        observed, parameter = match
        values = Evaluator({parameter: np.full((1, *get_concrete_shape(parameter)), np.nan)})(column)[0]
        name = observed.name.removesuffix("_observed")
        comment = f"{name}, with 0 where it is missing"
        observed_values = Data(
            name, np.nan_to_num(values), shape=column.shape, comment=comment, section=observed.section
        )
        return cls(parameter, column, density, observed_values, np.isnan(values))

    def _find_dependents(self, segments: SegmentsByDensity) -> list[_NormalSegment]:
        """Return the `segments` of other densities that depend on the parameter."""
        others = (segment for density in segments if density is not self.density for segment in segments[density])
        return [segment for segment in others if segment.has_parameter(self.parameter)]

    def find_rejection_reason(self, segments: SegmentsByDensity) -> str:
        """Return why the column cannot be integrated out of `segments`, or an empty string if it can."""
        priors, dependents = segments[self.density], self._find_dependents(segments)
        other_exprs = [expr for segment in priors for expr in (segment.mean, segment.sd)]
        other_exprs += [expr for segment in dependents for expr in (segment.y, segment.sd)]
        is_used_elsewhere = any(has_any_node(expr, {self.parameter}) for expr in other_exprs)
        if is_used_elsewhere or not all(map(self._find_slope, dependents)):
            return "the variable enters another density non-linearly, or through an argument other than the mean"
        if len(priors) > 1 or np.max(sum(segment.row_mask & self.missing_mask for segment in dependents)) > 1:
            return "a latent value enters more than one other density"
        if self.observed_values is not None and 2 * len(dependents) > _MAX_SEGMENTS:
            return "too many variables have missing values"
        return ""

    def _find_slope(self, dependent: _NormalSegment) -> Expr | None:
        """Return the coefficient of the column in the mean of `dependent`, or None if that is not linear row by row."""
        if dependent.y.shape != self.column.shape:
            return None
        return find_linear_coefficient(dependent.mean, self.column, self.parameter)

    def marginalize(self, plan: Plan, segments: SegmentsByDensity) -> tuple[Plan, SegmentsByDensity]:
        """Return `plan` with the parameter drawn from its conditional posterior, and the marginalized `segments`."""
        (prior,), name, section = segments[self.density], self.parameter.name, self.parameter.section
        replacements = {prior: self._restrict_to_observed(prior)}
        # The conditional mean's shift and the conditional sd, both in units of the prior sd.
        mean_shift: Expr = const(0)
        sd_ratio: Expr = const(1)
        for dependent in self._find_dependents(segments):
            slope = self._find_slope(dependent)
            assert slope is not None
            mean, loading = substitute(dependent.mean, {self.column: prior.mean}), slope * prior.sd
            sd = let(
                f"sd_without_{name}",
                sqrt(square(dependent.sd) + square(loading)),
                f"with {name} integrated out",
                section,
            )
            marginal = replace(dependent, mean=mean, sd=sd)
            if self.observed_values is not None:
                marginal = marginal.restrict_rows(self.missing_mask, f"{self.observed_values}_missing")
            replacements[dependent] = [*self._restrict_to_observed(dependent), marginal]
            indicator: Expr = const(1)
            if dependent.subset_labels:
                indicator = Data(
                    "_".join(dependent.subset_labels),
                    dependent.row_mask * 1.0,
                    shape=dependent.y.shape,
                    comment="1 in these rows",
                )
            mean_shift += indicator * loading * (dependent.y - mean) / square(sd)
            sd_ratio = sd_ratio * (indicator * dependent.sd / sd + (1 - indicator))
        conditional_mean, conditional_sd = prior.mean + prior.sd * mean_shift, prior.sd * sd_ratio
        if self.observed_values is not None:
            missing_rows = RowSubset(self.column.shape[0], np.flatnonzero(self.missing_mask), name, section)
            missing_rows.subset_dim = cast(Size, self.parameter.shape[0])
            conditional_mean, conditional_sd = map(missing_rows.restrict_expr, (conditional_mean, conditional_sd))
        z = StdNormalDraw(f"noise_{name}", shape=self.parameter.shape)
        log_jacobian = sum_elements(log(broadcast_like(conditional_sd, z)))
        scope = make_draw_scope("values", name)
        plan = plan.reparameterize({self.parameter: conditional_mean + conditional_sd * z}, {}, log_jacobian, scope)
        return plan, {
            density: [replacement for segment in current for replacement in replacements.get(segment, [segment])]
            for density, current in segments.items()
        }

    def _restrict_to_observed(self, segment: _NormalSegment) -> list[_NormalSegment]:
        """Return `segment` restricted to the observed rows, as a list that is empty if all rows are latent."""
        if self.observed_values is None:
            return []
        y, mean = (substitute(expr, {self.column: self.observed_values}) for expr in (segment.y, segment.mean))
        return [replace(segment, y=y, mean=mean).restrict_rows(~self.missing_mask, f"{self.observed_values}_observed")]
