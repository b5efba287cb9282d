"""The left-hand side of a formula: the response and the addition terms after `|`, validated against the family."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from frmstan.errors import format_names, format_suggestion
from frmstan.families.family import Family
from frmstan.families.registry import get_families
from frmstan.formula.literals import drop_null_arguments
from frmstan.formula.model_formula import Formula
from frmstan.formula.syntax import Call, Node


@dataclass(frozen=True)
class _AdditionSignature:
    """The argument names of an addition term, in positional order. The first `required_count` are required."""

    column_arguments: tuple[str, ...]
    option_arguments: tuple[str, ...] = ()
    required_count: int = 1


_SIGNATURES = {
    "trials": _AdditionSignature(("x",)),
    "dec": _AdditionSignature(("x",)),
    "rate": _AdditionSignature(("denom",)),
    "se": _AdditionSignature(("x",), ("sigma",)),
    "weights": _AdditionSignature(("x",), ("scale",)),
    "cens": _AdditionSignature(("x", "y2")),
    "trunc": _AdditionSignature(("lb", "ub"), required_count=0),
    "thres": _AdditionSignature(("x", "gr"), required_count=0),
    "cat": _AdditionSignature(("x",)),
    "subset": _AdditionSignature(("x",)),
    "mi": _AdditionSignature(("sdy",), required_count=0),
    "bhaz": _AdditionSignature(("gr",), ("df", "degree", "intercept"), required_count=0),
}
_VARIADIC_ADDITIONS = ("vint", "vreal")  # these pass any number of columns to a custom family
_EXAMPLE_ARGUMENTS = {"trials": "n", "dec": "choice"}


@dataclass(frozen=True)
class ResponseSpec:
    """A response, and the arguments by name of each of its `additions`. `vint(a, b)` becomes "vint1" and "vint2"."""

    response: Node
    additions: Mapping[str, Mapping[str, Node]]

    @classmethod
    def from_formula(cls, formula: Formula, family: Family) -> ResponseSpec:
        """Parse the left-hand side of `formula`, and validate it against `family`."""
        additions: dict[str, Mapping[str, Node]] = {}
        for call in formula.additions:
            for kind, arguments in _parse_addition(call).items():
                _validate_addition(kind, call, family)
                if kind in additions:
                    raise call.build_error(f"{kind}() is given twice. Remove one.")
                additions[kind] = arguments
        spec = cls(formula.response, additions)
        _validate_response_spec(spec, family)
        return spec

    @property
    def response_columns(self) -> tuple[Node, ...]:
        """The arguments of a `cbind()` response, or else the response alone."""
        return self.response.children if _is_cbind(self.response) else (self.response,)

    @property
    def required_expressions(self) -> list[Node]:
        """The expressions in which a missing value drops the row."""
        option_names = (name for signature in _SIGNATURES.values() for name in signature.option_arguments)
        excluded_names = {"y2", "sdy", *option_names}
        addition_nodes = (
            node
            for arguments in self.additions.values()
            for name, node in arguments.items()
            if name not in excluded_names
        )
        return [*(() if "mi" in self.additions else self.response_columns), *addition_nodes]

    @property
    def nullable_expressions(self) -> list[Node]:
        """The expressions in which a missing value does not drop the row: `y2`, `sdy` and a response with `mi()`."""
        imputed_columns = self.response_columns if "mi" in self.additions else ()
        return [
            *filter(None, (self.get_addition_argument("cens", "y2"), self.get_addition_argument("mi", "sdy"))),
            *imputed_columns,
        ]

    def get_addition_argument(self, kind: str, name: str = "x") -> Node | None:
        """Return the argument `name` of the addition `kind`, or None if either is absent."""
        return self.additions.get(kind, {}).get(name)


def _is_cbind(node: Node) -> bool:
    return isinstance(node, Call) and node.function == "cbind"


def _parse_addition(call: Call) -> dict[str, Mapping[str, Node]]:
    """Return the entries of `ResponseSpec.additions` that `call` defines."""
    kind = call.function.removeprefix("resp_")
    if kind == "index":
        raise call.build_error("index(), for mi(idx = ), is not supported. Give both responses the same rows.")
    if kind in _VARIADIC_ADDITIONS:
        return {f"{kind}{number}": {"x": node} for number, node in enumerate(call.children, 1)}
    if kind not in _SIGNATURES:
        raise call.build_error(
            f"Unknown addition '{call.function}'. {format_suggestion(kind, (*_SIGNATURES, *_VARIADIC_ADDITIONS))}"
        )
    signature = _SIGNATURES[kind]
    names = (*signature.column_arguments, *signature.option_arguments)
    arguments = drop_null_arguments(call.bind_arguments(*names, required=signature.required_count))
    if not (arguments or kind == "mi") or any(name not in arguments for name in names[: signature.required_count]):
        expected_names = signature.column_arguments[: signature.required_count or None]
        raise call.build_error(f"{call.function}() needs the argument {' or '.join(expected_names)}.")
    return {kind: arguments}


def _validate_addition(kind: str, call: Call, family: Family) -> None:
    """Raise an error at `call` if `family` does not support the addition `kind`."""
    if kind in ("weights", "subset", *family.required_additions, *family.optional_additions) or (
        kind == "mi" and _is_continuous(family)
    ):
        return
    if kind == "mi":
        raise call.build_error(
            f"mi() needs a continuous response, and is not supported for the {family.name} family. Remove it."
        )
    supporting_names = [
        name
        for name, candidate in get_families().items()
        if kind in (*candidate.required_additions, *candidate.optional_additions)
    ]
    if family.custom_arguments and kind in ("se", "rate"):
        remedy = 'pass its column with vreal(), and add "vreal1[n]" to custom_family(vars=)'
    elif family.custom_arguments or not supporting_names:
        remedy = "give custom_family() a log_cdf" if kind in ("cens", "trunc") else "name it in custom_family(vars=)"
    else:
        remedy = f"use a family such as {format_names(supporting_names[:4])}"
    raise call.build_error(f"The {family.name} family does not support {call.function}(). Remove it, or {remedy}.")


def _is_continuous(family: Family) -> bool:
    """Check whether a missing response of `family` can be sampled as an ordinary continuous parameter."""
    support, has_extra_inputs = family.support, family.extra_parameters or family.required_additions
    is_unsupported = has_extra_inputs or any(
        dpar.response_constraint or dpar.name.rstrip("0123456789") == "zi" for dpar in family.dpars
    )
    return support.kind == "number" and not (support.is_integer or support.includes_lower or is_unsupported)


def _validate_response_spec(spec: ResponseSpec, family: Family) -> None:
    """Raise an error if `spec` has conflicting additions, or lacks the columns or additions that `family` needs."""
    response = spec.response
    if "mi" in spec.additions and "cens" in spec.additions:
        raise response.build_error("mi() and cens() cannot be combined. Remove one.")
    if family.support.kind == "composition":
        if len(spec.response_columns) < 2:
            raise response.build_error(
                f"The {family.name} family needs a column for each category: cbind(a, b, c) ~ ..."
            )
    elif _is_cbind(response):
        if "trials" in family.required_additions:
            raise response.build_error("Write successes | trials(total), as in brms, instead of cbind().")
        raise response.build_error(
            f"The {family.name} family takes one column. "
            "For several, use multinomial (counts) or dirichlet (proportions)."
        )
    for kind in (kind for kind in family.required_additions if kind not in spec.additions):
        example = re.sub(r"\d+", "", kind) + f"({_EXAMPLE_ARGUMENTS.get(kind, '...')})"
        hint = " For a response of 0s and 1s, use the bernoulli family." if family.name.endswith("binomial") else ""
        raise response.build_error(
            f"The {family.name} family needs {kind}(), as in '{response} | {example} ~ ...'.{hint}"
        )
