"""The public functions for marginal likelihoods and Bayes factors."""

from frmstan.api.posterior import Posterior
from frmstan.comparison.evidence.bayes_factor import BayesFactor, estimate_bayes_factor
from frmstan.comparison.evidence.marginal_likelihood import MarginalLikelihood, estimate_marginal_likelihood
from frmstan.draws.container import Draws
from frmstan.errors import FrmstanError

type EvidenceSource = Posterior | MarginalLikelihood


def log_marginal_likelihood(fit: Posterior, seed: int | None = None) -> MarginalLikelihood:
    """Estimate the log marginal likelihood of the model of `fit`, by bridge sampling from its draws.

    The result has `.estimate` and its Monte Carlo standard error `.mcse`. All priors must be proper. `seed` makes the
    estimate reproducible.
    """
    return estimate_marginal_likelihood(_get_draws(fit), seed)


def bayes_factor(first: EvidenceSource, second: EvidenceSource, seed: int | None = None) -> BayesFactor:
    """Estimate the Bayes factor in favor of `first` over `second`: the ratio of their marginal likelihoods.

    Each is a `Posterior` or a result of `log_marginal_likelihood`, for the same data. The result has `.bf`, `.log_bf`
    and its Monte Carlo standard error `.mcse`. `seed` makes the estimate reproducible.
    """
    inputs = [fit if isinstance(fit, MarginalLikelihood) else _get_draws(fit) for fit in (first, second)]
    return estimate_bayes_factor(inputs[0], inputs[1], seed)


def _get_draws(fit: object) -> Draws:
    """Return the draws of `fit`, or raise `FrmstanError` if it is not a `Posterior`."""
    if not isinstance(fit, Posterior):
        raise FrmstanError(
            f"A marginal likelihood needs a posterior, not a {type(fit).__name__}. Pass the result of model.sample()."
        )
    return fit.draws
