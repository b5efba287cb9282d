"""The conditional distribution of normal coefficients, on which partial centering and marginalization are built.

Write the coefficients as `r = S u`, where `S S'` is their prior covariance, so that `u` has a standard normal prior.
Suppose that the log likelihood is `s' r - r' H r / 2`, with score `s` and information `H`. Then the log posterior is

    (S' s)' u - u' (I + S' H S) u / 2.

With the Cholesky factorization `I + S' H S = C C'`, `u` has covariance `(C C')^-1` and mean `(C C')^-1 S' s`. So

    u = C'^-1 (C^-1 S' s + z),    z = C' u - C^-1 S' s,    log |du/dz| = -log det C,

and `z` is standard normal for every `S`.

- Partial centering samples `z`. With `H = 0` and `s = 0` that is the non-centered form, and for large `H` it approaches
  the centered one. The map is a bijection for any `s` and any positive semidefinite `H` that do not depend on `z`, so
  an error in them affects only the sampler's efficiency.
- Marginalization requires `H` and `s` to be exact. Then `z` is independent of the other parameters, and is drawn after
  sampling.

The forms differ only in how they store `C`: see the implementations of `PrecisionFactor`.
"""

from dataclasses import dataclass
from typing import Protocol

from frmstan.ir.expr import Data, Expr, FunctionScope, const
from frmstan.ir.functions.arrays import broadcast_like, diagonal, matmul, sum_elements, transpose
from frmstan.ir.functions.correlations import solve_lower_right
from frmstan.ir.functions.elementwise import log, square
from frmstan.ir.functions.linalg import solve_lower, solve_upper
from frmstan.passes.analysis import unrolled_linalg as unrolled
from frmstan.passes.analysis.linear_structure import GroupBlockSet
from frmstan.passes.analysis.unrolled_linalg import ExprMatrix, ExprVector, NameBinder, leave_unnamed


class PrecisionFactor(Protocol):
    """The lower triangular `C`.

    An `ExprVector` has one expression for each row of an `UnrolledFactor`, and a single one for the other factors.
    """

    def solve(self, vector: ExprVector) -> list[Expr]:
        """Return `C^-1 vector`."""

    def solve_transposed(self, vector: ExprVector, bind_name: NameBinder) -> list[Expr]:
        """Return `C'^-1 vector`, with each expression named by `bind_name`."""

    def multiply_transposed(self, vector: ExprVector) -> list[Expr]:
        """Return `C' vector`."""

    @property
    def log_determinant(self) -> Expr:
        """`log det C`, summed over the levels if there are several."""


class ConditionalNormal:
    """The map between `z` and `u`, given the `factor` `C` and the `scaled_score` `S' s`."""

    def __init__(self, factor: PrecisionFactor, scaled_score: ExprVector) -> None:
        self._factor, self._whitened_mean = factor, factor.solve(scaled_score)

    def transform(self, z: ExprVector, bind_name: NameBinder = leave_unnamed) -> list[Expr]:
        """Return `u` as a function of `z`, with each expression named by `bind_name`."""
        shifted = [mean + value for mean, value in zip(self._whitened_mean, z, strict=True)]
        return self._factor.solve_transposed(shifted, bind_name)

    def invert(self, u: ExprVector) -> list[Expr]:
        """Return `z` as a function of `u`."""
        whitened = self._factor.multiply_transposed(u)
        return [value - mean for value, mean in zip(whitened, self._whitened_mean, strict=True)]

    @property
    def log_jacobian(self) -> Expr:
        """The log-Jacobian of `transform`."""
        return -self._factor.log_determinant


@dataclass(frozen=True)
class DiagonalFactor:
    """A diagonal `C`, stored as a vector."""

    elements: Expr

    def solve(self, vector: ExprVector) -> list[Expr]:
        return [vector[0] / self.elements]

    def solve_transposed(self, vector: ExprVector, bind_name: NameBinder) -> list[Expr]:
        return [bind_name(vector[0] / self.elements)]

    def multiply_transposed(self, vector: ExprVector) -> list[Expr]:
        return [self.elements * vector[0]]

    @property
    def log_determinant(self) -> Expr:
        return sum_elements(log(self.elements))


