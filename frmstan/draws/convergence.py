"""The convergence check of a model's variables, excluding those that are constant by construction."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from frmstan.draws.columns import DrawColumns
from frmstan.draws.edits import ADDED_CLASS
from frmstan.ir.constraints.bounds import flatten_draws
from frmstan.ir.evaluator import Evaluator
from frmstan.ir.expr import Array, Parameter, get_concrete_shape
from frmstan.ir.model import ModelIR, Variable
from frmstan.ir.parameter_class import LARGE_USER_CLASS, USER_CLASS
from frmstan.stats import convergence
from frmstan.stats.screening import ScreeningResult, measure_flagged_variables, score_variables

MODE_STAT = "mode__"  # the sampler statistic with each draw's mode index; mode 0 has the largest mass

type ChainStatistic = Callable[[Array], Array]


def check_convergence(
    model: ModelIR,
    values: Mapping[Variable, Array],
    chain_count: int,
    score: ChainStatistic = score_variables,
    statistics: Sequence[ChainStatistic] = (convergence.rhat, convergence.ess_bulk, convergence.ess_tail),
) -> ScreeningResult:
    """Screen the columns of `values` with `score`, and compute `statistics` for those that may not have converged.

    The column indices in the result refer to the concatenated labels of `values`.
    """
    columns = DrawColumns(values, chain_count)
    scores, is_constant = columns.compute_statistics(np.arange(len(columns.labels)), score, _is_constant).T
    if is_constant.any():
        scores[(is_constant > 0) & find_fixed_columns(model, list(values))] = 0
    scores[find_unscored_columns(values)] = 0
    return measure_flagged_variables(scores, lambda indices: columns.compute_statistics(indices, *statistics))


def find_unscored_columns(values: Mapping[Variable, Array]) -> Array:
    """Return a mask of the columns of `values` that the user added, and that have no ESS: discrete or non-finite."""
    masks = [
        flatten_draws(value == np.rint(value)).all(axis=0) | ~flatten_draws(np.isfinite(value)).all(axis=0)
        if variable.class_ == ADDED_CLASS
        or (variable.class_ in (USER_CLASS, LARGE_USER_CLASS) and not isinstance(variable.symbol, Parameter))
        else np.zeros(len(variable.labels), dtype=bool)
        for variable, value in values.items()
    ]
    return np.concatenate(masks)


def _is_constant(chains: Array) -> Array:
    return (chains == chains[:, :1, :1]).all(axis=(1, 2))


def find_fixed_columns(model: ModelIR, variables: Sequence[Variable]) -> Array:
    """Return a mask of the columns of `variables` that no parameter changes, such as those with a constant() prior."""
    rng = np.random.default_rng(0)
    parameters = {}
    for parameter in model.parameters:
        shape, constraint = get_concrete_shape(parameter), parameter.constraint
        parameters[parameter] = constraint.constrain(
            rng.uniform(-0.1, 0.1, (4, constraint.get_unconstrained_size(shape))), shape
        )
    evaluate, model_variables = Evaluator(parameters), set(model.variables)
    masks = [
        np.ptp(flatten_draws(evaluate(variable.symbol)), axis=0) == 0
        if variable in model_variables
        else [True] * len(variable.labels)
        for variable in variables
    ]
    return np.concatenate(masks)
