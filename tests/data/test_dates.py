"""Dates as groups, factors, times and numbers. Expected labels and numbers are those of R 4.5."""

import datetime
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support.data_frames import build_design, build_grouping_from_data
from support.synthetic_draws import make_synthetic_posterior

import frmstan as fs

LABELS = ["2021-03-01", "1969-12-31", "2021-01-01"]
DAYS = [18687, -1, 18628]
DATES = [datetime.date.fromisoformat(label) for label in LABELS]
BERLIN = pd.to_datetime(["2021-01-01 00:00", "2021-07-01 12:30", "2021-01-02 08:00"]).tz_localize("Europe/Berlin")
DATE_TABLES = [
    {"day": DATES},
    {"day": np.array(LABELS, dtype="datetime64[D]")},
    {"day": list(np.array(LABELS, dtype="datetime64[D]"))},
    pd.DataFrame({"day": pd.to_datetime(LABELS).as_unit("ns")}),
    pd.DataFrame({"day": pd.PeriodIndex(LABELS, freq="D")}),
    pd.DataFrame({"day": pd.Series(DATES, dtype="date32[pyarrow]")}),
    pl.DataFrame({"day": DATES}),
    pl.DataFrame({"day": DATES}).cast(pl.Datetime),
    pa.table({"day": DATES}),
]


def make_panel(times):
    index = np.tile(np.arange(len(times)), 5)
    y = np.random.default_rng(0).normal(np.sin(index), 0.5)
    return pd.DataFrame({"y": y, "day": times[index], "index": index, "g": np.repeat(np.arange(5), len(times))})


@pytest.mark.parametrize("data", DATE_TABLES)
def test_dates_from_any_library_give_r_values_and_labels(data):
    assert build_design("as.numeric(day)", data).matrix[:, 0].tolist() == DAYS
    assert build_design("factor(day)", data).labels == ("factorday2021M01M01", "factorday2021M03M01")
    grouping = build_grouping_from_data("day", data)
    assert (grouping.levels, grouping.level_indices.tolist()) == (tuple(sorted(LABELS)), [2, 0, 1])


@pytest.mark.parametrize("convert", [pd.DataFrame, pa.table, lambda data: pl.from_arrow(pa.table(data))])
def test_datetimes_with_time_zone_give_seconds_and_local_labels(convert):
    data = convert({"at": BERLIN})
    assert build_design("as.numeric(at)", data).matrix[:, 0].tolist() == [1609455600, 1625135400, 1609570800]
    assert build_grouping_from_data("at", data).levels == ("2021-01-01", "2021-01-02 08:00:00", "2021-07-01 12:30:00")


def test_datetimes_in_repeated_hour_stay_distinct():
    times = pd.date_range("2021-10-31 00:30", periods=2, freq="h", tz="UTC").tz_convert("Europe/Berlin")
    assert build_grouping_from_data("at", {"at": times}).levels == ("2021-10-31 02:30:00", "2021-10-31 02:30:00+0100")


@pytest.mark.parametrize("missing", [None, pd.NaT, np.nan])
def test_dates_with_missing_value_drop_the_row(missing):
    with pytest.warns(fs.FrmstanWarning, match="1 of 4"):
        assert build_design("as.numeric(day)", {"day": [*DATES, missing]}).matrix[:, 0].tolist() == DAYS


@pytest.mark.parametrize("values", [LABELS[:1], DATES[:1], pd.Categorical(pd.to_datetime(LABELS[:1]))])
def test_new_dates_in_any_form_match_training_dates(values):
    training, new = {"day": DATES}, {"day": values}
    assert build_design("as.numeric(day)", training, new).matrix.tolist() == [[18687]]
    assert build_design("factor(day)", training, new).matrix.tolist() == [[0, 1]]
    assert build_grouping_from_data("day", training, new).level_indices.tolist() == [2]


