"""Metadata of a parameter class, such as `b` or `sds`: its sort order, summary section and shrinkage role."""

from dataclasses import dataclass
from typing import Literal

# The `order` of the distributional parameters, and of every class that declares none.
DEFAULT_CLASS_ORDER = 200
# The classes of the variables that user code declares. The summary omits the second, whose variables are large.
USER_CLASS, LARGE_USER_CLASS = "stanvar", "large_stanvar"
MAX_SUMMARY_SIZE = 30  # the most elements that a variable from a stanvar or an edit may have in the summary


@dataclass(frozen=True, order=True)
class SummarySection:
    """A table of the summary. Tables are printed by increasing `order`."""

    order: int
    title: str
    omits_class_prefix: bool = False  # if true, the row of `b_x` is "x" rather than "b(x)"


MULTILEVEL_SECTION = SummarySection(40, "Multilevel Hyperparameters")
COEFFICIENT_SECTION = SummarySection(50, "Regression Coefficients", omits_class_prefix=True)
DISTRIBUTIONAL_SECTION = SummarySection(70, "Further Distributional Parameters")
DEFAULT_SECTION = SummarySection(90, "Further Parameters")


@dataclass(frozen=True)
class ParameterClass:
    """The variables whose labels start with `name`.

    `order` sorts the variables in the draws. Without a `summary_section`, the summary infers one from the variable.
    Under a shrinkage prior a "coefficient" is normal with one of the shared scales, and an "sd" is such a scale.
    """

    name: str
    order: int = DEFAULT_CLASS_ORDER
    summary_section: SummarySection | None = None
    shrinkage_role: Literal["coefficient", "sd"] | None = None
