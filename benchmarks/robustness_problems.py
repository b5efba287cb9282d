"""Random problems whose posteriors can mislead a sampler, each with a reference from SciPy's densities.

A generator takes a random number generator and returns a `SamplingProblem`. Scales are integrated on the log scale.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from quadrature import integrate_around_optima, integrate_on_grid
from scipy import signal, special, stats


@dataclass(frozen=True)
class SamplingProblem:
    """A model and its reference posterior, which is a set of weighted nodes."""

    arguments: tuple  # the positional arguments of frmstan.Model
    values: dict  # the values of the checked variables at the nodes, by variable name
    weights: np.ndarray
    # The variable names of each mixture component. Sorting by the first variable undoes any relabeling.
    components: tuple = ()


def t_logpdf(x, df, location, scale):
    constant = special.gammaln((df + 1) / 2) - special.gammaln(df / 2) - 0.5 * np.log(df * np.pi)
    return constant - np.log(scale) - (df + 1) / 2 * np.log1p(((x - location) / scale) ** 2 / df)


def normal_logpdf(x, location, scale):
    return -np.log(scale) - 0.5 * ((x - location) / scale) ** 2


def get_default_prior(y):
    """Return the location and scale of brms's default Student-t priors."""
    return round(np.median(y), 1), max(2.5, round(stats.median_abs_deviation(y, scale="normal"), 1))


def draw_unit(rng):
    """Return a random scale factor for the response."""
    return rng.choice([1, 1, 1e-3, 1e3])


def make_leverage_problem(rng):
    """Return a Student-t regression with a cluster of high-leverage outliers."""
    row_count, unit = rng.integers(30, 120), draw_unit(rng)
    outlier_count = round(row_count * rng.uniform(0.05, 0.35))
    x = np.r_[rng.normal(size=row_count - outlier_count), rng.normal(rng.uniform(3, 8), 0.2, outlier_count)]
    z = np.r_[x[:-outlier_count], np.full(outlier_count, rng.uniform(-6, 0))]
    z += rng.uniform(0.1, 0.7) * rng.normal(size=row_count)
    location, scale = np.divide(get_default_prior(unit * z), unit)

    def log_density(theta):
        intercept, slope, log_sigma, log_nu = theta.T[..., None]
        nu, sigma = 1 + np.exp(log_nu), np.exp(log_sigma)
        prior = t_logpdf(intercept, 3, location, scale) + t_logpdf(sigma, 3, 0, scale) + np.log(nu) - nu / 10
        return (prior + log_sigma + log_nu)[:, 0] + t_logpdf(z, nu, intercept + slope * (x - x.mean()), sigma).sum(
            axis=1
        )

    slopes = np.r_[1, rng.uniform(-1.5, 1.5, 7)]
    initial_points = [
        [slope * x.mean(), slope, -1 + index % 2, -1 + 3 * (index % 2)] for index, slope in enumerate(slopes)
    ]
    nodes, weights = integrate_around_optima(log_density, initial_points, rng)
    values = {"b_x": unit * nodes[:, 1], "sigma": unit * np.exp(nodes[:, 2])}
    return SamplingProblem(("y ~ x", {"x": x + rng.choice([0, 2000]), "y": unit * z}, "student"), values, weights)


