"""Population-level coefficients, group effects and their sums: the tables of `fixef()`, `ranef()` and `coef()`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from frmstan.draws.columns import NameSelection, to_name_list
from frmstan.draws.container import Draws
from frmstan.errors import FrmstanError, format_names, format_suggestion
from frmstan.ir.expr import Array, get_concrete_shape
from frmstan.ir.model import ModelIR, Variable
from frmstan.posterior.formatting import NamedTables
from frmstan.posterior.sections import COEFFICIENTS_TITLE, format_row_names, get_section_title
from frmstan.stats.summaries import build_summary_table
from frmstan.validation import validate_boolean


@dataclass(frozen=True)
class SummaryOptions:
    """The `summary`, `robust` and `probs` arguments of a public method, and the summaries that they select."""

    summary: bool
    robust: bool
    probs: object

    def __post_init__(self) -> None:
        validate_boolean("summary", self.summary)
        validate_boolean("robust", self.robust)

    def summarize_draws(self, draws: Array, names: Sequence[str] | None) -> pd.DataFrame:
        """Return a row of statistics for each column of `draws`, indexed by `names`."""
        return build_summary_table(draws, None if names is None else list(names), self.probs, self.robust)

    def summarize_grid(self, draws_by_name: Mapping[str, Array], row_index: pd.Index) -> Any:
        """Return a table on `row_index` with (name, statistic) columns, from the draws-by-rows `draws_by_name`.

        Without `summary`, return an array of draws by rows by names instead.
        """
        if not self.summary:
            return np.stack(np.broadcast_arrays(*draws_by_name.values()), axis=2)
        tables = {}
        for name, draws in draws_by_name.items():
            table = self.summarize_draws(draws, None)
            statistics = np.broadcast_to(table, (len(row_index), table.shape[1]))
            tables[name] = pd.DataFrame(statistics, row_index, table.columns)
        return pd.concat(tables, axis=1)


@dataclass(frozen=True)
class GroupEffectDraws:
    """The draws of one coefficient's group effect, in every level of a grouping factor."""

    label_prefix: str  # "r_Subject__sigma"
    coefficient: str  # "Intercept"
    name: str  # "sigma_Intercept"
    draws: Array  # draws by levels


def get_level_counts(ir: ModelIR) -> dict[str, int]:
    """Return the number of levels of each grouping factor in `ir`."""
    return {variable.group: get_concrete_shape(variable.symbol)[0] for variable in _list_effect_variables(ir)}


def get_group_levels(ir: ModelIR, group: str) -> pd.Index:
    """Return the levels of `group` as written in the data if a block of `ir` records them, else as in the labels.

    The two differ because labels have dots in place of spaces.
    """
    level_count = get_level_counts(ir)[group]
    recorded_levels = [
        block.levels for block in ir.all_blocks if block.group == group and len(block.levels) == level_count
    ]
    if recorded_levels:
        return pd.Index(recorded_levels[0], name=group)
    variable = next(variable for variable in _list_effect_variables(ir) if variable.group == group)
    return pd.Index([parse_effect_label(label, group)[1] for label in variable.labels[:level_count]], name=group)


def iterate_group_effects(draws: Draws, group: str) -> Iterator[GroupEffectDraws]:
    """Yield the effects in `draws` of each coefficient that varies by `group`."""
    for variable in (variable for variable in _list_effect_variables(draws.model.ir) if variable.group == group):
        if variable not in draws.values:
            draws.edit.validate_result("ranef")
            raise FrmstanError("These draws have the group effects integrated out. Sample without laplace=True.")
        value = np.atleast_3d(draws.values[variable])
        for index, label in enumerate(variable.labels[:: value.shape[1]]):
            qualifier, _, coefficient = parse_effect_label(label, group)
            name = f"{qualifier.removeprefix('__')}_{coefficient}" if qualifier else coefficient
            yield GroupEffectDraws(f"r_{group}{qualifier}", coefficient, name, value[:, :, index])


def list_coefficient_variables(draws: Draws) -> list[Variable]:
    """Return the variables in `draws` that hold population-level coefficients."""
    ir = draws.model.ir
    return [item for item in ir.variables if item in draws.values and get_section_title(item, ir) == COEFFICIENTS_TITLE]


def get_population_draws(draws: Draws) -> pd.DataFrame:
    """Return a table of `draws` with a column for each population-level coefficient."""
    variables, columns = list_coefficient_variables(draws), draws.variable_columns
    names = [name for variable in variables for name in format_row_names(variable, COEFFICIENTS_TITLE)]
    return pd.DataFrame(columns.take(columns.get_variable_indices(variables)), draws.index, names, copy=False)


