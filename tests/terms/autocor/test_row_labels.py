"""Matrices in `data2` with one row per observation are matched to the data by label."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats
from support.group_cases import (
    compute_log_density_at_draws,
    make_decaying_covariance,
    make_path_adjacency,
    make_random_draws,
)

import frmstan as fs

LABELS = [f"site{number}" for number in range(12)]
DATA = pd.DataFrame({"y": np.random.default_rng(0).normal(20, 5, 12), "site": LABELS}, LABELS)
ORDER = np.random.default_rng(1).permutation(12)
MATRICES = {
    "fcor": make_decaying_covariance(12),
    "sar": make_path_adjacency(12) / make_path_adjacency(12).sum(axis=1, keepdims=True),
    "car": make_path_adjacency(12),
}


def compute_log_density(formula, data, matrix):
    """Return the log density at fixed parameters. Each `car()` effect is a function of its row's response."""
    model = fs.Model(formula, data, data2={"M": matrix})
    effects = {f"rcar[{number}]": y / 10 for number, y in enumerate(model.data["y"], 1)}
    values = {"b_Intercept": [15.0], "sigma": 4.0, "lagsar": 0.3, "car": 0.7, "sdcar": 2.0, **effects}
    return compute_log_density_at_draws(model, pd.DataFrame(values), "likelihood", "latent")


@pytest.mark.parametrize("function", MATRICES)
def test_row_matrix_shuffled_rows_match_by_index(function):
    formula, matrix = f"y ~ {function}(M)", MATRICES[function]
    expected = compute_log_density(formula, DATA, matrix)
    labeled = pd.DataFrame(matrix, LABELS, LABELS)
    for data2 in (labeled, labeled.iloc[::-1], xr.DataArray(labeled)):
        assert compute_log_density(formula, DATA.iloc[ORDER].drop(columns="site"), data2) == pytest.approx(expected)
    for first_number in (0, 1):
        numbers = np.arange(12) + first_number
        numbered = pd.DataFrame(matrix, numbers, numbers).iloc[ORDER, ORDER]
        assert compute_log_density(formula, DATA.reset_index(drop=True), numbered) == pytest.approx(expected)


@pytest.mark.parametrize("function", ["fcor", "sar"])
def test_row_matrix_default_index_matches_by_column(function):
    expected = compute_log_density(f"y ~ {function}(M)", DATA, MATRICES[function])
    data, labeled = DATA.iloc[ORDER].reset_index(drop=True), pd.DataFrame(MATRICES[function], LABELS, LABELS)
    assert compute_log_density(f"y ~ {function}(M)", data, labeled) == pytest.approx(expected)
    with_other_labels = data.assign(nearest=LABELS)
    assert compute_log_density(f"y ~ {function}(M, gr = site)", with_other_labels, labeled) == pytest.approx(expected)


@pytest.mark.parametrize("labeled", [DATA[["y"]], DATA.reset_index(drop=True)], ids=["index", "column"])
def test_fcor_subset_of_labels_survives_saving_and_simulating(labeled, tmp_path):
    data, matrix = labeled.iloc[ORDER[:7]], pd.DataFrame(make_decaying_covariance(12), LABELS, LABELS)
    model = fs.Model("y ~ fcor(M)", data, data2={"M": matrix})
    draws = pd.DataFrame({"b_Intercept": [15.0], "sigma": 4.0})
    model.from_draws(draws).save(tmp_path / "fcor.fit")
    distribution = stats.multivariate_normal(np.full(7, 15), 16 * matrix.iloc[ORDER[:7], ORDER[:7]])
    simulated = model.simulate(1, draws, seed=1)[0]
    for rebuilt, rows in ((fs.load(tmp_path / "fcor.fit").model, data), (model.update(data=simulated), simulated)):
        assert compute_log_density_at_draws(rebuilt, draws, "likelihood") == pytest.approx(
            distribution.logpdf(rows["y"])
        )


def test_fcor_dropped_row_needs_no_label():
    data, matrix = DATA.assign(y=DATA["y"].mask(DATA["site"] == "site0")), make_decaying_covariance(11)
    labeled = pd.DataFrame(matrix, LABELS[1:], LABELS[1:])
    with pytest.warns(fs.FrmstanWarning, match="Dropped 1"):
        density = compute_log_density("y ~ fcor(M)", data.iloc[ORDER], labeled)
    assert density == pytest.approx(compute_log_density("y ~ fcor(M)", DATA.iloc[1:], matrix))


@pytest.mark.parametrize(
    ("term", "data", "labels", "message"),
    [
        ("fcor(M)", DATA[["y"]].reset_index(drop=True), LABELS, "neither the index nor any column"),
        ("fcor(M)", DATA[["y"]].rename({"site3": "other"}), LABELS, "neither the index nor any column"),
        ("fcor(M)", DATA[["y"]].rename({"site3": "site4"}), LABELS, "neither the index nor any column"),
        ("fcor(M)", DATA.reset_index(drop=True).assign(id=ORDER + 1), range(1, 13), "in different orders"),
        ("fcor(M, gr = site)", DATA.assign(site="site1"), LABELS, "its own label"),
        ("fcor(M)", DATA.reset_index(drop=True).iloc[ORDER], None, "default labels"),
        ("propto(0 + site | g, M)", DATA.assign(g=[1, 2] * 6), None, "not in their natural order"),
    ],
)
def test_row_matrix_unmatched_labels_raise(term, data, labels, message):
    with pytest.raises(fs.FrmstanError, match=message):
        fs.Model(f"y ~ {term}", data, data2={"M": pd.DataFrame(make_decaying_covariance(12), labels, labels)})


def write_and_read(data, writer, path):
    getattr(data, writer)(path)
    return fs.read_data(path)


@pytest.mark.parametrize("writer", ["to_csv", "to_parquet"])
def test_row_matrix_file_row_names_match_labels(writer, tmp_path):
    table = write_and_read(DATA[["y"]].assign(x=np.arange(12.0)).iloc[ORDER], writer, tmp_path / "data")
    labeled = pd.DataFrame(MATRICES["fcor"], LABELS, LABELS)
    expected = compute_log_density("y ~ fcor(M)", DATA, MATRICES["fcor"])
    assert compute_log_density("y ~ fcor(M)", table, labeled) == pytest.approx(expected)
    model = fs.Model("y ~ . + fcor(M)", table, data2={"M": labeled})
    post = model.from_draws(make_random_draws(model))
    post.save(tmp_path / "saved.fit")
    assert list(post.fixef().index) == ["Intercept", "x"]
    np.testing.assert_allclose(fs.load(tmp_path / "saved.fit").log_lik(), post.log_lik())


@pytest.mark.parametrize("writer", ["to_csv", "to_parquet"])
def test_row_matrix_shuffled_file_row_numbers_raise_until_named(writer, tmp_path):
    numbers = np.arange(1, 13)
    table = write_and_read(DATA[["y"]].set_axis(numbers).iloc[ORDER], writer, tmp_path / "data")
    numbered = pd.DataFrame(MATRICES["fcor"], numbers, numbers)
    with pytest.raises(fs.FrmstanError, match=r"'\.row_names', 'the index' contain those labels in different orders"):
        compute_log_density("y ~ fcor(M)", table, numbered)
    expected = compute_log_density("y ~ fcor(M)", DATA, MATRICES["fcor"])
    assert compute_log_density("y ~ fcor(M, gr = .row_names)", table, numbered) == pytest.approx(expected)
