"""The commands that fit a model or use a saved fit: `sample`, `mle`, `summary` and `predict`."""

import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from frmstan.cli.describe import EXAMPLE_MODEL_ARGUMENTS
from frmstan.cli.error_handling import EXIT_NOT_CONVERGED
from frmstan.cli.model_file import ModelConfig
from frmstan.cli.options import DATA_PATH_TYPE, add_model_options, add_read_options, compose_decorators, format_examples
from frmstan.cli.output import (
    OUTPUT_PATH_TYPE,
    STDOUT_PATH,
    TABLE_SUFFIXES,
    table_output_option,
    validate_output_paths,
    write_table,
    write_text,
)
from frmstan.errors import FrmstanError, FrmstanWarning, print_notice
from frmstan.readers.options import ReadOptions
from frmstan.settings import BACKENDS

if TYPE_CHECKING:
    import pandas as pd

    from frmstan.api.posterior import Posterior
    from frmstan.data.table import Table

_POSITIVE_INTEGER_TYPE = click.IntRange(min=1)
_PROBABILITY_TYPE = click.FloatRange(0, 1, min_open=True, max_open=True)
_fit_argument = click.argument("fit", type=click.Path(readable=False, path_type=Path))
_prob_option = click.option(
    "--prob", type=_PROBABILITY_TYPE, metavar="P", default=0.95, help="The probability of the intervals. Default: 0.95."
)
_seed_option = click.option(
    "--seed", type=click.IntRange(min=0), metavar="N", help="The random seed, for reproducible results."
)
_summary_option = click.option(
    "--summary-file",
    type=OUTPUT_PATH_TYPE,
    help="Write the summary to a .csv, .tsv, .parquet or .feather file; - prints CSV.",
)
_report_options = compose_decorators(
    _prob_option,
    _summary_option,
    click.option("--draws-file", type=OUTPUT_PATH_TYPE, help="Write the draws to a file, in the same formats."),
)


@click.command(epilog=format_examples(f"sample {EXAMPLE_MODEL_ARGUMENTS} --seed 1 -o sleep.fit --draws-file draws.csv"))
@add_model_options
@click.option("--chains", type=_POSITIVE_INTEGER_TYPE, metavar="N", help="The number of chains. Default: 4.")
@click.option("--draws", type=_POSITIVE_INTEGER_TYPE, metavar="N", help="The number of draws per chain. Default: 1000.")
@click.option(
    "--warmup", type=click.IntRange(min=0), metavar="N", help="The number of warmup iterations. Default: adaptive."
)
@click.option("--thin", type=_POSITIVE_INTEGER_TYPE, metavar="N", help="Keep one draw in N.")
@_seed_option
@click.option("--cores", type=_POSITIVE_INTEGER_TYPE, metavar="N", help="The number of chains that run in parallel.")
@click.option(
    "--threads", type=_POSITIVE_INTEGER_TYPE, metavar="N", help="The number of threads per chain, for large data."
)
@click.option(
    "--algorithm",
    type=click.Choice(("sampling", "pathfinder", "laplace", "meanfield", "fullrank")),
    help="The inference algorithm. Default: sampling (NUTS). The others are approximate, and need CmdStan.",
)
@click.option("--adapt-delta", type=_PROBABILITY_TYPE, metavar="P", help="The target acceptance rate.")
@click.option(
    "--max-treedepth", type=_POSITIVE_INTEGER_TYPE, metavar="N", help="The maximum tree depth of NUTS. Default: 10."
)
@click.option("--backend", type=click.Choice(BACKENDS), help="The engine. Default: the configured backend.")
@click.option("--cmdstan", metavar="VERSION", help="Pin CmdStan to a version or a range.")
@click.option(
    "--stan-file", type=click.Path(readable=False, path_type=Path), help="Run this edited copy of the model's program."
)
@click.option("-q", "--quiet", is_flag=True, help="Show neither progress nor the default priors.")
@click.option(
    "-o", "--output", type=OUTPUT_PATH_TYPE, help="Save the fit, for `summary`, `predict` and frmstan.load()."
)
@_report_options
def sample(
    config: ModelConfig,
    stan_file: Path | None,
    quiet: bool,
    output: Path | None,
    prob: float,
    summary_file: Path | None,
    draws_file: Path | None,
    **sampler_options: Any,
) -> None:
    """Sample the posterior and print its summary.

    The exit code is 4 if the chains have not converged. The outputs are still written.
    """
    from frmstan.posterior.diagnostics import has_converged, screen_for_problems
    from frmstan.storage.archive import validate_destination

    input_paths = [*config.input_paths, *filter(None, [stan_file])]
    validate_output_paths(input_paths, output, table_paths=[summary_file, draws_file])
    if output is not None:
        if output == STDOUT_PATH or output.suffix.lower() in TABLE_SUFFIXES:
            raise FrmstanError(
                "-o saves the entire fit, as in -o model.fit. For tables, use --draws-file or --summary-file."
            )
        validate_destination(output)
    sample_arguments = {name: value for name, value in sampler_options.items() if value is not None}
    post = config.build_model().sample(progress=not quiet, stan_file=stan_file, **sample_arguments)
    if output is not None:
        post.save(output)
    _write_reports(post, prob, summary_file, draws_file)
    if not has_converged(screen_for_problems(post.draws)):
        sys.exit(EXIT_NOT_CONVERGED)


