"""The true parameter values for simulating data: drawn from the prior, or supplied by the user."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from frmstan.api.model import Model, wrap_model
from frmstan.api.posterior import Posterior
from frmstan.binding.rebind import drop_likelihood
from frmstan.draws.import_draws import add_derived_variables, read_variables, sort_by_chain
from frmstan.errors import FrmstanError, capture_warnings, emit_warning, format_suggestion
from frmstan.ir.evaluator import Evaluator
from frmstan.ir.expr import Array, Expr, Parameter, get_concrete_shape
from frmstan.ir.model import Variable
from frmstan.posterior.diagnostics import screen_for_problems
from frmstan.posterior.selection import select_columns

_CHAIN_COUNT, _MIN_DRAWS, _INITIAL_THIN, _MAX_THIN = 4, 100, 5, 200
_MIN_RELATIVE_ESS = 0.6  # ESS per draw; the estimate from 400 independent draws is rarely lower


def draw_from_prior(model: Model, count: int, rng: np.random.Generator) -> dict[Variable, Array]:
    """Return `count` nearly independent joint draws from the prior of `model`, with seeds from `rng`.

    The draws are thinned NUTS draws from the unoptimized program, so that they do not depend on any optimizer pass.
    """
    prior_model = wrap_model(drop_likelihood(model.bound_model))
    draw_count, thin = max(_MIN_DRAWS, math.ceil(count / _CHAIN_COUNT)), _INITIAL_THIN
    while True:
        seed = int(rng.integers(2**31))
        with capture_warnings():  # the ESS is checked below, against another threshold
            post = prior_model.sample(
                _CHAIN_COUNT, draw_count, 300, seed, "stanli", thin=thin, adapt_delta=0.9, progress=False
            )
        summary_labels = post.draws.columns.get_labels(select_columns(post.draws))
        relative_ess = post.ess(summary_labels)["Bulk_ESS"].min() / post.ndraws
        if not relative_ess < _MIN_RELATIVE_ESS * min(1, count / post.ndraws):
            break
        if thin == _MAX_THIN:
            raise FrmstanError(
                "Sampling from the priors failed: the draws are autocorrelated even after heavy thinning. "
                "Use priors with lighter tails, or pass the parameter values to simulate(values=...)."
            )
        thin = min(_MAX_THIN, math.ceil(1.5 * thin / relative_ess))
    for kind, message in screen_for_problems(post.draws).items():
        if kind not in ("ess", "rhat"):
            emit_warning(message)
    draw_indices = rng.permutation(np.arange(count) * post.ndraws // count)
    pairs = zip(model.ir.variables, prior_model.ir.variables, strict=True)
    return {variable: post.draws.values[prior_variable][draw_indices] for variable, prior_variable in pairs}


def complete_true_values(
    model: Model, values: Any, count: int | None, rng: np.random.Generator
) -> dict[Variable, Array]:
    """Return `count` sets of values for all variables of `model`, drawing any random effects that `values` omits.

    A single set in `values` is repeated. From several sets, `count` evenly spaced ones are selected.
    """
    ir, table = model.ir, _convert_to_table(values, model)
    count = count or len(table)
    if 1 < len(table) < count:
        raise FrmstanError(
            f"There are {len(table)} sets of values for {count} data sets. Pass one set, or one per data set."
        )
    table = table.take(np.arange(count) * len(table) // count).reset_index(drop=True)
    omitted = {
        variable.symbol: variable for variable in ir.variables if not any(label in table for label in variable.labels)
    }
    blocks = [block for block in ir.blocks if block.effects in omitted]
    derived_blocks = [block for block in ir.derived_blocks if block.is_standard_normal and block.effects in omitted]
    drawn_variables = [omitted[block.effects] for block in (*blocks, *derived_blocks)]  # type: ignore[attr-defined]
    placeholders = pd.DataFrame(0.0, table.index, [label for variable in drawn_variables for label in variable.labels])
    table_values = read_variables(ir, pd.concat([table, placeholders], axis=1))
    true_values = {variable: value for variable, value in table_values.items() if variable not in drawn_variables}

    inputs: dict[Expr, Array] = {variable.symbol: value for variable, value in true_values.items()}
    inputs |= {
        block.standardized_effects: _draw_std_normal(block.standardized_effects, count, rng) for block in derived_blocks
    }
    evaluate = Evaluator(inputs, ir.inverse_transforms)
    for block in blocks:
        scale, noise = evaluate(block.scale), _draw_std_normal(block.effects, count, rng)
        true_values[omitted[block.effects]] = noise @ scale.mT if block.scale.shape else noise * scale[:, None]
    derived_effects = {omitted[block.effects]: evaluate(block.effects) for block in derived_blocks}
    return add_derived_variables(ir, true_values | derived_effects)


def _draw_std_normal(parameter: Parameter, count: int, rng: np.random.Generator) -> Array:
    return rng.standard_normal((count, *get_concrete_shape(parameter)))


def _convert_to_table(values: Any, model: Model) -> pd.DataFrame:
    """Convert `values`, which is a posterior, dict, Series or table, to a table with one row per set of values."""
    if isinstance(values, Posterior):
        return values.as_draws()
    values = values.to_dict() if isinstance(values, pd.Series) else values
    if isinstance(values, Mapping):
        labels = dict.fromkeys(label for variable in model.ir.variables for label in variable.labels)
        for name in (name for name in values if name not in labels):
            raise FrmstanError(f"The model has no variable '{name}'. {format_suggestion(str(name), labels)}")
        row_count = max(map(np.size, values.values()), default=0)
        values = {name: value if np.ndim(value) else [value] * row_count for name, value in values.items()}
    return sort_by_chain(values)[0]
