"""A normal or Student-t response with correlated residuals: its joint and leave-one-out conditional densities."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from frmstan.data.model_frame import ModelFrame
from frmstan.families.distributions.continuous import normal, student_t
from frmstan.formula.syntax import Node
from frmstan.ir.correlated_response import CorrelatedDistribution, CorrelatedResponse, ForecastFunctions
from frmstan.ir.expr import Array, Expr, Function, StdNormalDraw, const
from frmstan.ir.functions.arrays import broadcast_like, dot_self, sum_elements, take, take_constant
from frmstan.ir.functions.correlations import std_multi_t_log_density
from frmstan.ir.functions.elementwise import LOG_SQRT_TWO_PI, Phi, inv_sqrt, log, sqrt, square, wrap_scipy_special
from frmstan.ir.model import Density, Distribution, Response
from frmstan.ir.prediction_hooks import NewDataContext
from frmstan.ir.schedule import align_rank
from frmstan.terms.autocor.forecast import ConditionalProcess, ForecastRows, has_observed_residuals, read_responses
from frmstan.terms.autocor.residual_covariances import ResidualCovariance
from frmstan.terms.autocor.time_index import ResidualTerm, TimeIndex

type JointLikelihood = tuple[Response, Density]

_gamma_quantile = Function("gamma_quantile", 2, wrap_scipy_special("gammaincinv"))


@dataclass(frozen=True)
class IndependentResponse:
    """A normal or Student-t response before the residual structure `term` is applied."""

    term: ResidualTerm
    response: Response
    mu: Expr
    sigma: Expr
    nu: Expr | None  # None for a normal response
    response_node: Node

    @classmethod
    def from_response(cls, term: ResidualTerm, response: Response, response_node: Node) -> IndependentResponse:
        """Wrap `response`. Raise an error at `term` if an addition term has changed its likelihood."""
        dpars, log_likelihood = response.dpars, response.likelihood.expr
        independent = cls(term, response, dpars["mu"], dpars["sigma"], dpars.get("nu"), response_node)
        if (
            log_likelihood is not independent.build_distribution(independent.mu).log_density(response.observed)
            or response.observed.depends_on_parameters
        ):
            raise term.call.build_error(
                f"{term.call.function}() cannot be combined with the response's additions. Remove one."
            )
        return independent

    def build_distribution(self, mean: Expr) -> Distribution:
        """Return the normal or Student-t distribution with the location `mean`."""
        return normal(mean, self.sigma) if self.nu is None else student_t(self.nu, mean, self.sigma)

    def make_std_normal_draw(self) -> StdNormalDraw:
        return StdNormalDraw("noise", shape=(self.response.row_count,))

    def build_student_scale(self, noise: Expr) -> Expr:
        """Transform standard normal `noise` into the random scale that makes a normal vector Student-t, or return 1."""
        return const(1) if self.nu is None else inv_sqrt(2 * _gamma_quantile(self.nu / 2, Phi(noise)) / self.nu)

    def build_standardized_errors(self) -> Expr:
        """Build independent errors with a scale of 1."""
        return self.build_student_scale(self.make_std_normal_draw()) * self.make_std_normal_draw()

    def read_responses(self, frame: ModelFrame) -> Array:
        """Return the response in the rows of `frame`, with NaN where it is missing."""
        return read_responses(frame, self.response_node, self.response.observed)

    def replace_likelihood(self, distribution: CorrelatedDistribution, log_density: Expr) -> JointLikelihood:
        """Return the response with the pointwise `distribution`, and `log_density` as the likelihood of all rows."""
        response, section = self.response, self.response.likelihood.section
        pointwise = Density("likelihood", distribution.log_density(response.observed), section=section)
        fields = vars(replace(response, distribution=distribution, likelihood=pointwise))
        joint = Density("likelihood", log_density, "", section)
        return CorrelatedResponse(**fields, independent_response=response), joint


@dataclass(frozen=True)
class WhitenedResiduals:
    """Quantities of residuals r with the covariance L L' and precision P. All except `whitened` are in row order."""

    mean: Expr  # of the response
    whitened: Expr  # L^-1 r, which is independent with an sd of 1
    cholesky_log_determinant: Expr  # log det L
    score: Expr  # P r
    precision_diagonal: Expr  # the diagonal of P
    correlate: Callable[[Expr], Expr]  # maps whitened values to residuals in row order


