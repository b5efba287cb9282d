"""The methods of `Posterior` for predictions, marginal effects, predictive checks and cross-validation."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

import pandas as pd

from frmstan.api.batch.refits import make_refit_function
from frmstan.api.model import Model
from frmstan.comparison import cross_validation
from frmstan.comparison.elpd_result import ElpdResult
from frmstan.comparison.pp_check import plot_predictive_check
from frmstan.draws.container import Draws
from frmstan.errors import FrmstanError
from frmstan.ir.expr import Array
from frmstan.plots.effects import ConditionalEffects
from frmstan.prediction import predict
from frmstan.prediction.arguments import PredictionOptions
from frmstan.prediction.context import PredictionContext
from frmstan.prediction.effects.conditional import (
    conditional_effects,
    conditional_smooths,
    make_credible_interval_method,
)
from frmstan.prediction.imputations import build_imputation_contexts
from frmstan.prediction.tables import build_long_table
from frmstan.stats.summaries import DEFAULT_PROBS
from frmstan.validation import validate_boolean

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class PredictionMethods:
    """The base class of `Posterior`. Each method passes `draws` to a function of a lower layer."""

    model: Model
    draws: Draws

    def posterior_epred(
        self,
        newdata: object = None,
        re_formula: object = None,
        *,
        dpar: str | None = None,
        **options: Unpack[PredictionOptions],
    ) -> Array:
        """Return draws of the expected response, with shape (draws, observations).

        A categorical or ordinal response has a third axis of category probabilities. `dpar` selects a distributional
        parameter, on its natural scale, instead of the response. In a cox model, expected and simulated times are
        restricted to the last knot of the baseline hazard. The prediction methods share these arguments:

        - `newdata`: a table, which needs only the columns that the prediction uses. The default is the training data.
        - `re_formula`: the random effects to include: all for None, none for "~0", or those listed, as in "~(1 | g)".
        - `allow_new_levels`: True allows groups that are not in the training data.
        - `sample_new_levels`: the random effects of a new group are simulated from each draw's covariance matrix
          ("gaussian", the default), or are those of a fitted group that is chosen at random in each draw
          ("uncertainty") or once ("old_levels").
        - `resp`: one response, or a list of responses, in a multivariate model.
        - `nlpar`: a non-linear parameter to predict instead of the response.
        - `incl_autocor`: False omits residual correlation structures and `car()`.
        - `ndraws`, `draw_ids`: use that many evenly spaced draws, or the draws with these indices, starting at 0.
        - `seed`: makes simulations reproducible.
        """
        return predict.compute_means(PredictionContext(self.draws, newdata, re_formula, **options), dpar)

    def posterior_linpred(
        self,
        newdata: object = None,
        re_formula: object = None,
        *,
        transform: bool = False,
        dpar: str | None = None,
        **options: Unpack[PredictionOptions],
    ) -> Array:
        """Return draws of the linear predictor of `mu`, or of `dpar`, with shape (draws, observations).

        `transform=True` applies the inverse link. See `posterior_epred` for the other arguments.
        """
        return predict.compute_linear_predictors(
            PredictionContext(self.draws, newdata, re_formula, **options), dpar, transform
        )

    def posterior_predict(
        self,
        newdata: object = None,
        re_formula: object = None,
        *,
        negative_rt: bool = False,
        **options: Unpack[PredictionOptions],
    ) -> Array:
        """Return draws from the posterior predictive distribution, with shape (draws, observations).

        In the wiener family, `negative_rt=True` gives negative response times for the lower boundary. See
        `posterior_epred` for the other arguments.
        """
        return predict.simulate_responses(PredictionContext(self.draws, newdata, re_formula, **options), negative_rt)

    def log_lik(
        self,
        newdata: object = None,
        re_formula: object = None,
        *,
        combine: bool = True,
        **options: Unpack[PredictionOptions],
    ) -> Array:
        """Return the pointwise log likelihood, with shape (draws, observations).

        In a multivariate model it is the joint density of the responses, unless `combine=False`. See `posterior_epred`
        for the other arguments.
        """
        return predict.compute_log_lik(self.draws, newdata, re_formula, combine=combine, **options)

    def fitted(
        self,
        newdata: object = None,
        re_formula: object = None,
        *,
        scale: str = "response",
        dpar: str | None = None,
        summary: bool = True,
        robust: bool = False,
        probs: Sequence[float] = DEFAULT_PROBS,
        **options: Unpack[PredictionOptions],
    ) -> Any:
        """Return the posterior mean, sd and credible interval of the expected response, for each observation.

        scale="linear" summarizes the linear predictor instead, and `dpar` a distributional parameter. `probs` sets the
        quantiles, `robust=True` gives the median and the median absolute deviation, and `summary=False` returns the
        draws. See `posterior_epred` for the other arguments.
        """
        context = PredictionContext(self.draws, newdata, re_formula, **options)
        return predict.report_fitted(context, scale, dpar, summary, robust, probs)

    def predict(
        self,
        newdata: object = None,
        re_formula: object = None,
        *,
        summary: bool = True,
        robust: bool = False,
        probs: Sequence[float] = DEFAULT_PROBS,
        **options: Unpack[PredictionOptions],
    ) -> Any:
        """Return the mean, sd and prediction interval of the posterior predictive distribution, for each observation.

        For a categorical or ordinal response, return the proportion of simulations in each category. See `fitted` for
        `summary`, `robust` and `probs`, and `posterior_epred` for the other arguments.
        """
        return predict.report_predictions(
            PredictionContext(self.draws, newdata, re_formula, **options), summary, robust, probs
        )

    def predictive_interval(
        self,
        newdata: object = None,
        re_formula: object = None,
        *,
        prob: float = 0.9,
        **options: Unpack[PredictionOptions],
    ) -> pd.DataFrame:
        """Return the central posterior predictive interval with probability `prob`, for each observation.

        See `posterior_epred` for the other arguments.
        """
        return predict.compute_predictive_interval(PredictionContext(self.draws, newdata, re_formula, **options), prob)

    def residuals(
        self,
        newdata: object = None,
        re_formula: object = None,
        *,
        method: str = "posterior_predict",
        summary: bool = True,
        robust: bool = False,
        probs: Sequence[float] = DEFAULT_PROBS,
        **options: Unpack[PredictionOptions],
    ) -> Any:
        """Return a summary of the residuals: the observed response minus posterior predictive draws.

        method="posterior_epred" subtracts the expected response instead. See `fitted` for `summary`, `robust` and
        `probs`, and `posterior_epred` for the other arguments.
        """
        context = PredictionContext(self.draws, newdata, re_formula, **options)
        return predict.report_residuals(context, method, summary, robust, probs)

    def pp_mixture(
        self,
        newdata: object = None,
        re_formula: object = None,
        *,
        log: bool = False,
        summary: bool = True,
        robust: bool = False,
        probs: Sequence[float] = DEFAULT_PROBS,
        **options: Unpack[PredictionOptions],
    ) -> Any:
        """Return the posterior probability that each observation belongs to each component of a mixture.

        `log=True` gives log probabilities. See `fitted` for `summary`, `robust` and `probs`, and `posterior_epred` for
        the other arguments.
        """
        context = PredictionContext(self.draws, newdata, re_formula, **options)
        return predict.report_memberships(context, log, summary, robust, probs)

    def epred_draws(
        self,
        newdata: object = None,
        re_formula: object = None,
        *,
        dpar: str | None = None,
        **options: Unpack[PredictionOptions],
    ) -> pd.DataFrame:
        """Return `posterior_epred` as a long-format table that is joined to the data, in the column ".epred"."""
        context = PredictionContext(self.draws, newdata, re_formula, **options)
        return build_long_table(context, predict.compute_means(context, dpar), ".epred")

    def linpred_draws(
        self,
        newdata: object = None,
        re_formula: object = None,
        *,
        transform: bool = False,
        dpar: str | None = None,
        **options: Unpack[PredictionOptions],
    ) -> pd.DataFrame:
        """Return `posterior_linpred` as a long-format table that is joined to the data, in the column ".linpred"."""
        context = PredictionContext(self.draws, newdata, re_formula, **options)
        return build_long_table(context, predict.compute_linear_predictors(context, dpar, transform), ".linpred")

    def predicted_draws(
        self, newdata: object = None, re_formula: object = None, **options: Unpack[PredictionOptions]
    ) -> pd.DataFrame:
        """Return `posterior_predict` as a long-format table that is joined to the data, in the column ".prediction"."""
        return predict.tabulate_simulated_responses(PredictionContext(self.draws, newdata, re_formula, **options))

    def conditional_effects(
        self,
        effects: str | Sequence[str] | None = None,
        conditions: object = None,
        int_conditions: Mapping[str, Any] | None = None,
        re_formula: object = "~0",
        *,
        prob: float = 0.95,
        robust: bool = True,
        method: str = "posterior_epred",
        categorical: bool | None = None,
        resolution: int = 100,
        spaghetti: bool = False,
        surface: bool = False,
        too_far: float = 0,
        select_points: float = 0,
        dpar: str | None = None,
        **options: Unpack[PredictionOptions],
    ) -> ConditionalEffects:
        """Return the expected response as a function of one or two predictors, with the others held fixed.

        The result is a dict with one table per effect, and has a `plot` method. By default, other numeric predictors
        are held at their means, and other factors at their first levels.

        - `effects`: "x", "x:z", or a list of these. The default is every term with one or two predictors.
        - `conditions`: a table of values for the other predictors, with one row per panel.
        - `int_conditions`: values for the predictors in `effects`, by name.
        - `re_formula`: "~0" sets the random effects to zero. None shows a new group, or the group in `conditions`.
        - `prob`: the probability of the credible band. `robust`: False gives the mean instead of the median.
        - `method`: "posterior_predict" for prediction intervals, or "posterior_linpred" for the linear predictor.
        - `categorical`: whether to show one curve per category, which is the default for a response with categories.
        - `resolution`: the number of values of a numeric predictor.
        - `spaghetti`: True keeps and plots each draw's curve. Limit their number with `ndraws`.
        - `surface`: True shows two numeric predictors as a surface. `too_far` omits grid points that are farther than
          this from the data, after scaling to the unit square.
        - `select_points`: keeps only the observations whose other numeric predictors are close to the conditions,
          within this proportion of each predictor's range.
        - `dpar`: a distributional parameter to show instead of the response.

        See `posterior_epred` for the other arguments.
        """
        return conditional_effects(
            self.draws,
            make_credible_interval_method(prob, robust),
            effects,
            conditions,
            int_conditions,
            re_formula,
            method=method,
            categorical=categorical,
            resolution=resolution,
            spaghetti=spaghetti,
            surface=surface,
            too_far=too_far,
            select_points=select_points,
            dpar=dpar,
            **options,
        )

    def conditional_smooths(
        self,
        smooths: str | Sequence[str] | None = None,
        int_conditions: Mapping[str, Any] | None = None,
        *,
        prob: float = 0.95,
        resolution: int = 100,
        spaghetti: bool = False,
        surface: bool = True,
        too_far: float = 0,
        **options: Unpack[PredictionOptions],
    ) -> ConditionalEffects:
        """Return each smooth term, or those in `smooths`, separately and on the scale of its linear predictor.

        The result and the other arguments are the same as for `conditional_effects`.
        """
        interval_method = make_credible_interval_method(prob, True)
        return conditional_smooths(
            self.draws, interval_method, smooths, int_conditions, resolution, spaghetti, surface, too_far, options
        )

    def pp_check(
        self,
        type: str = "dens_overlay",
        *,
        group: str | None = None,
        x: str | None = None,
        stat: Any = None,
        prob: float | None = None,
        prob_outer: float | None = None,
        newdata: object = None,
        re_formula: object = None,
        transform: Callable[[Array], Any] | None = None,
        log_scale: bool = False,
        ax: object = None,
        **options: Unpack[PredictionOptions],
    ) -> "Figure":
        """Plot a posterior predictive check: the observed response against replicates simulated from the model.

        - `type`: "dens_overlay", "ecdf_overlay", "hist", "dens" or "boxplot", which show a few replicates unless
          `ndraws` is set; or "stat", "stat_2d", "intervals", "ribbon", "scatter_avg", "error_scatter_avg", "bars",
          "rootogram", "loo_intervals", "loo_pit_overlay" or "loo_pit_qq". "km_overlay" shows Kaplan-Meier curves,
          which account for right censoring and delayed entry.
        - `group`: a column whose levels each get a panel.
        - `x`: the column on the horizontal axis, for the interval types and "error_scatter_avg".
        - `stat`: the test statistic, as a name such as "sd" or a function of an array. "stat_2d" takes two.
        - `prob`, `prob_outer`: the probabilities of the inner and outer predictive intervals.
        - `transform`: an elementwise function, such as `np.log1p`, to apply to the data and to the replicates.
        - `log_scale`: True puts a positive response on a logarithmic axis, in its own units.
        - `ax`: an empty subfigure to draw in, or one matplotlib axes for each panel. "km_overlay" also draws all groups
          in a single axes.

        See `posterior_epred` for the other arguments.
        """
        return plot_predictive_check(
            self.draws, type, group, x, stat, prob, prob_outer, newdata, re_formula, options, transform, log_scale, ax
        )

    def loo(
        self,
        *,
        moment_match: bool = False,
        reloo: bool = False,
        k_threshold: float | None = None,
        resp: str | None = None,
        **sampler_arguments: Any,
    ) -> ElpdResult:
        """Run leave-one-out cross-validation by Pareto-smoothed importance sampling (PSIS-LOO).

        The result has the expected log predictive density `.elpd`, its standard error `.se`, and the diagnostic
        `.pareto_k`. `resp` selects the responses to score in a multivariate model.

        Two options correct the observations whose Pareto k exceeds `k_threshold`, which defaults to 0.7, or less with
        fewer than 2,200 draws. `moment_match=True` transforms the draws towards each leave-one-out posterior, without
        sampling. `reloo=True` refits the model without each observation that is still above the threshold. `seed`
        applies to both, and other arguments are passed to `Model.sample` for the refits.
        """
        moment_match, reloo = validate_boolean("moment_match", moment_match), validate_boolean("reloo", reloo)
        seed = sampler_arguments.pop("seed", None) if moment_match or reloo else None
        if not reloo and (sampler_arguments or (k_threshold is not None and not moment_match)):
            name = next(iter(sampler_arguments), "k_threshold")
            alternative = " or moment_match=True" if name in ("k_threshold", "seed") else ""
            raise FrmstanError(f"loo() accepts '{name}' only with reloo=True{alternative}. Pass that, or omit {name}.")
        refit = make_refit_function(self.model, self.draws, sampler_arguments) if reloo else None
        return cross_validation.compute_loo(self.draws, resp, refit, k_threshold, seed, moment_match)

    def loo_predict(
        self,
        method: str = "posterior_predict",
        *,
        probs: Sequence[float] = DEFAULT_PROBS,
        resp: str | None = None,
        seed: int | None = None,
    ) -> pd.DataFrame:
        """Return a summary of the leave-one-out predictions for each observation, with the quantiles `probs`.

        The format is that of `predict` or, with method="posterior_epred", that of `fitted`. See `posterior_epred` for
        `resp` and `seed`.
        """
        return cross_validation.summarize_loo_predictions(
            PredictionContext(self.draws, resp=resp, seed=seed), method, probs
        )

    def waic(self, *, resp: str | None = None) -> ElpdResult:
        """Return the widely applicable information criterion (WAIC), for the responses in `resp` or for all.

        `loo` estimates the same quantity, and has a better diagnostic for its reliability.
        """
        return cross_validation.compute_waic(self.draws, resp)

    def kfold(
        self,
        K: int | None = None,
        *,
        folds: object = None,
        group: str | None = None,
        joint: bool | str = False,
        resp: str | None = None,
        seed: int | None = None,
        **sampler_arguments: Any,
    ) -> ElpdResult:
        """Run K-fold cross-validation: refit the model without each fold, and score the held-out observations.

        - `K`: the number of folds. The default is 10, or one per level of `group`.
        - `folds`: "stratified" to distribute each level of `group` evenly over the folds, "loo" for one fold per
          observation, or a fold label for each row. The default is random folds.
        - `group`: a column whose levels are held out as a whole, which measures predictive accuracy for new groups.
        - `joint`: "fold" or "group" scores each fold or group as one observation.
        - `resp`: the responses to score in a multivariate model.
        - `seed`: makes the folds and the refits reproducible.

        Under a residual structure such as `ar()`, whole series are held out, and each is scored by its joint density.
        Other arguments are passed to `Model.sample`, and override the settings of this fit.
        """
        refit = make_refit_function(self.model, self.draws, sampler_arguments)
        return cross_validation.compute_kfold(self.draws, refit, K, folds, group, joint, resp, seed)

    def bayes_r2(
        self,
        newdata: object = None,
        re_formula: object = None,
        *,
        summary: bool = True,
        robust: bool = False,
        probs: Sequence[float] = DEFAULT_PROBS,
        **options: Unpack[PredictionOptions],
    ) -> Any:
        """Return a summary of the Bayesian R-squared (Gelman, Goodrich, Gabry and Vehtari 2019).

        In each draw, it is the variance of the expected responses divided by the sum of that variance and the residual
        variance. See `fitted` for `summary`, `robust` and `probs`, and `posterior_epred` for the other arguments.
        """
        contexts = build_imputation_contexts(self.draws, newdata, re_formula, **options)
        return cross_validation.compute_bayes_r2(contexts, summary, robust, probs)

    def loo_r2(
        self,
        *,
        summary: bool = True,
        robust: bool = False,
        probs: Sequence[float] = DEFAULT_PROBS,
        resp: str | None = None,
        seed: int | None = None,
    ) -> Any:
        """Return a summary of the R-squared of the leave-one-out predictions, which overfitting does not inflate.

        See `fitted` for `summary`, `robust` and `probs`, and `posterior_epred` for `resp` and `seed`.
        """
        return cross_validation.compute_loo_r2(
            build_imputation_contexts(self.draws, resp=resp, seed=seed), summary, robust, probs
        )
