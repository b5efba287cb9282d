"""Converts the output of a Stan program, which may be edited, to draws under brms's names."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from frmstan.codegen.program import Program
from frmstan.draws.auxiliary import get_prior_labels
from frmstan.draws.columns import make_extra_variable
from frmstan.draws.edits import ADDED_CLASS, DEFINITIONS, LIKELIHOOD, OMISSIONS, ProgramEdit
from frmstan.errors import FrmstanError
from frmstan.ir.constraints.bounds import flatten_draws
from frmstan.ir.expr import Array, CallExpr, Expr, StdNormalDraw, get_concrete_shape
from frmstan.ir.model import Variable
from frmstan.ir.traversal import find_nodes
from frmstan.sampling.recovery import recover_variables
from frmstan.user_code.program_source import OUTPUT_BLOCKS, ProgramSource
from frmstan.user_code.values import format_element_labels

MAX_DIGIT_COUNT = 12  # beyond this, the engines' arithmetic limits the agreement, not the output's digits
_ROUNDING_MARGIN = 10
_MAX_SPREAD_RATIO = 1.5


def compute_rounding_error(values: Array, digit_count: int) -> Array:
    """Return the largest error from rounding each of `values` to `digit_count` significant digits."""
    with np.errstate(divide="ignore"):
        return np.asarray(5 * 10.0 ** (np.floor(np.log10(np.abs(values))) - digit_count))


def perturb_values(values: Array, digit_count: int, rng: np.random.Generator) -> Array:
    """Return `values`, each changed by its rounding error at `digit_count` digits, in a direction from `rng`."""
    return np.asarray(values + compute_rounding_error(values, digit_count) * rng.choice([-1, 1], values.shape))


def _is_simulated_by_user(variable: Variable) -> bool:
    """Return whether `variable` comes from user code that generates random numbers, which no formula reproduces."""
    return any(call.function.name.endswith("_rng") for call in find_nodes(CallExpr, variable.symbol))


@dataclass(frozen=True, eq=False)
class ProgramOutput:
    """The `values` that `program` or an edited copy wrote, by Stan name, with `digit_count` significant digits."""

    program: Program
    values: Mapping[str, Array]  # (chains * draws, *declared shape)
    digit_count: int = MAX_DIGIT_COUNT

    @classmethod
    def from_chains(cls, program: Program, values: Mapping[str, Array], digit_count: int) -> ProgramOutput:
        """Concatenate the chains of `values`, whose shapes are (chains, draws, *declared shape)."""
        return cls(program, {name: np.concatenate(value) for name, value in values.items()}, digit_count)

    @property
    def draw_count(self) -> int:
        return len(next(iter(self.values.values())))

    @property
    def has_parameters(self) -> bool:
        """Whether `values` has every parameter of `program`."""
        names = self.program.lowered.parameter_names
        return all(self._get_value(name, parameter) is not None for parameter, name in names.items())

    @cached_property
    def variable_values(self) -> dict[Variable, Array]:
        """The model's variables in `values`."""
        names = self.program.lowered.variable_names
        values = ((variable, self._get_value(name, variable.symbol)) for variable, name in names.items())
        return {variable: value for variable, value in values if value is not None}

    @cached_property
    def marginalized_variables(self) -> set[Variable]:
        """The variables that `program` draws from their conditional distribution under the original likelihood."""
        plan = self.program.plan
        return {
            item for item in plan.model.variables if find_nodes(StdNormalDraw, plan.substitute_parameters(item.symbol))
        }

    def select_draws(self, indices: Array) -> ProgramOutput:
        return replace(self, values={name: value[indices] for name, value in self.values.items()})

    def _get_value(self, name: str, symbol: Expr) -> Array | None:
        """Return the output `name`, or None if it is absent, was not computed, or lacks the shape of `symbol`."""
        shape = get_concrete_shape(symbol)
        if not math.prod(shape):
            return np.empty((self.draw_count, *shape))
        value = self.values.get(name)
        return None if value is None or value.shape[1:] != shape or np.isnan(value).all() else value

    def recover_variables(self, rng: np.random.Generator) -> dict[Variable, Array]:
        """Return the model's variables by the formulas of `program`, or none if its parameters do not permit that."""
        if not self.has_parameters:
            return {}
        try:
            with np.errstate(all="ignore"):
                parameter_values = self.program.extract_parameter_values(self.values, self.draw_count)
                return recover_variables(self.program.plan, parameter_values, rng)
        except FrmstanError, np.linalg.LinAlgError:  # an edit can move a parameter outside its original bounds
            return {}

    def find_mismatched_variables(self, names: Collection[str]) -> set[Variable]:
        """Return the variables with one of the Stan `names` whose values do not follow the formulas of `program`."""
        variables = [item for item in self.variable_values if self.program.lowered.variable_names[item] in names]
        variables = [item for item in variables if not _is_simulated_by_user(item)]
        if not variables:
            return set()
        rng = np.random.default_rng(0)
        perturbed_values = {name: perturb_values(value, self.digit_count, rng) for name, value in self.values.items()}
        expected, perturbed = (item.recover_variables(rng) for item in (self, replace(self, values=perturbed_values)))

        def is_consistent(variable: Variable) -> bool:
            if variable not in expected:
                return False
            actual = self.variable_values[variable]
            errors, noise = (np.abs(value - expected[variable]) for value in (actual, perturbed.get(variable, actual)))
            if variable in self.marginalized_variables:  # `noise` is the difference between two random draws
                return bool(errors.sum() <= (_MAX_SPREAD_RATIO + 8 / math.sqrt(noise.size or 1)) * noise.sum())
            tolerance = _ROUNDING_MARGIN * (noise.max(initial=0) + compute_rounding_error(actual, self.digit_count))
            return bool(np.all(errors <= tolerance))

        return {variable for variable in variables if not is_consistent(variable)}

    def find_added_variables(self) -> dict[Variable, Array]:
        """Return the outputs that `program` does not have. A name that is in use gets a trailing underscore."""
        model, names = self.program.plan.model, self.program.lowered.variable_names
        resized_names = {name for variable, name in names.items() if variable not in self.variable_values}
        original_names = set(ProgramSource(self.program.code).parse_declarations(*OUTPUT_BLOCKS))
        used_labels = {"lprior", "chain", "draw", *get_prior_labels(model)}
        used_labels.update(label for variable in model.variables for label in variable.labels)
        added = {}
        for name, value in self.values.items():
            if name not in original_names or (name in resized_names and not np.isnan(value).all()):
                labels = format_element_labels(name, value.shape[1:])
                if not used_labels.isdisjoint(labels):
                    labels = format_element_labels(f"{name}_", value.shape[1:])
                variable = make_extra_variable(ADDED_CLASS, labels)
                added[variable] = flatten_draws(value).astype(float)
        return added

    def build_values(
        self, density_changes: Collection[str], redefined_names: Collection[str], seed: int | None
    ) -> tuple[dict[Variable, Array], ProgramEdit]:
        """Return the draws of the model's variables and of added ones, and the record of the edit.

        `density_changes` are the known changes, and `redefined_names` are the outputs whose definitions differ. `seed`
        is for marginalized variables that the program did not write.
        """
        changes, names = set(density_changes), self.program.lowered.variable_names
        available = dict(self.variable_values)
        if LIKELIHOOD in changes:
            available = {item: value for item, value in available.items() if item not in self.marginalized_variables}
        redefined = {variable for variable in available if names[variable] in redefined_names}
        if redefined & self.marginalized_variables or self.find_mismatched_variables(
            [names[item] for item in redefined]
        ):
            changes.add(DEFINITIONS)
        variables = self.program.plan.model.variables
        if len(available) < len(variables) and changes.isdisjoint({LIKELIHOOD, DEFINITIONS}):
            available = self._complete_values(available, seed)
        omitted_names = [names.get(variable, variable.labels[0]) for variable in variables if variable not in available]
        added = self.find_added_variables()
        edit = ProgramEdit(
            tuple(sorted(changes | ({OMISSIONS} if omitted_names else set()), reverse=True)),
            tuple(variable.labels[0].partition("[")[0] for variable in added),
            tuple(omitted_names),
        )
        return {variable: available[variable] for variable in variables if variable in available} | added, edit

    def _complete_values(self, values: Mapping[Variable, Array], seed: int | None) -> dict[Variable, Array]:
        """Return `values` with the model's other variables. Marginalized ones are drawn jointly, with `seed`."""
        recovered = self.recover_variables(np.random.default_rng([seed or 0, 2]))
        redrawn = set() if self.marginalized_variables.issubset(values) else self.marginalized_variables
        return recovered | {variable: value for variable, value in values.items() if variable not in redrawn}
