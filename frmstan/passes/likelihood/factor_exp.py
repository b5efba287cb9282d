"""Computes `exp` once per level instead of once per row, and each row's log normalizer with a single logarithm.

`exp(a[g] + b[h])` becomes `exp(a)[g] .* exp(b)[h]`, and `log1p_exp(x)` becomes `log(1 + exp(x))`. These forms can
overflow, so the program evaluates them only where a bound on the exponents holds, and the original form elsewhere.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from frmstan.ir.evaluator import evaluate_constant
from frmstan.ir.expr import (
    CallExpr,
    Expr,
    Let,
    add,
    const,
    get_concrete_shape,
    get_literal_value,
    is_call_to,
    let,
    negate,
    subtract,
    sum_exprs,
)
from frmstan.ir.functions.arrays import dot_self, take
from frmstan.ir.functions.elementwise import exp, less, log, log1p, square
from frmstan.ir.traversal import derive_name, find_nodes, substitute_all, walk_nodes
from frmstan.passes.analysis.linear_sums import is_linear_sum, reduce_linear_sums
from frmstan.passes.analysis.row_sums import RowSum, join_row_sums, split_row_sums
from frmstan.passes.analysis.summands import match_log1p_sum_exp
from frmstan.passes.cost import estimate_gradient_cost, is_significant_saving
from frmstan.passes.plan import GuardedDensity, Plan
from frmstan.passes.scopes import make_likelihood_scope

CHOICE_KEY = "factor exp"
_MAX_EXPONENT = 600  # exp overflows above 709; the margin allows for sums of exponentials and for weights
_DESCRIPTION = (
    "Exponentials are computed once per level and multiplied. Where they could overflow, the stable form is used."
)


def factor_exponentials(plan: Plan) -> Plan:
    """Factor the exponentials of each likelihood in `plan`, if that is cheaper."""
    for response in plan.model.responses:
        densities = plan.density_replacements.get(response.likelihood, ())
        statements = [density.expr for density in densities if density.role == "likelihood"]
        if (factored := _factor_statements(statements)) is None:
            continue
        unguarded, guarded = factored
        original_cost, factored_cost = estimate_gradient_cost(statements), _estimate_cost(unguarded, guarded)
        is_profitable = is_significant_saving(original_cost, factored_cost)
        reason = (
            f"factoring multiplies the gradient cost by about {factored_cost / original_cost:.2g}"
            if is_profitable
            else "the saving per gradient would be negligible"
        )
        decision = plan.make_decision(plan.make_choice_key(CHOICE_KEY, response), (False, True), is_profitable, reason)
        plan = plan.record_decision(decision, _DESCRIPTION)
        if decision.value:
            likelihood, scope = response.likelihood, make_likelihood_scope(response, _DESCRIPTION, densities)
            replacements = [density for density in densities if density.role != "likelihood"]
            replacements += [replace(likelihood, expr=statement, scope=scope) for statement in unguarded]
            plan = plan.replace_density(
                likelihood, *replacements, *([replace(guarded, scope=scope)] if guarded else [])
            )
    return plan


def estimate_factored_cost(statements: Sequence[Expr]) -> float:
    """Estimate the gradient cost of the likelihood `statements` after this pass, at its default choice."""
    cost = estimate_gradient_cost(statements)
    if is_significant_saving(cost, 0) and (factored := _factor_statements(statements)):
        factored_cost = _estimate_cost(*factored)
        return factored_cost if is_significant_saving(cost, factored_cost) else cost
    return cost


def _estimate_cost(unguarded: Sequence[Expr], guarded: GuardedDensity | None) -> float:
    """Estimate the gradient cost of the `unguarded` statements and `guarded`, where its condition holds."""
    return estimate_gradient_cost([*unguarded, *((guarded.condition, guarded.fast_expr) if guarded else ())])


def _factor_statements(statements: Sequence[Expr]) -> tuple[list[Expr], GuardedDensity | None] | None:
    """Return unguarded statements and a guarded density that add to `statements`, or None if nothing changes."""
    hoisted = _bind_log_odds(_hoist_exp_to_levels(statements))
    unguarded: list[Expr] = []
    nonlinear_sums: list[RowSum] = []
    linear_sums: list[RowSum] = []
    for statement in hoisted:
        row_sums = split_row_sums(statement)
        nonlinear = [row_sum for row_sum in row_sums if _has_fast_form(row_sum)]
        linear = [row_sum for row_sum in row_sums if row_sum not in nonlinear and is_linear_sum(row_sum)]
        others = [row_sum for row_sum in row_sums if row_sum not in (*nonlinear, *linear)]
        unguarded += join_row_sums(others) if nonlinear or linear else [statement]
        nonlinear_sums += nonlinear
        linear_sums += linear
    if nonlinear_sums:
        return unguarded, _build_guarded_density(nonlinear_sums, linear_sums)
    return None if hoisted == list(statements) else (hoisted, None)


def _hoist_exp_to_levels(statements: Sequence[Expr]) -> list[Expr]:
    """Rewrite `exp(a + r[g])` as `exp(a + r)[g]` in `statements`, which needs no guard.

    Every level of `r` must be used, because an overflow in an unused level would make the gradient NaN.
    """
    lookups: dict[Expr, dict[Expr, Expr]] = {}  # exponent per level -> call to exp -> index
    for call in find_nodes(CallExpr, *statements):
        if is_call_to(call, exp) and call.depends_on_parameters:
            exponent = call.args[0]
            scalar, vectors = _split_addends(exponent.definition if isinstance(exponent, Let) else exponent)
            if len(vectors) == 1 and _is_lookup(lookup := vectors[0][1]):
                lookups.setdefault(scalar + _apply_sign(vectors[0][0], lookup.args[0]), {})[call] = lookup.args[1]
    replacements: dict[Expr, Expr] = {}
    for exponent, indices in lookups.items():
        used_levels = np.unique(np.concatenate([evaluate_constant(index) for index in indices.values()]))
        if len(used_levels) == get_concrete_shape(exponent)[0]:
            (level_exp,) = _hoist_exp_to_levels([exp(exponent)])
            binding = let(f"exp_{derive_name(exponent)}", level_exp)
            replacements |= {call: take(binding, index) for call, index in indices.items()}
    return substitute_all(statements, replacements)


def _bind_log_odds(statements: Sequence[Expr]) -> list[Expr]:
    """Name each argument of a summed `log1p_exp` in `statements` that both branches of the guard would compute."""
    row_sums = (row_sum for statement in statements for row_sum in split_row_sums(statement))
    logits = (logit for row_sum in row_sums if _has_fast_form(row_sum) for logit in match_log1p_sum_exp(row_sum.values))
    magnitudes = (_strip_sign(logit) for logit in logits if not _is_factorable(logit))
    return substitute_all(
        statements, {node: let("log_odds", node) for node in magnitudes if isinstance(node, CallExpr)}
    )


def _has_fast_form(row_sum: RowSum) -> bool:
    """Return whether `row_sum` sums a log normalizer, or an exponential of a sum of lookups."""
    values = row_sum.values
    if len(values.shape) != 1 or not values.depends_on_parameters or not row_sum.is_vectorized:
        return False
    return bool(match_log1p_sum_exp(values)) or (is_call_to(values, exp) and _is_factorable(values.args[0]))


def _build_guarded_density(nonlinear_sums: Sequence[RowSum], linear_sums: Sequence[RowSum]) -> GuardedDensity:
    """Return the guarded density for the total of `nonlinear_sums` and `linear_sums`."""
    fallback = sum_exprs(row_sum.build_expr() for row_sum in (*linear_sums, *nonlinear_sums))
    factorizer, fast_linear_sums = _ExpFactorizer(), list(linear_sums)
    fast_sums = []
    normalizers: dict[tuple[Expr, Expr, object], list[Expr]] = {}  # sums of exponentials, by their multipliers and rows
    for row_sum in nonlinear_sums:
        if not (logits := match_log1p_sum_exp(row_sum.values)):
            fast_sums.append(replace(row_sum, values=factorizer.build_exp(row_sum.values.args[0])))
            continue
        is_reflected = len(logits) == 1 and is_call_to(logits[0], negate) and _is_factorable(logits[0])
        if is_reflected and get_literal_value(row_sum.scalar) is not None:
            # With log1p_exp(-x) = log1p_exp(x) - x, all terms share the exponentials of the levels.
            fast_linear_sums.append(replace(row_sum, values=logits[0]))
            logits = [-logits[0]]
        key = (row_sum.scalar, row_sum.weight, row_sum.values.shape)
        normalizers.setdefault(key, []).append(sum_exprs(map(factorizer.build_exp, logits)))
    max_product_count = 1
    for (scalar, weight, _), odds in normalizers.items():
        # log is faster than log1p, but has an absolute rounding error, which a parameter must not multiply.
        for pair in itertools.batched(odds, 1 if scalar.depends_on_parameters else 2, strict=False):
            product = math.prod((1 + term for term in pair), start=const(1))
            values = log1p(pair[0]) if scalar.depends_on_parameters else log(product)
            fast_sums.append(RowSum(scalar, weight, values))
            max_product_count = max(max_product_count, len(pair))
    nonlinear_total = sum_exprs(row_sum.build_expr() for row_sum in fast_sums)
    linear_total = reduce_linear_sums(fast_linear_sums, set(walk_nodes([nonlinear_total])))
    condition = factorizer.build_condition(max_product_count)
    return GuardedDensity(
        "likelihood", fallback, section="likelihood", condition=condition, fast_expr=linear_total + nonlinear_total
    )


class _ExpFactorizer:
    """A builder of exponentials as products over lookups, which records the exponents that must be bounded."""

    def __init__(self) -> None:
        self._exponents: list[Expr] = []
        self._max_factor_count = 1

    def build_exp(self, exponent: Expr) -> Expr:
        """Return `exp(exponent)` as a product with one factor per lookup, where `exponent` is a sum of lookups."""
        previous_count = len(self._exponents)
        product = self._build_product(exponent)
        self._max_factor_count = max(self._max_factor_count, len(self._exponents) - previous_count)
        return product

    def build_condition(self, product_count: int) -> Expr:
        """Return a condition under which `product_count` results of `build_exp` can be multiplied without overflow.

        The sum of fourth powers bounds every exponent. Unlike `max`, it keeps stanc's struct-of-arrays layout.
        """
        magnitudes = dict.fromkeys(map(_strip_sign, self._exponents))
        total = sum_exprs(dot_self(square(node)) if node.shape else square(square(node)) for node in magnitudes)
        max_exponent = _MAX_EXPONENT // (product_count * self._max_factor_count)
        comment = f"if it is below {max_exponent}^4, no product of the exponentials can overflow"
        return less(let("sum_fourth_powers", total, comment), max_exponent**4)

    def _build_product(self, exponent: Expr) -> Expr:
        """Return `exp(exponent)`, factored if `_is_factorable(exponent)`."""
        if not _is_factorable(exponent):
            self._exponents.append(exponent)
            # Without the variable, stanc would rewrite log(1 + exp(x)) as log1p_exp(x).
            return let(_name_exp(exponent), exp(exponent))
        scalar, vectors = _split_addends(exponent)
        factors: list[Expr] = []
        for sign, vector in sorted(vectors, key=lambda addend: isinstance(addend[1], Let)):
            if isinstance(vector, Let):
                product = self._build_product(_apply_sign(sign, vector.definition))
                factors.append(let(_name_exp(_apply_sign(sign, vector)), product))
            else:  # the first lookup absorbs the scalar addends
                levels, index = vector.args
                factors.append(take(self._build_product(scalar + _apply_sign(sign, levels)), index))
                scalar = const(0)
        if get_literal_value(scalar) != 0:
            factors.insert(0, self._build_product(scalar))
        return math.prod(factors, start=const(1))


def _name_exp(exponent: Expr) -> str:
    """Return a variable name for `exp(exponent)`."""
    return f"exp_{'minus_' if is_call_to(exponent, negate) else ''}{derive_name(exponent)}"


def _is_factorable(exponent: Expr) -> bool:
    """Return whether `exponent` is a vector that adds only scalars and lookups, directly or through variables."""
    _, vectors = _split_addends(exponent)
    return bool(vectors) and all(
        _is_factorable(vector.definition) if isinstance(vector, Let) else _is_lookup(vector) for _, vector in vectors
    )


def _is_lookup(node: Expr) -> bool:
    """Return whether `node` indexes a parameter-dependent vector with a data array."""
    is_vector_index = is_call_to(node, take) and len(node.shape) == 1 and bool(node.args[1].shape)
    return is_vector_index and node.depends_on_parameters and not node.args[1].depends_on_parameters


def _split_addends(expr: Expr) -> tuple[Expr, list[tuple[int, Expr]]]:
    """Return the sum of the scalar addends of `expr`, and each of its other addends with its sign."""

    def iterate_addends(node: Expr, sign: int) -> Iterator[tuple[int, Expr]]:
        if not (node.shape and is_call_to(node, add, subtract, negate)):
            yield sign, node
            return
        if not is_call_to(node, negate):
            yield from iterate_addends(node.args[0], sign)
        yield from iterate_addends(node.args[-1], sign if is_call_to(node, add) else -sign)

    addends = list(iterate_addends(expr, 1))
    scalar = sum_exprs(_apply_sign(sign, node) for sign, node in addends if not node.shape)
    return scalar, [(sign, node) for sign, node in addends if node.shape]


def _apply_sign(sign: int, node: Expr) -> Expr:
    return node if sign > 0 else -node


def _strip_sign(node: Expr) -> Expr:
    return -node if is_call_to(node, negate) else node
