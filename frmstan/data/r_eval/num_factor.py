"""glmmTMB's `numFactor()`, a factor whose labels are times or coordinates, and the parsing of those labels."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from frmstan.data.columns import Column, Factor, FloatArray, format_number_label, merge_duplicate_levels, parse_number
from frmstan.data.r_eval.scope import EvaluationScope
from frmstan.formula.syntax import Call


def _evaluate_num_factor(scope: EvaluationScope, call: Call) -> Factor:
    """Evaluate the `numFactor()` call `call`. As in glmmTMB, the first coordinate varies fastest among the levels.

    Coordinates are joined with '_', because commas are removed from coefficient names.
    """
    if call.keywords or not call.args:
        raise call.build_error("numFactor() takes one or more unnamed numeric columns.")
    points = np.column_stack(np.broadcast_arrays(*(scope.evaluate_numeric(node) + 0.0 for node in reversed(call.args))))
    is_complete, codes = np.isfinite(points).all(axis=1), np.full(len(points), -1)
    unique_points, codes[is_complete] = np.unique(points[is_complete], axis=0, return_inverse=True)
    return merge_duplicate_levels(
        codes, ["_".join(map(format_number_label, reversed(point))) for point in unique_points.tolist()]
    )


def parse_coordinates(levels: Sequence[str]) -> FloatArray | None:
    """Parse `levels` such as "2.5", "2.5_1" or glmmTMB's "(2.5,1)" into one row of coordinates each.

    Return None unless all have the same number of finite coordinates.
    """
    points = [[parse_number(coordinate) for coordinate in re.split("[,_]", level.strip("()"))] for level in levels]
    if len(set(map(len, points))) > 1 or not np.isfinite(points).all():
        return None
    return np.array(points)


FUNCTIONS: dict[str, Callable[[EvaluationScope, Call], Column]] = {"numFactor": _evaluate_num_factor}