def get_ranef_draws(draws: Draws, group: str) -> dict[str, Array]:
    """Return a matrix of `draws` by levels for each coefficient that varies by `group`."""
    return {effect.name: effect.draws for effect in iterate_group_effects(draws, group)}


def compute_coef_draws(draws: Draws, group: str) -> dict[str, Array]:
    """Return each population-level coefficient plus its effects in `group`, as a matrix of `draws` by levels.

    A coefficient that does not vary by `group` has a single column.
    """
    draws.edit.validate_result("coef")
    ranef_draws, population_draws = get_ranef_draws(draws, group), get_population_draws(draws)
    coef_draws = dict(ranef_draws)
    for name, column in zip(population_draws.columns, population_draws.to_numpy().T[:, :, None], strict=True):
        base_name, bracket, _ = name.partition("[")
        shared_effects = ranef_draws.get(base_name, 0) if bracket else 0
        # In an ordinal model, raising the predictor is equivalent to lowering the thresholds.
        sign = -1 if bracket and base_name.endswith("Intercept") else 1
        coef_draws[name] = column + sign * (ranef_draws.get(name, 0) + shared_effects)
        if bracket and base_name not in population_draws:
            coef_draws.pop(base_name, None)
    return coef_draws


def fixef(draws: Draws, pars: NameSelection, options: SummaryOptions) -> pd.DataFrame:
    """Return the population-level coefficients `pars` of `draws`, summarized according to `options`."""
    table = get_population_draws(draws)
    table = table if pars is None else table[select_names(pars, list(table.columns), "pars", "coefficient")]
    return options.summarize_draws(table.to_numpy(), list(table.columns)) if options.summary else table


def summarize_by_level(
    draws: Draws, include_population: bool, pars: NameSelection, groups: NameSelection, options: SummaryOptions
) -> NamedTables:
    """Return a table of the `select_level_draws` of each of `groups`, summarized according to `options`."""
    return NamedTables(
        {
            group: options.summarize_grid(draws_by_name, get_group_levels(draws.model.ir, group))
            for group, draws_by_name in select_level_draws(draws, include_population, pars, groups).items()
        }
    )


def select_level_draws(
    draws: Draws, include_population: bool, pars: NameSelection, groups: NameSelection
) -> dict[str, dict[str, Array]]:
    """Return a matrix of `draws` by levels for each of the effects `pars` in each of `groups`.

    `include_population` adds the population-level coefficients, as `coef()` does.
    """
    ir = draws.model.ir
    if not get_level_counts(ir):
        raise FrmstanError("The model has no group-level effects. Use fixef() for its coefficients.")
    get_draws = compute_coef_draws if include_population else get_ranef_draws
    draws_by_group = {
        group: get_draws(draws, group)
        for group in select_names(groups, list(get_level_counts(ir)), "groups", "grouping factor")
    }
    if pars is not None:
        valid_names = [name for draws_by_name in draws_by_group.values() for name in draws_by_name]
        selected_names = select_names(pars, valid_names, "pars", "coefficient")
        draws_by_group = {
            group: {name: draws_by_name[name] for name in selected_names if name in draws_by_name}
            for group, draws_by_name in draws_by_group.items()
        }
    return {group: draws_by_name for group, draws_by_name in draws_by_group.items() if draws_by_name}


def select_names(names: NameSelection, valid_names: list[str], argument: str, kind: str) -> list[str]:
    """Return `names` as a list, or all `valid_names` if it is None. Raise `FrmstanError` for an unknown name.

    `argument` is the name of the user's argument and `kind` is what it selects, for the error messages.
    """
    selected_names = valid_names if names is None else to_name_list(names, argument)
    if unknown_names := [name for name in selected_names if name not in valid_names]:
        suggestion = format_suggestion(unknown_names[0], valid_names)
        raise FrmstanError(f"The model has no {kind} {format_names(unknown_names)}. {suggestion}")
    return selected_names


def _list_effect_variables(ir: ModelIR) -> list[Variable]:
    """Return the variables of `ir` that hold group effects."""
    return [variable for variable in ir.variables if variable.class_ == "r" and variable.group]


def parse_effect_label(label: str, group: str) -> tuple[str, str, str]:
    """Return the qualifier, level and coefficient of `label` in `group`: `__sigma`, `a`, `x` for `r_g__sigma[a,x]`."""
    qualifier, _, subscript = label.removeprefix(f"r_{group}").removesuffix("]").partition("[")
    level, _, coefficient = subscript.rpartition(",")
    return qualifier, level, coefficient
