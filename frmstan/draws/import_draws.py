"""Import of external draws: sorting by chain, validation, and computation of derived variables."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from frmstan.errors import FrmstanError, emit_warning, find_closest_name, format_names
from frmstan.ir.constraints.bounds import flatten_draws, unflatten_draws
from frmstan.ir.evaluator import Evaluator
from frmstan.ir.expr import Array, Expr, Parameter, get_concrete_shape
from frmstan.ir.model import ModelIR, Variable, is_unbounded
from frmstan.ir.traversal import find_nodes, has_any_node

_CHAIN_AND_DRAW_NAMES = (("chain", "draw"), (".chain", ".iteration"), ("chain__", "iter__"))
_TOLERANCE = 1e-3  # other programs' files store as few as six digits


class MissingVariableError(FrmstanError):
    """The error for draws that lack a variable under brms's name."""


def sort_by_chain(table: Any) -> tuple[pd.DataFrame, int]:
    """Return the draws in `table` as a data frame sorted by chain and draw, and the number of chains."""
    frame = _convert_to_data_frame(table)
    keys: dict[Any, Any] = {name: frame.index.get_level_values(level) for level, name in enumerate(frame.index.names)}
    keys |= {name: frame[name] for pair in _CHAIN_AND_DRAW_NAMES for name in pair if name in frame}
    chain_key, draw_key = next((pair for pair in _CHAIN_AND_DRAW_NAMES if pair[0] in keys), ("", ""))
    if not chain_key:
        return frame, 1
    codes, chain_ids = pd.factorize(keys[chain_key], use_na_sentinel=False)
    if len(set(lengths := np.bincount(codes).tolist())) > 1:
        emit_warning(
            f"The chains have unequal lengths ({min(lengths)} to {max(lengths)}), so they are read as one chain."
        )
    if len(chain_ids) == 1 or len(set(lengths)) > 1:
        return frame, 1
    return frame.take(np.lexsort((np.asarray(keys[draw_key]), codes) if draw_key in keys else (codes,))), len(chain_ids)


def read_variables(ir: ModelIR, frame: pd.DataFrame) -> dict[Variable, Array]:
    """Read the variables of `ir` from the columns of `frame`, validate them, and add the derived variables."""
    column_names = set(frame.columns)
    provided = [
        variable
        for variable in ir.variables
        if variable.symbol.depends_on_parameters and column_names.issuperset(variable.labels)
    ]
    symbols = {variable.symbol for variable in provided}
    # A parameter is recomputed if its inputs are provided too: `b_Intercept` takes precedence over `Intercept`.
    provided = [
        variable
        for variable in provided
        if variable.symbol not in ir.inverse_transforms
        or not _is_computable(variable.symbol, symbols - {variable.symbol}, ir)
    ]
    values = {
        variable: unflatten_draws(read_columns(frame, variable.labels), get_concrete_shape(variable.symbol))
        for variable in provided
    }
    inputs = {variable.symbol: value for variable, value in values.items()}
    _reject_missing_variables(ir, set(inputs), column_names)
    evaluate = Evaluator(inputs, ir.inverse_transforms)
    for parameter in ir.parameters:
        if not is_unbounded(parameter) and _is_computable(parameter, set(inputs), ir):
            _validate_constraint(parameter, evaluate, ir)
    return add_derived_variables(ir, values)


def add_derived_variables(ir: ModelIR, values: Mapping[Variable, Array]) -> dict[Variable, Array]:
    """Return every variable of `ir` that is in `values` or is computable from them, in the order of `ir`.

    Centered intercepts and constants are examples of derived variables.
    """
    inputs = {variable.symbol: value for variable, value in values.items()}
    evaluate, draw_count = Evaluator(inputs, ir.inverse_transforms), len(next(iter(values.values())))
    computable = (variable for variable in ir.variables if _is_computable(variable.symbol, set(inputs), ir))
    return {
        variable: np.broadcast_to(evaluate(variable.symbol), (draw_count, *get_concrete_shape(variable.symbol)))
        for variable in computable
    }


