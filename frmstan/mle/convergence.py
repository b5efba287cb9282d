"""Convergence diagnostics of a maximum likelihood fit, and the warning messages for them."""

from dataclasses import dataclass

import numpy as np

from frmstan.errors import format_names
from frmstan.mle.objective.objective import Objective
from frmstan.mle.objective.theta_map import ThetaMap
from frmstan.mle.optimize.local_maximum import LocalMaximum


@dataclass(frozen=True)
class MLConvergence:
    """The convergence diagnostics of a maximum likelihood fit."""

    converged: bool  # a finite maximum was reached; the fit may still be singular
    iterations: int
    max_gradient: float  # the largest absolute gradient with respect to `theta`
    remaining_gain: float  # the increase in log likelihood that another Newton step predicts
    positive_definite: bool  # of the Hessian, excluding the parameters in `singular`, `boundary` and `separation`
    singular: tuple[str, ...]  # random-effect terms whose covariance is on the boundary of the parameter space
    boundary: tuple[str, ...]  # other parameters on the boundary
    separation: tuple[str, ...]  # coefficients whose estimates are infinite
    problems: tuple[str, ...]  # one message per problem found


def diagnose_convergence(objective: Objective, theta_map: ThetaMap, maximum: LocalMaximum) -> MLConvergence:
    """Return the diagnostics of `maximum` of `objective`, with parameters labeled and ordered as in `theta_map`."""
    order, labels = theta_map.order, np.array(theta_map.labels, dtype=object)
    is_distant = np.abs(maximum.point.x - maximum.initial_point) > 7
    is_on_boundary = maximum.is_unidentified & (is_distant | (np.abs(maximum.negative_hessian.diagonal()) < 0.01))
    singular_terms = [
        term for term in objective.random_effect_terms if is_on_boundary[term.covariance_factor.columns].any()
    ]
    singular = tuple(dict.fromkeys(term.label for term in singular_terms))
    for term in singular_terms:
        is_on_boundary[term.covariance_factor.columns] = maximum.is_unidentified[term.covariance_factor.columns]
    boundary = tuple(labels[(is_on_boundary & ~objective.is_covariance_parameter | maximum.is_at_bound)[order]])
    column_norms = np.sqrt(objective.squared_column_norms[order])
    separation_magnitudes = np.abs(theta_map.matrix @ maximum.separation_direction) * column_norms
    is_separated = separation_magnitudes > 1e-4 * separation_magnitudes.max()
    is_unidentified = (maximum.is_indefinite | (maximum.is_unidentified & ~is_on_boundary))[order]
    is_maximum = maximum.is_stationary and not maximum.is_degenerate and not maximum.ascent_directions.size

    jacobian = theta_map.compute_jacobian(maximum.point.x)
    free_gradient = np.nan_to_num(maximum.point.gradient) * ~maximum.is_at_bound
    theta_gradient = np.linalg.lstsq(np.nan_to_num(jacobian.T), free_gradient)[0]
    problems = []
    is_maximum &= not maximum.is_laplace_failure
    if maximum.is_degenerate:
        problems.append(
            "The optimizer did not converge to a regular maximum: the likelihood is unbounded or degenerate, for "
            "example because a scale parameter tends to 0 for rows that are fitted exactly. Do not use these "
            "estimates. Simplify the model, set a lower bound on that parameter with set_prior(lb=), or use sample()."
        )
    elif maximum.is_laplace_failure:
        problems.append(
            "The optimizer did not converge: the random effects have no well-defined conditional mode, so the Laplace "
            "approximation is invalid. Do not use these estimates. Use sample(), or a family with lighter tails."
        )
    elif maximum.is_stationary and not is_maximum:
        problems.append(
            "The optimizer did not converge: it stopped at a saddle point of the likelihood. Do not use these "
            "estimates. Simplify the model, or use sample()."
        )
    elif not is_maximum:
        problems.append(
            f"The optimizer did not converge: after {maximum.iteration_count} iterations the log likelihood could "
            f"still increase by about {maximum.remaining_gain:.2g}. Do not use these estimates. Simplify the model, "
            "use the family's default links, or use sample()."
        )
    if is_separated.any():
        problems.append(
            f"Separation: the maximum likelihood estimate of {format_names(labels[is_separated])} is infinite, and has "
            "no standard error. Pass a proper prior for these coefficients to mle(prior=...), or use sample() with one."
        )
    if singular:
        problems.append(
            f"Singular fit: the covariance of {' and '.join(singular)} is on the boundary of the parameter space, for "
            "example with an sd of 0 or a correlation of 1 or -1. Those parameters have no standard errors. Simplify "
            "the term, center its predictors, or use sample()."
        )
    if boundary_labels := labels[(is_on_boundary & ~objective.is_covariance_parameter)[order]].tolist():
        problems.append(
            f"The maximum is on the boundary of the range of {format_names(boundary_labels)}, so there is no standard "
            "error. A simpler family or term fits these data equally well."
        )
    if active_bound_labels := labels[maximum.is_at_bound[order]].tolist():
        problems.append(
            f"The maximum is on the bound (lb or ub) that the priors set for {format_names(active_bound_labels)}, so "
            "there is no standard error. The other standard errors are conditional on the bound. "
            'Use confint(method="profile") for intervals.'
        )
    if is_unidentified.any():
        problems.append(
            f"The Hessian is not positive definite: the data do not identify {format_names(labels[is_unidentified])}, "
            "so standard errors are missing. Remove a redundant term, or add a prior with mle(prior=...)."
        )
    return MLConvergence(
        bool(is_maximum and not is_separated.any()),
        maximum.iteration_count,
        float(np.abs(theta_gradient).max()),
        maximum.remaining_gain,
        not is_unidentified.any(),
        singular,
        boundary,
        tuple(labels[is_separated]),
        tuple(problems),
    )