def make_grouped_leverage_problem(rng):
    """Return a Student-t regression with high-leverage outliers and varying intercepts, which mask the slope."""
    group_count, row_count = rng.integers(3, 7), rng.integers(60, 110)
    group, x = np.arange(row_count) % group_count, rng.normal(size=row_count)
    outliers, effects = rng.random(row_count) < rng.uniform(0.08, 0.25), rng.normal(0, rng.uniform(1, 5), group_count)
    y = effects[group] + np.where(outliers, -4, x) + rng.uniform(0.1, 0.4) * rng.normal(size=row_count)
    x[outliers] = 6
    location, scale = get_default_prior(y)

    def log_density(theta):
        (intercept, slope, log_sigma, log_nu, log_sd), levels = theta[:, :5].T[..., None], theta[:, 5:]
        nu, sigma, sd = 1 + np.exp(log_nu), np.exp(log_sigma), np.exp(log_sd)
        prior = t_logpdf(intercept, 3, location, scale) + t_logpdf(sigma, 3, 0, scale) + t_logpdf(sd, 3, 0, scale)
        prior += np.log(nu) - nu / 10 + log_sigma + log_nu + log_sd
        likelihood = t_logpdf(y, nu, levels[:, group] + slope * (x - x.mean()), sigma).sum(axis=1)
        return likelihood + normal_logpdf(levels, intercept, sd).sum(axis=1) + prior[:, 0]

    initial_points = [np.r_[0, 1, -1.5, -2, 1, effects + x.mean()], np.r_[0, -0.5, 0.3, 3, 1, effects - 0.5]]
    nodes, weights = integrate_around_optima(log_density, initial_points, rng)
    values = {"b_x": nodes[:, 1], "sd_g__Intercept": np.exp(nodes[:, 4])}
    return SamplingProblem(("y ~ x + (1 | g)", {"x": x, "y": y, "g": group}, "student"), values, weights)


def make_student_clusters_problem(rng):
    """Return a Student-t location with a fixed scale, on two to four clusters of nearly equal size."""
    centers, sigma, nu = (
        np.cumsum(rng.uniform(8, 30, rng.integers(2, 5))),
        rng.choice([0.5, 1]),
        rng.choice([1.5, 2, 4]),
    )
    y = np.concatenate([rng.normal(center, 0.5, rng.integers(9, 12)) for center in centers])
    prior = get_default_prior(y)
    nodes, weights = integrate_on_grid(
        lambda mu: t_logpdf(y, nu, mu, sigma).sum(axis=1) + t_logpdf(mu[:, 0], 3, *prior), np.linspace(-20, 140, 40_000)
    )
    return SamplingProblem(
        (f"y ~ 1; sigma = {sigma}; nu = {nu}", {"y": y}, "student"), {"b_Intercept": nodes[:, 0]}, weights
    )


def _make_normal_prior_problem(rng, row_count, column_count, effect, noise, prior_sd):
    """Return a regression with normal priors. The reference integrates over the coefficients in closed form."""
    unit, design = draw_unit(rng), rng.normal(size=(row_count, column_count))
    y = unit * (design @ (effect * rng.choice([-1, 1], column_count)) + noise * rng.normal(size=row_count))
    eigenvalues, eigenvectors = np.linalg.eigh(design @ design.T)
    prior_sd, scale = prior_sd * unit, get_default_prior(y)[1]

    def log_density(log_sigma):
        variance = np.exp(2 * log_sigma) + prior_sd**2 * np.where(eigenvalues > 1e-9, eigenvalues, 0)
        prior = t_logpdf(np.exp(log_sigma), 3, 0, scale) + log_sigma
        return prior[:, 0] + normal_logpdf(eigenvectors.T @ y, 0, np.sqrt(variance)).sum(axis=1)

    nodes, weights = integrate_on_grid(log_density, np.log(unit) + np.linspace(-14, 8, 8000))
    data = pd.DataFrame(design).add_prefix("x").assign(y=y)
    arguments = ("y ~ 0 + .", data, "gaussian", f"prior(normal(0, {prior_sd:.10g}), class = b)")
    return SamplingProblem(arguments, {"sigma": np.exp(nodes[:, 0])}, weights)


def make_prior_conflict_problem(rng):
    """Return a regression whose normal prior is too narrow, so that the residual scale is either small or large."""
    column_count = rng.integers(3, 41)
    row_count = column_count + rng.integers(5, 20)
    effect = np.sqrt(1 + (row_count - column_count) / column_count * rng.uniform(4, 16)) + rng.uniform(0, 0.7)
    return _make_normal_prior_problem(rng, row_count, column_count, effect, rng.choice([0.03, 0.1, 0.3]), 1)


