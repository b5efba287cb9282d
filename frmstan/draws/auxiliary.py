"""Columns of draws that are not variables of the model: prior draws, `lprior` and `lp__`."""

from collections.abc import Mapping

import numpy as np

from frmstan.draws.columns import make_extra_variable
from frmstan.ir.constraints.bounds import flatten_draws
from frmstan.ir.evaluator import Evaluator
from frmstan.ir.expr import Array
from frmstan.ir.model import ModelIR, Variable

PRIOR_CLASS = "prior"
AUXILIARY_CLASSES = (PRIOR_CLASS, "lprior", "lp__")  # in column order


def get_prior_labels(ir: ModelIR) -> tuple[str, ...]:
    """Return the column label of each prior statement of `ir`."""
    return tuple(f"prior_{statement.name}" for statement in ir.priors)


def draw_priors(ir: ModelIR, draw_count: int, seed: int | None) -> dict[Variable, Array]:
    """Draw `draw_count` values from each proper prior of `ir`, on a stream independent of other uses of `seed`."""
    if not ir.priors:
        return {}
    rng = np.random.default_rng([seed or 0, *b"prior"])
    columns = [statement.draw(rng, draw_count) for statement in ir.priors]
    return {make_extra_variable(PRIOR_CLASS, get_prior_labels(ir)): np.column_stack(columns)}


def compute_log_prior(ir: ModelIR, evaluator: Evaluator, draw_count: int) -> Array:
    """Return the sum of the prior log densities of `ir` in each of the draws of `evaluator`."""
    exprs = (density.expr for density in ir.densities if density.role == "prior")
    return sum((flatten_draws(value).sum(axis=1) for value in evaluator.evaluate_all(*exprs)), np.zeros(draw_count))


def split_auxiliary_values(
    ir: ModelIR, values: Mapping[Variable, Array]
) -> tuple[dict[Variable, Array], dict[Variable, Array]]:
    """Return `values` without the auxiliary columns, and those columns. A variable of `ir` is never one of them."""
    variables = set(ir.variables)
    auxiliary = {
        key: value for key, value in values.items() if key.class_ in AUXILIARY_CLASSES and key not in variables
    }
    return {key: value for key, value in values.items() if key not in auxiliary}, auxiliary
