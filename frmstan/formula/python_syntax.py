"""The call syntax of formulaic, patsy and Bambi, normalized while parsing so that later stages see one form."""

from dataclasses import dataclass, replace

from frmstan.formula.deparse import deparse_name, quote_string
from frmstan.formula.syntax import Call, Constant, Name, Node, Number, String

# For each name of a coding in `C()`, its kind.
PYTHON_CODINGS = {"Treatment": "treatment", "Sum": "sum", "Helmert": "helmert", "Poly": "poly", "Diff": "diff"}
R_CODINGS = {
    prefix + kind: kind for kind in ("treatment", "sum", "helmert", "poly", "SAS") for prefix in ("", "contr.")
}
CODINGS = PYTHON_CODINGS | R_CODINGS | {"contr.diff": "diff"}
# The name of the second argument of `C()` in formulaic, in patsy and Bambi, and in R.
CODING_KEYWORDS = ("contrasts", "contrast", "contr")

_TRIGONOMETRIC = ("sin", "cos", "tan", "sinh", "cosh", "tanh")
_SAME_NAME_FUNCTIONS = (
    "log",
    "log2",
    "log10",
    "log1p",
    "exp",
    "expm1",
    "sqrt",
    "square",
    "abs",
    "sign",
    "floor",
    "trunc",
)
# For each of NumPy's functions, the equivalent in formulas and the number of arguments.
_NUMPY_FUNCTIONS = {
    **{name: (name, 1) for name in (*_SAME_NAME_FUNCTIONS, *_TRIGONOMETRIC, "round")},
    **{prefix + name: (f"a{name}", 1) for name in _TRIGONOMETRIC for prefix in ("a", "arc")},
    "absolute": ("abs", 1),
    "fabs": ("abs", 1),
    "ceil": ("ceiling", 1),
    "rint": ("round", 1),
    "exp2": ("pow", 1),
    "power": ("pow", 2),
    "pow": ("pow", 2),
    "maximum": ("pmax", 2),
    "minimum": ("pmin", 2),
    "clip": ("pmin", 3),
    "where": ("ifelse", 3),
}


@dataclass(frozen=True, eq=False, repr=False)
class QuotedName(Name):
    """A name written `Q("a b")`. It deparses in that form, since backticks would need escapes in a hypothesis."""

    def deparse(self, exact: bool = False) -> str:
        return f"Q({quote_string(self.text)})"


def normalize_call(call: Call) -> Node:
    """Return the normal form of `call`: `Q("a b")` is a name, and `np.log(x)` is `log(x)`."""
    package, _, function = call.function.partition(".")
    if package in ("np", "numpy") and function in _NUMPY_FUNCTIONS:
        return _translate_numpy_call(call, function)
    match call:
        case Call("Q", (String(name),), ()) if name:
            return (Name if deparse_name(name) == name else QuotedName)(name, span=call.span)
        case Call("Q"):
            raise call.build_error('Q() takes one column name in quotes, as in Q("body weight").')
        case Call("C" | "stats::C", args, keywords):
            return replace(
                call,
                function="C",
                args=(*args[:1], *map(_mark_coding, args[1:])),
                keywords=tuple((key, _mark_coding(node) if key in CODING_KEYWORDS else node) for key, node in keywords),
            )
    return call


def _translate_numpy_call(call: Call, numpy_name: str) -> Call:
    """Return the equivalent of `call`, which calls NumPy's function `numpy_name`."""
    function, argument_count = _NUMPY_FUNCTIONS[numpy_name]
    if call.keywords or len(call.args) != argument_count:
        noun = "arguments" if argument_count > 1 else "argument"
        raise call.build_error(f"{call.function}() takes {argument_count} unnamed {noun} here.")
    args = call.args
    if numpy_name == "exp2":
        args = (Number(2.0, span=call.span), *args)
    elif numpy_name == "clip":
        args = (Call("pmax", args[:2], span=call.span), args[2])
    return Call(function, args, span=call.span)


def _mark_coding(node: Node) -> Node:
    """Return `node` as a constant if it names a coding, so that it is not read as a column."""
    return Constant(node.text, span=node.span) if isinstance(node, Name) and node.text in CODINGS else node
