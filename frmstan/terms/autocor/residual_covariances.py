"""Covariances of the residuals within a series as linear operators: first-order ARMA and compound symmetry."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from frmstan.ir.expr import Expr, const
from frmstan.ir.functions.arrays import sum_elements, take, take_constant
from frmstan.ir.functions.elementwise import log, log1m, log1p, power, sqrt, square
from frmstan.terms.autocor import functions
from frmstan.terms.autocor.time_index import TimeIndex


@dataclass(frozen=True)
class ResidualCovariance:
    """A covariance C = L L' for a residual sd of 1, as operators on vectors in time order."""

    decorrelate: Callable[[Expr], Expr]  # multiplies by L^-1
    correlate: Callable[[Expr], Expr]  # multiplies by L
    cholesky_log_determinant: Expr  # log det L
    log_sds: Expr  # one for each row; their sum over a series is its part of log det L
    multiply_by_precision: Callable[[Expr], Expr]  # multiplies by C^-1
    precision_diagonal: Expr  # the diagonal of C^-1
    multiply_by_covariance: Callable[[Expr], Expr]  # multiplies by C


@dataclass(frozen=True)
class InnovationsAlgorithm:
    """The innovations algorithm for an ARMA(1, 1) series whose shocks have an sd of 1."""

    time_index: TimeIndex
    phi: Expr  # the autoregressive coefficient
    decay: Expr  # phi to the power of the number of time steps that are skipped before each row
    variance: Expr  # of each value given the earlier ones
    gain: Expr | None  # the weight of the previous innovation, if there is a moving average

    @classmethod
    def from_time_index(
        cls, time_index: TimeIndex, ar: Expr | None, ma: Expr | None, is_stationary: bool
    ) -> InnovationsAlgorithm:
        """Build the algorithm with the coefficients `ar` and `ma`, for series that may skip time steps.

        With `is_stationary` each series starts from the stationary distribution, and otherwise from 0.
        """
        define_symbol = time_index.term.define_symbol
        phi, theta, excess = _build_arma_coefficients(time_index, ar, ma)
        decay: Expr = time_index.make_data(
            "is_consecutive",
            lambda series: (series.skipped_steps == 0) * 1.0,
            comment="1 if no time step is skipped before the row",
        )
        if ar is not None:
            # The exponents are at least 1, because pow(phi, 0) has no derivative at phi = 0.
            exponents = time_index.make_data(
                "decay_exponent",
                lambda series: np.maximum(series.skipped_steps, 1.0),
                comment="skipped time steps, at least 1",
            )
            decay = define_symbol(
                "decay", decay + (1 - decay) * power(phi, exponents), "decay over the skipped time steps"
            )
        increments = excess * (1 - square(decay * time_index.has_previous if is_stationary else decay))
        coefficients = square(theta * decay * time_index.has_previous)
        if ma is None:
            return cls(time_index, phi, decay, define_symbol("variance", 1 + increments), None)
        variance = define_symbol(
            "variance", functions.arma_variances(increments, coefficients, time_index.doubling_count)
        )
        return cls(time_index, phi, decay, variance, theta * decay * time_index.lag_values(1 / variance, 1))

    def compute_innovations(self, values: Expr) -> Expr:
        """Return each of `values` minus its mean given the earlier ones."""
        filtered = values - self.phi * self.decay * self.time_index.lag_values(values, 1)
        return filtered if self.gain is None else self.time_index.solve_recurrence(filtered, -self.gain)


def _build_arma_coefficients(time_index: TimeIndex, ar: Expr | None, ma: Expr | None) -> tuple[Expr, Expr, Expr]:
    """Return the first elements of `ar` and `ma` (0 for None), and the stationary variance minus 1."""
    phi, theta = (const(0) if vector is None else take_constant(vector, 0) for vector in (ar, ma))
    excess = square(phi + theta) / (1 - square(phi))
    return phi, theta, time_index.term.define_symbol("excess", excess, "stationary variance minus 1")