def read_columns(frame: pd.DataFrame, labels: tuple[str, ...]) -> Array:
    """Copy the columns `labels` of `frame` to a float array. Each must be unique, numeric and finite."""
    columns = frame[list(labels)]
    if columns.shape[1] > len(labels):
        duplicates = format_names(columns.columns[columns.columns.duplicated()])
        raise FrmstanError(f"The draws have the column {duplicates} twice. Drop the duplicate.")
    non_numeric_labels = [label for label, dtype in zip(labels, columns.dtypes, strict=True) if dtype.kind not in "iuf"]
    if non_numeric_labels:
        raise FrmstanError(
            f"The draws of {format_names(non_numeric_labels)} are not numbers. Convert them with astype(float)."
        )
    values = columns.to_numpy(float, copy=True, na_value=np.nan)
    if not np.isfinite(values).all():
        row, column = np.argwhere(~np.isfinite(values))[0]
        raise FrmstanError(f"'{labels[column]}' is {values[row, column]} in draw {row + 1}. Correct or drop that draw.")
    return values


def _convert_to_data_frame(table: Any) -> pd.DataFrame:
    """Convert `table`, which is a data frame or a mapping or has `to_pandas()`, to a non-empty data frame."""
    if isinstance(table, Mapping):
        try:
            table = pd.DataFrame({name: np.atleast_1d(values) for name, values in table.items()})
        except ValueError:
            raise FrmstanError(
                "Each variable must have one number for each draw. Pass one-dimensional arrays that are equally long."
            ) from None
    frame = table.to_pandas() if hasattr(table, "to_pandas") else table
    if not isinstance(frame, pd.DataFrame):
        raise FrmstanError(f"The draws must be a table with a column for each variable, not a {type(table).__name__}.")
    if not len(frame):
        raise FrmstanError("The table of draws has no rows. Pass at least one draw.")
    return frame


def _is_computable(expr: Expr, input_symbols: set[Any], ir: ModelIR, visited: frozenset[Expr] = frozenset()) -> bool:
    """Test whether `expr` can be computed from `input_symbols` with the inverse transforms of `ir`.

    `visited` has the parameters on the current recursion path, which prevents cycles.
    """
    if expr in input_symbols or not expr.depends_on_parameters:
        return True
    if isinstance(expr, Parameter):
        return (
            expr in ir.inverse_transforms
            and expr not in visited
            and _is_computable(ir.inverse_transforms[expr], input_symbols, ir, visited | {expr})
        )
    return all(_is_computable(arg, input_symbols, ir, visited) for arg in expr.args)


def _reject_missing_variables(ir: ModelIR, input_symbols: set[Any], column_names: set[Any]) -> None:
    """Raise an error if a variable of `ir` is neither in `column_names` nor computable from `input_symbols`."""
    absent = [variable for variable in ir.variables if not _is_computable(variable.symbol, input_symbols, ir)]
    required = [variable for variable in absent if variable.symbol not in ir.inverse_transforms] or absent
    if missing_labels := [label for variable in required for label in variable.labels if label not in column_names]:
        model_labels = {label for variable in ir.variables for label in variable.labels}
        unused_names = {str(name) for name in column_names} - model_labels
        closest_name = find_closest_name(missing_labels[0], unused_names)
        hint = "" if closest_name is None else f" Did you mean '{closest_name}'?"
        raise MissingVariableError(
            f"The draws lack {format_names(missing_labels)}. Add a column for each, named as in brms.{hint}"
        )


def _validate_constraint(parameter: Parameter, evaluate: Evaluator, ir: ModelIR) -> None:
    """Raise an error if a draw of `parameter` in `evaluate` violates its constraint.

    A value satisfies the constraint if unconstraining and then constraining it reproduces the value.
    """
    constraint, location = parameter.constraint, ""
    try:
        value = evaluate(parameter)
        with np.errstate(all="ignore"):
            round_trip = constraint.constrain(constraint.unconstrain(value), get_concrete_shape(parameter))
        is_valid = np.isclose(flatten_draws(round_trip), flatten_draws(value), _TOLERANCE, _TOLERANCE).all(axis=1)
        if is_valid.all():
            return
        location = f" in draw {is_valid.argmin() + 1}"
    except np.linalg.LinAlgError:
        pass
    variables = [variable for variable in ir.variables if variable.symbol is parameter]
    variables = variables or [
        variable
        for variable in ir.variables
        if has_any_node(variable.symbol, {parameter}) and len(find_nodes(Parameter, variable.symbol)) == 1
    ]
    names = format_names(label for variable in variables for label in variable.labels) or parameter.name
    raise FrmstanError(
        f"The model does not allow the values of {names}{location}. Pass draws on their natural scale and within "
        "their bounds; correlations must form a positive definite matrix."
    )
