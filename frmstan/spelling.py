"""The matching of a misspelled name to valid names. It prefers no match to a doubtful one."""

import re
from collections.abc import Iterable

_MAX_MATCHES = 3
_MIN_ABBREVIATION_LENGTH = 4
_SEPARATORS = re.compile(r"[\s_.\-]+")


def find_similar_names(name: str, valid_names: Iterable[str]) -> list[str]:
    """Return the entries of `valid_names` that `name` very likely stands for: none, one, or a few that tie."""
    ranks = {valid_name: rank for valid_name in valid_names if (rank := _rank_match(name, valid_name)) is not None}
    best_rank = min(ranks.values(), default=None)
    best_names = {valid_name.casefold(): valid_name for valid_name, rank in ranks.items() if rank == best_rank}
    matches = sorted(best_names.values(), key=len)
    # "negbin" abbreviates "negbinomial", rather than its variant "negbinomial2".
    if matches and all(match.casefold().startswith(matches[0].casefold()) for match in matches):
        return matches[:1]
    return matches if len(matches) <= _MAX_MATCHES else []


def _rank_match(name: str, valid_name: str) -> int | None:
    """Return a rank that is lower the more likely `name` stands for `valid_name`, or None if that is unlikely."""
    if name == valid_name:
        return 0
    words, valid_words = (_SEPARATORS.split(text.casefold()) for text in (name, valid_name))
    key, valid_key = "".join(words), "".join(valid_words)
    if key == valid_key:
        return 1
    if _collapse_repeats(key) == _collapse_repeats(valid_key) or sorted(words) == sorted(valid_words):
        return 2
    numbers, valid_numbers = (re.findall(r"\d+", text) for text in (key, valid_key))
    if numbers and numbers != valid_numbers:  # x3 is another variable than x2 or x
        return None
    length, prefix_length = min(len(key), len(valid_key)), _get_prefix_length(key, valid_key)
    # Another first letter usually makes another word, as in weight and height, or age and wage.
    keeps_start = prefix_length > 0 or key[:2] == valid_key[1::-1] or (length >= 5 and len(key) != len(valid_key))
    if length >= 3 and keeps_start and _is_within_distance(key, valid_key, 1):
        is_substitution = len(key) == len(valid_key) and sorted(key) != sorted(valid_key)
        return None if is_substitution and length < 4 else 3
    # An abbreviation must reach the last word: "logistic" is not short for "logistic_normal".
    if prefix_length == len(key) >= _MIN_ABBREVIATION_LENGTH and len(valid_key) - len(key) < len(valid_words[-1]):
        return 4
    return 5 if length >= 12 and prefix_length >= 2 and _is_within_distance(key, valid_key, 2) else None


def _get_prefix_length(first: str, second: str) -> int:
    """Return the length of the longest common prefix of `first` and `second`."""
    length = min(len(first), len(second))
    return next((index for index in range(length) if first[index] != second[index]), length)


def _collapse_repeats(text: str) -> str:
    """Return `text` with each run of one letter reduced to that letter."""
    return re.sub(r"([^\W\d])\1+", r"\1", text)


def _is_within_distance(first: str, second: str, max_distance: int) -> bool:
    """Return whether `max_distance` edits turn `first` into `second`. Swapping adjacent letters is one edit."""
    if first == second:
        return True
    if not max_distance or abs(len(first) - len(second)) > max_distance:
        return False
    start = _get_prefix_length(first, second)
    first, second = first[start:], second[start:]
    remainders = [(first[1:], second), (first, second[1:]), (first[1:], second[1:])]
    if first[:2] == second[1::-1]:
        remainders.append((first[2:], second[2:]))
    return any(_is_within_distance(*pair, max_distance - 1) for pair in remainders)
