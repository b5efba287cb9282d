"""Group-level effects that are derived from standardized effects: `gr()` with `by`, `cov` or `dist`, `mm()`, `rr()`."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from frmstan.data.data2 import compute_covariance_cholesky, get_data2_matrix
from frmstan.families.distributions.continuous import std_normal, student_t
from frmstan.formula.syntax import Node
from frmstan.ir.constraints.bounds import REAL, Bounds
from frmstan.ir.evaluator import Evaluator
from frmstan.ir.expr import Array, Data, Expr, Parameter, Shape, get_concrete_shape, let, sum_exprs
from frmstan.ir.functions.arrays import matmul, scale_rows, stack, take, take_constant, transpose
from frmstan.ir.functions.correlations import rows_dot_self, scale_effects, standardize_effects, std_multi_t_log_density
from frmstan.ir.functions.elementwise import square
from frmstan.ir.functions.linalg import solve_lower
from frmstan.ir.model import Density, DerivedBlock, DerivedGroupEffectTerm
from frmstan.ir.notation import Notation
from frmstan.ir.prediction_hooks import NewDataContext
from frmstan.ir.schedule import align_rank
from frmstan.priors.distribution import parse_prior
from frmstan.priors.key import PriorKey
from frmstan.priors.resolver import DefaultPrior
from frmstan.terms.builder import ModelBuilder, ParameterSpec
from frmstan.terms.group.blocks import BlockSpec
from frmstan.terms.group.membership import compute_group_strata, compute_memberships


def list_derived_block_reasons(block_spec: BlockSpec) -> list[str]:
    """Return a description of each feature of `block_spec` that a `GroupBlock` cannot represent."""
    options = block_spec.term.options
    condition_by_reason = {
        "its levels are correlated": options.cov is not None,
        "its covariance differs between levels": options.by,
        "its effects are Student-t": options.is_student_t,
        "a row belongs to several of its levels": options.is_multi_membership,
        "its covariance has a reduced rank": block_spec.structure.is_reduced_rank,
    }
    return [reason for reason, condition in condition_by_reason.items() if condition]


def add_derived_blocks(block_specs: Sequence[BlockSpec], builder: ModelBuilder) -> None:
    """Add a `DerivedBlock` for each of `block_specs`. Student-t blocks on one grouping factor share their density."""
    block_builders = [
        _DerivedBlockBuilder(block_spec, block_spec.coefficient_specs[0].predictor_builder.model_builder)
        for block_spec in block_specs
    ]
    student_effects_by_group: dict[str, list[Parameter]] = {}
    for block_builder in block_builders:
        if block_builder.term.options.is_student_t:
            student_effects_by_group.setdefault(block_builder.term.group_name, []).append(block_builder.standardized)
    mixtures = {
        group: _StudentScaleMixture(group, effects, builder) for group, effects in student_effects_by_group.items()
    }
    for block_builder in block_builders:
        term = block_builder.term
        block_builder.add_block(mixtures[term.group_name] if term.options.is_student_t else None)


class _StudentScaleMixture:
    """The degrees of freedom and the density of the Student-t `standardized_effects` of the factor `group`.

    As in brms, all Student-t effects of one level are jointly multivariate t, even across terms.
    """

    def __init__(self, group: str, standardized_effects: Sequence[Parameter], builder: ModelBuilder) -> None:
        section, name = standardized_effects[0].section, f"df_{group}"
        default_prior = DefaultPrior(parse_prior("gamma(2, 0.1)"), Bounds(1), is_classless=True)
        spec = ParameterSpec(name, PriorKey("df", group=group), default_prior, name)
        self.df = df = builder.add_reported_scalar("df", spec, "", section, group)
        dimension = sum(math.prod(get_concrete_shape(z)[1:]) for z in standardized_effects)
        if dimension == 1:
            self.density = Density("latent", student_t(df, 0, 1).log_density(standardized_effects[0]), section=section)
        else:
            squared_norms = sum_exprs(rows_dot_self(z) if len(z.shape) > 1 else square(z) for z in standardized_effects)
            log_density = std_multi_t_log_density(df, dimension, squared_norms)
            self.density = Density("latent", log_density, "multivariate t for each level", section)
        builder.add_density(self.density)
        note = f"The Student-t effects of one level of {group} are jointly multivariate t, across terms."
        self.notes = [Notation("", note=note)] if len(standardized_effects) > 1 else []
        self._scale_cache: WeakKeyDictionary[NewDataContext, Array] = WeakKeyDictionary()

    def draw_scales(self, new_data: NewDataContext, level_count: int) -> Array:
        """Draw the mixing scale of `level_count` new levels, once per `new_data`, so that all blocks share them."""
        if new_data not in self._scale_cache:
            df = new_data.evaluate_on_training(self.df)[:, None]
            self._scale_cache[new_data] = np.sqrt(df / new_data.rng.chisquare(df, (new_data.ndraws, level_count)))
        return self._scale_cache[new_data]


class _DerivedBlockBuilder:
    """The builder of a `DerivedBlock`: standardized effects are correlated across levels, and then scaled per level."""

    def __init__(self, block_spec: BlockSpec, builder: ModelBuilder) -> None:
        self.block_spec, self.model_builder, self.term = block_spec, builder, block_spec.term
        self.scales = list(block_spec.scale_by_stratum.values())
        self.column_shape = get_concrete_shape(self.scales[0])[1:]
        shape: Shape = (block_spec.levels.level_count, *self.column_shape)
        self.standardized = Parameter(
            f"z_{block_spec.name_suffix}", REAL, shape=shape, comment="non-centered", section=block_spec.formula_text
        )
        self.stratum_by_level = (
            compute_group_strata(builder.frame, self.term).stratum_by_level if self.term.options.by else np.zeros(0)
        )
        cov = self.term.options.cov
        if cov is not None and self.term.options.is_student_t:
            raise cov.build_error("Student-t effects with correlated levels are not supported yet. Remove cov or dist.")
        self.between_level_cholesky = None if cov is None else self._make_between_level_cholesky(cov)

    def add_block(self, mixture: _StudentScaleMixture | None) -> None:
        """Add the block and its predictor terms. The standardized effects follow `mixture`, or are standard normal."""
        block_spec, builder, level_cholesky = self.block_spec, self.model_builder, self.between_level_cholesky
        correlated = self.standardized if level_cholesky is None else matmul(level_cholesky, self.standardized)
        effects = let(
            f"r_{block_spec.name_suffix}",
            self._apply_by_stratum(correlated, scale_effects),
            block_spec.comment,
            block_spec.formula_text,
        )
        unscaled = self._apply_by_stratum(effects, self._unscale_effects)
        builder.add_inverse_transform(
            self.standardized, unscaled if level_cholesky is None else solve_lower(level_cholesky, unscaled)
        )
        builder.add_parameter(self.standardized)
        builder.add_variable(block_spec.make_effects_variable(effects))
        if mixture:
            density = mixture.density
        else:
            density = Density("latent", std_normal().log_density(self.standardized), section=block_spec.formula_text)
            builder.add_density(density)
        if level_cholesky is None or not self.term.options.by:
            statements = block_spec.describe_effects(effects, mixture.df if mixture else None)
            builder.annotate(effects, *statements, *(mixture.notes if mixture else ()), replaces=[density])
        block = DerivedBlock(
            block_spec.formula_text,
            self.term.group_name,
            block_spec.levels.labels,
            block_spec.coefficients,
            effects,
            partial(compute_memberships, term=self.term),
            block_spec.levels.indices,
            self.standardized,
            density,
            mixture is None,
            self.scales[0] if level_cholesky is None and not self.term.options.by else None,
            {
                suffix: matmul(scale, transpose(scale)) if scale.shape else square(scale)
                for suffix, scale in block_spec.scale_by_stratum.items()
            },
            partial(self._draw_new_effects, mixture),
            self._compute_candidate_level_mask,
            ", and ".join(list_derived_block_reasons(block_spec)),
            block_spec.bijectors,
            self._compute_level_weights(),
            level_cholesky is not None,
        )
        for coefficient_index, spec in enumerate(block_spec.coefficient_specs):
            spec.predictor_builder.terms.append(DerivedGroupEffectTerm(block, coefficient_index, spec.covariates))

    def _compute_level_weights(self) -> dict[str, Array]:
        """Return the multiplier of each stratum's covariance in the covariance of each level."""
        cholesky, suffixes = self.between_level_cholesky, self.block_spec.scale_by_stratum
        level_count = len(self.block_spec.levels.labels)
        variances = np.ones(level_count) if cholesky is None else np.vecdot(cholesky.value, cholesky.value)
        strata = self.stratum_by_level if self.term.options.by else 0
        return {suffix: variances * (strata == stratum) for stratum, suffix in enumerate(suffixes)}

    def _make_between_level_cholesky(self, cov: Node) -> Data:
        """Return the Cholesky factor of the `data2` matrix `cov`, with its rows in the order of the levels."""
        matrix, levels = get_data2_matrix(self.model_builder.frame, cov), self.block_spec.levels
        factor = compute_covariance_cholesky(
            matrix.get_submatrix(matrix.find_row_indices(levels.labels, cov, self.term.group_name)), cov
        )
        comment = f"Cholesky factor of {cov}, in the order of the levels"
        return Data(
            f"L_{cov}", factor, shape=(levels.level_count,) * 2, comment=comment, section=self.block_spec.formula_text
        )

    def _unscale_effects(self, effects: Expr, scale: Expr) -> Expr:
        """Invert `scale_effects`: return the values that `scale` maps to `effects`."""
        if self.block_spec.structure.is_reduced_rank:  # the first `rank` coefficients determine the latent factors
            leading = range(self.column_shape[0])
            effects, scale = transpose(take_constant(transpose(effects), leading)), take_constant(scale, leading)
        return standardize_effects(effects, scale)

    def _apply_by_stratum(self, effects: Expr, transform: Callable[[Expr, Expr], Expr]) -> Expr:
        """Apply `transform` to each level's row of `effects`, with the scale of that level's stratum."""
        if len(self.scales) == 1:
            return transform(effects, self.scales[0])
        by, labels = self.term.options.by[0], [suffix[1:] for suffix in self.block_spec.scale_by_stratum]
        section = self.block_spec.formula_text
        make_level_data = partial(Data, shape=(self.block_spec.levels.level_count,), section=section)
        if not self.column_shape:
            stratum_index = make_level_data(
                f"{by}_of_{self.term.group_name}", self.stratum_by_level, kind="index", comment=", ".join(labels)
            )
            sds = take(let(f"sd_{self.block_spec.name_suffix}", stack(*self.scales), "", section), stratum_index)
            return sds * effects if transform is scale_effects else effects / sds
        masks = (
            make_level_data(
                f"is_{label}", (self.stratum_by_level == stratum).astype(float), comment=f"1 for the levels in {label}"
            )
            for stratum, label in enumerate(labels)
        )
        addends = (scale_rows(mask, transform(effects, scale)) for mask, scale in zip(masks, self.scales, strict=True))
        return sum_exprs(addends)

    def _compute_new_level_strata(self, new_data: NewDataContext) -> Array:
        """Return the stratum of each new level in `new_data`."""
        return compute_group_strata(new_data.frame, self.term).stratum_by_level[len(self.stratum_by_level) :]

    def _compute_candidate_level_mask(self, new_data: NewDataContext) -> Array | None:
        """Return which fitted levels are in the stratum of each new level in `new_data`, or None without `by`."""
        if not self.term.options.by:
            return None
        return self._compute_new_level_strata(new_data)[:, None] == self.stratum_by_level

    def _draw_new_effects(self, mixture: _StudentScaleMixture | None, new_data: NewDataContext) -> Array:
        """Draw the effects of the new levels in `new_data`: Student-t with `mixture`, and otherwise normal."""
        labels = compute_memberships(new_data.frame, self.term).new_levels
        z = new_data.rng.standard_normal((new_data.ndraws, len(labels), *self.column_shape))
        if mixture:
            z *= align_rank(mixture.draw_scales(new_data, len(labels)), z.ndim - 1)
        if self.term.options.cov is not None:
            z = self._condition_on_fitted_levels(self.term.options.cov, new_data, labels, z)
        effects_by_stratum = [
            Evaluator({self.standardized: z, scale: new_data.evaluate_on_training(scale)})(
                scale_effects(self.standardized, scale)
            )
            for scale in self.scales
        ]
        if not self.term.options.by:
            return effects_by_stratum[0]
        strata = self._compute_new_level_strata(new_data)
        return np.stack([effects_by_stratum[stratum][:, level] for level, stratum in enumerate(strata)], axis=1)

    def _condition_on_fitted_levels(
        self, cov: Node, new_data: NewDataContext, labels: Sequence[str], noise: Array
    ) -> Array:
        """Transform the standard normal `noise` into the unscaled effects of the new levels `labels`.

        A level in the matrix `cov` is conditioned on the fitted levels. Any other is independent of them, and has their
        mean variance.
        """
        assert self.between_level_cholesky is not None
        matrix, fitted_labels = get_data2_matrix(new_data.frame, cov), self.block_spec.levels.labels
        matrix_labels = set(matrix.resolve_row_labels(fitted_labels, cov, self.term.group_name))
        related_labels = list(dict.fromkeys(label for label in labels if label in matrix_labels))
        effects = noise * math.sqrt(np.square(self.between_level_cholesky.value).sum(axis=1).mean())
        if related_labels:
            matrix_rows = matrix.find_row_indices([*fitted_labels, *related_labels], cov, self.term.group_name)
            factor = compute_covariance_cholesky(matrix.get_submatrix(matrix_rows), cov)
            indices = [index for index, label in enumerate(labels) if label in matrix_labels]
            z = np.concatenate(
                [new_data.evaluate_on_training(self.standardized), noise[:, indices[: len(related_labels)]]], axis=1
            )
            factor_rows = factor[[len(fitted_labels) + related_labels.index(labels[index]) for index in indices]]
            effects[:, indices] = np.moveaxis(np.tensordot(factor_rows, z, axes=(1, 1)), 0, 1)
        return effects
