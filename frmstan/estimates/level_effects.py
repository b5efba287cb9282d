"""The estimated, pooled and observed effects that a forest plot or a caterpillar plot shows."""

from dataclasses import replace
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd

from frmstan.binding.bound_model import BoundModel
from frmstan.binding.response.response_spec import ResponseSpec
from frmstan.errors import FrmstanError
from frmstan.ir.expr import Array
from frmstan.ir.model import DerivedBlock, GroupBlock
from frmstan.plots.levels import LevelIntervals
from frmstan.plots.transform import apply_transform, format_transformed_name

_EXPONENTIALS = (np.exp, np.exp2)


def build_level_intervals(value_name: str, table: pd.DataFrame) -> LevelIntervals:
    """Return the panel `value_name` for `table`, which has the estimate, its error and two limits of each level."""
    levels = [str(level) for level in table.index]
    return LevelIntervals(value_name, levels, get_intervals(table), 0.0, None, np.empty((0, 3)), np.empty(0, dtype=int))


def get_intervals(table: pd.DataFrame) -> Array:
    """Return the estimate and the two limits in each row of the summary `table`."""
    return table.to_numpy(float)[:, [0, 2, 3]]


def add_observed_effects(
    panel: LevelIntervals, model: BoundModel, group: str, coef: str, prob: float
) -> LevelIntervals:
    """Return `panel` with the responses of `model` and their normal intervals of probability `prob` from `se()`.

    They are added only if they are on the scale of `coef`: it must be the intercept by `group` of an uncensored
    response with the identity link, and each row must belong to one level.
    """
    for name, submodel in model.submodels.items():
        spec = ResponseSpec.from_formula(submodel.formula, submodel.family)
        se_node = spec.get_addition_argument("se")
        if se_node is None or "cens" in spec.additions or submodel.family.link != "identity":
            continue
        if coef != (f"{name}_Intercept" if len(model.submodels) > 1 else "Intercept"):
            continue
        for block in (block for block in model.ir.all_blocks if block.group == group):
            assert isinstance(block, GroupBlock | DerivedBlock)
            if coef not in (coefficient.full_label for coefficient in block.coefficients):
                continue
            grouping = block.get_grouping(submodel.frame)
            y, se = submodel.frame.evaluate_nullable(spec.response), submodel.frame.evaluate_numeric(se_node)
            if len(row_levels := grouping.level_indices.ravel()) == len(y):
                level_indices = pd.Index(panel.levels).get_indexer(pd.Index(grouping.levels))[row_levels]
                margin, mask = NormalDist().inv_cdf((1 + prob) / 2) * se, np.isfinite(y) & (level_indices >= 0)
                observed = np.column_stack([y, y - margin, y + margin])
                return replace(panel, observed=observed[mask], observed_level_indices=level_indices[mask])
    return panel


def sort_levels(panel: LevelIntervals) -> LevelIntervals:
    """Return `panel` with its levels in descending order of their estimates."""
    order = np.argsort(-panel.intervals[:, 0], kind="stable")
    return replace(
        panel,
        levels=[panel.levels[index] for index in order],
        intervals=panel.intervals[order],
        observed_level_indices=np.argsort(order)[panel.observed_level_indices],
    )


def is_exponential(transform: object) -> bool:
    """Return whether `transform` is an exponential function, whose results belong on a logarithmic axis."""
    return any(transform is function for function in _EXPONENTIALS)


def transform_intervals(panel: LevelIntervals, transform: Any, log_scale: bool) -> LevelIntervals:
    """Return `panel` with the user's monotonic `transform`, if any, applied to every estimate and limit.

    Raise `FrmstanError` if a result is not finite, or is not positive although `log_scale` is true.
    """
    pooled = np.empty((0, 3)) if panel.pooled is None else panel.pooled[None]
    values = np.vstack([panel.intervals, panel.observed, pooled])
    results, null_value = values, panel.null_value
    if transform is not None:
        results, is_finite = apply_transform(transform, values), np.isfinite(values)
        if not np.isfinite(results[is_finite]).all():
            raise FrmstanError(
                f"transform is not finite for some values from {values[is_finite].min():.4g} to "
                f"{values[is_finite].max():.4g}. Omit it, or choose a function that is defined on that range."
            )
        steps = np.diff(results[is_finite][np.argsort(values[is_finite])])
        if (steps < 0).any():
            if (steps > 0).any():
                raise FrmstanError("transform must be monotonic, as np.exp is, because it is applied to the limits.")
            results = results[:, [0, 2, 1]]
        transformed_zero = float(apply_transform(transform, np.zeros(1))[0])
        null_value = transformed_zero if np.isfinite(transformed_zero) else None
    if log_scale and (results <= 0).any():
        raise FrmstanError("A log axis needs positive values. Pass log_scale=False, or a transform such as np.exp.")
    intervals, observed, pooled = np.split(results, np.cumsum([len(panel.intervals), len(panel.observed)]))
    return replace(
        panel,
        value_name=format_transformed_name(transform, panel.value_name),
        intervals=intervals,
        null_value=null_value,
        pooled=pooled[0] if len(pooled) else None,
        observed=observed,
    )