@click.command(epilog=format_examples(f"mle {EXAMPLE_MODEL_ARGUMENTS} --summary-file estimates.csv"))
@add_model_options
@_prob_option
@_summary_option
def mle(config: ModelConfig, prob: float, summary_file: Path | None) -> None:
    """Fit by maximum likelihood and print the summary.

    Only the bounds and constants of a model file's priors apply. --prior replaces those priors, and gives a maximum a
    posteriori fit. The exit code is 4 if the fit has not converged. The summary is still written.
    """
    validate_output_paths(config.input_paths, table_paths=[summary_file])
    prior = click.get_current_context().params["prior"]
    if "prior" in config.model_arguments and not prior:
        print_notice(
            "The model file's prior densities are ignored by maximum likelihood. Their bounds and constants apply."
        )
    fit = config.build_model().mle(prior or None)
    _write_summary(fit.summary(prob), summary_file)
    if not fit.convergence.converged:
        sys.exit(EXIT_NOT_CONVERGED)


@click.command(epilog=format_examples("summary sleep.fit --prob 0.9 --summary-file summary.csv"))
@_fit_argument
@_report_options
def summary(fit: Path, prob: float, summary_file: Path | None, draws_file: Path | None) -> None:
    """Print the summary of a saved fit."""
    from frmstan.api.load import load

    validate_output_paths([fit], table_paths=[summary_file, draws_file])
    _write_reports(load(fit), prob, summary_file, draws_file)


def _write_reports(post: "Posterior", prob: float, summary_file: Path | None, draws_file: Path | None) -> None:
    """Write the draws of `post` to `draws_file`, and its summary with `prob` intervals to `summary_file`.

    The summary is also printed, unless one of the tables goes to standard output.
    """
    if draws_file is not None:
        write_table(post.as_draws().reset_index(), draws_file)
    should_print = STDOUT_PATH not in (summary_file, draws_file)
    with warnings.catch_warnings():
        if should_print and sys.stdout.isatty():  # the summary ends with its warnings, so they would show twice
            warnings.simplefilter("ignore", FrmstanWarning)
        result = post.summary(prob=prob)
    _write_summary(result, summary_file, should_print)


def _write_summary(result: Any, path: Path | None, should_print: bool = True) -> None:
    """Write the table of the summary `result` to `path`, if there is one, and print `result` if `should_print`."""
    if path is not None:
        write_table(result.table.reset_index(names="variable"), path)
    if should_print and path != STDOUT_PATH:
        write_text(str(result))


@click.command(epilog=format_examples("predict sleep.fit new.csv --allow-new-levels --seed 1 -o predictions.csv"))
@_fit_argument
@click.argument("newdata", type=DATA_PATH_TYPE, required=False)
@click.option("--expected", is_flag=True, help="Summarize the expected value, rather than a new observation.")
@click.option("--re-formula", metavar="TEXT", help='The group terms to use: "~0" or "~(1 | g)". Default: all.')
@click.option("--allow-new-levels", is_flag=True, help="Simulate effects for levels that are not in the training data.")
@click.option("--resp", metavar="NAME", help="The response to predict, in a multivariate model.")
@_prob_option
@_seed_option
@add_read_options
@table_output_option
def predict(
    fit: Path,
    newdata: Path | None,
    expected: bool,
    prob: float,
    read_arguments: dict[str, Any],
    output: Path | None,
    **options: Any,
) -> None:
    """Print predictions from a saved fit, as CSV.

    The predictions are for the rows of NEWDATA, or else for the training data. Each is printed with its row number and
    its input values.
    """
    import numpy as np

    from frmstan.api.load import load
    from frmstan.stats.summaries import compute_interval_probs

    validate_output_paths([fit, *filter(None, [newdata])], table_paths=[output])
    post = load(fit)
    training_frame = post.model.frame
    if newdata is None:
        ReadOptions(**read_arguments).reject_fields("predictions without NEWDATA", *read_arguments)
    table = None if newdata is None else _read_new_data(newdata, ReadOptions(**read_arguments), training_frame.table)
    estimates = (post.fitted if expected else post.predict)(table, probs=compute_interval_probs(prob), **options)
    inputs, row_indices = (
        (training_frame.data, training_frame.row_indices)
        if table is None
        else (table.select_loaded_columns().to_pandas(), np.arange(len(table)))
    )
    write_table(_join_inputs(inputs.set_axis(row_indices + 1), estimates), output or STDOUT_PATH)


def _read_new_data(path: Path, options: ReadOptions, training_table: "Table") -> "Table":
    """Read new data from `path` with `options`. Columns that are factors in `training_table` are read as labels."""
    from frmstan.data.columns import Factor
    from frmstan.readers.files import read_table

    columns = {name: training_table.get_column(name) for name in training_table.column_names}
    training_levels = {
        name: column.levels for name, column in columns.items() if isinstance(column, Factor) and not column.is_logical
    }
    return read_table(path, options, training_table.column_names if len(columns) > 1 else (), training_levels)


def _join_inputs(inputs: "pd.DataFrame", estimates: "pd.DataFrame") -> "pd.DataFrame":
    """Join each row of `inputs` to its rows of `estimates`, which has one for each category of a categorical result."""
    repeat_count = len(estimates) // len(inputs)
    repeated = inputs.loc[inputs.index.repeat(repeat_count)].reset_index(names=".row", allow_duplicates=True)
    if estimates.index.nlevels > 1:
        estimates = estimates.droplevel(0).reset_index()
    return repeated.join(estimates.reset_index(drop=True), lsuffix=" (data)")


COMMANDS = (sample, mle, summary, predict)
