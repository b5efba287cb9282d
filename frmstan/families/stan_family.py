"""Custom families as in brms: their dpars, and the values that their `vars` denote."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from frmstan.errors import FrmstanError, format_names
from frmstan.families.dpars import DPARS_BY_NAME, Dpar
from frmstan.families.links import LINKS
from frmstan.families.stan_distribution import StanDistribution
from frmstan.families.stan_family_functions import FamilyFunctions, FamilyInput
from frmstan.ir.constraints.bounds import Bounds
from frmstan.ir.evaluator import evaluate_constant
from frmstan.ir.expr import Array, Data, Expr, const, get_dim_size
from frmstan.ir.functions.arrays import take
from frmstan.user_code.scope import UserScope
from frmstan.user_code.values import StanType, StanValue, take_training_rows

ADDITION_NAME_PATTERN = re.compile(r"trials|dec|(vint|vreal)[1-9]\d*")
VAR_PATTERN = re.compile(r"([A-Za-z]\w*)\s*(\[\s*n\s*\])?", re.ASCII)
_THETA = Dpar("theta", "", Bounds(), ("identity",), "logistic(0, 1)", "logistic(0, 1)")


@dataclass(frozen=True)
class FamilyContext:
    """What a family with Stan functions needs from its model: the stanvars in `scope`, and the `observed` response."""

    scope: UserScope
    observed: Data


def make_stan_dpar(name: str, link: str, domain: Bounds) -> Dpar:
    """Create the dpar `name` with `link` and `domain`. As in brms, its name alone determines its default priors."""
    builtin_dpar = _THETA if name == "theta" else DPARS_BY_NAME.get(name)
    if builtin_dpar is None:
        return Dpar(name, "", domain, (link,), intercept_prior="")
    # The default prior of ndt ends at the minimum response, which therefore bounds it.
    constraint = builtin_dpar.response_constraint if name == "ndt" and domain.upper == np.inf else ""
    return replace(
        builtin_dpar,
        description="",
        domain=domain,
        links=(link,),
        default_bounds=None,
        response_constraint=constraint,
    )


def get_var_name(var: str) -> str:
    """Return the entry `var` of `vars` without its row index."""
    return var.partition("[")[0].strip()


def make_distribution_factory(
    name: str,
    dpars: Sequence[Dpar],
    variables: Sequence[str],
    is_integer: bool,
    is_looped: bool,
    support: Bounds,
    build_mean: Callable[..., Expr] | None,
) -> Callable[..., StanDistribution]:
    """Return the `distribution_factory` of the family `name`, whose Stan functions take `dpars` and then `variables`.

    `build_mean`, if provided, takes the dpars and the variables that are addition terms.
    """

    def build_distribution(*, family_context_: FamilyContext, **values: Expr) -> StanDistribution:
        observed = family_context_.observed
        inputs = (
            *(FamilyInput(dpar.name, "real", (values[dpar.name],), domain=_get_typical_domain(dpar)) for dpar in dpars),
            *(_resolve_var(var, values, family_context_, is_looped) for var in variables),
        )
        response = FamilyInput("y", "int" if is_integer else "real", (observed,))
        return StanDistribution(
            FamilyFunctions(name, family_context_.scope.stanvars, response, inputs, is_looped),
            tuple(expr for item in inputs for expr in item.exprs),
            values["mu"],
            observed.value[~np.isnan(observed.value)],
            support,
            build_mean(*(values[item.name] for item in inputs if item.name in values)) if build_mean else None,
        )

    return build_distribution


def _get_typical_domain(dpar: Dpar) -> Bounds:
    """Return the range of the inverse link of `dpar` if its bounds allow all of that, and otherwise its bounds."""
    link_range = LINKS[dpar.link].inverse_range
    return link_range if dpar.domain.is_superset(link_range) else dpar.domain


def _resolve_var(var: str, additions: Mapping[str, Expr], context: FamilyContext, is_looped: bool) -> FamilyInput:
    """Return the value of `var`, which names one of the `additions` or a stanvar of `context`.

    Unless `is_looped`, a stanvar with one element for each row needs no row index.
    """
    name, (row_count,) = get_var_name(var), context.observed.shape
    if name in additions:
        return FamilyInput(name, additions[name].kind, (additions[name],))
    value = context.scope.find_value(name)
    if value is None:
        raise FrmstanError(
            f"vars of custom_family() has {var!r}, which is neither a stanvar nor one of "
            f"{format_names(['trials[n]', 'dec[n]', 'vint1[n]', 'vreal1[n]'])}. Pass a column with vint() or vreal(), "
            f"or a constant with stanvar(x, name={name!r})."
        )
    shape, kind = value.stan_type.shape, value.expr.kind
    has_rows = shape == (get_dim_size(row_count),)
    if name != var and not has_rows:
        raise FrmstanError(
            f"{var} needs one value for each of the {get_dim_size(row_count):,} rows in use, but {name} has the shape "
            f"{shape}. Pass it as a column, with vint() or vreal()."
        )
    if name != var or (has_rows and not is_looped):
        message = (
            f"The model cannot predict other rows, because the stanvar '{name}' has values only for the training rows. "
            "Pass it as a column, with vint() or vreal()."
        )
        return FamilyInput(name, kind, (take_training_rows(value.expr, row_count, message),))
    return _make_container_input(name, value) if shape else FamilyInput(name, kind, (value.expr,))


def _make_container_input(name: str, value: StanValue) -> FamilyInput:
    """Return the container `value`, called `name`, as a Stan expression of its elements. Constants are literals."""
    stan_type, exprs = value.stan_type, tuple[Expr, ...]()
    if not value.expr.depends_on_parameters:
        elements = evaluate_constant(value.expr).reshape(stan_type.shape, order="F")
    elif len(stan_type.shape) == 1:
        exprs = tuple(take(value.expr, const(index, "index")) for index in range(stan_type.shape[0]))
        elements = np.full(stan_type.shape, "{}")
    else:
        raise FrmstanError(f"The parameter {name} in vars has several dimensions. Pass its vectors separately.")
    return FamilyInput(name, stan_type.format_unsized(), exprs, _format_container(elements, stan_type))


def _format_container(elements: Array, stan_type: StanType) -> str:
    """Return the `FamilyInput.template` for the Stan expression of `stan_type` that holds `elements`."""
    if not elements.ndim:
        return str(elements.item()).replace("inf", "positive_infinity()").replace("nan", "not_a_number()")
    element_type = StanType("row_vector" if not stan_type.array_rank else stan_type.base_type, stan_type.shape[1:])
    code = ", ".join(_format_container(np.asarray(element), element_type) for element in elements)
    if stan_type.array_rank:
        return "{" * 4 + code + "}" * 4
    return f"[{code}]'" if stan_type.base_type == "vector" else f"[{code}]"