def make_wide_problem(rng):
    """Return a regression with more predictors than rows."""
    row_count, prior_sd = rng.integers(8, 30), rng.choice([0.2, 0.3, 0.5])
    column_count = row_count + rng.integers(0, 20)
    return _make_normal_prior_problem(rng, row_count, column_count, prior_sd, rng.uniform(1.5, 5), prior_sd)


def make_heavy_tailed_prior_problem(rng):
    """Return a slope whose narrow Student-t prior conflicts with the data, so that either can dominate."""
    row_count, df, prior_scale = rng.integers(15, 60), rng.choice([1, 3, 7]), rng.choice([0.01, 0.03, 0.1])
    x = rng.normal(size=row_count)
    slope = np.sqrt(2 * df * rng.uniform(2, 5) / row_count)
    y = slope * x + rng.normal(size=row_count)
    scale = get_default_prior(y)[1]

    def log_density(theta):  # the slope is prior_scale * sinh(u), which resolves the prior's mode
        u, log_sigma = theta.T
        b, sigma = prior_scale * np.sinh(u), np.exp(log_sigma)
        likelihood = -row_count * log_sigma - (y @ y - 2 * b * (x @ y) + b**2 * (x @ x)) / (2 * sigma**2)
        return (
            likelihood + t_logpdf(b, df, 0, prior_scale) + np.log(np.cosh(u)) + t_logpdf(sigma, 3, 0, scale) + log_sigma
        )

    nodes, weights = integrate_on_grid(log_density, np.linspace(-6, 8, 2500), np.linspace(-1.5, 2, 500))
    arguments = ("y ~ 0 + x", {"x": x, "y": y}, "gaussian", f"prior(student_t({df}, 0, {prior_scale}), class = b)")
    return SamplingProblem(
        arguments, {"b_x": prior_scale * np.sinh(nodes[:, 0]), "sigma": np.exp(nodes[:, 1])}, weights
    )


def _make_gaussian_mixture_problem(rng, component_count, cluster_count):
    unit, spacing = draw_unit(rng), rng.uniform(6, 12)
    sizes, sds = rng.integers(15, 60, cluster_count), rng.choice([0.3, 0.5, 1, 2], cluster_count)
    clusters = [rng.normal(spacing * index, sds[index], sizes[index]) for index in range(cluster_count)]
    z = np.concatenate(clusters)
    location, scale = np.divide(get_default_prior(unit * z), unit)

    def get_means(theta):  # from the first mean and the logs of successive differences
        return np.cumsum(np.column_stack([theta[:, 0], np.exp(theta[:, 1:component_count])]), axis=1)

    def log_density(theta):
        mu, (_, log_sigma, logits) = get_means(theta), np.split(theta, [component_count, 2 * component_count], axis=1)
        log_weights = special.log_softmax(np.pad(logits, [(0, 0), (1, 0)]), axis=1)
        prior = t_logpdf(mu, 3, location, scale) + t_logpdf(np.exp(log_sigma), 3, 0, scale) + log_sigma + log_weights
        components = normal_logpdf(z[:, None, None], mu, np.exp(log_sigma)) + log_weights
        likelihood = np.logaddexp.reduce(components, axis=2).sum(axis=0)
        return likelihood + prior.sum(axis=1) + theta[:, 1:component_count].sum(axis=1)

    initial_points = []
    for labels in np.ndindex(*[component_count] * cluster_count):
        if len(set(labels)) == component_count:
            component_values = [z[np.repeat(labels, sizes) == label] for label in range(component_count)]
            means, counts = (
                [rows.mean() for rows in component_values],
                np.array([len(rows) for rows in component_values]),
            )
            if np.diff(means).min() > -spacing / 2:  # a wide component can lie on either side of a narrow one
                log_differences, log_sds = (
                    np.log(np.maximum(np.diff(means), 0.3)),
                    np.log([rows.std() for rows in component_values]),
                )
                # Imposing the order moves some means. Each component keeps its own in one point, as a narrow one must.
                for first_mean in np.unique((means - np.r_[0, np.cumsum(np.exp(log_differences))]).round(6)):
                    initial_points.append(np.r_[first_mean, log_differences, log_sds, np.log(counts[1:] / counts[0])])
    nodes, weights = integrate_around_optima(log_density, initial_points, rng)
    values = {f"b_mu{k + 1}_Intercept": unit * means for k, means in enumerate(get_means(nodes).T)}
    values |= {f"sigma{k + 1}": unit * np.exp(nodes[:, component_count + k]) for k in range(component_count)}
    components = tuple((f"b_mu{k + 1}_Intercept", f"sigma{k + 1}") for k in range(component_count))
    arguments = ("y ~ 1", {"y": unit * z}, f"mixture(gaussian, nmix = {component_count})")
    return SamplingProblem(arguments, values, weights, components)


