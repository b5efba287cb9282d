"""Refits of a model without held-out rows, for exact cross-validation."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from frmstan.binding.bound_model import BoundModel
from frmstan.comparison.series import validate_held_out_series
from frmstan.data.columns import Factor
from frmstan.draws.container import Draws
from frmstan.draws.edits import JOINT_DENSITY
from frmstan.errors import FrmstanError
from frmstan.formula.term_algebra import get_variable_name
from frmstan.ir.expr import Array
from frmstan.prediction.arguments import select_responses
from frmstan.priors.key import PriorKey
from frmstan.priors.table import build_resolved_prior_table

# Takes sets of row indices of the model's data, a seed for each set, and `resp`. It fits the model without each set,
# and yields, in order of completion, the index of the set and `build_held_out_quantity` in its rows, as draws by rows.
type RefitFunction = Callable[[Sequence[Array], Sequence[int], str | None], Iterable[tuple[int, Array]]]


def iterate_held_out_log_liks(
    draws: Draws, refit: RefitFunction, held_out_sets: Sequence[Array], resp: str | None, rng: np.random.Generator
) -> Iterator[tuple[Array, Array]]:
    """Yield each of `held_out_sets` as its `refit` completes, with the log likelihood of its rows under that fit."""
    model, provenance = draws.model, draws.provenance
    if not held_out_sets:
        return
    draws.edit.validate_result(JOINT_DENSITY)
    if "imputations" in provenance:
        raise FrmstanError("These draws are pooled over imputed data sets. Cross-validate a fit to each one instead.")
    if "target" in provenance:
        raise FrmstanError(
            f"These are draws from {provenance['target']}, which cannot be refitted. Use Model.sample()."
        )
    validate_held_out_series(model, held_out_sets)
    response_frame = model.submodels[select_responses(model.submodels, resp)[0]].frame
    # With subset(), a response has only some of the model's rows.
    model_row_indices = np.searchsorted(model.frame.row_indices, response_frame.row_indices)
    for rows in held_out_sets:
        _reject_unidentified_levels(model, response_frame.row_indices[rows])
    seeds = rng.integers(2**31 - 1, size=len(held_out_sets)).tolist()
    for index, log_lik in refit([model_row_indices[rows] for rows in held_out_sets], seeds, resp):
        yield held_out_sets[index], log_lik


def _reject_unidentified_levels(model: BoundModel, table_row_indices: Array) -> None:
    """Raise an error if holding out `table_row_indices` removes all rows of a factor level under flat priors."""
    priors = build_resolved_prior_table(model.prior_resolver)
    flat_priors = priors[(priors["class"] == "b") & (priors["coef"] != "") & (priors["prior"] == "(flat)")]
    flat_prefixes = {
        PriorKey("b", "", "", *key_fields).prefix for key_fields in flat_priors[["resp", "dpar", "nlpar"]].to_numpy()
    }
    builders_and_frames = (
        (builder, submodel.frame) for submodel in model.submodels.values() for builder in submodel.predictor_builders
    )
    for builder, frame in builders_and_frames:
        if builder.prefix not in flat_prefixes:
            continue
        held_out_rows = np.flatnonzero(np.isin(frame.row_indices, table_row_indices))
        for term in builder.formula_terms.population_terms:
            factors = {node: column for node in term if isinstance(column := frame.evaluate_column(node), Factor)}
            if not factors:
                continue
            codes = [factor.codes for factor in factors.values()]
            combined_codes = np.ravel_multi_index(codes, [len(factor.levels) for factor in factors.values()])
            is_in_training = np.isin(combined_codes[held_out_rows], np.delete(combined_codes, held_out_rows))
            if len(unidentified_rows := held_out_rows[~is_in_training]):
                term_label = ":".join(map(get_variable_name, factors))
                level = ":".join(factor.levels[factor.codes[unidentified_rows[0]]] for factor in factors.values())
                raise FrmstanError(
                    f"A refit would have no row where {term_label} is '{level}', so with a flat prior the posterior of "
                    'that coefficient would be improper. Give class "b" a proper prior, or choose other folds.'
                )
