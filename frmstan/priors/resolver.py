"""Resolution of the prior and the bounds of each parameter, from the defaults and the user's priors."""

import math
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, replace

from frmstan.errors import FrmstanError, emit_warning, find_closest_name, format_names
from frmstan.ir.constraints.bounds import REAL, Bounds
from frmstan.priors.distribution import FLAT_PRIOR, PriorDistribution
from frmstan.priors.key import PRIOR_KEY_COLUMNS, PriorKey
from frmstan.priors.stan_prior import parse_user_prior
from frmstan.priors.user_priors import Priors
from frmstan.user_code.values import StanValue


@dataclass(frozen=True)
class DefaultPrior:
    """The prior and bounds that apply unless the user overrides them. All bounds must be within `domain`."""

    distribution: PriorDistribution = FLAT_PRIOR
    domain: Bounds = REAL
    bounds: Bounds | None = None  # None means `domain`
    is_coef_specific: bool = False  # if true, a user prior on the class does not override `distribution`
    is_classless: bool = False  # if true, the class has no prior key of its own
    is_unused: bool = False  # if true, brms lists the key although no parameter has it


@dataclass(frozen=True)
class ResolvedPrior:
    """The effective prior and bounds for a prior key."""

    distribution: PriorDistribution
    bounds: Bounds
    source_key: PriorKey  # the key at which `distribution` was set
    is_user_specified: bool


class UnmatchedPriorError(FrmstanError):
    """The error for user priors that match no parameter. `prior_keys` holds the keys of all of them."""

    prior_keys: set[PriorKey]