def make_two_component_problem(rng):
    """Return two normal components for three clusters."""
    return _make_gaussian_mixture_problem(rng, 2, 3)


def make_three_component_problem(rng):
    """Return three normal components for four clusters."""
    return _make_gaussian_mixture_problem(rng, 3, 4)


def make_regression_mixture_problem(rng):
    """Return two regression lines that cross near the mean of x, so that ordered intercepts barely identify them."""
    row_count, slopes = rng.integers(60, 150), np.array([rng.uniform(0.5, 2), rng.uniform(-2, -0.5)])
    x, component = rng.normal(0, 2, row_count), (rng.random(row_count) < rng.uniform(0.3, 0.7)).astype(int)
    y = rng.uniform(0, 0.3) * component + slopes[component] * x + 0.5 * rng.normal(size=row_count)
    location, scale = get_default_prior(y)

    def log_density(theta):
        intercepts, b, log_sigma, logit = np.split(theta, [2, 4, 6], axis=1)
        log_weights = special.log_expit(logit * [1, -1])
        prior = (
            t_logpdf(intercepts, 3, location, scale) + normal_logpdf(b, 0, 3) + t_logpdf(np.exp(log_sigma), 3, 0, scale)
        )
        mu = intercepts + b * (x - x.mean())[:, None, None]
        components = normal_logpdf(y[:, None, None], mu, np.exp(log_sigma)) + log_weights
        return np.logaddexp.reduce(components, axis=2).sum(axis=0) + (prior + log_sigma + log_weights).sum(axis=1)

    nodes, weights = integrate_around_optima(log_density, [np.r_[slopes * x.mean(), slopes, -0.7, -0.7, 0]], rng)
    order = np.argsort(nodes[:, :2], axis=1)  # the density is symmetric in the labels, so this imposes their order
    intercepts, b = (np.take_along_axis(nodes[:, start : start + 2], order, axis=1).T for start in (0, 2))
    components = ("Intercept_mu1", "b_mu1_x"), ("Intercept_mu2", "b_mu2_x")
    values = {name: (intercepts, b)[j][k] for k, names in enumerate(components) for j, name in enumerate(names)}
    prior = "prior(normal(0, 3), dpar = mu1) + prior(normal(0, 3), dpar = mu2)"
    return SamplingProblem(
        ("y ~ x", {"x": x, "y": y}, "mixture(gaussian, gaussian)", prior), values, weights, components
    )


