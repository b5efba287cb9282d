"""IR functions that are printed as a Stan expression, and that the embedded engine evaluates over draws and rows."""

import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from frmstan.engines.expression import BatchResult, StanExpression
from frmstan.errors import FrmstanError
from frmstan.ir.derivatives import define_finite_difference
from frmstan.ir.expr import Array, Expr, Function, Operand, Shape, const, get_literal_value

_MAX_INTEGER = 2**31 - 1
_CALL_COST = 60  # the code is opaque, so assume a density with a few special functions
_MAX_STEP_ADJUSTMENTS = 10
_SOLVER_CALL = re.compile(r"\b(ode_(rk45|ckrk|adams|bdf|adjoint)|integrate_ode|dae)\w*\s*\(")
_STRING_OR_COMMENT = r'"[^"]*"|//[^\n]*|/\*.*?\*/'
_PRINT_STATEMENT = re.compile(rf"({_STRING_OR_COMMENT})|\bprint\s*\((?:{_STRING_OR_COMMENT}|[^;])*+;", re.DOTALL)


def define_scalar_function(name: str, expression: StanExpression, is_log_probability: bool = False) -> Function:
    """Define the elementwise function `name`, whose value is `expression` at scalar arguments.

    Where Stan rejects the arguments, the value is NaN, or -inf if `is_log_probability`. First derivatives are Stan's,
    and higher ones are their finite differences. The derivative for a static argument is zero.
    """
    expression = _remove_prints(expression)

    def compute_values(*values: Array) -> Array:
        result = _evaluate_elementwise(expression, values)
        return np.where(result.is_rejected, -np.inf, result.values) if is_log_probability else result.values

    get_step = partial(_find_difference_step, compute_values, is_log_probability)

    def define_partial(index: int) -> Function:
        def compute_partial(*values: Array) -> Array:
            return _evaluate_elementwise(expression, values, gradient_index=index).values

        def build_second_partials(*args: Expr) -> list[Operand]:
            return [
                define_finite_difference(partials[min(index, other)], max(index, other), get_step)(*args)
                if other in partials
                else 0
                for other in range(len(args))
            ]

        return Function(
            f"{name}_d{index + 1}", len(expression.arguments), compute_partial, partials=build_second_partials
        )

    partials = {index: define_partial(index) for index, arg in enumerate(expression.arguments) if not arg.is_static}
    return Function(
        name,
        len(expression.arguments),
        compute_values,
        partials=lambda *args: [partials[index](*args) if index in partials else 0 for index in range(len(args))],
        stan_template=expression.template,
        is_vectorized=False,
        calls_solver=bool(_SOLVER_CALL.search(expression.source)),
        cost=_CALL_COST,
    )


def define_array_function(
    name: str, expression: StanExpression, shape: Callable[..., Shape], get_result_shape: Callable[..., tuple[int, ...]]
) -> Function:
    """Define the function `name`, whose value is `expression` at entire scalars, vectors and matrices.

    `shape` maps the argument expressions to the shape of the result, and `get_result_shape` does so for their values,
    which have a leading axis of draws. The result is NaN in a draw that Stan rejects.
    """
    expression = _remove_prints(expression)
    return Function(
        name,
        len(expression.arguments),
        lambda *values: _evaluate(expression, values, get_result_shape(*values), seed=_hash_values(values)).values,
        shape=shape,
        stan_template=expression.template,
        has_integer_arrays=True,
        calls_solver=bool(_SOLVER_CALL.search(expression.source)),
        cost=_CALL_COST,
    )


def define_sampler(expression: StanExpression) -> Callable[..., Array]:
    """Return a function `(rng, *values)` that evaluates `expression`, a call to an `_rng` function, elementwise."""
    expression = _remove_prints(expression)

    def draw_values(rng: np.random.Generator, *values: Array) -> Array:
        result = _evaluate_elementwise(expression, values, seed=int(rng.integers(_MAX_INTEGER)))
        if failure_count := np.isnan(result.values).sum():
            raise FrmstanError(
                f"{expression.abbreviation} failed for {failure_count:,} of {result.values.size:,} values: "
                f"{result.message or 'it returned NaN'}\nCheck the function, and that the links and priors keep its "
                "arguments in range."
            )
        return result.values

    return draw_values


