"""Imports a run that was made outside frmstan. Its `lp__` shows which program and data it used."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev

from frmstan.codegen.program import Program
from frmstan.draws.container import Draws
from frmstan.draws.edits import DEFINITIONS, LATENT, LIKELIHOOD, PRIOR, STAN_FILE_KEY
from frmstan.editing.changes import SourceChanges, find_latent_parameters
from frmstan.editing.forms import ProgramForms
from frmstan.editing.log_density import DensityEvaluator, identify_changes, space_indices
from frmstan.editing.outputs import MAX_DIGIT_COUNT, ProgramOutput
from frmstan.editing.sample import find_original_program
from frmstan.engines.cmdstan.run_files import StanRun
from frmstan.errors import FrmstanError, emit_warning
from frmstan.ir.constraints.bounds import flatten_draws
from frmstan.ir.expr import Array
from frmstan.ir.traversal import has_any_node
from frmstan.user_code.program_source import OUTPUT_BLOCKS, ProgramSource

_CHECK_DRAW_COUNT, _CHECK_DRAWS_PER_CHAIN, _MIN_DISTINCT_DRAWS = 50, 10, 3
_MAX_OUTLIER_PROPORTION = 0.04  # rounding can put a draw on a bound
_MAX_TOLERANCE = 0.25  # of the log density; a larger rounding error could hide another posterior
_REGRESSION_DRAW_COUNT, _POLYNOMIAL_DEGREE = 400, 6
_MAX_UNEXPLAINED_PROPORTION = 1e-3  # of the sd of the residuals


def import_run(forms: ProgramForms, run: StanRun, source: ProgramSource | None = None) -> Draws:
    """Return the draws of `run`, which ran `source` if that is set, and otherwise one of `forms` or an edited copy.

    Raise `FrmstanError` if the run used other data, or if that cannot be ruled out.
    """
    if len(np.unique(run.stats["lp__"])) < _MIN_DISTINCT_DRAWS:
        raise FrmstanError("The run has too few distinct draws to verify its program and data. Sample more draws.")
    if source is not None:
        return _import_with_source(forms, run, source)
    for path in run.find_program_files():
        with suppress(FrmstanError):  # a file of that name need not be the program that ran
            return _import_with_source(forms, run, ProgramSource.from_file(path))
    outputs = []
    for program in forms:
        outputs.append(output := _read_output(program, run))
        if output.has_parameters and _is_reproduced(ProgramSource(program.code), output, run, SourceChanges()):
            return _build_draws(forms, run, output, SourceChanges(), None)
    return _import_unknown_edit(forms, run, outputs)


def _import_with_source(forms: ProgramForms, run: StanRun, source: ProgramSource) -> Draws:
    """Return the draws of `run`. Raise `FrmstanError` unless `source` reproduces them on the model's data."""
    output = _read_output(find_original_program(forms, source), run)
    if output.values.keys() <= source.parse_declarations(*OUTPUT_BLOCKS).keys():
        source_changes = identify_changes(source, output)
        if _is_reproduced(source, output, run, source_changes):
            return _build_draws(forms, run, output, source_changes, source)
    raise FrmstanError(
        f"The run used other data or another program: '{source.name}' does not reproduce its lp__ and output on "
        "this model's standata(). Use the model and the file that made the run."
    )


def _import_unknown_edit(forms: ProgramForms, run: StanRun, outputs: list[ProgramOutput]) -> Draws:
    """Return the draws of `run`, which matches none of the programs of `outputs`, if an edit explains that."""
    data = _read_data_file(run)
    for output in outputs:
        if _has_program_data(data, output.program) if data else _has_only_prior_differences(output, run):
            source_changes = SourceChanges(frozenset({PRIOR, LATENT, LIKELIHOOD, DEFINITIONS}))
            return _build_draws(forms, run, output, source_changes, None)
    if data:
        raise FrmstanError(
            f"The run used other data: '{run.data_path}' is not this model's standata(), and its draws do not match. "
            "Use the model that made the run."
        )
    evidence = "lp__ or output is" if any(output.has_parameters for output in outputs) else "parameters are"
    raise FrmstanError(
        f"The run used other data, another model or an edited program: its {evidence} not this model's. Use the "
        "model that made the run. For an edited program, call from_cmdstan(fit, stan_file=path)."
    )


def _read_output(program: Program, run: StanRun) -> ProgramOutput:
    """Return the output of `run` for `program`, with the number of significant digits that its values have."""
    lp = run.stats["lp__"].ravel()
    values = [*lp[:_CHECK_DRAW_COUNT], *(value.flat[0] for value in run.values.values() if np.isfinite(value.flat[0]))]
    digit_counts = (
        count for count in range(1, MAX_DIGIT_COUNT) if all(float(f"{value:.{count}g}") == value for value in values)
    )
    return ProgramOutput.from_chains(program, run.values, next(digit_counts, MAX_DIGIT_COUNT))


