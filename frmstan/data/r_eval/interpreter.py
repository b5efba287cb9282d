"""Evaluation of R expressions on every row of a table. Only listed functions can be called, so no formula runs code."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from frmstan.data import state_keys
from frmstan.data.columns import (
    QUALTRICS_IMPORT_ID,
    Column,
    Factor,
    Numeric,
    TextFactor,
    as_factor,
    is_missing,
    make_logical_factor,
    make_text_factor,
)
from frmstan.data.dates import Dates
from frmstan.data.r_eval import b_splines, factors, num_factor, operators, sequences, transforms
from frmstan.data.r_eval.scope import EvaluationScope
from frmstan.data.r_eval.unsupported import reject_unsupported_syntax
from frmstan.data.table import format_row_number
from frmstan.errors import MissingColumnError, find_closest_name, format_suggestion
from frmstan.formula.syntax import Binary, Call, Logical, Name, Node, Number, Paren, String, Unary
from frmstan.ir.functions.elementwise import FUNCTIONS_BY_R_NAME

FUNCTIONS: dict[str, Callable[[EvaluationScope, Call], Column]] = (
    operators.FUNCTIONS | b_splines.FUNCTIONS | num_factor.FUNCTIONS | factors.FUNCTIONS | transforms.FUNCTIONS
)
_PACKAGE_PREFIXES = ("base::", "stats::", "splines::")
# The replacements for unsupported functions of patsy, formulaic and Bambi.
_PYTHON_FUNCTION_REMEDIES = {
    "S": "Write C(x, Sum).",
    "T": "Write C(x, Treatment).",
    "cr": "Write ns(x, df = 4), or s(x, bs = 'cr') for a penalized spline.",
    "cc": "Write s(x, bs = 'cc').",
}
# What these names mean when the data has no such column.
BUILTIN_CONSTANTS: dict[str, Numeric | Factor] = {
    "pi": Numeric(np.array([np.pi])),
    "T": make_logical_factor(np.ones(1)),
    "F": make_logical_factor(np.zeros(1)),
    "True": make_logical_factor(np.ones(1)),
    "False": make_logical_factor(np.zeros(1)),
    **{
        f"{package}.{name}": Numeric(np.array([value]))
        for package in ("np", "numpy")
        for name, value in (("pi", np.pi), ("e", np.e), ("inf", np.inf))
    },
}


class ExpressionInterpreter(EvaluationScope):
    """A scope that evaluates every supported expression."""

    def evaluate_node(self, node: Node) -> Column:
        match node:
            case Name():
                return self._evaluate_name(node)
            case Number(value):
                return Numeric(np.array([value], dtype=np.float64))
            case Logical(flag):
                return make_logical_factor(np.array([flag]))
            case String(label):
                return make_text_factor(np.zeros(1, dtype=np.intp), [label])
            case Paren(inner):
                return self.evaluate_node(inner)
            case Unary():
                return operators.evaluate_unary(self, node)
            case Binary():
                leftmost, operations = node.flatten_chain()
                result = self.evaluate_vector(leftmost)
                for operation in operations:
                    result = operators.evaluate_binary(self, result, operation)
                return result
            case Call(function) if function.startswith(_PACKAGE_PREFIXES):
                return self.evaluate_node(replace(node, function=function.partition("::")[2]))
            case Call(function) if function in FUNCTIONS:
                return FUNCTIONS[function](self, node)
            case Call(function) if function in FUNCTIONS_BY_R_NAME:
                return operators.evaluate_elementwise_call(self, node)
            case Call(function) if function in sequences.FUNCTION_NAMES:
                raise node.build_error(f"{function}() lists values for %in%, levels or breaks. It cannot be a column.")
        reject_unsupported_syntax(node)
        if isinstance(node, Call):
            raise node.build_error(
                f"There is no function {node.function}() in formulas. {_suggest_function(node.function)}"
            )
        raise node.build_error(f"{node} cannot be used in a formula. Mark missing values in the data itself.")

    def _evaluate_name(self, node: Name) -> Numeric | Factor:
        """Return the column or built-in constant that `node` names. New data is converted to its training type."""
        name = node.text
        model_table = self.table if self.training_table is None else self.training_table
        if name in BUILTIN_CONSTANTS and name not in model_table:
            return BUILTIN_CONSTANTS[name]
        if name not in self.table:
            table_name = "data" if self.training_table is None else "new data"
            raise node.build_error(
                f"The {table_name} has no column '{name}'. {format_suggestion(name, self.table.column_names)}",
                MissingColumnError,
            )
        column = self.table.get_column(name)
        if self.training_table is None:
            training_type = self.get_or_fit(
                state_keys.COLUMN_TYPE, node, lambda: _describe_column_type(_reject_qualtrics_headers(column, node))
            )
            # A refit keeps the unit, even if its rows happen to have no time of day.
            return (
                self._convert_to_training_type(node, column, training_type)
                if training_type["kind"] == "date"
                else column
            )
        row_index = None if self._allows_missing else self.find_first_used_row(is_missing(column))
        if row_index is not None:
            row_description = format_row_number(row_index)
            raise node.build_error(
                f"'{name}' is missing in {row_description} of the new data. Provide a value, or remove the row."
            )
        training_table = self.training_table
        training_type = self.get_or_fit(
            state_keys.COLUMN_TYPE, node, lambda: _describe_column_type(training_table.get_column(name))
        )
        return self._convert_to_training_type(node, column, training_type)

    def _convert_to_training_type(
        self, node: Name, column: Numeric | Factor, training_type: dict[str, Any]
    ) -> Numeric | Factor:
        """Convert `column`, the value of `node`, to the kind and levels that `training_type` records."""
        if training_type["kind"] == "date":
            if not isinstance(column, Dates):
                raise node.build_error(
                    f"'{node.text}' contains dates in the training data. Pass dates, or text such as '2024-01-31'."
                )
            return Dates.from_timestamps(column.timestamps, training_type["unit_seconds"])
        if training_type["kind"] == "number":
            if isinstance(column, Dates):
                raise node.build_error(
                    f"'{node.text}' is numeric in the training data, but contains dates here. Pass numbers."
                )
            return factors.convert_labels_to_numbers(self, node, column)
        if training_type["kind"] == "logical" and isinstance(column, Numeric) and np.isin(column.values, (0, 1)).all():
            return make_logical_factor(column.values)
        factor = self.match_levels(node, as_factor(column), training_type["levels"], training_type["ordered"])
        factor_class = TextFactor if training_type["kind"] == "text" else Factor
        return factor_class(factor.codes, factor.levels, factor.is_ordered, training_type["kind"] == "logical")


def _reject_qualtrics_headers(column: Numeric | Factor, node: Name) -> Numeric | Factor:
    """Return `column`, unless one of its first two values is the import identifier of a Qualtrics export."""
    if isinstance(column, Factor) and any(
        QUALTRICS_IMPORT_ID.match(column.levels[code]) for code in column.codes[:2] if code >= 0
    ):
        raise node.build_error(
            "The first rows of the data are the extra header rows of a Qualtrics export. Read the exported file "
            "with frmstan.read_data(), or with pandas.read_csv(path, skiprows=[1, 2])."
        )
    return column


def _suggest_function(function: str) -> str:
    """Return the remedy for a call of the unknown `function`."""
    valid_names = [name for name in (*FUNCTIONS, *FUNCTIONS_BY_R_NAME, "offset") if name[0].isalpha()]
    if function.startswith(("np.", "numpy.")):
        return "Only NumPy's elementary functions are supported. Compute it as a column of the data."
    closest_name = find_closest_name(re.sub(r"^(\w+::|math\.)", "", function), valid_names)
    remedy = "Compute it as a column of the data." if closest_name is None else f"Did you mean '{closest_name}'?"
    return _PYTHON_FUNCTION_REMEDIES.get(function, remedy)


def _describe_column_type(column: Numeric | Factor) -> dict[str, Any]:
    """Return the type of `column` as the record that the transform state stores."""
    if isinstance(column, Dates):
        return {"kind": "date", "unit_seconds": column.unit_seconds}
    if isinstance(column, Numeric):
        return {"kind": "number"}
    kind = "logical" if column.is_logical else "text" if isinstance(column, TextFactor) else "factor"
    return {"kind": kind, "levels": list(column.levels), "ordered": column.is_ordered}
