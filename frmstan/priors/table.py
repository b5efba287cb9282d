"""The prior tables of `get_prior()` and `prior_summary()`, and the description of the default priors."""

import html
from collections.abc import Callable
from typing import Any, ClassVar

import pandas as pd

from frmstan.errors import FrmstanError, format_names
from frmstan.ir.constraints.bounds import REAL
from frmstan.ir.evaluator import evaluate_constant
from frmstan.ir.expr import Expr, Symbol
from frmstan.priors.distribution import FLAT_PRIOR
from frmstan.priors.key import PRIOR_KEY_COLUMNS, PriorKey
from frmstan.priors.resolver import PriorResolver, ResolvedPrior

_COLUMNS = ["prior", *PRIOR_KEY_COLUMNS, "lb", "ub", "source"]
_ROUTE_DESCRIPTIONS = {"sample": "sample(), whose defaults are brms's", "fit": "mle(), which uses no priors"}


class PriorTable(pd.DataFrame):
    """A DataFrame that prints its title, and all of its rows."""

    _metadata: ClassVar[list[str]] = ["title"]
    title = ""

    @property
    def _constructor(self) -> Callable[..., PriorTable]:
        return PriorTable

    def __repr__(self) -> str:
        return f"{self.title}\n{self.to_string(index=False)}".strip("\n")

    def _repr_html_(self) -> Any:
        return f"<p>{html.escape(self.title)}</p>{self.to_html(index=False)}"


def build_default_prior_table(resolver: PriorResolver, route: str) -> PriorTable:
    """Return the default prior of every key of `resolver`. `route` is "sample" for MCMC or "fit" for `mle()`."""
    if not isinstance(route, str) or route not in _ROUTE_DESCRIPTIONS:
        raise FrmstanError(f"route must be one of {format_names(_ROUTE_DESCRIPTIONS)}, not {route!r}.")

    def resolve_flat_prior(key: PriorKey) -> ResolvedPrior:
        return ResolvedPrior(FLAT_PRIOR, REAL, resolver.resolve_default_prior(key).source_key, False)

    title = f'route = "{route}": the priors of {_ROUTE_DESCRIPTIONS[route]}'
    return _build_table(resolver, resolver.resolve_default_prior if route == "sample" else resolve_flat_prior, title)


def build_resolved_prior_table(resolver: PriorResolver) -> PriorTable:
    """Return the effective prior of every key of `resolver`, and then its priors with `check=False`."""
    table = _build_table(resolver, resolver.resolve_prior, "The priors used by the model")
    for code in resolver.unchecked_priors:
        table.loc[len(table)] = [code, *[""] * (len(_COLUMNS) - 2), "user"]
    return table


def build_resolved_prior_records(resolver: PriorResolver) -> list[dict[str, str]]:
    """Return the effective prior of every key of `resolver`, as dictionaries with the columns of the prior table."""
    return [dict(zip(_COLUMNS, row, strict=True)) for row in _build_rows(resolver, resolver.resolve_prior)]


def _build_table(resolver: PriorResolver, resolve: Callable[[PriorKey], ResolvedPrior], title: str) -> PriorTable:
    """Return the rows of `_build_rows(resolver, resolve)` as a table with `title`."""
    table = PriorTable(_build_rows(resolver, resolve), columns=_COLUMNS)
    table.title = title
    return table


def _build_rows(resolver: PriorResolver, resolve: Callable[[PriorKey], ResolvedPrior]) -> list[tuple[str, ...]]:
    """Return a row of `_COLUMNS` for each key of `resolver`, with the prior that `resolve` returns for it."""
    rows = []
    for key in resolver.list_prior_keys():
        resolved = resolve(key)
        source = "(vectorized)" if resolved.source_key != key else "user" if resolved.is_user_specified else "default"
        # Bounds belong to the class, so the row of a coefficient-specific default shows none.
        endpoints = (REAL if source == "default" and key.coef else resolved.bounds).finite_endpoints
        bounds = (_format_bound(endpoints[side]) if side in endpoints else "" for side in ("lower", "upper"))
        rows.append(
            (
                resolved.distribution.text or "(flat)",
                *key,
                *(("-Inf", "Inf") if resolver.is_unused(key) else bounds),
                source,
            )
        )
    return rows


def _format_bound(bound: Expr) -> str:
    return bound.name if isinstance(bound, Symbol) else f"{evaluate_constant(bound):.15g}"


def describe_default_priors(resolver: PriorResolver) -> list[str]:
    """Return a header and a line for each default prior, flat or not, and each shadowed user prior of `resolver`.

    The list is empty if there are neither.
    """
    lines = []
    resolved_priors = resolver.resolved_priors
    defaults = {
        resolved.source_key: resolved for resolved in resolved_priors.values() if not resolved.is_user_specified
    }
    for source_key in filter(defaults.__contains__, resolver.list_prior_keys()):
        distribution = defaults[source_key].distribution
        name = " of ".join(filter(None, (source_key.class_, source_key.coef, source_key.prefix)))
        if distribution.text:
            lines.append(f"  {name}: {distribution.text}{_format_prior_note(defaults[source_key])}")
        else:
            coefs = [
                key.coef for key, resolved in resolved_priors.items() if resolved.source_key == source_key and key.coef
            ]
            reason = 'by prior="flat"' if resolver.has_flat_defaults else "a proper default would depend on the units"
            lines.append(f"  {name}{f' ({format_names(coefs)})' if coefs else ''}: flat; {reason}")
    lines += [f"  your prior for {key} applies to no parameter" for key in resolver.find_shadowed_keys()]
    header = (
        "Priors: flat, as requested"
        if resolver.has_flat_defaults
        else 'Priors: the defaults of brms 2.23 (prior="flat" opts out)'
    )
    return [header, *lines] if lines else []


def _format_prior_note(resolved: ResolvedPrior) -> str:
    """Return a suffix for the text of `resolved`: the scale of an intercept, or the value of a sole lower bound."""
    if resolved.source_key.class_ == "Intercept":
        return ", on the link scale, with the predictors at their means"
    lower = resolved.bounds.endpoints[0]
    return f", above {lower:g}" if list(resolved.bounds.finite_endpoints) == ["lower"] else ""
