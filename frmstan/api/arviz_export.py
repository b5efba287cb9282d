"""The implementation of `Posterior.to_arviz`, which may have to sample the model's prior."""

from xarray import DataTree

from frmstan.api.posterior import Posterior
from frmstan.api.simulation.true_values import draw_from_prior
from frmstan.draws.container import Draws
from frmstan.draws.edits import JOINT_DENSITY
from frmstan.errors import FrmstanError, emit_warning
from frmstan.posterior.to_arviz import ArvizGroup, build_prior_groups, build_tree
from frmstan.validation import make_rng, validate_boolean

_PRIOR_DRAW_COUNT = 1000


def export_to_arviz(
    post: Posterior, log_likelihood: bool, predictive: bool, seed: int | None, prior_predictive: bool | None
) -> DataTree:
    """Convert `post` to an ArviZ `DataTree`. `Posterior.to_arviz` documents the parameters."""
    log_likelihood = validate_boolean("log_likelihood", log_likelihood)
    predictive = validate_boolean("predictive", predictive)
    prior_groups: dict[str, ArvizGroup] = {}
    if prior_predictive is not None:
        prior_groups = (
            _sample_prior_groups(post, seed) if validate_boolean("prior_predictive", prior_predictive) else {}
        )
    elif predictive and post.model.specification.sample_prior != "no" and post.draws.model.has_proper_priors:
        try:
            prior_groups = _sample_prior_groups(post, seed)
        except FrmstanError as error:
            emit_warning(f"The tree has no 'prior_predictive' group. {error}")
    return build_tree(post.draws, log_likelihood, predictive, seed, prior_groups)


def _sample_prior_groups(post: Posterior, seed: int | None) -> dict[str, ArvizGroup]:
    """Return the prior and prior predictive groups for `post`, from joint prior draws with `seed`.

    The marginal draws of sample_prior="yes" are insufficient: they lack the random effects and uncentered intercepts.
    """
    post.draws.edit.validate_result(JOINT_DENSITY)
    rng, prior = make_rng(seed), post.draws
    if post.model.specification.sample_prior != "only":
        prior = Draws(prior.model, draw_from_prior(post.model, _PRIOR_DRAW_COUNT, rng), 1)
    return build_prior_groups(prior, int(rng.integers(2**31)))
