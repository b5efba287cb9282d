"""Stateful transforms: functions of an entire column, such as `mean()`, `scale()` and `poly()`.

Their state is fitted once to the training data, so the value of a new row does not depend on the other new rows.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from frmstan import limits
from frmstan.data import state_keys
from frmstan.data.columns import Column, FloatArray, Matrix, Numeric
from frmstan.data.r_eval.scope import EvaluationScope
from frmstan.data.table import format_row_number
from frmstan.formula.syntax import Call, Node
from frmstan.formula.term_algebra import get_variable_name

_SUMMARIES: dict[str, Callable[[FloatArray], float]] = {
    "mean": np.mean,
    "median": np.median,
    "min": np.min,
    "max": np.max,
    "sum": np.sum,
    "sd": lambda values: _compute_sd(values - values.mean()),
    "var": lambda values: _compute_sd(values - values.mean()) ** 2,
}
_ORTHOGONALITY_TOLERANCE = 1e-4
_SCALING_PARAMETERS = {"scale": ("center", "scale", "ddof"), "center": (), "standardize": ("center", "rescale", "ddof")}


def _compute_sd(deviations: FloatArray) -> float:
    """Return the sample standard deviation, given the `deviations` from the mean."""
    return float(np.sqrt(np.sum(deviations**2) / max(len(deviations) - 1, 1)))


def evaluate_nonmissing(scope: EvaluationScope, node: Node) -> FloatArray:
    """Return the non-missing values of `node`, including rows that are dropped for a missing value elsewhere."""
    values = scope.evaluate_numeric(node)
    if np.isinf(values).any():
        row_description = format_row_number(int(np.isinf(values).argmax()))
        raise node.build_error(
            f"'{get_variable_name(node)}' is infinite in {row_description}. Correct or remove that row."
        )
    if np.isnan(values).all():
        raise node.build_error(f"'{get_variable_name(node)}' is missing or NaN in every row. Correct it.")
    return values[~np.isnan(values)]


def _evaluate_summary(scope: EvaluationScope, call: Call) -> Numeric:
    """Evaluate `call`, a column summary such as `mean()`, on the training data. Missing values are always omitted."""
    if len(call.args) > 1 and call.function in ("min", "max"):
        raise call.build_error(
            f"{call.function}() returns one value for an entire column. For a value per row, use p{call.function}()."
        )
    keyword_only = ("na.rm",) if len(call.args) < 2 else ()
    arguments = call.bind_arguments("x", *keyword_only, required=1)
    scope.evaluate_flag(arguments.get("na.rm"), True)  # only validates the argument
    summarize = _SUMMARIES[call.function]
    return Numeric(
        scope.get_or_fit(
            state_keys.COLUMN_SUMMARY, call, lambda: np.array([summarize(evaluate_nonmissing(scope, arguments["x"]))])
        )
    )


def _evaluate_scale(scope: EvaluationScope, call: Call) -> Numeric:
    """Evaluate `call`: R's `scale()`, or formulaic's and patsy's `center()` or `standardize()`."""
    arguments = call.bind_arguments("x", *_SCALING_PARAMETERS[call.function], required=1)

    def read_setting(node: Node | None) -> bool | float:
        is_number = node is not None and isinstance(scope.evaluate_vector(node), Numeric)
        return scope.evaluate_scalar(node) if node is not None and is_number else scope.evaluate_flag(node, True)

    def fit_state() -> FloatArray:
        from formulaic.transforms import scale

        values = evaluate_nonmissing(scope, arguments["x"])
        center = read_setting(arguments.get("center"))
        rescale = call.function != "center" and read_setting(arguments.get("scale", arguments.get("rescale")))
        ddof = scope.evaluate_scalar(arguments["ddof"]) if "ddof" in arguments else int(call.function == "scale")
        if "ddof" in arguments and not 0 <= ddof < len(values):
            raise arguments["ddof"].build_error(f"ddof must be at least 0 and less than the {len(values):,} values.")
        # The mean of equal values can be off by a rounding error, which scaling would amplify.
        if center is True and not np.ptp(values):
            center = float(values[0])
        state: dict[str, Any] = {}
        scale(values, center=center, scale=rescale, ddof=ddof if len(values) > 1 else 0, _state=state)
        if state["scale"] == 0:
            raise call.build_error(
                f"'{get_variable_name(arguments['x'])}' does not vary, so it cannot be scaled. Remove it."
            )
        return np.array([state["center"] or 0.0, state["scale"] or 1.0], dtype=np.float64)

    offset, divisor = scope.get_or_fit(state_keys.CENTER_AND_SCALE, call, fit_state)
    return Numeric((scope.evaluate_numeric(arguments["x"]) - offset) / divisor)


