"""The check of a fit's Laplace and Wald approximations against NUTS on the same density."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from frmstan.draws.tables import compute_ess, tabulate_draws
from frmstan.errors import FrmstanError, emit_warning, format_names
from frmstan.mle.mcmc import likelihood_nuts
from frmstan.mle.mcmc.dispatch import bind_sample_arguments, reject_unsupported_options
from frmstan.mle.solution import MLSolution

_MIN_BULK_ESS = 100


def compare_with_nuts(solution: MLSolution, keywords: Mapping[str, Any]) -> pd.DataFrame:
    """Return a table of the estimates and standard errors in `solution` against the means and sds from NUTS.

    `keywords` has the sampler's arguments. Warn if the two disagree, or if the effective sample size is too low.
    """
    for name in ("prior", "sample_prior", "laplace", "bounds"):
        if name in keywords:
            raise FrmstanError(f"check_laplace() samples exactly the density that was maximized, so omit {name}.")
    arguments, labels = bind_sample_arguments((), keywords), solution.theta_map.labels
    reject_unsupported_options(arguments)
    draws = likelihood_nuts.run_likelihood_nuts(solution, True, None, arguments)
    theta_draws, standard_errors = tabulate_draws(draws, labels), np.sqrt(solution.covariance.diagonal())
    means, sds = theta_draws.mean().to_numpy(), theta_draws.std().to_numpy()
    table = pd.DataFrame({"parameter": labels, "ml": solution.theta, "post_mean": means, "wald_se": standard_errors})
    table["post_sd"] = sds
    table["z_shift"] = (table["post_mean"] - table["ml"]) / table["post_sd"]
    table["sd_ratio"] = table["post_sd"] / table["wald_se"]
    table["ess_bulk"] = compute_ess(draws, labels)["Bulk_ESS"].to_numpy()
    is_accurate = (table["z_shift"].abs() <= 0.5) & table["sd_ratio"].between(2 / 3, 1.5)
    if not is_accurate.all():
        emit_warning(
            f"The Laplace or Wald approximation is doubtful for {format_names(table['parameter'][~is_accurate])}. "
            'Use confint(method="profile") or fit.sample() instead.'
        )
    if not (has_sufficient_ess := table["ess_bulk"] >= _MIN_BULK_ESS).all():
        emit_warning(
            f"The comparison is unreliable for {format_names(table['parameter'][~has_sufficient_ess])}: the effective "
            f"sample size is below {_MIN_BULK_ESS}. Increase draws. If that does not help, the likelihood may be "
            "improper without priors."
        )
    return table
