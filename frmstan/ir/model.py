"""The statistical model, independent of any optimization: parameters, densities, predictors and output variables."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Protocol, Self, runtime_checkable

import numpy as np

from frmstan.ir.constraints.bounds import Bounds
from frmstan.ir.expr import Array, Data, Expr, FunctionScope, Let, Parameter, Size, Symbol, sum_exprs
from frmstan.ir.functions.arrays import column, matmul, take, tcrossprod
from frmstan.ir.notation import Annotation
from frmstan.ir.parameter_class import SummarySection
from frmstan.ir.prediction_hooks import NewDataContext

DensityRole = Literal["prior", "latent", "likelihood", "jacobian"]


class Distribution(Protocol):
    """The distribution of each row of a response, in terms of expressions of the model's parameters."""

    @property
    def is_discrete(self) -> bool: ...

    def log_density(self, y: Expr) -> Expr: ...

    def mean(self) -> Expr: ...

    def draw(self, evaluate: Callable[[Expr], Array], rng: np.random.Generator) -> Array:
        """Simulate with `rng`. `evaluate` maps a scalar or per-row expression to a draws-by-rows array."""


class PriorCode(NamedTuple):
    """The Stan `text` of a user's prior, and the scalars and vectors that it applies to."""

    text: str
    variates: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Density:
    """A term of the log joint density: the sum of the elements of `expr`, constants included."""

    role: DensityRole
    expr: Expr
    comment: str = ""
    section: str = ""
    is_user_prior: bool = field(default=False, kw_only=True)  # whether it is a prior that the user specified
    prior_code: PriorCode | None = field(default=None, kw_only=True)
    scope: FunctionScope | None = field(default=None, kw_only=True)

    @property
    def exprs(self) -> tuple[Expr, ...]:
        """All expressions that a program needs for this density."""
        return (self.expr,)

    def rewrite_exprs(self, rewrite: Callable[[Expr], Expr]) -> Self:
        """Return this density with `rewrite` applied to each of `exprs`."""
        return replace(self, expr=rewrite(self.expr))


@dataclass(frozen=True, eq=False)
class Variable:
    """An output variable. `labels` has brms's name for each element, in column-major order."""

    class_: str  # "b", "sd", "cor", "r", "Intercept" (centered), or a distributional parameter's name
    symbol: Symbol
    labels: tuple[str, ...]
    group: str = ""
    summary_section: SummarySection | None = None  # set from its `ParameterClass` when the model is bound


@dataclass(frozen=True, eq=False)
class PriorStatement:
    """A proper prior as the user sees it, from which `prior_<name>` can be drawn."""

    name: str
    labels: tuple[str, ...]  # of the variables that it applies to
    draw: Callable[[np.random.Generator, int], Array]  # samples one variable's marginal, within its bounds


@dataclass(frozen=True, eq=False)
class GroupCoefficient:
    """A coefficient that varies between the levels of a grouping factor."""

    label: str  # "Intercept", "Days"
    prefix: str  # the `Predictor.prefix` of its predictor

    @property
    def full_label(self) -> str:
        """The label with its prefix, as in the names of sds and correlations: "sigma_Intercept"."""
        return f"{self.prefix}_{self.label}" if self.prefix else self.label


class Bijector(NamedTuple):
    """The shape-preserving transforms between a parameter and its unconstrained scale in maximum likelihood."""

    constrain: Callable[[Expr], Expr]
    unconstrain: Callable[[Expr], Expr]


class EffectBlock(Protocol):
    """The common interface of `GroupBlock` and `DerivedBlock`."""

    @property
    def term_label(self) -> str: ...

    @property
    def group(self) -> str: ...

    @property
    def levels(self) -> tuple[str, ...]: ...

    @property
    def coefficients(self) -> tuple[GroupCoefficient, ...]: ...

    @property
    def effects(self) -> Symbol: ...

    @property
    def density(self) -> Density: ...

    @property
    def covariances(self) -> Mapping[str, Expr]:
        """The covariance of one level's effects, keyed by label suffix: "", or ":armctl" with `gr(by = arm)`."""

    @property
    def mle_bijectors(self) -> Mapping[Parameter, Bijector]: ...


