"""User-specified priors: `set_prior`, and the parser of brms's prior syntax."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

from frmstan.errors import FrmstanError
from frmstan.formula.deparse import quote_string
from frmstan.formula.literals import read_elements, read_flag, read_number
from frmstan.formula.parser import parse_expression
from frmstan.formula.syntax import Call, Constant, Name, Node, String, Unary, split_operands
from frmstan.priors.key import PRIOR_KEY_COLUMNS, PriorKey
from frmstan.priors.stan_prior import parse_user_prior
from frmstan.user_code.tokens import Snippet
from frmstan.validation import validate_boolean

_ARGUMENT_NAMES = ("prior", *PRIOR_KEY_COLUMNS, "lb", "ub")
_CHOLESKY_CLASSES = {"L": "cor", "Lme": "corme", "Lrescor": "rescor", "Lcortime": "cortime"}
_PRIOR_FUNCTION_NAMES = ("prior", "prior_", "prior_string", "set_prior")
_USAGE_HINT = (
    "Use set_prior(), a list or sum of its results, 'flat', "
    'or a string in brms syntax such as "prior(normal(0, 1), class = b)".'
)


@dataclass(frozen=True)
class Prior:
    """One user specification: the distribution `text` and the bounds for `prior_key`."""

    text: str
    prior_key: PriorKey
    lb: float | None = None
    ub: float | None = None

    def __str__(self) -> str:
        bounds = (f", {name} = {bound!r}" for name, bound in (("lb", self.lb), ("ub", self.ub)) if bound is not None)
        return f"set_prior({quote_string(self.text)}, {self.prior_key}{''.join(bounds).replace('inf', 'Inf')})"


@dataclass(frozen=True, repr=False)
class Priors:
    """A collection of user priors, combined with `+`. With `has_flat_defaults`, all other parameters are flat."""

    items: tuple[Prior, ...] = ()
    has_flat_defaults: bool = False
    unchecked: tuple[str, ...] = ()  # the Stan statements of the priors with `check=False`

    def __post_init__(self) -> None:
        prior_keys = set()
        for prior in self.items:
            if prior.prior_key in prior_keys:
                raise FrmstanError(f"There are two priors for {prior.prior_key}. Remove one.")
            prior_keys.add(prior.prior_key)

    def __add__(self, other: object) -> Priors:
        other_priors = as_priors(other)
        has_flat_defaults = self.has_flat_defaults or other_priors.has_flat_defaults
        return Priors(self.items + other_priors.items, has_flat_defaults, self.unchecked + other_priors.unchecked)

    def __radd__(self, other: object) -> Priors:
        return self if isinstance(other, int) and other == 0 else as_priors(other) + self  # sum() starts from 0

    @property
    def text(self) -> str:
        """The priors in brms syntax, which `as_priors` can parse."""
        prior_texts = [str(prior) for prior in self.items]
        prior_texts += [f"set_prior({quote_string(code)}, check = FALSE)" for code in self.unchecked]
        return " + ".join(["flat", *prior_texts] if self.has_flat_defaults else prior_texts)

    def __repr__(self) -> str:
        return self.text or "no priors"


def set_prior(
    prior: str,
    class_: str = "b",
    coef: str = "",
    group: str = "",
    resp: str = "",
    dpar: str = "",
    nlpar: str = "",
    lb: float | str | None = None,
    ub: float | str | None = None,
    check: bool = True,
) -> Priors:
    """Specify a `prior`, the bounds `lb` and `ub`, or both, as in brms.

    `class_`, `coef`, `group`, `resp`, `dpar` and `nlpar` select the parameters; `model.get_prior()` lists the valid
    combinations. The most specific prior applies: a coefficient's, then a group's, then the class's. An empty `prior`
    is flat. It may be any Stan density, and may name the model's parameters and `stanvars`. With `check=False`, `prior`
    is a Stan statement for the model block, such as "target += normal_lpdf(tau | 0, 10)".
    """
    for name, value in zip(_ARGUMENT_NAMES, (prior, class_, coef, group, resp, dpar, nlpar), strict=False):
        if not isinstance(value, str):
            raise FrmstanError(f"{name} of set_prior() must be a string, not {value!r}.")
    prior_key = PriorKey(_CHOLESKY_CLASSES.get(class_, class_), coef, group, resp, "" if dpar == "mu" else dpar, nlpar)
    lower, upper = _parse_bound("lb", lb), _parse_bound("ub", ub)
    if not validate_boolean("check", check):
        if any(prior_key[1:]) or (lower, upper) != (None, None) or not prior.strip():
            raise FrmstanError(
                "With check=False, prior is a Stan statement, and no other argument applies. Remove them."
            )
        return Priors(unchecked=(Snippet.from_text(prior, "the prior with check=False").text,))
    if coef and (lower is not None or upper is not None):
        raise FrmstanError(f"Bounds apply to an entire class, not to coef '{coef}'. Set lb and ub without coef.")
    return Priors((Prior(parse_user_prior(prior).text, prior_key, lower, upper),))


def as_priors(prior: object) -> Priors:
    """Convert `prior`, which is None, `Priors`, a string in brms syntax, or a list or tuple of these, to `Priors`."""
    if prior is None:
        return Priors()
    if isinstance(prior, Priors):
        return prior
    if isinstance(prior, str):
        return _parse_priors(parse_expression(prior)) if prior.strip() else Priors()
    if isinstance(prior, list | tuple):
        return sum(prior, Priors())
    raise FrmstanError(f"prior cannot be a {type(prior).__name__}. {_USAGE_HINT}")


def _parse_bound(name: str, value: Any) -> float | None:
    """Return `value`, the bound `name`, as a float, or None if it is None, "" or "NA"."""
    if value is None or (isinstance(value, str) and value.strip() in ("", "NA")):
        return None
    if isinstance(value, str):
        return read_number(parse_expression(value), require_finite=False)
    if isinstance(value, bool) or not isinstance(value, Real) or math.isnan(value):
        raise FrmstanError(f"{name} of set_prior() must be a number, not {value!r}.")
    return float(value)


def _parse_priors(node: Node) -> Priors:
    """Parse `node`: `flat` or a call such as `prior()`, or several of them combined with `+` or `c()`."""
    priors = Priors()
    for operand in split_operands(node, "+"):
        if operand == Name("flat"):
            priors += Priors(has_flat_defaults=True)
        elif isinstance(operand, Call) and operand.function == "c" and not operand.keywords:
            priors += [_parse_priors(item) for item in operand.args]
        elif isinstance(operand, Call) and operand.function.removeprefix("brms::") in _PRIOR_FUNCTION_NAMES:
            priors += _parse_prior_call(operand)
        else:
            raise operand.build_error(f"This prior does not specify which parameters it applies to. {_USAGE_HINT}")
    return priors


def _parse_prior_call(call: Call) -> list[Priors]:
    """Parse `call`. As in brms, a vector argument such as `coef = c("x", "z")` gives one prior per element."""
    nodes_by_name = dict(call.bind_arguments(*_ARGUMENT_NAMES, "check", required=1))
    check = read_flag(nodes_by_name.pop("check", None), True)
    arguments = {name: read_elements(node) for name, node in nodes_by_name.items()}
    prior_count = max(map(len, arguments.values()))
    if any(len(nodes) not in (1, prior_count) for nodes in arguments.values()):
        raise call.build_error(
            f"Each argument must have length 1 or {prior_count}, the length of the longest argument."
        )
    return [
        set_prior(
            **{
                "class_" if name == "class" else name: _format_argument(nodes[index % len(nodes)])
                for name, nodes in arguments.items()
            },
            check=check,
        )
        for index in range(prior_count)
    ]


def _format_argument(node: Node) -> str:
    """Return the argument `node` as a string. It may be quoted, unquoted or a one-sided formula; NULL is empty."""
    match node:
        case String(text) | Name(text):
            return text
        case Unary("~", inner):
            return _format_argument(inner)
        case Constant("NULL" | "NA"):
            return ""
    return node.deparse(exact=True)
