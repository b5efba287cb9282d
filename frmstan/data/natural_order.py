"""The natural order of text labels, for times, `mo()` and ordinal responses: "week2" precedes "week10"."""

import re
import string
from collections.abc import Sequence

import numpy as np
import pandas as pd

from frmstan.data.columns import FloatArray
from frmstan.data.dates import ISO_PATTERN
from frmstan.formula.factor_coding import parse_categorical_call
from frmstan.formula.syntax import Call, Node, Paren

_ISO_DATE = re.compile(ISO_PATTERN, re.ASCII)
# A hyphen is a sign unless it follows a digit or precedes a space, as in the ranges "18-24" and "18 - 24".
_SIGNED_NUMBER = re.compile(r"((?:(?<!\d)[-+])?\d+(?:\.\d+)?)", re.ASCII)
# Without punctuation the number may be a quantity, as in "1 month" and "2 weeks".
_CODED_LABEL = re.compile(r"([0-9]{1,3})(?: ?[=:._)] ?| - )[^\W\d]")
_ISO_WEEK = re.compile(r"(\d{4})-?w(\d\d?)", re.ASCII)
# A label with a major and a minor unit, and the number of minor units in a major one.
_TWO_UNIT_FORMATS = (
    (re.compile(r"(\d{4})[- _]?q([1-4])", re.ASCII), 4),
    (re.compile(r"(\d{4})[-/_m](0?[1-9]|1[0-2])", re.ASCII), 12),
    (re.compile(r"(\d\d?):([0-5]\d)", re.ASCII), 60),
)
_CALENDAR_LABEL = re.compile(
    r"\d+[-/.]\d+[-/.]\d+|\d\d?[-/.]\d{4}|q[1-4]\W*\d\d"
    r"|(?<![a-z])(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|mon(?!th)|tue|wed|thu|fri|sat|sun)",
    re.IGNORECASE,
)
_FACTOR_FUNCTIONS = ("factor", "as.factor", "ordered", "as.ordered")


def compute_natural_positions(labels: Sequence[str]) -> FloatArray | None:
    """Return a distinct number for each of `labels` in their natural order, or None if that order is ambiguous.

    Differences are in the labels' own unit where they have one, as "week2" and ISO dates do. Otherwise they are ranks.
    """
    for parse in (_parse_numbers, _parse_dates, _parse_periods, _parse_letters, _parse_numbered_text, _parse_codes):
        if (positions := parse([label.strip() for label in labels])) is not None:
            return positions if len(np.unique(positions)) == len(labels) else None
    return None


def sort_in_natural_order(labels: Sequence[str]) -> tuple[str, ...] | None:
    """Return `labels` in their natural order, or None if that order is ambiguous."""
    positions = compute_natural_positions(labels)
    return None if positions is None else tuple(labels[index] for index in np.argsort(positions))


def has_misleading_text_order(labels: Sequence[str]) -> bool:
    """Check whether `labels` are calendar text, or have numbers that sort wrongly as text: "week10", "week2"."""
    by_number = sorted(labels, key=lambda label: re.sub(r"\d+", lambda digits: digits[0].zfill(20), label))
    return by_number != sorted(labels) or all(map(_CALENDAR_LABEL.search, labels))


def strip_factor_calls(node: Node) -> Node:
    """Return `x` from calls such as `factor(x)` or `ordered(x)` that give neither levels nor labels."""
    match node:
        case Paren(inner):
            return strip_factor_calls(inner)
        case Call("C"):
            categorical = parse_categorical_call(node)
            return node if categorical.levels else strip_factor_calls(categorical.variable)
        case Call(function) if function.removeprefix("base::") in _FACTOR_FUNCTIONS:
            arguments = node.bind_arguments("x", "levels", "labels", "ordered", required=1)
            return node if {"levels", "labels"} & set(arguments) else strip_factor_calls(arguments["x"])
    return node


def count_months(dates: pd.DatetimeIndex, reference: pd.DatetimeIndex) -> FloatArray | None:
    """Return `dates` in months if all of `reference` share a day of the month or are month ends, else None."""
    if not reference.is_normalized or not (reference.is_month_end.all() or reference.day.nunique() == 1):
        return None
    shifted = dates + pd.DateOffset(days=1 if reference.is_month_end.all() else 0)
    return np.asarray(12 * shifted.year + shifted.month + (shifted.day - 1) / 31, dtype=float)


def _parse_numbers(labels: list[str]) -> FloatArray | None:
    """Parse `labels` that each consist of one number."""
    is_number = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII).fullmatch
    return np.array([float(label) for label in labels]) if all(map(is_number, labels)) else None


