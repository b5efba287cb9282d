"""Samples the correlations of `unstr()` and the residual sds in coordinates where they are nearly independent.

Let `K0` be the Cholesky factor of the working model's residual covariance, and write that of the sampled covariance as
`K = K0 B^-1`, with `B` lower triangular. The likelihood makes the entries of `B` independent, as in the Bartlett
decomposition of a Wishart matrix. The correlations' factor is `K` with its rows scaled to length 1.

- If sigma has a free value at each time, the row lengths are the sds, and the map needs no further whitening.
- Otherwise the diagonal of `B` is 1, and a linear map whitens its other entries jointly with the log sds.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from frmstan.ir.constraints.bounds import POSITIVE, REAL
from frmstan.ir.expr import Array, Data, Expr, FunctionScope, Parameter, const, get_concrete_shape, get_dim_size, let
from frmstan.ir.functions.arrays import (
    below_diagonal,
    concatenate,
    diagonal,
    dot,
    matmul,
    scale_rows,
    sum_elements,
    take_constant,
)
from frmstan.ir.functions.correlations import build_patterned_matrix, rows_dot_self, solve_lower_right
from frmstan.ir.functions.elementwise import exp, log
from frmstan.ir.functions.linalg import solve_lower
from frmstan.ir.model import Density, PopulationTerm
from frmstan.passes.analysis.linear_structure import split_coefficients, stack_columns
from frmstan.passes.plan import Plan
from frmstan.passes.reparameterize.whiten import compute_covariance_cholesky
from frmstan.passes.working_model.fit import NO_WORKING_MODEL_REASON, fit_working_model
from frmstan.passes.working_model.result import WorkingModel
from frmstan.terms.autocor.series_response import SeriesResponse

# With fewer series than this in excess of the times, the prior dominates, and it has heavy tails in these coordinates.
_MIN_EXCESS_SERIES = 5
_MAX_DENSE_TIMES = 30  # the linear map has about `time_count^4 / 4` entries
_MAX_CONDITION_NUMBER = 1e6  # of the design of the log sds, with columns of norm 1
_FUNCTION_COMMENT = (
    "The Cholesky factor of the residual covariance is that of an estimate times the inverse of B. Returns it with "
    "rows of length 1, which is the factor of the correlations, and the logs of the original lengths."
)
_DESCRIPTION = (
    "The residual correlations and sds are sampled relative to an estimate of their covariance matrix, in coordinates "
    "where they are nearly independent; their priors stay on the original scale."
)


def whiten_residual_correlations(plan: Plan) -> Plan:
    """Reparameterize the correlation matrix of each `unstr()` term in `plan`, if the data determine it."""
    for response in plan.model.responses:
        if not isinstance(response, SeriesResponse) or (factor := response.structure.correlation_cholesky) is None:
            continue
        key, fit = plan.make_choice_key("whiten cortime", response), fit_working_model(plan.model)
        if fit is None or factor not in fit.auxiliary_estimates:
            plan = plan.record_skipped_pass(key, NO_WORKING_MODEL_REASON)
            continue
        whitening = _CovarianceWhitening(response, factor, fit, _find_log_sds(plan, response, fit))
        min_count, time_count = int(whitening.counts.min()), len(whitening.counts)
        is_profitable = min_count >= time_count + _MIN_EXCESS_SERIES and (
            whitening.sd_directions is not None or time_count <= _MAX_DENSE_TIMES
        )
        reason = f"each of the {time_count} times is observed in at least {min_count:,} series"
        decision = plan.make_decision(key, (False, True), is_profitable, reason)
        plan = (whitening.apply_to(plan) if decision.value else plan).record_decision(decision, _DESCRIPTION)
    return plan


@dataclass(frozen=True)
class _LogSds:
    """The coordinates in which log sigma is linear: the coefficients of `terms`, or the log of a scalar `sigma`."""

    design: Array  # rows by coordinates
    estimates: Array
    terms: tuple[PopulationTerm, ...] = ()
    sigma: Parameter | None = None

    @property
    def coordinates(self) -> list[Expr]:
        """The coordinates in terms of the model's parameters, as scalars and vectors."""
        return [log(self.sigma)] if self.sigma else [term.coefficient for term in self.terms]

    def recover_parameters(self, vector: Expr) -> dict[Parameter, Expr]:
        """Return the model's parameters in terms of `vector`, which has all coordinates."""
        if self.sigma:
            return {self.sigma: exp(take_constant(vector, 0))}
        pairs = zip(self.coordinates, split_coefficients(vector, self.terms), strict=True)
        return {coefficient: value for coefficient, value in pairs if isinstance(coefficient, Parameter)}


