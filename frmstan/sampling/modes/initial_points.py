"""The initial points of the exploratory chains, in sampler coordinates."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial

import numpy as np

from frmstan.ir.expr import Array, Parameter
from frmstan.passes.reparameterize.joint_centering import find_joint_sets
from frmstan.sampling.adaptation import initial_values
from frmstan.sampling.adaptation.pilot_runs import PilotRunner
from frmstan.sampling.modes.optima import optimize_coordinates, optimize_point
from frmstan.sampling.modes.risks import InitialPointSource, count_initial_points, is_nonlinear
from frmstan.sampling.modes.sources import InitialValueGenerator
from frmstan.sampling.recovery import recover_parameters
from frmstan.sampling.unconstrained import to_sampler_coordinates

_BATCH_SIZE = 12  # of the candidates that the optimizer screens
_RANDOM_SOURCES = (
    InitialPointSource.UNIFORM,
    InitialPointSource.PRIOR,
    InitialPointSource.PERTURBED_SCALES,
    InitialPointSource.RANDOM_SPLIT,
)


class InitialPointGenerator:
    """Generates the initial points for `runner`. Each source perturbs `center`, the working model's estimate."""

    def __init__(self, runner: PilotRunner) -> None:
        self._runner, self._in_process_model, self._rng = runner, runner.in_process_model, runner.rng
        self._plan = plan = runner.program.plan
        self.center = self._estimate_center()
        self._value_generator = InitialValueGenerator(
            plan.model, recover_parameters(plan, self.center[None]), runner.rng
        )

    def generate(self) -> Array:
        """Return points with a finite log density from every source that the model's risk factors require."""
        counts = count_initial_points(self._plan.model)
        return np.vstack([self._generate_points(source, count) for source, count in counts.items()])

    def generate_candidates(self) -> Array:
        """Return a batch of points for the optimizer, from the random sources in the proportions of `generate`."""
        counts = count_initial_points(self._plan.model)
        sources = [source for source in _RANDOM_SOURCES if source in counts]
        weights = np.array([counts[source] for source in sources])
        batch_counts = np.ceil(_BATCH_SIZE * weights / weights.sum()).astype(int).tolist()
        points = list(map(self._generate_points, sources, batch_counts, strict=True))
        if (model := self._plan.model).blocks and any(map(is_nonlinear, model.responses)):
            points.append(self._generate_with_refitted_effects(_BATCH_SIZE))
        return np.vstack(points)

    @cached_property
    def scale_reference_point(self) -> Array:
        """A point with moderate scale parameters, even where the working model's have collapsed."""
        return np.fmax(self.center, self._generate_points(InitialPointSource.LEAST_SQUARES, 1)[0])

    def swap_components(self, points: Sequence[Array]) -> Array:
        """Return copies of `points` with adjacent mixture components swapped. Ordered vectors stay sorted."""
        swapped = []
        for point in points:
            value_generator = InitialValueGenerator(
                self._plan.model, recover_parameters(self._plan, point[None]), self._rng
            )
            values = value_generator.swap_components()
            swapped.append(self._convert_values(values, max(map(len, values.values()))))
        return np.vstack(swapped)

    def _estimate_center(self) -> Array:
        """Return the working model's estimates or, if they are infeasible, the best of a few optimized points."""
        plan, estimate = self._plan, initial_values.estimate_initial_point(self._plan)
        if np.isfinite(estimate).all() and initial_values.is_feasible(self._in_process_model, estimate[0]):
            return estimate[0]
        value_generator = InitialValueGenerator(
            plan.model, recover_parameters(plan, np.zeros_like(estimate)), self._rng
        )
        with np.errstate(all="ignore"):
            least_squares = np.nan_to_num(
                to_sampler_coordinates(plan, value_generator.generate(InitialPointSource.LEAST_SQUARES, 1, 0))
            )
        centers = np.vstack([*[estimate] * 3, least_squares])
        points = initial_values.draw_feasible_points(self._in_process_model, centers, 0.1, self._rng)
        if initial_values.has_bounded_density(plan):
            points = np.array([optimize_point(self._runner, point) for point in points])
        return points[np.argmax(self._runner.compute_log_densities(points))]

    def _generate_points(self, source: InitialPointSource, count: int) -> Array:
        """Return `count` feasible points from `source`."""
        if source is InitialPointSource.ESTIMATE:
            steps = self._rng.uniform(-2, 2, (count, self._in_process_model.unconstrained_size))
            return np.array([initial_values.shrink_step(self._in_process_model, self.center, step) for step in steps])
        with np.errstate(all="ignore"):
            return self._convert_values(
                self._value_generator.generate(source, count, self._runner.options.init_radius), count
            )

    def _generate_with_refitted_effects(self, count: int) -> Array:
        """Return `count` points from the prior, each with the latent parameters optimized given the others.

        The effects at `center` fit its non-linear parameters, so they lead the optimizer away from any other mode.
        """
        with np.errstate(all="ignore"):
            # Every second draw from the prior keeps some estimates.
            draws = self._value_generator.generate(InitialPointSource.PRIOR, 2 * count, 0)
            values = {parameter: value[::2] for parameter, value in draws.items()}
            is_latent = ~np.isfinite(to_sampler_coordinates(self._plan, values)).any(axis=0)
            points = self._convert_values(values, count)
            return np.array([optimize_coordinates(self._runner, point, is_latent) for point in points])

    def _convert_values(self, values: Mapping[Parameter, Array], count: int) -> Array:
        """Convert `count` draws of `values` to feasible points. Absent parameters are set near `center`."""
        points = np.broadcast_to(
            to_sampler_coordinates(self._plan, values),
            (count, self._in_process_model.unconstrained_size),
        )
        latent_values = self.center + self._rng.uniform(-0.1, 0.1, points.shape)
        if joint_sets := find_joint_sets(self._plan):  # the coefficients' coordinates depend on these effects
            recovered = recover_parameters(self._plan, np.where(np.isfinite(points), points, latent_values))
            effects = {block.effects: recovered[block.effects] for joint in joint_sets for block in joint.blocks}
            converted = to_sampler_coordinates(self._plan, {**effects, **values})
            points = np.where(np.isfinite(points), points, converted)
        return np.array([self._make_feasible(point) for point in np.where(np.isfinite(points), points, latent_values)])

    def _make_feasible(self, point: Array) -> Array:
        """Halve the distance from `point` to the center until the log density and its gradient are finite."""
        candidates = (self.center + (point - self.center) * 0.5**halvings for halvings in range(30))
        return next(filter(partial(initial_values.is_feasible, self._in_process_model), candidates), self.center)
