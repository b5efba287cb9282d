"""Reads the response's values and categories, and validates them against the family's support."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from frmstan.binding.family_parameters.threshold_counts import ThresholdCounts, compute_threshold_counts
from frmstan.binding.response.additions import read_truncation_bound
from frmstan.binding.response.columns import describe_first_invalid_row, make_response_data, read_column_in_support
from frmstan.binding.response.response_spec import ResponseSpec
from frmstan.data import state_keys
from frmstan.data.columns import Factor, Matrix, as_factor, find_used_levels, is_missing, recode_levels
from frmstan.data.model_frame import ModelFrame
from frmstan.data.ordered_values import resolve_order
from frmstan.errors import format_names, format_suggestion
from frmstan.families.family import Family
from frmstan.families.registry import get_families
from frmstan.families.support import CATEGORIES, COUNTS
from frmstan.formula.syntax import Call, Node, find_variable_names
from frmstan.formula.term_algebra import get_variable_name
from frmstan.ir.expr import Array, Data, Size

_SUM_TOLERANCE = 1e-6
# The families that an error message suggests, in order of preference.
_SUGGESTED_FAMILIES = (
    "bernoulli",
    "poisson",
    "Beta",
    "zero_one_inflated_beta",
    "lognormal",
    "hurdle_lognormal",
    "gaussian",
)


@dataclass(frozen=True)
class Observations:
    """The encoded values of a response, with its categories if it has any."""

    name: str
    observed: Data
    categories: tuple[str, ...] = ()
    prior_scale_values: Array | None = None  # the values that scale the default priors, or None to leave them unscaled
    threshold_counts: ThresholdCounts | None = None


def bind_observations(spec: ResponseSpec, family: Family, frame: ModelFrame, row_count: Size) -> Observations:
    """Read the response of `spec` from `frame`, and encode it for the support of `family`."""
    bind = _bind_nullable if "mi" in spec.additions else _BINDERS_BY_SUPPORT_KIND[family.support.kind]
    return bind(spec, family, frame, row_count)


def _bind_numeric(spec: ResponseSpec, family: Family, frame: ModelFrame, row_count: Size) -> Observations:
    """Bind a numeric or logical response, and validate it against the `trials()` and `trunc()` of `spec`."""
    node, column = spec.response, frame.evaluate_column(spec.response)
    if isinstance(column, Factor) and not column.is_logical:
        suggestion = "bernoulli" if len(column.levels) == 2 else "cumulative" if column.is_ordered else "categorical"
        raise node.build_error(
            f"The {family.name} family needs numbers, but this has the labels {format_names(column.levels)}. "
            f"Correct those that should be numbers, or use the {suggestion} family."
        )

    def encode(frame: ModelFrame) -> Array:
        values = _read_supported_values(node, family, frame)
        if trials := spec.get_addition_argument("trials"):
            _validate_success_counts(values, node, trials, frame)
        if "trunc" in spec.additions:
            _validate_within_truncation_bounds(values, spec, frame)
        return values

    observed = make_response_data(
        get_variable_name(node), encode, family.support, frame, (row_count,), f"response {node}"
    )
    return Observations(
        observed.name, observed, prior_scale_values=None if isinstance(column, Factor) else observed.value
    )


def _bind_nullable(spec: ResponseSpec, family: Family, frame: ModelFrame, row_count: Size) -> Observations:
    """Bind a response with `mi()`, with NaN for missing values. As in brms, any NaN leaves default priors unscaled."""
    node = spec.response

    def encode(frame: ModelFrame) -> Array:
        values = frame.evaluate_nullable(node)
        columns = (frame.table.get_column(name) for name in find_variable_names(node) if name in frame.table)
        missing_mask = np.logical_or.reduce([is_missing(column)[frame.row_indices] for column in columns])
        if (is_invalid := ~(missing_mask | family.support.contains(values))).any():
            invalid_row = describe_first_invalid_row(values, is_invalid, node, frame)
            raise node.build_error(
                f"The {family.name} family takes {family.support}, but {invalid_row}. Correct the data."
            )
        _validate_within_truncation_bounds(values, spec, frame)
        return np.where(missing_mask, np.nan, values)

    observed = make_response_data(
        get_variable_name(node), encode, family.support, frame, (row_count,), f"response {node}"
    )
    return Observations(
        observed.name, observed, prior_scale_values=None if np.isnan(observed.value).any() else observed.value
    )


def _bind_binary(spec: ResponseSpec, family: Family, frame: ModelFrame, row_count: Size) -> Observations:
    """Bind a response of 0s and 1s, or a factor with two levels, of which the second is the success."""
    node, column = spec.response, frame.evaluate_column(spec.response)
    if not isinstance(column, Factor):
        return _bind_numeric(spec, family, frame, row_count)
    if len(column.levels) != 2:
        raise node.build_error(
            f"The {family.name} family needs 2 labels, but this has {len(column.levels)}: "
            f"{format_names(column.levels)}. Specify which is a success, as in I({node} == '{column.levels[-1]}')."
        )
    encode = partial(_encode_categories, node, column.levels, 0)
    return _make_categorical_observations(node, column.levels, encode, family, frame, row_count)


def _bind_nominal(spec: ResponseSpec, family: Family, frame: ModelFrame, row_count: Size) -> Observations:
    """Bind a response with unordered categories. Those that occur in the training data are coded from 1."""
    node, factor = spec.response, _read_factor(spec.response, frame)
    if not isinstance(frame.evaluate_with_all_levels(node), Factor):
        values = frame.evaluate_numeric(node)
        if (is_fractional := values % 1 != 0).any():
            invalid_row = describe_first_invalid_row(values, is_fractional, node, frame)
            raise node.build_error(
                f"The {family.name} family takes labels or integers, but {invalid_row}. Write factor({node}) to "
                "treat each value as a category, or use a continuous family, such as 'gaussian'."
            )
    labels = tuple(
        frame.transform_state.get_or_fit(
            state_keys.format_categories_key(node), lambda: find_used_levels(factor.codes, factor.levels)
        )
    )
    _validate_categories(labels, node, family)
    encode = partial(_encode_categories, node, labels, 1)
    return _make_categorical_observations(node, labels, encode, family, frame, row_count)


def _bind_ordinal(spec: ResponseSpec, family: Family, frame: ModelFrame, row_count: Size) -> Observations:
    """Bind an ordered factor or a column of integer codes, and count its thresholds."""
    node, first_code = spec.response, int(family.support.lower)
    column = frame.evaluate_with_all_levels(resolve_order(frame, node, f"The {family.name} family"))
    if isinstance(column, Factor) and not column.is_ordered:
        raise node.build_error(
            f"The {family.name} family needs ordered categories, but {format_names(column.levels)} are unordered. "
            f"Make the column an ordered categorical, write ordered({node}, levels = c(...)), "
            "or use the categorical family."
        )
    levels = column.levels if isinstance(column, Factor) else ()
    read_codes = (
        partial(_encode_categories, node, levels, first_code)
        if levels
        else partial(_read_supported_values, node, family)
    )
    max_declared_code = first_code + len(levels) - 1 if levels else None
    threshold_counts = compute_threshold_counts(spec, family, frame, read_codes(frame), max_declared_code)
    codes = range(first_code, max(threshold_counts.counts) + 2)
    labels = (*levels, *map(str, codes[len(levels) :]))[: len(codes)]

    def encode(frame: ModelFrame) -> Array:
        return threshold_counts.validate_codes(read_codes(frame), node, frame)

    observations = _make_categorical_observations(node, labels, encode, family, frame, row_count)
    return replace(observations, threshold_counts=threshold_counts)


def _bind_composition(spec: ResponseSpec, family: Family, frame: ModelFrame, row_count: Size) -> Observations:
    """Bind a `cbind()` response with one column per category. Each row must sum to `trials()`, or else to 1."""
    call, support = spec.response, family.support
    assert isinstance(call, Call)
    keywords_by_node_id = {id(node): name for name, node in call.keywords}
    labels = tuple(keywords_by_node_id.get(id(node), get_variable_name(node)) for node in spec.response_columns)
    _validate_categories(labels, call, family)

    def encode(frame: ModelFrame) -> Array:
        subject = f"The responses of the {family.name} family"
        values = np.column_stack(
            [read_column_in_support(support, subject, node, frame) for node in spec.response_columns]
        ).astype(float)
        trials = spec.get_addition_argument("trials")
        sums = values.sum(axis=1)
        expected_sums = read_column_in_support(COUNTS, "Trials", trials, frame) if trials else np.ones(frame.row_count)
        if (is_invalid := np.abs(sums - expected_sums) > _SUM_TOLERANCE).any():
            row, remedy = int(is_invalid.argmax()), "Correct the data." if trials else "Divide each row by its sum."
            raise call.build_error(
                f"The response columns must sum to {expected_sums[row]:g} in {frame.describe_row(row)}, "
                f"but their sum is {sums[row]:.10g}. {remedy}"
            )
        return values

    name = "".join(labels)
    observed = make_response_data(name, encode, support, frame, (row_count, len(labels)), ", ".join(labels))
    return Observations(name, observed, labels)


_BINDERS_BY_SUPPORT_KIND: dict[str, Callable[[ResponseSpec, Family, ModelFrame, Size], Observations]] = {
    "number": _bind_numeric,
    "binary": _bind_binary,
    "nominal": _bind_nominal,
    "ordinal": _bind_ordinal,
    "composition": _bind_composition,
}


def _make_categorical_observations(
    node: Node,
    labels: tuple[str, ...],
    encode: Callable[[ModelFrame], Array],
    family: Family,
    frame: ModelFrame,
    row_count: Size,
) -> Observations:
    """Create the observations of the response `node`, whose categories `labels` have the codes that `encode` gives."""
    first_code = int(family.support.lower)
    comment = ", ".join(f"{code} is {label}" for code, label in enumerate(labels, first_code) if str(code) != label)
    support = replace(family.support, upper=first_code + len(labels) - 1)
    observed = make_response_data(
        get_variable_name(node),
        encode,
        support,
        frame,
        (row_count,),
        "; ".join(filter(None, [f"response {node}", comment])),
    )
    return Observations(observed.name, observed, labels)


def _read_factor(node: Node, frame: ModelFrame) -> Factor:
    """Evaluate the response `node` on `frame` as a factor with all of its declared levels."""
    column = frame.evaluate_with_all_levels(node)
    if isinstance(column, Matrix):
        raise node.build_error(
            "The response must be one column, but this expression has several. For several responses, use mvbind()."
        )
    return as_factor(column)


def _encode_categories(node: Node, labels: tuple[str, ...], first_code: int, frame: ModelFrame) -> Array:
    """Return the index in `labels` of the response `node` in each row of `frame`, counted from `first_code`."""
    factor = _read_factor(node, frame)
    codes = recode_levels(factor.codes, factor.levels, labels)
    if (is_unknown := codes < 0).any():
        label = factor.levels[factor.codes[is_unknown.argmax()]]
        raise node.build_error(
            f"'{label}', in {frame.describe_row(int(is_unknown.argmax()))}, is not one of the response's categories. "
            + format_suggestion(label, labels)
        )
    return codes + first_code


def _validate_categories(labels: tuple[str, ...], node: Node, family: Family) -> None:
    """Raise an error at `node` if there are too few or too many `labels`, or if they have duplicates."""
    if not 2 <= len(labels) <= CATEGORIES.upper:
        raise node.build_error(
            f"The {family.name} family takes from 2 to {CATEGORIES.upper} categories, but this has {len(labels):,}: "
            f"{format_names(labels, 4)}. Check the column, or use another family."
        )
    if duplicates := [label for label, count in Counter(labels).items() if count > 1]:
        raise node.build_error(f"The category {format_names(duplicates)} appears twice. Remove or rename one.")


def _read_supported_values(node: Node, family: Family, frame: ModelFrame) -> Array:
    """Evaluate `node` on `frame`. Raise an error if a value is outside the support of `family`."""
    values, support = frame.evaluate_numeric(node), family.support
    if (is_invalid := ~support.contains(values)).any():
        invalid_row = describe_first_invalid_row(values, is_invalid, node, frame)
        raise node.build_error(
            f"The {family.name} family takes {support}, but {invalid_row}. {_suggest_remedy(values, node, family)}"
        )
    return values.astype(int) if support.is_integer else values


def _suggest_remedy(values: Array, node: Node, family: Family) -> str:
    """Return a sentence that suggests a conversion of `node`, or a family that supports `values`."""
    distinct_count = len(np.unique(values))
    if family.support.kind == "binary" and distinct_count == 2:
        return f"To treat its values as labels, write factor({node})."
    if family.support.is_ordinal and distinct_count <= CATEGORIES.upper:
        return f"To treat its values as ordered categories, write ordered({node})."
    variant_names = [name for name in get_families() if name.lower().endswith(f"_{family.name.lower()}")]
    candidates = (get_families()[name] for name in (*variant_names, *_SUGGESTED_FAMILIES))
    names = dict.fromkeys(candidate.name for candidate in candidates if candidate.support.contains(values).all())
    return f"Correct the data, or use a family that supports these values, such as {format_names(list(names)[:2])}."


def _validate_success_counts(successes: Array, node: Node, trials: Node, frame: ModelFrame) -> None:
    """Raise an error at `node` if `successes` exceeds `trials` in a row of `frame`."""
    trial_counts = read_column_in_support(COUNTS, "Trials", trials, frame)
    if (is_invalid := successes > trial_counts).any():
        invalid_row = describe_first_invalid_row(successes, is_invalid, node, frame)
        raise node.build_error(
            f"There cannot be more successes than trials, but {invalid_row}, "
            f"where '{get_variable_name(trials)}' is {trial_counts[is_invalid.argmax()]}. Correct the data."
        )


def _validate_within_truncation_bounds(values: Array, spec: ResponseSpec, frame: ModelFrame) -> None:
    """Raise an error if one of `values` is outside the bounds of the `trunc()` of `spec`."""
    lower, upper = (read_truncation_bound(spec, name, frame) for name in ("lb", "ub"))
    if (is_invalid := (values < lower) | (values > upper)).any():
        row = is_invalid.argmax()
        raise spec.response.build_error(
            f"trunc() allows values from {lower[row]:.15g} to {upper[row]:.15g}, but "
            f"{describe_first_invalid_row(values, is_invalid, spec.response, frame)}. Correct the data or the bounds."
        )
