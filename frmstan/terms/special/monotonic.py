"""`mo(x)`: a monotonic effect of ordered categories, with estimated steps between adjacent categories."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from frmstan.data import state_keys
from frmstan.data.columns import Factor, IntArray
from frmstan.data.model_frame import ModelFrame
from frmstan.data.ordered_values import resolve_order
from frmstan.errors import format_names
from frmstan.formula.literals import drop_null_arguments
from frmstan.formula.syntax import Call, Node, String
from frmstan.formula.term_algebra import get_variable_name
from frmstan.ir.expr import Array, Data, Expr, Symbol, const, let
from frmstan.ir.functions.arrays import concatenate, cumulative_sum, take
from frmstan.ir.model import Variable
from frmstan.ir.notation import Notation
from frmstan.terms.builder import ModelBuilder
from frmstan.terms.term_kind import PredictorBuilder

_MAX_STEP_COUNT = 1000


def get_monotonic_variable(call: Call) -> Node:
    return call.bind_arguments("x", "id", required=1)["x"]


@dataclass(frozen=True, eq=False)
class MonotonicEffect:
    """One `mo()` call. Its value in the 0-based category k is `step_count` times the sum of `simplex[:k]`."""

    variable: Node
    simplex: Symbol
    category_index: Data
    step_count: int

    def build_effect(self, coefficient: Expr) -> Expr:
        """Return each row's value times `coefficient`. The product is computed once per category, not per row."""
        cumulative_simplex = let(f"mo{self.simplex.name[4:]}", concatenate([const(0), cumulative_sum(self.simplex)]))
        return take(coefficient * self.step_count * cumulative_simplex, self.category_index)

    def compute_step_design(self, frame: ModelFrame) -> Array:
        """Return the matrix whose product with `simplex` is the value in each row of `frame`.

        Its entry (i, j) is `step_count` if the category of row i is above step j, and otherwise 0.
        """
        return self.step_count * (_encode_categories(self.variable, frame)[:, None] > np.arange(self.step_count))


class MonotonicEffectBuilder:
    """A builder of the monotonic effects of one predictor. Calls with the same `id` share a simplex."""

    def __init__(self, predictor_builder: PredictorBuilder, builder: ModelBuilder) -> None:
        self._predictor_builder, self._builder = predictor_builder, builder
        self._effects_by_id: dict[str, MonotonicEffect] = {}
        self._category_indices: dict[Node, Data] = {}

    def add_effect(self, call: Call, label: str, section: str) -> MonotonicEffect:
        """Add the simplex `simo_<label>` and the category index of `call`, in the Stan program's `section`."""
        predictor_builder, builder, variable = self._predictor_builder, self._builder, get_monotonic_variable(call)
        step_count = _get_training_range(variable, builder.frame)[1]
        id_node = drop_null_arguments(call.bind_arguments("x", "id")).get("id")
        id_ = id_node.value if isinstance(id_node, String) else "" if id_node is None else str(id_node)
        name = predictor_builder.format_name("simo", label)
        labels = tuple(f"{name}[{step + 1}]" for step in range(step_count))
        simplex: Symbol
        if (shared_effect := self._effects_by_id.get(id_)) is None:
            prior_key = predictor_builder.make_prior_key("simo", id_ or label)
            simplex = builder.add_simplex_parameter(
                name, prior_key, labels, "proportion of the total effect at each step", section
            )
        elif shared_effect.step_count == step_count:
            simplex = let(name, shared_effect.simplex, f"shared through id {id_}", section)
        else:
            raise call.build_error(
                f"The id '{id_}' already has {shared_effect.step_count} steps, but this variable has {step_count}. "
                "Use another id."
            )
        builder.add_variable(Variable("simo", simplex, labels))
        if variable not in self._category_indices:
            encode = partial(_encode_categories, variable)
            self._category_indices[variable] = builder.make_row_data(
                get_variable_name(variable),
                encode,
                kind="index",
                upper=step_count + 1,
                comment=f"category of {variable}",
                section=section,
            )
        effect = MonotonicEffect(variable, simplex, self._category_indices[variable], step_count)
        display = Notation("mo({}[i], {})", str(variable), simplex)
        note = f"the levels of {variable} are counted from 0; {simplex.name} is a simplex"
        definition = Notation("{} = {} * sum[k <= {}[i]]({:k})", display, step_count, str(variable), simplex, note=note)
        builder.annotate(effect.build_effect(const(1)), definition, display=display)
        if id_:
            self._effects_by_id.setdefault(id_, effect)
        return effect


def _get_training_range(node: Node, frame: ModelFrame) -> tuple[int, int]:
    """Return the minimum of `node` in the training data of `frame`, and the number of steps to its maximum."""

    def compute_range() -> tuple[int, int]:
        values = _read_integer_values(node, frame.training_frame)
        return int(values.min()), int(np.ptp(values))

    minimum, step_count = frame.transform_state.get_or_fit(
        state_keys.format_expression_key(state_keys.MONOTONIC_RANGE, node), compute_range
    )
    if not 0 < step_count <= _MAX_STEP_COUNT:
        remedy = "Make it an ordered factor, or use s()." if step_count else "Remove the term."
        raise node.build_error(
            f"mo() takes 1 to {_MAX_STEP_COUNT:,} steps, but '{get_variable_name(node)}' has {step_count:,} "
            f"in the rows used. {remedy}"
        )
    return minimum, step_count


def _read_integer_values(node: Node, frame: ModelFrame) -> Array:
    """Evaluate `node` on `frame`, as the codes of an ordered factor or as numbers that must be integers."""
    column, name = frame.evaluate_column(resolve_order(frame, node, "mo()")), get_variable_name(node)
    if isinstance(column, Factor):
        if not column.is_ordered:
            raise node.build_error(
                f"mo() needs integers or an ordered factor, but '{name}' has the unordered labels "
                f"{format_names(column.levels)}. Give their order, as in ordered({node}, levels = c(...))."
            )
        return column.codes
    values = frame.evaluate_numeric(node)
    if (is_fractional := values != np.round(values)).any():
        row = int(is_fractional.argmax())
        raise node.build_error(f"mo() needs integers, but '{name}' is {values[row]:.15g} in {frame.describe_row(row)}.")
    return values


def _encode_categories(node: Node, frame: ModelFrame) -> IntArray:
    """Return the 0-based category of `node` in each row of `frame`, which must be within the training range."""
    (minimum, step_count), values = _get_training_range(node, frame), _read_integer_values(node, frame)
    if (is_out_of_range := (values < minimum) | (values > minimum + step_count)).any():
        row = int(is_out_of_range.argmax())
        raise node.build_error(
            f"'{get_variable_name(node)}' is {values[row]:g} in {frame.describe_row(row)}, but its monotonic effect is "
            f"defined only from {minimum} to {minimum + step_count}."
        )
    return (values - minimum).astype(np.intp)
