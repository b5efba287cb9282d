"""The effects that `mle()` integrates out, written as a covariance factor times standard normal variables `u`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter

import numpy as np

from frmstan.errors import FrmstanError
from frmstan.families.distributions.continuous import normal, std_normal
from frmstan.ir.constraints.bounds import REAL, flatten_draws, unflatten_draws
from frmstan.ir.evaluator import Evaluator, evaluate_constant
from frmstan.ir.expr import Array, Expr, Parameter, get_concrete_shape, get_literal_value, is_call_to, sum_exprs
from frmstan.ir.functions.arrays import matmul, transpose
from frmstan.ir.model import Density, DerivedGroupEffectTerm, GroupEffectTerm, ModelIR, PredictorTerm, is_unbounded
from frmstan.ir.traversal import find_nodes, has_any_node, substitute, walk_nodes
from frmstan.mle.objective.parameter_vector import FiniteDifferenceFunction, OuterParameterVector, is_affine_node
from frmstan.stats.slices import make_slices

_MAX_DENSE_ENTRIES = 10**8  # in the design matrix or covariance factor of a term whose levels are not independent


def make_integration_error(term_label: str, reason: str) -> FrmstanError:
    """Return the error that says that the term `term_label` cannot be integrated out, for `reason`."""
    return FrmstanError(f"mle() cannot integrate out {term_label}: {reason}. Fit this model with sample().")


@dataclass(frozen=True, eq=False)
class LatentParameter:
    """A model parameter that is integrated out, with its `definition` in terms of `std_normal_symbol`."""

    term_label: str
    std_normal_symbol: Parameter
    definition: Expr


def find_latent_parameters(model: ModelIR) -> dict[Parameter, LatentParameter]:
    """Return the parameters of `model` to integrate out. Raise `FrmstanError` if a latent parameter is not normal."""
    if any(variable.class_ in ("Ymi", "Yl") for variable in model.variables):
        raise make_integration_error("mi()", "its latent response values are not random effects in a linear predictor")
    latents = {}
    for block in model.blocks:
        u = Parameter(f"u_{block.effects.name}", REAL, shape=block.effects.shape)
        definition = matmul(u, transpose(block.scale)) if block.scale.shape else block.scale * u
        latents[block.effects] = LatentParameter(block.term_label, u, definition)
    for derived_block in model.derived_blocks:
        if not derived_block.is_standard_normal:
            raise make_integration_error(derived_block.term_label, "its effects are not normally distributed")
        effects = derived_block.standardized_effects
        latents[effects] = LatentParameter(derived_block.term_label, effects, effects)
    block_densities = [block.density for block in model.all_blocks]
    for density in model.densities:
        if density.role == "latent" and density not in block_densities and density.expr.depends_on_parameters:
            latents |= _standardize_normal_density(density)
    return latents


def _standardize_normal_density(density: Density) -> dict[Parameter, LatentParameter]:
    """Return the parameter of `density` in standard normal form. It must be independent normal with a mean of 0."""
    expr, term_label = density.expr, density.section or "one of the model's terms"
    parameter = expr.args[0] if expr.args else None
    if isinstance(parameter, Parameter) and is_unbounded(parameter):
        if is_call_to(expr, std_normal.log_density):
            return {parameter: LatentParameter(term_label, parameter, parameter)}
        if is_call_to(expr, normal.log_density) and get_literal_value(expr.args[1]) == 0:
            u = Parameter(f"u_{parameter.name}", REAL, shape=parameter.shape)
            return {parameter: LatentParameter(term_label, u, expr.args[2] * u)}
    raise make_integration_error(
        term_label, "its latent values are not a linear function of independent normal variables"
    )


@dataclass(frozen=True, eq=False)
class RandomEffectTerm:
    """A term whose effects are `covariance_factor @ u[level]`, where `u[level]` is standard normal.

    For row n, column k adds `covariates[n, k]` times effect k of the level `level_indices[n]` to the linear predictor
    `predictor_indices[k]`.
    """

    label: str
    std_normal_symbols: tuple[Parameter, ...]
    level_count: int
    level_indices: Array
    covariates: Array
    predictor_indices: Array
    covariance_factor: FiniteDifferenceFunction
    whitening_matrix: Array | None = None  # maps the effects of orthonormalized `covariates` to the model's effects

    @property
    def rank(self) -> int:
        """The number of standard normal variables per level."""
        return sum(math.prod(get_concrete_shape(symbol)) for symbol in self.std_normal_symbols) // self.level_count


class _CovarianceFactorRows(FiniteDifferenceFunction):
    """The rows of a block's covariance factor `factor` for the coefficients at `coefficient_indices`."""

    def __init__(
        self,
        factor: Expr,
        coefficient_indices: Sequence[int],
        parameter_vector: OuterParameterVector,
        is_whitened: bool,
    ) -> None:
        super().__init__([factor], parameter_vector, is_whitened=is_whitened)
        self._coefficient_indices = list(coefficient_indices)

    def evaluate_points(self, points: Array) -> Array:
        factor = super().evaluate_points(points)
        return factor.reshape(len(factor), *(factor.shape[1:] or (1, 1)))[:, self._coefficient_indices]


