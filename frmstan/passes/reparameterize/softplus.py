"""The softplus transform of a positive quantity: `value = expm1(width * log1p_exp(raw))`.

It is exponential in `raw` below about `width`, linear up to 1, and exponential again above 1. It therefore shortens the
long left tail that the log scale gives to a posterior that extends to 0. A `width` of 1 is the log scale.
"""

from dataclasses import dataclass

from frmstan.ir.constraints.bounds import REAL
from frmstan.ir.expr import Array, Data, Expr, Parameter, let
from frmstan.ir.functions.elementwise import expm1, log, log1m_exp, log1p, log1p_exp, log_inv_logit

SOFTPLUS_JACOBIAN_SECTION = "Jacobians of the softplus transforms"


@dataclass(frozen=True, eq=False)
class SoftplusTransform:
    """The transform of the sampled parameter `raw`, with its elementwise `log_derivative`."""

    raw: Parameter
    width: Data
    value: Expr
    log_derivative: Expr

    @classmethod
    def from_widths(cls, parameter: Parameter, widths: Array) -> SoftplusTransform:
        """Create the transform with `widths`, whose symbols are named after the model's `parameter`."""
        name, shape, section = parameter.name, widths.shape, parameter.section
        comment = f"width of the softplus of {name}; 1 is the log scale"
        width = Data(f"width_{name}", widths, shape=shape, lower=0, comment=comment, section=section)
        raw = Parameter(f"raw_{name}", REAL, shape=shape, comment=f"{name} on the softplus scale", section=section)
        softplus = let(f"softplus_{name}", width * log1p_exp(raw), "", section)
        return cls(raw, width, expm1(softplus), log(width) + softplus + log_inv_logit(raw))

    def invert(self, value: Expr) -> Expr:
        """Return the `raw` that gives `value`."""
        softplus = log1p(value) / self.width
        return softplus + log1m_exp(-softplus)
