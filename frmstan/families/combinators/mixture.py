"""Finite mixtures of univariate distributions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from frmstan.errors import FrmstanError
from frmstan.families.distributions.base import EvaluateCallback, UnivariateDistribution, max_bound, min_bound
from frmstan.families.dpars import DPARS_BY_NAME, MEAN, Dpar
from frmstan.families.family import Family
from frmstan.families.support import Support
from frmstan.ir.constraints.bounds import UNIT_INTERVAL, Bounds
from frmstan.ir.expr import Array, Expr, as_expr, sum_exprs
from frmstan.ir.functions.elementwise import log, log_sum_exp
from frmstan.ir.notation import Notation, describe_distribution, describe_mixture

MIXTURE_WEIGHT = Dpar(
    "theta", "mixing weight", UNIT_INTERVAL, ("identity",), intercept_prior="logistic(0, 1)", has_joint_link=True
)


@dataclass(frozen=True)
class MixtureDistribution(UnivariateDistribution):
    """A mixture of `components` with the mixing probabilities `weights`."""

    components: tuple[UnivariateDistribution, ...]
    weights: tuple[Expr, ...]

    @property
    def is_discrete(self) -> bool:
        return self.components[0].is_discrete

    @property
    def support(self) -> Bounds:
        lower_bounds = (as_expr(component.support.lower) for component in self.components)
        upper_bounds = (as_expr(component.support.upper) for component in self.components)
        return Bounds(reduce(min_bound, lower_bounds), reduce(max_bound, upper_bounds))

    def build_weighted_log_probs(self, log_probability: Callable[[UnivariateDistribution], Expr]) -> tuple[Expr, ...]:
        """Return `log(weight) + log_probability(component)` for each component."""
        return tuple(
            log(weight) + log_probability(component)
            for weight, component in zip(self.weights, self.components, strict=True)
        )

    def log_density(self, y: Expr) -> Expr:
        return reduce(log_sum_exp, self.build_weighted_log_probs(lambda component: component.log_density(y)))

    def log_interval_prob(self, lower: Expr, upper: Expr) -> Expr:
        return reduce(
            log_sum_exp, self.build_weighted_log_probs(lambda component: component.log_interval_prob(lower, upper))
        )

    def mean(self) -> Expr:
        return sum_exprs(
            weight * component.mean() for weight, component in zip(self.weights, self.components, strict=True)
        )

    def draw(self, evaluate: EvaluateCallback, rng: np.random.Generator) -> Array:
        draws = np.stack([component.draw(evaluate, rng) for component in self.components])
        cumulative_weights = np.cumsum([evaluate(weight) for weight in self.weights[:-1]], axis=0)
        component_indices = (rng.random(draws.shape[1:]) > cumulative_weights).sum(axis=0)
        return np.take_along_axis(draws, component_indices[None], axis=0)[0]

    def to_notation(self, y: Expr) -> Notation:
        components = (describe_distribution(component, y) for component in self.components)
        return describe_mixture(*zip(self.weights, components, strict=True))


def make_mixture_family(components: Sequence[Family], order: str | None) -> Family:
    """Create the mixture of the families `components`. Each dpar's name ends in the number of its component.

    If `order` is None, the intercepts are ordered when all components belong to the same family.
    """
    for family in components:
        _validate_component(family, components[0])
    numbered_families = list(enumerate(components, 1))
    is_homogeneous = len({family.name for family in components}) == 1

    def build_distribution(**inputs: Expr) -> MixtureDistribution:
        distributions = (
            family.distribution_factory(
                **{dpar.name: inputs[f"{dpar.name}{k}"] for dpar in family.dpars},
                **{
                    name: inputs[name]
                    for name in (*family.required_additions, *family.optional_additions)
                    if name in inputs
                },
                **({"family_context_": inputs["family_context_"]} if family.has_stan_functions else {}),
            )
            for k, family in numbered_families
        )
        return MixtureDistribution(tuple(distributions), tuple(inputs[f"theta{k}"] for k, _ in numbered_families))

    component_dpars = [
        replace(_use_generic_priors(dpar, family), name=f"{dpar.name}{k}")
        for k, family in numbered_families
        for dpar in family.dpars
    ]
    return Family(
        f"mixture({', '.join(family.name for family in components)})",
        (*component_dpars, *(replace(MIXTURE_WEIGHT, name=f"theta{k}") for k, _ in numbered_families)),
        reduce(_intersect_supports, (family.support for family in components)),
        build_distribution,
        mean_description="the weighted mean of the components' means",
        required_additions=tuple(dict.fromkeys(name for family in components for name in family.required_additions)),
        optional_additions=tuple(
            name
            for name in components[0].optional_additions
            if all(name in family.optional_additions for family in components)
        ),
        option_values={"order": order or ("mu" if is_homogeneous else "none")},
        # As in brms, one lognormal component puts the default priors of all components on the log scale.
        prior_link=max(family.prior_link for family in components),
        has_stan_functions=any(family.has_stan_functions for family in components),
        components=tuple(components),
    )


def _use_generic_priors(dpar: Dpar, family: Family) -> Dpar:
    """Return `dpar` with the generic default priors for its name, not those specific to `family`, as brms does."""
    generic_dpar = replace(MEAN, domain=dpar.domain) if dpar.name == "mu" else DPARS_BY_NAME.get(dpar.name)
    if family.custom_arguments or dpar.is_rate or generic_dpar is None or generic_dpar.domain != dpar.domain:
        return dpar
    return replace(dpar, prior=dpar.prior and generic_dpar.prior, intercept_prior=generic_dpar.intercept_prior)


def _validate_component(family: Family, first_family: Family) -> None:
    """Raise `FrmstanError` unless `family` can be a component of a mixture that contains `first_family`."""
    has_unsupported_dpar = any(
        dpar.response_constraint == "keeping the responses in range" or dpar.name == "theta" for dpar in family.dpars
    )
    if (
        family.support.kind not in ("number", "binary")
        or family.extra_parameters
        or family.components
        or has_unsupported_dpar
    ):
        raise FrmstanError(f"The {family.name} family cannot be a component of a mixture. Choose another family.")
    if (family.support.is_integer, family.support.kind) != (first_family.support.is_integer, first_family.support.kind):
        raise FrmstanError(
            f"A mixture cannot have both {first_family.name} and {family.name}, because one takes "
            f"{first_family.support} and the other {family.support}. Choose families with the same type of response."
        )
    if family.point_masses != first_family.point_masses:
        raise FrmstanError(
            f"A mixture cannot have both {first_family.name} and {family.name}, because one has a point mass where "
            "the other has a density. Choose families with the same point masses."
        )


def _intersect_supports(first: Support, second: Support) -> Support:
    """Return the intersection of the supports `first` and `second`."""
    lower, excludes_lower = max((support.lower, not support.includes_lower) for support in (first, second))
    upper, includes_upper = min((support.upper, support.includes_upper) for support in (first, second))
    return replace(first, lower=lower, upper=upper, includes_lower=not excludes_lower, includes_upper=includes_upper)
