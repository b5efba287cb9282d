"""Prior sensitivity by power scaling, after Kallioinen, Paananen, Bürkner and Vehtari (2024)."""

import numpy as np
import pandas as pd
from arviz_stats.base.array import array_stats

from frmstan.draws.columns import NameSelection
from frmstan.draws.container import Draws
from frmstan.draws.tables import get_log_prior
from frmstan.ir.expr import Array
from frmstan.posterior.selection import select_columns
from frmstan.prediction.predict import compute_total_log_lik
from frmstan.stats.summaries import validate_interval_prob

_POWERS = (1 / 1.01, 1.01)


def compute_prior_sensitivity(draws: Draws, variable: NameSelection, regex: bool, threshold: float) -> pd.DataFrame:
    """Return the sensitivity of each `variable` in `draws` to the prior and to the likelihood, with a diagnosis.

    A sensitivity counts in the diagnosis if it is at least `threshold`.
    """
    threshold, indices = validate_interval_prob(threshold, "threshold"), select_columns(draws, variable, regex)
    is_prior_only = draws.model.specification.sample_prior == "only"
    log_densities = {
        "prior": get_log_prior(draws),
        "likelihood": np.zeros(draws.ndraws) if is_prior_only else compute_total_log_lik(draws),
    }
    columns = draws.columns.take(indices).T
    sensitivities = {
        component: [_compute_sensitivity(column, log_density) for column in columns]
        for component, log_density in log_densities.items()
    }
    table = pd.DataFrame(sensitivities, draws.columns.get_labels(indices))
    is_prior_sensitive, is_likelihood_sensitive = table["prior"] >= threshold, table["likelihood"] >= threshold
    conditions = [is_prior_sensitive & is_likelihood_sensitive, is_prior_sensitive]
    diagnoses = ["potential prior-data conflict", "potential strong prior / weak likelihood"]
    return table.assign(diagnosis=np.select(conditions, diagnoses, "-"))


def _compute_sensitivity(draws: Array, log_density: Array) -> float:
    """Return the slope of the cumulative Jensen-Shannon distance of `draws` as `log_density` is power-scaled.

    `_POWERS` are so close to 1 that the importance weights need no smoothing.
    """
    if not np.ptp(draws) or not np.ptp(log_density):
        return 0.0
    log_weights = [(power - 1) * log_density for power in _POWERS]
    lower_weights, upper_weights = (np.exp(values - values.max())[None] for values in log_weights)
    return float(array_stats.power_scale_sense(draws[None], lower_weights, upper_weights, *_POWERS))
