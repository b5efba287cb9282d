"""The statements that define the parameters with a formula, with their link functions."""

from collections import defaultdict
from collections.abc import Sequence

from frmstan.binding.bound_model import BoundModel
from frmstan.families.links import LINKS, Link
from frmstan.ir.expr import Const, Data, Expr, Let, Symbol, let, sum_exprs
from frmstan.ir.functions.arrays import stack
from frmstan.ir.model import GroupBlock, GroupEffectTerm, Predictor
from frmstan.ir.notation import Annotation, Notation, shorten_list

_MAX_LISTED_GROUP_COEFFICIENTS = 4


def annotate_predictors(model: BoundModel) -> dict[Expr, Annotation]:
    """Return the annotations of the predictors of `model` and of their inverse links, in the order of the formulas."""
    annotations: dict[Expr, Annotation] = {}
    for submodel in model.submodels.values():
        for builder in submodel.predictor_builders:
            dpar, symbol = builder.dpar, submodel.link_scale_predictors[builder.dpar.name]
            assert isinstance(symbol, Let)
            predictor = submodel.response.predictors.get(dpar.name)
            definition, design_annotations = _sum_terms(predictor) if predictor else (symbol.definition, {})
            link = LINKS["identity" if dpar.has_joint_link else dpar.link]
            name = builder.model_builder.format_name(dpar.name)
            annotations |= _annotate_link(symbol, definition, link, name) | design_annotations
    return annotations


def _annotate_link(symbol: Let, definition: Expr, link: Link, name: str) -> dict[Expr, Annotation]:
    """Return the annotations that define the predictor `symbol` as `link` of the parameter `name`."""
    if (value := link.inverse(symbol)) is symbol:
        return {symbol: Annotation((Notation("{} = {}", symbol, definition),), None, ())}
    parameter = Symbol(name, shape=symbol.shape)
    display: Notation | Expr
    if link.notation:
        left_side = Notation(link.notation, parameter)
        statement = Notation("{} = {}", left_side, definition)
        display = left_side if link.notation.endswith(")") else Notation("({})", left_side)
    else:
        display = Symbol(f"eta_{name}", shape=symbol.shape)
        statement = Notation('{} = {}, "with" {} = {}', parameter, link.inverse(display), display, definition)
    return {symbol: Annotation((statement,), display, ()), value: Annotation((statement,), parameter, ())}


def _sum_terms(predictor: Predictor) -> tuple[Expr, dict[Expr, Annotation]]:
    """Return the sum of the terms of `predictor`, with one annotated product for each wide set of group effects.

    A set is a block, or all blocks of a grouping factor that have one coefficient each, as those of `||` do.
    """
    term_sets: dict[GroupBlock | Data, list[GroupEffectTerm]] = defaultdict(list)
    for term in predictor.terms:
        if isinstance(term, GroupEffectTerm) and isinstance(term.covariate, Const | Data):
            term_sets[term.block if term.block.scale.shape else term.block.level_index].append(term)
    annotations: dict[Expr, Annotation] = {}
    replaced_terms: set[object] = set()
    for terms in term_sets.values():
        if len(terms) > _MAX_LISTED_GROUP_COEFFICIENTS and len(terms) >= len(terms[0].block.coefficients):
            annotations[Symbol("product", shape=terms[0].block.level_index.shape)] = _annotate_product(terms)
            replaced_terms.update(terms)
    other_addends = (term.expr for term in predictor.terms if term not in replaced_terms)
    return sum_exprs([*other_addends, *annotations]) if annotations else predictor.symbol.definition, annotations


def _annotate_product(terms: Sequence[GroupEffectTerm]) -> Annotation:
    """Return the annotation of the sum of `terms`, as the product of a design matrix and one level's effects."""
    block = terms[0].block
    suffix = "_".join(filter(None, (block.group, block.coefficients[0].prefix)))
    design = Symbol(f"Z_{suffix}", shape=block.level_index.shape)
    labels = [term.block.coefficients[term.coefficient_index].label for term in terms]
    statements = [Notation("{:all}", design, note=f"design columns: {shorten_list(labels)}")]
    effects: Symbol = block.effects
    densities: tuple[Expr, ...] = ()
    if not block.scale.shape:
        effects, densities = Symbol(f"r_{suffix}"), tuple(term.block.density.expr for term in terms)
        sds = let(f"sd_{suffix}", stack(*(term.block.scale for term in terms)))
        note = f"for each level j of {block.group} and each design column k"
        statements.append(Notation('{}[j, k] ~ normal("mean" = 0, "sd" = {:k})', effects, sds, note=note))
    return Annotation(tuple(statements), Notation("{}' {:all}[{}]", design, effects, block.level_index), densities)
