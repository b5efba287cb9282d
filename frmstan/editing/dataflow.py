"""Value numbering of a Stan program: a digest of each variable and of each statement that affects the target.

A digest covers everything that the value depends on, but not comments or the names of intermediate variables. Equal
digests in two programs imply equal values. Unequal digests may still have equal values.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from frmstan.user_code.program_source import ProgramSource
from frmstan.user_code.syntax import ASSIGNMENT_OPERATORS, Declaration, find_simple_statements, parse_declarations
from frmstan.user_code.tokens import Tokens, find_closing_index, find_top_level_indices

TARGET_INPUT = "target"  # the input of an expression that calls target()
_TARGET_BLOCKS = ("transformed parameters", "model")
_DENSITY_SUFFIX = re.compile(r"_lu?p[dm]f$")
_DISTRIBUTION_SUFFIX = re.compile(r"_(lu?p[dm]f|lc?cdf|cdf)$")


class Value(NamedTuple):
    """The `digest` of a value, and the `inputs` that it depends on: data, parameters and boundary variables."""

    digest: int
    inputs: frozenset[str] = frozenset()


class TargetTerm(NamedTuple):
    """A statement or constraint that affects the target, and the number of densities that it calls."""

    value: Value
    density_count: int = 0


@dataclass(frozen=True)
class Dataflow:
    """The final value of each variable of a program, and its target terms."""

    values: Mapping[str, Value]
    terms: list[TargetTerm]


def trace_dataflow(
    source: ProgramSource, boundary_names: Collection[str], parameter_names: Collection[str]
) -> Dataflow:
    """Return the dataflow of `source`.

    A variable in `boundary_names` is an input in its own right, and hides its own inputs. A transformed parameter in
    `parameter_names` has the digest that it would have as a parameter, so that reparameterizing it changes its prior.
    """
    tracer = _Tracer(source, boundary_names)
    for block_name, tokens in source.blocks.items():
        if block_name != "functions":
            tracer.trace_block(block_name, tokens, parameter_names)
    return Dataflow(tracer.values, tracer.terms)


def _combine(label: object, values: Iterable[Value]) -> Value:
    """Return the value of the operation `label` on `values`."""
    operands = list(values)
    digest = hash((label, *(operand.digest for operand in operands)))
    return Value(digest, frozenset().union(*(operand.inputs for operand in operands)))


def _collect_functions(tokens: Tokens) -> dict[str, tuple[str, ...]]:
    """Return the code of each function that `tokens` define and of its callees, by name without a density suffix."""
    definitions: dict[str, list[str]] = {}
    start = 0
    for index in find_top_level_indices(tokens, "{", ";"):
        end = find_closing_index(tokens, index) + 1
        texts = [token.text for token in tokens[start:end]]
        definitions.setdefault(_DISTRIBUTION_SUFFIX.sub("", texts[texts.index("(") - 1]), []).extend(texts)
        start = end
    functions = {}
    for name in definitions:
        reachable_names = [name]
        for caller in reachable_names:
            callees = dict.fromkeys(_DISTRIBUTION_SUFFIX.sub("", text) for text in definitions[caller])
            reachable_names += [callee for callee in callees if callee in definitions and callee not in reachable_names]
        functions[name] = tuple(text for callee in reachable_names for text in definitions[callee])
    return functions


def _find_assigned_name(statement: Tokens) -> str | None:
    """Return the variable that the simple `statement` assigns to, or None if it is not an assignment."""
    is_assignment = next(find_top_level_indices(statement, *ASSIGNMENT_OPERATORS), None) is not None
    return statement[0].text if is_assignment and statement[0].text not in ("target", "jacobian") else None


def _parse_density_statement(statement: Tokens) -> tuple[Tokens, str, Tokens] | None:
    """Return the variate, name and arguments of `y ~ name(...)` or `target += name_lpdf(y | ...)`, or else None."""
    if (tilde_index := next(find_top_level_indices(statement, "~"), None)) is not None:
        if find_closing_index(statement, tilde_index + 2) == len(statement) - 1:  # not truncated
            return statement[:tilde_index], statement[tilde_index + 1].text, statement[tilde_index + 3 : -1]
    elif (
        len(statement) > 4
        and statement[0].text == "target"
        and _DENSITY_SUFFIX.search(statement[2].text)
        and find_closing_index(statement, 3) == len(statement) - 1
    ):
        arguments = statement[4:-1]
        bar_index = next(find_top_level_indices(arguments, "|"), len(arguments))
        return arguments[:bar_index], _DENSITY_SUFFIX.sub("", statement[2].text), arguments[bar_index + 1 :]
    return None


class _Tracer:
    """Accumulates the `values` and `terms` of `source`, statement by statement."""

    def __init__(self, source: ProgramSource, boundary_names: Collection[str]) -> None:
        self._source, self._boundary_names = source, boundary_names
        self._functions = _collect_functions(source.blocks.get("functions", ()))
        self._data_names = frozenset(source.parse_declarations("data"))
        self._affects_target = False
        self.values: dict[str, Value] = {}
        self.terms: list[TargetTerm] = []

    def trace_block(self, block_name: str, tokens: Tokens, parameter_names: Collection[str]) -> None:
        """Trace the `tokens` of the block `block_name`. See `trace_dataflow` for `parameter_names`."""
        self._affects_target = block_name in _TARGET_BLOCKS
        declarations = self._source.parse_declarations(block_name)
        statements = list(self._source.split_statements(tokens))
        last_assignments = {
            name: statement
            for statement in (statements if block_name == "transformed parameters" else ())
            for name in self._find_written_names(statement)
            if name in parameter_names and name in declarations
        }
        if block_name in ("data", "parameters"):
            for declaration in declarations.values():
                self._define_input(declaration)
        else:
            for statement in statements:
                self._trace_statement(statement, ())
                for name in (name for name, last in last_assignments.items() if last is statement):
                    self._define_input(declarations[name])
        for name, declaration in declarations.items():
            is_constrained = bool(declaration.modifiers) or declaration.stan_type != declaration.base_type
            if block_name == "parameters" or (self._affects_target and is_constrained):
                stan_type = self._evaluate(declaration.type_tokens)
                self.terms.append(TargetTerm(Value(hash((block_name, name, stan_type.digest)), frozenset({name}))))

    def _define_input(self, declaration: Declaration) -> None:
        name = declaration.name.text
        sizes = (self._evaluate(size) for size in declaration.dims)
        digest = _combine((name, declaration.base_type, declaration.array_rank), sizes).digest
        self.values[name] = Value(digest, frozenset({name}))

    def _evaluate(self, tokens: Tokens) -> Value:
        """Return the value of the expression or statement `tokens`."""
        operands = []
        for index, token in enumerate(tokens):
            is_call = index + 1 < len(tokens) and tokens[index + 1].text == "("
            if token.text in self.values and not is_call:
                operands.append(self.values[token.text])
            else:
                inputs = frozenset({TARGET_INPUT} if is_call and token.text == "target" else ())
                operands.append(Value(self._hash_name(token.text), inputs))
        return operands[0] if len(operands) == 1 else _combine("", operands)

    def _hash_name(self, text: str) -> int:
        return hash((text, self._get_function_code(text)))

    def _get_function_code(self, name: str) -> tuple[str, ...]:
        return self._functions.get(_DISTRIBUTION_SUFFIX.sub("", name), ())

    def _assign(self, name: str, value: Value, tokens: Tokens) -> None:
        """Set the variable `name` to `value`, which `tokens` compute."""
        if any(token.text.endswith("_rng") for token in tokens):  # two equal calls give different values
            value = _combine(name, [value])
        self.values[name] = Value(value.digest, frozenset({name})) if name in self._boundary_names else value

    def _add_term(self, value: Value, tokens: Tokens) -> None:
        if self._affects_target and value.inputs:
            texts = (text for token in tokens for text in (token.text, *self._get_function_code(token.text)))
            density_count = sum(text == "~" or bool(_DENSITY_SUFFIX.search(text)) for text in texts)
            self.terms.append(TargetTerm(value, density_count))

    def _find_written_names(self, statement: Tokens) -> list[str]:
        """Return the variables that `statement`, or a statement within it, declares or assigns to."""
        names: list[str] = []
        for tokens in find_simple_statements(self._source.snippet, statement):
            declared_names = [item.name.text for item in parse_declarations(self._source.snippet, tokens)]
            names += declared_names or filter(None, [_find_assigned_name(tokens)])
        return names

    def _has_side_effect(self, statement: Tokens) -> bool:
        """Return whether the simple `statement` can change the target or reject a draw."""
        if any(token.text.endswith(("_lp", "_jacobian")) and token.text in self._functions for token in statement):
            return True
        is_declaration = bool(parse_declarations(self._source.snippet, statement))
        return not (
            is_declaration or _find_assigned_name(statement) or statement[0].text in ("print", "break", "continue")
        )

    def _trace_statement(self, statement: Tokens, conditions: tuple[Value, ...]) -> None:
        """Trace `statement`, which runs only under `conditions`."""
        keyword = statement[0].text
        if keyword == "{":
            for nested_statement in self._source.split_statements(statement[1:-1]):
                self._trace_statement(nested_statement, conditions)
        elif keyword == "if":
            body_start = find_closing_index(statement, 1) + 1
            condition = self._evaluate(statement[:body_start])
            body = next(self._source.split_statements(statement[body_start:]))
            self._trace_statement(body, (*conditions, condition))
            if alternative := statement[body_start + len(body) + 1 :]:
                self._trace_statement(alternative, (*conditions, _combine("else", [condition])))
        elif keyword in ("for", "while"):
            self._trace_loop(statement, conditions)
        elif keyword != ";":
            self._trace_simple_statement(statement[:-1], conditions)

    def _trace_loop(self, loop: Tokens, conditions: tuple[Value, ...]) -> None:
        """Trace `loop` as one operation, on which all of its results depend."""
        value = _combine("loop", [*conditions, self._evaluate(loop)])
        if any(map(self._has_side_effect, find_simple_statements(self._source.snippet, loop))):
            self._add_term(value, loop)
        for index, name in enumerate(self._find_written_names(loop)):
            self._assign(name, _combine(index, [value]), loop)

    def _trace_simple_statement(self, statement: Tokens, conditions: tuple[Value, ...]) -> None:
        value = _combine("statement", [*conditions, self._evaluate(statement)])
        if self._has_side_effect(statement):
            density = _parse_density_statement(statement)
            term = _combine("density", [*conditions, self._evaluate_density(*density)]) if density else value
            self._add_term(term, statement)
        declarations = parse_declarations(self._source.snippet, statement)
        for declaration in declarations:
            definition = declaration.value or declaration.type_tokens
            self._assign(declaration.name.text, self._evaluate(definition), definition)
        if not declarations and (name := _find_assigned_name(statement)):
            self._assign(name, value, statement)

    def _evaluate_density(self, variate_tokens: Tokens, name: str, argument_tokens: Tokens) -> Value:
        """Return the value of the density `name` of a variate, given its arguments."""
        variate, arguments = self._evaluate(variate_tokens), self._evaluate(argument_tokens)
        value = _combine(self._hash_name(name), [variate, arguments])
        # In `b ~ normal(0, sd(y))`, the data only set the constants of a prior.
        has_constant_arguments = arguments.inputs <= self._data_names
        return Value(value.digest, variate.inputs) if has_constant_arguments and variate.inputs else value
