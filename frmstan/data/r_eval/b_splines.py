"""R's `bs()` and `ns()`: unpenalized spline bases, whose columns get ordinary coefficients."""

from collections.abc import Callable, Mapping

import numpy as np

from frmstan import limits
from frmstan.data import state_keys
from frmstan.data.columns import Column, FloatArray
from frmstan.data.r_eval import sequences
from frmstan.data.r_eval.scope import EvaluationScope
from frmstan.data.r_eval.transforms import evaluate_nonmissing, label_basis_columns
from frmstan.formula.syntax import Call, Node

_CUBIC = 3


def _evaluate_bs(scope: EvaluationScope, call: Call) -> Column:
    """Evaluate the `bs()` call `call`. The outermost polynomials are extrapolated beyond the boundary knots."""
    from formulaic.transforms import basis_spline

    arguments = call.bind_arguments("x", "df", "knots", "degree", "intercept", "Boundary.knots", required=1)
    degree = (
        _evaluate_integer(scope, arguments["degree"], 1, limits.MAX_POLYNOMIAL_DEGREE)
        if "degree" in arguments
        else _CUBIC
    )
    knots, has_intercept = _get_knots(scope, call, arguments, degree, constraint_count=0)
    columns = basis_spline(
        scope.evaluate_numeric(arguments["x"]),
        knots=knots[1:-1].tolist(),
        degree=degree,
        include_intercept=has_intercept,
        lower_bound=knots[0],
        upper_bound=knots[-1],
        extrapolation="extend",
        _state={},
    )
    return label_basis_columns(np.column_stack(list(columns.values())))


def _evaluate_ns(scope: EvaluationScope, call: Call) -> Column:
    """Evaluate the `ns()` call `call`: cubic splines with zero second derivative at and beyond the boundary knots."""
    # formulaic's natural spline, `cr`, has other columns than R's and gives no derivatives.
    from scipy.interpolate import BSpline

    arguments = call.bind_arguments("x", "df", "knots", "intercept", "Boundary.knots", required=1)
    knots, has_intercept = _get_knots(scope, call, arguments, _CUBIC, constraint_count=2)
    coefficients = np.eye(len(knots) + _CUBIC - 1)[:, int(not has_intercept) :]
    splines = BSpline(np.pad(knots, _CUBIC, mode="edge"), coefficients, _CUBIC)
    values, bounds = scope.evaluate_numeric(arguments["x"]), knots[[0, -1]]
    clipped = np.clip(values, *bounds)
    # Adding 0.0 removes -0.0, which would flip the sign of a Householder reflection.
    null_space = np.linalg.qr(splines(bounds, nu=2).T + 0.0, mode="complete").Q[:, 2:]
    return label_basis_columns((splines(clipped) + (values - clipped)[:, None] * splines(clipped, nu=1)) @ null_space)


def _get_knots(
    scope: EvaluationScope, call: Call, arguments: Mapping[str, Node], degree: int, constraint_count: int
) -> tuple[FloatArray, bool]:
    """Return the knots of `call`, boundary knots included, and whether its basis spans the intercept.

    `constraint_count` is the number of columns that boundary constraints remove from the basis of `degree`.
    """
    dropped_count = int(not scope.evaluate_flag(arguments.get("intercept"), False))
    min_df = degree + 1 - dropped_count - constraint_count
    knots = scope.get_or_fit(state_keys.B_SPLINE_KNOTS, call, lambda: _fit_knots(scope, call, arguments, min_df))
    basis_size = len(knots) + degree - 1
    if len(scope.table) * basis_size > limits.MAX_DESIGN_ENTRIES:
        raise call.build_error(f"This basis has more than {limits.MAX_DESIGN_ENTRIES:,} values. Use fewer knots.")
    return knots, not dropped_count


def _fit_knots(scope: EvaluationScope, call: Call, arguments: Mapping[str, Node], min_df: int) -> FloatArray:
    """Return the boundary knots of `call` with the interior knots between them.

    Interior knots that `arguments` does not list are quantiles of the data: `df - min_df` of them.
    """
    values = evaluate_nonmissing(scope, arguments["x"])
    bounds = [float(values.min()), float(values.max())]
    if "Boundary.knots" in arguments:
        bounds = _evaluate_knot_list(scope, arguments["Boundary.knots"])
        if len(bounds) != 2 or not (values := values[(bounds[0] <= values) & (values <= bounds[1])]).size:
            raise arguments["Boundary.knots"].build_error(
                "Boundary.knots must be two numbers with some of the data between them."
            )
    interior_knots: list[float] = []
    if "knots" in arguments:
        interior_knots = _evaluate_knot_list(scope, arguments["knots"])
    elif "df" in arguments:
        interior_count = _evaluate_integer(scope, arguments["df"], min_df, limits.MAX_SPLINE_KNOTS) - min_df
        interior_knots = np.quantile(values, np.linspace(0, 1, interior_count + 2)[1:-1]).tolist()
    if len(interior_knots) > limits.MAX_SPLINE_KNOTS:
        raise call.build_error(f"This spline has more than {limits.MAX_SPLINE_KNOTS:,} knots. List fewer.")
    if not bounds[0] < min(interior_knots, default=bounds[1]) or not max(interior_knots, default=bounds[0]) < bounds[1]:
        raise call.build_error(
            f"The knots must lie strictly between the boundary knots, {bounds[0]:g} and {bounds[1]:g}. "
            "List other knots, or lower df if many values are tied."
        )
    return np.array([bounds[0], *interior_knots, bounds[1]])


def _evaluate_knot_list(scope: EvaluationScope, node: Node) -> list[float]:
    """Return the knots that `node` lists, in ascending order."""
    elements = sequences.evaluate_sequence(scope, node)
    numbers = [value for value in elements if isinstance(value, float) and np.isfinite(value)]
    if len(numbers) < len(elements):
        raise node.build_error("Knots must be finite numbers, as in c(10, 20).")
    return sorted(numbers)


def _evaluate_integer(scope: EvaluationScope, node: Node, minimum: int, maximum: int) -> int:
    """Evaluate `node`, which must be an integer from `minimum` to `maximum` inclusive."""
    if (value := scope.evaluate_scalar(node)) not in range(minimum, maximum + 1):
        raise node.build_error(f"This must be an integer from {minimum} to {maximum:,}.")
    return int(value)


FUNCTIONS: dict[str, Callable[[EvaluationScope, Call], Column]] = {"bs": _evaluate_bs, "ns": _evaluate_ns}
