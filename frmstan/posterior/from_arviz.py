"""Import of an ArviZ `DataTree` as `Draws`. xarray is not imported, which keeps the import of tables fast."""

import json
import math
from dataclasses import replace
from typing import TYPE_CHECKING, TypeIs

import numpy as np
import pandas as pd

from frmstan.binding.bound_model import BoundModel
from frmstan.draws.auxiliary import get_prior_labels
from frmstan.draws.basis_conversion import OWN_BASES_ATTRS
from frmstan.draws.columns import make_extra_variable
from frmstan.draws.container import Draws
from frmstan.draws.edits import ADDED_CLASS, EDIT_KEY
from frmstan.draws.from_table import convert_table
from frmstan.errors import FrmstanError, format_names
from frmstan.ir.evaluator import Evaluator
from frmstan.ir.expr import Array, Expr, get_concrete_shape
from frmstan.ir.model import ModelIR
from frmstan.posterior.arviz_layout import (
    METADATA_GROUP,
    SAMPLE_DIMS,
    SAMPLER_STATS,
    ArrayLayout,
    build_layouts,
    escape_name,
)

if TYPE_CHECKING:
    from xarray import DataArray, DataTree

_TOLERANCE = 1e-7
_REMEDY = "Call from_draws() on the model that was fitted, with the same formula, family, data and priors."


def is_tree(source: object) -> TypeIs["DataTree"]:
    """Return whether `source` is an xarray `DataTree`."""
    return any(base.__name__ == "DataTree" for base in type(source).__mro__)


def convert_tree(model: BoundModel, tree: "DataTree", bases: object) -> Draws:
    """Return the draws of `model` in `tree`. Raise `FrmstanError` if `tree` is from another model."""
    ir = model.ir
    posterior = tree.children.get("posterior")
    if posterior is None or not all(name in posterior.dims for name in SAMPLE_DIMS):
        raise FrmstanError(
            "The tree needs a 'posterior' group with the dimensions 'chain' and 'draw'. Pass the whole result of "
            "to_arviz(), and select with lists, as in tree.sel(chain=[0])."
        )
    chain_count, draw_count = (posterior.sizes[name] for name in SAMPLE_DIMS)
    metadata = tree.children.get(METADATA_GROUP)
    attrs = {} if metadata is None else metadata.attrs
    if metadata is not None:
        _validate_model(ir, metadata)
    provenance = json.loads(attrs.get("provenance", "{}"))
    # A chain's position determines its imputation, and R-hat compares only the chains of one imputation.
    if "imputations" in provenance and not np.array_equal(posterior["chain"], range(attrs["chain_count"])):
        raise FrmstanError(
            "The tree is from a fit that is pooled over imputations, so it needs all chains in their original order. "
            "Select draws instead of chains."
        )

    columns = _read_scalars(posterior, posterior)
    extra_variables = [
        make_extra_variable(class_, labels) for class_, labels in json.loads(attrs.get("extra_variables", "[]"))
    ]
    for layout in build_layouts(ir, [*ir.variables, *extra_variables]):
        if layout.name in posterior.data_vars:
            columns |= dict(zip(layout.labels, _read_array(posterior.data_vars[layout.name], layout).T, strict=True))
    priors = _read_scalars(metadata, posterior)
    columns |= {label: priors[escape_name(label)] for label in get_prior_labels(ir) if escape_name(label) in priors}
    # `convert_table` needs every variable, so those that were integrated out get placeholders, which are removed below.
    marginalized = [ir.variables[index] for index in json.loads(attrs.get("marginalized_indices", "[]"))]
    columns |= {label: np.zeros(chain_count * draw_count) for variable in marginalized for label in variable.labels}
    index = pd.MultiIndex.from_product([range(chain_count), range(draw_count)], names=SAMPLE_DIMS)
    table = pd.DataFrame(columns, index)
    if posterior.attrs.get("inference_library") == "frmstan":
        table.attrs |= OWN_BASES_ATTRS
    if EDIT_KEY in provenance:
        table.attrs[EDIT_KEY] = provenance[EDIT_KEY]

    draws = convert_table(model, table, bases)
    values = {variable: value for variable, value in draws.values.items() if variable not in marginalized}
    for variable in extra_variables:
        if variable.class_ != ADDED_CLASS and all(label in table for label in variable.labels):
            values[variable] = table[list(variable.labels)].to_numpy(float)

    stan_names, stats = {name: stan_name for stan_name, (name, _) in SAMPLER_STATS.items()}, {}
    for name, statistic in _read_scalars(tree.children.get("sample_stats"), posterior).items():
        if name in stan_names or metadata is not None:
            dtype = float if name in stan_names else statistic.dtype
            stats[stan_names.get(name, name)] = statistic.astype(dtype).reshape(chain_count, draw_count)
    return replace(draws, values=values, stats=stats, program=attrs.get("program", ""), provenance=provenance)


