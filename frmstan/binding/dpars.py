"""A response's distributional parameters (dpars): expansion by category, and the dpars that have no formula."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from frmstan.errors import FrmstanError, format_suggestion
from frmstan.families.dpars import Dpar
from frmstan.families.family import Family
from frmstan.ir.constraints.bounds import Bounds
from frmstan.ir.evaluator import evaluate_constant
from frmstan.ir.expr import Expr, Symbol, const, let
from frmstan.ir.functions import elementwise as f
from frmstan.ir.functions.arrays import max_element, min_element
from frmstan.ir.model import Variable
from frmstan.priors.distribution import parse_prior
from frmstan.priors.resolver import DefaultPrior
from frmstan.terms.builder import ModelBuilder, ParameterSpec

_SECTION = "distributional parameters"


def get_reference_category_index(family: Family, categories: Sequence[str]) -> int:
    """Return the index in `categories` of the `refcat` option of `family`, which defaults to the first category."""
    label = family.option_values.get("refcat", categories[0])
    if label not in categories:
        raise FrmstanError(
            f"refcat is '{label}', which is not one of the categories. {format_suggestion(label, categories)}"
        )
    return categories.index(label)


def expand_dpars(family: Family, categories: Sequence[str]) -> dict[str, list[Dpar]]:
    """Map the name of each dpar of `family` to its expansion: the dpar itself, or one copy per entry of `categories`.

    The reference category has no copy, unless the dpar's `per_category` is "all".
    """
    # brms keeps only a label's letters and digits. If that makes labels empty or ambiguous, the originals are used.
    sanitized = [re.sub(r"[\W_]", "", label) for label in categories]
    suffixes = sanitized if all(sanitized) and len(set(sanitized)) == len(sanitized) else categories

    def expand_dpar(dpar: Dpar) -> list[Dpar]:
        if not dpar.per_category:
            return [dpar]
        reference_index = None if dpar.per_category == "all" else get_reference_category_index(family, categories)
        return [replace(dpar, name=dpar.name + suffix) for k, suffix in enumerate(suffixes) if k != reference_index]

    return {dpar.name: expand_dpar(dpar) for dpar in family.dpars}


def add_fixed_dpar(dpar: Dpar, value: float, builder: ModelBuilder, is_user_value: bool = True) -> Symbol:
    """Add `dpar` to `builder` as the constant `value`. With `is_user_value` it must lie inside the dpar's domain."""
    lower, upper = dpar.domain.endpoints
    if is_user_value and not lower < value < upper:
        raise FrmstanError(f"{dpar.name} must lie between {lower:g} and {upper:g}, so it cannot be {value:g}.")
    if dpar.response_constraint == "below the responses":
        min_response = evaluate_constant(builder.response_scales.get_prior_constants("identity")["min_Y"])
        if value >= min_response:
            raise FrmstanError(
                f"{dpar.name} must lie below every response, and the minimum response is {min_response:g}, "
                f"so it cannot be {value:g}."
            )
    return add_derived_dpar(dpar, const(value), "fixed by the formula" if is_user_value else "", builder)


def add_derived_dpar(dpar: Dpar, value: Expr, comment: str, builder: ModelBuilder) -> Symbol:
    """Define `dpar` as the expression `value`, with the Stan `comment`, and add it to the variables of `builder`."""
    return _add_dpar_variable(dpar, let(builder.format_name(dpar.name), value, comment, _SECTION), builder)


def add_free_dpar(dpar: Dpar, y: Expr | None, earlier_dpars: Mapping[str, Expr], builder: ModelBuilder) -> Symbol:
    """Add `dpar` to `builder` as a parameter. The response `y` and `earlier_dpars` are used only if they bound it."""
    scales = builder.response_scales
    constants = scales.get_rate_constants() if dpar.is_rate else scales.get_prior_constants("identity")
    bounds = (
        Bounds(dpar.domain.lower, constants["min_Y"])
        if dpar.response_constraint == "below the responses"
        else dpar.default_bounds
    )
    default_prior = DefaultPrior(parse_prior(dpar.prior, constants), dpar.domain, bounds)
    prior_key = builder.make_prior_key(dpar.name)
    if dpar.response_constraint != "keeping the responses in range":
        name = builder.format_name(dpar.name)
        multiplier = constants["rate_scale"] / 10 if dpar.is_rate else None  # nearer to a typical posterior sd
        spec = ParameterSpec(name, prior_key, default_prior, name, multiplier=multiplier)
        return _add_dpar_variable(dpar, builder.add_scalar_parameter(spec, dpar.description, _SECTION), builder)

    # As in brms, the prior is on the logit of the dpar's relative position in the interval of values for which every
    # response is in the support.
    name = builder.format_name(f"tmp_{dpar.name}")
    spec = ParameterSpec(name, prior_key, default_prior, name)
    logit_position = builder.add_scalar_parameter(spec, f"unscaled {dpar.name}", _SECTION)
    if not logit_position.depends_on_parameters:
        raise FrmstanError(
            f"The prior of {dpar.name} applies to a transformed parameter, so it cannot be a constant. "
            f"To fix {dpar.name}, add '{dpar.name} = ...' to bf()."
        )
    builder.add_variable(Variable("tmp", logit_position, (name,)))
    assert y is not None
    z = (y - earlier_dpars["mu"]) / earlier_dpars["sigma"]
    endpoints = let("bound_at_min", -f.inv(min_element(z))), let("bound_at_max", -f.inv(max_element(z)))
    value = f.fmin(*endpoints) + f.inv_logit(logit_position) * f.absolute(endpoints[0] - endpoints[1])
    return add_derived_dpar(dpar, value, dpar.description, builder)


def _add_dpar_variable(dpar: Dpar, symbol: Symbol, builder: ModelBuilder) -> Symbol:
    """Report `symbol` under the name of `dpar`, and return it."""
    builder.add_variable(Variable(dpar.name, symbol, (builder.format_name(dpar.name),)))
    return symbol
