"""User-defined families. They are defined by formulas or Stan functions, so a fit that uses one is saved as text."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from frmstan.errors import FrmstanError, format_names, format_suggestion
from frmstan.families.distributions import continuous, discrete
from frmstan.families.distributions.primitive import BoundDistribution, PrimitiveDistribution
from frmstan.families.dpars import DPARS_BY_NAME, Dpar, make_mu_dpar
from frmstan.families.family import CDF_ADDITIONS, Family
from frmstan.families.links import LINKS
from frmstan.families.stan_family import (
    ADDITION_NAME_PATTERN,
    VAR_PATTERN,
    get_var_name,
    make_distribution_factory,
    make_stan_dpar,
)
from frmstan.families.support import COUNTS, Support
from frmstan.formula.deparse import deparse_number, quote_string
from frmstan.formula.parser import parse_expression
from frmstan.formula.syntax import Call, Logical, Name, Node, Number, String, Unary
from frmstan.formula.to_ir import to_expr
from frmstan.ir.constraints.bounds import Bounds
from frmstan.ir.expr import Expr, Function, Symbol, as_expr, const, get_literal_value
from frmstan.ir.functions import elementwise as f
from frmstan.ir.notation import describe_log_density

_PRIMITIVES = continuous.CONTINUOUS_DISTRIBUTIONS | discrete.DISCRETE_DISTRIBUTIONS
# Binding and the optimizer assume the built-in distribution for these names.
_RESERVED_NAMES = ("gaussian", "student", "cumulative")
_FUNCTIONS: dict[str, Function] = {
    **f.FUNCTIONS_BY_R_NAME,
    **{
        function.name: function for function in (f.log_sum_exp, f.log_diff_exp, f.log1m_exp, f.log_inv_logit, f.lchoose)
    },
    **{primitive.log_density.name: primitive.log_density for primitive in _PRIMITIVES.values()},
    **{
        f"{name}_lcdf": Function(name, primitive.log_density.arity, simplify=primitive.log_cdf)
        for name, primitive in _PRIMITIVES.items()
    },
    **{
        f"{name}_lccdf": Function(name, primitive.log_density.arity, simplify=primitive.log_ccdf)
        for name, primitive in _PRIMITIVES.items()
    },
    "==": f.equal,
    "!=": f.not_equal,
    "<": f.less,
    "<=": f.less_equal,
    ">": f.greater,
    ">=": f.greater_equal,
    "&": f.logical_and,
    "|": f.logical_or,
    "ifelse": f.where,
}


def custom_family(
    name: str,
    dpars: str | Sequence[str] = "mu",
    links: str | Sequence[str] = "identity",
    type: str = "real",
    lb: float | Sequence[float | None] | None = None,
    ub: float | Sequence[float | None] | None = None,
    vars: str | Sequence[str] | None = (),
    loop: bool = True,
    *,
    distribution: str = "",
    log_density: str = "",
    log_cdf: str = "",
    mean: str = "",
    support: Sequence[float] | None = None,
) -> Family:
    """Define the family `name` by Stan functions, as in brms, or by expressions in the formula language.

    `links` are the links of the `dpars`, and `lb` and `ub` their bounds. `type` is "real" or "int", and `support` is
    the minimum and maximum of the response. `mean` is an expression for its expected value.

    By default the model's `stanvars` define `<name>_lpdf` or `<name>_lpmf`, which takes the response, the `dpars` and
    the `vars`, such as "vint1[n]", "trials[n]" or a stanvar's name. With `loop=False` it takes all rows at once. The
    optional functions end in `_rng`, `_lcdf`, `_lccdf` and `_mean`.

    Alternatively pass `distribution`, such as "gamma(shape, shape / mu)", or `log_density`, including its constants.
    These are expressions in `y`, the `dpars` and the `vars` ("trials", "dec", "vint1", ...). With `log_density`,
    `log_cdf` enables censoring and truncation; a continuous response also needs it for predictions.
    """
    dpar_names, column_names = _to_list(dpars), _to_list(() if vars is None else vars)
    has_stan_functions = not (distribution or log_density or log_cdf)
    _validate_arguments(name, dpar_names, column_names, type, loop, has_stan_functions)
    if not has_stan_functions and (bool(distribution) == bool(log_density) or (distribution and log_cdf)):
        raise FrmstanError("Pass custom_family() either distribution= or log_density= (optionally with log_cdf=).")
    links = _broadcast_to_dpars("links", links, dpar_names)
    lower = _broadcast_to_dpars("lb", lb, dpar_names)
    upper = _broadcast_to_dpars("ub", ub, dpar_names)
    dpar_specs = tuple(map(partial(_make_dpar, has_stan_functions), dpar_names, links, lower, upper, strict=True))
    if has_stan_functions:
        return _make_stan_family(name, dpar_specs, column_names, type, loop, mean, support)
    input_names = (*dpar_names, *column_names)
    make_distribution = (
        _parse_distribution(distribution, input_names)
        if distribution
        else _define_distribution(name, input_names, log_density, log_cdf)
    )
    mean_formula = _compile_formula(mean, input_names) if mean else None
    symbolic_distribution = make_distribution(*(Symbol(input_name) for input_name in input_names))
    is_integer = symbolic_distribution.is_discrete if distribution else type == "int"
    default_bounds = (symbolic_distribution.support.lower, symbolic_distribution.support.upper)
    support_bounds = _resolve_support_bounds(
        support, [*map(get_literal_value, map(as_expr, default_bounds))], is_integer
    )

    def build_distribution(**values: Expr) -> BoundDistribution:
        arguments = [values[input_name] for input_name in input_names]
        bound_distribution = make_distribution(*arguments)
        if not distribution:
            max_response = values.get("trials", support_bounds[1]) if is_integer else support_bounds[1]
            primitive = replace(
                bound_distribution.primitive,
                is_discrete=is_integer,
                support=lambda *_: Bounds(support_bounds[0], max_response),
            )
            bound_distribution = primitive(*arguments)
        if not (is_integer or bound_distribution.primitive.mean):
            raise_missing_mean = _make_error_raiser(name, "mean", "expected values")
            primitive = replace(bound_distribution.primitive, mean=raise_missing_mean)
            bound_distribution = primitive(*bound_distribution.arguments)
        return bound_distribution.with_mean(mean_formula(*arguments)) if mean_formula else bound_distribution

    formulas = {"distribution": distribution, "log_density": log_density, "log_cdf": log_cdf, "mean": mean}
    return Family(
        name,
        dpar_specs,
        _make_support(support_bounds, is_integer, is_integer or bool(log_density)),
        build_distribution,
        mean_description=mean,
        required_additions=tuple(column_names),
        optional_additions=CDF_ADDITIONS if distribution or log_cdf else (),
        custom_arguments=_format_arguments(name, dpar_specs, type, column_names, **formulas, support=support_bounds),
    )


def _make_stan_family(
    name: str,
    dpars: Sequence[Dpar],
    variables: list[str],
    type: str,
    loop: bool,
    mean: str,
    support: Sequence[float] | None,
) -> Family:
    """Create the family `name` that Stan functions define. The arguments are the validated ones of `custom_family`."""
    is_integer = type == "int"
    bounds = [-math.inf, math.inf] if support is None else _resolve_support_bounds(support, [None, None], False)
    if is_integer and not all(math.isinf(bound) or float(bound).is_integer() for bound in bounds):
        raise FrmstanError("The support of an 'int' family must start and end at integers.")
    additions = tuple(filter(ADDITION_NAME_PATTERN.fullmatch, map(get_var_name, variables)))
    build_mean = _compile_formula(mean, (*(dpar.name for dpar in dpars), *additions)) if mean else None
    arguments = _format_arguments(name, dpars, type, variables, mean=mean, support=support and bounds)
    return Family(
        name,
        tuple(sorted(dpars, key=lambda dpar: dpar.name != "mu")),
        _make_support(bounds, is_integer, support is not None or is_integer),
        make_distribution_factory(name, dpars, variables, is_integer, loop, Bounds(*bounds), build_mean),
        mean_description=mean,
        required_additions=additions,
        custom_arguments=arguments if loop else (*arguments, "loop = FALSE"),
        has_stan_functions=True,
    )


def _make_support(bounds: Sequence[float], is_integer: bool, includes_bounds: bool) -> Support:
    """Return the support between `bounds`, of integers if `is_integer`, and closed if `includes_bounds`."""
    upper = min(bounds[1], COUNTS.upper) if is_integer else bounds[1]
    return Support(bounds[0], upper, includes_bounds, includes_bounds, is_integer)


def _format_arguments(
    name: str, dpars: Sequence[Dpar], type: str, variables: list[str], **options: object
) -> tuple[str, ...]:
    """Return the source text of each argument of `custom_family`, omitting empty `variables` and `options`."""
    arguments = {
        "dpars": [dpar.name for dpar in dpars],
        "links": [dpar.link for dpar in dpars],
        "type": type,
        "lb": [dpar.domain.lower for dpar in dpars],
        "ub": [dpar.domain.upper for dpar in dpars],
        "vars": variables,
        **options,
    }
    return (_format_literal(name), *(f"{key} = {_format_literal(value)}" for key, value in arguments.items() if value))


def parse_custom_family(call: Call) -> Family:
    """Parse `call`, a call to `custom_family()`, into a family. This is the inverse of `Family.text`."""
    links = {key: _parse_literal(value) for key, value in call.keywords if re.fullmatch(r"link(_.+)?", key)}
    call_without_links = replace(
        call, keywords=tuple(pair for pair in call.keywords if pair[0] not in links), keyword_indices=()
    )
    brms_parameters = ("name", "dpars", "links", "type", "lb", "ub", "vars", "loop")
    provided = call_without_links.bind_arguments(
        *brms_parameters, "distribution", "log_density", "log_cdf", "mean", "support", required=1
    )
    return custom_family(**{key: _parse_literal(value) for key, value in provided.items()})(**links)


def _validate_arguments(
    name: object, dpar_names: list[Any], column_names: list[Any], type: str, loop: object, has_stan_functions: bool
) -> None:
    """Raise `FrmstanError` unless the names, `type` and `loop` are valid, given `has_stan_functions`."""
    for identifier in (name, *dpar_names):
        if not (isinstance(identifier, str) and re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", identifier)):
            raise FrmstanError(
                "The names of a family and its dpars must start with a letter and contain only letters, digits "
                f"and '_', not {identifier!r}."
            )
    if has_stan_functions and name in _RESERVED_NAMES:
        raise FrmstanError(f"'{name}' is the name of a built-in family. Choose another name, such as '{name}2'.")
    names = [*dpar_names, *(get_var_name(str(column)) for column in column_names)]
    has_mu = "mu" in (dpar_names if has_stan_functions else dpar_names[:1])
    if not has_mu or len({"y", *names}) <= len(names):
        raise FrmstanError(
            f"dpars must {'include' if has_stan_functions else 'start with'} 'mu', and differ from each other, from "
            "vars and from 'y': "
            f"{format_names(dpar_names)}."
        )
    pattern = VAR_PATTERN if has_stan_functions else ADDITION_NAME_PATTERN
    if invalid_names := [column for column in column_names if not pattern.fullmatch(str(column))]:
        examples = (
            "'trials[n]', 'dec[n]', 'vint1[n]', 'vreal1[n]', the name of a stanvar"
            if has_stan_functions
            else "'trials', 'dec', 'vint1', 'vreal1', 'vint2'"
        )
        raise FrmstanError(f"vars must be {examples} and so on, not {format_names(invalid_names)}.")
    if type not in ("real", "int"):
        raise FrmstanError(f"type must be 'real' or 'int', not {type!r}.")
    if not isinstance(loop, bool) or not (loop or has_stan_functions):
        raise FrmstanError(f"loop must be True, or False for a family that Stan functions define, not {loop!r}.")


def _to_list(value: object) -> list[Any]:
    """Return `value` as a list, wrapping it unless it is a list or a tuple."""
    return list(value) if isinstance(value, list | tuple) else [value]


def _broadcast_to_dpars(argument: str, value: object, dpar_names: list[str]) -> list[Any]:
    """Return `value`, passed as `argument`, as a list with one element for each of `dpar_names`."""
    values = _to_list(value)
    if len(values) not in (1, len(dpar_names)):
        raise FrmstanError(f"{argument} needs one value, or one for each of {format_names(dpar_names)}.")
    return values * (len(dpar_names) // len(values))


def _make_dpar(has_stan_functions: bool, name: str, link: str, lower: float | None, upper: float | None) -> Dpar:
    """Create the dpar `name` with `link`, between `lower` and `upper`.

    A bound that is None is infinite in a family that `has_stan_functions`, as in brms. Otherwise it comes from the
    range of the inverse link, and the dpar gets the default priors of a compatible built-in dpar of that name.
    """
    if link not in LINKS:
        raise FrmstanError(f"There is no link {link!r}. {format_suggestion(str(link), LINKS)}")
    link_range = Bounds() if has_stan_functions else LINKS[link].inverse_range
    domain = Bounds(link_range.lower if lower is None else lower, link_range.upper if upper is None else upper)
    if not all(isinstance(bound, int | float) for bound in (domain.lower, domain.upper)) or not (
        domain.endpoints[0] < domain.endpoints[1]
    ):
        raise FrmstanError(f"lb and ub of {name} must be numbers or None, with lb below ub.")
    if name == "mu":
        return make_mu_dpar(name, domain, link)
    if has_stan_functions:
        return make_stan_dpar(name, link, domain)
    builtin_dpar = DPARS_BY_NAME.get(name)
    if (
        builtin_dpar is None
        or builtin_dpar.response_constraint
        or not (builtin_dpar.domain.is_superset(domain) and link in builtin_dpar.links)
    ):
        return Dpar(name, name, domain, (link,), intercept_prior="")
    return Dpar(name, name, domain, (link,), builtin_dpar.prior, builtin_dpar.intercept_prior)


def _resolve_support_bounds(
    support: Sequence[float] | None, default_bounds: list[float | None], is_integer: bool
) -> list[float]:
    """Return the validated bounds of the response: `support` if it is provided, otherwise `default_bounds`.

    A default bound that is None is infinite. If `is_integer`, the default lower bound is at least 0.
    """
    lower = default_bounds[0] if default_bounds[0] is not None else -math.inf
    upper = default_bounds[1] if default_bounds[1] is not None else math.inf
    bounds = [max(lower, 0) if is_integer else lower, upper] if support is None else _to_list(support)
    if len(bounds) != 2 or not all(isinstance(bound, int | float) for bound in bounds) or not bounds[0] < bounds[1]:
        raise FrmstanError(
            f"support must be the minimum and maximum of the response, such as (0, inf), not {support!r}."
        )
    if is_integer and not float(bounds[0]).is_integer():
        raise FrmstanError("The support of an 'int' family must start at an integer.")
    return bounds


def _compile_formula(source: str | Node, names: Sequence[str]) -> Callable[..., Expr]:
    """Compile `source` to a function that takes one expression for each of `names`. Errors are raised immediately."""
    if not isinstance(source, str | Node):
        raise FrmstanError(f"A custom family's formulas must be strings, such as 'y * log(mu) - mu', not {source!r}.")
    node = parse_expression(source) if isinstance(source, str) else source

    def build_expr(*arguments: Expr) -> Expr:
        values: Mapping[str, Expr] = {"pi": const(math.pi), **dict(zip(names, arguments, strict=True))}

        def resolve_name(name: Name) -> Expr:
            if name.text not in values:
                raise name.build_error(
                    f"'{name.text}' is not defined in this formula of the family. {format_suggestion(name.text, names)}"
                )
            return values[name.text]

        return to_expr(node, resolve_name, _FUNCTIONS)

    build_expr(*map(Symbol, names))  # report errors in `source` when the family is defined
    return build_expr


def _parse_distribution(text: str, names: Sequence[str]) -> Callable[..., BoundDistribution]:
    """Parse `text`, a call to a Stan distribution, into a function from the values of `names` to that distribution."""
    call = parse_expression(str(text))
    if not isinstance(call, Call) or call.function not in _PRIMITIVES:
        suggestion = format_suggestion(call.function if isinstance(call, Call) else "", _PRIMITIVES)
        raise call.build_error(f"Expected one of Stan's distributions, as in gamma(shape, shape / mu). {suggestion}")
    primitive = _PRIMITIVES[call.function]
    if call.keywords or len(call.args) != len(primitive.parameter_names):
        raise call.build_error(
            f"Write {call.function}({primitive.signature.replace('+', '')}), with positional arguments only."
        )
    arguments = [_compile_formula(argument, names) for argument in call.args]
    return lambda *values: primitive(*(argument(*values) for argument in arguments))


def _define_distribution(name: str, names: Sequence[str], log_density: str, log_cdf: str) -> PrimitiveDistribution:
    """Define the distribution `name` from the source text of `log_density` and `log_cdf`, in `y` and `names`."""
    log_cdf_formula = (
        _compile_formula(log_cdf, ("y", *names)) if log_cdf else _make_error_raiser(name, "log_cdf", "random draws")
    )
    log_density_formula = _compile_formula(log_density, ("y", *names))
    return PrimitiveDistribution(
        name,
        ", ".join(names),
        log_density_formula,
        notation=lambda *arguments: describe_log_density(log_density_formula(*arguments)),
        is_built_in=False,
        log_cdf_formula=log_cdf_formula,
    )


def _make_error_raiser(family_name: str, argument: str, quantity: str) -> Callable[..., Expr]:
    """Return a function that raises `FrmstanError` because `quantity` requires the omitted `argument`."""

    def raise_error(*_: Expr) -> Expr:
        raise FrmstanError(f"The {family_name} family cannot compute {quantity}. Pass {argument}= to custom_family().")

    return raise_error


def _format_literal(value: Any) -> str:
    """Format `value`, which is a string, a number or a list of those, as R source text."""
    if isinstance(value, list):
        return f"c({', '.join(map(_format_literal, value))})"
    return quote_string(value, "'") if isinstance(value, str) else deparse_number(value, exact=True)


def _parse_literal(node: Node) -> Any:
    """Return the Python value of `node`, which must be a string, a number, a logical, NA, or `c()` of those."""
    match node:
        case String(value) | Number(value) | Logical(value):
            return value
        case Unary("-", Number(magnitude)):
            return -magnitude
        case Call("c", elements, ()):
            return [_parse_literal(element) for element in elements]
    if str(node) in ("NA", "NULL"):
        return None
    raise node.build_error("Expected a string, a number, NA, or c() of those.")
