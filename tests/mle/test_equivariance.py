"""Maximum likelihood fits are equivariant under shifting and rescaling of the data."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special

import frmstan as fs
from frmstan.families.registry import get_families

pytestmark = pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")
ROW_COUNT = 120
FAMILY_NAMES = {family.name for family in get_families().values()}
LOCATION_FAMILIES = {"gaussian", "student", "skew_normal", "exgaussian", "gen_extreme_value"}
POSITIVE_FAMILIES = {"lognormal", "shifted_lognormal", "Gamma", "exponential", "weibull", "frechet", "inverse.gaussian"}
SCALE_FAMILIES = (
    LOCATION_FAMILIES | POSITIVE_FAMILIES | {"tweedie", "hurdle_gamma", "hurdle_lognormal", "hurdle_weibull"}
)
SCALE_FAMILIES |= {"wiener", "cox", "loglogistic", "gompertz"}
NON_DIFFERENTIABLE_FAMILIES = {"asym_laplace", "zero_inflated_asym_laplace"}
SLOW_FAMILIES = {"xbeta", "compois", "truncated_compois", "com_poisson"}
ZERO_MASS_FAMILIES = {"tweedie", "ordbeta"}


def simulate_data(name, seed=0):
    """Return the left-hand side of a formula, and data within the support of the family `name`."""
    rng, family = np.random.default_rng(seed), get_families()[name]
    support, x, g = family.support, rng.normal(size=ROW_COUNT), np.arange(ROW_COUNT) % 8
    eta = 0.3 * x + rng.normal(0, 0.4, 8)[g]
    latent, columns = eta + rng.logistic(0, 0.5, ROW_COUNT), {"x": x, "g": g, "n": 12}
    lhs = "y | trials(n)" if "trials" in family.required_additions else "y"
    if support.kind == "composition":
        proportions = np.array([rng.dirichlet(8 * special.softmax([0, value, -value])) for value in eta])
        values = rng.multinomial(12, proportions) if support.is_integer else proportions
        return lhs.replace("y", "cbind(a, b, c)"), pd.DataFrame(columns | dict(zip("abc", values.T, strict=True)))
    if support.kind in ("nominal", "ordinal", "binary"):
        y = (latent > 0).astype(int) if support.kind == "binary" else np.digitize(latent, [-0.5, 0.5]) + 1
    elif "trials" in family.required_additions:
        y = rng.binomial(12, special.expit(latent))
    elif support.is_integer:
        y = rng.poisson(np.exp(1 + eta) * rng.gamma(4, 1 / 4, ROW_COUNT)) + int(support.lower)
    elif name == "von_mises":
        y = rng.vonmises(2 * np.arctan(eta), 4)
    elif name == "xbeta":
        y = np.clip(1.6 * rng.beta(2 * special.expit(eta), 2 * special.expit(-eta)) - 0.3, 0, 1)
    elif support.upper == 1:
        y = np.where(support.includes_upper & (latent > 1.2), 1, special.expit(latent))
    elif name in LOCATION_FAMILIES:
        y = eta + rng.normal(0, 0.5, ROW_COUNT) + rng.exponential(0.7, ROW_COUNT)
    else:
        y = 0.3 + np.exp(eta + rng.normal(0, 0.4, ROW_COUNT))
    has_zero_mass = "hurdle" in name or "zero" in name or name in ZERO_MASS_FAMILIES
    if support.lower == 0 and support.includes_lower and has_zero_mass:
        y = y * (rng.random(ROW_COUNT) > 0.2)
    if name == "wiener":
        lhs, columns["choice"] = "y | dec(choice)", (latent > -0.3).astype(int)
    return lhs, pd.DataFrame(columns | {"y": y})


@pytest.mark.parametrize("terms", ["x", "x + (1 | g)"])
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] if name in SLOW_FAMILIES else [])
        for name in sorted(FAMILY_NAMES - NON_DIFFERENTIABLE_FAMILIES)
    ],
)
def test_mle_every_family_is_equivariant(name, terms):
    lhs, data = simulate_data(name)
    family = "inverse.gaussian(link = 'log')" if name == "inverse.gaussian" else name
    # With so few rows, kappa and phi are not identified separately.
    constants = "; kappa = 0.3" if name == "xbeta" else ""

    def fit_data(**columns):
        fit = fs.Model(f"{lhs} ~ {terms}{constants}", data.assign(**columns), family).mle()
        assert fit.convergence.converged
        return fit

    base, shifted = fit_data(), fit_data(x=data.x + 2000)
    slope = base.estimates.filter(regex="^b_.*x$").index[0]
    assert shifted.loglik == pytest.approx(base.loglik, abs=1e-4)
    assert shifted.estimates[slope] == pytest.approx(base.estimates[slope], abs=1e-2 * base.se[slope])
    assert shifted.se[slope] == pytest.approx(base.se[slope], rel=1e-2)
    transforms = [(1e-3, 0), (1e3, 0)] if name in SCALE_FAMILIES else []
    if name in LOCATION_FAMILIES:
        transforms += [(1, 2000), (1e6, -1e8)]
    for scale, origin in transforms:
        fit = fit_data(y=origin + scale * data.y)
        assert fit.loglik == pytest.approx(base.loglik - np.count_nonzero(data.y) * np.log(scale), abs=1e-4)
        assert fit.estimates[slope] / fit.se[slope] == pytest.approx(base.estimates[slope] / base.se[slope], rel=1e-2)


def simulate_panel():
    rng = np.random.default_rng(1)
    g, time = np.repeat(np.arange(16), 8), np.tile(np.arange(8) - 3.5, 16)
    eta = rng.normal(size=16)[g] + rng.normal(0.2, 0.4, 16)[g] * time
    y = eta + rng.normal(0, 0.3 * np.exp(0.1 * time))
    columns = {"g": g, "h": rng.permutation(g), "arm": g % 2, "x": time, "y": y, "step": time.astype(str)}
    return pd.DataFrame(columns).assign(count=rng.poisson(np.exp(1 + eta / 2)), w=eta + rng.normal(size=128))


PANEL = simulate_panel()
LEVEL_COVARIANCE = pd.DataFrame(
    0.4 ** np.abs(np.subtract.outer(range(16), range(16))), *[list(map(str, range(16)))] * 2
)


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ x + (x | g)",
        "y ~ x + I(x^2) + (x + I(x^2) | g)",
        "y ~ 0 + Intercept + x + (x | g) + (1 | h)",
        "y ~ x + cs(x | g)",
        "y ~ x + rr(x | g, d = 1)",
        "y ~ x + rr(x | g, d = 2)",
        "y ~ x + (x | gr(g, by = arm))",
        "y ~ x + (x | gr(g, cov = A))",
        "y ~ x + (x | mm(g, h))",
        "y ~ x + (x | p | g); sigma ~ x + (1 | p | g)",
        "y ~ a + b * x; a + b ~ (1 | p | g); nl = TRUE",
        "y ~ a + exp(b); a ~ x + (x | g); b ~ 0 + arm; nl = TRUE",
        "y ~ x + ar(gr = g)",
        "y ~ s(x, k = 5) + (x | g)",
        "y ~ gp(x) + (1 | g)",
        "y ~ x + ou(0 + numFactor(x) | g)",
        "y ~ x + gau(0 + numFactor(x) | g)",
        "bf(y ~ x + (x | g)) + bf(w ~ x) + set_rescor(TRUE)",
    ],
)
def test_mle_every_term_is_equivariant(formula):
    def fit_data(data):
        return fs.Model(formula, data, data2={"A": LEVEL_COVARIANCE} if "cov = A" in formula else None).mle()

    base = fit_data(PANEL)
    for scale, origin, x_scale in ((1e-3, 0, 1), (1e6, 1e8, 1e-3)):
        fit = fit_data(PANEL.assign(y=origin + scale * PANEL.y, x=x_scale * (PANEL.x + 2015)))
        assert fit.convergence.converged
        assert fit.loglik == pytest.approx(base.loglik - 128 * np.log(scale), abs=1e-3)


def test_tables_of_slope_on_timestamps_equal_those_of_centered_slope():
    timestamps = PANEL.assign(x=1.7e9 + 3600 * PANEL.x)
    base, fit = (fs.Model("count ~ x + (x | g)", data, "poisson").mle() for data in (PANEL, timestamps))
    assert fit.convergence.problems == () and fit.loglik == pytest.approx(base.loglik, abs=1e-6)
    assert_allclose(fit.fitted(), base.fitted(), rtol=1e-3)
    assert_allclose(3600 * fit.ranef()["g"]["x"], base.ranef()["g"]["x"], atol=1e-3)
    for method in ("wald", "profile"):
        assert_allclose(3600 * fit.confint("sd_g__x", method=method), base.confint("sd_g__x", method=method), rtol=1e-3)
    newdata, options = {"x": np.zeros(1), "g": ["new"]}, {"allow_new_levels": True, "scale": "linear", "seed": 1}
    assert_allclose(
        fit.fitted(newdata | {"x": [1.7e9]}, **options), base.fitted(newdata, **options), rtol=0.1, atol=0.1
    )
