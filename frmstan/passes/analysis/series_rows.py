"""The rows of a normal likelihood with correlated series, and their reduction to sufficient statistics.

Series with the same covariance are independent and identically distributed given their means, so an orthogonal
transformation across them preserves the likelihood. It concentrates the design columns in a few series, and reduces the
others, whose mean is then 0, to at most one series for each time.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from frmstan.ir.evaluator import evaluate_constant
from frmstan.ir.expr import Array, Data, Expr, Size, get_dim_size, is_call_to, let, sum_exprs
from frmstan.ir.functions.arrays import dot, matmul, sum_elements, take
from frmstan.ir.functions.elementwise import log
from frmstan.ir.model import PopulationTerm, Predictor, PredictorTerm
from frmstan.ir.traversal import describe_columns, has_any_node
from frmstan.passes.analysis.gaussian_likelihood import SUFFICIENT_STATISTICS_SECTION
from frmstan.passes.analysis.linear_structure import (
    MAX_UNROLLED_COEFFICIENTS,
    GroupBlockSet,
    build_block_sets,
    concatenate_coefficients,
    is_linear_block,
    stack_columns,
)
from frmstan.passes.analysis.row_dependence import RowSubset, find_row_inputs
from frmstan.passes.analysis.row_partition import PartitionCache
from frmstan.passes.plan import Plan
from frmstan.terms.autocor.series_response import SeriesResponse
from frmstan.terms.autocor.time_index import TimeIndex

_RANK_TOLERANCE = 1e-13  # a singular value of unit-norm columns below this fraction of the largest is rounding error
_MAX_MATRIX_ELEMENTS = 1e7  # of the dense design matrix
_MAX_ROW_FRACTION = 0.7  # the default applies the reduction if it leaves at most this fraction of the rows


@dataclass(frozen=True)
class SeriesRows:
    """The inputs of a likelihood, in the time order of `time_index`."""

    time_index: TimeIndex
    residuals: Expr  # before the marginalized group effects
    covariates: list[Expr]  # of those effects
    sigma: Expr
    log_sigma_sum: Expr  # over the original rows
    series_weights: Expr | None = None  # the number of original series that each series represents; None for 1
    row_weights: Expr | None = None  # the same number for each row


def find_normal_series(plan: Plan) -> list[tuple[SeriesResponse, Predictor]]:
    """Return each normal `SeriesResponse` whose likelihood is unchanged in `plan`, with its linear mean."""
    return [
        (response, predictor)
        for response in plan.model.responses
        if isinstance(response, SeriesResponse)
        and response.family == "gaussian"
        and plan.has_original_density(response.joint_likelihood)
        and (predictor := response.linear_mean)
    ]


def find_conjugate_block_set(plan: Plan, response: SeriesResponse, predictor: Predictor) -> GroupBlockSet | None:
    """Return the block set of `predictor` with the most levels, if `plan` can integrate it out of `response`.

    No other set qualifies, because later sets are centered conditionally on earlier ones.
    """
    model = plan.model
    block_sets = build_block_sets(model, (block for block in model.blocks if is_linear_block(model, block)))
    block_set = next((block_set for block_set in reversed(block_sets) if block_set.get_terms(predictor)), None)
    if block_set is None or len(block_set.coefficients) > MAX_UNROLLED_COEFFICIENTS:
        return None
    effects, series = {block.effects for block in block_set.blocks}, response.structure.time_index.training_series
    excluded = {response.joint_likelihood, *(block.density for block in block_set.blocks)}
    other_exprs = [density.expr for density in model.densities if density not in excluded]
    other_exprs.append(response.independent_response.dpars["sigma"])
    levels = block_set.index.value[series.sort_order]
    is_conjugate = (
        effects < {*plan.parameters}
        and np.array_equal(levels, levels[series.start_indices][series.series_index])
        and not any(has_any_node(expr, effects) for expr in other_exprs)
    )
    return block_set if is_conjugate else None


def is_conjugate_to_series(plan: Plan, block_set: GroupBlockSet) -> bool:
    """Return whether `plan` can integrate `block_set` out of a normal likelihood with correlated series."""
    conjugate_sets = (find_conjugate_block_set(plan, *series) for series in find_normal_series(plan))
    return any(other.blocks == block_set.blocks for other in conjugate_sets if other)


def sum_weighted(weights: Expr | None, values: Expr) -> Expr:
    """Return the sum of `values`, a vector or the literal 0, with optional `weights`."""
    return dot(weights, values) if weights and values.shape else sum_elements(values)


class SeriesLikelihood:
    """The normal likelihood of `response`, whose mean is `predictor`, before the effects of `block_set` if provided."""

    def __init__(self, response: SeriesResponse, predictor: Predictor, block_set: GroupBlockSet | None) -> None:
        self.response, self.block_set, self.sigma = response, block_set, response.independent_response.dpars["sigma"]
        self._time_index, self._row_count = response.structure.time_index, get_dim_size(response.row_count)
        self._series = self._time_index.training_series
        block_terms = block_set.get_terms(predictor) if block_set else []
        self._terms = [term for term in predictor.terms if term not in block_terms]
        self._covariates = stack_columns(block_set.get_covariates(predictor) if block_set else [], self._row_count)

    def build_original_rows(self) -> SeriesRows:
        """Return all rows of the data."""
        time_index, sigma = self._time_index, self.sigma
        residuals = time_index.to_time_order(self.response.observed - sum_exprs(term.expr for term in self._terms))
        return SeriesRows(
            time_index,
            time_index.term.define_symbol("residual", residuals, "in time order, without the marginalized effects"),
            self._make_covariates(time_index, ""),
            time_index.to_time_order(sigma),
            sum_elements(log(sigma)) if sigma.shape else time_index.row_count * log(sigma),
        )

    def _make_covariates(self, time_index: TimeIndex, prefix: str) -> list[Expr]:
        """Declare the covariates of the group effects in the time order of `time_index`, with `prefix` in the names."""
        if (block_set := self.block_set) is None:
            return []
        comment, shape = "covariate of the effects, in time order", (time_index.row_count,)
        return [
            Data(
                block_set.make_name(f"{prefix}Z", index), values, shape=shape, comment=comment, section=block_set.label
            )
            for index, values in enumerate(self._covariates[time_index.training_series.sort_order].T)
        ]

    @cached_property
    def reduction_rejection_reason(self) -> str:
        """The reason why the reduction does not apply, or an empty string."""
        products = [_match_product(term) for term in self._terms if term.expr.depends_on_parameters]
        if None in products:
            return "a term of the mean is not the product of a data matrix and coefficients"
        if self.block_set and len(np.unique(self.block_set.index.value)) != len(self._series.lengths):
            return f"a level of {self.block_set.label} contains several series"
        column_count = sum(get_dim_size(product[1].shape[0]) for product in products if product and product[1].shape)
        return "the design matrix is too large" if self._row_count * column_count > _MAX_MATRIX_ELEMENTS else ""

    @property
    def reduced_row_count(self) -> int:
        return len(self._rotated_rows[0])

    @property
    def is_reduction_profitable(self) -> bool:
        return self.reduced_row_count <= _MAX_ROW_FRACTION * self._row_count

    @cached_property
    def _column_blocks(self) -> list[tuple[Array, list[Expr]]]:
        """The design matrices of the mean with their coefficients. Those of a fixed size share the first matrix."""
        products = [product for term in self._terms if (product := _match_product(term))]
        is_sized_by_data = [any(isinstance(dim, Size) for dim in coefficient.shape) for _, coefficient in products]
        groups = [[product for product, is_sized in zip(products, is_sized_by_data, strict=True) if not is_sized]]
        groups += [[product] for product, is_sized in zip(products, is_sized_by_data, strict=True) if is_sized]
        return [
            (stack_columns([design for design, _ in group], self._row_count), [value for _, value in group])
            for group in filter(None, groups)
        ]

    @cached_property
    def _patterns(self) -> list[Array]:
        """The indices of the series in each set that has the same times, sigma and group-effect covariates."""
        row_dim, order = self.response.row_count, self._series.sort_order
        sigma_codes = PartitionCache(row_dim, True).compute_group_codes(frozenset(find_row_inputs(self.sigma, row_dim)))
        keys = np.column_stack([self.response.structure.time_codes, sigma_codes[order], self._covariates[order]])
        return self._series.group_by_pattern(np.unique(keys, axis=0, return_inverse=True)[1].ravel())

    @cached_property
    def _rotated_rows(self) -> tuple[Array, Array, Array, Array]:
        """The reduced response and design matrix, and for each reduced series an original one and its weight."""
        series, offsets = self._series, (term.expr for term in self._terms if not term.expr.depends_on_parameters)
        y = evaluate_constant(self.response.observed - sum_exprs(offsets))
        design = np.hstack([np.empty((self._row_count, 0)), *(matrix for matrix, _ in self._column_blocks)])
        results = []
        for indices in self._patterns:
            rows = series.sort_order[series.start_indices[indices][:, None] + np.arange(series.lengths[indices[0]])]
            reduced_y, reduced_design = _rotate_series(y[rows], design[rows].reshape(len(rows), -1))
            count, flat_design = len(reduced_y), reduced_design.reshape(reduced_y.size, design.shape[1])
            results.append(
                (reduced_y.ravel(), flat_design, np.full(count, indices[0]), np.full(count, len(rows) / count))
            )
        y, design, series_indices, weights = map(np.concatenate, zip(*results, strict=True))
        return y, design, series_indices, weights

    def build_reduced_rows(self, plan: Plan) -> SeriesRows:
        """Return the sufficient statistics as series, in terms of the parameters that `plan` samples."""
        y, design, series_indices, weights = self._rotated_rows
        layout, section = self._series.select_series(series_indices), SUFFICIENT_STATISTICS_SECTION
        subset = RowSubset(self.response.row_count, layout.sort_order, "reduced", "rows of the reduced series")
        time_index = TimeIndex(self._time_index.term, (layout, subset.subset_dim))
        residuals: Expr = subset.make_data("y_reduced", y, f"{self.response.name}, rotated across series")
        if self._column_blocks:
            design, design_index = np.unique(design, axis=0, return_inverse=True)
            design_dim, means = Size("N_distinct", len(design), "distinct rows of the reduced design matrix"), []
            for matrix, coefficients in self._column_blocks:
                values, design = np.hsplit(design, [matrix.shape[1]])
                vector = concatenate_coefficients([plan.substitute_parameters(value) for value in coefficients])
                products = (product for term in self._terms if (product := _match_product(term)))
                names = describe_columns(columns for columns, value in products if value in coefficients)
                comment = f"columns {names}: rotated across series"
                data = Data("X_reduced", values, shape=(design_dim, *vector.shape), comment=comment, section=section)
                means.append(matmul(data, vector))
            index = subset.make_index("design_index", design_index.ravel(), design_dim, "row of X_reduced")
            residuals -= take(let("mu_distinct", sum_exprs(means), section=section), index)
        comment = "number of original series that each one represents"
        series_weights = Data(
            "series_weight", weights, shape=(time_index.series_count,), comment=comment, section=section
        )
        row_weights = subset.make_data("row_weight", weights[layout.groups], "series_weight of each row")
        sigma = subset.restrict_expr(self.sigma)
        return SeriesRows(
            time_index,
            let("residual_reduced", residuals, section=section),
            self._make_covariates(time_index, "reduced_"),
            sigma,
            dot(row_weights, log(sigma)) if sigma.shape else self.response.row_count * log(sigma),
            series_weights,
            row_weights,
        )


def _match_product(term: PredictorTerm) -> Sequence[Expr] | None:
    """Return the constant design and the coefficients whose product is `term`, or None if it has another form."""
    if isinstance(term, PopulationTerm):
        factors: Sequence[Expr] = (term.covariate, term.coefficient)
    elif is_call_to(term.expr, matmul):
        factors = term.expr.args
    else:
        return None
    return factors if factors[1].depends_on_parameters and not factors[0].depends_on_parameters else None


def _rotate_series(y: Array, design: Array) -> tuple[Array, Array]:
    """Rotate the rows of `y` and `design`, which are series with the same covariance, and drop those that become 0."""
    series_count, time_count = y.shape
    if series_count <= time_count + 1:
        return y, design
    distinct_columns = {column.tobytes(): column for column in design.T if column.any()}
    columns = np.array(list(distinct_columns.values())).reshape(-1, series_count).T
    basis, singular_values, _ = np.linalg.svd(columns / np.linalg.norm(columns, axis=0), full_matrices=False)
    basis = basis[:, singular_values > _RANK_TOLERANCE * singular_values.max(initial=0)]
    if basis.shape[1] + time_count >= series_count:
        return y, design
    projection = basis.T @ y
    remainder = np.linalg.qr(y - basis @ projection, mode="r")
    return np.vstack([projection, remainder]), np.vstack([basis.T @ design, np.zeros((time_count, design.shape[1]))])
