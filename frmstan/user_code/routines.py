"""Wraps user statements in a generated Stan function, which is an opaque IR function of the variables that they read.

The program calls that function, and the embedded engine evaluates the same code for the draws. Every dependency of the
user's code is therefore an argument in the IR, where the optimizer's passes see it.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from frmstan.engines.expression import Argument, StanExpression
from frmstan.errors import FrmstanError, format_names
from frmstan.ir.evaluator import Evaluator
from frmstan.ir.expr import Array, Expr, Function, Parameter, get_concrete_shape, let
from frmstan.ir.functions.arrays import column_stack, take_constant
from frmstan.ir.traversal import find_nodes
from frmstan.stan_functions.calls import define_array_function
from frmstan.user_code.stanvars import StanVars
from frmstan.user_code.statements import ACCUMULATOR_NAME, SUM_FUNCTION_NAME, Statement
from frmstan.user_code.tokens import Snippet
from frmstan.user_code.values import REAL_TYPE, USER_SECTION, StanType, StanValue

_SUM_FUNCTION = Function(
    SUM_FUNCTION_NAME,
    1,
    stan_source="\n".join(
        f"real {SUM_FUNCTION_NAME}({type_name} x) {{ return {'x' if type_name == 'real' else 'sum(x)'}; }}"
        for type_name in ("real", "vector", "row_vector", "matrix", "array[] real")
    ),
)
# Errors that do not depend on the values of the parameters, unlike an argument outside its domain.
_STRUCTURAL_ERROR = re.compile(r"\bindex\b|\bsizes?\b|dimension|match|incompatible|unsupported", re.IGNORECASE)


class SourceLine(NamedTuple):
    """A line of Stan code. If the user wrote it, it is the line of `snippet` with the character at `offset`."""

    text: str
    snippet: Snippet | None = None
    offset: int = 0


class Routine(NamedTuple):
    """The function `name`, which runs `statements` on `inputs`, and returns the variables in `outputs`.

    An input that is also an output is copied to a local variable. The output `ACCUMULATOR_NAME` is the sum of the
    increments of the target.
    """

    name: str
    statements: Sequence[Statement]
    inputs: Mapping[str, StanValue]
    outputs: Mapping[str, StanType]

    @property
    def result_type(self) -> StanType:
        """The type of the only output if that is a real or a vector, and otherwise a vector of all their elements."""
        first, *others = self.outputs.values()
        is_direct = not others and first in (REAL_TYPE, StanType("vector", (first.size,)))
        return first if is_direct else StanType("vector", (sum(output.size for output in self.outputs.values()),))


def call_routine(routine: Routine, stanvars: StanVars) -> dict[str, Expr]:
    """Check `routine`, which may call the functions in `stanvars`, and return an expression for each of its outputs."""
    lines = list(_format_function(routine, stanvars))
    source = "\n".join(line.text for line in lines)
    dependencies = (_SUM_FUNCTION,) if SUM_FUNCTION_NAME in source else ()
    helper_sources = [function.stan_source for function in dependencies]
    check_functions(stanvars, [*(SourceLine(text) for helper in helper_sources for text in helper.split("\n")), *lines])
    args, shape = [value.expr for value in routine.inputs.values()], routine.result_type.shape
    expression = StanExpression(
        f"{routine.name}({', '.join(f'{{{index}}}' for index in range(len(args)))})",
        tuple(
            Argument(value.stan_type.base_type == "int", not value.expr.depends_on_parameters)
            for value in routine.inputs.values()
        ),
        "\n".join([stanvars.functions_source, *helper_sources, source]),
    )
    value = _run_trial(routine, expression, args)
    if not any(arg.depends_on_parameters for arg in args):
        return _split_result(routine, StanValue.from_array(routine.name, value, routine.result_type).expr)
    function = define_array_function(routine.name, expression, lambda *_: shape, lambda *_: shape)
    call = replace(function, stan_source=source, dependencies=dependencies)(*args)
    is_shared = len(routine.outputs) > 1 or routine.result_type not in routine.outputs.values()
    return _split_result(routine, let(f"{routine.name}_result", call, section=USER_SECTION) if is_shared else call)


def check_functions(stanvars: StanVars, generated_lines: Sequence[SourceLine] = ()) -> None:
    """Raise an error that quotes the user's line if stanc rejects the functions of `stanvars` or `generated_lines`."""
    from frmstan.engines.stanli.private_api import compile_to_mir

    snippets = (item.snippet for item in stanvars.select_block("functions"))
    lines = [*(line for snippet in snippets for line in _split_lines(snippet.text, snippet, 0)), *generated_lines]
    try:
        compile_to_mir("functions {" + "\n".join(line.text for line in lines) + "\n}")
    except RuntimeError as error:
        location = re.search(r"line (\d+)", str(error))
        message = re.split(r"^\s*-{10,}$", str(error), flags=re.MULTILINE)[-1].strip()
        integer_names = [item.name for item in stanvars.select_block("data") if _is_integer_array(item.value)]
        if integer_names and "array[] int" in message.partition("Available")[0]:
            message += f"\nThe stanvar {format_names(integer_names)} has integers. For a vector, pass floats."
        candidates = [*reversed(lines[: int(location[1]) if location else 0]), *lines]
        snippet, offset = next((line.snippet, line.offset) for line in candidates if line.snippet)
        raise snippet.build_error(offset, message) from None


def _is_integer_array(value: Array | None) -> bool:
    return value is not None and value.ndim == 1 and value.dtype.kind == "i"


