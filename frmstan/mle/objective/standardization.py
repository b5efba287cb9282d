"""A parameterization of unstructured covariances that is invariant to the location and scale of the predictors.

With `(year | g)` the intercept and the slope correlate at -0.9999997, and the maximum lies on a narrow curved ridge.
The optimizer therefore works on the covariance of the effects of orthonormalized predictors, which is the same model.
"""

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from frmstan.ir.evaluator import evaluate_constant
from frmstan.ir.expr import Array, Expr, Parameter, get_concrete_shape, get_dim_size, is_call_to
from frmstan.ir.functions.arrays import scale_rows
from frmstan.ir.model import DerivedGroupEffectTerm, EffectBlock, GroupEffectTerm, ModelIR
from frmstan.ir.traversal import find_nodes, walk_nodes
from frmstan.mle.objective.transforms import ParameterTransform, normalized_cholesky

# The minimum norm of the component of a predictor that is orthogonal to the earlier ones, relative to its own norm.
_RANK_TOLERANCE = 1e-10
_ORTHOGONALITY_TOLERANCE = 1e-8


@dataclass(frozen=True, eq=False)
class StandardizedCovariance:
    """A covariance whose `effects` are `whitening_matrix` times the effects of the orthonormalized predictors."""

    effects: Expr
    symbols: tuple[Parameter, Parameter]  # the unconstrained symbols of the sds and of the correlations
    sd_columns: Array
    correlation_columns: Array
    whitening_matrix: Array
    is_logit: bool  # true for cs() with two coefficients, whose one correlation is on a logit scale

    @property
    def columns(self) -> Array:
        return np.concatenate([self.sd_columns, self.correlation_columns])

    def transform_points(self, points: Array, matrix: Array) -> Array:
        """Return `points` with the coordinates of this covariance `S` replaced by those of `matrix @ S @ matrix.T`."""
        assert normalized_cholesky.numpy is not None
        size, ratios = len(matrix), points[:, self.correlation_columns]
        correlation_factor = normalized_cholesky.numpy(np.sinh(ratios / 2) if self.is_logit else ratios, [size])
        factor = matrix @ (np.exp(points[:, self.sd_columns, None]) * correlation_factor)
        # QR keeps the precision that a Cholesky decomposition of the covariance would lose.
        upper = np.linalg.qr(factor.swapaxes(1, 2), mode="r")
        lower = upper.swapaxes(1, 2) * np.copysign(1, upper.diagonal(0, 1, 2))[:, None]
        sds, (rows, columns) = np.linalg.norm(lower, axis=2), np.tril_indices(size, -1)
        ratios = lower[:, rows, columns] / np.maximum(lower[:, rows, rows], 1e-17 * sds[:, rows])
        transformed = points.copy()
        transformed[:, self.sd_columns] = np.log(sds)
        transformed[:, self.correlation_columns] = 2 * np.arcsinh(ratios) if self.is_logit else ratios
        return transformed


def find_standardized_covariances(
    model: ModelIR,
    transforms: Mapping[Parameter, ParameterTransform],
    indices: Mapping[Parameter, Array],
    bounded_parameters: Container[Parameter],
) -> Iterator[StandardizedCovariance]:
    """Yield each covariance of `model` that has correlated predictors and is closed under linear maps of its effects.

    `transforms` and `indices` locate its parameters in `x`. A covariance with `bounded_parameters` is skipped.
    """
    for block in model.all_blocks:
        if len(block.coefficients) < 2 or (whitening := _compute_whitening(model, block)) is None:
            continue
        for node in walk_nodes(block.covariances.values()):
            if not is_call_to(node, scale_rows) or len(factor_parameters := find_nodes(Parameter, node.args[1])) != 1:
                continue
            sds, correlations, size = node.args[0], factor_parameters[0], len(whitening)
            if not isinstance(sds, Parameter) or sds in bounded_parameters or correlations in bounded_parameters:
                continue
            is_logit = size == 2 and not correlations.shape and transforms[correlations].link_name == "logit"
            if is_logit or get_concrete_shape(correlations) == (size, size):
                symbols = transforms[sds].unconstrained_symbol, transforms[correlations].unconstrained_symbol
                columns = indices[symbols[0]], indices[symbols[1]]
                yield StandardizedCovariance(block.effects, symbols, *columns, whitening, is_logit)


def _compute_whitening(model: ModelIR, block: EffectBlock) -> Array | None:
    """Return the matrix that orthonormalizes the predictors of `block` in `model`, or None if unneeded or singular."""
    whitening = np.eye(len(block.coefficients))
    for response in model.responses:
        for predictor in response.predictors.values():
            covariates = {
                term.coefficient_index: term.covariate if isinstance(term, GroupEffectTerm) else term.covariates[0]
                for term in predictor.terms
                if isinstance(term, GroupEffectTerm | DerivedGroupEffectTerm) and term.block is block
            }
            row_count, indices = get_dim_size(response.row_count), sorted(covariates)
            has_parameters = any(covariate.depends_on_parameters for covariate in covariates.values())
            if not 1 < len(indices) <= row_count or has_parameters:
                continue
            design = np.column_stack([np.broadcast_to(evaluate_constant(covariates[k]), row_count) for k in indices])
            upper = np.linalg.qr(design / np.sqrt(row_count), mode="r")
            norms = np.linalg.norm(upper, axis=0)
            is_orthogonal = (np.abs(np.triu(upper, 1)) <= _ORTHOGONALITY_TOLERANCE * norms).all()
            if not is_orthogonal and (np.abs(upper.diagonal()) > _RANK_TOLERANCE * norms).all():
                whitening[np.ix_(indices, indices)] = np.linalg.inv(upper * np.sign(upper.diagonal())[:, None])
    return whitening if np.triu(whitening, 1).any() else None
