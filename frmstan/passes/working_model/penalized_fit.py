"""Approximates the likelihood of penalized coefficients by a working model with a ridge prior on each term."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from frmstan.families.distributions.continuous import normal, std_normal
from frmstan.ir.constraints.bounds import REAL
from frmstan.ir.evaluator import Evaluator, evaluate_constant
from frmstan.ir.expr import Array, Data, Expr, Let, Parameter, Symbol, get_concrete_shape, is_call_to, let, multiply
from frmstan.ir.functions.arrays import matmul
from frmstan.ir.model import Density, DerivedGroupEffectTerm, ModelIR, PopulationTerm, Predictor, PredictorTerm
from frmstan.passes.working_model.fit import fit_working_model
from frmstan.passes.working_model.result import WorkingModel
from frmstan.stats.slices import make_slices
from frmstan.terms.gp.exact import ExactGPTerm
from frmstan.terms.gp.kernels import compute_distances

_MAX_COEFFICIENTS = 1000  # over all penalized terms
_MAX_POINTS = 400  # points of an exact Gaussian process, or levels of a grouping factor
_MAX_BASIS_ELEMENTS = 2e7  # of the dense basis matrix that is built for such a term
# The kernel that is assumed for an exact Gaussian process. The length scale is relative to the largest distance.
_ASSUMED_LENGTH_SCALE, _ASSUMED_NUGGET = 0.15, 0.01
_MAX_FITS, _MAX_RIDGE_ITERATIONS = 3, 20
_CONVERGENCE_TOLERANCE = 1.0  # on the change in the log sd of a ridge prior


@dataclass(frozen=True, eq=False)
class PenalizedTerm:
    """A predictor `term` equal to the constant `basis` times `coefficients`, which are `scale` times `standardized`.

    `standardized` is a parameter with the standard normal `density`, and `scale` is a scalar, a vector or a matrix.
    If the ridge prior is correlated, `correlation_cholesky` is the Cholesky factor of its assumed correlation matrix.
    """

    term: PredictorTerm
    basis: Expr
    coefficients: Symbol
    scale: Expr
    standardized: Parameter
    density: Density
    correlation_cholesky: Array | None = None

    @cached_property
    def whitened_basis(self) -> Data:
        """The basis whose coefficients are independent under the ridge prior."""
        values = evaluate_constant(self.basis)
        if self.correlation_cholesky is not None:
            values = values @ self.correlation_cholesky
        return Data("basis", values, shape=self.basis.shape)

    @property
    def coefficient_count(self) -> int:
        return get_concrete_shape(self.standardized)[0]


@dataclass(frozen=True, eq=False)
class RidgeFit:
    """A normal approximation for one predictor's coefficients: those of `penalized_terms`, then `population_terms`."""

    penalized_terms: list[PenalizedTerm]
    population_terms: list[PopulationTerm]
    estimates: Array
    precision: Array
    ridge_precision: Array  # the contribution of the ridge priors to `precision`
    auxiliary_estimates: dict[Parameter, Array]  # of the parameters outside the predictors


def find_penalized_terms(model: ModelIR, predictor: Predictor) -> list[PenalizedTerm]:
    """Return the smooths, Gaussian processes, derived group effects and shrinkage-prior terms of `predictor`."""
    densities = {density.expr: density for density in model.densities}
    penalized_terms = []
    for term in predictor.terms:
        if isinstance(term, ExactGPTerm):
            penalized_terms += _convert_gp_term(term)
        if isinstance(term, DerivedGroupEffectTerm):
            penalized_terms += _convert_group_term(term)
        if not is_call_to(term.expr, matmul) or term.expr.args[0].depends_on_parameters:
            continue
        basis, coefficients = term.expr.args
        if isinstance(coefficients, Let) and is_call_to(coefficients.definition, multiply):
            scale, z = coefficients.definition.args
            if isinstance(z, Parameter) and z.shape and (density := densities.get(std_normal().log_density(z))):
                penalized_terms.append(PenalizedTerm(term, basis, coefficients, scale, z, density))
    return penalized_terms