def make_poisson_mixture_problem(rng):
    """Return two Poisson components for three clusters."""
    sqrt_rates = 2 + np.cumsum(rng.uniform(2.5, 3.5, 3))
    y = np.concatenate([rng.poisson(root**2, rng.integers(10, 16)) for root in sqrt_rates])
    prior = get_default_prior(np.log(y))

    def log_density(theta):
        eta, log_weights = theta[:, :2], special.log_expit(theta[:, 2:] * [1, -1])
        components = y[:, None, None] * eta - np.exp(eta) + log_weights
        likelihood = np.logaddexp.reduce(components, axis=2).sum(axis=0)
        return np.where(
            eta[:, 0] < eta[:, 1], likelihood + (t_logpdf(eta, 3, *prior) + log_weights).sum(axis=1), -np.inf
        )

    log_rates = np.log([sqrt_rates[0], sqrt_rates[:2].mean(), sqrt_rates[1:].mean(), sqrt_rates[2]]) * 2
    nodes, weights = integrate_around_optima(log_density, [[*log_rates[[0, 2]], -0.7], [*log_rates[[1, 3]], 0.7]], rng)
    return SamplingProblem(("y ~ 1", {"y": y}, "mixture(poisson, poisson)"), {"b_mu1_Intercept": nodes[:, 0]}, weights)


def make_unbalanced_groups_problem(rng):
    """Return varying intercepts on a few large groups that agree and a few singletons that do not."""
    unit, sizes = draw_unit(rng), np.r_[rng.integers(30, 120, rng.integers(2, 7)), np.ones(rng.integers(1, 4), int)]
    group = np.repeat(np.arange(len(sizes)), sizes)
    effects = np.where(sizes == 1, rng.uniform(3, 8) * rng.choice([-1, 1], len(sizes)), 0)
    y = unit * (effects[group] + rng.normal(size=len(group)))
    means, scale = np.bincount(group, y) / sizes, get_default_prior(y)[1]
    within = np.sum((y - means[group]) ** 2)

    def log_density(theta):  # the effects and the intercept, whose prior is normal, are integrated out
        sd, sigma = np.exp(theta.T)
        variances = sd[:, None] ** 2 + sigma[:, None] ** 2 / sizes
        precision = np.sum(1 / variances, axis=1) + (5 * unit) ** -2
        between = normal_logpdf(means, 0, np.sqrt(variances)).sum(axis=1)
        between += 0.5 * np.sum(means / variances, axis=1) ** 2 / precision - 0.5 * np.log(precision)
        prior = t_logpdf(sd, 3, 0, scale) + t_logpdf(sigma, 3, 0, scale) + theta.sum(axis=1)
        return between - (len(y) - len(sizes)) * theta[:, 1] - within / (2 * sigma**2) + prior

    nodes, weights = integrate_on_grid(log_density, *np.log(unit) + np.linspace([-11, -0.6], [7, 0.8], 700).T)
    arguments = ("y ~ (1 | g)", {"g": group, "y": y}, "gaussian", f"prior(normal(0, {5 * unit}), class = Intercept)")
    return SamplingProblem(arguments, {"sd_g__Intercept": np.exp(nodes[:, 0]), "sigma": np.exp(nodes[:, 1])}, weights)


def make_meta_analysis_problem(rng):
    """Return estimates with known standard errors. The precise ones agree, and a few imprecise ones are outliers."""
    unit, counts = draw_unit(rng), [rng.integers(3, 12), rng.integers(1, 5)]
    errors = unit * np.repeat([rng.choice([0.02, 0.1, 0.5]), 1], counts)
    y = errors * rng.normal(size=sum(counts)) + unit * np.repeat([0, rng.uniform(2, 8)], counts)
    location, scale = get_default_prior(y)

    def log_density(theta):  # the intercept is 0.01 * unit * sinh(u)
        mu, sd = 0.01 * unit * np.sinh(theta[:, :1]), np.exp(theta[:, 1:])
        prior = t_logpdf(mu, 3, location, scale) + t_logpdf(sd, 3, 0, scale) + np.log(np.cosh(theta[:, :1]) * sd)
        return prior[:, 0] + normal_logpdf(y, mu, np.hypot(sd, errors)).sum(axis=1)

    nodes, weights = integrate_on_grid(log_density, np.linspace(-9, 9, 700), np.log(unit) + np.linspace(-12, 6, 700))
    values = {"b_Intercept": 0.01 * unit * np.sinh(nodes[:, 0]), "sd_study__Intercept": np.exp(nodes[:, 1])}
    data = {"y": y, "error": errors, "study": np.arange(len(y))}
    return SamplingProblem(("y | se(error) ~ (1 | study)", data), values, weights)