def _hash_values(values: Sequence[Array]) -> int:
    """Return a seed from the first and last draws of `values`, so that `_rng` results differ between chunks."""
    return zlib.crc32(b"".join(value[:1].tobytes() + value[-1:].tobytes() for value in values)) % _MAX_INTEGER


def _remove_prints(expression: StanExpression) -> StanExpression:
    """Return `expression` without the `print` statements of its source, which would run for every draw and row."""
    return replace(expression, source=_PRINT_STATEMENT.sub(lambda match: match[1] or "{}", expression.source))


def _evaluate(
    expression: StanExpression,
    values: Sequence[Array],
    result_shape: tuple[int, ...] = (),
    gradient_index: int | None = None,
    seed: int = 0,
) -> BatchResult:
    """Call `evaluate_batch` with these arguments. Importing it loads stanli, so that is deferred until here."""
    from frmstan.engines.stanli.batch_evaluator import evaluate_batch

    return evaluate_batch(expression, values, result_shape, gradient_index, seed)


def _evaluate_elementwise(
    expression: StanExpression, values: Sequence[Array], gradient_index: int | None = None, seed: int = 0
) -> BatchResult:
    """Evaluate `expression` at each element of the broadcast `values`. The options are those of `evaluate_batch`."""
    shape = np.broadcast_shapes(*map(np.shape, values))
    vectors = [np.ravel(value if np.size(value) == 1 else np.broadcast_to(value, shape)) for value in values]
    result = _evaluate(expression, vectors, (), gradient_index, seed)
    return BatchResult(result.values.reshape(shape), result.is_rejected.reshape(shape), result.message)


def _find_difference_step(
    compute_values: Callable[..., Array], is_log_probability: bool, args: Sequence[Array], arg_index: int
) -> Array:
    """Return a finite-difference step for `args[arg_index]`, whose scale and bounds are unknown.

    The step is adjusted until `compute_values` changes by a small but measurable amount: an absolute one if
    `is_log_probability`, and otherwise a relative one.
    """
    args = np.broadcast_arrays(*args)
    x, center = args[arg_index], compute_values(*args)
    unit = 1 if is_log_probability else np.abs(center) + 1e-300
    step, is_pending = np.array(4e-3 * (np.abs(x) + (x == 0))), np.array(np.isfinite(center))
    can_grow = np.ones(x.shape, dtype=bool)
    with np.errstate(all="ignore"):
        for _ in range(_MAX_STEP_ADJUSTMENTS):
            if not is_pending.any():
                break
            shifted = [arg[is_pending] for arg in args]
            shifted[arg_index] = shifted[arg_index] + np.array([[-2], [2]]) * step[is_pending]
            changes = np.zeros((2, *x.shape))
            changes[:, is_pending] = compute_values(*shifted) - center[is_pending]
            is_large = is_pending & ~(np.abs(changes.sum(axis=0)) < 2e-3 * unit)
            can_grow &= ~is_large
            is_small = is_pending & can_grow & (np.abs(changes).max(axis=0) < 1e-6 * unit)
            step, is_pending = step * np.where(is_large, 0.1, np.where(is_small, 30, 1)), is_large | is_small
    return step


def _round_to_integers(values: Array) -> Array:
    """Return `values` as Stan's nearest integers. An infinite bound, which a condition must exclude, becomes 0."""
    return np.clip(np.round(np.nan_to_num(values, posinf=0, neginf=0)), -_MAX_INTEGER, _MAX_INTEGER).astype(int)


def _simplify_integer_cast(value: Expr) -> Expr | None:
    """Return `value` if it has integer elements, a literal if it is one, and otherwise None."""
    if (literal := get_literal_value(value)) is not None:
        return const(int(_round_to_integers(np.asarray(literal))))
    return value if value.kind == "int" else None


# Converts whole numbers that do not depend on parameters, for an `int` argument. It is not marked as elementwise, so
# that the code generator computes it in advance.
to_integer = Function(
    "to_int",
    1,
    _round_to_integers,
    simplify=_simplify_integer_cast,
    shape=lambda value: value.shape,
    kind=lambda value: "int",
    row_arg_indices=(0,),
)
