"""Partial centering of independent group effects with level-specific scales (`by`) or heavy tails (`dist`).

The information and the score come from the working model of a surrogate in which the derived block is a `GroupBlock`.
"""

from dataclasses import replace

from frmstan.families.distributions.continuous import normal
from frmstan.ir.constraints.bounds import POSITIVE, REAL
from frmstan.ir.expr import Data, Parameter, is_call_to, let, multiply
from frmstan.ir.functions.elementwise import sqrt, square
from frmstan.ir.model import (
    Density,
    DerivedBlock,
    DerivedGroupEffectTerm,
    GroupBlock,
    GroupEffectTerm,
    ModelIR,
    PredictorTerm,
    Response,
)
from frmstan.passes.analysis.conditional_normal import ConditionalNormal, DiagonalFactor
from frmstan.passes.analysis.standardization import Standardization
from frmstan.passes.plan import NON_CENTERED, PARTIALLY_CENTERED, Plan
from frmstan.passes.reparameterize.conditional_mean import ConditionalMean
from frmstan.passes.reparameterize.partial_centering import apply_partial_centering
from frmstan.passes.scopes import make_centering_scope
from frmstan.passes.working_model.fit import fit_working_model

_DESCRIPTION = "{} is partially centered. The centering weights are data and do not affect the posterior."


def center_derived_block(plan: Plan) -> Plan:
    """Partially center a derived block with one coefficient, if it is the only block in the model of `plan`.

    Other blocks are excluded because they could be centered or marginalized conditionally on this one.
    """
    blocks = plan.model.derived_blocks
    if len(blocks) != 1 or plan.model.blocks:
        return plan
    (block,), product, z = blocks, blocks[0].effects.args[0], blocks[0].standardized_effects
    if (
        len(block.level_indices) > 1
        or not is_call_to(product, multiply)
        or product.args[1] is not z
        or len(z.shape) > 1
    ):
        return plan
    if (fit := fit_working_model(_build_surrogate_model(plan.model, block))) is None or not fit.block_sets:
        return plan
    reason = "the effects of different levels are independent"
    decision = plan.make_decision(block.term_label, (PARTIALLY_CENTERED, NON_CENTERED), PARTIALLY_CENTERED, reason)
    if decision.value != PARTIALLY_CENTERED:
        return plan.record_decision(decision)

    sd, name, section = product.args[0], fit.block_sets[0].name, block.term_label
    comment = "approximate Fisher information, per level"
    precision = fit.information[0][:, 0, 0].clip(0)
    information = Data(f"information_{name}", precision, shape=z.shape, comment=comment, section=section)
    (score,) = ConditionalMean(plan, fit, 0).build_score_vectors(fit.information[0])
    factor = let(
        f"chol_precision_{name}", sqrt(1 + square(sd) * information), "ratio of prior sd to conditional sd", section
    )
    plan = apply_partial_centering(
        plan,
        Standardization([block.density], lambda u: {z: u[0]}, [z]),
        ConditionalNormal(DiagonalFactor(factor), [sd * score]),
        names=[f"w_{name}"],
        scope=replace(make_centering_scope(name, section, "standardized"), summary="Jacobian of the partial centering"),
        keep_densities=True,
    )
    return plan.record_decision(decision, _DESCRIPTION.format(block.term_label))


def _build_surrogate_model(model: ModelIR, block: DerivedBlock) -> ModelIR:
    """Return `model` with `block` replaced by a `GroupBlock` with one sd.

    The predictors' symbols are not updated, because the working model reads only their terms.
    """
    effects, sd = Parameter(block.effects.name, REAL, shape=block.effects.shape), Parameter("sd", POSITIVE)
    density = Density("latent", normal(0, sd).log_density(effects))
    labels = (block.term_label, block.group, block.levels, block.coefficients)
    surrogate = GroupBlock(*labels, effects, sd, density, block.level_indices[0], block.get_grouping)

    def convert_term(term: PredictorTerm) -> PredictorTerm:
        return GroupEffectTerm(surrogate, 0, *term.covariates) if isinstance(term, DerivedGroupEffectTerm) else term

    def convert_response(response: Response) -> Response:
        predictors = {
            name: replace(predictor, terms=tuple(map(convert_term, predictor.terms)))
            for name, predictor in response.predictors.items()
        }
        return replace(response, predictors=predictors)

    return replace(model, responses=tuple(map(convert_response, model.responses)), blocks=(surrogate,))
