"""Partial centering of penalized coefficients, which removes the funnel between them and their scales.

Each term is conditioned on the preceding terms, and the unpenalized coefficients on all of them.
"""

from dataclasses import dataclass

import numpy as np

from frmstan.ir.expr import Array, Data, Expr, Size, const, get_concrete_shape, let
from frmstan.ir.functions.arrays import cholesky, concatenate, matmul, take, transpose
from frmstan.ir.functions.correlations import to_matrix
from frmstan.ir.functions.elementwise import sqrt, square
from frmstan.ir.functions.linalg import add_diag, crossprod, outer_self
from frmstan.ir.model import Predictor
from frmstan.ir.penalized_terms import PenalizedBasisTerm
from frmstan.passes.analysis.conditional_normal import ConditionalNormal, DenseFactor, DiagonalFactor
from frmstan.passes.analysis.gaussian_likelihood import find_gaussian_likelihoods
from frmstan.passes.analysis.low_rank import LowRankFactor, LowRankInformation, select_low_rank_information
from frmstan.passes.analysis.standardization import Standardization
from frmstan.passes.plan import NON_CENTERED, PARTIALLY_CENTERED, Plan
from frmstan.passes.reparameterize.partial_centering import apply_partial_centering
from frmstan.passes.reparameterize.whiten import apply_whitening, compute_covariance_cholesky
from frmstan.passes.scopes import make_centering_scope
from frmstan.passes.working_model.penalized_fit import (
    PenalizedTerm,
    RidgeFit,
    find_penalized_terms,
    fit_penalized_terms,
    get_term_slices,
)

# With a separate scale per coefficient, every gradient needs a Cholesky factorization. Above these sizes, coefficients
# are centered one at a time instead. The limit is higher for a sine basis, whose columns are nearly collinear.
_MAX_DENSE_BASIS_COLUMNS, _MAX_DENSE_DESIGN_COLUMNS = 100, 24
_MIN_LOW_RANK_SPEEDUP = 1.5  # above 1, because the estimate is imprecise
_LOW_RANK_DESCRIPTION = (
    "The coefficients {} are centered jointly along the principal components of their collinear columns."
)
_DESCRIPTION = (
    "Penalized coefficients are standardized by their approximate mean and sd, conditional on their scales. "
    "The centering weights are data and do not affect the posterior."
)


@dataclass(frozen=True)
class _QuadraticLogLikelihood:
    """The approximate log likelihood of coefficients `x`, given the `preceding` terms' coefficients.

    It is `-x' information x / 2 + x' (score - cross_information preceding)`.
    """

    information: Array
    score: Array
    cross_information: Array
    ridge_precision: Array  # the prior precision of `x` in the ridge fit

    def compute_marginals(self) -> _QuadraticLogLikelihood:
        """Return each coefficient's approximation with the others integrated out. Its `information` is a vector."""
        covariance = np.linalg.inv(self.information + self.ridge_precision)
        precisions = 1 / np.diag(covariance)
        weights = precisions[:, None] * covariance
        information = np.maximum(precisions - np.diag(self.ridge_precision), 0)
        return _QuadraticLogLikelihood(
            information, weights @ self.score, weights @ self.cross_information, self.ridge_precision
        )

    def replace_information(self, information: Array) -> _QuadraticLogLikelihood:
        """Return the approximation with the matrix `information` that has the same mean under the ridge prior."""
        weights = np.linalg.solve(self.information + self.ridge_precision, information + self.ridge_precision).T
        return _QuadraticLogLikelihood(
            information, weights @ self.score, weights @ self.cross_information, self.ridge_precision
        )


def center_penalized_terms(plan: Plan) -> Plan:
    """Partially center the penalized terms of each predictor in `plan`, if a ridge approximation can be fitted."""
    terms_by_predictor = {
        predictor: terms for predictor in plan.model.predictors if (terms := _find_sampled_terms(plan, predictor))
    }
    keys = {
        predictor: f"penalised coefficients of {predictor.prefix}" if predictor.prefix else "penalised coefficients"
        for predictor in terms_by_predictor
    }
    needs_fit = any(plan.fixed_choices.get(key) != NON_CENTERED for key in keys.values())
    try:
        fits = fit_penalized_terms(plan.model, terms_by_predictor) if needs_fit else None
        quadratics = {predictor: _factorize_likelihood(fit) for predictor, fit in (fits or {}).items()}
    except np.linalg.LinAlgError:
        fits = None
    for predictor, key in keys.items():
        if fits is None:
            reason = "no fast normal approximation to the likelihood is available"
            plan = plan.record_decision(plan.make_decision(key, (NON_CENTERED,), NON_CENTERED, reason))
            continue
        reason = "the data constrain some coefficients much more than others"
        decision = plan.make_decision(key, (PARTIALLY_CENTERED, NON_CENTERED), PARTIALLY_CENTERED, reason)
        if decision.value == PARTIALLY_CENTERED:
            plan = _center_predictor(plan, predictor, fits[predictor], quadratics[predictor])
        plan = plan.record_decision(decision, _DESCRIPTION)
    return plan


