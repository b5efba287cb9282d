"""`unstr()`: a residual correlation for each pair of times.

A pattern is a sequence of observed times. The Cholesky factor for a prefix of a pattern is a leading block of the
pattern's factor, so a series that drops out is padded to a longer pattern and needs no factorization of its own.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from string import Template
from weakref import WeakKeyDictionary

import numpy as np

from frmstan.errors import FrmstanError
from frmstan.ir.expr import Array, Data, Dim, Expr, Function, Size
from frmstan.ir.functions.arrays import get_first_arg_shape, sum_elements, take
from frmstan.ir.functions.elementwise import log
from frmstan.terms.autocor.residual_covariances import ResidualCovariance
from frmstan.terms.autocor.series import TimeSeriesLayout, get_time_factor
from frmstan.terms.autocor.time_index import TimeIndex
from frmstan.terms.group.covariance_builder import add_correlation_cholesky


@dataclass(frozen=True)
class _PatternLayout:
    """Series arranged as one matrix for each pattern, with a row for each time and a column for each series."""

    pattern_times: Array  # the time codes of all patterns, concatenated
    pattern_length: Array  # this and the next field are less by 1, because Stan adds 1 to index data
    pattern_series_count: Array
    padded_rows: Array  # the sorted row in each matrix entry; padding repeats the last row of the series
    padded_index: Array  # the matrix entry of each sorted row
    diagonal_index: Array  # each sorted row's diagonal entry in the concatenated Cholesky factors

    @classmethod
    def from_series(cls, series: TimeSeriesLayout, codes: Array) -> _PatternLayout:
        """Arrange `series`, whose sorted rows have the time `codes`."""
        members: dict[tuple[int, ...], list[Array]] = {}
        pattern_by_prefix: dict[tuple[int, ...], tuple[int, ...]] = {}
        for indices in sorted(series.group_by_pattern(codes), key=lambda indices: -series.lengths[indices[0]]):
            times = tuple(codes[series.start_indices[indices[0]] :][: series.lengths[indices[0]]].tolist())
            if times not in pattern_by_prefix:
                pattern_by_prefix |= {times[: end + 1]: times for end in range(len(times))}
            members.setdefault(pattern_by_prefix[times], []).append(indices)
        padded_rows, padded_offset, factor_offset = [], 0, 0
        padded_index, diagonal_index = np.empty((2, len(codes)), dtype=np.intp)
        for times, index_arrays in members.items():
            indices, positions = np.concatenate(index_arrays)[:, None], np.arange(len(times))
            rows = series.start_indices[indices] + np.minimum(positions, series.lengths[indices] - 1)
            is_observed = positions < series.lengths[indices]
            padded_index[rows[is_observed]] = padded_offset + np.flatnonzero(is_observed)
            diagonal_index[rows] = factor_offset + series.positions[rows] * (len(times) + 1)
            padded_rows.append(rows.ravel())
            padded_offset, factor_offset = padded_offset + rows.size, factor_offset + len(times) ** 2
        return cls(
            np.concatenate(list(members)),
            np.array([len(times) - 1 for times in members]),
            np.array([sum(map(len, index_arrays)) - 1 for index_arrays in members.values()]),
            np.concatenate(padded_rows),
            padded_index,
            diagonal_index,
        )


def _factor_patterns(_size: Array, factor: Array, times: Array, lengths: Array) -> Array:
    """Return the Cholesky factor of each pattern, flattened and concatenated, from the `factor` of all times."""
    results = []
    for pattern in np.split(times[0], np.cumsum(lengths[0] + 1)[:-1]):
        rows, is_complete = factor[:, pattern], np.array_equal(pattern, np.arange(factor.shape[1]))
        pattern_factor = factor if is_complete else np.linalg.cholesky(rows @ rows.swapaxes(1, 2))
        results.append(pattern_factor.swapaxes(1, 2).reshape(len(factor), -1))
    return np.concatenate(results, axis=1)


_factor_time_patterns = Function("factor_time_patterns", 4, _factor_patterns, shape=lambda size, *_: (size,))

_PATTERN_FUNCTION_TEMPLATE = Template("""
// $comment
// The series of a pattern of times are the columns of x, and share the Cholesky factor L.
// A series that drops out is padded, which has no effect on its earlier rows.
vector $name(vector values, vector factors, array[] int padded_rows,
    array[] int padded_index, array[] int lengths, array[] int counts) {
  vector[size(padded_rows)] result;
  int first_value = 1;
  int first_entry = 1;
  for (p in 1:size(lengths)) {
    int m = lengths[p];
    int value_count = m * counts[p];
    matrix[m, m] L = to_matrix(segment(factors, first_entry, m * m), m, m);
    matrix[m, counts[p]] x =
        to_matrix(values[segment(padded_rows, first_value, value_count)], m, counts[p]);
    result[first_value:(first_value + value_count - 1)] = to_vector($result);
    first_value += value_count;
    first_entry += m * m;
  }
  return result[padded_index];
}""")


def _define_pattern_function(
    name: str, operation: Callable[[Array, Array, Array], Array], comment: str = "", stan_expression: str = ""
) -> Function:
    """Define the function `name`, which applies `operation` to the series of each pattern.

    `operation` takes the pattern's Cholesky factor L, a matrix x with a column per series, and a mask that is 0 on the
    padding. `stan_expression` is the same operation in Stan. Without it, the function is available only in NumPy.
    """

    def evaluate(
        values: Array, factors: Array, padded_rows: Array, padded_index: Array, lengths: Array, counts: Array
    ) -> Array:
        result = np.empty((max(len(values), len(factors)), padded_rows.shape[1]))
        mask, value_offset, factor_offset = np.bincount(padded_index[0], minlength=padded_rows.shape[1]), 0, 0
        for length, count in zip(lengths[0] + 1, counts[0] + 1, strict=True):
            block = value_offset + np.arange(length * count).reshape(count, length).T
            factor = factors[:, factor_offset : factor_offset + length**2].reshape(-1, length, length).swapaxes(1, 2)
            result[:, block] = operation(factor, values[:, padded_rows[0, block]], mask[block])
            value_offset, factor_offset = value_offset + length * count, factor_offset + length**2
        return result[:, padded_index[0]]

    source = ""
    if stan_expression:
        source = _PATTERN_FUNCTION_TEMPLATE.substitute(name=name, comment=comment, result=stan_expression)
    return Function(name, 6, evaluate, shape=get_first_arg_shape, stan_source=source)


def _invert_lower(factor: Array) -> Array:
    """Invert each draw of the lower triangular `factor`, with exact zeros above the diagonal."""
    return np.tril(np.linalg.inv(factor))


def _apply_precision(factor: Array, x: Array, mask: Array) -> Array:
    """Multiply each column of `x` by the precision of its rows in `mask`, given the covariance's Cholesky `factor`."""
    inverse = _invert_lower(factor)
    return inverse.swapaxes(1, 2) @ (mask * (inverse @ x))


