"""Initial values for the working model, in the units of the response."""

import re
from dataclasses import dataclass

import numpy as np

from frmstan.families.initial_values import SCALE_DPARS, list_intercept_candidates
from frmstan.families.links import LINKS
from frmstan.ir.expr import Array
from frmstan.ir.model import Predictor, Response

_LINKS_WITH_UNITS = ("identity", "inverse", "sqrt", "1/mu^2", "softplus", "squareplus")
_UNITLESS_DPARS = ("alpha", "xi", "theta")


@dataclass(frozen=True)
class ResponseSummary:
    """Summary statistics of a response, from which initial values are derived."""

    mean: float
    sd: float
    minimum: float

    @classmethod
    def from_response(cls, response: Response) -> ResponseSummary:
        """Summarize the observed values. Those of a continuous response exclude 0, which may be a point mass."""
        y = response.observed.value
        if not response.distribution.is_discrete and np.any(y):
            y = y[y != 0]
        return cls(np.nanmean(y), np.nanstd(y), np.nanmin(y))

    def guess_dpar(self, name: str) -> float:
        """Return a value at which the likelihood is finite in any units, or NaN if the dpar `name` needs none."""
        name = _strip_component_number(name)
        return self.sd if name in SCALE_DPARS else self.minimum / 2 if name == "ndt" else np.nan

    def guess_intercept(self, name: str, link: str | None) -> float:
        """Return `guess_dpar(name)` on the scale of `link`, or 0 if there is no guess."""
        value = self.guess_dpar(name)
        return float(np.nan_to_num(np.log(value) if link == "log" else value, posinf=0, neginf=0))

    def list_intercepts(self, link: str | None, unitless: bool) -> Array:
        """List candidate values for an intercept under `link`: the mean and the sd, transformed by the common links."""
        log_mean, *powers = list_intercept_candidates(self.mean)
        logarithms = [log_mean, np.log(self.sd)] if link == "log" or not unitless else []
        values = np.array([0, 0.5, -1, *logarithms, *([] if unitless else [*powers, self.sd])])
        return values[np.isfinite(values)]


def is_unitless(predictor: Predictor, response: Response) -> bool:
    """Return whether a change of 1 in `predictor` is substantial whatever the units, as on a log or logit scale."""
    link = response.links.get(predictor.dpar)
    return (link in LINKS and link not in _LINKS_WITH_UNITS) or (
        link is not None and _strip_component_number(predictor.dpar) in _UNITLESS_DPARS
    )


def _strip_component_number(name: str) -> str:
    return re.sub(r"\d+$", "", name)
