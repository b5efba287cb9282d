"""Parsing of `C()` arguments, in the syntax of formulaic, patsy, Bambi and R."""

from dataclasses import dataclass, field, replace

from frmstan import limits
from frmstan.errors import format_suggestion
from frmstan.formula.literals import read_elements, read_flag, read_integer, read_number
from frmstan.formula.python_syntax import CODING_KEYWORDS, CODINGS, R_CODINGS
from frmstan.formula.syntax import Call, Constant, Logical, Name, Node, Paren, String

_FLAG_DEFAULTS = {"reverse": True, "scale": False, "backward": True}
_PARAMETERS = {
    "treatment": ("base",),
    "SAS": ("base",),
    "sum": ("omit",),
    "helmert": ("reverse", "scale"),
    "diff": ("backward",),
    "poly": ("scores",),
}


@dataclass(frozen=True)
class CodingSpec:
    """A kind of contrasts with its options."""

    kind: str
    has_numbered_columns: bool = False  # R numbers the columns of sum and Helmert contrasts
    reference: str | float | bool | None = None  # the level that gets no column
    reference_index: int | None = None  # R's `base`, counted from 0
    scores: tuple[float, ...] | None = None
    flags: dict[str, bool] = field(default_factory=dict)


@dataclass(frozen=True)
class CategoricalCall:
    """A parsed call of `C()`. `coding` is None if the call names none."""

    call: Call
    variable: Node
    levels: Node | None
    coding: CodingSpec | None


def find_categorical_call(node: Node) -> CategoricalCall | None:
    """Return the parsed `C()` that `node` is, disregarding `I()` and parentheses, or None."""
    match node:
        case Paren(inner) | Call("I", (inner,), ()):
            return find_categorical_call(inner)
        case Call("C"):
            return parse_categorical_call(node)
    return None


def parse_categorical_call(call: Call) -> CategoricalCall:
    """Validate and return the arguments of `call`, a call of `C()`."""
    if len(call.args) > 2:
        raise call.args[2].build_error(
            "The third argument of C() differs between R and patsy. Name it, as in levels=[...]."
        )
    keywords = tuple(("contrasts" if name in CODING_KEYWORDS else name, node) for name, node in call.keywords)
    arguments = replace(call, keywords=keywords).bind_arguments("data", "contrasts", "levels", "base", required=1)
    coding_node = arguments.get("contrasts")
    coding = None if coding_node is None else _parse_coding(coding_node)
    if "base" in arguments:
        if isinstance(coding_node, Call) or (coding is not None and coding.kind != "treatment"):
            raise arguments["base"].build_error(
                "base is an argument of treatment contrasts: C(g, contr.treatment, base = 2)."
            )
        coding = CodingSpec(
            "treatment", reference_index=read_integer(arguments["base"], 1, limits.MAX_CONTRAST_LEVELS) - 1
        )
    return CategoricalCall(call, arguments["data"], arguments.get("levels"), coding)


def _parse_coding(node: Node) -> CodingSpec:
    """Return the coding that `node`, the second argument of `C()`, specifies."""
    match node:
        case Constant(name) | String(name) | Name(name):
            call = Call(name, span=node.span)
        case Call(name) if name not in ("c", "matrix", "cbind", "np.array"):
            call = node
        case _:
            raise node.build_error("C() takes a coding such as Sum. Pass a contrast matrix in the model's contrasts=.")
    if name not in CODINGS:
        raise node.build_error(f"C() has no coding '{name}'. {format_suggestion(name, CODINGS)}")
    kind = CODINGS[name]
    if name in R_CODINGS and any(not isinstance(arg, String) and not _is_list(arg) for arg in call.args):
        raise call.build_error(
            f"The first argument of {name}() differs between R and formulaic. Name it: {_PARAMETERS[kind][0]}=."
        )
    parameters = ("reference",) if name == "Treatment" else _PARAMETERS[kind]
    arguments = call.bind_arguments(*parameters)
    spec = CodingSpec(kind, has_numbered_columns=name in R_CODINGS and kind in ("sum", "helmert") and not arguments)
    if not arguments:
        return spec
    if kind == "poly":
        return replace(spec, scores=tuple(map(read_number, read_elements(arguments["scores"]))))
    if kind in ("helmert", "diff"):
        return replace(spec, flags={key: read_flag(arguments.get(key), _FLAG_DEFAULTS[key]) for key in parameters})
    return replace(spec, reference=_read_level(arguments[parameters[0]]))


def _is_list(node: Node) -> bool:
    """Check whether `node` is a list such as `[1, 2]`."""
    return isinstance(node, Call) and node.function == "c"


def _read_level(node: Node) -> str | float | bool:
    """Return the value of the literal `node`."""
    match node:
        case String(value):
            return value
        case Logical() | Name("True" | "False"):
            return read_flag(node, True)
        case Name(name):
            raise node.build_error(f'A level must be a number or a quoted string, as in "{name}".')
    return read_number(node)