def _parse_dates(labels: list[str]) -> FloatArray | None:
    """Parse ISO 8601 dates to months if they are monthly, and otherwise to days."""
    if not all(map(_ISO_DATE.fullmatch, labels)):
        return None
    dates = pd.DatetimeIndex(pd.to_datetime(labels, format="ISO8601", utc=True, errors="coerce"))
    if dates.hasnans:
        return None
    months = count_months(dates, dates)
    return np.asarray((dates - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)) if months is None else months


def _parse_periods(labels: list[str]) -> FloatArray | None:
    """Parse quarters, months, ISO weeks and clock times, such as "2024Q1", "2024-03", "2024-W09" and "9:30"."""
    for pattern, period in _TWO_UNIT_FORMATS:
        if (pairs := _match_pairs(pattern, labels)) is not None:
            # "2009-10", "2010-11" are school years or seasons, whose second number repeats the following year.
            is_season = period == 12 and (pairs[:, 1] == (pairs[:, 0] + 1) % 100).all()
            return pairs[:, 0] if is_season else period * pairs[:, 0] + pairs[:, 1]
    if (pairs := _match_pairs(_ISO_WEEK, labels)) is not None:
        first_mondays = [pd.Timestamp.fromisocalendar(max(int(year), 1), 1, 1).toordinal() for year in pairs[:, 0]]
        return np.asarray(np.array(first_mondays) // 7 + pairs[:, 1])
    return None


def _match_pairs(pattern: re.Pattern[str], labels: list[str]) -> FloatArray | None:
    """Return the two numbers that `pattern` captures in each label, or None unless all labels match."""
    matches = [match.groups() for label in labels if (match := pattern.fullmatch(label.lower()))]
    return np.array(matches, dtype=float) if len(matches) == len(labels) else None


def _parse_letters(labels: list[str]) -> FloatArray | None:
    """Parse the first letters of the alphabet. Other letters, such as "L", "M" and "H", may be abbreviations."""
    for alphabet in (string.ascii_lowercase, string.ascii_uppercase):
        if sorted(labels) == list(alphabet[: len(labels)]):
            return np.array([alphabet.index(label) for label in labels], dtype=float)
    return None


def _parse_numbered_text(labels: list[str]) -> FloatArray | None:
    """Parse labels that differ only in their numbers, such as "week2", "day -1" or "18-24"."""
    labels = [re.sub(r"(?<=[a-z]{3})s\b", "", label.lower()) for label in labels]  # "1 week", "2 weeks"
    tokens = [_SIGNED_NUMBER.split(label) for label in labels]
    if len({tuple(text.strip() for text in label_tokens[::2]) for label_tokens in tokens}) > 1:
        return None
    columns = list(zip(*(label_tokens[1::2] for label_tokens in tokens), strict=True))
    varying = [column for column in columns if len(set(column)) > 1] or columns[:1]
    if not varying or any(map(_is_ambiguous_column, varying)):
        return None
    numbers = np.array(varying, dtype=float).T
    if len(varying) == 1:
        return numbers[:, 0]
    # With several numbers that vary, the order is unambiguous if none of them ever decreases along it.
    order = np.lexsort(numbers.T)
    is_chain = (np.diff(numbers[order], axis=0) >= 0).all() and len(np.unique(numbers, axis=0)) == len(labels)
    return np.argsort(order).astype(float) if is_chain else None


def _parse_codes(labels: list[str]) -> FloatArray | None:
    """Parse labels that start with consecutive codes, such as "1 = never" and "2 = often"."""
    codes = [int(match[1]) for label in labels if (match := _CODED_LABEL.match(label))]
    is_consecutive = len(codes) == len(labels) and (np.diff(sorted(codes)) == 1).all()
    return np.array(codes, dtype=float) if is_consecutive else None


def _is_ambiguous_column(numbers: Sequence[str]) -> bool:
    """Check whether `numbers` have two readings with different orders.

    In "t-1", "t-2" the hyphen is a sign or a separator. "1.9" and "1.10" are decimals or version numbers.
    """
    magnitudes = [number.lstrip("+-") for number in numbers]
    as_versions = sorted(magnitudes, key=lambda number: tuple(map(int, number.split("."))))
    has_only_hyphens = len(numbers) > 1 and all(number.startswith("-") for number in numbers)
    return has_only_hyphens or list(map(float, as_versions)) != sorted(map(float, magnitudes))
