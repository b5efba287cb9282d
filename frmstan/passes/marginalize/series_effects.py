"""Rewrites normal likelihoods with correlated series: marginalizes group effects, and reduces the series.

If every series lies within one level, decorrelating the residuals and the effects' covariates leaves an ordinary normal
mixed model, whose design depends on the correlation parameters. The notation is that of `conditional_normal`.
"""

from collections.abc import Callable

from frmstan.ir.expr import Expr, FunctionScope, StdNormalDraw, const, let, sum_exprs
from frmstan.ir.functions.arrays import dot_self, take
from frmstan.ir.functions.elementwise import inv_square
from frmstan.ir.model import Density
from frmstan.passes.analysis import unrolled_linalg as unrolled
from frmstan.passes.analysis.conditional_normal import ConditionalNormal, UnrolledFactor
from frmstan.passes.analysis.gaussian_likelihood import SUFFICIENT_STATISTICS_SECTION
from frmstan.passes.analysis.linear_structure import (
    GroupBlockSet,
)
from frmstan.passes.analysis.segment_sums import SortedRows
from frmstan.passes.analysis.series_rows import (
    SeriesLikelihood,
    SeriesRows,
    find_conjugate_block_set,
    find_normal_series,
    sum_weighted,
)
from frmstan.passes.analysis.standardization import STANDARDIZED_COMMENT, standardize_block_set
from frmstan.passes.likelihood import index_dummies, index_effects
from frmstan.passes.plan import MARGINALIZATION_DESCRIPTION, Decision, Plan
from frmstan.passes.reparameterize.group_blocks import MARGINALIZED
from frmstan.passes.scopes import (
    MODE_METHOD,
    make_conditional_scope,
    make_draw_scope,
    make_likelihood_scope,
    make_marginal_scope,
)

_REDUCTION_DESCRIPTION = (
    "The likelihood is normal, so series with the same covariance are rotated into a few sufficient ones."
)


def rewrite_series_likelihoods(plan: Plan) -> Plan:
    """Marginalize a block set and reduce the series, where possible, for each normal `SeriesResponse` of `plan`."""
    for response, predictor in find_normal_series(plan):
        block_set = find_conjugate_block_set(plan, response, predictor)
        forms = (
            {plan.fixed_choices.get(block.term_label, MARGINALIZED) for block in block_set.blocks} if block_set else {}
        )
        plan = _rewrite_likelihood(
            plan, SeriesLikelihood(response, predictor, block_set if forms == {MARGINALIZED} else None)
        )
    return plan


def _decide_reduction(plan: Plan, likelihood: SeriesLikelihood) -> Decision:
    """Decide whether to reduce the series of `likelihood` to sufficient statistics."""
    key = plan.make_choice_key(SUFFICIENT_STATISTICS_SECTION, likelihood.response)
    if likelihood.reduction_rejection_reason:
        return plan.make_decision(key, (False,), False, likelihood.reduction_rejection_reason)
    for row_key in (index_dummies.CHOICE_KEY, index_effects.CHOICE_KEY):
        if row_key in plan.fixed_choices:
            return plan.make_decision(key, (False, True), False, f"the choice '{row_key}' needs the original rows")
    reason = f"rotating the series that have the same covariance leaves {likelihood.reduced_row_count:,} rows"
    return plan.make_decision(key, (False, True), likelihood.is_reduction_profitable, reason)


def _rewrite_likelihood(plan: Plan, likelihood: SeriesLikelihood) -> Plan:
    """Return `plan` with the block set of `likelihood` integrated out, and its series reduced if that is decided."""
    decision, density = _decide_reduction(plan, likelihood), likelihood.response.joint_likelihood
    reduced_rows = likelihood.build_reduced_rows(plan) if decision.value else None
    if block_set := likelihood.block_set:
        effects = _ConditionalEffects(likelihood, likelihood.build_original_rows(), block_set)
        plan = effects.recover_effects(plan)
        marginal = _ConditionalEffects(likelihood, reduced_rows, block_set) if reduced_rows else effects
        scope = make_marginal_scope(
            likelihood.response, block_set.label, f"The series are decorrelated. {MODE_METHOD}", block_set.name
        )
        plan = plan.replace_density(density, *marginal.build_marginal_densities(), scope=scope)
    elif reduced_rows:
        rows = _DecorrelatedRows(likelihood, reduced_rows)
        scope = make_likelihood_scope(likelihood.response, _REDUCTION_DESCRIPTION)
        plan = plan.replace_density(density, rows.build_density(rows.residuals, "of the reduced series"), scope=scope)
    return plan.record_decision(decision, _REDUCTION_DESCRIPTION)


class _DecorrelatedRows:
    """The `rows` of `likelihood`, transformed so that the residuals are independent with the scalar `precision`."""

    def __init__(self, likelihood: SeriesLikelihood, rows: SeriesRows) -> None:
        structure, self._section = likelihood.response.structure, likelihood.response.joint_likelihood.section
        self.residuals, log_sds = structure.decorrelate_with_sigma(rows.time_index, rows.residuals, rows.sigma)
        self.covariates = [
            structure.decorrelate_with_sigma(rows.time_index, covariate, rows.sigma)[0] for covariate in rows.covariates
        ]
        self.precision = (
            const(1) if rows.sigma.shape else let("precision", inv_square(rows.sigma), "residual precision")
        )
        self._log_determinant = sum_weighted(rows.row_weights, log_sds) + rows.log_sigma_sum

    def build_density(self, residuals: Expr, comment: str) -> Density:
        """Return the log likelihood at the decorrelated `residuals`, with `comment`."""
        value = -0.5 * self.precision * dot_self(residuals) - self._log_determinant
        return Density("likelihood", value, comment, self._section)


