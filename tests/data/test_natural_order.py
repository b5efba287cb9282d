"""The natural order of text labels, and the distances between them."""

import numpy as np
import pytest

from frmstan.data.natural_order import compute_natural_positions


@pytest.mark.parametrize(
    ("labels", "differences"),
    [
        (["-1", "9", "1e1"], [10, 1]),
        (["Week 2", "week9", "WEEK10"], [7, 1]),
        (["day-2", "day0", "day+3"], [2, 3]),
        (["1 week", "2 weeks", "12 weeks"], [1, 10]),
        (["dose0.5", "dose2", "dose10"], [1.5, 8]),
        (["2020 wave 9", "2020 wave 11"], [2]),
        (["5-9", "10-14", "20-24"], [1, 1]),
        (["2023-12-31", "2024-01-02"], [2]),
        (["2023-12-31", "2024-02-29", "2024-03-31"], [2, 1]),
        (["2023-11", "2024-01"], [2]),
        (["2009-10", "2010-11"], [1]),
        (["2023Q4", "2024Q2"], [2]),
        (["2020-W52", "2021-W01"], [2]),
        (["9:30", "10:00"], [30]),
        (["a", "b", "c"], [1, 1]),
        (["9 = often", "10 = always"], [1]),
        (["0_pre", "1_post", "2_follow-up"], [1, 1]),
        (["1. poor", "2. fair"], [1]),
    ],
)
def test_compute_natural_positions_unambiguous_labels_give_differences(labels, differences):
    np.testing.assert_allclose(np.diff(compute_natural_positions(labels[::-1])[::-1]), differences)


@pytest.mark.parametrize(
    "labels",
    [
        ["pre", "post"],
        ["baseline", "week2"],
        ["2 days", "1 week"],
        ["6_months", "1_year"],
        ["t-1", "t-2"],
        ["v1.9", "v1.10"],
        ["week1", "week01"],
        ["01/02/2020", "02/01/2020"],
        ["Q4 2019", "Q1 2020"],
        ["L", "M", "H"],
    ],
)
def test_compute_natural_positions_ambiguous_labels_give_none(labels):
    assert compute_natural_positions(labels) is None
