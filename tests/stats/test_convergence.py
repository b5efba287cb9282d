"""R-hat and effective sample sizes, against ArviZ and R's posterior package, on pathological chains."""

import json
from pathlib import Path

import numpy as np
import pytest
from arviz_stats.base import array_stats
from support.synthetic_draws import make_pathological_chains

from frmstan.stats import convergence

REFERENCE_PATH = Path(__file__).parents[1] / "posterior" / "brms_summaries.json"
R_REFERENCE = json.loads(REFERENCE_PATH.read_text())["pathological"]


@pytest.mark.parametrize("shape", R_REFERENCE)
def test_rhat_and_ess_match_r_posterior_package(shape):
    draws = make_pathological_chains(*map(int, shape.split("x")))
    for name, expected in R_REFERENCE[shape].items():
        expected = [np.nan if value == "NA" else value for value in expected]
        np.testing.assert_allclose(getattr(convergence, name)(draws), expected, rtol=1e-6, err_msg=name)


def test_rhat_and_ess_match_arviz():
    # If the autocorrelations do not decay to zero, ArviZ sums one more pair of them than the posterior package.
    draws = np.delete(make_pathological_chains(4, 1000), [1, 2, 3], axis=0)
    np.testing.assert_allclose(convergence.rhat(draws), array_stats.rhat(draws), rtol=1e-9)
    np.testing.assert_allclose(convergence.ess_bulk(draws), array_stats.ess(draws, method="bulk"), rtol=1e-9)
    expected_tail_ess = array_stats.ess(draws, method="tail", prob=(0.05, 0.95))
    np.testing.assert_allclose(convergence.ess_tail(draws), expected_tail_ess, rtol=1e-9)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("draws", [np.full((1, 4, 50), 0.1), np.ones((1, 1, 1)), np.arange(6.0).reshape(1, 2, 3)])
def test_rhat_and_ess_of_constant_or_short_chains_are_nan(draws):
    for compute_metric in (convergence.rhat, convergence.ess_bulk, convergence.ess_tail):
        assert np.isnan(compute_metric(draws)).all()
