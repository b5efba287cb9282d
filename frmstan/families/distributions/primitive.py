"""Distributions defined by a log density formula, which is also the definition of Stan's built-in if there is one."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from frmstan.families.distributions.base import (
    EvaluateCallback,
    TruncationBound,
    UnivariateDistribution,
    max_bound,
    min_bound,
)
from frmstan.ir.constraints.bounds import REAL, Bounds
from frmstan.ir.expr import Array, Expr, Function, Let, Operand, as_expr, get_literal_value, is_call_to
from frmstan.ir.functions import elementwise as f
from frmstan.ir.notation import Notation, describe_call
from frmstan.ir.traversal import find_nodes


@dataclass(frozen=True, eq=False)
class PrimitiveDistribution:
    """A parametric distribution. Calling it with arguments returns a `BoundDistribution`.

    `log_density_formula(y, *arguments)` is the normalized log density. NumPy evaluates it, and optimizer passes analyze
    its terms.
    """

    name: str
    signature: str  # in Stan's order, with + before those that must be positive: "mu, +sigma"
    log_density_formula: Callable[..., Expr]
    scipy_factory: Callable[..., Any] | None = None  # (scipy.stats, *arguments) -> the same distribution
    _: KW_ONLY
    argument_labels: str = ""  # the meaning of the arguments in an equation: "mean, sd"; defaults to their names
    parameterization: str = ""  # a note for an equation, if the labels leave the distribution ambiguous
    notation: Callable[..., Notation] | None = None  # (y, *arguments); in place of the call with labeled arguments
    is_built_in: bool = True
    sampler: Callable[..., Array] | None = None  # (rng, *arguments); defaults to SciPy's, or to CDF inversion
    mean: Callable[..., Expr] | None = None
    # A missing tail is the complement of the other. If both are missing, they come from Stan and SciPy.
    log_cdf_formula: Callable[..., Expr] | None = None
    log_ccdf_formula: Callable[..., Expr] | None = None
    log_hazard_formula: Callable[..., Expr] | None = None  # needed where the density and the upper tail would cancel
    log_interval_prob: Callable[..., Expr] | None = None  # (lower, upper, *arguments)
    truncated_mean: Callable[..., Expr] | None = None  # (log of the interval's probability, lower, upper, *arguments)
    split_point_index: int | None = None  # the argument that locates a non-differentiable point or a narrow peak
    support: Callable[..., Bounds] = lambda *arguments: REAL
    is_discrete: bool = False
    center_index: int | None = None  # the argument about which the density is symmetric
    # Stan's variants that take one argument on a link scale, by its index and inverse link: {(0, exp): "poisson_log"}.
    link_scale_variants: Mapping[tuple[int, Function], str] = field(default_factory=dict)
    # Whether Stan's built-in density and its gradient are accurate for these arguments. If not, Stan gets the formula.
    is_built_in_accurate: Callable[..., bool] = lambda *arguments: True
    is_built_in_accurate_when_truncated: bool = True

    def __call__(self, *arguments: Operand) -> BoundDistribution:
        return BoundDistribution(self, tuple(map(as_expr, arguments)))

    @cached_property
    def parameter_names(self) -> tuple[str, ...]:
        return tuple(name.strip() for name in self.signature.split(",") if name)

    @cached_property
    def log_density(self) -> Function:
        """The log density function. A call simplifies to a link-scale variant or to the formula where one applies."""
        if not self.is_built_in:
            return Function(
                self._add_density_suffix(self.name), 1 + len(self.parameter_names), simplify=self.log_density_formula
            )
        variants = {key: self._define_link_scale_variant(name, *key) for key, name in self.link_scale_variants.items()}

        def select_variant(y: Expr, *arguments: Expr) -> Expr | None:
            if not self.is_built_in_accurate(*arguments):
                return self.log_density_formula(y, *arguments)
            for (index, inverse_link), variant in variants.items():
                if is_call_to(arguments[index], inverse_link):
                    return variant(y, *arguments[:index], *arguments[index].args, *arguments[index + 1 :])
            return None

        return self._make_function(
            self._add_density_suffix(self.name), definition=self.log_density_formula, simplify=select_variant
        )

    @cached_property
    def log_cdf(self) -> Callable[..., Expr]:
        return (
            self.log_cdf_formula
            or _make_opposite_tail(self.log_ccdf_formula)
            or self._define_built_in_tail("lcdf", "logcdf")
        )

    @cached_property
    def log_ccdf(self) -> Callable[..., Expr]:
        return (
            self.log_ccdf_formula
            or _make_opposite_tail(self.log_cdf_formula)
            or self._define_built_in_tail("lccdf", "logsf")
        )

    def to_scipy(self, *arguments: Array) -> Any:
        """Return the frozen SciPy distribution with `arguments`."""
        import scipy.stats

        assert self.scipy_factory is not None, f"SciPy has no {self.name}"
        return self.scipy_factory(scipy.stats, *arguments)

    def _define_built_in_tail(self, suffix: str, method: str) -> Function:
        """Define a log tail probability by Stan's function with `suffix`, and in NumPy by SciPy's `method`."""
        return self._make_function(
            f"{self.name}_{suffix}", numpy=lambda y, *arguments: getattr(self.to_scipy(*arguments), method)(y)
        )

    def _define_link_scale_variant(self, name: str, index: int, inverse_link: Function) -> Function:
        """Define Stan's variant `name`, whose argument at `index` is a linear predictor for `inverse_link`."""

        def build_definition(y: Expr, *arguments: Expr) -> Expr:
            return self.log_density_formula(
                y, *arguments[:index], inverse_link(arguments[index]), *arguments[index + 1 :]
            )

        return self._make_function(self._add_density_suffix(name), definition=build_definition)

    def _add_density_suffix(self, name: str) -> str:
        return f"{name}_lpmf" if self.is_discrete else f"{name}_lpdf"

    def _make_function(self, name: str, **options: Any) -> Function:
        """Create the Stan distribution function `name` of `y` and the parameters, with `options` for `Function`."""
        return Function(name, 1 + len(self.parameter_names), is_summed=True, cost=20, **options)


