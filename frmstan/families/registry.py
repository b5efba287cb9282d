"""Family lookup: discovery of the built-in families, and parsing of family specifications in brms's syntax."""

import copyreg
import importlib
import pkgutil
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from frmstan.errors import FrmstanError, emit_warning, format_suggestion
from frmstan.families.combinators.mixture import make_mixture_family
from frmstan.families.combinators.zero_inflation import make_hurdle_family, make_zero_inflated_family
from frmstan.families.custom import parse_custom_family
from frmstan.families.family import Family
from frmstan.formula.literals import drop_null_arguments, read_elements, read_integer
from frmstan.formula.parser import parse_expression
from frmstan.formula.syntax import Binary, Call, Logical, Name, Node, Number, String

_CATALOG_PACKAGE = "frmstan.families.catalog"
_MAX_COMPONENTS = 50
# Suggestions for names from R, Bambi, glmmTMB, flexsurv and Stan that do not resemble the equivalent brms name.
# The keys are in lower case, without separators.
_BRMS_EQUIVALENTS = {
    **dict.fromkeys(("t", "tfamily", "studentt"), "student"),
    **dict.fromkeys(("wald", "invgauss", "invgaussian"), "inverse.gaussian"),
    **dict.fromkeys(("laplace", "asymmetriclaplace", "quantile"), "asym_laplace"),
    **dict.fromkeys(("llogis", "fisk"), "loglogistic"),
    **dict.fromkeys(("nb", "nbinom", "negativebinomial"), "negbinomial"),
    **dict.fromkeys(("ordinal", "orderedlogistic", "orderedlogit", "polr", "clm"), "cumulative"),
    "zip": "zero_inflated_poisson",
    **dict.fromkeys(("zinb", "zeroinflatednegativebinomial"), "zero_inflated_negbinomial"),
    **dict.fromkeys(("binary", "logit"), "bernoulli"),
    **dict.fromkeys(("norm", "linear"), "gaussian"),
    "coxph": "cox",
    "gev": "gen_extreme_value",
    "lnorm": "lognormal",
    "exp": "exponential",
}
_UNSUPPORTED_FAMILY_REMEDIES = {
    "logistic": "For logistic regression, use 'bernoulli' or 'binomial'. For event times, use 'loglogistic'.",
    "probit": "It is a link, as in \"bernoulli(link = 'probit')\".",
    **dict.fromkeys(("multinormal", "mvnormal"), "Give each response a formula, as in mvbind(y1, y2) ~ x."),
    "quasipoisson": "For overdispersed counts, use 'negbinomial' or 'nbinom1'.",
    "quasibinomial": "For overdispersed proportions, use 'beta_binomial'.",
}
_COMBINATORS_BY_PREFIX = {
    "zero_inflated_": make_zero_inflated_family,
    "zi_": make_zero_inflated_family,
    "hurdle_": make_hurdle_family,
    "hu_": make_hurdle_family,
}


@cache
def get_families() -> dict[str, Family]:
    """Return every `Family` defined in the `catalog` package, keyed by name."""
    families: dict[str, Family] = {}
    for module in pkgutil.iter_modules(importlib.import_module(_CATALOG_PACKAGE).__path__):
        attributes = vars(importlib.import_module(f"{_CATALOG_PACKAGE}.{module.name}")).values()
        families |= {family.name: family for family in attributes if isinstance(family, Family)}
    return families


def to_family(family: object) -> Family:
    """Return `family` unchanged if it is a `Family`, or parse it as R code if it is a string."""
    if isinstance(family, Family):
        return family
    if not isinstance(family, str):
        raise FrmstanError(
            "family must be a string such as \"binomial(link = 'probit')\" or an object from frmstan.families, "
            f"not {family!r}."
        )
    return _parse_family(parse_expression(family))


# A family holds closures, which cannot be pickled, so it is pickled and copied as its text.
copyreg.pickle(Family, lambda family: (to_family, (family.text,)))


def mixture(*components: object, nmix: int | Sequence[int] = 1, order: str | bool | None = None) -> Family:
    """Create a finite mixture of the families `components`, each repeated `nmix` times.

    `order` is "mu" to constrain the components' intercepts to increase, or "none".
    """
    counts = list(nmix) if isinstance(nmix, Sequence) else [nmix] * len(components)
    if len(counts) != len(components) or not all(type(count) is int and count > 0 for count in counts):
        raise FrmstanError(f"nmix must be a positive integer, or one for each family, not {nmix!r}.")
    if not 2 <= sum(counts) <= _MAX_COMPONENTS:
        raise FrmstanError(f"A mixture must have 2 to {_MAX_COMPONENTS} components, as in mixture(gaussian, nmix = 2).")
    order = ("mu" if order else "none") if isinstance(order, bool) else order
    if order not in (None, "mu", "none"):
        raise FrmstanError(f"order must be 'mu' or 'none', not {order!r}.")
    return make_mixture_family(
        [to_family(component) for component, count in zip(components, counts, strict=True) for _ in range(count)], order
    )


