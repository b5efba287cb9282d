"""Random problems whose likelihoods have several maxima or badly scaled variables, for robustness_mle.py."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import mle_references as references
import numpy as np
from scipy import optimize, special, stats

import frmstan as fs


@dataclass(frozen=True)
class MLEProblem:
    """A model and the functions that compute its reference log likelihood.

    `maximize` returns the maximum; without it, glmmTMB runs `glmmtmb_job`. `evaluate` returns the log likelihood at
    given estimates.
    """

    formula: str
    data: dict
    family: str = "gaussian"
    maximize: Callable | None = None
    evaluate: Callable | None = None
    prior: object = None
    glmmtmb_job: dict | None = None


def draw_units(rng):
    """Return a scale and an origin for a response."""
    scale = rng.choice([1e-3, 1, 1e3, 1e6])
    return scale, scale * rng.choice([0, 0, 50, 2000])


def draw_groups(rng, max_count=12):
    """Return group indices, with sizes that differ by orders of magnitude."""
    group_count = rng.integers(4, max_count)
    sizes = np.r_[rng.integers(15, 60, 2), rng.choice([1, 1, 2, 3, 6], group_count - 2)]
    return np.repeat(np.arange(group_count), sizes)


def add_intercept(*columns):
    return np.column_stack([np.ones(len(columns[0])), *columns])


def build_mixed_problem(formula, y, columns, fixed, terms, rng):
    """Return a Gaussian mixed model in random units. Its reference is computed in the original ones."""
    scale, origin = draw_units(rng)
    return MLEProblem(
        formula,
        {"y": origin + scale * y, **columns},
        maximize=lambda: references.maximize_mixed_model(y, fixed, terms, rng) - len(y) * np.log(scale),
        evaluate=partial(references.evaluate_mixed_model, origin + scale * y, fixed, terms),
    )


def draw_unbalanced_intercepts(rng):
    """Return varying intercepts on groups of very different sizes."""
    g = draw_groups(rng)
    x, effects = rng.normal(size=len(g)), rng.normal(0, rng.choice([0.5, 2, 4]), g.max() + 1)
    effects[:2] *= rng.choice([0, 0.05, 1])
    y = x + effects[g] + rng.normal(size=len(g))
    return build_mixed_problem(
        "y ~ x + (1 | g)", y, {"x": x, "g": g}, add_intercept(x), [(g, np.ones((len(g), 1)))], rng
    )


def draw_confounded_intercepts(rng):
    """Return a problem whose slopes within and between the groups disagree."""
    g = np.repeat(np.arange(group_count := rng.integers(8, 50)), rng.integers(2, 8))
    between, within = rng.normal(size=group_count)[g], rng.normal(0, rng.uniform(0.1, 0.5), len(g))
    y = between - rng.uniform(1, 6) * within + rng.normal(0, 0.5, group_count)[g] + rng.normal(0, 0.5, len(g))
    x = between + within
    return build_mixed_problem(
        "y ~ x + (1 | g)", y, {"x": x, "g": g}, add_intercept(x), [(g, np.ones((len(g), 1)))], rng
    )


def draw_meta_analysis(rng):
    """Return a random-effects meta-analysis with a few very precise studies."""
    errors = np.r_[rng.uniform(0.02, 0.1, rng.integers(1, 4)), rng.uniform(0.3, 1.5, rng.integers(3, 12))]
    y = errors * rng.normal(size=len(errors)) * rng.choice([1, 2, 3]) + (errors > 0.2) * rng.normal()
    study_count, (scale, origin) = len(y), draw_units(rng)
    profile = references.build_profile_loglik(y / errors, 1 / errors[:, None], np.diag(1 / errors), has_sigma=False)

    def maximize():
        maximum = references.maximize_on_grid(lambda sd: profile(sd * np.eye(study_count)), np.geomspace(1e-5, 30, 150))
        return maximum - np.log(np.sqrt(2 * np.pi) * errors * scale).sum()

    data = {"y": origin + scale * y, "error": scale * errors, "g": np.arange(study_count)}
    return MLEProblem("y | se(error) ~ 1 + (1 | g)", data, maximize=maximize)


def draw_calendar_slopes(rng, operator="|"):
    """Return varying slopes on an uncentered calendar time. `operator` is "|" or "||"."""
    group_count, time_count = rng.integers(6, 22), rng.integers(4, 10)
    g = np.repeat(np.arange(group_count), time_count)
    time = np.tile(np.arange(time_count) - time_count // 2, group_count)
    y = rng.normal(size=group_count)[g] + rng.normal(0.2, rng.choice([0.03, 0.2, 0.5]), group_count)[g] * time
    y += rng.normal(0, rng.choice([0.2, 1]), len(g))
    year = (time + rng.choice([20, 2015])) * rng.choice([1, 1, 365.25])
    design = add_intercept(year)
    terms = [(g, design)] if operator == "|" else [(g, design[:, :1]), (g, design[:, 1:])]
    return build_mixed_problem(f"y ~ year + (year {operator} g)", y, {"year": year, "g": g}, design, terms, rng)


def draw_unbalanced_slopes(rng):
    """Return correlated varying slopes on groups of very different sizes."""
    g, column_count = draw_groups(rng), rng.choice([1, 1, 2])
    design = add_intercept(*rng.normal(size=(column_count, len(g))))
    effects = rng.normal(size=(g.max() + 1, column_count + 1)) * rng.choice([0, 0.3, 2], column_count + 1)
    effects[:2] *= rng.choice([0.1, 1])
    y = ((1 + effects[g]) * design).sum(axis=1) + rng.normal(size=len(g))
    design[:, 1] += rng.choice([0, 2000])
    columns = dict(zip("xz", design.T[1:], strict=False))
    rhs = " + ".join(columns)
    return build_mixed_problem(f"y ~ {rhs} + ({rhs} | g)", y, columns | {"g": g}, design, [(g, design)], rng)


def draw_two_grouping_factors(rng):
    """Return varying intercepts on two nested or crossed grouping factors."""
    g = draw_groups(rng)
    h = g // rng.integers(2, 4) if rng.random() < 0.5 else rng.integers(rng.integers(3, 8), size=len(g))
    x, ones = rng.normal(size=len(g)), np.ones((len(g), 1))
    effects = rng.normal(0, rng.choice([0, 1, 3]), g.max() + 1) * np.where(np.arange(g.max() + 1) < 2, 0.1, 1)
    y = x + effects[g] + rng.normal(0, rng.choice([0, 0.5, 2]), h.max() + 1)[h] + rng.normal(size=len(g))
    columns = {"x": x, "g": g, "h": h}
    return build_mixed_problem("y ~ x + (1 | g) + (1 | h)", y, columns, add_intercept(x), [(g, ones), (h, ones)], rng)


def draw_smooth(rng):
    """Return a penalized spline for a noisy sinusoid."""
    x = np.sort(rng.uniform(size=rng.integers(40, 200)))
    y = rng.uniform(0.2, 1.5) * np.sin(rng.uniform(3, 24) * x) + rng.normal(size=len(x))
    scale, origin = draw_units(rng)
    data = {"y": origin + scale * y, "x": rng.choice([1e-3, 30, 1e6]) * (x + rng.choice([0, 70]))}

    def maximize():
        # The basis defines the model, so it comes from frmstan. The tests compare it with mgcv's.
        terms = fs.Model("y ~ s(x)", data).ir.predictors[0].terms
        (basis,) = [term.basis.value for term in terms if hasattr(term, "basis")]
        profile = references.build_profile_loglik(y, add_intercept(x), basis / basis.std())
        grid = np.geomspace(1e-5, 300, 150)
        maximum = references.maximize_on_grid(lambda sd: profile(sd * np.eye(basis.shape[1])), grid)
        return maximum - len(y) * np.log(scale)

    return MLEProblem("y ~ s(x)", data, maximize=maximize)


def draw_glmm(rng):
    """Return a Poisson or binomial mixed model with unbalanced groups."""
    g = draw_groups(rng, 16)
    x, h = rng.normal(size=len(g)), rng.integers(5, size=len(g))
    effects = rng.normal(size=(g.max() + 1, 2)) * [rng.choice([0.3, 1, 2]), rng.choice([0, 0.5])]
    effects[:2] *= rng.choice([0.05, 1])
    eta = 0.3 * x + effects[g, 0] + effects[g, 1] * x + rng.normal(0, 0.2, 5)[h]
    rhs = "x + " + rng.choice(["(1 | g)", "(x | g)", "(x || g)", "(1 | g) + (1 | h)"])
    if (family := rng.choice(["poisson", "binomial"])) == "poisson":
        y, response, r_response = rng.poisson(np.exp(1 + eta)), "y", "y"
    else:
        y, response, r_response = rng.binomial(8, special.expit(eta)), "y | trials(8)", "cbind(y, 8 - y)"
    data = {"y": y, "x": x, "g": g, "h": h}
    return MLEProblem(
        f"{response} ~ {rhs}", data, str(family), glmmtmb_job={"formula": f"{r_response} ~ {rhs}", "family": family}
    )


def draw_covariance_structure(rng):
    """Return group effects with a structured covariance matrix."""
    group_count, time_count = rng.integers(6, 20), rng.integers(4, 7)
    g, time = np.repeat(np.arange(group_count), time_count * 2), np.tile(np.arange(time_count), group_count * 2)
    covariance = rng.uniform(-0.8, 0.9) ** np.abs(np.subtract.outer(range(time_count), range(time_count)))
    effects = rng.choice([0.3, 1]) * rng.multivariate_normal(np.zeros(time_count), covariance, group_count)
    y = effects[g, time] + rng.normal(size=len(g))
    formula = f"y ~ 1 + {rng.choice(['ar1', 'homcs', 'homdiag', 'diag'])}(0 + time | g)"
    data = {"y": y, "g": g, "time": np.array(list("abcdef"))[time]}
    return MLEProblem(
        formula, data, glmmtmb_job={"formula": formula.replace("time", "factor(time)"), "family": "gaussian"}
    )


def draw_leverage_outliers(rng):
    """Return a Student-t regression with a cluster of high-leverage outliers."""
    row_count, column_count = rng.integers(40, 150), rng.integers(1, 4)
    x, is_outlier = rng.normal(size=(row_count, column_count)), rng.random(row_count) < rng.uniform(0.05, 0.35)
    y = x.sum(axis=1)
    x[is_outlier] = rng.uniform(3, 10) + rng.normal(0, 0.3, (is_outlier.sum(), column_count))
    y = np.where(is_outlier, rng.uniform(-8, 2), y) + rng.normal(0, rng.choice([0.05, 0.2, 0.6]), row_count)
    design, (scale, origin) = add_intercept(*x.T), draw_units(rng)
    columns = {f"x{k}": x[:, k] + rng.choice([0, 2000]) for k in range(column_count)}

    def compute_loglik(parameters):
        *coefficients, log_sigma, log_nu_minus_1 = parameters
        residuals = y - design @ coefficients
        return references.compute_student_loglik(residuals, np.exp(log_sigma), 1 + np.exp(log_nu_minus_1))

    def maximize():
        subsets = [
            ~is_outlier,
            np.arange(row_count),
            *(rng.choice(row_count, column_count + 2, replace=False) for _ in range(8)),
        ]
        coefficient_sets = [np.linalg.lstsq(design[rows], y[rows])[0] for rows in subsets]
        starts = [
            [*coefficients, np.log(np.median(np.abs(y - design @ coefficients))), 0]
            for coefficients in coefficient_sets
        ] + [[*coefficient_sets[1], 0, 6]]
        bounds = [(None, None)] * (column_count + 2) + [(-15, 15)]
        return references.maximize_from_starts(compute_loglik, starts, bounds) - row_count * np.log(scale)

    def evaluate(estimates):
        residuals = origin + scale * y - add_intercept(*columns.values()) @ estimates.filter(regex="^b_")
        return references.compute_student_loglik(residuals, estimates["sigma"], estimates["nu"])

    return MLEProblem("y ~ " + " + ".join(columns), {"y": origin + scale * y, **columns}, "student", maximize, evaluate)


def draw_normal_mixture(rng):
    """Return a mixture of two or three normal distributions or regressions."""
    row_count, component_count, has_slope = rng.integers(100, 300), rng.choice([2, 2, 3]), rng.random() < 0.4
    labels = rng.choice(
        component_count, row_count, p=rng.dirichlet(np.full(component_count, 3)) * 0.7 + 0.3 / component_count
    )
    x, (means, slopes) = rng.normal(size=row_count), rng.normal(0, [[4], [2 if has_slope else 0]], (2, component_count))
    y = rng.normal(means[labels] + slopes[labels] * x, rng.uniform(0.4, 2, component_count)[labels])
    design, (scale, origin) = add_intercept(x)[:, : 2 if has_slope else 1], draw_units(rng)

    def evaluate(estimates):
        sds, proportions = estimates.filter(regex="^sigma").to_numpy(), estimates.filter(regex="^theta").to_numpy()
        mu = np.transpose([design @ estimates.filter(like=f"b_mu{k + 1}_") for k in range(component_count)])
        is_collapsed = ((proportions * row_count < 8) & (sds < 0.05 * sds.max())).any()
        if is_collapsed:
            return np.nan
        return np.log(stats.norm.pdf(origin + scale * y[:, None], mu, sds) @ proportions).sum()

    return MLEProblem(
        "y ~ x" if has_slope else "y ~ 1",
        {"y": origin + scale * y, "x": x},
        f"mixture({', '.join(['gaussian'] * component_count)})",
        lambda: references.maximize_normal_mixture(y, design, component_count, rng) - row_count * np.log(scale),
        evaluate,
    )


def draw_skewed(rng):
    """Return a regression with a skewed family."""
    family = str(rng.choice(["exgaussian", "skew_normal", "gen_extreme_value"]))
    x = rng.normal(size=rng.integers(60, 200))
    noise = {
        "exgaussian": stats.exponnorm(rng.uniform(0.7, 3)),
        "skew_normal": stats.skewnorm(rng.uniform(-4, 4)),
        "gen_extreme_value": stats.genextreme(rng.uniform(-0.4, 0.3)),
    }[family].rvs(len(x), random_state=rng)
    y, year, (scale, origin) = rng.choice([0.3, 5]) * x + noise, x + rng.choice([0, 2000]), draw_units(rng)

    def compute_loglik(parameters):
        intercept, slope, log_sigma, unconstrained_shape = parameters
        shape = np.exp(unconstrained_shape) if family == "exgaussian" else unconstrained_shape
        return references.compute_skewed_loglik(family, y - intercept - slope * x, np.exp(log_sigma), shape)

    def maximize():
        shapes = {"exgaussian": (-1, 0, 1), "skew_normal": (-5, -1, 1, 5)}.get(family, (-0.05, 0.05))
        starts = [[*np.polyfit(x, y, 1)[::-1], np.log(noise.std()), shape] for shape in shapes]
        bounds = [(None, None)] * 2 + [(-5, 5), (-5, 5) if family == "exgaussian" else (None, None)]
        return references.maximize_from_starts(compute_loglik, starts, bounds) - len(y) * np.log(scale)

    def evaluate(estimates):
        residuals = origin + scale * y - estimates["b_Intercept"] - estimates["b_year"] * year
        return references.compute_skewed_loglik(family, residuals, *estimates.iloc[2:])

    return MLEProblem("y ~ year", {"y": origin + scale * y, "year": year}, family, maximize, evaluate)


NONLINEAR_FUNCTIONS = {  # the function, typical parameters for x in (0, 10), and whether x may be shifted
    "a * exp(-b * x)": (lambda x, a, b: a * np.exp(-b * x), (10, 0.4), False),
    "a * x / (b + x)": (lambda x, a, b: a * x / (b + x), (10, 2), False),
    "a + b * exp(-c * x)": (lambda x, a, b, c: a + b * np.exp(-c * x), (3, 8, 0.6), False),
    "a / (1 + exp((b - x) / c))": (lambda x, a, b, c: a * special.expit((x - b) / c), (10, 5, 1), True),
    "a * exp(-((x - b) / c)^2) + d": (
        lambda x, a, b, c, d: a * np.exp(-(((x - b) / c) ** 2)) + d,
        (8, 5, 1.5, 2),
        True,
    ),
    "a * (1 - exp(-(x / b)^c))": (lambda x, a, b, c: a * -np.expm1(-((x / b) ** c)), (10, 4, 1.5), False),
}


def draw_nonlinear_regression(rng):
    """Return a non-linear regression with one of `NONLINEAR_FUNCTIONS`."""
    expression = str(rng.choice(list(NONLINEAR_FUNCTIONS)))
    function, typical_values, is_shiftable = NONLINEAR_FUNCTIONS[expression]
    x = rng.uniform(0.1, 10, rng.integers(30, 120))
    true_values = typical_values * rng.uniform(0.7, 1.3, len(typical_values))
    y, (scale, _) = function(x, *true_values) + rng.normal(0, 0.5, len(x)), draw_units(rng)

    def maximize():
        sum_of_squares = 2 * optimize.least_squares(lambda parameters: y - function(x, *parameters), true_values).cost
        return -len(y) / 2 * np.log(2 * np.pi * np.e * scale**2 * sum_of_squares / len(y))

    data = {"y": scale * y, "x": rng.choice([1e-3, 1, 1e3]) * (x + is_shiftable * rng.choice([0, 2000]))}
    return MLEProblem(
        f"y ~ {expression}; {' + '.join('abcd'[: len(true_values)])} ~ 1; nl = TRUE", data, maximize=maximize
    )


def draw_bounded_regression(rng):
    """Return a regression with bounds on its coefficients."""
    row_count, column_count, (scale, _) = rng.integers(30, 100), rng.integers(2, 12), draw_units(rng)
    x = rng.normal(size=(row_count, column_count)) + rng.choice([0, 3]) * rng.normal(size=(row_count, 1))
    y = x @ rng.normal(size=column_count) + rng.normal(size=row_count)
    bounds = np.array([rng.choice([0, -0.5]), rng.choice([0.7, np.inf])])

    def maximize():
        sum_of_squares = 2 * optimize.lsq_linear(x - x.mean(axis=0), y - y.mean(), bounds, tol=1e-13).cost
        return -row_count / 2 * np.log(2 * np.pi * np.e * scale**2 * sum_of_squares / row_count)

    columns = {f"x{k}": x[:, k] for k in range(column_count)}
    prior = fs.set_prior("", lb=scale * bounds[0], ub=scale * bounds[1])
    return MLEProblem("y ~ " + " + ".join(columns), {"y": scale * y, **columns}, maximize=maximize, prior=prior)


def draw_zero_inflated(rng):
    """Return a zero-inflated negative binomial regression, which may have no excess zeros."""
    x = rng.normal(size=rng.integers(80, 300))
    shape, mean = rng.choice([0.7, 3, 20]), np.exp(rng.uniform(0, 3) + 0.5 * x)
    y = rng.negative_binomial(shape, shape / (shape + mean)) * (rng.random(len(x)) > rng.choice([0, 0.1, 0.4]))
    year = x + rng.choice([0, 2000])

    def compute_loglik(means, size, zi):
        log_mass = -special.betaln(size, y + 1) - np.log(size + y) - size * np.log1p(means / size)
        log_mass += np.log1p(-zi) - y * np.log1p(size / means)
        return np.where(y == 0, np.logaddexp(np.log(zi), log_mass), log_mass).sum()

    def maximize():
        starts = [[np.log(y.mean()), 0, log_size, logit] for log_size in (-1, 3) for logit in (-4, 0)]
        return references.maximize_from_starts(
            lambda parameters: compute_loglik(
                np.exp(parameters[0] + parameters[1] * x), np.exp(parameters[2]), special.expit(parameters[3])
            ),
            starts,
            [(-14, 14)] * 4,
        )

    def evaluate(estimates):
        return compute_loglik(
            np.exp(estimates["b_Intercept"] + estimates["b_year"] * year), *estimates[["shape", "zi"]]
        )

    return MLEProblem("y ~ year", {"y": y, "year": year}, "zero_inflated_negbinomial", maximize, evaluate)


PROBLEM_GENERATORS = {
    "unbalanced intercepts": draw_unbalanced_intercepts,
    "confounded intercepts": draw_confounded_intercepts,
    "meta-analysis": draw_meta_analysis,
    "(year | g)": draw_calendar_slopes,
    "(year || g)": partial(draw_calendar_slopes, operator="||"),
    "unbalanced slopes": draw_unbalanced_slopes,
    "two groupings": draw_two_grouping_factors,
    "smooth": draw_smooth,
    "GLMM": draw_glmm,
    "covariance structure": draw_covariance_structure,
    "leverage outliers": draw_leverage_outliers,
    "normal mixture": draw_normal_mixture,
    "skewed family": draw_skewed,
    "non-linear curve": draw_nonlinear_regression,
    "bounded regression": draw_bounded_regression,
    "zero inflation": draw_zero_inflated,
}