def is_predicted(argument: Expr) -> bool:
    """Return whether `argument` has a formula. With a log link it can then be far more extreme than a scalar dpar."""
    return any(symbol.depends_on_parameters for symbol in find_nodes(Let, argument))


def _make_opposite_tail(log_tail: Callable[..., Expr] | None) -> Callable[..., Expr] | None:
    """Return the function for the log probability of the tail opposite to `log_tail`, or None if that is None."""
    return None if log_tail is None else lambda *arguments: f.log1m_exp(log_tail(*arguments))


@dataclass(frozen=True)
class BoundDistribution(UnivariateDistribution):
    """The distribution `primitive`, bound to `arguments`."""

    primitive: PrimitiveDistribution
    arguments: tuple[Expr, ...]
    explicit_mean: Expr | None = None
    notation: Notation | None = field(default=None, compare=False)  # in place of the call with `arguments`

    def with_mean(self, mean: Expr) -> BoundDistribution:
        """Return a copy with an explicit `mean`, for a distribution whose arguments were derived from that mean."""
        return replace(self, explicit_mean=mean)

    @property
    def is_discrete(self) -> bool:
        return self.primitive.is_discrete

    @property
    def support(self) -> Bounds:
        return self.primitive.support(*self.arguments)

    @property
    def split_point(self) -> Expr:
        index = self.primitive.split_point_index
        return self.mean() if index is None else self.arguments[index]

    def log_density(self, y: Expr) -> Expr:
        return self.primitive.log_density(y, *self.arguments)

    def log_density_for_truncation(self, y: Expr) -> Expr:
        if self.primitive.is_built_in_accurate_when_truncated:
            return self.log_density(y)
        return self.primitive.log_density_formula(y, *self.arguments)

    def log_cdf(self, y: Expr) -> Expr:
        return self.log_density(y) if self._is_support_minimum(y) else self.primitive.log_cdf(y, *self.arguments)

    def log_ccdf(self, y: Expr) -> Expr:
        if self._is_support_minimum(y):
            return f.log1m_exp(self.primitive.log_density_formula(y, *self.arguments))
        return self.primitive.log_ccdf(y, *self.arguments)

    def log_hazard(self, y: Expr) -> Expr:
        formula = self.primitive.log_hazard_formula
        return formula(y, *self.arguments) if formula else super().log_hazard(y)

    def log_interval_prob(self, lower: Expr, upper: Expr) -> Expr:
        """Return the log probability that `lower < y <= upper`, from one tail if a bound is outside the support."""
        support_lower, support_upper = self.support_interval
        is_lower_tail, is_upper_tail = build_less_equal(lower, support_lower), build_less_equal(support_upper, upper)
        if get_literal_value(is_lower_tail) == get_literal_value(is_upper_tail) == 1:
            return as_expr(0)
        bounded_below = f.where(
            is_upper_tail,
            self.log_ccdf(lower),
            0 if get_literal_value(is_upper_tail) == 1 else self._build_interior_log_prob(lower, upper),
        )
        return f.where(is_lower_tail, f.where(is_upper_tail, 0, self.log_cdf(upper)), bounded_below)

    def mean(self) -> Expr:
        if self.explicit_mean is not None:
            return self.explicit_mean
        return (
            self.primitive.mean(*self.arguments)
            if self.primitive.mean
            else super().truncated_mean(*self.support_interval)
        )

    def truncated_mean(self, lower: Expr, upper: Expr) -> Expr:
        lower, upper = max_bound(lower, self.support_interval[0]), min_bound(upper, self.support_interval[1])
        if (
            get_literal_value(lower) == 0
            and self.is_discrete
            and upper is self.support_interval[1]
            and self.support.lower == 0
        ):
            # Truncation at zero removes nothing from the sum for the mean, so only the normalization changes.
            return self.mean() * f.exp(-self.log_interval_prob(lower, upper))
        if self.primitive.truncated_mean is None:
            return super().truncated_mean(lower, upper)
        return self.primitive.truncated_mean(self.log_interval_prob(lower, upper), lower, upper, *self.arguments)

    def draw(self, evaluate: EvaluateCallback, rng: np.random.Generator) -> Array:
        if self.primitive.sampler:
            return self.primitive.sampler(rng, *map(evaluate, self.arguments))
        if self.primitive.scipy_factory is None:
            return self.draw_by_inversion(evaluate, rng)
        arguments = [evaluate(argument) for argument in self.arguments]
        return self.primitive.to_scipy(*arguments).rvs(size=evaluate(as_expr(0)).shape, random_state=rng)

    def to_notation(self, y: Expr) -> Notation:
        primitive = self.primitive
        if self.notation:
            return self.notation
        if primitive.notation:
            return primitive.notation(y, *self.arguments)
        labels = (primitive.argument_labels or primitive.signature.replace("+", "")).split(", ")
        call = describe_call(primitive.name, zip(labels, self.arguments, strict=False), primitive.parameterization)
        return call if self.explicit_mean is None else Notation('{} "with mean" {}', call, self.explicit_mean)

    def _is_support_minimum(self, y: Expr) -> bool:
        """Return whether the distribution is discrete and `y` is the minimum of its support."""
        return self.is_discrete and y is as_expr(self.support.lower)

    def _build_interior_log_prob(self, lower: Expr, upper: Expr) -> Expr:
        """Return the log probability that `lower < y <= upper`, for bounds inside the support.

        The default is the difference of the two smaller tail probabilities, because the larger ones round to 1.
        """
        primitive = self.primitive
        if primitive.log_interval_prob:
            return primitive.log_interval_prob(lower, upper, *self.arguments)
        from_upper_tails = f.log_diff_exp(self.log_ccdf(lower), self.log_ccdf(upper))
        from_lower_tails = f.log_diff_exp(self.log_cdf(upper), self.log_cdf(lower))
        if (primitive.log_cdf_formula is None) != (primitive.log_ccdf_formula is None):
            return from_lower_tails if primitive.log_cdf_formula else from_upper_tails
        if primitive.split_point_index is None and primitive.mean is None and self.explicit_mean is None:
            return f.where(f.greater(self.log_cdf(lower), -1), from_upper_tails, from_lower_tails)
        return f.where(f.greater(lower, self.split_point), from_upper_tails, from_lower_tails)


def build_less_equal(a: Expr, b: Expr) -> Expr:
    """Return the condition `a <= b`, folded to a constant if an infinite literal determines it."""
    if get_literal_value(a) == -np.inf or get_literal_value(b) == np.inf:
        return as_expr(1)
    has_infinite_literal = get_literal_value(a) == np.inf or get_literal_value(b) == -np.inf
    is_always_false = has_infinite_literal and not find_nodes(TruncationBound, a, b)
    return as_expr(0) if is_always_false else f.less_equal(a, b)
