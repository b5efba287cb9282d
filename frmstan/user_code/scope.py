"""The translation of all the user's code to the IR, block by block and on demand."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from frmstan.ir.evaluator import evaluate_constant
from frmstan.ir.expr import Expr, Symbol
from frmstan.user_code.blocks import BlockTranslator, Increment, build_constraint_checks
from frmstan.user_code.environment import Environment, UnknownNameError
from frmstan.user_code.parameters import UserParameter, build_parameter
from frmstan.user_code.routines import check_functions
from frmstan.user_code.stanvars import StanVars
from frmstan.user_code.statements import Statement, parse_statements
from frmstan.user_code.tokens import Snippet
from frmstan.user_code.values import StanType, StanValue


class Stage(NamedTuple):
    """The code of `block` at `positions`. The position "priors" has the priors with `check=False`."""

    block: str
    positions: tuple[str, ...] = ("start", "end")


MODEL_START, LIKELIHOOD_START = Stage("model", ("start",)), Stage("likelihood", ("start",))
MODEL_END, GENERATED_QUANTITIES = Stage("model", ("priors", "end")), Stage("genquant")
_DECLARING_STAGES = (Stage("tdata"), Stage("parameters"), Stage("tparameters"))
# In the order of brms's programs.
_STAGES = (
    *_DECLARING_STAGES,
    *(MODEL_START, LIKELIHOOD_START, Stage("likelihood", ("end",)), MODEL_END, GENERATED_QUANTITIES),
)


def _reject_model_name(name: str) -> StanValue:
    raise UnknownNameError(f"'{name}' is not a stanvar, and the model's own variables cannot be used here.")


def _parse_unchecked_prior(code: str) -> Snippet:
    """Return the statement `code` of a prior with `check=False`, whose final semicolon is optional."""
    snippet = Snippet.from_text(code, "the prior with check=False")
    if not snippet.tokens or snippet.tokens[-1].text in (";", "}"):
        return snippet
    return Snippet.from_text(f"{snippet.get_text(snippet.tokens)};", snippet.origin)


class UserScope:
    """The `stanvars` and `unchecked_priors` of one model, with an IR expression for each of their variables.

    `arities` is as in `BlockTranslator`. Once the model's terms are built, the binder sets `get_model_value`, which
    returns the model's variable for a name or raises `UnknownNameError`, and `first_parameter`.
    """

    def __init__(self, stanvars: StanVars, unchecked_priors: Sequence[str], arities: Mapping[str, int]) -> None:
        self.stanvars, self._unchecked_priors = stanvars, unchecked_priors
        self.get_model_value: Callable[[str], StanValue] = _reject_model_name
        self.first_parameter: Expr | None = None
        self.environment = Environment(stanvars, lambda name: self.find_value(name) or self.get_model_value(name))
        self.parameters: list[UserParameter] = []
        self._translator = BlockTranslator(self.environment, arities)
        self._started_stage_count, self._is_running = 0, False
        self._model_block_names: set[str] = set()
        for item in stanvars.select_block("data"):
            declaration, value = item.parse_declarations()[0], np.asarray(item.value)
            # As in R, a number is also a vector of length 1. `validate_data` checks the declared sizes.
            shape = (
                value.shape if value.size > 1 or value.ndim == len(declaration.dims) else (1,) * len(declaration.dims)
            )
            if len(shape) != len(declaration.dims):
                raise item.snippet.build_error(0, f"x has the shape {value.shape}, which this declaration contradicts.")
            self.environment.values[item.name] = StanValue.from_array(
                item.name, value, StanType(declaration.base_type, shape)
            )
        self.data_values = dict(self.environment.values)
        if stanvars.functions_source:
            check_functions(stanvars)

    @property
    def increments(self) -> list[Increment]:
        """The terms that the translated code adds to the target."""
        return self._translator.increments

    def find_value(self, name: str) -> StanValue | None:
        """Return the user's data, parameter or transformed variable `name`, or None if no stanvar declares it."""
        for stage in _DECLARING_STAGES[self._started_stage_count :] if not self._is_running else ():
            if name in self._list_declared_names(stage):
                self.run_through(stage)
        return self.environment.values.get(name)

    def parse_stage(self, stage: Stage) -> list[Statement]:
        """Return the statements of `stage`."""
        snippets = [item.snippet for item in self.stanvars.select_block(stage.block, stage.positions)]
        if "priors" in stage.positions:
            snippets = [*map(_parse_unchecked_prior, self._unchecked_priors), *snippets]
        return [statement for snippet in snippets for statement in parse_statements(snippet)]

    def run_through(self, last_stage: Stage) -> None:
        """Translate the stages up to and including `last_stage`, apart from those that are already translated."""
        self._is_running = True
        for stage in _STAGES[self._started_stage_count : _STAGES.index(last_stage) + 1]:
            self._started_stage_count += 1
            statements = self.parse_stage(stage)
            if stage.block == "parameters":
                self._declare_parameters(statements)
                continue
            assignable_names = self._model_block_names if stage.block in ("model", "likelihood") else set()
            random_input = self.first_parameter if stage == GENERATED_QUANTITIES else None
            self._translator.translate_block(stage.block, statements, assignable_names, random_input)
            if stage.block == "tdata":
                self._reject_parameter_dependence(statements)
        self._is_running = False

    def modify_predictors(self, initial_values: Mapping[str, StanValue]) -> dict[str, Expr]:
        """Run the start of the likelihood block on the predictors' `initial_values`, and return their new values."""
        self.run_through(MODEL_START)
        values = self.environment.values
        values |= initial_values
        self._model_block_names |= initial_values.keys()
        self.run_through(LIKELIHOOD_START)
        self._model_block_names -= initial_values.keys()
        return {name: values.pop(name).expr for name in initial_values}

    def validate_data(self) -> None:
        """Raise an error unless each data variable has its declared sizes and satisfies its constraints."""
        for item in self.stanvars.select_block("data"):
            declaration, shape = item.parse_declarations()[0], self.data_values[item.name].stan_type.shape
            declared = self.environment.resolve_type(declaration)
            # The examples of brms give the slopes' prior the size K, although K also counts the intercept.
            allowed_sizes = (
                {size, self._count_slopes(item.snippet.get_text(dim)) or size}
                for size, dim in zip(declared.shape, declaration.dims, strict=True)
            )
            if shape not in itertools.product(*allowed_sizes):
                raise item.snippet.build_error(0, f"This is a {declared.format_sized()}, but x has the shape {shape}.")
            self._translator.translate_block("data", build_constraint_checks([declaration]), set())

    def iterate_outputs(self) -> Iterator[tuple[str, Symbol, StanType]]:
        """Yield the name, symbol and type of each parameter, transformed parameter and generated quantity."""
        for stage in (*_DECLARING_STAGES[1:], GENERATED_QUANTITIES):
            for name in self._list_declared_names(stage):
                value = self.environment.values[name]
                assert isinstance(value.expr, Symbol)
                yield name, value.expr, value.stan_type

    def _count_slopes(self, size_name: str) -> int | None:
        """Return `Kc` if `size_name` is `K` of a centered predictor, with any suffix, and otherwise None."""
        if size_name.partition("_")[0] != "K" or size_name in self.environment.values:
            return None
        try:
            return int(evaluate_constant(self.get_model_value(f"Kc{size_name[1:]}").expr))
        except UnknownNameError:
            return None

    def _list_declared_names(self, stage: Stage) -> list[str]:
        return [item.name.text for statement in self.parse_stage(stage) for item in statement.declarations]

    def _declare_parameters(self, statements: Sequence[Statement]) -> None:
        """Add the parameters that `statements` declare."""
        for statement in statements:
            if not statement.declarations:
                raise statement.snippet.build_error(statement.tokens[0].offset, "This block takes only declarations.")
            for declaration in statement.declarations:
                name, stan_type = declaration.name, self.environment.resolve_type(declaration)
                if name.text in self.environment.values:
                    raise statement.snippet.build_error(name.offset, f"'{name.text}' is already declared. Rename it.")
                self.parameters.append(build_parameter(declaration, stan_type, self.environment))
                self.environment.values[name.text] = StanValue(self.parameters[-1].symbol, stan_type)

    def _reject_parameter_dependence(self, statements: Sequence[Statement]) -> None:
        """Raise an error if a variable that `statements` declare as transformed data depends on a parameter."""
        for declaration in (item for statement in statements for item in statement.declarations):
            if self.environment.values[declaration.name.text].expr.depends_on_parameters:
                raise declaration.snippet.build_error(
                    declaration.name.offset, 'Transformed data cannot depend on a parameter. Use block="tparameters".'
                )
