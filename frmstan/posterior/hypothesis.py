"""Hypothesis tests: posterior odds for a one-sided hypothesis, and the Savage-Dickey ratio for a point hypothesis."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from frmstan.draws import prior_draws
from frmstan.draws.container import Draws
from frmstan.draws.edits import PRIOR_DENSITY
from frmstan.errors import FrmstanError, format_names, format_suggestion
from frmstan.ir.constraints.bounds import Bounds
from frmstan.ir.expr import Array, Parameter
from frmstan.markup import format_html_block, format_html_paragraph
from frmstan.posterior import coefficients
from frmstan.posterior.formatting import format_estimates, wrap_paragraph
from frmstan.posterior.hypothesis_parser import ParsedHypothesis, parse_hypotheses
from frmstan.stats.summaries import compute_kde_bandwidth, summarize_draws, validate_interval_prob
from frmstan.validation import make_rng, validate_boolean, validate_choice

if TYPE_CHECKING:
    from matplotlib.figure import Figure


_SCOPES = ("standard", "ranef", "coef")
_MIN_BATCH_COUNT, _MIN_BATCH_SIZE = 4, 8  # for the batch-means Monte Carlo error of an evidence ratio


@dataclass(frozen=True, repr=False, eq=False)
class HypothesisResult:
    """The result of `Posterior.hypothesis()`.

    Each hypothesis has a row in `hypothesis`, and a column (H1, H2, ...) in `samples` and `prior_samples`.
    """

    hypothesis: pd.DataFrame
    samples: pd.DataFrame
    prior_samples: pd.DataFrame
    class_: str
    alpha: float
    evid_ratio_mcse: Array

    def plot(self, ignore_prior: bool = False, *, ax: object = None) -> "Figure":
        """Plot the posterior density of each hypothesis, and that of any prior draws unless `ignore_prior` is set.

        `ax` is an empty subfigure to draw in, or one matplotlib axes for each hypothesis.
        """
        from frmstan.plots.mcmc import plot_hypotheses

        table = self.hypothesis
        titles = table["Group"] + ": " + table["Hypothesis"] if "Group" in table else table["Hypothesis"]
        priors = pd.DataFrame() if validate_boolean("ignore_prior", ignore_prior) else self.prior_samples.dropna(axis=1)
        return plot_hypotheses(list(titles), self.samples, priors, ax)

    def __repr__(self) -> str:
        table = self._format_table().to_string(index=False)
        return f"{self._format_title()}\n{table}\n\n{wrap_paragraph(self._format_legend())}"

    def _repr_html_(self) -> str:
        return format_html_block(
            format_html_paragraph(self._format_title()),
            self._format_table().to_html(index=False),
            format_html_paragraph(self._format_legend()),
        )

    def _format_title(self) -> str:
        return f"Hypothesis tests for class {self.class_}:" if self.class_ else "Hypothesis tests:"

    def _format_table(self) -> pd.DataFrame:
        return format_estimates(self.hypothesis, {"Evid.Ratio": 2, "Post.Prob": 2})

    def _format_legend(self) -> str:
        one_sided, two_sided = f"{100 - 200 * self.alpha:.10g}%", f"{100 - 100 * self.alpha:.10g}%"
        return (
            f"Credible intervals are {one_sided} for one-sided hypotheses (< and >) and {two_sided} for point "
            f"hypotheses (=). A star marks a posterior probability above {two_sided}, or a point hypothesis whose "
            "interval excludes the tested value. For a point hypothesis, Evid.Ratio is the Bayes factor in its favor, "
            'which needs proper priors and sample_prior="yes", and Post.Prob assumes equal prior probabilities.'
        )


@dataclass(frozen=True)
class _EvaluatedHypothesis:
    """The draws of a hypothesis's left side minus its right side, with a column for each level that it is tested in."""

    hypothesis: ParsedHypothesis
    draws: Array
    prior_draws: Array | None = None


def evaluate_hypotheses(
    draws: Draws, text: Any, class_: Any, group: Any, scope: Any, alpha: Any, robust: bool, seed: int | None
) -> HypothesisResult:
    """Test the hypotheses in `text` on `draws`. The other arguments are those of `Posterior.hypothesis()`."""
    hypotheses, alpha = parse_hypotheses(text), validate_alpha(alpha)
    if not isinstance(class_ or "", str) or not isinstance(group, str):
        raise FrmstanError(
            f"class_ and group must be strings, such as 'sd' and 'Subject', not {class_!r} and {group!r}."
        )
    if validate_choice("scope", scope, _SCOPES) == "standard":
        if group and not class_:
            raise FrmstanError(
                "group cannot be used with class_=None, which expects full variable names. Remove group, or set class_."
            )
        prefix = f"{class_}_{group}__" if group else f"{class_}_" if class_ else ""
        evaluations = list(_evaluate_on_variables(draws, hypotheses, prefix, make_rng(0 if seed is None else seed)))
        levels = None
    else:
        prefix = ""
        evaluations = list(_evaluate_by_level(draws, hypotheses, group, scope))
        levels = coefficients.get_group_levels(draws.model.ir, group)
    return _build_result(evaluations, levels, draws.index, prefix.rstrip("_"), alpha, robust)


