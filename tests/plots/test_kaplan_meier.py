"""The Kaplan-Meier overlay of `pp_check`."""

import numpy as np
import pandas as pd
import pytest
from families.examples import build_posterior
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import frmstan as fs

DATA = pd.DataFrame({"y": [1.0, 2, 2, 3, 5], "c": [0, 1, 0, 0, 1], "entry": [0, 0, 1, 3, 0], "w": [2, 1, 1, 1, 3]})


def get_curves(ax):
    """Return the points of the observed curve in `ax`, and those of each simulated curve."""
    (observed,) = (line.get_xydata() for line in ax.lines if line.get_label() == "observed")
    return observed, [line.get_xydata() for line in ax.lines if line.get_label() != "observed"]


@pytest.mark.parametrize(
    ("additions", "factors"),
    [
        ("cens(c)", [4 / 5, 3 / 4, 1 / 2]),
        ("cens(c) + trunc(lb = entry)", [2 / 3, 2 / 3, 1 / 2]),
        ("cens(c) + weights(w)", [6 / 8, 5 / 6, 3 / 4]),
    ],
)
def test_km_overlay_observed_curve_matches_product_limit(additions, factors):
    posterior, ax = build_posterior(f"y | {additions} ~ 1", DATA, "exponential", b_Intercept=1), Figure().add_subplot()
    assert posterior.pp_check("km_overlay", ax=ax) is ax.figure
    assert_allclose(get_curves(ax)[0].T, [[0, 1, 2, 3, 5], np.cumprod([1, *factors, 1])])


def test_km_overlay_with_delayed_entry_simulates_population_curve():
    rng = np.random.default_rng(1)
    entry = rng.uniform(0, 2, 2000) * (np.arange(2000) % 4 > 0)
    data = {"y": entry + rng.exponential(size=2000), "entry": entry}
    posterior = build_posterior("y | trunc(lb = entry) ~ 1", data, "exponential", draws=3, b_Intercept=0)
    observed, simulated = get_curves(posterior.pp_check("km_overlay", seed=1).axes[0])
    assert len(simulated) == 3
    for times, survival in (curve.T for curve in (observed, *simulated)):
        assert_allclose(survival, np.exp(-times), atol=0.06)


def test_km_overlay_of_cox_model_censors_restricted_times():
    weights = {f"sbhaz[{k}]": 0.2 for k in range(1, 6)}
    posterior = build_posterior("y | cens(c) ~ 1", DATA, "cox", b_Intercept=-20, **weights)
    figure = posterior.pp_check("km_overlay", newdata=DATA.assign(y=2 * DATA.y))
    assert_allclose(get_curves(figure.axes[0])[1], [[[0, 1], [5.08, 1]]])


def test_km_overlay_grouped_uses_one_axes_or_one_per_group():
    posterior = build_posterior("y | cens(c) ~ 1", DATA, "exponential", b_Intercept=1)
    options = {"type": "km_overlay_grouped", "group": "g", "newdata": DATA.assign(g=list("aabbb"))}
    axes = Figure().subplots(1, 3)
    posterior.pp_check(**options, ax=axes[:2])
    assert [ax.get_title() for ax in axes[:2]] == ["g = a", "g = b"]
    assert_allclose(get_curves(axes[1])[0][:, 1], [1, 2 / 3, 1 / 3, 1 / 3])
    posterior.pp_check(**options, ax=axes[2])
    assert [text.get_text() for text in axes[2].get_legend().texts] == ["g = a", "g = b", "simulated"]
    with pytest.raises(fs.FrmstanError, match="has 2 panels, but ax has 3 axes"):
        posterior.pp_check(**options, ax=axes)


def test_km_overlay_with_left_censoring_raises_error():
    with pytest.raises(fs.FrmstanError, match="left-censored"):
        build_posterior("y | cens(-c) ~ 1", DATA, "exponential", b_Intercept=1).pp_check("km_overlay")
