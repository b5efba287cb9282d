"""Summaries and tests of estimates whose values are posterior draws."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from frmstan.draws.container import Draws
from frmstan.errors import FrmstanError
from frmstan.estimates.estimates import Estimates
from frmstan.ir.expr import Array
from frmstan.posterior.hypothesis import HypothesisResult, summarize_differences
from frmstan.posterior.hypothesis_parser import ParsedHypothesis
from frmstan.prediction.arguments import select_draws
from frmstan.prediction.context import PredictionContext
from frmstan.stats.summaries import (
    DEFAULT_PROBS,
    build_summary_table,
    compute_interval_probs,
    summarize_draws,
    validate_probs,
)
from frmstan.validation import validate_boolean


@dataclass(frozen=True, eq=False)
class PosteriorInference:
    """The `Inference` for the draws `draw_ids`. `probs`, `robust` and `hdi` are as in `summarize_draws`."""

    draw_ids: Array
    draws_per_chain: int
    probs: tuple[float, ...]
    robust: bool
    hdi: float | None

    @classmethod
    def from_options(cls, draws: Draws, options: Mapping[str, Any]) -> Self:
        """Read `ndraws`, `draw_ids`, `probs`, `robust` and `hdi` from the user's `options` for `draws`."""
        if options.get("df") is not None:
            raise FrmstanError("df applies to confidence intervals, which a posterior does not have. Omit df.")
        return cls(
            np.arange(draws.ndraws)[select_draws(draws.ndraws, options.get("ndraws"), options.get("draw_ids"))],
            draws.ndraws // draws.nchains,
            validate_probs(options.get("probs", DEFAULT_PROBS)),
            validate_boolean("robust", options.get("robust", False)),
            options.get("hdi"),
        )

    @property
    def evaluation_count(self) -> int:
        return len(self.draw_ids)

    def validate_context(self, context: PredictionContext) -> None:
        """Accept `context`, because values that it simulates are posterior draws too."""

    def summarize_estimates(self, estimates: Estimates) -> pd.DataFrame:
        """Return the posterior summary of each of `estimates`."""
        tables = [
            build_summary_table(estimates.apply_inverse_link(values), None, self.probs, self.robust, self.hdi)
            for values in estimates.iterate_value_blocks()
        ]
        return pd.concat(tables, ignore_index=True)

    def validate_adjustment(self, adjust: str | None, default: str) -> str:
        """Return "none" instead of `default`. Raise an error if `adjust` is another multiplicity adjustment."""
        if adjust not in (None, "none"):
            raise FrmstanError(
                f"adjust={adjust!r} applies to p-values and confidence intervals, which a posterior does not have. "
                "Omit adjust, or use model.mle()."
            )
        return "none"

    def convert_to_draws(self, values: Array) -> Array:
        """Return `values`, which are draws."""
        return values

    def compute_region_probabilities(self, values: Array, lower: Array, upper: Array, ci: float) -> Array:
        """Return the proportions of the central `ci` of `values` below `lower`, within the bounds and above `upper`."""
        masks = [values < lower, (values >= lower) & (values <= upper), values > upper]
        if ci < 1:
            limits = summarize_draws(values, compute_interval_probs(ci))[:, 2:].T
            is_central = (values >= limits[0]) & (values <= limits[1])
            masks = [mask & is_central for mask in masks]
        counts = np.array([np.count_nonzero(mask, axis=0) for mask in masks])
        with np.errstate(invalid="ignore"):
            return np.where(np.isnan(values).any(axis=0), np.nan, counts / counts.sum(axis=0))

    def build_draw_index(self) -> dict[str, Array]:
        """Return the zero-based chain, iteration and index of each draw."""
        chains, iterations = np.divmod(self.draw_ids, self.draws_per_chain)
        return {".chain": chains, ".iteration": iterations, ".draw": self.draw_ids}

    def test_hypotheses(self, hypotheses: Sequence[ParsedHypothesis], values: Array, alpha: float) -> HypothesisResult:
        """Return the posterior probability and interval at level `alpha` of `hypotheses`, whose draws are `values`."""
        draw_index = self.build_draw_index()
        index = pd.MultiIndex.from_arrays([draw_index[".chain"], draw_index[".iteration"]], names=["chain", "draw"])
        return summarize_differences(hypotheses, values, index, alpha, self.robust)

    def describe_estimates(self, estimates: Estimates) -> list[str]:
        """Return no notes, because the column names describe the intervals of `estimates`."""
        return []
