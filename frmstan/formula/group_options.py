"""Parsing of the grouping side of a group term: columns, or a `gr()` or `mm()` call with options."""

from dataclasses import dataclass

from frmstan.formula.literals import drop_null_arguments, read_flag
from frmstan.formula.syntax import Call, Name, Node, Number, String, split_operands

_COMMON_ARGUMENTS = ("by", "cor", "id", "pw", "cov", "dist")
_ARGUMENTS_BY_FUNCTION = {"gr": _COMMON_ARGUMENTS, "mm": ("weights", "scale", *_COMMON_ARGUMENTS)}


@dataclass(frozen=True)
class GroupOptions:
    """The options of `gr()` or `mm()`. `by` and `weights` are empty, or have one entry per grouping column."""

    is_multi_membership: bool = False  # `mm()`: each grouping column names one of a row's groups
    weights: tuple[Node, ...] = ()
    normalizes_weights: bool = True
    by: tuple[Node, ...] = ()
    cov: Node | None = None
    is_student_t: bool = False

    @property
    def data_expressions(self) -> tuple[Node, ...]:
        """The options that are evaluated on the data."""
        return (*self.weights, *self.by)


@dataclass(frozen=True)
class GroupingCall:
    """A parsed call of `gr()` or `mm()`."""

    columns: tuple[Node, ...]
    options: GroupOptions
    is_correlated: bool
    id: str | None


def is_grouping_call(node: Node) -> bool:
    """Check whether `node` is a call of `gr()` or `mm()`."""
    return isinstance(node, Call) and node.function in _ARGUMENTS_BY_FUNCTION


def parse_grouping_call(call: Call) -> GroupingCall:
    """Validate and return the arguments of `call`, a call of `gr()` or `mm()`."""
    is_multi_membership = call.function == "mm"
    if is_multi_membership and (len(call.args) < 2 or not all(isinstance(column, Name) for column in call.args)):
        raise call.build_error("mm() takes two or more grouping columns, as in mm(g1, g2). Name its other arguments.")
    if not is_multi_membership and len(call.args) != 1:
        raise call.build_error("gr() takes one grouping, as in gr(g, by = arm). Name its other arguments.")
    arguments = drop_null_arguments(
        Call(call.function, (), call.keywords, span=call.span).bind_arguments(*_ARGUMENTS_BY_FUNCTION[call.function])
    )
    if "pw" in arguments:
        raise arguments["pw"].build_error("Prior weights of groups (pw) are not supported yet.")
    options = GroupOptions(
        is_multi_membership,
        _split_by_membership(arguments.get("weights"), len(call.args)),
        read_flag(arguments.get("scale"), True),
        _split_by_membership(arguments.get("by"), len(call.args)),
        arguments.get("cov"),
        read_choice(arguments.get("dist"), "gaussian", "student") == "student",
    )
    return GroupingCall(call.args, options, read_flag(arguments.get("cor"), True), _read_id(arguments.get("id")))


def split_grouping_columns(node: Node | None) -> tuple[Node, ...]:
    """Return the columns in `node`, an argument such as the `a:b` of `gr = a:b`."""
    return () if node is None else tuple(split_operands(node, ":"))


def read_choice(node: Node | None, *choices: str) -> str:
    """Return the string literal `node`, which must be one of `choices`. The first choice is the default."""
    if node is None:
        return choices[0]
    if isinstance(node, String) and node.value in choices:
        return node.value
    raise node.build_error(f"This argument must be {' or '.join(map(repr, choices))}, in quotes.")


def _split_by_membership(node: Node | None, membership_count: int) -> tuple[Node, ...]:
    """Return one expression per grouping column from `node`, a `cbind()` call if `membership_count` exceeds 1."""
    if node is None or membership_count == 1:
        return () if node is None else (node,)
    if not (isinstance(node, Call) and node.function == "cbind" and len(node.children) == membership_count):
        raise node.build_error(
            f"mm() needs a column here for each of its {membership_count} groupings, joined with cbind()."
        )
    return node.children


def _read_id(node: Node | None) -> str | None:
    """Return the `id` argument `node` as a string, or None if it is absent."""
    if node is not None and not isinstance(node, String | Number):
        raise node.build_error("id must be a quoted string or a number, such as id = 'p'.")
    return None if node is None else node.value if isinstance(node, String) else str(node)
