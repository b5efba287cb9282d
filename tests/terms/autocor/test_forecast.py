"""Skipped times and forecasts under residual structures, against dense multivariate normal and t distributions."""

import numpy as np
import pandas as pd
import pytest
from scipy import linalg, signal, stats
from support.group_cases import compute_log_density_at_draws, make_random_draws

import frmstan as fs

DRAW_COUNT, TIME_COUNT, NU = 8000, 9, 12.0
STATIONARY_TERMS = ["ar(t, g, cov = TRUE)", "ma(t, g, cov = TRUE)", "arma(t, g, cov = TRUE)"]
JOINT_TERMS = [*STATIONARY_TERMS, "cosy(t, g)", "unstr(t, g)"]
REGRESSION_TERMS = ["ar(t, g)", "ma(t, g)", "arma(t, g)", "ar(t, g, p = 2)", "ma(t, g, q = 2)", "arma(t, g, p = 3)"]
AUTOCOR_PARAMETERS = {"ar[1]": -0.7, "ar[2]": 0.2, "ar[3]": 0.15, "ma[1]": -0.5, "ma[2]": 0.3, "cosy": 0.6}


def build_panel():
    """Return two series, with the rows shuffled."""
    rng = np.random.default_rng(0)
    panel = pd.DataFrame({"g": np.repeat(["a", "b"], TIME_COUNT), "t": np.tile(np.arange(TIME_COUNT), 2)})
    panel = panel.assign(
        x=rng.normal(size=len(panel)), y=rng.normal(50, 20, len(panel)), count=rng.poisson(3, len(panel))
    )
    return panel.sample(frac=1, random_state=1)


PANEL = build_panel()
IS_SKIPPED = PANEL["t"].isin([2, 5, 6]) & (PANEL["g"] == "a") | (PANEL["t"] == 3) & (PANEL["g"] == "b")
IS_FUTURE = (PANEL["t"] >= 6) & (PANEL["g"] == "a")


def build_draws(model, count=1):
    """Return `count` copies of one draw of `model`, with fixed values for the main parameters."""
    draws = make_random_draws(model, 1)
    fixed_values = AUTOCOR_PARAMETERS | {
        "b_Intercept": 45.0,
        "b_x": 3.0,
        "sigma": 12.0,
        "b_sigma_Intercept": 2.5,
        "nu": NU,
    }
    draws = draws.assign(**{label: value for label, value in fixed_values.items() if label in draws})
    return draws.loc[[0] * count].reset_index(drop=True)


def compute_moments(term, draw, rows=PANEL):
    """Return the mean and the covariance or scale matrix of `rows` under the residual structure `term` at `draw`."""
    ar, ma = (draw.filter(regex=rf"^{name}\[").to_numpy() for name in ("ar", "ma"))
    impulse_response = signal.lfilter([1, *ma], [1, *-ar], np.eye(1, 400)[0])
    times = range(TIME_COUNT)
    if term in STATIONARY_TERMS:
        matrix = linalg.toeplitz(np.correlate(impulse_response, impulse_response, "full")[399:][:TIME_COUNT])
    elif term in REGRESSION_TERMS:
        matrix = np.tril(linalg.toeplitz(impulse_response[:TIME_COUNT]))
        matrix = matrix if "b_sigma_x" in draw else matrix @ matrix.T
    elif term.startswith("cosy"):
        matrix = np.where(np.eye(TIME_COUNT), 1, draw["cosy"])
    else:
        matrix = np.array([[draw.get(f"cortime__{min(s, t)}__{max(s, t)}", 1) for s in times] for t in times])
    x, groups = rows["x"].to_numpy(), rows["g"].to_numpy()
    if "b_sigma_x" in draw:
        sd = np.exp(draw["b_sigma_Intercept"] + draw["b_sigma_x"] * x)
    else:
        sd = np.full(len(rows), draw.get("sigma", draw.get("sderr")))
    matrix = matrix[np.ix_(rows["t"], rows["t"])] * np.equal.outer(groups, groups)
    # In a regression on earlier residuals, each row's sigma scales its innovation.
    scales_innovations = term in REGRESSION_TERMS and "b_sigma_x" in draw
    covariance = (matrix * sd**2) @ matrix.T if scales_innovations else matrix * np.outer(sd, sd)
    return draw.get("b_Intercept", 0) + draw.get("b_x", 0) * x, covariance


def condition_normal(mean, covariance, values, is_observed, is_target):
    """Return the mean and covariance of the elements in `is_target`, given the `values` of those in `is_observed`."""
    precision = np.linalg.inv(covariance[np.ix_(is_observed, is_observed)])
    weights = covariance[np.ix_(is_target, is_observed)] @ precision
    explained = weights @ covariance[np.ix_(is_observed, is_target)]
    return mean[is_target] + weights @ (values - mean)[is_observed], covariance[
        np.ix_(is_target, is_target)
    ] - explained