def validate_alpha(value: object) -> float:
    """Return `value`, the argument `alpha`. Raise `FrmstanError` unless it is positive and at most 0.5."""
    alpha = validate_interval_prob(value, "alpha")
    if alpha > 0.5:
        raise FrmstanError(
            "alpha is the probability outside the credible interval, such as 0.05. "
            f"It must be at most 0.5, not {alpha:g}."
        )
    return alpha


def summarize_differences(
    hypotheses: Sequence[ParsedHypothesis], differences: Array, index: pd.MultiIndex, alpha: float, robust: bool
) -> HypothesisResult:
    """Test `hypotheses`, each with a column of `differences`, whose draws have the (chain, draw) labels `index`."""
    evaluations = [
        _EvaluatedHypothesis(hypothesis, differences[:, [column]]) for column, hypothesis in enumerate(hypotheses)
    ]
    return _build_result(evaluations, None, index, "", alpha, robust)


def _build_result(
    evaluations: list[_EvaluatedHypothesis], levels: Any, index: pd.MultiIndex, class_: str, alpha: float, robust: bool
) -> HypothesisResult:
    """Summarize `evaluations`, which have a column for each of any group `levels` and a row for each of `index`."""
    summaries = [_summarize_hypothesis(evaluation, alpha, robust, index.levshape[0]) for evaluation in evaluations]
    table = {} if levels is None else {"Group": np.tile(levels, len(evaluations))}
    table |= {name: np.concatenate([summary[name] for summary in summaries]) for name in summaries[0]}
    mcses = table.pop("mcse")
    names = pd.Index([f"H{row + 1}" for row in range(len(mcses))])
    samples = np.hstack([evaluation.draws for evaluation in evaluations])
    prior_samples = np.broadcast_to(np.nan, samples.shape)
    if any(evaluation.prior_draws is not None for evaluation in evaluations):
        nan_column = prior_samples[:, :1]
        prior_samples = np.hstack(
            [nan_column if evaluation.prior_draws is None else evaluation.prior_draws for evaluation in evaluations]
        )
    posterior_table, prior_table = (
        pd.DataFrame(values, index, names, copy=False) for values in (samples, prior_samples)
    )
    return HypothesisResult(pd.DataFrame(table), posterior_table, prior_table, class_, alpha, mcses)


def estimate_density_at_zero(draws: Array) -> float:
    """Return the Gaussian kernel density estimate of `draws` at 0 with R's default bandwidth, or NaN if undefined."""
    if len(draws) < 2 or not np.isfinite(draws).all() or not np.ptp(draws):
        return math.nan
    bandwidth = compute_kde_bandwidth(draws)
    return float(np.mean(np.exp(-0.5 * (draws / bandwidth) ** 2)) / (bandwidth * math.sqrt(2 * math.pi)))


def _evaluate_on_variables(
    draws: Draws, hypotheses: list[ParsedHypothesis], prefix: str, rng: np.random.Generator
) -> Iterator[_EvaluatedHypothesis]:
    """Evaluate `hypotheses` on `draws` and on any prior draws. `prefix` plus a name gives a variable's label."""
    for hypothesis in hypotheses:
        labels = {name: prefix + name for name in hypothesis.symbols_by_name}
        # `draws.columns` also evaluates the prior densities, which imports SciPy, so it is used only when needed.
        uses_only_variables = all(label in draws.variable_columns.index_by_label for label in labels.values())
        columns = draws.variable_columns if uses_only_variables else draws.columns
        if unknown_names := [name for name, label in labels.items() if label not in columns.index_by_label]:
            raise _make_unknown_variable_error(unknown_names, prefix, draws)
        values = hypothesis.evaluate(
            {name: columns.take(columns.find_indices(label)) for name, label in labels.items()}
        )
        if hypothesis.operator == "=" and draws.model.specification.sample_prior == "yes":
            draws.edit.validate_result(PRIOR_DENSITY)
            prior_draws.warn_of_centered_intercepts(draws, list(labels.values()))
        priors_by_label = prior_draws.get_variable_prior_draws(draws, list(labels.values()), rng)
        has_priors = len(priors_by_label) == len(labels) and not _has_joint_constraint(draws, set(priors_by_label))
        prior_inputs = {name: priors_by_label[label][:, None] for name, label in labels.items()} if has_priors else None
        yield _EvaluatedHypothesis(hypothesis, values, hypothesis.evaluate(prior_inputs) if prior_inputs else None)


