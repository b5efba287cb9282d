"""The part of a bound model that belongs to one response."""

from collections.abc import Mapping
from dataclasses import dataclass

from frmstan.data.model_frame import ModelFrame
from frmstan.families.family import Family
from frmstan.formula.model_formula import Formula
from frmstan.formula.syntax import Node
from frmstan.ir.expr import Expr
from frmstan.ir.model import Response
from frmstan.terms.imputed_response import ImputedResponse
from frmstan.terms.term_kind import PredictorBuilder


@dataclass(frozen=True, eq=False)
class Submodel:
    """One response's formula, family, rows and IR, as prediction needs them."""

    formula: Formula
    family: Family
    frame: ModelFrame  # the rows that this response uses
    predictor_builders: tuple[PredictorBuilder, ...]
    response: Response
    link_scale_predictors: Mapping[str, Expr]  # for every parameter with a linear or non-linear formula
    nlpars: tuple[str, ...]
    # For a mixture: each component's log membership probability, up to an additive constant in each row.
    component_log_probabilities: tuple[Expr, ...]
    imputed_response: ImputedResponse | None
    integer_covariates: tuple[Node, ...] = ()  # the arguments of Stan functions that must be integers
