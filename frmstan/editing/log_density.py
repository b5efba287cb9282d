"""Numerical comparisons of a Stan program's log density: with another program's, and with the `lp__` of a run."""

from dataclasses import replace

import numpy as np

from frmstan.draws.edits import LIKELIHOOD
from frmstan.editing.changes import SourceChanges, compare_sources
from frmstan.editing.outputs import ProgramOutput, compute_rounding_error, perturb_values
from frmstan.engines.stanli.engine import InProcessModel
from frmstan.errors import FrmstanError, capture_warnings
from frmstan.ir.expr import Array
from frmstan.user_code.program_source import ProgramSource

_POINT_COUNT = 10  # for each of three levels of dispersion
_DISPERSION = 10
_RELATIVE_TOLERANCE = 1e-11
_ABSOLUTE_TOLERANCE = 1e-8
_ENGINE_TOLERANCE = 2e-5  # between two builds of the Stan math library
_ROUNDING_MARGIN = 3


def space_indices(draw_count: int, count: int) -> Array:
    """Return up to `count` evenly spaced indices among `draw_count` draws."""
    return np.unique(np.linspace(0, draw_count - 1, count).astype(int))


class DensityEvaluator:
    """Evaluates the log density of `source`, on the data of the program of `output`, at the draws of `output`."""

    def __init__(self, source: ProgramSource, output: ProgramOutput) -> None:
        with capture_warnings():  # a slow fallback does not matter for a few evaluations
            self._model = InProcessModel(source.text, output.program.build_data(), 1)
        self._types = {name: item.stan_type for name, item in source.parse_declarations("parameters").items()}
        self._output = output

    def evaluate_points(self, points: Array) -> Array:
        """Return the log density at each of the unconstrained `points`, or -inf where it is undefined."""
        evaluate = self._model.log_density_gradient
        return np.array([evaluate(point)[0] if np.isfinite(point).all() else -np.inf for point in points])

    def unconstrain_draws(self, rng: np.random.Generator | None = None) -> Array:
        """Return the draws as unconstrained points. With `rng`, they are first perturbed by their rounding errors."""
        output, values = self._output, {}
        for name, stan_type in self._types.items():
            value = output.values.get(name, np.empty((output.draw_count, 0)))
            values[name] = _restore_constraint(
                perturb_values(value, output.digit_count, rng) if rng else value, stan_type
            )
        draws = ({name: value[index] for name, value in values.items()} for index in range(output.draw_count))
        return np.array([self._model.unconstrain_values(draw) for draw in draws])

    def compute_residuals(self, lp: Array) -> tuple[Array, Array]:
        """Return `lp` minus the log density at each draw, less the median, and the error that rounding explains."""
        rng = np.random.default_rng(0)
        expected, *perturbed = (self.evaluate_points(self.unconstrain_draws(item)) for item in (None, rng, rng))
        with np.errstate(invalid="ignore"):
            noise = np.nan_to_num(np.abs(np.array(perturbed) - expected), posinf=0).max(axis=0)
            residuals = lp - expected
            residuals -= np.median(residuals)
        tolerance = _ROUNDING_MARGIN * (noise + np.quantile(noise, 0.9)) + _ENGINE_TOLERANCE
        return residuals, tolerance + 2 * compute_rounding_error(lp, self._output.digit_count).max()


def _restore_constraint(value: Array, stan_type: str) -> Array:
    """Return the draws `value` of `stan_type`, adjusted to satisfy an equality constraint that rounding has broken."""
    match stan_type:
        case "simplex":
            return np.asarray(value / value.sum(axis=-1, keepdims=True))
        case "cholesky_factor_corr" | "unit_vector":
            return np.asarray(value / np.linalg.norm(value, axis=-1, keepdims=True))
        case "sum_to_zero_vector":
            return np.asarray(value - value.mean(axis=-1, keepdims=True))
    return value


def identify_changes(source: ProgramSource, output: ProgramOutput) -> SourceChanges:
    """Return how `source` differs from the program of `output`. An equivalent form of the likelihood is no change.

    Priors are compared only as statements: two wide priors are numerically equal, but give different Bayes factors.
    """
    result = compare_sources(output.program, source)
    if LIKELIHOOD in result.changes and result.has_only_likelihood_terms and _has_same_density(source, output):
        return replace(result, changes=frozenset())
    return result


def _has_same_density(source: ProgramSource, output: ProgramOutput) -> bool:
    """Return whether `source` has the density of the program of `output`, at its draws and at dispersed points."""
    output = output.select_draws(space_indices(output.draw_count, _POINT_COUNT))
    try:
        evaluators = [DensityEvaluator(item, output) for item in (ProgramSource(output.program.code), source)]
    except FrmstanError:  # only CmdStan can run the program
        return False
    draws, rng = evaluators[0].unconstrain_draws(), np.random.default_rng(0)
    center = draws.mean(axis=0)
    points = np.vstack([draws, center + _DISPERSION * (draws - center), rng.uniform(-2, 2, draws.shape)])
    original, edited = (evaluator.evaluate_points(points) for evaluator in evaluators)
    if not np.isfinite([original[0], edited[0]]).all():
        return False
    tolerance = _ABSOLUTE_TOLERANCE + _RELATIVE_TOLERANCE * (abs(original[0]) + abs(edited[0]))
    return np.allclose(edited - edited[0], original - original[0], _RELATIVE_TOLERANCE, tolerance, equal_nan=True)
