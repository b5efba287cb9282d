"""Marginal means and survival curves of pooled, saved and pickled fits."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from support.synthetic_draws import make_synthetic_posterior

import frmstan as fs
from frmstan.api.posterior import wrap_draws
from frmstan.draws.pooling import pool_draws

KIDNEY = fs.load_dataset("kidney")
MODEL = fs.Model("time | cens(censored) ~ sex + scale(age)", KIDNEY, "weibull")
AGES, TIMES = np.array([20, 60]), np.array([30, 200])


def compute_closed_forms(coefficients, shapes):
    """Return the log means of females at `AGES`, and their survival at `TIMES`, for `coefficients` and `shapes`."""
    design = np.column_stack([np.ones((2, 2)), (AGES - KIDNEY.age.mean()) / KIDNEY.age.std()])
    log_means = coefficients @ design.T
    scales = np.exp(log_means) / special.gamma(1 + 1 / shapes)
    return log_means, stats.weibull_min.sf(TIMES, shapes[..., None], scale=scales[..., None]).reshape(len(shapes), -1)


def compute_tables(fit):
    return fit.emmeans("age", at={"age": AGES, "sex": "female"}), fit.survival({"age": AGES, "sex": "female"}, TIMES)


@pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")
def test_estimates_of_pooled_fit_match_closed_form_after_loading(tmp_path):
    imputations = [KIDNEY, KIDNEY.assign(age=KIDNEY.age.where(KIDNEY.index % 4 > 0, 80))]
    pooled = fs.sample_many(MODEL, imputations, imputed=True, chains=1, draws=30, seed=1, progress=False).pool()
    coefficients = pooled.as_matrix(["b_Intercept", "b_sexfemale", "b_scaleage"])
    expected = compute_closed_forms(coefficients, pooled.as_matrix("shape"))
    assert len(coefficients) == 60
    pooled.save(tmp_path / "pooled.fit")
    for fit in (pooled, fs.load(tmp_path / "pooled.fit"), pickle.loads(pickle.dumps(pooled))):
        for table, values in zip(compute_tables(fit), expected, strict=True):
            assert_allclose(table.draws, values)


def test_estimates_of_ml_fit_keep_values_and_errors_after_pickling():
    fit = MODEL.mle()
    for table, expected in zip(compute_tables(pickle.loads(pickle.dumps(fit))), compute_tables(fit), strict=True):
        assert_allclose(table[["Estimate", "Est.Error"]], expected[["Estimate", "Est.Error"]], rtol=1e-6)


def make_pooled_posterior(*imputations):
    """Return a posterior for each of `imputations`, and their pooled posterior."""
    fits = [make_synthetic_posterior(MODEL.refitted_to(data), 1, 5) for data in imputations]
    return fits, wrap_draws(pool_draws({index: fit.draws for index, fit in enumerate(fits)}))


@pytest.mark.parametrize(
    "compute_table",
    [
        lambda fit, **options: fit.avg_predictions(by="sex", **options),
        lambda fit, **options: fit.avg_comparisons(**options),
        lambda fit, **options: fit.avg_slopes(by="sex", pairwise=True, **options),
        lambda fit, **options: fit.survival(times=[0.5, 2], at={"sex": ["male", "female"]}, **options),
    ],
)
def test_averages_of_pooled_fit_use_data_of_each_draw(compute_table):
    fits, pooled = make_pooled_posterior(KIDNEY, KIDNEY.assign(age=KIDNEY.age + 20, sex=KIDNEY.sex.array[::-1]))
    expected = np.vstack([compute_table(fit).draws for fit in fits])
    assert_allclose(compute_table(pooled).draws, expected, rtol=1e-6)
    assert_allclose(compute_table(pooled, draw_ids=[7, 1, 9]).draws, expected[[7, 1, 9]], rtol=1e-6)


def test_averages_of_pooled_fit_with_different_subgroups_raise():
    with pytest.raises(fs.FrmstanError, match="differ between the imputed data sets"):
        make_pooled_posterior(KIDNEY, KIDNEY.assign(age=KIDNEY.age + 1))[1].avg_predictions(by="age")
