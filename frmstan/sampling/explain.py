"""The section of `explain()` that describes the mode search."""

import textwrap

from frmstan.passes.plan import Plan
from frmstan.sampling.modes.risks import count_initial_points, find_multimodality_risks


def describe_mode_search(plan: Plan) -> list[str]:
    """Return the lines that describe the default mode search for `plan`."""
    if not plan.is_optimized:
        return ["Mode search: off (rewrite=False); each chain starts from Stan's uniform initial values"]
    counts, risks = count_initial_points(plan.model), find_multimodality_risks(plan.model)
    lines = [f"Mode search: short exploratory chains from {sum(counts.values())} initial points"]
    lines += [f"  {count} {source}" for source, count in counts.items()]
    if not risks:
        return [*lines, "  The model and the data have no risk factors for multimodality."]
    reasons = "; ".join(risk.reason for risk in risks)
    text = (
        f"The search is wider than usual, and adds the best local optima from more initial points, because {reasons}."
    )
    return lines + textwrap.wrap(text, 118, initial_indent="  ", subsequent_indent="  ")