_decorrelate = _define_pattern_function(
    "decorrelate",
    lambda factor, x, _: _invert_lower(factor) @ x,
    "Transforms correlated values to independent ones.",
    "mdivide_left_tri_low(L, x)",
)
_correlate = _define_pattern_function(
    "correlate", lambda factor, x, _: factor @ x, "Transforms independent values to correlated ones.", "L * x"
)
_multiply_by_precision = _define_pattern_function("multiply_by_precision", _apply_precision)
_multiply_by_covariance = _define_pattern_function(
    "multiply_by_covariance", lambda factor, x, mask: factor @ (factor.swapaxes(1, 2) @ (mask * x))
)
_multiply_by_precision_diagonal = _define_pattern_function(
    "multiply_by_precision_diagonal", lambda factor, x, mask: np.square(_invert_lower(factor)).swapaxes(1, 2) @ mask * x
)


class UnstructuredCorrelation:
    """The correlation matrix `cortime` of the times of `time_index`. The constructor adds it to the model."""

    def __init__(self, time_index: TimeIndex) -> None:
        term, time, series = time_index.term, time_index.term.arguments["time"], time_index.training_series
        time_factor = get_time_factor(term.model_builder.frame, time)
        labels = ["".join(level.split()) for level in time_factor.levels]
        if len(labels) < 2:
            raise time.build_error("unstr() needs two or more times to correlate. Remove the term.")
        prior_key, name = term.predictor_builder.make_prior_key("cortime"), term.predictor_builder.format_name("time")
        self.cholesky_factor = add_correlation_cholesky(term.model_builder, prior_key, labels, name, term.section)
        self._time_count = len(labels)
        self._fitted_times, first_indices = np.unique(series.times, return_index=True)
        self._fitted_codes = time_factor.codes[series.sort_order[first_indices]]
        self._layouts: WeakKeyDictionary[TimeSeriesLayout, _PatternLayout] = WeakKeyDictionary()

    def encode_times(self, series: TimeSeriesLayout) -> Array:
        """Return the row of the correlation matrix for each sorted row of `series`."""
        if not np.isin(series.times, self._fitted_times).all():
            raise FrmstanError(
                "The fitted data have no row at one of these times of unstr(), so its correlations were not estimated. "
                "Drop the rows at that time, or pass incl_autocor=False."
            )
        return self._fitted_codes[np.searchsorted(self._fitted_times, series.times)]

    def _get_layout(self, series: TimeSeriesLayout) -> _PatternLayout:
        """Return the cached pattern layout of `series`."""
        if series not in self._layouts:
            self._layouts[series] = _PatternLayout.from_series(series, self.encode_times(series))
        return self._layouts[series]

    def build_covariance(self, time_index: TimeIndex) -> ResidualCovariance:
        """Build the covariance of the series of `time_index`."""
        layout, make_size = self._get_layout(time_index.training_series), time_index.make_size
        pattern_count = make_size("N_patterns", len(layout.pattern_length), "patterns of observed times")
        time_count = make_size("N_pattern_times", len(layout.pattern_times), "total length of the patterns")
        padded_count = make_size("N_padded", len(layout.padded_rows), "rows, with padding after dropout")
        entry_count = make_size(
            "N_factor_entries", int(np.square(layout.pattern_length + 1).sum()), "entries of the Cholesky factors"
        )

        def make_field(name: str, size: Size, comment: str, upper: Dim | None = None) -> Data:
            """Declare the field `name` of the layout as `size` indices, with `comment` and the bound `upper`."""
            options = {"kind": "index", "upper": upper, "comment": comment}
            return time_index.make_data(name, lambda series: getattr(self._get_layout(series), name), size, **options)

        row_count = time_index.row_count
        lengths = make_field("pattern_length", pattern_count, "times in each pattern")
        factorization = _factor_time_patterns(
            entry_count,
            self.cholesky_factor,
            make_field("pattern_times", time_count, "times of each pattern, concatenated", self._time_count),
            lengths,
        )
        factors = time_index.term.define_symbol("pattern_factors", factorization, "Cholesky factor of each pattern")
        pattern_arguments = (
            factors,
            make_field("padded_rows", padded_count, "row indices, grouped by pattern", row_count),
            make_field("padded_index", row_count, "index of each row in that order", padded_count),
            lengths,
            make_field("pattern_series_count", pattern_count, "series in each pattern"),
        )

        def apply_function(function: Function, values: Expr) -> Expr:
            return function(values, *pattern_arguments)

        log_sds = log(take(factors, make_field("diagonal_index", row_count, "of each row in the factors", entry_count)))
        ones = time_index.make_data("ones", lambda series: series.positions * 0.0 + 1, comment="1 in every row")
        return ResidualCovariance(
            partial(apply_function, _decorrelate),
            partial(apply_function, _correlate),
            sum_elements(log_sds),
            log_sds,
            partial(apply_function, _multiply_by_precision),
            apply_function(_multiply_by_precision_diagonal, ones),
            partial(apply_function, _multiply_by_covariance),
        )
