"""The data of addition terms such as `weights()` and `cens()`, and their effect on the distribution and likelihood."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np

from frmstan.binding.response.columns import (
    RESPONSE_SECTION,
    describe_first_invalid_row,
    make_response_data,
    read_column_in_support,
)
from frmstan.binding.response.response_spec import ResponseSpec
from frmstan.data import state_keys
from frmstan.data.columns import Factor
from frmstan.data.model_frame import ModelFrame
from frmstan.errors import format_names
from frmstan.families.combinators.truncation import CENSORING_CODES, TruncatedDistribution, build_censored_log_lik
from frmstan.families.distributions.base import TruncationBound
from frmstan.families.support import (
    BINARY,
    COUNTS,
    INTEGERS,
    NON_NEGATIVE_NUMBERS,
    POSITIVE_NUMBERS,
    REAL_NUMBERS,
    Support,
)
from frmstan.formula.literals import read_flag
from frmstan.formula.model_formula import Formula
from frmstan.formula.syntax import Node, find_variable_names
from frmstan.ir.expr import Array, Data, Expr, Size, const
from frmstan.ir.notation import Notation

_CENSORING_SUPPORT = Support(-1, 2, includes_lower=True, includes_upper=True, is_integer=True)
_CENSORING_SUBJECT = "Censoring codes"
_DECISION_CODES = {"lower": 0, "upper": 1}
# The additions that are passed to the distribution unchanged: argument name, support, and subject of error messages.
_PASS_THROUGH_ADDITIONS = {
    "trials": ("x", COUNTS, "Trials"),
    "rate": ("denom", POSITIVE_NUMBERS, "Exposures"),
    "vint": ("x", INTEGERS, "The values of vint()"),
    "vreal": ("x", REAL_NUMBERS, "The values of vreal()"),
}


class AdditionTerms:
    """The addition terms of `response_spec`, evaluated on the training `frame`."""

    def __init__(self, response_spec: ResponseSpec, frame: ModelFrame, row_count: Size) -> None:
        self._spec, self._frame, self._row_count = response_spec, frame, row_count

    @cached_property
    def distribution_arguments(self) -> dict[str, Data]:
        """The data that the family's distribution takes as keyword arguments, such as `trials`."""
        data = {}
        for kind, arguments in self._spec.additions.items():
            if entry := _PASS_THROUGH_ADDITIONS.get(kind.rstrip("0123456789")):
                argument_name, support, subject = entry
                node = arguments[argument_name]
                encode = partial(read_column_in_support, support, subject, node)
                data[kind] = self._make_data(kind, node, encode, support, kind)
            elif kind == "dec":
                node = arguments["x"]
                encode = partial(_read_codes, _DECISION_CODES, BINARY, "Decisions", node)
                data[kind] = self._make_data(kind, node, encode, BINARY, "0 is the lower boundary, 1 the upper")
        return data

    @cached_property
    def is_sigma_estimated(self) -> bool:
        """Whether the model estimates `sigma`, which `se()` disables unless it has `sigma = TRUE`."""
        return "se" not in self._spec.additions or read_flag(
            self._spec.get_addition_argument("se", "sigma"), default=False
        )

    @cached_property
    def standard_errors(self) -> Data | None:
        """The values of `se()`, or None. They may be zero only if `sigma` is estimated."""
        if (node := self._spec.get_addition_argument("se")) is None:
            return None
        support = NON_NEGATIVE_NUMBERS if self.is_sigma_estimated else POSITIVE_NUMBERS
        encode = partial(read_column_in_support, support, "Standard errors", node)
        return self._make_data("se", node, encode, support, "standard errors")

    def apply_truncation(self, distribution: Any) -> Any:
        """Return `distribution` truncated to the bounds of `trunc()`, or unchanged if there is no `trunc()`."""
        if "trunc" not in self._spec.additions:
            return distribution
        return TruncatedDistribution.from_inclusive_bounds(distribution, *self._truncation_bounds)

    def describe_additions(self) -> Iterator[Notation]:
        """Yield statements for the censoring and the weights, and for data that are not simply a column."""
        spec = self._spec
        if (node := spec.get_addition_argument("cens")) is not None:
            y2 = spec.get_addition_argument("cens", "y2")
            interval = f", and P(y < Y <= {y2}) if interval-censored" if y2 else ""
            yield Notation(
                "",
                note=f"Rows are censored according to {node}: a recorded value y contributes P(Y > y) if "
                f"right-censored, P(Y <= y) if left-censored{interval}.",
            )
        if (node := spec.get_addition_argument("weights")) is not None:
            is_scaled = read_flag(spec.get_addition_argument("weights", "scale"), default=False)
            suffix = ", divided by its mean" if is_scaled else ""
            yield Notation("", note=f"The log likelihood of each row is multiplied by {node}{suffix}.")
        bounds = zip(("lb", "ub"), self._truncation_bounds, strict=True) if "trunc" in spec.additions else ()
        sources = [(data, spec.additions["trunc"][name]) for name, data in bounds if isinstance(data, Data)]
        for kind, data in {**self.distribution_arguments, "se": self.standard_errors}.items():
            sources += [(data, spec.additions[kind]["denom" if kind == "rate" else "x"])] if data else []
        yield from (Notation("{:all} = {}", data, str(node)) for data, node in sources if data.name != str(node))

    @cached_property
    def _truncation_bounds(self) -> tuple[Expr, Expr]:
        return self._build_truncation_bound("lb"), self._build_truncation_bound("ub")

    def build_weighted_log_lik(self, distribution: Any, y: Expr) -> Expr:
        """Return each row's log likelihood of `y` under `distribution`, multiplied by the row's weight."""
        return self.weights * self.build_unweighted_log_lik(distribution, y)

    def build_unweighted_log_lik(self, distribution: Any, y: Expr) -> Expr:
        """Return each row's log density of `y` under `distribution`, or the log probability of its censored range."""
        log_likelihood: Expr = (
            build_censored_log_lik(distribution, y, *self._censoring_data)
            if self._censoring_data
            else distribution.log_density(y)
        )
        return log_likelihood

    @cached_property
    def _censoring_data(self) -> tuple[Data, Data | None] | None:
        """The censoring codes and the upper bounds of the intervals (if `y2` is passed), or None without `cens()`."""
        if (node := self._spec.get_addition_argument("cens")) is None:
            return None
        legend = ", ".join(f"{code} is {name}" for name, code in CENSORING_CODES.items())
        encode_codes = partial(_read_censoring_codes, self._spec)
        codes = self._make_data("cens", node, encode_codes, _CENSORING_SUPPORT, f"censoring: {legend}")
        upper_bounds = None
        if y2 := self._spec.get_addition_argument("cens", "y2"):
            encode_bounds = partial(_read_interval_upper_bounds, self._spec)
            upper_bounds = self._make_data("y2", y2, encode_bounds, REAL_NUMBERS, "upper bounds of censoring intervals")
        return codes, upper_bounds

    @cached_property
    def weights(self) -> Expr:
        """The values of `weights()`, or 1. With `scale = TRUE` they are divided by their mean in the training data."""
        if (node := self._spec.get_addition_argument("weights")) is None:
            return const(1)
        read_weights = partial(read_column_in_support, NON_NEGATIVE_NUMBERS, "Weights", node)
        mean = float(read_weights(self._frame).mean())
        if not mean:
            raise node.build_error("Every weight is zero, so no row contributes to the likelihood. Correct the data.")
        is_scaled = read_flag(self._spec.get_addition_argument("weights", "scale"), default=False)
        divisor = (
            self._frame.transform_state.get_or_fit(state_keys.format_mean_weight_key(node), lambda: mean)
            if is_scaled
            else 1
        )
        return self._make_data(
            "weights", node, lambda frame: read_weights(frame) / divisor, NON_NEGATIVE_NUMBERS, "weights"
        )

    def _build_truncation_bound(self, name: str) -> Expr:
        """Return the bound `name` ("lb" or "ub") as a constant, or as row data if it reads a column."""
        node = self._spec.get_addition_argument("trunc", name)
        if node is None or not find_variable_names(node):
            return const(float(read_truncation_bound(self._spec, name, self._frame)[0]))
        encode = partial(read_truncation_bound, self._spec, name)
        shape = (self._row_count,)
        return TruncationBound(name, encode(self._frame), shape=shape, section=RESPONSE_SECTION, encode=encode)

    def _make_data(
        self, kind: str, node: Node, encode: Callable[[ModelFrame], Array], support: Support, comment: str
    ) -> Data:
        """Create the row data that `encode` computes. It is named after `node` if possible, and otherwise `kind`."""
        name = str(node) if str(node).isidentifier() else kind
        return make_response_data(name, encode, support, self._frame, (self._row_count,), comment)