class _ConditionalEffects:
    """The conditional distribution of the effects of `block_set`, given the `rows` of `likelihood`.

    For reduced rows, each series acts as a level.
    """

    def __init__(self, likelihood: SeriesLikelihood, rows: SeriesRows, block_set: GroupBlockSet) -> None:
        self._block_set, self._series_weights = block_set, rows.series_weights
        self._decorrelated = decorrelated = _DecorrelatedRows(likelihood, rows)
        self._name_prefix = "reduced_" if rows.series_weights else ""
        sort_by_level, sum_by_level, self._level_index = _make_level_operations(rows, block_set)
        bind_residuals = self._make_binder("whitened_residual", "decorrelated, and sorted by level")
        self._residuals = bind_residuals(sort_by_level(decorrelated.residuals))
        self._covariates = covariates = [
            self._make_binder("whitened_Z")(sort_by_level(covariate), index)
            for index, covariate in enumerate(decorrelated.covariates)
        ]
        indices, scale = range(len(covariates)), unrolled.transpose(block_set.build_cholesky_factor())

        def build_information_entry(i: int, j: int) -> Expr:
            total = sum_by_level(unrolled.multiply_entries(covariates[i], covariates[j]))
            return self._make_binder("information")(total, i, j)

        information = [[build_information_entry(i, j) for j in range(i + 1)] for i in indices]
        score = [self._make_binder("score")(sum_by_level(self._residuals * covariates[i]), i) for i in indices]
        scope = None if rows.series_weights else make_conditional_scope(block_set.name, block_set.label)
        self._factor = unrolled.cholesky(
            len(indices),
            lambda i, j: int(i == j) + unrolled.build_quad_form_entry(scale, information, i, j, decorrelated.precision),
            self._make_binder("chol_precision", "Cholesky factor of the conditional precision", scope),
        )
        weighted_scale = [[decorrelated.precision * entry for entry in row] for row in scale]
        self._conditional = ConditionalNormal(
            UnrolledFactor(self._factor, self._make_binder("whitened_mean", scope=scope)),
            unrolled.multiply_matrix_vector(weighted_scale, score),
        )

    def _make_binder(self, prefix: str, comment: str = "", scope: FunctionScope | None = None) -> unrolled.NameBinder:
        return self._block_set.make_name_binder(self._name_prefix + prefix, comment, scope)

    def recover_effects(self, plan: Plan) -> Plan:
        """Return `plan` with the effects drawn from this distribution instead of sampled, and without their priors."""
        block_set, standardization = self._block_set, standardize_block_set(self._block_set)
        z = [
            StdNormalDraw(block_set.make_name("noise", index), shape=(block_set.level_dim,))
            for index in range(len(self._covariates))
        ]
        u = self._conditional.transform(z, self._make_binder("u", STANDARDIZED_COMMENT))
        log_jacobian = standardization.log_jacobian + self._conditional.log_jacobian
        plan = plan.reparameterize(
            standardization.recover_parameters(u), {}, log_jacobian, make_draw_scope("effects", block_set.name)
        )
        for block in block_set.blocks:
            reason = "the likelihood is normal, and every series lies within one level"
            decision = plan.make_decision(block.term_label, (MARGINALIZED,), MARGINALIZED, reason)
            plan = plan.record_decision(decision, MARGINALIZATION_DESCRIPTION.format(block_set.label))
        return plan.replace_densities(standardization.densities)

    def build_marginal_densities(self) -> list[Density]:
        """Return the joint density at the conditional mode, and the log determinant of the conditional's factor.

        Evaluating it at the mode avoids the cancellation of two large sums of squares if the effects are large.
        """
        zeros = [const(0)] * len(self._covariates)
        u_mode = self._conditional.transform(zeros, self._make_binder("u_mode", STANDARDIZED_COMMENT))
        modes = unrolled.multiply_matrix_vector(self._block_set.build_cholesky_factor(), u_mode)
        fitted = sum_exprs(
            take(self._make_binder("mode")(mode, index), self._level_index) * covariate
            for index, (mode, covariate) in enumerate(zip(modes, self._covariates, strict=True))
        )
        at_mode = self._decorrelated.build_density(self._residuals - fitted, "at the effects' conditional mode")
        log_determinant = sum_weighted(self._series_weights, unrolled.build_log_determinant(self._factor))
        effect_terms = -0.5 * sum_exprs(map(dot_self, u_mode)) - log_determinant
        comment = "prior of the effects at that mode, and log determinant of their conditional precision"
        return [at_mode, Density("likelihood", effect_terms, comment, at_mode.section)]


def _make_level_operations(
    rows: SeriesRows, block_set: GroupBlockSet
) -> tuple[Callable[[Expr], Expr], Callable[[Expr], Expr], Expr]:
    """Return functions that sort `rows` by their level in `block_set` and sum sorted values, and the sorted levels."""
    time_index = rows.time_index
    if rows.series_weights:
        return lambda values: values, lambda values: time_index.sum_by_series("sum", values), time_index.series_index
    sorted_rows = SortedRows(block_set, time_index.row_count)
    ranks = time_index.training_series.row_ranks[sorted_rows.row_indices]
    order = sorted_rows.make_index("sorted_time_rank", ranks, time_index.row_count, "index of each row in time order")
    return lambda values: take(values, order), sorted_rows.sum_by_level, sorted_rows.restrict_expr(block_set.index)
