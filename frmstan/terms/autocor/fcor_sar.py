"""`fcor()` and `sar()`: residual structures that are defined by a matrix with a row and a column per observation."""

from collections.abc import Callable

import numpy as np

from frmstan.data.data2 import compute_covariance_cholesky, get_data2_matrix
from frmstan.formula.group_options import read_choice, split_grouping_columns
from frmstan.ir.constraints.bounds import Bounds
from frmstan.ir.expr import Array, Data, Expr, Function, const, sum_exprs
from frmstan.ir.functions.arrays import broadcast_like, matmul, sum_elements, transpose
from frmstan.ir.functions.elementwise import log, log1m, square
from frmstan.ir.model import PopulationTerm
from frmstan.priors.resolver import DefaultPrior
from frmstan.terms.autocor.joint_likelihood import (
    IndependentResponse,
    JointLikelihood,
    WhitenedResiduals,
    build_joint_likelihood,
    sum_log_sigma,
)
from frmstan.terms.autocor.row_labels import match_matrix_rows
from frmstan.terms.autocor.time_index import ResidualTerm

_EIGENVALUE_TOLERANCE = 1e-9


def _solve_sar_system(values: Array, rho: Array, weights: Array) -> Array:
    """Return (I - `rho` `weights`)^-1 `values` for each draw."""
    from scipy.sparse import csc_array, identity
    from scipy.sparse.linalg import spsolve

    matrix, identity_matrix = csc_array(weights[0]), identity(weights.shape[1], format="csc")
    values, rho = np.broadcast_arrays(values, rho[:, None])
    return np.array(
        [spsolve(identity_matrix - draw_rho[0] * matrix, rhs) for rhs, draw_rho in zip(values, rho, strict=True)]
    )


_solve_sar = Function("solve_sar", 3, _solve_sar_system, shape=lambda values, *_: values.shape)  # for predictions only


def build_fcor_structure(term: ResidualTerm) -> Callable[[IndependentResponse], JointLikelihood]:
    """Return a function that gives a response the fixed residual covariance of `term`, scaled by sigma."""
    from scipy.linalg import solve_triangular

    cholesky_factor = compute_covariance_cholesky(_read_matrix(term), term.arguments["M"])
    inverse_factor = solve_triangular(cholesky_factor, np.eye(len(cholesky_factor)), lower=True)
    whitener = _make_data(term, "whitening_matrix", inverse_factor, "inverse Cholesky factor of the covariance")

    def build_likelihood(independent: IndependentResponse) -> JointLikelihood:
        sigma, y = independent.sigma, independent.response.observed
        if sigma.shape:
            whitened = matmul(whitener, (y - independent.mu) / sigma)
        else:
            whitened = (matmul(whitener, y) - _multiply_mean(whitener, independent)) / sigma
        log_determinant = _make_data(
            term, "log_determinant", np.log(np.diagonal(cholesky_factor)).sum(), "of the covariance's Cholesky factor"
        )
        residuals = WhitenedResiduals(
            independent.mu,
            whitened,
            log_determinant + sum_log_sigma(independent),
            matmul(transpose(whitener), whitened) / sigma,
            _make_data(term, "precision", np.square(inverse_factor).sum(axis=0), "diagonal of the inverse covariance")
            / square(sigma),
            lambda noise: (
                sigma * matmul(_make_data(term, "L", cholesky_factor, "Cholesky factor of the covariance"), noise)
            ),
        )
        return build_joint_likelihood(independent, residuals)

    return build_likelihood


