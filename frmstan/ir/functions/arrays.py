"""Functions of vectors and matrices. The NumPy implementations take a leading axis of draws, possibly of length 1."""

from collections.abc import Sequence

import numpy as np

from frmstan.ir.expr import Array, Const, Expr, Function, Operand, Shape, as_expr, const, get_dim_size, is_call_to


def _get_scalar_shape(*_: Expr) -> Shape:
    return ()


def get_first_arg_shape(first: Expr, *_: Expr) -> Shape:
    return first.shape


def _broadcast_draws(*arrays: Array) -> list[Array]:
    """Broadcast `arrays` to a common number of draws."""
    draw_count = max(len(array) for array in arrays)
    return [np.broadcast_to(array, (draw_count, *array.shape[1:])) for array in arrays]


def _simplify_take(values: Expr, index: Expr) -> Expr | None:
    """Simplify `values[index]` if `index` is the identity or selects one element of a `stack`, else return None."""
    if isinstance(index, Const) and index.shape == values.shape[:1] and index.value == tuple(range(len(index.value))):
        return values
    if isinstance(index, Const) and not index.shape and is_call_to(values, stack):
        return values.args[index.value]
    return None


take: Function = Function(
    "take",
    2,
    lambda values, index: np.take(values, index[0], axis=1),
    simplify=_simplify_take,
    shape=lambda values, index: (*index.shape, *values.shape[1:]),
    kind=lambda values, index: values.kind,
    row_arg_indices=(1,),
)
_column: Function = Function(
    "column",
    2,
    lambda matrix, k: matrix[:, :, k[0]],
    simplify=lambda matrix, k: matrix.args[k.value] if is_call_to(matrix, column_stack) else None,
    shape=lambda matrix, k: matrix.shape[:1],
    row_arg_indices=(0,),
)


def take_constant(values: Expr, indices: int | Sequence[int]) -> Expr:
    """Select the elements or rows of `values` at the constant, zero-based `indices`."""
    return take(values, const(indices, "index"))


def column(matrix: Expr, index: int) -> Expr:
    """Select the column of `matrix` at the zero-based `index`."""
    return _column(matrix, const(index, "index"))


def matrix_entry(matrix: Expr, row_index: int, column_index: int) -> Expr:
    """Select the entry of `matrix` at the zero-based `row_index` and `column_index`."""
    return take_constant(column(matrix, column_index), row_index)


def is_column(expr: Expr) -> bool:
    return is_call_to(expr, _column)


stack: Function = Function(
    "stack", -1, lambda *scalars: np.stack(_broadcast_draws(*scalars), axis=1), shape=lambda *scalars: (len(scalars),)
)
column_stack: Function = Function(
    "columns",
    -1,
    lambda *vectors: np.stack(_broadcast_draws(*vectors), axis=2),
    shape=lambda *vectors: (*vectors[0].shape, len(vectors)),
)
_append = Function(
    "append_row",
    2,
    lambda *segments: np.concatenate(
        [segment.reshape(len(segment), -1) for segment in _broadcast_draws(*segments)], axis=1
    ),
    shape=lambda *segments: (sum(get_dim_size(segment.shape[0]) if segment.shape else 1 for segment in segments),),
)


def concatenate(segments: Sequence[Expr]) -> Expr:
    """Concatenate `segments`, which are scalars or vectors of fixed length, into one vector."""
    if not any(segment.shape for segment in segments):
        return stack(*segments)
    if len(segments) == 1:
        return segments[0]
    first_vector_index = next(index for index, segment in enumerate(segments) if segment.shape)
    if first_vector_index > 1:
        return _append(stack(*segments[:first_vector_index]), concatenate(segments[first_vector_index:]))
    return _append(segments[0], concatenate(segments[1:]))


def _multiply_matrices(matrix: Array, other: Array) -> Array:
    """Multiply each draw of `matrix` by the same draw of `other`, a matrix or a vector."""
    if other.ndim == 3:
        return matrix @ other
    return other @ matrix[0].T if len(matrix) == 1 else (matrix @ other[:, :, None])[:, :, 0]


matmul = Function("matmul", 2, _multiply_matrices, shape=lambda a, b: (a.shape[0], *b.shape[1:]), row_arg_indices=(0,))
transpose = Function("transpose", 1, lambda matrix: matrix.swapaxes(1, 2), shape=lambda matrix: matrix.shape[::-1])
dot = Function("dot_product", 2, lambda a, b: np.einsum("...n,...n->...", a, b), shape=_get_scalar_shape)
dot_self = Function("dot_self", 1, lambda a: np.einsum("sn,sn->s", a, a), shape=_get_scalar_shape)
sum_elements = Function(
    "sum",
    1,
    lambda values: values.sum(axis=tuple(range(1, values.ndim))),
    simplify=lambda values: None if values.shape else values,
    shape=_get_scalar_shape,
)
min_element = Function(
    "min", 1, lambda v: v.min(axis=1), simplify=lambda v: None if v.shape else v, shape=_get_scalar_shape
)
max_element = Function(
    "max", 1, lambda v: v.max(axis=1), simplify=lambda v: None if v.shape else v, shape=_get_scalar_shape
)
repeat = Function(
    "rep_vector",
    2,
    lambda value, count: np.repeat(value[:, None], count[0], axis=1),
    shape=lambda value, count: (count,),
)


def broadcast_like(value: Operand, reference: Expr) -> Expr:
    """Repeat a scalar `value` to the length of the vector `reference`. Return any other `value` unchanged."""
    expr = as_expr(value)
    return expr if expr.shape else repeat(expr, reference.shape[0])


diagonal = Function("diagonal", 1, lambda m: np.diagonal(m, axis1=1, axis2=2), shape=lambda m: m.shape[:1])
scale_rows = Function("diag_pre_multiply", 2, lambda v, m: v[:, :, None] * m, shape=lambda v, m: m.shape)
matrix_inverse = Function("inverse", 1, np.linalg.inv, shape=get_first_arg_shape)
cholesky = Function("cholesky_decompose", 1, np.linalg.cholesky, shape=get_first_arg_shape)
tcrossprod = Function("multiply_lower_tri_self_transpose", 1, lambda f: f @ f.swapaxes(1, 2), shape=get_first_arg_shape)
cumulative_sum = Function("cumulative_sum", 1, lambda v: np.cumsum(v, axis=1), shape=get_first_arg_shape)


def _get_below_diagonal(matrix: Array) -> Array:
    """Return the entries of `matrix` below the diagonal, in row-major order."""
    rows, columns = np.tril_indices(matrix.shape[1], -1)
    return matrix[:, rows, columns]


def _build_correlation_matrix(values: Array, size: Array) -> Array:
    """Build the correlation matrix with `size` rows that has `values` below the diagonal, in row-major order."""
    rows, columns = np.tril_indices(size[0], -1)
    matrix = np.tile(np.eye(size[0]), (len(values), 1, 1))
    matrix[:, rows, columns] = matrix[:, columns, rows] = values
    return matrix


# Conversions between a correlation matrix and a vector in brms's order: (1, 2), (1, 3), (2, 3), (1, 4) and so on.
below_diagonal = Function(
    "below_diagonal",
    1,
    _get_below_diagonal,
    shape=lambda m: (get_dim_size(m.shape[0]) * (get_dim_size(m.shape[0]) - 1) // 2,),
)
correlation_matrix = Function("correlation_matrix", 2, _build_correlation_matrix, shape=lambda v, n: (n.value, n.value))
