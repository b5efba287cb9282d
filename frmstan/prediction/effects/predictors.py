"""The role, type, reference value and plotting range of each data column, for computing effects."""

from collections.abc import Iterable
from itertools import chain, combinations
from typing import Any

import numpy as np
import pandas as pd

from frmstan.binding.submodel import Submodel
from frmstan.data.columns import Factor, TextFactor, as_factor
from frmstan.data.dates import Dates
from frmstan.data.natural_order import sort_in_natural_order
from frmstan.formula.syntax import Call, Name, Node, find_variable_names, walk_tree
from frmstan.ir.prediction_hooks import EffectPlotSpec, HasPlotSpec
from frmstan.stats.summaries import summarize_draws

_FACTOR_FUNCTIONS = ("C", "factor", "as.factor", "ordered", "as.ordered", "as.character", "interaction")
_INTEGER_ADDITIONS = ("trials", "thres", "vint")


class PredictorInfo:
    """The data columns of `submodel`, classified by how its formulas use them."""

    def __init__(self, submodel: Submodel) -> None:
        self.submodel, self.frame, self.data = submodel, submodel.frame, submodel.frame.data
        builders = submodel.predictor_builders
        predictor_terms = (term for builder in builders for term in builder.terms)
        self.plot_specs: list[EffectPlotSpec] = [
            term.plot_spec for term in predictor_terms if isinstance(term, HasPlotSpec)
        ]
        self._formulas = [builder.formula_terms for builder in builders]
        self._covariate_nodes = [node for builder in builders for node in builder.covariates]
        group_terms = [term for formula in self._formulas for term in formula.group_terms]
        self.grouping_columns = self._find_columns(node for term in group_terms for node in term.grouping)
        self.response_columns = self._find_columns([submodel.formula.response])
        group_effect_nodes = [
            node
            for group_term in group_terms
            for term in (*group_term.effects.population_terms, *group_term.effects.special_terms)
            for node in term
        ]
        offset_nodes = (node for formula in self._formulas for node in formula.offsets)
        group_option_nodes = (node for term in group_terms for node in term.options.data_expressions)
        covariates = {
            *self.get_predictor_names(),
            *self._find_columns([*group_effect_nodes, *offset_nodes, *group_option_nodes]),
        }
        self.grouping_only_columns = [name for name in self.grouping_columns if name not in covariates]
        self.trials_columns = self._find_columns(self.get_addition_calls("trials"))
        self.integer_columns = {
            *self._find_columns([*self.get_addition_calls(*_INTEGER_ADDITIONS), *submodel.integer_covariates]),
            *(name for plot_spec in self.plot_specs for name in plot_spec.integer_columns),
        }
        # A numeric predictor stays numeric if only group terms convert it to a factor: effects omit those by default.
        group_term_factors = self._find_argument_columns(group_effect_nodes, *_FACTOR_FUNCTIONS, "numFactor")
        group_term_factors -= set(self.get_predictor_names())
        population_nodes = [
            node
            for formula in self._formulas
            for term in (*formula.population_terms, *formula.special_terms)
            for node in term
        ]
        self._factor_columns = {
            *self.grouping_only_columns,
            *group_term_factors,
            *self._find_argument_columns(population_nodes, *_FACTOR_FUNCTIONS),
        }
        self._ordered_columns = self.integer_columns | self._find_argument_columns(
            population_nodes, "ordered", "as.ordered"
        )
        self._coordinate_columns = self._find_argument_columns(group_effect_nodes, "numFactor") & group_term_factors

    @property
    def column_names(self) -> list[str]:
        """All columns: the predictors, then the response, then those used only as grouping factors."""
        return sorted(
            self.data.columns, key=lambda name: (name in self.grouping_only_columns, name in self.response_columns)
        )

    def get_addition_calls(self, *functions: str) -> list[Call]:
        """Return the response's addition terms, such as `trials(n)`, that call one of `functions`."""
        return [call for call in self.submodel.formula.additions if call.function.removeprefix("resp_") in functions]

    def get_addition_columns(self, *functions: str) -> list[str]:
        """Return the columns that the response's addition terms `functions` read."""
        return self._find_columns(self.get_addition_calls(*functions))

    def get_default_effects(self) -> list[tuple[str, ...]]:
        """Return the columns of each term that has one or two, in any parameter's formula. Numeric ones come first."""
        covariates = self._find_columns(self._covariate_nodes)
        effects: list[tuple[str, ...]] = [*combinations(covariates, 1), *combinations(covariates, 2)]
        for formula in self._formulas:
            effects += [tuple(self._find_columns(term)) for term in formula.population_terms]
            effects += [
                effect
                for plot_spec in self.plot_specs
                if plot_spec.formula_term in formula.special_terms
                for effect in plot_spec.effect_columns
            ]
        distinct_effects: dict[frozenset[str], tuple[str, ...]] = {}
        for effect in effects:
            distinct_effects.setdefault(frozenset(effect), tuple(sorted(effect, key=self.is_factor)))
        return [effect for effect in distinct_effects.values() if 1 <= len(effect) <= 2]

    def get_predictor_names(self) -> list[str]:
        """Return the columns of the non-linear covariates, the population-level terms and the special terms."""
        terms = (term for formula in self._formulas for term in formula.population_terms)
        special_columns = (
            name for plot_spec in self.plot_specs for effect in plot_spec.effect_columns for name in effect
        )
        population_columns = self._find_columns([*self._covariate_nodes, *chain.from_iterable(terms)])
        return list(dict.fromkeys([*population_columns, *special_columns]))

    def is_factor(self, name: str) -> bool:
        """Return whether column `name` is a factor, a date, only a grouping factor, or converted as by `factor()`."""
        return name in self._factor_columns or isinstance(self.frame.table.get_column(name), Factor | Dates)

    def is_continuous(self, name: str) -> bool:
        """Return whether predictions are continuous in column `name`. Terms such as `cut(x)` and `x > 0` are not."""
        nodes = (node for formula in self._formulas for term in formula.population_terms for node in term)
        is_discretized = any(
            name in find_variable_names(node) and isinstance(self.frame.evaluate_column(node), Factor) for node in nodes
        )
        return not (is_discretized or name in self.integer_columns or self.is_factor(name))

    def get_levels(self, name: str) -> list[Any]:
        """Return the distinct training values of column `name`, in the model's level order and the data's type."""
        frame = self.frame
        row_codes = as_factor(frame.table.get_column(name)).codes[frame.row_indices]
        codes, first_rows = np.unique(row_codes, return_index=True)
        levels = self.data[name].iloc[first_rows[codes >= 0]].tolist()
        if (
            name in self._ordered_columns
            and isinstance(frame.table.get_column(name), TextFactor)
            and not frame.transform_state.is_first_revision
        ):
            return list(sort_in_natural_order(levels) or levels)
        return levels

    def get_numeric_values(self, name: str) -> Any:
        """Return the non-missing training values of column `name` as floats."""
        values = self.data[name].to_numpy(float, na_value=np.nan)
        return values[~np.isnan(values)]

    def get_reference_value(self, name: str) -> Any:
        """Return the value at which column `name` is held fixed by default, such as its mean or its first level."""
        if name in self.grouping_only_columns:
            return np.nan
        if name in self._coordinate_columns:
            return self.data[name].iloc[0]  # only the coordinates in the training data are valid levels
        if name not in self._factor_columns and isinstance(self.frame.table.get_column(name), Dates):
            return self.data[name].mean()
        if self.is_factor(name):
            return self.get_levels(name)[0]
        if name in self.trials_columns:
            return int(name not in self.response_columns)  # so that trials(wins + losses) is also 1
        values = self.get_numeric_values(name)
        return np.round(np.median(values)) if name in self.integer_columns else values.mean()

    def get_range_values(self, name: str, resolution: int) -> list[Any]:
        """Return values that span column `name`: its levels, its integers, or `resolution` evenly spaced numbers."""
        if self.is_factor(name):
            return self.get_levels(name)
        values = self.get_numeric_values(name)
        if name in self.integer_columns:
            return np.arange(values.min(), values.max() + 1).tolist()
        return np.linspace(values.min(), values.max(), resolution).tolist()

    def get_representative_values(self, name: str) -> list[Any]:
        """Return the levels of column `name`, or its mean and mean ± sd. An integer column uses median and MAD."""
        if self.is_factor(name):
            return self.get_levels(name)
        values, steps = self.get_numeric_values(name), np.array([-1, 0, 1])
        center, scale = summarize_draws(values, (), robust=name in self.integer_columns)
        points = center + steps * scale
        if name in self.integer_columns:
            points = np.clip(np.round(points), values.min(), values.max())
        return points.tolist()

    def build_column(self, name: str, values: Iterable[Any]) -> Any:
        """Return `values` as a series for column `name`. A factor's categories are in order of first appearance."""
        value_list = list(values)
        if not self.is_factor(name):
            return pd.Series(value_list)
        return pd.Series(pd.Categorical(value_list, pd.Series(value_list).dropna().unique()))

    def _find_argument_columns(self, nodes: Iterable[Node], *functions: str) -> set[str]:
        """Return the columns that `nodes` pass directly to any of `functions`."""
        calls = (
            call for node in nodes for call in walk_tree(node) if isinstance(call, Call) and call.function in functions
        )
        arguments = (argument for call in calls for argument in call.children if isinstance(argument, Name))
        return set(self._find_columns(arguments))

    def _find_columns(self, nodes: Iterable[Node]) -> list[str]:
        """Return the data columns that `nodes` refer to, in order of first appearance."""
        return list(
            dict.fromkeys(name for node in nodes for name in find_variable_names(node) if name in self.data.columns)
        )