@dataclass(frozen=True, eq=False)
class GroupBlock:
    """Group-level (random) effects that are normal with mean zero, and i.i.d. across the levels of a grouping factor.

    With one coefficient, `effects` is a vector over the levels and `scale` is its sd. With several, `effects` has a
    column for each, and `scale` is the Cholesky factor of their covariance. `(x || g)` makes a block per coefficient.
    """

    term_label: str  # in formula syntax
    group: str
    levels: tuple[str, ...]
    coefficients: tuple[GroupCoefficient, ...]
    effects: Parameter
    scale: Expr
    density: Density
    level_index: Data  # each row's level; in new data, new levels are numbered after the training levels
    get_grouping: Callable[[Any], Any]  # maps a `ModelFrame` to its `GroupingFactor`, which lists the new levels
    centered_only_reason: str = ""  # if not empty, why the non-centered parameterization is not allowed
    mle_bijectors: Mapping[Parameter, Bijector] = field(default_factory=dict)  # overrides of the default transforms

    @property
    def covariances(self) -> Mapping[str, Expr]:
        return {"": tcrossprod(self.scale) if self.scale.shape else self.scale * self.scale}

    def select_effect(self, coefficient_index: int) -> Expr:
        """Return the vector over levels of the effects of the coefficient at `coefficient_index`."""
        return column(self.effects, coefficient_index) if len(self.coefficients) > 1 else self.effects


@dataclass(frozen=True, eq=False)
class DerivedBlock:
    """Group-level effects with correlated levels, multiple membership, by-level scales, heavy tails or reduced rank.

    `effects` is a linear function of `standardized_effects`, whose density has no scale parameter, so the block is
    always non-centered. Members that `GroupBlock` also has mean the same here.
    """

    term_label: str
    group: str
    levels: tuple[str, ...]
    coefficients: tuple[GroupCoefficient, ...]
    effects: Symbol
    get_grouping: Callable[[Any], Any]
    level_indices: tuple[Data, ...]  # one for each group that a row belongs to
    standardized_effects: Parameter  # a row for each level
    density: Density  # of `standardized_effects`
    is_standard_normal: bool  # whether `density` is standard normal
    scale_factor: Expr | None  # for i.i.d. levels: maps a level's standardized effects to its effects
    covariances: Mapping[str, Expr]
    draw_new_effects: Callable[[NewDataContext], Array]  # this and the next field implement `HasNewLevelSampler`
    get_candidate_level_mask: Callable[[NewDataContext], Array | None]
    noncentered_reason: str  # why it is not a `GroupBlock`
    mle_bijectors: Mapping[Parameter, Bijector]
    level_weights: Mapping[str, Array]  # the multiplier of each of `covariances` in each level's covariance
    has_correlated_levels: bool

    def select_effect(self, coefficient_index: int) -> Expr:
        return column(self.effects, coefficient_index) if len(self.coefficients) > 1 else self.effects


class PredictorTerm(Protocol):
    """One addend of a linear predictor. Passes rewrite `PopulationTerm` and `GroupEffectTerm`, and skip other types."""

    @property
    def expr(self) -> Expr: ...


@dataclass(frozen=True, eq=False)
class PopulationTerm:
    """Population-level coefficients: a scalar times 1 or a column, or a matrix times a vector."""

    covariate: Expr
    coefficient: Symbol

    @property
    def expr(self) -> Expr:
        return matmul(self.covariate, self.coefficient) if self.coefficient.shape else self.coefficient * self.covariate


@dataclass(frozen=True, eq=False)
class GroupEffectTerm:
    """One coefficient of a `GroupBlock`, indexed by each row's level, times `covariate` (1 or a column)."""

    block: GroupBlock
    coefficient_index: int
    covariate: Expr

    @property
    def expr(self) -> Expr:
        return take(self.block.select_effect(self.coefficient_index), self.block.level_index) * self.covariate


