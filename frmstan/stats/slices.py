"""The partition of an axis into consecutive segments."""

from collections.abc import Iterable
from itertools import accumulate, pairwise


def make_slices(sizes: Iterable[int]) -> list[slice]:
    """Return adjacent slices whose lengths are `sizes`, starting at index 0."""
    return [slice(start, stop) for start, stop in pairwise(accumulate(map(int, sizes), initial=0))]
