"""brms's default prior for the length scale of a Gaussian process, tuned to the distances between its points."""

import numpy as np

from frmstan.data.columns import FloatArray
from frmstan.ir.constraints.bounds import POSITIVE
from frmstan.ir.expr import Data
from frmstan.priors.default_scales import PRIOR_CONSTANTS_SECTION
from frmstan.priors.distribution import parse_prior
from frmstan.priors.resolver import DefaultPrior

_TAIL_PROBABILITY = 0.01
_MIN_DISTANCE_RATIO = 0.01  # the minimum distance is raised to at least this fraction of the maximum
_SHAPE_BRACKET = (0.5, 1e8)


def tune_inverse_gamma(min_distance: float, max_distance: float) -> list[float]:
    """Return the shape and scale of the inverse gamma with 1% below `min_distance` and 1% above `max_distance`.

    Return an empty list if the two distances are too close for a solution.
    """
    from scipy.optimize import brentq
    from scipy.special import gammaincinv

    def compute_ratio_residual(shape: float) -> float:
        quantile_ratio = gammaincinv(shape, _TAIL_PROBABILITY) / gammaincinv(shape, 1 - _TAIL_PROBABILITY)
        return quantile_ratio - max(min_distance / max_distance, _MIN_DISTANCE_RATIO)

    if compute_ratio_residual(_SHAPE_BRACKET[1]) < 0:
        return []
    shape = brentq(compute_ratio_residual, *_SHAPE_BRACKET, xtol=1e-12)
    scale = float(max_distance * gammaincinv(shape, _TAIL_PROBABILITY))
    return [round(shape, 6), round(scale, 6) or scale]


def make_length_scale_prior(name: str, shape_and_scale: FloatArray | list[float]) -> DefaultPrior:
    """Return the inverse gamma prior of the length scale `name`, or a half-normal if `shape_and_scale` is empty."""
    if not len(shape_and_scale):
        return DefaultPrior(parse_prior("normal(0, 0.5)"), POSITIVE, is_coef_specific=True)
    arguments = zip(("shape", "scale"), shape_and_scale, strict=True)
    constants = {
        argument: Data(
            f"prior_{argument}_{name}",
            np.asarray(value),
            lower=0,
            comment=f"{argument} of the prior of {name}",
            section=PRIOR_CONSTANTS_SECTION,
        )
        for argument, value in arguments
    }
    return DefaultPrior(parse_prior("inv_gamma(shape, scale)", constants), POSITIVE, is_coef_specific=True)
