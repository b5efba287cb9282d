"""`gp()`, against kernels and conditional distributions computed with NumPy and SciPy."""

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist, pdist
from support.term_data import (
    build_term_model,
    make_random_draws,
    make_random_parameters,
    make_term_data,
)

import frmstan as fs
from frmstan.ir.constraints.bounds import flatten_draws
from frmstan.ir.evaluator import Evaluator
from frmstan.terms.gp.spec import compute_max_distance

KERNELS = {
    "exp_quad": lambda r: np.exp(-(r**2) / 2),
    "matern52": lambda r: (1 + 5**0.5 * r + 5 * r**2 / 3) * np.exp(-(5**0.5) * r),
    "matern32": lambda r: (1 + 3**0.5 * r) * np.exp(-(3**0.5) * r),
    "exponential": lambda r: np.exp(-r),
}


def compute_prior_covariance(model, hyperparameters):
    """Return the prior covariance of the predictor of `model`, which is linear in the standardized coefficients."""
    (z,) = (parameter for parameter in model.ir.parameters if parameter.name.startswith("zgp"))
    values = {parameter: np.array([hyperparameters.get(parameter.name, 0.0)]) for parameter in model.ir.parameters}
    values[z] = np.eye(flatten_draws(make_random_parameters(model)[z]).shape[1])
    loadings = Evaluator(values)(model.ir.predictors[0].symbol)
    return loadings.T @ loadings


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    ("variables", "approximation"), [("x", ""), ("x, z", ""), ("x", ", k = 600, c = 2"), ("x, z", ", k = 50, c = 1.5")]
)
def test_gp_prior_covariance_matches_kernel(kernel, variables, approximation):
    data, label = make_term_data(12), "gp" + variables.replace(", ", "")
    model = build_term_model(f"gp({variables}, cov = '{kernel}'{approximation})", data)
    points = data[variables.split(", ")].to_numpy()
    expected = 1.5**2 * KERNELS[kernel](cdist(points, points) / pdist(points).max() / 0.4)
    # A rough kernel has spectral density at frequencies above those of any basis of practical size.
    tolerance = {"exponential": 0.12, "matern32": 0.01}.get(kernel, 0.004) if approximation else 1e-8
    actual = compute_prior_covariance(model, {f"sdgp_{label}": 1.5, f"lscale_{label}": 0.4})
    np.testing.assert_allclose(actual, expected, atol=tolerance)


@pytest.mark.parametrize("approximation", ["", ", k = 40, c = 2"])
def test_anisotropic_gp_with_numeric_by_matches_kernel(approximation):
    data = make_term_data(12)
    model = build_term_model(f"gp(x, z, iso = FALSE, by = w, scale = FALSE{approximation})", data)
    points = data[["x", "z"]].to_numpy() / [1.5, 3]
    expected = np.outer(data.w, data.w) * KERNELS["exp_quad"](cdist(points, points))
    actual = compute_prior_covariance(model, {"sdgp_gpxzw": 1, "lscale_gpxzwx": 1.5, "lscale_gpxzwz": 3})
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_exact_gp_at_new_points_has_conditional_distribution():
    data = pd.DataFrame({"x": [0.0, 1, 3, 3, 9, 5], "f": list("aaaabb"), "y": 0.0})
    model = build_term_model("0 + gp(x, by = f, scale = FALSE, cov = 'matern32')", data)
    draw = make_random_draws(model, 1).assign(sdgp_gpxfa=2.0, lscale_gpxfa=1.5)
    post = model.from_draws(pd.concat([draw] * 3000, ignore_index=True))
    fitted_values = post.posterior_epred()[0]
    newdata = pd.DataFrame({"x": [1.8, 2.2, 1.8, 1, 9], "f": list("aaaab")})
    predictions = post.posterior_epred(newdata, seed=1)
    x = np.array([0, 1, 3, 1.8, 2.2])
    covariance = 4 * KERNELS["matern32"](np.abs(x[:, None] - x) / 1.5)
    weights = np.linalg.solve(covariance[:3, :3], covariance[:3, 3:]).T
    np.testing.assert_allclose(predictions[:, :2].mean(axis=0), weights @ fitted_values[:3], atol=0.06)
    np.testing.assert_allclose(
        np.cov(predictions[:, :2].T), covariance[3:, 3:] - weights @ covariance[:3, 3:], rtol=0.1
    )
    # The third point repeats the first, and the last two are training points.
    expected = np.column_stack([predictions[:, 0], np.tile(fitted_values[[1, 4]], (3000, 1))])
    np.testing.assert_array_equal(predictions[:, 2:], expected)


def test_approximate_gp_beyond_boundary_raises():
    model = build_term_model("gp(x, k = 5)")
    with pytest.raises(fs.FrmstanError, match=r"Row 2 lies beyond the boundary .* Refit with c = 2.97"):
        model.from_draws(make_random_draws(model)).posterior_epred({"x": [1.0, 9.0]})
    wider_model = build_term_model("gp(x, k = 12, c = 2.97)")
    wider_post = wider_model.from_draws(make_random_draws(wider_model))
    assert np.isfinite(wider_post.posterior_epred({"x": [1.0, 9.0]})).all()


@pytest.mark.parametrize("dimension", [1, 2, 5])
def test_compute_max_distance_matches_pdist(dimension):
    points = np.random.default_rng(dimension).gamma(2, size=(2500, dimension))
    assert compute_max_distance(points) == pytest.approx(pdist(points).max(), rel=1e-12)


@pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")
def test_marginalized_gp_recovered_values_have_exact_posterior():
    data = make_term_data(30)
    constants = ((0.8, "sdgp", ""), (3, "lscale", "gpmonth"), (0.5, "sigma", ""))
    priors = [fs.set_prior(f"constant({value})", class_, coef) for value, class_, coef in constants]
    model = build_term_model("0 + w + gp(month, scale = FALSE)", data, prior=[*priors, fs.set_prior("normal(0, 1)")])
    assert model.choices["integrate out gp(month, scale = FALSE)"]
    predictions = model.sample(seed=1, chains=2, progress=False).posterior_epred()
    month = data.month.to_numpy()
    prior_covariance = 0.8**2 * KERNELS["exp_quad"](np.subtract.outer(month, month) / 3) + np.outer(data.w, data.w)
    gain = prior_covariance @ np.linalg.inv(prior_covariance + 0.5**2 * np.eye(30))
    np.testing.assert_allclose(predictions.mean(axis=0), gain @ data.y, atol=0.03)
    np.testing.assert_allclose(predictions.var(axis=0), np.diag(prior_covariance - gain @ prior_covariance), rtol=0.2)
