"""Type inference for columns of text, and the options that override it."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.file_contents import EXPECTED_COLUMNS, get_columns, serialize_frame

import frmstan as fs


def test_read_table_missing_value_markers_depend_on_column_type(read_content):
    text = "y,arm\nNA,NA\n.,None\nnull,null\n-99.0,\n2,EU\n"
    expected = {"y": [None, None, None, None, 2], "arm": [None, "None", "null", None, "EU"]}
    assert get_columns(read_content(text, na=("-99",)), expected) == expected
    assert get_columns(read_content(text, not_na=("NA",)), ["arm"])["arm"][0] == "NA"


@pytest.mark.parametrize("equal_number_labels", [("007", "7"), ("1.1", "1.10"), ("1E3", "1000")])
def test_read_table_numerically_equal_group_labels_require_factor_option(read_content, equal_number_labels):
    text = "y,id\n" + "".join(f"{y},{label}\n" for y, label in enumerate([*equal_number_labels, "8"] * 2))
    for formula in ("y ~ (1 | id)", "y ~ factor(id)"):
        with pytest.raises(fs.FrmstanError, match="--factor id"):
            fs.Model(formula, read_content(text))
    assert fs.Model("y ~ id", read_content(text)).data.id.nunique() == 2
    assert set(fs.Model("y ~ (1 | id)", read_content(text, factor=("id",))).data.id) == {*equal_number_labels, "8"}


def test_read_table_large_integers_keep_all_digits(read_content):
    ids = [10**21, 10**21 + 1, None]
    assert get_columns(read_content(f"y,id\n1,{ids[0]}\n2,{ids[1]}\n3,\n"), ["id"]) == {"id": ids}


@pytest.mark.parametrize("method", ["to_csv", "to_parquet"])
def test_read_table_factor_and_ordered_options_set_levels(read_content, method):
    content = serialize_frame(method, pd.DataFrame(EXPECTED_COLUMNS))
    table = read_content(content, factor=("x",), ordered=("arm=b c, none, a",))
    assert table.get_column("x").levels == ("2", "3", "10")
    arm = table.get_column("arm")
    assert (arm.levels, arm.codes.tolist(), arm.is_ordered) == (("b c", "none", "a"), [2, 0, 2], True)
    for options, message in [({"factor": ("arm=a",)}, "'b c' in row 2"), ({"ordered": ("arm",)}, "Specify the order")]:
        with pytest.raises(fs.FrmstanError, match=message):
            read_content(content, **options).get_column("arm")


def test_read_table_ordered_option_gives_natural_order(read_content):
    column = read_content("arm\nweek10\nweek2\nweek9\n", ordered=("arm",)).get_column("arm")
    assert (column.levels, column.codes.tolist()) == (("week2", "week9", "week10"), [2, 0, 1])


@pytest.mark.parametrize("labels", [("AA", "Aa", "aa"), ("AaBB", "AaBb"), ("B/B", "B/b")])
def test_read_table_genotypes_are_distinct_levels(read_content, labels):
    assert read_content("\n".join(["arm", *labels])).get_column("arm").levels == labels


def test_read_table_logical_text_is_inferred_unless_only_f(read_content):
    table = read_content("y,x,arm\nTRUE,T,F\nfalse,F,F\n,T,F\n")
    assert get_columns(table) == {"y": [True, False, None], "x": [True, False, True], "arm": ["F"] * 3}


def test_read_table_repeated_doses_are_labels_with_warning(read_content):
    with pytest.warns(fs.FrmstanWarning, match="'5 mg' in row 1"):
        assert read_content("arm\n" + "5 mg\n10 mg\n" * 2).get_column("arm").levels == ("10 mg", "5 mg")


@pytest.mark.parametrize("text", ["2024-03-05", "2024/3/05", "5 Mar 2024", '"March 5, 2024"', "2024-03-05T00:00:00"])
def test_read_table_unambiguous_dates_need_no_format(read_content, text):
    assert read_content(f"y,x\n1,{text}\n").get_column("x").values.tolist() == [19787]


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.floats(allow_nan=False), min_size=1, max_size=8), st.sampled_from([",.", "\t.", ";,"]))
def test_read_table_any_double_round_trips_exactly(read_content, numbers, separator_and_decimal):
    text = pd.DataFrame({"x": 0.5, "y": numbers}).to_csv(sep=separator_and_decimal[0], decimal=separator_and_decimal[1])
    np.testing.assert_array_equal(read_content(text).get_column("y").values, numbers)
