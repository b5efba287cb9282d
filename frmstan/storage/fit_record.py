"""Serialization of posterior draws to built-in types and arrays, for a file or another process."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from frmstan.binding.bound_model import BoundModel
from frmstan.draws.auxiliary import split_auxiliary_values
from frmstan.draws.columns import DrawColumns, make_extra_variable
from frmstan.draws.container import Draws
from frmstan.draws.edits import EDIT_KEY, MODEL_FORMULAS, PRIOR_TABLE
from frmstan.draws.import_draws import add_derived_variables
from frmstan.draws.tables import tabulate_priors
from frmstan.errors import FrmstanError
from frmstan.ir.constraints.bounds import flatten_draws, unflatten_draws
from frmstan.ir.expr import Array, get_concrete_shape
from frmstan.ir.model import Variable
from frmstan.storage import archive
from frmstan.storage.model_record import deserialize_model, deserialize_table, serialize_model, serialize_table

_CHECK_DRAW_INDICES = np.array([0, -1])


def save_fit(draws: Draws, path: object) -> None:
    """Write `draws` and their model to `path`, with the log likelihoods that `deserialize_fit` verifies."""
    record = {
        "model": serialize_model(draws.model),
        "fit": serialize_draws(draws),
        "check": _compute_check_log_likelihoods(draws),
    }
    # A reader of format 1 would ignore stanvars and edits, and rebuild another model.
    has_user_code = draws.model.specification.stanvars or EDIT_KEY in draws.provenance
    archive.write_record(archive.validate_path(path), record, 2 if has_user_code else 1)


def deserialize_fit(record: Mapping[str, Any], source: Path) -> Draws:
    """Rebuild the fit in `record`, which was read from `source`, and verify that its log likelihoods are unchanged."""
    try:
        draws, expected = deserialize_draws(deserialize_model(record["model"]), record["fit"]), record["check"]
    except (KeyError, TypeError, ValueError) as error:
        raise archive.CorruptArchiveError(
            f"'{source}' is corrupt ({error!r}). Restore it from a backup, or sample again."
        ) from error
    actual = _compute_check_log_likelihoods(draws)
    if expected is not None and (actual is None or not np.allclose(actual, expected, 1e-6, 1e-6, equal_nan=True)):
        raise FrmstanError(
            f"The fit in '{source}' would give different predictions than when it was saved: the log likelihoods of "
            f"its first and last draws were {expected}, and are now {actual}. Open it with the version of frmstan that "
            "wrote it, and please report this as a bug."
        )
    return draws


def serialize_draws(draws: Draws) -> dict[str, Any]:
    """Return the record of `draws`.

    Columns are identified by label, so the record does not depend on how a version groups them into vectors.
    """
    return {
        "chains": draws.nchains,
        "draws": [
            {"class": variable.class_, "group": variable.group, "labels": list(variable.labels), "values": value}
            for variable, value in draws.columns.values.items()
        ],
        "stats": dict(draws.stats),
        "program": draws.program,
        "provenance": dict(draws.provenance),
        "prior_summary": tabulate_priors(draws).to_dict("list") if draws.edit.allows_result(PRIOR_TABLE) else None,
        "imputed_data": [serialize_table(table) for table in draws.imputed_tables],
    }


def deserialize_draws(model: BoundModel, record: Mapping[str, Any]) -> Draws:
    """Rebuild the draws of `model` from the `record` that `serialize_draws` returned."""
    saved_values = {
        make_extra_variable(entry["class"], entry["labels"], entry["group"]): entry["values"]
        for entry in record["draws"]
    }
    values_by_labels = {variable.labels: value for variable, value in saved_values.items()}
    columns = DrawColumns(saved_values, record["chains"])
    values: dict[Variable, Array] = {}
    for variable in model.ir.variables:
        value, shape = values_by_labels.get(variable.labels), get_concrete_shape(variable.symbol)
        if value is not None and value.shape[1:] == shape:
            values[variable] = value
        elif all(label in columns.index_by_label for label in variable.labels):
            values[variable] = unflatten_draws(columns.take(columns.find_indices(variable.labels)), shape)
    if EDIT_KEY not in record["provenance"]:
        values = add_derived_variables(model.ir, values)
    model_labels = {label for variable in values for label in variable.labels}
    values |= {
        variable: flatten_draws(value)
        for variable, value in saved_values.items()
        if model_labels.isdisjoint(variable.labels)
    }
    values, auxiliary_values = split_auxiliary_values(model.ir, values)
    return Draws(
        model,
        values,
        record["chains"],
        record["stats"],
        record["program"],
        dict(record["provenance"]),
        auxiliary_values,
        record["prior_summary"],
        [deserialize_table(table) for table in record.get("imputed_data", ())],
    )


def _compute_check_log_likelihoods(draws: Draws) -> list[float] | None:
    """Return the log likelihoods of the first and last of `draws`, or None if the model does not determine them.

    They serve as a checksum: they change with any change in how the model encodes its data.
    """
    has_all_variables = all(variable in draws.values for variable in draws.model.ir.variables)
    if not has_all_variables or not draws.edit.allows_result(MODEL_FORMULAS):
        return None
    evaluate = draws.create_evaluator(_CHECK_DRAW_INDICES)
    totals = sum(flatten_draws(evaluate(response.likelihood.expr)).sum(axis=1) for response in draws.model.ir.responses)
    return np.asarray(totals).tolist()
