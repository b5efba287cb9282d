"""Ordinal families.

Each model equates a probability to `F(z[k])` or `F(-z[k])`, where `F` is the inverse link and
`z[k] = disc * (threshold[k] - mu)`.
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from frmstan.families.distributions.base import logit
from frmstan.families.distributions.categorical import (
    CategoricalDistribution,
    broadcast_and_stack_columns,
    reduce_log_sum_exp,
)
from frmstan.families.distributions.log_tails import fast_log_normal_interval_prob, fast_log_Phi
from frmstan.families.distributions.thresholds import Thresholds, take_element
from frmstan.families.dpars import DISC, HU, Dpar
from frmstan.families.family import Family
from frmstan.families.links import LINKS, PROBABILITY_LINKS
from frmstan.families.support import CATEGORIES
from frmstan.ir.constraints.bounds import REAL
from frmstan.ir.expr import Expr, Symbol, const, get_literal_value, is_call_to, sum_exprs
from frmstan.ir.functions import elementwise as f
from frmstan.ir.functions.arrays import take, take_constant
from frmstan.ir.functions.elementwise import equal, greater, log, log1m, where
from frmstan.ir.notation import Notation, describe_mixture


@dataclass(frozen=True)
class _Ordinal(CategoricalDistribution):
    """The base class of ordinal models, with latent location `mu` and discrimination `disc`."""

    mu: Expr
    disc: Expr
    thresholds: Thresholds
    link: str
    rows: Expr
    event_template: ClassVar[str]  # the event whose probability is `F(sign * z[k])`; each {} is the response
    sign: ClassVar[int] = 1

    @property
    def category_codes(self) -> range:
        return range(1, self.thresholds.max_count + 2)

    def category_probability(self, code: int) -> Expr:
        return where(greater(code - 1, self.thresholds.count), 0, super().category_probability(code))

    def linear_predictor(self) -> Expr:
        """Return the uncentered linear predictor, with a column per threshold given category-specific effects."""
        mu = self.mu + self.thresholds.centering_shift
        if not self.thresholds.category_specific_terms:
            return mu
        return broadcast_and_stack_columns(
            [mu + self.thresholds.sum_category_effects(const(k)) for k in self.category_codes[:-1]], self.rows
        )

    def to_notation(self, y: Expr) -> Notation:
        thresholds, k = self.thresholds, Symbol("k")
        effects = sum_exprs(covariate * take(slopes, k) for covariate, slopes in thresholds.category_specific_terms)
        threshold, location = take(thresholds.values, thresholds.offset + k), self.mu + effects
        z = self.disc * (threshold - location if self.sign > 0 else location - threshold)
        event = Notation(self.event_template, *[y] * self.event_template.count("{}"))
        note = "categories are numbered from 1, and k runs over all but the last"
        return Notation("ordinal(P({}) = {})", event, self._apply_inverse_link(z), note=note)

    def _build_scaled_distance(self, k: Expr) -> Expr:
        """Return `z[k]`, the scaled distance from `mu` to threshold `k`."""
        return self.disc * (self.thresholds.get_threshold(k) - self.mu)

    def _apply_inverse_link(self, z: Expr) -> Expr:
        return LINKS[self.link].inverse(z)


class _Cumulative(_Ordinal):
    """The cumulative model: `P(y <= k) = F(z[k])`."""

    event_template = "{} <= k"

    def log_density(self, y: Expr) -> Expr:
        log_prob_above_first = log1m(self._apply_inverse_link(self._build_scaled_distance(y - 1)))
        if self.thresholds.max_count > 1:
            log_prob_above_first = where(
                greater(y, self.thresholds.count), log_prob_above_first, self._build_interior_log_prob(y)
            )
        return where(equal(y, 1), log(self._apply_inverse_link(self._build_scaled_distance(y))), log_prob_above_first)

    def _build_interior_log_prob(self, y: Expr) -> Expr:
        """Return the log probability of a category `y` that is neither the first nor the last."""
        lower, upper = self._build_scaled_distance(y - 1), self._build_scaled_distance(y)
        cdf_lower, cdf_upper = self._apply_inverse_link(lower), self._apply_inverse_link(upper)
        if is_call_to(cdf_upper, f.Phi):
            return fast_log_normal_interval_prob(lower, upper)
        if not is_call_to(cdf_upper, f.inv_logit):
            return f.log_diff_exp(log1m(cdf_lower), log1m(cdf_upper))
        spacing_term = (
            self._build_spacing_term(y) if self.link == "logit" else f.log1m_exp(logit(cdf_lower) - logit(cdf_upper))
        )
        return log(cdf_upper) + log1m(cdf_lower) + spacing_term

    def _build_spacing_term(self, y: Expr) -> Expr:
        """Return `log1m_exp(z[y - 1] - z[y])`. It does not depend on `mu`, so one value per category often suffices."""
        thresholds = self.thresholds
        if not thresholds.is_shared_by_rows or self.disc.shape:
            return f.log1m_exp(self.disc * (thresholds.get_threshold(y - 1) - thresholds.get_threshold(y)))
        lower_thresholds, upper_thresholds = (
            take_constant(thresholds.values, range(start, thresholds.max_count - 1 + start)) for start in (0, 1)
        )
        return take_element(
            f.log1m_exp(self.disc * (lower_thresholds - upper_thresholds)), f.fmin(f.fmax(y, 2), thresholds.count) - 2
        )


class _StoppingRatio(_Ordinal):
    """The stopping-ratio model: `P(y = k | y >= k) = F(z[k])`."""

    event_template = "{} = k | {} >= k"

    def log_density(self, y: Expr) -> Expr:
        terms = []
        for k in self.category_codes[:-1]:
            log_prob_stop, log_prob_continue = self._build_step_log_probs(self._build_scaled_distance(const(k)))
            log_prob_stop = where(greater(k, self.thresholds.count), 0, log_prob_stop)
            terms.append(where(greater(y, k), log_prob_continue, where(equal(y, k), log_prob_stop, 0)))
        return sum_exprs(terms)

    def _build_step_log_probs(self, z: Expr) -> tuple[Expr, Expr]:
        """Return the log probabilities of stopping and of continuing at a threshold with scaled distance `z`."""
        return log(self._apply_inverse_link(z)), log1m(self._apply_inverse_link(z))


class _ContinuationRatio(_StoppingRatio):
    """The continuation-ratio model: `P(y > k | y >= k) = F(-z[k])`."""

    event_template, sign = "{} > k | {} >= k", -1

    def _build_step_log_probs(self, z: Expr) -> tuple[Expr, Expr]:
        return log1m(self._apply_inverse_link(-z)), log(self._apply_inverse_link(-z))


class _AdjacentCategory(_Ordinal):
    """The adjacent-category model: `P(y = k + 1 | y is k or k + 1) = F(-z[k])`."""

    event_template, sign = "{} = k + 1 | k <= {} <= k + 1", -1

    def log_density(self, y: Expr) -> Expr:
        """Return the log probability of `y`, normalized over the categories of each row's threshold group."""
        adjacent_log_odds = [
            self._build_log_odds(-self._build_scaled_distance(const(k))) for k in self.category_codes[:-1]
        ]
        logits = [sum_exprs(adjacent_log_odds[:k]) for k in range(len(adjacent_log_odds) + 1)]
        log_normalizer = reduce_log_sum_exp(logits)
        for count in range(1, len(adjacent_log_odds)) if get_literal_value(self.thresholds.count) is None else ():
            log_normalizer = where(
                equal(self.thresholds.count, count), reduce_log_sum_exp(logits[: count + 1]), log_normalizer
            )
        return sum_exprs([greater(y, k) * log_odds for k, log_odds in enumerate(adjacent_log_odds, 1)]) - log_normalizer

    def _build_log_odds(self, z: Expr) -> Expr:
        return fast_log_Phi(z) - fast_log_Phi(-z) if self.link == "probit" else logit(self._apply_inverse_link(z))


