"""The number of thresholds of an ordinal response, overall or in each stratum of `thres(gr = )`."""

from dataclasses import dataclass

import numpy as np

from frmstan.binding.response.columns import describe_first_invalid_row, read_column_in_support
from frmstan.binding.response.response_spec import ResponseSpec
from frmstan.data import state_keys
from frmstan.data.columns import Factor
from frmstan.data.model_frame import ModelFrame
from frmstan.families.family import Family
from frmstan.families.support import Support
from frmstan.formula.labels import sanitize_coef_label
from frmstan.formula.syntax import Node
from frmstan.ir.expr import Array


@dataclass(frozen=True)
class Strata:
    """The groups that the argument `gr` of an addition defines. Without `gr` there is one, with an empty label."""

    node: Node | None
    labels: tuple[str, ...]

    @classmethod
    def from_node(cls, node: Node | None, frame: ModelFrame) -> Strata:
        return cls(node, _read_strata_factor(node, frame).levels if node else ("",))

    @property
    def sanitized_labels(self) -> tuple[str, ...]:
        """The labels as brms writes them in thresholds' names and priors, or unchanged if those would be ambiguous."""
        sanitized = tuple(map(sanitize_coef_label, self.labels))
        return sanitized if all(sanitized) and len(set(sanitized)) == len(sanitized) else self.labels

    def get_stratum_indices(self, frame: ModelFrame) -> Array:
        """Return the index in `labels` of each row of `frame`."""
        return _read_strata_factor(self.node, frame).codes if self.node else np.zeros(frame.row_count, dtype=int)


def _read_strata_factor(node: Node, frame: ModelFrame) -> Factor:
    """Evaluate the `gr` argument `node` on `frame`. Raise an error unless it is a factor."""
    if not isinstance(column := frame.evaluate_column(node), Factor):
        raise node.build_error(f"gr must be a factor. To treat these numbers as labels, write gr = factor({node}).")
    return column


@dataclass(frozen=True)
class ThresholdCounts:
    """The number of thresholds in each of the `strata`."""

    strata: Strata
    counts: tuple[int, ...]

    def get_row_counts(self, frame: ModelFrame) -> Array:
        """Return the number of thresholds for each row of `frame`."""
        return np.array(self.counts)[self.strata.get_stratum_indices(frame)]

    def get_row_offsets(self, frame: ModelFrame) -> Array:
        """Return, for each row of `frame`, the offset of its thresholds in the concatenation over all strata."""
        return np.cumsum((0, *self.counts))[self.strata.get_stratum_indices(frame)]

    def validate_codes(self, codes: Array, node: Node, frame: ModelFrame) -> Array:
        """Return `codes`, the response `node` in `frame`. Raise an error if one exceeds its row's highest category."""
        counts = self.get_row_counts(frame)
        if (is_invalid := codes > counts + 1).any():
            count, invalid_row = counts[is_invalid.argmax()], describe_first_invalid_row(codes, is_invalid, node, frame)
            raise node.build_error(
                f"With {count} thresholds the highest category is {count + 1}, but {invalid_row}. "
                "Correct the data, or set more thresholds with thres()."
            )
        return codes


def compute_threshold_counts(
    spec: ResponseSpec, family: Family, frame: ModelFrame, codes: Array, max_declared_code: int | None
) -> ThresholdCounts:
    """Count the thresholds per stratum, from the `thres()` or `cat()` of `spec`, or else from the response `codes`.

    `max_declared_code` is the code of a factor's last level, whether or not a row has it. It is None for integers.
    """
    strata = Strata.from_node(spec.get_addition_argument("thres", "gr"), frame)
    stratum_indices = strata.get_stratum_indices(frame)
    node = spec.get_addition_argument("thres") or spec.get_addition_argument("cat")
    if "thres" in spec.additions and "cat" in spec.additions:
        raise spec.additions["cat"]["x"].build_error(
            "cat() and thres() both set the number of thresholds. Remove cat()."
        )

    def count_thresholds() -> list[int]:
        if node is None:
            requested = (
                np.full(frame.row_count, max_declared_code - 1) if max_declared_code and not strata.node else codes - 1
            )
        else:
            offset = int("cat" in spec.additions)  # there is one more category than thresholds
            support = Support(offset, family.support.upper + offset, is_integer=True)
            subject = "Numbers of categories" if offset else "Numbers of thresholds"
            requested = read_column_in_support(support, subject, node, frame) - offset
        counts = np.zeros(len(strata.labels), dtype=int)
        np.maximum.at(counts, stratum_indices, requested)
        if node and (is_inconsistent := requested != counts[stratum_indices]).any():
            invalid_row = describe_first_invalid_row(requested, is_inconsistent, node, frame)
            raise node.build_error(
                f"The number of thresholds must be the same in all rows of a group, but {invalid_row}. "
                "For separate thresholds in each group, write thres(n, gr = group)."
            )
        return [int(count) for count in counts]

    counts = frame.transform_state.get_or_fit(state_keys.format_threshold_counts_key(spec.response), count_thresholds)
    for label, count in zip(strata.labels, counts, strict=True):
        if not 1 <= count < family.support.upper:
            group_text = f" in the group '{label}'" if label else ""
            raise spec.response.build_error(
                f"The {family.name} family takes from 2 to {family.support.upper:,} ordered categories, but this has "
                f"{count + 1:,}{group_text}. Check the column, or set thres()."
            )
    return ThresholdCounts(strata, tuple(counts))
