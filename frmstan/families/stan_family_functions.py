"""Finds the Stan functions of a custom family, checks their signatures, and wraps them as IR functions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from frmstan.engines.expression import Argument, StanExpression
from frmstan.errors import FrmstanError, format_names
from frmstan.ir.constraints.bounds import Bounds
from frmstan.ir.evaluator import evaluate_constant
from frmstan.ir.expr import Array, CallExpr, Expr, Function
from frmstan.ir.functions.arrays import broadcast_like
from frmstan.ir.traversal import find_nodes
from frmstan.stan_functions.calls import define_array_function, define_sampler, define_scalar_function
from frmstan.user_code.signatures import (
    SCALAR_TYPES,
    SEQUENCE_TYPES,
    FormalArgument,
    Signature,
    find_signatures,
    format_call,
)
from frmstan.user_code.stanvars import StanVars

_PROBE_SCALES = (1.0, 0.3, 3.0, 0.1, 0.01, 10.0)  # of the unconstrained values at which the density is probed


class FamilyInput(NamedTuple):
    """An argument of a family's functions, called `name`, that has `stan_type` for one row.

    `exprs` has the scalar's value. For a container that all rows share, `template` builds it from `exprs`, with `{}`
    for each of them and other braces doubled twice. `domain` is set for a dpar.
    """

    name: str
    stan_type: str
    exprs: tuple[Expr, ...]
    template: str = ""
    domain: Bounds | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class _RowOfJointDensity(Function):
    """The placeholder for one row's log density, where `functions` define only the `joint` one of all rows."""

    functions: FamilyFunctions
    joint: Expr


def resolve_joint_density(log_likelihood: Expr) -> Expr:
    """Return the joint log density if the rows in `log_likelihood` are not independent, else `log_likelihood`."""
    for call in find_nodes(CallExpr, log_likelihood):
        if isinstance(function := call.function, _RowOfJointDensity):
            if call is not log_likelihood or call.args[0].depends_on_parameters:
                raise function.functions.make_joint_error("weights(), cens(), trunc(), mi() and mixtures")
            return function.joint
    return log_likelihood


