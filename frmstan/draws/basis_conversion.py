"""Conversion of smooth coefficients from brms's basis to frmstan's, which differs in its signs and rotation."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from frmstan.draws.import_draws import read_columns
from frmstan.errors import FrmstanError
from frmstan.ir.evaluator import evaluate_constant
from frmstan.ir.expr import Array, Expr, Symbol
from frmstan.ir.model import ModelIR
from frmstan.ir.penalized_terms import PenalizedBasisTerm, UnpenalizedBasisTerm

OWN_BASES_ATTRS = {"bases": "own"}  # the `attrs` of frmstan's tables of draws
_TOLERANCE = 1e-4  # relative to a column's norm; a file may store few digits


def convert_smooth_bases(ir: ModelIR, frame: pd.DataFrame, bases: object) -> pd.DataFrame:
    """Return the draws in `frame` with the smooth coefficients in the bases of `ir`.

    `bases` is the Stan data of the brms fit that produced the draws, or "own" if they need no conversion. It may be
    None if `ir` has no smooth or if frmstan created `frame`.
    """
    if isinstance(bases, Mapping):
        return frame.assign(**dict(_convert_coefficients(ir, frame, bases)))
    if not (bases is None or (isinstance(bases, str) and bases == "own")):
        raise FrmstanError("bases must be 'own', or the result of brms's standata() as a dict.")
    has_own_bases_attrs = OWN_BASES_ATTRS.items() <= frame.attrs.items()
    if bases is None and not has_own_bases_attrs and any(variable.class_ == "s" for variable in ir.variables):
        raise FrmstanError(
            "The coefficients of a smooth depend on its basis, and brms's basis differs from frmstan's in its signs "
            "and rotation. For draws from brms, pass its standata(fit) as bases=. For draws in frmstan's basis, "
            "pass bases='own'."
        )
    return frame


def _convert_coefficients(ir: ModelIR, frame: pd.DataFrame, standata: Mapping[str, Any]) -> Iterator[tuple[str, Array]]:
    """Yield the label and draws of each smooth coefficient in `frame`, converted from `standata`'s bases to `ir`'s."""
    labels_by_symbol: dict[Expr, tuple[str, ...]] = {
        variable.symbol: variable.labels for variable in ir.variables if variable.symbol.depends_on_parameters
    }
    for predictor in ir.predictors:
        suffix = f"_{predictor.prefix}" if predictor.prefix else ""
        penalized_terms = [
            term for term in predictor.terms if isinstance(term, PenalizedBasisTerm) and term.plot_spec.smooth_label
        ]
        names = _find_matrix_names(standata, f"Zs{suffix}")
        if len(names) != len(penalized_terms):
            raise FrmstanError(
                f"bases has {len(names)} matrices such as Zs{suffix}_1_1, but this model's smooths need "
                f"{len(penalized_terms)}. Pass the standata() of the same model."
            )
        basis_blocks: list[tuple[str, Sequence[Expr], Sequence[Symbol]]]
        basis_blocks = [
            (name, [term.basis], [term.coefficients]) for name, term in zip(names, penalized_terms, strict=True)
        ]
        if unpenalized_terms := [term for term in predictor.terms if isinstance(term, UnpenalizedBasisTerm)]:
            covariates = [term.covariate for term in unpenalized_terms]
            basis_blocks.append((f"Xs{suffix}", covariates, [term.coefficient for term in unpenalized_terms]))
        for name, columns, coefficients in basis_blocks:
            coefficient_labels = tuple(label for symbol in coefficients for label in labels_by_symbol.get(symbol, ()))
            change_of_basis = _solve_change_of_basis(name, standata.get(name), columns)
            if len(coefficient_labels) < len(change_of_basis):
                raise FrmstanError(
                    f"A coefficient of {name} is fixed, so the draws cannot be converted from another basis. "
                    "Remove its constant() prior."
                )
            if set(coefficient_labels) <= set(frame.columns):  # otherwise `read_variables` reports the missing columns
                converted_draws = change_of_basis @ read_columns(frame, coefficient_labels).T
                yield from zip(coefficient_labels, converted_draws, strict=True)


def _find_matrix_names(standata: Mapping[str, Any], prefix: str) -> list[str]:
    """Return the keys of `standata` that have the form `<prefix>_<i>_<j>`, sorted by i and then by j."""
    matches = filter(None, (re.fullmatch(rf"{re.escape(prefix)}_(\d+)_(\d+)", str(name)) for name in standata))
    return [match[0] for match in sorted(matches, key=lambda match: (int(match[1]), int(match[2])))]


def _solve_change_of_basis(name: str, source_matrix: Any, columns: Sequence[Expr]) -> Array:
    """Return the matrix T for which `columns` @ T equals `source_matrix`, the entry `name` of brms's Stan data."""
    target_basis = np.column_stack([evaluate_constant(column) for column in columns])
    try:
        source_basis = np.asarray(source_matrix, dtype=float)
    except TypeError, ValueError:
        source_basis = np.empty(0)
    if source_basis.shape == target_basis.shape and np.isfinite(source_basis).all():
        change_of_basis, _, rank, _ = np.linalg.lstsq(target_basis, source_basis)
        residual_norms = np.linalg.norm(target_basis @ change_of_basis - source_basis, axis=0)
        if rank == len(change_of_basis) and np.all(residual_norms <= _TOLERANCE * np.linalg.norm(source_basis, axis=0)):
            return np.asarray(change_of_basis)
    raise FrmstanError(
        f"{name} in bases does not span the same space as the basis of this model's smooth. "
        "Pass the standata() of the same model, with the same rows in the same order."
    )
