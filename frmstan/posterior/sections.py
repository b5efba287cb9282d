"""The variables that a summary shows, their sections and their row names."""

from frmstan.binding.bound_model import BoundModel
from frmstan.ir.expr import Size
from frmstan.ir.model import ModelIR, Variable
from frmstan.ir.parameter_class import (
    COEFFICIENT_SECTION,
    DEFAULT_SECTION,
    DISTRIBUTIONAL_SECTION,
    MULTILEVEL_SECTION,
    SummarySection,
)

COEFFICIENTS_TITLE = COEFFICIENT_SECTION.title
MULTILEVEL_TITLE = MULTILEVEL_SECTION.title
DISTRIBUTIONAL_TITLE = DISTRIBUTIONAL_SECTION.title


def get_section_title(variable: Variable, ir: ModelIR) -> str:
    """Return the title of the summary section for `variable` of `ir`."""
    return _find_section(variable, ir).title


def _find_section(variable: Variable, ir: ModelIR) -> SummarySection:
    """Return the section that the class of `variable` declares, or infer one from its role in `ir`."""
    # This test comes first because the wiener family's parameter `bs` has the name of the class of smooth coefficients.
    if any(variable.symbol is value for response in ir.responses for value in response.dpars.values()):
        return DISTRIBUTIONAL_SECTION
    if variable.summary_section:
        return variable.summary_section
    if any(variable.class_ in response.dpars for response in ir.responses):
        return DISTRIBUTIONAL_SECTION
    return MULTILEVEL_SECTION if variable.group else DEFAULT_SECTION


def select_summary_variables(model: BoundModel) -> list[Variable]:
    """Return the variables of `model` that its summary shows.

    It omits centered intercepts, temporary parameters, group effects and latent vectors, whose class has no prior.
    """
    classes_with_priors = {key.class_ for key in model.prior_resolver.list_prior_keys()}

    def is_shown(variable: Variable) -> bool:
        shape = variable.symbol.shape
        is_hyperparameter = bool(variable.group) and not any(isinstance(dim, Size) for dim in shape)
        takes_prior = variable.class_ in classes_with_priors
        return not shape or takes_prior or bool(variable.summary_section) or is_hyperparameter

    return [
        variable
        for variable in model.ir.variables
        if variable.class_ not in ("Intercept", "tmp", "r") and is_shown(variable)
    ]


def group_by_section(variables: list[Variable], ir: ModelIR) -> dict[tuple[str, str], list[Variable]]:
    """Return `variables` of `ir` by section title and grouping factor, in the order of the sections."""
    variables_by_section: dict[tuple[str, str], list[Variable]] = {}
    for variable in sorted(variables, key=lambda variable: _find_section(variable, ir)):
        title = get_section_title(variable, ir)
        group = variable.group if title == MULTILEVEL_TITLE else ""
        variables_by_section.setdefault((title, group), []).append(variable)
    return variables_by_section


def format_row_names(variable: Variable, title: str) -> list[str]:
    """Return the row names of `variable` in the section `title`.

    `b_x` becomes `x`, `sd_g__x` becomes `sd(x)`, and `cor_g__a__b` becomes `cor(a,b)`.
    """

    def format_name(label: str) -> str:
        if title in (DISTRIBUTIONAL_TITLE, DEFAULT_SECTION.title) or not label.startswith(f"{variable.class_}_"):
            return label
        suffix = label.removeprefix(f"{variable.class_}_")
        if variable.summary_section and variable.summary_section.omits_class_prefix:
            return suffix
        if title == MULTILEVEL_TITLE and suffix.startswith(variable.group):
            suffix = suffix.removeprefix(variable.group).removeprefix("__")
        if not suffix or suffix.startswith("["):
            return variable.class_ + suffix
        return f"{variable.class_}({suffix.removeprefix('_').replace('__', ',')})"

    return list(map(format_name, variable.labels))
