"""The keys of the transform state. Saved fits store them, so no string here may change.

A key that is not found is recomputed from the data without an error. No key may therefore derive from a Python
identifier or from the functions that build Stan names. A term from outside the package passes its own strings.
"""

from frmstan.formula.syntax import Node

REVISION = "revision"
DATA2 = "data2"
USER_KNOTS = "knots"

# The `kind` of `format_expression_key`.
COLUMN_TYPE = "column"
FACTOR_LEVELS = "levels"
FACTOR_VALUES = "values"
CUT_BREAKS = "breaks"
COLUMN_SUMMARY = "summary"
CENTER_AND_SCALE = "scale"
POLYNOMIAL_BASIS = "poly"
B_SPLINE_KNOTS = "knots"
LEVEL_TIMES = "level times"
MONOTONIC_RANGE = "steps"


def format_expression_key(kind: str, node: Node) -> str:
    """Return the key of the state of type `kind` for the expression `node`."""
    return f"{kind}:{node.deparse(exact=True)}"


def format_subset_key(response_name: str, key: str) -> str:
    """Return `key` in the namespace of a response with `subset()`."""
    return f"{response_name}/{key}"


def format_group_levels_key(columns: tuple[Node, ...]) -> str:
    """Return the key of the level that each of `columns` has in each group."""
    return "groups:" + ":".join(column.deparse() for column in columns)


def format_group_labels_key(columns: tuple[Node, ...]) -> str:
    """Return the key of the labels of the groups that `columns` define."""
    return "group labels:" + ":".join(column.deparse() for column in columns)


def format_column_means_key(predictor_prefix: str) -> str:
    """Return the key of the column means of the design matrix of the predictor with `predictor_prefix`."""
    return f"means_{predictor_prefix}_X" if predictor_prefix else "means_X"


def format_mean_offset_key(predictor_prefix: str) -> str:
    """Return the key of the mean offset of the predictor with `predictor_prefix`."""
    return f"mean_{predictor_prefix}_offset" if predictor_prefix else "mean_offset"


def format_prior_scale_key(response_name: str, link: str) -> str:
    """Return the key of the median and MAD of the response on the scale of `link`."""
    return f"prior scale:{response_name}:{link}"


def format_categories_key(response: Node) -> str:
    """Return the key of the category labels of `response`."""
    return f"categories:{response.deparse()}"


def format_threshold_counts_key(response: Node) -> str:
    """Return the key of the numbers of thresholds of the ordinal `response`."""
    return f"thresholds:{response.deparse()}"


def format_mean_weight_key(weights: Node) -> str:
    """Return the key of the mean of `weights`."""
    return f"mean weight:{weights.deparse()}"


def format_baseline_knots_key(response_name: str) -> str:
    """Return the key of the knots of the baseline hazard of the response."""
    return f"baseline knots:{response_name}"


def format_smooth_bases_key(call: Node) -> str:
    """Return the key of the marginal bases of the smooth `call`."""
    return f"smooth:{call.deparse(exact=True)}:bases"


def format_smooth_form_key(call: Node) -> str:
    """Return the key of the mixed-model form of the smooth `call`."""
    return f"smooth:{call.deparse(exact=True)}:form"


def format_gp_key(call: Node, by_index: int) -> str:
    """Return the key of the Gaussian process `call` for the level `by_index` of its `by` variable."""
    return f"process:{call.deparse(exact=True)}:{by_index}"


def format_time_step_key(call: Node) -> str:
    """Return the key of the time step of the ARMA term `call`."""
    return f"time step:{call.deparse()}"
