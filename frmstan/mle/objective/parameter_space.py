"""The bounds and constants of a model's priors, which define the parameter space of `mle()`."""

import math
from dataclasses import replace

import numpy as np

from frmstan.binding.bound_model import BoundModel
from frmstan.errors import FrmstanError, emit_warning
from frmstan.ir.constraints.bounds import Bounds
from frmstan.ir.expr import Array, Parameter, get_concrete_shape
from frmstan.ir.model import ModelIR
from frmstan.mle.objective.theta_map import get_labels_by_symbol
from frmstan.priors.key import PriorKey
from frmstan.priors.resolver import PriorResolver
from frmstan.priors.stan_prior import parse_user_prior
from frmstan.priors.user_priors import Prior, Priors


def is_constant_prior(prior: Prior) -> bool:
    """Return whether `prior` is `constant()`."""
    return parse_user_prior(prior.text).is_constant


def has_prior_density(priors: Priors) -> bool:
    """Return whether any of `priors` specifies a density, as opposed to only bounds or a constant."""
    return any(prior.text and not is_constant_prior(prior) for prior in priors.items)


def restrict_priors(priors: Priors, model: BoundModel) -> Priors:
    """Return `priors` with the constants of `model` added, and with bounds that lie within those of `model`.

    A constant of `model` is overridden only by a constant in `priors` for the same key or for the parameter itself.
    """
    by_key = {prior.prior_key: prior for prior in priors.items}
    constant_keys = {prior.prior_key for prior in priors.items if is_constant_prior(prior)}
    for prior_key, resolved in model.prior_resolver.resolved_priors.items():
        if resolved.distribution.is_constant and not {prior_key, resolved.source_key} & constant_keys:
            by_key[prior_key] = replace(by_key.get(prior_key, Prior("", prior_key)), text=resolved.distribution.text)
    sources = model.specification.priors, priors
    bounded_keys = dict.fromkeys(prior.prior_key for source in sources for prior in source.items if _has_bounds(prior))
    for prior_key in bounded_keys:
        lower_bounds, upper_bounds = zip(*(_get_bounds(source, prior_key) for source in sources), strict=True)
        lower = max((bound for bound in lower_bounds if bound is not None), default=None)
        upper = min((bound for bound in upper_bounds if bound is not None), default=None)
        by_key[prior_key] = replace(by_key.get(prior_key, Prior("", prior_key)), lb=lower, ub=upper)
    return replace(priors, items=tuple(by_key.values()))


def override_priors(base: Priors, overrides: Priors) -> Priors:
    """Return `base` updated with `overrides`, by key. A bound that an override omits is inherited from `base`."""
    by_key = {prior.prior_key: prior for prior in base.items}
    for prior in overrides.items:
        previous = by_key.get(prior.prior_key, prior)
        lower, upper = previous.lb if prior.lb is None else prior.lb, previous.ub if prior.ub is None else prior.ub
        by_key[prior.prior_key] = replace(prior, lb=lower, ub=upper)
    return replace(base, items=tuple(by_key.values()))


def warn_of_ineffective_priors(priors: Priors, model: BoundModel) -> None:
    """Warn of each density in `priors` that applies only to parameters that are constant in `model`."""
    for prior in priors.items:
        distributions = [
            resolved.distribution
            for prior_key, resolved in model.prior_resolver.resolved_priors.items()
            if prior.prior_key in (prior_key, prior_key._replace(coef=""), prior_key.class_key)
        ]
        is_fixed = distributions and all(distribution.is_constant for distribution in distributions)
        if is_fixed and has_prior_density(Priors((prior,))):
            emit_warning(
                f"The prior {prior.text} for {prior.prior_key} has no effect, because the model fixes it with "
                f"{distributions[0].text}. To estimate it, remove the constant from the model's priors."
            )


def relax_bounds(priors: Priors, prior_resolver: PriorResolver) -> Priors:
    """Return `priors` without the bounds that narrow a default range of `prior_resolver`.

    The optimizer enforces those bounds instead.
    """
    relaxed = []
    for prior in priors.items:
        lower, upper = prior_resolver.resolve_default_prior(prior.prior_key).bounds.endpoints
        relaxed.append(
            replace(
                prior,
                lb=prior.lb if prior.lb is not None and prior.lb < lower else None,
                ub=prior.ub if prior.ub is not None and prior.ub > upper else None,
            )
        )
    return replace(priors, items=tuple(relaxed))


def find_parameter_bounds(relaxed: ModelIR, bounded: ModelIR) -> dict[Parameter, Array]:
    """Return a row of lower and a row of upper bounds for each parameter of `relaxed` that `bounded` restricts."""
    endpoints = {name: bounds.endpoints for _, bounds, names in _find_interval_parameters(bounded) for name in names}
    parameter_bounds = {}
    for parameter, bounds, names in _find_interval_parameters(relaxed):
        if missing := [name for name in names if name not in endpoints]:
            raise FrmstanError(f"mle() cannot apply bounds to {missing[0]}. Remove lb and ub, or use sample().")
        if any(endpoints[name] != bounds.endpoints for name in names):
            parameter_bounds[parameter] = np.array([endpoints[name] for name in names]).T
    return parameter_bounds


def _find_interval_parameters(model: ModelIR) -> list[tuple[Parameter, Bounds, tuple[str, ...]]]:
    """Return each parameter of `model` with an interval constraint, that constraint, and the names of its elements.

    The names do not depend on the bounds, so they identify an element across bindings of the model.
    """
    labels = get_labels_by_symbol(model)
    return [
        (
            parameter,
            parameter.constraint,
            labels.get(parameter) or (parameter.name,) * math.prod(get_concrete_shape(parameter)),
        )
        for parameter in model.parameters
        if isinstance(parameter.constraint, Bounds)
    ]


def _has_bounds(prior: Prior) -> bool:
    return prior.lb is not None or prior.ub is not None


def _get_bounds(priors: Priors, prior_key: PriorKey) -> tuple[float | None, float | None]:
    """Return the bounds that `priors` set for `prior_key`, or else for its class."""
    by_key = {prior.prior_key: (prior.lb, prior.ub) for prior in priors.items if _has_bounds(prior)}
    return by_key.get(prior_key, by_key.get(prior_key.class_key, (None, None)))