def make_sinusoid_problem(rng):
    """Return a non-linear formula with an unknown frequency, whose likelihood has many local maxima."""
    time = np.sort(rng.uniform(0, rng.uniform(8, 25), rng.integers(20, 60)))
    y = rng.uniform(1, 2) * np.sin(rng.uniform(0.5, 3.5) * time) + 0.7 * rng.normal(size=len(time))

    def log_density(frequency):  # the amplitude is integrated out
        wave = np.sin(frequency * time)
        precision = np.sum(wave**2, axis=1) / 0.7**2 + 1 / 2**2
        return 0.5 * (wave @ y / 0.7**2) ** 2 / precision - 0.5 * np.log(precision)

    nodes, weights = integrate_on_grid(log_density, np.linspace(0.2, 4, 40_000))
    prior = "prior(normal(0, 2), nlpar = a) + prior(uniform(0.2, 4), nlpar = w, lb = 0.2, ub = 4)"
    formula = "bf(y ~ a * sin(w * time), a ~ 1, w ~ 1, sigma = 0.7, nl = TRUE)"
    return SamplingProblem(
        (formula, {"time": time, "y": y}, "gaussian", prior), {"b_w_Intercept": nodes[:, 0]}, weights
    )


def make_two_rates_problem(rng):
    """Return a pharmacokinetic curve whose two rates are exchangeable in the likelihood, with overlapping priors."""
    time, rates = (
        np.tile([0.25, 0.5, 1, 2, 4, 8, 12, 24], 3),
        np.array([rng.uniform(-0.3, 0.7), rng.uniform(-2.5, -1.5)]),
    )
    prior_means = rates.mean() + rng.uniform(0, 0.6) * np.array([1, -1])

    def compute_concentration(log_rates):
        return 10 * np.abs(np.exp(-np.exp(log_rates[:, 1:2]) * time) - np.exp(-np.exp(log_rates[:, :1]) * time))

    y = compute_concentration(rates[None])[0] + 0.4 * rng.normal(size=len(time))
    scale = get_default_prior(y)[1]

    def log_density(theta):
        sigma = np.exp(theta[:, 2:])
        prior = (
            normal_logpdf(theta[:, :2], prior_means, 1).sum(axis=1) + t_logpdf(sigma[:, 0], 3, 0, scale) + theta[:, 2]
        )
        return prior + normal_logpdf(y, compute_concentration(theta), sigma).sum(axis=1)

    nodes, weights = integrate_around_optima(log_density, [[*rates, -1], [*rates[::-1], -1]], rng)
    formula = "bf(y ~ 10 * abs(exp(-exp(ke) * time) - exp(-exp(ka) * time)), ka ~ 1, ke ~ 1, nl = TRUE)"
    prior = f"prior(normal({prior_means[0]}, 1), nlpar = ka) + prior(normal({prior_means[1]}, 1), nlpar = ke)"
    return SamplingProblem(
        (formula, {"time": time, "y": y}, "gaussian", prior), {"b_ka_Intercept": nodes[:, 0]}, weights
    )


