"""Estimated marginal means and trends: weighted averages of predictions or slopes over a reference grid."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, TypedDict

import numpy as np
import pandas as pd

from frmstan.data.dtypes import format_level
from frmstan.draws.container import Draws
from frmstan.errors import FrmstanError, format_names
from frmstan.estimates.estimates import Estimates, Inference, cross_labels, find_ordered_levels
from frmstan.estimates.means.reference_grid import ReferenceGrid
from frmstan.estimates.means.target import PredictionTarget
from frmstan.estimates.means.weights import compute_weights, find_existing_rows, resolve_nesting
from frmstan.estimates.table import EstimateTable, tabulate_estimates
from frmstan.formula.parser import parse_expression
from frmstan.formula.syntax import Binary, Name, Node, Unary, find_variable_names, split_operands, walk_tree
from frmstan.ir.expr import Array
from frmstan.prediction.arguments import PredictionOptions
from frmstan.prediction.context import PredictionContext
from frmstan.prediction.effects.averages import sum_rows_by_group
from frmstan.prediction.effects.comparisons import bracket_values
from frmstan.terms.gp.exact import ExactGPTerm
from frmstan.validation import convert_to_list

_OUTPUT_ALIAS = "rep.meas"  # the name that R's emmeans gives to the axis of responses or categories


class MarginalMeanOptions(TypedDict, total=False):
    """The keyword arguments of `emmeans` and `emtrends`."""

    dpar: str | None
    nlpar: str | None
    resp: str | Sequence[str] | None
    re_formula: object
    nesting: Mapping[str, str | Sequence[str]] | None
    df: float | None
    ndraws: int | None
    draw_ids: object
    seed: int | np.random.Generator | None
    probs: Sequence[float]
    robust: bool
    hdi: float | None


def compute_marginal_means(
    draws: Draws,
    inference: Inference,
    specs: object,
    by: object,
    at: object,
    weights: object,
    scale: str,
    var: object,
    options: MarginalMeanOptions,
) -> EstimateTable:
    """Return the marginal means of `draws` or, unless `var` is None, their slopes, summarized by `inference`.

    The other arguments are those of the methods `emmeans` and `emtrends`.
    """
    re_formula = options.get("re_formula", "~0")
    context_options: Any = {name: value for name, value in options.items() if name in PredictionOptions.__annotations__}
    context_options["incl_autocor"] = False
    training_context = PredictionContext(draws, None, re_formula, **context_options)
    target = PredictionTarget(training_context, scale, options.get("dpar"), is_trend=var is not None)
    grid = ReferenceGrid(training_context, target.exprs, at, re_formula, target.is_mean)
    nesting = resolve_nesting(grid, options.get("nesting"))
    names, by_names = _parse_specs(specs, by, list(training_context.frame.data.columns))
    output_name = None
    if target.output_labels:
        output_names = [name for name in (target.output_name, _OUTPUT_ALIAS) if name not in grid.levels]
        if not (output_name := next((name for name in names if name in output_names), None)):
            output_name = output_names[0]
            names, by_names = [*names, output_name], [*by_names, output_name]
    grid.validate_names("specs or by", [name for name in names if name != output_name])
    nested_names = [name for name in names if name in nesting]
    names = list(dict.fromkeys([*nested_names, *(name for child in nested_names for name in nesting[child]), *names]))
    by_names = list(dict.fromkeys([*(name for child in by_names for name in nesting.get(child, ())), *by_names]))
    kept_names = [name for name in names if name != output_name]

    row_weights, cell_codes = compute_weights(grid, kept_names, weights, nesting), grid.combine_codes(kept_names)
    existing_rows = np.flatnonzero(find_existing_rows(grid, {name: nesting[name] for name in nested_names}))
    cells, first_indices = np.unique(cell_codes[existing_rows], return_index=True)
    rows = np.flatnonzero(row_weights)
    if not len(rows):
        raise FrmstanError('No observation has the levels in at, so every weight is zero. Use weights="equal".')
    newdata, group_codes = grid.build_newdata(rows), np.searchsorted(cells, cell_codes[rows])
    row_weights, has_rows = row_weights[rows], np.bincount(group_codes, minlength=len(cells)) > 0
    if var is not None:
        newdata, multipliers = _build_central_differences(grid, var, newdata)
        row_weights, group_codes = np.tile(row_weights, 2) * multipliers, np.tile(group_codes, 2)
    context = PredictionContext(draws, newdata, re_formula, **context_options)
    sums = [sum_rows_by_group(context, expr, group_codes, len(cells), row_weights) for expr in target.exprs]
    inference.validate_context(context)
    values = np.where(has_rows[:, None], np.dstack(sums), np.nan)

    labels = pd.DataFrame(grid.build_columns(kept_names, existing_rows[first_indices]), pd.RangeIndex(len(cells)))
    order = np.arange(len(cells))
    if output_name:
        output_labels = list(target.output_labels)
        outputs = pd.DataFrame({output_name: pd.Categorical(output_labels, output_labels)})
        labels, _ = cross_labels([labels, outputs])
        cell_rows, output_codes = np.divmod(np.arange(len(labels)), len(outputs))
        codes = {name: grid.codes[name][existing_rows[first_indices]][cell_rows] for name in kept_names}
        order = np.lexsort([codes.get(name, output_codes) for name in names])
    estimates = Estimates(
        labels[names].take(order) if names else pd.DataFrame({"1": ["overall"]}),
        values.reshape(len(values), -1)[:, order],
        inference,
        target.value_name if var is None else f"Slope of {target.value_name} in {var}",
        tuple(name for name in names if name not in by_names) if names else ("1",),
        tuple(by_names),
        target.link,
        target.is_link_scale,
        ordered_levels=find_ordered_levels(context.submodels[0], output_name or "category"),
        notes=(*_describe_grid(grid, names, nesting), *target.notes),
    )
    return tabulate_estimates(estimates)


def _parse_specs(specs: object, by: object, column_names: list[str]) -> tuple[list[str], list[str]]:
    """Return all variables of `specs` and `by`, and those of them that define groups. `column_names` need no quotes."""
    names: list[str] = []
    by_names: list[str] = []
    for argument, is_by in ((specs, False), (() if by is None else by, True)):
        for text in convert_to_list(argument):
            if not isinstance(text, str):
                raise FrmstanError(f"specs and by must be text, such as 'a', 'a * b' or 'a | b', not {text!r}.")
            node = Name(str(text)) if text in column_names else parse_expression(text)
            node = node.operand if isinstance(node, Unary) and node.op == "~" else node
            if isinstance(node, Binary) and node.op == "~":
                raise FrmstanError(f"specs has the left side '{node.left}'. Remove it, and call contrast() instead.")
            if any(isinstance(child, Unary | Binary) and child.op == "-" for child in walk_tree(node)):
                raise FrmstanError(f"specs cannot remove a variable, as '{text}' does. Put such a name in backticks.")
            for index, side in enumerate(split_operands(node, "|")):
                names += find_variable_names(side)
                by_names += find_variable_names(side) if index or is_by else ()
    return list(dict.fromkeys(names)), list(dict.fromkeys(by_names))


def _build_central_differences(grid: ReferenceGrid, var: object, data: pd.DataFrame) -> tuple[pd.DataFrame, Array]:
    """Return a copy of `data` with `var` lower, then one with it higher, and each row's multiplier in the slope.

    `var` is a covariate of `grid`, or an expression of one, such as "log(x)".
    """
    node: Node = Name(str(var)) if str(var) in grid.levels else parse_expression(str(var))
    names = find_variable_names(node)
    grid.validate_names("var", names)
    if len(names) != 1 or names[0] in grid.factor_names or not grid.info_by_name[names[0]].is_continuous(names[0]):
        raise FrmstanError(
            f"var must be one continuous predictor, or a function of one, not {var!r}. For a factor, use "
            "emmeans(...).contrast()."
        )
    name, info = names[0], grid.info_by_name[names[0]]
    terms = (term for builder in info.submodel.predictor_builders for term in builder.terms)
    if any(isinstance(term, ExactGPTerm) and name in chain(*term.plot_spec.effect_columns) for term in terms):
        raise FrmstanError(f"An exact gp() is simulated at each value of '{name}', so it has no slope. Set k in gp().")
    low, high = bracket_values(data[name].to_numpy(float), info.get_numeric_values(name))
    newdata = pd.concat([data, data], ignore_index=True).assign(**{name: np.concatenate([low, high])})
    low, high = np.split(info.frame.build_prediction_frame(newdata).evaluate_numeric(node), 2)
    return newdata, np.concatenate([1 / (low - high), 1 / (high - low)])


def _describe_grid(grid: ReferenceGrid, names: Sequence[str], nesting: Mapping[str, Sequence[str]]) -> list[str]:
    """Return notes on the variables of `grid` other than `names`, and on its `nesting`."""
    averaged_names = [name for name, levels in grid.levels.items() if len(levels) > 1 and name not in names]
    fixed_values = [
        f"{name} = {f'{levels[0]:.6g}' if isinstance(levels[0], float) else format_level(levels[0])}"
        for name, levels in grid.levels.items()
        if len(levels) == 1 and name not in names
    ]
    notes = [f"Averaged over the levels of {format_names(averaged_names, len(grid.levels))}."] if averaged_names else []
    notes += [f"Evaluated at {', '.join(fixed_values)}."] if fixed_values else []
    return notes + [f"'{name}' is nested in {format_names(parents)}." for name, parents in nesting.items()]
