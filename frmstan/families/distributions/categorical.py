"""The base class and helper functions of distributions over categories."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from frmstan.families.distributions.base import EvaluateCallback
from frmstan.ir.expr import Array, Expr, const
from frmstan.ir.functions.arrays import broadcast_like, column_stack
from frmstan.ir.functions.elementwise import exp, log1p_exp


class CategoricalDistribution:
    """A distribution over `category_codes`. Its mean is a matrix with one column of probabilities per category."""

    is_discrete = True
    rows: Expr  # any expression with one element per row; only its shape is used

    @property
    def category_codes(self) -> range:
        raise NotImplementedError

    def log_density(self, y: Expr) -> Expr:
        raise NotImplementedError

    def category_probability(self, code: int) -> Expr:
        return exp(self.log_density(const(code)))

    def mean(self) -> Expr:
        return broadcast_and_stack_columns([self.category_probability(code) for code in self.category_codes], self.rows)

    def draw(self, evaluate: EvaluateCallback, rng: np.random.Generator) -> Array:
        """Draw category codes with `rng`, from the probabilities that `evaluate` computes."""
        probabilities = np.moveaxis(evaluate(self.mean()), -1, 0)
        remaining = rng.random(probabilities.shape[1:])
        draws = np.full(remaining.shape, self.category_codes[0])
        for probability in probabilities[:-1]:
            remaining -= probability
            draws += remaining > 0
        return draws


def broadcast_and_stack_columns(values: Sequence[Expr], rows: Expr) -> Expr:
    """Return a matrix whose columns are `values`, each broadcast to the length of `rows`."""
    return column_stack(*(broadcast_like(value, rows) for value in values))


def reduce_log_sum_exp(log_terms: Sequence[Expr]) -> Expr:
    """Return `log(sum(exp(log_terms)))`, in a form that is faster than `log_sum_exp` on both engines."""
    return reduce(lambda total, term: total + log1p_exp(term - total), log_terms)
