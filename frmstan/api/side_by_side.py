"""`compare_parameters`, which tabulates the estimates of several fits side by side."""

from frmstan.api.fit_arguments import collect_fits
from frmstan.api.ml_fit import MLFit
from frmstan.api.posterior import Posterior
from frmstan.errors import FrmstanError
from frmstan.posterior.report_table import ReportTable
from frmstan.reporting.side_by_side import FitColumn, tabulate_fits
from frmstan.stats.summaries import compute_interval_probs
from frmstan.validation import validate_boolean, validate_integer


def compare_parameters(
    *fits: object, ratios: bool = False, prob: float = 0.95, digits: int = 2, **named_fits: object
) -> ReportTable:
    """Return a table with a row for each parameter and a column of text, "estimate [lower, upper]", for each fit.

    `fits` and `named_fits` are results of `sample` or `mle`, which are named as in `compare`. With `ratios=True`, the
    rows of each fit's `ratios()` replace its coefficients. `prob` is the probability of the intervals. `digits` is the
    number of decimals, which increases for a narrow interval.
    """
    use_ratios, digits = validate_boolean("ratios", ratios), validate_integer("digits", digits, 0, 15)
    fits_by_name = collect_fits(compare_parameters, fits, named_fits, _validate_fit)
    columns = {name: _summarize_fit(fit, use_ratios, prob) for name, fit in fits_by_name.items()}
    kinds = dict.fromkeys("confidence" if isinstance(fit, MLFit) else "credible" for fit in fits_by_name.values())
    return tabulate_fits(columns, digits, [f"The brackets have {100 * prob:.10g}% {' or '.join(kinds)} intervals."])


def _validate_fit(name: str, fit: object) -> Posterior | MLFit:
    """Return `fit`, or raise an error that identifies it as `name` if it is not a fit."""
    if not isinstance(fit, Posterior | MLFit):
        raise FrmstanError(f"'{name}' is a {type(fit).__name__}. compare_parameters() takes results of sample or mle.")
    return fit


def _summarize_fit(fit: Posterior | MLFit, use_ratios: bool, prob: float) -> FitColumn:
    """Return the column of `fit`, with intervals of `prob`, and with its ratios if `use_ratios`."""
    statistics = {"Log likelihood": fit.loglik, "AIC": fit.aic, "BIC": fit.bic} if isinstance(fit, MLFit) else {}
    ratios = fit.ratios(probs=compute_interval_probs(prob)) if use_ratios else None
    return FitColumn(fit.summary(prob=prob), ratios, fit.nobs, statistics)