def sum_log_sigma(independent: IndependentResponse) -> Expr:
    """Return the sum of log sigma over the rows of `independent`."""
    sigma = independent.sigma
    return sum_elements(log(sigma)) if sigma.shape else independent.response.row_count * log(sigma)


def build_series_likelihood(
    independent: IndependentResponse,
    time_index: TimeIndex,
    training_covariance: ResidualCovariance,
    general_covariance: ResidualCovariance,
) -> JointLikelihood:
    """Give the residuals of `independent` a covariance within each series of `time_index`.

    The likelihood uses `training_covariance`. Predictions use `general_covariance`, which is the same covariance in a
    form that allows skipped time steps.
    """
    y, mu, sigma = independent.response.observed, independent.mu, independent.sigma
    define_symbol = independent.term.define_symbol
    standardized = define_symbol(
        "residual", time_index.to_time_order((y - mu) / sigma), "divided by sigma, in time order"
    )

    def whiten_residuals(covariance: ResidualCovariance) -> WhitenedResiduals:
        return WhitenedResiduals(
            mu,
            covariance.decorrelate(standardized),
            covariance.cholesky_log_determinant + sum_log_sigma(independent),
            time_index.to_row_order(covariance.multiply_by_precision(standardized)) / sigma,
            time_index.to_row_order(covariance.precision_diagonal) / square(sigma),
            lambda whitened: sigma * time_index.to_row_order(covariance.correlate(whitened)),
        )

    log_density = _build_joint_distribution(independent, whiten_residuals(training_covariance), time_index)[1]
    unconditional = _build_joint_distribution(independent, whiten_residuals(general_covariance), time_index)[0]
    expected = define_symbol("expected", broadcast_like(mu, y))
    simulated = define_symbol("simulated", unconditional.simulated_value)
    forecast = partial(_compute_forecast, independent, time_index, general_covariance)
    forecasts: ForecastFunctions = {
        expected: partial(forecast, None),
        simulated: partial(forecast, unconditional.simulated_value),
    }
    terms = _build_joint_log_density_terms(independent, time_index, general_covariance, standardized)
    distribution = CorrelatedDistribution(
        unconditional.conditional_distribution, expected, simulated, forecasts, joint_log_density_terms=terms
    )
    return independent.replace_likelihood(distribution, log_density)


def _build_joint_log_density_terms(
    independent: IndependentResponse, time_index: TimeIndex, covariance: ResidualCovariance, standardized: Expr
) -> Expr:
    """Return a term for each row, whose sum over a series is its log density at the residuals `standardized`."""
    squares = square(covariance.decorrelate(standardized))
    if independent.nu is None:
        terms = -0.5 * squares - LOG_SQRT_TWO_PI
    else:
        lengths, squared_distances = time_index.lengths, time_index.sum_by_series("sum_squares", squares)
        by_series = std_multi_t_log_density(independent.nu, lengths, squared_distances)
        terms = take(by_series / lengths, time_index.series_index)
    return time_index.to_row_order(terms - covariance.log_sds) - log(independent.sigma)


