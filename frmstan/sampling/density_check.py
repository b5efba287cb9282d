"""The log density check that follows each run. It recomputes `lp__`, because R-hat cannot detect a wrong density."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from frmstan.codegen.program import Program
from frmstan.engines.stanli.engine import InProcessModel
from frmstan.errors import FrmstanError
from frmstan.ir.constraints.bounds import flatten_draws
from frmstan.ir.evaluator import Evaluator, get_training_value
from frmstan.ir.expr import Array, Data, Parameter
from frmstan.passes.plan import Plan
from frmstan.sampling.adaptation import initial_values
from frmstan.sampling.recovery import recover_at_zero_noise
from frmstan.sampling.unconstrained import constrain_points, unconstrain_parameters

CHECK_POINT_COUNT = 8
MAX_LOG_DENSITY_ERROR = 0.01  # changes a draw's weight by 1%, which is undetectable in thousands of draws
_DIAGNOSIS_POINT_COUNT = 40
_ABSOLUTE_TOLERANCE = 1e-6
_RELATIVE_TOLERANCE = 1e4 * np.finfo(float).eps  # relative to the total magnitude of the terms
_RELATIVE_PERTURBATION = 16 * np.finfo(float).eps
_ENGINE_TOLERANCE = 2e-5  # the tolerance between two builds of the Stan math library
_NOISE_STEPS = (1e-14, 1e-12, 1e-10, 1e-8)
_NOISE_MARGIN = 10


def compute_log_target(
    plan: Plan, parameter_values: Mapping[Parameter, Array], get_data: Callable[[Data], Array] = get_training_value
) -> tuple[Array, Array]:
    """Return Stan's expected `lp__` at `parameter_values`, up to a constant, and the total magnitude of its terms.

    It is computed from the model's original densities and the Jacobians of `plan`, never from the rewritten densities.
    `get_data` returns the value of a data node.
    """
    draw_count = len(next(iter(parameter_values.values())))
    recovered, (log_jacobian,) = recover_at_zero_noise(plan, parameter_values, plan.log_jacobian)
    evaluate = Evaluator(recovered, get_data=get_data)
    terms = [
        log_jacobian,
        *(parameter.constraint.compute_log_jacobian(value) for parameter, value in parameter_values.items()),
    ]
    terms += [evaluate(density.expr) for density in plan.model.densities if density.expr.depends_on_parameters]
    log_target, magnitude = np.zeros(draw_count), np.zeros(draw_count)
    for term in terms:
        log_target += flatten_draws(term).sum(axis=1)
        magnitude += np.abs(flatten_draws(term)).sum(axis=1)
    return log_target, magnitude


def check_density(
    program: Program, data: Mapping[str, Any], parameter_values: Mapping[Parameter, Array], lp: Array, engine_name: str
) -> str:
    """Check that `lp` equals the model's log density, up to a constant, at a few draws of `parameter_values`.

    Raise `FrmstanError` if the engine sampled a different density. Return a warning message if the density is correct
    but numerically inaccurate at these draws, and otherwise an empty string.
    """
    plan = program.plan
    points, engine_lp = _select_draws(parameter_values, lp, CHECK_POINT_COUNT)
    expected, magnitude = compute_log_target(plan, points)
    if _is_constant(engine_lp - expected, _ABSOLUTE_TOLERANCE + _RELATIVE_TOLERANCE * magnitude):
        return ""

    points, engine_lp = _select_draws(parameter_values, lp, _DIAGNOSIS_POINT_COUNT)
    expected, tolerance = _compute_reference(plan, points)
    if _is_constant(engine_lp - expected, tolerance):
        return ""
    with np.errstate(invalid="ignore"):
        return _diagnose_mismatch(program, data, points, engine_lp, expected, tolerance, engine_name)


def _diagnose_mismatch(
    program: Program,
    data: Mapping[str, Any],
    points: Mapping[Parameter, Array],
    engine_lp: Array,
    expected: Array,
    tolerance: Array,
    engine_name: str,
) -> str:
    """Find out why `engine_lp` differs from `expected` at `points`, and raise or return as `check_density` does.

    A wrong density differs smoothly and at most points. Rounding errors are erratic, or occur only at extreme values.
    """
    plan = program.plan
    in_process_model, noise = _load_in_process_model(program, data), np.zeros(len(expected))
    if in_process_model:
        coordinates = unconstrain_parameters(plan, points)
        reevaluated_lp, noise = _evaluate_with_noise(in_process_model, coordinates)
        # Two evaluations of one program differ only if an engine ran a different program or different data.
        differences = _compute_deviations(engine_lp - reevaluated_lp) - tolerance - noise
        is_model_confirmed = _is_constant(reevaluated_lp - expected, tolerance + noise)
        if _is_mostly_above(differences, _ENGINE_TOLERANCE if is_model_confirmed else MAX_LOG_DENSITY_ERROR):
            raise _make_toolchain_error(engine_name, engine_lp - expected)
    errors = _compute_deviations(engine_lp - expected) - tolerance
    is_inaccurate = ~(errors < MAX_LOG_DENSITY_ERROR) & np.isfinite(tolerance)
    if not is_inaccurate.any():
        return ""
    if _is_mostly_above(errors - noise, 0) and (
        in_process_model is None or _has_mismatch_near_estimate(plan, in_process_model)
    ):
        raise _make_toolchain_error(engine_name, engine_lp - expected)
    return (
        f"The log density is numerically inaccurate at {is_inaccurate.sum()} of {len(errors)} draws that were checked, "
        f"by up to {np.nanmax(errors, initial=MAX_LOG_DENSITY_ERROR):.2g}, so the draws may be biased. The cause is "
        "not the toolchain: the chains reached extreme parameter values. Rescale the response and the predictors, or "
        "give the parameters tighter priors."
    )


def compute_density_errors(plan: Plan, points: Array, log_densities: Array) -> Array:
    """Return the signed errors of `log_densities` at `points` that exceed rounding, relative to the first point."""
    parameter_values = constrain_points(plan, points)
    with np.errstate(invalid="ignore"):
        differences = log_densities - compute_log_target(plan, parameter_values)[0]
        errors = differences - differences[0]
        if np.all(np.abs(errors) < _ABSOLUTE_TOLERANCE):
            return np.zeros(len(points))
        tolerance = _compute_reference(plan, parameter_values)[1]
        return np.sign(errors) * np.maximum(np.abs(errors) - tolerance - tolerance[0], 0)


def _select_draws(
    parameter_values: Mapping[Parameter, Array], lp: Array, count: int
) -> tuple[dict[Parameter, Array], Array]:
    """Return up to `count` evenly spaced draws of `parameter_values` and of `lp`."""
    indices = np.unique(np.linspace(0, len(lp) - 1, count).astype(int))
    return {parameter: value[indices] for parameter, value in parameter_values.items()}, lp[indices]


def _compute_reference(plan: Plan, points: Mapping[Parameter, Array]) -> tuple[Array, Array]:
    """Return the model's log density at `points`, and its rounding tolerance, which is infinite on a bound."""
    expected, magnitude = compute_log_target(plan, points)
    tolerance = _ABSOLUTE_TOLERANCE + _RELATIVE_TOLERANCE * magnitude
    with np.errstate(invalid="ignore"):
        # A draw near a bound or with a large mean loses precision on output, so add the effect of its last bits.
        for parameter, value in points.items():
            perturbed, _ = compute_log_target(plan, {**points, parameter: value * (1 - _RELATIVE_PERTURBATION)})
            tolerance += np.abs(perturbed - expected)
        changes = np.abs(compute_log_target(plan, points, _perturb_large_values)[0] - expected)
    return expected, np.nan_to_num(tolerance + changes[np.isfinite(changes)].max(initial=0), nan=np.inf, posinf=np.inf)


