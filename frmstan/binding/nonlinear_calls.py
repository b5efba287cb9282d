"""Calls in non-linear formulas to Stan functions: the user's, and built-in ones that have no NumPy implementation."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from frmstan.engines.expression import Argument, StanExpression
from frmstan.errors import FrmstanError
from frmstan.formula.syntax import Call, Node
from frmstan.ir.expr import Array, Expr, Function, Size
from frmstan.ir.functions.arrays import repeat
from frmstan.stan_functions.calls import define_array_function, define_scalar_function
from frmstan.user_code.signatures import SCALAR_TYPES, Signature, find_signatures, format_call
from frmstan.user_code.stanvars import StanVars

_IMPURE_SUFFIXES = ("_rng", "_lp", "_jacobian", "_lupdf", "_lupmf")


class UserCallTranslator:
    """A translator of calls to the functions of `stanvars`, for a response with `row_count` rows.

    `translate_real` translates a real argument. `translate_integer` translates an integer one, and takes a flag that
    requests a value for each row.
    """

    def __init__(
        self,
        stanvars: StanVars,
        row_count: Size,
        translate_real: Callable[[Node], Expr],
        translate_integer: Callable[[Node, bool], Expr],
    ) -> None:
        self._stanvars, self._row_count = stanvars, row_count
        self._translate_real, self._translate_integer = translate_real, translate_integer
        self._get_function = cache(self._define_function)

    def translate_call(self, call: Call, is_looped: bool) -> Expr:
        """Translate `call`. With `is_looped` the function takes one row, and otherwise it may take all rows."""
        signature, args = self._find_signature(call, is_looped), []
        for formal, node in zip(signature.arguments, call.args, strict=True):
            arg = self._translate_integer(node, formal.is_sequence) if formal.is_integer else self._translate_real(node)
            if formal.is_data and arg.depends_on_parameters:
                raise node.build_error(f"This depends on a parameter, but must be data for '{signature.text}'.")
            if signature.has_sequences and arg.shape and not formal.is_sequence:
                raise node.build_error(f"This has a value for each row, but must be a scalar for '{signature.text}'.")
            args.append(repeat(arg, self._row_count) if formal.is_sequence and not arg.shape else arg)
        return self._get_function(signature, tuple(arg.kind == "int" for arg in args))(*args)

    def _find_signature(self, call: Call, is_looped: bool) -> Signature:
        """Return the overload that `call` denotes, preferring sequences, unless `is_looped`, and then reals."""
        if call.function.endswith(_IMPURE_SUFFIXES):
            raise call.build_error(f"A formula cannot call {call.function}, because it does more than return a value.")
        signatures = find_signatures(self._stanvars, call.function)
        matches = [
            signature
            for signature in signatures
            if len(signature.arguments) == len(call.args)
            and not call.keywords
            and all(formal.stan_type in SCALAR_TYPES or formal.is_sequence for formal in signature.arguments)
            and signature.return_type in (*SCALAR_TYPES, *(["vector"] if signature.has_sequences else []))
        ]
        if allowed := [signature for signature in matches if not (is_looped and signature.has_sequences)]:
            return max(allowed, key=lambda signature: (signature.has_sequences, -signature.integer_count))
        stan_type = "real" if is_looped else "vector"
        expected = f"{stan_type} {call.function}({', '.join([stan_type] * len(call.args))})"
        raise call.build_error(
            f"This call needs a Stan function like '{expected}', with unnamed arguments that may also be integers, "
            f"but found {' and '.join(repr(signature.text) for signature in signatures)}."
            + (" For a function of all rows, set loop=False." if matches else "")
        )

    def _define_function(self, signature: Signature, integer_flags: Sequence[bool]) -> Function:
        """Define the function with `signature`, for arguments that hold integers where `integer_flags` is true."""
        pairs = enumerate(zip(signature.arguments, integer_flags, strict=True))
        expression = StanExpression(
            format_call(signature.name, [formal.format_entire(index, flag) for index, (formal, flag) in pairs]),
            tuple(formal.argument for formal in signature.arguments),
            self._stanvars.functions_source,
        )
        if signature.return_type == "int":  # a formula has no integer division
            expression = StanExpression(f"(1.0 * {expression.template})", expression.arguments, expression.source)
        if not signature.has_sequences:
            return define_scalar_function(signature.name, expression)
        is_vector = signature.return_type == "vector"

        def get_result_shape(*values: Array) -> tuple[int, ...]:
            return max(value.shape[1:] for value in values) if is_vector else ()

        shape = (self._row_count,) if is_vector else ()
        return define_array_function(signature.name, expression, lambda *_: shape, get_result_shape)


@cache
def find_builtin_function(name: str, arity: int) -> Function | None:
    """Return Stan's function `name` of `arity` real arguments with a real result, or None if there is none."""
    if not (arity and name.isascii() and name.isidentifier()) or name.endswith(_IMPURE_SUFFIXES):
        return None
    template = format_call(name, [f"{{{index}}}" for index in range(arity)])
    function = define_scalar_function(name, StanExpression(template, (Argument(),) * arity))
    assert function.numpy is not None
    try:
        function.numpy(*np.ones((arity, 1)))
    except FrmstanError:
        return None
    return function