class _LinearMapMatrix(FiniteDifferenceFunction):
    """The matrix of the linear map from `std_normal_symbols` to `effects`, evaluated by mapping each unit vector."""

    def __init__(
        self, effects: Sequence[Expr], std_normal_symbols: Sequence[Parameter], parameter_vector: OuterParameterVector
    ) -> None:
        super().__init__(effects, parameter_vector, std_normal_symbols)
        self._std_normal_symbols = std_normal_symbols
        self.rank = sum(math.prod(get_concrete_shape(symbol)) for symbol in std_normal_symbols)
        self._unit_vectors = np.eye(self.rank)

    def transform_draws(self, x: Array, draws: Array) -> Array:
        """Return the effects for each row of the standard normal `draws`, at the outer parameters `x`."""
        inputs = self._unpack_points(x[None]) | split_std_normal_draws(draws, self._std_normal_symbols)
        return np.column_stack([flatten_draws(value) for value in self._compiled_function(list(inputs.values()))])

    def evaluate_points(self, points: Array) -> Array:
        return np.stack([self.transform_draws(x, self._unit_vectors).T for x in points])


def split_std_normal_draws(draws: Array, symbols: Sequence[Parameter]) -> dict[Expr, Array]:
    """Split the columns of `draws` among `symbols`, and reshape them to the shape of each symbol."""
    slices = make_slices(math.prod(get_concrete_shape(symbol)) for symbol in symbols)
    return {
        symbol: unflatten_draws(draws[:, columns], get_concrete_shape(symbol))
        for symbol, columns in zip(symbols, slices, strict=True)
    }


def build_random_effect_terms(
    terms_by_predictor: Sequence[Sequence[PredictorTerm]],
    latents: Mapping[Parameter, LatentParameter],
    parameter_vector: OuterParameterVector,
    row_count: int,
) -> list[RandomEffectTerm]:
    """Return the random-effect terms for `row_count` rows, with covariance factors that depend on `parameter_vector`.

    `terms_by_predictor` holds, for each linear predictor, its terms that depend on `latents`.
    """
    grouped_columns: dict[Parameter, list[tuple[int, Expr, Expr, int, Expr]]] = {}
    ungrouped_exprs: list[list[Expr]] = [[] for _ in terms_by_predictor]
    for predictor_index, predictor_terms in enumerate(terms_by_predictor):
        for term in predictor_terms:
            if (match := _match_grouped_term(term)) is None:
                ungrouped_exprs[predictor_index].append(term.expr)
            else:
                grouped_columns.setdefault(match[0], []).append((predictor_index, *match[1:]))
    grouped_terms = []
    whitening_matrices = {
        covariance.effects: covariance.whitening_matrix for covariance in parameter_vector.standardized_covariances
    }
    for parameter, columns in grouped_columns.items():
        latent = latents[parameter]
        if any(has_any_node(expr, {parameter}) for exprs in ungrouped_exprs for expr in exprs):
            raise make_integration_error(latent.term_label, "its effects are multiplied by other parameters")
        predictor_indices, level_indices, factors, coefficient_indices, covariates = zip(
            *sorted(columns, key=itemgetter(3)), strict=True
        )
        design = np.column_stack(
            [np.broadcast_to(evaluate_constant(covariate), row_count) for covariate in covariates]
        ).astype(float)
        has_all_coefficients = coefficient_indices == tuple(range(get_concrete_shape(parameter)[-1]))
        whitening = whitening_matrices.get(parameter) if has_all_coefficients else None
        factor = parameter_vector.substitute_transforms(factors[0])
        grouped_terms.append(
            RandomEffectTerm(
                latent.term_label,
                (latent.std_normal_symbol,),
                get_concrete_shape(parameter)[0],
                evaluate_constant(level_indices[0]),
                design if whitening is None else design @ whitening,
                np.array(predictor_indices),
                _CovarianceFactorRows(factor, coefficient_indices, parameter_vector, whitening is not None),
                whitening,
            )
        )
    ungrouped_sums = [sum_exprs(exprs) for exprs in ungrouped_exprs]
    return grouped_terms + _build_single_level_terms(ungrouped_sums, latents, parameter_vector, row_count)


