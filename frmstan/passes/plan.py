"""The optimizer's state: the sampled parameters, their densities, and the map back to the model's parameters.

Invariant: the sum of a plan's densities equals the sum of the model's densities at the recovered parameters, plus
`log_jacobian`, plus a constant. `log_jacobian` includes its constants, because marginal likelihoods need them.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from frmstan.errors import FrmstanError, format_names
from frmstan.ir.expr import Expr, FunctionScope, Let, Operand, Parameter, as_expr, const, is_call_to, let
from frmstan.ir.functions.arrays import column, column_stack
from frmstan.ir.model import Density, ModelIR, Response
from frmstan.ir.traversal import derive_name, find_nodes, replace_args, substitute, substitute_all

type ChoiceValue = str | bool
CENTERED, NON_CENTERED, PARTIALLY_CENTERED = "centred", "non-centred", "partly centred"
MARGINALIZATION_DESCRIPTION = (
    "{} is integrated out analytically, since both it and the likelihood are normal. "
    "It is drawn from its conditional distribution in generated quantities."
)


@dataclass(frozen=True)
class Decision:
    """The value of one optimizer choice.

    `description` is printed in the Stan program, so it must not depend on the data. `reason` appears only in
    `explain()` and may quote numbers from the data.
    """

    key: str
    value: ChoiceValue
    reason: str
    description: str = ""


@dataclass(frozen=True, eq=False, kw_only=True)
class GuardedDensity(Density):
    """A scalar density with a cheaper form, `fast_expr`, that equals `expr` wherever `condition` is true.

    Only the Stan program uses `fast_expr`. The two forms include the same constants.
    """

    condition: Expr
    fast_expr: Expr

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.condition, self.fast_expr, self.expr

    def rewrite_exprs(self, rewrite: Callable[[Expr], Expr]) -> Self:
        condition, fast_expr, expr = map(rewrite, self.exprs)
        return replace(self, condition=condition, fast_expr=fast_expr, expr=expr)


@dataclass(frozen=True, eq=False)
class Plan:
    """An immutable description of what is sampled for `model`. Each pass maps a plan to a new plan."""

    model: ModelIR
    parameters: tuple[Parameter, ...]  # the sampled parameters
    density_replacements: Mapping[Density, tuple[Density, ...]]  # keyed by the model's densities
    recovery_map: Mapping[Parameter, Expr]  # each model parameter as a function of the sampled parameters
    inverse_map: Mapping[Parameter, Expr]  # each new parameter as a function of the model's parameters
    log_jacobian: Expr
    fixed_choices: Mapping[str, ChoiceValue]  # set by the user
    decisions: tuple[Decision, ...] = ()
    is_optimized: bool = True

    @classmethod
    def from_model(cls, model: ModelIR, fixed_choices: Mapping[str, ChoiceValue], is_optimized: bool) -> Plan:
        """Create the identity plan, which samples the parameters and densities of `model` unchanged."""
        densities = {density: (density,) for density in model.densities}
        recovery_map = {parameter: parameter for parameter in model.parameters}
        return cls(model, model.parameters, densities, recovery_map, {}, const(0), fixed_choices, (), is_optimized)

    @property
    def target_densities(self) -> list[Density]:
        """The densities that the program adds to Stan's `target`."""
        return [density for replacements in self.density_replacements.values() for density in replacements]

    @property
    def evaluated_exprs(self) -> list[Expr]:
        """The expressions that the program evaluates for `target_densities` where every guard's condition is true."""
        return [
            expr
            for density in self.target_densities
            for expr in (
                (density.condition, density.fast_expr) if isinstance(density, GuardedDensity) else (density.expr,)
            )
        ]

    def substitute_parameters(self, expr: Expr) -> Expr:
        """Rewrite `expr`, a function of the model's parameters, in terms of the sampled parameters."""
        return substitute(expr, _add_column_substitutions(self.recovery_map))

    def has_original_density(self, density: Density) -> bool:
        """Return whether the model's `density` is in the target, unchanged except by reparameterization."""
        current_exprs = [replacement.expr for replacement in self.density_replacements.get(density, ())]
        return current_exprs == [self.substitute_parameters(density.expr)]

    def replace_density(self, original: Density, *replacements: Density, scope: FunctionScope | None = None) -> Plan:
        """Replace the model's density `original` by `replacements`, which may refer to the model's parameters.

        If `scope` is given, its function computes the replacements.
        """
        substituted = tuple(
            replace(density, expr=self.substitute_parameters(density.expr), scope=scope or density.scope)
            for density in replacements
        )
        return replace(self, density_replacements={**self.density_replacements, original: substituted})

    def replace_densities(self, originals: Sequence[Density], *replacements: Density) -> Plan:
        """Replace all of `originals` by `replacements`, which take the position of the first original."""
        plan = self
        for original in originals:
            plan = plan.replace_density(original)
        return plan.replace_density(originals[0], *replacements)

    def add_density(self, density: Density) -> Plan:
        """Add `density`, a function of the sampled parameters that replaces none of the model's, to the target."""
        return replace(self, density_replacements={**self.density_replacements, density: (density,)})

    def rewrite_target(self, rewrite: Callable[[Expr], Expr]) -> Plan:
        """Apply `rewrite` to the expression of every density in `target_densities`."""
        densities = {
            original: tuple(density.rewrite_exprs(rewrite) for density in replacements)
            for original, replacements in self.density_replacements.items()
        }
        return replace(self, density_replacements=densities)

    def apply_optional_rewrite(
        self, key: str, rewrite: Callable[[Expr], Expr], reason: str, description: str = ""
    ) -> Plan:
        """Call `rewrite_target` unless the user has set the choice `key` to False, and record the decision."""
        decision = self.make_decision(key, (False, True), True, reason)
        return (self.rewrite_target(rewrite) if decision.value else self).record_decision(decision, description)

    def reparameterize(
        self,
        removed: Mapping[Parameter, Expr],
        added: Mapping[Parameter, Expr],
        log_jacobian: Operand = 0,
        scope: FunctionScope | None = None,
    ) -> Plan:
        """Sample the parameters in `added` instead of those in `removed`.

        Each mapping expresses its keys in terms of the other mapping's keys and the model's parameters.
        `log_jacobian` is only recorded: the caller must include it in the densities. The function of
        `scope` computes `removed`.
        """
        definitions = {
            parameter: _bind_parameter(parameter, self.substitute_parameters(value), scope)
            for parameter, value in removed.items()
        }
        substitutions = _add_column_substitutions(definitions)
        insert_index = min(self.parameters.index(parameter) for parameter in removed)
        remaining = [parameter for parameter in self.parameters if parameter not in removed]
        exprs = [*(density.expr for density in self.target_densities), *self.recovery_map.values(), self.log_jacobian]
        exprs += self.evaluated_exprs
        updated = dict(zip(exprs, substitute_all(exprs, substitutions), strict=True))
        return replace(
            self.rewrite_target(updated.__getitem__),
            parameters=(*remaining[:insert_index], *added, *remaining[insert_index:]),
            recovery_map={parameter: updated[value] for parameter, value in self.recovery_map.items()},
            inverse_map={**self.inverse_map, **added},
            log_jacobian=updated[self.log_jacobian] + self.substitute_parameters(as_expr(log_jacobian)),
        )

    def shift_parameter(self, parameter: Parameter, shift: Expr, total: Expr | None = None) -> Plan:
        """Add `shift` to the model's `parameter`, which is sampled or is a function of its own sampled parameters.

        `shift` is a function of the model's parameters, none of which may depend on `parameter`. The Jacobian is 1.
        A scalar `shift` may also depend on the differences between the elements of a sampled `parameter`.
        If `parameter` is not sampled, `total` can give a simpler form of the result, in the sampled parameters.
        """
        current = self.recovery_map[parameter]
        if current is parameter:
            name, comment = f"{parameter.name}_unshifted", f"{parameter.name} minus its shift"
            unshifted = replace(parameter, name=name, comment=comment)
            value = unshifted + substitute(shift, {parameter: unshifted})
            return self.reparameterize({parameter: value}, {unshifted: parameter - shift})
        assert isinstance(current, Let)
        shifted = {current: replace_args(current, [total or current.definition + self.substitute_parameters(shift)])}
        sources = find_nodes(Parameter, current)
        inverse_map = {
            sampled: substitute(value, {parameter: parameter - shift}) if sampled in sources else value
            for sampled, value in self.inverse_map.items()
        }
        return replace(
            self.rewrite_target(lambda expr: substitute(expr, shifted)),
            recovery_map={key: substitute(value, shifted) for key, value in self.recovery_map.items()},
            inverse_map=inverse_map,
            log_jacobian=substitute(self.log_jacobian, shifted),
        )

    def has_other_parameters(self, parameters: Collection[Parameter]) -> bool:
        """Return whether the plan samples any parameter that is not in `parameters`."""
        return any(parameter not in parameters for parameter in self.parameters)

    def make_choice_key(self, base_key: str, response: Response) -> str:
        """Return the key of a per-response choice: `base_key`, qualified by `response` in a multivariate model."""
        return f"{base_key} of {response.name}" if len(self.model.responses) > 1 else base_key

    def make_decision(
        self, key: str, valid_values: Sequence[ChoiceValue], default: ChoiceValue, reason: str
    ) -> Decision:
        """Decide the choice `key`: use the user's value, which must be in `valid_values`, or else `default`."""
        if key not in self.fixed_choices:
            return Decision(key, default, reason)
        value = self.fixed_choices[key]
        if value not in valid_values:
            cause = f": {reason}" if len(valid_values) == 1 else ""
            raise FrmstanError(
                f"The choice '{key}' is set to {value!r}, but this model allows only "
                f"{format_names(valid_values)}{cause}. Change or remove that choice."
            )
        return Decision(key, value, "fixed by the user")

    def record_decision(self, decision: Decision, description: str = "") -> Plan:
        """Append `decision` to `decisions`. `description` is stored only if the decision applies a rewrite."""
        is_applied = decision.value not in (False, NON_CENTERED)
        recorded = replace(decision, description=description if is_applied else "")
        return replace(self, decisions=(*self.decisions, recorded))

    def record_skipped_pass(self, key: str, reason: str) -> Plan:
        """Record that the pass `key` does not apply for `reason`. Raise `FrmstanError` if the user requested it."""
        return self.record_decision(self.make_decision(key, (False,), False, reason))


def _bind_parameter(parameter: Parameter, value: Expr, scope: FunctionScope | None) -> Let:
    """Name `value` as `parameter`, and make it a result of `scope`. The results of a `column_stack` are its columns."""
    if scope and is_call_to(value, column_stack):
        value, scope = column_stack(*(let(derive_name(arg), arg.args[0], scope=scope) for arg in value.args)), None
    return let(parameter.name, value, parameter.comment, parameter.section, scope)


def _add_column_substitutions(values: Mapping[Parameter, Expr]) -> dict[Expr, Expr]:
    """Extend `values` so that a column of a `column_stack` matrix maps directly to the vector that was stacked."""
    substitutions: dict[Expr, Expr] = dict(values.items())
    for parameter, value in values.items():
        if isinstance(value, Let) and is_call_to(value.definition, column_stack):
            substitutions |= {column(parameter, index): vector for index, vector in enumerate(value.definition.args)}
    return substitutions
