"""Label switching: permutations of a mixture's components.

Ordering the intercepts identifies the components only if the intercepts differ. If a narrow and a wide component have
similar means, the ordering constraint splits one mode into two parts with opposite labels. The parts are sampled as two
modes, and then relabeled to match, which does not change the distribution of the mixture.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import permutations

import numpy as np

from frmstan.ir.constraints.bounds import flatten_draws, unflatten_draws
from frmstan.ir.constraints.ordered import Ordered
from frmstan.ir.evaluator import Evaluator
from frmstan.ir.expr import Array, get_concrete_shape
from frmstan.ir.model import ModelIR, Variable
from frmstan.sampling.modes.risks import get_mean_predictors
from frmstan.sampling.modes.segments import has_distinct_location
from frmstan.sampling.recovery import compute_log_joint

type VariableValues = dict[Variable, Array]

_MAX_COMPONENTS = 6
_SUMMARY_DRAWS = 200


def count_mixture_components(model: ModelIR) -> int:
    """Return the number of components of the model's mixture, or 1 unless it has exactly one mixture."""
    mixtures = [response for response in model.responses if response.is_mixture]
    return len(get_mean_predictors(mixtures[0])) if len(mixtures) == 1 else 1


def permute_labels(model: ModelIR, labels: Sequence[str], order: Sequence[int]) -> list[str]:
    """Return `labels` with the parameters of component k renamed to those of `order[k]`. Indices start at 0."""
    names = {name for response in model.responses if response.is_mixture for name in response.dpars}

    def rename_parameter(match: re.Match[str]) -> str:
        is_component = match[0] in names and int(match[2]) <= len(order)
        return f"{match[1]}{order[int(match[2]) - 1] + 1}" if is_component else match[0]

    return [re.sub(r"([A-Za-z]+)(\d+)", rename_parameter, label) for label in labels]


def align_labels(
    model: ModelIR, modes: Sequence[VariableValues], regions: Sequence[Array]
) -> list[tuple[int, VariableValues]]:
    """Return, for each of `modes`, the index of the first mode that equals it up to labels, and its relabeled draws.

    `regions` has the indices of the draws that belong to each mode.
    """
    is_ordered = any(isinstance(parameter.constraint, Ordered) for parameter in model.parameters)
    aligned = list(enumerate(modes))
    if not is_ordered or not 1 < count_mixture_components(model) <= _MAX_COMPONENTS:
        return aligned
    samples = []
    for values, indices in zip(modes, regions, strict=True):
        indices = indices[np.linspace(0, len(indices) - 1, _SUMMARY_DRAWS).astype(int)]
        samples.append({variable: value[indices] for variable, value in values.items()})
    for index, sample in enumerate(samples):
        targets = [target for target in range(index) if aligned[target][0] == target]
        for order, permuted in _iterate_symmetries(model, sample):
            if matches := [target for target in targets if _is_same_mode(permuted, samples[target])]:
                aligned[index] = matches[0], _permute_values(model, modes[index], order)
                break
    return aligned


def _iterate_symmetries(model: ModelIR, values: VariableValues) -> Iterator[tuple[Sequence[int], VariableValues]]:
    """Yield each permutation that leaves the joint density at `values` unchanged, with the permuted values."""
    labels = [label for variable in values for label in variable.labels]
    for order in list(permutations(range(count_mixture_components(model))))[1:]:
        if set(permute_labels(model, labels, order)) == set(labels):
            permuted = _permute_values(model, values, order)
            if np.allclose(_evaluate_log_joint(model, permuted), _evaluate_log_joint(model, values), rtol=1e-9):
                yield order, permuted


def _permute_values(model: ModelIR, values: VariableValues, order: Sequence[int]) -> VariableValues:
    """Return `values` with the mixture components permuted by `order`."""
    labels = [label for variable in values for label in variable.labels]
    columns = (column for value in values.values() for column in flatten_draws(value).T)
    by_label = dict(zip(permute_labels(model, labels, order), columns, strict=True))
    return {
        variable: unflatten_draws(
            np.column_stack([by_label[label] for label in variable.labels]), get_concrete_shape(variable.symbol)
        )
        for variable in values
    }


def _evaluate_log_joint(model: ModelIR, values: Mapping[Variable, Array]) -> Array:
    """Return the log joint density of `model` at the first three draws of `values`."""
    first_draws = {variable.symbol: value[:3] for variable, value in values.items()}
    return compute_log_joint(model, Evaluator(first_draws, model.inverse_transforms))


def _is_same_mode(first: VariableValues, second: VariableValues) -> bool:
    return not has_distinct_location(*compute_median_and_scale(first), *compute_median_and_scale(second))


def compute_median_and_scale(values: VariableValues) -> tuple[Array, Array]:
    """Return the median and a robust sd of every column of `values`."""
    lower, median, upper = np.quantile(np.hstack(list(map(flatten_draws, values.values()))), [0.16, 0.5, 0.84], axis=0)
    return median, (upper - lower) / 2
