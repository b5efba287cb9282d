"""The arguments that several commands share."""

import functools
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from frmstan.cli.model_file import ModelConfig
from frmstan.readers.options import ReadOptions

type CommandCallback = Callable[..., None]
DATA_PATH_TYPE = click.Path(readable=False, allow_dash=True, path_type=Path)
_MODEL_KEYS = ("family", "prior", "sample_prior", "reparameterize", "rewrite", "contrasts", "data2")
# Not indented, because it is appended to a docstring that the compiler has already dedented.
_USAGE = """

Pass a FORMULA in quotes and a DATA file (CSV, TSV, Excel, ods, Parquet, Feather, rds, Stata, SPSS or SAS;
- is standard input). FORMULA may instead be a .toml model file, whose keys are overridden by DATA and the options.
"""


def _parse_name_value_pairs(
    _: click.Context, option: click.Parameter, entries: tuple[str, ...]
) -> dict[str, str] | None:
    """Parse the NAME=VALUE `entries` of `option` into a dict, or return None if there are none."""
    pairs = {name: value for name, _, value in (entry.partition("=") for entry in entries)}
    if len(pairs) < len(entries) or not all(pairs.values()):
        raise click.BadParameter(f"expected {option.metavar}, at most once for each name.")
    return pairs or None


def compose_decorators(
    *decorators: Callable[[CommandCallback], CommandCallback],
) -> Callable[[CommandCallback], CommandCallback]:
    """Return one decorator that is equivalent to `decorators` stacked in the given order."""
    return lambda function: functools.reduce(lambda inner, outer: outer(inner), reversed(decorators), function)


_model_options = compose_decorators(
    click.argument("formula"),
    click.argument("data", type=DATA_PATH_TYPE, required=False),
    click.option(
        "--family",
        metavar="TEXT",
        help="The family, as in brms: poisson, \"binomial(link = 'probit')\". Default: gaussian.",
    ),
    click.option(
        "--prior", multiple=True, help='A prior, as in brms: "prior(normal(0, 1), class = b)", or flat. Repeatable.'
    ),
    click.option(
        "--sample-prior",
        type=click.Choice(["no", "yes", "only"]),
        help="'yes' adds prior draws; 'only' omits the likelihood.",
    ),
    click.option(
        "--reparameterize/--no-reparameterize",
        default=None,
        help="Use the non-centered parameterization for every group term, or for none.",
    ),
    click.option("--rewrite/--no-rewrite", default=None, help="--no-rewrite gives the unoptimized program."),
    click.option(
        "--contrasts",
        multiple=True,
        metavar="COLUMN=KIND",
        callback=_parse_name_value_pairs,
        help="A factor's contrasts: treatment, sum, helmert or poly.",
    ),
    click.option(
        "--data2",
        multiple=True,
        metavar="NAME=FILE",
        callback=_parse_name_value_pairs,
        help="A file that contains a labeled matrix.",
    ),
)
_read_options = compose_decorators(
    click.option("--names", multiple=True, metavar="A,B,C", help="The column names of a file that has no header."),
    click.option("--sep", metavar="CHAR", help="The separator: a character, tab or space. Default: detected."),
    click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark; the other separates thousands."),
    click.option("--encoding", metavar="NAME", help="The text encoding, such as cp1252 or utf-16. Default: utf-8."),
    click.option("--sheet", metavar="NAME", help="The workbook's sheet. Default: the one with the model's columns."),
    click.option("--skip", type=click.IntRange(min=0), metavar="N", help="The number of lines above the header."),
    click.option(
        "--skip-footer",
        type=click.IntRange(min=0),
        metavar="N",
        help="The number of rows below the data, such as notes.",
    ),
    click.option("--keep-totals", is_flag=True, default=None, help="Read rows that look like totals as observations."),
    click.option("--date-format", metavar="FORMAT", help="The date format, such as %d/%m/%Y. Default: ISO 8601."),
    click.option("--catalog", metavar="FILE", help="The .sas7bcat file with a SAS file's value labels."),
    click.option("--na", multiple=True, metavar="MARK", help="An additional missing value code. Repeatable."),
    click.option("--not-na", multiple=True, metavar="MARK", help="Read a code such as NA as a label. Repeatable."),
    click.option(
        "--factor",
        multiple=True,
        metavar="COLUMN[=A,B]",
        help="Read a column as a factor, optionally with its levels in order. Repeatable.",
    ),
    click.option("--ordered", multiple=True, metavar="COLUMN[=A,B]", help="Like --factor, for an ordered factor."),
    click.option("--numeric", multiple=True, metavar="COLUMN", help="Read codes, not their value labels. Repeatable."),
)


def _pop_provided_options(options: dict[str, Any], *names: str) -> dict[str, Any]:
    """Remove `names` from `options`, and return those of them that the user set."""
    popped = {name: options.pop(name) for name in names}
    return {name: value for name, value in popped.items() if value is not None and value != ()}


def add_read_options(function: CommandCallback) -> CommandCallback:
    """Add the options for data files to the command `function`, which receives them as the dict `read_arguments`."""

    @_read_options
    @functools.wraps(function)
    def command(**options: Any) -> None:
        read_arguments = _pop_provided_options(options, *(field.name for field in fields(ReadOptions)))
        function(read_arguments=read_arguments, **options)

    return command


def add_model_options(function: CommandCallback) -> CommandCallback:
    """Add the arguments that define a model to the command `function`, which receives them as a `ModelConfig`."""

    @_model_options
    @add_read_options
    @functools.wraps(function)
    def command(formula: str, data: Path | None, read_arguments: dict[str, Any], **options: Any) -> None:
        if formula.lower().endswith(".toml"):
            config = ModelConfig.from_file(Path(formula))
        elif data is None or "~" not in formula:
            raise click.UsageError(
                'Pass a formula in quotes and then a data file, as in "y ~ x" data.csv, or a .toml file.'
            )
        else:
            config = ModelConfig(formula)
        function(config.apply_overrides(data, read_arguments, _pop_provided_options(options, *_MODEL_KEYS)), **options)

    command.__doc__ = f"{(function.__doc__ or '').rstrip()}{_USAGE}"
    return command


def format_examples(*lines: str) -> str:
    """Format the example command `lines` as an epilog that click does not wrap, so that they can be pasted."""
    return "\b\nExample:" + "".join(f"\n  frmstan {line}" for line in lines)
