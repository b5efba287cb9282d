"""Weights for averaging models, from their pointwise predictive densities or their marginal likelihoods."""

import math
from collections.abc import Mapping
from numbers import Real

import numpy as np
import pandas as pd

from frmstan.comparison.compare import CRITERIA, UnscoredFit, score_fits, validate_same_data
from frmstan.comparison.elpd_result import ElpdResult
from frmstan.comparison.evidence.comparability import ObservedDataSignature
from frmstan.comparison.evidence.marginal_likelihood import estimate_marginal_likelihood
from frmstan.errors import FrmstanError
from frmstan.ir.expr import Array
from frmstan.stats.chunking import iterate_chunk_slices
from frmstan.validation import make_rng, validate_choice, validate_integer

LOO_WEIGHT_METHODS = ("stacking", "pseudobma")
WEIGHT_METHODS = (*LOO_WEIGHT_METHODS, *CRITERIA, "bma")
DEFAULT_REPLICATE_COUNT = 1000


def compute_model_weights(
    fits: Mapping[str, ElpdResult | UnscoredFit],
    method: object,
    criterion: str | None = None,
    seed: object = None,
    replicate_count: int | None = DEFAULT_REPLICATE_COUNT,
    alpha: float = 1,
) -> pd.Series[float]:
    """Return the weight of each of `fits` by `method`, one of `WEIGHT_METHODS`. `criterion` scores unscored fits.

    "pseudobma" averages over `replicate_count` Bayesian bootstrap replicates with the Dirichlet parameter `alpha`, or
    uses no bootstrap if the count is None.
    """
    method, rng = validate_choice("weights", method, WEIGHT_METHODS), make_rng(seed)
    if method not in LOO_WEIGHT_METHODS and criterion not in (None, method):
        raise FrmstanError(f"weights={method!r} cannot be combined with criterion={criterion!r}. Omit criterion.")
    if replicate_count is not None:
        validate_integer("BB_n", replicate_count, 1)
    if not isinstance(alpha, Real) or not 0 < float(alpha) < math.inf:
        raise FrmstanError(f"alpha must be a positive number, such as 1, not {alpha!r}.")
    if method == "bma":
        return pd.Series(_normalize_exp(_estimate_log_marginal_likelihoods(fits, rng)), list(fits), name="weight")
    results = score_fits(fits, method if method in CRITERIA else criterion, rng)
    elpd = np.column_stack([results[name].pointwise.iloc[:, 0] for name in fits])
    if np.isnan(elpd).any() or not np.isfinite(elpd).all(axis=0).any():
        raise FrmstanError("The elpd of every fit is -inf, or one is NaN, so there are no weights. Check .pointwise.")
    if method == "stacking":
        weights = _compute_stacking_weights(elpd)
    elif method == "pseudobma" and replicate_count is not None:
        weights = _compute_bootstrap_weights(elpd, replicate_count, float(alpha), rng)
    else:
        weights = _normalize_exp(elpd.sum(axis=0))
    return pd.Series(weights, list(fits), name="weight")


def _normalize_exp(log_weights: Array) -> Array:
    """Return the softmax of `log_weights` over the last axis."""
    return np.exp(log_weights - np.logaddexp.reduce(log_weights, axis=-1, keepdims=True))


def _compute_stacking_weights(elpd: Array) -> Array:
    """Return the weights that maximize the log score of the mixture, from `elpd` as rows by models."""
    from scipy.optimize import minimize

    densities, fit_count = np.exp(elpd - elpd.max(axis=1, keepdims=True)), elpd.shape[1]

    def compute_loss(weights: Array) -> tuple[float, Array]:
        """Return the loss and its gradient. The sum of `weights` is a penalty that makes the optimum sum to 1."""
        mixture_density = densities @ weights
        return weights.sum() - np.log(mixture_density).mean(), 1 - (1 / mixture_density) @ densities / len(densities)

    tolerances = {"ftol": 1e-15, "gtol": 1e-10}
    optimum = minimize(
        compute_loss,
        np.full(fit_count, 1 / fit_count),
        jac=True,
        bounds=[(1e-12, None)] * fit_count,
        options=tolerances,
    ).x
    return np.asarray((optimum / optimum.sum()).round(10))


def _compute_bootstrap_weights(elpd: Array, replicate_count: int, alpha: float, rng: np.random.Generator) -> Array:
    """Return the mean pseudo-BMA weights over `replicate_count` Dirichlet(`alpha`) reweightings of the `elpd` rows."""
    row_count, total = len(elpd), np.zeros(elpd.shape[1])
    for chunk in iterate_chunk_slices(replicate_count, row_count):
        row_weights = rng.dirichlet(np.full(row_count, alpha), chunk.stop - chunk.start)
        total += _normalize_exp(row_count * (row_weights @ elpd)).sum(axis=0)
    return total / replicate_count


def _estimate_log_marginal_likelihoods(fits: Mapping[str, ElpdResult | UnscoredFit], rng: np.random.Generator) -> Array:
    """Return the log marginal likelihood of each of `fits`, which must have draws for the same data."""
    draws_by_name = {name: fit.draws for name, fit in fits.items() if isinstance(fit, UnscoredFit)}
    if len(draws_by_name) < len(fits):
        raise FrmstanError('weights="bma" needs posteriors, not results of loo, waic or kfold. Pass the fits.')
    validate_same_data({name: ObservedDataSignature.from_model(draws.model) for name, draws in draws_by_name.items()})
    results = (estimate_marginal_likelihood(draws, int(rng.integers(2**31))) for draws in draws_by_name.values())
    return np.array([result.estimate for result in results])
