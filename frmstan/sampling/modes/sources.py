"""Generates initial values of the model's original parameters from each `InitialPointSource`."""

from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np

from frmstan.ir.constraints.bounds import Bounds, flatten_draws
from frmstan.ir.constraints.ordered import Ordered
from frmstan.ir.expr import Array, Parameter, const, get_concrete_shape
from frmstan.ir.model import ModelIR, is_unbounded
from frmstan.ir.traversal import find_nodes
from frmstan.sampling.modes.constrained_layout import ConstrainedLayout
from frmstan.sampling.modes.label_switching import count_mixture_components, permute_labels
from frmstan.sampling.modes.regression_sources import RegressionInitializer, get_population_terms
from frmstan.sampling.modes.risks import InitialPointSource, get_mean_predictors, is_nonlinear

_SCALE_STEP, _BOUNDED_STEP = 3.0, 1.5  # on the unconstrained scale
_SWAP_OVERSHOOT = 0.3  # as a fraction of the distance between two swapped intercepts


class InitialValueGenerator:
    """Generates initial values for `model`. Each source changes some elements of `estimate` and keeps the others."""

    def __init__(self, model: ModelIR, estimate: Mapping[Parameter, Array], rng: np.random.Generator) -> None:
        self._model, self._rng = model, rng
        self._layout = ConstrainedLayout(model)
        self._estimate = self._layout.pack(estimate)
        self._regression_initializer = RegressionInitializer(model, self._layout, estimate, rng)

    def generate(self, source: InitialPointSource, count: int, radius: float) -> dict[Parameter, Array]:
        """Return `count` draws of the parameters from `source`. `radius` applies to `InitialPointSource.UNIFORM`.

        Latent parameters are omitted, except for the random effects of a robust fit.
        """
        vectors = np.tile(self._estimate, (count, 1))
        effects: dict[Parameter, Array] = {}
        match source:
            case InitialPointSource.UNIFORM:
                for parameter, parameter_slice in self._layout.slices.items():
                    constraint, shape = parameter.constraint, get_concrete_shape(parameter)
                    unconstrained = self._rng.uniform(
                        -radius, radius, (count, constraint.get_unconstrained_size(shape))
                    )
                    vectors[:, parameter_slice] = flatten_draws(constraint.constrain(unconstrained, shape))
            case InitialPointSource.PERTURBED_SCALES:
                self._perturb_scales(vectors)
            case InitialPointSource.PRIOR:
                self._draw_from_prior(vectors)
            case InitialPointSource.LEAST_SQUARES:
                self._regression_initializer.set_least_squares_fits(vectors)
            case InitialPointSource.ROBUST_FIT:
                effects = self._regression_initializer.set_robust_fits(vectors)
            case InitialPointSource.RANDOM_SPLIT:
                self._regression_initializer.set_random_split_fits(vectors)
        return self._layout.unpack(vectors) | effects

    def swap_components(self) -> dict[Parameter, Array]:
        """Return draws for each pair of adjacent mixture components, with the parameters of that pair swapped."""
        labels, indices = list(self._index_by_label), list(self._index_by_label.values())
        component_count = count_mixture_components(self._model)
        vectors = np.tile(self._estimate, (component_count - 1, 1))
        for first, vector in enumerate(vectors):
            order = [*range(first), first + 1, first, *range(first + 2, component_count)]
            targets = [self._index_by_label.get(label, -1) for label in permute_labels(self._model, labels, order)]
            self._layout.assign_within_bounds(vector, np.array(targets), self._estimate[indices])
        return self._layout.unpack(np.vstack([vectors, *self._restore_order(vectors)]))

    def _restore_order(self, vectors: Array) -> Iterator[Array]:
        """Yield two copies of a row of `vectors` per reversed pair in an ordered vector, each moving one of the pair.

        Sorting would move both intercepts, and so take a narrow component away from its observations. In each copy,
        one component stays in place and the other moves just past it.
        """
        for parameter, parameter_slice in self._layout.slices.items():
            if isinstance(parameter.constraint, Ordered):
                for row, offset in np.argwhere(np.diff(vectors[:, parameter_slice], axis=1) < 0):
                    first = parameter_slice.start + offset
                    for fixed, moved in ((first, first + 1), (first + 1, first)):
                        vector = vectors[row].copy()
                        vector[moved] = vector[fixed] + _SWAP_OVERSHOOT * (vector[fixed] - vector[moved])
                        yield vector

    def _perturb_scales(self, vectors: Array) -> None:
        """Increase each auxiliary parameter in one row of each pair of `vectors`, and decrease it in the other."""
        model, layout = self._model, self._layout
        population_terms = [
            (predictor, term) for predictor in model.predictors for term in get_population_terms(predictor)
        ]
        mean_predictors = [predictor for response in model.responses for predictor in get_mean_predictors(response)]
        is_coefficient = np.zeros(layout.size + 1, dtype=bool)  # the last element absorbs the index -1
        is_slope = is_coefficient.copy()
        for predictor, term in population_terms:
            indices, is_intercept = layout.find_indices(term.coefficient), term.covariate is const(1)
            is_coefficient[indices], is_slope[indices] = (
                predictor in mean_predictors or not is_intercept,
                not is_intercept,
            )
        group_scales = {parameter for block in model.blocks for parameter in find_nodes(Parameter, block.scale)}
        # A narrow mixture component can collapse onto tied responses, and RANDOM_SPLIT already varies its scale.
        excluded = {value for response in model.responses if response.is_mixture for value in response.dpars.values()}
        pair_count = (len(vectors) + 1) // 2
        for parameter, parameter_slice in layout.slices.items():
            constraint, shape = parameter.constraint, get_concrete_shape(parameter)
            if isinstance(constraint, Ordered) or parameter in excluded or is_coefficient[parameter_slice].all():
                continue
            signs = self._rng.choice([-1.0, 1.0], (pair_count, constraint.get_unconstrained_size(shape)))
            signs[0] = 1 if parameter in group_scales else -1  # the first pair has the extreme variance ratios
            signs = np.stack([signs, -signs], axis=1).reshape(2 * pair_count, -1)[: len(vectors)]
            is_scale = isinstance(constraint, Bounds) and len(constraint.finite_endpoints) < 2
            unconstrained = constraint.unconstrain(layout.unpack(vectors)[parameter])
            vectors[:, parameter_slice] = flatten_draws(
                constraint.constrain(unconstrained + signs * (_SCALE_STEP if is_scale else _BOUNDED_STEP), shape)
            )
        # With a large residual scale, there may be a mode at which all slopes are near 0.
        for vector in vectors[1::4]:
            layout.assign_within_bounds(vector, np.flatnonzero(is_slope[:-1]), 0)

    def _draw_from_prior(self, vectors: Array) -> None:
        """Set `vectors` to draws from the proper priors. Every second row keeps a random half of its estimates."""
        layout = self._layout
        draws = vectors.copy()
        for parameter, parameter_slice in layout.slices.items():
            if is_unbounded(parameter) and self._is_nonlinear:  # a flat prior does not indicate the magnitude
                size = draws[:, parameter_slice].shape
                draws[:, parameter_slice] = self._rng.choice([-1, 1, 1], size) * 10 ** self._rng.uniform(-2, 3, size)
        for statement in self._model.priors:
            indices = [self._index_by_label[label] for label in statement.labels if label in self._index_by_label]
            draws[:, indices] = statement.draw(self._rng, len(draws) * len(indices)).reshape(len(draws), len(indices))
        for row, (vector, draw) in enumerate(zip(vectors, draws, strict=True)):
            is_drawn = np.ones(layout.size, dtype=bool) if row % 2 == 0 else self._rng.random(layout.size) < 0.5
            layout.assign_within_bounds(vector, np.flatnonzero(is_drawn), draw[is_drawn])

    @cached_property
    def _is_nonlinear(self) -> bool:
        return any(map(is_nonlinear, self._model.responses))

    @cached_property
    def _index_by_label(self) -> dict[str, int]:
        """The index in the parameter vector for each variable label that has one."""
        return {
            label: index
            for variable in self._model.variables
            for label, index in zip(variable.labels, self._layout.find_indices(variable.symbol), strict=False)
            if index >= 0
        }
