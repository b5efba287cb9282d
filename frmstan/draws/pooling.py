"""Pooling of the draws of fits to imputed data sets."""

from collections.abc import Hashable, Mapping

import numpy as np

from frmstan.draws.container import Draws
from frmstan.draws.convergence import MODE_STAT
from frmstan.errors import FrmstanError


def pool_draws(draws_by_key: Mapping[Hashable, Draws]) -> Draws:
    """Concatenate the chains of all of `draws_by_key`. The result has the model and program of the first."""
    first, *_ = fits = list(draws_by_key.values())
    for key, fit in draws_by_key.items():
        if [variable.labels for variable in fit.values] != [variable.labels for variable in first.values]:
            raise FrmstanError(
                f"The fit {key!r} has different variables from the first fit. "
                "Use the same rows in every imputed data set."
            )
        if fit.edit != first.edit:
            raise FrmstanError(
                f"The edited program changes the fit {key!r} in another way than the first fit. Edit the program of a "
                "model with rewrite=False, which is the same for every data set."
            )
    arrays_by_variable = zip(*(fit.values.values() for fit in fits), strict=True)
    values = dict(zip(first.values, map(np.concatenate, arrays_by_variable), strict=True))
    stat_names = [name for name in first.stats if name != MODE_STAT]  # each fit numbers its own modes
    stats = {name: np.concatenate([fit.stats[name] for fit in fits]) for name in stat_names}
    chain_count = first.nchains * len(fits)
    provenance = {name: value for name, value in first.provenance.items() if name not in ("data_sha256", "modes")}
    problems = {kind: text for fit in fits for kind, text in fit.provenance.get("problems", {}).items()}
    provenance |= {"imputations": len(fits), "chains": chain_count, "problems": problems}
    tables = [fit.model.frame.table for fit in fits]
    return Draws(first.model, values, chain_count, stats, first.program, provenance, imputed_tables=tables)
