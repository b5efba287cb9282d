"""Risk factors for multimodality, and the initial points that the mode search uses for each."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from weakref import WeakKeyDictionary

import numpy as np

from frmstan.errors import format_names
from frmstan.ir.expr import get_concrete_shape, get_dim_size
from frmstan.ir.model import ModelIR, PopulationTerm, Predictor, Response


class InitialPointSource(StrEnum):
    """A way to generate initial points. The value is its name in `explain()`."""

    ESTIMATE = "near the working model's estimates"
    UNIFORM = "uniform on the model's unconstrained parameters"
    PERTURBED_SCALES = "with small and large scale parameters"
    PRIOR = "from the prior"
    LEAST_SQUARES = "from least squares without the prior"
    ROBUST_FIT = "from robust fits"
    RANDOM_SPLIT = "from partitions of the rows among the components"


@dataclass(frozen=True)
class MultimodalityRisk:
    """A risk factor: its `reason` in `explain()`, and the number of initial points that it adds from each source."""

    reason: str
    point_counts: Mapping[InitialPointSource, int]


_MINIMUM_POINT_COUNTS = {
    InitialPointSource.ESTIMATE: 2,
    InitialPointSource.UNIFORM: 1,
    InitialPointSource.PERTURBED_SCALES: 2,
}
_MAX_POINTS_PER_SOURCE = 10
_MIN_ROWS_PER_COEFFICIENT = 5
_FEW_LEVELS, _MAX_GROUP_SIZE_RATIO = 30, 20
_NORMAL_FAMILIES = ("gaussian", "lognormal")
# A family that is not listed here, a custom one included, gets the wider search.
_LOG_CONCAVE_FAMILIES = frozenset(
    """
    gaussian lognormal asym_laplace bernoulli binomial categorical multinomial cumulative sratio cratio acat poisson
    negbinomial negbinomial2 nbinom2 geometric gamma exponential weibull cox beta hurdle_poisson hurdle_negbinomial
    hurdle_gamma hurdle_lognormal truncated_poisson truncated_nbinom2 loglogistic gompertz
    """.split()  # noqa: SIM905
)
_LOG_CONCAVE_LINKS = ("identity", "log", "logit", "probit", "probit_approx", "cloglog", "inverse")
_LINEAR_MODEL_CLASSES = frozenset(("b", "Intercept", "sd", "cor", "r", "tmp", "rescor", "delta"))
_RISK_CACHE: WeakKeyDictionary[ModelIR, tuple[MultimodalityRisk, ...]] = WeakKeyDictionary()


def has_likelihood(model: ModelIR) -> bool:
    return any(density.role == "likelihood" for density in model.densities)


def find_multimodality_risks(model: ModelIR) -> tuple[MultimodalityRisk, ...]:
    """Return the risk factors of `model`, which are cached. A model without a likelihood has none."""
    if not has_likelihood(model):
        return ()
    if model not in _RISK_CACHE:
        risks = [risk for response in model.responses for risk in _find_response_risks(response)]
        _RISK_CACHE[model] = tuple({risk.reason: risk for risk in (*risks, *_find_parameter_risks(model))}.values())
    return _RISK_CACHE[model]


def count_initial_points(model: ModelIR) -> dict[InitialPointSource, int]:
    """Return the number of exploratory chains that start from each source for `model`."""
    counts = Counter(_MINIMUM_POINT_COUNTS if has_likelihood(model) else {InitialPointSource.ESTIMATE: 4})
    for risk in find_multimodality_risks(model):
        counts.update(risk.point_counts)
    return {source: min(counts[source], _MAX_POINTS_PER_SOURCE) for source in InitialPointSource if counts[source]}


def is_nonlinear(response: Response) -> bool:
    """Return whether `response` has a formula for a non-linear parameter."""
    return any(name not in response.dpars for name in response.predictors)


def get_mean_predictors(response: Response) -> list[Predictor]:
    """Return the linear predictor of `mu` in `response`, or that of each mixture component's `mu`."""
    names = [name for name in response.dpars if name.rstrip("0123456789") == "mu"]
    return [response.predictors[name] for name in names if name in response.predictors]


def _find_response_risks(response: Response) -> Iterator[MultimodalityRisk]:
    """Yield the risk factors in the family, formulas and row count of `response`."""
    family, link = response.family.lower(), response.links.get("mu", "identity")
    if response.is_mixture:
        yield MultimodalityRisk(
            "the likelihood is a mixture",
            {InitialPointSource.RANDOM_SPLIT: 10, InitialPointSource.PRIOR: 2, InitialPointSource.UNIFORM: 1},
        )
    elif family == "student":
        yield MultimodalityRisk(
            "the likelihood has heavy tails",
            {InitialPointSource.ROBUST_FIT: 6, InitialPointSource.PERTURBED_SCALES: 2, InitialPointSource.PRIOR: 1},
        )
    elif (
        family not in _LOG_CONCAVE_FAMILIES
        or link not in _LOG_CONCAVE_LINKS
        or (family in _NORMAL_FAMILIES and link != "identity")
    ):
        yield MultimodalityRisk(
            "the likelihood is not log-concave",
            {InitialPointSource.ROBUST_FIT: 2, InitialPointSource.PERTURBED_SCALES: 2},
        )
    if is_nonlinear(response):
        yield MultimodalityRisk(
            "the formula is non-linear", {InitialPointSource.PRIOR: 8, InitialPointSource.UNIFORM: 3}
        )
    elif not response.is_mixture and any(not name.startswith("mu") for name in response.predictors):
        yield MultimodalityRisk(
            "a distributional parameter has a formula",
            {InitialPointSource.ROBUST_FIT: 1, InitialPointSource.PERTURBED_SCALES: 2},
        )
    population_terms = (
        term
        for predictor in response.predictors.values()
        for term in predictor.terms
        if isinstance(term, PopulationTerm)
    )
    coefficient_count = sum(math.prod(get_concrete_shape(term.coefficient)) for term in population_terms)
    if get_dim_size(response.row_count) < _MIN_ROWS_PER_COEFFICIENT * coefficient_count:
        yield MultimodalityRisk(
            "there are few observations per coefficient",
            {InitialPointSource.PRIOR: 2, InitialPointSource.PERTURBED_SCALES: 2},
        )


def _find_parameter_risks(model: ModelIR) -> Iterator[MultimodalityRisk]:
    """Yield the risk factors in the priors, parameter classes and group sizes of `model`."""
    if any(density.is_user_prior for density in model.densities):
        yield MultimodalityRisk(
            "a prior may conflict with the data", {InitialPointSource.PRIOR: 2, InitialPointSource.LEAST_SQUARES: 1}
        )
    dpar_names = {name for response in model.responses for name in response.dpars}
    if classes := sorted({variable.class_ for variable in model.variables} - _LINEAR_MODEL_CLASSES - dpar_names):
        yield MultimodalityRisk(
            f"the parameters of class {format_names(classes)} may be confounded",
            {InitialPointSource.PERTURBED_SCALES: 2, InitialPointSource.PRIOR: 2},
        )
    for block in model.blocks:
        group_sizes = np.bincount(block.level_index.value)
        if len(group_sizes) < _FEW_LEVELS and group_sizes.max() > _MAX_GROUP_SIZE_RATIO * group_sizes.min():
            yield MultimodalityRisk(
                "a grouping factor has few levels of very unequal sizes", {InitialPointSource.PERTURBED_SCALES: 2}
            )
