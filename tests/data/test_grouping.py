"""Grouping factors: their levels in the training data and in new data."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.data_frames import build_grouping_from_data

from frmstan.formula.labels import sanitize_level_label

IDS = {"g": [10, 2, 300, 10, 2, 300]}


def test_integer_ids_become_labels_in_numeric_order():
    grouping = build_grouping_from_data("g", IDS)
    assert (grouping.levels, grouping.level_indices.tolist()) == (("2", "10", "300"), [1, 0, 2, 1, 0, 2])


@pytest.mark.parametrize("new_ids", [[300, 2], [300.0, 2.0], ["300", "2"], pd.Categorical([300, 2], [300, 5, 2])])
def test_new_rows_match_training_levels_by_label(new_ids):
    grouping = build_grouping_from_data("g", IDS, {"g": new_ids})
    assert (grouping.level_indices.tolist(), grouping.new_levels) == ([2, 0], ())


def test_unknown_and_missing_labels_become_new_levels():
    grouping = build_grouping_from_data("g", IDS, {"g": [7, 7, 8, 10, None, None]})
    assert (grouping.level_indices.tolist(), grouping.new_levels) == ([3, 3, 4, 1, 5, 5], ("7", "8", "NA"))


def test_absent_column_is_one_new_level_distinct_from_label_na():
    assert build_grouping_from_data("g", {"g": ["NA", "EU"]}, {"x": [1, 2]}).level_indices.tolist() == [2, 2]


def test_absent_inner_factor_gives_one_new_level_per_outer_level():
    grouping = build_grouping_from_data("a:b", {"a": ["p", "q"], "b": [1, 1]}, {"a": ["p", "q", "p"]})
    assert (grouping.level_indices.tolist(), grouping.new_levels) == ([2, 3, 2], ("p_NA", "q_NA"))


def test_text_ids_with_equal_numeric_value_stay_distinct():
    assert build_grouping_from_data("g", {"g": ["007", "7", "7.0"]}).levels == ("007", "7", "7.0")


def test_interaction_levels_with_equal_joined_labels_stay_distinct():
    data = {"a": ["p_q", "p", "s"], "b": ["r", "q_r", "t_u"]}
    grouping = build_grouping_from_data("a:b", data, data)
    assert (grouping.levels, grouping.level_indices.tolist()) == (("p_q%5Fr", "p%5Fq_r", "s_t_u"), [1, 0, 2])


labels = st.sampled_from(["a", "a_", "_a", "_", "a b", "a.b", "a\tb", "a%20b", "a%5F", ""])


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(labels, labels), min_size=1, max_size=30), st.sampled_from(["a", "a:b"]))
def test_rows_have_same_level_and_name_only_if_labels_are_equal(rows, name):
    data = pd.DataFrame(rows, columns=["a", "b"])[name.split(":")]
    grouping = build_grouping_from_data(name, data)
    level_count = len(data.drop_duplicates())
    assert len(set(map(sanitize_level_label, grouping.levels))) == len(set(grouping.level_indices)) == level_count
    assert len(data.assign(group=grouping.level_indices).drop_duplicates()) == level_count
    np.testing.assert_array_equal(
        build_grouping_from_data(name, data, data[::-1]).level_indices, grouping.level_indices[::-1]
    )
