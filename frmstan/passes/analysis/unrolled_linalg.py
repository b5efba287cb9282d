"""Linear algebra on small matrices, unrolled entry by entry.

Each entry is an expression: a scalar, or a vector with one element per level. All levels are thus processed at once.
"""

from collections.abc import Callable, Sequence

from frmstan.ir.expr import Expr, const, sum_exprs
from frmstan.ir.functions.elementwise import log, sqrt, square

ExprVector = Sequence[Expr]
ExprMatrix = Sequence[ExprVector]
type NameBinder = Callable[..., Expr]  # (value, *indices) -> the same value, bound to a Stan variable


def leave_unnamed(value: Expr, *_indices: int) -> Expr:
    """Return `value` unchanged. This is the `NameBinder` for results that are printed inline."""
    return value


def multiply_entries(left: Expr, right: Expr) -> Expr:
    """Return `left * right`, written as a square if both are the same expression."""
    return square(left) if left is right else left * right


def dot_product(first: ExprVector, second: ExprVector) -> Expr:
    return sum_exprs(multiply_entries(left, right) for left, right in zip(first, second, strict=True))


def transpose(matrix: ExprMatrix) -> ExprMatrix:
    return list(zip(*matrix, strict=True))


def multiply_matrix_vector(matrix: ExprMatrix, vector: ExprVector) -> list[Expr]:
    return [dot_product(row, vector) for row in matrix]


def build_quad_form_entry(outer: ExprMatrix, middle: ExprMatrix, i: int, j: int, weight: Expr) -> Expr:
    """Return entry (`i`, `j`) of `weight * outer @ middle @ outer.T`.

    `middle` is symmetric, and only its lower triangle is read.
    """
    row_i, row_j, terms = outer[i], outer[j], []
    for k, middle_row in enumerate(middle):
        for m in range(k):
            lower, upper = row_i[k] * row_j[m], row_i[m] * row_j[k]
            terms.append(weight * (2 * lower if i == j else lower + upper) * middle_row[m])
        terms.append(weight * multiply_entries(row_i[k], row_j[k]) * middle_row[k])
    return sum_exprs(terms)


def cholesky(size: int, build_entry: Callable[[int, int], Expr], bind_name: NameBinder) -> ExprMatrix:
    """Return the lower Cholesky factor of the matrix of order `size` whose entries are `build_entry(i, j)`."""
    factor: list[list[Expr]] = [[const(0)] * size for _ in range(size)]
    for i in range(size):
        for j in range(i + 1):
            remainder = build_entry(i, j) - dot_product(factor[i][:j], factor[j][:j])
            factor[i][j] = bind_name(sqrt(remainder) if i == j else remainder / factor[j][j], i, j)
    return factor


def solve_lower(factor: ExprMatrix, rhs: ExprVector, bind_name: NameBinder) -> list[Expr]:
    """Solve `factor @ x = rhs` by forward substitution. `bind_name` names the elements of `x`."""
    solution: list[Expr] = []
    for i, row in enumerate(factor):
        solution.append(bind_name((rhs[i] - dot_product(row[:i], solution)) / row[i], i))
    return solution


def solve_lower_transposed(factor: ExprMatrix, rhs: ExprVector, bind_name: NameBinder) -> list[Expr]:
    """Solve `factor.T @ x = rhs` by back substitution. `bind_name` names the elements of `x`."""
    last_index = len(rhs) - 1
    reversed_factor = [row[::-1] for row in transpose(factor)[::-1]]
    return solve_lower(reversed_factor, rhs[::-1], lambda value, i: bind_name(value, last_index - i))[::-1]


def build_log_determinant(factor: ExprMatrix) -> Expr:
    """Return the log determinant of the triangular matrix `factor`."""
    product: Expr = const(1)
    for i, row in enumerate(factor):
        product *= row[i]
    return log(product)
