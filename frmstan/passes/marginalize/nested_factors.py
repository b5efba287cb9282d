"""Integrates two nested grouping factors out of a normal likelihood, such as children and their schools.

Once the inner factor is integrated out, its standardized residuals are independent rows of unit variance, each of which
belongs to one level of the outer factor. The outer factor is integrated out of those rows in turn.
"""

from dataclasses import dataclass

import numpy as np

from frmstan.families.distributions.continuous import std_normal
from frmstan.ir.expr import Data, Expr, FunctionScope, Size, const
from frmstan.ir.functions.arrays import take
from frmstan.ir.functions.segments import pad_segments, sum_indexed_segments
from frmstan.ir.model import Density
from frmstan.passes.analysis import unrolled_linalg as unrolled
from frmstan.passes.analysis.conditional_normal import ConditionalNormal, build_level_conditional
from frmstan.passes.analysis.gaussian_likelihood import SUFFICIENT_STATISTICS_SECTION, QRReduction
from frmstan.passes.analysis.level_marginal import build_residual_precision, draw_effects_after_sampling
from frmstan.passes.analysis.linear_structure import MAX_UNROLLED_COEFFICIENTS, GroupBlockSet
from frmstan.passes.analysis.standardization import STANDARDIZED_COMMENT
from frmstan.passes.analysis.unrolled_linalg import ExprMatrix, ExprVector
from frmstan.passes.marginalize.group_effects import find_conjugate_likelihood
from frmstan.passes.marginalize.pooled_levels import PooledMarginalizer, WithinLevelResiduals
from frmstan.passes.plan import Decision, Plan
from frmstan.passes.scopes import MODE_METHOD, REDUCED_METHOD, summarize_likelihood

_FUNCTION_COMMENT = (
    "Integrates two nested grouping factors out of a normal likelihood. Returns the conditional distribution of the "
    "outer effects, and the log likelihood up to a constant. "
    f"Inner factor: {REDUCED_METHOD} Outer factor: {MODE_METHOD}"
)


