"""The statements for a model's priors, and for any other log density that has no notation of its own."""

from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple, TypeGuard

from frmstan.binding.bound_model import BoundModel
from frmstan.families.distributions.continuous import CONTINUOUS_DISTRIBUTIONS
from frmstan.families.distributions.multivariate import lkj_corr_cholesky
from frmstan.ir.constraints.bounds import Bounds
from frmstan.ir.constraints.simplex import dirichlet
from frmstan.ir.expr import CallExpr, Const, Expr, Parameter, Symbol, is_call_to
from frmstan.ir.functions.arrays import take, tcrossprod
from frmstan.ir.model import Density, ModelIR
from frmstan.ir.notation import Notation, describe_call, join_notations, shorten_list
from frmstan.notation.printer import NotationPrinter
from frmstan.notation.tokens import Statement, Token
from frmstan.terms.builder import PRIOR_SECTION
from frmstan.user_code.values import USER_SECTION

_FLAT = Notation("flat")


class _Prior(NamedTuple):
    """The statement that `variate` has `distribution`. `source` says who chose it."""

    variate: Expr
    distribution: Notation
    source: str


def _is_named_density(log_density: Expr) -> TypeGuard[CallExpr]:
    """Return whether `log_density` is a call of a density function, whose first argument is the variate."""
    return isinstance(log_density, CallExpr) and log_density.function.name.endswith(("_lpdf", "_lpmf"))


def describe_density(log_density: Expr, note: str = "") -> Notation:
    """Return the statement for `log_density`, with `note`: a distribution if it has a name, or else an increment."""
    if _is_named_density(log_density):
        return Notation("{} ~ {}", log_density.args[0], _describe_named_density(log_density), note=note)
    return Notation(
        '"log density" += sum({:all})' if log_density.shape else '"log density" += {}', log_density, note=note
    )


def print_priors(bound_model: BoundModel, densities: Sequence[Density], printer: NotationPrinter) -> list[Statement]:
    """Return statements for `densities`, and for the parameters of `bound_model` that have a flat prior."""
    model, has_flat_defaults = bound_model.ir, bound_model.prior_resolver.has_flat_defaults
    priors, increments = [], []
    for density in densities:
        has_source = density.is_user_prior or density.section == PRIOR_SECTION
        source = _describe_source(density.is_user_prior) if has_source else density.section
        if _is_named_density(density.expr):
            priors.append(_Prior(density.expr.args[0], _describe_named_density(density.expr), source))
        elif code := density.prior_code:
            priors += [_Prior(variate, Notation("{}", code.text), source) for variate in code.variates]
        else:
            increments.append(printer.print_statement(describe_density(density.expr, density.comment or source)))
    priors += [
        _Prior(value, _FLAT, "" if has_flat_defaults else _describe_source(is_user))
        for value, is_user in model.flat_priors.items()
    ]
    covered = {_get_indexed_vector(prior.variate) for prior in priors}
    priors += [_Prior(parameter, _FLAT, "") for parameter in _find_flat_parameters(model, covered, printer.visited)]
    order: dict[Expr, int] = {parameter: index for index, parameter in enumerate(model.parameters)}
    priors.sort(key=lambda prior: order.get(_get_indexed_vector(prior.variate), len(order)))
    return [*_merge_statements([_print_prior(prior, model, printer) for prior in priors]), *increments]


def _describe_source(is_user_prior: bool) -> str:
    return "set by the user" if is_user_prior else "default"


def _find_flat_parameters(model: ModelIR, covered: Container[Expr], visited: Container[Expr]) -> Iterator[Parameter]:
    """Yield the parameters of `model` that are `visited` or the user's, and neither `covered` nor have statements."""
    for parameter in model.parameters:
        annotation = model.annotations.get(parameter)
        is_shown = parameter in visited or parameter.section == USER_SECTION
        if is_shown and parameter not in covered and not (annotation and annotation.statements):
            yield parameter


def _get_indexed_vector(variate: Expr) -> Expr:
    """Return the vector of which `variate` selects elements, or `variate` itself."""
    return variate.args[0] if is_call_to(variate, take) else variate


def _describe_named_density(call: CallExpr) -> Notation:
    """Return the distribution whose log density is `call`, with the meaning of each argument if that is known."""
    name, (variate, *arguments) = call.function.name[: -len("_lpdf")], call.args
    primitive = CONTINUOUS_DISTRIBUTIONS.get(name)
    if primitive and call.function is primitive.log_density:
        return primitive(*arguments).to_notation(variate)
    if call.function is lkj_corr_cholesky:
        return describe_call("lkj", [("shape", arguments[0])])
    if call.function is dirichlet:
        return describe_call("dirichlet", [("concentration", arguments[0])])
    return Notation(name + "({})", join_notations(arguments))


def _print_prior(prior: _Prior, model: ModelIR, printer: NotationPrinter) -> tuple[tuple[Token, ...], Statement]:
    """Return the tokens of the variate of `prior`, and the rest of its statement with the variate's constraint."""
    variate, distribution = prior.variate, prior.distribution
    vector = _get_indexed_vector(variate)
    constraint = vector.constraint if isinstance(vector, Parameter) else Bounds()
    notes = [prior.source]
    if isinstance(constraint, Bounds):
        if endpoints := constraint.finite_endpoints:
            bounds = join_notations(Notation("{} = {}", f"{side} bound", value) for side, value in endpoints.items())
            distribution = Notation("{}, {}", distribution, bounds)
    elif constraint.stan_type != "cholesky_factor_corr":
        notes.append(constraint.stan_type)
    elif distribution is not _FLAT:
        variate = tcrossprod(variate)
        notes.append("correlation matrix")
    if variate is not vector and is_call_to(variate, take):
        notes.append(_list_element_labels(variate, model))
    elif isinstance(variate, Symbol):
        notes.append(shorten_list(variate.comment.split(", ")))
    right_side = printer.print_statement(Notation(" ~ {}", distribution, note="; ".join(filter(None, notes))))
    return printer.print_statement(Notation("{:all}", variate)).tokens, right_side


def _list_element_labels(elements: Expr, model: ModelIR) -> str:
    """Return the labels in the draws of `model` for `elements`, which selects from a vector, or "" if it has none."""
    vector, index = elements.args
    labels = next((variable.labels for variable in model.variables if variable.symbol is vector), ())
    if not labels or not isinstance(index, Const):
        return ""
    return shorten_list([labels[k] for k in (index.value if index.shape else [index.value])])


def _merge_statements(priors: Sequence[tuple[tuple[Token, ...], Statement]]) -> Iterator[Statement]:
    """Yield one statement for the variates in `priors` that have the same right-hand side and note."""
    variates_by_right_side: dict[Statement, list[tuple[Token, ...]]] = {}
    for variate, right_side in dict.fromkeys(priors):
        variates_by_right_side.setdefault(right_side, []).append(variate)
    for (tokens, note), variates in variates_by_right_side.items():
        left_side = [token for variate in variates for token in (Token("operator", ", "), *variate)][1:]
        yield Statement((*left_side, *tokens), note)
