"""The summary of a maximum likelihood fit, which has the same layout as a posterior summary."""

import pandas as pd

from frmstan.mle.intervals import compute_confidence_intervals
from frmstan.mle.objective.parameter_space import has_prior_density
from frmstan.mle.solution import MLSolution
from frmstan.posterior.coefficients import get_level_counts
from frmstan.posterior.sections import format_row_names, group_by_section
from frmstan.posterior.summary import Summary
from frmstan.priors.user_priors import Prior


class MLFitSummary(Summary):
    """A summary with standard errors and Wald intervals in place of posterior sds and credible intervals."""

    def _collect_notes(self) -> list[str]:
        legend = (
            "Est.Error is the standard error. CI is a Wald interval on the internal scale; see confint() for profiling."
        )
        return [legend, *(f"Warning: {warning}" for warning in self.warnings)]


def _describe_prior(prior: Prior) -> str:
    """Return `prior` with its target and bounds as one line of text."""
    bounds = (f", {name} = {bound:g}" for name, bound in (("lb", prior.lb), ("ub", prior.ub)) if bound is not None)
    return f"{prior.text or '(flat)'} for {prior.prior_key}{''.join(bounds)}"


def summarize_solution(solution: MLSolution, prob: float) -> MLFitSummary:
    """Return the summary of `solution`, with Wald intervals at the confidence level `prob`."""
    model, intervals = solution.model, compute_confidence_intervals(solution, solution.labels, prob, use_profile=False)
    table = pd.DataFrame({"Estimate": solution.estimates, "Est.Error": solution.standard_errors}, solution.labels)
    table[[f"l-{100 * prob:.10g}% CI", f"u-{100 * prob:.10g}% CI"]] = intervals
    sections = {
        key: table.loc[[label for variable in variables for label in variable.labels]].set_axis(
            [name for variable in variables for name in format_row_names(variable, key[0])]
        )
        for key, variables in group_by_section(solution.variables, model.ir).items()
    }
    method = "maximum a posteriori" if has_prior_density(solution.priors) else "maximum likelihood"
    if laplace := solution.objective.laplace:
        integration = "exactly" if laplace.row_density.is_quadratic else "by the Laplace approximation"
        method += f"; effects integrated out {integration}"
    responses = model.ir.responses
    header = {
        "Family": ", ".join(response.family for response in responses),
        "Links": "\n".join(
            "; ".join(f"{dpar} = {link}" for dpar, link in response.links.items()) for response in responses
        ),
        "Formula": model.specification.formula.text,
        "Data": f"{model.frame.row_count} observations",
        "Method": method,
        "Priors": "\n".join(map(_describe_prior, solution.restricted_priors.items)),
        "Fit": (
            f"log likelihood = {solution.point.loglik:.2f}; AIC = {solution.aic:.2f}; BIC = {solution.bic:.2f}; "
            f"parameters = {len(solution.theta)}"
        ),
    }
    nonempty_header = {key: text for key, text in header.items() if text}
    level_counts = get_level_counts(model.ir)
    return MLFitSummary(nonempty_header, table, sections, level_counts, None, solution.convergence.problems)
