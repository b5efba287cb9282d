"""Residual correlations across responses: the responses of a row form a multivariate normal or Student-t vector."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from frmstan.binding.response_formulas import ResponseFormulas
from frmstan.errors import FrmstanError, format_names
from frmstan.families.distributions.continuous import normal
from frmstan.ir.expr import Array, Expr, as_expr, const, let, sum_exprs
from frmstan.ir.functions.arrays import cholesky, matrix_entry, take_constant, tcrossprod, transpose
from frmstan.ir.functions.correlations import std_multi_t_log_density
from frmstan.ir.functions.elementwise import LOG_SQRT_TWO_PI, equal, log, square, where
from frmstan.ir.notation import Notation, describe_multivariate, join_notations
from frmstan.ir.traversal import has_any_node
from frmstan.terms.imputed_response import ImputedResponse

_SUPPORTED_ADDITIONS = ("se", "weights", "mi")
_REMEDY = "Remove it, or add set_rescor(FALSE)."


class ResponseMarginal(NamedTuple):
    """One response's values, with the location and scale of its marginal distribution."""

    y: Expr
    mu: Expr
    sigma: Expr


@dataclass(frozen=True, eq=False)
class CorrelatedResiduals:
    """The joint distribution of the responses in each row. Its mappings are keyed by response name."""

    marginals: Mapping[str, ResponseMarginal]
    cholesky_factor: Expr  # of the correlation matrix
    nu: Expr | None  # None for gaussian responses
    weights: Expr
    imputed_responses: Mapping[str, ImputedResponse]  # only the responses that have latent values

    def log_density(self, names: Sequence[str]) -> Expr:
        """Return each row's joint log density of the observed values of the responses `names`."""
        imputed_responses = {name: imputed for name, imputed in self.imputed_responses.items() if name in names}
        if not imputed_responses:
            return sum_exprs(self.build_log_density_terms(names))
        dpars = [dpar for name in names for dpar in self.marginals[name][1:]]
        for name, imputed in imputed_responses.items():
            is_predictor = any(has_any_node(dpar, {imputed.complete_values}) for dpar in dpars)
            if is_predictor or (imputed.measurement_sd is not None and self.nu is not None):
                reason = "is also a predictor" if is_predictor else "has measurement errors that are not Student-t"
                raise FrmstanError(
                    f"'{name}' {reason}, so the joint log likelihood of responses with correlated residuals cannot "
                    "be computed. Choose one response with resp=."
                )
        values = {
            name: imputed_responses[name].observed if name in imputed_responses else self.marginals[name].y
            for name in names
        }
        # `equal(y, y)` is false exactly where `y` is NaN.
        observed_masks = {name: where(equal(y, y), 1.0, 0.0) for name, y in values.items()}
        residuals = {name: where(equal(y, y), y - self.marginals[name].mu, 0) for name, y in values.items()}
        measurement_sds = {
            name: imputed.measurement_sd
            for name, imputed in imputed_responses.items()
            if imputed.measurement_sd is not None
        }
        return self.weights * self._build_marginal_log_density(residuals, observed_masks, measurement_sds)

    def build_missing_response_density(self) -> Expr:
        """Return each row's marginal log density of its latent response values, which is their prior."""
        residuals = {name: self.marginals[name].y - self.marginals[name].mu for name in self.imputed_responses}
        latent_masks = {name: imputed.latent_mask for name, imputed in self.imputed_responses.items()}
        return self.weights * self._build_marginal_log_density(residuals, latent_masks, {})

    def to_statement(self) -> Notation:
        """Return the statement for the joint distribution of one row's responses."""
        y, mu, sigma = map(join_notations, zip(*self.marginals.values(), strict=True))
        matrix = Notation("diag({}) {} diag({})", sigma, tcrossprod(self.cholesky_factor), sigma)
        return Notation("({}) ~ {}", y, describe_multivariate(Notation("({})", mu), matrix, self.nu))

    def _build_marginal_log_density(
        self, residuals: Mapping[str, Expr], masks: Mapping[str, Expr], measurement_sds: Mapping[str, Expr]
    ) -> Expr:
        """Return each row's marginal log density of the `residuals` whose `masks` are 1, by Gaussian elimination.

        The squares of `measurement_sds` are added to the diagonal of the covariance matrix.
        """
        names, conditional_residuals = list(residuals), dict(residuals)
        correlations = let("Rescor", tcrossprod(self.cholesky_factor))
        indices = {name: index for index, name in enumerate(self.marginals)}
        sigma = {name: self.marginals[name].sigma for name in names}
        cov = {
            (a, b): sigma[a] * sigma[b] * matrix_entry(correlations, indices[a], indices[b])
            for a in names
            for b in names
        }
        cov |= {(name, name): square(sigma[name]) + square(measurement_sds.get(name, 0)) for name in names}
        dimension = squared_distance = log_scale = as_expr(0)
        for k, name in enumerate(names, 1):
            mask, variance = masks[name], let(f"conditional_variance_{name}", cov[name, name])
            residual = let(f"conditional_residual_{name}", conditional_residuals[name], "given the preceding responses")
            dimension, squared_distance = dimension + mask, squared_distance + mask * square(residual) / variance
            log_scale += mask * log(variance) / 2
            for later in names[k:]:
                slope = let(f"slope_{later}_{name}", mask * cov[later, name] / variance)
                conditional_residuals[later] -= slope * residual
                cov |= {(later, other): cov[later, other] - slope * cov[name, other] for other in names[k:]}
        if self.nu is None:
            return -squared_distance / 2 - dimension * LOG_SQRT_TWO_PI - log_scale
        return std_multi_t_log_density(self.nu, dimension, squared_distance) - log_scale

    def build_log_density_terms(self, names: Sequence[str]) -> list[Expr]:
        """Return the terms of the joint log density of the responses `names`.

        Each response is conditioned on the earlier ones, so that every operation is vectorized over the rows.
        """
        cholesky_factor, std_residuals, conditionals = self._build_cholesky_factor(names), list[Expr](), []
        for k, name in enumerate(names):
            y, mu, sigma = self.marginals[name]
            if k:
                shift = sum_exprs(sigma * matrix_entry(cholesky_factor, k, j) * z for j, z in enumerate(std_residuals))
                mu = let(f"conditional_mean_{name}", mu + shift, "given the preceding responses")
                sigma = let(f"conditional_sd_{name}", sigma * matrix_entry(cholesky_factor, k, k))
            std_residuals.append(let(f"std_residual_{name}", (y - mu) / sigma))
            conditionals.append(ResponseMarginal(y, mu, sigma))
        if self.nu is None:
            return [self.weights * normal(mu, sigma).log_density(y) for y, mu, sigma in conditionals]
        squared_distance = sum_exprs(map(square, std_residuals))
        log_scale = sum_exprs(log(conditional.sigma) for conditional in conditionals)
        return [self.weights * (std_multi_t_log_density(self.nu, len(names), squared_distance) - log_scale)]

    def draw(self, names: Sequence[str], evaluate: Callable[[Expr], Array], rng: np.random.Generator) -> Array:
        """Simulate the responses `names`, with the shape (draws, rows, responses).

        `evaluate` returns the value of an expression, with the shape (draws, rows).
        """
        cholesky_factor, marginals = self._build_cholesky_factor(names), [self.marginals[name] for name in names]
        noise = rng.standard_normal((len(names), *evaluate(const(0)).shape))
        if self.nu is not None:
            noise *= np.sqrt(evaluate(self.nu) / rng.chisquare(evaluate(self.nu)))

        def correlate_noise(k: int) -> Array | int:
            return sum(evaluate(matrix_entry(cholesky_factor, k, j)) * noise[j] for j in range(k + 1))

        draws = [evaluate(mu) + evaluate(sigma) * correlate_noise(k) for k, (_, mu, sigma) in enumerate(marginals)]
        return np.stack(draws, axis=-1)

    def _build_cholesky_factor(self, names: Sequence[str]) -> Expr:
        """Return a matrix whose leading block is the Cholesky factor of the correlations of the responses `names`."""
        indices = [list(self.marginals).index(name) for name in names]
        if indices == list(range(len(indices))):
            return self.cholesky_factor
        return cholesky(take_constant(transpose(take_constant(tcrossprod(self.cholesky_factor), indices)), indices))


