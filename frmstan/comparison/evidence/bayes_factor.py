"""The Bayes factor: the ratio of two fits' marginal likelihoods."""

import math
from dataclasses import dataclass

import numpy as np

from frmstan.comparison.evidence.comparability import ObservedDataSignature
from frmstan.comparison.evidence.marginal_likelihood import (
    MarginalLikelihood,
    estimate_marginal_likelihood,
    validate_bridge_sampling_fit,
)
from frmstan.draws.container import Draws
from frmstan.errors import FrmstanError
from frmstan.validation import make_rng

type EvidenceSource = Draws | MarginalLikelihood


@dataclass(frozen=True)
class BayesFactor:
    """The Bayes factor in favor of the `first` model over the `second`."""

    first: MarginalLikelihood
    second: MarginalLikelihood

    @property
    def log_bf(self) -> float:
        """The natural logarithm of the Bayes factor."""
        return self.first.estimate - self.second.estimate

    @property
    def bf(self) -> float:
        """The Bayes factor, or infinity if it overflows."""
        with np.errstate(over="ignore"):
            return float(np.exp(self.log_bf))

    @property
    def mcse(self) -> float:
        """The Monte Carlo standard error of `log_bf`, which is approximately the relative error of `bf`."""
        return math.hypot(self.first.mcse, self.second.mcse)

    def __repr__(self) -> str:
        return (
            f"Bayes factor in favor of the first model: {self.bf:.4g}\n"
            f"Log Bayes factor: {self.log_bf:.3f} (Monte Carlo error {self.mcse:.2g})"
        )


def estimate_bayes_factor(first: EvidenceSource, second: EvidenceSource, seed: int | None) -> BayesFactor:
    """Return the Bayes factor of `first` over `second`. The marginal likelihood of draws is estimated with `seed`."""
    signatures = [_get_data_signature(source) for source in (first, second)]
    if difference := signatures[0].describe_difference(signatures[1]):
        raise FrmstanError(
            f"These fits have no Bayes factor, because {difference}. Fit both to the same rows of the same response: "
            "drop incomplete rows first, and transform the response through the family."
        )
    seeds = make_rng(seed).integers(2**31, size=2).tolist()
    return BayesFactor(
        *(
            source if isinstance(source, MarginalLikelihood) else estimate_marginal_likelihood(source, source_seed)
            for source, source_seed in zip((first, second), seeds, strict=True)
        )
    )


def _get_data_signature(source: EvidenceSource) -> ObservedDataSignature:
    """Return the data signature of `source`. Draws are first validated for bridge sampling."""
    if isinstance(source, MarginalLikelihood):
        return source.data_signature
    validate_bridge_sampling_fit(source)
    return ObservedDataSignature.from_model(source.model)
