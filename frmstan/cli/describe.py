"""The commands that need no engine: `stancode`, `standata`, `equation`, `priors`, `explain` and `dataset`."""

import json
from pathlib import Path

import click

from frmstan.cli.model_file import ModelConfig
from frmstan.cli.options import add_model_options, format_examples
from frmstan.cli.output import table_output_option, text_output_option, validate_output_paths, write_table, write_text

EXAMPLE_MODEL_ARGUMENTS = '"Reaction ~ Days + (Days | Subject)" sleepstudy.csv'


@click.command(
    epilog=format_examples('stancode "count ~ zBase + (1 | patient)" epilepsy.csv --family poisson -o model.stan')
)
@add_model_options
@text_output_option
def stancode(config: ModelConfig, output: Path | None) -> None:
    """Print the model's Stan program."""
    validate_output_paths(config.input_paths, output)
    write_text(config.build_model().stancode(), output)


@click.command(epilog=format_examples(f"standata {EXAMPLE_MODEL_ARGUMENTS} -o data.json"))
@add_model_options
@text_output_option
def standata(config: ModelConfig, output: Path | None) -> None:
    """Print the program's data, as the JSON that CmdStan reads."""
    from frmstan.engines.stan_json import to_stan_json

    validate_output_paths(config.input_paths, output)
    write_text(to_stan_json(config.build_model().standata()), output)


@click.command(
    epilog=format_examples(f"equation {EXAMPLE_MODEL_ARGUMENTS}", "equation models/sleep.toml --latex -o model.tex")
)
@add_model_options
@click.option("--latex", is_flag=True, help="Print LaTeX, which needs the package amsmath.")
@text_output_option
def equation(config: ModelConfig, latex: bool, output: Path | None) -> None:
    """Print the model in mathematical notation."""
    validate_output_paths(config.input_paths, output)
    model_equation = config.build_model().equation()
    write_text(model_equation.latex if latex else str(model_equation), output)


@click.command(epilog=format_examples(f'priors {EXAMPLE_MODEL_ARGUMENTS} --prior "prior(normal(0, 20), class = b)"'))
@add_model_options
@table_output_option
def priors(config: ModelConfig, output: Path | None) -> None:
    """Print every parameter that takes a prior, and the prior in use."""
    validate_output_paths(config.input_paths, table_paths=[output])
    table = config.build_model().prior_summary()
    if output is None:
        write_text(repr(table))
    else:
        write_table(table, output)


@click.command(epilog=format_examples(f"explain {EXAMPLE_MODEL_ARGUMENTS}", "explain models/sleep.toml --choices"))
@add_model_options
@click.option("--choices", is_flag=True, help="Print only the optimizer's choices, as a table for a model file.")
@text_output_option
def explain(config: ModelConfig, choices: bool, output: Path | None) -> None:
    """Print the compiler's decisions for the model, and the reasons for them."""
    validate_output_paths(config.input_paths, output)
    model = config.build_model()
    # JSON strings and booleans are also valid TOML.
    lines = (" = ".join(json.dumps(item, ensure_ascii=False) for item in choice) for choice in model.choices.items())
    write_text("\n".join(["[rewrite]", *lines]) if choices else model.explain(), output)


@click.command(epilog=format_examples("dataset sleepstudy > sleepstudy.csv"))
@click.argument("name", required=False)
@text_output_option
def dataset(name: str | None, output: Path | None) -> None:
    """Print the built-in data set NAME as CSV. Without NAME, list the data sets and their sources."""
    from frmstan.datasets import SOURCES_PATH, get_dataset_path

    validate_output_paths([], output)
    write_text((SOURCES_PATH if name is None else get_dataset_path(name)).read_text(encoding="utf-8"), output)


COMMANDS = (stancode, standata, equation, priors, explain, dataset)
