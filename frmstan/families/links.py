"""Link functions, each defined by its inverse, which maps the linear predictor to the parameter."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from frmstan.ir.constraints.bounds import POSITIVE, REAL, UNIT_INTERVAL, Bounds
from frmstan.ir.expr import Expr
from frmstan.ir.functions import elementwise as f


@dataclass(frozen=True)
class Link:
    """A link function. `inverse` maps a linear predictor to values in `inverse_range`."""

    name: str
    inverse: Callable[[Expr], Expr]
    inverse_range: Bounds
    # The link itself. Defined only for links that brms applies to the response to compute default priors.
    forward: Callable[[Expr], Expr] | None = None
    notation: str = ""  # the link as a `Notation` template; without one, an equation shows the inverse


def _invert_softit(x: Expr) -> Expr:
    """Return the inverse softit link of `x`: `softplus(x) / (1 + softplus(x))`."""
    return f.inv_logit(f.log(f.log1p_exp(x)))


LINKS = {
    link.name: link
    for link in (
        Link("identity", lambda x: x, REAL, forward=lambda y: y),
        Link("log", f.exp, POSITIVE, forward=f.log, notation="log({})"),
        Link("inverse", f.inv, REAL, forward=f.inv, notation="1 / {}"),
        Link("sqrt", f.square, POSITIVE, forward=f.sqrt),
        Link("1/mu^2", f.inv_sqrt, POSITIVE, forward=f.inv_square, notation="1 / {}^2"),
        Link("softplus", f.log1p_exp, POSITIVE),
        Link("squareplus", lambda x: f.exp(f.asinh(x / 2)), POSITIVE),  # (x + sqrt(x^2 + 4)) / 2 would cancel
        Link("logm1", lambda x: 1 + f.exp(x), Bounds(1), notation="log({} - 1)"),
        Link("log1p", f.expm1, Bounds(-1), notation="log(1 + {})"),
        Link("logitm1", lambda x: 1 + f.inv_logit(x), Bounds(1, 2)),
        Link("tan_half", lambda x: 2 * f.atan(x), Bounds(-math.pi, math.pi)),
        Link("logit", f.inv_logit, UNIT_INTERVAL, notation="logit({})"),
        Link("probit", f.Phi, UNIT_INTERVAL, notation="probit({})"),
        Link("probit_approx", lambda x: f.inv_logit(x * (1.5976 + 0.07056 * f.square(x))), UNIT_INTERVAL),
        Link("cloglog", f.inv_cloglog, UNIT_INTERVAL, notation="cloglog({})"),
        Link("cauchit", lambda x: 0.5 + f.atan(x) / math.pi, UNIT_INTERVAL),
        Link("softit", _invert_softit, UNIT_INTERVAL),
    )
}

PROBABILITY_LINKS = ("logit", "probit", "probit_approx", "cloglog", "cauchit", "softit", "identity", "log")
POSITIVE_LINKS = ("log", "identity", "softplus", "squareplus")