def compute_log_densities(ir: ModelIR, draw: Array) -> Array:
    """Return the log prior and each response's log likelihood at `draw`, the flattened values of `ir.variables`."""
    offsets = np.cumsum([math.prod(get_concrete_shape(variable.symbol)) for variable in ir.variables])[:-1]
    values_by_symbol: dict[Expr, Array] = {
        variable.symbol: values.reshape(1, *get_concrete_shape(variable.symbol))
        for variable, values in zip(ir.variables, np.split(draw, offsets), strict=True)
        if variable.symbol.depends_on_parameters and variable.symbol not in ir.inverse_transforms
    }
    evaluate = Evaluator(values_by_symbol, ir.inverse_transforms)
    with np.errstate(all="ignore"):
        log_prior = sum(evaluate(density.expr).sum() for density in ir.densities if density.role != "likelihood")
        return np.array([log_prior, *(np.nansum(evaluate(response.likelihood.expr)) for response in ir.responses)])


def _validate_model(ir: ModelIR, metadata: "DataTree") -> None:
    """Raise `FrmstanError` unless `ir` reproduces the log densities at the reference draw in `metadata`.

    They differ if the terms, data, bases or priors do.
    """
    draw, expected = metadata["reference_draw"].to_numpy(), metadata["reference_log_density"].to_numpy()
    difference = "its variables differ"
    element_count = sum(math.prod(get_concrete_shape(variable.symbol)) for variable in ir.variables)
    if len(draw) == element_count and len(expected) == 1 + len(ir.responses):
        try:
            matches = np.isclose(compute_log_densities(ir, draw), expected, _TOLERANCE, _TOLERANCE, equal_nan=True)
        except np.linalg.LinAlgError:
            matches = np.zeros(len(expected), dtype=bool)
        if matches.all():
            return
        difference = "its priors differ" if matches[1:].all() else "its terms, family or data differ"
    raise FrmstanError(f"The tree is from another model ({metadata.attrs['formula']}): {difference}. {_REMEDY}")


def _read_scalars(group: "DataTree | None", posterior: "DataTree") -> dict[str, Array]:
    """Return the scalar variables of `group`, flattened over the chains and draws that `posterior` has."""
    if group is None:
        return {}
    names = [name for name, array in group.data_vars.items() if set(array.dims) == set(SAMPLE_DIMS)]
    scalars = group.to_dataset()[names]
    if names and group is not posterior:
        try:
            scalars = scalars.sel({name: posterior[name].to_numpy() for name in SAMPLE_DIMS})
        except KeyError:
            raise FrmstanError(
                f"The group '{group.name}' lacks chains or draws that 'posterior' has. Select from the whole tree."
            ) from None
    return {str(name): scalars[name].transpose(*SAMPLE_DIMS).to_numpy().ravel() for name in names}


def _read_array(array: "DataArray", layout: ArrayLayout) -> Array:
    """Return `array` as draws by `layout.labels`, matching elements by coordinate and not by position."""
    dims = [*SAMPLE_DIMS, *(dimension.name for dimension in layout.dimensions)]
    if set(array.dims) != set(dims):
        raise FrmstanError(
            f"'{layout.name}' has the dimensions {format_names(map(str, array.dims))} in the tree, but this model "
            f"needs {format_names(dims)}. {_REMEDY}"
        )
    for name, coords in layout.dimensions:
        if mismatches := set(coords) ^ set(array[name].to_numpy().tolist()):
            raise FrmstanError(
                f"'{layout.name}' has other coordinates along '{name}' in the tree than in this model: "
                f"{format_names(sorted(map(str, mismatches)))}. {_REMEDY}"
            )
    selected = array.sel({name: list(coords) for name, coords in layout.dimensions})
    return selected.transpose(*dims).to_numpy().reshape(-1, len(layout.labels))