def read_truncation_bound(response_spec: ResponseSpec, name: str, frame: ModelFrame) -> Array:
    """Return the bound `name` ("lb" or "ub") of `response_spec` in each row of `frame`. It is infinite by default."""

    def read_bound(argument_name: str, default: float) -> Array:
        if (node := response_spec.get_addition_argument("trunc", argument_name)) is None:
            return np.full(frame.row_count, default)
        if (is_missing := np.isnan(values := frame.evaluate_nullable(node))).any():
            invalid_row = describe_first_invalid_row(values, is_missing, node, frame)
            raise node.build_error(f"A truncation bound must be a number or Inf, but {invalid_row}.")
        return values

    bounds = {"lb": read_bound("lb", -math.inf), "ub": read_bound("ub", math.inf)}
    if (is_empty := bounds["lb"] >= bounds["ub"]).any():
        first_name, node = next(iter(response_spec.additions["trunc"].items()))
        invalid_row = describe_first_invalid_row(bounds[first_name], is_empty, node, frame)
        raise node.build_error(f"lb must be below ub, but {invalid_row}. Correct the bounds.")
    return bounds[name]


def compute_censored_mask(formula: Formula, frame: ModelFrame) -> Array:
    """Return a mask of the rows of `frame` in which the response of `formula` is censored."""
    return np.asarray(read_censoring_types(formula, frame) != 0)


