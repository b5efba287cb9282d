"""`Batch`, the result of `sample_many`."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from frmstan.api.posterior import Posterior, wrap_draws
from frmstan.draws.pooling import pool_draws
from frmstan.errors import FrmstanError, capture_warnings, format_names


@dataclass(frozen=True, eq=False, repr=False)
class Batch(Mapping[Hashable, Posterior]):
    """A mapping from each data set's key or list index to its `Posterior`.

    A fit that failed is omitted, and `failures` has its error message. `warnings` has the warnings of each fit.
    """

    _fits: Mapping[Hashable, Posterior]
    failures: Mapping[Hashable, str]
    warnings: Mapping[Hashable, tuple[str, ...]]
    is_imputed: bool

    def __getitem__(self, key: Hashable) -> Posterior:
        if key in self.failures:
            raise KeyError(f"The fit {key!r} failed: {self.failures[key]}")
        return self._fits[key]

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._fits)

    def __len__(self) -> int:
        return len(self._fits)

    def __repr__(self) -> str:
        return f"Batch({len(self):,} fits, {len(self.warnings):,} with warnings; {len(self.failures):,} failed)"

    def summary(self, **options: Any) -> pd.DataFrame:
        """Return the `summary(**options).table` of all fits as one table, indexed by data set and variable."""
        with capture_warnings():  # these warnings are already in `self.warnings`
            tables = [post.summary(**options).table for post in self.values()]
        keys = pd.Index(list(self), tupleize_cols=False)
        return pd.concat(tables, keys=keys, names=["data set", "variable"])

    def pool(self) -> Posterior:
        """Combine the fits of multiple imputations into one `Posterior`, whose model has the first data set.

        This requires `sample_many(..., imputed=True)`, and raises `FrmstanError` if any fit failed.
        """
        if not self.is_imputed:
            raise FrmstanError(
                "Each data set has its own factor coding, centering and default priors, so a parameter may not have "
                "the same meaning in all fits. Use sample_many(..., imputed=True)."
            )
        if self.failures:
            raise FrmstanError(
                f"The fits of {format_names(self.failures)} failed, and pooling the rest could understate the "
                "uncertainty. Fix those data sets, or omit them from sample_many()."
            )
        return wrap_draws(pool_draws({key: post.draws for key, post in self.items()}), next(iter(self.values())).model)
