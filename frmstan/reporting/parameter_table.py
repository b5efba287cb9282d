"""The probability of direction and the ROPE of population-level coefficients, alone or with their estimates."""

import math
from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np
import pandas as pd

from frmstan.binding.submodel import Submodel
from frmstan.draws.columns import NameSelection
from frmstan.draws.container import Draws
from frmstan.draws.edits import DEFAULT_ROPE
from frmstan.estimates.estimates import Inference
from frmstan.estimates.indices import compute_direction_probabilities, tabulate_rope, validate_rope_range
from frmstan.ir.expr import Array
from frmstan.posterior.coefficients import select_names
from frmstan.posterior.report_table import ReportTable, build_report_table
from frmstan.reporting.coefficients import (
    Coefficient,
    build_coefficient_estimates,
    get_response_call,
    select_coefficients,
)
from frmstan.terms.term_kind import PredictorBuilder

# Kruschke's (2018) negligible effect is a tenth of a standard deviation, and 1% on the log scale of a response.
_NEGLIGIBLE_EFFECT, _NEGLIGIBLE_LOG_EFFECT = 0.1, 0.01
_LOGISTIC_SD = math.pi / math.sqrt(3)
_LINEAR_FAMILIES = ("gaussian", "student", "skew_normal")


class CoefficientIndices:
    """The indices of the coefficients `pars` of `draws`, under `inference`. Each table is indexed by "term"."""

    def __init__(self, draws: Draws, inference: Inference, pars: NameSelection) -> None:
        self._draws, self._coefficients = draws, select_coefficients(draws, pars)
        self._estimates = build_coefficient_estimates(draws, inference, self._coefficients)
        self._index = pd.Index(self._estimates.labels["term"])

    def tabulate_direction(self, null: object = 0) -> ReportTable:
        """Return the probability of direction of each coefficient, relative to `null`."""
        probabilities = compute_direction_probabilities(self._estimates, null)
        return build_report_table(pd.DataFrame({"pd": probabilities}, self._index))

    def tabulate_rope(self, bounds: object, ci: object) -> ReportTable:
        """Return the proportion of each central interval `ci` in `bounds`: a pair, pairs by name, or "default"."""
        if isinstance(bounds, Mapping) or (isinstance(bounds, str) and bounds == "default"):
            bounds_by_name = dict(bounds) if isinstance(bounds, Mapping) else {}
            select_names(list(bounds_by_name) or None, list(self._index), "range", "selected coefficient")
            limits = _get_default_bounds(self._draws, self._coefficients, bounds_by_name)
        else:
            limits = validate_rope_range(bounds)
        notes = ["Coefficients on arbitrary scales have no default ROPE. Pass range."] if np.isnan(limits).any() else []
        return build_report_table(tabulate_rope(self._estimates, limits, ci).set_axis(self._index), notes)

    def tabulate_parameters(self, bounds: object, ci: object) -> ReportTable:
        """Return each coefficient's summary and probability of direction, and its ROPE for `bounds` and `ci`."""
        summary = self._estimates.inference.summarize_estimates(self._estimates).set_axis(self._index)
        rope = self.tabulate_rope(bounds, ci)
        table = pd.concat([summary, self.tabulate_direction(), rope.drop(columns="CI")], axis=1)
        return build_report_table(table, rope._notes)


def _get_default_bounds(
    draws: Draws, coefficients: Sequence[Coefficient], bounds_by_name: Mapping[str, object]
) -> Array:
    """Return the user's `bounds_by_name` for each of `coefficients` in `draws`, or else its default ROPE."""
    compute_limit, rows = cache(_compute_default_limit), []
    for coefficient in coefficients:
        if coefficient.name in bounds_by_name:
            rows.append(validate_rope_range(bounds_by_name[coefficient.name]))
        elif coefficient.class_ == "bs":  # the linear part of a smooth has the scale of its basis
            rows.append(np.full(2, np.nan))
        else:
            draws.edit.validate_result(DEFAULT_ROPE)
            rows.append(np.array([-1, 1]) * compute_limit(coefficient.submodel, coefficient.predictor))
    return np.array(rows)


def _compute_default_limit(submodel: Submodel, predictor: PredictorBuilder) -> float:
    """Return the half-width of bayestestR's default ROPE for `predictor` of `submodel`, or NaN if it has no scale."""
    dpar, family, call = predictor.dpar, submodel.family, get_response_call(submodel)
    if dpar.name == "mu" and not predictor.is_nlpar:
        is_log_response = "lognormal" in family.name or (call is not None and call.function.startswith("log"))
        if (is_log_response and dpar.link == "identity") or (family.name in _LINEAR_FAMILIES and dpar.link == "log"):
            return _NEGLIGIBLE_LOG_EFFECT
    if dpar.link != "identity":
        return _NEGLIGIBLE_EFFECT * (_LOGISTIC_SD if dpar.link == "logit" else 1)
    is_mixture_mean = bool(family.components) and "lognormal" not in family.text and dpar.name.startswith("mu")
    if predictor.is_nlpar or not (dpar.name == "mu" or is_mixture_mean):
        return math.nan
    return _NEGLIGIBLE_EFFECT * float(np.nanstd(submodel.response.observed.value, ddof=1))
