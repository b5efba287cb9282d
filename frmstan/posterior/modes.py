"""The table and the description of the posterior modes that sampling found."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from frmstan.draws.container import Draws
from frmstan.draws.convergence import MODE_STAT
from frmstan.posterior.selection import select_columns


def tabulate_modes(draws: Draws) -> pd.DataFrame | None:
    """Return each mode's weight, its Monte Carlo error and the variables' means, or None if `draws` has one mode."""
    if "modes" not in draws.provenance or MODE_STAT not in draws.stats:
        return None
    indices = select_columns(draws)
    values = pd.DataFrame(draws.columns.take(indices), columns=draws.columns.get_labels(indices))
    weights = pd.DataFrame(draws.provenance["modes"]).rename(columns={"weight": "Weight", "mcse": "Weight.Error"})
    table = weights.join(values.groupby(draws.stats[MODE_STAT].ravel()).mean())
    return table.set_axis(pd.RangeIndex(1, len(table) + 1, name="Mode"))


def format_modes(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` as text, with a column for each mode."""
    return table.T.map("{:.6g}".format)


def describe_modes(provenance: Mapping[str, Any]) -> list[str]:
    """Return sentences on the search for modes that `provenance` records, or none if it found only one mode."""
    sentences = []
    if mode_count := len(provenance.get("modes", ())):
        sentences.append(
            f"The posterior has {mode_count} modes, and the draws are divided among them in proportion to their mass. "
            "An overall mean or interval can lie between the modes, so inspect each mode's estimates."
        )
    if provenance.get("is_relabeled"):
        sentences.append(
            "The order of the intercepts does not identify the mixture's components, as two of them overlap. The draws "
            "are relabeled so that each label stays with one component, so the intercepts are not always increasing."
        )
    if discarded_count := provenance.get("discarded_modes"):
        sentences.append(
            f"The search from {provenance['exploratory_chains']} initial points discarded {discarded_count} local "
            f"mode{'s' if discarded_count > 1 else ''} of negligible mass."
        )
    return sentences