def _match_grouped_term(term: PredictorTerm) -> tuple[Parameter, Expr, Expr, int, Expr] | None:
    """Return the effects, level indices, covariance factor, coefficient index and covariate of `term`.

    Return None unless its levels are independent and identically distributed, and its covariate is data.
    """
    if isinstance(term, GroupEffectTerm) and not term.covariate.depends_on_parameters:
        return term.block.effects, term.block.level_index, term.block.scale, term.coefficient_index, term.covariate
    if (
        isinstance(term, DerivedGroupEffectTerm)
        and len(term.covariates) == 1
        and not term.covariates[0].depends_on_parameters
    ):
        block = term.block
        if block.scale_factor is not None:
            return (
                block.standardized_effects,
                block.level_indices[0],
                block.scale_factor,
                term.coefficient_index,
                term.covariates[0],
            )
    return None


def _build_single_level_terms(
    predictor_sums: Sequence[Expr],
    latents: Mapping[Parameter, LatentParameter],
    parameter_vector: OuterParameterVector,
    row_count: int,
) -> list[RandomEffectTerm]:
    """Return a term with a single level for each linear function of `latents` in `predictor_sums`.

    `predictor_sums` holds each linear predictor's sum of the remaining terms, such as smooths and correlated levels.
    """

    def is_design_node(node: Expr) -> bool:
        """Return whether `node` is an affine operation with one value per row, which the design matrix can absorb."""
        return node.depends_on_parameters and get_concrete_shape(node)[:1] == (row_count,) and is_affine_node(node)

    effect_nodes = [
        [node for node in walk_nodes([expr], is_design_node) if node.depends_on_parameters and not is_design_node(node)]
        for expr in predictor_sums
    ]
    uses_by_parameters: dict[tuple[Parameter, ...], list[tuple[int, Expr]]] = {}
    for predictor_index, nodes in enumerate(effect_nodes):
        for node in nodes:
            parameters = tuple(parameter for parameter in find_nodes(Parameter, node) if parameter in latents)
            uses_by_parameters.setdefault(parameters, []).append((predictor_index, node))
    terms = []
    for parameters, uses in uses_by_parameters.items():
        if not parameters or any(set(parameters) & set(other) for other in uses_by_parameters if other != parameters):
            raise make_integration_error(
                next(iter(latents.values())).term_label, "its effects depend on those of another term"
            )
        term_label = latents[parameters[0]].term_label
        symbols = tuple(latents[parameter].std_normal_symbol for parameter in parameters)
        sizes = [math.prod(get_concrete_shape(node)) for _, node in uses]
        effect_count = sum(sizes)
        if effect_count * max(row_count, effect_count) > _MAX_DENSE_ENTRIES:
            raise make_integration_error(
                term_label,
                f"its {effect_count:,} effects are not independent, and their dense matrices would be too large "
                f"with {row_count:,} rows",
            )
        designs = []
        for (predictor_index, node), size in zip(uses, sizes, strict=True):
            inputs = {other: np.zeros((1, *get_concrete_shape(other))) for other in effect_nodes[predictor_index]}
            inputs[node] = unflatten_draws(np.eye(size), get_concrete_shape(node))
            designs.append(Evaluator(inputs)(predictor_sums[predictor_index]).T)
        definitions = {parameter: latents[parameter].definition for parameter in parameters}
        effects = [parameter_vector.substitute_transforms(substitute(node, definitions)) for _, node in uses]
        covariance_factor = _LinearMapMatrix(effects, symbols, parameter_vector)
        _validate_linearity(covariance_factor, parameter_vector, term_label)
        predictor_indices = np.repeat([predictor_index for predictor_index, _ in uses], sizes)
        level_indices, covariates = np.zeros(row_count, int), np.column_stack(designs)
        terms.append(
            RandomEffectTerm(term_label, symbols, 1, level_indices, covariates, predictor_indices, covariance_factor)
        )
    return terms


def _validate_linearity(linear_map: _LinearMapMatrix, parameter_vector: OuterParameterVector, term_label: str) -> None:
    """Raise an error that names `term_label` unless `linear_map` preserves a linear combination of random vectors."""
    rng = np.random.default_rng(0)
    x, (u, v) = rng.uniform(0.1, 0.3, parameter_vector.size), rng.standard_normal((2, linear_map.rank))
    u_effects, v_effects, combined_effects = linear_map.transform_draws(x, np.stack([u, v, 2 * u - 3 * v]))
    if np.abs(combined_effects - 2 * u_effects + 3 * v_effects).max() > 1e-8 * np.abs(combined_effects).max():
        raise make_integration_error(term_label, "the predictor is not linear in its effects")
