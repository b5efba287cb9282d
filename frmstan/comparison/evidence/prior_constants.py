"""The normalizing constants of a model's priors, and the detection of improper priors."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from frmstan.binding.bound_model import BoundModel
from frmstan.binding.rebind import drop_likelihood
from frmstan.errors import FrmstanError, format_names
from frmstan.families.distributions.continuous import CONTINUOUS_DISTRIBUTIONS
from frmstan.ir.constraints.bounds import Bounds
from frmstan.ir.constraints.ordered import Ordered
from frmstan.ir.evaluator import Evaluator, evaluate_constant
from frmstan.ir.expr import Array, CallExpr, Parameter, get_concrete_shape
from frmstan.ir.model import ModelIR
from frmstan.ir.traversal import find_nodes

_PRIMITIVES_BY_LOG_DENSITY = {primitive.log_density: primitive for primitive in CONTINUOUS_DISTRIBUTIONS.values()}


def reject_improper_priors(model: BoundModel) -> None:
    """Raise an error if a prior of `model` is improper. A flat prior between two finite bounds is proper."""
    if origin := model.ir.user_effects.likelihood_change or model.ir.user_effects.unnormalized_prior:
        raise FrmstanError(
            f"A marginal likelihood needs normalized densities, and {origin} may not be one. Give each parameter one "
            "univariate prior, as in 'tau ~ normal(0, 1);', or compare() the models."
        )
    flat_coefs_by_class: dict[str, list[str]] = {}
    for prior_key, prior in model.prior_resolver.resolved_priors.items():
        if not prior.distribution.text and len(prior.bounds.finite_endpoints) < 2:
            flat_coefs_by_class.setdefault(str(prior_key.class_key), []).extend(filter(None, [prior_key.coef]))
    if flat_coefs_by_class:
        description = "; ".join(
            f"{name} ({format_names(dict.fromkeys(coefs))})" if coefs else name
            for name, coefs in flat_coefs_by_class.items()
        )
        raise FrmstanError(
            f"A marginal likelihood needs proper priors, but these are flat: {description}. "
            "Set an informative prior for each with set_prior(), because the result is sensitive to the priors."
        )
    for name, submodel in model.submodels.items():
        if submodel.imputed_response and submodel.imputed_response.has_cyclic_dependency:
            raise FrmstanError(
                f"The response '{name}' depends on itself through a cycle of mi() terms, so the responses have no "
                "normalized joint density and no marginal likelihood. Remove one of those mi() terms."
            )
    try:
        drop_likelihood(model)
    except FrmstanError as error:  # a term's density can also be improper, as with disconnected spatial areas
        raise FrmstanError(f"A marginal likelihood needs proper priors. {error}") from None


def compute_log_prior_normalizer(ir: ModelIR) -> float:
    """Return the log integral of the prior densities of `ir`.

    As in brms, the priors of ordered vectors and flat priors between two bounds are not normalized.
    """
    total = 0.0
    # Latent responses follow their family's distribution, and have no prior.
    latent_responses = {variable.symbol for variable in ir.variables if variable.class_ in ("Ymi", "Yl")}
    for parameter in (parameter for parameter in ir.parameters if parameter not in latent_responses):
        constraint = parameter.constraint
        if isinstance(constraint, Ordered):
            total += _compute_log_order_probability(parameter, ir)
        elif isinstance(constraint, Bounds) and len(constraint.finite_endpoints) == 2:
            uniform_count = math.prod(get_concrete_shape(parameter)) - sum(
                len(indices) for indices, _ in _iterate_element_priors(parameter, ir)
            )
            total += uniform_count * math.log(constraint.endpoints[1] - constraint.endpoints[0])
    return total


def _iterate_element_priors(parameter: Parameter, ir: ModelIR) -> Iterator[tuple[Array, CallExpr]]:
    """Yield each prior density of `ir` on elements of `parameter`, preceded by the flat indices of those elements."""
    shape = get_concrete_shape(parameter)
    index_evaluator = Evaluator({parameter: np.arange(math.prod(shape)).reshape(1, *shape)})
    for expr in (density.expr for density in ir.densities if density.role == "prior"):
        if isinstance(expr, CallExpr) and find_nodes(Parameter, expr.args[0]) == [parameter]:
            yield index_evaluator(expr.args[0]).ravel(), expr


def _compute_log_order_probability(parameter: Parameter, ir: ModelIR) -> float:
    """Return the log probability that independent draws from the priors of the elements of `parameter` increase."""
    priors, size = list(_iterate_element_priors(parameter, ir)), get_concrete_shape(parameter)[0]
    if sorted(index for indices, _ in priors for index in indices) == list(range(size)):
        if len({(call.function, call.args[1:]) for _, call in priors}) == 1:
            return -math.lgamma(size + 1)  # with identical priors, all orders are equally probable
        distributions = {
            index: _PRIMITIVES_BY_LOG_DENSITY[call.function].to_scipy(*map(evaluate_constant, call.args[1:]))
            for indices, call in priors
            for index in indices
        }
        coarse_estimate, fine_estimate = (
            _integrate_ordered_region([distributions[index] for index in range(size)], max_z, point_count)
            for max_z, point_count in ((9, 2000), (13, 6000))
        )
        if abs(coarse_estimate - fine_estimate) < 2e-3:
            return fine_estimate
    raise FrmstanError(
        f"The priors of the ordered parameter '{parameter.name}' cannot be normalized, because they give its order a "
        "negligible probability. Use one prior for all elements, or priors with increasing locations."
    )


def _integrate_ordered_region(distributions: list[Any], max_z: float, point_count: int) -> float:
    """Return the log probability that independent draws from the SciPy `distributions` increase, by the trapezoid rule.

    The grid has `point_count` quantiles in each half of each distribution, out to the normal score `max_z`.
    """
    from scipy.special import ndtr

    tail_probs = ndtr(np.linspace(-max_z, 0, point_count))
    with np.errstate(all="ignore"):
        grid = np.unique(
            [
                quantile(tail_probs)
                for distribution in distributions
                for quantile in (distribution.ppf, distribution.isf)
            ]
        )
        grid = grid[np.isfinite(grid)]
        # `ordered_cdf` is the CDF of the latest element, given that the elements so far are in increasing order.
        ordered_cdf, log_probability = np.ones(len(grid)), 0.0
        for distribution in distributions:
            cdf = distribution.cdf(grid)
            masses = np.where(cdf[1:] < 0.5, np.diff(cdf), -np.diff(distribution.sf(grid)))
            ordered_cdf = np.append(0, np.cumsum(masses * (ordered_cdf[1:] + ordered_cdf[:-1]) / 2))
            log_probability += float(np.log(ordered_cdf[-1]))
            ordered_cdf = ordered_cdf / ordered_cdf[-1]
    return log_probability
