"""Response distributions. Each family is an attribute under its brms name: `families.binomial(link="probit")`."""

from frmstan.families.family import Family
from frmstan.families.registry import describe_unknown_family as _describe_unknown_family
from frmstan.families.registry import find_family as _find_family
from frmstan.families.registry import get_families as _get_families
from frmstan.families.registry import mixture as mixture


def __getattr__(name: str) -> Family:
    if name.startswith("_") or (family := _find_family(name)) is None:
        raise AttributeError(_describe_unknown_family(name), name=None)  # `name` stops Python's looser suggestion
    return family


def __dir__() -> list[str]:
    return ["Family", "mixture", *(name.replace(".", "_") for name in _get_families())]
