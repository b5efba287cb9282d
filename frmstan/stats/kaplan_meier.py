"""The Kaplan-Meier estimator, with weights and delayed entry."""

import numpy as np

from frmstan.ir.expr import Array


def estimate_kaplan_meier(times: Array, is_event: Array, entry_times: Array, weights: Array) -> tuple[Array, Array]:
    """Return the distinct `times` of the rows in the mask `is_event`, and the survival probability just after each.

    A row is at risk, with its value of `weights`, after its value of `entry_times` and up to its own time.
    """
    is_event = is_event & (weights > 0)
    event_times, event_codes = np.unique(times[is_event], return_inverse=True)

    def sum_weights_from(values: Array) -> Array:
        order = np.argsort(values)
        tail_sums = np.append(np.cumsum(weights[order][::-1])[::-1], 0)
        return tail_sums[np.searchsorted(values[order], event_times)]

    # A row whose time equals its entry time is at risk at that time.
    at_risk = sum_weights_from(times) - sum_weights_from(np.minimum(entry_times, np.nextafter(times, -np.inf)))
    return event_times, np.cumprod(np.maximum(1 - np.bincount(event_codes, weights[is_event]) / at_risk, 0))
