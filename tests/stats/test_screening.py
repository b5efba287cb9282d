"""The fast screening that selects variables for the exact convergence diagnostics."""

import numpy as np
from scipy import signal

from frmstan.stats import convergence
from frmstan.stats.screening import score_variables


def simulate_chains(rng, autocorrelation, variable_count):
    return signal.lfilter([1], [1, -autocorrelation], rng.normal(size=(variable_count, 4, 1500)))[:, :, 500:]


def test_score_variables_flags_every_variable_that_fails_a_criterion():
    rng = np.random.default_rng(0)
    chains = np.concatenate([simulate_chains(rng, autocorrelation, 40) for autocorrelation in (0, 0.7, 0.8, 0.85)])
    chains[:10, 0] *= 1.4  # only the folded R-hat detects a difference in scale
    chains[10:15, 1, 100:200] = -3  # a chain that is stuck in the tail
    chains[::2] = np.exp(3 * chains[::2])
    sample_sizes = np.minimum(convergence.ess_bulk(chains), convergence.ess_tail(chains))
    is_failing = (convergence.rhat(chains) > 1.01) | (sample_sizes < 400)
    scores = score_variables(chains)
    assert is_failing.sum() > 40 and (scores[is_failing] > 1).all()
    assert (scores[15:40] < 1).all()


def test_score_variables_beyond_single_precision_flags_slow_mixing():
    slow_chains = simulate_chains(np.random.default_rng(0), 0.95, 10)
    chains = np.concatenate([1e9 + slow_chains, 1e-60 * slow_chains, 1e60 * slow_chains, 1e7 + slow_chains / 4])
    assert (score_variables(chains) > 1).all()