def _make_factor_problem(rng, loading_formula, loading_prior, data, compute_loadings, true_value, integrate):
    """Return `y ~ exp(scale) * loading * eta` with a standard normal `eta` around a common mean for each person.

    `compute_loadings` maps values of the parameter `w` to a loading for each row of `data`, which all persons share.
    The product of `scale` and the effects makes a ridge on which an optimizer converges slowly. The reference
    integrates over the effects and their mean in closed form, and over `w` and `scale` with `integrate`.
    """
    person_count, item_count = rng.integers(105, 130), len(data)
    effects = rng.normal(rng.uniform(0, 0.5), 1, (person_count, 1))
    y = rng.uniform(0.6, 1.2) * effects * compute_loadings(np.array([[true_value]])) + rng.normal(
        size=(person_count, item_count)
    )
    mean = y.mean(axis=0)
    scatter = (y - mean).T @ (y - mean)

    def log_density(theta):  # the contrasts between persons are independent of their mean
        loadings = np.exp(theta[:, 1:]) * compute_loadings(theta[:, :1])
        squared_norm, mean_variance = np.sum(loadings**2, axis=1), 1 + person_count
        contrasts = np.vecdot(loadings @ scatter, loadings) / (1 + squared_norm)
        contrasts -= (person_count - 1) * np.log1p(squared_norm)
        common = person_count * mean_variance * (loadings @ mean) ** 2 / (1 + mean_variance * squared_norm)
        common -= np.log1p(mean_variance * squared_norm)
        return (contrasts + common) / 2 + normal_logpdf(theta[:, 1], 0, 1)

    nodes, weights = integrate(log_density)
    rows = pd.concat([data] * person_count).assign(y=y.ravel(), person=np.repeat(np.arange(person_count), item_count))
    formula = (
        f"bf(y ~ exp(scale) * {loading_formula} * eta, eta ~ 1 + (1 | person), scale ~ 1, w ~ 1, sigma = 1, nl = TRUE)"
    )
    prior = (
        f"{loading_prior} + prior(normal(0, 1), nlpar = scale) + prior(normal(0, 1), nlpar = eta)"
        " + prior(constant(1), class = sd, nlpar = eta)"
    )
    values = {"b_w_Intercept": nodes[:, 0], "b_scale_Intercept": nodes[:, 1]}
    return SamplingProblem((formula, rows.reset_index(drop=True), "gaussian", prior), values, weights)


def make_large_sinusoid_problem(rng):
    """Return over 100 persons' waves of a common frequency, whose true value has a small basin of attraction."""
    time = np.sort(rng.uniform(0, rng.uniform(8, 40), 7))

    def integrate(log_likelihood):
        grid = np.column_stack([np.linspace(0.2, 4, 4000), np.zeros(4000)])
        return integrate_around_optima(
            lambda theta: log_likelihood(theta) + stats.uniform.logpdf(theta[:, 0], 0.2, 3.8),
            grid[signal.argrelmax(log_likelihood(grid))],
            rng,
        )

    return _make_factor_problem(
        rng,
        "sin(w * time)",
        "prior(uniform(0.2, 4), nlpar = w, lb = 0.2, ub = 4)",
        pd.DataFrame({"time": time}),
        lambda frequency: np.sin(frequency * time),
        rng.uniform(0.5, 3.5),
        integrate,
    )


def make_large_reflection_problem(rng):
    """Return a factor model of over 100 persons, in which only a weak prior and a small offset identify the sign."""
    x, offset, prior_mean = rng.normal(size=4), rng.uniform(0, 0.02), rng.uniform(0, 1)

    def integrate(log_likelihood):
        return integrate_on_grid(
            lambda theta: log_likelihood(theta) + normal_logpdf(theta[:, 0], prior_mean, 1),
            np.linspace(-5, 5, 700),
            np.linspace(-3, 3, 400),
        )

    return _make_factor_problem(
        rng,
        f"(w * x + {offset})",
        f"prior(normal({prior_mean}, 1), nlpar = w)",
        pd.DataFrame({"x": x}),
        lambda slope: slope * x + offset,
        rng.choice([-1.5, 1.5]),
        integrate,
    )