@dataclass(frozen=True, eq=False)
class FamilyFunctions:
    """The functions in `stanvars` that start with the family's `name`, and take `response`, if any, and `inputs`.

    With `is_looped` the density takes one row, and otherwise it takes all rows.
    """

    name: str
    stanvars: StanVars
    response: FamilyInput
    inputs: tuple[FamilyInput, ...]
    is_looped: bool

    @property
    def is_discrete(self) -> bool:
        return self.response.stan_type == "int"

    def has_function(self, suffix: str) -> bool:
        """Return whether the user defined the function with `suffix`, such as "rng"."""
        return f"{self.name}_{suffix}" in self.stanvars.function_names

    @cached_property
    def log_density(self) -> Function:
        """The log density of one row. If the rows are not independent, it raises an error when it is evaluated."""
        if (joint := self._joint_log_density) is None:
            return self._row_log_density

        def raise_error(*_: Array) -> Array:
            raise self.make_joint_error("Results for single rows, such as log_lik(),")

        return _RowOfJointDensity(self.name, -1, raise_error, shape=lambda y, *_: y.shape, functions=self, joint=joint)

    @cached_property
    def log_cdf(self) -> Function:
        return self._define_function("lcdf", "cens() and trunc()")

    @cached_property
    def log_ccdf(self) -> Function:
        return self._define_function("lccdf", "cens() and trunc()")

    @cached_property
    def mean(self) -> Function:
        return self._define_function("mean", "Expected values")

    @cached_property
    def sampler(self) -> Callable[..., Array]:
        """A function of a random generator and the values of the inputs, which draws a response for each element."""
        return define_sampler(self._build_expression(self._find_signature("rng", "Random draws"), "rng"))

    @cached_property
    def _joint_log_density(self) -> Expr | None:
        """The log density of all rows, if it is not found to be the sum of each row's. Otherwise None."""
        signature, inputs = self._density_signature, (self.response, *self.inputs)
        pairs = list(zip(signature.arguments, inputs, strict=True))
        if not any(formal.is_sequence and not item.template for formal, item in pairs):
            return None
        expression = self._build_expression(signature, self._density_suffix, has_all_rows=True)
        function = define_array_function(signature.name, expression, lambda *_: (), lambda *_: ())
        entries = [
            (formal.is_sequence and not item.template, item, expr) for formal, item in pairs for expr in item.exprs
        ]
        if self._is_sum_over_rows(function, entries):
            return None
        if names := [item.name for is_sequence, item, expr in entries if expr.shape and not is_sequence]:
            raise self._make_signature_error(self._density_suffix, f"{format_names(names)} must be a vector. ")
        rows = self.response.exprs[0]
        return function(*(broadcast_like(expr, rows) if is_sequence else expr for is_sequence, _, expr in entries))

    def require_independent_rows(self, purpose: str) -> None:
        """Raise the error for `purpose`, a plural noun, if only the joint density of the rows is defined."""
        if self._joint_log_density is not None:
            raise self.make_joint_error(purpose)

    def make_missing_error(self, suffix: str, purpose: str) -> FrmstanError:
        """Return the error for the missing function with `suffix`, which `purpose`, a plural noun, requires."""
        return FrmstanError(
            f"{purpose} of the {self.name} family need this Stan function:\n  {self._format_expected(suffix)}\n"
            'Define it, and pass it as stanvars=fs.stanvar(scode=..., block="functions").'
        )

    def make_joint_error(self, purpose: str) -> FrmstanError:
        """Return the error for `purpose`, a plural noun, which requires independent rows."""
        return FrmstanError(
            f"{purpose} need independent rows, but {self._density_signature.name} could not be verified to equal the "
            "sum of its values for single rows. If the rows are independent, write it for one row, with loop=True."
        )

    @property
    def _density_suffix(self) -> str:
        return "lpmf" if self.is_discrete else "lpdf"

    @cached_property
    def _density_signature(self) -> Signature:
        return self._find_signature(self._density_suffix, "Models")

    @cached_property
    def _row_log_density(self) -> Function:
        return self._define_function(self._density_suffix, "Models")

    def _is_sum_over_rows(self, joint: Function, entries: Sequence[tuple[bool, FamilyInput, Expr]]) -> bool:
        """Return whether `joint` is the sum of the rows' log densities, at arbitrary values of the parameters.

        `entries` has, for each argument, whether it is a sequence, its input and its expression.
        """
        assert joint.numpy is not None and self._row_log_density.numpy is not None
        rng, row_count = np.random.default_rng(0), len(evaluate_constant(self.response.exprs[0]))
        scales = np.array(_PROBE_SCALES)[:, None]
        values = []
        for is_sequence, item, expr in entries:
            if expr.depends_on_parameters:
                unconstrained = scales * rng.uniform(-1, 1, (len(scales), row_count if is_sequence else 1))
                value = (item.domain or Bounds()).constrain(unconstrained, unconstrained.shape[1:])
            else:
                value = np.resize(np.nan_to_num(evaluate_constant(expr)), (1, row_count if is_sequence else 1))
            values.append(value)
        totals = joint.numpy(
            *(value if entry[0] else value[:, 0] for entry, value in zip(entries, values, strict=True))
        )
        is_finite = np.isfinite(totals)
        sums = self._row_log_density.numpy(*values).sum(axis=1)
        return bool(
            is_finite.any()
            and np.allclose(np.broadcast_to(sums, totals.shape)[is_finite], totals[is_finite], 1e-10, 1e-10)
        )

    def _get_inputs(self, suffix: str) -> tuple[FamilyInput, ...]:
        """Return the arguments of the function with `suffix`."""
        return self.inputs if suffix in ("rng", "mean") else (self.response, *self.inputs)

    def _define_function(self, suffix: str, purpose: str) -> Function:
        """Define the function with `suffix` for one row. `purpose` is as in `make_missing_error`."""
        signature = self._find_signature(suffix, purpose)
        return define_scalar_function(signature.name, self._build_expression(signature, suffix), suffix != "mean")

    def _build_expression(self, signature: Signature, suffix: str, has_all_rows: bool = False) -> StanExpression:
        """Return the call to the function with `signature` and `suffix`, for one row unless `has_all_rows`."""
        templates, arguments = [], list[Argument]()
        for formal, item in zip(signature.arguments, self._get_inputs(suffix), strict=True):
            placeholders = (f"{{{len(arguments) + offset}}}" for offset in range(len(item.exprs)))
            if item.template:
                templates.append(item.template.format(*placeholders))
            elif has_all_rows:
                templates.append(formal.format_entire(len(arguments), item.stan_type == "int"))
            else:
                templates.append(formal.format_element(len(arguments)))
            arguments += [formal.argument] * len(item.exprs)
        call = format_call(signature.name, templates) + ("" if signature.return_type in SCALAR_TYPES else "[1]")
        return StanExpression(call, tuple(arguments), self.stanvars.functions_source)

    def _find_signature(self, suffix: str, purpose: str) -> Signature:
        """Return the overload of the function with `suffix` that takes its inputs, or raise an error for `purpose`."""
        if not self.has_function(suffix):
            raise self.make_missing_error(suffix, purpose)
        inputs = self._get_inputs(suffix)
        return_types = (*SCALAR_TYPES, *SEQUENCE_TYPES) if suffix in ("rng", "mean") else ("real",)
        matches = [
            signature
            for signature in find_signatures(self.stanvars, f"{self.name}_{suffix}")
            if signature.return_type in return_types
            and len(signature.arguments) == len(inputs)
            and all(map(self._is_compatible, signature.arguments, inputs, strict=True))
        ]
        if not matches:
            raise self._make_signature_error(suffix)
        return max(matches, key=lambda signature: sum(formal.is_sequence for formal in signature.arguments))

    def _is_compatible(self, formal: FormalArgument, item: FamilyInput) -> bool:
        """Return whether the function argument `formal` accepts `item`."""
        if formal.is_data and any(expr.depends_on_parameters for expr in item.exprs):
            return False
        if item.template:
            return formal.stan_type == item.stan_type
        is_supported = formal.stan_type in SCALAR_TYPES or (formal.is_sequence and not self.is_looped)
        return is_supported and (item.stan_type == "int" or not formal.is_integer)

    def _make_signature_error(self, suffix: str, reason: str = "") -> FrmstanError:
        """Return the error for the function with `suffix`, whose signature does not match, optionally with `reason`."""
        signatures = find_signatures(self.stanvars, f"{self.name}_{suffix}")
        has_sequences = any(signature.has_sequences for signature in signatures)
        return FrmstanError(
            f"The {self.name} family expects the Stan function\n  {self._format_expected(suffix)}\nbut found\n"
            + "".join(f"  {signature.text}\n" for signature in signatures)
            + f"{reason}Change the function, or the dpars, type and vars of custom_family()."
            + (" For a function of all rows, set loop=False." if has_sequences and self.is_looped else "")
        )

    def _format_expected(self, suffix: str) -> str:
        """Return the expected signature of the function with `suffix`."""

        def format_type(item: FamilyInput) -> str:
            is_row_input = not item.template and (item.name == "mu" or bool(item.exprs[0].shape))
            if self.is_looped or suffix != self._density_suffix or not is_row_input:
                return item.stan_type
            return "array[] int" if item.stan_type == "int" else "vector"

        arguments = ", ".join(f"{format_type(item)} {item.name}" for item in self._get_inputs(suffix))
        return f"{self.response.stan_type if suffix == 'rng' else 'real'} {self.name}_{suffix}({arguments})"
