"""The model's argument `knots`: the user's spline knots by variable, which are stored in the transform state."""

from collections.abc import Mapping, Sequence

import numpy as np

from frmstan.data import state_keys
from frmstan.data.columns import FloatArray
from frmstan.data.transform_state import TransformState
from frmstan.errors import FrmstanError, format_names
from frmstan.formula.syntax import Node
from frmstan.formula.term_algebra import get_variable_name
from frmstan.terms.smooth.cubic import CYCLIC_CUBIC_BASIS, SplineBasis
from frmstan.terms.smooth.thin_plate import MAX_KNOTS


def parse_user_knots(knots: object) -> dict[str, list[float]]:
    """Validate the argument `knots`, and return a list of finite numbers for each variable name."""
    if knots is None:
        return {}
    error = FrmstanError('knots must be a dict of finite numbers by variable, such as {"month": [0.5, 12.5]}.')
    if not isinstance(knots, Mapping):
        raise error
    try:
        arrays = {name: np.asarray(values, dtype=float) for name, values in knots.items()}
    except TypeError, ValueError:
        raise error from None
    if not all(isinstance(name, str) and x.ndim == 1 and np.isfinite(x).all() for name, x in arrays.items()):
        raise error
    return {name: values.tolist() for name, values in arrays.items()}


def get_or_store_knots(
    transform_state: TransformState, knots: Mapping[str, list[float]] | None = None
) -> Mapping[str, list[float]]:
    """Return the user's knots from `transform_state`. If it has none, first store `knots`, unless that is empty."""
    key = state_keys.USER_KNOTS
    return transform_state.get_or_fit(key, lambda: dict(knots)) if knots else dict(transform_state.items()).get(key, {})


def select_user_knots(
    transform_state: TransformState, covariates: Sequence[Node], basis_size: int, spline_basis: SplineBasis
) -> FloatArray | None:
    """Return the user's knots for `covariates`, validated against `basis_size`, or None if there are none.

    The result has a column for each covariate if `spline_basis` is isotropic, and is a vector otherwise.
    """
    names, knots_by_name = [get_variable_name(node) for node in covariates], get_or_store_knots(transform_state)
    columns = [knots_by_name.get(name, []) for name in names]
    if not any(name in knots_by_name for name in names):
        return None
    if len(set(map(len, columns))) > 1:
        raise covariates[0].build_error(f"knots needs equally many values for each of {format_names(names)}.")
    knots = np.unique(np.column_stack(columns), axis=0)
    if spline_basis.is_isotropic:
        if not basis_size <= len(knots) <= MAX_KNOTS:
            raise covariates[0].build_error(
                f"With k = {basis_size}, knots needs {basis_size} to {MAX_KNOTS:,} distinct values for this smooth."
            )
        return knots
    is_cyclic = spline_basis is CYCLIC_CUBIC_BASIS
    if len(knots) != basis_size and not (is_cyclic and len(knots) == 2):
        alternative = ", or only the two endpoints of the cycle" if is_cyclic else ""
        raise covariates[0].build_error(
            f"With k = {basis_size}, knots needs {basis_size} distinct values for '{names[0]}'{alternative}."
        )
    return knots[:, 0]
