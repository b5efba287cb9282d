"""`Posterior`, the result of sampling, with its methods for parameter summaries, draws and diagnostics."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

from frmstan.api.edit_guard import guard_edited_fits
from frmstan.api.equivalent_names import EquivalentNames
from frmstan.api.estimate_methods import PosteriorEstimateMethods
from frmstan.api.level_plot_methods import LevelPlotMethods
from frmstan.api.model import Model, wrap_model
from frmstan.api.prediction_methods import PredictionMethods
from frmstan.api.report_methods import ReportMethods
from frmstan.api.tidy_methods import TidyMethods
from frmstan.draws import tables
from frmstan.draws.auxiliary import split_auxiliary_values
from frmstan.draws.columns import NameSelection
from frmstan.draws.container import Draws
from frmstan.draws.edits import EDIT_KEY, STAN_FILE_KEY
from frmstan.draws.prior_draws import tabulate_prior_draws
from frmstan.errors import FrmstanError, emit_warning
from frmstan.ir.expr import Array
from frmstan.ir.model import Variable
from frmstan.notation.equation import Equation
from frmstan.posterior import coefficients, diagnostics
from frmstan.posterior import hypothesis as hypotheses
from frmstan.posterior import varcorr as covariances
from frmstan.posterior.coefficients import SummaryOptions
from frmstan.posterior.equation import build_posterior_equation
from frmstan.posterior.summary import Summary, build_summary
from frmstan.stats.summaries import DEFAULT_PROBS, build_summary_table
from frmstan.user_code.program_source import ProgramSource
from frmstan.validation import validate_boolean, validate_method_keywords

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from xarray import DataTree

Probs = Sequence[float]


@guard_edited_fits
@validate_method_keywords
class Posterior(
    EquivalentNames, PredictionMethods, TidyMethods, LevelPlotMethods, PosteriorEstimateMethods, ReportMethods
):
    """The posterior draws of a model, as returned by `Model.sample`, `Model.from_draws` or `load`.

    Its methods give summaries, draws, hypothesis tests, diagnostics, predictions and cross-validation. `model` is the
    `Model` that was fitted. Variables have brms's names, which `variables` lists.

    Many methods take `variable` to select variables: a name, a list of names or, with `regex=True`, a regular
    expression. The name "r_g" selects every `r_g[...]`.
    """

    _ratio_defaults: ClassVar[Mapping[str, Any]] = {"robust": True}  # the mean of a ratio depends on its direction

    def __init__(
        self,
        model: Model,
        values: Mapping[Variable, Array],
        chains: int,
        stats: Mapping[str, Array] | None = None,
        program: str = "",
        provenance: Mapping[str, Any] | None = None,
    ) -> None:
        """Wrap `values`, the draws of the variables of `model`, which are ordered by chain.

        `chains` is the number of chains, `stats` has sampler statistics of shape (chains, draws), and `program` is the
        Stan code that ran.
        """
        values, auxiliary_values = split_auxiliary_values(model.ir, values)
        self.model = model
        self.draws = Draws(
            model.bound_model, values, chains, dict(stats or {}), program, dict(provenance or {}), auxiliary_values
        )

    @classmethod
    def from_draws(cls, model: Model, frame: object, bases: Mapping[str, Any] | str | None = None) -> "Posterior":
        """Create a posterior for `model` from external draws. See `Model.from_draws` for `frame` and `bases`."""
        return model.from_draws(frame, bases)

    def __reduce__(self) -> tuple[Any, ...]:
        from frmstan.storage.fit_record import serialize_draws

        return _unpickle_posterior, (self.model, serialize_draws(self.draws))

    def __repr__(self) -> str:
        return str(self._summary)

    def _repr_html_(self) -> str:
        return self._summary._repr_html_()

    @cached_property
    def _summary(self) -> Summary:
        return build_summary(self.draws, False, 0.95, False, False)

    @property
    def provenance(self) -> dict[str, Any]:
        """The engine, its settings and the arguments of `sample`."""
        return self.draws.provenance

    @provenance.setter
    def provenance(self, provenance: dict[str, Any]) -> None:
        """The engine, the software versions, the arguments of `sample` and the outcome of warm-up."""
        self.draws = replace(self.draws, provenance=provenance)

    @property
    def ndraws(self) -> int:
        """The total number of draws in all chains."""
        return self.draws.ndraws

    @property
    def nchains(self) -> int:
        """The number of chains."""
        return self.draws.nchains

    @property
    def nobs(self) -> int:
        """The number of observations."""
        return self.model.nobs

    @property
    def ngrps(self) -> dict[str, int]:
        """The number of levels of each grouping factor."""
        return coefficients.get_level_counts(self.model.ir)

    @property
    def variables(self) -> list[str]:
        """The names of all variables, as in brms."""
        return list(self.draws.columns.labels)

    def as_draws(self, variable: NameSelection = None, regex: bool = False) -> pd.DataFrame:
        """Return the draws as a DataFrame, indexed by (chain, draw), with one column per variable.

        `variable` is a name, a list of names or, with `regex=True`, a regular expression. The name "r_g" selects every
        `r_g[...]`. The default is all variables.
        """
        return tables.tabulate_draws(self.draws, variable, regex)

    def as_matrix(self, variable: NameSelection = None, regex: bool = False) -> Array:
        """Return the draws of `variable` as an array of shape (draws, variables), ordered by chain."""
        return tables.get_matrix(self.draws, variable, regex)

    def as_array(self, variable: NameSelection = None, regex: bool = False) -> Array:
        """Return the draws of `variable` as an array of shape (iterations, chains, variables)."""
        return self.as_matrix(variable, regex).reshape(self.nchains, self.ndraws // self.nchains, -1).swapaxes(0, 1)

    def as_mcmc(
        self, variable: NameSelection = None, regex: bool = False, combine_chains: bool = False
    ) -> list[Array] | Array:
        """Return the draws of `variable` as a list with one array of shape (iterations, variables) per chain.

        With `combine_chains=True`, return a single array, as `as_matrix` does.
        """
        matrix = self.as_matrix(variable, regex)
        return matrix if validate_boolean("combine_chains", combine_chains) else np.split(matrix, self.nchains)

    def log_prior(self) -> Array:
        """Return the log prior density of each draw, excluding the densities of random effects: brms's `lprior`."""
        return tables.get_log_prior(self.draws)

    def prior_draws(self, variable: NameSelection = None, seed: int | None = None) -> pd.DataFrame:
        """Return the prior draws of a fit with sample_prior="yes", with one column per proper prior.

        With `variable`, return a column for each named variable that has a proper prior. Each column is then permuted
        with `seed`, so that variables that share a prior are independent.
        """
        return tabulate_prior_draws(self.draws, variable, seed)

    def summary(self, priors: bool = False, prob: float = 0.95, robust: bool = False, mc_se: bool = False) -> Summary:
        """Return a summary in brms's layout: estimates, credible intervals, R-hat and effective sample sizes.

        `prob` is the probability of the central credible intervals. `robust=True` gives medians and median absolute
        deviations instead of means and sds. `priors=True` adds the priors, and `mc_se=True` adds Monte Carlo standard
        errors. The result's `.table` has all rows, unrounded. Convergence problems give a warning.
        """
        result = build_summary(
            self.draws,
            validate_boolean("priors", priors),
            prob,
            validate_boolean("robust", robust),
            validate_boolean("mc_se", mc_se),
        )
        for message in result.warnings:
            emit_warning(message)
        return result

    def posterior_summary(
        self,
        variable: NameSelection = None,
        regex: bool = False,
        probs: Probs = DEFAULT_PROBS,
        robust: bool = False,
        hdi: float | None = None,
    ) -> pd.DataFrame:
        """Return the estimate, its error and the quantiles `probs` of each variable, or of those in `variable`.

        `robust=True` gives the median and the median absolute deviation instead of the mean and sd. `hdi=0.95` adds the
        95% highest density interval, which is the shortest interval that contains 95% of the draws.
        """
        return tables.summarize_columns(self.draws, variable, regex, probs, validate_boolean("robust", robust), hdi)

    def fixef(
        self, pars: NameSelection = None, summary: bool = True, robust: bool = False, probs: Probs = DEFAULT_PROBS
    ) -> pd.DataFrame:
        """Return a summary of the fixed (population-level) effects, or their draws with `summary=False`.

        `pars` selects coefficients. `robust` and `probs` are the same as in `posterior_summary`.
        """
        return coefficients.fixef(self.draws, pars, SummaryOptions(summary, robust, probs))

    def vcov(self, correlation: bool = False, pars: NameSelection = None) -> pd.DataFrame:
        """Return the posterior covariance matrix of the fixed effects, or of those in `pars`.

        With `correlation=True`, return the correlation matrix.
        """
        draws = self.fixef(pars, summary=False)
        return draws.corr() if validate_boolean("correlation", correlation) else draws.cov()

    def ranef(
        self,
        pars: NameSelection = None,
        groups: NameSelection = None,
        summary: bool = True,
        robust: bool = False,
        probs: Probs = DEFAULT_PROBS,
    ) -> dict[str, Any]:
        """Return the random (group-level) effects, by grouping factor: `ranef()["g"]["x"]` has one row per level.

        `pars` selects coefficients, and `groups` selects grouping factors. `summary=False` gives arrays of shape
        (draws, levels, coefficients). `robust` and `probs` are the same as in `posterior_summary`.
        """
        return coefficients.summarize_by_level(self.draws, False, pars, groups, SummaryOptions(summary, robust, probs))

    def coef(
        self,
        pars: NameSelection = None,
        groups: NameSelection = None,
        summary: bool = True,
        robust: bool = False,
        probs: Probs = DEFAULT_PROBS,
    ) -> dict[str, Any]:
        """Return the sums of the fixed and random effects, computed in each draw. See `ranef` for the arguments."""
        return coefficients.summarize_by_level(self.draws, True, pars, groups, SummaryOptions(summary, robust, probs))

    def varcorr(self, summary: bool = True, robust: bool = False, probs: Probs = DEFAULT_PROBS) -> dict[str, Any]:
        """Return the standard deviations, correlations and covariances of the random effects, by grouping factor.

        Each grouping factor has "sd" and, if its effects are correlated, "cor" and "cov". The residual sd is under
        "residual__". `summary=False` gives the draws. `robust` and `probs` are the same as in `posterior_summary`.
        """
        return covariances.varcorr(self.draws, SummaryOptions(summary, robust, probs))

    def prior_summary(self) -> pd.DataFrame:
        """Return a table of the priors that were used for sampling."""
        return tables.tabulate_priors(self.draws)

    def equation(self) -> Equation:
        """Return the model of the draws in mathematical notation, as `Model.equation` does."""
        return build_posterior_equation(self.draws)

    def stancode(self) -> str:
        """Return the Stan program that produced the draws."""
        if not self.draws.program:
            raise FrmstanError(
                "These draws have no recorded Stan program. For the model's program, use model.stancode()."
            )
        return self.draws.program

    def hypothesis(
        self,
        hypothesis: Any,
        class_: str | None = "b",
        group: str = "",
        scope: str = "standard",
        alpha: float = 0.05,
        robust: bool = False,
        seed: int | None = None,
    ) -> hypotheses.HypothesisResult:
        """Test hypotheses about the parameters, such as "x > z" or "exp(x) = 1".

        - `hypothesis`: a string, a list of strings, or a dict whose keys label them.
        - `class_`, `group`: the parameter class and grouping factor that the names refer to, without their prefix. With
          `class_=None`, use full variable names.
        - `scope`: "ranef" or "coef" tests each level of `group`.
        - `alpha`: the credible interval has probability 1 - 2 * alpha for "<" and ">", and 1 - alpha for "=".
        - `robust`: True gives the median and the median absolute deviation instead of the mean and sd.
        - `seed`: sets the order in which the prior draws of different variables are combined.

        The evidence ratio is the posterior odds for "<" and ">". For "=" it is the Savage-Dickey Bayes factor, which
        requires sample_prior="yes" and proper priors.
        """
        return hypotheses.evaluate_hypotheses(
            self.draws, hypothesis, class_, group, scope, alpha, validate_boolean("robust", robust), seed
        )

    def prior_sensitivity(
        self, variable: NameSelection = None, regex: bool = False, threshold: float = 0.05
    ) -> pd.DataFrame:
        """Return the sensitivity of each `variable` to the prior and to the likelihood, by power-scaling.

        Each is raised to a power near 1, without refitting. If both sensitivities exceed `threshold`, there may be a
        prior-data conflict. If only the prior sensitivity does, the likelihood is weakly informative.
        """
        from frmstan.posterior.sensitivity import compute_prior_sensitivity

        return compute_prior_sensitivity(self.draws, variable, regex, threshold)

    def rhat(self, variable: NameSelection = None, regex: bool = False) -> "pd.Series[float]":
        """Return the rank-normalized split R-hat of each variable, or of those in `variable`."""
        return tables.compute_rhat(self.draws, variable, regex)

    def ess(self, variable: NameSelection = None, regex: bool = False) -> pd.DataFrame:
        """Return the bulk and tail effective sample sizes (ESS) of each variable, or of those in `variable`."""
        return tables.compute_ess(self.draws, variable, regex)

    def neff_ratio(self, variable: NameSelection = None, regex: bool = False) -> "pd.Series[float]":
        """Return the smaller of the bulk and tail ESS divided by the number of draws, for each `variable`."""
        return (self.ess(variable, regex).min(axis=1, skipna=False) / self.ndraws).rename("neff_ratio")

    def nuts_params(self) -> pd.DataFrame:
        """Return the NUTS diagnostics of each transition as a long-format table. Chains and iterations start at 0."""
        return diagnostics.nuts_params(self.draws)

    def diagnose(self) -> diagnostics.DiagnosticReport:
        """Return a convergence report, with each problem, its remedy, and every variable's R-hat and ESS.

        In scripts, use its attributes `.ok`, `.converged`, `.problems`, `.table` and `.modes`.
        """
        return diagnostics.build_diagnostic_report(self.draws)

    def warn_of_trouble(self) -> None:
        """Emit a `FrmstanWarning` for each problem that `diagnose` reports. `sample` calls this automatically."""
        diagnostics.warn_of_problems(self.draws)

    def plot(self, variable: NameSelection = None, regex: bool = False, *, ax: object = None) -> "Figure":
        """Return a figure with a histogram and a trace plot for each `variable`: by default, those in the summary.

        `ax` is an empty subfigure to draw in, or two matplotlib axes for each variable.
        """
        from frmstan.posterior.mcmc_plots import plot_overview

        return plot_overview(self.draws, variable, regex, ax)

    def mcmc_plot(
        self,
        type: str = "intervals",
        variable: NameSelection = None,
        regex: bool = False,
        prob: float = 0.5,
        prob_outer: float = 0.9,
        *,
        ax: object = None,
    ) -> "Figure":
        """Return a plot of the draws of `variable`, in the style of bayesplot. The default is those in the summary.

        `type` is "intervals", "areas", "hist", "dens", "dens_overlay", "trace", "rank", "rank_overlay", "acf", "pairs",
        "rhat" or "neff". `prob` and `prob_outer` are the probabilities of the inner and outer credible intervals.

        `ax` is an empty subfigure to draw in, or one matplotlib axes for each panel. "intervals", "areas", "rhat" and
        "neff" have one panel, "pairs" has a square grid, and the other types have one for each variable.
        """
        from frmstan.posterior.mcmc_plots import plot_draws

        return plot_draws(self.draws, type, variable, regex, prob, prob_outer, ax)

    def to_arviz(
        self,
        log_likelihood: bool = False,
        predictive: bool = False,
        seed: int | None = None,
        *,
        prior_predictive: bool | None = None,
    ) -> "DataTree":
        """Return the draws, sampler statistics and data as an ArviZ `DataTree`, which `from_draws` can import.

        `log_likelihood` and `predictive` add the pointwise log likelihood and the posterior predictive draws.
        `prior_predictive` adds joint prior draws and responses simulated from them. It defaults to `predictive` if the
        model has `sample_prior` and only proper priors. `seed` makes the simulations reproducible.
        """
        from frmstan.api.arviz_export import export_to_arviz

        return export_to_arviz(self, log_likelihood, predictive, seed, prior_predictive)

    def update(self, **changes: Any) -> "Posterior":
        """Sample again, and return a new `Posterior`. `changes` replaces any arguments of `Model` or `Model.sample`.

        All other arguments keep their previous values. See `Model.update` for changes to the formula. After
        `sample(stan_file=...)` the same text runs again, so a change to the model requires a new `stan_file`.
        """
        if "target" in self.provenance:
            raise FrmstanError(f"These are draws from {self.provenance['target']}. Sample again from the ML fit.")
        if "imputations" in self.provenance:
            raise FrmstanError("These draws are pooled over imputed data sets. Call sample_many() again.")
        # "newdata" and "priors" are common mistakes, for which `Model.update` suggests the correct name.
        model_argument_names = set(inspect.signature(Model).parameters) | {"newdata", "priors"}
        model_changes = {name: value for name, value in changes.items() if name in model_argument_names}
        sampler_changes = {name: value for name, value in changes.items() if name not in model_argument_names}
        previous_arguments = self.provenance.get("arguments", {})
        if EDIT_KEY in self.provenance and "stan_file" not in changes:
            if model_changes or not self.draws.program:
                raise FrmstanError(
                    "This fit is from an edited Stan program, and update() would run the generated one. Edit a copy "
                    "of the stancode() of the model to fit, and pass it as stan_file."
                )
            sampler_changes["stan_file"] = ProgramSource(self.draws.program, self.provenance[STAN_FILE_KEY])
        return (self.model.update(**model_changes) if model_changes else self.model).sample(
            **previous_arguments | sampler_changes
        )

    def save(self, path: object) -> None:
        """Save the fit to the single file `path`, which `frmstan.load` reads.

        The file includes the data columns that the model uses. An existing fit at `path` is replaced, but a read-only
        fit or any other kind of file raises `FrmstanError`.
        """
        from frmstan.storage.fit_record import save_fit

        save_fit(self.draws, path)


