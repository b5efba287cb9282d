"""Text labels take their natural order in times, `mo()` and ordinal responses."""

import numpy as np
import pandas as pd
import pytest
from support.term_data import build_term_model, make_random_draws

import frmstan as fs

WEEKS = np.tile([10, 2, 11, 8, 1, 9], 3)
RNG = np.random.default_rng(0)
DATA = pd.DataFrame(
    {"week": WEEKS, "g": np.repeat(["a", "b", "c"], 6), "y": RNG.normal(70, 9, 18), "x": RNG.normal(size=18)}
)
TEXT_DATA = DATA.assign(week=[f"week{week}" for week in WEEKS])
ORDERED_DATA = TEXT_DATA.assign(
    week=pd.Categorical(TEXT_DATA["week"], [f"week{week}" for week in np.unique(WEEKS)], ordered=True)
)


def compute_log_lik(formula, data, family=None):
    model = build_term_model(formula, data, family)
    return model.from_draws(make_random_draws(model)).log_lik()


@pytest.mark.parametrize("term", ["ar(week, g)", "arma(factor(week), g, cov = TRUE)", "hetar1(0 + factor(week) | g)"])
def test_time_labels_or_dates_match_numbers(term):
    months = pd.to_datetime({"year": 2024 + WEEKS // 9, "month": (WEEKS + 3) % 12 + 1, "day": 1})
    expected = compute_log_lik(term, DATA)
    for data in (
        TEXT_DATA,
        TEXT_DATA.astype({"week": "category"}),
        ORDERED_DATA,
        DATA.assign(week=months),
        DATA.assign(week=months.astype(str)),
    ):
        np.testing.assert_allclose(compute_log_lik(term, data), expected)


@pytest.mark.parametrize(("formula", "family"), [("ar1(0 + week | g)", None), ("mo(week)", None), ("week ~ x", "acat")])
def test_refit_without_one_text_level_keeps_order(formula, family):
    data = DATA.assign(week=DATA["week"].map(dict(zip(np.unique(WEEKS), "abcdef", strict=True))))
    model, row_mask = build_term_model(formula, data, family), data["week"] != "c"
    draws = make_random_draws(model)
    refitted = model.refitted_to(data[row_mask]).from_draws(draws)
    np.testing.assert_allclose(refitted.log_lik(), model.from_draws(draws).log_lik()[:, row_mask])


def test_ou_text_coordinates_match_numbers():
    expected = compute_log_lik("ou(0 + factor(week) | g)", DATA)
    np.testing.assert_allclose(compute_log_lik("ou(0 + week | g)", DATA.astype({"week": str})), expected)


def test_time_declared_order_overrides_natural_order():
    levels = ["week9", "week1", "week10", "week2", "week8", "week11"]
    ranked = DATA.assign(week=TEXT_DATA["week"].map(levels.index))
    declared = TEXT_DATA.assign(week=pd.Categorical(TEXT_DATA["week"], levels))
    np.testing.assert_allclose(compute_log_lik("ar(week, g)", declared), compute_log_lik("ar(week, g)", ranked))


def test_forecast_new_text_time_continues_series(tmp_path):
    draws = pd.DataFrame({"b_Intercept": [70.0], "ar[1]": 0.5, "sigma": 9.0})
    build_term_model("ar(week, g)", TEXT_DATA).from_draws(draws).save(tmp_path / "text.fit")
    forecast = fs.load(tmp_path / "text.fit").posterior_epred({"week": ["week13"], "g": "a"})
    assert forecast[0, 0] == pytest.approx(70 + 0.25 * (DATA["y"][2] - 70))


@pytest.mark.parametrize(
    ("formula", "family"),
    [("mo(week)", None), ("mo(ordered(week))", None), ("as.ordered(week)", None), ("week ~ x", "cumulative")],
)
def test_ordered_text_matches_declared_order(formula, family):
    model = build_term_model(formula, TEXT_DATA, family)
    post, expected = model.from_draws(make_random_draws(model)), compute_log_lik(formula, ORDERED_DATA, family)
    np.testing.assert_allclose(post.log_lik(), expected)
    np.testing.assert_allclose(post.log_lik(TEXT_DATA.iloc[:2]), expected[:, :2])
    if family:
        assert list(model.simulate(1, post, seed=1)[0]["week"].cat.categories) == list(
            ORDERED_DATA["week"].cat.categories
        )
    else:
        assert list(post.conditional_effects()["week"]["week"]) == list(ORDERED_DATA["week"].cat.categories)


@pytest.mark.parametrize(
    ("formula", "family"),
    [
        ("ar(week, g)", None),
        ("ar(factor(week), g)", None),
        ("ar1(0 + week | g)", None),
        ("mo(ordered(week))", None),
        ("ordered(week)", None),
        ("ordered(week) ~ x", "sratio"),
    ],
)
def test_order_ambiguous_text_raises(formula, family):
    with pytest.raises(fs.FrmstanError, match=r"no unambiguous one.*\(week, levels = c"):
        build_term_model(formula, TEXT_DATA.replace("week1", "baseline"), family)


@pytest.mark.parametrize("term", ["cosy(week, g)", "unstr(week, g)"])
def test_unordered_structure_ambiguous_text_is_accepted(term):
    renamed = TEXT_DATA.replace("week1", "baseline")  # still the first in code-point order
    np.testing.assert_allclose(compute_log_lik(term, renamed), compute_log_lik(term, TEXT_DATA))


@pytest.mark.parametrize(
    "labels", [["baseline", "week2", "week10"], ["Jan", "Feb", "Mar"], ["31/01/2024", "01/02/2024", "02/02/2024"]]
)
def test_time_alphabetical_categorical_with_misleading_order_raises(labels):
    data = DATA.assign(week=np.tile([0, 1, 2], 6), g=np.repeat(np.arange(6), 3))
    labeled = data.assign(week=pd.Categorical(np.array(labels)[data["week"]]))
    with pytest.raises(fs.FrmstanError, match="no unambiguous one"):
        build_term_model("ar(week, g)", labeled)
    term = f"ar(factor(week, levels = c({', '.join(map(repr, labels))})), g)"
    np.testing.assert_allclose(compute_log_lik(term, labeled), compute_log_lik("ar(week, g)", data))


def test_time_alphabetical_categorical_with_plausible_order_is_kept():
    data = DATA.assign(week=np.tile([0, 1, 2], 6), g=np.repeat(np.arange(6), 3))
    labeled = data.assign(week=pd.Categorical.from_codes(data["week"], ["baseline", "month 3", "month 6"]))
    np.testing.assert_allclose(compute_log_lik("ar(week, g)", labeled), compute_log_lik("ar(week, g)", data))


@pytest.mark.parametrize("term", ["ar(week, g)", "ar1(0 + factor(week) | g)"])
@pytest.mark.parametrize("dtype", ["datetime64[s]", str])
def test_time_dates_with_day_numbers_like_quarters_match_numbers(term, dtype):
    dates = pd.to_datetime(20_001 + 10 * DATA["week"], unit="D").astype(dtype)
    np.testing.assert_allclose(compute_log_lik(term, DATA.assign(week=dates)), compute_log_lik(term, DATA))
