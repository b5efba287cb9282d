"""The kinds of term that formulas can use, and the lists that are derived from their declarations."""

import importlib
import pkgutil
from functools import cache

from frmstan.data.r_eval import sequences
from frmstan.data.r_eval.interpreter import FUNCTIONS
from frmstan.errors import FrmstanError
from frmstan.ir.functions.elementwise import FUNCTIONS_BY_R_NAME
from frmstan.ir.parameter_class import ParameterClass
from frmstan.terms.term_kind import TermKind

_PACKAGE = "frmstan.terms"
_SYNTAX_FUNCTIONS = ("gr", "mm", "mmc", "cbind", "mvbind")
_external_kinds: list[TermKind] = []


def register_term_kind(kind: TermKind) -> None:
    """Make `kind` available to all formulas in this process, including those of fits that are loaded later.

    Raise `FrmstanError` if one of its functions or parameter classes is already defined.
    """
    functions = {*get_term_functions(), *FUNCTIONS, *sequences.FUNCTION_NAMES, *FUNCTIONS_BY_R_NAME, *_SYNTAX_FUNCTIONS}
    for name in kind.function_names:
        if name in functions:
            raise FrmstanError(f"{name}() is already defined in formulas. Choose another name in function_names.")
    declared_names = {parameter_class.name for parameter_class in get_parameter_classes()}
    for name in (parameter_class.name for parameter_class in kind.parameter_classes):
        if name in declared_names:
            raise FrmstanError(f"The parameter class '{name}' is already declared. Remove it from parameter_classes.")
        if not name.isalnum():
            raise FrmstanError(f"The parameter class '{name}' is not alphanumeric. Use only letters and digits.")
    _external_kinds.append(kind)


def unregister_term_kind(kind: TermKind) -> None:
    """Remove `kind`, which `register_term_kind` added."""
    if kind not in _external_kinds:
        raise FrmstanError("This TermKind is not registered. Pass one that was passed to register_term_kind().")
    _external_kinds.remove(kind)


def get_term_kinds() -> list[TermKind]:
    """Return the built-in and the registered kinds, sorted by `order`."""
    return sorted((*_discover_builtin_kinds(), *_external_kinds), key=lambda kind: kind.order)


def get_term_functions() -> dict[str, TermKind]:
    """Return the kind that each formula function, such as `s` or `gp`, belongs to."""
    return {name: kind for kind in get_term_kinds() for name in kind.function_names}


def get_group_varying_functions() -> set[str]:
    """Return the functions whose coefficients can vary by group, as in `(mo(x) | g)`."""
    return {name for name, kind in get_term_functions().items() if kind.can_vary_by_group}


def get_parameter_classes() -> list[ParameterClass]:
    """Return the parameter classes of all kinds, in the order of the kinds."""
    return [parameter_class for kind in get_term_kinds() for parameter_class in kind.parameter_classes]


@cache
def _discover_builtin_kinds() -> tuple[TermKind, ...]:
    """Import the direct submodules of the package, on first use, and collect their `TERM_KINDS`."""
    submodules = pkgutil.iter_modules(importlib.import_module(_PACKAGE).__path__, f"{_PACKAGE}.")
    modules = (importlib.import_module(submodule.name) for submodule in submodules)
    return tuple(kind for module in modules for kind in getattr(module, "TERM_KINDS", ()))
