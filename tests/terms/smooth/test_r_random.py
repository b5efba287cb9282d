"""The reimplementation of R's `sample()`, against values from R."""

from frmstan.terms.smooth.r_random import draw_r_sample


def test_draw_r_sample_matches_r():
    assert [index + 1 for index in draw_r_sample(10, 10, seed=1)] == [9, 4, 7, 1, 2, 5, 3, 10, 6, 8]
    assert [index + 1 for index in draw_r_sample(100_000, 3, seed=1)] == [24388, 59521, 43307]