def _is_reproduced(source: ProgramSource, output: ProgramOutput, run: StanRun, source_changes: SourceChanges) -> bool:
    """Return whether `source` gives the `lp__` of `run`, and the variables in `output` that it does not redefine."""
    indices = space_indices(output.draw_count, max(_CHECK_DRAW_COUNT, _CHECK_DRAWS_PER_CHAIN * run.chain_count))
    output = output.select_draws(indices)
    residuals, tolerance = DensityEvaluator(source, output).compute_residuals(run.stats["lp__"].ravel()[indices])
    if np.mean(~(np.abs(residuals) <= tolerance)) > _MAX_OUTLIER_PROPORTION:
        return False
    if np.median(tolerance) > _MAX_TOLERANCE:
        raise FrmstanError(
            f"The run's {output.digit_count} significant digits are too few to verify its program and data. Run it "
            "again with sig_figs=17."
        )
    names = set(output.program.lowered.variable_names.values()) - source_changes.redefined_names
    if LIKELIHOOD in source_changes.changes:
        names -= {output.program.lowered.variable_names[variable] for variable in output.marginalized_variables}
    return not (output.recover_variables(np.random.default_rng(0)) and output.find_mismatched_variables(names))


def _read_data_file(run: StanRun) -> dict[str, Any]:
    """Return the data in the JSON file that `run` names, or an empty dict if that is not readable."""
    try:
        return dict(json.loads(run.data_path.read_bytes())) if run.data_path else {}
    except OSError, ValueError, TypeError:
        return {}


def _has_program_data(data: Mapping[str, Any], program: Program) -> bool:
    """Return whether `data` has the values of the data of `program`, apart from its flags and grain sizes."""
    lowered = program.lowered
    return all(
        name in data
        and np.size(data[name]) == np.size(value)
        and np.allclose(np.asarray(data[name], dtype=float).ravel(), np.ravel(value), rtol=1e-7, atol=1e-12)
        for name, value in program.build_data().items()
        if name != lowered.recovery_flag_name and name not in lowered.grainsize_row_counts
    )


def _has_only_prior_differences(output: ProgramOutput, run: StanRun) -> bool:
    """Return whether the `lp__` of `run` differs from the density of the program of `output` as other priors would.

    Other priors add a function of each parameter. Other data add interactions or, in an exponential family with a
    canonical link, a linear function, which therefore counts as other data.
    """
    if not output.has_parameters:
        return False
    indices = space_indices(output.draw_count, _REGRESSION_DRAW_COUNT)
    output = output.select_draws(indices)
    evaluator = DensityEvaluator(ProgramSource(output.program.code), output)
    residuals, tolerance = evaluator.compute_residuals(run.stats["lp__"].ravel()[indices])
    columns = list(_iterate_parameter_columns(output))
    if len(columns) < 2 or not np.isfinite(residuals).all():
        return False

    def is_explained(predictors: list[Array], degree: int) -> bool:
        scaled = (2 * (column - column.min()) / np.ptp(column) - 1 for column in predictors)
        design = np.hstack([chebyshev.chebvander(column, degree) for column in scaled])
        coefficients, _, rank, _ = np.linalg.lstsq(design, residuals, rcond=1e-9)
        threshold = max(np.median(tolerance), _MAX_UNEXPLAINED_PROPORTION * residuals.std())
        return bool(2 * rank < len(residuals) and np.std(residuals - design @ coefficients) < threshold)

    return is_explained(columns, _POLYNOMIAL_DEGREE) and not is_explained(columns, 1)


def _iterate_parameter_columns(output: ProgramOutput) -> Iterator[Array]:
    """Yield the draws in `output` of each non-constant element of the model's variables that are not latent."""
    latent_parameters = find_latent_parameters(output.program.plan.model)
    for variable, value in output.recover_variables(np.random.default_rng(0)).items():
        if not has_any_node(variable.symbol, latent_parameters):
            yield from (column for column in flatten_draws(value).T if np.ptp(column))


def _build_draws(
    forms: ProgramForms,
    run: StanRun,
    output: ProgramOutput,
    source_changes: SourceChanges,
    source: ProgramSource | None,
) -> Draws:
    """Return the draws in the `output` of `run`, whose program has `source_changes`. `source` is None if unknown."""
    provenance, original = dict(run.provenance), ProgramSource(output.program.code)
    values, edit = output.build_values(source_changes.changes, source_changes.redefined_names, provenance.get("seed"))
    edit = replace(edit, is_inferred=source is None and bool(edit.changes))
    is_edited = not source.has_same_tokens(original) if source else bool(edit.changes or edit.added_names)
    provenance |= edit.to_provenance() if is_edited else {}
    provenance |= {STAN_FILE_KEY: source.name} if source else {}
    if edit.omitted_names or edit.is_inferred:
        emit_warning(edit.describe())
    code = source.text if source else "" if is_edited else original.text
    return Draws(forms.model, values, run.chain_count, run.stats, code, provenance)
