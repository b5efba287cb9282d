"""K-fold cross-validation that holds out whole series, against multivariate normal and Student-t densities."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, stats
from support.synthetic_draws import make_synthetic_draws

import frmstan as fs
from frmstan.comparison.series import build_held_out_quantity, merge_partitions
from frmstan.prediction.context import PredictionContext

pytestmark = pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")
TIMES = {"c": [1, 2, 3], "a": [1, 2, 3, 4], "d": [2, 3, 4], "b": [1, 2, 3, 4], "e": [1, 3, 4], "f": [2]}
PARAMETERS = {"ar[1]": 0.6, "ma[1]": -0.3, "cosy": 0.4, "sigma": 1.5, "nu": 5}
CORRELATION = linalg.toeplitz([1, 0.5, 0.1, -0.2])


def make_data(times=TIMES):
    rng = np.random.RandomState(1)
    data = pd.DataFrame([(group, time) for group in times for time in times[group]], columns=["g", "t"])
    data = data.assign(y=rng.normal(1, 2, len(data)), x=rng.normal(size=len(data)))
    return data.sample(frac=1, random_state=1, ignore_index=True)


def make_posterior(formula, family="gaussian", data=None):
    """Return a posterior of `formula` whose residual parameters are those of `PARAMETERS` and `CORRELATION`."""
    model = fs.Model(formula, make_data() if data is None else data, family)
    draws = make_synthetic_draws(model, 1, 3)
    values = PARAMETERS | {f"cortime__{i + 1}__{j + 1}": CORRELATION[i, j] for j in range(4) for i in range(j)}
    return model.from_draws(draws.assign(**{name: value for name, value in values.items() if name in draws}))


def build_covariance(term, times):
    """Return the residual covariance of `term` at `times`, for a sigma of 1."""
    indices = np.array(times) - 1
    if term.startswith(("cosy", "unstr")):
        return (CORRELATION if "unstr" in term else 0.4 + 0.6 * np.eye(4))[np.ix_(indices, indices)]
    phi, theta = 0.6 * term.startswith("ar"), -0.3 * ("ma(" in term)
    length = 200 if "cov" in term else 4  # a stationary series started long before its first row
    impulse_response = np.r_[1, (phi + theta) * phi ** np.arange(length - 1)]
    factor = np.tril(linalg.toeplitz(impulse_response))[length - 4 + indices - indices[0]]
    return factor @ factor.T


@pytest.mark.parametrize(
    ("term", "family"),
    [
        *((f"{name}(t, g, cov = TRUE)", "gaussian") for name in ("ar", "ma", "arma")),
        *((f"{name}(t, g)", "gaussian") for name in ("ar", "ma", "arma", "cosy", "unstr")),
        *((term, "student") for term in ("arma(t, g, cov = TRUE)", "cosy(t, g)", "unstr(t, g)")),
    ],
)
def test_held_out_quantity_sums_to_joint_density_of_each_series(term, family):
    data = make_data()
    post = make_posterior(f"y ~ x + {term}", family, data[data["g"] < "c"])
    held_out = data[data["g"] >= "c"]
    context = PredictionContext(post.draws, held_out)
    values = context.evaluator.compute_array(build_held_out_quantity(context))[0]
    residuals = held_out["y"] - post.as_matrix(["b_Intercept", "b_x"])[0] @ [np.ones(len(held_out)), held_out["x"]]
    for group, rows in held_out.sort_values("t").groupby("g"):
        scale = 1.5**2 * build_covariance(term, TIMES[group])
        distribution = stats.multivariate_t(shape=scale, df=5 if family == "student" else np.inf)
        assert values[held_out["g"] == group].sum() == pytest.approx(distribution.logpdf(residuals[rows.index]))


@pytest.mark.parametrize(
    ("formula", "terms"),
    [
        ("bf(y ~ ar(t, g, cov = TRUE)) + bf(x ~ cosy(t, g)) + set_rescor(FALSE)", ("ar(cov)", "cosy")),
        ("bf(y ~ ar(t, g)) + bf(x ~ ar(t, g, cov = TRUE)) + set_rescor(FALSE)", ("ar", "ar(cov)")),
    ],
)
def test_held_out_quantity_of_two_responses_sums_to_joint_density_of_each_series(formula, terms):
    data = make_data()
    model, held_out = fs.Model(formula, data[data["g"] < "c"]), data[data["g"] >= "c"]
    draws = make_synthetic_draws(model, 1, 1)
    values = {"b": 0.0, "ar": 0.6, "cosy": 0.4, "sigma": 1.5}
    post = model.from_draws(draws.assign(**{name: values[name.partition("_")[0]] for name in draws}))
    context = PredictionContext(post.draws, held_out)
    log_lik = context.evaluator.compute_array(build_held_out_quantity(context))[0]
    for group, rows in held_out.sort_values("t").groupby("g"):
        covariance = 1.5**2 * linalg.block_diag(*(build_covariance(term, TIMES[group]) for term in terms))
        expected = stats.multivariate_normal.logpdf(np.r_[rows["y"], rows["x"]], cov=covariance)
        assert log_lik[held_out["g"] == group].sum() == pytest.approx(expected)


@pytest.fixture(scope="module")
def conjugate_posts():
    """Fits with and without autocorrelation, in which only the intercept is unknown."""
    prior = fs.set_prior("normal(0, 2)", "Intercept")
    models = [
        fs.Model(
            "y ~ ar(t, g, cov = TRUE); sigma = 1.5", make_data(), prior=prior + fs.set_prior("constant(0.6)", "ar")
        ),
        fs.Model("y ~ 1; sigma = 1.5", make_data(), prior=prior),
    ]
    return [model.sample(chains=2, draws=1000, seed=1, cores=1, progress=False) for model in models]


def test_kfold_under_residual_structure_matches_conditional_normal(conjugate_posts):
    data = make_data().reset_index().sort_values(["g", "t"])
    blocks = [1.5**2 * build_covariance("ar(cov)", TIMES[group]) for group in sorted(TIMES)]
    covariance, y = 4 + linalg.block_diag(*blocks), data["y"].to_numpy()

    def compute_log_density(mask):
        return stats.multivariate_normal.logpdf(y[mask], cov=covariance[np.ix_(mask, mask)])

    result = conjugate_posts[0].kfold(3, seed=1)
    folds, groups = result.folds[data["index"]], data["g"].to_numpy()
    assert (pd.Series(folds).groupby(groups).nunique() == 1).all()
    training_masks = {group: folds != folds[groups == group][0] for group in sorted(TIMES)}
    expected = [
        compute_log_density(mask | (groups == g)) - compute_log_density(mask) for g, mask in training_masks.items()
    ]
    assert_allclose(result.pointwise["elpd_kfold"], expected, atol=0.08)
    assert result.p > 0
    table = fs.compare(correlated=result, independent=conjugate_posts[1])
    assert table.loc["correlated", "elpd_kfold"] == result.elpd
    assert np.isfinite(table.loc["independent", "se_diff"])


@pytest.mark.parametrize(
    ("formula", "arguments", "message"),
    [
        ("y ~ ar(t, g)", {"folds": np.arange(18) % 2}, "must omit whole series"),
        ("y ~ ar(t, g)", {"group": "t"}, "group varies within a series"),
        ("y ~ ar(t, g)", {"joint": "obs"}, "scored jointly"),
        ("y ~ ar(t, g)", {"K": 7}, "from 2 to 6"),
        ("y ~ ar()", {}, "one series"),
    ],
)
def test_kfold_that_splits_series_raises(formula, arguments, message):
    with pytest.raises(fs.FrmstanError, match=message):
        make_posterior(formula).kfold(**arguments)


def test_kfold_without_training_rows_at_unstr_time_raises():
    post = make_posterior("y ~ unstr(t, g)", data=make_data({"a": [1, 2, 3], "b": [1, 3], "c": [1, 3]}))
    with pytest.raises(fs.FrmstanError, match="no row at one of the times"):
        post.kfold()


def test_kfold_with_dropped_rows_as_time_steps_raises():
    data = make_data().sort_values(["g", "t"], ignore_index=True)
    data.loc[1, "y"] = np.nan
    with pytest.raises(fs.FrmstanError, match="Pass a time column"):
        make_posterior("y ~ ar(gr = g)", data=data).kfold()


def test_merge_partitions_joins_sets_that_share_a_row():
    merged = merge_partitions([np.array([0, 0, 1, 1, 2, 3]), None, np.array([0, 1, 1, 2, 2, 3])])
    assert_array_equal(merged, [0, 0, 0, 0, 0, 1])
