"""Design matrices with the columns, order and coding of R's `model.matrix`, and brms's coefficient names."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from frmstan import limits
from frmstan.data.columns import Column, Factor, FloatArray, Matrix, Numeric, TextFactor, parse_number
from frmstan.data.contrasts import FactorCoding
from frmstan.data.model_frame import ModelFrame
from frmstan.data.ordered_values import resolve_order
from frmstan.errors import FrmstanError, format_names
from frmstan.formula.labels import sanitize_coef_label
from frmstan.formula.syntax import Name, Node
from frmstan.formula.term_algebra import FormulaTerm, get_variable_name

# Text with more levels than this, nearly all numeric, is reported as a numeric column with invalid entries.
_MAX_UNCHECKED_TEXT_LEVELS = 20


@dataclass(frozen=True, eq=False)
class DesignMatrix:
    """A matrix with one labeled column per coefficient, excluding the intercept."""

    labels: tuple[str, ...]
    matrix: FloatArray


@dataclass(frozen=True, eq=False)
class _CodedVariable:
    """One variable of a term, with its values and its coding in that term."""

    node: Node
    column: Column
    coding: FactorCoding

    def compute_column(self, column_index: int) -> FloatArray:
        """Return column `column_index` of the coded variable, with one value per row."""
        if isinstance(self.column, Factor):
            return self.coding.get_column(column_index, len(self.column.levels))[self.column.codes]
        return self.column.values[:, column_index] if isinstance(self.column, Matrix) else self.column.values


# One column of a design matrix: the product of these variables' coded columns, each given by its index.
type _DesignColumn = list[tuple[_CodedVariable, int]]


def build_design_matrix(frame: ModelFrame, terms: Sequence[FormulaTerm], has_intercept: bool) -> DesignMatrix:
    """Build the design matrix of `terms` on the rows of `frame`.

    `has_intercept` determines how factors are coded. The intercept's own column is never included.
    """
    coded_terms = list(_code_terms(frame, terms, has_intercept))
    _check_size(frame, coded_terms)
    # In an interaction, the first variable's columns vary fastest.
    columns = [
        list(zip(variables, reversed(column_indices), strict=True))
        for variables in coded_terms
        for column_indices in product(*(range(len(variable.coding.labels)) for variable in reversed(variables)))
    ]
    labels = _build_column_labels(columns)
    matrix = np.empty((frame.row_count, len(columns)), order="F")
    for index, ((first, column_index), *others) in enumerate(columns):
        values = matrix[:, index]
        values[:] = first.compute_column(column_index)
        with np.errstate(all="ignore"):
            for variable, column_index in others:
                values *= variable.compute_column(column_index)
        if others and not np.isfinite(values).all():
            row_description = frame.describe_row(int(np.isfinite(values).argmin()))
            raise first.node.build_error(
                f"The product '{labels[index]}' overflows in {row_description}. Rescale its variables."
            )
    return DesignMatrix(labels, matrix)


def find_reduced_factors(
    terms: Sequence[FormulaTerm], has_intercept: bool, is_factor: Callable[[Node], bool]
) -> Iterator[set[Node]]:
    """Yield, for each of `terms`, the factors that R codes by contrasts rather than by a column per level.

    A factor gets contrasts if an earlier term contains all the other variables of its term. Without `has_intercept`,
    the very first factor always gets a column per level. `is_factor` tests a variable.
    """
    term_indices: dict[Node, set[int]] = defaultdict(set)
    needs_constant = not has_intercept
    for index, term in enumerate(terms):
        reduced = set()
        for node in filter(is_factor, term):
            others = [term_indices[other] for other in term if other != node]
            if not needs_constant and (not others or set.intersection(*others)):
                reduced.add(node)
            needs_constant = False
        for node in term:
            term_indices[node].add(index)
        yield reduced


def _code_terms(frame: ModelFrame, terms: Sequence[FormulaTerm], has_intercept: bool) -> Iterator[list[_CodedVariable]]:
    """Yield the coded variables of each of `terms`."""
    reduced_factors = find_reduced_factors(
        terms, has_intercept, lambda node: isinstance(frame.evaluate_column(node), Factor)
    )
    for term, reduced in zip(terms, reduced_factors, strict=True):
        variables = []
        for node in term:
            column = frame.evaluate_column(node)
            if not isinstance(column, Factor):
                variables.append(
                    _CodedVariable(node, column, FactorCoding([""] if isinstance(column, Numeric) else column.labels))
                )
                continue
            _check_levels(frame, node, column)
            coding = frame.get_contrasts(node, column) if node in reduced else FactorCoding(column.levels)
            if list(coding.labels[:2]) == [".L", ".Q"]:
                _check_polynomial_order(frame, node, column)
            variables.append(_CodedVariable(node, column, coding))
        yield variables


def _check_polynomial_order(frame: ModelFrame, node: Node, factor: Factor) -> None:
    """Raise an error if polynomial contrasts of `factor`, the value of `node`, would use alphabetical order."""
    ordered = resolve_order(frame, node, "A polynomial contrast")
    if isinstance(column := frame.evaluate_column(ordered), Factor) and column.levels != factor.levels:
        raise node.build_error(
            f"Polynomial contrasts would follow the order {format_names(factor.levels)}. Write {ordered}."
        )


def _check_levels(frame: ModelFrame, node: Node, factor: Factor) -> None:
    """Raise an error if `factor`, the value of `node`, has one level or is a numeric column read as text."""
    name = get_variable_name(node)
    if len(factor.levels) < 2:
        raise node.build_error(
            f"'{name}' has the single level '{factor.levels[0]}' in the rows used, so it has no effect to estimate. "
            "Remove it from the formula."
        )
    if (
        len(factor.levels) > _MAX_UNCHECKED_TEXT_LEVELS
        and isinstance(node, Name)
        and isinstance(frame.table.get_column(name), TextFactor)
    ):
        non_numeric_levels = [level for level in factor.levels if math.isnan(parse_number(level))]
        if 0 < len(non_numeric_levels) <= len(factor.levels) / 10:
            raise node.build_error(
                f"'{name}' holds numbers except for {format_names(non_numeric_levels, 3)}, "
                f"which would make it a factor with {len(factor.levels):,} levels. "
                f"Convert the column to numbers, or write factor({node})."
            )


def _check_size(frame: ModelFrame, coded_terms: list[list[_CodedVariable]]) -> None:
    """Raise an error if the design matrix of `coded_terms` on `frame` would exceed the size limits."""
    column_counts = [math.prod(len(variable.coding.labels) for variable in variables) for variables in coded_terms]
    column_count = sum(column_counts)
    if column_count <= limits.MAX_DESIGN_COLUMNS and column_count * frame.row_count <= limits.MAX_DESIGN_ENTRIES:
        return
    largest_variable = max(
        coded_terms[column_counts.index(max(column_counts))], key=lambda variable: len(variable.coding.labels)
    )
    remedy = "Use fewer terms or rows."
    if isinstance(largest_variable.column, Factor):
        name = get_variable_name(largest_variable.node)
        remedy = f"'{name}' has {len(largest_variable.column.levels):,} levels. If they are groups, write (1 | {name})."
    count_text = f"{column_count:,}" if column_count < 10**12 else "over a trillion"
    raise largest_variable.node.build_error(
        f"The design matrix would have {frame.row_count:,} rows and {count_text} columns, and the limits are "
        f"{limits.MAX_DESIGN_COLUMNS:,} columns and {limits.MAX_DESIGN_ENTRIES:,} values. {remedy}"
    )


def _build_column_labels(columns: list[_DesignColumn]) -> tuple[str, ...]:
    """Return the coefficient name of each of `columns`. Raise an error for a duplicate, reserved or empty name."""
    columns_by_label: dict[str, _DesignColumn] = {}
    for column in columns:
        names = (
            get_variable_name(variable.node) + variable.coding.labels[column_index] for variable, column_index in column
        )
        label = sanitize_coef_label(":".join(names))
        if label in columns_by_label or label in ("Intercept", ""):
            raise _build_collision_error(label, columns_by_label.get(label), column)
        columns_by_label[label] = column
    return tuple(columns_by_label)


def _build_collision_error(label: str, first: _DesignColumn | None, second: _DesignColumn) -> FrmstanError:
    """Return the error for the column `second`, whose `label` is that of `first`, or else is reserved or empty."""

    def describe_column(column: _DesignColumn) -> str:
        names_and_levels = (
            (get_variable_name(variable.node), variable.coding.labels[column_index])
            for variable, column_index in column
        )
        return " by ".join(f"'{name}' at '{level}'" if level else f"'{name}'" for name, level in names_and_levels)

    if first is not None:
        problem = (
            f"The coefficients of {describe_column(first)} and of {describe_column(second)} "
            f"would both be named '{label}'"
        )
    else:
        problem = f"The coefficient of {describe_column(second)} would " + (
            "take the intercept's name" if label else "have no name"
        )
    return second[0][0].node.build_error(f"{problem}. Rename a column or a level.")