def assert_moments(samples, mean, covariance):
    """Assert that the rows of `samples` have `mean` and `covariance`, within Monte Carlo error."""
    standardized = np.linalg.solve(np.linalg.cholesky(covariance), (samples - mean).T)
    tolerance = 4.5 / np.sqrt(len(samples))
    np.testing.assert_allclose(standardized.mean(axis=1), 0, atol=tolerance)
    np.testing.assert_allclose(standardized @ standardized.T / len(samples), np.eye(len(mean)), atol=1.6 * tolerance)


@pytest.mark.parametrize("term", STATIONARY_TERMS + REGRESSION_TERMS)
def test_arma_skipped_times_give_marginal_likelihood(term):
    rows = PANEL[~IS_SKIPPED]
    model = fs.Model(f"y ~ x + {term}", rows)
    draws = build_draws(model)
    expected = stats.multivariate_normal(*compute_moments(term, draws.iloc[0], rows)).logpdf(rows["y"])
    assert compute_log_density_at_draws(model, draws, "likelihood") == pytest.approx(expected)
    # The same rows as new data, for a model that was fitted without skipped time points.
    log_lik = model.from_draws(draws).log_lik()
    np.testing.assert_allclose(fs.Model(f"y ~ x + {term}", PANEL).from_draws(draws).log_lik(rows), log_lik)
    if term in REGRESSION_TERMS:
        assert log_lik.sum() == pytest.approx(expected)


@pytest.mark.parametrize("term", ["ar(t, g)", "arma(t, g)", "ma(t, g, q = 2)", "arma(t, g, cov = TRUE)"])
def test_mle_skipped_times_give_marginal_likelihood(term):
    rng = np.random.default_rng(1)
    rows = pd.DataFrame({"g": np.repeat(np.arange(12), TIME_COUNT), "t": np.tile(np.arange(TIME_COUNT), 12)})
    residuals = signal.lfilter([1, 0.4], [1, -0.4], rng.normal(0, 12, (12, TIME_COUNT)))
    rows = rows.assign(x=0.0, y=50 + residuals.ravel())[(rng.random(len(rows)) > 0.2) | (rows["t"] == 0)]
    fit = fs.Model(f"y ~ {term}", rows).mle()
    expected = stats.multivariate_normal(*compute_moments(term, fit.estimates, rows)).logpdf(rows["y"])
    assert fit.loglik == pytest.approx(expected)


def test_arma_without_time_counts_dropped_rows_as_skipped():
    rows = PANEL.assign(y=PANEL["y"].mask(IS_SKIPPED)).sort_values("t")
    with pytest.warns(fs.FrmstanWarning, match="Dropped 4"):
        with_time, without_time = (fs.Model(f"y ~ {term}", rows) for term in ("ar(t, g)", "ar(gr = g)"))
    draws = build_draws(with_time)
    np.testing.assert_allclose(without_time.from_draws(draws).log_lik(), with_time.from_draws(draws).log_lik())


@pytest.mark.parametrize(
    ("formula", "family", "message"),
    [
        ("y ~ ar(t, g)", "student", "student family. Use cov = TRUE"),
        ("y ~ ar(t, g); sigma ~ x", "gaussian", "formula for sigma. Use cov = TRUE"),
        ("count ~ ar(t, g)", "poisson", "needs cov = TRUE"),
        ("y ~ ar(sqrt(t), g, cov = TRUE)", "gaussian", "regular grid"),
        ("y ~ ar(202408 + t + 88 * (t > 4), g)", "gaussian", "calendar codes"),
        ("y ~ toep(0 + factor(t + 20 * (t > 4)) | g)", "gaussian", "some lags never occur"),
    ],
)
def test_series_unsupported_time_spacing_raises(formula, family, message):
    with pytest.raises(fs.FrmstanError, match=message):
        fs.Model(formula, PANEL[~IS_SKIPPED], family)


@pytest.mark.parametrize("structure", ["ar1", "homtoep"])
def test_structure_skipped_time_uses_true_lags(structure):
    rng, times = np.random.default_rng(2), np.array([0, 1, 3, 4])
    lags = np.abs(np.subtract.outer(times, times))
    responses = rng.multivariate_normal(np.zeros(4), 4 * (-0.7) ** lags + np.eye(4), 60)
    rows = {"g": np.repeat(np.arange(60), 4), "t": np.tile(7 * times, 60), "y": responses.ravel()}
    fit = fs.Model(f"y ~ 0 + {structure}(0 + factor(t) | g); sigma = 1", rows).mle()
    rho = fit.estimates.filter(like="rho_").to_numpy()
    correlations = rho[0] ** lags if structure == "ar1" else np.append(1, rho)[lags]
    covariance = fit.estimates["sd_g__factort"] ** 2 * correlations + np.eye(4)
    assert fit.loglik == pytest.approx(stats.multivariate_normal(cov=covariance).logpdf(responses).sum())
    assert rho[0] == pytest.approx(-0.7, abs=0.15)


