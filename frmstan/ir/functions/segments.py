"""Sums of segments of a vector. The NumPy implementations take a leading axis of draws.

Each segment is padded to a whole number of chunks of equal size, and the vector is a matrix of chunks by elements in
column-major order. A cumulative sum costs more per element than indexing and adding, so Stan sums the chunks first.
"""

import numpy as np

from frmstan.ir.expr import Array, Function

_CHUNK_SIZES = (1, 2, 3, 4, 6, 8, 12, 16)
_RELATIVE_CHUNK_COST = 1.3  # of one element of the cumulative sum, relative to one element of a chunk


def pad_segments(segment_index: Array, segment_count: int) -> tuple[Array, Array]:
    """Arrange elements in chunks by their `segment_index`, omitting those whose index is negative.

    Return the index of the element at each position, which is -1 for padding, and the last chunk of each segment.
    """
    elements = np.flatnonzero(segment_index >= 0)
    elements = elements[np.argsort(segment_index[elements], kind="stable")]
    sizes = np.bincount(segment_index[elements], minlength=segment_count)

    def count_chunks(chunk_size: int) -> Array:
        return np.asarray(np.maximum(1, -(-sizes // chunk_size)))

    chunk_size = min(_CHUNK_SIZES, key=lambda size: count_chunks(size).sum() * (size + _RELATIVE_CHUNK_COST))
    chunk_counts = count_chunks(chunk_size)
    padding = chunk_counts * chunk_size - sizes
    padded = np.full(chunk_counts.sum() * chunk_size, -1)
    padded[np.arange(len(elements)) + np.repeat(np.cumsum(padding) - padding, sizes)] = elements
    return padded.reshape(-1, chunk_size).ravel("F"), np.cumsum(chunk_counts) - 1


def _sum_segments(values: Array, last_chunk: Array) -> Array:
    chunk_sums = values.reshape(len(values), -1, last_chunk[0, -1] + 1).sum(axis=1)
    return np.add.reduceat(chunk_sums, np.append(0, last_chunk[0, :-1] + 1), axis=1)


def _sum_indexed_segments(values: Array, index: Array, last_chunk: Array) -> Array:
    """Sum the segments of `values[index]` by a sparse matrix product, which needs no array of draws by indices."""
    from scipy.sparse import csr_array

    chunks = index.reshape(-1, last_chunk[0, -1] + 1).T
    offsets = np.append(0, last_chunk[0] + 1) * chunks.shape[1]
    matrix = csr_array((np.ones(chunks.size), chunks.ravel(), offsets), (len(offsets) - 1, values.shape[1] + 1))
    return np.ascontiguousarray((matrix @ np.pad(values.T, ((0, 1), (0, 0)))).T)


sum_segments = Function("sum_segments", 2, _sum_segments, shape=lambda values, last_chunk: last_chunk.shape, cost=3)
sum_indexed_segments = Function(
    "sum_indexed_segments",
    3,
    _sum_indexed_segments,
    shape=lambda values, index, last_chunk: last_chunk.shape,
    dependencies=(sum_segments,),
    cost=3,
)
