"""Replaces the sum over the columns of a block such as `(0 + f | g)` by a lookup of each row's only effect."""

from typing import NamedTuple

import numpy as np

from frmstan.ir.evaluator import evaluate_constant
from frmstan.ir.expr import Const, Data, Expr, Let, add, get_concrete_shape, is_call_to, let, multiply, sum_exprs
from frmstan.ir.functions.arrays import is_column, take
from frmstan.ir.functions.correlations import to_vector
from frmstan.ir.traversal import derive_name, find_nodes, substitute
from frmstan.passes.analysis.linear_structure import flatten_sum
from frmstan.passes.plan import Plan

CHOICE_KEY = "look up effects"
_MIN_COLUMNS = 3
_DESCRIPTION = "Each row uses only one column of a matrix of group-level effects, so that entry is indexed directly."


class _EffectAddend(NamedTuple):
    """An addend of the form `matrix[level_index, column_index] .* covariate`."""

    matrix: Expr
    level_index: Expr
    column_index: int
    covariate: Expr


def index_group_effects(plan: Plan) -> Plan:
    """Rewrite each named sum in `plan` in which every row uses at most one column of a matrix of group effects."""
    bindings = find_nodes(Let, *(density.expr for density in plan.target_densities))
    sums = (binding for binding in bindings if is_call_to(binding.definition, add))
    replacements = {binding: rewritten for binding in sums if (rewritten := _rewrite_sum(binding)) is not binding}
    if not replacements:
        return plan
    reason = "each row uses at most one coefficient of a group-level term"
    return plan.apply_optional_rewrite(CHOICE_KEY, lambda expr: substitute(expr, replacements), reason, _DESCRIPTION)


def _rewrite_sum(binding: Let) -> Expr:
    """Merge the eligible addends of `binding` into one lookup per matrix. Return `binding` itself if there are none."""
    addends = flatten_sum(binding.definition)
    groups: dict[object, dict[int, _EffectAddend]] = {}
    for index, addend in enumerate(addends):
        if match := _match_effect_addend(addend):
            groups.setdefault((match.matrix, match.level_index), {})[index] = match
    lookups = [(group, _build_lookup(list(group.values()))) for group in groups.values() if len(group) >= _MIN_COLUMNS]
    replaced_indices = {index for group, lookup in lookups if lookup for index in group}
    if not replaced_indices:
        return binding
    new_addends = [addend for index, addend in enumerate(addends) if index not in replaced_indices]
    new_addends += [lookup for _, lookup in lookups if lookup]
    return let(binding.name, sum_exprs(new_addends), binding.comment, binding.section)


def _match_effect_addend(addend: Expr) -> _EffectAddend | None:
    """Return the operands of `addend` if it is an indexed matrix column times a data column, else None."""
    if not is_call_to(addend, multiply) or addend.args[1].depends_on_parameters or not addend.args[1].shape:
        return None
    effect, covariate = addend.args
    if not (is_call_to(effect, take) and effect.shape and is_column(effect.args[0])):
        return None
    matrix, column_index = effect.args[0].args
    assert isinstance(column_index, Const)
    return _EffectAddend(matrix, effect.args[1], column_index.value, covariate)


def _build_lookup(addends: list[_EffectAddend]) -> Expr | None:
    """Return the sum of `addends` as one lookup, or None if any row has more than one nonzero covariate."""
    matrix, level_index = addends[0].matrix, addends[0].level_index
    weights = np.zeros(get_concrete_shape(level_index))
    column_indices = np.zeros(get_concrete_shape(level_index), dtype=int)
    for addend in addends:
        values = evaluate_constant(addend.covariate)
        if weights[values != 0].any():
            return None
        weights += values
        column_indices[values != 0] = addend.column_index
    name, shape, section = derive_name(matrix), level_index.shape, getattr(level_index, "section", "")
    flat_indices = column_indices * get_concrete_shape(matrix)[0] + evaluate_constant(level_index)  # column-major
    comment = f"column-major index of each row's element of {name}"
    entry_index = Data(f"index_{name}", flat_indices, shape=shape, kind="index", comment=comment, section=section)
    return take(to_vector(matrix), entry_index) * Data(
        f"multiplier_{name}", weights, shape=shape, comment="covariate of that element", section=section
    )
