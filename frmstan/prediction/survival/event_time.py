"""The survival and hazard functions of a response, as expressions of time."""

import math
from dataclasses import replace

import numpy as np

from frmstan.errors import FrmstanError
from frmstan.families.catalog.cox import CoxDistribution
from frmstan.families.combinators.mixture import MixtureDistribution
from frmstan.families.combinators.truncation import TruncatedDistribution
from frmstan.families.distributions.base import UnivariateDistribution
from frmstan.ir.expr import Array, Expr, const
from frmstan.ir.functions.elementwise import exp, greater, less, less_equal, log, where
from frmstan.prediction.context import PredictionContext
from frmstan.prediction.effects.quadrature import marginalize_group_effects
from frmstan.prediction.quantities import reject_changed_likelihood

# The hazard at time 0 is a limit, which is 0 or infinite if the log hazard still changes between these two times.
_LIMIT_TIMES = (const(1e-300), const(1e-150))
_LIMIT_TOLERANCE = 1e-6


class EventTimeDistribution:
    """The distribution of the response of `context` in the population, that is, without `trunc()`.

    With `is_marginal`, the group effects are integrated out, and must be excluded when an expression is evaluated.
    """

    def __init__(self, context: PredictionContext, is_marginal: bool) -> None:
        reject_changed_likelihood(context)
        self._family, self._ir, self._is_marginal = context.submodel.family, context.model.ir, is_marginal
        family, support, distribution = self._family, self._family.support, context.response.distribution
        if support.kind != "number" or support.is_integer or support.lower < 0 or support.upper < math.inf:
            raise FrmstanError(
                f"survival() needs a continuous family for positive times, but the {family.name} family takes "
                f"{support}. Use a family such as weibull, lognormal, loglogistic, gompertz or cox."
                + (" For a custom family, pass support=(0, inf)." if family.custom_arguments else "")
            )
        if "cens" not in family.optional_additions:
            remedy = "Define its CDF in custom_family()." if family.custom_arguments else "Use posterior_predict()."
            raise FrmstanError(f"survival() needs a CDF, which the {family.name} family does not have. {remedy}")
        if not isinstance(distribution, UnivariateDistribution):
            raise FrmstanError("survival() cannot condition on other rows' residuals. Set incl_autocor=False.")
        self._distribution = _remove_truncation(distribution)
        self.breakpoints: Array = np.array([support.lower])  # where the survival function may not be smooth
        if isinstance(self._distribution, CoxDistribution):
            self.breakpoints = self._distribution.baseline.basis.breakpoints
            self._distribution = self._distribution.to_elementwise()

    def build_log_survival(self, time: Expr) -> Expr:
        """Return the log probability that the event occurs after `time`."""
        log_survival = self._build_conditional_log_survival(time)
        return log(self._marginalize_effects(exp(log_survival))) if self._is_marginal else log_survival

    def build_log_hazard(self, time: Expr, includes_zero: bool) -> Expr:
        """Return the log hazard at `time`. If `includes_zero`, its value at 0 is the limit from the right."""
        log_hazard = self._distribution.log_hazard(time)
        if includes_zero:
            earlier, later = map(self._distribution.log_hazard, _LIMIT_TIMES)
            change = earlier - later
            limit = where(less(change, -_LIMIT_TOLERANCE), -math.inf, earlier)
            log_hazard = where(greater(time, 0), log_hazard, where(greater(change, _LIMIT_TOLERANCE), math.inf, limit))
        if (lower := self._family.support.lower) > 0:
            log_hazard = where(less(time, lower), -math.inf, log_hazard)
        if not self._is_marginal:
            return log_hazard
        density = self._marginalize_effects(exp(log_hazard + self._build_conditional_log_survival(time)))
        return log(density) - self.build_log_survival(time)

    def _build_conditional_log_survival(self, time: Expr) -> Expr:
        """Return the log survival probability at `time`, given the group effects."""
        log_survival = self._distribution.log_ccdf(time)
        if self._family.point_masses:
            return log_survival
        return where(less_equal(time, self._family.support.lower), 0, log_survival)

    def _marginalize_effects(self, expr: Expr) -> Expr:
        return marginalize_group_effects(self._ir, expr)


def _remove_truncation(distribution: UnivariateDistribution) -> UnivariateDistribution:
    """Return `distribution` without the bounds of `trunc()`, which a mixture has in each component."""
    if isinstance(distribution, MixtureDistribution):
        return replace(distribution, components=tuple(map(_remove_truncation, distribution.components)))
    return distribution.base if isinstance(distribution, TruncatedDistribution) else distribution
