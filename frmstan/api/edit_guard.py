"""Applies the rules of `draws.edits` to every public method of a fit."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

from frmstan.draws.edits import NEW_LEVELS


def guard_edited_fits[T: type](cls: T) -> T:
    """Make each public method of `cls`, inherited or not, raise `FrmstanError` if an edit invalidates its result."""
    for name in dir(cls):
        if inspect.isfunction(method := inspect.getattr_static(cls, name)) and not name.startswith("_"):
            setattr(cls, name, _add_edit_validation(method, name))
    return cls


def _add_edit_validation(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Wrap `method` so that it first validates the result `name` against the edit of its fit."""

    @wraps(method)
    def call_method(self: Any, /, *args: Any, **keywords: Any) -> Any:
        edit = self.draws.edit
        edit.validate_result(name)
        if str(keywords.get("groups")) == "marginal":
            edit.validate_result(NEW_LEVELS)
        return method(self, *args, **keywords)

    return call_method
