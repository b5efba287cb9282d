"""Residual structures, against dense covariance matrices and explicit ARMA recursions."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import signal, stats
from support.group_cases import (
    ARMA_REGRESSION_TERMS,
    DATA,
    DATA2,
    JOINT_RESIDUAL_TERMS,
    LATENT_RESIDUAL_TERMS,
    PANEL_DATA,
    build_group_model,
    compute_log_density_at_draws,
    make_random_draws,
)

import frmstan as fs

DRAW_COUNT = 20_000
Y, ROW_COUNT = DATA["y"].to_numpy(), len(DATA)
IS_SAME_SERIES = np.equal.outer(DATA["g"].to_numpy(), DATA["g"].to_numpy())


def get_vector(draw, name):
    return draw.filter(regex=rf"^{name}\[").to_numpy()


def compute_unit_covariance(term, draw):
    """Return the covariance matrix of the residual structure `term` at `draw`, for sigma = 1."""
    times = DATA["t"].to_numpy()
    if term.startswith("fcor"):
        return DATA2["V"]
    if term.startswith("sar"):
        multiplier = np.linalg.inv(np.eye(ROW_COUNT) - draw.filter(like="sar").iloc[0] * DATA2["S"])
        return multiplier @ multiplier.T
    if term.startswith("cosy"):
        return IS_SAME_SERIES * np.where(np.eye(ROW_COUNT), 1, draw["cosy"])
    if term.startswith("unstr"):
        return IS_SAME_SERIES * [[draw.get(f"cortime__{min(s, t)}__{max(s, t)}", 1) for s in times] for t in times]
    impulse_response = signal.lfilter([1, *get_vector(draw, "ma")], [1, *-get_vector(draw, "ar")], np.eye(1, 500)[0])
    autocovariances = np.correlate(impulse_response, impulse_response, "full")[499:]
    return IS_SAME_SERIES * autocovariances[np.abs(np.subtract.outer(times, times))]


def compute_moments(term, draw):
    """Return the mean and the covariance or scale matrix of the response under `term` at `draw`."""
    mean = draw["b_Intercept"] + draw["b_x"] * DATA["x"].to_numpy()
    if "lagsar" in draw:
        mean = np.linalg.solve(np.eye(ROW_COUNT) - draw["lagsar"] * DATA2["S"], mean)
    sigma = draw["sigma"] if "sigma" in draw else np.exp(draw["b_sigma_x2"] * DATA["x2"].to_numpy())
    return mean, compute_unit_covariance(term, draw) * np.outer(sigma, sigma)


def build_model_and_draw(term, family):
    """Return a model with `term`, and a table with one draw. Sigma has a predictor unless `term` is `sar()`."""
    formula = f"y ~ x + {term}" if "sar" in term else f"y ~ x + {term}; sigma ~ 0 + x2"
    model = build_group_model(formula, family)
    draws = make_random_draws(model, 1)
    return model, draws.assign(nu=9.0) if family == "student" else draws


@pytest.mark.parametrize("family", ["gaussian", "student"])
@pytest.mark.parametrize("term", JOINT_RESIDUAL_TERMS)
def test_joint_structure_densities_match_scipy(term, family):
    model, draws = build_model_and_draw(term, family)
    mean, matrix = compute_moments(term, draws.iloc[0])
    series = DATA["g"].to_numpy() if "(t, g" in term else np.zeros(ROW_COUNT)
    distribution = stats.multivariate_normal if family == "gaussian" else partial(stats.multivariate_t, df=9)

    def compute_log_density(row_mask):
        blocks = (np.flatnonzero(row_mask & (series == label)) for label in set(series[row_mask]))
        return sum(distribution(mean[rows], matrix[np.ix_(rows, rows)]).logpdf(Y[rows]) for rows in blocks)

    joint, post = compute_log_density(np.ones(ROW_COUNT, dtype=bool)), model.from_draws(draws)
    conditionals = [joint - compute_log_density(np.arange(ROW_COUNT) != row) for row in range(ROW_COUNT)]
    assert compute_log_density_at_draws(model, draws, "likelihood") == pytest.approx(joint)
    np.testing.assert_allclose(post.log_lik()[0], conditionals)
    np.testing.assert_allclose(post.posterior_epred()[0], mean)


@pytest.mark.parametrize(
    ("term", "family"), [*((term, "gaussian") for term in JOINT_RESIDUAL_TERMS), ("cosy(t, g)", "student")]
)
def test_joint_structure_predictions_have_expected_covariance(term, family):
    model, draws = build_model_and_draw(term, family)
    draw_count = 2000 if "sar" in term else DRAW_COUNT
    mean, matrix = compute_moments(term, draws.iloc[0])
    covariance = matrix * (9 / 7 if family == "student" else 1)
    predictions = model.from_draws(draws.loc[[0] * draw_count].reset_index(drop=True)).posterior_predict(seed=1)
    whitened = np.linalg.solve(np.linalg.cholesky(covariance), (predictions - mean).T)
    np.testing.assert_allclose(whitened @ whitened.T / draw_count, np.eye(ROW_COUNT), atol=7 / np.sqrt(draw_count))


@pytest.mark.parametrize("term", ARMA_REGRESSION_TERMS)
def test_arma_regression_innovations_match_linear_filter(term):
    model = build_group_model(f"y ~ x + {term}")
    draws = make_random_draws(model, 1)
    draw, innovations = draws.iloc[0], np.empty(ROW_COUNT)
    for _, rows in DATA.sort_values("t").groupby("g"):
        residuals = rows["y"] - draw["b_Intercept"] - draw["b_x"] * rows["x"]
        innovations[rows.index] = signal.lfilter([1, *-get_vector(draw, "ar")], [1, *get_vector(draw, "ma")], residuals)
    post, expected = model.from_draws(draws), stats.norm(0, draw["sigma"]).logpdf(innovations)
    np.testing.assert_allclose(post.posterior_epred()[0], Y - innovations)
    np.testing.assert_allclose(post.log_lik()[0], expected)
    assert compute_log_density_at_draws(model, draws, "likelihood") == pytest.approx(expected.sum())


def test_arma_newdata_with_missing_responses_gives_forecasts():
    model = build_group_model("y ~ 0 + arma(t, g)")
    post = model.from_draws(pd.DataFrame({"ar[1]": [0.5] * DRAW_COUNT, "ma[1]": 0.2, "sigma": 1.0}))
    newdata = {"g": ["a"] * 4, "t": [1, 2, 3, 4], "y": [2.0, None, None, None]}
    np.testing.assert_allclose(post.posterior_epred(newdata)[0], [0, 1.4, 0.7, 0.35])
    np.testing.assert_allclose(post.posterior_predict(newdata, seed=1).var(axis=0), [1, 1, 1.49, 1.6125], rtol=0.04)
    assert not post.posterior_epred(newdata, incl_autocor=False).any()


@pytest.mark.parametrize("term", LATENT_RESIDUAL_TERMS[1:])
def test_latent_residuals_of_new_series_have_prior_covariance(term):
    model = build_group_model(f"count ~ 0 + {term}", "poisson")
    draws = make_random_draws(model, 1)
    post = model.from_draws(draws.loc[[0] * DRAW_COUNT].reset_index(drop=True))
    sorted_rows = DATA.sort_values(["g", "t"]).index
    np.testing.assert_allclose(post.posterior_linpred(ndraws=1)[0, sorted_rows], get_vector(draws.iloc[0], "err"))
    cholesky_factor = draws["sderr"][0] * np.linalg.cholesky(compute_unit_covariance(term, draws.iloc[0]))
    whitened = np.linalg.solve(cholesky_factor, post.posterior_linpred(DATA.assign(g=DATA["g"] + " new"), seed=1).T)
    np.testing.assert_allclose(whitened @ whitened.T / DRAW_COUNT, np.eye(ROW_COUNT), atol=0.05)


def test_ar_text_times_are_sorted_numerically():
    model = build_group_model("y ~ ar(t, g)")
    text_model = build_group_model("y ~ ar(t, g)", data=DATA.assign(t=(DATA["t"] + 8).astype(str)))
    draws = make_random_draws(model)
    np.testing.assert_allclose(text_model.from_draws(draws).log_lik(), model.from_draws(draws).log_lik())


def test_fcor_dropped_row_is_removed_from_matrix():
    with pytest.warns(fs.FrmstanWarning, match="Dropped 1"):
        model = build_group_model("y ~ fcor(V)", data=DATA.assign(y=DATA["y"].where(DATA.index != 4)))
    submatrix = np.delete(np.delete(DATA2["V"], 4, 0), 4, 1)
    expected_model = build_group_model("y ~ fcor(V)", data=DATA.drop(4), data2={"V": submatrix})
    draws = make_random_draws(model)
    np.testing.assert_allclose(model.from_draws(draws).log_lik(), expected_model.from_draws(draws).log_lik())


def test_cosy_mle_matches_varying_intercept():
    cosy_fit, intercept_fit = (
        build_group_model(f"y ~ x + {term}", data=PANEL_DATA).mle() for term in ("cosy(gr = g)", "(1 | g)")
    )
    assert cosy_fit.loglik == pytest.approx(intercept_fit.loglik, abs=1e-6)


@pytest.mark.parametrize(
    ("formula", "family", "message"),
    [
        ("y ~ ar(t)", "gaussian", "once in a series"),
        ("y ~ ar(t, g) + ma(t, g)", "gaussian", "one residual structure"),
        ("y ~ 1; sigma ~ ar(t, g)", "gaussian", "main formula"),
        ("y ~ ar(t, g, p = 2, cov = TRUE)", "gaussian", "at most 1"),
        ("y ~ ar(t, g, p = 5)", "gaussian", "longest series"),
        ("y ~ unstr(t)", "gaussian", "needs the argument 'gr'"),
        ("y | weights(w1) ~ cosy(t, g)", "gaussian", "additions"),
        ("y | trunc(lb = -9) ~ ar(t, g)", "gaussian", "additions"),
        ("y ~ sar(S); sigma ~ x", "gaussian", "one sigma"),
        ("y ~ cosy(t, g); nu ~ x", "student", "one nu"),
        ("count ~ ma(t, g)", "poisson", "cov = TRUE"),
        ("count ~ fcor(V)", "poisson", "gaussian or student"),
    ],
)
def test_residual_structure_invalid_formula_raises(formula, family, message):
    with pytest.raises(fs.FrmstanError, match=message):
        build_group_model(formula, family)


def test_unstr_at_time_without_fitted_rows_raises():
    data = pd.DataFrame({"g": np.repeat(np.arange(6), 3), "week": [0, 4, 8] * 6, "y": Y[:18]})
    model = fs.Model("y ~ unstr(week, g)", data).refitted_to(data[data["week"] != 4])
    correlations = {"cortime__0__4": 0.8, "cortime__0__8": 0.3, "cortime__4__8": 0.5}
    posterior = model.from_draws(pd.DataFrame({"b_Intercept": [0.0, 0.1], "sigma": 1.0, **correlations}))
    with pytest.raises(fs.FrmstanError, match="no row at one of these times"):
        posterior.log_lik(data)