def _find_sampled_terms(plan: Plan, predictor: Predictor) -> list[PenalizedTerm]:
    """Return the penalized terms of `predictor` that `plan` has not marginalized."""
    return [term for term in find_penalized_terms(plan.model, predictor) if term.standardized in plan.parameters]


def _factorize_likelihood(fit: RidgeFit) -> list[_QuadraticLogLikelihood]:
    """Return one approximation for each penalized term of `fit`, and a last one for the unpenalized coefficients.

    Each is conditional on the preceding coefficients, and has the later ones integrated out by a Schur complement.
    """
    precision, score = fit.precision, fit.precision @ fit.estimates
    segments = [segment for _, segment in get_term_slices(fit)]
    quadratics = []
    for segment in reversed([*segments, slice(segments[-1].stop, len(score))]):
        preceding = slice(segment.start)
        diagonal_block, cross_block = precision[segment, segment], precision[segment, preceding]
        ridge_precision = fit.ridge_precision[segment, segment]
        information = (diagonal_block + diagonal_block.T) / 2 - ridge_precision
        quadratics.append(_QuadraticLogLikelihood(information, score[segment], cross_block, ridge_precision))
        sensitivity = np.linalg.solve(diagonal_block, cross_block).T
        precision = precision[preceding, preceding] - sensitivity @ cross_block
        score = score[preceding] - sensitivity @ score[segment]
    return quadratics[::-1]


def _center_predictor(
    plan: Plan, predictor: Predictor, fit: RidgeFit, quadratics: list[_QuadraticLogLikelihood]
) -> Plan:
    """Center the penalized terms of `predictor` in order, then whiten its unpenalized coefficients given those."""
    preceding: Expr | None = None
    weight = _build_likelihood_weight(plan, predictor, fit)
    for term, quadratic in zip(fit.penalized_terms, quadratics, strict=False):
        plan = _TermCentering(term, quadratic, preceding, weight).center_coefficients(plan)
        name = f"stacked_{term.coefficients.name}"
        preceding = let(name, concatenate([preceding, term.coefficients])) if preceding else term.coefficients
    assert preceding is not None
    return _whiten_unpenalized(plan, predictor, fit, quadratics[-1], preceding) if fit.population_terms else plan


def _build_likelihood_weight(plan: Plan, predictor: Predictor, fit: RidgeFit) -> Expr:
    """Return `(estimated sigma / sigma)^2` if `predictor` is the mean of a normal likelihood, and 1 otherwise.

    With this weight, the quadratic approximation from `fit` is exact for a normal likelihood at every `sigma`.
    """
    for likelihood in find_gaussian_likelihoods(plan):
        if likelihood.predictor is predictor and likelihood.sigma in fit.auxiliary_estimates:
            comment = "estimate at which the Fisher information is evaluated"
            estimate = Data("sigma_estimate", fit.auxiliary_estimates[likelihood.sigma][0], lower=0, comment=comment)
            return let("row_weight", square(estimate / likelihood.sigma))
    return const(1)