@pytest.mark.parametrize("family", ["gaussian", "student"])
@pytest.mark.parametrize("term", JOINT_TERMS)
def test_joint_forecast_missing_responses_have_conditional_distribution(term, family):
    model = fs.Model(f"y ~ x + {term}; sigma ~ x", PANEL, family)
    draws = build_draws(model, DRAW_COUNT)
    is_missing, in_first_series = (IS_FUTURE | (PANEL["t"] == 2)).to_numpy(), (PANEL["g"] == "a").to_numpy()
    is_observed, is_target = ~is_missing & in_first_series, is_missing & in_first_series
    mean, matrix = compute_moments(term, draws.iloc[0])
    expected_mean, covariance = condition_normal(mean, matrix, PANEL["y"].to_numpy(), is_observed, is_target)
    if family == "student":
        residuals = (PANEL["y"].to_numpy() - mean)[is_observed]
        squared_distance = residuals @ np.linalg.solve(matrix[np.ix_(is_observed, is_observed)], residuals)
        covariance *= (NU + squared_distance) / (NU + is_observed.sum() - 2)
    post, newdata = model.from_draws(draws), PANEL.assign(y=PANEL["y"].mask(is_missing))
    means = post.posterior_epred(newdata, ndraws=1)[0]
    np.testing.assert_allclose(means[is_target], expected_mean)
    np.testing.assert_allclose(means[~is_missing], mean[~is_missing])
    assert_moments(post.posterior_predict(newdata, seed=1)[:, is_target], expected_mean, covariance)


@pytest.mark.parametrize("term", JOINT_TERMS + REGRESSION_TERMS)
def test_forecast_only_future_rows_conditions_on_fitted_rows(term):
    is_fitted, is_new = (~IS_FUTURE & (PANEL["t"] != 4) | (PANEL["g"] == "b")), IS_FUTURE & (PANEL["t"] > 6)
    model = fs.Model(f"y ~ x + {term}", PANEL[is_fitted])
    draws = build_draws(model, DRAW_COUNT)
    mean, matrix = compute_moments(term, draws.iloc[0])
    expected_mean, covariance = condition_normal(mean, matrix, PANEL["y"].to_numpy(), is_fitted, is_new)
    post, newdata = model.from_draws(draws), PANEL[is_new].drop(columns="y")
    np.testing.assert_allclose(post.posterior_epred(newdata, ndraws=1)[0], expected_mean)
    assert_moments(post.posterior_predict(newdata, seed=1), expected_mean, covariance)
    np.testing.assert_allclose(post.posterior_epred(newdata.assign(g="new"), ndraws=1)[0], mean[is_new])


@pytest.mark.parametrize("term", REGRESSION_TERMS[2:])
def test_regression_forecast_after_missing_response_is_exact(term):
    model = fs.Model(f"y ~ x + {term}; sigma ~ x", PANEL)
    draws = build_draws(model, DRAW_COUNT)
    is_missing = IS_FUTURE | (PANEL["t"] == 4)
    expected = condition_normal(*compute_moments(term, draws.iloc[0]), PANEL["y"].to_numpy(), ~is_missing, IS_FUTURE)
    post, newdata = model.from_draws(draws), PANEL.assign(y=PANEL["y"].mask(is_missing))
    np.testing.assert_allclose(post.posterior_epred(newdata, ndraws=1)[0, IS_FUTURE], expected[0])
    assert_moments(post.posterior_predict(newdata, seed=1)[:, IS_FUTURE], *expected)


@pytest.mark.parametrize("term", JOINT_TERMS)
def test_latent_forecast_conditions_on_fitted_residuals(term):
    is_new = IS_FUTURE | (PANEL["t"] == 2) & (PANEL["g"] == "a")
    model = fs.Model(f"count ~ 0 + {term}", PANEL[~is_new], "poisson")
    draws = build_draws(model, DRAW_COUNT)
    post, residuals = model.from_draws(draws), np.zeros(len(PANEL))
    residuals[~is_new] = post.posterior_linpred(ndraws=1)[0]
    expected = condition_normal(*compute_moments(term, draws.iloc[0]), residuals, ~is_new, is_new)
    predictions = post.posterior_linpred(PANEL, seed=1)
    np.testing.assert_allclose(predictions[0, ~is_new], residuals[~is_new])
    assert_moments(predictions[:, is_new], *expected)
    assert_moments(post.posterior_linpred(PANEL[is_new], seed=1), *expected)


