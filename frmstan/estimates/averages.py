"""Average predictions, comparisons and slopes as tables of estimates."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from frmstan.errors import FrmstanError
from frmstan.estimates.estimates import Estimates, Inference, cross_labels, find_ordered_levels
from frmstan.estimates.table import EstimateTable, tabulate_estimates
from frmstan.ir.expr import Array
from frmstan.prediction.effects.averages import Estimand, PredictionAverager

_MAX_PAIRWISE_RESULTS = 200


def tabulate_averages(
    averager: PredictionAverager,
    compute_estimands: Callable[[PredictionAverager], Sequence[Estimand]],
    inference: Inference,
    value_name: str,
    null_value: float | None = None,
) -> EstimateTable:
    """Return the table of `compute_estimands` for `averager`, summarized by `inference`.

    `value_name` and `null_value` are as in `Estimates`. The option `pairwise` gives the differences between the
    scenarios within each subgroup or, if there is only one scenario, between the subgroups.
    """
    estimands = [
        Estimand(parts[0].labels, np.concatenate([part.draws for part in parts]))
        for parts in zip(*map(compute_estimands, averager.split_by_imputation()), strict=True)
    ]
    scenarios, subgroups = averager.scenarios, averager.subgroup_labels
    terms = {str(estimand.labels["term"]) for estimand in estimands if estimand.labels}
    averager.reject_simulated_differences({*terms, *(scenarios[0] if averager.is_pairwise else ())})
    compares_scenarios = len(scenarios) > 1
    categories = [{"category": name} for name in averager.get_category_names(estimands[0].draws, 4)] or [{}]
    blocks = [estimand.draws.reshape(len(estimand.draws), len(scenarios), len(subgroups), -1) for estimand in estimands]
    if averager.is_pairwise:
        first, second, pair_labels = _list_pairs(scenarios if compares_scenarios else subgroups)
        axis = 1 if compares_scenarios else 2
        blocks = [block.take(second, axis) - block.take(first, axis) for block in blocks]
        scenarios, subgroups = (pair_labels, subgroups) if compares_scenarios else (scenarios, pair_labels)
        value_name, null_value = "Difference", 0.0
    labels, names_by_axis = cross_labels(
        [pd.DataFrame(axis) for axis in ([estimand.labels for estimand in estimands], scenarios, subgroups, categories)]
    )
    variables = (names_by_axis[1] if compares_scenarios else names_by_axis[2]) or names_by_axis[0]
    estimates = Estimates(
        labels,
        np.hstack([block.reshape(len(block), -1) for block in blocks]),
        inference,
        value_name,
        tuple(variables),
        tuple(name for name in labels.columns if name not in variables),
        ordered_levels=find_ordered_levels(averager.predictor_info.submodel),
        null_value=null_value,
        comparison_error=averager.describe_simulated_differences(averager.scenarios[0] if compares_scenarios else ()),
    )
    return tabulate_estimates(estimates)


def _list_pairs(labels: Sequence[Mapping[str, object]]) -> tuple[Array, Array, list[dict[str, Any]]]:
    """Return the two indices into `labels` of each pair, and the label of the second minus the first."""
    if not 2 <= len(labels) <= _MAX_PAIRWISE_RESULTS:
        raise FrmstanError(
            f"pairwise=True needs from 2 to {_MAX_PAIRWISE_RESULTS} results to compare. Set by or at accordingly."
        )
    names = [", ".join(map(str, label.values())) for label in labels]
    names = [f"({name})" for name in names] if len(labels[0]) > 1 else names
    first, second = np.triu_indices(len(labels), 1)
    pair_labels = [{", ".join(labels[0]): f"{names[j]} - {names[i]}"} for i, j in zip(first, second, strict=True)]
    return first, second, pair_labels
