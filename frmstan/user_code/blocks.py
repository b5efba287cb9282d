"""The translation of the statements of one block: simple ones directly to the IR, and runs of others to routines."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from frmstan.ir.expr import Expr
from frmstan.user_code.environment import Environment
from frmstan.user_code.statements import ACCUMULATOR_NAME, Statement, find_variable_names, parse_statements
from frmstan.user_code.syntax import Declaration
from frmstan.user_code.tokens import Snippet
from frmstan.user_code.values import INT_TYPE, REAL_TYPE, StanType, StanValue

_ACCUMULATORS_BY_BLOCK = {
    "tparameters": ("lprior", "jacobian"),
    "model": ("target", "~"),
    "likelihood": ("target", "~"),
}
_INCREASING = "min(tail({0}, rows({0}) - 1) - head({0}, rows({0}) - 1)) > 0"
_CONDITIONS_BY_TYPE = {
    "simplex": "min({0}) >= 0 && abs(sum({0}) - 1) < 1e-8",
    "ordered": _INCREASING,
    "positive_ordered": f"{{0}}[1] >= 0 && {_INCREASING}",
}


class DensityCall(NamedTuple):
    """The log density of the built-in, univariate distribution `name` at `variate`."""

    name: str
    variate: Expr
    arguments: tuple[Expr, ...]


class Increment(NamedTuple):
    """A `term` that code in `block` adds to the target. `statement` is the first of that code."""

    term: Expr | DensityCall
    block: str
    statement: Statement


class BlockTranslator:
    """Runs user statements symbolically, which updates the variables of `environment` and appends to `increments`.

    `arities` has the number of arguments of each distribution that a `DensityCall` may name.
    """

    def __init__(self, environment: Environment, arities: Mapping[str, int]) -> None:
        self._environment, self._arities = environment, arities
        self.increments: list[Increment] = []
        self._pending: list[Statement] = []  # the statements of the next routine
        self._pending_outputs: dict[str, StanType] = {}

    def translate_block(
        self, block: str, statements: Sequence[Statement], assignable_names: set[str], random_input: Expr | None = None
    ) -> None:
        """Translate the `statements` of `block`, which may assign to `assignable_names` and add their own to them.

        `random_input` is any parameter if the statements may generate random numbers, which must vary between draws.
        """
        checks = [check for item in statements for check in build_constraint_checks(item.declarations)]
        for statement in (*statements, *checks):
            self._validate_statement(block, statement, assignable_names, random_input is not None)
            size_names = (name for item in statement.declarations for dim in item.dims for name in dim)
            if any(name.text in self._pending_outputs for name in size_names):
                self._flush_statements(block, random_input)
            types = {item.name.text: self._environment.resolve_type(item) for item in statement.declarations}
            assignable_names |= types.keys()
            reads_pending = any(name.text in self._pending_outputs for name in statement.free_names)
            if reads_pending or not (
                self._translate_definition(statement, types) or self._translate_density(block, statement)
            ):
                self._pending.append(statement)
                self._pending_outputs |= types
                for name in (name for name in statement.assigned_names if name.text not in self._pending_outputs):
                    self._pending_outputs[name.text] = self._environment.values[name.text].stan_type
        self._flush_statements(block, random_input)

    def _validate_statement(
        self, block: str, statement: Statement, assignable_names: set[str], allows_random: bool
    ) -> None:
        """Raise an error if `statement` has an effect that is not allowed in `block`, or that the IR cannot track."""
        build_error, values = statement.snippet.build_error, self._environment.values
        for name in (item.name for item in statement.declarations):
            if name.text in values or name.text in self._pending_outputs:
                raise build_error(name.offset, f"'{name.text}' is already declared. Use another name.")
        for name in (name for name in statement.assigned_names if name.text not in assignable_names):
            raise build_error(
                name.offset,
                f"Code in the {block} block cannot assign to '{name.text}' here. It can assign to its own variables, "
                'and with block="likelihood" and position="start" to a linear predictor such as mu.',
            )
        for tokens in statement.increments:
            if (tokens[0].text if tokens[1].text == "+=" else "~") not in _ACCUMULATORS_BY_BLOCK.get(block, ()):
                raise build_error(
                    tokens[0].offset,
                    "target += and ~ belong in the model or likelihood block, and lprior += in the tparameters block.",
                )
        for token, following in zip(statement.tokens, statement.tokens[1:], strict=False):
            if following.text == "(" and (token.text == "target" or token.text.endswith(("_lp", "_jacobian"))):
                raise build_error(
                    token.offset,
                    f"{token.text}() is not supported, because it accesses the target. Define a function that returns "
                    "the log density, and add its value with target +=.",
                )
            if following.text == "(" and token.text.endswith("_rng") and not allows_random:
                raise build_error(
                    token.offset, "Random numbers are allowed only in the genquant block. Pass fixed ones as data."
                )

    def _translate_definition(self, statement: Statement, types: Mapping[str, StanType]) -> bool:
        """Define the variable of `statement`, whose type is in `types`, if it is simple. Return whether it is."""
        if len(statement.declarations) != 1 or not (declaration := statement.declarations[0]).value:
            return False
        stan_type = types[declaration.name.text]
        value = self._environment.translate_arithmetic(statement.snippet, declaration.value)
        if value is None or (value.stan_type != stan_type and (value.stan_type, stan_type) != (INT_TYPE, REAL_TYPE)):
            return False
        self._environment.define_variable(declaration.name.text, StanValue(value.expr, stan_type))
        return True

    def _translate_density(self, block: str, statement: Statement) -> bool:
        """Add the `statement` of `block` as a `DensityCall` if it is one, up to a constant. Return whether it is."""
        environment, snippet, syntax = self._environment, statement.snippet, statement.parse_density()
        if syntax is None or self._arities.get(syntax.name) != len(syntax.arguments):
            return False
        if f"{syntax.name}_lpdf" in environment.stanvars.function_names:  # an overload
            return False
        values = [environment.translate_arithmetic(snippet, tokens) for tokens in (syntax.variate, *syntax.arguments)]
        exprs = [value.expr for value in values if value]
        shapes = {value.stan_type.shape for value in values if value} - {()}
        if len(exprs) < len(values) or len(shapes) > 1 or any(len(shape) > 1 for shape in shapes):
            return False
        if any(expr.shape and expr.kind != "real" for expr in exprs) or not any(e.depends_on_parameters for e in exprs):
            return False
        if syntax.remainder:
            names = find_variable_names(syntax.remainder)
            if block == "likelihood" or any(
                environment.resolve_name(snippet, name).expr.depends_on_parameters for name in names
            ):
                return False
            environment.translate_expression(snippet, syntax.remainder)  # checks the constant, which is then omitted
        self.increments.append(Increment(DensityCall(syntax.name, exprs[0], tuple(exprs[1:])), block, statement))
        return True

    def _flush_statements(self, block: str, random_input: Expr | None) -> None:
        """Translate the pending statements of `block` as one routine. `random_input` is as in `translate_block`."""
        statements, outputs, environment = self._pending, self._pending_outputs, self._environment
        self._pending, self._pending_outputs = [], {}
        if not statements:
            return
        words = {token.text for statement in statements for token in statement.tokens}
        if words & {*environment.stanvars.function_names}:
            words |= {
                token.text for item in environment.stanvars.select_block("functions") for token in item.snippet.tokens
            }
        # A rejection sets the density to zero, so its code is part of the target even if no density reads its results.
        affects_target = block in _ACCUMULATORS_BY_BLOCK and bool(words & {"reject", "fatal_error"})
        if affects_target := affects_target or any(statement.increments for statement in statements) or not outputs:
            outputs = {**outputs, ACCUMULATOR_NAME: REAL_TYPE}
        is_random = random_input is not None and any(word.endswith("_rng") for word in words)
        extra_inputs = {"unused_": StanValue.from_expr(random_input)} if random_input and is_random else {}
        results = environment.run_statements(f"{block}_rng" if is_random else block, statements, outputs, extra_inputs)
        if affects_target and block in _ACCUMULATORS_BY_BLOCK:
            self.increments.append(Increment(results[ACCUMULATOR_NAME], block, statements[0]))
        for name in (name for name in outputs if name != ACCUMULATOR_NAME):
            stan_type = outputs[name]
            if stan_type.base_type == "int" and results[name].depends_on_parameters:
                stan_type = StanType("real", stan_type.shape)  # the IR has no integers that depend on parameters
            environment.define_variable(name, StanValue(results[name], stan_type))


def _format_checks(declaration: Declaration) -> Iterator[str]:
    """Yield a Stan statement that checks each constraint of `declaration`, apart from those of matrix types."""
    name, rank = declaration.name.text, len(declaration.dims)
    indices = [f"i{axis + 1}_" for axis in range(declaration.array_rank)]
    element = f"{name}[{', '.join(indices)}]" if indices else name
    loops = "".join(
        f"for ({index} in 1:({declaration.snippet.get_text(dim)})) "
        for index, dim in zip(indices, declaration.dims, strict=False)
    )
    conditions = [_CONDITIONS_BY_TYPE.get(declaration.stan_type, "").format(element)]
    for side, extremum, operator in (("lower", "min", ">="), ("upper", "max", "<=")):
        if bound := declaration.snippet.get_text(declaration.modifiers.get(side, ())):
            difference = f"{element} - ({bound})"
            conditions.append(f"{f'{extremum}({difference})' if rank > len(indices) else difference} {operator} 0")
    for condition in filter(None, conditions):
        yield f'{loops}if (!({condition})) reject("{name} violates its declared constraint");'


def build_constraint_checks(declarations: Iterable[Declaration]) -> list[Statement]:
    """Return the statements that reject values outside the constraints of `declarations`."""
    return [
        statement
        for declaration in declarations
        for code in _format_checks(declaration)
        for statement in parse_statements(
            Snippet.from_text(code, f"the check of the constraint of '{declaration.name.text}'")
        )
    ]
