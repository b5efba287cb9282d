"""The check that times lie on a regular grid, for structures that count time in steps."""

from frmstan.data.columns import FloatArray, IntArray
from frmstan.data.model_frame import ModelFrame
from frmstan.data.ordered_values import count_time_steps, reject_calendar_codes
from frmstan.formula.syntax import Node


def count_grid_steps(
    frame: ModelFrame,
    node: Node,
    times: FloatArray,
    differences: FloatArray,
    time_step: float,
    *,
    subject: str,
    remedy: str,
) -> IntArray:
    """Return each of the `differences` between consecutive `times` of `node` as a multiple of `time_step`.

    If one is not a multiple, raise an error whose message starts with `subject` and ends with `remedy`.
    """
    steps = count_time_steps(differences, time_step)
    if (steps != 1).any():
        reject_calendar_codes(frame, times, node)
    if not steps.all():
        raise node.build_error(
            f"{subject} needs times on a regular grid, but the time difference {differences[steps.argmin()]:.6g} is "
            f"not a multiple of the time step, {time_step:.6g}. {remedy}"
        )
    return steps