def _perturb_large_values(data: Data) -> Array:
    """Return the value of `data` with its elements above 1,000 in magnitude perturbed in their last bits.

    This simulates an optimizer pass that sums the rows in a different order. Only large values are affected by that,
    and they never select a branch of the density.
    """
    if data.kind != "real":
        return data.value
    perturbed = data.value * (
        1 + 4 * _RELATIVE_PERTURBATION * np.random.default_rng(0).standard_normal(np.shape(data.value))
    )
    return np.where(np.abs(data.value) > 1e3, perturbed, data.value)


def _load_in_process_model(program: Program, data: Mapping[str, Any]) -> InProcessModel | None:
    """Return `program` with `data` on the embedded engine, or None if that engine cannot load it."""
    try:
        return data if isinstance(data, InProcessModel) else InProcessModel(program.code, data, 1)
    except FrmstanError:
        return None


def _evaluate_with_noise(in_process_model: InProcessModel, points: Array) -> tuple[Array, Array]:
    """Return the log density at `points`, and a bound on its rounding error from small-step second differences."""
    log_densities, noise = np.empty(len(points)), np.empty(len(points))
    signs = np.random.default_rng(0).choice([-1, 1], points.shape[1])
    evaluate = in_process_model.log_density_gradient
    for row, point in enumerate(points):
        log_densities[row] = center = evaluate(point)[0]
        steps = (step * signs * np.maximum(np.abs(point), 1) for step in _NOISE_STEPS)
        differences = [evaluate(point + step)[0] + evaluate(point - step)[0] - 2 * center for step in steps]
        noise[row] = _NOISE_MARGIN * np.max(np.abs(differences))
    return log_densities, np.nan_to_num(noise, nan=np.inf, posinf=np.inf)