class _TermCentering:
    """The partial centering of `term` given the `preceding` terms' coefficients. `weight` multiplies `quadratic`."""

    def __init__(
        self, term: PenalizedTerm, quadratic: _QuadraticLogLikelihood, preceding: Expr | None, weight: Expr
    ) -> None:
        self._term, self._quadratic, self._preceding, self._weight = term, quadratic, preceding, weight
        self._name, self._section = term.coefficients.name, term.standardized.section

    def center_coefficients(self, plan: Plan) -> Plan:
        """Apply to `plan` the cheapest form of partial centering that suits the shape of the prior scale."""
        term, parameter = self._term, self._term.standardized
        is_basis = isinstance(term.term, PenalizedBasisTerm)
        max_dense_columns = _MAX_DENSE_BASIS_COLUMNS if is_basis else _MAX_DENSE_DESIGN_COLUMNS
        standardization = Standardization([term.density], lambda u: {parameter: u[0]}, [parameter])
        comment = "standardized by the prior sd"
        if not term.scale.shape:  # with a single sd, the precision is diagonal in the information's eigenbasis
            eigenvalues, eigenvectors = self._decompose_information()
            rotation = self._make_data("axes", eigenvectors, "orthogonal rotation, under which the prior is invariant")
            rotated = matmul(transpose(rotation), parameter)
            standardization = Standardization([term.density], lambda u: {parameter: matmul(rotation, u[0])}, [rotated])
            score = self._build_score(self._quadratic, eigenvectors)
            conditional = self._build_diagonal_conditional(eigenvalues, score)
        elif len(term.scale.shape) == 1 and term.coefficient_count > max_dense_columns:
            plan, low_rank = (plan, None) if is_basis else self._decide_low_rank(plan)
            conditional = self._build_low_rank_conditional(low_rank) if low_rank else self._build_marginal_conditional()
        else:
            conditional, comment = self._build_dense_conditional(), "standardized by the prior sds"
        return apply_partial_centering(
            plan,
            standardization,
            conditional,
            names=[f"w_{self._name}"],
            scope=make_centering_scope(self._name, self._section, "standardized"),
            bind_name=lambda u: self._bind_name("u", u, comment),
        )

    def _decide_low_rank(self, plan: Plan) -> tuple[Plan, LowRankInformation | None]:
        """Record in `plan` whether to use a low-rank information matrix, and return that matrix if so."""
        row_count, column_count = get_concrete_shape(self._term.basis)
        if self._weight.depends_on_parameters:  # a normal likelihood, whose rows the QR decomposition reduces
            row_count = min(row_count, column_count)
        gradient_cost = 3000 + column_count * (60 + row_count / 4)
        low_rank, speedup = select_low_rank_information(
            self._quadratic.information, self._quadratic.ridge_precision, gradient_cost
        )
        reason = f"a correction of rank {low_rank.rank} for collinearity has an estimated speedup of {speedup:.2g}"
        decision = plan.make_decision(f"low rank {self._name}", (False, True), speedup > _MIN_LOW_RANK_SPEEDUP, reason)
        plan = plan.record_decision(decision, _LOW_RANK_DESCRIPTION.format(self._name))
        return plan, low_rank if decision.value else None

    def _build_marginal_conditional(self) -> ConditionalNormal:
        """Return the conditional distribution that centers each coefficient with the others integrated out."""
        marginal = self._quadratic.compute_marginals()
        score = self._build_score(marginal, np.eye(self._term.coefficient_count))
        return self._build_diagonal_conditional(marginal.information, score)

    def _build_low_rank_conditional(self, low_rank: LowRankInformation) -> ConditionalNormal:
        """Return the conditional distribution with the information matrix `low_rank`, for a vector prior scale."""
        scale, weight, section = self._term.scale, self._weight, self._section
        information = self._make_data("information", low_rank.diagonal, "diagonal part of the Fisher information")
        diagonal = sqrt(1 + weight * square(scale) * information)
        diagonal = self._bind_name("chol_precision", diagonal, "square root of the precision's diagonal part")
        row_scales = self._bind_name("row_scales", sqrt(weight) * scale / diagonal, "multiply the rows of the loadings")
        rank = Size(f"rank_{self._name}", low_rank.rank, "of the low-rank part of the Fisher information", section)
        comment = "the low-rank part is loadings * loadings'"
        shape = (*scale.shape, rank)
        loadings = Data(f"loadings_{self._name}", low_rank.loadings, shape=shape, comment=comment, section=section)
        capacitance = add_diag(self._build_weighted_crossproduct(loadings, square(row_scales)), 1)
        comment = "Cholesky factor of the precision along the principal components"
        capacitance_cholesky = self._bind_name("chol_capacitance", cholesky(capacitance), comment)
        factor = LowRankFactor(
            diagonal,
            loadings,
            row_scales,
            capacitance_cholesky,
            lambda prefix, value: self._bind_name(prefix, value, ""),
        )
        quadratic = self._quadratic.replace_information(low_rank.matrix)
        score = self._build_score(quadratic, np.eye(self._term.coefficient_count))
        return ConditionalNormal(factor, [weight * scale * score])

    def _build_weighted_crossproduct(self, loadings: Data, weights: Expr) -> Expr:
        """Return `loadings' diag(weights) loadings`, exactly symmetric, from precomputed products of column pairs.

        One product of a data matrix and a vector is several times faster than `crossprod` of a parameter matrix.
        """
        name, section, rank = self._name, self._section, loadings.value.shape[1]
        rows, columns = np.tril_indices(rank)
        pair_indices = np.empty((rank, rank), dtype=int)
        pair_indices[rows, columns] = pair_indices[columns, rows] = np.arange(len(rows))
        pair_dim = Size(f"N_pairs_{name}", len(rows), "pairs of columns of the loadings", section)
        entry_dim = Size(f"N_entries_{name}", rank**2, "entries of their cross product", section)
        products = Data(
            f"pair_products_{name}",
            (loadings.value[:, rows] * loadings.value[:, columns]).T,
            shape=(pair_dim, *weights.shape),
            comment="elementwise product of each pair",
            section=section,
        )
        index = Data(
            f"pair_index_{name}",
            pair_indices.ravel(),
            shape=(entry_dim,),
            kind="index",
            upper=pair_dim,
            comment="pair of each entry",
            section=section,
        )
        return to_matrix(take(matmul(products, weights), index), loadings.shape[1], loadings.shape[1])

    def _build_diagonal_conditional(self, information_diagonal: Array, score: Expr) -> ConditionalNormal:
        """Return the conditional distribution of independent coefficients with `information_diagonal` and `score`."""
        scale, weight = self._term.scale, self._weight
        comment = "approximate Fisher information along each axis"
        precision = 1 + weight * square(scale) * self._make_data("information", information_diagonal, comment)
        factor = self._bind_name("chol_precision", sqrt(precision), "ratio of prior sd to conditional sd")
        return ConditionalNormal(DiagonalFactor(factor), [weight * scale * score])

    def _build_dense_conditional(self) -> ConditionalNormal:
        """Return the conditional distribution with the full information matrix, for a vector or matrix prior scale."""
        scale, weight = self._term.scale, self._weight
        eigenvalues, eigenvectors = self._decompose_information()
        score = self._build_score(self._quadratic, np.eye(self._term.coefficient_count))
        if len(scale.shape) == 1:
            matrix = (eigenvectors * eigenvalues) @ eigenvectors.T
            information = self._make_data("information", (matrix + matrix.T) / 2, "approximate Fisher information")
            scaled_information, scaled_score = information * outer_self(sqrt(weight) * scale), weight * scale * score
        else:
            comment = "square root of the approximate Fisher information"
            square_root = self._make_data("information", (eigenvectors * np.sqrt(eigenvalues)).T, comment)
            scale = self._bind_name("scale", scale, "Cholesky factor of the prior covariance")
            scaled_information = weight * crossprod(matmul(square_root, scale))
            scaled_score = weight * matmul(transpose(scale), score)
        comment = "Cholesky factor of the conditional precision"
        factor = self._bind_name("chol_precision", cholesky(add_diag(scaled_information, 1)), comment)
        return ConditionalNormal(DenseFactor(factor), [scaled_score])

    def _decompose_information(self) -> tuple[Array, Array]:
        """Return the eigenvalues and eigenvectors. Eigenvalues are clipped, as rounding can make them negative."""
        eigenvalues, eigenvectors = np.linalg.eigh(self._quadratic.information)
        return eigenvalues.clip(1e-10 * abs(eigenvalues[-1])), eigenvectors

    def _build_score(self, quadratic: _QuadraticLogLikelihood, basis: Array) -> Expr:
        """Return the score of `quadratic` given the preceding coefficients, in the orthonormal `basis`."""
        score = self._make_data("score", basis.T @ quadratic.score, "approximate score of the coefficients at 0")
        if self._preceding is None:
            return score
        name, shape = f"cross_information_{self._name}", (*score.shape, *self._preceding.shape)
        values, comment = (
            basis.T @ quadratic.cross_information,
            "approximate cross information with the preceding terms",
        )
        cross_information = Data(name, values, shape=shape, comment=comment, section=self._section)
        return score - matmul(cross_information, self._preceding)

    def _make_data(self, prefix: str, values: Array, comment: str) -> Data:
        """Declare `values`, each of whose axes indexes the coefficients, as data named with `prefix`."""
        shape = self._term.standardized.shape * values.ndim
        return Data(f"{prefix}_{self._name}", values, shape=shape, comment=comment, section=self._section)

    def _bind_name(self, prefix: str, value: Expr, comment: str) -> Expr:
        return let(f"{prefix}_{self._name}", value, comment, self._section)


def _whiten_unpenalized(
    plan: Plan, predictor: Predictor, fit: RidgeFit, quadratic: _QuadraticLogLikelihood, penalized: Expr
) -> Plan:
    """Whiten the unpenalized coefficients of `predictor` about their mean given the `penalized` coefficients.

    Return `plan` unchanged if the information in `quadratic` is not positive definite.
    """
    try:
        cholesky_factor = compute_covariance_cholesky(quadratic.information)
    except np.linalg.LinAlgError:
        return plan
    covariance = cholesky_factor @ cholesky_factor.T
    name = f"b_sensitivity_{predictor.prefix}" if predictor.prefix else "b_sensitivity"
    section = fit.population_terms[0].coefficient.section
    shape, comment = (len(covariance), *penalized.shape), "sensitivity to the penalized coefficients"
    sensitivity = Data(name, covariance @ quadratic.cross_information, shape=shape, comment=comment, section=section)
    estimates, shift = covariance @ quadratic.score, matmul(sensitivity, penalized)
    return apply_whitening(plan, predictor, fit.population_terms, estimates, cholesky_factor, shift)
