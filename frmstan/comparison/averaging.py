"""Model averaging: draws of predictions or parameters from a weighted mixture of fits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from frmstan.comparison.compare import UnscoredFit, validate_same_data
from frmstan.comparison.loo_waic import get_scored_rows
from frmstan.comparison.weights import compute_model_weights
from frmstan.draws.columns import DrawColumns, NameSelection, make_extra_variable
from frmstan.draws.edits import NEW_LEVELS
from frmstan.errors import FrmstanError, format_names
from frmstan.families.catalog.cox import get_max_time
from frmstan.ir.expr import Array
from frmstan.prediction import quantities
from frmstan.prediction.arguments import PredictionOptions, select_draws
from frmstan.prediction.chunked_evaluator import Chunk, Quantity
from frmstan.prediction.context import PredictionContext
from frmstan.prediction.tables import summarize_rows, tabulate_category_proportions
from frmstan.stats.slices import make_slices
from frmstan.stats.summaries import validate_probs
from frmstan.validation import make_rng, validate_boolean, validate_choice, validate_integer


@dataclass(frozen=True)
class _DrawAllocation:
    """The normalized weight of each fit, and the number of draws that it contributes, by name."""

    weights: dict[str, float]
    draw_counts: dict[str, int]

    @classmethod
    def from_fits(
        cls, fits: Mapping[str, UnscoredFit], weights: object, ndraws: object, rng: np.random.Generator
    ) -> _DrawAllocation:
        """Divide `ndraws` among `fits` by the largest remainder method. `weights` is a method's name, or numbers."""
        min_count = min(fit.draws.ndraws for fit in fits.values())
        total = min_count if ndraws is None else validate_integer("ndraws", ndraws, 1)
        named_weights = compute_model_weights(fits, weights, seed=rng) if isinstance(weights, str) else weights
        proportions = _normalize_weights(named_weights, list(fits))
        remainders, counts = np.modf(proportions * total)
        counts[np.argsort(-remainders, kind="stable")[: total - int(counts.sum())]] += 1
        draw_counts = dict(zip(fits, counts.astype(int).tolist(), strict=True))
        for name, count in draw_counts.items():
            if count > fits[name].draws.ndraws:
                raise FrmstanError(
                    f"ndraws={total:,} needs {count:,} draws from '{name}', which has {fits[name].draws.ndraws:,}. "
                    "Lower ndraws."
                )
        return cls(dict(zip(fits, proportions.tolist(), strict=True)), draw_counts)

    def annotate_table(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return `table` with the weights and the draw counts in its `attrs`, under brms's names."""
        table.attrs = {"weights": self.weights, "ndraws": self.draw_counts}
        return table


def _normalize_weights(weights: Any, names: list[str]) -> Array:
    """Return `weights`, which are in the order of `names` or keyed by them, as an array that sums to 1."""
    if isinstance(weights, Mapping) or (isinstance(weights, pd.Series) and weights.index.dtype.kind not in "iu"):
        if set(weights.keys()) != set(names):
            raise FrmstanError(
                f"weights has the names {format_names(list(map(str, weights.keys())))}, but the fits are "
                f"{format_names(names)}. Use the same names, or pass a list in the order of the fits."
            )
        weights = [weights[name] for name in names]
    values = np.asarray(weights)
    if (
        values.shape != (len(names),)
        or values.dtype.kind not in "iuf"
        or values.min() < 0
        or not 0 < values.sum() < np.inf
    ):
        raise FrmstanError(
            f"weights must name a method, or be {len(names)} non-negative numbers with a positive sum, not {weights!r}."
        )
    return np.asarray(values / values.sum())


def average_predictions(
    fits: Mapping[str, UnscoredFit],
    weights: object,
    method: str,
    newdata: object,
    re_formula: object,
    dpar: str | None,
    summary: bool,
    robust: bool,
    probs: Sequence[float],
    options: PredictionOptions,
) -> Any:
    """Return the predictions of `method` from the mixture of `fits` with `weights`: a table if `summary`, else draws.

    `newdata`, `re_formula`, `dpar` and `options` apply to each fit, except that `ndraws` is the total.
    """
    method = quantities.METHOD_ALIASES[validate_choice("method", method, quantities.METHOD_ALIASES)]
    summary, robust = validate_boolean("summary", summary), validate_boolean("robust", robust)
    probs, rng = validate_probs(probs), make_rng(options.get("seed"))

    def create_context(name: str, draw_ids: Array | None = None) -> PredictionContext:
        draws = fits[name].draws
        if options.get("allow_new_levels"):
            draws.edit.validate_result(NEW_LEVELS)
        fit_options: PredictionOptions = {**options, "ndraws": None, "draw_ids": draw_ids, "seed": rng}
        return PredictionContext(draws, newdata, re_formula, **fit_options)

    _validate_same_quantity({name: create_context(name) for name in fits}, method, dpar, newdata is None)
    allocation = _DrawAllocation.from_fits(fits, weights, options.get("ndraws"), rng)
    contexts = [
        create_context(name, _select_draw_ids(fits[name], count))
        for name, count in allocation.draw_counts.items()
        if count
    ]
    quantity = _concatenate_draws(contexts, method, dpar)
    # This context is never evaluated. It has the rows of the result and its number of draws.
    layout = create_context(next(iter(fits)), np.zeros(sum(allocation.draw_counts.values()), dtype=int))
    if not summary:
        return layout.evaluator.compute_array(quantity)
    if method == "posterior_predict" and quantities.is_categorical(layout):
        table = tabulate_category_proportions(layout, quantity, quantities.get_first_category_code(layout))
    else:
        table = summarize_rows(layout, quantity, probs, robust)
    return allocation.annotate_table(table)


def _select_draw_ids(fit: UnscoredFit, count: int) -> Array:
    """Return the indices of `count` evenly spaced draws of `fit`."""
    return np.arange(fit.draws.ndraws)[select_draws(fit.draws.ndraws, count, None)]


def _validate_same_quantity(
    contexts: Mapping[str, PredictionContext], method: str, dpar: str | None, uses_training_rows: bool
) -> None:
    """Raise an error unless `method` and `dpar` give the same quantity, in the same rows, in all `contexts`."""
    if uses_training_rows:
        # Weights and censoring change the likelihood, but not the quantity that is predicted.
        validate_same_data(
            {
                name: replace(get_scored_rows(context), weights=1, censoring_codes=0)
                for name, context in contexts.items()
            }
        )
    descriptions = {name: _describe_quantity(context, method, dpar) for name, context in contexts.items()}
    first_name, *other_names = descriptions
    for name in other_names:
        for aspect, value in descriptions[name].items():
            if value != descriptions[first_name][aspect]:
                raise FrmstanError(
                    f"The predictions of '{first_name}' and '{name}' cannot be averaged, because they differ in "
                    f"{aspect}: {descriptions[first_name][aspect]} and {value}. Average the same response on its own "
                    "scale."
                )


def _describe_quantity(context: PredictionContext, method: str, dpar: str | None) -> dict[str, object]:
    """Return the properties of `context` that determine the meaning of the prediction of `method` and `dpar`."""
    responses = [submodel.response for submodel in context.submodels]
    is_linear = method == "posterior_linpred"
    return {
        "responses": [response.name for response in responses],
        "categories": [response.categories for response in responses],
        "the times at which they are restricted": [get_max_time(response.distribution) for response in responses],
        "families": [response.family for response in responses if is_linear or dpar or context.nlpar],
        "links": [response.links.get(dpar or "mu") for response in responses if is_linear],
    }


def _concatenate_draws(contexts: Sequence[PredictionContext], method: str, dpar: str | None) -> Quantity:
    """Return the quantity whose draws are those of `method` and `dpar` in each of `contexts`, in sequence."""
    sources = [
        (draw_slice, context.evaluator, quantities.build_method_quantity(context, method, dpar))
        for context, draw_slice in zip(contexts, make_slices(context.ndraws for context in contexts), strict=True)
    ]

    def evaluate(chunk: Chunk) -> Array:
        values = []
        for draw_slice, evaluator, quantity in sources:
            start, stop = max(chunk.draw_slice.start, draw_slice.start), min(chunk.draw_slice.stop, draw_slice.stop)
            if start < stop:
                local_slice = slice(start - draw_slice.start, stop - draw_slice.start)
                values.append(quantity(Chunk(evaluator, local_slice, chunk.row_slice)))
        return np.concatenate(values, dtype=float)

    return evaluate


def average_parameters(
    fits: Mapping[str, UnscoredFit],
    weights: object,
    variable: NameSelection,
    regex: bool,
    ndraws: int | None,
    missing: object,
    seed: object,
) -> pd.DataFrame:
    """Return `ndraws` draws of `variable` from the mixture of `fits` with `weights`.

    `missing` has the value of a variable in the fits that lack it: one number, or numbers by name.
    """
    columns_by_name = {name: fit.draws.columns for name, fit in fits.items()}
    all_labels = list(dict.fromkeys(label for columns in columns_by_name.values() for label in columns.labels))
    partial_labels = {
        label for columns in columns_by_name.values() for label in all_labels if label not in columns.index_by_label
    }
    if variable is None:
        excluded_labels = {"lp__", *(partial_labels if missing is None else ())}
        labels = [label for label in all_labels if label not in excluded_labels]
    else:
        union = DrawColumns({make_extra_variable("all", all_labels): np.empty((0, len(all_labels)))}, 1)
        labels = union.get_labels(union.find_indices(variable, regex))
    fill_values = _resolve_missing_values(missing, [label for label in labels if label in partial_labels])
    allocation = _DrawAllocation.from_fits(fits, weights, ndraws, make_rng(seed))
    counts = allocation.draw_counts
    values = np.empty((sum(counts.values()), len(labels)), order="F")
    values[:] = [fill_values.get(label, np.nan) for label in labels]
    for (name, columns), rows in zip(columns_by_name.items(), make_slices(counts.values()), strict=True):
        if counts[name]:
            indices = np.array([columns.index_by_label.get(label, -1) for label in labels], dtype=int)
            draw_ids = _select_draw_ids(fits[name], counts[name])
            selected = DrawColumns({key: value[draw_ids] for key, value in columns.values.items()}, 1)
            values[rows, indices >= 0] = selected.take(indices[indices >= 0])
    return allocation.annotate_table(pd.DataFrame(values, columns=labels, copy=False))


def _resolve_missing_values(missing: object, labels: list[str]) -> dict[str, float]:
    """Return the value that `missing` gives each of `labels`, the variables that some fits lack."""
    values = {label: missing.get(label) if isinstance(missing, Mapping) else missing for label in labels}
    numbers = {label: float(value) for label, value in values.items() if isinstance(value, Real)}
    if invalid_labels := [label for label in labels if label not in numbers]:
        raise FrmstanError(
            f"Some of the fits lack {format_names(invalid_labels)}. Pass the value to use in those fits as missing: "
            "one number, such as missing=0 for a coefficient, or a dict of numbers by name."
        )
    return numbers
