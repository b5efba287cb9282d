"""Classifies the differences between an edited program and the generated one, by what each statement depends on."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from frmstan.codegen.names import sanitize_identifier
from frmstan.codegen.program import Program
from frmstan.draws.edits import LATENT, LIKELIHOOD, PRIOR
from frmstan.editing.dataflow import TARGET_INPUT, TargetTerm, trace_dataflow
from frmstan.families.distributions.continuous import std_normal
from frmstan.ir.expr import Data, Expr, Let, Parameter, Size, StdNormalDraw, Symbol, is_call_to
from frmstan.ir.model import ModelIR
from frmstan.ir.prediction_hooks import HasRowLatents
from frmstan.ir.traversal import find_nodes, has_any_node, walk_nodes
from frmstan.user_code.program_source import OUTPUT_BLOCKS, ProgramSource


@dataclass(frozen=True)
class SourceChanges:
    """The differences that the statements of an edited program show."""

    changes: frozenset[str] = frozenset()  # of the density
    redefined_names: frozenset[str] = frozenset()  # the generated program's outputs that may have other values
    has_only_likelihood_terms: bool = False  # whether every changed statement depends on the observations


def compare_sources(program: Program, source: ProgramSource) -> SourceChanges:
    """Return how `source` differs from the generated `program`."""
    original = ProgramSource(program.code)
    parameter_level_names, latent_names = _find_boundary_names(program)
    original_flow, edited_flow = (
        trace_dataflow(item, parameter_level_names | latent_names, program.lowered.parameter_names.values())
        for item in (original, source)
    )
    original_terms, edited_terms = Counter(original_flow.terms), Counter(edited_flow.terms)
    removed, added = list((original_terms - edited_terms).elements()), list((edited_terms - original_terms).elements())
    observation_names = _find_observation_names(program)

    def classify_term(term: TargetTerm) -> str:
        inputs = term.value.inputs
        return LIKELIHOOD if inputs & observation_names else LATENT if inputs & latent_names else PRIOR

    def count_likelihood_densities(terms: Iterable[TargetTerm]) -> int:
        return sum(1 + term.density_count for term in terms if classify_term(term) == LIKELIHOOD)

    roles = set(map(classify_term, (*removed, *added)))
    changes = set(roles)
    # A latent statement or an additional density, such as one of the predictor, may also act as a prior.
    if LATENT in roles or count_likelihood_densities(added) > count_likelihood_densities(removed):
        changes.add(PRIOR)
    # The predictions of these terms for new rows depend on the distribution of their latent variables.
    terms = (term for predictor in program.plan.model.predictors for term in predictor.terms)
    if LATENT in roles and any(isinstance(term, HasRowLatents) for term in terms):
        changes.add(LIKELIHOOD)
    redefined_names = (
        name
        for name in original.parse_declarations(*OUTPUT_BLOCKS)
        if name not in edited_flow.values or edited_flow.values[name].digest != original_flow.values[name].digest
    )
    return SourceChanges(frozenset(changes), frozenset(redefined_names), roles == {LIKELIHOOD})


def find_latent_parameters(model: ModelIR) -> set[Parameter]:
    """Return the parameters of `model` whose distribution is a latent density, such as random effects."""
    latent_parameters = {block.effects for block in model.blocks}
    for expr in (density.expr for density in model.densities if density.role == "latent"):
        parameters = find_nodes(Parameter, expr)
        latent_parameters |= {item for item in parameters if _has_data_size(item) or item in expr.args[:1]}
    priors = (density.expr for density in model.densities if density.role == "prior")
    return latent_parameters - set(find_nodes(Parameter, *priors))


def _has_data_size(expr: Expr) -> bool:
    return any(isinstance(dim, Size) for dim in expr.shape)


def _find_boundary_names(program: Program) -> tuple[set[str], set[str]]:
    """Return the Stan names of the variables of `program` that stand for parameters, and for latent variables.

    A reparameterization computes them from data, but a density of them alone is not a likelihood.
    """
    plan, lowered = program.plan, program.lowered
    latent_parameters = find_latent_parameters(plan.model)
    latent_nodes: set[Expr] = set()
    roots: set[Expr] = set()
    for symbol in (*plan.model.parameters, *(variable.symbol for variable in plan.model.variables)):
        if not find_nodes(StdNormalDraw, expr := plan.substitute_parameters(symbol)):
            (latent_nodes if has_any_node(symbol, latent_parameters) else roots).add(expr)
    for density in plan.target_densities:
        if density.role == "latent" and is_call_to(density.expr, std_normal.log_density):
            latent_nodes.update(walk_nodes(density.expr.args, lambda node: not isinstance(node, Symbol)))
    parameter_level_nodes = {
        node
        for node in walk_nodes(roots, lambda node: node not in latent_nodes)
        if node in roots or not (node in latent_nodes or _has_data_size(node))
    }
    latent_nodes |= set(plan.parameters) - parameter_level_nodes
    exact_names: dict[Expr, str] = dict(lowered.parameter_names.items())
    exact_names |= {plan.substitute_parameters(item.symbol): name for item, name in lowered.variable_names.items()}

    def collect_names(nodes: Iterable[Expr]) -> set[str]:
        symbols = (node for node in nodes if isinstance(node, Let | Parameter) and node.depends_on_parameters)
        return {exact_names.get(symbol) or sanitize_identifier(symbol.name) for symbol in symbols}

    return collect_names(parameter_level_nodes), collect_names(latent_nodes)


def _find_observation_names(program: Program) -> set[str]:
    """Return the Stan data of `program`, except the constants of priors and the sizes of parameters."""
    model = program.plan.model
    priors = (density.expr for density in model.densities if density.role == "prior")
    constants: set[object] = set(find_nodes(Data, *priors, *(variable.symbol for variable in model.variables)))
    constants.update(dim for parameter in (*model.parameters, *program.plan.parameters) for dim in parameter.shape)
    row_counts = {response.row_count for response in model.responses}
    return {TARGET_INPUT} | {
        name
        for name, symbol in program.lowered.data_symbols.items()
        if symbol not in constants or not row_counts.isdisjoint((symbol, *symbol.shape))
    }
