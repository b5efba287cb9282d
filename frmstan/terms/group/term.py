"""The kind of term for group-level effects, which partitions the coefficients into blocks and builds each block."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace

from frmstan.errors import format_names
from frmstan.formula.syntax import Node
from frmstan.formula.term_algebra import ExpandedTerms, GroupTerm, get_variable_name
from frmstan.ir.expr import Expr, Parameter, Size, Symbol, let
from frmstan.ir.model import Bijector, Density
from frmstan.ir.parameter_class import ParameterClass
from frmstan.terms.builder import ModelBuilder
from frmstan.terms.group.blocks import BlockSpec, add_group_block
from frmstan.terms.group.coefficients import (
    GroupCoefficientSpec,
    GroupLevels,
    build_coefficient_specs,
    build_group_levels,
    get_group_data_expressions,
)
from frmstan.terms.group.covariance_builder import CovarianceBuilder
from frmstan.terms.group.covariance_structures import parse_covariance_structure
from frmstan.terms.group.derived_blocks import add_derived_blocks, list_derived_block_reasons
from frmstan.terms.group.membership import compute_group_strata
from frmstan.terms.term_kind import PredictorBuilder, TermKind


def _get_data_expressions(terms: ExpandedTerms) -> Iterable[Node]:
    """Validate the covariance structure of each group-level term in `terms`, and yield its data expressions."""
    for term in terms.group_terms:
        parse_covariance_structure(term)
        yield from get_group_data_expressions(term)


def _add_group_terms(predictor_builders: Sequence[PredictorBuilder], builder: ModelBuilder) -> None:
    """Add the group-level effects of `predictor_builders`, which span all responses."""
    _validate_term_consistency(predictor_builders)
    blocks = _partition_coefficients(predictor_builders)
    block_counts = Counter(coefficient_specs[0].term.group_name for coefficient_specs in blocks)
    levels_cache: dict[tuple[str, Size], GroupLevels] = {}

    def get_levels(spec: GroupCoefficientSpec) -> GroupLevels:
        key = spec.term.group_name, spec.predictor_builder.model_builder.row_count
        if key not in levels_cache:
            levels_cache[key] = build_group_levels(spec.term, spec.predictor_builder.model_builder)
        return levels_cache[key]

    derived_block_specs = []
    for coefficient_specs in blocks:
        term, builder = coefficient_specs[0].term, coefficient_specs[0].predictor_builder.model_builder
        name_suffix = (
            term.group_name
            if block_counts[term.group_name] == 1
            else f"{term.group_name}_{coefficient_specs[0].coefficient.full_label}"
        )
        block_spec = _build_block_spec(coefficient_specs, get_levels(coefficient_specs[0]), name_suffix, builder)
        if not (reasons := list_derived_block_reasons(block_spec)):
            add_group_block(block_spec, builder, get_levels)
        elif all(get_levels(spec) is block_spec.levels for spec in coefficient_specs):
            derived_block_specs.append(block_spec)
        else:
            raise term.node.build_error(
                f"Responses with subset() cannot share this term, because {reasons[0]}. Remove its ID."
            )
    add_derived_blocks(derived_block_specs, builder)


def _partition_coefficients(predictor_builders: Sequence[PredictorBuilder]) -> list[list[GroupCoefficientSpec]]:
    """Return the group-level coefficients of `predictor_builders`, in blocks of mutually correlated coefficients."""
    blocks: dict[object, list[GroupCoefficientSpec]] = {}
    coefficient_keys = set()
    for predictor_builder in predictor_builders:
        for term in predictor_builder.formula_terms.group_terms:
            is_independent = not term.is_correlated or parse_covariance_structure(term)[0].is_independent
            term_key = (predictor_builder, term) if term.id is None else (term.id, term.group_name)
            for spec in build_coefficient_specs(predictor_builder, term, predictor_builder.model_builder):
                coefficient_key = (term.group_name, spec.coefficient.full_label)
                if coefficient_key in coefficient_keys:
                    raise term.node.build_error(
                        f"'{spec.coefficient.full_label}' varies by {term.group_name} twice. Remove it from one of "
                        "the terms, or to keep both, group one of them by a copy of the column."
                    )
                coefficient_keys.add(coefficient_key)
                blocks.setdefault(spec if is_independent else term_key, []).append(spec)
    return list(blocks.values())


def _validate_term_consistency(predictor_builders: Sequence[PredictorBuilder]) -> None:
    """Raise an error if group-level terms of `predictor_builders` share a group name or an ID, but conflict."""
    term_by_id: dict[str, GroupTerm] = {}
    term_by_group: dict[str, GroupTerm] = {}
    for term in (term for predictor in predictor_builders for term in predictor.formula_terms.group_terms):
        other = term_by_group.setdefault(term.group_name, term)
        if (other.grouping, other.options.is_multi_membership) != (term.grouping, term.options.is_multi_membership):
            raise term.node.build_error(
                f"This grouping factor differs from that of {other.node}, but both are called {term.group_name}. "
                "Rename a column."
            )
        if other.options.by != term.options.by:
            raise term.node.build_error(
                f"This term and {other.node} have the same grouping factor, so they need the same by variable. "
                "To use different ones, group one of the terms by a copy of the column."
            )
        other = term if term.id is None else term_by_id.setdefault(term.id, term)
        if other.group_name != term.group_name:
            raise term.node.build_error(
                f"The ID '{term.id}' already belongs to {format_names([other.group_name])}. Use another ID here."
            )
        if (other.is_correlated, other.options) != (term.is_correlated, term.options):
            raise term.node.build_error(
                f"This term shares the ID '{term.id}' with {other.node}. Give both terms the same options."
            )


def _build_block_spec(
    coefficient_specs: Sequence[GroupCoefficientSpec], levels: GroupLevels, name_suffix: str, builder: ModelBuilder
) -> BlockSpec:
    """Add the covariance parameters of `coefficient_specs` to `builder` for each stratum; return the block's spec."""
    term = coefficient_specs[0].term
    (structure, arguments), formula_text = parse_covariance_structure(term), _format_block_formula(coefficient_specs)
    if len(coefficient_specs) < structure.min_coefficients:
        raise term.node.build_error(
            "This covariance structure needs two or more coefficients, such as the levels of 0 + factor(time)."
        )
    stratum_suffixes = [""]
    if term.options.by:
        by_name = "".join(map(get_variable_name, term.options.by))
        by_name = f"cbind{by_name}" if term.options.is_multi_membership else by_name
        stratum_labels = compute_group_strata(builder.frame, term).labels
        stratum_suffixes = [":" + "".join(f"{by_name}{label}".split()) for label in stratum_labels]
        if len(set(stratum_suffixes)) < len(stratum_suffixes):
            raise term.options.by[0].build_error(
                "Two levels of this by variable differ only in whitespace. Rename or merge them."
            )
    scale_by_stratum: dict[str, Expr] = {}
    bijectors: dict[Parameter, Bijector] = {}
    for stratum_suffix in stratum_suffixes:
        name = name_suffix + stratum_suffix
        is_first_stratum = stratum_suffix == stratum_suffixes[0]
        with nullcontext() if is_first_stratum else builder.transform_densities(_exclude_constant_from_lprior):
            scale = structure.build_factor(
                CovarianceBuilder(builder, coefficient_specs, name, formula_text, arguments, stratum_suffix, bijectors)
            )
        comment = "factor of the covariance" if structure.is_reduced_rank else "Cholesky factor of the covariance"
        scale_by_stratum[stratum_suffix] = (
            scale if isinstance(scale, Symbol) else let(f"scale_{name}", scale, comment, formula_text)
        )
    return BlockSpec(coefficient_specs, levels, structure, name_suffix, formula_text, scale_by_stratum, bijectors)


