"""Predictor terms that represent a smooth function by a basis expansion."""

from dataclasses import dataclass

from frmstan.ir.expr import Data, Expr, Let, Parameter
from frmstan.ir.functions.arrays import matmul
from frmstan.ir.model import Density, PopulationTerm
from frmstan.ir.prediction_hooks import EffectPlotSpec


@dataclass(frozen=True, eq=False)
class PenalizedBasisTerm:
    """A basis matrix times independent normal coefficients with mean zero.

    `scale` is their common sd, or a vector of sds. Because an sd may underflow to zero, the term is non-centered:
    `coefficients` is `scale` times the parameter `standardized_coefficients`, whose `density` is standard normal.
    """

    term_label: str
    basis: Data
    scale: Expr
    standardized_coefficients: Parameter
    coefficients: Let
    density: Density
    plot_spec: EffectPlotSpec

    @property
    def expr(self) -> Expr:
        return matmul(self.basis, self.coefficients)


@dataclass(frozen=True, eq=False)
class UnpenalizedBasisTerm(PopulationTerm):
    """The columns of a smooth that have unpenalized coefficients, such as its linear trend."""

    plot_spec: EffectPlotSpec
