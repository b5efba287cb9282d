"""Graphical posterior predictive checks (`pp_check`): the plot types, their arguments and the figure layout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from frmstan.comparison.kaplan_meier_check import compute_kaplan_meier_groups
from frmstan.comparison.replicates import PredictiveReplicates
from frmstan.data.columns import Factor
from frmstan.draws.container import Draws
from frmstan.errors import FrmstanError, format_names, format_suggestion
from frmstan.ir.expr import Array
from frmstan.plots import ppc
from frmstan.plots.canvas import open_canvas
from frmstan.plots.figure import set_log_scale, wrap_label
from frmstan.plots.kaplan_meier import plot_kaplan_meier_overlay
from frmstan.plots.transform import format_transformed_name
from frmstan.prediction import quantities
from frmstan.prediction.arguments import PredictionOptions
from frmstan.prediction.context import PredictionContext
from frmstan.validation import validate_boolean, validate_choice

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_DRAW_PANELS = 35


@dataclass(frozen=True)
class _CheckType:
    """One value of the `type` argument of `pp_check`."""

    plot: Callable[[ppc.PredictiveCheck], None] | None  # None for the Kaplan-Meier overlay, which has its own layout
    argument_names: tuple[str, ...] = ()  # those of `x`, `stat`, `prob` and `prob_outer` that it accepts
    default_statistics: tuple[str, ...] = ()
    default_ndraws: int | None = None  # set only if it plots individual draws
    has_panel_per_draw: bool = False
    uses_loo: bool = False
    accepts_transform: bool = True
    log_axes: tuple[Literal["x", "y"], ...] = ()  # the axes that `log_scale` changes, if it accepts that


_INTERVAL_ARGUMENTS = ("x", "prob", "prob_outer")
_CHECK_TYPES = {
    "dens_overlay": _CheckType(ppc.plot_density_overlay, default_ndraws=10, log_axes=("x",)),
    "ecdf_overlay": _CheckType(ppc.plot_ecdf_overlay, default_ndraws=10, log_axes=("x",)),
    "km_overlay": _CheckType(None, default_ndraws=30, accepts_transform=False),
    "hist": _CheckType(ppc.plot_histograms, default_ndraws=8, has_panel_per_draw=True, log_axes=("x",)),
    "dens": _CheckType(ppc.plot_densities, default_ndraws=8, has_panel_per_draw=True, log_axes=("x",)),
    "boxplot": _CheckType(ppc.plot_boxplots, default_ndraws=10, log_axes=("y",)),
    "stat": _CheckType(ppc.plot_statistic, ("stat",), ("mean",), log_axes=("x",)),
    "stat_2d": _CheckType(ppc.plot_statistic_2d, ("stat",), ("mean", "sd")),
    "intervals": _CheckType(ppc.plot_intervals, _INTERVAL_ARGUMENTS, log_axes=("y",)),
    "ribbon": _CheckType(ppc.plot_ribbon, _INTERVAL_ARGUMENTS, log_axes=("y",)),
    "scatter_avg": _CheckType(ppc.plot_average_scatter, log_axes=("x", "y")),
    "error_scatter_avg": _CheckType(ppc.plot_average_error_scatter, ("x",)),
    "bars": _CheckType(ppc.plot_bars, ("prob",), accepts_transform=False),
    "rootogram": _CheckType(ppc.plot_rootogram, ("prob",), accepts_transform=False),
    "loo_intervals": _CheckType(ppc.plot_intervals, _INTERVAL_ARGUMENTS, uses_loo=True, log_axes=("y",)),
    "loo_pit_overlay": _CheckType(ppc.plot_loo_pit_overlay, uses_loo=True, accepts_transform=False),
    "loo_pit_qq": _CheckType(ppc.plot_loo_pit_qq, uses_loo=True, accepts_transform=False),
}
_TYPE_ALIASES = {"loo_pit": "loo_pit_overlay", "error_scatter_avg_vs_x": "error_scatter_avg"}
_STATISTICS: dict[str, Callable[[Array], Any]] = {
    "mean": partial(np.mean, axis=1),
    "median": partial(np.median, axis=1),
    "sd": partial(np.std, axis=1, ddof=1),
    "var": partial(np.var, axis=1, ddof=1),
    "min": partial(np.min, axis=1),
    "max": partial(np.max, axis=1),
    "zeros": lambda values: (values == 0).mean(axis=1),
}


def plot_predictive_check(
    draws: Draws,
    type: str,
    group: str | None,
    x: str | None,
    stat: Any,
    prob: float | None,
    prob_outer: float | None,
    newdata: object,
    re_formula: object,
    options: PredictionOptions,
    transform: object,
    log_scale: bool,
    ax: object,
) -> Figure:
    """Plot the check `type` of `draws`. The other parameters are those of the public `pp_check`."""
    check_type = _get_check_type(type, group)
    plot_arguments = {"x": x, "stat": stat, "prob": prob, "prob_outer": prob_outer}
    unsupported = [
        name for name, value in plot_arguments.items() if value is not None and name not in check_type.argument_names
    ]
    if transform is not None and not check_type.accepts_transform:
        unsupported.append("transform")
    if validate_boolean("log_scale", log_scale) and not check_type.log_axes:
        unsupported.append("log_scale")
    if check_type.uses_loo:
        prediction_arguments = {
            "newdata": newdata,
            "re_formula": re_formula,
            "ndraws": options.get("ndraws"),
            "draw_ids": options.get("draw_ids"),
        }
        unsupported += [name for name, value in prediction_arguments.items() if value is not None]
    if check_type.has_panel_per_draw and group is not None:
        unsupported.append("group")
    if unsupported:
        raise FrmstanError(f"The check '{type}' does not accept {format_names(unsupported)}. Omit that argument.")
    if check_type.default_ndraws and options.get("ndraws") is None and options.get("draw_ids") is None:
        options["ndraws"] = min(check_type.default_ndraws, draws.ndraws)
    context = PredictionContext(draws, newdata, re_formula, **options)
    for name in (group, x):
        if name is not None and name not in context.frame.table:
            suggestion = format_suggestion(str(name), context.frame.table.column_names)
            raise FrmstanError(
                f"The data has no column '{name}'. {suggestion} To use a column that is not in the model, pass newdata."
            )
    if check_type.plot is not ppc.plot_bars:
        quantities.reject_nominal_response(context, 'Every check except "bars"')
    if check_type.has_panel_per_draw and context.ndraws > _MAX_DRAW_PANELS:
        raise FrmstanError(f"The check '{type}' has one panel per draw. Set ndraws to at most {_MAX_DRAW_PANELS}.")
    replicates = PredictiveReplicates(context, draws.nchains, group, imputes_censored=check_type.plot is not None)
    if check_type.plot is None:
        column = None if group is None else context.frame.table.get_column(group)
        is_ordered = isinstance(column, Factor) and column.is_ordered
        return plot_kaplan_meier_overlay(compute_kaplan_meier_groups(replicates), context.response.name, is_ordered, ax)
    if transform is not None or log_scale:
        replicates.transform_values(transform, log_scale)
    check = ppc.PredictiveCheck(
        replicates,
        _build_observed_response(replicates, transform),
        [panel.row_indices for panel in replicates.panels],
        (),
        _parse_statistics(stat, check_type),
        x,
        *_read_x_values(context, x),
        prob,
        0.9 if prob_outer is None else prob_outer,
        check_type.uses_loo,
        log_scale,
        context.rng,
    )
    titles = [panel.title for panel in replicates.panels]
    return _build_figure(
        check_type, check, [""] * (1 + context.ndraws) if check_type.has_panel_per_draw else titles, ax
    )


def _build_figure(check_type: _CheckType, check: ppc.PredictiveCheck, titles: Sequence[str], ax: object) -> Figure:
    """Plot `check_type` of `check` in the user's `ax`, with a panel for each of `titles`, axis labels and a legend."""
    assert check_type.plot is not None
    has_panel_per_draw = check_type.has_panel_per_draw
    panel_size = (2.4, 1.7) if has_panel_per_draw else (3.2, 2.5) if len(titles) > 1 else (6.4, 4.2)
    with open_canvas(ax, len(titles), panel_size=panel_size, shares_axes=has_panel_per_draw) as canvas:
        check_type.plot(replace(check, axes=canvas.axes))
        handles: dict[str, Any] = {}
        for panel, title in zip(canvas.axes, titles, strict=True):
            handles |= {label: handle for handle, label in zip(*panel.get_legend_handles_labels(), strict=True)}
            if title:
                panel.set_title(wrap_label(title, 30), fontsize="medium")
            for axis_name in check_type.log_axes if check.log_scale else ():
                set_log_scale(panel, axis_name)
        canvas.merge_axis_labels()
        canvas.add_legend(handles, "outside upper center", 2)
    return canvas.figure