def build_arma_covariance(
    time_index: TimeIndex, ar: Expr | None, ma: Expr | None, allows_skipped_steps: bool
) -> ResidualCovariance:
    """Build the stationary ARMA(1, 1) covariance with the coefficients `ar` and `ma`, by the innovations algorithm.

    Without `allows_skipped_steps`, the innovation variances have a closed form.
    """
    define_symbol = time_index.term.define_symbol
    phi, theta, excess = _build_arma_coefficients(time_index, ar, ma)
    if allows_skipped_steps:
        algorithm = InnovationsAlgorithm.from_time_index(time_index, ar, ma, is_stationary=True)
        log_determinant = 0.5 * sum_elements(log(algorithm.variance))
    elif ma is None:
        is_first = time_index.make_data(
            "is_first", lambda series: (series.positions == 0) * 1.0, comment="1 for the first row of a series"
        )
        algorithm = InnovationsAlgorithm(time_index, phi, const(1), 1 + excess * is_first, None)
        log_determinant = 0.5 * time_index.series_count * log1p(excess)
    else:
        theta_powers = define_symbol("ma_decay", power(square(theta), time_index.positions))
        closed_form_variance = define_symbol(
            "variance", 1 + excess * theta_powers / (1 + excess * (1 - theta_powers) / (1 - square(theta)))
        )
        closed_form_gain = theta * time_index.lag_values(1 / closed_form_variance, 1)
        algorithm = InnovationsAlgorithm(time_index, phi, const(1), closed_form_variance, closed_form_gain)
        log_determinant = 0.5 * sum_elements(log(closed_form_variance))
    variance = algorithm.variance
    decay = time_index.has_previous * algorithm.decay  # 0 at the start of each series
    gain = const(0) if algorithm.gain is None else algorithm.gain
    next_index = time_index.make_index_data(
        "next",
        lambda series: (series.positions + series.start_indices[series.series_index] + 1) % len(series.positions),
        comment="index of the next row",
    )

    def correlate(whitened: Expr) -> Expr:
        innovations = sqrt(variance) * whitened
        moving_average = innovations + gain * time_index.lag_values(innovations, 1)
        return moving_average if ar is None else time_index.solve_recurrence(moving_average, phi * decay)

    def solve_transposed_recurrence(values: Expr, coefficients: Expr) -> Expr:
        """Return x with x[n] = `values`[n] + `coefficients`[n + 1] x[n + 1]."""
        reverse = functions.reverse
        return reverse(time_index.solve_recurrence(reverse(values), reverse(take(coefficients, next_index))))

    def solve_transposed_ma(values: Expr, coefficients: Expr) -> Expr:
        return values if ma is None else solve_transposed_recurrence(values, coefficients)

    def multiply_by_precision(values: Expr) -> Expr:
        adjoint = solve_transposed_ma(algorithm.compute_innovations(values) / variance, -gain)
        return adjoint - phi * take(adjoint * decay, next_index)

    def multiply_by_covariance(values: Expr) -> Expr:
        adjoint = values if ar is None else solve_transposed_recurrence(values, phi * decay)
        return correlate(sqrt(variance) * (adjoint if ma is None else adjoint + take(gain * adjoint, next_index)))

    precision_from_later_rows = take(
        square(phi * decay + gain) * solve_transposed_ma(1 / variance, square(gain)), next_index
    )
    return ResidualCovariance(
        lambda values: algorithm.compute_innovations(values) / sqrt(variance),
        correlate,
        log_determinant,
        0.5 * log(variance),
        multiply_by_precision,
        1 / variance + precision_from_later_rows,
        multiply_by_covariance,
    )


def build_cosy_covariance(time_index: TimeIndex, rho: Expr) -> ResidualCovariance:
    """Build the compound-symmetric covariance C of the series of `time_index`, with the correlation `rho`.

    A series' mean and the deviations from it are the eigenspaces of C, so a power of C only rescales the two.
    """
    term, lengths = time_index.term, time_index.lengths
    mean_eigenvalue = term.define_symbol(
        "mean_eigenvalue", 1 + (lengths - 1) * rho, "eigenvalue along the mean of each series"
    )

    def multiply_by_power(exponent: float, values: Expr) -> Expr:
        deviation_scale, means = power(1 - rho, exponent), time_index.sum_by_series("sum", values) / lengths
        mean_adjustments = (power(mean_eigenvalue, exponent) - deviation_scale) * means
        return deviation_scale * values + take(mean_adjustments, time_index.series_index)

    deviation_count = time_index.row_count - time_index.series_count
    log_determinant = 0.5 * (sum_elements(log(mean_eigenvalue)) + deviation_count * log1m(rho))
    mean_log_sds = 0.5 * (log(mean_eigenvalue) + (lengths - 1) * log1m(rho)) / lengths
    precision_by_series = (lengths - 1) / lengths / (1 - rho) + 1 / (lengths * mean_eigenvalue)
    return ResidualCovariance(
        decorrelate=partial(multiply_by_power, -0.5),
        correlate=partial(multiply_by_power, 0.5),
        cholesky_log_determinant=log_determinant,
        log_sds=take(mean_log_sds, time_index.series_index),
        multiply_by_precision=partial(multiply_by_power, -1),
        precision_diagonal=take(precision_by_series, time_index.series_index),
        multiply_by_covariance=partial(multiply_by_power, 1),
    )