def _evaluate_poly(scope: EvaluationScope, call: Call) -> Numeric | Matrix:
    """Evaluate the `poly()` call `call`: orthonormal polynomials, or powers if `raw = TRUE`."""
    if len(call.args) > 2:
        raise call.args[2].build_error("poly() takes one variable and a degree. Name any further argument: raw = TRUE.")
    arguments = call.bind_arguments("x", "degree", "raw", required=1)
    if len(call.args) == 2 and "degree" in dict(call.keywords):
        raise call.args[1].build_error("poly() takes one variable. For several, write poly(x, 2) * poly(z, 2).")
    degree = scope.evaluate_scalar(arguments["degree"]) if "degree" in arguments else 1
    if degree not in range(1, limits.MAX_POLYNOMIAL_DEGREE + 1):
        raise arguments["degree"].build_error(f"degree must be an integer from 1 to {limits.MAX_POLYNOMIAL_DEGREE}.")
    degree, values = int(degree), scope.evaluate_numeric(arguments["x"])
    if len(values) * degree > limits.MAX_DESIGN_ENTRIES:
        raise call.build_error(f"This basis has more than {limits.MAX_DESIGN_ENTRIES:,} values. Lower the degree.")

    def fit_state() -> FloatArray:
        training_values = evaluate_nonmissing(scope, arguments["x"])
        if degree >= (unique_count := len(np.unique(training_values))):
            name = get_variable_name(arguments["x"])
            raise call.build_error(
                f"'{name}' has {unique_count} distinct values, and the degree must be less than that."
            )
        recurrence = _fit_recurrence(training_values, degree)
        training_basis = _evaluate_polynomials(training_values, recurrence)
        if not np.allclose(training_basis.T @ training_basis, np.eye(degree), atol=_ORTHOGONALITY_TOLERANCE):
            raise call.build_error(
                f"Orthogonal polynomials of degree {degree} are numerically unstable for these values. "
                "Lower the degree, transform the variable, or use a spline."
            )
        return recurrence

    if scope.evaluate_flag(arguments.get("raw"), False):
        basis = values[:, None] ** np.arange(1, degree + 1)
    else:
        basis = _evaluate_polynomials(values, scope.get_or_fit(state_keys.POLYNOMIAL_BASIS, call, fit_state))
    return label_basis_columns(basis)


def label_basis_columns(basis: FloatArray) -> Numeric | Matrix:
    """Return `basis` with R's column labels 1, 2, ..., or as an unlabeled vector if it has one column."""
    column_count = basis.shape[1]
    return Matrix(basis, tuple(map(str, range(1, column_count + 1)))) if column_count > 1 else Numeric(basis[:, 0])


def _fit_recurrence(values: FloatArray, degree: int) -> FloatArray:
    """Return the stored form of the polynomials up to `degree` that are orthonormal over `values`.

    Row k holds the shift and norm in `norm[k] * p[k] = (x - shift[k]) * p[k-1] - norm[k-1] * p[k-2]`. Row 0 holds the
    mean and the norm of the constant. formulaic gets centered and scaled values: on raw ones such as timestamps it
    loses digits, and its squared norms overflow.
    """
    from formulaic.transforms import poly

    mean, scale = values.mean(), np.ptp(values) / 4
    state: dict[str, Any] = {}
    poly((values - mean) / scale, degree=degree, _state=state)
    shifts = scale * np.array([state["alpha"][power] for power in range(degree)])
    norms = np.sqrt([state["norms2"][power] for power in range(degree + 1)])
    return np.column_stack([[mean, *shifts], [norms[0], *(scale * norms[1:] / norms[:-1])]])


def _evaluate_polynomials(values: FloatArray, recurrence: FloatArray) -> FloatArray:
    """Return the polynomials of `recurrence`, from `_fit_recurrence`, at `values`."""
    from formulaic.transforms import poly

    (mean, constant_norm), (shifts, norms) = recurrence[0], recurrence[1:].T
    scale = np.exp(np.log(norms).mean())
    squared_norms = np.cumprod([constant_norm, *(norms / scale)]) ** 2
    state = {"alpha": dict(enumerate(shifts / scale)), "norms2": dict(enumerate(squared_norms))}
    return np.array(poly((values - mean) / scale, degree=len(norms), _state=state), order="F")


FUNCTIONS: dict[str, Callable[[EvaluationScope, Call], Column]] = {
    **dict.fromkeys(_SCALING_PARAMETERS, _evaluate_scale),
    "poly": _evaluate_poly,
    **dict.fromkeys(_SUMMARIES, _evaluate_summary),
}
