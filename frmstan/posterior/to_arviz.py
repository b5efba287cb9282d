"""Export of a posterior as an ArviZ `DataTree`."""

import json
from collections.abc import Iterable, Mapping, Sequence
from operator import methodcaller
from typing import Any

import numpy as np
import xarray as xr
from arviz_base import from_dict, ndarray_to_dataarray

from frmstan.binding.submodel import Submodel
from frmstan.draws import prior_draws
from frmstan.draws.auxiliary import get_prior_labels
from frmstan.draws.columns import DrawColumns, make_extra_variable
from frmstan.draws.container import Draws
from frmstan.draws.edits import PRIOR_DENSITY
from frmstan.draws.tables import get_log_prior
from frmstan.formula.syntax import find_variable_names
from frmstan.ir.correlated_response import CorrelatedDistribution
from frmstan.ir.expr import Array, get_concrete_shape
from frmstan.posterior.arviz_data import (
    build_constant_data,
    build_response_dimensions,
    get_array_name,
    has_shared_rows,
)
from frmstan.posterior.arviz_layout import (
    METADATA_GROUP,
    SAMPLE_DIMS,
    SAMPLER_STATS,
    ArrayLayout,
    Dimension,
    build_label_layouts,
    build_layouts,
    escape_name,
)
from frmstan.posterior.from_arviz import compute_log_densities
from frmstan.prediction.context import PredictionContext
from frmstan.prediction.predict import compute_log_lik, simulate_responses
from frmstan.version import __version__

type ArvizGroup = dict[str, xr.DataArray]


def build_prior_groups(prior: Draws, seed: int | None) -> dict[str, ArvizGroup]:
    """Return the `prior` group of the joint prior draws `prior`, and the `prior_predictive` group simulated from it."""
    return {"prior": _build_parameters(prior), "prior_predictive": _build_predictive(prior, seed, is_prior=True)}


def build_tree(
    draws: Draws, log_likelihood: bool, predictive: bool, seed: int | None, prior_groups: Mapping[str, ArvizGroup]
) -> xr.DataTree:
    """Convert `draws` to a tree. `prior_groups` is the result of `build_prior_groups`, or empty.

    `log_likelihood` adds the pointwise log likelihood, and `predictive` adds responses simulated with `seed`.
    """
    submodels = list(draws.model.submodels.values())
    dimensions, constant_data = build_response_dimensions(submodels), {}
    for name, (values, axes) in build_constant_data(submodels, dimensions).items():
        constant_data[name] = _build_array(values, axes)
    has_model_priors = draws.edit.allows_result(PRIOR_DENSITY)
    groups = {
        "posterior": _build_parameters(draws),
        "observed_data": {},
        "constant_data": constant_data,
        "sample_stats": _build_sample_stats(draws),
        "prior": {} if prior_groups else _build_stored_prior(draws),
        "log_prior": {"lprior": _build_array(get_log_prior(draws), (), draws.nchains)} if has_model_priors else {},
        "log_likelihood": {},
        "posterior_predictive": _build_predictive(draws, seed, is_prior=False) if predictive else {},
        **prior_groups,
        METADATA_GROUP: _build_metadata(draws),
    }
    for submodel in submodels:
        name, response = get_array_name(submodel), submodel.response
        groups["observed_data"][name] = _build_array(response.observed.value.copy(), dimensions[name])
        if response.categories:
            groups["observed_data"][name].attrs["categories"] = list(response.categories)
        if log_likelihood:
            pointwise_log_lik = compute_log_lik(draws, resp=response.name)
            groups["log_likelihood"][name] = _build_array(pointwise_log_lik, dimensions[name][:1], draws.nchains)
    groups = {name: group for name, group in groups.items() if group}

    library_attrs = {"inference_library": "frmstan", "inference_library_version": __version__}
    attrs: dict[str, dict[str, Any]] = {name: dict(library_attrs) for name in groups}
    attrs["posterior"] |= {key: value for key, value in draws.provenance.items() if type(value) in (str, int, float)}
    extra_variables = [variable for variable in draws.values if variable not in draws.model.ir.variables]
    marginalized = [index for index, variable in enumerate(draws.model.ir.variables) if variable not in draws.values]
    attrs[METADATA_GROUP] |= {
        "marginalized_indices": json.dumps(marginalized),
        "extra_variables": json.dumps([(variable.class_, variable.labels) for variable in extra_variables]),
        "formula": draws.model.specification.formula.text,
        "chain_count": draws.nchains,
        "program": draws.program,
        "provenance": json.dumps(draws.provenance, default=methodcaller("tolist")),
    }
    return from_dict(groups, sample_dims=list(SAMPLE_DIMS), attrs=attrs)


