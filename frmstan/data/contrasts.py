"""Contrasts: the coding of a factor's levels as design matrix columns, with one degree of freedom omitted."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from frmstan import limits
from frmstan.data.columns import FloatArray
from frmstan.data.dtypes import format_level
from frmstan.errors import FrmstanError, format_names, format_suggestion
from frmstan.formula.factor_coding import CodingSpec

_CONTRAST_NAMES = ("treatment", "sum", "helmert", "poly")


class FactorCoding(NamedTuple):
    """The columns that code a factor.

    `matrix` has a row per level and a column per label. If it is None, the columns are indicators of the last
    `len(labels)` levels.
    """

    labels: Sequence[str]
    matrix: FloatArray | None = None

    def get_column(self, index: int, level_count: int) -> FloatArray:
        """Return column `index` of the coding, with a value for each of the `level_count` levels."""
        if self.matrix is not None:
            return self.matrix[:, index]
        return (np.arange(level_count) == level_count - len(self.labels) + index).astype(np.float64)


def validate_contrasts(contrasts: object) -> dict[str, object]:
    """Return the user's `contrasts` argument, a mapping or None, as a dict with string keys."""
    if contrasts is None:
        return {}
    if not isinstance(contrasts, Mapping):
        raise FrmstanError("contrasts must be a dict from factors to their codings, such as {'dose': 'sum'}.")
    return {str(key): value for key, value in contrasts.items()}


def resolve_coding(contrasts: object, name: str, levels: Sequence[str]) -> FactorCoding:
    """Return the coding of the factor `name` with `levels`. `contrasts` is the name of R contrasts, or a matrix."""
    if not isinstance(contrasts, str):
        return _build_coding_from_matrix(contrasts, name, levels)
    kind = contrasts.removeprefix("contr.")
    if kind not in _CONTRAST_NAMES:
        raise FrmstanError(
            f"There are no contrasts called '{contrasts}' (given for '{name}'). "
            f"{format_suggestion(kind, _CONTRAST_NAMES)}"
        )
    return build_coding(CodingSpec(kind, has_numbered_columns=kind in ("sum", "helmert")), name, levels)


def build_coding(spec: CodingSpec, name: str, levels: Sequence[str]) -> FactorCoding:
    """Return the contrasts that `spec` describes, for the factor `name` with `levels`."""
    level_count, reference = len(levels), _find_reference_level(spec, name, levels)
    if spec.kind == "treatment" and reference in (None, levels[0]):
        return FactorCoding(levels[1:])  # needs no matrix, so the number of levels has no limit
    max_levels = limits.MAX_POLYNOMIAL_DEGREE + 1 if spec.kind == "poly" else limits.MAX_CONTRAST_LEVELS
    if level_count > max_levels:
        raise FrmstanError(
            f"'{name}' has {level_count:,} levels, and {spec.kind} contrasts allow {max_levels:,}. "
            "Use it as a number, an unordered factor or a grouping."
        )
    if spec.kind == "poly":
        scores = np.array(spec.scores or range(level_count), dtype=np.float64)
        if not len(scores) == len(set(scores)) == level_count:
            raise FrmstanError(f"scores needs a different number for each level of '{name}': {format_names(levels)}.")
        labels = [".L", ".Q", ".C", *(f"^{power}" for power in range(4, level_count))]
        return FactorCoding(labels[: level_count - 1], _compute_polynomial_contrasts(scores))

    from formulaic.transforms import ContrastsRegistry

    # SAS and sum contrasts omit the last level, so the reference level is sorted last.
    contrasts = getattr(ContrastsRegistry, "SAS" if spec.kind == "treatment" else spec.kind)(**spec.flags)
    table = contrasts.get_coding_matrix(sorted(levels, key=lambda level: level == reference))
    labels = [str(number) for number in range(1, level_count)] if spec.has_numbered_columns else list(table.columns)
    return FactorCoding(labels, table.loc[list(levels)].to_numpy(np.float64))


def _find_reference_level(spec: CodingSpec, name: str, levels: Sequence[str]) -> str | None:
    """Return the one of `levels` that `spec` leaves without a column, or None if it names none."""
    if spec.reference_index is not None:
        if spec.reference_index >= len(levels):
            raise FrmstanError(f"base is {spec.reference_index + 1}, but '{name}' has {len(levels)} levels.")
        return levels[spec.reference_index]
    if spec.reference is None:
        return None
    if (reference := format_level(spec.reference)) not in levels:
        raise FrmstanError(
            f"'{name}' has no level '{reference}' in the rows used. {format_suggestion(reference, levels)}"
        )
    return reference


def _compute_polynomial_contrasts(scores: FloatArray) -> FloatArray:
    """Return orthonormal polynomials over `scores`.

    Each is orthogonalized twice against all lower ones. formulaic's recurrence loses orthogonality at high degrees.
    """
    count, scores = len(scores), scores - scores.mean()
    basis = np.full((count, count), count**-0.5)
    for power in range(1, count):
        column, lower_degrees = scores * basis[:, power - 1], basis[:, :power]
        for _ in range(2):
            column -= lower_degrees @ (lower_degrees.T @ column)
        basis[:, power] = column / np.linalg.norm(column)
    return basis[:, 1:]


def _build_coding_from_matrix(contrasts: object, name: str, levels: Sequence[str]) -> FactorCoding:
    """Validate the user's matrix `contrasts` for the factor `name`, and match its rows to `levels`."""
    subject = f"The contrast matrix of '{name}'"
    try:
        table = pd.DataFrame(contrasts)  # type: ignore[call-overload]
        matrix = table.to_numpy(np.float64, copy=True)
    except TypeError, ValueError:
        raise FrmstanError(f"{subject} must hold numbers, with a row for each level: {format_names(levels)}.") from None

    row_labels = [format_level(row) for row in table.index.tolist()]
    is_unlabeled = isinstance(table.index, pd.RangeIndex) and table.index.start == 0
    if all(row_labels.count(level) == 1 for level in levels):
        matrix = matrix[[row_labels.index(level) for level in levels]]
    elif not is_unlabeled or len(row_labels) != len(levels):
        actual_rows = f"{len(row_labels)} rows" if is_unlabeled else f"the rows {format_names(row_labels)}"
        raise FrmstanError(f"{subject} has {actual_rows}, but needs one for each level: {format_names(levels)}.")
    if not np.isfinite(matrix).all():
        raise FrmstanError(f"{subject} has a missing or infinite value. Replace it with a finite number.")
    column_count = matrix.shape[1]
    if column_count == 0 or np.linalg.matrix_rank(np.column_stack([np.ones(len(levels)), matrix])) <= column_count:
        raise FrmstanError(
            f"{subject} needs from 1 to {len(levels) - 1} columns, independent of one another and of the intercept."
        )
    column_labels = range(1, column_count + 1) if isinstance(table.columns, pd.RangeIndex) else table.columns.tolist()
    return FactorCoding([format_level(label) for label in column_labels], matrix)
