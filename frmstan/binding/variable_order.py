"""Sorts a model's variables as brms does, and assigns their summary sections."""

import re
from collections.abc import Iterable
from dataclasses import replace

from frmstan.ir.model import Variable
from frmstan.ir.parameter_class import (
    DEFAULT_SECTION,
    DISTRIBUTIONAL_SECTION,
    LARGE_USER_CLASS,
    USER_CLASS,
    ParameterClass,
    SummarySection,
)
from frmstan.terms.registry import get_parameter_classes
from frmstan.terms.shrinkage_group import derive_shrinkage_classes

# The classes that belong to responses or to user code, rather than to terms.
_RESPONSE_CLASSES = (
    ParameterClass("delta", summary_section=DISTRIBUTIONAL_SECTION),
    ParameterClass("rescor", 500, SummarySection(80, "Residual Correlations")),
    ParameterClass("Ymi", 510),
    ParameterClass("Yl", 520),
    ParameterClass(USER_CLASS, 530, DEFAULT_SECTION),
    ParameterClass(LARGE_USER_CLASS, 540),
)


def arrange_variables(variables: Iterable[Variable]) -> tuple[Variable, ...]:
    """Return `variables` in the order of their classes, each with the summary section that its class declares."""
    term_classes = get_parameter_classes()
    declared = (*term_classes, *derive_shrinkage_classes(term_classes), *_RESPONSE_CLASSES)
    classes = {parameter_class.name: parameter_class for parameter_class in declared}

    def get_class(variable: Variable) -> ParameterClass:
        return classes.get(variable.class_) or ParameterClass(variable.class_)

    def get_sort_key(variable: Variable) -> tuple[int, bool, str]:
        is_intercept = variable.class_ == "b" and re.search(r"_Intercept(\[.*)?$", variable.labels[0])
        return get_class(variable).order, not is_intercept, variable.group

    ordered = sorted(variables, key=get_sort_key)
    return tuple(replace(variable, summary_section=get_class(variable).summary_section) for variable in ordered)