def build_sar_structure(term: ResidualTerm) -> Callable[[IndependentResponse], JointLikelihood]:
    """Return a function that gives a response the simultaneous autoregression `term`.

    With the type "lag" each response is regressed on those of its neighbors, and with "error" each residual is.
    """
    sar_type, matrix = read_choice(term.arguments.get("type"), "lag", "error"), _read_matrix(term)
    weights, eigenvalues = (
        _make_data(term, str(term.arguments["M"]), matrix, "spatial weight matrix"),
        np.linalg.eigvals(matrix),
    )
    min_eigenvalue, max_eigenvalue = eigenvalues.real.min(), eigenvalues.real.max()
    if min_eigenvalue > -_EIGENVALUE_TOLERANCE or max_eigenvalue < _EIGENVALUE_TOLERANCE:
        raise term.arguments["M"].build_error(
            "sar() needs a spatial weights matrix with a diagonal of zeros, and with both negative and positive "
            "eigenvalues. Correct the matrix."
        )
    # brms bounds rho by the extreme eigenvalues, but the density is defined only between their reciprocals.
    lower = _make_data(
        term,
        "min_eigenMsar",
        max(min_eigenvalue, 1 / min_eigenvalue),
        "smallest eigenvalue, or its reciprocal if closer to 0",
    )
    upper = _make_data(
        term,
        "max_eigenMsar",
        min(max_eigenvalue, 1 / max_eigenvalue),
        "largest eigenvalue, or its reciprocal if closer to 0",
    )
    domain = Bounds(1 / min_eigenvalue - _EIGENVALUE_TOLERANCE, 1 / max_eigenvalue + _EIGENVALUE_TOLERANCE)
    rho = term.add_scalar(f"{sar_type}sar", DefaultPrior(domain=domain, bounds=Bounds(lower, upper)))
    real_parts = rho * _make_data(
        term, "eigenvalues", eigenvalues.real, "real parts of the weight matrix's eigenvalues"
    )
    if np.abs(eigenvalues.imag).max() < _EIGENVALUE_TOLERANCE:
        log_jacobian = sum_elements(log1m(real_parts))
    else:
        imaginary_parts = rho * _make_data(term, "imaginary_parts", eigenvalues.imag, "their imaginary parts")
        log_jacobian = 0.5 * sum_elements(log(square(1 - real_parts) + square(imaginary_parts)))

    def build_likelihood(independent: IndependentResponse) -> JointLikelihood:
        sigma, y = independent.sigma, independent.response.observed
        mu = broadcast_like(independent.mu, y)
        if sigma.shape:
            raise term.call.build_error("sar() needs one sigma for all rows. Remove the formula for sigma.")
        spatial_lag = matmul(weights, y) - (_multiply_mean(weights, independent) if sar_type == "error" else 0)
        whitened = (y - independent.mu - rho * spatial_lag) / sigma
        diagonal = _make_data(term, "matrix_diagonal", np.diagonal(matrix), "diagonal of the weight matrix")
        squared_column_norms = _make_data(
            term, "column_sum_squares", np.square(matrix).sum(axis=0), "of the weight matrix"
        )
        residuals = WhitenedResiduals(
            _solve_sar(mu, rho, weights) if sar_type == "lag" else mu,
            whitened,
            sum_log_sigma(independent) - log_jacobian,
            (whitened - rho * matmul(transpose(weights), whitened)) / sigma,
            (1 - 2 * rho * diagonal + square(rho) * squared_column_norms) / square(sigma),
            lambda noise: _solve_sar(sigma * noise, rho, weights),
        )
        return build_joint_likelihood(independent, residuals)

    return build_likelihood


def _read_matrix(term: ResidualTerm) -> Array:
    """Return the matrix `M` of `term`, with its rows and columns matched to the training rows."""
    frame, node = term.model_builder.frame, term.arguments["M"]
    return get_data2_matrix(frame, node).get_submatrix(
        match_matrix_rows(frame, node, split_grouping_columns(term.arguments.get("gr")))
    )


def _make_data(term: ResidualTerm, name: str, value: Array | float, comment: str) -> Data:
    """Create the data `name` of `term`. Every axis of `value` has an entry per training row."""
    values = np.asarray(value, dtype=float)
    shape = (term.model_builder.row_count,) * values.ndim
    return Data(term.predictor_builder.format_name(name), values, shape=shape, comment=comment, section=term.section)


def _multiply_mean(matrix: Expr, independent: IndependentResponse) -> Expr:
    """Return `matrix` times the mean of `independent`.

    The product is distributed over the terms, so that its products with constant covariates can be precomputed.
    """
    predictor, y = independent.response.predictors.get("mu"), independent.response.observed
    if predictor is None or predictor.symbol is not independent.mu:
        return matmul(matrix, broadcast_like(independent.mu, y))
    population_terms = [
        term
        for term in predictor.terms
        if isinstance(term, PopulationTerm) and not term.covariate.depends_on_parameters
    ]
    other_exprs = [term.expr for term in predictor.terms if term not in population_terms]
    products = (
        PopulationTerm(matmul(matrix, broadcast_like(term.covariate, y)), term.coefficient).expr
        for term in population_terms
    )
    return sum(products, start=matmul(matrix, broadcast_like(sum_exprs(other_exprs), y)) if other_exprs else const(0))