def read_censoring_types(formula: Formula, frame: ModelFrame) -> Array:
    """Return the value in `CENSORING_CODES` that the `cens()` of `formula` gives each row of `frame`."""
    for call in (call for call in formula.additions if call.function.removeprefix("resp_") == "cens"):
        node = call.bind_arguments("x", "y2")["x"]
        return _read_codes(CENSORING_CODES, _CENSORING_SUPPORT, _CENSORING_SUBJECT, node, frame)
    return np.zeros(frame.row_count, dtype=int)


def read_likelihood_weights(formula: Formula, frame: ModelFrame) -> Array:
    """Return the weight that the `weights()` of `formula` gives each training row in `frame`, which defaults to 1."""
    for call in (call for call in formula.additions if call.function.removeprefix("resp_") == "weights"):
        arguments = call.bind_arguments("x", "scale")
        weights = read_column_in_support(NON_NEGATIVE_NUMBERS, "Weights", arguments["x"], frame)
        return np.asarray(weights / (weights.mean() if read_flag(arguments.get("scale"), default=False) else 1))
    return np.ones(frame.row_count)


def read_censored_ranges(response_spec: ResponseSpec, frame: ModelFrame) -> tuple[Array, Array]:
    """Return the exclusive lower and inclusive upper bound of each response in `frame`: infinite if not censored."""
    codes, values = _read_censoring_codes(response_spec, frame), frame.evaluate_numeric(response_spec.response)
    is_interval = codes == CENSORING_CODES["interval"]
    lower = np.where(is_interval | (codes == CENSORING_CODES["right"]), values, -np.inf)
    upper = np.where(codes == CENSORING_CODES["left"], values, np.inf)
    if is_interval.any():
        upper = np.where(is_interval, _read_interval_upper_bounds(response_spec, frame), upper)
    return lower, upper


def _read_codes(
    codes_by_name: Mapping[str, int], support: Support, subject: str, node: Node, frame: ModelFrame
) -> Array:
    """Evaluate `node` on `frame` as integer codes in `support`. Error messages start with `subject`.

    A label may be a code, a key of `codes_by_name`, or a prefix of such a key.
    """
    column = frame.evaluate_with_all_levels(node)
    if not isinstance(column, Factor) or column.is_logical:
        return read_column_in_support(support, subject, node, frame)
    codes_by_label = {str(code): code for code in codes_by_name.values()}
    codes_by_label |= {name[: end + 1]: code for name, code in codes_by_name.items() for end in range(len(name))}
    for row in np.unique(column.codes, return_index=True)[1].tolist():
        if (label := column.levels[column.codes[row]]) not in codes_by_label:
            raise node.build_error(
                f"{subject} are {format_names(codes_by_name)}, but this is '{label}' in {frame.describe_row(row)}."
            )
    return np.array([codes_by_label.get(level, 0) for level in column.levels])[column.codes]


def _read_censoring_codes(response_spec: ResponseSpec, frame: ModelFrame) -> Array:
    """Return the censoring code of each row of `frame`. An interval with an infinite upper bound is right-censored."""
    node = response_spec.additions["cens"]["x"]
    codes = _read_codes(CENSORING_CODES, _CENSORING_SUPPORT, _CENSORING_SUBJECT, node, frame)
    if not (is_interval := codes == CENSORING_CODES["interval"]).any():
        return codes
    if not response_spec.nullable_expressions:
        raise node.build_error(
            f"The code 2 means interval censoring, and {describe_first_invalid_row(codes, is_interval, node, frame)}. "
            f"Pass the upper bounds of the intervals, as in cens({node}, y2); "
            "or code right-censored rows as 1 and observed ones as 0."
        )
    is_unbounded = frame.evaluate_nullable(response_spec.nullable_expressions[0]) == np.inf
    return np.where(is_interval & is_unbounded, CENSORING_CODES["right"], codes)


def _read_interval_upper_bounds(response_spec: ResponseSpec, frame: ModelFrame) -> Array:
    """Return the argument `y2` of `cens()` in the interval-censored rows of `frame`, and the response in the others."""
    (node,), lower = response_spec.nullable_expressions, frame.evaluate_numeric(response_spec.response)
    is_interval = _read_censoring_codes(response_spec, frame) == CENSORING_CODES["interval"]
    upper = frame.evaluate_nullable(node) if is_interval.any() else lower
    if (is_invalid := is_interval & ~(upper > lower)).any():
        invalid_row = describe_first_invalid_row(upper, is_invalid, node, frame)
        raise node.build_error(
            f"A censoring interval must end above the response, but {invalid_row}. Correct the data."
        )
    return np.where(is_interval, upper, lower)
