"""R-hat and effective sample sizes for draws that may be pooled over imputed data sets."""

from collections.abc import Callable, Mapping
from typing import Any

from frmstan.errors import FrmstanError
from frmstan.ir.expr import Array
from frmstan.stats import convergence, screening


class ConvergenceMetrics:
    """Convergence statistics of arrays of shape (variables, chains, draws), for a fit with the given `provenance`.

    Chains on different imputed data sets have different posteriors, so each statistic is computed within each run.
    R-hat and the screening score are the maximum over the runs, and an effective sample size is the sum.
    """

    def __init__(self, provenance: Mapping[str, Any]) -> None:
        if provenance.get("approximate"):
            raise FrmstanError(
                f"These draws come from {provenance['algorithm']}, not from a Markov chain, so they have no R-hat, "
                "effective sample size or Monte Carlo error. Sample with NUTS to check them."
            )
        self._run_count: int = provenance.get("imputations", 1)

    def rhat(self, chains: Array) -> Array:
        return self._compute_per_run(convergence.rhat, chains).max(axis=1)

    def score_variables(self, chains: Array) -> Array:
        return self._compute_per_run(screening.score_variables, chains).max(axis=1)

    def ess_bulk(self, chains: Array) -> Array:
        return self._compute_per_run(convergence.ess_bulk, chains).sum(axis=1)

    def ess_tail(self, chains: Array) -> Array:
        return self._compute_per_run(convergence.ess_tail, chains).sum(axis=1)

    def _compute_per_run(self, statistic: Callable[[Array], Array], chains: Array) -> Array:
        """Apply `statistic` to the `chains` of each run separately, and return an array of shape (variables, runs)."""
        variable_count, chain_count, draw_count = chains.shape
        runs = chains.reshape(variable_count * self._run_count, chain_count // self._run_count, draw_count)
        return statistic(runs).reshape(variable_count, self._run_count)