def _convert_group_term(term: DerivedGroupEffectTerm) -> list[PenalizedTerm]:
    """Convert a small `mm()` or `gr(cov =)` `term` with one coefficient and one sd. Otherwise return an empty list."""
    block, z, product = term.block, term.block.standardized_effects, term.block.effects.args[0]
    level_count, row_count = len(block.levels), len(block.level_indices[0].value)
    is_small = level_count <= _MAX_POINTS and level_count * row_count <= _MAX_BASIS_ELEMENTS
    if not (is_small and block.is_standard_normal and len(block.effects.shape) == 1 and is_call_to(product, multiply)):
        return []
    scale, correlated = product.args
    if scale.shape or any(covariate.depends_on_parameters for covariate in term.covariates):
        return []
    # The term is linear in `z`, so its values at the unit vectors are the columns of the basis.
    values = Evaluator({block.effects: Evaluator({z: np.eye(level_count)})(correlated)})(term.expr).T
    basis = Data("levels", values, shape=(*block.level_indices[0].shape, *z.shape))
    coefficients = block.effects if correlated is z else let(f"scaled_{z.name}", scale * z)
    return [PenalizedTerm(term, basis, coefficients, scale, z, block.density)]


def _convert_gp_term(term: ExactGPTerm) -> list[PenalizedTerm]:
    """Convert `term`, with one coefficient for each distinct point. Return an empty list if it is too large."""
    points, index = term.locations.points, term.point_index
    if len(points) > _MAX_POINTS or len(points) * len(index.value) > _MAX_BASIS_ELEMENTS:
        return []
    values = np.reshape(evaluate_constant(term.weights), (-1, 1)) * np.eye(len(points))[index.value]
    basis = Data("points", values, shape=(*index.shape, *term.values.shape))
    distances = compute_distances(points, points)
    length_scale = _ASSUMED_LENGTH_SCALE * distances.max()
    correlation = np.exp(-0.5 * (distances / length_scale) ** 2) + _ASSUMED_NUGGET * np.eye(len(points))
    scale, z = term.sd * term.cholesky_factor, term.standardized
    return [PenalizedTerm(term, basis, term.values, scale, z, term.density, np.linalg.cholesky(correlation))]


def fit_penalized_terms(
    model: ModelIR, terms_by_predictor: Mapping[Predictor, list[PenalizedTerm]]
) -> dict[Predictor, RidgeFit] | None:
    """Fit `model` with a ridge prior on each term in `terms_by_predictor`, starting from large sds and estimating them.

    Return None if there are too many coefficients or no working model can be fitted.
    """
    if sum(term.coefficient_count for terms in terms_by_predictor.values() for term in terms) > _MAX_COEFFICIENTS:
        return None
    sds = {
        term: _compute_initial_sd(model, predictor, term)
        for predictor, terms in terms_by_predictor.items()
        for term in terms
    }
    fits = {}
    for _ in range(_MAX_FITS):
        surrogate, surrogate_predictors = _build_ridge_model(model, terms_by_predictor, sds)
        working_model = fit_working_model(surrogate)
        if working_model is None or any(
            predictor not in working_model.population_terms for predictor in surrogate_predictors.values()
        ):
            break
        fits = {
            predictor: _estimate_ridges(_extract_ridge_fit(working_model, surrogate_predictors[predictor], terms, sds))
            for predictor, terms in terms_by_predictor.items()
        }
        previous_sds = sds
        sds = {
            term: fit.ridge_precision[segment, segment][0, 0] ** -0.5
            for fit in fits.values()
            for term, segment in get_term_slices(fit)
        }
        if all(abs(np.log(sds[term] / previous_sds[term])) < _CONVERGENCE_TOLERANCE for term in sds):
            break
    if not all(np.isfinite(fit.precision @ fit.estimates).all() for fit in fits.values()):
        return None
    return {predictor: _undo_whitening(fit) for predictor, fit in fits.items()} or None


def get_term_slices(fit: RidgeFit) -> list[tuple[PenalizedTerm, slice]]:
    """Return each penalized term of `fit` with the slice of its coefficients in `fit.estimates`."""
    slices = make_slices(term.coefficient_count for term in fit.penalized_terms)
    return list(zip(fit.penalized_terms, slices, strict=True))


def _compute_initial_sd(model: ModelIR, predictor: Predictor, term: PenalizedTerm) -> float:
    """Return the ridge sd at which `term` has the response's sd, or sd 1 if `predictor` has a non-identity link."""
    response = next(response for response in model.responses if predictor in response.predictors.values())
    has_identity_link = response.links.get(predictor.dpar) == "identity"
    target_sd = float(np.nanstd(response.observed.value)) if has_identity_link else 1.0
    rms_row_norm = float(np.sqrt(np.mean(np.sum(term.whitened_basis.value**2, axis=1))))
    return (target_sd or 1.0) / (rms_row_norm or 1.0)


