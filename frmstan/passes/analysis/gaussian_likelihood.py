"""Normal likelihoods whose mean is a linear predictor, and their reduction to sufficient statistics by QR."""

from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass

import numpy as np

from frmstan.families.distributions.continuous import lognormal, normal
from frmstan.ir.evaluator import evaluate_constant
from frmstan.ir.expr import Array, Data, Dim, Expr, Shape, Size, const, get_concrete_shape, get_dim_size, is_call_to
from frmstan.ir.functions.arrays import matmul
from frmstan.ir.functions.elementwise import log
from frmstan.ir.model import Density, GroupEffectTerm, ModelIR, PopulationTerm, Predictor, Response
from frmstan.ir.traversal import derive_name, describe_columns, has_any_node
from frmstan.passes.analysis.level_qr import compute_qr_by_level, project_out
from frmstan.passes.analysis.linear_structure import GroupBlockSet, concatenate_coefficients, stack_columns
from frmstan.passes.plan import Plan

SUFFICIENT_STATISTICS_SECTION = "sufficient statistics"
MAX_MATRIX_ELEMENTS = 3e7  # of the dense design matrix, if it includes indicator columns for group effects


@dataclass(frozen=True)
class GaussianLikelihood:
    """A likelihood `density` that equals `normal(y | predictor, sigma)` up to a constant."""

    response: Response
    density: Density
    row_dim: Size
    predictor: Predictor
    y: Expr  # the response, or its logarithm in a lognormal model
    sigma: Expr
    reduction_key: str  # key of the choice that enables the QR reduction

    def build_residual(self, excluded_blocks: GroupBlockSet | None) -> Expr:
        """Return `y` minus all terms of the predictor except those of `excluded_blocks`."""
        excluded_terms = excluded_blocks.get_terms(self.predictor) if excluded_blocks else []
        residual = self.y
        for term in sorted(self.predictor.terms, key=lambda term: term.expr.depends_on_parameters):
            residual -= const(0) if term in excluded_terms else term.expr
        return residual

    def is_only_use_of(self, parameters: Container[Expr], priors: Collection[Density], model: ModelIR) -> bool:
        """Return whether `model` uses `parameters` only in this likelihood's mean and in their `priors`."""
        excluded = {self.density, *priors}
        other_densities = (density.expr for density in model.densities if density not in excluded)
        return not any(has_any_node(expr, parameters) for expr in (self.sigma, *other_densities))


def find_gaussian_likelihoods(plan: Plan) -> list[GaussianLikelihood]:
    """Return the normal and lognormal likelihoods with an identity link that no pass has replaced in `plan`."""
    likelihoods = []
    for response in plan.model.responses:
        density = response.likelihood
        if plan.has_original_density(density) and is_call_to(density.expr, normal.log_density, lognormal.log_density):
            y, mean, sigma = density.expr.args
            y = y if is_call_to(density.expr, normal.log_density) else log(y)
            key = plan.make_choice_key(SUFFICIENT_STATISTICS_SECTION, response)
            likelihoods += [
                GaussianLikelihood(response, density, response.row_count, predictor, y, sigma, key)
                for predictor in response.predictors.values()
                if predictor.symbol is mean and not y.depends_on_parameters
            ]
    return likelihoods


@dataclass(frozen=True)
class ColumnBlock:
    """Design matrix columns and their `coefficient`. With a `level_index`, there is one column for each level."""

    name: str
    coefficient: Expr
    covariates: list[Expr]
    level_index: Data | None = None

    @property
    def column_count(self) -> int:
        return get_concrete_shape(self.coefficient)[0] if self.coefficient.shape else 1

    def describe_columns(self) -> str:
        """Return the names of the columns, for a comment."""
        names = describe_columns(self.covariates)
        return names if self.level_index is None else f"{names} in each level of {self.level_index.name}"

    def build_matrix(self, row_count: int) -> Array:
        """Return the columns as a dense matrix with `row_count` rows."""
        values = stack_columns(self.covariates, row_count)
        if self.level_index is None:
            return values
        return values * (self.level_index.value[:, None] == np.arange(self.column_count))


