"""Samples an edited copy of a model's Stan program."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from frmstan.codegen.program import Program
from frmstan.draws.container import Draws
from frmstan.draws.edits import STAN_FILE_KEY
from frmstan.editing.forms import ProgramForms
from frmstan.editing.log_density import identify_changes
from frmstan.editing.outputs import MAX_DIGIT_COUNT, ProgramOutput
from frmstan.engines import Engine, RawDraws, SamplerOptions, select_engine
from frmstan.engines.errors import SamplingError
from frmstan.engines.stanli.engine import translate_program
from frmstan.errors import FrmstanError, emit_warning, format_names, print_notice
from frmstan.ir.expr import Array
from frmstan.sampling.adaptation.initial_values import convert_user_inits
from frmstan.sampling.arguments import NUTS_ALGORITHM, SampleArguments, SampleRequest
from frmstan.sampling.attempts import RETRY_ADAPT_DELTA
from frmstan.sampling.distributed_engine import DistributedEngine
from frmstan.sampling.executor import resolve_executor
from frmstan.sampling.nuts import build_provenance
from frmstan.sampling.sample import sample_model
from frmstan.sampling.unconstrained import to_engine_inits
from frmstan.user_code.error_lines import add_error_line
from frmstan.user_code.program_source import ProgramSource


def find_original_program(forms: ProgramForms, source: ProgramSource) -> Program:
    """Validate the syntax of `source`, and return the program among `forms` that it is a copy of."""
    with add_error_line(source, {}):
        translate_program(source.text)
    if not source.parse_declarations("parameters"):
        raise FrmstanError(f"'{source.name}' declares no parameters. Write stancode() to it, and edit that.")
    return forms.select_program(source)


def sample_source(forms: ProgramForms, source: ProgramSource, arguments: SampleArguments) -> Draws:
    """Sample `source`, a copy of one of `forms`, with `arguments`."""
    original = find_original_program(forms, source)
    program = replace(original, code=source.text)
    if source.has_same_tokens(ProgramSource(original.code)):
        draws = sample_model(forms.model, arguments, lambda _: program)
        return replace(draws, provenance=draws.provenance | {STAN_FILE_KEY: source.name})

    # The mode search, the shared warm-up and the approximations rely on the model's own density.
    request = SampleRequest.from_arguments(arguments)
    for name in ("algorithm", "init_jitter"):
        if not arguments.is_default(name):
            raise FrmstanError(
                f"An edited program runs with algorithm='{NUTS_ALGORITHM}' and no init_jitter. Omit {name}."
            )
    options = request.options
    if options.chain_inits:
        options = replace(options, init=_convert_inits(original, source, options))
    engine = select_engine(arguments.backend, arguments.cmdstan, progress=options.progress)
    engine = DistributedEngine(engine, executor) if (executor := resolve_executor(arguments.executor)) else engine
    data = original.build_data()
    first_raw_draws = raw_draws = _run_engine(engine, source, data, options)
    divergence_count = int(raw_draws.stats["divergent__"].sum()) if request.adapt_delta is None else 0
    if divergence_count:
        options = replace(options, adapt_delta=RETRY_ADAPT_DELTA)
        if options.progress:
            print_notice(f"Divergent transitions: {divergence_count}. Sampling once more, with a higher adapt_delta.")
        raw_draws = _run_engine(engine, source, data, options)

    output = ProgramOutput.from_chains(original, raw_draws.values, MAX_DIGIT_COUNT)
    source_changes = identify_changes(source, output)
    values, edit = output.build_values(source_changes.changes, source_changes.redefined_names, options.seed)
    if edit.omitted_names:
        emit_warning(edit.describe())
    provenance = {
        **build_provenance(program, engine, first_raw_draws, False),
        **request.to_provenance(),
        "warmup_iterations": options.warmup,
        "final_adapt_delta": options.adapt_delta,
        "divergences_before_retry": divergence_count,
        "arguments": arguments.to_record(),
        STAN_FILE_KEY: source.name,
        **edit.to_provenance(),
    }
    return Draws(forms.model, values, options.chains, raw_draws.stats, source.text, provenance)


def _run_engine(engine: Engine, source: ProgramSource, data: Mapping[str, Any], options: SamplerOptions) -> RawDraws:
    """Run `source` on `engine` with `data` and `options`. An error names the line that causes it."""
    with add_error_line(source, data):
        raw_draws = engine.sample(source.text, data, options)
        # After an exception in generated quantities, CmdStan writes NaN for all of them and continues.
        names = raw_draws.values.keys() & source.parse_declarations("generated quantities").keys()
        is_nan = [np.isnan(raw_draws.values[name]).reshape(options.chains * options.draws, -1) for name in names]
        if is_nan and (failure_count := np.hstack(is_nan).all(axis=1).sum()):
            raise SamplingError(
                f"The program's generated quantities failed in {failure_count:,} draws. Check their arguments."
            )
    return raw_draws


def _convert_inits(program: Program, source: ProgramSource, options: SamplerOptions) -> list[dict[str, Array]]:
    """Return the initial values in `options` for `source`, an edited copy of `program`.

    They have brms's names, except for the parameters that `source` adds.
    """
    names = source.parse_declarations("parameters")
    added_names = [name for name in names if name not in program.lowered.parameter_names.values()]
    inits = options.chain_inits
    if missing_names := [name for name in added_names if not all(name in init for init in inits)]:
        raise FrmstanError(f"init lacks {format_names(missing_names)}. Give each parameter that the edit adds a value.")
    model_inits = [{name: value for name, value in init.items() if name not in added_names} for init in inits]
    converted_inits = to_engine_inits(program, convert_user_inits(program.plan, model_inits))
    return [
        {name: (init if name in added_names else converted)[name] for name in names}
        for init, converted in zip(inits, converted_inits, strict=True)
    ]