def _exclude_constant_from_lprior(density: Density) -> Density:
    """Return `density`, with a role that `lprior` omits if it is a constant.

    brms's `lprior` includes the truncation constants of only one stratum, but the joint density needs all of them.
    """
    return density if density.expr.depends_on_parameters else replace(density, role="jacobian")


def _format_block_formula(coefficient_specs: Sequence[GroupCoefficientSpec]) -> str:
    """Format `coefficient_specs` as one term: `(1 + Days | Subject)`, `(1 | site) on zi`, `ar1(0 + times | g)`."""
    term, coefficients = coefficient_specs[0].term, [spec.coefficient for spec in coefficient_specs]
    prefixes = {coefficient.prefix for coefficient in coefficients}
    predictor_suffix = f" on {coefficients[0].prefix}" if len(prefixes) == 1 and coefficients[0].prefix else ""
    if term.structure_call is not None and term.structure_call.function not in ("us", "diag"):
        slopes = (":".join(map(str, variables)) for variables in term.effects.population_terms)
        effects = ["1" if term.effects.has_intercept else "0", *slopes]
        return f"{term.structure_call.function}({' + '.join(effects)} | {term.group_name}){predictor_suffix}"
    labels = [coefficient.label if len(prefixes) == 1 else coefficient.full_label for coefficient in coefficients]
    effects = ["1", *labels[1:]] if labels[0] == "Intercept" else ["0", *labels]
    return f"({' + '.join(effects)} | {term.group_name}){predictor_suffix}"


GROUP_TERM_KIND = TermKind(
    order=20,
    parameter_classes=(
        ParameterClass("sd", 50, shrinkage_role="sd"),
        ParameterClass("cor", 60),
        ParameterClass("df", 70),
        ParameterClass("r", 420),
    ),
    get_data_expressions=_get_data_expressions,
    build=_add_group_terms,
    spans_responses=True,
)