def _build_observed_response(replicates: PredictiveReplicates, transform: object) -> ppc.ObservedResponse:
    """Return the observed response of `replicates`, labeled with `transform`, and the properties of its family."""
    response, support = replicates.context.response, replicates.context.submodel.family.support
    return ppc.ObservedResponse(
        format_transformed_name(transform, response.name),
        replicates.observed,
        response.distribution.is_discrete,
        response.categories,
        support.is_ordinal,
        support.lower,
        support.upper,
    )


def _read_x_values(context: PredictionContext, x: str | None) -> tuple[Array, Sequence[str] | None]:
    """Return the column `x` of `context`, with its levels if it is a factor. Without `x`, return the row indices."""
    if x is None:
        return np.arange(context.row_count), None
    column = context.frame.table.get_column(x)
    if not isinstance(column, Factor):
        return column.values[context.frame.row_indices], None
    codes = column.codes[context.frame.row_indices]
    return np.where(codes < 0, np.nan, codes), column.levels


def _get_check_type(name: object, group: object) -> _CheckType:
    """Return the check type called `name`. The suffix "_grouped" is optional, and requires `group`."""
    base_name = name.removesuffix("_grouped") if isinstance(name, str) else ""
    check_type = _CHECK_TYPES[validate_choice("type", _TYPE_ALIASES.get(base_name, base_name) or name, _CHECK_TYPES)]
    if base_name != name and group is None:
        raise FrmstanError(f"The check '{name}' requires a grouping column. Pass its name as group=.")
    return check_type


