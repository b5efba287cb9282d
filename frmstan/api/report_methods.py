"""The methods of `Posterior` and `MLFit` for ratios, probabilities of direction, ROPE and the ICC."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, TypedDict, Unpack

from frmstan.api.estimate_methods import EstimateMethods
from frmstan.draws.columns import NameSelection
from frmstan.errors import FrmstanError
from frmstan.estimates.table import EstimateTable, tabulate_estimates
from frmstan.posterior.report_table import ReportTable
from frmstan.reporting.icc import estimate_icc, estimate_mean
from frmstan.reporting.parameter_table import CoefficientIndices
from frmstan.reporting.ratios import estimate_ratios
from frmstan.validation import validate_boolean


class ReportOptions(TypedDict, total=False):
    """The arguments of `posterior_summary` that select statistics. A maximum likelihood fit takes only `probs`."""

    probs: Sequence[float]
    robust: bool
    hdi: float | None


class ReportMethods(EstimateMethods):
    """A base class of `Posterior` and `MLFit`, whose tables export to Markdown, LaTeX and CSV."""

    _ratio_defaults: ClassVar[Mapping[str, Any]] = {}

    def ratios(
        self, pars: NameSelection = None, *, hazard: bool = False, **options: Unpack[ReportOptions]
    ) -> EstimateTable:
        """Return odds, risk, rate, hazard, time or mean ratios for the fixed effects, or for those in `pars`.

        The column "ratio" names what the family and link make of each coefficient. One that is not the log of a ratio,
        such as an intercept, is omitted with a note. `hazard=True` converts the time ratios of a weibull or exponential
        model to hazard ratios. `probs`, `robust` and `hdi` are as in `posterior_summary`, but a posterior's estimate is
        the median unless `robust=False`.
        """
        draws, inference = self._prepare_inference("~0", {**self._ratio_defaults, **options})
        return tabulate_estimates(estimate_ratios(draws, inference, pars, validate_boolean("hazard", hazard)))

    def p_direction(self, pars: NameSelection = None, null: float = 0) -> ReportTable:
        """Return the probability that each fixed effect, or each in `pars`, is on its more probable side of `null`.

        A maximum likelihood fit uses its normal approximation.
        """
        return CoefficientIndices(*self._prepare_inference("~0", {}), pars).tabulate_direction(null)

    def rope(self, pars: NameSelection = None, range: object = "default", ci: float = 0.95) -> ReportTable:
        """Return the proportion of each fixed effect's interval in the region of practical equivalence (ROPE).

        `pars` selects coefficients. `range` is a lower and an upper bound, or a dict of those by coefficient. The
        default is bayestestR's. `ci` is the probability of the central interval, and 1 uses the whole distribution. A
        maximum likelihood fit uses its normal approximation.
        """
        return CoefficientIndices(*self._prepare_inference("~0", {}), pars).tabulate_rope(range, ci)

    def parameter_table(
        self, pars: NameSelection = None, range: object = "default", ci: float = 0.95, **options: Unpack[ReportOptions]
    ) -> ReportTable:
        """Return the fixed effects with their intervals, probabilities of direction and ROPE, in one table.

        See `rope` for `pars`, `range` and `ci`, and `posterior_summary` for `probs`, `robust` and `hdi`.
        """
        return CoefficientIndices(*self._prepare_inference("~0", options), pars).tabulate_parameters(range, ci)

    def icc(
        self,
        by_group: bool = False,
        *,
        resp: str | None = None,
        per_trial: bool = False,
        null_model: object = None,
        **options: Unpack[ReportOptions],
    ) -> EstimateTable:
        """Return the adjusted and unadjusted intraclass correlations (ICC) on the link scale, with intervals.

        The adjusted ICC divides the mean variance of the random effects by that plus the residual variance. The
        unadjusted one adds the variance of the fixed effects to the denominator.

        - `by_group`: True gives the contribution of each grouping factor.
        - `resp`: the response of a multivariate model.
        - `per_trial`: for a binomial model, True gives the ICC of single trials instead of rows.
        - `null_model`: for counts, a fit with only the intercept and the random effects. Its mean count replaces the
          observed one in the residual variance, as in R's performance.
        - `probs`, `robust`, `hdi`: the same as in `posterior_summary`.
        """
        if not isinstance(null_model, ReportMethods | None):
            raise FrmstanError(f"null_model must be a result of sample() or mle(), not a {type(null_model).__name__}.")
        mean = None if null_model is None else null_model._estimate_mean(resp)
        draws, inference = self._prepare_inference("~0", options)
        by_group, per_trial = validate_boolean("by_group", by_group), validate_boolean("per_trial", per_trial)
        return tabulate_estimates(estimate_icc(draws, inference, resp, by_group, per_trial, mean))

    def _estimate_mean(self, resp: str | None) -> float:
        """Return the overall mean of the response `resp`, which has a log link."""
        return estimate_mean(self._prepare_inference("~0", {})[0], resp)
