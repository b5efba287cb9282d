"""Non-linear formulas that call Stan functions."""

import numpy as np
import pandas as pd
import pytest
from scipy import special
from support.synthetic_draws import make_synthetic_posterior

import frmstan as fs
from frmstan.user_code.solver_limits import limit_solver_steps

FUNCTIONS = fs.stanvar(
    block="functions",
    scode="""
    vector compute_rates(real t, vector amounts, real ka, real ke) {
      return [-ka * amounts[1], ka * amounts[1] - ke * amounts[2]]';
    }
    real solve_amount(real t, int tablets, real log_ka, real log_ke) {
      return ode_rk45(compute_rates, [10.0 * tablets, 0]', 0, {t}, exp(log_ka), exp(log_ke))[1, 2];
    }
    real compute_amount(real t, int tablets, real ka, real ke) {
      return 10 * tablets * ka / (ka - ke) * (exp(-ke * t) - exp(-ka * t));
    }
    vector accumulate(vector a, array[] int counts, int shift) {
      return cumulative_sum(a .* to_vector(counts)) + shift;
    }
    """,
)
CLOSED_FORM = "10 * tablets * exp(a) / (exp(a) - exp(e)) * (exp(-exp(e) * t) - exp(-exp(a) * t))"
PRIORS = fs.set_prior("normal(0.5, 0.3)", nlpar="a") + fs.set_prior("normal(-1.5, 0.3)", nlpar="e")
DATA = pd.DataFrame({"t": np.tile([0.5, 1, 2, 4, 8, 12], 2), "tablets": np.repeat([1, 2], 6)})
DATA["y"] = DATA.eval(CLOSED_FORM, local_dict={}, resolvers=[{"a": 0.5, "e": -1.5}]) + np.random.default_rng(1).normal(
    0, 0.3, 12
)


def make_model(curve, parameters="a + e", prior=None, **options):
    return fs.Model(
        fs.bf(f"y ~ {curve}", f"{parameters} ~ 1", nl=True, **options), DATA, prior=prior, stanvars=FUNCTIONS
    )


def test_nonlinear_formula_with_ode_solver_matches_closed_form(tmp_path):
    model, twin = make_model("solve_amount(t, tablets, a, e)", prior=PRIORS), make_model(CLOSED_FORM, prior=PRIORS)
    posterior = model.sample(chains=1, warmup=150, draws=150, seed=1, progress=False, backend="stanli", init=0)
    np.testing.assert_allclose(posterior.fixef().iloc[:, 0], twin.mle().fixef().iloc[:, 0], atol=0.05)
    posterior.save(tmp_path / "fit")
    loaded, expected = fs.load(tmp_path / "fit"), twin.from_draws(posterior.as_draws(), "own")
    newdata = pd.DataFrame({"t": [0.1, 20], "tablets": [5, 3]})
    np.testing.assert_allclose(loaded.posterior_epred(newdata), expected.posterior_epred(newdata), rtol=1e-4)
    effects = loaded.conditional_effects("t", resolution=5)["t"]
    expected_effects = expected.conditional_effects("t", resolution=5, conditions={"tablets": effects.tablets[0]})["t"]
    np.testing.assert_allclose(effects["estimate__"], expected_effects["estimate__"], rtol=1e-4)
    with pytest.raises(fs.FrmstanError, match="takes an integer here"):
        loaded.posterior_epred(newdata.assign(tablets=1.5))


def test_nonlinear_formula_with_stan_function_mle_matches_inline_formula():
    fit, expected = (make_model(curve).mle() for curve in ("compute_amount(t, tablets, exp(a), exp(e))", CLOSED_FORM))
    np.testing.assert_allclose(fit.fixef(), expected.fixef(), rtol=1e-4)


def test_nonlinear_formula_without_loop_passes_all_rows(tmp_path):
    model = make_model("accumulate(a, tablets, 3) + t", "a", loop=False)
    make_synthetic_posterior(model).save(tmp_path / "fit")
    posterior = fs.load(tmp_path / "fit")
    a = posterior.as_draws()["b_a_Intercept"].to_numpy()[:, None]
    for rows in (DATA, DATA[4:9]):
        expected = a * np.cumsum(rows.tablets.to_numpy()) + 3 + rows.t.to_numpy()
        np.testing.assert_allclose(posterior.posterior_epred(rows), expected)
    totals, residuals = np.cumsum(DATA.tablets), DATA.y - 3 - DATA.t
    assert model.mle().estimates["b_a_Intercept"] == pytest.approx(totals @ residuals / (totals @ totals), rel=1e-4)
    sampled = model.sample(chains=1, warmup=150, draws=150, seed=1, progress=False, backend="stanli")
    assert sampled.fixef().iloc[0, 0] == pytest.approx(totals @ residuals / (totals @ totals), abs=0.08)


def test_nonlinear_formula_with_other_stan_built_in_matches_scipy():
    posterior = make_synthetic_posterior(make_model("gamma_p(exp(a), t)", "a"))
    a = posterior.as_draws()["b_a_Intercept"].to_numpy()[:, None]
    np.testing.assert_allclose(posterior.posterior_epred(), special.gammainc(np.exp(a), DATA.t.to_numpy()))


@pytest.mark.parametrize(
    ("curve", "message"),
    [
        ("solve_amount(t, a)", r"like 'real solve_amount\(real, real\)'.*but found 'real solve_amount\(real t, int"),
        ("solve_amount(t, t, a, a)", "takes an integer here, but"),
        ("solve_amount(t, a, a, a)", "cannot depend on a parameter"),
        ("accumulate(a, tablets, 1)", "set loop=False"),
        ("normal_rng(a, 1)", "Unknown function"),
    ],
)
def test_nonlinear_formula_with_mismatched_call_raises(curve, message):
    with pytest.raises(fs.FrmstanError, match=message):
        make_model(curve, "a")


def test_limit_solver_steps_with_nested_arguments_adds_control_arguments():
    source = "x = ode_rk45(f, [1, 2]', 0, {t, u}, g(a, b)); y = ode_ckrk(f, z, 0, ts); // ode_rk45(\nw = 1;"
    assert limit_solver_steps(source, source) == (
        "x = ode_rk45_tol(f, [1, 2]', 0, {t, u}, 1e-6, 1e-6, 2000, g(a, b)); "
        "y = ode_ckrk_tol(f, z, 0, ts, 1e-6, 1e-6, 2000); // ode_rk45(\nw = 1;"
    )