class QRReduction:
    """An orthogonal transformation that reduces the rows of `likelihood` to a few with the same sum of squares.

    With `r` the effects of `block_set`, `y - X b - Z r` has the same norm as
    `(level_residuals - loadings r, within_residuals)`. If `block_set` is None, only `within_residuals` remains.
    `rejection_reason` is empty if the reduction is applicable.
    """

    def __init__(self, plan: Plan, likelihood: GaussianLikelihood, block_set: GroupBlockSet | None) -> None:
        self._likelihood, self._block_set, self.row_count = likelihood, block_set, get_dim_size(likelihood.row_dim)
        self._y_minus_offsets, self.column_blocks, self.rejection_reason = likelihood.y, [], ""
        population_terms: list[PopulationTerm] = []
        for term in likelihood.predictor.terms:
            if block_set and term in block_set.get_terms(likelihood.predictor):
                continue
            if not term.expr.depends_on_parameters:
                self._y_minus_offsets -= term.expr
            elif (
                isinstance(term, PopulationTerm)
                and not term.covariate.depends_on_parameters
                and len(term.coefficient.shape) < 2
                and not any(isinstance(dim, Size) for dim in term.coefficient.shape)
            ):
                population_terms.append(term)
            elif isinstance(term, GroupEffectTerm) and not term.covariate.depends_on_parameters:
                effect = term.block.select_effect(term.coefficient_index)
                self.column_blocks.append(
                    ColumnBlock(derive_name(effect), effect, [term.covariate], term.block.level_index)
                )
            elif is_call_to(term.expr, matmul) and not term.expr.args[0].depends_on_parameters:
                design, coefficient = term.expr.args
                self.column_blocks.append(ColumnBlock(derive_name(coefficient), coefficient, [design]))
            else:
                self.rejection_reason = "a term of the mean is not the product of a data matrix and coefficients"
        if population_terms:
            coefficients = [plan.substitute_parameters(term.coefficient) for term in population_terms]
            stacked = coefficients[0] if len(population_terms) == 1 else concatenate_coefficients(coefficients)
            self.column_blocks.insert(0, ColumnBlock("X", stacked, [term.covariate for term in population_terms]))
        self.choice_key = likelihood.reduction_key
        self.column_count = sum(block.column_count for block in self.column_blocks)
        self.is_linear = not self.rejection_reason
        if likelihood.sigma.shape:
            self.rejection_reason = "the residual standard deviation differs between rows"
        elif not self.has_acceptable_size:
            self.rejection_reason = "the other grouping factors have too many levels"

    @property
    def original_cost(self) -> int:
        """The cost of a gradient on the original rows, in units of one element of a dense matrix product."""
        predictor_cost = sum(block.column_count if block.level_index is None else 24 for block in self.column_blocks)
        return self.row_count * (predictor_cost + (60 if self._block_set else 20))

    @property
    def reduced_cost(self) -> int:
        """The cost of a gradient on the reduced rows, in the units of `original_cost`."""
        block_set = self._block_set
        effect_count = block_set.level_count * len(block_set.coefficients) if block_set else 0
        return (self.column_count + effect_count) * self.column_count

    @property
    def is_profitable(self) -> bool:
        """Whether a gradient costs less on the reduced rows."""
        return self.reduced_cost < self.original_cost

    @property
    def has_acceptable_size(self) -> bool:
        """Whether the dense design matrix is small enough, or has no indicator columns for group effects."""
        has_level_columns = any(block.level_index for block in self.column_blocks)
        return self.row_count * self.column_count <= MAX_MATRIX_ELEMENTS or not has_level_columns

    def build_augmented_matrix(self, column_blocks: Sequence[ColumnBlock]) -> Array:
        """Return `[X y]`, where `X` has the columns of `column_blocks` and `y` is the response minus the offsets."""
        y = np.broadcast_to(evaluate_constant(self._y_minus_offsets), self.row_count)[:, None]
        return np.asfortranarray(np.hstack([*(block.build_matrix(self.row_count) for block in column_blocks), y]))

    def rotate_rows(self) -> tuple[list[list[Expr]], list[Expr], Expr]:
        """Return the upper triangular `loadings`, the `level_residuals` and the `within_residuals`."""
        column_blocks, augmented = self.column_blocks, self.build_augmented_matrix(self.column_blocks)
        if not (block_set := self._block_set):
            return [], [], build_reduced_residual(self._likelihood, column_blocks, augmented, "reduced", "all rows")
        covariates = stack_columns(block_set.get_covariates(self._likelihood.predictor), self.row_count)
        q_columns, r_factors = compute_qr_by_level(block_set, covariates)
        projections = project_out(block_set, q_columns, augmented)
        return (
            declare_triangular_factors(block_set, "R", r_factors, block_set.level_dim),
            build_level_residuals(self._likelihood, block_set, column_blocks, projections),
            build_reduced_residual(self._likelihood, column_blocks, augmented, "within", "within-level variation"),
        )