def test_new_dates_keep_training_unit_and_time_zone():
    hourly = {"at": pd.to_datetime(["1970-01-02 00:00", "1970-01-02 06:00"])}
    assert build_design("as.numeric(at)", hourly, {"at": ["1970-01-03"]}).matrix.tolist() == [[172800]]
    assert build_design("as.numeric(day)", {"day": DATES}, {"day": ["1970-01-03 12:00"]}).matrix.tolist() == [[2.5]]
    for new in (BERLIN.tz_convert("Asia/Tokyo"), BERLIN.tz_localize(None)):
        assert build_grouping_from_data("at", {"at": BERLIN}, {"at": new}).level_indices.tolist() == [0, 2, 1]


def test_new_dates_match_training_text_of_same_dates():
    training = {"day": [f"{label} 00:00:00" for label in LABELS]}
    for values in (DATES, pd.Categorical(pd.to_datetime(LABELS))):
        assert build_grouping_from_data("day", training, {"day": values}).level_indices.tolist() == [2, 0, 1]


def test_refit_without_times_of_day_keeps_seconds():
    data = make_panel(pd.date_range("2021-01-01", periods=4, freq="12h"))
    rows = data[data["index"] % 2 == 0]
    slope = fs.Model("y ~ as.numeric(day)", data).refitted_to(rows).mle().fixef().iloc[1, 0]
    assert slope == pytest.approx(np.polyfit(rows["index"] * 43_200, rows.y, 1)[0], rel=1e-4)


@pytest.mark.parametrize(
    ("rhs", "training", "new", "message"),
    [
        ("day", DATES, None, r"as.numeric\(day\) for days.*factor\(day\)"),
        ("scale(day)", BERLIN, None, "for seconds"),
        ("as.numeric(day)", DATES, [18687], "contains dates in the training data"),
        ("day", [1, 2], DATES, "is numeric in the training data"),
        ("factor(day)", [BERLIN[0], DATES[0]], None, "with and without a time zone"),
        ("as.numeric(day)", pd.to_timedelta([1, 2], "D"), None, "durations"),
    ],
)
def test_dates_with_ambiguous_meaning_raise(rhs, training, new, message):
    with pytest.raises(fs.FrmstanError, match=message):
        build_design(rhs, {"day": training}, new and {"day": new})


@pytest.mark.parametrize("frequency", ["D", "W", "MS", "ME", "YS", "h"])
def test_dates_as_series_time_give_likelihood_of_their_index(frequency):
    times = pd.date_range("2021-03-25", periods=6, freq=frequency, tz="Europe/Berlin")
    data = make_panel(times).sample(frac=1, random_state=1)
    expected = fs.Model("y ~ ar(index, g)", data).mle().loglik
    assert fs.Model("y ~ ar(day, g)", data).mle().loglik == pytest.approx(expected)


@pytest.mark.parametrize("time_zone", [None, "Europe/Berlin", datetime.timezone(datetime.timedelta(hours=-3))])
def test_saved_fit_with_dates_gives_same_predictions(time_zone, tmp_path):
    data = make_panel(pd.date_range("2021-01-01", periods=4, tz=time_zone))
    posterior = make_synthetic_posterior(fs.Model("y ~ scale(as.numeric(day)) + (1 | day)", data))
    posterior.save(tmp_path / "dates.fit")
    expected = posterior.posterior_epred()[:, :3]
    for restored in (fs.load(tmp_path / "dates.fit"), pickle.loads(pickle.dumps(posterior))):
        np.testing.assert_allclose(restored.posterior_epred(data[:3]), expected)
        assert restored.model.data.day.tolist() == data.day.tolist()


def test_conditional_effects_hold_dates_at_their_mean():
    data = make_panel(pd.date_range("2021-01-01", periods=4))
    data["number"] = 18628 + data["index"]
    posterior = make_synthetic_posterior(fs.Model("y ~ g + as.numeric(day)", data))
    intercept, _, slope = posterior.fixef().iloc[:, 0]
    effect = posterior.conditional_effects("g", robust=False)["g"]
    assert effect["estimate__"].iloc[0] == pytest.approx(intercept + slope * data.number.mean())