@pytest.mark.parametrize("repeats_fitted_rows", [False, True])
@pytest.mark.parametrize("term", ["ar()", "ar(cov = TRUE)"])
def test_latent_forecast_without_time_continues_series(term, repeats_fitted_rows):
    model = fs.Model(f"count ~ 0 + {term}", {"count": [1, 4, 2]}, "poisson")
    values = {"ar[1]": [0.8] * DRAW_COUNT, "sderr": 0.5, "err[1]": 0.1, "err[2]": -0.3, "err[3]": 1.5}
    newdata = {"count": [1, 4, 2, np.nan] if repeats_fitted_rows else [np.nan]}
    forecast = model.from_draws(pd.DataFrame(values)).posterior_linpred(newdata, seed=1)[:, -1:]
    assert_moments(forecast, np.array([0.8 * 1.5]), np.array([[0.25]]))


def test_mle_fitted_new_latent_residual_has_forecast_error():
    rng = np.random.default_rng(0)
    latent = signal.lfilter([0.5], [1, -0.7], rng.normal(size=150))
    fit = fs.Model("n ~ ar(t, cov = TRUE)", {"t": range(150), "n": rng.poisson(np.exp(5 + latent))}, "poisson").mle()
    intercept, ar, sd = fit.estimates[["b_Intercept", "ar[1]", "sderr"]]
    last_fitted = fit.fitted(scale="linear")["Estimate"].iloc[-1]
    forecast = fit.fitted({"t": [150]}, scale="linear", seed=1).iloc[0]
    assert forecast["Estimate"] == pytest.approx(intercept + ar * (last_fitted - intercept), abs=0.05)
    assert forecast["Est.Error"] == pytest.approx(sd, rel=0.1)


def test_mle_exact_gp_new_point_has_error_of_its_neighbors():
    x = np.arange(15.0)
    fit = fs.Model(
        "n ~ gp(x)", {"x": x, "n": np.random.default_rng(0).poisson(np.exp(3 + np.sin(x / 2)))}, "poisson"
    ).mle()
    expected = fit.fitted()["Est.Error"].iloc[7]
    assert fit.fitted({"x": [7.05]}, seed=1)["Est.Error"].iloc[0] == pytest.approx(expected, rel=0.15)
    effects = fit.conditional_effects(int_conditions={"x": [7.05]}, seed=1)["x"]
    assert effects["se__"].iloc[0] == pytest.approx(expected, rel=0.15)


def test_simulate_future_rows_ignores_observed_responses():
    model = fs.Model("y ~ ar(t, cov = TRUE)", {"t": [1, 2, 3], "y": [90.0, 95.0, 99.0]})
    simulations = model.simulate(50, {"b_Intercept": 0, "ar[1]": 0.9, "sigma": 1}, newdata={"t": [4]}, seed=1)
    assert abs(np.mean([data["y"].iloc[0] for data in simulations])) < 1.5


def test_arma_without_time_ignores_rows_outside_subset():
    rows = PANEL.sort_values("t").assign(is_selected=lambda rows: rows["t"] % 2 == 0)
    formula = "bf(y | subset(is_selected) ~ ar(gr = g)) + bf(x ~ 1) + set_rescor(FALSE)"
    draws = pd.DataFrame({"b_Intercept": [45.0], "ar[1]": 0.6, "sigma": 12.0})
    expected = fs.Model("y ~ ar(gr = g)", rows[rows["is_selected"]]).from_draws(draws).log_lik()
    draws.columns = ["b_y_Intercept", "ar_y[1]", "sigma_y"]
    post = fs.Model(formula, rows).from_draws(draws.assign(b_x_Intercept=0.0, sigma_x=1.0))
    np.testing.assert_allclose(post.log_lik(resp="y"), expected)


@pytest.mark.parametrize("term", ["ar(t, g)", "ar(t, g, cov = TRUE)", "cosy(t, g)"])
@pytest.mark.parametrize("times", [{}, {"t": 3}, {"t": [0, 0.3, 1.7]}])
def test_posterior_epred_grid_without_observed_residuals_gives_linear_predictor(term, times):
    model = fs.Model(f"y ~ x + {term}", PANEL)
    means = model.from_draws(build_draws(model, 2)).posterior_epred({"x": [-1, 0, 1], "g": "a", **times})
    np.testing.assert_allclose(means, [[42, 45, 48]] * 2)


@pytest.mark.parametrize("times", [[9.5, 10], [10, 10]])
def test_forecast_invalid_new_times_raise_with_prediction_remedy(times):
    model = fs.Model("y ~ ar(t, g, cov = TRUE)", PANEL)
    with pytest.raises(fs.FrmstanError, match="incl_autocor=False"):
        model.from_draws(build_draws(model)).posterior_epred({"t": times, "g": "a"})