def _parse_statistics(stat: Any, check_type: _CheckType) -> list[ppc.CheckStatistic]:
    """Return the test statistics in `stat`, or the defaults of `check_type` if `stat` is None."""
    statistics = check_type.default_statistics if stat is None else stat if isinstance(stat, list | tuple) else [stat]
    if len(statistics) != len(check_type.default_statistics):
        raise FrmstanError('stat must be one statistic for type="stat", and two for type="stat_2d".')
    return [_parse_statistic(statistic) for statistic in statistics]


def _parse_statistic(statistic: Any) -> ppc.CheckStatistic:
    """Convert `statistic`, a function or a key of `_STATISTICS`, to a labeled test statistic."""
    if callable(statistic):
        label = getattr(statistic, "__name__", "<lambda>").replace("<lambda>", "statistic")
        return ppc.CheckStatistic(label, partial(_apply_per_draw, statistic))
    label = "proportion of zeros" if statistic == "zeros" else statistic
    return ppc.CheckStatistic(label, _STATISTICS[validate_choice("stat", statistic, _STATISTICS)])


def _apply_per_draw(function: Callable[[Array], Any], values: Array) -> Array:
    """Apply the user's `function` to each draw of `values`, and validate that it returns a number."""
    results = np.array([function(draw) for draw in values])
    if results.ndim != 1 or results.dtype.kind not in "biuf":
        raise FrmstanError("The function passed as stat must return one number for an array of responses.")
    return results.astype(float)
