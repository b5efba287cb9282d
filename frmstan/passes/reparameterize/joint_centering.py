"""Joint centering: the effects of factors with few levels are sampled before the population-level coefficients.

The data determine only the sum of an intercept and the mean effect of each factor. With the intercept first, the
posterior has a ridge for each crossed factor, and a funnel between the intercept and each sd. Here the coefficients are
instead integrated out of the effects' information. A rotation of the levels, which leaves their prior unchanged, makes
that information block-diagonal, so `conditional_normal` applies to each axis: the mean effect, which has no
information, is non-centered, and precise contrasts are centered. The coefficients are then shifted by their conditional
mean given the effects. Each map depends only on earlier ones, so the Jacobian is triangular.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from frmstan.ir.constraints.ordered import Ordered
from frmstan.ir.expr import Array, Data, Dim, Expr, Parameter, Symbol, let, sum_exprs
from frmstan.ir.functions.arrays import matmul, take_constant, transpose
from frmstan.ir.model import ModelIR, PopulationTerm, Predictor
from frmstan.passes.analysis.conditional_normal import build_level_conditional
from frmstan.passes.analysis.linear_structure import (
    MAX_UNROLLED_COEFFICIENTS,
    GroupBlockSet,
    build_block_sets,
    concatenate_coefficients,
    is_linear_block,
    split_coefficients,
)
from frmstan.passes.analysis.series_rows import is_conjugate_to_series
from frmstan.passes.analysis.standardization import STANDARDIZED_COMMENT, standardize_block_set
from frmstan.passes.cost import estimate_gradient_cost
from frmstan.passes.marginalize.group_effects import find_conjugate_likelihood
from frmstan.passes.plan import Plan
from frmstan.passes.reparameterize.block_set_centering import declare_level_information
from frmstan.passes.reparameterize.conditional_mean import describe_base, describe_slope
from frmstan.passes.reparameterize.partial_centering import apply_partial_centering
from frmstan.passes.scopes import make_centering_scope
from frmstan.passes.working_model.fit import fit_working_model
from frmstan.passes.working_model.joint_precision import JointPrecision, get_joint_precision
from frmstan.passes.working_model.result import WorkingModel

JOINTLY_CENTERED = "jointly centred"
_DESCRIPTION = (
    "{} is jointly centered: the levels are rotated, each axis is sampled in units of its approximate conditional sd, "
    "and the population-level coefficients are shifted to match. Any weights give the same posterior."
)
_MAX_FUNNEL_LEVELS = 20  # with more levels, the sd is precise enough that only crossed factors benefit
_MAX_LEVELS = 100
_MAX_COST_FRACTION = 0.1  # of the rotation, relative to the likelihood
_MAX_TOTAL_COEFFICIENTS = 8  # the program has a matrix for each pair
_MAX_AXIS_RATIO = 2  # of the posterior that the block-diagonal approximation leaves


@dataclass(frozen=True)
class _Rotation:
    """An orthogonal matrix of levels by axes, with the `information` matrix of each axis."""

    matrix: Array
    information: Array
    axis_ratio: float  # of the largest to the smallest posterior sd after centering; 1 if the rotation is exact


def center_sets_jointly(plan: Plan) -> Plan:
    """Jointly center the leading block sets of `plan`. `shift_coefficients` must follow, after any whitening."""
    candidate_count = _count_candidate_sets(plan)
    if not candidate_count or (fit := fit_working_model(plan.model)) is None:
        return plan
    for set_index, block_set in enumerate(fit.block_sets[:candidate_count]):
        try:
            joint = get_joint_precision(fit, candidate_count)
            rows = joint.compute_marginal_rows(set_index)
            rotation = _find_rotation(rows[:, joint.effect_slices[set_index]], fit.variances[set_index])
        except np.linalg.LinAlgError:
            break
        if not rotation.axis_ratio <= _MAX_AXIS_RATIO and not _get_fixed_forms(plan, block_set):
            break
        plan = _center_set(plan, fit, joint, set_index, rotation)
        reason = f"the mean of its {block_set.level_count} levels is confounded with the other terms"
        for block in block_set.blocks:
            decision = plan.make_decision(block.term_label, (JOINTLY_CENTERED,), JOINTLY_CENTERED, reason)
            plan = plan.record_decision(decision, _DESCRIPTION.format(block_set.label))
    return plan


def find_joint_sets(plan: Plan) -> list[GroupBlockSet]:
    """Return the leading block sets that are jointly centered in `plan`."""
    keys = {decision.key for decision in plan.decisions if decision.value == JOINTLY_CENTERED}
    block_sets = _build_linear_sets(plan.model) if keys else []
    return [block_set for block_set in block_sets if block_set.blocks[0].term_label in keys]


def shift_coefficients(plan: Plan) -> Plan:
    """Shift the coefficients and thresholds of `plan` by their conditional mean given the jointly centered effects."""
    if not (block_sets := find_joint_sets(plan)) or (fit := fit_working_model(plan.model)) is None:
        return plan
    for predictor, terms in fit.population_terms.items():
        if not any(block_set.get_terms(predictor) for block_set in block_sets):
            continue
        count = len(fit.get_coefficient_range(predictor))
        if terms:
            name = "_".join(filter(None, ["b_shift", predictor.prefix]))
            shift = _build_shift(fit, block_sets, predictor, slice(count), name, terms[0].coefficient)
            plan = _shift_terms(plan, terms, shift, "_".join(filter(None, ["b_shifted", predictor.prefix])))
        if (thresholds := fit.thresholds.get(predictor)) is not None:
            shift = _build_shift(fit, block_sets, predictor, slice(count, None), f"{thresholds.name}_shift", thresholds)
            plan = plan.shift_parameter(thresholds, take_constant(shift, 0))
    return plan


def _shift_terms(plan: Plan, terms: Sequence[PopulationTerm], shift: Expr, name: str) -> Plan:
    """Add the vector `shift` to the coefficients of `terms`. If they are whitened, the sum is one vector, `name`."""
    coefficients = [term.coefficient for term in terms]
    totals: Sequence[Expr | None] = [None] * len(terms)
    if not any(coefficient in plan.parameters for coefficient in coefficients):
        vector = concatenate_coefficients([plan.substitute_parameters(coefficient) for coefficient in coefficients])
        comment = ", ".join(coefficient.name for coefficient in coefficients)
        total = let(name, vector + plan.substitute_parameters(shift), comment, coefficients[0].section)
        totals = split_coefficients(total, terms)
    for coefficient, value, shifted in zip(coefficients, split_coefficients(shift, terms), totals, strict=True):
        assert isinstance(coefficient, Parameter)
        plan = plan.shift_parameter(coefficient, value, shifted)
    return plan


def _build_shift(
    fit: WorkingModel, block_sets: list[GroupBlockSet], predictor: Predictor, rows: slice, name: str, target: Symbol
) -> Expr:
    """Return the change in the conditional mean of the `rows` of `predictor` in `JointPrecision`, named `name`.

    It is a function of the effects of `block_sets` and of the auxiliary parameters. `target` is what will be shifted.
    """
    joint, section = get_joint_precision(fit, len(block_sets)), target.section
    sensitivity = joint.compute_sensitivity(predictor)[rows]
    base, auxiliary_terms = sensitivity @ joint.estimates[: sensitivity.shape[1]], []
    for parameter in fit.find_auxiliary_parameters([predictor]):
        slopes = joint.compute_sensitivity(predictor, parameter)[rows]
        if parameter is target and isinstance(parameter.constraint, Ordered):
            # Stan samples the first element and the gaps. Make that element track the mean, which is more precise.
            slopes = slopes + 1 / slopes.size - np.eye(slopes.size)[0]
        base = base + slopes @ fit.auxiliary_estimates[parameter].ravel()
        values, shape = slopes if parameter.shape else slopes[:, 0], (len(base), *parameter.shape)
        slope = Data(
            f"{name}_per_{parameter.name}",
            values,
            shape=shape,
            comment=describe_slope("shift", parameter.name),
            section=section,
        )
        auxiliary_terms.append(matmul(slope, parameter) if parameter.shape else slope * parameter)
    shift = _build_affine_function(name, "shift", (), base, sensitivity, len(base), block_sets, section) - sum_exprs(
        auxiliary_terms
    )
    return let(name, shift, "change in the conditional mean due to the jointly centered effects", section)


def _build_linear_sets(model: ModelIR) -> list[GroupBlockSet]:
    return build_block_sets(model, (block for block in model.blocks if is_linear_block(model, block)))


def _get_fixed_forms(plan: Plan, block_set: GroupBlockSet) -> set[object]:
    """Return the parameterizations that the user has set for the blocks of `block_set`."""
    return {plan.fixed_choices[key] for block in block_set.blocks if (key := block.term_label) in plan.fixed_choices}


def _count_candidate_sets(plan: Plan) -> int:
    """Return the number of leading block sets of `plan` whose structure suits joint centering, or that require it."""
    block_sets, coefficient_count = _build_linear_sets(plan.model), 0
    for set_index, block_set in enumerate(block_sets):
        coefficient_count += len(block_set.coefficients)
        fixed_forms = _get_fixed_forms(plan, block_set)
        if len(block_set.coefficients) > MAX_UNROLLED_COEFFICIENTS or fixed_forms - {JOINTLY_CENTERED}:
            return set_index
        if not fixed_forms and (
            coefficient_count > _MAX_TOTAL_COEFFICIENTS
            or not _is_profitable(plan, block_set, block_sets[set_index + 1 :])
        ):
            return set_index
    return len(block_sets)


def _is_profitable(plan: Plan, block_set: GroupBlockSet, later_sets: list[GroupBlockSet]) -> bool:
    """Return whether `block_set` has a funnel, or a ridge with one of `later_sets`, that justifies a dense rotation."""
    predictors = [predictor for predictor in plan.model.predictors if block_set.get_terms(predictor)]
    is_crossed = any(
        any(map(other.get_terms, predictors)) and other.find_parent_levels(block_set) is None for other in later_sets
    )
    if block_set.level_count > (_MAX_LEVELS if is_crossed else _MAX_FUNNEL_LEVELS):
        return False
    if not is_crossed:  # marginalization is better
        return find_conjugate_likelihood(plan, block_set) is None and not is_conjugate_to_series(plan, block_set)
    likelihood_cost = estimate_gradient_cost(response.likelihood.expr for response in plan.model.responses)
    rotation_cost = len(block_set.coefficients) * block_set.level_count**2 / 4
    return block_set.level_count <= _MAX_FUNNEL_LEVELS or rotation_cost <= _MAX_COST_FRACTION * likelihood_cost


def _find_rotation(precision: Array, variances: Array) -> _Rotation:
    """Return the rotation of the levels that best block-diagonalizes `precision`, which includes prior `variances`."""
    size, level_count, sds = len(variances), len(precision) // len(variances), np.sqrt(variances)
    standardized = precision.reshape(level_count, size, level_count, size) * sds[:, None, None] * sds
    rotations = []
    for matrix in _generate_rotation_matrices(standardized):
        rotated = np.einsum("ja,jmkn,kb->ambn", matrix, standardized, matrix, optimize=True)
        eigenvalues, eigenvectors = np.linalg.eigh(np.einsum("aman->amn", rotated))
        eigenvalues = eigenvalues.clip(1)[:, None]  # rounding can make the information negative
        information = (eigenvectors * (eigenvalues - 1)) @ eigenvectors.swapaxes(1, 2) / np.outer(sds, sds)
        roots = eigenvectors / np.sqrt(eigenvalues)
        centered = np.einsum("amp,ambn,bnq->apbq", roots, rotated, roots, optimize=True).reshape(precision.shape)
        rotations.append(_Rotation(matrix, information, float(np.sqrt(np.linalg.cond(centered)))))
    return min(rotations, key=lambda rotation: rotation.axis_ratio)


def _generate_rotation_matrices(precision: Array) -> Iterator[Array]:
    """Yield orthogonal matrices for `precision`, whose axes are level, coefficient, level and coefficient.

    The eigenvectors are exact for one coefficient. With several, the levels may differ too much to be mixed, so a
    Householder reflection replaces only the most typical level by the mean.
    """
    yield np.linalg.eigh(np.einsum("jmkm->jk", precision))[1]
    level_count, size = precision.shape[:2]
    if size > 1 and level_count > 1:
        blocks = np.einsum("jmjn->jmn", precision)
        normal = np.full(level_count, level_count**-0.5)
        normal[np.linalg.norm(blocks - blocks.mean(axis=0), axis=(1, 2)).argmin()] -= 1
        yield np.eye(level_count) - 2 * np.outer(normal, normal) / (normal @ normal)


def _center_set(plan: Plan, fit: WorkingModel, joint: JointPrecision, set_index: int, rotation: _Rotation) -> Plan:
    """Partially center block set `set_index` of `fit` on the axes of `rotation`, given the earlier sets."""
    block_set, variances = fit.block_sets[set_index], fit.variances[set_index]
    level_dim, section, size = block_set.level_dim, block_set.label, len(variances)
    segment, rows = joint.effect_slices[set_index], joint.compute_marginal_rows(set_index)
    # The conditional mean of the rotated effects is `intercepts - slopes @ earlier effects`.
    slopes = np.linalg.solve(rows[:, segment], rows[:, : segment.start])
    intercepts = joint.estimates[segment] + slopes @ joint.estimates[: segment.start]
    mean = np.column_stack([intercepts, slopes]).reshape(block_set.level_count, size, -1)
    score = (rotation.information + np.diag(1 / variances)) @ np.tensordot(rotation.matrix.T, mean, axes=1)

    def build_score(index: int) -> Expr:
        name, base, slopes = block_set.make_name("score", index), score[:, index, 0], score[:, index, 1:]
        array_name, array_index = block_set.make_name("score"), block_set.make_array_index(index)
        value = _build_affine_function(
            array_name, "score", array_index, base, slopes, level_dim, fit.block_sets[:set_index], section
        )
        return let(name, value, "", section) if set_index else value

    name, comment = (
        f"rotation_{block_set.name}",
        "orthogonal, levels by axes; the score and information have an element per axis",
    )
    matrix = Data(name, rotation.matrix, shape=(level_dim, level_dim), comment=comment, section=section)
    scores, unrotated = [build_score(index) for index in range(size)], standardize_block_set(block_set)
    bind_name = block_set.make_name_binder("u_levels")
    standardization = replace(
        unrotated,
        recover_parameters=lambda u: unrotated.recover_parameters(
            [bind_name(matmul(matrix, value), index) for index, value in enumerate(u)]
        ),
        standardized=[matmul(transpose(matrix), value) for value in unrotated.standardized],
    )
    return apply_partial_centering(
        plan,
        standardization,
        build_level_conditional(block_set, declare_level_information(block_set, rotation.information), scores),
        names=[block_set.make_name("z", index) for index in range(size)],
        scope=make_centering_scope(block_set.name, section),
        bind_name=block_set.make_name_binder("u", f"rotated {STANDARDIZED_COMMENT}"),
    )


def _build_affine_function(
    name: str,
    subject: str,
    array_index: tuple[int, ...],
    base: Array,
    slopes: Array,
    row_dim: Dim,
    block_sets: list[GroupBlockSet],
    section: str,
) -> Expr:
    """Return `base - slopes @ effects`, for the effects of `block_sets` in the order of `JointPrecision`.

    Its data are named after `name`, described as `subject`, and have `array_index`.
    """
    make_data = partial(Data, section=section)
    value: Expr = make_data(
        f"{name}_base", base, shape=(row_dim,), comment=describe_base(subject), array_index=array_index
    )
    start = 0
    for block_set in block_sets:
        size, shape = len(block_set.coefficients), (row_dim, block_set.level_dim)
        stop = start + size * block_set.level_count
        for column, (block, index) in enumerate(block_set.coefficients):
            slope = make_data(
                f"{name}_per_{block_set.make_name('r')}",
                slopes[:, start + column : stop : size],
                shape=shape,
                comment=describe_slope(subject, block_set.make_name("r")),
                array_index=(*array_index, *block_set.make_array_index(column)),
            )
            value -= matmul(slope, block.select_effect(index))
        start = stop
    return value
