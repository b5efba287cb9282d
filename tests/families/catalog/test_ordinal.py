"""Ordinal families, against their definitions and Stan."""

import numpy as np
import pandas as pd
import pytest
from families.examples import ORDINAL_FAMILIES, make_constant_posterior, make_response_table
from families.stan_density import assert_stan_density_matches
from scipy import special, stats

import frmstan as fs

CDFS = {
    "logit": special.expit,
    "probit": special.ndtr,
    "probit_approx": lambda z: special.expit(0.07056 * z**3 + 1.5976 * z),
    "cloglog": stats.gumbel_l.cdf,
    "cauchit": stats.cauchy.cdf,
    "softit": lambda z: np.log1p(np.exp(z)) / (1 + np.log1p(np.exp(z))),
}
THRESHOLDS = np.array([-1.0, 0.2, 1.1])
DATA = make_response_table([1, 2, 3, 4, 2, 3, 1, 4], g=list("aaaabbbb"), z=np.linspace(-1, 1, 8))


def compute_probabilities(name, distances, cdf):
    """Return probabilities as rows by categories. `distances` are the thresholds minus each row's location."""
    ones = np.ones((len(distances), 1))
    if name.endswith("cumulative"):
        return np.diff(cdf(distances), prepend=0, append=1)
    if name == "acat":
        weights = np.hstack([ones, np.cumprod(cdf(-distances) / (1 - cdf(-distances)), axis=1)])
        return weights / weights.sum(axis=1, keepdims=True)
    stop_probabilities = cdf(distances) if name == "sratio" else 1 - cdf(-distances)
    return np.hstack([stop_probabilities, ones]) * np.hstack([ones, np.cumprod(1 - stop_probabilities, axis=1)])


def label_elements(prefix, values):
    return {f"{prefix}{k}]": value for k, value in enumerate(values, 1)}


@pytest.mark.parametrize("link", CDFS)
@pytest.mark.parametrize("name", ORDINAL_FAMILIES)
def test_ordinal_with_cs_and_disc_matches_reference_probabilities(name, link):
    model = fs.Model("y ~ x + cs(z); disc ~ 0 + x", DATA, f"{name}('{link}')")
    cs_effects, x, z = np.array([0.1, -0.1, 0.2]), DATA[["x"]].to_numpy(), DATA[["z"]].to_numpy()
    values = {
        **label_elements("b_Intercept[", THRESHOLDS),
        **label_elements("bcs_z[", cs_effects),
        "b_x": 0.5,
        "b_disc_x": 0.3,
        "hu": 0.2,
    }
    expected = compute_probabilities(name, np.exp(0.3 * x) * (THRESHOLDS - 0.5 * x - cs_effects * z), CDFS[link])
    first_category = int(name != "hurdle_cumulative")
    if first_category == 0:
        expected = np.column_stack([np.full(len(x), 0.2), 0.8 * expected])
    posterior = make_constant_posterior(model, values)
    np.testing.assert_allclose(posterior.posterior_epred()[0], expected, atol=1e-12)
    np.testing.assert_allclose(
        np.exp(posterior.log_lik()[0]), expected[range(len(x)), DATA.y - first_category], atol=1e-12
    )
    if link == "logit":
        draws = make_constant_posterior(model, values, 3000).posterior_predict(seed=1)
        frequencies = (draws[:, :, None] == first_category + np.arange(expected.shape[1])).mean(axis=0)
        np.testing.assert_allclose(frequencies, expected, atol=0.04)
        np.testing.assert_allclose(posterior.posterior_linpred()[0], 0.5 * x + cs_effects * z)
        np.testing.assert_allclose(posterior.posterior_epred(dpar="mu")[0], 0.5 * DATA.x)
    assert_stan_density_matches(model, radius=0.2)