def declare_triangular_factors(block_set: GroupBlockSet, prefix: str, factors: Array, dim: Dim) -> list[list[Expr]]:
    """Declare each entry of the upper triangular `factors` as a vector over `dim`, named for `block_set`."""

    def declare_entry(row: int, column: int) -> Expr:
        return Data(
            block_set.make_name(prefix),
            factors[:, row, column],
            shape=(dim,),
            comment=f"upper triangular R of each QR decomposition of the covariates of {block_set.label}",
            section=SUFFICIENT_STATISTICS_SECTION,
            array_index=block_set.make_array_index(row, column),
        )

    indices = range(factors.shape[1])
    return [[declare_entry(i, j) if j >= i else const(0) for j in indices] for i in indices]


def build_level_residuals(
    likelihood: GaussianLikelihood, block_set: GroupBlockSet, column_blocks: Sequence[ColumnBlock], projections: Array
) -> list[Expr]:
    """Return `Q' (y - X b)` for the levels of `block_set`, from `projections`, which holds each level's `Q' [X y]`."""
    comment = f"each level of {block_set.index.name}, reduced by QR to one row per effect"
    return [
        build_linear_residual(
            likelihood,
            column_blocks,
            rows,
            block_set.make_name("level"),
            block_set.level_dim,
            comment,
            block_set.make_array_index(i),
        )
        for i, rows in enumerate(projections.swapaxes(0, 1))
    ]


def build_reduced_residual(
    likelihood: GaussianLikelihood, column_blocks: Sequence[ColumnBlock], augmented: Array, name: str, subject: str
) -> Expr:
    """Return a vector with the norm of `y - X b`, from the R factor of `augmented = [X y]`, which holds `subject`."""
    size = augmented.shape[1]
    r_factor = np.zeros((size, size))
    r_factor[: len(augmented)] = np.linalg.qr(augmented, mode="r")
    has_level_columns = any(block.level_index for block in column_blocks)
    row_dim = Size("N_within", size, "rows after QR reduction") if has_level_columns else size
    return build_linear_residual(likelihood, column_blocks, r_factor, name, row_dim, f"{subject}, reduced by QR")


def build_linear_residual(
    likelihood: GaussianLikelihood,
    column_blocks: Sequence[ColumnBlock],
    augmented: Array,
    name: str,
    row_dim: Dim,
    comment: str,
    array_index: tuple[int, ...] = (),
) -> Expr:
    """Return `y - X b` for the reduced rows `augmented = [X y]`, declared as data with the suffix `name`.

    `y` comes from `likelihood`, and `X` from `column_blocks`. `comment` says which rows were reduced, and how.
    """

    def declare_columns(prefix: str, values: Array, shape: Shape, columns: str) -> Data:
        return Data(
            f"{prefix}_{name}",
            values,
            shape=(row_dim, *shape),
            comment=f"{columns}: {comment}",
            section=SUFFICIENT_STATISTICS_SECTION,
            array_index=array_index,
        )

    residual: Expr = declare_columns("y", augmented[:, -1], (), derive_name(likelihood.y))
    start = 0
    for block in column_blocks:
        coefficient = block.coefficient
        values = augmented[:, start : start + block.column_count] if coefficient.shape else augmented[:, start]
        design = declare_columns(block.name, values, coefficient.shape, f"columns {block.describe_columns()}")
        residual -= matmul(design, coefficient) if coefficient.shape else design * coefficient
        start += block.column_count
    return residual
