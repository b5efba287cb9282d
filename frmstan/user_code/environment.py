"""The variables that are in scope for user code, and the translation of statements and expressions that read them."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from frmstan.errors import FrmstanError
from frmstan.ir.evaluator import evaluate_constant
from frmstan.ir.expr import Expr, const, let
from frmstan.user_code.expressions import translate_arithmetic
from frmstan.user_code.integer_division import reject_integer_division
from frmstan.user_code.routines import Routine, call_routine, evaluate_at_origin
from frmstan.user_code.stanvars import StanVars
from frmstan.user_code.statements import ACCUMULATOR_NAME, Statement, parse_statements
from frmstan.user_code.syntax import Declaration
from frmstan.user_code.tokens import Snippet, Token, Tokens
from frmstan.user_code.values import INT_TYPE, REAL_TYPE, USER_SECTION, StanType, StanValue

_VALUE_NAME = "value_"
_MAX_VARIABLE_SIZE = 10**8


class UnknownNameError(FrmstanError):
    """The error for a variable that is not in scope. The caller adds the line that uses it."""


class Environment:
    """The user's variables by name, in `values`. `get_outer_value` returns any other, or raises `UnknownNameError`."""

    def __init__(self, stanvars: StanVars, get_outer_value: Callable[[str], StanValue]) -> None:
        self.stanvars, self._get_outer_value = stanvars, get_outer_value
        self.values: dict[str, StanValue] = {}
        self._routine_counts = Counter[str]()

    def resolve_name(self, snippet: Snippet, name: Token) -> StanValue:
        """Return the variable that the token `name` of `snippet` refers to."""
        try:
            return self.values.get(name.text) or self._get_outer_value(name.text)
        except UnknownNameError as error:
            raise snippet.build_error(name.offset, str(error)) from None

    def define_variable(self, name: str, value: StanValue) -> None:
        """Set the variable `name` to `value`. A value that depends on no parameter becomes data."""
        if value.expr.depends_on_parameters:
            self.values[name] = StanValue(let(name, value.expr, section=USER_SECTION), value.stan_type)
        else:
            self.values[name] = StanValue.from_array(name, evaluate_constant(value.expr), value.stan_type)

    def translate_arithmetic(self, snippet: Snippet, tokens: Tokens) -> StanValue | None:
        """Return the expression `tokens` of `snippet`, or None unless it is a name or simple arithmetic."""
        return translate_arithmetic(tokens, lambda name: self.resolve_name(snippet, name))

    def translate_expression(self, snippet: Snippet, tokens: Tokens, stan_type: StanType = REAL_TYPE) -> Expr:
        """Return the expression `tokens` of `snippet`, as a scalar or with `stan_type`, a scalar or vector type."""
        value = self.translate_arithmetic(snippet, tokens)
        if value and (value.stan_type in (INT_TYPE, stan_type) or stan_type.shape):
            return value.expr
        text = snippet.get_text(tokens)
        code = f"zeros_vector({stan_type.size}) + ({text})" if stan_type.shape else text
        declaration = Snippet.from_text(f"{stan_type.format_sized()} {_VALUE_NAME} = {code};", snippet.origin)
        return self.run_statements("expression", parse_statements(declaration), {_VALUE_NAME: stan_type})[_VALUE_NAME]

    def resolve_type(self, declaration: Declaration) -> StanType:
        """Return the type of `declaration`, with its sizes evaluated."""
        dims = (self.translate_expression(declaration.snippet, dim, INT_TYPE) for dim in declaration.dims)
        # As in Stan, a size may be that of a parameter, as in rows(b), but it cannot depend on its value.
        stan_type = StanType(declaration.base_type, tuple(int(value[0]) for value in evaluate_at_origin(*dims)))
        if min(stan_type.shape, default=1) < 1 or stan_type.size > _MAX_VARIABLE_SIZE:
            raise declaration.snippet.build_error(
                declaration.name.offset,
                f"This is a {stan_type.format_sized()}. A variable must have 1 to {_MAX_VARIABLE_SIZE:,} elements.",
            )
        return stan_type

    def build_log_density(self, name: str, code: str, origin: str, variables: Mapping[str, Expr]) -> Expr:
        """Return the sum of the increments in `code`, which may also read `variables`. See `run_statements`."""
        statements = parse_statements(Snippet.from_text(code, origin))
        inputs = {key: StanValue.from_expr(expr) for key, expr in variables.items()}
        return self.run_statements(name, statements, {ACCUMULATOR_NAME: REAL_TYPE}, inputs)[ACCUMULATOR_NAME]

    def run_statements(
        self,
        name: str,
        statements: Sequence[Statement],
        outputs: Mapping[str, StanType],
        extra_inputs: Mapping[str, StanValue] | None = None,
    ) -> dict[str, Expr]:
        """Return the values of the variables `outputs` after `statements`, in a Stan function named after `name`.

        The statements may read `extra_inputs` in addition to the variables in scope.
        """
        inputs, defined_names = dict(extra_inputs or {}), {*self.stanvars.function_names}
        data_names = {item.name for item in self.stanvars.select_block("data")}
        integer_names = {key for key, stan_type in outputs.items() if stan_type.base_type == "int"}
        for statement in statements:
            for token in statement.free_names:
                if token.text not in defined_names and token.text not in inputs:
                    inputs[token.text] = self.resolve_name(statement.snippet, token)
            defined_names |= {declaration.name.text for declaration in statement.declarations}
            integer_names |= {key for key, value in inputs.items() if value.stan_type.base_type == "int"}
            reject_integer_division(statement, integer_names, data_names)
        self._routine_counts[name] += 1
        count = self._routine_counts[name]
        routine_name = f"user_{name}" if count == 1 else f"user_{count}_{name}"
        # The evaluator takes the number of draws from the arguments, so it requires one.
        inputs = inputs or {"unused_": StanValue(const(0), INT_TYPE)}
        return call_routine(Routine(routine_name, statements, inputs, outputs), self.stanvars)
