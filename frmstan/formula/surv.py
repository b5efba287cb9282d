"""The translation of a `Surv()` response of R's survival package to `cens()` and `trunc()`, for an error message."""

from frmstan.formula.syntax import Binary, Call, Name, Node, String


def format_surv_message(call: Call) -> str:
    """Return the error message for `call`, a call to `Surv()`, with the equivalent left-hand side."""
    arguments = call.bind_arguments("time", "time2", "event", "type", "origin", required=1)
    time, time2, event, type_node = (arguments.get(name) for name in ("time", "time2", "event", "type"))
    surv_type, prefix = type_node.value if isinstance(type_node, String) else "", "Surv() is not supported."
    if surv_type.startswith("interval"):
        return (
            f"{prefix} Write '{time} | cens(kind, {time2}) ~ ...', where the column kind is 'none', 'right', "
            f"'interval' or 'left'. In a left-censored row, {time} must hold the upper bound."
        )
    if (status := event or time2) is None:
        return f"{prefix} Without censoring, write '{time} ~ ...'."
    if surv_type == "left":
        left_side = f"{time} | cens({_format_operand(status)} - 1)"
    elif event and time2:
        left_side = f"{time2} | cens({_format_complement(status)}) + trunc(lb = {time})"
    else:
        left_side = f"{time} | cens({_format_complement(status)})"
    message = (
        f"{prefix} Write '{left_side} ~ ...', with a family such as weibull or cox. The coding is inverted: "
        f"cens() takes 0 for an event, and {'-1 for a left' if surv_type == 'left' else '1 for a right'}-censored time."
    )
    if isinstance(status, Name):
        message += f" If {status} is 1 for censored and 2 for an event, write 2 in place of 1."
    return message


def _format_operand(node: Node) -> str:
    """Format `node` as an operand of a subtraction."""
    return str(node) if isinstance(node, Name | Call) else f"({node})"


def _format_complement(status: Node) -> str:
    """Format the censoring indicator that corresponds to the event indicator `status`."""
    if isinstance(status, Binary) and status.op == "==":
        return f"{status.left} != {status.right}"
    return f"1 - {_format_operand(status)}"
