"""Comparison of fits by expected log predictive density (ELPD)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol, Self

import pandas as pd

from frmstan.comparison.cross_validation import compute_kfold, compute_loo, compute_waic
from frmstan.comparison.elpd_result import ElpdResult
from frmstan.comparison.loo_waic import get_scored_rows
from frmstan.comparison.refits import RefitFunction
from frmstan.comparison.series import find_series_codes, merge_partitions
from frmstan.draws.container import Draws
from frmstan.errors import FrmstanError, emit_warning, format_names
from frmstan.markup import format_html_block
from frmstan.posterior.report_table import ReportTable
from frmstan.prediction.context import PredictionContext
from frmstan.validation import validate_choice

CRITERIA = ("loo", "waic", "kfold")


class ComparisonTable(ReportTable):
    """A comparison of fits that prints only its first five columns. Tables derived from it print all columns."""

    @property
    def _constructor(self) -> type[ReportTable]:
        return ReportTable

    def __repr__(self) -> str:
        return self.iloc[:, :5].to_string(float_format="%.1f")

    def _repr_html_(self) -> str:
        return format_html_block(self.iloc[:, :5].to_html(float_format="{:.1f}".format))


class _DataDescription(Protocol):
    def describe_difference(self, other: Self) -> str:
        """Return a clause that says how the data differ from those of `other`, or an empty string."""


@dataclass(frozen=True)
class UnscoredFit:
    """Draws whose ELPD is not yet estimated, with the `refit` function that K-fold cross-validation needs."""

    draws: Draws
    refit: RefitFunction


def rank_fits(fits: Mapping[str, ElpdResult | UnscoredFit], criterion: str | None) -> pd.DataFrame:
    """Return the comparison table of `fits`, best first. `criterion` scores those that are unscored."""
    return _build_comparison_table(score_fits(fits, criterion))


def validate_same_data[T: _DataDescription](descriptions: Mapping[str, T]) -> None:
    """Raise an error unless the `descriptions` of the data of the named fits all match."""
    first_name, *other_names = descriptions
    for other_name in other_names:
        if difference := descriptions[first_name].describe_difference(descriptions[other_name]):
            raise FrmstanError(
                f"'{first_name}' and '{other_name}' cannot be compared, because {difference}. Fit both to the same "
                "rows of the same response: drop incomplete rows first, and transform the response through the family."
            )


def score_fits(
    fits: Mapping[str, ElpdResult | UnscoredFit], criterion: str | None, seed: object = None
) -> dict[str, ElpdResult]:
    """Validate that `fits` are comparable, and return their ELPD results.

    Unscored fits use `criterion`, which defaults to that of the scored fits, and otherwise to "loo". `seed` applies to
    K-fold cross-validation.
    """
    kinds = {fit.kind for fit in fits.values() if isinstance(fit, ElpdResult)}
    kinds |= set() if criterion is None else {validate_choice("criterion", criterion, CRITERIA)}
    if len(kinds) > 1:
        raise FrmstanError(
            f"Different criteria cannot be compared: {format_names(sorted(kinds))}. Use one criterion for all fits."
        )
    kind = kinds.pop() if kinds else "loo"
    results = {name: fit for name, fit in fits.items() if isinstance(fit, ElpdResult)}
    unscored_fits = {name: fit for name, fit in fits.items() if isinstance(fit, UnscoredFit)}
    # Unscored fits are scored on the same sets of rows as the scored ones, or else on the series of all fits.
    unit_codes = next((result.scored_rows.joint_unit_codes for result in results.values()), None)
    validate_same_data(
        {
            name: fit.scored_rows
            if isinstance(fit, ElpdResult)
            else get_scored_rows(PredictionContext(fit.draws), unit_codes)
            for name, fit in fits.items()
        }
    )
    if kind == "kfold" and not results:
        unit_codes = merge_partitions([find_series_codes(fit.draws.model) for fit in unscored_fits.values()])
    if unreliable_names := [name for name, result in results.items() if len(result.unreliable)]:
        emit_warning(
            f"The estimates for {format_names(unreliable_names)} are unreliable in some rows. "
            "Use loo(reloo=True) or kfold()."
        )
    if len({result.folds.tobytes() for result in results.values() if result.folds is not None}) > 1:
        emit_warning("These results are from different folds. Give each kfold() the same folds, or the same seed.")
    for name, fit in unscored_fits.items():
        if kind == "kfold":
            # Shared folds reduce the variance of the differences.
            folds = next((result.folds for result in results.values()), None)
            results[name] = compute_kfold(fit.draws, fit.refit, folds=folds, seed=seed, shared_unit_codes=unit_codes)
        else:
            results[name] = compute_loo(fit.draws) if kind == "loo" else compute_waic(fit.draws)
    validate_same_data({name: result.scored_rows for name, result in results.items()})  # a series may have merged sets
    return results


def _build_comparison_table(results: dict[str, ElpdResult]) -> pd.DataFrame:
    """Tabulate `results` by descending ELPD, with each one's difference from the best and its standard error."""
    ranked_names = sorted(results, key=lambda name: -results[name].elpd)
    best_elpd, rows = results[ranked_names[0]].pointwise.iloc[:, 0].to_numpy(), []
    for name in ranked_names:
        differences = results[name].pointwise.iloc[:, 0] - best_elpd
        row = {
            "elpd_diff": differences.sum(skipna=False),
            "se_diff": differences.std(skipna=False) * len(differences) ** 0.5,
        }
        for label, (estimate, standard_error) in results[name].estimates.iterrows():
            row |= {str(label): estimate, f"se_{label}": standard_error}
        rows.append(row)
    return ComparisonTable(rows, ranked_names)