class PriorResolver:
    """A registry of a model's prior keys, which resolves each against `user_priors` and the defaults.

    `shrinkable_classes` are the parameter classes that accept a shrinkage prior. The priors may name `user_data`.
    """

    def __init__(
        self, user_priors: Priors, shrinkable_classes: Container[str], user_data: Mapping[str, StanValue]
    ) -> None:
        self._shrinkable_classes = shrinkable_classes
        self.has_flat_defaults = user_priors.has_flat_defaults
        self._user_priors = {prior.prior_key: prior for prior in user_priors.items}
        self._distributions = {prior.text: parse_user_prior(prior.text, user_data) for prior in user_priors.items}
        self.unchecked_priors = user_priors.unchecked
        self._defaults: dict[PriorKey, DefaultPrior] = {}
        self.resolved_priors: dict[PriorKey, ResolvedPrior] = {}  # only for the keys of parameters

    def register_parameter(self, key: PriorKey, default: DefaultPrior) -> ResolvedPrior:
        """Register a parameter's `key` and its parent keys with `default`, and return its validated prior."""
        if not default.is_classless:
            parent_default = (
                replace(default, distribution=FLAT_PRIOR, is_coef_specific=False)
                if default.is_coef_specific
                else default
            )
            self._defaults |= dict.fromkeys(_iterate_key_hierarchy(key), parent_default)
        self._defaults[key] = default
        resolved = self.resolved_priors[key] = self.resolve_prior(key)
        _validate_resolved_prior(key, resolved, default)
        self._validate_shrinkage_prior(key, resolved, default)
        return resolved

    def register_unused_key(self, key: PriorKey, default: DefaultPrior) -> None:
        """List `key`, the reference weight of a mixture, with `default`, as brms does. It has no parameter."""
        if key in self._user_priors:
            raise FrmstanError(
                f"The prior for {key} matches no parameter, because that mixture weight is the reference. Remove it."
            )
        self._defaults[key] = replace(default, is_unused=True)

    def is_unused(self, key: PriorKey) -> bool:
        return self._defaults[key].is_unused

    def list_prior_keys(self) -> list[PriorKey]:
        """Return all registered keys, in the order of brms's prior table."""
        return sorted(
            self._defaults, key=lambda key: (key[3:], key.class_.lower(), key.group.lower(), key.coef.lower())
        )

    def resolve_default_prior(self, key: PriorKey) -> ResolvedPrior:
        """Return the prior for `key`, ignoring the user's priors."""
        default = self._defaults[key]
        source_key = key if default.is_coef_specific or default.is_classless else key.class_key
        return ResolvedPrior(default.distribution, default.bounds or default.domain, source_key, False)

    def resolve_prior(self, key: PriorKey) -> ResolvedPrior:
        """Return the effective prior for `key`: the most specific user prior that applies, or else the default."""
        resolved = default = self.resolve_default_prior(key)
        keeps_coef_default = (
            self._defaults[key].is_coef_specific and not self.has_flat_defaults and key not in self._user_priors
        )
        if self.has_flat_defaults or (key in self._user_priors and default.source_key == key):
            resolved = replace(resolved, distribution=FLAT_PRIOR, is_user_specified=key in self._user_priors)
        for source_key in reversed(list(_iterate_key_hierarchy(key))):
            if (prior := self._user_priors.get(source_key)) is None:
                continue
            if (prior.text or source_key == key.class_key) and not keeps_coef_default:
                resolved = replace(
                    resolved,
                    distribution=self._distributions[prior.text],
                    source_key=source_key,
                    is_user_specified=True,
                )
            if (prior.lb, prior.ub) != (None, None):
                lower = default.bounds.lower if prior.lb is None else prior.lb
                upper = default.bounds.upper if prior.ub is None else prior.ub
                resolved = replace(resolved, bounds=Bounds(lower, upper))
        return resolved

    @property
    def has_shrinkage_prior(self) -> bool:
        return any(distribution.shrinkage for distribution in self._distributions.values())

    def find_shadowed_keys(self) -> list[PriorKey]:
        """Return the keys of the user priors that are overridden by a more specific prior for every parameter."""
        source_keys = {resolved.source_key for resolved in self.resolved_priors.values()}
        return [key for key, prior in self._user_priors.items() if prior.text and key not in source_keys]

    def validate_user_priors(self, allows_ignored: bool = False) -> None:
        """Check the user's priors, after all parameters are registered.

        Raise `UnmatchedPriorError` if one matches no parameter. Warn if other user priors shadow it, or if its support
        does not cover the parameter's bounds. A prior that defaults shadow is an error unless `allows_ignored`, which
        is for fits saved by frmstan 0.1.0.
        """
        for key in self._user_priors:
            if key not in self._defaults:
                error = UnmatchedPriorError(f"The model has no parameter with {key}. {self._suggest_key(key)}")
                error.prior_keys = self._user_priors.keys() - self._defaults
                raise error
        for shadowed_key in self.find_shadowed_keys():
            default_keys = (key for key, resolved in self.resolved_priors.items() if not resolved.is_user_specified)
            shadowing_coefs = [key.coef for key in default_keys if shadowed_key in _iterate_key_hierarchy(key)]
            if shadowing_coefs and not allows_ignored:
                raise FrmstanError(
                    f"The prior for {shadowed_key} would have no effect, because each coefficient has its own default "
                    f"prior. Set it with coef for {format_names(shadowing_coefs)}, or remove it."
                )
            emit_warning(
                f"The prior for {shadowed_key} has no effect, because you set a more specific prior for each of its "
                "parameters."
            )
        by_source_key = {
            resolved.source_key: resolved for resolved in self.resolved_priors.values() if resolved.is_user_specified
        }
        for resolved in by_source_key.values():
            distribution = resolved.distribution.univariate
            if distribution and not distribution.support.is_superset(resolved.bounds):
                sides = zip(("lb", "ub"), distribution.support.endpoints, resolved.bounds.endpoints, strict=True)
                suggested_bounds = " and ".join(
                    f"{name} = {support_bound:g}"
                    for name, support_bound, parameter_bound in sides
                    if math.isfinite(support_bound) and support_bound != parameter_bound
                )
                emit_warning(
                    f"The prior {resolved.distribution.text} for {resolved.source_key} has zero density at values "
                    "that the parameter's bounds allow, which causes slow sampling or divergences. "
                    f"Set {suggested_bounds} on its class."
                )

    def _validate_shrinkage_prior(self, key: PriorKey, resolved: ResolvedPrior, default: DefaultPrior) -> None:
        """Raise `FrmstanError` unless any shrinkage prior for `key` covers its entire class, with no extra bounds."""
        is_shrinkable = key.class_ in self._shrinkable_classes
        source_key = resolved.source_key
        if resolved.distribution.shrinkage and (source_key.coef or source_key.group or not is_shrinkable):
            raise FrmstanError(
                f"{resolved.distribution.text} cannot be the prior for {source_key}. "
                "A shrinkage prior applies to an entire class (b, sd, sds or sdgp), with no coef or group."
            )
        class_prior = self.resolve_prior(key.class_key).distribution if key.class_key in self._defaults else FLAT_PRIOR
        if class_prior.shrinkage and (resolved.distribution != class_prior or resolved.bounds != default.domain):
            raise FrmstanError(
                f"Under {class_prior.text}, all parameters with {key.class_key} share one prior and have no bounds. "
                "Remove lb, ub and any priors on individual coefficients or groups of that class."
            )

    def _suggest_key(self, key: PriorKey) -> str:
        """Return the remedy for the unmatched `key`, which names a registered key if that is very likely meant."""
        intercept_key = key._replace(class_="Intercept", coef="")
        intercept_coef_key = key._replace(class_="b", coef="Intercept")
        dpar_intercept_key = PriorKey("Intercept", resp=key.resp, dpar=key.class_)
        candidates = [intercept_key, intercept_coef_key] if key in (intercept_key, intercept_coef_key) else []
        candidates.append(dpar_intercept_key)
        # Keys that differ only by an omitted resp, dpar or nlpar, then those that differ by an omitted group.
        candidates += [other for other in self._defaults if other[:3] == key[:3] and other.prefix and not key.prefix]
        candidates += [other for other in self._defaults if key.coef and other._replace(group="") == key]
        # A coefficient in place of the class, as in prior(normal(0, 1), x), and then a misspelling in any field.
        candidates += [] if key.coef else [key._replace(class_="b", coef=key.class_)]
        candidates.append(self._correct_spelling(key))
        closest_key = next((candidate for candidate in candidates if candidate in self._defaults), None)
        suggestion = f"Did you mean {closest_key}? " if closest_key else self._list_valid_values(key)
        return suggestion + "get_prior() lists every prior that can be set."

    def _correct_spelling(self, key: PriorKey) -> PriorKey:
        """Return `key` with each misspelled field replaced by the value that a registered key has."""
        columns = ([other[index] for other in self._defaults] for index in range(len(key)))
        return PriorKey(
            *(find_closest_name(value, values) or value for value, values in zip(key, columns, strict=True))
        )

    def _list_valid_values(self, key: PriorKey) -> str:
        """Return a sentence with the choices for the first field of `key` that no registered key continues with."""
        keys = list(self._defaults)
        for index, column in enumerate(PRIOR_KEY_COLUMNS):
            values = list(dict.fromkeys(other[index] for other in keys if other[index]))
            if key[index] and not (keys := [other for other in keys if other[index] == key[index]]):
                return f"Choose {column} from {format_names(values, 20)}. " if values else ""
        return ""


