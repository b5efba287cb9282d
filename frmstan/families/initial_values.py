"""The response on the scale of a linear predictor, for initial values of the working model, the sampler and `mle()`."""

from string import digits

import numpy as np

from frmstan.families.links import LINKS
from frmstan.ir.expr import Array
from frmstan.ir.model import Response

SCALE_DPARS = ("sigma", "beta")  # the dpars that have the units of the response
_LINK_POWERS = {"identity": 1.0, "inverse": -1.0, "sqrt": 0.5, "1/mu^2": -2.0}


def list_intercept_candidates(mean: float) -> list[float]:
    """Return `mean` on the scale of the log link and of each power link. Some values may not be finite."""
    return [np.log(mean), *(np.float64(mean) ** power for power in _LINK_POWERS.values())]


def _get_component_family(response: Response, name: str) -> str:
    """Return the family of `response` or, in a mixture, the text of the component that has the dpar `name`."""
    if not response.is_mixture:
        return response.family
    return response.family.split(", ")[int(name.removeprefix(name.rstrip(digits))) - 1]


def is_rate_dpar(name: str, response: Response) -> bool:
    """Return whether the parameter `name` of `response` has the reciprocal of the response's unit."""
    is_candidate = name in response.dpars and name.rstrip(digits) in ("mu", "shape")
    return is_candidate and "gompertz" in _get_component_family(response, name)


def compute_working_response(response: Response, name: str = "mu", relative_margin: float | None = None) -> Array:
    """Return the observations, approximately, on the scale of the predictor of the mean `name`, such as "mu2".

    Values on a bound of the link move inside by half the smallest positive value. For a link to probabilities,
    `relative_margin` gives that distance as a proportion of the range instead. Missing values stay NaN.
    """
    y = response.observed.value.ravel().astype(float)
    family = _get_component_family(response, name)
    link = response.links.get(name, "identity")
    positive_values = y[y > 0]
    margin = positive_values.min() / 2 if positive_values.size else 1
    if link == "log" or "lognormal" in family:
        return np.log(np.maximum(y, margin)) * (-1 if is_rate_dpar(name, response) else 1)
    if link in LINKS and LINKS[link].inverse_range.endpoints == (0, 1):
        upper = positive_values.max(initial=1)
        margin = relative_margin * upper if relative_margin else margin
        return np.log(np.maximum(y, margin) / (upper + margin - y))
    if link in _LINK_POWERS and link != "identity":
        return np.maximum(y, margin) ** _LINK_POWERS[link]
    return y
