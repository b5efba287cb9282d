"""The location and scale of the response, which parameterize the default priors as in brms."""

import math
from functools import partial

import numpy as np

from frmstan.data import state_keys
from frmstan.data.transform_state import TransformState
from frmstan.families.links import LINKS
from frmstan.ir.evaluator import evaluate_constant
from frmstan.ir.expr import Array, Data, Expr, const

PRIOR_CONSTANTS_SECTION = "constants of the default priors"
_MIN_SCALE = 2.5
_LINKS_UNDEFINED_AT_ZERO = ("log", "inverse", "1/mu^2")


class ResponseScales:
    """The data-derived constants of the default priors for the response `name`.

    `values` is None for a categorical response. `fixed_link` overrides every link, as "log" does for lognormal.
    `transform_state` stores the constants for saved fits, and `resp` is the suffix of their names in Stan.
    """

    def __init__(
        self,
        name: str,
        values: Array | None,
        fixed_link: str = "",
        transform_state: TransformState | None = None,
        resp: str = "",
    ) -> None:
        self._suffix = f"_{resp}" if resp else ""
        self._transform_state = transform_state or TransformState()
        self._name = name
        self._values = values
        self._fixed_link = fixed_link
        self._median_and_scale_by_link: dict[str, tuple[float, Data]] = {}
        self._shared_constants: dict[str, Expr] = {}  # the same for every link
        if values is not None:
            self._shared_constants["min_Y"] = Data(
                "min_Y",
                np.asarray(np.min(values), dtype=float),
                comment="minimum of the response",
                section=PRIOR_CONSTANTS_SECTION,
            )

    def get_rate_constants(self, mean_offset: float = 0) -> dict[str, Expr]:
        """Return the values of the names `rate_location`, `rate_scale` and `scale` in the default prior of a rate.

        `mean_offset` is subtracted from the location, which is on the log scale.
        """
        log_constants = self.get_prior_constants("log")
        location = 0.0 - evaluate_constant(log_constants["location"]) - mean_offset
        sd = 1 if self._values is None else np.std(self._values) or np.max(self._values) or 1
        return {
            "rate_location": Data(
                f"prior_rate_location{self._suffix}",
                np.asarray(location),
                comment=f"median of -log({self._name})" + (", less the mean offset" if mean_offset else ""),
                section=PRIOR_CONSTANTS_SECTION,
            ),
            "rate_scale": Data(
                f"prior_rate_scale{self._suffix}",
                np.asarray(float(f"{_MIN_SCALE / sd:.2g}")),
                lower=0,
                comment=f"{_MIN_SCALE} / sd of {self._name}",
                section=PRIOR_CONSTANTS_SECTION,
            ),
            "scale": log_constants["scale"],
        }

    def get_prior_constants(self, link: str, mean_offset: float = 0) -> dict[str, Expr]:
        """Return the values of the names `location`, `scale` and `min_Y` in a default prior on the scale of `link`.

        `mean_offset` is subtracted from the location. The values are Stan data, so the program does not depend on them.
        """
        link = self._fixed_link or link
        if self._values is None or LINKS[link].forward is None:
            return {"location": const(0), "scale": const(_MIN_SCALE), **self._shared_constants}
        label = self._name if link == "identity" else f"{link}({self._name})"
        if link not in self._median_and_scale_by_link:
            fit_state = partial(_compute_median_and_mad, self._values, link)
            median, mad = self._transform_state.get_or_fit(
                state_keys.format_prior_scale_key(self._name, link), fit_state
            )
            name = "prior_scale" if link == "identity" else f"prior_scale_{link}"
            comment = f"MAD of {label}, at least {_MIN_SCALE}"
            self._median_and_scale_by_link[link] = (
                median,
                Data(name + self._suffix, np.asarray(mad), lower=0, comment=comment, section=PRIOR_CONSTANTS_SECTION),
            )
        median, scale = self._median_and_scale_by_link[link]
        comment = f"median of {label}" + (", less the mean offset" if mean_offset else "")
        location = Data(
            f"prior_location{self._suffix}",
            np.asarray(median - mean_offset),
            comment=comment,
            section=PRIOR_CONSTANTS_SECTION,
        )
        return {"location": location, "scale": scale, **self._shared_constants}


def _compute_median_and_mad(values: Array, link: str) -> tuple[float, float]:
    """Return the median and the MAD of `values` on the scale of `link`, rounded. The MAD is at least `_MIN_SCALE`."""
    apply_link = LINKS[link].forward
    assert apply_link is not None
    if link in _LINKS_UNDEFINED_AT_ZERO:
        values = np.where(values == 0, 0.1, values)
    y = evaluate_constant(apply_link(Data("y", np.asarray(values, dtype=float), shape=(len(values),))))
    with np.errstate(invalid="ignore"):
        median = float(np.median(y))
        mad = 1.4826 * float(np.median(np.abs(y - median)))
    return (
        round_to_one_decimal(median) + 0.0 if math.isfinite(median) else 0.0,  # adding 0.0 turns -0.0 into 0.0
        max(_MIN_SCALE, round_to_one_decimal(mad)) if math.isfinite(mad) else _MIN_SCALE,
    )


def round_to_one_decimal(x: float) -> float:
    """Round `x` as R does: to the candidate that is nearer by floating-point subtraction, with ties to even."""
    if abs(x) >= 1e15:
        return x
    tenths = math.floor(abs(x) * 10)
    lower, upper = tenths / 10, (tenths + 1) / 10
    lower_distance, upper_distance = abs(x) - lower, upper - abs(x)
    rounds_down = lower_distance < upper_distance or (lower_distance == upper_distance and tenths % 2 == 0)
    return math.copysign(lower if rounds_down else upper, x)