@pytest.mark.parametrize("name", ORDINAL_FAMILIES[:4])
def test_grouped_thresholds_have_separate_count_per_group(name):
    data = DATA.assign(y=[1, 2, 3, 2, 2, 3, 1, 4])
    model = fs.Model("y | thres(gr = g) ~ x", data, name)
    posterior = make_constant_posterior(
        model,
        {**label_elements("b_Intercept[a,", [-0.5, 0.7]), **label_elements("b_Intercept[b,", THRESHOLDS), "b_x": 0.5},
    )
    x = data[["x"]].to_numpy()
    group_a = np.pad(compute_probabilities(name, [-0.5, 0.7] - 0.5 * x[:4], special.expit), ((0, 0), (0, 1)))
    expected = np.vstack([group_a, compute_probabilities(name, THRESHOLDS - 0.5 * x[4:], special.expit)])
    np.testing.assert_allclose(posterior.posterior_epred()[0], expected, atol=1e-12)
    np.testing.assert_allclose(np.exp(posterior.log_lik()[0]), expected[range(8), data.y - 1], atol=1e-12)
    assert_stan_density_matches(model)
    with pytest.raises(fs.FrmstanError, match="highest category is 3, but 'y' is 4"):
        posterior.log_lik(data.assign(y=4))


@pytest.mark.parametrize("rewrite", [False, True])
@pytest.mark.parametrize(
    ("formula", "family"),
    [
        ("y ~ x + (1 | g)", "cumulative"),
        ("y ~ 1", "cumulative('probit')"),
        ("y | thres(5) ~ x", "cumulative(threshold = 'equidistant')"),
        ("y | thres(gr = g) ~ x", "sratio(threshold = 'equidistant')"),
        ("y ~ x", "cumulative(threshold = 'sum_to_zero')"),
        ("I(1 + (y > 2)) ~ x", "cumulative"),
        ("I(pmin(y, 3)) ~ x", "cumulative"),
        ("I(y - 1) ~ x; hu ~ z", "hurdle_cumulative"),
    ],
)
def test_ordinal_density_matches_stan(formula, family, rewrite):
    assert_stan_density_matches(fs.Model(formula, DATA, family, rewrite=rewrite))


def test_equidistant_thresholds_have_one_prior_at_predictor_means():
    model = fs.Model("y ~ x", DATA, "cumulative(threshold = 'equidistant')")
    posterior = make_constant_posterior(model, {**label_elements("b_Intercept[", [-1, 0.5, 2]), "delta": 1.5, "b_x": 2})
    assert posterior.log_prior()[0] == pytest.approx(stats.t(3, 0, 2.5).logpdf(-1 - 2 * DATA.x.mean()))
    expected = compute_probabilities("cumulative", [-1, 0.5, 2] - 2 * DATA[["x"]].to_numpy(), special.expit)
    np.testing.assert_allclose(posterior.posterior_epred()[0], expected)


def test_unobserved_category_keeps_its_index():
    levels = ["never", "rarely", "often", "always"]
    data = make_response_table(pd.Categorical(["never", "rarely", "always", "always"], levels, ordered=True))
    for table in (data, data.assign(y=[1, 2, 4, 4])):
        model = fs.Model("y ~ 1", table, "cumulative")
        assert model.ir.responses[0].observed.value.tolist() == [1, 2, 4, 4]
        assert model.ir.variables[0].labels == ("b_Intercept[1]", "b_Intercept[2]", "b_Intercept[3]")
    posterior = make_constant_posterior(
        fs.Model("y ~ 1", data, "cumulative"), label_elements("b_Intercept[", THRESHOLDS)
    )
    assert posterior.model.ir.responses[0].categories == tuple(levels)
    assert np.exp(posterior.log_lik(make_response_table(["often"]))[0, 0]) == pytest.approx(
        special.expit(1.1) - special.expit(0.2)
    )


@pytest.mark.parametrize("sign", [-1, 1])
def test_interior_category_in_distant_tail_is_accurate(sign):
    data, values = make_response_table([1, 2, 3]).assign(x=60 * sign), {"b_Intercept[1]": -1, "b_Intercept[2]": 1}
    for link, expected in (("probit", stats.norm.logcdf(-59)), ("logit", -59 + np.log1p(-np.exp(-2)))):
        posterior = make_constant_posterior(fs.Model("y ~ offset(x)", data, f"cumulative('{link}')"), values)
        assert posterior.log_lik()[0, 1] == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(("labels", "expected_names"), [(["-1", "a b"], ["M1", "ab"]), (["a b", "ab"], ["a b", "ab"])])
def test_threshold_group_names_match_brms_unless_they_collide(labels, expected_names):
    model = fs.Model("y | thres(gr = g) ~ x", DATA.assign(g=np.repeat(labels, 4)), "cumulative")
    assert sorted(set(model.get_prior()["group"]) - {""}) == expected_names