def wrap_draws(draws: Draws, model: Model | None = None) -> Posterior:
    """Return the public `Posterior` for `draws`. If they belong to `model`, reuse it and its compiled program."""
    post = Posterior.__new__(Posterior)
    post.model = model if model is not None and model.bound_model is draws.model else wrap_model(draws.model)
    post.draws = draws
    return post


def _unpickle_posterior(model: Model, record: Mapping[str, Any]) -> Posterior:
    """Rebuild a pickled `Posterior` from `model` and the `record` of its draws."""
    from frmstan.storage.fit_record import deserialize_draws

    return wrap_draws(deserialize_draws(model.bound_model, record), model)


def posterior_summary(
    draws: Any, probs: Probs = DEFAULT_PROBS, robust: bool = False, hdi: float | None = None
) -> pd.DataFrame:
    """Summarize `draws`, an array or table whose first axis is the draws, with one row per remaining element.

    The columns are the mean, the sd and the quantiles `probs`. `robust=True` gives the median and the median absolute
    deviation instead. `hdi=0.95` adds the 95% highest density interval.
    """
    if isinstance(draws, Posterior):
        return draws.posterior_summary(probs=probs, robust=robust, hdi=hdi)
    draws = draws.to_frame() if isinstance(draws, pd.Series) else draws
    try:
        values = np.asarray(draws, dtype=float)
    except TypeError, ValueError:
        raise FrmstanError("Draws must be numbers. Remove any non-numeric columns.") from None
    if not values.ndim or not values.size:
        raise FrmstanError(f"There are no draws to summarize in an array of shape {values.shape}. Pass at least one.")
    index = getattr(draws, "columns", None)
    if values.ndim > 2:
        index = pd.MultiIndex.from_product([range(size) for size in values.shape[1:]])
    return build_summary_table(values.reshape(len(values), -1), index, probs, validate_boolean("robust", robust), hdi)
