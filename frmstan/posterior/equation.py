"""The equation of the model that a set of draws comes from."""

from frmstan.draws.container import Draws
from frmstan.draws.tables import tabulate_priors
from frmstan.notation.equation import Equation, build_equation
from frmstan.priors.table import build_resolved_prior_table


def build_posterior_equation(draws: Draws) -> Equation:
    """Return the equation of the model of `draws`, with a note wherever their distribution is not its posterior."""
    notes = []
    if target := draws.provenance.get("target"):
        notes.append(f"The draws are from {target}.")
    if draws.imputed_tables:
        notes.append("The draws are pooled over imputed data sets. Constants from the data are those of the first.")
    current_table = build_resolved_prior_table(draws.model.prior_resolver)
    has_current_priors = tabulate_priors(draws).to_dict("list") == current_table.to_dict("list")
    if not has_current_priors:
        notes.append("This fit was saved with other default priors than today's. prior_summary() lists them.")
    return build_equation(draws.model, notes, include_priors=has_current_priors)