def _iterate_key_hierarchy(key: PriorKey) -> Iterator[PriorKey]:
    """Yield `key`, its group-level key and its class-level key, without duplicates."""
    yield from dict.fromkeys((key, key._replace(coef=""), key.class_key))


def _validate_resolved_prior(key: PriorKey, resolved: ResolvedPrior, default: DefaultPrior) -> None:
    """Raise `FrmstanError` if `resolved` does not suit the type and the domain that `default` declares for `key`."""
    prior = resolved.distribution
    lower, upper = resolved.bounds.endpoints
    domain_min, domain_max = default.domain.endpoints
    valid_range = f"between {domain_min:g} and {domain_max:g}" if math.isfinite(domain_max) else f"above {domain_min:g}"
    if default.distribution.lkj_shape is not None:
        if (prior.text and prior.lkj_shape is None) or resolved.bounds != default.domain:
            raise FrmstanError(f"Correlations ({key}) require a prior such as lkj(2), with no bounds.")
    elif default.distribution.concentrations is not None:
        if prior.text and prior.concentrations is None:
            raise FrmstanError(f"A simplex ({key}) requires a prior such as dirichlet(2).")
    elif prior.concentrations is not None:
        raise FrmstanError(f"{prior.text} is a prior for a simplex, such as class simo, not for {key}.")
    elif prior.lkj_shape is not None:
        raise FrmstanError(f'{prior.text} is a prior for correlations, not for {key}. Use class = "cor".')
    elif lower >= upper:
        raise FrmstanError(f"lb must be less than ub for {key}, but lb is {lower:g} and ub is {upper:g}.")
    elif not default.domain.is_superset(resolved.bounds):
        raise FrmstanError(f"The parameter with {key} must lie {valid_range}. Choose lb and ub within that range.")
    elif prior.constant_value is not None and not domain_min < prior.constant_value < domain_max:
        raise FrmstanError(f"The parameter with {key} must lie {valid_range}, so it cannot be {prior.text}.")
    elif prior.constant_value is not None and not lower <= prior.constant_value <= upper:
        raise FrmstanError(
            f"{prior.text} for {key} is outside its bounds, {lower:g} and {upper:g}. Change the constant or the bounds."
        )
    elif prior.univariate and (
        prior.univariate.support.endpoints[0] >= upper or prior.univariate.support.endpoints[1] <= lower
    ):
        raise FrmstanError(
            f"The prior {prior.text} for {key} has no mass between the bounds {lower:g} and {upper:g}. "
            "Change the prior or the bounds."
        )