def _build_ridge_model(
    model: ModelIR, terms_by_predictor: Mapping[Predictor, list[PenalizedTerm]], sds: Mapping[PenalizedTerm, float]
) -> tuple[ModelIR, dict[Predictor, Predictor]]:
    """Return a surrogate of `model` and the replacement of each predictor in `terms_by_predictor`.

    Each penalized term becomes a population-level term whose normal prior has its sd in `sds`. The predictors' symbols
    are not updated, because the working model reads only their terms.
    """
    replacements, priors = {}, []
    for predictor, penalized_terms in terms_by_predictor.items():
        ridge_terms = [
            PopulationTerm(term.whitened_basis, Parameter("penalized", REAL, shape=(term.coefficient_count,)))
            for term in penalized_terms
        ]
        for term, ridge_term in zip(penalized_terms, ridge_terms, strict=True):
            sd = Data("ridge", np.asarray(sds[term]))
            priors.append(Density("prior", normal(0, sd).log_density(ridge_term.coefficient)))
        other_terms = [other for other in predictor.terms if all(other is not term.term for term in penalized_terms)]
        replacements[predictor] = replace(predictor, terms=(*ridge_terms, *other_terms))
    responses = []
    for response in model.responses:
        predictors = {name: replacements.get(predictor, predictor) for name, predictor in response.predictors.items()}
        responses.append(replace(response, predictors=predictors))
    return replace(model, responses=tuple(responses), densities=(*model.densities, *priors)), replacements


def _extract_ridge_fit(
    working_model: WorkingModel, predictor: Predictor, terms: list[PenalizedTerm], sds: Mapping[PenalizedTerm, float]
) -> RidgeFit:
    """Return the part of `working_model` for the surrogate `predictor`, whose `terms` had ridge priors with `sds`."""
    indices = working_model.get_coefficient_range(predictor)
    ridge = np.repeat([sds[term] ** -2 for term in terms], [term.coefficient_count for term in terms])
    return RidgeFit(
        terms,
        working_model.population_terms[predictor][len(terms) :],
        working_model.coefficients[indices],
        working_model.precision[np.ix_(indices, indices)],
        np.diag(np.pad(ridge, (0, len(indices) - len(ridge)))),
        working_model.auxiliary_estimates,
    )


def _estimate_ridges(fit: RidgeFit) -> RidgeFit:
    """Return `fit` with its ridge precisions estimated by MacKay's fixed-point iteration.

    Each variance is the sum of squares of the term's coefficients divided by their effective degrees of freedom.
    """
    information, score = fit.precision - fit.ridge_precision, fit.precision @ fit.estimates
    ridge = np.diag(fit.ridge_precision).copy()
    for _ in range(_MAX_RIDGE_ITERATIONS):
        covariance = np.linalg.inv(information + np.diag(ridge))
        estimates, previous_ridge = covariance @ score, ridge.copy()
        for term, segment in get_term_slices(fit):
            start = segment.start
            effective_df = term.coefficient_count - np.trace(covariance[segment, segment]) * ridge[start]
            # A variance below the sampling variance of the most precisely estimated coefficient cannot be resolved.
            max_precision = max(np.diag(information)[segment].max(), 1e-3 * fit.ridge_precision[start, start])
            sum_of_squares = estimates[segment] @ estimates[segment]
            ridge[segment] = min(max(effective_df, 1e-3) / (sum_of_squares + 1e-300), max_precision)
        if np.allclose(ridge, previous_ridge, rtol=0.1, atol=0):
            break
    precision = information + np.diag(ridge)
    estimates = np.linalg.solve(precision, score)
    return replace(fit, estimates=estimates, precision=precision, ridge_precision=np.diag(ridge))


def _undo_whitening(fit: RidgeFit) -> RidgeFit:
    """Transform `fit` from the coefficients of each `whitened_basis` to those of the original `basis`."""
    transform = np.eye(len(fit.estimates))
    for term, segment in get_term_slices(fit):
        if term.correlation_cholesky is not None:
            transform[segment, segment] = term.correlation_cholesky
    inverse = np.linalg.inv(transform)
    precision, ridge = (inverse.T @ matrix @ inverse for matrix in (fit.precision, fit.ridge_precision))
    return replace(fit, estimates=transform @ fit.estimates, precision=precision, ridge_precision=ridge)
