"""IR functions of a vector of concatenated time series. The NumPy implementations take a leading axis of draws."""

import numpy as np

from frmstan.ir.expr import Array, Function
from frmstan.ir.functions.arrays import get_first_arg_shape


def _copy_time_major(*arrays: Array) -> list[Array]:
    """Broadcast `arrays` and return transposed copies, in which the draws of each time are contiguous."""
    return [np.array(array.T, dtype=float, order="C") for array in np.broadcast_arrays(*arrays)]


def _solve_recurrence(inputs: Array, coefficients: Array, _doubling_count: Array) -> Array:
    """Return x with x[n] = `inputs`[n] + `coefficients`[n] x[n - 1]. Only the Stan version uses `_doubling_count`."""
    result, coefficients = _copy_time_major(inputs, coefficients)
    for n in range(1, len(result)):
        result[n] += coefficients[n] * result[n - 1]
    return result.T


def _group_by_position(positions: Array) -> list[Array]:
    """Return the indices at which `positions` is 0, 1, 2 and so on."""
    return np.split(np.argsort(positions, kind="stable"), np.cumsum(np.bincount(positions))[:-1])


def _invert_moving_average(residuals: Array, ma: Array, positions: Array) -> Array:
    """Return the errors whose moving average with the coefficients `ma` is `residuals`, within each series."""
    errors, _ = _copy_time_major(residuals, ma[:, :1])
    for position, indices in enumerate(_group_by_position(positions[0])):
        for lag in range(min(ma.shape[1], position)):
            errors[indices] -= ma[:, lag] * errors[indices - lag - 1]
    return errors.T


def _compute_arma_variances(increments: Array, coefficients: Array, _doubling_count: Array) -> Array:
    """Return the ARMA(1, 1) innovation variances v[n] = 1 + `increments`[n] + `coefficients`[n] (1 - 1 / v[n - 1])."""
    variances, coefficients = _copy_time_major(1 + increments, coefficients)
    for index in range(1, len(variances)):
        variances[index] += coefficients[index] * (1 - 1 / variances[index - 1])
    return variances.T


def run_arma_kalman_filter(
    residuals: Array,
    variances: Array,
    ar: Array,
    ma: Array,
    positions: Array,
    skipped_steps: Array,
    shocks: Array | None = None,
) -> tuple[Array, Array]:
    """Return the mean and variance of each of `residuals` given the earlier ones in its series, by a Kalman filter.

    `variances` are those of the innovations. A NaN residual is unobserved. With `shocks`, each residual is instead
    simulated as its mean plus its sd times its shock. All but `positions` and `skipped_steps` have a leading axis of
    draws.
    """
    order = max(ar.shape[1], ma.shape[1])
    ar, ma = (np.pad(weights.T, ((0, order - weights.shape[1]), (0, 0)))[:, None] for weights in (ar, ma))
    values, variances, _, _ = _copy_time_major(residuals if shocks is None else shocks, variances, ar[0].T, ma[0].T)
    impulse, series_index = ar + ma, np.cumsum(positions == 0) - 1
    noise_covariance = impulse[:, None] * impulse

    def apply_transition(state: Array) -> Array:
        """Multiply the first axis of `state` by the companion matrix of `ar`."""
        result = np.expand_dims(ar, tuple(range(1, state.ndim - 2))) * state[0]
        result[:-1] += state[1:]
        return result

    # The last two axes are series and draws.
    states = np.zeros((order, series_index[-1] + 1, values.shape[1]))
    covariances = np.zeros((order, *states.shape))
    means, forecast_variances = np.empty_like(values), np.empty_like(values)
    for indices in _group_by_position(positions):
        series, variance = series_index[indices], variances[indices]
        state, covariance = states[:, series], covariances[:, :, series]
        for step in range(skipped_steps[indices].max()):
            is_active = skipped_steps[indices] > step
            state[:, is_active] = apply_transition(state[:, is_active])
            propagated = apply_transition(apply_transition(covariance[:, :, is_active]).swapaxes(0, 1))
            covariance[:, :, is_active] = propagated + variance[is_active] * noise_covariance
        forecast_variance = covariance[0, 0] + variance
        means[indices], forecast_variances[indices] = state[0], forecast_variance
        errors = values[indices] - state[0] if shocks is None else values[indices] * np.sqrt(forecast_variance)
        gain = np.where(np.isnan(errors), 0, (apply_transition(covariance[0]) + variance * impulse) / forecast_variance)
        states[:, series] = apply_transition(state) + gain * np.nan_to_num(errors)
        propagated = apply_transition(apply_transition(covariance).swapaxes(0, 1))
        covariances[:, :, series] = propagated + variance * noise_covariance - forecast_variance * gain[:, None] * gain
    return means.T, forecast_variances.T


def _compute_arma_moments(residuals: Array, ar: Array, ma: Array, positions: Array, skipped_steps: Array) -> Array:
    """Return the conditional means and variances of `residuals` as two columns, for innovations with an sd of 1."""
    return np.stack(run_arma_kalman_filter(residuals, np.ones((1, 1)), ar, ma, positions[0], skipped_steps[0]), axis=2)


reverse = Function("reverse", 1, lambda values: values[:, ::-1], shape=get_first_arg_shape)
linear_recurrence = Function("linear_recurrence", 3, _solve_recurrence, shape=get_first_arg_shape)
invert_moving_average = Function("invert_moving_average", 3, _invert_moving_average, shape=get_first_arg_shape)
arma_variances = Function("arma_variances", 3, _compute_arma_variances, shape=get_first_arg_shape)
arma_moments = Function("arma_moments", 5, _compute_arma_moments, shape=lambda residuals, *_: (*residuals.shape, 2))