def resolve_rescor(responses: Sequence[ResponseFormulas], rescor: bool | None) -> bool:
    """Return whether `responses` have correlated residuals. Raise an error if they do and cannot support them.

    As in brms, a `rescor` of None means true if the families allow it and no response has `mi()`.
    """
    family_names = {
        response.family.name if not response.family.custom_arguments else "custom" for response in responses
    }
    is_supported = len(responses) > 1 and family_names in ({"gaussian"}, {"student"})
    if rescor is None:
        rescor = is_supported and not any("mi" in response.response_spec.additions for response in responses)
    if not rescor:
        return False
    if not is_supported:
        raise FrmstanError(
            "Correlated residuals need responses that are all gaussian or all student, not "
            f"{format_names(sorted(family_names))}. Add set_rescor(FALSE), and relate the responses by group-level "
            "terms such as (1 | p | g)."
        )
    for response in responses:
        formula, additions = response.formula, response.response_spec.additions
        for kind in (kind for kind in additions if kind not in _SUPPORTED_ADDITIONS):
            raise formula.response.build_error(f"{kind}() cannot be combined with correlated residuals. {_REMEDY}")
        if additions.get("weights") != responses[0].response_spec.additions.get("weights"):
            raise formula.response.build_error(
                "With correlated residuals each row has one weight. Give every response the same weights()."
            )
        if "nu" in (*formula.predictors, *formula.constants) and "nu" not in response.nlpars:
            raise formula.response.build_error(
                f"Correlated residuals share one nu, which cannot have a formula or a fixed value. {_REMEDY}"
            )
    return True