def _build_array(values: Array, dimensions: Sequence[Dimension], chain_count: int | None = None) -> xr.DataArray:
    """Label `values` by `dimensions`. With `chain_count`, its first axis holds the draws of all chains."""
    if chain_count:
        values = values.reshape(chain_count, -1, *(len(dimension.coords) for dimension in dimensions))
    return ndarray_to_dataarray(
        values,
        "",
        dims=[dimension.name for dimension in dimensions],
        coords={dimension.name: np.asarray(dimension.coords) for dimension in dimensions},
        sample_dims=list(SAMPLE_DIMS) if chain_count else [],
        index_origin=0,
        check_conventions=False,
    )


def _build_group(columns: DrawColumns, layouts: Iterable[ArrayLayout]) -> ArvizGroup:
    """Return an array of the draws in `columns` for each of `layouts`."""
    return {
        layout.name: _build_array(columns.take(columns.find_indices(layout.labels)), layout.dimensions, columns.nchains)
        for layout in layouts
    }


def _build_parameters(draws: Draws) -> ArvizGroup:
    """Return the arrays of the model's variables in `draws`."""
    return _build_group(draws.variable_columns, build_layouts(draws.model.ir, draws.values))


def _build_sample_stats(draws: Draws) -> ArvizGroup:
    """Return the sampler statistics of `draws`, with ArviZ's names and dtypes."""
    group = {}
    for stan_name, values in draws.stats.items():
        name, dtype = SAMPLER_STATS.get(stan_name, (stan_name, values.dtype))
        group[name] = _build_array(values.astype(dtype), (), draws.nchains)
    return group


def _build_stored_prior(draws: Draws) -> ArvizGroup:
    """Return the prior draws that `draws` already has: joint for sample_prior="only", marginal for "yes"."""
    if draws.model.specification.sample_prior == "only":
        return _build_parameters(draws)
    labels = [label for statement in draws.model.ir.priors for label in statement.labels]
    if not (marginals := prior_draws.get_variable_prior_draws(draws, labels, np.random.default_rng(0))):
        return {}
    columns = DrawColumns(
        {make_extra_variable("", list(marginals)): np.column_stack(list(marginals.values()))}, draws.nchains
    )
    return _build_group(columns, build_label_layouts(marginals))


def _build_predictive(draws: Draws, seed: int | None, is_prior: bool) -> ArvizGroup:
    """Return responses simulated from `draws` with `seed`: the prior predictive if `is_prior`, else the posterior."""
    submodels = list(draws.model.submodels.values())
    dimensions = build_response_dimensions(submodels)
    # A joint simulation keeps residual correlations. Separate ones need distinct seeds to be independent.
    is_joint = has_shared_rows(submodels) and all(len(axes) == 1 for axes in dimensions.values())
    group = {}
    for index, batch in enumerate([submodels] if is_joint else [[submodel] for submodel in submodels]):
        responses = _simulate_fitted_rows(draws, batch, seed + index if index and seed is not None else seed, is_prior)
        for response_index, name in enumerate(map(get_array_name, batch)):
            values = responses[:, :, response_index] if len(batch) > 1 else responses
            group[name] = _build_array(values, dimensions[name], draws.nchains)
    return group


def _simulate_fitted_rows(draws: Draws, submodels: Sequence[Submodel], seed: int | None, is_prior: bool) -> Array:
    """Simulate `submodels` in their fitted rows. With `is_prior`, an autoregression ignores the observed series."""
    lagged_columns = [
        column
        for submodel in submodels
        if isinstance(distribution := submodel.response.distribution, CorrelatedDistribution)
        and distribution.uses_earlier_responses
        for column in find_variable_names(submodel.formula.response)
    ]
    newdata, frame = None, submodels[0].frame
    if is_prior and lagged_columns:
        # The unnamed column keeps the row count of a table that has no predictor.
        newdata = frame.data.drop(columns=lagged_columns, errors="ignore").assign(**{"": 0}).set_axis(frame.index)
    context = PredictionContext(draws, newdata, resp=[submodel.response.name for submodel in submodels], seed=seed)
    context.uses_fitted_rows &= not is_prior
    return simulate_responses(context)


def _build_metadata(draws: Draws) -> ArvizGroup:
    """Return the `prior_*` columns, and one draw with its log densities, by which `from_draws` verifies the model."""
    ir, columns = draws.model.ir, draws.columns
    labels = [label for label in get_prior_labels(ir) if label in columns.index_by_label]
    group = _build_group(columns, (ArrayLayout(escape_name(label), [label]) for label in labels))
    # A variable that is integrated out has no draws, and any fixed value serves the comparison.
    reference = np.concatenate(
        [
            draws.values[variable][0].ravel()
            if variable in draws.values
            else np.zeros(get_concrete_shape(variable.symbol)).ravel()
            for variable in ir.variables
        ]
    )
    group["reference_draw"] = xr.DataArray(reference, dims="element")
    group["reference_log_density"] = xr.DataArray(compute_log_densities(ir, reference), dims="density")
    return group
