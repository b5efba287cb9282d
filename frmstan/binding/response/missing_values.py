"""`y | mi()` and `y | mi(sdy)`: the latent response values, their densities, and the observed-data likelihood."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from frmstan.binding.response.additions import read_truncation_bound
from frmstan.binding.response.columns import describe_first_invalid_row
from frmstan.binding.response.response_spec import ResponseSpec
from frmstan.data.model_frame import ModelFrame
from frmstan.families.distributions.continuous import normal
from frmstan.families.family import Family
from frmstan.ir.constraints.bounds import Bounds
from frmstan.ir.expr import Array, Data, Expr, Parameter, Size, Symbol, is_call_to, let
from frmstan.ir.functions.arrays import concatenate, take
from frmstan.ir.functions.elementwise import equal, sqrt, square, where
from frmstan.ir.model import Density, Variable
from frmstan.ir.notation import Notation
from frmstan.terms.builder import ModelBuilder
from frmstan.terms.imputed_response import ImputedResponse

_SECTION = "missing values"


def bind_imputed_response(
    response_spec: ResponseSpec, family: Family, observed: Data, has_cyclic_dependency: bool, builder: ModelBuilder
) -> ImputedResponse:
    """Add the latent values of the response `observed` to `builder`: all rows with `sdy`, else the missing ones."""
    is_missing, complete_name = np.isnan(observed.value), f"{observed.name}_complete"
    if is_missing.all():
        raise response_spec.response.build_error("This response is missing in every row. Remove it from the model.")
    bounds = _compute_latent_bounds(response_spec, family, builder.frame)
    if response_spec.get_addition_argument("mi", "sdy"):
        encode = partial(_read_measurement_sd, response_spec, observed)
        measurement_sd = builder.make_row_data(
            "sdy", encode, lower=0, comment=f"measurement sd of {observed.name}", section=_SECTION
        )
        true_values = _add_latent_values("Yl", builder.row_count, np.arange(len(is_missing)), bounds, builder)
        complete, symbol = let(complete_name, true_values), Symbol(f"{observed.name}_true", shape=observed.shape)
        measurement = normal(symbol, measurement_sd).to_notation(observed)
        note = f"where it is observed; sdy is {response_spec.get_addition_argument('mi', 'sdy')}"
        builder.annotate(complete, Notation("{} ~ {}", observed, measurement, note=note), display=symbol)
        return ImputedResponse(observed, measurement_sd, complete, lambda values: values, has_cyclic_dependency)
    if not is_missing.any():
        complete = let(complete_name, observed)
        builder.annotate(complete, display=observed)
        return ImputedResponse(observed, None, complete, None, has_cyclic_dependency)
    missing_rows = _make_row_indices(is_missing, f"{observed.name}_missing")
    observed_rows = _make_row_indices(~is_missing, f"{observed.name}_observed")
    missing_values = _add_latent_values("Ymi", missing_rows.shape[0], missing_rows.value, bounds, builder)
    observed_values = Data(
        f"{observed.name}_observed",
        observed.value[~is_missing],
        shape=observed_rows.shape,
        comment=f"{observed.name}, where it is not missing",
        section=_SECTION,
    )
    order = np.argsort(np.concatenate([observed_rows.value, missing_rows.value]))
    comment = "index into the observed values followed by the missing values"
    index = Data(f"{observed.name}_index", order, shape=observed.shape, kind="index", comment=comment, section=_SECTION)
    complete = let(complete_name, take(concatenate([observed_values, missing_values]), index))
    note = f"The missing values of {observed.name} are parameters, with the distribution in the likelihood."
    builder.annotate(complete, Notation("", note=note), display=observed)
    return ImputedResponse(observed, None, complete, lambda values: take(values, missing_rows), has_cyclic_dependency)


def build_measurement_densities(imputed: ImputedResponse) -> list[Density]:
    """Return the density of the measurements of `imputed` given its true values. Without `sdy` the list is empty."""
    if imputed.measurement_sd is None:
        return []
    y, true_values, sd = imputed.observed, imputed.complete_values, imputed.measurement_sd
    if (is_missing := np.isnan(y.value)).any():
        observed_rows = _make_row_indices(~is_missing, f"{y.name}_observed")
        distribution = normal(take(true_values, observed_rows), take(sd, observed_rows))
        log_density = distribution.log_density(take(y, observed_rows))
    else:
        log_density = normal(true_values, sd).log_density(y)
    return [Density("likelihood", log_density, "measurement error", "likelihood")]


def build_observed_log_lik(imputed: ImputedResponse, build_log_lik: Callable[[Expr], Expr]) -> Expr:
    """Return each row's log likelihood of the observed value of `imputed`, or 0 where it is missing.

    `build_log_lik` ignores measurement error. With measurement error, the true value of a normal response is
    marginalized out; for other families the likelihood is conditional on it.
    """
    y, sd = imputed.observed, imputed.measurement_sd
    log_lik = build_log_lik(y)
    if sd is not None and is_call_to(log_lik, normal.log_density):
        log_lik = normal(log_lik.args[1], sqrt(square(log_lik.args[2]) + square(sd))).log_density(y)
    elif sd is not None:
        log_lik = normal(imputed.complete_values.definition, sd).log_density(y)
    return where(equal(y, y), log_lik, 0)


def _make_row_indices(mask: Array, name: str) -> Data:
    """Create the data `rows_<name>`, with the indices at which `mask` is true."""
    size = Size(f"N_{name}", int(mask.sum()), f"rows with {name}")
    return Data(
        f"rows_{name}", np.flatnonzero(mask), shape=(size,), kind="index", comment=size.comment, section=_SECTION
    )


def _add_latent_values(class_: str, size: Any, row_indices: Array, bounds: Bounds, builder: ModelBuilder) -> Parameter:
    """Add and report a vector parameter of `class_` within `bounds`, with an element for each of `row_indices`."""
    values = Parameter(builder.format_name(class_), bounds, shape=(size,), section=_SECTION)
    builder.add_parameter(values)
    labels = tuple(f"{values.name}[{number}]" for number in builder.get_row_numbers()[row_indices])
    builder.add_variable(Variable(class_, values, labels))
    return values


def _compute_latent_bounds(response_spec: ResponseSpec, family: Family, frame: ModelFrame) -> Bounds:
    """Return the intersection of the support of `family` with the truncation bounds of `response_spec`."""
    lower, upper = (read_truncation_bound(response_spec, name, frame) for name in ("lb", "ub"))
    if (lower != lower[0]).any() or (upper != upper[0]).any():
        raise response_spec.response.build_error(
            "With mi(), trunc() needs the same bounds in every row. Write them as numbers."
        )
    return Bounds(max(family.support.lower, float(lower[0])), min(family.support.upper, float(upper[0])))


def _read_measurement_sd(response_spec: ResponseSpec, observed: Data, frame: ModelFrame) -> Array:
    """Return `sdy` in each row of `frame`, or an unused 1 where `observed` is missing. It may be 0 in new data."""
    assert observed.encode is not None
    node, is_missing = response_spec.additions["mi"]["sdy"], np.isnan(observed.encode(frame))
    values = np.where(is_missing, 1.0, frame.evaluate_nullable(node))
    if (is_invalid := ~(np.isfinite(values) & (values > 0 if frame is frame.training_frame else values >= 0))).any():
        invalid_row = describe_first_invalid_row(values, is_invalid, node, frame)
        raise node.build_error(f"The sd of a measurement error must be positive, but {invalid_row}.")
    return values
