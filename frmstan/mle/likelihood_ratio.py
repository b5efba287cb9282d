"""Likelihood-ratio tests of a sequence of nested maximum likelihood fits."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd

from frmstan.binding.submodel import Submodel
from frmstan.comparison.compare import validate_same_data
from frmstan.comparison.evidence.comparability import ObservedDataSignature
from frmstan.errors import FrmstanError, emit_warning
from frmstan.ir.correlated_response import CorrelatedResponse
from frmstan.ir.evaluator import evaluate_constant
from frmstan.ir.expr import Array, Expr, get_dim_size
from frmstan.ir.model import GroupLevelTerm, PopulationTerm, Predictor, PredictorTerm, Response
from frmstan.ir.prediction_hooks import HasPlotSpec
from frmstan.mle.objective.parameter_space import has_prior_density
from frmstan.mle.solution import MLSolution
from frmstan.posterior.formatting import wrap_paragraph
from frmstan.posterior.report_table import ReportTable

_STATISTIC_TOLERANCE = 1e-3  # for the error of the two optimizations
_SPAN_TOLERANCE = 1e-6
# Classes of parameters that have no effect only at a bound of their range.
_BOUNDARY_CLASSES = frozenset({"sd", "sds", "sdgp", "sderr", "sdcar", "cosy"})


class LikelihoodRatioTable(ReportTable):
    """A table of tests that prints all columns, with blanks where there is no test."""

    @property
    def _constructor(self) -> type[ReportTable]:
        return ReportTable

    def __repr__(self) -> str:
        formats = {"Df": "{:.0f}".format, "Chisq": "{:.4f}".format, "Pr(>Chisq)": "{:.4g}".format}
        table = self.to_string(formatters=formats, float_format="%.1f", na_rep="")
        return "\n".join([table, *map(wrap_paragraph, self._get_notes())])

    def _get_notes(self) -> Sequence[str]:
        return list(self.attrs.get("notes", ()))


class _Test(NamedTuple):
    """The test of one fit against the next smaller one, and a `note` on its validity, which may be empty."""

    statistic: float = math.nan
    df: float = math.nan
    p_value: float = math.nan
    note: str = ""


def tabulate_likelihood_ratio_tests(solutions: Mapping[str, MLSolution]) -> pd.DataFrame:
    """Return the table of `solutions` by number of parameters, each tested against the one before it."""
    for name, solution in solutions.items():
        if has_prior_density(solution.priors):
            raise FrmstanError(
                f"'{name}' was fitted with priors, so its estimates do not maximize the likelihood, and the "
                "likelihood-ratio test does not apply. Use mle() without prior."
            )
        solution.require_maximum(f"The likelihood-ratio test of '{name}'")
    validate_same_data({name: ObservedDataSignature.from_model(fit.model) for name, fit in solutions.items()})
    names = sorted(solutions, key=lambda name: len(solutions[name].theta))
    tests = [_Test(), *(_run_test(small, large, solutions) for small, large in pairwise(names))]
    rows = [
        (len(fit.theta), fit.aic, fit.bic, fit.point.loglik, -2 * fit.point.loglik, *test[:3])
        for fit, test in zip((solutions[name] for name in names), tests, strict=True)
    ]
    table = LikelihoodRatioTable(rows, names, ["npar", "AIC", "BIC", "logLik", "deviance", "Chisq", "Df", "Pr(>Chisq)"])
    table.attrs["notes"] = [test.note for test in tests if test.note]
    return table


def _run_test(small_name: str, large_name: str, solutions: Mapping[str, MLSolution]) -> _Test:
    """Test the fit `small_name` of `solutions` against `large_name`. Warn, and omit the p-value, if it is invalid."""
    from scipy.special import chdtrc

    small, large = solutions[small_name], solutions[large_name]
    statistic, df = 2 * (large.point.loglik - small.point.loglik), len(large.theta) - len(small.theta)
    prefix = f"'{small_name}' against '{large_name}':"
    if reason := _find_invalidity(small, large, statistic):
        emit_warning(note := f"{prefix} there is no p-value, because {reason}. Compare their AIC or BIC instead.")
        return _Test(statistic, df, math.nan, note)
    statistic, notes = max(statistic, 0), []
    has_same_families = _get_families(small) == _get_families(large)
    if not has_same_families or not _has_verified_nesting(small, large):
        notes.append(
            "the test assumes that the first is a special case of the second, which could not be verified, because "
            "they differ in their families, links or kinds of term."
        )
    if not has_same_families or _count_boundary_parameters(large) > _count_boundary_parameters(small):
        notes.append(
            "if the null value of a parameter is on its bound, as for an sd of 0 or no overdispersion, the chi-squared "
            "reference is conservative. For one such parameter and Df = 1, the asymptotic p-value is half as large."
        )
    note = " ".join([prefix, " Also, ".join(notes)]) if notes else ""
    return _Test(statistic, df, float(chdtrc(df, statistic)), note)


def _find_invalidity(small: MLSolution, large: MLSolution, statistic: float) -> str:
    """Return a clause that says why `statistic` has no chi-squared reference, or an empty string if none is known."""
    if len(small.theta) == len(large.theta):
        return "they have the same number of parameters"
    component_counts = [
        sum(len(submodel.family.components) for submodel in fit.model.submodels.values()) for fit in (small, large)
    ]
    if component_counts[0] != component_counts[1]:
        return "the statistic for the number of mixture components does not have a chi-squared distribution"
    if statistic < -_STATISTIC_TOLERANCE:
        return "the larger model fits worse, so they are not nested, or it is at a local maximum"
    # Addition terms such as thres(gr = g) and rate() can take the role of a fixed effect or an offset.
    for name, submodel in small.model.submodels.items() if _get_additions(small) == _get_additions(large) else ():
        if not _has_nested_fixed_effects(submodel.response, large.model.submodels[name]):
            return "they are not nested: the smaller model has a fixed effect or an offset that the larger one lacks"
    has_correlated_rows = any(isinstance(response, CorrelatedResponse) for response in large.model.ir.responses)
    if small.model.ir.all_blocks and not (_count_boundary_parameters(large) or has_correlated_rows):
        return "they are not nested: only the smaller model has random effects"
    return ""


def _has_nested_fixed_effects(small: Response, large: Submodel) -> bool:
    """Return False if a predictor of `small` has a column or an offset that the same parameter of `large` lacks."""
    row_count, response = get_dim_size(small.row_count), large.response
    for name, predictor in small.predictors.items():
        other = response.predictors.get(name)
        is_scalar = other is None and name in response.dpars and not response.dpars[name].shape
        if not is_scalar and (other is None or _has_unknown_span(other)):
            continue
        columns, offset = _build_design(predictor.terms, row_count)
        other_columns, other_offset = _build_design(other.terms if other else (), row_count)
        required = np.column_stack([columns, offset - other_offset])
        has_implicit_intercept = is_scalar or large.family.support.is_ordinal
        basis = np.column_stack([np.full(row_count, float(has_implicit_intercept)), other_columns])
        basis /= np.maximum(np.linalg.norm(basis, axis=0), np.finfo(float).tiny)
        residuals = required - basis @ np.linalg.lstsq(basis, required)[0]
        if (np.linalg.norm(residuals, axis=0) > _SPAN_TOLERANCE * np.linalg.norm(required, axis=0)).any():
            return False
    return True


def _has_unknown_span(predictor: Predictor) -> bool:
    """Return whether `predictor` has a term, such as a smooth, `mo()` or `cs()`, that may contain a fixed effect."""
    return any(
        term.expr.depends_on_parameters or isinstance(term, HasPlotSpec)
        for term in predictor.terms
        if not isinstance(term, PopulationTerm | GroupLevelTerm)
    )


def _build_design(terms: Sequence[PredictorTerm], row_count: int) -> tuple[Array, Array]:
    """Return the columns of the estimated fixed effects among `terms` in their `row_count` rows, and the offset."""

    def evaluate_columns(expr: Expr) -> Array:
        value = np.asarray(evaluate_constant(expr), dtype=float)
        return value.reshape(row_count, -1) if value.ndim else np.full((row_count, 1), value)

    columns, offset = [np.empty((row_count, 0))], np.zeros(row_count)
    for term in terms:
        if not term.expr.depends_on_parameters:
            offset += evaluate_columns(term.expr)[:, 0]
        elif isinstance(term, PopulationTerm) and not term.covariate.depends_on_parameters:
            columns.append(evaluate_columns(term.covariate))
    return np.hstack(columns), offset


def _get_families(solution: MLSolution) -> dict[str, tuple[str, str | None]]:
    """Return the family and the link of the mean for each response of `solution`."""
    return {response.name: (response.family, response.links.get("mu")) for response in solution.model.ir.responses}


def _get_additions(solution: MLSolution) -> dict[str, set[str]]:
    """Return the text of the addition terms of each response of `solution`."""
    return {name: set(map(str, submodel.formula.additions)) for name, submodel in solution.model.submodels.items()}


def _has_verified_nesting(small: MLSolution, large: MLSolution) -> bool:
    """Return whether `large` has each parameter of `small` whose nesting `_has_nested_fixed_effects` does not check."""
    if _get_additions(small) != _get_additions(large):
        return False
    small_predictors, large_predictors = small.model.ir.predictors, large.model.ir.predictors
    large_prefixes = {predictor.prefix for predictor in large_predictors}
    are_coefficients_checked = not any(map(_has_unknown_span, large_predictors)) and all(
        predictor.prefix in large_prefixes for predictor in small_predictors
    )
    variables = (variable for variable in small.variables if variable.class_ != "b" or not are_coefficients_checked)
    # The prefix of a predictor is the label that its parameter has without a formula.
    return {label for variable in variables for label in variable.labels} <= {*large.labels, *large_prefixes}


def _count_boundary_parameters(solution: MLSolution) -> int:
    """Return the number of estimated parameters of `solution` in `_BOUNDARY_CLASSES`."""
    return sum(
        len(variable.labels)
        for variable in solution.variables
        if variable.class_ in _BOUNDARY_CLASSES and variable.symbol.depends_on_parameters
    )
