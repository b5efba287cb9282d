"""`car()`, against the multivariate normal density of its precision matrix."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats
from support.group_cases import (
    DATA,
    DATA2,
    build_group_model,
    compute_log_density_at_draws,
    draw_with_implied_log_density,
    make_path_adjacency,
    make_random_draws,
)

import frmstan as fs

AREA_DATA = pd.DataFrame({"y": np.random.default_rng(0).normal(20, 5, 12)})


@pytest.mark.parametrize("car_type", ["escar", "icar", "esicar"])
def test_car_log_density_matches_precision_matrix(car_type):
    draw, actual = draw_with_implied_log_density(build_group_model(f"y ~ car(W, gr = g, type = '{car_type}')"), "rcar")
    adjacency, effects = DATA2["W"].to_numpy(), draw.filter(like="rcar").to_numpy()[0]
    precision = np.diag(adjacency.sum(axis=1)) - (draw["car"][0] if car_type == "escar" else 1) * adjacency
    if car_type == "icar":
        precision = precision + 1 / (0.001 * 6) ** 2  # the soft sum-to-zero constraint
    covariance = draw["sdcar"][0] ** 2 * np.linalg.pinv(precision, rcond=1e-12)
    assert actual == pytest.approx(stats.multivariate_normal(cov=covariance, allow_singular=True).logpdf(effects))


@pytest.mark.parametrize("car_type", ["escar", "esicar", "icar", "bym2"])
def test_car_weights_enter_precision_matrix(car_type):
    weights = make_path_adjacency(12) * np.add.outer(np.arange(12), np.arange(12)) / 7
    laplacian = np.diag(weights.sum(axis=1)) - weights
    model = fs.Model(f"y ~ car(M, type = '{car_type}')", AREA_DATA, data2={"M": weights})
    if car_type == "bym2":
        assert model.standata()["car_scale"] == pytest.approx(stats.gmean(np.diagonal(np.linalg.pinv(laplacian))))
        return
    draws = make_random_draws(model, 2).assign(sdcar=1.0, car=0.6)
    precision = laplacian + {"escar": 0.4 * weights, "esicar": 0, "icar": 1 / (0.001 * 12) ** 2}[car_type]
    effects = draws.filter(like="rcar").to_numpy()
    expected = -0.5 * np.einsum("si,ij,sj->s", effects, precision, effects)
    np.testing.assert_allclose(np.diff(compute_log_density_at_draws(model, draws, "latent")), np.diff(expected))


def test_bym2_scale_matches_brms():
    data, adjacency = DATA.assign(g=DATA["g"].str[1:].astype(int) + 1), sparse.csr_array(make_path_adjacency(6))
    model = build_group_model("y ~ car(W, gr = g, type = 'bym2')", data=data, data2={"W": adjacency})
    assert model.standata()["car_scale"] == pytest.approx(0.8855032, abs=2e-7)  # brms's standata() for this graph


def test_car_row_standardized_weights_raise():
    adjacency = make_path_adjacency(12)
    with pytest.raises(fs.FrmstanError, match=r"must be symmetric.* pass \(M > 0\)"):
        fs.Model("y ~ car(M)", AREA_DATA, data2={"M": adjacency / adjacency.sum(axis=1, keepdims=True)})


def test_car_prediction_for_new_area_raises():
    model = build_group_model("y ~ car(W, gr = g)")
    with pytest.raises(fs.FrmstanError, match="new areas 'g9'"):
        model.from_draws(make_random_draws(model)).posterior_epred({"g": ["g9"]})


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("car(A, gr = g)", "must be an adjacency matrix"),
        ("car(W)", "neither the index nor any column"),
        ("car(K)", "a row and a column for each row"),
        ("x:car(W, gr = g)", "interaction"),
    ],
)
def test_car_invalid_term_raises(term, message):
    with pytest.raises(fs.FrmstanError, match=message):
        build_group_model(f"y ~ {term}")
