"""The uniformity test and confidence band of simulation-based calibration."""

import itertools

import numpy as np
import pytest

from frmstan.stats.rank_uniformity import apply_holm_correction, compute_confidence_band, compute_p_value


def test_p_value_over_all_rank_vectors_has_exact_level():
    p_values = np.array([compute_p_value(np.array(ranks), 3) for ranks in itertools.product(range(3), repeat=4)])
    assert len(set(p_values.round(9))) > 2
    for level in p_values:
        assert np.mean(p_values <= level + 1e-9) == pytest.approx(level)


def test_confidence_band_uniform_ranks_has_nominal_coverage():
    lower, upper = compute_confidence_band(150, 100, 0.05)
    cumulative_counts = np.random.default_rng(1).multinomial(150, np.full(100, 0.01), 20_000).cumsum(axis=1)[:, :-1]
    assert ((cumulative_counts < lower) | (cumulative_counts > upper)).any(axis=1).mean() == pytest.approx(
        0.05, abs=0.006
    )


def test_holm_correction_matches_known_values():
    assert apply_holm_correction(np.array([0.04, 0.01, 0.03, 0.5])) == pytest.approx([0.09, 0.04, 0.09, 0.5])
