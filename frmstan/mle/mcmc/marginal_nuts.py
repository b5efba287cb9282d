"""NUTS with the group effects integrated out: nutpie samples the Laplace objective through a Python callback."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from frmstan.binding.bound_model import BoundModel
from frmstan.draws.container import Draws
from frmstan.errors import FrmstanError
from frmstan.ir.expr import Array
from frmstan.mle.mcmc import results
from frmstan.mle.mcmc.inits_from_fit import clip_initial_values, compute_initial_values
from frmstan.mle.mcmc.results import ThetaBounds
from frmstan.mle.objective.objective import Objective, ObjectivePoint
from frmstan.mle.optimize.bfgs import compute_inverse_sqrt, maximize_bfgs
from frmstan.mle.solution import MLSolution
from frmstan.sampling.arguments import SampleArguments, SampleRequest

_DEFAULT_WARMUP = 300
_MODE_TOLERANCE = 1e-12  # for the conditional mode of the effects
# nutpie's name for each of Stan's sampler statistics.
_NUTPIE_STAT_NAMES = {
    "lp__": "logp",
    "accept_stat__": "mean_tree_accept",
    "stepsize__": "step_size",
    "treedepth__": "depth",
    "n_leapfrog__": "n_steps",
    "divergent__": "diverging",
    "energy__": "energy",
}
# Maps the sampler's coordinates `z` to `x`, the Jacobian, its log determinant, and the log determinant's gradient.
_SamplerTransform = Callable[[Array], tuple[Array, Array, float, Array]]


def run_marginal_posterior_nuts(solution: MLSolution, model: BoundModel, arguments: SampleArguments) -> Draws:
    """Sample the marginal posterior of `model` with `arguments`, starting from the estimates in `solution`.

    The parameters of `model` may differ from those of the fit, because priors can set bounds and constants.
    """
    if model.specification.sample_prior == "only":
        raise FrmstanError('With sample_prior="only" there is no likelihood to approximate. Omit laplace=True.')
    request, objective = _build_request(arguments), Objective(model.ir, include_priors=True, flat_on_natural_scale=True)
    initial_values = clip_initial_values(compute_initial_values(solution), model)
    values = objective.evaluate_variables(np.zeros((1, objective.parameter_vector.size)))
    for variable, value in values.items():
        if variable.symbol.depends_on_parameters and all(label in initial_values for label in variable.labels):
            values[variable] = np.reshape([initial_values[label] for label in variable.labels], value.shape, order="F")
    x = objective.parameter_vector.unconstrain_draws(Draws(model, values, 1).create_evaluator())[0]
    point = objective.evaluate(np.nan_to_num(x))
    if not math.isfinite(point.value):
        raise FrmstanError(
            "The posterior density is zero at the fit's estimates. Change the priors, or omit laplace=True."
        )
    point, _ = maximize_bfgs(objective.evaluate, point, objective.estimate_curvature, objective.parameter_vector, 1e-3)
    transform = _make_whitening_transform(objective, point)
    points, stats, provenance = _run_nutpie(objective, point, True, transform, request)
    provenance["target"] = "the posterior" + (", with effects integrated out (Laplace)" if objective.laplace else "")
    return results.build_draws(
        solution, model, objective.evaluate_variables(points), request.options.chains, stats, "", provenance
    )


def run_marginal_likelihood_nuts(
    solution: MLSolution, theta_bounds: ThetaBounds | None, arguments: SampleArguments
) -> Draws:
    """Sample the marginal likelihood of `solution` with `arguments`, without priors and within any `theta_bounds`."""
    request, objective = _build_request(arguments), solution.unstandardized_objective
    point = solution.unstandardize_point(solution.interior_point)
    if theta_bounds is None:
        transform = _make_whitening_transform(objective, point)
    else:
        transform = _make_bounded_transform(solution, theta_bounds)
    points, stats, provenance = _run_nutpie(objective, point, False, transform, request)
    theta_draws, chain_count = solution.theta_map.from_unstandardized(points), request.options.chains
    provenance["target"] = results.describe_target_density(
        solution, include_priors=False, is_marginal=True, theta_bounds=theta_bounds
    )
    provenance |= theta_bounds.diagnose_draws(solution.theta_map.labels, theta_draws) if theta_bounds else {}
    values = objective.evaluate_variables(points)
    return results.build_draws(
        solution, solution.likelihood_only_model, values, chain_count, stats, "", provenance, theta_draws
    )


def _build_request(arguments: SampleArguments) -> SampleRequest:
    """Return the request for `arguments`. Raise `FrmstanError` if they set initial values or an engine."""
    for name in ("init", "backend", "cmdstan"):
        if getattr(arguments, name) is not None:
            raise FrmstanError(f"laplace=True runs nutpie from the fit's estimates, so omit {name}.")
    return SampleRequest.from_arguments(arguments)


def _make_whitening_transform(objective: Objective, point: ObjectivePoint) -> _SamplerTransform:
    """Return the affine transform in which `objective` is approximately standard normal around `point`."""
    covariance_factor, zero_gradient = compute_inverse_sqrt(objective.estimate_curvature(point)), np.zeros(len(point.x))
    return lambda z: (point.x + covariance_factor @ z, covariance_factor, 0.0, zero_gradient)


def _make_bounded_transform(solution: MLSolution, theta_bounds: ThetaBounds) -> _SamplerTransform:
    """Return the tanh transform that keeps `solution.theta` within `theta_bounds`."""

    def transform(z: Array) -> tuple[Array, Array, float, Array]:
        tanh_z = np.tanh(z / theta_bounds.se_multiplier)
        derivatives = theta_bounds.half_widths * (1 - tanh_z**2) / theta_bounds.se_multiplier
        x = solution.theta_map.to_unstandardized(theta_bounds.center + theta_bounds.half_widths * tanh_z)
        return (
            x,
            solution.theta_map.inverse_matrix * derivatives,
            float(np.log(derivatives).sum()),
            -2 * tanh_z / theta_bounds.se_multiplier,
        )

    return transform


class _UndefinedDensityError(Exception):
    """The exception that makes nutpie treat a point as a divergence."""

    is_recoverable = True


def _run_nutpie(
    objective: Objective,
    initial_point: ObjectivePoint,
    include_priors: bool,
    transform: _SamplerTransform,
    request: SampleRequest,
) -> tuple[Array, dict[str, Array], dict[str, Any]]:
    """Sample `objective` in the coordinates of `transform`. Return draws of `x`, sampler statistics and provenance.

    Every search for the conditional mode of the effects starts from that of `initial_point`.
    """
    try:
        import nutpie
        from nutpie.compiled_pyfunc import from_pyfunc
    except ImportError as error:
        raise FrmstanError("laplace=True needs nutpie. Install it with: pip install nutpie") from error
    options, size = request.options, len(initial_point.x)

    def compute_log_density(z: Array) -> tuple[float, Array]:
        with np.errstate(all="ignore"):
            x, jacobian, log_determinant, log_determinant_gradient = transform(z)
            point = objective.evaluate(x, initial_point, _MODE_TOLERANCE, include_priors=include_priors)
            gradient = point.gradient @ jacobian + log_determinant_gradient
        is_finite = np.isfinite(point.value + log_determinant + gradient.sum())
        if not is_finite or not objective.parameter_vector.is_feasible(x):
            raise _UndefinedDensityError
        return point.value + log_determinant, gradient

    def draw_initial_point(seed: int) -> Array:
        # `z` is in standard errors. It is never exactly the mode, as nutpie derives its first metric from the gradient.
        z = max(4 * request.init_jitter, 0.01) * np.random.default_rng(seed).normal(size=size)
        while z.any() and not objective.parameter_vector.is_feasible(transform(z)[0]):
            z /= 2
        return z

    nutpie_model = from_pyfunc(
        size,
        lambda: compute_log_density,
        lambda *_: lambda z: {"x": np.ascontiguousarray(transform(z)[0])},
        [np.dtype(float)],
        [(size,)],
        ["x"],
        make_initial_point_fn=draw_initial_point,
    )
    warmup = _DEFAULT_WARMUP if request.warmup is None else request.warmup
    trace = nutpie.sample(
        nutpie_model,
        draws=options.draws * options.thin,
        tune=warmup,
        chains=options.chains,
        cores=1,  # the callback holds the GIL
        seed=options.seed,
        save_warmup=False,
        progress_bar=options.progress,
        target_accept=options.adapt_delta,
        maxdepth=options.max_treedepth,
    )
    points = trace.posterior["x"].to_numpy()[:, :: options.thin]
    if points.shape[:2] != (options.chains, options.draws):  # nutpie returns a partial trace after Ctrl-C
        raise KeyboardInterrupt
    stats = {
        stan_name: trace.sample_stats[nutpie_name].to_numpy()[:, :: options.thin].astype(float)
        for stan_name, nutpie_name in _NUTPIE_STAT_NAMES.items()
    }
    provenance = {"engine": "nutpie", "engine_version": nutpie.__version__, **request.to_provenance()}
    provenance |= {"warmup_iterations": warmup, "final_adapt_delta": options.adapt_delta}
    return points.reshape(-1, size), stats, provenance
