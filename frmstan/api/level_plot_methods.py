"""The forest plot and the caterpillar plot of `Posterior` and `MLFit`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pandas as pd

from frmstan.api.model import Model
from frmstan.draws.columns import NameSelection
from frmstan.errors import FrmstanError, format_names
from frmstan.estimates import level_effects
from frmstan.ir.expr import Array
from frmstan.plots.levels import LevelIntervals, plot_level_intervals
from frmstan.stats.summaries import compute_interval_probs
from frmstan.validation import validate_boolean

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class LevelPlotMethods:
    """A base class of `Posterior` and `MLFit`, whose methods plot an interval for each level of a grouping factor."""

    model: Model

    def forest_plot(
        self,
        group: str,
        coef: str = "Intercept",
        ax: object = None,
        *,
        prob: float = 0.95,
        transform: Callable[[Array], Any] | None = None,
        log_scale: bool | None = None,
        sort: bool = True,
        observed: bool = True,
        annotate: bool | None = None,
    ) -> "Figure":
        """Plot the coefficient `coef` in each level of `group`, as in `coef()`, above its pooled value from `fixef()`.

        - `ax`: the matplotlib axes or empty subfigure to draw in.
        - `prob`: the probability of the intervals.
        - `transform`: a monotonic function of the estimates and limits, such as `np.exp` for odds ratios.
        - `log_scale`: whether the axis is logarithmic. By default it is for `transform=np.exp`.
        - `sort`: False keeps the order of the levels, instead of sorting them by estimate.
        - `observed`: False omits the observed effects and their intervals, which the intercept of a response with
          `se()` otherwise shows.
        - `annotate`: whether to print the values beside the plot. By default it does, unless `ax` is an axes.
        """
        if not isinstance(coef, str):
            raise FrmstanError(f"coef must be the name of one coefficient, not {coef!r}.")
        fit: Any = self
        probs = compute_interval_probs(prob)
        tables = _select_group(fit.coef, group, coef, probs)
        varying_names = _select_group(fit.ranef, group, None, ()).columns.unique(0)
        if coef not in varying_names and coef.partition("[")[0] not in varying_names:
            raise FrmstanError(
                f"'{coef}' does not vary by '{group}'. Set coef to one of {format_names(varying_names)}."
            )
        panel = level_effects.build_level_intervals(coef, pd.DataFrame(tables[coef]))
        if coef in (fixed_effects := fit.fixef(probs=probs)).index:
            panel = replace(panel, pooled=level_effects.get_intervals(fixed_effects.loc[[coef]])[0])
        if validate_boolean("observed", observed):
            panel = level_effects.add_observed_effects(panel, self.model.bound_model, group, coef, prob)
        annotate = None if annotate is None else validate_boolean("annotate", annotate)
        return _plot_panels([panel], group, prob, transform, log_scale, sort, annotate, ax)

    def caterpillar_plot(
        self,
        group: str,
        coef: NameSelection = None,
        ax: object = None,
        *,
        prob: float = 0.95,
        transform: Callable[[Array], Any] | None = None,
        log_scale: bool | None = None,
        sort: bool = True,
    ) -> "Figure":
        """Plot the random effect of each level of `group`, as in `ranef()`, in a panel for each of `coef`.

        `coef` defaults to all coefficients that vary by `group`. `ax` is an empty subfigure to draw in, or one
        matplotlib axes for each panel. See `forest_plot` for `prob`, `transform`, `log_scale` and `sort`.
        """
        fit: Any = self
        tables = _select_group(fit.ranef, group, coef, compute_interval_probs(prob))
        panels = [
            level_effects.build_level_intervals(f"{name} deviation", pd.DataFrame(tables[name]))
            for name in tables.columns.unique(0)
        ]
        return _plot_panels(panels, group, prob, transform, log_scale, sort, False, ax)


def _select_group(
    summarize: Callable[..., Any], group: object, coef: NameSelection, probs: Sequence[float]
) -> pd.DataFrame:
    """Return the table of `group` from `summarize`, a fit's `coef` or `ranef`, for `coef` and `probs`."""
    if not isinstance(group, str):
        raise FrmstanError(f"group must be the name of one grouping factor, not {group!r}.")
    tables = summarize(coef, group, probs=probs)
    if group not in tables:
        raise FrmstanError("coef must name at least one coefficient.")
    table: pd.DataFrame = tables[group]
    return table


def _plot_panels(
    panels: Sequence[LevelIntervals],
    group: str,
    prob: float,
    transform: object,
    log_scale: bool | None,
    sort: bool,
    annotate: bool | None,
    ax: object,
) -> "Figure":
    """Transform, sort and plot `panels`. The other parameters are those of `forest_plot`."""
    is_log = level_effects.is_exponential(transform) if log_scale is None else validate_boolean("log_scale", log_scale)
    panels = [level_effects.transform_intervals(panel, transform, is_log) for panel in panels]
    if validate_boolean("sort", sort):
        panels = [level_effects.sort_levels(panel) for panel in panels]
    return plot_level_intervals(panels, group, prob, is_log, annotate, ax)
