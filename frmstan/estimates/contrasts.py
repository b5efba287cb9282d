"""Contrasts between estimates within groups, with the order, signs and labels of R's emmeans."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from frmstan.data.dtypes import format_level
from frmstan.errors import FrmstanError, format_names
from frmstan.estimates.estimates import Estimates, make_unique_name, split_into_groups
from frmstan.ir.expr import Array
from frmstan.validation import validate_choice

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_POLYNOMIAL_NAMES = ("linear", "quadratic", "cubic", "quartic", "degree 5", "degree 6")
# For each link whose differences are logs of ratios, the link of those ratios.
_RATIO_LINKS = {"log": "log", "log2": "log2", "log10": "log10", "logit": "log"}
_MAX_PAIR_COUNT = 1_000_000
_NUMBER_REGEX = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?")
# The default multiplicity adjustment of each named method.
_DEFAULT_ADJUSTMENTS = {
    "pairwise": "tukey",
    "revpairwise": "tukey",
    "trt.vs.ctrl": "dunnettx",
    "trt.vs.ctrlk": "dunnettx",
    "consec": "mvt",
    "poly": "none",
    "eff": "fdr",
    "del.eff": "fdr",
}

type ContrastMethod = str | Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class _LinearCombinations:
    """The `DeferredValues` that combine the columns of `values` by each row of `weights`."""

    values: Array
    weights: csr_array

    def compute_columns(self, indices: Array) -> Array:
        """Return the combinations `indices`."""
        return np.asarray(self.weights[indices] @ self.values.T).T


def compute_contrasts(estimates: Estimates, method: object, ref: object, adjust: str | None) -> Estimates:
    """Return the contrasts `method` between the rows of `estimates` within each of its `by` groups.

    `ref` is the control level of "trt.vs.ctrl", and `adjust` the multiplicity adjustment.
    """
    name = make_unique_name("contrast", estimates.by)
    level_names = _format_level_names(estimates.labels, estimates.variables, prefixes_numbers=True)
    contrasts = _apply_method(estimates, method, ref, level_names, name)
    default_adjust = _DEFAULT_ADJUSTMENTS[method] if isinstance(method, str) else "none"
    return replace(contrasts, adjust=estimates.inference.validate_adjustment(adjust, default_adjust))


def compute_interaction_contrasts(estimates: Estimates, methods: object, ref: object, adjust: str | None) -> Estimates:
    """Return the products of the contrasts `methods`, one for each variable of `estimates` or one for all.

    `ref` and `adjust` are as in `compute_contrasts`.
    """
    variables, by = estimates.variables, estimates.by
    method_list = list(methods) if isinstance(methods, list | tuple) else [methods] * len(variables)
    if len(method_list) != len(variables) or not variables:
        raise FrmstanError(
            f"interaction must be one contrast method, or a list with one for each of {format_names(variables)}."
        )
    if ref is not None and "trt.vs.ctrl" not in method_list:
        raise FrmstanError('ref is the control level of "trt.vs.ctrl", which interaction does not include.')
    contrasts, names = estimates, list(variables)
    for index, method in reversed(list(enumerate(method_list))):
        other_names = (*names[:index], *names[index + 1 :], *by)
        names[index] = make_unique_name(
            f"{variables[index]}_{method if isinstance(method, str) else 'custom'}", other_names
        )
        contrasts = _apply_method(
            replace(contrasts, variables=(variables[index],), by=other_names),
            method,
            ref if method == "trt.vs.ctrl" else None,
            _format_level_names(contrasts.labels, [variables[index]], prefixes_numbers=False),
            names[index],
        )
    return replace(
        contrasts,
        labels=contrasts.labels[[*names, *by]],
        variables=tuple(names),
        value_name=f"Interaction contrast{'' if contrasts.link is None else ' (ratio)'}",
        by=by,
        adjust=estimates.inference.validate_adjustment(adjust, "none"),
        is_pairwise=False,
    )


def _apply_method(estimates: Estimates, method: object, ref: object, level_names: Array, column_name: str) -> Estimates:
    """Return the contrasts `method` of `estimates` with the control level `ref`.

    The labels in the result's column `column_name` are built from `level_names`, which has one for each row.
    """
    from scipy.sparse import block_diag, csr_array

    if not isinstance(method, Mapping):
        validate_choice("method, if it is not a dict of weights,", method, _DEFAULT_ADJUSTMENTS)
    if ref is not None and method != "trt.vs.ctrl":
        raise FrmstanError('ref is the control level of method="trt.vs.ctrl". Omit ref, or use that method.')
    labels, groups = estimates.labels, split_into_groups(estimates.labels, estimates.by)
    plain_names = _format_level_names(labels, estimates.variables, prefixes_numbers=False)

    @cache
    def build_weights(levels: tuple[str, ...], plain_levels: tuple[str, ...]) -> tuple[list[str], csr_array]:
        def find_level(level: object) -> int:
            text = " ".join(map(format_level, level)) if isinstance(level, tuple) else format_level(level)
            if text not in (*plain_levels, *levels):
                raise FrmstanError(f"There is no level {level!r} to contrast. The levels are {format_names(levels)}.")
            return (*plain_levels, *levels).index(text) % len(levels)

        if len(set(levels)) < len(levels):
            raise FrmstanError("Several rows of a by group have the same labels. Remove the duplicates, or set by.")
        if isinstance(method, Mapping):
            return list(map(str, method)), csr_array(_parse_custom_weights(method, levels, find_level))
        return _build_named_weights(str(method), levels, 0 if ref is None else find_level(ref))

    families = [build_weights(tuple(level_names[rows]), tuple(plain_names[rows])) for rows in groups]
    contrast_counts = [len(names) for names, _ in families]
    if not sum(contrast_counts):
        raise FrmstanError(
            "A contrast needs at least two rows in a by group. Add levels with at=, or pass by=[] to compare the rows "
            "of different groups."
        )
    weights = csr_array(block_diag([family_weights for _, family_weights in families], format="csr"))
    names = [name for family_names, _ in families for name in family_names]
    link, value_name, notes = estimates.link, "Contrast", estimates.notes
    notes += _describe_level_order(method, [tuple(level_names[rows]) for rows in groups])
    sums_to_zero = (np.abs(weights.sum(axis=1)) <= 1e-6 * abs(weights).sum(axis=1)).all()
    if link in _RATIO_LINKS and sums_to_zero and not estimates.is_link_scale:
        value_name = "Odds ratio" if link == "logit" else "Ratio"
        link, names = _RATIO_LINKS[link], [name.replace(" - ", " / ") for name in names]
    elif link is not None:
        notes += (f"The contrasts are on the {link} scale. Call regrid() first for differences in the response.",)
        link, value_name = None, f"Contrast ({link} scale)"
    group_labels = labels[list(estimates.by)].take(np.repeat([rows[0] for rows in groups], contrast_counts))
    group_labels.insert(0, column_name, names)
    return replace(
        estimates,
        labels=group_labels.reset_index(drop=True),
        values=_LinearCombinations(np.asfortranarray(estimates.get_values(np.concatenate(groups))), weights),
        value_name=value_name,
        variables=(column_name,),
        link=link,
        is_link_scale=False,
        is_row_level=False,
        null_value=0.0,
        value_range=(-np.inf, np.inf),
        is_pairwise=method in ("pairwise", "revpairwise"),
        notes=notes,
    )


def _format_level_names(labels: pd.DataFrame, variables: Sequence[str], prefixes_numbers: bool) -> Array:
    """Join the columns `variables` in each row of `labels`. `prefixes_numbers` prepends column names to numbers."""
    columns = []
    for name in variables:
        texts = [format_level(value) for value in labels[name]]
        prefix = name if prefixes_numbers and all(map(_NUMBER_REGEX.fullmatch, set(texts))) else ""
        columns.append([prefix + text for text in texts])
    return np.array([" ".join(row) for row in zip(*columns, strict=True)] or [""] * len(labels), dtype=object)


def _build_named_weights(method: str, levels: Sequence[str], control: int) -> tuple[list[str], csr_array]:
    """Return the names and weights of the contrasts `method` between `levels`, with the control index `control`."""
    from scipy.sparse import csr_array, eye_array

    count, indices = len(levels), np.arange(len(levels))
    levels = [f"({level})" if re.search(r"[-+*/]", level) else level for level in levels]
    if count < 2:
        return [], csr_array((0, count))
    if method == "poly":
        weights = _build_polynomial_weights(count)
        return list(_POLYNOMIAL_NAMES[: len(weights)]), csr_array(weights)
    if method in ("eff", "del.eff"):
        scale = 1 if method == "eff" else count / (count - 1)
        return [f"{level} effect" for level in levels], csr_array(scale * (np.eye(count) - 1 / count))
    if method in ("pairwise", "revpairwise"):
        if math.comb(count, 2) > _MAX_PAIR_COUNT:
            raise FrmstanError(f"{count:,} levels have over {_MAX_PAIR_COUNT:,} pairs. Select fewer rows, or set by.")
        left, right = np.triu_indices(count, 1) if method == "pairwise" else np.tril_indices(count, -1)
    elif method == "consec":
        left, right = indices[1:], indices[:-1]
    else:
        control = count - 1 if method == "trt.vs.ctrlk" else control
        left, right = np.delete(indices, control), np.full(count - 1, control)
    identity = eye_array(count, format="csr")
    names = [f"{levels[first]} - {levels[second]}" for first, second in zip(left, right, strict=True)]
    return names, identity[left] - identity[right]


def _build_polynomial_weights(level_count: int) -> Array:
    """Return the orthogonal polynomials on `level_count` equally spaced levels, as rows of the smallest integers."""
    points = [Fraction(2 * index - level_count + 1, 2) for index in range(level_count)]
    previous, current, rows = [Fraction(1)] * level_count, points, []
    for degree in range(1, min(level_count - 1, len(_POLYNOMIAL_NAMES)) + 1):
        denominator = math.lcm(*(value.denominator for value in current))
        integers = [int(value * denominator) for value in current]
        rows.append(np.array(integers, dtype=float) / math.gcd(*integers))
        # The three-term recurrence of the discrete Chebyshev polynomials.
        factor = Fraction(degree**2 * (level_count**2 - degree**2), 4 * (4 * degree**2 - 1))
        following = [x * value - factor * lower for x, value, lower in zip(points, current, previous, strict=True)]
        previous, current = current, following
    return np.array(rows)


def _parse_custom_weights(
    method: Mapping[Any, Any], levels: Sequence[str], find_level: Callable[[object], int]
) -> Array:
    """Return a row for each entry of `method`: a weight for each of `levels`, or a dict with keys for `find_level`."""
    weights = np.zeros((len(method), len(levels)))
    if not method:
        raise FrmstanError("method is an empty dict. Pass named weights, such as {'a - b': [1, -1, 0]}.")
    for row, (name, weight_entry) in zip(weights, method.items(), strict=True):
        entry = _convert_labeled_series(weight_entry)
        is_keyed = isinstance(entry, Mapping)
        indices = [find_level(level) for level in entry] if is_keyed else list(range(len(levels)))
        values = np.asarray(list(entry.values()) if is_keyed else entry)
        if values.shape != (len(indices),) or values.dtype.kind not in "iuf" or not np.isfinite(values).all():
            raise FrmstanError(
                f"The contrast {name!r} needs {len(levels)} finite weights, one for each of {format_names(levels)}, "
                "or a dict from levels to weights."
            )
        np.add.at(row, indices, values)
    return weights


def _convert_labeled_series(weights: Any) -> Any:
    """Return `weights` as a dict by level if it is a series with labels, and otherwise unchanged."""
    is_labeled = isinstance(weights, pd.Series) and not weights.index.equals(pd.RangeIndex(len(weights)))
    return weights.to_dict() if is_labeled else weights


def _describe_level_order(method: object, levels_by_group: Sequence[tuple[str, ...]]) -> tuple[str, ...]:
    """Return a note on the order of the levels if `method` depends on it, and its labels do not show it.

    Raise an error if that order differs between groups of `levels_by_group` that have the same levels.
    """
    entries = map(_convert_labeled_series, method.values()) if isinstance(method, Mapping) else ()
    if method != "poly" and all(isinstance(entry, Mapping) for entry in entries):
        return ()
    orders = set(levels_by_group)
    if len(set(map(frozenset, orders))) < len(orders):
        raise FrmstanError(
            "These contrasts depend on the order of the levels, which differs between the by groups. Call contrast() "
            "before sorting the table, or pass the weights as a dict by level."
        )
    return (f"The weights follow the order {format_names(levels_by_group[0])}.",) if len(orders) == 1 else ()