def _parse_mixture(call: Call) -> Family:
    """Parse `call`, a call to `mixture()`, into a mixture family."""
    options = drop_null_arguments(replace(call, args=(), keyword_indices=()).bind_arguments("nmix", "order"))
    counts = [read_integer(element, 1, _MAX_COMPONENTS) for element in read_elements(options.get("nmix", Number(1)))]
    order = options.get("order")
    return mixture(
        *map(_parse_component, call.args),
        nmix=counts if len(counts) > 1 else counts[0],
        order=None if order is None else order.value if isinstance(order, Logical) else _get_token_text(order),
    )


def _parse_component(node: Node) -> Family:
    """Parse `node` as a mixture component. As in R, a bare name is a function that is called with no arguments."""
    is_bare_name = isinstance(node, Name) or (isinstance(node, Binary) and node.op == "::")
    return _parse_family(Call(str(node), (), span=node.span) if is_bare_name else node)


def _parse_family(node: Node) -> Family:
    """Parse `node`, which is a family's name or a call such as `binomial(link = 'probit')`, into a family."""
    if not isinstance(node, Call):
        return _require_family(_get_token_text(node), node)
    node = replace(node, function=node.function.removeprefix("brms::").removeprefix("stats::"))
    if node.function == "mixture":
        return _parse_mixture(node)
    if node.function == "custom_family":
        return parse_custom_family(node)
    arguments = list(node.args)
    keywords = {key: _get_token_text(value) for key, value in node.keywords}
    if len(keywords) < len(node.keywords):
        raise node.build_error("An argument of the family is given twice. Remove the duplicate.")
    if node.function != "brmsfamily":
        family = _require_family(node.function, node)
    elif "family" in keywords:
        family = _require_family(keywords.pop("family"), node)
    elif arguments:
        family = _require_family(_get_token_text(arguments[0]), arguments.pop(0))
    else:
        raise node.build_error("brmsfamily() needs the name of a family, as in brmsfamily('gaussian').")
    if arguments and "link" not in keywords:
        keywords["link"] = _get_token_text(arguments.pop(0))
    if arguments:
        raise arguments[0].build_error("Pass this argument by name, as in link_sigma = 'softplus'.")
    if family.r_default_link and node.function == family.name and "link" not in keywords:
        keywords["link"] = family.r_default_link
        emit_warning(
            f"{family.name}() has the {family.r_default_link} link, as in R, and so does an unquoted {family.name} in "
            f"R syntax. For brms's default {family.link} link, write {family.name}(link = '{family.link}')."
        )
    return family(**keywords)


def _get_token_text(node: Node) -> str:
    """Return the text of `node`, which must be a name, a string or a number."""
    if isinstance(node, Name):
        return node.text
    if isinstance(node, String):
        return node.value
    if isinstance(node, Number):
        return str(node)
    raise node.build_error('Expected a name or a quoted string, as in "poisson" or "binomial(link = \'probit\')".')


def _require_family(name: str, node: Node) -> Family:
    """Return the family called `name`, or raise an error at `node` that suggests similar names."""
    family = find_family(name)
    if family is None:
        raise node.build_error(describe_unknown_family(name))
    return family


def describe_unknown_family(name: str) -> str:
    """Return the error message for the unknown family `name`, with its equivalent or else all families."""
    key, families = re.sub(r"[\W_]", "", name.lower()), get_families()
    valid_names = [*sorted(families, key=str.lower), "normal", "mixture"]
    suggestion = format_suggestion(_BRMS_EQUIVALENTS.get(key, name), valid_names, len(valid_names))
    return f"frmstan has no family '{name}'. {_UNSUPPORTED_FAMILY_REMEDIES.get(key, suggestion)}"


@cache
def find_family(name: str) -> Family | None:
    """Return the family whose name or alias is `name`, ignoring case, or None.

    A prefix such as `zero_inflated_` or `hurdle_` applies that combinator to a family with a scalar response.
    """
    name = name.lower()
    for family in get_families().values():
        if name in map(str.lower, (family.name, *family.aliases)):
            return family
    for prefix, combinator in _COMBINATORS_BY_PREFIX.items():
        if (
            name.startswith(prefix)
            and (base := find_family(name.removeprefix(prefix)))
            and _is_combinator_applicable(base, combinator)
        ):
            combined = combinator(base)
            return get_families().get(combined.name, combined)
    return None


def _is_combinator_applicable(base: Family, combinator: object) -> bool:
    """Return whether `combinator` can add a point mass at zero to the family `base`."""
    if base.support.kind != "number" or base.extra_parameters or "dec" in base.required_additions:
        return False
    has_conflicting_dpar = any(dpar.name in ("zi", "hu", "zoi") or dpar.response_constraint for dpar in base.dpars)
    # A hurdle needs a base without zeros, and only a count distribution can be truncated to remove them.
    return not has_conflicting_dpar and (
        combinator is make_zero_inflated_family or base.support.is_integer or not base.support.includes_lower
    )
