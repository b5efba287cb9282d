"""Parameterizations that center `fit.block_sets[set_index]` on its conditional mean under the working model `fit`."""

import numpy as np

from frmstan.ir.constraints.bounds import REAL
from frmstan.ir.expr import Array, Data, Parameter, as_expr, let
from frmstan.ir.functions.arrays import cholesky, column_stack, matmul, transpose
from frmstan.passes.analysis.conditional_normal import ConditionalNormal, SharedFactor, build_level_conditional
from frmstan.passes.analysis.linear_structure import GroupBlockSet
from frmstan.passes.analysis.standardization import STANDARDIZED_COMMENT, standardize_block, standardize_block_set
from frmstan.passes.plan import Plan
from frmstan.passes.reparameterize.conditional_mean import ConditionalMean
from frmstan.passes.reparameterize.partial_centering import apply_partial_centering
from frmstan.passes.scopes import make_centering_scope
from frmstan.passes.working_model.result import WorkingModel


def declare_level_information(block_set: GroupBlockSet, information: Array) -> list[list[Data]]:
    """Return the lower triangle of `information`, a matrix for each level of `block_set`, as data vectors."""

    def make_entry(row: int, column: int) -> Data:
        return Data(
            block_set.make_name("information"),
            information[:, row, column],
            shape=(block_set.level_dim,),
            comment="approximate Fisher information about each level's effects",
            section=block_set.label,
            array_index=block_set.make_array_index(row, column),
        )

    return [[make_entry(row, column) for column in range(row + 1)] for row in range(information.shape[1])]


def center_with_level_information(plan: Plan, fit: WorkingModel, set_index: int) -> Plan:
    """Partially center block set `set_index` of `fit`, with a separate, unrolled information matrix for each level."""
    block_set, information = fit.block_sets[set_index], fit.information[set_index]
    indices = range(len(block_set.coefficients))
    lower_triangle = declare_level_information(block_set, information)
    score = ConditionalMean(plan, fit, set_index).build_score_vectors(information)
    return apply_partial_centering(
        plan,
        standardize_block_set(block_set),
        build_level_conditional(block_set, lower_triangle, score),
        names=[block_set.make_name("z", index) for index in indices],
        scope=make_centering_scope(block_set.name, block_set.label),
        bind_name=block_set.make_name_binder("u", STANDARDIZED_COMMENT),
    )


def center_with_mean_information(plan: Plan, fit: WorkingModel, set_index: int) -> Plan:
    """Partially center block set `set_index` of `fit`, a single block that has too many coefficients to unroll.

    All levels share their mean information matrix, so each gradient needs only one Cholesky factorization.
    """
    block_set, mean_information = fit.block_sets[set_index], fit.information[set_index].mean(axis=0)
    (block,), name, section = block_set.blocks, block_set.name, block_set.label
    scale, comment = block.scale, "approximate Fisher information, averaged over levels"
    information = Data(f"information_{name}", mean_information, shape=scale.shape, comment=comment, section=section)
    identity = Data(
        f"identity_{name}", np.eye(len(mean_information)), shape=scale.shape, comment="identity matrix", section=section
    )
    precision = identity + matmul(transpose(scale), matmul(information, scale))
    symmetric = 0.5 * (precision + transpose(precision))  # Stan rejects a matrix that rounding has made asymmetric
    factor = let(f"chol_precision_{name}", cholesky(symmetric), "Cholesky factor of the conditional precision", section)
    score = ConditionalMean(plan, fit, set_index).build_score_matrix(mean_information)
    return apply_partial_centering(
        plan,
        standardize_block(block),
        ConditionalNormal(SharedFactor(factor, as_expr(block_set.level_dim)), [matmul(score, scale)]),
        names=[f"z_{name}"],
        scope=make_centering_scope(name, section),
        bind_name=lambda u: let(f"standardized_{name}", u, "", section),
    )


def shift_by_conditional_mean(plan: Plan, fit: WorkingModel, set_index: int) -> Plan:
    """Sample the effects of block set `set_index` of `fit` minus their conditional mean, without scaling them.

    This implements the choice "centred totals", which is used only if the user selects it with `rewrite`.
    """
    means = iter(ConditionalMean(plan, fit, set_index).build_mean_vectors())
    for block in fit.block_sets[set_index].blocks:
        effects, block_means = block.effects, [next(means) for _ in block.coefficients]
        mean = block_means[0] if len(block_means) == 1 else column_stack(*block_means)
        name, comment = f"z{effects.name[1:]}", "effects minus their approximate conditional mean"
        deviation = Parameter(name, REAL, shape=effects.shape, comment=comment, section=block.term_label)
        plan = plan.reparameterize({effects: mean + deviation}, {deviation: effects - mean})
    return plan
