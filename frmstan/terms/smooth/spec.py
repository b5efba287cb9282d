"""`SmoothSpec`: the parsed arguments of `s()` or `t2()`, and the design columns that they define on a model frame."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from frmstan import limits
from frmstan.data import state_keys
from frmstan.data.columns import Factor, FloatArray, IntArray
from frmstan.data.model_frame import ModelFrame
from frmstan.errors import format_names
from frmstan.formula.literals import drop_null_arguments, read_elements, read_flag, read_integer, read_string
from frmstan.formula.syntax import Call, Node
from frmstan.formula.term_algebra import get_variable_name
from frmstan.stats.slices import make_slices
from frmstan.terms.smooth.cubic import CYCLIC_CUBIC_BASIS, NATURAL_CUBIC_BASIS, BasisSpec, BasisState, SplineBasis
from frmstan.terms.smooth.knots import select_user_knots
from frmstan.terms.smooth.mixed_model_form import (
    MarginalBasis,
    compute_row_kronecker,
    reparameterize_single_penalty,
    reparameterize_tensor_product,
)
from frmstan.terms.smooth.thin_plate import (
    MAX_KNOTS,
    THIN_PLATE_BASIS,
    get_default_basis_size,
    get_default_penalty_order,
)

SPLINE_BASES = {"tp": THIN_PLATE_BASIS, "cr": NATURAL_CUBIC_BASIS, "cc": CYCLIC_CUBIC_BASIS}
_MAX_COVARIATES, _MAX_PENALTY_ORDER = 6, 6
_DEFAULT_TENSOR_BASIS_SIZE, _DEFAULT_CUBIC_BASIS_SIZE = 5, 10


@dataclass(frozen=True)
class _MarginSpec:
    """The covariates that share one basis, with its settings: all covariates of `s()`, or one margin of `t2()`."""

    covariates: tuple[Node, ...]
    spline_basis: SplineBasis
    basis_size: int
    penalty_order: int


def find_unique_rows(points: FloatArray) -> tuple[FloatArray, IntArray]:
    """Return the distinct rows of `points`, and the index of each original row among them.

    The distinct rows are sorted, so that results do not depend on the row order of the data.
    """
    order = np.lexsort(points.T[::-1])
    is_first = np.concatenate([[True], np.diff(points[order], axis=0).any(axis=1)])
    inverse_indices = np.empty(len(points), dtype=np.intp)
    inverse_indices[order] = np.cumsum(is_first) - 1
    return points[order[is_first]], inverse_indices


def evaluate_covariates(frame: ModelFrame, covariates: Sequence[Node]) -> FloatArray:
    """Return a matrix with a column for each of `covariates`, evaluated on `frame`."""
    return np.column_stack([frame.evaluate_numeric(node) for node in covariates])


def parse_covariates(call: Call) -> tuple[Node, ...]:
    """Validate and return the positional arguments of `call`, which is a smooth or a Gaussian process."""
    if not 0 < len(call.args) <= _MAX_COVARIATES:
        raise call.build_error(f"{call.function}() takes 1 to {_MAX_COVARIATES} variables, as in {call.function}(x).")
    for index, node in enumerate(call.args):
        if node in call.args[:index]:
            raise node.build_error(f"'{get_variable_name(node)}' is given twice. Remove one.")
    return call.args


class SmoothSpec:
    """One smooth term. A factor `by` gives a separate smooth for each level; a numeric `by` multiplies the smooth."""

    def __init__(self, call: Call) -> None:
        if call.function not in ("s", "t2"):
            raise call.build_error(
                f"{call.function}() is not supported, as in brms, because it has no mixed-model form with separate "
                "variances. Use t2()."
            )
        self.call, self.covariates = call, parse_covariates(call)
        self._is_tensor = call.function == "t2"
        option_names = ("k", "bs", "m", "by", *(("d", "full") if self._is_tensor else ("fx",)))
        for name, node in drop_null_arguments(dict(call.keywords)).items():
            if name in ("xt", "id", "sp", "pc", "ord") or (name in ("fx", "full") and read_flag(node, False)):
                raise node.build_error(f"The argument '{name}' of {call.function}() is not supported. Remove it.")
        self._options = drop_null_arguments(
            replace(call, args=(), keyword_indices=()).bind_arguments(*option_names, "xt", "id", "sp", "pc")
        )
        self.by = self._options.get("by")
        self._margin_specs = self._parse_margins()
        self._basis_cache: WeakKeyDictionary[ModelFrame, list[FloatArray]] = WeakKeyDictionary()

    @cached_property
    def data_expressions(self) -> tuple[Node, ...]:
        """The covariates, followed by the `by` variable if there is one."""
        return self.covariates if self.by is None else (*self.covariates, self.by)

    def get_by_labels(self, frame: ModelFrame) -> list[str]:
        """Return the name suffix of each of the term's smooths in `frame`: "" without `by`.

        As in mgcv, the first level of an ordered factor has no smooth.
        """
        if self.by is None:
            return [""]
        column, name = frame.evaluate_column(self.by), get_variable_name(self.by)
        if not isinstance(column, Factor):
            return [name]
        if column.is_logical:
            raise self.by.build_error(
                f"The by variable is logical. Write factor({self.by}) for a separate smooth for each value, or "
                f"as.numeric({self.by}) for one smooth."
            )
        if len(column.levels) < 2:
            raise self.by.build_error(f"'{name}' has the single level '{column.levels[0]}'. Remove the argument 'by'.")
        return [name + level for level in column.levels[column.is_ordered :]]

    def get_mixed_model_form(self, frame: ModelFrame) -> list[FloatArray]:
        """Return the matrices that map the basis to the unpenalized columns, and then to each penalized block.

        They are fitted once, on the training data of `frame`.
        """
        return frame.transform_state.get_or_fit(
            state_keys.format_smooth_form_key(self.call), lambda: self._fit_mixed_model_form(frame.training_frame)
        )

    def compute_design_columns(self, frame: ModelFrame, by_level: int, block_index: int) -> FloatArray:
        """Return the columns of the smooth `by_level` on `frame`. `block_index` 0 selects the unpenalized columns."""
        weights = self._compute_by_weights(frame, by_level)
        rows, coefficients = np.flatnonzero(weights), self.get_mixed_model_form(frame)[block_index]
        values = np.zeros((frame.row_count, coefficients.shape[1]))
        if len(rows):
            bases = [basis[rows] for basis in self._evaluate_marginal_bases(frame)]
            values[rows] = compute_row_kronecker(bases) @ coefficients
        return values * weights[:, None]

    def _compute_by_weights(self, frame: ModelFrame, by_level: int) -> FloatArray:
        """Return each row's multiplier in `frame`: the indicator of `by_level`, the value of a numeric `by`, or 1."""
        if self.by is None:
            return np.ones(frame.row_count)
        column = frame.evaluate_column(self.by)
        if isinstance(column, Factor):
            return np.where(column.codes == by_level + column.is_ordered, 1.0, 0.0)
        return frame.evaluate_numeric(self.by)

    def _evaluate_marginal_bases(self, frame: ModelFrame) -> list[FloatArray]:
        """Return the basis of each margin on the rows of `frame`. The result is cached per frame."""
        if frame not in self._basis_cache:
            bases = []
            for margin, state in zip(self._margin_specs, self._get_basis_states(frame), strict=True):
                unique_points, inverse_indices = find_unique_rows(evaluate_covariates(frame, margin.covariates))
                bases.append(margin.spline_basis.evaluate(state, unique_points)[inverse_indices])
            self._basis_cache[frame] = bases
        return self._basis_cache[frame]

    def _get_basis_states(self, frame: ModelFrame) -> list[BasisState]:
        """Return the state of each margin's basis, which is fitted once, on the training data of `frame`."""
        key = state_keys.format_smooth_bases_key(self.call)
        return frame.transform_state.get_or_fit(
            key, lambda: [self._fit_basis(frame.training_frame, margin) for margin in self._margin_specs]
        )

    def _fit_basis(self, frame: ModelFrame, margin: _MarginSpec) -> BasisState:
        """Fit the basis of `margin` to `frame`. Raise an error if the covariates have too few distinct values."""
        points = evaluate_covariates(frame, margin.covariates)
        unique_points, _ = find_unique_rows(points)
        if (unique_count := len(unique_points)) < margin.basis_size:
            min_basis_size = margin.spline_basis.get_min_basis_size(len(margin.covariates), margin.penalty_order)
            raise self.call.build_error(
                f"k is {margin.basis_size}, but the data has only {unique_count} distinct values of "
                f"{format_names(map(get_variable_name, margin.covariates))}. "
                + (f"Set k = {unique_count} or less." if unique_count >= min_basis_size else "Use a linear term.")
            )
        for node, value_range in zip(margin.covariates, np.ptp(unique_points, axis=0), strict=True):
            if not value_range:
                raise node.build_error(
                    f"'{get_variable_name(node)}' is the same in every row. Remove it from the smooth."
                )
        knots = select_user_knots(frame.transform_state, margin.covariates, margin.basis_size, margin.spline_basis)
        mean = np.sort(points, axis=0).mean(axis=0)  # sorted, so that rounding does not depend on the row order
        return margin.spline_basis.fit(BasisSpec(unique_points, mean, margin.basis_size, margin.penalty_order, knots))

    def _fit_mixed_model_form(self, frame: ModelFrame) -> list[FloatArray]:
        """Compute the mixed-model form on the training `frame`. Raise an error if the design exceeds a size limit."""
        column_count = len(self.get_by_labels(frame)) * math.prod(margin.basis_size for margin in self._margin_specs)
        if column_count > limits.MAX_DESIGN_COLUMNS or column_count * frame.row_count > limits.MAX_DESIGN_ENTRIES:
            raise self.call.build_error(
                f"This smooth would have {frame.row_count:,} rows and {column_count:,} columns, and the limits are "
                f"{limits.MAX_DESIGN_COLUMNS:,} columns and {limits.MAX_DESIGN_ENTRIES:,} values. "
                "Lower k, or use fewer levels."
            )
        weights = self._compute_by_weights(frame, 0)  # mgcv applies the scaling of the first level to all levels
        order = np.lexsort([weights, *evaluate_covariates(frame, self.covariates).T[::-1]])
        marginal_bases = [
            MarginalBasis(basis[order], state["penalty"], state["null"], margin.spline_basis.is_isotropic)
            for margin, state, basis in zip(
                self._margin_specs, self._get_basis_states(frame), self._evaluate_marginal_bases(frame), strict=True
            )
        ]
        # A constant times a varying numeric `by` is not confounded with the intercept, so it needs no constraint.
        is_centered = self.by is None or isinstance(frame.evaluate_column(self.by), Factor) or not np.ptp(weights)
        if self._is_tensor:
            return reparameterize_tensor_product(marginal_bases, is_centered)
        return reparameterize_single_penalty(marginal_bases[0], weights[order], is_centered)

    def _parse_margins(self) -> list[_MarginSpec]:
        """Split the covariates into margins by the argument `d`, and parse each margin's `bs`, `k` and `m`."""
        dimensions = [1] * len(self.covariates) if self._is_tensor else [len(self.covariates)]
        if "d" in self._options:
            dimensions = [read_integer(node, 1, len(self.covariates)) for node in read_elements(self._options["d"])]
            if sum(dimensions) != len(self.covariates):
                raise self._options["d"].build_error(
                    f"d must add up to the number of variables, {len(self.covariates)}."
                )
        margin_options = zip(*(self._broadcast_option(name, len(dimensions)) for name in ("bs", "k", "m")), strict=True)
        return [
            self._parse_margin(self.covariates[covariate_slice], *options)
            for covariate_slice, options in zip(make_slices(dimensions), margin_options, strict=True)
        ]

    def _broadcast_option(self, name: str, margin_count: int) -> Sequence[Node | None]:
        """Return the value of the argument `name` for each of `margin_count` margins: None if it is absent."""
        if name not in self._options:
            return [None] * margin_count
        nodes = read_elements(self._options[name])
        if len(nodes) not in (1, margin_count):
            alternative = f", or {margin_count}" if margin_count > 1 else ""
            raise self._options[name].build_error(f"{name} takes one value{alternative} here.")
        return nodes * (margin_count // len(nodes))

    def _parse_margin(
        self, covariates: tuple[Node, ...], bs: Node | None, k: Node | None, m: Node | None
    ) -> _MarginSpec:
        """Return the margin of `covariates` for the arguments `bs`, `k` and `m`. None selects mgcv's default."""
        dimension, basis_name = len(covariates), "cr" if self._is_tensor else "tp"
        if bs is not None and (basis_name := read_string(bs)) not in SPLINE_BASES:
            remedy = (
                f"Write (1 | {covariates[0]})." if basis_name == "re" else f"Choose from {format_names(SPLINE_BASES)}."
            )
            raise bs.build_error(f"The basis '{basis_name}' is not supported. {remedy}")
        spline_basis = SPLINE_BASES[basis_name]
        if dimension > 1 and not spline_basis.is_isotropic:
            if not self._is_tensor:
                raise self.call.build_error(
                    f"The basis '{basis_name}' is for one variable. Use t2(), or the basis 'tp'."
                )
            spline_basis = THIN_PLATE_BASIS
        order = get_default_penalty_order(dimension)
        if m is not None:
            order = read_integer(
                m, *((dimension // 2 + 1, _MAX_PENALTY_ORDER) if spline_basis.is_isotropic else (2, 2))
            )
        min_basis_size = spline_basis.get_min_basis_size(dimension, order)
        if k is not None and str(k) != "-1":
            basis_size = read_integer(k, min_basis_size, MAX_KNOTS)
        elif self._is_tensor:
            basis_size = max(min_basis_size, _DEFAULT_TENSOR_BASIS_SIZE**dimension)
        elif spline_basis.is_isotropic:
            basis_size = get_default_basis_size(dimension, order)
        else:
            basis_size = _DEFAULT_CUBIC_BASIS_SIZE
        return _MarginSpec(covariates, spline_basis, basis_size, order)
