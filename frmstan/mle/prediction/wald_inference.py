"""Standard errors, intervals and tests for estimates that were evaluated at the steps of the delta method."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from frmstan.errors import FrmstanError
from frmstan.estimates.estimates import Estimates, split_into_groups
from frmstan.ir.expr import Array
from frmstan.mle.prediction import multiplicity
from frmstan.mle.prediction.delta_method import STEP_SIZE, compute_standard_errors, compute_wald_limits
from frmstan.mle.uncertainty import EstimateUncertainty
from frmstan.posterior.formatting import format_estimates
from frmstan.posterior.hypothesis import HypothesisResult
from frmstan.posterior.hypothesis_parser import ParsedHypothesis
from frmstan.prediction.context import PredictionContext
from frmstan.stats.summaries import format_statistic_names
from frmstan.validation import validate_choice

_DRAW_COUNT = 4000
_SIGNED_LINKS = ("sqrt", "inverse", "1/mu^2")  # their inverses are monotonic only on one side of zero
_DECREASING_LINKS = ("inverse", "1/mu^2")


class WaldHypothesisResult(HypothesisResult):
    """Wald tests of hypotheses. `samples` are simulated from the normal approximation."""

    def _format_table(self) -> pd.DataFrame:
        return format_estimates(self.hypothesis, {"z": 2, "t": 2, "p": 4})

    def _format_legend(self) -> str:
        return (
            f"Wald tests. Confidence intervals are {100 - 200 * self.alpha:.10g}% for a one-sided alternative (< and "
            f">) and {100 - 100 * self.alpha:.10g}% for a null hypothesis (=). A star marks p < {self.alpha:g}."
        )


@dataclass(frozen=True, eq=False)
class WaldInference:
    """The `Inference` for `evaluation_count` values: the estimate, then steps along the directions of `uncertainty`.

    Confidence limits are at `probs`. `has_separation` is as in `compute_standard_errors`.
    """

    uncertainty: EstimateUncertainty
    has_separation: bool
    evaluation_count: int
    probs: tuple[float, ...]
    df: float  # of the t distribution of a test statistic; infinite for the normal distribution

    @property
    def _statistic_name(self) -> str:
        return "z" if math.isinf(self.df) else "t"

    def validate_context(self, context: PredictionContext) -> None:
        """Raise an error if `context` simulated latent values, because finite differences would amplify the noise."""
        if context.has_simulated_latents:
            raise FrmstanError(
                "The delta method does not apply, because latent values are simulated for these rows, as for a new "
                "point of an exact gp(). Set k in gp(), or use fit.sample()."
            )

    def validate_adjustment(self, adjust: str | None, default: str) -> str:
        """Return the user's multiplicity adjustment `adjust`, or `default` if it is None."""
        return validate_choice("adjust", default if adjust is None else adjust, multiplicity.ADJUSTMENT_NAMES)

    def summarize_estimates(self, estimates: Estimates) -> pd.DataFrame:
        """Return the standard errors and limits of `estimates` and, if they have a null value, "z" or "t", and "p".

        The limits and tests are computed before the inverse link is applied.
        """
        method, moments, derivatives = _get_adjustment(estimates), [], []
        uses_covariance = method in multiplicity.COVARIANCE_METHODS
        for values in estimates.iterate_value_blocks():
            reported_values = estimates.apply_inverse_link(values)
            moments.append([*self._compute_moments(values), *self._compute_moments(reported_values)])
            derivatives.append(self._compute_derivatives(values) if uses_covariance else values[:0].copy())
        estimate, se, *reported_moments = np.hstack(moments)
        z = _compute_wald_statistics(estimate - (estimates.null_value or 0), se)
        p_values = 2 * multiplicity.compute_upper_tail(np.abs(z), self.df)
        quantiles = np.tile([-multiplicity.compute_upper_quantile(prob, self.df) for prob in self.probs], (len(z), 1))
        all_derivatives = np.hstack(derivatives)
        families: dict[int, multiplicity.ComparisonFamily] = {}  # by their number of tests
        for group in split_into_groups(estimates.labels, estimates.by) if method != "none" else ():
            if len(rows := group[np.isfinite(z[group])]):
                if uses_covariance or len(rows) not in families:
                    families[len(rows)] = multiplicity.ComparisonFamily(method, all_derivatives[:, rows], self.df)
                family = families[len(rows)]
                p_values[rows] = family.compute_p_values(z[rows])
                quantiles[rows] = [family.compute_quantile(prob) for prob in self.probs]
        link = None if estimates.is_link_scale else estimates.link
        margins = quantiles * se[:, None] * (-1 if link in _DECREASING_LINKS else 1)
        limits = compute_wald_limits(estimate[:, None], margins, estimates.value_range)
        if link in _SIGNED_LINKS:
            limits = np.where(limits * estimate[:, None] < 0, np.copysign(0, estimate[:, None]), limits)
        statistics = np.column_stack([*reported_moments, estimates.apply_inverse_link(limits)])
        table = pd.DataFrame(statistics, columns=format_statistic_names(self.probs))
        return table if estimates.null_value is None else table.assign(**{self._statistic_name: z}, p=p_values)

    def convert_to_draws(self, values: Array) -> Array:
        """Return antithetic draws from the normal approximation of `values`, with the same noise in every call."""
        (estimate, se), derivatives = self._compute_moments(values), self._compute_derivatives(values)
        deviations = np.random.default_rng(0).standard_normal((_DRAW_COUNT // 2, len(derivatives))) @ derivatives
        return np.where(np.isnan(se), np.nan, estimate) + np.vstack([deviations, -deviations])

    def compute_region_probabilities(self, values: Array, lower: Array, upper: Array, ci: float) -> Array:
        """Return the proportions of the Wald interval `ci` of `values` below `lower`, within, and above `upper`."""
        (estimate, se), tail_prob = self._compute_moments(values), (1 - ci) / 2
        with np.errstate(all="ignore"):
            tails = multiplicity.compute_upper_tail(np.array([estimate - lower, upper - estimate]) / se, self.df)
        below, above = np.clip((tails - tail_prob) / ci, 0, 1)
        return np.array([below, np.maximum(1 - below - above, 0), above])

    def build_draw_index(self) -> dict[str, Array]:
        """Return the index of the simulated draws, as one chain."""
        indices = np.arange(_DRAW_COUNT)
        return {".chain": np.zeros_like(indices), ".iteration": indices, ".draw": indices}

    def test_hypotheses(self, hypotheses: Sequence[ParsedHypothesis], values: Array, alpha: float) -> HypothesisResult:
        """Return the Wald tests at level `alpha` of `hypotheses`, whose differences are the columns of `values`."""
        estimate, se = self._compute_moments(values)
        signs = np.array([{"<": -1, "=": 0, ">": 1}[hypothesis.operator] for hypothesis in hypotheses])
        margin = se * [multiplicity.compute_upper_quantile(alpha if sign else alpha / 2, self.df) for sign in signs]
        z = _compute_wald_statistics(estimate, se)
        p_values = multiplicity.compute_upper_tail(np.where(signs, signs * z, np.abs(z)), self.df) * np.where(
            signs, 1, 2
        )
        columns = {"Estimate": estimate, "Est.Error": se, "CI.Lower": estimate - margin, "CI.Upper": estimate + margin}
        columns |= {self._statistic_name: z, "p": p_values, "Star": np.where(p_values < alpha, "*", "")}
        table = pd.DataFrame({"Hypothesis": [hypothesis.label for hypothesis in hypotheses], **columns})
        samples = pd.DataFrame(self.convert_to_draws(values), columns=[f"H{row + 1}" for row in range(len(table))])
        return WaldHypothesisResult(table, samples, samples * np.nan, "", alpha, np.full(len(table), np.nan))

    def describe_estimates(self, estimates: Estimates) -> list[str]:
        """Return notes on any finite degrees of freedom, and on any multiplicity adjustment of `estimates`."""
        notes = [] if math.isinf(self.df) else [f"The t distribution has {self.df:g} degrees of freedom."]
        method, scope = _get_adjustment(estimates), " within each by group" if estimates.by else ""
        name = multiplicity.ADJUSTMENT_NAMES[method]
        if method in multiplicity.STEPWISE_METHODS:
            notes.append(f"The p-values are adjusted by {name}{scope}, and the intervals by Bonferroni's method.")
        elif method != "none" and len(split_into_groups(estimates.labels, estimates.by)) < len(estimates.labels):
            notes.append(f"The p-values and intervals are adjusted by {name}{scope}.")
        return notes

    def _compute_moments(self, values: Array) -> tuple[Array, Array]:
        """Return the estimate and the standard error of each column of `values`."""
        return values[0].copy(), compute_standard_errors(values, self.uncertainty, self.has_separation)

    def _compute_derivatives(self, values: Array) -> Array:
        """Return a matrix whose cross product is the covariance of the columns of `values`."""
        excluded_rows = slice(self.uncertainty.covariance_factor.shape[1], self.uncertainty.directions.shape[1])
        return np.delete((values[1:] - values[0]) / STEP_SIZE, excluded_rows, axis=0)


def _compute_wald_statistics(differences: Array, standard_errors: Array) -> Array:
    """Return `differences` over `standard_errors`, or NaN for a constant, which the data cannot test."""
    with np.errstate(all="ignore"):
        return np.where(standard_errors > 0, differences / standard_errors, np.nan)


def _get_adjustment(estimates: Estimates) -> str:
    """Return the adjustment of `estimates`. Sidak's method replaces Tukey's, which needs all pairwise differences."""
    return "sidak" if estimates.adjust == "tukey" and not estimates.is_pairwise else estimates.adjust
