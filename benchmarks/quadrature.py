"""Reference posteriors by numerical integration, independent of frmstan. Each is a set of weighted nodes."""

import numpy as np
from scipy import optimize, special, stats

_NODE_COUNT = 2**15
_MIN_EFFECTIVE_NODES = 1500


class InaccurateReferenceError(Exception):
    """The integration rule does not resolve this posterior."""


def normalize_weights(log_weights):
    """Return weights that sum to 1 from `log_weights`, in which NaN counts as zero weight."""
    log_weights = np.nan_to_num(log_weights, nan=-np.inf, neginf=-np.inf)
    return np.exp(log_weights - special.logsumexp(log_weights))


def integrate_on_grid(log_density, *axes):
    """Return the nodes of the tensor grid of evenly spaced `axes`, and their weights under `log_density`."""
    nodes = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(axes))
    with np.errstate(all="ignore"):
        weights = normalize_weights(np.concatenate([log_density(chunk) for chunk in np.array_split(nodes, 40)]))
    marginals = weights.reshape([len(axis) for axis in axes])
    if any(
        np.moveaxis(marginals, axis, 0).reshape(len(axes[axis]), -1).sum(axis=1).max() > 0.04
        for axis in range(len(axes))
    ):
        raise InaccurateReferenceError
    return nodes, weights


def integrate_around_optima(log_density, initial_points, rng):
    """Return Sobol nodes from a mixture of Student-t densities at the local maxima, and their importance weights."""
    with np.errstate(all="ignore"):
        components = _find_optima(log_density, initial_points)
        proportions = np.full(len(components), 1 / len(components))
        for node_count in (_NODE_COUNT // 4, _NODE_COUNT // 4, _NODE_COUNT):
            counts = np.maximum((proportions * node_count).astype(int), 64)
            nodes = np.vstack([_draw_sobol(*pair, rng) for pair in zip(components, counts, strict=True)])
            log_proposals = np.column_stack([np.atleast_1d(component.logpdf(nodes)) for component in components])
            log_proposals += np.log(counts)
            log_proposal = special.logsumexp(log_proposals, axis=1)
            log_densities = np.concatenate([log_density(chunk) for chunk in np.array_split(nodes, 16)])
            weights = normalize_weights(log_densities - log_proposal)
            responsibilities = weights[:, None] * np.exp(log_proposals - log_proposal[:, None])
            proportions = 0.9 * responsibilities.sum(axis=0) + 0.1 / len(components)
            components = [
                _refit_component(component, nodes, component_weights)
                for component, component_weights in zip(components, responsibilities.T, strict=True)
            ]
    if not 1 / np.sum(weights**2) > _MIN_EFFECTIVE_NODES:
        raise InaccurateReferenceError
    return nodes, weights


def compute_cdf_distance(draws, values, weights):
    """Return the Kolmogorov-Smirnov distance between `draws` and the distribution of `values` under `weights`."""
    values, inverse = np.unique(values, return_inverse=True)
    weights = np.bincount(inverse, weights)
    cdf = np.cumsum(weights) - weights / 2
    return float(np.abs(np.searchsorted(np.sort(draws), values) / len(draws) - cdf).max())


def _find_optima(log_density, initial_points):
    """Return a Student-t density at each distinct local maximum whose Laplace mass is not negligible."""

    def compute_objective(point):
        steps = 1e-6 * np.eye(len(point))
        values = -log_density(np.vstack([point, point + steps, point - steps]))
        gradient = np.subtract(*values[1:].reshape(2, -1)) / 2e-6
        return (values[0], gradient) if np.isfinite(values).all() else (1e300, np.zeros(len(point)))

    optima = []
    for initial_point in initial_points:
        result = optimize.minimize(compute_objective, initial_point, jac=True, options={"gtol": 1e-2, "maxiter": 150})
        if result.fun > 1e299 or any(np.abs(result.x - point).max() < 0.05 for point, _, _ in optima):
            continue
        steps = 1e-4 * np.eye(len(result.x))
        hessian = np.array(
            [compute_objective(result.x + step)[1] - compute_objective(result.x - step)[1] for step in steps]
        )
        curvatures, directions = np.linalg.eigh((hessian + hessian.T) / 4e-4)
        curvatures = np.clip(np.abs(curvatures), 1e-2, 1e8)
        optima.append((result.x, (directions / curvatures) @ directions.T, -result.fun - np.log(curvatures).sum() / 2))
    threshold = max(log_mass for _, _, log_mass in optima) - 20
    return [_make_student_t(point, 1.5 * covariance) for point, covariance, log_mass in optima if log_mass > threshold]


def _make_student_t(location, shape):
    return stats.multivariate_t(location, shape, df=4, allow_singular=True)


def _draw_sobol(component, count, rng):
    """Return `count` quasi-random points from the multivariate Student-t distribution `component`."""
    uniform = stats.qmc.Sobol(component.dim + 1, seed=rng).random_base2(int(np.ceil(np.log2(count))))[:count]
    normal = special.ndtri(uniform[:, 1:]) @ np.linalg.cholesky(component.shape).T
    return component.loc + normal / np.sqrt(special.chdtri(component.df, uniform[:, :1]) / component.df)


def _refit_component(component, nodes, weights):
    """Move `component` to the weighted mean and covariance of `nodes`, if enough of them carry weight."""
    if not weights.sum() ** 2 / np.sum(weights**2) > 10 * component.dim:
        return component
    covariance = np.atleast_2d(np.cov(nodes.T, aweights=weights))
    return _make_student_t(np.average(nodes, axis=0, weights=weights), 0.8 * covariance + 0.2 * component.shape)
