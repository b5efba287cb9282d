"""Text descriptions of a model: the header comment of its Stan program, and the output of `explain()`."""

import textwrap

from frmstan.binding.bound_model import BoundModel
from frmstan.binding.spec import ModelSpecification
from frmstan.ir.model import ModelIR
from frmstan.notation.equation import describe_response_coding
from frmstan.passes.plan import Plan
from frmstan.priors.table import describe_default_priors


class ReprString(str):
    """A string that a REPL or a notebook displays without quotes or escapes."""

    def __repr__(self) -> str:
        return str(self)


def format_header(specification: ModelSpecification, model: ModelIR) -> list[str]:
    """Return lines that give each formula of `specification`, with the family and links that it has in `model`."""
    lines = []
    for formula, response in zip(specification.formula.formulas, model.responses, strict=True):
        predicted_dpars = (dpar for dpar in response.links if dpar in (*formula.predictors, *response.predictors))
        links = ", ".join(f"{response.links[dpar]} link for {dpar}" for dpar in predicted_dpars)
        lines += [formula.text, f"Family: {response.family}; {links}" if links else f"Family: {response.family}"]
    if len(model.responses) > 1:
        has_rescor = any(variable.class_ == "rescor" for variable in model.variables)
        lines.append(f"The responses' residuals are {'correlated' if has_rescor else 'independent'}.")
    if specification.sample_prior == "only":
        lines.append("Prior only: the likelihood is omitted.")
    return lines


def describe_rewrites(plan: Plan) -> list[str]:
    """Return the lines of a program's header that list the rewrites in `plan`."""
    descriptions = dict.fromkeys(decision.description for decision in plan.decisions if decision.description)
    if not (descriptions and plan.is_optimized):
        return list(descriptions)
    items = (textwrap.wrap(text, 96, initial_indent="  - ", subsequent_indent="    ") for text in descriptions)
    title = "Rewrites, which leave the posterior unchanged (rewrite=False prints the textbook form):"
    return [title, *(line for item in items for line in item)]


def describe_compilation(model: BoundModel, plan: Plan) -> list[str]:
    """Return the lines of `explain()` on the rows and priors of `model` and on the decisions in `plan`."""
    frame = model.frame
    dropped_row_count = len(frame.table) - frame.row_count
    dropped_note = f", after dropping {dropped_row_count:,} with missing values" if dropped_row_count else ""
    lines = [*format_header(model.specification, model.ir), f"Rows: {frame.row_count:,}{dropped_note}"]
    lines += describe_response_coding(model.ir)
    lines += ["", *(describe_default_priors(model.prior_resolver) or ["Priors: all set by the user"])]
    lines += [f"  {prior_key}: {prior}, set by the user" for prior_key, prior in _list_user_priors(model)]
    lines += ["", "Optimizer:" if plan.is_optimized else "Optimizer: off (rewrite=False)"]
    described: set[str] = set()  # the blocks of a `||` term have a decision each, and share a description
    for decision in plan.decisions:
        description = "" if decision.description in described else decision.description
        described.add(description)
        outcome = decision.value if isinstance(decision.value, str) else "applied" if decision.value else "skipped"
        lines += textwrap.wrap(
            f"{decision.key}: {outcome}; {decision.reason}. {description}".strip(),
            118,
            initial_indent="  ",
            subsequent_indent="      ",
        )
    lines += [
        f"  {block.term_label}: non-centered parameterization, because {block.noncentered_reason}."
        for block in model.ir.derived_blocks
    ]
    return lines


def _list_user_priors(model: BoundModel) -> list[tuple[str, str]]:
    """Return the key and the distribution of each user-specified prior that applies to `model`, without duplicates."""
    user_priors = (prior for prior in model.prior_resolver.resolved_priors.values() if prior.is_user_specified)
    return list(dict.fromkeys((str(prior.source_key), prior.distribution.text or "flat") for prior in user_priors))
