"""The change of variables that every form of partial centering applies. `conditional_normal` has the derivation."""

from collections.abc import Sequence

from frmstan.families.distributions.continuous import std_normal
from frmstan.ir.constraints.bounds import REAL
from frmstan.ir.expr import FunctionScope, Parameter
from frmstan.ir.model import Density
from frmstan.passes.analysis.conditional_normal import ConditionalNormal
from frmstan.passes.analysis.standardization import Standardization
from frmstan.passes.analysis.unrolled_linalg import NameBinder, leave_unnamed
from frmstan.passes.plan import Plan


def apply_partial_centering(
    plan: Plan,
    standardization: Standardization,
    conditional: ConditionalNormal,
    *,
    names: Sequence[str],
    scope: FunctionScope,
    bind_name: NameBinder = leave_unnamed,
    keep_densities: bool = False,
) -> Plan:
    """Sample the `z` of `conditional` instead of the parameters of `standardization`.

    `names` has the name of each new parameter, and `bind_name` names the standardized values `u`. The parameters'
    densities are replaced by the standard normal density of `u`, which absorbs the log-Jacobian of `standardization`.
    `keep_densities` leaves them unchanged, which is valid only if that log-Jacobian is 0. The function of `scope`
    computes the parameters and the new densities.
    """
    section = scope.section
    z = [
        Parameter(name, REAL, shape=value.shape, comment="partially centered", section=section)
        for name, value in zip(names, standardization.standardized, strict=True)
    ]
    u = conditional.transform(z, bind_name)
    inverse_map = dict(zip(z, conditional.invert(standardization.standardized), strict=True))
    log_jacobian = standardization.log_jacobian + conditional.log_jacobian
    plan = plan.reparameterize(standardization.recover_parameters(u), inverse_map, log_jacobian, scope)

    standard_normal = [Density("latent", std_normal().log_density(value), section=section, scope=scope) for value in u]
    jacobian = Density("latent", conditional.log_jacobian, "Jacobian of the partial centering", section, scope=scope)
    densities = standardization.densities
    return plan.replace_densities(densities, *(densities if keep_densities else standard_normal), jacobian)