@dataclass(frozen=True, eq=False)
class DerivedGroupEffectTerm:
    """One coefficient of a `DerivedBlock`, summed over each row's groups."""

    block: DerivedBlock
    coefficient_index: int
    covariates: tuple[Expr, ...]  # one for each of `block.level_indices`, including the membership weights

    @property
    def expr(self) -> Expr:
        effect = self.block.select_effect(self.coefficient_index)
        memberships = zip(self.block.level_indices, self.covariates, strict=True)
        return sum_exprs(take(effect, index) * covariate for index, covariate in memberships)


@runtime_checkable
class GroupLevelTerm(Protocol):
    """A term that `re_formula` can exclude: one coefficient of a block. New levels extend `block.effects`."""

    @property
    def block(self) -> GroupBlock: ...

    @property
    def coefficient_index(self) -> int: ...

    @property
    def expr(self) -> Expr: ...


@dataclass(frozen=True, eq=False)
class GenericTerm:
    """A predictor term with no special structure, such as an offset."""

    expr: Expr


@dataclass(frozen=True, eq=False)
class Predictor:
    """The linear predictor of one distributional parameter. `symbol` is the sum of `terms`, on the link scale."""

    dpar: str
    prefix: str  # included in its variables' names: "" for mu, "sigma" in `b_sigma_x`
    symbol: Let
    terms: tuple[PredictorTerm, ...]


@dataclass(frozen=True, eq=False)
class Response:
    """One response variable, with its data, family, predictors and likelihood."""

    name: str
    row_count: Size
    observed: Data
    categories: tuple[str, ...]  # the labels of the category codes in `observed`, if any
    family: str
    links: Mapping[str, str]
    dpars: Mapping[str, Expr]  # on their natural scales; scalars where they are the same in every row
    predictors: Mapping[str, Predictor]
    distribution: Distribution
    likelihood: Density  # one element for each row

    @property
    def is_mixture(self) -> bool:
        return self.family.startswith("mixture(")


class UserFunctions(NamedTuple):
    """The user's code for Stan's functions block, and the names that it defines."""

    source: str = ""
    names: tuple[str, ...] = ()


class UserCodeEffects(NamedTuple):
    """How the user's Stan code limits what is known about a model. Each field is the code's origin, or "" if none."""

    addition: str = ""  # adds a parameter, a density, an output, or a term of a predictor
    predictor_change: str = ""  # adds a term that is defined only for the training rows
    likelihood_change: str = ""  # may change the distribution of the responses
    unnormalized_prior: str = ""  # adds a density that may not integrate to 1


@dataclass(frozen=True, eq=False)
class ModelIR:
    """The complete, immutable representation of a model."""

    responses: tuple[Response, ...]
    parameters: tuple[Parameter, ...]
    blocks: tuple[GroupBlock, ...]
    densities: tuple[Density, ...]  # the terms of the target; sample_prior="only" omits the likelihood
    variables: tuple[Variable, ...]  # in brms's order
    inverse_transforms: Mapping[Parameter, Expr]  # expressions that recover parameters from the output variables
    priors: tuple[PriorStatement, ...]
    annotations: Mapping[Expr, Annotation] = field(default_factory=dict, kw_only=True)
    # The parameters or elements that have a flat prior, and whether the user specified it.
    flat_priors: Mapping[Expr, bool] = field(default_factory=dict, kw_only=True)
    user_functions: UserFunctions = field(default_factory=UserFunctions)
    user_effects: UserCodeEffects = field(default_factory=UserCodeEffects)

    @property
    def predictors(self) -> tuple[Predictor, ...]:
        return tuple(predictor for response in self.responses for predictor in response.predictors.values())

    @property
    def derived_blocks(self) -> tuple[DerivedBlock, ...]:
        terms = (term for predictor in self.predictors for term in predictor.terms)
        return tuple(dict.fromkeys(term.block for term in terms if isinstance(term, DerivedGroupEffectTerm)))

    @property
    def all_blocks(self) -> tuple[EffectBlock, ...]:
        return (*self.blocks, *self.derived_blocks)


def is_unbounded(parameter: Expr) -> bool:
    """Return whether `parameter` is a `Parameter` whose elements may be any real number."""
    constraint = parameter.constraint if isinstance(parameter, Parameter) else None
    return isinstance(constraint, Bounds) and not constraint.finite_endpoints