def _compute_forecast(
    independent: IndependentResponse,
    time_index: TimeIndex,
    covariance: ResidualCovariance,
    simulated: Expr | None,
    new_data: NewDataContext,
) -> Array | None:
    """Return the means of the rows of `new_data`, or the values of `simulated` if that is not None.

    Rows with a missing response are conditioned on the observed ones. Return None if no conditioning is needed.
    """
    responses = independent.read_responses(new_data.frame)
    is_missing = np.isnan(responses)
    if not is_missing.any() or not has_observed_residuals(time_index, new_data, responses):
        return None
    rows = ForecastRows.from_responses(time_index, new_data, responses)
    is_observed = np.ones(len(rows.series.sort_order), dtype=bool)
    is_observed[rows.new_indices[is_missing]] = False
    mu, sigma = (align_rank(new_data.evaluate_on_new_data(expr), 1) for expr in (independent.mu, independent.sigma))
    standardized = rows.combine_values(
        (responses - mu) / sigma, (independent.response.observed - independent.mu) / independent.sigma
    )
    conditional = ConditionalProcess(rows, covariance, standardized, is_observed)
    if simulated is None:
        return np.where(is_missing, mu + sigma * conditional.mean[:, rows.new_indices], mu)
    deviations = conditional.draw_deviations()
    if independent.nu is not None:
        deviations *= conditional.draw_student_scales(new_data.evaluate_on_training(independent.nu))
    forecast = mu + sigma * (conditional.mean + deviations)[:, rows.new_indices]
    return np.where(is_missing, forecast, new_data.evaluate_on_new_data(simulated))


def build_joint_likelihood(independent: IndependentResponse, residuals: WhitenedResiduals) -> JointLikelihood:
    """Make all rows of `independent` one multivariate normal or Student-t vector with these `residuals`."""
    return independent.replace_likelihood(*_build_joint_distribution(independent, residuals, None))


def _build_joint_distribution(
    independent: IndependentResponse, residuals: WhitenedResiduals, time_index: TimeIndex | None
) -> tuple[CorrelatedDistribution, Expr]:
    """Return each row's distribution given the other rows, and the joint log density of `residuals`.

    Each series of `time_index` is a multivariate normal or Student-t vector. If it is None, all rows form one vector.
    """
    nu, precision, whitened = independent.nu, residuals.precision_diagonal, residuals.whitened
    conditional_mean = independent.response.observed - residuals.score / precision
    if nu is None:
        simulated = residuals.mean + residuals.correlate(independent.make_std_normal_draw())
        distribution = CorrelatedDistribution(normal(conditional_mean, inv_sqrt(precision)), residuals.mean, simulated)
        constant = independent.response.row_count * LOG_SQRT_TWO_PI
        return distribution, -0.5 * dot_self(whitened) - residuals.cholesky_log_determinant - constant
    if nu.shape:
        raise independent.term.call.build_error(
            "Correlated Student-t residuals need one nu for all rows. Remove the formula for nu."
        )

    def broadcast_to_rows(by_series: Expr) -> Expr:
        return time_index.to_row_order(take(by_series, time_index.series_index)) if time_index else by_series

    dimension = time_index.lengths if time_index else independent.response.row_count
    squared_distance = time_index.sum_by_series("sum_squares", square(whitened)) if time_index else dot_self(whitened)
    conditional_nu = nu + broadcast_to_rows(dimension) - 1
    loo_squared_distance = broadcast_to_rows(squared_distance) - square(residuals.score) / precision
    conditional_scale = sqrt((nu + loo_squared_distance) / conditional_nu / precision)
    conditional = student_t(conditional_nu, conditional_mean, conditional_scale)
    noise = independent.make_std_normal_draw()
    noise_by_series = time_index.take_first_by_series(noise) if time_index else take_constant(noise, 0)
    student_scale = broadcast_to_rows(independent.build_student_scale(noise_by_series))
    simulated = residuals.mean + student_scale * residuals.correlate(independent.make_std_normal_draw())
    distribution = CorrelatedDistribution(conditional, residuals.mean, simulated)
    standardized_log_density = sum_elements(std_multi_t_log_density(nu, dimension, squared_distance))
    return distribution, standardized_log_density - residuals.cholesky_log_determinant
