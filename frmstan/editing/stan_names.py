"""Imports a table or a tree of draws, which may have the variable names of the model's own Stan program."""

import math
import re
from collections.abc import Mapping

import numpy as np
import pandas as pd

from frmstan.draws.container import Draws
from frmstan.draws.from_table import convert_table
from frmstan.draws.import_draws import MissingVariableError, sort_by_chain
from frmstan.editing.forms import ProgramForms
from frmstan.editing.outputs import MAX_DIGIT_COUNT, ProgramOutput
from frmstan.engines.cmdstan.run_files import StanRun
from frmstan.engines.protocol import SAMPLER_STAT_NAMES
from frmstan.ir.constraints.bounds import flatten_draws
from frmstan.ir.expr import Array
from frmstan.posterior.arviz_layout import METADATA_GROUP, SAMPLE_DIMS, SAMPLER_STATS
from frmstan.posterior.from_arviz import convert_tree, is_tree

_COLUMN_NAME = re.compile(r"([A-Za-z]\w*)(?:\[(\d+(?:, ?\d+)*)\]|\.(\d+(?:\.\d+)*))?")


def convert_external_draws(forms: ProgramForms, frame: object, bases: object) -> Draws:
    """Return the draws in the table or tree `frame`, under brms's names or Stan's. See `convert_table` for `bases`."""
    # A simple model has the same names in both, and Stan's own output has the evidence of an edit.
    if _has_stan_statistics(frame) and (draws := _convert_stan_draws(forms, frame, bases)):
        return draws
    try:
        return convert_tree(forms.model, frame, bases) if is_tree(frame) else convert_table(forms.model, frame, bases)
    except MissingVariableError:
        if draws := _convert_stan_draws(forms, frame, bases):
            return draws
        raise


def _has_stan_statistics(frame: object) -> bool:
    """Return whether the table or tree `frame` is Stan's own output, with its sampler statistics."""
    if is_tree(frame):
        library = frame.children["posterior"].attrs.get("inference_library") if "posterior" in frame.children else None
        return library == "cmdstanpy"
    return "accept_stat__" in (frame if isinstance(frame, Mapping) else getattr(frame, "columns", ()))


def _convert_stan_draws(forms: ProgramForms, frame: object, bases: object) -> Draws | None:
    """Return the draws in `frame`, or None unless it has the parameters or outputs of one of `forms` by Stan name.

    If it has the parameters and `lp__`, it is verified as a run. `bases` is the same as in `convert_table`.
    """
    arrays = _read_arrays(frame)
    values = {name: value for name, value in arrays.items() if not name.endswith("__")}
    outputs = [ProgramOutput.from_chains(program, values, MAX_DIGIT_COUNT) for program in forms] if values else []
    if "lp__" in arrays and any(output.has_parameters for output in outputs):
        from frmstan.editing.external_run import import_run  # imported lazily, because it loads an engine

        return import_run(forms, StanRun(values, {name: arrays[name] for name in SAMPLER_STAT_NAMES if name in arrays}))
    for output in outputs:
        variable_values, edit = output.build_values((), (), None)
        if not edit.omitted_names or len(output.variable_values) == len(output.program.lowered.variable_names):
            columns = {
                label: column
                for variable, value in variable_values.items()
                for label, column in zip(variable.labels, flatten_draws(value).T, strict=True)
            }
            index = pd.MultiIndex.from_product(
                list(map(range, next(iter(values.values())).shape[:2])), names=SAMPLE_DIMS
            )
            return convert_table(forms.model, pd.DataFrame(columns, index), bases)
    return None


def _read_arrays(frame: object) -> dict[str, Array]:
    """Return the complete numeric variables of the table or tree `frame`, with shapes (chains, draws, ...)."""
    if is_tree(frame):
        if METADATA_GROUP in frame.children:
            return {}
        stan_names = {name: stan_name for stan_name, (name, _) in SAMPLER_STATS.items()}
        return {
            stan_names[str(name)] if group == "sample_stats" else str(name): array.transpose(
                *SAMPLE_DIMS, ...
            ).to_numpy()
            * 1.0
            for group in frame.children.keys() & {"posterior", "sample_stats"}
            for name, array in frame.children[group].data_vars.items()
            if set(SAMPLE_DIMS) <= set(array.dims) and (group == "posterior" or name in stan_names)
        }
    table, chain_count = sort_by_chain(frame)
    positions_by_name: dict[str, dict[tuple[int, ...], int]] = {}
    for position, (label, dtype) in enumerate(table.dtypes.items()):
        if (match := _COLUMN_NAME.fullmatch(str(label))) and dtype.kind in "iuf" and label not in SAMPLE_DIMS:
            index = tuple(map(int, re.findall(r"\d+", match[2] or match[3] or "")))
            positions_by_name.setdefault(match[1], {})[index] = position
    arrays = {}
    for name, positions in positions_by_name.items():
        shape = max(positions)
        if len(positions) == math.prod(shape) and all(
            len(index) == len(shape) and 0 not in index for index in positions
        ):
            columns = table.iloc[:, [positions[index] for index in sorted(positions)]]
            arrays[name] = columns.to_numpy(float, na_value=np.nan).reshape(chain_count, -1, *shape)
    return arrays
