"""The methods of `Posterior` and `MLFit` for marginal means, averages, comparisons, slopes and survival curves."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Unpack

from frmstan.draws.container import Draws
from frmstan.estimates import row_effects
from frmstan.estimates.averages import tabulate_averages
from frmstan.estimates.estimates import Inference
from frmstan.estimates.means.marginal_means import MarginalMeanOptions, compute_marginal_means
from frmstan.estimates.posterior_inference import PosteriorInference
from frmstan.estimates.survival import SurvivalOptions, resolve_re_formula, tabulate_survival
from frmstan.estimates.table import EstimateTable
from frmstan.prediction.effects.averages import AverageOptions, Estimand, PredictionAverager, RowEffectOptions
from frmstan.prediction.effects.comparisons import COMPARISONS, SLOPE_NAMES, compute_comparisons, compute_slopes
from frmstan.validation import validate_choice


class EstimateMethods:
    """A base class of `Posterior` and `MLFit`, whose methods return an `EstimateTable`."""

    def _prepare_inference(self, re_formula: object, options: Mapping[str, Any]) -> tuple[Draws, Inference]:
        """Return the parameter values for a quantity with the terms of `re_formula`, and its summary by `options`."""
        raise NotImplementedError

    def _create_averager(self, options: Any) -> tuple[PredictionAverager, Inference]:
        """Return the prediction that the user's `options` select, and its summary."""
        re_formula = None if options.get("groups", "conditional") == "conditional" else "~0"
        draws, inference = self._prepare_inference(re_formula, options)
        return PredictionAverager(draws, options, validate_context=inference.validate_context), inference

    def emmeans(
        self,
        specs: str | Sequence[str],
        by: str | Sequence[str] | None = None,
        at: Mapping[str, Any] | None = None,
        weights: object = "equal",
        scale: str = "linear",
        **options: Unpack[MarginalMeanOptions],
    ) -> EstimateTable:
        """Return estimated marginal means: predictions on a reference grid, averaged over the other factors.

        As in R's emmeans, the grid has every level of each factor, both values of a two-valued covariate, and the mean
        of any other covariate. Call `contrast()` on the result to compare the means.

        - `specs`: the variables to give means for, such as "a", "~ a * b", "a | b" or ["a", "b"], or "1" for none.
        - `by`: variables, like those after `|`, within whose levels contrasts are computed.
        - `at`: values that replace the grid's, such as {"dose": [0, 10]}.
        - `weights`: "equal", "proportional", "outer", "cells", "flat", or a number for each averaged combination.
        - `scale`: "linear"; "response" to apply the inverse link after averaging, so that contrasts are ratios under
          a log or logit link; or "epred" to average the expected response.
        - `dpar`, `nlpar`, `resp`: the parameter or response to predict.
        - `re_formula`: "~0", the default, sets the random effects to zero. Otherwise their factors join the grid.
        - `nesting`: a dict from nested factors to their grouping factors, instead of the detected nesting.
        - `df`: for a maximum likelihood fit, the degrees of freedom of intervals and tests. The default is the residual
          degrees of freedom for a Gaussian model with only fixed effects and one `sigma`, and otherwise infinity.
        - `probs`: the limits of the intervals. A posterior also takes `robust`, `hdi`, `ndraws` and `draw_ids`.
        """
        draws, inference = self._prepare_inference(options.get("re_formula", "~0"), {"df": None, **options})
        return compute_marginal_means(draws, inference, specs, by, at, weights, scale, None, options)

    def emtrends(
        self,
        specs: str | Sequence[str],
        var: str,
        by: str | Sequence[str] | None = None,
        at: Mapping[str, Any] | None = None,
        weights: object = "equal",
        scale: str = "linear",
        **options: Unpack[MarginalMeanOptions],
    ) -> EstimateTable:
        """Return estimated marginal trends: slopes with respect to `var`, averaged over the reference grid.

        `var` is a numeric predictor, or a function of one such as "log(x)". With scale="response", the inverse link is
        applied before the slope is taken. See `emmeans` for the other arguments.
        """
        draws, inference = self._prepare_inference(options.get("re_formula", "~0"), {"df": None, **options})
        return compute_marginal_means(draws, inference, specs, by, at, weights, scale, str(var), options)

    def avg_predictions(self, **options: Unpack[AverageOptions]) -> EstimateTable:
        """Return a summary of the expected response, averaged over the observations within each draw.

        The result's `.draws` has one column for each row of the summary.

        - `newdata`: the rows to average over. The default is the training data.
        - `weights`: a column name, or one number per row.
        - `by`: columns that define subgroups, each of which is averaged over its own rows.
        - `at`: counterfactual values to assign to a column in all rows, such as {"dose": [0, 10]}. Each combination
          gives one average.
        - `pairwise`: True reports the pairwise differences between the values in `at` within each subgroup or, if `at`
          has no more than one value, between the subgroups.
        - `scale`: "response" or "linear". `dpar`: a distributional parameter to average instead of the response.
        - `groups`: "conditional" uses each row's own random effects, "zero" sets them to zero, and "marginal"
          integrates over their distribution.
        - `probs`, `robust`, `hdi`: the same as in `posterior_summary`. A maximum likelihood fit takes only `probs`.
        """
        averager, inference = self._create_averager(options)
        return tabulate_averages(
            averager, lambda part: [Estimand({}, part.compute_averages())], inference, "Average prediction"
        )

    def avg_comparisons(
        self, variables: object = None, *, comparison: str = "difference", **options: Unpack[AverageOptions]
    ) -> EstimateTable:
        """Compare the average predictions before and after each predictor in `variables` is changed in every row.

        `comparison` is "difference", "ratio", "lnratio", "odds_ratio", "lnor" or "lift". By default, a numeric
        predictor increases by 1, a 0/1 predictor changes from 0 to 1, and each level of a factor is compared with the
        first. For other contrasts, pass a dict that maps a predictor to an increment, a pair of values, "sd",
        "pairwise" or "sequential". See `avg_predictions` for the other arguments.
        """
        function = COMPARISONS[validate_choice("comparison", comparison, COMPARISONS)]
        averager, inference = self._create_averager(options)
        compute_estimands = partial(compute_comparisons, variables=variables, comparison=function)
        return tabulate_averages(averager, compute_estimands, inference, function.value_name, function.null_value)

    def avg_slopes(
        self, variables: object = None, *, slope: str = "dydx", **options: Unpack[AverageOptions]
    ) -> EstimateTable:
        """Return average marginal effects: the mean derivative of the expected response for each of `variables`.

        The predictors in `variables` must be numeric. `slope` is "dydx", the elasticity "eyex", or the semi-elasticity
        "eydx" or "dyex". See `avg_predictions` for the other arguments.
        """
        value_name = SLOPE_NAMES[validate_choice("slope", slope, SLOPE_NAMES)]
        averager, inference = self._create_averager(options)
        return tabulate_averages(
            averager, partial(compute_slopes, variables=variables, slope=slope), inference, value_name, 0
        )

    def comparisons(
        self, variables: object = None, *, comparison: str = "difference", **options: Unpack[RowEffectOptions]
    ) -> EstimateTable:
        """Return the comparisons of `avg_comparisons` for `variables` and `comparison` in each row, without averaging.

        The result has the model's columns, and each row's zero-based position in the data as "rowid".
        """
        function = COMPARISONS[validate_choice("comparison", comparison, COMPARISONS)]
        averager, inference = self._create_averager(options)
        return row_effects.tabulate_row_comparisons(averager, variables, function, inference)

    def slopes(
        self, variables: object = None, *, slope: str = "dydx", **options: Unpack[RowEffectOptions]
    ) -> EstimateTable:
        """Return the slopes of `avg_slopes` for `variables` and `slope` in each row, in the format of `comparisons`."""
        validate_choice("slope", slope, SLOPE_NAMES)
        averager, inference = self._create_averager(options)
        return row_effects.tabulate_row_slopes(averager, variables, slope, inference)

    def survival(
        self, newdata: object = None, times: object = None, kind: str = "survival", **options: Unpack[SurvivalOptions]
    ) -> EstimateTable:
        """Return curves of a time-to-event model, with one row for each curve and each of `times`.

        - `newdata`: a table with one row per curve. The default is one standardized curve: the average of the curves
          of the training rows.
        - `times`: the default is a grid from 0 to the last observed time. A cox model has no curve beyond the last
          knot of its baseline hazard.
        - `kind`: "survival", "hazard", "cumhaz" (cumulative hazard) or "rmst" (restricted mean survival time).
        - `by`, `at`, `weights`: average over the rows, as in `avg_predictions`. `at={"arm": [0, 1]}` assigns each arm
          to every row, and `by="arm"` averages over each arm's own rows. `.contrast()` compares them at each time.
        - `average`: True or False overrides whether the rows are averaged.
        - `re_formula`: the frailties to include. Alternatively, groups="marginal" integrates over the frailties.

        The curves ignore `trunc()`, so with delayed entry they start at time 0. See `avg_predictions` for `probs`,
        `robust` and `hdi`, and `Posterior.posterior_epred` for the other arguments.
        """
        draws, inference = self._prepare_inference(resolve_re_formula(options), options)
        return tabulate_survival(draws, inference, newdata, times, kind, options)


class PosteriorEstimateMethods(EstimateMethods):
    """The `EstimateMethods` of a posterior with `draws`."""

    draws: Draws

    def _prepare_inference(self, re_formula: object, options: Mapping[str, Any]) -> tuple[Draws, Inference]:
        return self.draws, PosteriorInference.from_options(self.draws, options)
