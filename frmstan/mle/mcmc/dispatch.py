"""The selection of the target density and of the sampler for `MLFit.sample()`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from frmstan.binding.bound_model import BoundModel
from frmstan.draws.container import Draws
from frmstan.errors import FrmstanError, emit_warning, print_notice
from frmstan.mle.mcmc import likelihood_nuts, marginal_nuts, results
from frmstan.mle.mcmc.inits_from_fit import clip_initial_values, compute_initial_values
from frmstan.mle.objective.parameter_space import has_prior_density, override_priors, restrict_priors
from frmstan.mle.solution import MLSolution
from frmstan.posterior.diagnostics import warn_of_problems
from frmstan.priors.user_priors import as_priors
from frmstan.sampling.arguments import InitialEstimate, SampleArguments

_DEFAULT_INIT_JITTER = 0.25


def bind_sample_arguments(args: Sequence[Any], keywords: Mapping[str, Any]) -> SampleArguments:
    """Return the sampler's arguments from `args` and `keywords`. Chains that start at the fit get a default jitter."""
    for name in ("formula", "data", "family"):
        if name in keywords:
            raise FrmstanError(
                f"The {name} of a fit cannot be changed for sampling. Use fit.model.update({name}=...).sample()."
            )
    arguments = SampleArguments.from_call(*args, **keywords)
    if arguments.init is None and "init_jitter" not in keywords and arguments.is_default("algorithm"):
        return replace(arguments, init_jitter=_DEFAULT_INIT_JITTER)
    return arguments


def reject_unsupported_options(arguments: SampleArguments) -> None:
    """Raise `FrmstanError` if `arguments` sets an option that only the sampler of `Model.sample` supports."""
    unsupported = 'is not supported with prior="likelihood", laplace=True or check_laplace()'
    if arguments.file is not None:
        raise FrmstanError(f"file= {unsupported}. Call save() on the result of fit.sample() instead.")
    for name in ("threads", "algorithm", "executor"):
        if not arguments.is_default(name):
            raise FrmstanError(f"{name}= {unsupported}. Remove the argument.")


def sample_likelihood(
    solution: MLSolution, sample_prior: object, laplace: bool, bounds: object, arguments: SampleArguments
) -> Draws:
    """Sample the likelihood of `solution` within `bounds` standard errors. `laplace` integrates out group effects."""
    reject_unsupported_options(arguments)
    if sample_prior not in (None, False, "no"):
        raise FrmstanError('With prior="likelihood" there are no priors to draw from. Remove sample_prior.')
    theta_bounds = None if bounds is None else results.ThetaBounds.from_solution(solution, bounds)
    _warn_of_improper_priors(solution, theta_bounds is not None)
    if laplace:
        draws = marginal_nuts.run_marginal_likelihood_nuts(solution, theta_bounds, arguments)
    else:
        draws = likelihood_nuts.run_likelihood_nuts(solution, False, theta_bounds, arguments)
    warn_of_problems(draws)
    return draws


def sample_marginal_posterior(solution: MLSolution, model: BoundModel, arguments: SampleArguments) -> Draws:
    """Sample the posterior of `model` with group effects integrated out, starting at the estimates in `solution`."""
    reject_unsupported_options(arguments)
    _warn_of_boundary_estimates(solution, arguments)
    draws = marginal_nuts.run_marginal_posterior_nuts(solution, model, arguments)
    warn_of_problems(draws)
    return draws


def sample_posterior(
    solution: MLSolution, model: BoundModel, arguments: SampleArguments, sample: Callable[[SampleArguments], Draws]
) -> Draws:
    """Call `sample`, the sampler of `model`, starting at the estimates in `solution`, and add draws of `theta`."""
    _warn_of_boundary_estimates(solution, arguments)
    if arguments.init is None:
        initial_values = clip_initial_values(compute_initial_values(solution), model)
        draws = sample(replace(arguments, init=InitialEstimate(initial_values)))
        # The initial values are not recorded: they belong to this fit, and `update` may change the formula.
        arguments = replace(arguments, init_jitter=0)
    else:
        draws = sample(arguments)
    provenance = draws.provenance | {"arguments": arguments.to_record()}
    return results.build_draws(
        solution, draws.model, draws.values, draws.nchains, draws.stats, draws.program, provenance
    )


def _warn_of_boundary_estimates(solution: MLSolution, arguments: SampleArguments) -> None:
    """Warn if `arguments` has no `init` and the chains cannot start exactly at the estimates in `solution`."""
    if arguments.init is None and solution.is_se_missing.any() and solution.interior_point is not solution.point:
        emit_warning(
            "The fit is singular or on a boundary, so the chains start with the affected parameters moved into the "
            "interior of the parameter space."
        )


def _warn_of_improper_priors(solution: MLSolution, has_bounds: bool) -> None:
    """Warn that sampling the likelihood of `solution` implies improper priors. `has_bounds` selects the advice."""
    if solution.objective.log_priors:
        print_notice('prior="likelihood" omits the priors of this MAP fit.')
    advice = (
        "The bounds make them proper, but are not a substitute for informative priors."
        if has_bounds
        else "The posterior may be improper too, especially in sds and correlations, even if R-hat is close to 1."
    )
    emit_warning(
        'prior="likelihood" uses implicit improper priors, which are flat on the scale of fit.theta. '
        f"{advice} Check convergence."
    )


def resolve_prior_changes(
    solution: MLSolution, model: BoundModel, prior: object, sample_prior: object
) -> dict[str, object]:
    """Return the arguments with which to update `model` for `prior` and `sample_prior`.

    `prior` overrides the priors of a MAP fit in `solution`, which override those of `model`.
    """
    changes: dict[str, object] = {} if sample_prior is None else {"sample_prior": sample_prior}
    requested_priors, model_priors = as_priors(prior), model.specification.priors
    if requested_priors.has_flat_defaults:
        if has_prior_density(solution.priors):
            print_notice('prior="flat" omits the priors of this MAP fit.')
        changes["prior"] = override_priors(solution.constraint_priors, requested_priors)
    elif solution.priors.items:
        fit_priors = restrict_priors(override_priors(model_priors, solution.priors), solution.model_with_fit_priors)
        changes["prior"] = override_priors(fit_priors, requested_priors)
    elif requested_priors.items:
        changes["prior"] = override_priors(model_priors, requested_priors)
    return changes
