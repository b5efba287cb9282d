"""The log densities of priors that are Stan code, which are built once all of the model's variables exist."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from frmstan.errors import format_suggestion
from frmstan.families.distributions.continuous import CONTINUOUS_DISTRIBUTIONS
from frmstan.families.distributions.primitive import BoundDistribution
from frmstan.ir.constraints.bounds import Bounds
from frmstan.ir.evaluator import Evaluator, evaluate_constant
from frmstan.ir.expr import Array, Data, Expr, get_concrete_shape
from frmstan.ir.functions.arrays import concatenate, take_constant
from frmstan.ir.traversal import find_nodes
from frmstan.priors.distribution import NUMERIC_PRIOR_NAMES, PriorDistribution
from frmstan.priors.quadrature import TabulatedDensity
from frmstan.user_code.environment import Environment
from frmstan.user_code.signatures import find_signatures
from frmstan.user_code.statements import find_variable_names
from frmstan.user_code.tokens import Snippet, Token, split_tokens
from frmstan.user_code.values import REAL_TYPE, StanType

# Stan's continuous densities other than `CONTINUOUS_DISTRIBUTIONS`, with the type of their variate.
_BUILT_IN_VARIATE_TYPES = {
    **dict.fromkeys(("loglogistic", "pareto_type_2", "skew_double_exponential", "von_mises", "wiener"), "real"),
    **dict.fromkeys(("multi_normal", "multi_normal_cholesky", "multi_normal_prec"), "vector"),
    **dict.fromkeys(("multi_student_t", "multi_student_t_cholesky"), "vector"),
}


@dataclass
class PriorTerms:
    """The log density of a prior: `log_densities`, minus the `log_masses` within the bounds of its parameters."""

    log_densities: list[Expr] = field(default_factory=list)
    log_masses: list[Expr] = field(default_factory=list)
    # For each element, the sampler of its prior. It is empty unless the elements are independent of all parameters.
    samplers: list[Callable[[np.random.Generator, int], Array]] = field(default_factory=list)
    table: TabulatedDensity | None = None  # of one element, if the samplers use quadrature
    is_exchangeable: bool = True  # whether the order of the elements is irrelevant
    is_normalized: bool = True  # whether the terms are known to integrate to 1 without `table`


def build_prior_terms(code: Snippet, variates: Sequence[Expr], bounds: Bounds, environment: Environment) -> PriorTerms:
    """Build the prior `code` for `variates`, which are the scalars and vectors of one class and have `bounds`."""
    name = code.tokens[0].text
    if name not in CONTINUOUS_DISTRIBUTIONS or f"{name}_lpdf" in environment.stanvars.function_names:
        return _build_opaque_terms(code, variates, bounds, environment)
    parameter_names, arguments = CONTINUOUS_DISTRIBUTIONS[name].parameter_names, split_tokens(code.tokens[2:-1], ",")
    if len(arguments) != len(parameter_names) or not all(arguments):
        raise code.build_error(0, f"Write {name}({', '.join(parameter_names).replace('+', '')}).")
    size = sum(map(_count_elements, variates))
    stan_type = StanType("vector", (size,)) if size > 1 else REAL_TYPE
    exprs = []
    for tokens in arguments:
        value = environment.translate_arithmetic(code, tokens)
        exprs.append(value.expr if value else environment.translate_expression(code, tokens, stan_type))
        if get_concrete_shape(exprs[-1]) not in ((), (size,)):
            raise code.build_error(
                tokens[0].offset,
                f"{code.get_text(tokens)} has the shape {get_concrete_shape(exprs[-1])}, but the prior applies to "
                f"{size} parameters. Pass one value, or one for each.",
            )
    terms, start = PriorTerms(is_exchangeable=not any(expr.shape for expr in exprs)), 0
    for variate in variates:
        indices = list(range(start, start := start + _count_elements(variate)))
        selected = [take_constant(e, indices if variate.shape else indices[0]) if e.shape else e for e in exprs]
        add_univariate_terms(terms, bind_distribution(name, selected, code), variate, bounds)
    return terms


def bind_distribution(name: str, arguments: Sequence[Expr], code: Snippet, offset: int = 0) -> BoundDistribution:
    """Return the distribution `name` with `arguments`. An invalid constant is an error at `offset` of `code`."""
    primitive = CONTINUOUS_DISTRIBUTIONS[name]
    for parameter, argument in zip(primitive.parameter_names, arguments, strict=True):
        minimum, requirement = (0, "positive") if parameter.startswith("+") else (-np.inf, "finite")
        value = 1 if argument.depends_on_parameters else evaluate_constant(argument)
        if not np.all((minimum < value) & (value < np.inf)):
            raise code.build_error(offset, f"{parameter.lstrip('+')} of {name}() must be a {requirement} number.")
    return primitive(*arguments)


def add_univariate_terms(terms: PriorTerms, distribution: BoundDistribution, variate: Expr, bounds: Bounds) -> None:
    """Add `distribution`, truncated at `bounds`, to `terms` as the prior of each element of `variate`."""
    count, log_mass = _count_elements(variate), PriorDistribution("", distribution).build_log_mass(bounds)
    terms.log_densities.append(distribution.log_density(variate))
    terms.log_masses.append(log_mass if log_mass.shape else count * log_mass)
    if not any(argument.depends_on_parameters for argument in distribution.arguments):
        for index in range(count):
            arguments = (take_constant(arg, index) if arg.shape else arg for arg in distribution.arguments)
            prior = PriorDistribution("", distribution.primitive(*arguments))
            terms.samplers.append(partial(prior.draw, bounds))


def _build_opaque_terms(
    code: Snippet, variates: Sequence[Expr], bounds: Bounds, environment: Environment
) -> PriorTerms:
    """Implement `build_prior_terms` for a density that only Stan can evaluate."""
    name, function_names = code.tokens[0].text, environment.stanvars.function_names
    signatures = find_signatures(environment.stanvars, f"{name}_lpdf")
    user_types = {formal.stan_type for signature in signatures for formal in signature.arguments[:1]}
    if not user_types and name not in _BUILT_IN_VARIATE_TYPES:
        user_names = (function.removesuffix("_lpdf") for function in function_names if function.endswith("_lpdf"))
        names = (*user_names, *CONTINUOUS_DISTRIBUTIONS, *NUMERIC_PRIOR_NAMES, *_BUILT_IN_VARIATE_TYPES)
        raise code.build_error(
            0, f"Unknown prior '{name}'. {format_suggestion(name, names)} To add it, define {name}_lpdf in a stanvar."
        )
    vector, size = concatenate(variates), sum(map(_count_elements, variates))
    types = user_types or {_BUILT_IN_VARIATE_TYPES[name]}
    is_univariate = "real" in types and (size == 1 or "vector" not in types)
    argument_tokens: Sequence[Token] = code.tokens[2:-1]
    inputs = [
        environment.resolve_name(code, token).expr
        for token in find_variable_names(argument_tokens)
        if token.text not in function_names
    ]
    is_constant = not any(expr.depends_on_parameters for expr in inputs)

    def format_call(suffix: str, variate: str) -> str:
        return f"{name}_{suffix}({variate}{' | ' if argument_tokens else ''}{code.get_text(argument_tokens)})"

    def build_increment(routine: str, statement: str, **variables: Expr) -> Expr:
        return environment.build_log_density(routine, statement, code.origin, variables)

    statement = f"target += {format_call('lpdf', 'value_')};"
    if not is_univariate:
        terms = PriorTerms([build_increment("prior", statement, value_=vector)], is_exchangeable=False)
    else:
        element = take_constant(vector, 0)
        log_density = build_increment("prior", statement, value_=element)
        loop = f"for (value_ in values_) {statement}"
        terms = PriorTerms([log_density if size == 1 else build_increment("prior", loop, values_=vector)])
        if is_constant:
            hints = [value for data in find_nodes(Data, *inputs) for value in data.value.ravel()[:100].tolist()]
            hints += [
                sign * float(token.text) for token in argument_tokens if token.kind == "number" for sign in (-1, 1)
            ]
            terms.table = TabulatedDensity(lambda points: Evaluator({element: points})(log_density), bounds, hints)
            terms.samplers = [terms.table.draw] * size
    terms.is_normalized = not user_types
    if not (endpoints := {f"{side}_": bound for side, bound in bounds.finite_endpoints.items()}):
        return terms
    suffix = "lcdf" if "upper_" in endpoints else "lccdf"
    if is_constant or not is_univariate:
        terms.is_normalized = False
    if is_constant:  # the truncation changes the density by a constant factor
        return terms
    if not is_univariate or (user_types and f"{name}_{suffix}" not in function_names):
        raise code.build_error(
            0,
            "The parameters have bounds, and the probability within them depends on other parameters. "
            + (f"Define {name}_{suffix} in a stanvar." if is_univariate else "Write the density with check=False."),
        )
    tails = [format_call(suffix, bound_name) for bound_name in reversed(endpoints)]
    log_mass = tails[0] if len(tails) == 1 else f"log_diff_exp({', '.join(tails)})"
    terms.log_masses.append(size * build_increment("truncation", f"target += {log_mass};", **endpoints))
    return terms


def _count_elements(variate: Expr) -> int:
    return get_concrete_shape(variate)[0] if variate.shape else 1