def _has_joint_constraint(draws: Draws, labels: set[str]) -> bool:
    """Return whether two `labels` are elements of one jointly constrained parameter of `draws`, such as a simplex.

    Such elements are dependent, so their marginal prior draws cannot be combined.
    """
    return any(
        isinstance(variable.symbol, Parameter)
        and not isinstance(variable.symbol.constraint, Bounds)
        and len(labels.intersection(variable.labels)) > 1
        for variable in draws.model.ir.variables
    )


def _make_unknown_variable_error(names: list[str], prefix: str, draws: Draws) -> FrmstanError:
    """Return the error for `names` that, with `prefix`, are not labels in `draws`."""
    valid_names = [label.removeprefix(prefix) for label in draws.columns.labels if label.startswith(prefix)]
    advice = (
        "For full names, pass class_=None."
        if names[0] in draws.columns.index_by_label
        else format_suggestion(names[0], valid_names)
    )
    return FrmstanError(f"The model has no variable {format_names(prefix + name for name in names)}. {advice}")


def _evaluate_by_level(
    draws: Draws, hypotheses: list[ParsedHypothesis], group: str, scope: str
) -> Iterator[_EvaluatedHypothesis]:
    """Evaluate `hypotheses` on `draws` in each level of `group`. `scope` is "ranef" or "coef"."""
    level_counts = coefficients.get_level_counts(draws.model.ir)
    if group not in level_counts:
        raise FrmstanError(
            f"scope='{scope}' needs a grouping factor as group, not '{group}'. {format_suggestion(group, level_counts)}"
        )
    get_draws = coefficients.compute_coef_draws if scope == "coef" else coefficients.get_ranef_draws
    draws_by_name: Mapping[str, Array] = get_draws(draws, group)
    for hypothesis in hypotheses:
        coefficients.select_names(
            hypothesis.symbols_by_name, list(draws_by_name), "names", f"coefficient in {scope}()['{group}'] called"
        )
        values = np.broadcast_to(hypothesis.evaluate(draws_by_name), (draws.ndraws, level_counts[group]))
        yield _EvaluatedHypothesis(hypothesis, values)


def _summarize_hypothesis(
    evaluation: _EvaluatedHypothesis, alpha: float, robust: bool, chain_count: int
) -> dict[str, Array]:
    """Return the columns of the result table for `evaluation` at level `alpha`, and the evidence ratio's "mcse".

    `robust` selects the median and MAD. The Monte Carlo error uses at least `chain_count` batches.
    """
    hypothesis, draws = evaluation.hypothesis, evaluation.draws
    if nan_count := int(np.isnan(draws).any(axis=1).sum()):
        raise FrmstanError(
            f"'{hypothesis.label}' is not a number in {nan_count:,} of {len(draws):,} draws. Rewrite the hypothesis so "
            "that it is defined for every draw."
        )
    tail_prob = alpha / 2 if hypothesis.operator == "=" else alpha
    table = {"Hypothesis": np.full(draws.shape[1], hypothesis.label)}
    statistics = summarize_draws(draws, (tail_prob, 1 - tail_prob), robust).T
    table |= dict(zip(("Estimate", "Est.Error", "CI.Lower", "CI.Upper"), statistics, strict=True))
    prior_density = (
        math.nan if evaluation.prior_draws is None else estimate_density_at_zero(evaluation.prior_draws[:, 0])
    )

    def compute_evidence_ratio(batch: Array) -> Array:
        if hypothesis.operator == "=":
            posterior_density = math.nan if math.isnan(prior_density) else estimate_density_at_zero(batch[:, 0])
            return np.full(batch.shape[1], posterior_density) / prior_density
        true_counts = np.sum(batch > 0 if hypothesis.operator == ">" else batch < 0, axis=0)
        return true_counts / (len(batch) - true_counts)

    batch_count = max(chain_count, _MIN_BATCH_COUNT)
    with np.errstate(divide="ignore", invalid="ignore"):
        odds = table["Evid.Ratio"] = compute_evidence_ratio(draws)
        table["Post.Prob"] = np.where(np.isinf(odds), 1, odds / (1 + odds))
        batch_ratios = np.array([compute_evidence_ratio(batch) for batch in np.array_split(draws, batch_count)])
        has_enough_draws = len(draws) >= _MIN_BATCH_SIZE * batch_count
        table["mcse"] = _compute_standard_error(batch_ratios if has_enough_draws else batch_ratios * math.nan)
    excludes_zero = (table["CI.Lower"] > 0) | (table["CI.Upper"] < 0)
    table["Star"] = np.where(excludes_zero if hypothesis.operator == "=" else table["Post.Prob"] > 1 - alpha, "*", "")
    return table


def _compute_standard_error(values: Array) -> Array:
    """Return the standard error of the mean of each column's finite `values`, or NaN if there are fewer than two."""
    is_finite = np.isfinite(values)
    counts = is_finite.sum(axis=0)
    squared_deviations = (values - values.sum(axis=0, where=is_finite) / counts) ** 2
    return np.sqrt(squared_deviations.sum(axis=0, where=is_finite) / (counts * (counts - 1)))
