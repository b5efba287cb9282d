"""The distribution of a custom family whose density, tails, sampler and mean are the user's Stan functions."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from frmstan.families.distributions.base import (
    NEGATIVE_INFINITY,
    POSITIVE_INFINITY,
    EvaluateCallback,
    TruncatedSampler,
    UnivariateDistribution,
    max_bound,
    min_bound,
)
from frmstan.families.distributions.opaque_numerics import OpaqueDensity
from frmstan.families.distributions.primitive import build_less_equal
from frmstan.families.stan_family_functions import FamilyFunctions
from frmstan.ir.constraints.bounds import Bounds
from frmstan.ir.expr import Array, Expr, Function, const, get_literal_value
from frmstan.ir.functions import elementwise as f
from frmstan.ir.notation import Notation, describe_call, join_notations
from frmstan.stan_functions.calls import to_integer


@dataclass(frozen=True, eq=False)
class StanDistribution(UnivariateDistribution):
    """The distribution that `functions` define, at `arguments`, one of which is `mu`.

    `observed` has the training responses, which guide numerical searches. `bounds` is the declared support.
    """

    functions: FamilyFunctions
    arguments: tuple[Expr, ...]
    mu: Expr
    observed: Array
    bounds: Bounds
    explicit_mean: Expr | None

    @property
    def is_discrete(self) -> bool:
        return self.functions.is_discrete

    @property
    def support(self) -> Bounds:
        return self.bounds

    @property
    def support_interval(self) -> tuple[Expr, Expr]:
        lower, upper = self.bounds.endpoints
        return const(lower - self.is_discrete), const(upper)

    def log_density(self, y: Expr) -> Expr:
        return self._call(self.functions.log_density, y)

    def to_notation(self, y: Expr) -> Notation:
        functions, arguments = self.functions, []
        for item in functions.inputs:
            elements = join_notations(item.exprs) if item.exprs else item.name
            arguments.append((item.name, Notation("({})", elements) if item.template and item.exprs else elements))
        note = f"defined by the Stan function {functions.name}_{'lpmf' if self.is_discrete else 'lpdf'}"
        note += "" if functions.is_looped else ", which gives the joint density of all rows i"
        return describe_call(functions.name, arguments, note)

    def log_cdf(self, y: Expr) -> Expr:
        if self.functions.has_function("lcdf") or not self.functions.has_function("lccdf"):
            return self._call(self.functions.log_cdf, y)
        return f.log1m_exp(self.log_ccdf(y))

    def log_ccdf(self, y: Expr) -> Expr:
        if self.functions.has_function("lccdf"):
            return self._call(self.functions.log_ccdf, y)
        return f.log1m_exp(self.log_cdf(y))

    def log_interval_prob(self, lower: Expr, upper: Expr) -> Expr:
        """Return the log probability that `lower < y <= upper`. No user function is called outside the support."""
        support_lower, support_upper = self.support_interval
        is_lower_tail, is_upper_tail = build_less_equal(lower, support_lower), build_less_equal(support_upper, upper)
        if get_literal_value(is_lower_tail) == get_literal_value(is_upper_tail) == 1:
            return const(0)
        interior = f.log_diff_exp(self.log_cdf(upper), self.log_cdf(lower))
        if self.functions.has_function("lccdf"):  # the difference of the smaller tails is the more accurate one
            from_upper_tails = f.log_diff_exp(self.log_ccdf(lower), self.log_ccdf(upper))
            interior = f.where(f.less(self.log_ccdf(lower), -1), from_upper_tails, interior)
        return f.where(
            is_lower_tail,
            f.where(is_upper_tail, 0, self.log_cdf(upper)),
            f.where(is_upper_tail, self.log_ccdf(lower), interior),
        )

    def mean(self) -> Expr:
        if self.explicit_mean is not None:
            return self.explicit_mean
        if self.functions.has_function("mean"):
            return self.functions.mean(*self.arguments)
        return self.truncated_mean(NEGATIVE_INFINITY, POSITIVE_INFINITY)

    def truncated_mean(self, lower: Expr, upper: Expr) -> Expr:
        self.functions.require_independent_rows(f"Without {self.functions.name}_mean, expected values")
        return self._mean_function(*self._build_range(lower, upper), self.mu, *self.arguments)

    def draw(self, evaluate: EvaluateCallback, rng: np.random.Generator) -> Array:
        self.functions.require_independent_rows("Random draws")
        if self.functions.has_function("rng"):
            return self.functions.sampler(rng, *map(evaluate, self.arguments))
        if self.is_discrete:
            return self._draw_integers(NEGATIVE_INFINITY, POSITIVE_INFINITY, evaluate, rng)
        if not (self.functions.has_function("lcdf") or self.functions.has_function("lccdf")):
            raise self.functions.make_missing_error("rng", "Random draws")
        draws = self.draw_by_inversion(evaluate, rng)
        if not (self._density.log_density(draws, *map(evaluate, self.arguments)) > -math.inf).all():
            raise self.functions.make_missing_error("rng", "Inverting the CDF gave impossible values, so random draws")
        return draws

    @property
    def truncated_sampler(self) -> TruncatedSampler | None:
        return self._draw_integers if self.is_discrete else None

    def _draw_integers(self, lower: Expr, upper: Expr, evaluate: EvaluateCallback, rng: np.random.Generator) -> Array:
        """Draw integers in the range `lower < y <= upper`. `evaluate` and `rng` are as in `draw`."""
        values = np.broadcast_arrays(*map(evaluate, (*self._build_range(lower, upper), *self.arguments)))
        low, high, log_mass, *arguments = (value.ravel() for value in values)
        return self._density.draw_integers(low, high, log_mass, arguments, rng).reshape(values[0].shape)

    def _build_range(self, lower: Expr, upper: Expr) -> tuple[Expr, Expr, Expr]:
        """Return the bounds `lower` and `upper`, limited to the support, and the log probability between them."""
        support_lower, support_upper = self.support_interval
        return max_bound(lower, support_lower), min_bound(upper, support_upper), self.log_interval_prob(lower, upper)

    def _call(self, function: Function, y: Expr) -> Expr:
        """Apply `function` to the response `y` and the arguments."""
        return function(to_integer(y) if self.is_discrete else y, *self.arguments)

    @cached_property
    def _density(self) -> OpaqueDensity:
        log_density = self.functions.log_density.numpy
        assert log_density is not None
        return OpaqueDensity(self.functions.name, log_density, self.is_discrete, self.observed)

    @cached_property
    def _mean_function(self) -> Function:
        """The mean as a function of the results of `_build_range`, `mu` and the arguments."""

        def compute_mean(*values: Array) -> Array:
            arrays = np.broadcast_arrays(*values)
            lower, upper, log_mass, mu, *arguments = (array.ravel() for array in arrays)
            return self._density.compute_mean(lower, upper, log_mass, arguments, mu).reshape(arrays[0].shape)

        return Function("mean_from_density", -1, compute_mean)