@dataclass(frozen=True)
class _HurdleOrdinal(CategoricalDistribution):
    """The ordinal distribution `base`, with an additional category 0 that has probability `hu`."""

    base: _Ordinal
    hu: Expr
    rows: Expr

    @property
    def category_codes(self) -> range:
        return range(self.base.category_codes.stop)

    def category_probability(self, code: int) -> Expr:
        return (1 - self.hu) * self.base.category_probability(code) if code else self.hu

    def log_density(self, y: Expr) -> Expr:
        return where(equal(y, 0), log(self.hu), log1m(self.hu) + self.base.log_density(y))

    def linear_predictor(self) -> Expr:
        return self.base.linear_predictor()

    def to_notation(self, y: Expr) -> Notation:
        return describe_mixture((self.hu, Notation("point_mass(0)")), (1 - self.hu, self.base.to_notation(y)))


_LATENT_LOCATION = Dpar("mu", "latent location", REAL, PROBABILITY_LINKS[:-2], has_joint_link=True, has_thresholds=True)
_ORDERED_CATEGORIES = replace(CATEGORIES, kind="ordinal")


def _make_ordinal_family(name: str, distribution_class: Any, threshold_kind: str = "thresholds") -> Family:
    """Create the ordinal family `name` from `distribution_class`, with `threshold_kind` as its extra parameter."""
    return Family(
        name,
        (_LATENT_LOCATION, DISC),
        _ORDERED_CATEGORIES,
        distribution_class,
        mean_description="each category's probability",
        optional_additions=("thres", "cat"),
        extra_parameters=(threshold_kind,),
        option_choices={"threshold": ("flexible", "equidistant", "sum_to_zero")},
    )


sratio = _make_ordinal_family("sratio", _StoppingRatio)
cratio = _make_ordinal_family("cratio", _ContinuationRatio)
acat = _make_ordinal_family("acat", _AdjacentCategory)
cumulative = replace(
    _make_ordinal_family("cumulative", _Cumulative, "ordered thresholds"),
    support=replace(_ORDERED_CATEGORIES, upper=5000),
)
hurdle_cumulative = replace(
    cumulative,
    name="hurdle_cumulative",
    dpars=(_LATENT_LOCATION, HU, DISC),
    support=replace(cumulative.support, lower=0),
    distribution_factory=lambda hu, **arguments: _HurdleOrdinal(_Cumulative(**arguments), hu, arguments["rows"]),
)
