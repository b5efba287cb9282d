"""The methods of a fit that depend on the family, for each type of response."""

import numpy as np
import pandas as pd
import pytest

import frmstan as fs

ROW_COUNT = 60
_rng = np.random.default_rng(3)
_x = _rng.standard_normal(ROW_COUNT)
_proportions = _rng.dirichlet([3, 3, 3], ROW_COUNT)
DATA = pd.DataFrame(
    {
        "x": _x,
        "z": _rng.standard_normal(ROW_COUNT),
        "time": 0.3 + _rng.gamma(3, np.exp(0.3 * _x) / 3),
        "c": _rng.integers(2, size=ROW_COUNT),
        "rating": pd.cut(_x + _rng.logistic(size=ROW_COUNT), [-np.inf, -1, 1, np.inf], labels=["low", "mid", "high"]),
        "count": 1 + _rng.poisson(np.exp(0.5 * _x)),
        **dict(zip("pqr", _proportions.T, strict=True)),
    }
)
CATEGORIES_BY_FAMILY = {
    "sratio": ["low", "mid", "high"],
    "categorical": ["low", "mid", "high"],
    "dirichlet": list("pqr"),
}


@pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")
@pytest.mark.parametrize(
    ("formula", "family"),
    [
        ("rating ~ z + cs(x)", "sratio"),
        ("rating ~ x", "categorical"),
        ("cbind(p, q, r) ~ x", "dirichlet"),
        ("time | cens(c) ~ x", "weibull"),
        ("time | dec(c) ~ x", "wiener"),
        ("count | trunc(lb = 1) ~ x", "poisson"),
    ],
)
def test_fit_of_each_response_type_supports_summary_loo_effects_and_saving(formula, family, tmp_path):
    model = fs.Model(formula, DATA, family)
    posterior, ml_fit = model.sample(chains=2, draws=200, seed=1, progress=False), model.mle()
    draws = posterior.as_draws()
    for label in (label for label in ml_fit.estimates.index if label.startswith("b")):
        assert label in draws
        assert abs(draws[label].mean() - ml_fit.estimates[label]) < draws[label].std()
    assert "x" in str(posterior.summary())
    assert ml_fit.loglik - 2.5 * len(ml_fit.estimates) < posterior.loo().estimates.iloc[0, 0] < ml_fit.loglik
    effect = posterior.conditional_effects()["x:cats__" if family in CATEGORIES_BY_FAMILY else "x"]
    assert np.isfinite(effect["estimate__"]).all()
    if family in CATEGORIES_BY_FAMILY:
        assert list(effect["cats__"].unique()) == CATEGORIES_BY_FAMILY[family]
    posterior.save(tmp_path / "fit")
    np.testing.assert_array_equal(
        fs.load(tmp_path / "fit").posterior_predict(seed=1), posterior.posterior_predict(seed=1)
    )
