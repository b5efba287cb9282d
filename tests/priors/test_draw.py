"""Draws from a prior by rejection and by inversion, against SciPy."""

import numpy as np
import pytest
from scipy import stats

from frmstan.families.distributions.primitive import PrimitiveDistribution
from frmstan.ir.constraints.bounds import POSITIVE, REAL, Bounds
from frmstan.priors.distribution import parse_prior

COMMON_PRIORS = {
    "normal(1, 2)": stats.norm(1, 2),
    "student_t(3, 0, 2.5)": stats.t(3, 0, 2.5),
    "cauchy(0, 5)": stats.cauchy(0, 5),
    "logistic(1, 2)": stats.logistic(1, 2),
    "lognormal(1, 2)": stats.lognorm(2, scale=np.e),
    "exponential(4)": stats.expon(scale=0.25),
    "gamma(3, 4)": stats.gamma(3, scale=0.25),
    "inv_gamma(3, 4)": stats.invgamma(3, scale=4),
    "beta(2, 5)": stats.beta(2, 5),
    "uniform(-1, 3)": stats.uniform(-1, 4),
}


@pytest.mark.parametrize("bounds", [REAL, POSITIVE])
@pytest.mark.parametrize("text", COMMON_PRIORS)
def test_draw_from_common_prior_matches_scipy_without_calling_it(monkeypatch, text, bounds):
    monkeypatch.delattr(PrimitiveDistribution, "to_scipy")
    draws = parse_prior(text).draw(bounds, np.random.default_rng(0), 2000)
    reference = COMMON_PRIORS[text]
    assert draws.shape == (2000,)
    assert stats.kstest(reference.sf(draws) / reference.sf(bounds.endpoints[0]), "uniform").pvalue > 0.001


def test_draw_in_distant_tail_matches_truncated_normal():
    draws = parse_prior("normal(0, 1)").draw(Bounds(9), np.random.default_rng(0), 2000)
    assert stats.kstest(draws, stats.truncnorm(9, np.inf).cdf).pvalue > 0.001