def _has_mismatch_near_estimate(plan: Plan, in_process_model: InProcessModel) -> bool:
    """Return whether `in_process_model` also differs from `plan` at moderate values, where rounding is negligible."""
    rng = np.random.default_rng(0)
    estimate = np.nan_to_num(initial_values.estimate_initial_point(plan))
    center = initial_values.draw_feasible_points(in_process_model, estimate, 0.1, rng)[0]
    steps = rng.uniform(-1, 1, (CHECK_POINT_COUNT, in_process_model.unconstrained_size))
    points = np.array([initial_values.shrink_step(in_process_model, center, step) for step in steps])
    log_densities, noise = _evaluate_with_noise(in_process_model, points)
    errors = np.abs(compute_density_errors(plan, points, log_densities))
    return _is_mostly_above(errors - noise - noise[0], _ENGINE_TOLERANCE)


def _make_toolchain_error(engine_name: str, differences: Array) -> FrmstanError:
    """Return the error for an engine whose log density differs from the model's by `differences`."""
    return FrmstanError(
        f"{engine_name} did not sample this model's density: between draws, its log density differs from the "
        f"model's by {np.ptp(differences[np.isfinite(differences)]):.3g}, which rounding does not explain. "
        "No draws are returned. Run 'frmstan cache clear' and 'frmstan doctor', and try the other backend. "
        "If that does not help, pass rewrite=False and report the model as a bug."
    )


def _compute_deviations(values: Array) -> Array:
    """Return the absolute deviations of `values` from the median of the finite ones."""
    finite = values[np.isfinite(values)]
    return np.abs(values - (np.median(finite) if finite.size else 0))


def _is_mostly_above(values: Array, threshold: float) -> bool:
    """Return whether more than half of `values` are finite and above `threshold`."""
    return bool(np.mean(np.isfinite(values) & (values > threshold)) > 0.5)


def _is_constant(values: Array, tolerance: Array) -> bool:
    """Return whether one constant is within `tolerance` of all `values`, ignoring those with infinite tolerance."""
    is_informative = np.isfinite(tolerance)
    with np.errstate(invalid="ignore"):
        lower, upper = (values - tolerance)[is_informative], (values + tolerance)[is_informative]
        return bool(is_informative.any() and lower.max() <= upper.min())
