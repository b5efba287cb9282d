"""Slices that split array computations into chunks of bounded size."""

from collections.abc import Iterator

CHUNK_SIZE = 2**15  # array elements that fit in the CPU cache


def iterate_slices(length: int, step: int) -> Iterator[slice]:
    """Yield consecutive slices of at most `step` items that cover `range(length)`."""
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def iterate_chunk_slices(item_count: int, item_size: int) -> Iterator[slice]:
    """Yield slices over `item_count` items of `item_size` elements each, sized to fit in the CPU cache."""
    return iterate_slices(item_count, max(8, 2 * CHUNK_SIZE // item_size))
