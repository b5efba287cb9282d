"""The toolchain self-check: a model with a closed-form log density and gradient, which each toolchain runs once.

Convergence diagnostics cannot show that the correct density was sampled: a faulty build may sample a standard normal
without any warning. The sampler's `lp__` and gradient are therefore compared with the closed forms at each draw.
"""

from collections.abc import Mapping

import numpy as np

from frmstan.engines.options import SamplerOptions
from frmstan.errors import FrmstanError
from frmstan.ir.expr import Array

# It covers only data, a prior, a constraint and a built-in density: each additional function slows C++ compilation.
SELF_CHECK_PROGRAM = """\
// frmstan's toolchain self-check
data {
  vector[4] y;
}
parameters {
  real mu;
  real<lower=0> sigma;
}
model {
  target += 0.25 * mu - 0.5 * sigma;
  target += normal_lpdf(y | mu, sigma);
}
"""
SELF_CHECK_DATA = {"y": np.array([2.3, 4.1, 3.4, 6.9])}
SELF_CHECK_OPTIONS = SamplerOptions(
    chains=1, draws=10, warmup=0, step_size=0.05, max_treedepth=4, seed=1, progress=False
)
_TOLERANCE = 1e-9


def unconstrain_draws(values: Mapping[str, Array]) -> Array:
    """Return the draws in `values` on the unconstrained scale, as rows of (mu, log(sigma))."""
    return np.column_stack([values["mu"][0], np.log(values["sigma"][0])])


def verify_density_and_gradient(
    toolchain_name: str, values: Mapping[str, Array], lp: Array, gradients: Array, remedy: str
) -> None:
    """Raise `FrmstanError` unless `lp` and `gradients` equal the closed forms at the draws in `values`.

    The message names `toolchain_name` and ends with `remedy`.
    """
    y, mu, sigma = SELF_CHECK_DATA["y"], values["mu"][0], values["sigma"][0]
    z = (y[:, None] - mu) / sigma
    sum_of_squares = (z**2).sum(axis=0)
    log_likelihood = -sum_of_squares / 2 - y.size * np.log(sigma * np.sqrt(2 * np.pi))
    log_density = log_likelihood + 0.25 * mu - 0.5 * sigma + np.log(sigma)
    gradient = np.column_stack([z.sum(axis=0) / sigma + 0.25, sum_of_squares - y.size - 0.5 * sigma + 1])

    for quantity, actual, expected in (("log density", lp[0], log_density), ("gradient", gradients, gradient)):
        is_mismatch = ~np.isclose(actual, expected, rtol=_TOLERANCE, atol=_TOLERANCE)
        if is_mismatch.any():
            raise FrmstanError(
                f"{toolchain_name} failed its self-check: for a reference model it computed a {quantity} of "
                f"{actual[is_mismatch][0]:.10g}, but the expected value is {expected[is_mismatch][0]:.10g}. "
                "It would sample the wrong posterior without any diagnostic warning, so discard all draws from it. "
                f"{remedy}"
            )
