"""The mathematical notation of the residual structures."""

from dataclasses import replace

from frmstan.families.distributions.continuous import normal
from frmstan.formula.literals import read_flag
from frmstan.ir.expr import Expr, Symbol, get_concrete_shape
from frmstan.ir.functions.arrays import tcrossprod
from frmstan.ir.notation import (
    Notation,
    describe_call,
    describe_multivariate,
    describe_scaled_matrix,
)
from frmstan.terms.autocor.joint_likelihood import IndependentResponse
from frmstan.terms.autocor.time_index import ResidualTerm


def describe_correlated_response(independent: IndependentResponse) -> list[Notation]:
    """Return the statements for the response of `independent` under its residual structure."""
    term, y, mu = independent.term, independent.response.observed, independent.mu
    errors = Symbol(term.predictor_builder.format_name("e"), shape=y.shape)
    if term.call.function == "sar":
        weights = str(term.arguments["M"])
        noise = describe_multivariate(0, describe_scaled_matrix(independent.sigma, Notation("I")), independent.nu)
        if "lagsar" in term.parameters:
            statement = Notation("{} = {} * {} {} + {} + {}", y, term.parameters["lagsar"], weights, y, mu, errors)
        else:
            rho = term.parameters["errorsar"]
            statement = Notation("{} - {} = {} * {} ({} - {}) + {}", y, mu, rho, weights, y, mu, errors)
        note = f"vectors over all rows; {weights} is the matrix of spatial weights"
        return [Notation("{:all}", statement, note=note), Notation("{:all} ~ {}", errors, noise)]
    if _is_regression_on_errors(term):
        mean = _describe_lags(term, "ar", errors) if "ar" in term.parameters else 0
        sigma, nu = independent.sigma, independent.nu
        innovation = (
            describe_call("normal", [("mean", mean), ("sd", sigma)])
            if nu is None
            else describe_call("student_t", [("df", nu), ("location", mean), ("scale", sigma)])
        )
        return [
            Notation("{} = {} + {}", y, mu, _describe_filtered_errors(term, "ma", errors), note=_describe_series(term)),
            Notation("{} ~ {}", errors, innovation),
        ]
    matrix, definitions = _describe_series_matrix(term)
    distribution = describe_multivariate(mu, describe_scaled_matrix(independent.sigma, matrix), independent.nu)
    return [Notation("{:all} ~ {:all}", y, distribution, note=_describe_series(term)), *definitions]


def describe_latent_residuals(term: ResidualTerm, residuals: Symbol) -> list[Notation]:
    """Return the statements for the latent `residuals` that `term` adds to a predictor."""
    sd, note = term.parameters["sderr"], _describe_series(term)
    if _is_regression_on_errors(term):
        errors = replace(residuals, name=term.predictor_builder.format_name("err"))
        return [
            Notation("{} = {}", residuals, _describe_filtered_errors(term, "ar", errors), note=note),
            Notation("{} ~ {}", errors, normal(0, sd).to_notation(errors)),
        ]
    matrix, definitions = _describe_series_matrix(term)
    distribution = describe_multivariate(0, describe_scaled_matrix(sd, matrix))
    return [Notation("{:all} ~ {}", residuals, distribution, note=note), *definitions]


def _is_regression_on_errors(term: ResidualTerm) -> bool:
    """Return whether `term` is an ARMA term without `cov = TRUE`."""
    return bool({"ar", "ma"} & set(term.parameters)) and not read_flag(term.arguments.get("cov"), False)


def _describe_series(term: ResidualTerm) -> str:
    """Return the note that says which rows form a series of `term`, and in which order."""
    if term.call.function == "fcor":
        return "vectors over all rows"
    group, time = term.arguments.get("gr"), term.arguments.get("time")
    note = ("over all rows" if group is None else f"within each level of {group}") + (f", by {time}" if time else "")
    if _is_regression_on_errors(term):
        return f"{note}; i - k is k time steps earlier, and errors before the first time are 0"
    return f"vectors {note}"


def _describe_lags(term: ResidualTerm, class_: str, errors: Symbol) -> Notation:
    """Return the sum of the earlier `errors`, weighted by the coefficients of `term` that have `class_`."""
    coefficients = term.parameters[class_]
    if get_concrete_shape(coefficients) == (1,):
        return Notation("{:all}[1] * {:all}[i - 1]", coefficients, errors)
    note = f"{class_} has the lags k = 1 to {get_concrete_shape(coefficients)[0]}"
    return Notation("sum[k]({:k} * {:all}[i - k])", coefficients, errors, note=note)


def _describe_filtered_errors(term: ResidualTerm, class_: str, errors: Symbol) -> Notation:
    """Return `errors`, plus their weighted lags if `term` has coefficients of `class_`."""
    if class_ not in term.parameters:
        return Notation("{}", errors)
    return Notation("{} + {}", errors, _describe_lags(term, class_, errors))


def _describe_series_matrix(term: ResidualTerm) -> tuple[Expr | str, list[Notation]]:
    """Return the covariance matrix of a series of `term` for a scale of 1, and the statements that define it."""
    parameters, matrix = term.parameters, Symbol(term.predictor_builder.format_name("C"))
    if term.call.function == "fcor":
        return str(term.arguments["M"]), []
    if "cosy" in parameters:
        return matrix, [Notation("{}[t, u] = {}", matrix, parameters["cosy"], note="for t != u; the diagonal is 1")]
    if "cortime" in parameters:
        note = "the rows and columns of the times of the series"
        return matrix, [Notation("{}[t, u] = {}[t, u]", matrix, tcrossprod(parameters["cortime"]), note=note)]
    process = Notation("w[t]")
    if "ma" in parameters:
        process = Notation("{} + {:all}[1] * w[t - 1]", process, parameters["ma"])
    if "ar" in parameters:
        process = Notation("{:all}[1] * v[t - 1] + {}", parameters["ar"], process)
    note = "v is stationary, and w is white noise with variance 1"
    return matrix, [Notation('{}[t, u] = cov(v[t], v[u]), "with" v[t] = {}', matrix, process, note=note)]
