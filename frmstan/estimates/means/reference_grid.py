"""The reference grid of marginal means: every combination of the factors' levels, with covariates at their means."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from frmstan.binding.submodel import Submodel
from frmstan.data.columns import Factor, as_factor
from frmstan.data.dates import Dates
from frmstan.data.dtypes import format_level
from frmstan.errors import FrmstanError, format_names, format_suggestion
from frmstan.formula.syntax import Name, Node, find_variable_names
from frmstan.ir.expr import Array, Expr
from frmstan.ir.traversal import has_any_node
from frmstan.prediction.context import PredictionContext
from frmstan.prediction.effects.grids import parse_predictor_values
from frmstan.prediction.effects.predictors import PredictorInfo
from frmstan.prediction.new_levels import find_excluded_group_terms, get_group_effect_terms
from frmstan.terms.special.measurement_error import MeasurementErrorSpec
from frmstan.terms.term_kind import find_calls

_MAX_GRID_ROWS = 1_000_000
_MEAN_ADDITIONS = ("trials", "rate", "trunc", "thres", "vint", "vreal")  # those that the expected response may read


class ReferenceGrid:
    """The grid for `exprs`, which has one expression for each response of `context`.

    `levels` maps each variable to its values, from `at` or by emmeans's rules. The first variable varies fastest. The
    variables include those of the group terms in `re_formula` and, if `is_mean`, of addition terms such as `trials()`.
    """

    def __init__(
        self, context: PredictionContext, exprs: Sequence[Expr], at: object, re_formula: object, is_mean: bool
    ) -> None:
        self._model, self._frame = context.model, context.submodels[0].frame
        excluded_terms = find_excluded_group_terms(self._model.ir, self._frame, re_formula)
        groups = {term.block.group for term in get_group_effect_terms(self._model.ir) if term not in excluded_terms}
        submodels = [
            submodel if is_mean else _keep_required_predictors(submodel, expr)
            for submodel, expr in zip(context.submodels, exprs, strict=True)
        ]
        self.formulas = [builder.formula_terms for submodel in submodels for builder in submodel.predictor_builders]
        self.info_by_name: dict[str, PredictorInfo] = {}
        self._grouping_names: set[str] = set()
        for submodel in submodels:
            self._add_variables(PredictorInfo(submodel), groups, is_mean)
        if at is not None and not isinstance(at, Mapping):
            raise FrmstanError("at must be a dict from predictors to their values, such as {'dose': [0, 10]}.")
        at = at or {}
        self.validate_names("at", list(at))
        self.factor_names = [name for name in self.info_by_name if self._is_factor(name)]
        self.levels = {
            name: self._parse_levels(name, at[name]) if name in at else self._get_default_levels(name)
            for name in self.info_by_name
        }
        # The variables that divide the observations into cells.
        self._cell_names = [
            name for name in self.levels if name in self.factor_names or (name not in at and len(self.levels[name]) > 1)
        ]
        shape = [len(levels) for levels in self.levels.values()]
        self.row_count = math.prod(shape)
        if self.row_count > _MAX_GRID_ROWS:
            raise FrmstanError(
                f"The reference grid would have {self.row_count:,} rows, but the maximum is {_MAX_GRID_ROWS:,}. Select "
                "fewer levels with at=, or use avg_predictions()."
            )
        rows = np.arange(self.row_count)
        self.codes = {name: rows // math.prod(shape[:axis]) % shape[axis] for axis, name in enumerate(self.levels)}

    def validate_names(self, argument: str, names: Sequence[object]) -> None:
        """Raise an error that names `argument` if one of `names` is not a variable of the grid."""
        for name in (name for name in names if name not in self.info_by_name):
            advice = (
                "For a grouping factor, set re_formula=None. For another parameter's predictor, set dpar, nlpar, resp "
                'or scale="epred".'
                if name in self._frame.data.columns
                else format_suggestion(str(name), self.info_by_name)
            )
            raise FrmstanError(f"{argument} names '{name}', which is not a variable of the reference grid. {advice}")

    def combine_codes(self, names: Sequence[str]) -> Array:
        """Number each row by its levels of the variables `names`, of which the first varies fastest."""
        codes = np.zeros(self.row_count, dtype=int)
        for name in reversed(names):
            codes = codes * len(self.levels[name]) + self.codes[name]
        return codes

    @cached_property
    def counts(self) -> Array:
        """The number of observations with each row's levels of the factors and of the two-valued covariates."""
        frame = self._frame
        cell_codes, is_in_grid = np.zeros(frame.row_count, dtype=int), np.ones(frame.row_count, dtype=bool)
        for name in reversed(self._cell_names):
            factor = as_factor(frame.table.get_column(name))
            indices = {format_level(level): index for index, level in enumerate(self.levels[name])}
            codes = np.array([*(indices.get(level, -1) for level in factor.levels), -1])[
                factor.codes[frame.row_indices]
            ]
            cell_codes, is_in_grid = cell_codes * len(self.levels[name]) + codes, is_in_grid & (codes >= 0)
        return np.bincount(cell_codes[is_in_grid], minlength=self.row_count)[self.combine_codes(self._cell_names)]

    def build_columns(self, names: Sequence[str], rows: Array) -> dict[str, Any]:
        """Return the values of the variables `names` in `rows`. Those of a factor are categorical."""
        columns: dict[str, Any] = {}
        for name in names:
            levels, codes = pd.Series(self.levels[name]), self.codes[name][rows]
            if name in self.factor_names:
                categories: pd.Index[Any] = pd.Index(levels)
                columns[name] = pd.Categorical.from_codes(codes, categories)
            else:
                columns[name] = levels.array[codes]
        return columns

    def build_newdata(self, rows: Array) -> pd.DataFrame:
        """Return `rows` of the grid as new data, in which a covariate with measurement error has its true value."""
        columns = {name: pd.Series(levels).array[self.codes[name][rows]] for name, levels in self.levels.items()}
        error_columns = dict.fromkeys(self._find_error_columns(), 0.0)
        return pd.DataFrame(error_columns | columns or {"": 0}, pd.RangeIndex(len(rows)))

    def _add_variables(self, info: PredictorInfo, groups: set[str], is_mean: bool) -> None:
        """Add the columns of the predictors in `info`, the group terms of `groups` and, if `is_mean`, additions."""
        nodes: list[Node] = [*info.get_addition_calls(*_MEAN_ADDITIONS)] if is_mean else []
        for builder in info.submodel.predictor_builders:
            nodes += builder.formula_terms.offsets
            for term in (term for term in builder.formula_terms.group_terms if term.group_name in groups):
                effects = (*term.effects.population_terms, *term.effects.special_terms)
                nodes += [
                    *term.grouping,
                    *term.options.data_expressions,
                    *(node for nodes in effects for node in nodes),
                ]
                self._grouping_names.update(name for node in term.grouping for name in find_variable_names(node))
        names = [*info.get_predictor_names(), *(name for node in nodes for name in find_variable_names(node))]
        for name in (name for name in names if name in info.data.columns):
            self.info_by_name.setdefault(name, info)

    def _is_factor(self, name: str) -> bool:
        """Return whether the model uses only the distinct values of the column `name`, as in `factor(x)` or `mo(x)`."""
        info = self.info_by_name[name]
        nodes = (node for formula in self.formulas for term in formula.population_terms for node in term)
        columns = (self._frame.evaluate_column(node) for node in nodes if find_variable_names(node) == (name,))
        return (
            name in self._grouping_names
            or any(isinstance(column, Factor) and not column.is_logical for column in columns)
            or any(name in plot_spec.integer_columns for plot_spec in info.plot_specs)
            or (info.is_factor(name) and not isinstance(self._frame.table.get_column(name), Dates))
        )

    def _get_default_levels(self, name: str) -> list[Any]:
        """Return the levels of a factor `name`, both values of a two-valued covariate, or else its mean."""
        info = self.info_by_name[name]
        if name in self.factor_names:
            return info.get_levels(name)
        if name not in info.trials_columns and not info.is_factor(name):
            values = info.get_numeric_values(name)
            if ((values == values.min()) | (values == values.max())).all():
                return sorted(info.data[name].dropna().unique().tolist())
        return [info.get_reference_value(name)]

    def _parse_levels(self, name: str, values: object) -> list[Any]:
        """Return the user's `values` for the variable `name`, in their order. Those of a factor must be its levels."""
        info = self.info_by_name[name]
        value_list = list(parse_predictor_values(info, name, values, sort=False))
        if name not in self.factor_names or not (info.is_factor(name) or name in self._grouping_names):
            return value_list
        levels = {format_level(level): level for level in info.get_levels(name)}
        if unknown_values := [value for value in value_list if format_level(value) not in levels]:
            raise FrmstanError(
                f"at has {format_names(unknown_values)} for '{name}', whose levels are {format_names(levels)}."
            )
        return list(dict.fromkeys(levels[format_level(value)] for value in value_list))

    def _find_error_columns(self) -> list[str]:
        """Return the columns that define measurement errors in the grid, from `me(x, sd, gr)` and `x | mi(sd)`."""
        terms = (term for formula in self.formulas for term in formula.special_terms)
        calls = [call for term in terms for node in term for call in find_calls(node, "me")]
        specs = list(map(MeasurementErrorSpec.from_call, calls))
        nodes = [spec.sdx for spec in specs]
        for submodel in self._model.submodels.values():
            if self.levels.keys() & find_variable_names(submodel.formula.response):
                nodes += [node for call in PredictorInfo(submodel).get_addition_calls("mi") for node in call.children]
        names = [node.text for node in nodes if isinstance(node, Name) and node.text not in self.levels]
        if len(names) < len(nodes):
            raise FrmstanError(
                "Marginal means need each measurement error's sd as a column that is used for nothing else. "
                "Add such a column to the data, and name it in me() or mi()."
            )
        return names + [name for spec in specs if spec.gr for name in find_variable_names(spec.gr)]


def _keep_required_predictors(submodel: Submodel, expr: Expr) -> Submodel:
    """Return `submodel` with only the predictors that `expr` depends on."""
    builders = (
        builder
        for builder in submodel.predictor_builders
        if has_any_node(expr, {submodel.link_scale_predictors[builder.dpar.name]})
    )
    return replace(submodel, predictor_builders=tuple(builders))
