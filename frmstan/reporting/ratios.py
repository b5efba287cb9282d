"""Odds, rate, hazard and time ratios: the exponentials of those coefficients that are logs of ratios."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from frmstan.binding.response.additions import read_censoring_types
from frmstan.binding.submodel import Submodel
from frmstan.draws.columns import NameSelection
from frmstan.draws.container import Draws
from frmstan.errors import FrmstanError, format_names
from frmstan.estimates.estimates import Estimates, Inference
from frmstan.families.combinators.truncation import CENSORING_CODES
from frmstan.families.dpars import COUNT_MEAN
from frmstan.families.family import Family
from frmstan.formula.syntax import Name
from frmstan.ir.expr import Expr, const
from frmstan.reporting.coefficients import (
    Coefficient,
    build_coefficient_estimates,
    get_response_call,
    has_addition,
    select_coefficients,
)
from frmstan.terms.population import make_design_cache
from frmstan.terms.term_kind import PredictorBuilder

_LOG_BASES = {"log": math.e, "log2": 2, "log10": 10}
_LOG_LOCATION_FAMILIES = ("lognormal", "shifted_lognormal", "hurdle_lognormal")
_TIME_FAMILIES = ("exponential", "weibull", "frechet", "loglogistic")
_COMPONENT_PATTERN = re.compile("zero_|hurdle|truncated|shifted")
_NAMES_BY_MEANING = {
    ("probability of a success", "logit"): "odds ratio",
    ("probability of a success", "log"): "risk ratio",
    ("probability of a success", "cloglog"): "hazard ratio",
    ("log odds against the reference", "logit"): "odds ratio against the reference category",
    ("multiplier of the baseline hazard", "log"): "hazard ratio",
    (COUNT_MEAN.description, "log"): "rate ratio",
    ("mean", "log"): "mean ratio",
    ("mean", "logit"): "odds ratio of the mean",
    ("median", "log"): "median ratio",
}


class _Ratio(NamedTuple):
    """The ratio `name`, whose log is a coefficient times the scalar `multiplier`."""

    name: str
    multiplier: Expr = const(1)


# The predictor is subtracted from the thresholds, so it raises the category and lowers the hazard of stopping.
_ORDINAL_RATIOS = {
    ("cumulative", "logit"): _Ratio("odds ratio of a higher category"),
    ("sratio", "logit"): _Ratio("odds ratio of continuing"),
    ("cratio", "logit"): _Ratio("odds ratio of continuing"),
    ("acat", "logit"): _Ratio("odds ratio of the next category"),
    ("cumulative", "cloglog"): _Ratio("hazard ratio of stopping", const(-1)),
    ("sratio", "cloglog"): _Ratio("hazard ratio of stopping", const(-1)),
}


def estimate_ratios(draws: Draws, inference: Inference, pars: NameSelection, use_hazards: bool) -> Estimates:
    """Return the ratios for the coefficients `pars` of `draws` under `inference`.

    `use_hazards` converts time ratios to hazard ratios.
    """
    if origin := draws.model.ir.user_effects.likelihood_change:
        raise FrmstanError(f"The meaning of the coefficients is unknown, because of {origin}. Use fixef().")
    find_ratio, find_baseline_labels = cache(_find_ratio), cache(_find_baseline_labels)
    ratios: dict[Coefficient, _Ratio] = {}
    omitted_names: dict[str, list[str]] = {}  # by reason
    for item in select_coefficients(draws, pars):
        ratio = find_ratio(item.submodel, item.predictor, use_hazards)
        if item.class_ == "bs":
            ratio = "a smooth's coefficient is not an effect per unit"
        elif isinstance(ratio, _Ratio) and (
            re.fullmatch(re.escape(item.predictor.format_name("b", "Intercept")) + r"(\[.*\])?", item.label)
            or item.label in find_baseline_labels(item.submodel, item.predictor)
        ):
            ratio = "an intercept, a threshold or a cell mean is not a comparison"
        if isinstance(ratio, _Ratio):
            ratios[item] = ratio
        else:
            omitted_names.setdefault(ratio, []).append(item.name)
    notes = [f"{format_names(names)}: no ratio, because {reason}." for reason, names in omitted_names.items()]
    if not ratios or (notes and pars is not None):
        raise FrmstanError(f"{' '.join(notes)} Use fixef(), or compare predictions with avg_comparisons().")
    estimates = build_coefficient_estimates(draws, inference, list(ratios))
    values, evaluate = estimates.get_values(np.arange(len(ratios))), draws.create_evaluator()
    for index, ratio in enumerate(ratios.values()):
        values[:, index] *= evaluate(ratio.multiplier)
    names = [ratio.name for ratio in ratios.values()]
    return replace(
        estimates,
        labels=estimates.labels.assign(ratio=names),
        values=values,
        value_name=names[0].capitalize() if len(set(names)) == 1 else "Ratio",
        link="log",
        notes=(*notes, *_describe_conditions(list(ratios))),
    )


def _find_ratio(submodel: Submodel, predictor: PredictorBuilder, use_hazards: bool) -> _Ratio | str:
    """Return the ratio for the slopes of `predictor` in `submodel`, or the reason why there is none.

    `use_hazards` converts a time ratio to a hazard ratio.
    """
    dpar, family, name, suffix = predictor.dpar, submodel.family, predictor.dpar.name, ""
    if predictor.is_nlpar:
        return "the effect of a non-linear parameter depends on the formula"
    if family.components and (match := re.fullmatch(r"mu(\d+)", name)):
        family, name, suffix = family.components[int(match[1]) - 1], "mu", match[1]
    # The other parameters of the distribution, apart from the probability of a zero.
    shapes = {
        other.name: submodel.response.dpars[other.name + suffix]
        for other in family.dpars[1:]
        if other.name not in ("hu", "zi") and other.name + suffix in submodel.response.dpars
    }
    ratio = None
    if dpar.has_thresholds:
        ratio = _ORDINAL_RATIOS.get((family.name.removeprefix("hurdle_"), dpar.link))
        if ratio and shapes["disc"].shape:
            return "it differs between rows with disc"
        ratio = ratio and ratio._replace(multiplier=ratio.multiplier * shapes["disc"])
    elif (name == "mu" or dpar.per_category) and not family.custom_arguments:
        ratio = _find_location_ratio(submodel, family, any(value.shape for value in shapes.values()))
    if ratio is None and not dpar.has_joint_link and dpar.link in ("log", "logit"):
        ratio = _Ratio(f"{'odds ' * (dpar.link == 'logit')}ratio of {dpar.name}")
    if ratio is None:
        return f"the {dpar.link} link of {dpar.name} in the {family.name} family does not give a log ratio"
    if not use_hazards or name != "mu" or "hazard" in ratio.name:
        return ratio
    if ratio.name != "time ratio" or family.name not in ("exponential", "weibull"):
        raise FrmstanError(
            "hazard=True needs proportional hazards, as in an exponential model, or a weibull model with one shape. "
            "Omit it, or compare hazards over time with survival()."
        )
    return _Ratio("hazard ratio", -shapes.get("shape", const(1)))


def _find_location_ratio(submodel: Submodel, family: Family, has_varying_shape: bool) -> _Ratio | None:
    """Return the ratio for mu of `family` in `submodel`, if it has a conventional name.

    With `has_varying_shape`, a covariate does not rescale the whole distribution or its hazard.
    """
    dpar, call = family.dpars[0], get_response_call(submodel)
    # Left censoring is typical of a concentration below a detection limit. The other names hold for times too.
    codes = set(read_censoring_types(submodel.formula, submodel.frame).tolist()) - {0}
    has_censored_times = bool(codes) and CENSORING_CODES["left"] not in codes
    is_time = not has_varying_shape and (family.name in _TIME_FAMILIES or has_censored_times)
    if dpar.link == "identity":
        name = "time ratio" if is_time else "geometric mean ratio"
        if family.name in _LOG_LOCATION_FAMILIES:
            return _Ratio(name)
        if family.name in ("gaussian", "student") and call and call.function in _LOG_BASES:
            is_column = isinstance(call.children[0], Name)
            return _Ratio(name, const(math.log(_LOG_BASES[call.function]))) if is_column else None
    if dpar.link == "log" and is_time and family.name in (*_TIME_FAMILIES, "Gamma"):
        return _Ratio("time ratio")
    if family.name == "gompertz" and not has_varying_shape:
        return _Ratio("hazard ratio")
    meaning = _NAMES_BY_MEANING.get((dpar.description, dpar.link))
    return _Ratio(meaning) if meaning else None


def _find_baseline_labels(submodel: Submodel, predictor: PredictorBuilder) -> set[str]:
    """Return the labels of the coefficients that replace an intercept in `predictor` of `submodel`, as in `0 + g`."""
    if predictor.formula_terms.has_intercept:
        return set()
    design = make_design_cache(predictor.formula_terms)(submodel.frame)
    matrix = design.matrix / np.maximum(np.abs(design.matrix).max(axis=0), np.finfo(float).tiny)
    weights = np.linalg.lstsq(matrix, np.ones(len(matrix)))[0]
    if not np.allclose(matrix @ weights, 1, rtol=0, atol=1e-9):
        return set()
    labels = (label for label, weight in zip(design.labels, weights, strict=True) if abs(weight) > 1e-6)
    return {predictor.format_name("b", label) for label in labels}


def _describe_conditions(coefficients: Sequence[Coefficient]) -> list[str]:
    """Return notes on how to read the ratios of `coefficients`."""
    submodels = {coefficient.submodel for coefficient in coefficients}
    conditions = {
        "An interaction whose main effects are in the model is a ratio of ratios.": any(
            ":" in coefficient.name for coefficient in coefficients
        ),
        "The ratios for mu apply before any zero inflation, hurdle, truncation or shift.": any(
            _COMPONENT_PATTERN.search(submodel.family.name) or has_addition(submodel, "trunc") for submodel in submodels
        ),
        "The ratios are conditional on the random effects.": any(
            coefficient.predictor.formula_terms.group_terms for coefficient in coefficients
        ),
    }
    return [note for note, applies in conditions.items() if applies]
