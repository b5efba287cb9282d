"""Refits a model without some of its rows, for cross-validation."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from frmstan.api.batch.runner import BatchRunner
from frmstan.api.model import Model
from frmstan.comparison.refits import RefitFunction
from frmstan.comparison.series import build_held_out_quantity
from frmstan.draws.container import Draws
from frmstan.ir.expr import Array
from frmstan.prediction.context import PredictionContext
from frmstan.sampling.arguments import SampleArguments


def make_refit_function(model: Model, draws: Draws, overrides: Mapping[str, Any]) -> RefitFunction:
    """Return a function that refits `model` with the sampler arguments of `draws`, updated by `overrides`."""

    def refit(row_sets: Sequence[Array], seeds: Sequence[int], resp: str | None) -> Iterator[tuple[int, Array]]:
        runner = BatchRunner.from_keywords({**draws.provenance.get("arguments", {}), **overrides})
        tasks = (
            partial(_score_held_out_rows, model, rows, resp, replace(runner.arguments, seed=seed))
            for rows, seed in zip(row_sets, seeds, strict=True)
        )
        for fit_number, log_lik in runner.run_tasks(range(1, len(row_sets) + 1), tasks, fail_fast=True):
            yield fit_number - 1, log_lik

    return refit


def _score_held_out_rows(model: Model, rows: Array, resp: str | None, arguments: SampleArguments) -> Array:
    """Return the log likelihood of `rows` under a fit of `model` to all other rows.

    The random effects of a group with no remaining rows are drawn from their population distribution.
    """
    post = model.refitted_to(model.frame.data.drop(rows)).sample(**arguments.to_keywords())
    held_out_data = model.frame.data.take(rows)
    context = PredictionContext(post.draws, held_out_data, resp=resp, allow_new_levels=True, seed=arguments.seed)
    return context.evaluator.compute_array(build_held_out_quantity(context))
