"""Distributional parameters (dpars), with the links and default priors associated with each name."""

from dataclasses import dataclass
from typing import Literal

from frmstan.families.links import POSITIVE_LINKS
from frmstan.ir.constraints.bounds import POSITIVE, REAL, UNIT_INTERVAL, Bounds


@dataclass(frozen=True)
class Dpar:
    """A distributional parameter of a family, such as `mu` or `sigma`.

    In a default prior, `location` and `scale` denote the median and MAD of the response on the link scale.
    For a rate, `rate_location` is the median of the reciprocal response on the log scale, and `rate_scale` is 2.5
    divided by the sd of the response.
    """

    name: str
    description: str
    domain: Bounds
    links: tuple[str, ...]  # the supported links, with the selected one first
    prior: str = ""  # the default prior when the parameter has no formula
    intercept_prior: str = "student_t(3, 0, 2.5)"
    default_bounds: Bounds | None = None  # bounds narrower than `domain`, which the user can override
    fixed_value: float | None = None  # the value when the parameter has no formula, if it is not estimated
    # How the observed responses constrain the parameter when it has no formula. See binding/dpars.py.
    response_constraint: Literal["", "below the responses", "keeping the responses in range"] = ""
    # The categories that each have a copy of the parameter, named after the category. The distribution receives a list.
    per_category: Literal["", "all", "all but the reference"] = ""
    # Whether the link acts on several values jointly, so that the distribution receives the linear predictor itself.
    has_joint_link: bool = False
    has_thresholds: bool = False  # whether ordinal thresholds replace the intercept
    is_rate: bool = False  # whether its unit is the reciprocal of the response's, as a hazard's is

    @property
    def link(self) -> str:
        return self.links[0]


def make_mu_dpar(description: str, domain: Bounds, *links: str) -> Dpar:
    """Create the main parameter `mu`, with values in `domain`. The first of `links` is the default."""
    return Dpar("mu", description, domain, links, intercept_prior="student_t(3, location, scale)")


def make_probability_dpar(name: str, description: str) -> Dpar:
    """Create the parameter `name` as a probability, with a logit link and a uniform default prior."""
    return Dpar(name, description, UNIT_INTERVAL, ("logit", "identity"), "beta(1, 1)", "logistic(0, 1)")


MEAN = make_mu_dpar("mean", REAL, "identity", "log", "inverse", "softplus", "squareplus")
POSITIVE_MEAN = make_mu_dpar("mean", POSITIVE, *POSITIVE_LINKS, "inverse")
COUNT_MEAN = make_mu_dpar("mean count", POSITIVE, *POSITIVE_LINKS, "sqrt")
SIGMA = Dpar("sigma", "residual scale", POSITIVE, POSITIVE_LINKS, "student_t(3, 0, scale)", "student_t(3, 0, scale)")
NU = Dpar("nu", "degrees of freedom", POSITIVE, ("logm1", "identity"), "gamma(2, 0.1)", "normal(2.7, 0.8)", Bounds(1))
SHAPE = Dpar("shape", "shape", POSITIVE, POSITIVE_LINKS, "gamma(0.01, 0.01)")
PHI = Dpar("phi", "precision", POSITIVE, POSITIVE_LINKS, "gamma(0.01, 0.01)")
KAPPA = Dpar("kappa", "concentration", POSITIVE, POSITIVE_LINKS, "gamma(2, 0.01)", "normal(5.0, 0.8)")
BETA = Dpar("beta", "mean of the exponential component", POSITIVE, POSITIVE_LINKS, "gamma(1, 0.1)", "normal(1.7, 1.3)")
ALPHA = Dpar("alpha", "skewness", REAL, ("identity", "log", "softplus", "squareplus"), "normal(0, 4)", "normal(0, 4)")
XI = Dpar("xi", "shape", REAL, ("log1p", "identity"), "normal(0, 2.5)", "normal(0, 4)")
BS = Dpar("bs", "boundary separation", POSITIVE, POSITIVE_LINKS, "gamma(1, 1)", "normal(-0.6, 1.3)")
NDT = Dpar(
    "ndt",
    "non-decision time",
    POSITIVE,
    POSITIVE_LINKS,
    "uniform(0, min_Y)",
    "",
    response_constraint="below the responses",
)
DISC = Dpar("disc", "discrimination", POSITIVE, POSITIVE_LINKS, "lognormal(0, 1)", "normal(0, 1)", fixed_value=1)
ZI = make_probability_dpar("zi", "probability of an extra zero")
HU = make_probability_dpar("hu", "probability of a zero")
ZOI = make_probability_dpar("zoi", "probability of a zero or a one")
COI = make_probability_dpar("coi", "probability of a one, given a zero or a one")
BIAS = make_probability_dpar("bias", "starting point, as a proportion of the boundary separation")
QUANTILE = make_probability_dpar("quantile", "probability level of the quantile mu")

DPARS_BY_NAME = {dpar.name: dpar for dpar in list(globals().values()) if isinstance(dpar, Dpar) and dpar.name != "mu"}
