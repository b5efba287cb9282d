"""The methods of `Posterior` that return labeled draws in long format."""

from typing import Unpack

import pandas as pd

from frmstan.draws.columns import NameSelection
from frmstan.draws.container import Draws
from frmstan.posterior import tidy_draws
from frmstan.posterior.tidy_draws import TidyOptions


class TidyMethods:
    """A base class of `Posterior`. Each table has the zero-based columns ".chain", ".iteration" and ".draw"."""

    draws: Draws

    def spread_draws(self, *specs: str, **options: Unpack[TidyOptions]) -> pd.DataFrame:
        """Return draws with a column for each variable and each index in `specs`, as tidybayes does.

        A specification is a name such as "b_x", or a name with its indices, such as "r_g[g, term]". "r_g[g, term] |
        term" and "r_g[g, ..]" give a column for each term, and "r_g[g, ]" omits an index that has only one value.
        "c(a, b)[i]" names several variables. The specifications are joined on the draw and on their common indices.

        With `regex=True`, each name is a regular expression that must match a whole name. `ndraws` or `draw_ids`
        selects draws.
        """
        return tidy_draws.spread_draws(self.draws, specs, options)

    def gather_draws(self, *specs: str, **options: Unpack[TidyOptions]) -> pd.DataFrame:
        """Return draws with each variable's name in ".variable" and its value in ".value", as tidybayes does.

        An index is missing in the rows of a variable that lacks it. See `spread_draws` for `specs` and the options.
        """
        return tidy_draws.gather_draws(self.draws, specs, options)

    def ranef_draws(self, pars: NameSelection = None, groups: NameSelection = None) -> pd.DataFrame:
        """Return the draws of `ranef` for `pars` and `groups`, with columns "group", "level", "term" and ".value"."""
        return tidy_draws.gather_level_draws(self.draws, False, pars, groups)

    def coef_draws(self, pars: NameSelection = None, groups: NameSelection = None) -> pd.DataFrame:
        """Return the draws of `coef` for `pars` and `groups`, in the format of `ranef_draws`."""
        return tidy_draws.gather_level_draws(self.draws, True, pars, groups)
