"""Simulated data, compared with the model's closed-form distributions."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import frmstan as fs

NORMAL_PRIOR = "prior(normal(0, 1), class = b)"


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"x": rng.normal(size=60), "g": np.arange(60) % 12, "t": np.arange(60), "n": 7})
    data["y"], data["wins"] = rng.normal(50, 10, 60), rng.integers(8, size=60)
    data["losses"], data["won"] = 7 - data.wins, data.wins > 3
    data["answer"], data["code"] = rng.choice(["no", "yes"], 60), rng.choice([10, 20, 30], 60)
    data["grade"] = pd.Categorical(rng.choice(list("cab"), 60), list("cab"), ordered=True)
    return data


def test_simulate_parameters_follow_priors_and_responses_follow_likelihood(data):
    prior = "prior(normal(1, 2), class = b) + prior(exponential(2), class = sigma) + prior(gamma(4, 4), class = sd)"
    simulated = fs.Model("y ~ x + (1 | g)", data, prior=prior).simulate(400, seed=1)
    truth = simulated.truth
    scale = round(1.4826 * stats.median_abs_deviation(data.y), 1)
    default_intercept_prior = stats.t(3, round(data.y.median(), 1), scale)
    group_effects = truth.filter(like="r_g").to_numpy()
    means = truth.b_Intercept.to_numpy()[:, None] + np.outer(truth.b_x, data.x) + group_effects[:, data.g]
    standardized_residuals = (np.array([dataset.y for dataset in simulated]) - means) / truth.sigma.to_numpy()[:, None]
    samples_and_distributions = [
        (truth.b_x, stats.norm(1, 2)),
        (truth.sigma, stats.expon(scale=0.5)),
        (truth.Intercept, default_intercept_prior),
        (truth.sd_g__Intercept, stats.gamma(4, scale=0.25)),
        (group_effects / truth.sd_g__Intercept.to_numpy()[:, None], stats.norm),
        (standardized_residuals, stats.norm),
    ]
    for values, distribution in samples_and_distributions:
        assert stats.kstest(np.ravel(values), distribution.cdf).pvalue > 0.001


@pytest.mark.parametrize("group", ["g", "gr(g, cov = A)"])
def test_simulate_unspecified_group_effects_follow_their_covariance(data, group):
    values = {"b_Intercept": 1, "b_x": 2, "sigma": 0.1, "sd_g__Intercept": 3, "sd_g__x": 1, "cor_g__Intercept__x": 0.5}
    data2 = {"A": pd.DataFrame(np.eye(12) * 0.5 + 0.5)} if "A" in group else None
    simulated = fs.Model(f"y ~ x + (x | {group})", data, data2=data2).simulate(4000, values, seed=1)
    covariance = simulated.truth[["r_g[0,Intercept]", "r_g[0,x]", "r_g[1,Intercept]"]].cov().to_numpy()
    assert covariance[:2, :2] == pytest.approx(np.array([[9, 1.5], [1.5, 1]]), rel=0.12)
    assert covariance[0, 2] == pytest.approx(4.5 if data2 else 0, abs=0.6)
    true_values = simulated.truth.iloc[0]
    expected = 1 + true_values["r_g[0,Intercept]"] + (2 + true_values["r_g[0,x]"]) * data.x[0]
    assert simulated[0].y[0] == pytest.approx(expected, abs=0.4)


def test_simulate_newdata_with_new_levels_draws_group_effects(data):
    values = {"b_Intercept": 0, "sigma": 0.01, "sd_g__Intercept": 2}
    newdata = pd.DataFrame({"g": np.repeat(np.arange(100, 1100), 2)})
    (simulated_data,) = fs.Model("y ~ (1 | g)", data).simulate(values=values, newdata=newdata, seed=1)
    assert simulated_data.y.std() == pytest.approx(2, rel=0.1)
    assert simulated_data.groupby("g").y.std().max() < 0.05


@pytest.mark.parametrize("term", ["ar(t)", "ar(t, cov = TRUE)"])
@pytest.mark.slow
def test_simulate_autoregression_is_independent_of_observed_response(data, term):
    simulated = fs.Model(f"y ~ {term}", data).simulate(2500, {"b_Intercept": 0, "ar[1]": 0.8, "sigma": 0.6}, seed=1)
    last_two_responses = np.array([dataset.y[-2:] for dataset in simulated])
    assert last_two_responses.mean() == pytest.approx(0, abs=0.1)
    assert np.cov(last_two_responses.T) == pytest.approx(np.array([[1, 0.8], [0.8, 1]]), abs=0.12)


@pytest.mark.parametrize(
    ("response", "family", "values"),
    [
        ("won", "bernoulli", {"b_Intercept": 40}),
        ("answer", "bernoulli", {"b_Intercept": 40}),
        ("grade", "cumulative", {"b_Intercept[1]": -50, "b_Intercept[2]": -40}),
        ("code", "categorical", {"b_mu20_Intercept": 0, "b_mu30_Intercept": 40}),
        ("wins | trials(n)", "binomial", {"b_Intercept": 40}),
        ("cbind(losses, wins) | trials(n)", "multinomial", {"b_muwins_Intercept": 40}),
    ],
)
def test_simulate_discrete_response_keeps_original_coding(data, response, family, values):
    model = fs.Model(f"{response} ~ 1", data, family)
    (simulated_data,) = model.simulate(values=values, seed=1)
    expected_row = {"won": True, "answer": "yes", "grade": "b", "code": 30, "wins": 7, "losses": 0, "n": 7}
    assert simulated_data.drop_duplicates().to_dict("records") == [{name: expected_row[name] for name in model.data}]
    assert model.refitted_to(simulated_data).ir.responses[0].categories == model.ir.responses[0].categories


def test_simulate_same_seed_reproduces_data(data):
    model = fs.Model("y ~ x", data, prior=NORMAL_PRIOR)
    first, repeated, other = (model.simulate(2, seed=seed)[1] for seed in (1, 1, 2))
    assert first.equals(repeated) and not first.equals(other)


@pytest.mark.parametrize(
    ("formula", "arguments", "message"),
    [
        ("y ~ x", {}, "are flat"),
        ("log(y) ~ 1", {}, "must be a column"),
        ("y | cens(won) ~ 1", {}, "censoring mechanism"),
        ("y ~ x", {"values": {"b_Intercept": 0, "b_x": 1}}, "lack 'sigma'"),
        ("y ~ 1", {"values": {"b_Intercept": 0, "sigma": 1, "b_x": 1}}, "no variable 'b_x'"),
        ("y ~ 1", {"values": {"b_Intercept": 0, "sigma": -1}}, "does not allow"),
        ("y ~ 1", {"n": 3, "values": {"b_Intercept": [0, 1], "sigma": 1}}, "2 sets of values"),
        ("y ~ 1", {"n": 0}, "must be an integer"),
    ],
)
def test_simulate_invalid_input_raises(data, formula, arguments, message):
    with pytest.raises(fs.FrmstanError, match=message):
        fs.Model(formula, data).simulate(**arguments)