def _find_log_sds(plan: Plan, response: SeriesResponse, fit: WorkingModel) -> _LogSds:
    """Return the coordinates of log sigma of `response` that `plan` still samples, with their estimates in `fit`."""
    sigma, predictor = response.independent_response.dpars["sigma"], response.predictors.get("sigma")
    row_count = get_dim_size(response.row_count)
    if isinstance(sigma, Parameter) and sigma.constraint == POSITIVE and sigma in plan.parameters:
        return _LogSds(np.ones((row_count, 1)), np.log(fit.auxiliary_estimates[sigma]), sigma=sigma)
    if predictor and response.links.get("sigma") == "log" and f"whiten {predictor.prefix}" not in plan.fixed_choices:
        terms = tuple(fit.population_terms.get(predictor, ()))
        if terms and all(term.coefficient in plan.parameters for term in terms):
            design = stack_columns([term.covariate for term in terms], row_count)
            norms = np.linalg.norm(design, axis=0)
            if norms.all() and len(norms) <= row_count and np.linalg.cond(design / norms) < _MAX_CONDITION_NUMBER:
                return _LogSds(design, fit.coefficients[fit.get_coefficient_range(predictor)], terms)
    return _LogSds(np.empty((row_count, 0)), np.empty(0))


class _CovarianceWhitening:
    """The change of variables for the correlations' Cholesky `factor` of `response` and for `log_sds`."""

    def __init__(self, response: SeriesResponse, factor: Parameter, fit: WorkingModel, log_sds: _LogSds) -> None:
        self._factor, self._log_sds, self._structure = factor, log_sds, response.structure
        self._estimate, self._time_count = fit.auxiliary_estimates[factor][0], get_concrete_shape(factor)[0]
        self._design = log_sds.design[self._structure.time_index.training_series.sort_order]
        self._indicators = np.eye(self._time_count)[self._structure.time_codes]
        self.counts = self._indicators.sum(axis=0)  # of the series that are observed at each time
        self._mean_design = self._indicators.T @ self._design / self.counts[:, None]
        self._rows, self._columns = np.tril_indices(self._time_count, -1)

    @cached_property
    def sd_directions(self) -> Array | None:
        """The changes of the log sd coordinates that add 1 to log sigma at one time each, if they all exist."""
        if self._design.shape[1] < self._time_count:
            return None
        directions = np.linalg.lstsq(self._design, self._indicators)[0]
        return directions if np.allclose(self._design @ directions, self._indicators, rtol=0, atol=1e-8) else None

    def apply_to(self, plan: Plan) -> Plan:
        """Return `plan` with the change of variables and its log-Jacobian."""
        directions = self.sd_directions
        removed, added, log_jacobian, constant = (
            self._build_linear_map() if directions is None else self._build_bartlett_map(directions)
        )
        density = Density(
            "jacobian", log_jacobian, "log-Jacobian of the covariance's coordinates", self._factor.section
        )
        return plan.reparameterize(removed, added, log_jacobian + constant).replace_density(density, density)

    def _build_bartlett_map(
        self, directions: Array
    ) -> tuple[dict[Parameter, Expr], dict[Parameter, Expr], Expr, float]:
        """Return the map and its inverse, and the variable and constant parts of its log-Jacobian, with free sds.

        The coordinates of the log sds are `directions` times the log row lengths of `K`, plus contrasts within times.
        """
        size, log_sds, define_symbol = self._time_count, self._log_sds, self._structure.time_index.term.define_symbol
        estimate = np.exp(self._mean_design @ log_sds.estimates)[:, None] * self._estimate
        scales = np.concatenate([2 * self.counts, self.counts[self._rows]]) ** -0.5
        scale_data = self._make_data("bartlett_scale", scales, "approximate posterior sds of the entries of B")
        z = self._make_parameter(
            "z_covariance", len(scales), "log diagonal of B, then its lower triangle; standardized"
        )
        entries = define_symbol("bartlett_entries", scale_data * z)
        log_diagonal = define_symbol("log_diagonal_B", take_constant(entries, range(size)))
        estimate_data = self._make_data(
            "L_covariance_estimate", estimate, "Cholesky factor of the estimated covariance"
        )
        factor, log_lengths = self._normalize_rows(
            estimate_data, exp(log_diagonal), take_constant(entries, range(size, len(scales)))
        )
        model_coordinates = concatenate(log_sds.coordinates)
        model_sds = exp(matmul(self._make_data("mean_design", self._mean_design), model_coordinates))
        bartlett = solve_lower(scale_rows(model_sds, self._factor), estimate_data)
        added = {z: concatenate([log(diagonal(bartlett)), below_diagonal(bartlett)]) / scale_data}
        comment = "maps the log sd at each time to the coefficients of sigma"
        coordinates, basis = matmul(self._make_data("sd_directions", directions, comment), log_lengths), directions
        if contrast_count := len(directions) - size:
            contrasts = np.linalg.svd(self._mean_design)[2][size:].T
            contrasts = contrasts @ compute_covariance_cholesky(contrasts.T @ self._within_information @ contrasts)
            basis = np.hstack([directions, contrasts])
            projection = np.linalg.inv(basis)[size:]
            w = self._make_parameter("z_sd_contrasts", contrast_count, "variation of log sigma within times; whitened")
            center = self._make_data("sd_contrast_center", projection @ log_sds.estimates, "estimate of that variation")
            coordinates += matmul(self._make_data("sd_contrasts", contrasts, "its basis"), center + w)
            added[w] = matmul(self._make_data("projection", projection), model_coordinates) - center
        removed = {self._factor: factor} | log_sds.recover_parameters(define_symbol("log_sd_coefficients", coordinates))
        # Inverting B contributes diag(B)^-(size + 1), and row i of K has i entries that scale with its length.
        exponents = np.arange(size) + 2.0
        log_jacobian = -(size + 1) * sum_elements(log_diagonal) - dot(const(exponents.tolist()), log_lengths)
        constant = exponents @ np.log(np.diag(estimate)) + np.log(scales).sum() + np.linalg.slogdet(basis)[1]
        return removed, added, log_jacobian, float(constant)

    def _build_linear_map(self) -> tuple[dict[Parameter, Expr], dict[Parameter, Expr], Expr, float]:
        """Return the results of `_build_bartlett_map` for a `B` with a unit diagonal."""
        log_sds, entry_count = self._log_sds, len(self._rows)
        whitening = compute_covariance_cholesky(self._compute_information())
        z = self._make_parameter("z_covariance", len(whitening), "lower triangle of B, and log sds; whitened")
        center = self._make_data(
            "covariance_center",
            np.append(np.zeros(entry_count), log_sds.estimates),
            "estimates of the entries of B and the log sds",
        )
        comment = "Cholesky factor of their approximate posterior covariance"
        values = center + matmul(self._make_data("covariance_whitening", whitening, comment), z)
        values = self._structure.time_index.term.define_symbol("covariance_coordinates", values)
        estimate = self._make_data(
            "L_correlation_estimate", self._estimate, "Cholesky factor of the estimated correlations"
        )
        factor, log_lengths = self._normalize_rows(estimate, None, take_constant(values, range(entry_count)))
        exponents = np.arange(self._time_count) + 2.0
        removed, log_jacobian = {self._factor: factor}, -dot(const(exponents.tolist()), log_lengths)
        if log_sds.estimates.size:
            coordinates = let("log_sd_coefficients", take_constant(values, range(entry_count, len(whitening))))
            removed |= log_sds.recover_parameters(coordinates)
            log_jacobian += take_constant(coordinates, 0) if log_sds.sigma else 0
        bartlett = solve_lower(scale_rows(diagonal(estimate) / diagonal(self._factor), self._factor), estimate)
        deviations = concatenate([below_diagonal(bartlett), *log_sds.coordinates]) - center
        added = {z: matmul(self._make_data("inverse", np.linalg.inv(whitening)), deviations)}
        constant = exponents @ np.log(np.diag(self._estimate)) + np.log(np.diag(whitening)).sum()
        return removed, added, log_jacobian, float(constant)

    def _normalize_rows(self, estimate: Expr, diagonal_entries: Expr | None, lower_entries: Expr) -> tuple[Expr, Expr]:
        """Return `K = estimate B^-1` with rows of length 1, and the log of their original lengths.

        `B` has `lower_entries` in row-major order, and `diagonal_entries`, which default to 1.
        """
        term, size = self._structure.time_index.term, self._time_count
        pattern = np.diag(np.ones(size, dtype=int) if diagonal_entries is None else np.arange(1, size + 1))
        pattern[self._rows, self._columns] = pattern.max() + 1 + np.arange(len(self._rows))
        entries = concatenate([diagonal_entries or const(1), lower_entries])
        name, comment = term.predictor_builder.format_name("bartlett_index"), "arranges the entries of B"
        bartlett = build_patterned_matrix(0, entries, pattern, name, comment, term.section)
        bartlett = term.define_symbol("B", bartlett, "lower triangular; the identity at the estimate")
        factor = term.define_symbol("L_covariance", solve_lower_right(estimate, bartlett))
        scope = FunctionScope(
            "compute_correlation_factor", _FUNCTION_COMMENT, section=term.section, result_name="factor"
        )
        format_name = term.predictor_builder.format_name
        log_lengths = let(format_name("log_row_length"), 0.5 * log(rows_dot_self(factor)), scope=scope)
        return let(format_name("L_normalized"), scale_rows(exp(-log_lengths), factor), scope=scope), log_lengths

    @cached_property
    def _within_information(self) -> Array:
        """The Fisher information of the log sd coordinates from the variation of their design within times."""
        series, codes = self._structure.time_index.training_series, self._structure.time_codes
        deviations, correlations = self._design - self._mean_design[codes], self._estimate @ self._estimate.T
        information = np.zeros((deviations.shape[1],) * 2)
        for indices in series.group_by_pattern(codes):
            rows = series.start_indices[indices][:, None] + np.arange(series.lengths[indices[0]])
            block = correlations[np.ix_(codes[rows[0]], codes[rows[0]])]
            weights = np.eye(len(block)) + block * np.linalg.inv(block)
            information += np.tensordot(deviations[rows], weights @ deviations[rows], axes=((0, 1), (0, 1)))
        return information

    def _compute_information(self) -> Array:
        """Return the Fisher information of the lower triangle of a unit-diagonal `B` and the log sd coordinates.

        A coordinate changes the covariance's factor by `dK`. Each series that is observed at time i adds 1 to the
        information of each entry in row i of `K0^-1 dK`, and 2 on the diagonal.
        """
        size, estimate, entry_count = self._time_count, self._estimate, len(self._rows)
        # Entry (i, j) of B changes the log length of row t of K by -K0[t, i] K0[t, j], which the normalization undoes.
        log_scale_changes = np.hstack([estimate[:, self._rows] * estimate[:, self._columns], self._mean_design])
        changes = np.linalg.solve(estimate, log_scale_changes.T[:, :, None] * estimate)
        changes[np.arange(entry_count), self._rows, self._columns] -= 1
        jacobian = (changes * np.sqrt(self.counts[:, None] * (np.tri(size) + np.eye(size)))).reshape(len(changes), -1)
        information = jacobian @ jacobian.T
        information[entry_count:, entry_count:] += self._within_information
        return information

    def _make_parameter(self, name: str, size: int, comment: str) -> Parameter:
        term = self._structure.time_index.term
        return Parameter(
            term.predictor_builder.format_name(name), REAL, shape=(size,), comment=comment, section=term.section
        )

    def _make_data(self, name: str, values: Array, comment: str = "") -> Data:
        term = self._structure.time_index.term
        return Data(
            term.predictor_builder.format_name(name), values, shape=values.shape, comment=comment, section=term.section
        )
