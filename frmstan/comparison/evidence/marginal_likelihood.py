"""Estimation of the log marginal likelihood of one fit by bridge sampling."""

import math
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from frmstan.codegen.compile import compile_model
from frmstan.comparison.evidence.comparability import ObservedDataSignature
from frmstan.comparison.evidence.joint_density import JointLogDensity
from frmstan.comparison.evidence.label_switching import reject_label_switching
from frmstan.comparison.evidence.measurement_model import extract_measurement_model
from frmstan.comparison.evidence.prior_constants import reject_improper_priors
from frmstan.comparison.plan_density import unconstrain_draws
from frmstan.draws.container import Draws
from frmstan.draws.edits import JOINT_DENSITY
from frmstan.errors import FrmstanError, emit_warning
from frmstan.passes.pipeline import optimize_model
from frmstan.passes.plan import Plan
from frmstan.posterior.diagnostics import warn_of_problems
from frmstan.sampling.arguments import SampleArguments
from frmstan.sampling.sample import sample_model
from frmstan.stats.bridge_sampling import estimate_log_normalizer
from frmstan.validation import make_rng

_MIN_DRAWS_PER_CHAIN = 100
_MCSE_WARNING_THRESHOLD = 0.1  # above this, the MCSE is itself imprecise
_MAX_MCSE = 0.4  # above this, a few draws dominate the estimate


@dataclass(frozen=True)
class MarginalLikelihood:
    """An `estimate` of the log marginal likelihood, with its Monte Carlo standard error `mcse`."""

    estimate: float
    mcse: float
    data_signature: ObservedDataSignature = field(repr=False, compare=False)

    def __repr__(self) -> str:
        return f"Log marginal likelihood: {self.estimate:.3f} (Monte Carlo error {self.mcse:.2g})"


def estimate_marginal_likelihood(draws: Draws, seed: int | None) -> MarginalLikelihood:
    """Estimate the log marginal likelihood from `draws` by bridge sampling, with proposal draws from `seed`."""
    validate_bridge_sampling_fit(draws)
    rng = make_rng(seed)
    warn_of_problems(draws)
    # The optimizer's default parameterization is the closest to normal, whichever one was sampled.
    estimate, mcse = run_bridge_sampling(draws, optimize_model(draws.model.ir, "auto", True), rng)
    if measurement_model := extract_measurement_model(draws.model):
        # Condition on the me() columns by dividing by their own marginal likelihood.
        arguments = SampleArguments(seed=int(rng.integers(2**31)), backend="stanli", progress=False)
        measurement_draws = sample_model(measurement_model, arguments, partial(compile_model, measurement_model))
        warn_of_problems(measurement_draws)
        measurement_estimate, measurement_mcse = run_bridge_sampling(
            measurement_draws, optimize_model(measurement_model.ir, "auto", False), rng
        )
        estimate, mcse = estimate - measurement_estimate, math.hypot(mcse, measurement_mcse)
    advice = f"Sample again with many more draws, as in fit.update(draws={10 * draws.ndraws // draws.nchains})."
    if not mcse < _MAX_MCSE:
        raise FrmstanError(f"These {draws.ndraws:,} draws are too few for this model's marginal likelihood. {advice}")
    if mcse > _MCSE_WARNING_THRESHOLD:
        emit_warning(f"The log marginal likelihood has a Monte Carlo error of {mcse:.2f}, or perhaps more. {advice}")
    return MarginalLikelihood(estimate, mcse, ObservedDataSignature.from_model(draws.model))


def validate_bridge_sampling_fit(draws: Draws) -> None:
    """Raise an error unless `draws` has enough exact posterior draws, proper priors and no label switching."""
    draws.edit.validate_result(JOINT_DENSITY)
    provenance = draws.provenance
    if provenance.get("approximate") or "target" in provenance or "imputations" in provenance:
        raise FrmstanError(
            "A marginal likelihood needs draws from the exact posterior for one data set, but these are approximate, "
            "pooled over imputations, or from a maximum-likelihood fit. Pass the result of model.sample()."
        )
    if provenance.get("is_relabeled"):
        raise FrmstanError(
            "The draws of this mixture were relabeled, because the order of its intercepts does not identify the "
            "components, so its marginal likelihood cannot be estimated. Use compare(), or give each component a "
            "different prior."
        )
    reject_improper_priors(draws.model)
    reject_label_switching(draws.model)
    if (draws_per_chain := draws.ndraws // draws.nchains) < _MIN_DRAWS_PER_CHAIN:
        raise FrmstanError(
            f"A marginal likelihood needs at least {_MIN_DRAWS_PER_CHAIN} draws in each chain, not {draws_per_chain}. "
            "Sample more draws."
        )


def run_bridge_sampling(draws: Draws, plan: Plan, rng: np.random.Generator) -> tuple[float, float]:
    """Return the log integral of the joint density and its MCSE, from `draws` in the coordinates of `plan`."""
    points = unconstrain_draws(draws, plan)
    if not np.isfinite(points).all() or not np.ptp(points[: draws.ndraws // 2], axis=0).all():
        raise FrmstanError(
            "A parameter is constant across draws, or has a draw exactly on its bound, so the marginal likelihood "
            "cannot be estimated. Check fit.diagnose(), and use priors with little mass near the bounds."
        )
    points_by_chain = points.reshape(draws.nchains, -1, points.shape[1])
    return estimate_log_normalizer(JointLogDensity(plan, points), points_by_chain, rng)
