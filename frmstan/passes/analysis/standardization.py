"""The linear map `r = S u` between a model's parameters and their standardized values. See `conditional_normal`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from frmstan.ir.expr import Expr, Operand, Parameter, as_expr, let, sum_exprs
from frmstan.ir.functions.arrays import column_stack, diagonal, matmul, sum_elements, transpose
from frmstan.ir.functions.correlations import standardize_effects
from frmstan.ir.functions.elementwise import log
from frmstan.ir.model import Density, GroupBlock
from frmstan.passes.analysis import unrolled_linalg as unrolled
from frmstan.passes.analysis.linear_structure import GroupBlockSet
from frmstan.passes.analysis.unrolled_linalg import ExprVector, leave_unnamed

STANDARDIZED_COMMENT = "standardized effects"


@dataclass(frozen=True)
class Standardization:
    """The map between a set of model parameters and their standardized values `u`, in both directions."""

    densities: Sequence[Density]  # the model's densities of the parameters
    recover_parameters: Callable[[ExprVector], Mapping[Parameter, Expr]]  # the parameters as functions of `u`
    standardized: ExprVector  # `u` as a function of the parameters
    log_jacobian: Operand = 0  # of `recover_parameters`


def standardize_block_set(block_set: GroupBlockSet) -> Standardization:
    """Return the map of the effects of `block_set`, where `u` has one vector over the levels for each coefficient."""
    scale = block_set.build_cholesky_factor()
    return Standardization(
        [block.density for block in block_set.blocks],
        lambda u: assemble_effects(block_set, unrolled.multiply_matrix_vector(scale, u)),
        unrolled.solve_lower(
            scale, [block.select_effect(index) for block, index in block_set.coefficients], leave_unnamed
        ),
        as_expr(block_set.level_dim) * sum_exprs(log(row[index]) for index, row in enumerate(scale)),
    )


def assemble_effects(block_set: GroupBlockSet, vectors: ExprVector) -> dict[Parameter, Expr]:
    """Return the effects of each block of `block_set`, from `vectors`, which has one for each coefficient."""
    values, effects = iter(vectors), {}
    for block in block_set.blocks:
        columns = [next(values) for _ in block.coefficients]
        names = [f"{block.effects.name}_{coefficient.full_label}" for coefficient in block.coefficients]
        effects[block.effects] = (
            columns[0] if len(columns) == 1 else column_stack(*map(let, names, columns, strict=True))
        )
    return effects


def standardize_block(block: GroupBlock) -> Standardization:
    """Return the map of the effects of `block`, which has several coefficients. `u` is one matrix."""
    return Standardization(
        [block.density],
        lambda u: {block.effects: apply_scale(block, u[0])},
        [standardize_effects(block.effects, block.scale)],
        build_scale_log_jacobian(block),
    )


def apply_scale(block: GroupBlock, standardized: Expr) -> Expr:
    """Return the effects of `block` as a function of `standardized`, which has their shape."""
    return matmul(standardized, transpose(block.scale)) if block.scale.shape else block.scale * standardized


def build_scale_log_jacobian(block: GroupBlock) -> Expr:
    """Return the log-Jacobian of `apply_scale` for `block`."""
    return as_expr(block.effects.shape[0]) * sum_elements(
        log(diagonal(block.scale) if block.scale.shape else block.scale)
    )
