"""Importance resampling and the Pareto k diagnostic for an approximation's draws."""

import numpy as np

from frmstan.engines.cmdstan.approximations import APPROXIMATION_ALGORITHMS
from frmstan.errors import emit_warning
from frmstan.ir.expr import Array
from frmstan.sampling.arguments import SampleRequest
from frmstan.sampling.nuts import SamplerResult
from frmstan.stats import psis


def resample_approximation(request: SampleRequest, result: SamplerResult, log_ratios: Array) -> SamplerResult:
    """Return `result` with the Pareto k of `log_ratios` in its provenance, and warn if that is too high.

    Pathfinder's paths are combined by Pareto-smoothed importance resampling, as in the original algorithm.
    """
    algorithm, options = APPROXIMATION_ALGORITHMS[request.algorithm], request.options
    (log_weights,), (pareto_k,) = psis.compute_log_weights(log_ratios[None])
    indices: Array | slice = slice(None)
    if algorithm.needs_resampling:
        rng = np.random.default_rng([options.seed or 0, 3])
        indices = rng.choice(len(log_ratios), options.chains * options.draws, p=np.exp(log_weights))
    if pareto_k > psis.compute_pareto_k_threshold(len(log_ratios)):
        emit_warning(
            f"The draws from {algorithm.display_name} are a poor match for this posterior (Pareto k is "
            f"{pareto_k:.2f}), so their means and intervals may be inaccurate. Omit algorithm to sample with NUTS."
        )
    values = {variable: value[indices] for variable, value in result.values.items()}
    stats = {name: value[:, indices] for name, value in result.stats.items()}
    return SamplerResult(values, stats, result.stan_code, result.provenance | {"pareto_k": float(pareto_k)})