def make_heteroscedastic_problem(rng):
    """Return high-leverage outliers that either the mean or a formula for sigma can explain."""
    row_count, outlier_count = rng.integers(30, 90), rng.integers(2, 7)
    x = np.r_[rng.normal(size=row_count), rng.normal(rng.uniform(5, 9), 0.1, outlier_count)]
    y = np.r_[x[:row_count] * rng.uniform(0.2, 1), np.full(outlier_count, rng.uniform(-8, -2))]
    y += 0.5 * rng.normal(size=len(x))
    prior, centered = get_default_prior(y), x - x.mean()

    def log_density(theta):
        intercept, slope, sigma_intercept, sigma_slope = theta.T[..., None]
        likelihood = normal_logpdf(y, intercept + slope * centered, np.exp(sigma_intercept + sigma_slope * centered))
        return likelihood.sum(axis=1) + (t_logpdf(intercept, 3, *prior) + t_logpdf(sigma_intercept, 3, 0, 2.5))[:, 0]

    initial_points = [[0, slope, 0, sigma_slope] for slope in (-0.7, 0.7) for sigma_slope in (-0.3, 0.4)]
    nodes, weights = integrate_around_optima(log_density, initial_points, rng)
    return SamplingProblem(
        ("y ~ x; sigma ~ x", {"x": x, "y": y}), {"b_x": nodes[:, 1], "b_sigma_x": nodes[:, 3]}, weights
    )


def make_response_time_problem(rng):
    """Return ex-Gaussian response times in seconds or milliseconds."""
    unit, row_count = rng.choice([1, 1000]), rng.integers(60, 300)
    z = rng.normal(0.45, 0.08, row_count) + rng.exponential(rng.uniform(0.1, 0.3), row_count)
    location, scale = np.divide(get_default_prior(unit * z), unit)

    def log_density(theta):
        mu, (sigma, beta) = theta[:, :1], np.exp(theta[:, 1:].T[..., None])
        prior = (
            t_logpdf(mu, 3, location, scale) + t_logpdf(sigma, 3, 0, scale) + np.log(sigma * beta) - 0.1 * unit * beta
        )
        return prior[:, 0] + stats.exponnorm.logpdf(z, beta / sigma, mu - beta, sigma).sum(axis=1)

    nodes, weights = integrate_around_optima(log_density, [[0.65, -2.5, -1.6], [0.65, -1.6, -4]], rng)
    values = {"b_Intercept": unit * nodes[:, 0], "beta": unit * np.exp(nodes[:, 2])}
    return SamplingProblem(
        ("y ~ 1", {"y": unit * z}, "exgaussian", "prior(gamma(1, 0.1), class = beta)"), values, weights
    )


def make_separation_problem(rng):
    """Return a logistic regression with complete separation, under a Student-t prior."""
    x = rng.normal(size=rng.integers(10, 60))
    y, df = (x > np.quantile(x, rng.uniform(0.2, 0.8))).astype(int), rng.choice([4, 7])

    def log_density(theta):  # both coefficients are sinh(u)
        intercept, slope = np.sinh(theta.T[..., None])
        prior = t_logpdf(intercept, 3, 0, 2.5) + t_logpdf(slope, df, 0, 2.5)
        likelihood = special.log_expit((2 * y - 1) * (intercept + slope * (x - x.mean()))).sum(axis=1)
        return likelihood + prior[:, 0] + np.log(np.cosh(theta)).sum(axis=1)

    nodes, weights = integrate_on_grid(log_density, np.linspace(-6, 6, 400), np.linspace(-1, 8, 300))
    arguments = ("y ~ x", {"x": x, "y": y}, "bernoulli", f"prior(student_t({df}, 0, 2.5), class = b)")
    return SamplingProblem(arguments, {"b_x": np.sinh(nodes[:, 1])}, weights)


PROBLEM_GENERATORS = {
    name.removeprefix("make_").removesuffix("_problem"): generator
    for name, generator in list(globals().items())
    if name.startswith("make_")
}
