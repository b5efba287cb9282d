"""Binds a model again with its fitted transform state, so that levels, centers, bases and default priors are kept."""

from dataclasses import replace
from typing import Any

from frmstan.binding.bind import bind_model
from frmstan.binding.bound_model import BoundModel
from frmstan.binding.spec import ModelSpecification
from frmstan.data.table import Table
from frmstan.data.transform_state import TransformState
from frmstan.errors import capture_warnings


def restore_model(specification: ModelSpecification, table: Table, transform_state: TransformState) -> BoundModel:
    """Bind `specification` to `table` with `transform_state`, without repeating the warnings of the first binding."""
    with capture_warnings():
        return bind_model(specification, table, transform_state)


def respecify_model(model: BoundModel, **changes: Any) -> BoundModel:
    """Return `model` on the same rows, with the fields of its specification replaced by `changes`."""
    return restore_model(replace(model.specification, **changes), model.frame.table, model.frame.transform_state)


def drop_likelihood(model: BoundModel) -> BoundModel:
    """Return the prior-only version of `model`, with the optimizer's passes off."""
    return respecify_model(model, sample_prior="only", reparameterize="auto", rewrite=False)


def replace_data(model: BoundModel, data: object) -> BoundModel:
    """Bind the specification of `model` to `data`, with a copy of its transform state."""
    return bind_model(
        model.specification, Table.from_data(data), TransformState(dict(model.frame.transform_state.items()))
    )
