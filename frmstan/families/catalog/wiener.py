"""The Wiener drift diffusion family, for two-choice reaction times.

Distances are in units of the boundary separation, and `time` in units of its square. `w` is the distance from the
starting point to the boundary that is reached.
"""

import math
from dataclasses import dataclass

import numpy as np

from frmstan.families.distributions.base import EvaluateCallback, UnivariateDistribution, clamp_positive
from frmstan.families.dpars import BIAS, BS, NDT, make_mu_dpar
from frmstan.families.family import Family
from frmstan.families.support import POSITIVE_NUMBERS
from frmstan.ir.constraints.bounds import POSITIVE, REAL
from frmstan.ir.evaluator import Evaluator
from frmstan.ir.expr import Array, Expr, Function, Symbol, const
from frmstan.ir.functions import elementwise as f
from frmstan.ir.functions.elementwise import LOG_SQRT_TWO_PI, exp, log, square
from frmstan.ir.notation import Notation, describe_call

_SERIES_SWITCH_TIME = 0.4  # here, five small-time terms and three large-time terms each give eleven digits
_MIN_ABS_DRIFT = 1e-3  # for random draws only; it changes a probability by about 1e-7


def _build_small_time_series(time: Expr, w: Expr) -> Expr:
    """Return the ratio of the two-boundary to the one-boundary first-passage density, for small `time`.

    This is the series of the method of images, for the distance `w`.
    """
    rate = -2 / time
    return sum(((1 + 2 * k / w) * exp(k * (k + w) * rate) for k in (-1, 1, -2, 2)), start=const(1))


def _build_single_boundary_lpdf(time: Expr, w: Expr) -> Expr:
    """Return the log density of the first-passage `time` to a single boundary at distance `w`, without drift."""
    return log(w) - LOG_SQRT_TWO_PI - 1.5 * log(time) - square(w) / 2 / time


def _build_large_time_lpdf(time: Expr, w: Expr) -> Expr:
    """Return the first-passage log density at a large `time` for the distance `w`, by its Fourier series."""
    first_exponent = -(math.pi**2) / 2 * time
    higher_terms = (k * f.sin(k * math.pi * w) * exp((k**2 - 1) * first_exponent) for k in (2, 3))
    return math.log(math.pi) + first_exponent + log(sum(higher_terms, start=f.sin(math.pi * w)))


def _build_first_passage_lpdf(time: Expr, w: Expr) -> Expr:
    """Return the log density of the first-passage `time` to the boundary at distance `w`, without drift.

    Each series is evaluated with `time` clamped to its side of `_SERIES_SWITCH_TIME`, so that no row needs a branch.
    """
    small_time, large_time = f.fmin(time, _SERIES_SWITCH_TIME), f.fmax(time, _SERIES_SWITCH_TIME)
    return (
        _build_single_boundary_lpdf(small_time, w)
        + log(_build_small_time_series(small_time, w))
        + _build_large_time_lpdf(large_time, w)
        - _build_large_time_lpdf(const(_SERIES_SWITCH_TIME), w)
    )


def _compute_upper_probability(drift: Array, start: Array) -> Array:
    """Return the probability of reaching the upper boundary first, given `drift` and the starting point `start`."""
    abs_drift = np.maximum(np.abs(drift), 1e-100)
    return np.exp(2 * np.minimum(drift, 0) * (1 - start)) * np.expm1(-2 * abs_drift * start) / np.expm1(-2 * abs_drift)


def _compute_mean_passage_time(drift: Array, start: Array) -> Array:
    """Return the mean first-passage time to either boundary, given `drift` and the starting point `start`."""
    small_drift_mean = start * (1 - start) * (1 + drift * (1 - 2 * start) / 3)
    return np.where(np.abs(drift) < 1e-5, small_drift_mean, (_compute_upper_probability(drift, start) - start) / drift)


_mean_passage_time = Function("wiener_mean", 2, _compute_mean_passage_time)


@dataclass(frozen=True)
class _Diffusion(UnivariateDistribution):
    """The joint distribution of the reaction time and the decision `dec`, which is 1 at the upper boundary."""

    mu: Expr
    bs: Expr
    ndt: Expr
    bias: Expr
    dec: Expr
    is_discrete = False
    support = POSITIVE

    def log_density(self, y: Expr) -> Expr:
        decision_time = clamp_positive(y - self.ndt)

        def build_boundary_lpdf(w: Expr, drift_to_boundary: Expr) -> Expr:
            drift_term = drift_to_boundary * (self.bs * w) - square(self.mu) * decision_time / 2
            return _build_first_passage_lpdf(decision_time * f.inv_square(self.bs), w) - 2 * log(self.bs) + drift_term

        return f.where(
            f.equal(self.dec, 1), build_boundary_lpdf(1 - self.bias, self.mu), build_boundary_lpdf(self.bias, -self.mu)
        )

    def mean(self) -> Expr:
        return self.ndt + square(self.bs) * _mean_passage_time(self.mu * self.bs, self.bias)

    def draw(self, evaluate: EvaluateCallback, rng: np.random.Generator) -> Array:
        return np.abs(self.draw_signed(evaluate, rng))

    def draw_signed(self, evaluate: EvaluateCallback, rng: np.random.Generator) -> Array:
        """Draw reaction times, negated where the lower boundary is reached.

        Rejection sampling proposes a first-passage time to a single boundary, and accepts it with the probability that
        the path has not crossed the other boundary.
        """
        drift, start = evaluate(self.mu * self.bs), evaluate(self.bias)
        is_upper = rng.random(drift.shape) < _compute_upper_probability(drift, start)
        w, speed = np.where(is_upper, 1 - start, start).ravel(), np.maximum(np.abs(drift), _MIN_ABS_DRIFT).ravel()
        time, distance = Symbol("time"), Symbol("w")
        acceptance_probability = exp(
            _build_first_passage_lpdf(time, distance) - _build_single_boundary_lpdf(time, distance)
        )
        times, pending = np.full(w.size, np.nan), np.flatnonzero(np.isfinite(speed) & (w > 0) & (w < 1))
        while pending.size:
            times[pending] = proposals = rng.wald(w[pending] / speed[pending], w[pending] ** 2)
            evaluator = Evaluator({time: proposals, distance: w[pending]})
            pending = pending[rng.random(pending.size) > evaluator(acceptance_probability)]
        reaction_times = evaluate(self.ndt) + evaluate(square(self.bs)) * times.reshape(is_upper.shape)
        return np.where(is_upper, 1, -1) * reaction_times

    def to_notation(self, y: Expr) -> Notation:
        labels = ("drift", "boundary separation", "non-decision time", "relative starting point", "upper boundary hit")
        arguments = zip(labels, (self.mu, self.bs, self.ndt, self.bias, self.dec), strict=True)
        return describe_call("wiener", arguments, "the joint density of the first-passage time and the boundary")


wiener = Family(
    "wiener",
    (make_mu_dpar("drift rate", REAL, "identity", "log", "softplus", "squareplus"), BS, NDT, BIAS),
    POSITIVE_NUMBERS,
    _Diffusion,
    mean_description="ndt + the mean time to either boundary",
    required_additions=("dec",),
    optional_additions=(),
)