def evaluate_at_origin(*exprs: Expr) -> list[Array]:
    """Evaluate `exprs` with every parameter at 0 on its unconstrained scale. Each result has an axis of one draw."""
    values = {}
    for parameter in find_nodes(Parameter, *exprs):
        constraint, shape = parameter.constraint, get_concrete_shape(parameter)
        values[parameter] = constraint.constrain(np.zeros((1, constraint.get_unconstrained_size(shape))), shape)
    return Evaluator(values).evaluate_all(*exprs)


def _run_trial(routine: Routine, expression: StanExpression, args: Sequence[Expr]) -> Array:
    """Return `expression` at one value of `args`. Raise an error if `routine` would fail for every value."""
    from frmstan.engines.stanli.batch_evaluator import evaluate_batch

    try:
        result = evaluate_batch(expression, evaluate_at_origin(*args), routine.result_type.shape)
    except FrmstanError as error:
        message = str(error)
    else:
        message, is_constant = result.message, not any(arg.depends_on_parameters for arg in args)
        is_user_rejection = any(text in message for text in re.findall(r'reject\s*\(\s*"([^"]+)"', expression.source))
        if not (message and (is_constant or (_STRUCTURAL_ERROR.search(message) and not is_user_rejection))):
            return result.values[0]
    first = routine.statements[0]
    raise first.snippet.build_error(first.tokens[0].offset, f"Stan stopped in the code that starts here: {message}")


def _split_result(routine: Routine, result: Expr) -> dict[str, Expr]:
    """Return each output of `routine` from its `result`."""
    if list(routine.outputs.values()) == [routine.result_type]:
        return dict.fromkeys(routine.outputs, result)
    outputs, start = {}, 0
    for name, stan_type in routine.outputs.items():
        shape = stan_type.ir_type.shape
        indices = start + np.arange(stan_type.size).reshape(shape[::-1])
        outputs[name] = (
            column_stack(*(take_constant(result, column) for column in indices.tolist()))
            if len(shape) == 2
            else take_constant(result, indices.tolist())
        )
        start += stan_type.size
    return outputs


def _format_function(routine: Routine, stanvars: StanVars) -> Iterator[SourceLine]:
    """Yield the lines of the definition of `routine`, which may call the functions in `stanvars`."""
    parameters, prologue = [], [f"real {ACCUMULATOR_NAME} = 0;"] * (ACCUMULATOR_NAME in routine.outputs)
    for name, value in routine.inputs.items():
        stan_type, ir_type = value.stan_type, value.stan_type.ir_type
        is_copied = stan_type != ir_type or name in routine.outputs
        qualifier = "" if value.expr.depends_on_parameters or stan_type.base_type == "int" else "data "
        parameters.append(f"{qualifier}{ir_type.format_unsized()} {name}{'_input_' * is_copied}")
        if stan_type != ir_type:
            loop, index, flat_index = _format_loop(stan_type)
            element = f"{name}_input_[{index if ir_type.shape == stan_type.shape else flat_index}]"
            prologue += [f"{stan_type.format_sized()} {name};", f"{loop}{name}[{index}] = {element};"]
        elif is_copied:
            prologue.append(f"{stan_type.format_sized()} {name} = {name}_input_;")
    yield SourceLine(f"{routine.result_type.base_type} {routine.name}({', '.join(parameters)}) {{")
    yield from (SourceLine(f"  {text}") for text in prologue)
    for statement in routine.statements:
        code = statement.format_pure_code(stanvars.function_names)
        for line in _split_lines(code, statement.snippet, statement.tokens[0].offset):
            yield line._replace(text=f"  {line.text}")
    yield from (SourceLine(f"  {text}") for text in _format_return(routine))
    yield SourceLine("}")


def _format_return(routine: Routine) -> Iterator[str]:
    """Yield the statements that return the outputs of `routine`, each flattened in column-major order."""
    if list(routine.outputs.values()) == [routine.result_type]:
        yield f"return {next(iter(routine.outputs))};"
        return
    yield f"{routine.result_type.format_sized()} result_;"
    start = 0
    for name, stan_type in routine.outputs.items():
        loop, index, flat_index = _format_loop(stan_type)
        if not stan_type.shape:
            yield f"result_[{start + 1}] = {name};"
        elif len(stan_type.shape) == 1 or not stan_type.array_rank:
            yield f"result_[{start + 1}:{start + stan_type.size}] = to_vector({name});"
        else:
            yield f"{loop}result_[{start} + {flat_index}] = {name}[{index}];"
        start += stan_type.size
    yield "return result_;"


def _format_loop(stan_type: StanType) -> tuple[str, str, str]:
    """Return the loop headers over the elements of `stan_type`, an element's indices, and its column-major index."""
    names, shape = [f"i{axis + 1}_" for axis in range(len(stan_type.shape))], stan_type.shape
    loop = "".join(f"for ({name} in 1:{size}) " for name, size in zip(names, shape, strict=True))
    terms = (f"{math.prod(shape[:axis])} * ({name} - 1)" if axis else name for axis, name in enumerate(names))
    return loop, ", ".join(names), " + ".join(terms)


def _split_lines(code: str, snippet: Snippet, offset: int) -> Iterator[SourceLine]:
    """Yield the lines of `code`, which correspond to those of `snippet` from the character at `offset`."""
    for text in code.split("\n"):
        yield SourceLine(text, snippet, offset)
        offset = snippet.text.find("\n", offset) + 1 or offset
