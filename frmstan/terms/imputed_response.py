"""A response with `mi()`, whose values are latent where they are missing or measured with error."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from frmstan.errors import FrmstanError
from frmstan.ir.expr import Array, Data, Expr, Let
from frmstan.ir.prediction_hooks import NewDataContext


@dataclass(frozen=True, eq=False)
class ImputedResponse:
    """The observed and the latent values of a response with `mi()`."""

    observed: Data  # NaN where a value is missing
    measurement_sd: Data | None
    complete_values: Let  # the variate of the response distribution, and the value of `mi(y)` in a predictor
    take_latent_rows: Callable[[Expr], Expr] | None  # selects the rows with latent values; None if there are none
    has_cyclic_dependency: bool  # whether the response depends on itself through other responses

    @property
    def latent_mask(self) -> Expr:
        """A vector that is 1 in the rows with latent values, and 0 in the others."""
        y = self.observed
        is_latent = np.isnan(y.value) | (self.measurement_sd is not None)
        return Data(
            f"{y.name}_is_missing",
            is_latent.astype(float),
            shape=y.shape,
            comment=f"1 where {y.name} is latent",
            section="missing values",
        )

    def draw_at_new_rows(self, new_data: NewDataContext, simulate: Callable[[], Array]) -> Array:
        """Draw the complete values for the rows of `new_data`.

        As in brms, a value with measurement error is normal around its measurement. `simulate` supplies missing values.
        """
        assert self.observed.encode is not None
        values = self.observed.encode(new_data.frame)[None]
        if self.measurement_sd is not None and self.measurement_sd.encode is not None:
            values = values + self.measurement_sd.encode(new_data.frame) * new_data.rng.standard_normal(
                (new_data.ndraws, new_data.frame.row_count)
            )
        if not (is_missing := np.isnan(values)).any():
            return values
        if self.has_cyclic_dependency:
            raise FrmstanError(
                f"'{self.observed}' has missing values in the new data. They cannot be simulated, because its formula "
                "depends on the response itself through mi() terms. Provide these values in the new data."
            )
        return np.where(is_missing, simulate(), values)
