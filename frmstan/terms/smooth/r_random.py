"""A reproduction of R's `set.seed(seed); sample(n, size)`, for results that depend on which elements R draws."""

import numpy as np

_STATE_WORD_COUNT = 624


def draw_r_sample(population_size: int, count: int, seed: int) -> list[int]:
    """Draw `count` 0-based indices below `population_size` without replacement, as R does after `set.seed(seed)`."""
    generator = _make_mersenne_twister(seed)
    remaining, sample = list(range(population_size)), []
    for _ in range(count):
        index = _draw_integer_below(len(remaining), generator)
        sample.append(remaining[index])
        remaining[index] = remaining[-1]
        remaining.pop()
    return sample


def _make_mersenne_twister(seed: int) -> np.random.MT19937:
    """Return a generator in R's state for `seed`: the output of a congruential generator, after its first 51 values."""
    words = []
    for _ in range(51 + _STATE_WORD_COUNT):
        seed = (69069 * seed + 1) % 2**32
        words.append(seed)
    generator = np.random.MT19937()
    key = np.array(words[-_STATE_WORD_COUNT:], dtype=np.uint32)
    generator.state = {"bit_generator": "MT19937", "state": {"key": key, "pos": _STATE_WORD_COUNT}}
    return generator


def _draw_integer_below(limit: int, generator: np.random.MT19937) -> int:
    """Draw a uniform integer in [0, `limit`) by rejection sampling, from the upper 16 bits of `generator`'s words."""
    bit_count = (limit - 1).bit_length()
    while True:
        value = 0
        for _ in range(bit_count // 16 + 1):
            value = value << 16 | int(generator.random_raw()) >> 16
        if (value := value % 2**bit_count) < limit:
            return value
