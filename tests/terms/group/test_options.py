"""The options of `gr()` and `mm()`, and their matrices in `data2`, against densities and moments from SciPy."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support.group_cases import (
    DATA,
    DATA2,
    GROUP_LEVELS,
    build_group_model,
    compute_log_density_at_draws,
    draw_with_implied_log_density,
    make_decaying_covariance,
    make_random_draws,
)

import frmstan as fs

DRAW_COUNT = 40_000


def make_single_draw(model, **fixed_values):
    return make_random_draws(model, 1).assign(**fixed_values)


def make_constant_posterior(model, draw):
    """Return a posterior of `model` that repeats the one row of `draw`."""
    return model.from_draws(draw.loc[[0] * DRAW_COUNT].reset_index(drop=True))


def get_group_effects(draw, coefficient="Intercept"):
    return draw[[f"r_g[{level},{coefficient}]" for level in GROUP_LEVELS]].to_numpy()[0]


def test_group_term_with_reserved_intercept_keeps_every_factor_level():
    (block,) = build_group_model("y ~ (0 + Intercept + arm | g)").ir.blocks
    assert [coefficient.label for coefficient in block.coefficients] == ["Intercept", "armctl", "armnewdrug"]


def test_gr_cor_and_id_match_bar_syntax():
    def generate_code(formula):
        return build_group_model(formula).stancode().split("data {")[1]

    assert generate_code("y ~ (x | gr(g, cor = FALSE))") == generate_code("y ~ (x || g)")
    expected = generate_code("y ~ (1 | p | g); sigma ~ (1 | p | g)")
    assert generate_code("y ~ (1 | gr(g, id = 'p')); sigma ~ (1 | p | g)") == expected


def test_gr_with_cov_and_by_gives_kronecker_covariance_scaled_by_stratum():
    draw, actual = draw_with_implied_log_density(build_group_model("y ~ (x | gr(g, by = arm, cov = A))"), "r")
    cholesky_factors = []
    for arm in ["armctl"] * 3 + ["armnewdrug"] * 3:
        sds = draw[[f"sd_g__Intercept:{arm}", f"sd_g__x:{arm}"]].to_numpy()[0]
        rho = draw[f"cor_g__Intercept:{arm}__x:{arm}"][0]
        cholesky_factors.append(sds[:, None] * np.linalg.cholesky([[1, rho], [rho, 1]]))
    matrix = make_decaying_covariance(7)
    covariance = np.block(
        [[matrix[i, j] * cholesky_factors[i] @ cholesky_factors[j].T for j in range(6)] for i in range(6)]
    )
    effects = np.column_stack([get_group_effects(draw), get_group_effects(draw, "x")]).ravel()
    assert actual == pytest.approx(stats.multivariate_normal(cov=covariance).logpdf(effects))


def test_gr_student_effects_of_each_level_are_multivariate_t():
    model = build_group_model("y ~ (x || gr(g, dist = 'student'))")
    draw = make_single_draw(model, df_g=9.0)
    sds = draw[["sd_g__Intercept", "sd_g__x"]].to_numpy()[0]
    standardized = np.column_stack([get_group_effects(draw), get_group_effects(draw, "x")]) / sds
    expected = stats.multivariate_t([0, 0], df=9).logpdf(standardized).sum()
    assert compute_log_density_at_draws(model, draw, "latent") == pytest.approx(expected)

    post = make_constant_posterior(model, draw)
    predictions = post.posterior_epred({"g": ["new"], "x": [1.0]}, allow_new_levels=True, seed=1)[:, 0]
    assert stats.kstest(predictions, stats.t(9, draw["b_Intercept"][0], np.hypot(*sds)).cdf).pvalue > 0.001


def test_gr_cov_new_level_is_conditioned_on_fitted_levels():
    model = build_group_model("y ~ 0 + (1 | gr(g, cov = A))")
    draw, matrix = make_single_draw(model, sd_g__Intercept=2.0), make_decaying_covariance(7)
    newdata = {"g": ["unobserved", "unrelated"]}  # only the first has a row in A
    predictions = make_constant_posterior(model, draw).posterior_epred(newdata, allow_new_levels=True, seed=1)
    weights = np.linalg.solve(matrix[:6, :6], matrix[6, :6])
    np.testing.assert_allclose(predictions.mean(axis=0), [weights @ get_group_effects(draw), 0], atol=0.05)
    variances = [matrix[6, 6] - weights @ matrix[6, :6], np.diagonal(matrix)[:6].mean()]
    np.testing.assert_allclose(predictions.var(axis=0), 4 * np.array(variances), rtol=0.03)


def test_gr_by_new_level_uses_sd_and_levels_of_its_stratum():
    model = build_group_model("y ~ 0 + (1 | gr(g, by = arm))")
    draw = make_single_draw(model, **{"sd_g__Intercept:armctl": 1.0, "sd_g__Intercept:armnewdrug": 5.0})
    post, newdata = make_constant_posterior(model, draw), {"g": ["new", "new"], "arm": ["new drug", "ctl"]}
    predictions = post.posterior_epred(newdata, allow_new_levels=True, seed=1)
    np.testing.assert_allclose(predictions.std(axis=0), [5, 1], rtol=0.02)
    resampled = post.posterior_epred(newdata, allow_new_levels=True, sample_new_levels="uncertainty", seed=1)
    effects = get_group_effects(draw)
    assert set(resampled[:, 0]) == set(effects[3:]) and set(resampled[:, 1]) == set(effects[:3])


def test_mm_prediction_is_weighted_sum_over_shared_levels():
    model = build_group_model("y ~ 0 + (mmc(x, x2) | mm(g, h, weights = cbind(w1, w2)))")
    draw = make_single_draw(model)
    post, values = make_constant_posterior(model, draw), draw.iloc[0]
    newdata = {"g": ["g1", "new"], "h": ["g0", "new"], "w1": [1, 1], "w2": [3, 1], "x": [2, 0], "x2": [-1, 0]}
    at_fitted_levels, at_new_level = post.posterior_epred(newdata, allow_new_levels=True, seed=1).T
    first_effect = values["r_mmgh[g1,Intercept]"] + 2 * values["r_mmgh[g1,mmcxx2]"]
    second_effect = values["r_mmgh[g0,Intercept]"] - values["r_mmgh[g0,mmcxx2]"]
    assert at_fitted_levels[0] == pytest.approx(0.25 * first_effect + 0.75 * second_effect)
    assert at_new_level.std() == pytest.approx(values["sd_mmgh__Intercept"], rel=0.02)


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("(1 | gr(g, by = east))", "lie in several"),
        ("(1 | gr(g, by = arm)) + (0 + x | g)", "the same by"),
        ("(1 | p | gr(g, cov = A)) + (0 + x | p | g)", "the same options"),
        ("(1 | gr(g, cov = B))", "no matrix 'B'"),
        ("(1 | gr(arm, cov = A))", "no row for 'ctl'"),
        ("(1 | gr(g, cov = K))", "no labels"),
        ("(1 | gr(g, cov = W))", "positive definite"),
        ("(1 | gr(g, dist = 'cauchy'))", "'gaussian' or 'student'"),
        ("(1 | gr(g, pw = w1))", "not supported"),
        ("(1 | gr(g, h))", "one grouping"),
        ("(1 | gr(g):h)", "cannot be combined"),
        ("(1 | mm(g))", "two or more"),
        ("(1 | mm(g, h, weights = w1))", "cbind"),
        ("(1 | mm(g, h, weights = cbind(x, w1)))", "negative"),
        ("(mmc(x, x2) | g)", "each grouping factor of mm"),
    ],
)
def test_group_term_with_invalid_options_raises(term, message):
    with pytest.raises(fs.FrmstanError, match=message):
        build_group_model(f"y ~ {term}")


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (np.ones((2, 3)), "square"),
        (DATA2["A"].reset_index(), "only numbers"),
        (DATA2["A"].replace(1.0, np.nan), "missing"),
        (DATA2["A"].rename(index={"g1": "g0"}), "more than once"),
        (DATA2["A"].rename(index={"g1": "G1"}), "only one axis"),
        (DATA2["A"] + np.eye(7, k=1), "symmetric"),
    ],
)
def test_gr_cov_with_invalid_matrix_raises(matrix, message):
    with pytest.raises(fs.FrmstanError, match=message):
        build_group_model("y ~ (1 | gr(g, cov = A))", data2={"A": matrix})


def test_gr_cov_numeric_and_text_labels_match():
    data = DATA.assign(g=DATA["g"].str[1:].astype(int) * 10)
    labels = np.arange(7) * 10
    # A matrix read from a file has numeric row labels and text column labels.
    matrix = pd.DataFrame(make_decaying_covariance(7), index=labels, columns=map(str, labels)).iloc[::-1]
    cholesky_factor = build_group_model("y ~ (1 | gr(g, cov = A))", data=data, data2={"A": matrix}).standata()["L_A"]
    np.testing.assert_allclose(cholesky_factor @ cholesky_factor.T, make_decaying_covariance(7)[:6, :6])
