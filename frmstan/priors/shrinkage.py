"""Global-local shrinkage priors, which set the scales of many parameters jointly: regularized horseshoe and R2D2."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from frmstan.errors import FrmstanError
from frmstan.families.distributions.continuous import beta, inv_gamma, student_t
from frmstan.formula.literals import drop_null_arguments, read_elements, read_flag, read_positive_number
from frmstan.formula.syntax import Call
from frmstan.ir.constraints.bounds import POSITIVE, UNIT_INTERVAL
from frmstan.ir.constraints.simplex import Simplex, dirichlet
from frmstan.ir.expr import Array, Data, Expr, Parameter, const, let
from frmstan.ir.functions.elementwise import inv_sqrt, inv_square, log, sqrt, square
from frmstan.ir.model import Density, PriorStatement, Variable


@dataclass(frozen=True)
class ShrinkageContext:
    """The properties of a linear predictor that a shrinkage prior depends on."""

    scale_count: int  # the number of shrunk parameters
    row_count: int
    name_suffix: str  # appended to parameter names, such as "" or "_sigma"
    residual_sd: Expr  # 1 if the prior is not scaled by a residual sd


@dataclass(frozen=True)
class ShrinkageHierarchy:
    """The `scales` of the shrunk parameters, with the hyperparameters and densities that define them."""

    scales: Expr
    parameters: list[Parameter]
    densities: list[Density]
    variables: list[Variable]
    prior_statements: list[PriorStatement]
    local_parameter: Parameter  # the vector of local hyperparameters, which is not an output variable
    recover_local_parameter: Callable[[Expr], Expr]  # computes `local_parameter` from `scales`


class ShrinkagePrior(Protocol):
    """The common interface of `Horseshoe` and `R2D2`."""

    @property
    def main(self) -> bool:
        """Whether this instance's arguments are used when several classes share the prior."""

    @property
    def autoscale(self) -> bool:
        """Whether the prior is scaled by the residual sd."""

    def build_hierarchy(self, context: ShrinkageContext) -> ShrinkageHierarchy:
        """Build the hyperparameters, densities and scales for the predictor that `context` describes."""


@dataclass(frozen=True)
class Horseshoe:
    """The regularized horseshoe prior of Piironen and Vehtari (2017)."""

    df: float = 1
    scale_global: float = 1
    df_global: float = 1
    scale_slab: float = 2
    df_slab: float = 4
    par_ratio: float | None = None
    autoscale: bool = True
    main: bool = False

    def build_hierarchy(self, context: ShrinkageContext) -> ShrinkageHierarchy:
        suffix, section = context.name_suffix, "horseshoe prior"
        local_scales = Parameter(f"hs_local{suffix}", POSITIVE, shape=(context.scale_count,), section=section)
        global_scale = Parameter(f"hs_global{suffix}", POSITIVE, section=section)
        slab = Parameter(f"hs_slab{suffix}", POSITIVE, comment="relative variance of large effects", section=section)
        global_prior_scale: Expr = const(self.scale_global)
        if self.par_ratio is not None:
            value = np.asarray(self.par_ratio / math.sqrt(context.row_count))
            global_prior_scale = Data(
                f"hs_scale_global{suffix}", value, lower=0, comment="par_ratio / sqrt(N)", section=section
            )
        slab_precision, half_df = 1 / (self.scale_slab**2 * slab), self.df_slab / 2

        def draw_slab(rng: np.random.Generator, count: int) -> Array:
            return half_df / rng.gamma(half_df, size=count)

        return ShrinkageHierarchy(
            inv_sqrt(inv_square(global_scale * local_scales) + slab_precision),
            [local_scales, global_scale, slab],
            [
                Density(
                    "prior",
                    student_t(self.df_global, 0, global_prior_scale * context.residual_sd).log_density(global_scale),
                ),
                Density("prior", log(2)),
                Density("prior", inv_gamma(half_df, half_df).log_density(slab)),
                Density("latent", student_t(self.df, 0, 1).log_density(local_scales)),
                Density("latent", context.scale_count * log(2)),
            ],
            [Variable("hs", symbol, (symbol.name,)) for symbol in (global_scale, slab)],
            [PriorStatement(slab.name, (slab.name,), draw_slab)],
            local_scales,
            lambda scales: inv_sqrt(inv_square(scales) - slab_precision) / global_scale,
        )


@dataclass(frozen=True)
class R2D2:
    """The R2D2 prior of Zhang, Naughton, Bondell and Reich (2020), with normal coefficients as in brms."""

    mean_R2: float = 0.5
    prec_R2: float = 2
    cons_D2: tuple[float, ...] = (0.5,)
    autoscale: bool = True
    main: bool = False

    def build_hierarchy(self, context: ShrinkageContext) -> ShrinkageHierarchy:
        suffix, count, section = context.name_suffix, context.scale_count, "R2D2 prior"
        if len(self.cons_D2) not in (1, count):
            raise FrmstanError(
                f"cons_D2 of R2D2() has {len(self.cons_D2)} values, but the prior covers {count} parameters. "
                "Give one value, or one per parameter."
            )
        r_squared = Parameter(
            f"R2D2_R2{suffix}", UNIT_INTERVAL, comment="proportion of variance explained", section=section
        )
        proportions = Parameter(
            f"R2D2_phi{suffix}", Simplex(), shape=(count,), comment="variance proportions", section=section
        )
        variance = let(f"R2D2_tau2{suffix}", square(context.residual_sd) * r_squared / (1 - r_squared), "", section)
        values = np.broadcast_to(self.cons_D2, count)
        concentrations = Data(
            f"R2D2_cons_D2{suffix}",
            values,
            shape=(count,),
            lower=0,
            comment="Dirichlet concentrations",
            section=section,
        )
        a, b = self.mean_R2 * self.prec_R2, (1 - self.mean_R2) * self.prec_R2
        return ShrinkageHierarchy(
            sqrt(variance * proportions),
            [r_squared, proportions],
            [
                Density("prior", beta(a, b).log_density(r_squared)),
                Density("latent", dirichlet(proportions, concentrations)),
            ],
            [Variable("R2D2", symbol, (symbol.name,)) for symbol in (r_squared, variance)],
            [PriorStatement(r_squared.name, (r_squared.name,), lambda rng, size: rng.beta(a, b, size))],
            proportions,
            lambda scales: square(scales) / variance,
        )


SHRINKAGE_PRIORS: Mapping[str, type[Horseshoe | R2D2]] = {"horseshoe": Horseshoe, "R2D2": R2D2}


def parse_shrinkage_prior(call: Call) -> ShrinkagePrior:
    """Parse `call`. The fields of `Horseshoe` and `R2D2` are brms's argument names, which saved priors contain."""
    prior_class = SHRINKAGE_PRIORS[call.function]
    values: dict[str, object] = {}
    for name, node in drop_null_arguments(call.bind_arguments(*prior_class.__dataclass_fields__)).items():
        if name in ("autoscale", "main"):
            values[name] = read_flag(node, True)
        elif name == "cons_D2":
            values[name] = tuple(map(read_positive_number, read_elements(node)))
        elif name == "mean_R2" and read_positive_number(node) >= 1:
            raise node.build_error("mean_R2 must lie between 0 and 1.")
        else:
            values[name] = read_positive_number(node)
    return prior_class(**values)  # type: ignore[arg-type]