@dataclass(frozen=True)
class NestedFactors:
    """The `outer` block set, and the marginalizer `inner` of the set nested in it, with its decision `pooling`."""

    outer: GroupBlockSet
    inner: PooledMarginalizer
    pooling: Decision

    @classmethod
    def find(cls, plan: Plan, outer: GroupBlockSet, inner: GroupBlockSet, is_required: bool) -> NestedFactors | None:
        """Return the pair if `inner` is nested in `outer`, and both can be integrated out of a likelihood of `plan`.

        Unless `is_required`, return None also if that would make the gradient much more expensive.
        """
        if max(len(outer.coefficients), len(inner.coefficients)) > MAX_UNROLLED_COEFFICIENTS:
            return None
        likelihood, outer_likelihood = (find_conjugate_likelihood(plan, block_set) for block_set in (inner, outer))
        if not likelihood or not outer_likelihood or likelihood.density is not outer_likelihood.density:
            return None
        if not plan.has_other_parameters({block.effects for block in (*outer.blocks, *inner.blocks)}):
            return None
        marginalizer = PooledMarginalizer(plan, likelihood, inner, QRReduction(plan, likelihood, inner))
        terms = marginalizer.second.terms if marginalizer.second and marginalizer.is_nested else []
        if [(term.block, term.coefficient_index) for term in terms] != outer.coefficients:
            return None
        pooling = marginalizer.decide_pooling(is_required=True)
        is_applied = pooling and pooling.value and (is_required or marginalizer.is_affordable)
        return cls(outer, marginalizer, pooling) if pooling and is_applied else None

    def marginalize_effects(self, plan: Plan) -> Plan:
        """Return `plan` with the effects of both factors integrated out.

        The outer factor's marginal density is the joint density at its conditional mode, times the conditional's
        Jacobian determinant. Unlike a difference of sums of squares, that is accurate for large effects.
        """
        outer, inner, make_binder = self.outer, self.inner, self.outer.make_name_binder
        loadings, parent_index = inner.declare_nested_loadings()
        columns = [
            inner.standardize(column, f"std_loading{m + 1}_") for m, column in enumerate(unrolled.transpose(loadings))
        ]
        residuals, within = inner.standardize(inner.build_pooled_residuals()), inner.build_within_residuals()
        summary = f"{summarize_likelihood(inner.likelihood.response)}, with both grouping factors integrated out"
        scope = FunctionScope(
            "integrate_nested",
            _FUNCTION_COMMENT,
            summary=summary,
            suffix=outer.name,
            section=outer.label,
            result_name="marginal",
        )
        conditional = self._build_conditional(columns, residuals, within, parent_index, scope)

        u_mode = conditional.transform([const(0)] * len(columns), make_binder("u_mode", STANDARDIZED_COMMENT))
        mode_entries = unrolled.multiply_matrix_vector(outer.build_cholesky_factor(), u_mode)
        modes = [make_binder("mode")(value, i) for i, value in enumerate(mode_entries)]
        fitted = unrolled.multiply_matrix_vector(
            unrolled.transpose(columns), [take(mode, parent_index) for mode in modes]
        )
        section = inner.likelihood.density.section
        densities = [
            *inner.build_densities(
                [value - fitted[i] for i, value in enumerate(residuals)], within.subtract_effects(modes)
            ),
            *(Density("likelihood", std_normal().log_density(u), section=section) for u in u_mode),
            Density("likelihood", conditional.log_jacobian, "log determinant of the conditional scale", section),
        ]
        plan = draw_effects_after_sampling(plan, outer, conditional)
        plan = draw_effects_after_sampling(plan, inner.block_set, inner.build_conditional(inner.build_products()))
        return inner.record_decisions(
            plan.replace_density(inner.likelihood.density, *densities, scope=scope), self.pooling
        )

    def _build_conditional(
        self,
        columns: ExprMatrix,
        residuals: ExprVector,
        within: WithinLevelResiduals,
        parent_index: Data,
        scope: FunctionScope,
    ) -> ConditionalNormal:
        """Return the distribution of the outer effects, which the function of `scope` computes.

        Its inputs are the pooled levels' standardized loadings `columns` and `residuals`, the outer level of each in
        `parent_index`, and the variation `within` inner levels.
        """
        outer, make_binder, indices = self.outer, self.outer.make_name_binder, range(len(columns))
        members, last_chunk = self._declare_segments(parent_index)
        precision = build_residual_precision(self.inner.likelihood.sigma)
        within_columns = [[row[m] for row in within.loadings] for m in indices]

        def build_cross_product(m: int, pooled_values: ExprVector, within_values: ExprVector) -> Expr:
            total = sum_indexed_segments(unrolled.dot_product(columns[m], pooled_values), members, last_chunk)
            return total + precision * unrolled.dot_product(within_columns[m], within_values)

        information = [
            [
                make_binder("information")(build_cross_product(i, columns[j], within_columns[j]), i, j)
                for j in range(i + 1)
            ]
            for i in indices
        ]
        score = [make_binder("score")(build_cross_product(i, residuals, within.residuals), i) for i in indices]
        return build_level_conditional(outer, information, score, scope=scope)

    def _declare_segments(self, parent_index: Data) -> tuple[Data, Data]:
        """Declare the arguments of `sum_indexed_segments` that sum the pooled levels by `parent_index`."""
        outer, pooled, section = self.outer, self.inner.pooled, SUFFICIENT_STATISTICS_SECTION
        indices, last_chunks = pad_segments(parent_index.value[: len(pooled.representatives)], outer.level_count)
        name, comment = f"members_{outer.name}", f"pooled levels sorted by {outer.index.name}, padded to chunks"
        values, shape = (
            np.where(indices < 0, pooled.count, indices),
            (Size(f"N_{name}", len(indices), "pooled levels, with padding"),),
        )
        return (
            Data(name, values, shape=shape, kind="index", comment=comment, section=section),
            Data(
                f"last_chunk_{outer.name}",
                last_chunks,
                shape=(outer.level_dim,),
                kind="index",
                comment="last chunk of each level",
                section=section,
            ),
        )
