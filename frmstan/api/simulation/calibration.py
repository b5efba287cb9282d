"""Simulation-based calibration (Talts, Betancourt, Simpson, Vehtari and Gelman 2018).

Parameters are drawn from the prior, data are simulated from them, and the posterior is sampled. If the computation is
correct, the true parameters are distributed as one more posterior draw, so their rank among the draws is uniform.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from frmstan.api.batch.runner import BatchRunner
from frmstan.api.model import Model
from frmstan.api.simulation.calibration_result import LOG_LIK_COLUMN, RANKED_DRAW_COUNT, Calibration
from frmstan.api.simulation.simulate import Simulations
from frmstan.binding.response.response_spec import ResponseSpec
from frmstan.draws.columns import NameSelection
from frmstan.draws.container import Draws
from frmstan.draws.tables import get_matrix
from frmstan.errors import FrmstanError
from frmstan.ir.evaluator import Evaluator
from frmstan.ir.expr import Array, Data
from frmstan.ir.traversal import find_nodes
from frmstan.posterior.selection import select_columns
from frmstan.prediction.predict import compute_total_log_lik
from frmstan.sampling.arguments import SampleArguments
from frmstan.validation import make_rng, validate_integer

_DEFAULT_SAMPLER_ARGUMENTS = {"chains": 2, "draws": 500}


def run_calibration(
    model: Model, n: object, variable: NameSelection, regex: bool, seed: object, arguments: Mapping[str, Any]
) -> Calibration:
    """Calibrate `model` on `n` data sets, with the sampler `arguments`. `Model.calibrate` documents the others."""
    dataset_count, rng = validate_integer("n", n, 2), make_rng(seed)
    runner = BatchRunner.from_keywords(_DEFAULT_SAMPLER_ARGUMENTS | dict(arguments))
    if runner.arguments.chains * runner.arguments.draws < RANKED_DRAW_COUNT:
        raise FrmstanError(f"Each true value is ranked among {RANKED_DRAW_COUNT} draws. Increase draws or chains.")
    if model.specification.sample_prior == "only":
        raise FrmstanError('With sample_prior="only" the fits ignore the data. Calibrate the model without it.')
    if any(
        "weights" in ResponseSpec.from_formula(submodel.formula, submodel.family).additions
        for submodel in model.bound_model.submodels.values()
    ):
        raise FrmstanError("A weighted likelihood is not a generative model. Calibrate the model without weights().")
    simulations = Simulations(model, dataset_count, None, None, rng)
    true_draws = simulations.true_draws
    labels = (
        _select_default_labels(true_draws)
        if variable is None
        else true_draws.variable_columns.get_labels(true_draws.variable_columns.find_indices(variable, regex))
    )
    true_values = [[value[[index]] for value in true_draws.values.values()] for index in range(dataset_count)]
    seeds = rng.integers(2**31, size=dataset_count).tolist()
    tasks = (
        partial(
            _compute_ranks,
            model,
            simulations[index],
            true_values[index],
            labels,
            replace(runner.arguments, seed=seeds[index]),
        )
        for index in range(dataset_count)
    )
    ranks = dict(runner.run_tasks(range(dataset_count), tasks))
    table = pd.DataFrame.from_dict(ranks, "index", columns=[*labels, LOG_LIK_COLUMN]).sort_index()
    return Calibration(table.rename_axis("data set"), simulations.truth[labels], runner.failures, runner.warnings)


def _select_default_labels(true_draws: Draws) -> list[str]:
    """Return the non-constant labels among the summary's variables and the first and last of each latent vector."""
    summary_labels = true_draws.columns.get_labels(select_columns(true_draws))
    latent_variables = [
        variable for variable in true_draws.values if variable.symbol.depends_on_parameters and variable.symbol.shape
    ]
    labels = dict.fromkeys(
        [*summary_labels, *(variable.labels[index] for variable in latent_variables for index in (0, -1))]
    )
    return [label for label, column in zip(labels, get_matrix(true_draws, labels).T, strict=True) if np.ptp(column)]


def _compute_ranks(
    model: Model, data: pd.DataFrame, true_values: list[Array], labels: list[str], arguments: SampleArguments
) -> Array:
    """Fit `model` to `data`, and return the rank of `true_values` for each of `labels` and for the log likelihood.

    Ties are broken at random.
    """
    simulated_model = model.refitted_to(data)
    if not np.array_equal(_evaluate_prior_constants(simulated_model), _evaluate_prior_constants(model)):
        raise FrmstanError(
            "A prior or a bound depends on the response, as that of ndt does, so it differs between the simulated "
            "data sets. Set an explicit prior and upper bound for that parameter."
        )
    post = simulated_model.sample(**arguments.to_keywords())
    draw_indices = np.arange(RANKED_DRAW_COUNT) * post.ndraws // RANKED_DRAW_COUNT
    pairs = zip(simulated_model.ir.variables, true_values, strict=True)
    # The true value is the first draw.
    values = {variable: np.concatenate([value, post.draws.values[variable][draw_indices]]) for variable, value in pairs}
    combined_draws = Draws(simulated_model.bound_model, values, 1)
    table = np.column_stack([get_matrix(combined_draws, labels), compute_total_log_lik(combined_draws)])
    below_count, tie_count = (table[1:] < table[0]).sum(axis=0), (table[1:] == table[0]).sum(axis=0)
    return below_count + np.random.default_rng(arguments.seed).integers(tie_count + 1)


def _evaluate_prior_constants(model: Model) -> Array:
    """Return the data-dependent constants in the priors and parameter bounds of `model`, as one vector."""
    priors = [density.expr for density in model.ir.densities if density.role == "prior"]
    bounds = [
        bound
        for parameter in model.ir.parameters
        for bound in getattr(parameter.constraint, "finite_endpoints", {}).values()
    ]
    return np.concatenate([[], *map(np.ravel, Evaluator().evaluate_all(*find_nodes(Data, *priors, *bounds)))])
