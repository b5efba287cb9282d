"""`ar()`, `ma()` and `arma()`: a regression on earlier residuals, or with `cov = TRUE` a stationary process."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from frmstan.formula.literals import read_flag, read_integer
from frmstan.ir.constraints.bounds import Bounds
from frmstan.ir.correlated_response import CorrelatedDistribution, ForecastFunctions
from frmstan.ir.expr import Array, Expr, const, get_concrete_shape, sum_exprs
from frmstan.ir.functions.arrays import broadcast_like, column, concatenate, take_constant
from frmstan.ir.functions.elementwise import log, sqrt
from frmstan.ir.prediction_hooks import NewDataContext
from frmstan.ir.schedule import align_rank
from frmstan.priors.resolver import DefaultPrior
from frmstan.terms.autocor.forecast import ForecastRows, has_observed_residuals
from frmstan.terms.autocor.functions import arma_moments, invert_moving_average, run_arma_kalman_filter
from frmstan.terms.autocor.joint_likelihood import IndependentResponse, JointLikelihood
from frmstan.terms.autocor.residual_covariances import InnovationsAlgorithm
from frmstan.terms.autocor.series import TimeSeriesLayout
from frmstan.terms.autocor.time_index import CONSECUTIVE_ROWS_REMEDY, TimeIndex

SKIPPED_ROWS_REMEDY = "Add a row for each skipped time to the new data, with a missing response."
_MAX_LAG = 1000


@dataclass(frozen=True)
class ArmaStructure:
    """The coefficient vectors of an ARMA term. `ar` or `ma` is None if its order is 0."""

    time_index: TimeIndex
    ar: Expr | None
    ma: Expr | None
    is_stationary: bool  # the argument `cov`

    @classmethod
    def from_time_index(cls, time_index: TimeIndex, is_latent: bool) -> ArmaStructure:
        """Validate the term of `time_index` and add its coefficients. `is_latent` is true for latent residuals."""
        term, series = time_index.term, time_index.training_series
        call, is_stationary = term.call, read_flag(term.arguments.get("cov"), False)
        p, q = (
            read_integer(term.arguments[name], 0, _MAX_LAG) if name in term.arguments else int(class_ in call.function)
            for name, class_ in (("p", "ar"), ("q", "ma"))
        )
        max_length = series.lengths.max()
        if not 0 < max(p, q) < max_length:
            raise call.build_error(
                f"The order must be at least 1, and below the length of the longest series, {max_length}."
            )
        if is_stationary and max(p, q) > 1:
            raise call.build_error("With cov = TRUE, p and q can be at most 1. Lower them, or remove cov.")
        if is_latent and q and not is_stationary:
            raise call.build_error("This family uses latent residuals, so a moving average needs cov = TRUE.")
        if is_latent and not is_stationary and series.skipped_steps.any():
            raise call.build_error(
                f"The series skip time points, so this family needs cov = TRUE. {CONSECUTIVE_ROWS_REMEDY}"
            )
        default_prior = (
            DefaultPrior(domain=Bounds(-1, 1))
            if is_stationary
            else DefaultPrior(bounds=Bounds(-1, 1) if is_latent else None)
        )
        ar, ma = (
            term.add_vector(class_, default_prior, order) if order else None for class_, order in (("ar", p), ("ma", q))
        )
        return cls(time_index, ar, ma, is_stationary)

    def build_autoregression(self, errors: Expr) -> Expr:
        """Return the sum of the lagged `errors`, which are in time order, weighted by the `ar` coefficients."""
        if self.ar is None:
            return const(0)
        lags = range(get_concrete_shape(self.ar)[0])
        return sum_exprs(take_constant(self.ar, lag) * self.time_index.lag_values(errors, lag + 1) for lag in lags)

    def _build_errors(self, residuals: Expr) -> Expr:
        """Return the errors whose moving average is `residuals`."""
        time_index = self.time_index
        if self.ma is None:
            return residuals
        return time_index.term.define_symbol("errors", invert_moving_average(residuals, self.ma, time_index.positions))

    def decorrelate(self, time_index: TimeIndex, residuals: Expr) -> tuple[Expr, Expr]:
        """Return the innovations of `residuals` in the series of `time_index`, divided by their sds, and the log sds.

        The sds are relative to sigma, and are 1 unless time steps are skipped. This applies without `cov = TRUE`.
        """
        structure = replace(self, time_index=time_index)
        if self.time_index.training_series.skipped_steps.any():
            means, variances = structure._build_moments(residuals)
            return (residuals - means) / sqrt(variances), 0.5 * log(variances)
        errors = structure._build_errors(residuals)
        return errors - structure.build_autoregression(errors), const(0)

    def build_conditional_likelihood(self, independent: IndependentResponse) -> JointLikelihood:
        """Replace the likelihood of `independent` by one whose means depend on the series' earlier responses."""
        time_index, define_symbol = self.time_index, independent.term.define_symbol
        residuals = define_symbol(
            "residual", time_index.to_time_order(independent.response.observed - independent.mu), "in time order"
        )
        time_ordered = replace(
            independent,
            sigma=time_index.to_time_order(independent.sigma),
            nu=independent.nu and time_index.to_time_order(independent.nu),
        )
        sd, remedy = independent.sigma, "Use cov = TRUE. " + CONSECUTIVE_ROWS_REMEDY
        if self._check_skipped_steps(time_index.training_series, independent, remedy):
            residual_means, variances = self._build_moments(residuals)
            distribution = replace(time_ordered, sigma=sd * sqrt(variances)).build_distribution(residual_means)
            log_density = distribution.log_density(residuals)
            sd *= time_index.to_row_order(sqrt(variances))
        else:
            errors = self._build_errors(residuals)
            log_density = time_ordered.build_distribution(self.build_autoregression(errors)).log_density(errors)
            residual_means = residuals - errors + self.build_autoregression(errors)

        expected = define_symbol("expected", independent.mu + time_index.to_row_order(residual_means))
        sd = define_symbol("conditional_sd", broadcast_like(sd, expected))
        simulated = define_symbol("simulated", expected + sd * independent.build_standardized_errors())
        forecasts: ForecastFunctions = {
            expected: partial(self._forecast_means, independent),
            sd: partial(self._forecast_sds, independent),
            simulated: partial(self._forecast_responses, independent, expected),
        }
        conditional = replace(independent, sigma=sd).build_distribution(expected)
        return independent.replace_likelihood(
            CorrelatedDistribution(conditional, expected, simulated, forecasts, True), log_density
        )

    @property
    def _coefficient_vectors(self) -> list[Expr]:
        """The vectors `ar` and `ma`, with a single zero for one that is absent."""
        return [const([0]) if vector is None else vector for vector in (self.ar, self.ma)]

    def _build_moments(self, residuals: Expr) -> tuple[Expr, Expr]:
        """Return the mean and relative variance of `residuals` given the earlier ones, allowing for skipped steps."""
        time_index = self.time_index
        order = max(get_concrete_shape(vector)[0] for vector in self._coefficient_vectors)
        if order == 1:
            algorithm = InnovationsAlgorithm.from_time_index(time_index, self.ar, self.ma, is_stationary=False)
            return residuals - algorithm.compute_innovations(residuals), algorithm.variance
        ar, ma = (
            concatenate([vector, const([0] * padding)])
            if (padding := order - get_concrete_shape(vector)[0])
            else vector
            for vector in self._coefficient_vectors
        )
        # Data of the kind "index" is 1-based in Stan, so both values are larger by 1 there.
        positions = time_index.make_data(
            "position", lambda series: series.positions, kind="index", comment="position within the series"
        )
        steps = time_index.make_data(
            "steps", lambda series: series.skipped_steps, kind="index", comment="time steps since the previous row"
        )
        moments = time_index.term.define_symbol("moments", arma_moments(residuals, ar, ma, positions, steps))
        return column(moments, 0), column(moments, 1)

    def _check_skipped_steps(self, series: TimeSeriesLayout, independent: IndependentResponse, remedy: str) -> bool:
        """Check whether `series` skips time steps. Raise an error with `remedy` if they cannot be marginalized out."""
        call, max_skipped = self.time_index.term.call, int(series.skipped_steps.max())
        if max_skipped and (independent.nu is not None or independent.sigma.shape):
            cause = "the student family" if independent.nu is not None else "a formula for sigma"
            raise call.build_error(
                f"The series skip time points, which {call.function}() does not support with {cause}. {remedy}"
            )
        if max_skipped > _MAX_LAG:
            raise call.build_error(
                f"A series skips {max_skipped:,} consecutive time points, and the limit is {_MAX_LAG:,}. {remedy}"
            )
        return max_skipped > 0

    def _prepare_filter(
        self, independent: IndependentResponse, new_data: NewDataContext
    ) -> tuple[ForecastRows, Array, Callable[..., tuple[Array, Array]]]:
        """Return the joined rows for `new_data`, their residuals with NaN where missing, and their Kalman filter."""
        responses = independent.read_responses(new_data.frame)
        rows = ForecastRows.from_responses(self.time_index, new_data, responses)
        self._check_skipped_steps(rows.series, independent, SKIPPED_ROWS_REMEDY)
        means = align_rank(new_data.evaluate_on_new_data(independent.mu), 1)
        residuals = rows.combine_values(responses - means, independent.response.observed - independent.mu)
        variances = np.square(rows.combine_values(new_data.evaluate_on_new_data(independent.sigma), independent.sigma))
        ar, ma = map(new_data.evaluate_on_training, self._coefficient_vectors)
        run_filter = partial(
            run_arma_kalman_filter,
            variances=variances,
            ar=ar,
            ma=ma,
            positions=rows.series.positions,
            skipped_steps=rows.series.skipped_steps,
        )
        return rows, residuals, run_filter

    def _forecast_means(self, independent: IndependentResponse, new_data: NewDataContext) -> Array:
        """Return the mean of each row of `new_data` given the earlier observed responses."""
        means = align_rank(new_data.evaluate_on_new_data(independent.mu), 1)
        if not has_observed_residuals(self.time_index, new_data, independent.read_responses(new_data.frame)):
            return means + np.zeros((new_data.ndraws, new_data.frame.row_count))
        rows, residuals, run_filter = self._prepare_filter(independent, new_data)
        return means + run_filter(residuals)[0][:, rows.new_indices]

    def _forecast_sds(self, independent: IndependentResponse, new_data: NewDataContext) -> Array:
        """Return the scale of each row of `new_data` given the earlier observed responses."""
        rows, residuals, run_filter = self._prepare_filter(independent, new_data)
        return np.sqrt(run_filter(residuals)[1][:, rows.new_indices])

    def _forecast_responses(self, independent: IndependentResponse, expected: Expr, new_data: NewDataContext) -> Array:
        """Simulate the rows of `new_data` as `expected` plus the forecast errors of an unconditional simulation."""
        rows, residuals, run_filter = self._prepare_filter(independent, new_data)
        shocks = rows.draw_std_normal()
        if independent.nu is not None:
            nu = rows.combine_values(new_data.evaluate_on_new_data(independent.nu), independent.nu)
            shocks = new_data.rng.standard_t(nu)
        means, variances = run_filter(residuals, shocks=shocks)
        path = means + np.sqrt(variances) * shocks
        errors = path - run_filter(np.where(np.isnan(residuals), np.nan, path))[0]
        return new_data.evaluate_on_new_data(expected) + errors[:, rows.new_indices]
