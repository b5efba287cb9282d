"""The result of binding a specification to data, which every later layer takes as its model."""

from collections.abc import Mapping
from dataclasses import dataclass

from frmstan.binding.rescor import CorrelatedResiduals
from frmstan.binding.spec import ModelSpecification
from frmstan.binding.submodel import Submodel
from frmstan.data.model_frame import ModelFrame
from frmstan.ir.expr import Expr
from frmstan.ir.model import ModelIR
from frmstan.priors.resolver import PriorResolver


@dataclass(frozen=True, eq=False, repr=False)
class BoundModel:
    """A specification with its IR, its model frame, its resolved priors and a submodel for each response."""

    specification: ModelSpecification
    ir: ModelIR
    frame: ModelFrame
    prior_resolver: PriorResolver
    submodels: Mapping[str, Submodel]  # by response name
    rescor: CorrelatedResiduals | None
    missing_response_densities: tuple[Expr, ...]  # the likelihood terms that are the prior of unobserved responses
    has_proper_priors: bool
