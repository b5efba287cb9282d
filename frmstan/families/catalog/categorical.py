"""Families for unordered categories: a single category, a count per category, or a proportion per category."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from frmstan.families.distributions.base import EvaluateCallback
from frmstan.families.distributions.categorical import (
    CategoricalDistribution,
    broadcast_and_stack_columns,
    reduce_log_sum_exp,
)
from frmstan.families.distributions.primitive import is_predicted
from frmstan.families.distributions.special_functions import log_rising_factorial
from frmstan.families.dpars import PHI, SIGMA, Dpar
from frmstan.families.family import Family
from frmstan.families.support import CATEGORIES, COUNTS, PROPORTIONS
from frmstan.ir.constraints.bounds import POSITIVE, REAL
from frmstan.ir.expr import Array, Expr, Function, const, sum_exprs
from frmstan.ir.functions.arrays import column, matrix_entry, tcrossprod
from frmstan.ir.functions.elementwise import LOG_SQRT_TWO_PI, equal, exp, lgamma, log, square, wrap_scipy_special
from frmstan.ir.notation import Notation, describe_call, describe_multivariate, join_notations

_GRID_NODE_COUNTS = {1: 48, 2: 14, 3: 7}  # Gauss-Hermite nodes per axis, by the dimension of the integral
_SOBOL_POINT_COUNT = 512  # for integrals of higher dimension


def _insert_reference_logit(mu: Sequence[Expr], reference: int) -> list[Expr]:
    """Return the logit of every category: `mu`, with 0 inserted at the index `reference`."""
    return [*mu[:reference], const(0), *mu[reference:]]


def _build_log_probabilities(mu: Sequence[Expr], reference: int) -> list[Expr]:
    """Return the log probability of every category, given the log odds `mu` against the category at `reference`."""
    log_normalizer = reduce_log_sum_exp([const(0), *mu])
    return [logit - log_normalizer for logit in _insert_reference_logit(mu, reference)]


def _describe_softmax(mu: Sequence[Expr], reference: int) -> Notation:
    """Return the notation of the probabilities whose log odds against the category at `reference` are `mu`."""
    logits = join_notations(_insert_reference_logit(mu, reference))
    return Notation("softmax({})", logits, note="the 0 belongs to the reference category")


@dataclass(frozen=True)
class _Categorical(CategoricalDistribution):
    """The categorical distribution, with log odds `mu` against the category at the index `reference`."""

    mu: Sequence[Expr]
    reference: int
    rows: Expr

    @property
    def category_codes(self) -> range:
        return range(1, len(self.mu) + 2)

    def log_density(self, y: Expr) -> Expr:
        selected_logits = [
            equal(y, code) * logit for code, logit in enumerate(_insert_reference_logit(self.mu, self.reference), 1)
        ]
        return sum_exprs(selected_logits) - reduce_log_sum_exp([const(0), *self.mu])

    def to_notation(self, y: Expr) -> Notation:
        return describe_call("categorical", [("probabilities", _describe_softmax(self.mu, self.reference))])


def _draw_counts(rng: np.random.Generator, trials: Array, probabilities: Array) -> Array:
    """Draw multinomial counts that sum to `trials`. `probabilities` is renormalized to remove rounding error."""
    return rng.multinomial(trials.astype(int), probabilities / probabilities.sum(axis=-1, keepdims=True))


def _build_log_multinomial_coefficient(y: Expr, trials: Expr, category_count: int) -> Expr:
    """Return the log multinomial coefficient of the counts `y`, whose `category_count` columns sum to `trials`."""
    return lgamma(trials + 1) - sum_exprs([lgamma(column(y, k) + 1) for k in range(category_count)])


@dataclass(frozen=True)
class _Multinomial:
    """The multinomial distribution, with log odds `mu` against the category at the index `reference`."""

    mu: Sequence[Expr]
    trials: Expr
    reference: int
    rows: Expr
    is_discrete = True

    def log_density(self, y: Expr) -> Expr:
        logits = _insert_reference_logit(self.mu, self.reference)
        weighted_sum = sum_exprs([column(y, k) * logit for k, logit in enumerate(logits)])
        return (
            weighted_sum
            - self.trials * reduce_log_sum_exp([const(0), *self.mu])
            + _build_log_multinomial_coefficient(y, self.trials, len(logits))
        )

    def mean(self) -> Expr:
        return broadcast_and_stack_columns(
            [self.trials * exp(log_prob) for log_prob in _build_log_probabilities(self.mu, self.reference)], self.rows
        )

    def draw(self, evaluate: EvaluateCallback, rng: np.random.Generator) -> Array:
        probabilities = broadcast_and_stack_columns(
            [exp(log_prob) for log_prob in _build_log_probabilities(self.mu, self.reference)], self.rows
        )
        return _draw_counts(rng, evaluate(self.trials), evaluate(probabilities))

    def to_notation(self, y: Expr) -> Notation:
        probabilities = _describe_softmax(self.mu, self.reference)
        return describe_call("multinomial", [("trials", self.trials), ("probabilities", probabilities)])


@dataclass(frozen=True)
class _Dirichlet:
    """The Dirichlet distribution. `total_concentration` is the sum of `concentrations`."""

    concentrations: Sequence[Expr]
    total_concentration: Expr
    rows: Expr
    mean_notation: Notation | None = None
    is_discrete = False

    @classmethod
    def from_log_odds(cls, mu: Sequence[Expr], phi: Expr, reference: int, rows: Expr) -> _Dirichlet:
        """Create the distribution with precision `phi` whose mean has the log odds `mu` against `reference`."""
        concentrations = [phi * exp(log_prob) for log_prob in _build_log_probabilities(mu, reference)]
        return cls(concentrations, phi, rows, _describe_softmax(mu, reference))

    def log_density(self, y: Expr) -> Expr:
        terms = [(a - 1) * log(column(y, k)) - lgamma(a) for k, a in enumerate(self.concentrations)]
        return sum_exprs(terms) + lgamma(self.total_concentration)

    def mean(self) -> Expr:
        return broadcast_and_stack_columns([a / self.total_concentration for a in self.concentrations], self.rows)

    def draw(self, evaluate: EvaluateCallback, rng: np.random.Generator) -> Array:
        """Draw proportions on the log scale, because gamma draws with a small shape underflow to zero."""
        a = evaluate(broadcast_and_stack_columns(self.concentrations, self.rows))
        return _softmax(np.log(rng.standard_gamma(a + 1)) - rng.standard_exponential(a.shape) / a)

    def to_notation(self, y: Expr) -> Notation:
        if self.mean_notation:
            return Notation('dirichlet("concentration" = {} * {})', self.total_concentration, self.mean_notation)
        return Notation('dirichlet("concentration" = ({}))', join_notations(self.concentrations))


@dataclass(frozen=True)
class _DirichletMultinomial:
    """The multinomial distribution of `trials`, with probabilities distributed as `dirichlet`."""

    dirichlet: _Dirichlet
    trials: Expr
    is_discrete = True

    def log_density(self, y: Expr) -> Expr:
        precision, concentrations = self.dirichlet.total_concentration, self.dirichlet.concentrations
        log_rising = partial(log_rising_factorial, use_stable_form=is_predicted(precision))
        category_terms = sum_exprs([log_rising(a, column(y, k)) for k, a in enumerate(concentrations)])
        log_coefficient = _build_log_multinomial_coefficient(y, self.trials, len(concentrations))
        return category_terms - log_rising(precision, self.trials) + log_coefficient

    def mean(self) -> Expr:
        dirichlet = self.dirichlet
        return broadcast_and_stack_columns(
            [self.trials * a / dirichlet.total_concentration for a in dirichlet.concentrations], dirichlet.rows
        )

    def draw(self, evaluate: EvaluateCallback, rng: np.random.Generator) -> Array:
        return _draw_counts(rng, evaluate(self.trials), self.dirichlet.draw(evaluate, rng))

    def to_notation(self, y: Expr) -> Notation:
        return Notation('multinomial("trials" = {}, "probabilities" ~ {})', self.trials, self.dirichlet.to_notation(y))


def _softmax(logits: Array) -> Array:
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def _make_normal_quadrature(dimension: int) -> tuple[Array, Array]:
    """Return quadrature points and weights for an expectation over `dimension` independent standard normals."""
    if dimension in _GRID_NODE_COUNTS:
        nodes, weights = np.polynomial.hermite_e.hermegauss(_GRID_NODE_COUNTS[dimension])
        grid = np.array(list(itertools.product(range(len(nodes)), repeat=dimension)))
        products = np.prod(weights[grid] / math.sqrt(2 * math.pi), axis=1)
        return nodes[grid][products > 1e-10], products[products > 1e-10]
    from scipy.stats.qmc import Sobol

    points = wrap_scipy_special("ndtri")(
        Sobol(dimension, scramble=False).random(_SOBOL_POINT_COUNT) + 0.5 / _SOBOL_POINT_COUNT
    )
    return np.concatenate([points, -points]), np.full(2 * _SOBOL_POINT_COUNT, 0.5 / _SOBOL_POINT_COUNT)


def _compute_expected_proportions(locations: Array, scales: Array, cholesky_factor: Array, reference: Array) -> Array:
    """Return the expected proportions of a logistic-normal distribution, by quadrature.

    The log ratios to the category at the index `reference` have means `locations`, standard deviations `scales`, and a
    correlation matrix with the given `cholesky_factor`.
    """
    total = np.zeros((1, 1, 1))
    for point, weight in zip(*_make_normal_quadrature(cholesky_factor.shape[1]), strict=True):
        logits = locations + scales * (cholesky_factor @ point)[:, None]
        total = total + weight * _softmax(np.insert(logits, reference[0], 0, axis=-1))
    return total / total.sum(axis=-1, keepdims=True)


_logistic_normal_mean = Function(
    "logistic_normal_mean",
    4,
    _compute_expected_proportions,
    shape=lambda locations, *_: (locations.shape[0], locations.shape[1] + 1),
    row_arg_indices=(0, 1),
)


@dataclass(frozen=True)
class _LogisticNormal:
    """A distribution of proportions whose log ratios to the `reference` category are multivariate normal.

    `correlation` is the Cholesky factor of the correlation matrix.
    """

    mu: Sequence[Expr]
    sigma: Sequence[Expr]
    correlation: Expr
    reference: int
    rows: Expr
    is_discrete = False

    def log_density(self, y: Expr) -> Expr:
        """Return the log density of `y`, whitening its log ratios by forward substitution."""
        log_proportions = [log(column(y, k)) for k in range(len(self.mu) + 1)]
        log_ratios = [
            log_proportion - log_proportions[self.reference]
            for k, log_proportion in enumerate(log_proportions)
            if k != self.reference
        ]
        result, whitened = -sum_exprs(log_proportions), list[Expr]()
        for k, (log_ratio, mu, sigma) in enumerate(zip(log_ratios, self.mu, self.sigma, strict=True)):
            conditional_mean = sum_exprs([matrix_entry(self.correlation, k, j) * z for j, z in enumerate(whitened)])
            conditional_sd = matrix_entry(self.correlation, k, k) if k else const(1)
            whitened.append(((log_ratio - mu) / sigma - conditional_mean) / conditional_sd)
            result -= 0.5 * square(whitened[-1]) + log(sigma) + log(conditional_sd) + LOG_SQRT_TWO_PI
        return result

    def mean(self) -> Expr:
        locations, scales = (
            broadcast_and_stack_columns(dpar_values, self.rows) for dpar_values in (self.mu, self.sigma)
        )
        return _logistic_normal_mean(locations, scales, self.correlation, self.reference)

    def draw(self, evaluate: EvaluateCallback, rng: np.random.Generator) -> Array:
        locations = np.moveaxis(evaluate(broadcast_and_stack_columns(self.mu, self.rows)), -1, 0)
        noise = rng.standard_normal(locations.shape)
        logits = [
            location
            + evaluate(sigma) * sum(evaluate(matrix_entry(self.correlation, k, j)) * noise[j] for j in range(k + 1))
            for k, (location, sigma) in enumerate(zip(locations, self.sigma, strict=True))
        ]
        return _softmax(np.insert(np.stack(logits, axis=-1), self.reference, 0, axis=-1))

    def to_notation(self, y: Expr) -> Notation:
        sds = Notation("diag({})", join_notations(self.sigma))
        covariance = Notation("{} {} {}", sds, tcrossprod(self.correlation), sds)
        log_ratios = describe_multivariate(Notation("({})", join_notations(self.mu)), covariance)
        note = f"the ratios are to category {self.reference + 1}"
        return Notation('logistic_normal("log ratios" ~ {})', log_ratios, note=note)


_LOG_ODDS = Dpar(
    "mu", "log odds against the reference", REAL, ("logit",), per_category="all but the reference", has_joint_link=True
)
_PROPORTION_COLUMNS, _COUNT_COLUMNS = replace(PROPORTIONS, kind="composition"), replace(COUNTS, kind="composition")

categorical = Family(
    "categorical",
    (_LOG_ODDS,),
    CATEGORIES,
    _Categorical,
    mean_description="each category's probability",
    optional_additions=(),
    option_choices={"refcat": ()},
)
multinomial = replace(
    categorical,
    name="multinomial",
    support=_COUNT_COLUMNS,
    distribution_factory=_Multinomial,
    mean_description="trials times each category's probability",
    required_additions=("trials",),
)
dirichlet = replace(
    categorical,
    name="dirichlet",
    dpars=(_LOG_ODDS, PHI),
    support=_PROPORTION_COLUMNS,
    distribution_factory=_Dirichlet.from_log_odds,
    mean_description="each category's expected proportion",
)
dirichlet_multinomial = replace(
    multinomial,
    name="dirichlet_multinomial",
    dpars=(_LOG_ODDS, PHI),
    distribution_factory=lambda trials, **dpars: _DirichletMultinomial(_Dirichlet.from_log_odds(**dpars), trials),
)
dirichlet2 = Family(
    "dirichlet2",
    (
        Dpar(
            "mu", "concentration", POSITIVE, ("log", "softplus", "squareplus", "identity", "logm1"), per_category="all"
        ),
    ),
    _PROPORTION_COLUMNS,
    lambda mu, rows: _Dirichlet(mu, sum_exprs(mu), rows),
    mean_description="each category's mu, divided by the sum of mu",
    optional_additions=(),
)
logistic_normal = replace(
    dirichlet,
    name="logistic_normal",
    dpars=(
        replace(_LOG_ODDS, description="mean log ratio to the reference", links=("identity",)),
        replace(SIGMA, per_category="all but the reference"),
    ),
    distribution_factory=_LogisticNormal,
    mean_description="each category's expected proportion, by quadrature",
    extra_parameters=("correlation",),
)
