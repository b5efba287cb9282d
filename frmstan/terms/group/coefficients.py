"""The data of a group-level term: the level indices of each row, and the covariate of each varying coefficient."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from frmstan import limits
from frmstan.data.columns import Factor
from frmstan.data.design_matrix import DesignMatrix
from frmstan.data.model_frame import ModelFrame
from frmstan.data.natural_order import compute_natural_positions
from frmstan.data.ordered_values import compute_level_times
from frmstan.formula.labels import sanitize_coef_label
from frmstan.formula.syntax import Call, Node
from frmstan.formula.term_algebra import ExpandedTerms, GroupTerm, get_variable_name
from frmstan.ir.expr import Array, Data, Expr, Size, const
from frmstan.ir.model import GroupCoefficient
from frmstan.ir.notation import Notation
from frmstan.terms.builder import ModelBuilder
from frmstan.terms.group.membership import compute_membership_weights, compute_memberships
from frmstan.terms.population import get_population_covariates, make_design_cache
from frmstan.terms.registry import get_group_varying_functions
from frmstan.terms.term_kind import PredictorBuilder

_SEQUENTIAL_STRUCTURES = ("ar1", "hetar1", "toep", "homtoep", "ou")


@dataclass(frozen=True, eq=False)
class GroupCoefficientSpec:
    """One varying coefficient, with the predictor and the formula term that it belongs to."""

    predictor_builder: PredictorBuilder
    term: GroupTerm
    coefficient: GroupCoefficient
    covariates: tuple[Expr, ...]  # one per membership, multiplied by the membership weight


@dataclass(frozen=True, eq=False)
class GroupLevels:
    """The levels of a grouping factor, and the level of each row of one response."""

    labels: tuple[str, ...]
    level_count: Size
    indices: tuple[Data, ...]  # one per membership


def get_group_data_expressions(term: GroupTerm) -> Iterable[Node]:
    """Yield the expressions that `term` evaluates on the data."""
    yield from get_population_covariates(_extract_special_and_mmc_terms(term))
    yield from (node for call in _find_mmc_calls(term) for node in call.args)
    yield from term.grouping
    yield from term.options.data_expressions


def build_coefficient_specs(
    predictor_builder: PredictorBuilder, term: GroupTerm, builder: ModelBuilder
) -> Iterator[GroupCoefficientSpec]:
    """Yield the coefficients of `term`: the intercept, the design columns, `mmc()` terms, and then special terms."""
    section = f"groups of {term.group_name}"
    weights = _make_membership_weights(term, builder, section)

    def make_spec(label: str, covariates: Iterable[Expr]) -> GroupCoefficientSpec:
        weighted = tuple(weight * covariate for weight, covariate in zip(weights, covariates, strict=False))
        coefficient = GroupCoefficient(label, predictor_builder.prefix)
        return GroupCoefficientSpec(predictor_builder, term, coefficient, weighted)

    design_terms = replace(_extract_special_and_mmc_terms(term), has_intercept=term.has_coding_intercept)
    get_design = make_design_cache(design_terms)
    labels = get_design(builder.frame).labels
    if not builder.frame.transform_state.is_first_revision:
        _validate_coefficient_count(term, len(labels) + term.effects.has_intercept)
    if term.effects.has_intercept:
        yield make_spec("Intercept", [const(1)] * len(weights))
    columns = list(enumerate(labels))
    if (times := compute_coefficient_times(term, builder.frame)) is not None:
        columns = [columns[index] for index in np.argsort(times)]
    for column_index, label in columns:
        column = builder.make_row_data(
            label, partial(_encode_column, get_design, column_index), comment=f"covariate {label}", section=section
        )
        yield make_spec(label, [column] * len(weights))
    for call in _find_mmc_calls(term):
        covariates = (
            builder.make_row_data(
                str(node), partial(ModelFrame.evaluate_numeric, node=node), comment=f"covariate {node}", section=section
            )
            for node in call.args
        )
        yield make_spec(sanitize_coef_label(str(call)), covariates)
    for special_term in _extract_special_terms(term).special_terms:
        for label, covariate in predictor_builder.special_columns[frozenset(special_term)]:
            yield make_spec(label, [covariate] * len(weights))


def _validate_coefficient_count(term: GroupTerm, count: int) -> None:
    """Raise an error if `term` has no structured covariance and its coefficient `count` exceeds the limit."""
    has_structure = term.structure_call is not None and term.structure_call.function not in ("us", "diag")
    if count > limits.MAX_GROUP_COEFFICIENTS and not has_structure:
        raise term.node.build_error(
            f"This group term has {count:,} coefficients, and the limit is {limits.MAX_GROUP_COEFFICIENTS:,}. "
            f"If a factor f with many levels is itself a grouping factor, write (1 | {term.group_name}:f)."
        )


def build_group_levels(term: GroupTerm, builder: ModelBuilder) -> GroupLevels:
    """Return the levels of the grouping factor of `term`, with level indices for the rows of `builder`."""
    grouping, section = compute_memberships(builder.frame, term), f"groups of {term.group_name}"
    level_count = Size(f"N_{term.group_name}", len(grouping.levels), f"levels of {term.group_name}", section=section)
    names = map(get_variable_name, term.grouping) if term.options.is_multi_membership else [term.group_name]
    indices = (
        builder.make_row_data(
            name,
            partial(_encode_level_index, term, membership_index),
            kind="index",
            upper=level_count,
            comment=f"level of {name}",
            section=section,
        )
        for membership_index, name in enumerate(names)
    )
    return GroupLevels(grouping.levels, level_count, tuple(indices))


def find_cell_means_factor(term: GroupTerm, frame: ModelFrame) -> Factor | None:
    """Return the factor `f` in `frame` if the effects of `term` are `0 + f`, one per level, and otherwise None."""
    effects = term.effects
    if effects.has_intercept or effects.forces_contrasts:
        return None
    has_single_variable = [len(variables) for variables in effects.population_terms] == [1]
    if not has_single_variable or _extract_special_and_mmc_terms(term).special_terms:
        return None
    column = frame.evaluate_column(effects.population_terms[0][0])
    return column if isinstance(column, Factor) else None


def compute_coefficient_times(term: GroupTerm, frame: ModelFrame) -> Array | None:
    """Return the time of each level of `0 + f` if the structure of `term` is sequential, and otherwise None."""
    factor = find_cell_means_factor(term, frame)
    is_sequential = term.structure_call is not None and term.structure_call.function in _SEQUENTIAL_STRUCTURES
    if not is_sequential or factor is None or frame.transform_state.is_first_revision:
        return None
    if len(factor.levels) <= 2:  # the correlation of two coefficients does not depend on their order
        return compute_natural_positions(factor.levels)
    level_times = compute_level_times(frame, term.effects.population_terms[0][0])
    return np.array([level_times[level] for level in factor.levels])


def _extract_special_and_mmc_terms(term: GroupTerm) -> ExpandedTerms:
    """Return the effects of `term`, with only the terms of the design matrix left in `population_terms`."""
    return term.effects.extract_special_terms({"mmc", *get_group_varying_functions()})


def _extract_special_terms(term: GroupTerm) -> ExpandedTerms:
    """Return the effects of `term`, with terms such as `mo(x)` and `me(x, sd)` moved to `special_terms`."""
    return term.effects.extract_special_terms(get_group_varying_functions())


def _find_mmc_calls(term: GroupTerm) -> list[Call]:
    """Return the `mmc()` calls of `term`. Each must be a separate term with one argument per membership."""
    calls = []
    for call, *other_variables in term.effects.extract_special_terms({"mmc"}).special_terms:
        if other_variables or not (isinstance(call, Call) and call.function == "mmc"):
            raise call.build_error("mmc() must be a separate term. Compute any product or transform in its arguments.")
        if not term.options.is_multi_membership or call.keywords or len(call.args) != len(term.grouping):
            raise call.build_error(
                "mmc() takes a column for each grouping factor of mm(), as in (mmc(x1, x2) | mm(g1, g2))."
            )
        calls.append(call)
    return calls


def _make_membership_weights(term: GroupTerm, builder: ModelBuilder, section: str) -> list[Expr]:
    """Return the weight of each membership of `term`: row data if `mm()` has `weights`, otherwise equal constants."""
    if not term.options.weights:
        membership_count = len(term.grouping) if term.options.is_multi_membership else 1
        return [const(1 / membership_count)] * membership_count
    weights: list[Expr] = [
        builder.make_row_data(
            f"weight_{node}",
            partial(_encode_weight, term, membership_index),
            comment=f"membership weight of {node}",
            section=section,
        )
        for membership_index, node in enumerate(term.grouping)
    ]
    suffix = ", divided by the row's sum of weights" if term.options.normalizes_weights else ""
    for weight, node in zip(weights, term.options.weights, strict=False):
        builder.annotate(weight, Notation("{}", weight, note=f"{node}{suffix}"))
    return weights


def _encode_column(get_design: Callable[[ModelFrame], DesignMatrix], column_index: int, frame: ModelFrame) -> Array:
    return get_design(frame).matrix[:, column_index]


def _encode_level_index(term: GroupTerm, membership_index: int, frame: ModelFrame) -> Array:
    return compute_memberships(frame, term).level_indices[:, membership_index]


def _encode_weight(term: GroupTerm, membership_index: int, frame: ModelFrame) -> Array:
    return compute_membership_weights(frame, term)[:, membership_index]
