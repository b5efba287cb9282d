"""The public functions that compare, weight and average fits."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from frmstan.api.batch.refits import make_refit_function
from frmstan.api.fit_arguments import collect_fits
from frmstan.api.posterior import Posterior
from frmstan.comparison.averaging import average_parameters, average_predictions
from frmstan.comparison.compare import UnscoredFit, rank_fits
from frmstan.comparison.elpd_result import ElpdResult
from frmstan.comparison.weights import DEFAULT_REPLICATE_COUNT, LOO_WEIGHT_METHODS, compute_model_weights
from frmstan.draws.columns import NameSelection
from frmstan.errors import FrmstanError
from frmstan.prediction.arguments import PredictionOptions
from frmstan.stats.summaries import DEFAULT_PROBS
from frmstan.validation import validate_boolean, validate_choice


def compare(*fits: object, criterion: str | None = None, **named_fits: object) -> pd.DataFrame:
    """Compare models by expected log predictive density (elpd), and return a table with the best model first.

    Each fit is a `Posterior`, or a result of `loo`, `waic` or `kfold`. To name the models, pass them as keyword
    arguments or in a dict. `criterion` is "loo", "waic" or "kfold", and is used to score posteriors. It defaults to the
    criterion of any results among the fits, and otherwise to "loo".

    `elpd_diff` is each model's difference from the best, and `se_diff` is the standard error of that difference.
    """
    return rank_fits(collect_fits(compare, fits, named_fits, _unwrap_scorable), criterion)


def model_weights(
    *fits: object,
    weights: str = "stacking",
    criterion: str | None = None,
    BB: bool = True,
    seed: int | None = None,
    **named_fits: object,
) -> "pd.Series[float]":
    """Return a weight for each of `fits`, for model averaging. The fits and `criterion` are as in `compare`.

    - `weights`: "stacking" gives the combination of the models that predicts best (Yao, Vehtari, Simpson and Gelman
      2018). "loo", "waic" and "kfold" are proportional to exp(elpd) by that criterion, and "pseudobma" averages such
      weights over a Bayesian bootstrap of the rows. "bma" gives posterior model probabilities, for equal prior ones.
    - `BB`: False omits the bootstrap of "pseudobma".
    - `seed`: makes the bootstrap, the folds and bridge sampling reproducible.
    """
    replicate_count = DEFAULT_REPLICATE_COUNT if validate_boolean("BB", BB) else None
    fits_by_name = collect_fits(model_weights, fits, named_fits, _unwrap_scorable)
    return compute_model_weights(fits_by_name, weights, criterion, seed, replicate_count)


def loo_model_weights(
    *fits: object,
    method: str = "stacking",
    BB: bool = True,
    BB_n: int = DEFAULT_REPLICATE_COUNT,
    alpha: float = 1,
    seed: int | None = None,
    **named_fits: object,
) -> "pd.Series[float]":
    """Return the weights of `fits` by `method`, "stacking" or "pseudobma", with the arguments of R's loo package.

    The fits, `BB` and `seed` are as in `model_weights`. The Bayesian bootstrap has `BB_n` replicates, whose weights of
    the rows have the Dirichlet parameter `alpha`.
    """
    validate_choice("method", method, LOO_WEIGHT_METHODS)
    fits_by_name = collect_fits(loo_model_weights, fits, named_fits, _unwrap_scorable)
    return compute_model_weights(fits_by_name, method, None, seed, BB_n if validate_boolean("BB", BB) else None, alpha)


def pp_average(
    *fits: object,
    weights: object = "stacking",
    method: str = "posterior_predict",
    newdata: object = None,
    re_formula: object = None,
    ndraws: int | None = None,
    summary: bool = True,
    robust: bool = False,
    probs: Sequence[float] = DEFAULT_PROBS,
    resp: str | Sequence[str] | None = None,
    dpar: str | None = None,
    nlpar: str | None = None,
    allow_new_levels: bool = False,
    sample_new_levels: str = "gaussian",
    incl_autocor: bool = True,
    seed: int | None = None,
    **named_fits: object,
) -> Any:
    """Return predictions averaged over the posteriors `fits`, each of which contributes draws by its weight.

    - `weights`: a method of `model_weights`, or a number for each fit, in their order or by name.
    - `method`: "posterior_predict", "posterior_epred" or "posterior_linpred".
    - `ndraws`: the total number of draws. The default is that of the fit with the fewest.
    - `summary`: True gives the table of `Posterior.predict` or `fitted`, whose `attrs` have the "weights" and the
      "ndraws" of each fit. False gives the draws, in the order of the fits.

    See `Posterior.fitted` for `robust` and `probs`, and `Posterior.posterior_epred` for the other arguments.
    """
    options = PredictionOptions(
        resp=resp,
        nlpar=nlpar,
        ndraws=ndraws,
        allow_new_levels=allow_new_levels,
        sample_new_levels=sample_new_levels,
        incl_autocor=incl_autocor,
        seed=seed,
    )
    fits_by_name = collect_fits(pp_average, fits, named_fits, _unwrap_posterior)
    return average_predictions(
        fits_by_name, weights, method, newdata, re_formula, dpar, summary, robust, probs, options
    )


def posterior_average(
    *fits: object,
    variable: NameSelection = None,
    regex: bool = False,
    weights: object = "stacking",
    ndraws: int | None = None,
    missing: float | Mapping[str, float] | None = None,
    seed: int | None = None,
    **named_fits: object,
) -> pd.DataFrame:
    """Return a table of draws of parameters from the posteriors `fits`, each of which contributes by its weight.

    `variable` and `regex` select variables as in `Posterior.as_draws`. The default is those that all fits have or, with
    `missing`, that any has. `missing` is the value of a variable in the fits that lack it: one number, or a dict by
    name. See `pp_average` for `weights`, `ndraws` and the table's `attrs`. `seed` applies to the weights.
    """
    fits_by_name = collect_fits(posterior_average, fits, named_fits, _unwrap_posterior)
    return average_parameters(fits_by_name, weights, variable, regex, ndraws, missing, seed)


def _unwrap_scorable(name: str, fit: object) -> ElpdResult | UnscoredFit:
    """Convert `fit` to the type that the comparison layer takes. `name` identifies it in the error message."""
    if isinstance(fit, ElpdResult):
        return fit
    if isinstance(fit, Posterior):
        return _unwrap_posterior(name, fit)
    raise FrmstanError(
        f"'{name}' is a {type(fit).__name__}. compare() takes posteriors, or results of loo, waic or kfold, and so do "
        "the model weights. For maximum likelihood fits, use anova()."
    )


def _unwrap_posterior(name: str, fit: object) -> UnscoredFit:
    """Return the draws and the refit function of `fit`. `name` identifies it in the error message."""
    if not isinstance(fit, Posterior):
        raise FrmstanError(f"'{name}' is a {type(fit).__name__}. Averaging needs posteriors, from model.sample().")
    return UnscoredFit(fit.draws, make_refit_function(fit.model, fit.draws, {}))
