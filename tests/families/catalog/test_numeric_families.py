"""Each family with a scalar numeric response, through the public interface, against its entry in examples.py."""

import numpy as np
import pytest
from families.examples import (
    ETA,
    NUMERIC_EXAMPLES,
    build_posterior,
    build_support_grid,
    compute_typical_values,
    format_family,
    format_lhs,
    make_constant_posterior,
    make_response_table,
)
from families.stan_density import assert_stan_density_matches
from scipy import special, stats
from support.densities import compute_stan_log_density

import frmstan as fs
from frmstan.families.registry import find_family

FAMILIES_WITH_CDF = [name for name in NUMERIC_EXAMPLES if "cens" in find_family(name).optional_additions]
DRAW_COUNT = 6000


def build_example_posterior(name, *additions, y=None, draws=1, **columns):
    y = compute_typical_values(name) if y is None else y
    model = fs.Model(f"{format_lhs(name, *additions)} ~ 1", make_response_table(y, **columns), name)
    return make_constant_posterior(model, {"b_Intercept": ETA, **NUMERIC_EXAMPLES[name].dpars}, draws)


def compute_grid_masses(name):
    values, widths = build_support_grid(name)
    return values, np.exp(NUMERIC_EXAMPLES[name].log_density(values)) * widths


def select_bounds(name):
    """Return values near the 25% and 85% quantiles of the family `name`: bin edges, if it is continuous."""
    values, masses = compute_grid_masses(name)
    interior_indices = np.flatnonzero(~np.isin(values, NUMERIC_EXAMPLES[name].point_masses) & (values != 0))
    cdf = np.cumsum(masses[interior_indices]) / masses[interior_indices].sum()
    lower_index, upper_index = interior_indices[np.searchsorted(cdf, [0.25, 0.85])]
    if NUMERIC_EXAMPLES[name].grid_range is None:
        return values[lower_index], min(values[upper_index], values[-2])
    return (values[lower_index] + values[lower_index + 1]) / 2, (values[upper_index] + values[upper_index + 1]) / 2


def assert_draws_match_masses(draws, values, masses):
    """Assert that `draws` have the probabilities `masses` at `values`, by a Kolmogorov-Smirnov test at level 1e-5."""
    bin_edges = np.append((values[1:] + values[:-1]) / 2, np.inf)
    empirical_cdf = np.searchsorted(np.sort(draws.ravel()), bin_edges, side="right") / draws.size
    assert np.abs(empirical_cdf - np.cumsum(masses)).max() < 2.5 / np.sqrt(draws.size) + 2e-3


@pytest.mark.parametrize("name", NUMERIC_EXAMPLES)
def test_density_mean_and_draws_match_reference(name):
    posterior, (values, widths) = build_example_posterior(name), build_support_grid(name)
    expected = NUMERIC_EXAMPLES[name].log_density(values)
    actual, is_representable = posterior.log_lik(make_response_table(values))[0], expected > -300
    np.testing.assert_allclose(actual[is_representable], expected[is_representable], rtol=1e-9, atol=1e-9)
    masses = np.exp(actual) * widths
    assert masses.sum() == pytest.approx(1, abs=2e-5)
    mean = np.angle(masses @ np.exp(1j * values)) if name == "von_mises" else masses @ values
    assert posterior.posterior_epred()[0, 0] == pytest.approx(mean, abs=1e-4)
    assert_draws_match_masses(
        posterior.posterior_predict(make_response_table(np.ones(DRAW_COUNT)), seed=1), values, masses
    )


@pytest.mark.parametrize("name", FAMILIES_WITH_CDF)
def test_censoring_and_truncation_match_grid_sums(name):
    (values, masses), (lower, upper) = compute_grid_masses(name), select_bounds(name)
    posterior = build_example_posterior(name, "cens(c, y2)", y=[lower] * 3, c=["left", "right", "interval"], y2=upper)
    expected = [masses[rows].sum() for rows in (values <= lower, values > lower, (values > lower) & (values <= upper))]
    np.testing.assert_allclose(np.exp(posterior.log_lik()[0]), expected, atol=2e-5)

    bounds_by_column = {"lb": [lower, -np.inf, lower], "ub": [upper, upper, np.inf]}
    posterior = build_example_posterior(
        name, "trunc(lb = lb, ub = ub)", y=[lower] * 3, draws=DRAW_COUNT // 3, **bounds_by_column
    )
    log_lik, means, draws = (
        posterior.log_lik(ndraws=1)[0],
        posterior.posterior_epred(ndraws=1)[0],
        posterior.posterior_predict(seed=1),
    )
    for row, (row_lower, row_upper) in enumerate(zip(*bounds_by_column.values(), strict=True)):
        truncated_masses = masses * ((values >= row_lower) & (values <= row_upper))
        log_density = NUMERIC_EXAMPLES[name].log_density(np.array([lower]))[0]
        assert log_lik[row] == pytest.approx(log_density - np.log(truncated_masses.sum()), abs=1e-4)
        assert means[row] == pytest.approx(truncated_masses @ values / truncated_masses.sum(), abs=2e-4)
        assert row_lower <= draws[:, row].min() <= draws[:, row].max() <= row_upper
        assert_draws_match_masses(draws[:, row], values, truncated_masses / truncated_masses.sum())