@dataclass(frozen=True)
class DenseFactor:
    """One matrix `C` for one vector of coefficients."""

    matrix: Expr

    def solve(self, vector: ExprVector) -> list[Expr]:
        return [solve_lower(self.matrix, vector[0])]

    def solve_transposed(self, vector: ExprVector, bind_name: NameBinder) -> list[Expr]:
        return [bind_name(solve_upper(self.matrix, vector[0]))]

    def multiply_transposed(self, vector: ExprVector) -> list[Expr]:
        return [matmul(transpose(self.matrix), vector[0])]

    @property
    def log_determinant(self) -> Expr:
        return sum_elements(log(diagonal(self.matrix)))


@dataclass(frozen=True)
class SharedFactor:
    """One matrix `C` for all levels. It acts on each row of a matrix of levels by coefficients."""

    matrix: Expr
    level_count: Expr

    def solve(self, vector: ExprVector) -> list[Expr]:
        return [transpose(solve_lower(self.matrix, transpose(vector[0])))]

    def solve_transposed(self, vector: ExprVector, bind_name: NameBinder) -> list[Expr]:
        return [bind_name(solve_lower_right(vector[0], self.matrix))]

    def multiply_transposed(self, vector: ExprVector) -> list[Expr]:
        return [matmul(vector[0], self.matrix)]

    @property
    def log_determinant(self) -> Expr:
        return self.level_count * DenseFactor(self.matrix).log_determinant


@dataclass(frozen=True)
class UnrolledFactor:
    """A small matrix `C` for each level. Each of its entries is a vector over the levels."""

    entries: ExprMatrix
    bind_solution_name: NameBinder  # names the results of `solve`

    def solve(self, vector: ExprVector) -> list[Expr]:
        return unrolled.solve_lower(self.entries, vector, self.bind_solution_name)

    def solve_transposed(self, vector: ExprVector, bind_name: NameBinder) -> list[Expr]:
        return unrolled.solve_lower_transposed(self.entries, vector, bind_name)

    def multiply_transposed(self, vector: ExprVector) -> list[Expr]:
        return unrolled.multiply_matrix_vector(unrolled.transpose(self.entries), vector)

    @property
    def log_determinant(self) -> Expr:
        return sum_elements(unrolled.build_log_determinant(self.entries))


def build_level_conditional(
    block_set: GroupBlockSet,
    information: ExprMatrix,
    score: ExprVector,
    weight: Expr | None = None,
    scope: FunctionScope | None = None,
) -> ConditionalNormal:
    """Build the conditional distribution of each level's effects from `information` (lower triangle) and `score`.

    The levels are those of `block_set`. `weight` is a scalar that multiplies both `information` and `score`. The
    function of `scope` computes the distribution's factor and mean.
    """
    weight = const(1) if weight is None else weight
    transposed_scale = unrolled.transpose(block_set.build_cholesky_factor())

    def build_precision_entry(row: int, column: int) -> Expr:
        if (
            len(information) == 1
            and isinstance(information[0][0], Data)
            and transposed_scale[0][0].depends_on_parameters
        ):
            # stanc keeps its faster struct-of-arrays layout only if no scalar parameter multiplies a data vector.
            return 1 + broadcast_like(weight * square(transposed_scale[0][0]), information[0][0]) * information[0][0]
        return int(row == column) + unrolled.build_quad_form_entry(transposed_scale, information, row, column, weight)

    size = len(transposed_scale)
    comment = "Cholesky factor of the conditional precision" if size > 1 else "ratio of prior sd to conditional sd"
    entries = unrolled.cholesky(
        size, build_precision_entry, block_set.make_name_binder("chol_precision", comment, scope)
    )
    scaled_score = unrolled.multiply_matrix_vector(
        [[weight * entry for entry in row] for row in transposed_scale], score
    )
    return ConditionalNormal(
        UnrolledFactor(entries, block_set.make_name_binder("whitened_mean", scope=scope)), scaled_score
    )
