"""The specification of a block of group-level effects, and the blocks whose levels are independent and normal."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from frmstan.data.grouping import build_grouping_factor
from frmstan.families.distributions.continuous import normal
from frmstan.families.distributions.multivariate import multi_normal_rows
from frmstan.formula.labels import sanitize_level_label
from frmstan.formula.term_algebra import GroupTerm
from frmstan.ir.constraints.bounds import REAL
from frmstan.ir.expr import Data, Expr, Parameter, Symbol
from frmstan.ir.functions.arrays import take
from frmstan.ir.model import Bijector, Density, GroupBlock, GroupCoefficient, GroupEffectTerm, Variable
from frmstan.ir.notation import Notation
from frmstan.terms.builder import ModelBuilder
from frmstan.terms.group.coefficients import GroupCoefficientSpec, GroupLevels
from frmstan.terms.group.covariance_structures import CovarianceStructure
from frmstan.terms.group.notation import describe_effects


@dataclass(frozen=True, eq=False)
class BlockSpec:
    """The coefficients, levels and covariance of a block whose effects are not yet added to the model."""

    coefficient_specs: Sequence[GroupCoefficientSpec]
    levels: GroupLevels
    structure: CovarianceStructure
    name_suffix: str  # ends the Stan names of the block's symbols
    formula_text: str  # the block in formula syntax
    scale_by_stratum: Mapping[str, Expr]  # the sd or covariance factor, by stratum suffix, which is "" without `by`
    bijectors: Mapping[Parameter, Bijector]

    @property
    def term(self) -> GroupTerm:
        """The formula term of the first coefficient. The block's other terms have the same group and options."""
        return self.coefficient_specs[0].term

    @property
    def coefficients(self) -> tuple[GroupCoefficient, ...]:
        return tuple(spec.coefficient for spec in self.coefficient_specs)

    @property
    def comment(self) -> str:
        """The Stan comment that lists the columns of the effects, or "" for a single coefficient."""
        return (
            "columns: " + ", ".join(coefficient.full_label for coefficient in self.coefficients)
            if len(self.coefficient_specs) > 1
            else ""
        )

    def describe_effects(self, effects: Symbol, df: Expr | None = None) -> list[Notation]:
        """Return the statements for the distribution of `effects`, which is Student-t if `df` is passed."""
        labels, cov = [coefficient.full_label for coefficient in self.coefficients], self.term.options.cov
        return list(describe_effects(effects, self.term.group_name, labels, self.scale_by_stratum, df, str(cov or "")))

    def make_effects_variable(self, effects: Symbol) -> Variable:
        """Return the variable that reports `effects` under brms's names, such as `r_g__sigma[a,Intercept]`."""
        group, levels = self.term.group_name, [sanitize_level_label(level) for level in self.levels.labels]
        labels: list[str] = []
        for coefficient in self.coefficients:
            name = f"r_{group}__{coefficient.prefix}" if coefficient.prefix else f"r_{group}"
            labels.extend(f"{name}[{level},{coefficient.label}]" for level in levels)
        return Variable("r", effects, tuple(labels), group)


@dataclass(frozen=True, eq=False)
class SubsetGroupEffectTerm:
    """A group-level coefficient in a response that has other rows than the block's level index, due to `subset()`."""

    block: GroupBlock
    coefficient_index: int
    covariate: Expr
    index: Data  # the level of each row of this response

    @property
    def expr(self) -> Expr:
        return take(self.block.select_effect(self.coefficient_index), self.index) * self.covariate


def add_group_block(
    block_spec: BlockSpec, builder: ModelBuilder, get_levels: Callable[[GroupCoefficientSpec], GroupLevels]
) -> None:
    """Add the effects of `block_spec` to `builder` in centered form, and add a term to each coefficient's predictor.

    `get_levels` returns the level indices for the rows of a coefficient's response.
    """
    (scale,), (level_index,) = block_spec.scale_by_stratum.values(), block_spec.levels.indices
    formula_text = block_spec.formula_text
    shape = (block_spec.levels.level_count, *scale.shape[1:])
    effects = Parameter(
        f"r_{block_spec.name_suffix}", REAL, shape=shape, comment=block_spec.comment, section=formula_text
    )
    log_density = multi_normal_rows(effects, scale) if scale.shape else normal(0, scale).log_density(effects)
    block = GroupBlock(
        formula_text,
        block_spec.term.group_name,
        block_spec.levels.labels,
        block_spec.coefficients,
        effects,
        scale,
        Density("latent", log_density, section=formula_text),
        level_index,
        partial(build_grouping_factor, nodes=block_spec.term.grouping),
        block_spec.structure.centered_only_reason,
        block_spec.bijectors,
    )
    builder.add_variable(block_spec.make_effects_variable(effects))
    builder.add_block(block)
    builder.annotate(effects, *block_spec.describe_effects(effects), replaces=[block.density])
    for coefficient_index, spec in enumerate(block_spec.coefficient_specs):
        (covariate,), (response_level_index,) = spec.covariates, get_levels(spec).indices
        term = (
            GroupEffectTerm(block, coefficient_index, covariate)
            if response_level_index is level_index
            else SubsetGroupEffectTerm(block, coefficient_index, covariate, response_level_index)
        )
        spec.predictor_builder.terms.append(term)