@pytest.mark.parametrize("name", FAMILIES_WITH_CDF)
def test_mean_with_one_constant_bound_matches_grid_sum(name):
    (values, masses), (lower, upper) = compute_grid_masses(name), select_bounds(name)
    for bound, truncated_masses in (
        (f"lb = {lower}", masses * (values >= lower)),
        (f"ub = {upper}", masses * (values <= upper)),
    ):
        mean = build_example_posterior(name, f"trunc({bound})", y=[lower]).posterior_epred()[0, 0]
        assert mean == pytest.approx(truncated_masses @ values / truncated_masses.sum(), abs=2e-4)


@pytest.mark.parametrize("name", NUMERIC_EXAMPLES)
def test_density_matches_stan(name):
    data, family = make_response_table(compute_typical_values(name)), format_family(name)
    for rewrite in (False, True):
        assert_stan_density_matches(fs.Model(f"{format_lhs(name)} ~ x", data, family, rewrite=rewrite))


@pytest.mark.parametrize("name", [name for name in FAMILIES_WITH_CDF if name != "gen_extreme_value"])
@pytest.mark.slow
def test_density_with_censoring_truncation_and_weights_matches_stan(name):
    (lower, upper), y = select_bounds(name), compute_typical_values(name)
    y = np.append(y[y <= upper], [lower] * 3)
    kinds = np.append(np.zeros(len(y) - 3), [-1, 1, 2])
    lb, ub = np.resize([-np.inf, y.min()], len(y)), np.resize([upper, upper, np.inf], len(y))
    data = make_response_table(
        y, c=kinds, y2=upper, lb=np.where(kinds, -np.inf, lb), ub=ub, w=np.resize([0.5, 2], len(y))
    )
    formula = format_lhs(name, "cens(c, y2)", "trunc(lb = lb, ub = ub)", "weights(w)") + " ~ x"
    assert_stan_density_matches(fs.Model(formula, data, format_family(name)))


def test_gen_extreme_value_with_zero_shape_matches_gumbel():
    posterior = build_posterior(
        "y ~ 1; xi = 0", make_response_table([0.5, 3]), "gen_extreme_value", b_Intercept=0, sigma=2
    )
    np.testing.assert_allclose(posterior.log_lik()[0], stats.gumbel_r(0, 2).logpdf([0.5, 3]))
    assert posterior.posterior_epred()[0, 0] == pytest.approx(2 * np.euler_gamma)


@pytest.mark.parametrize(("mode", "nu"), [(90, 0.5), (45, 1.02), (130, 3), (3000, 0.8)])
def test_com_poisson_with_truncated_series_matches_full_series(mode, nu):
    k = np.arange(6000)
    expected = special.log_softmax(nu * (k * np.log(mode) - special.gammaln(k + 1)))
    posterior = build_posterior(
        f"y ~ 1; shape = {nu}", make_response_table([mode, mode + 5]), "com_poisson", b_Intercept=nu * np.log(mode)
    )
    np.testing.assert_allclose(posterior.log_lik()[0], expected[[mode, mode + 5]], atol=1e-9)
    assert_stan_density_matches(posterior.model.update(rewrite=False), radius=0.4 * nu, center=nu * np.log(mode))


@pytest.mark.parametrize(("mode", "nu"), [(0.01, 0.1), (4, 0.45), (40, 3), (90, 0.5), (300, 1), (20, 0.02)])
def test_com_poisson_with_rate_per_row_matches_full_series(mode, nu):
    counts = np.round(mode * np.array([0.5, 1, 1.5])).astype(int)
    data = {"y": counts, "log_factor": nu * np.log([0.5, 1, 1.5])}
    model = fs.Model(f"y ~ offset(log_factor); shape = {nu}", data, "com_poisson", "flat", rewrite=False)
    intercepts, k = nu * (np.log(mode) + np.array([[0], [0.2], [-0.3]])), np.arange(9000)
    log_terms = (intercepts + data["log_factor"])[..., None] * k - nu * special.gammaln(k + 1)
    expected = special.log_softmax(log_terms, axis=2)[:, np.arange(3), counts].sum(axis=1)
    np.testing.assert_allclose(np.diff(compute_stan_log_density(model, intercepts)), np.diff(expected), atol=1e-8)
