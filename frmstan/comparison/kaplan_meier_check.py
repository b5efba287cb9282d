"""The Kaplan-Meier curves of the observed and the simulated responses, for `pp_check("km_overlay")`."""

import numpy as np

from frmstan.binding.response.additions import read_censored_ranges, read_truncation_bound
from frmstan.binding.response.response_spec import ResponseSpec
from frmstan.comparison.replicates import PredictiveReplicates
from frmstan.errors import FrmstanError
from frmstan.families.catalog.cox import get_max_time
from frmstan.ir.expr import Array
from frmstan.plots.kaplan_meier import KaplanMeierGroup
from frmstan.prediction import quantities
from frmstan.stats.kaplan_meier import estimate_kaplan_meier


def compute_kaplan_meier_groups(replicates: PredictiveReplicates) -> list[KaplanMeierGroup]:
    """Return the curves of each panel of `replicates`, whose observed values must not be imputed.

    The simulated times have the entry times and weights of their rows, and are censored at the panel's last time.
    """
    context, times = replicates.context, replicates.observed.astype(float)
    spec = ResponseSpec.from_formula(context.submodel.formula, context.submodel.family)
    is_censored = quantities.get_censored_mask(context)
    if is_censored.any() and np.isfinite(read_censored_ranges(spec, context.frame)[1]).any():
        raise FrmstanError(
            "The Kaplan-Meier estimator does not apply to left-censored or interval-censored rows. "
            'Use type="ecdf_overlay", which imputes them.'
        )
    entry_times = read_truncation_bound(spec, "lb", context.frame)
    if context.response.distribution.is_discrete:
        entry_times = np.nextafter(entry_times, -np.inf)  # the bound itself is a possible time
    weight_node = spec.get_addition_argument("weights")
    weights = np.ones(len(times)) if weight_node is None else context.frame.evaluate_numeric(weight_node)
    last_event_time = np.nextafter(get_max_time(context.response.distribution), 0)

    def build_group(title: str, rows: Array, simulated: Array) -> KaplanMeierGroup:
        start, end = min(times[rows].min(), 0), min(times[rows].max(), last_event_time)
        row_data = entry_times[rows], weights[rows]
        return KaplanMeierGroup(
            title,
            estimate_kaplan_meier(times[rows], ~is_censored[rows] & (times[rows] <= end), *row_data),
            [estimate_kaplan_meier(values, values <= end, *row_data) for values in simulated],
            np.unique(times[rows][is_censored[rows] & (times[rows] <= end)]),
            (start, end),
        )

    simulations = replicates.reduce_each_draw(lambda values: values.astype(float))
    return [
        build_group(panel.title, panel.row_indices, simulated)
        for panel, simulated in zip(replicates.panels, simulations, strict=True)
    ]
