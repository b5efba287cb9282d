"""The `check` command, which compares committed Stan programs with those generated from their model files."""

import difflib
from collections.abc import Iterable
from pathlib import Path

import click

from frmstan.cli.error_handling import EXIT_DRIFT, EXIT_ERROR
from frmstan.cli.model_file import ModelConfig
from frmstan.cli.options import format_examples
from frmstan.cli.output import validate_output_paths, write_text
from frmstan.errors import FrmstanError, print_notice
from frmstan.settings import Settings, load_settings


@click.command(epilog=format_examples("check models", "check --update models/sleep.toml"))
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path))
@click.option("--update", is_flag=True, help="Rewrite the programs that differ, and write those that are missing.")
@click.pass_context
def check(context: click.Context, paths: tuple[Path, ...], update: bool) -> None:
    """Compare each model file's generated program with the .stan file of the same name.

    PATHS are model files, or directories to search for them. They default to `models` in [tool.frmstan], or else the
    directory "models". Differences are printed as a diff. If CmdStan is pinned, an installation must satisfy the pin.

    The exit code is 3 if a program differs, and 1 if a model is invalid or the pin is not satisfied.
    """
    settings = load_settings()
    files = _find_model_files(paths or settings.model_paths)
    changed_count = error_count = 0
    for file in files:
        try:
            changed_count += _check_program(file, update)
        except FrmstanError as error:
            print_notice(f"Error in '{file}': {error}")
            error_count += 1
    outcome = "updated" if update else "out of date"
    hint = " (`frmstan check --update` rewrites them)" if changed_count and not update else ""
    unchanged_count = len(files) - changed_count - error_count
    print_notice(f"Programs: {unchanged_count} unchanged, {error_count} failed, {changed_count} {outcome}{hint}.")
    _validate_cmdstan_pin(settings)
    context.exit(EXIT_ERROR if error_count else EXIT_DRIFT if changed_count and not update else 0)


def _find_model_files(paths: Iterable[Path]) -> list[Path]:
    """Return the model files that are among `paths` or below them, relative to the working directory if possible."""
    files: list[Path] = []
    for path in paths:
        matches = sorted(file for file in path.rglob("*.toml") if _is_model_file(file.relative_to(path)))
        if not matches and not (path.is_file() and path.suffix.lower() == ".toml"):
            raise FrmstanError(
                f"There is no .toml model file at '{path}'. Specify the model files or their directory on the command "
                'line, or as models = ["analysis"] in [tool.frmstan] of pyproject.toml.'
            )
        files += matches or [path]
    working_directory = Path.cwd()
    return list(
        dict.fromkeys(
            file.relative_to(working_directory) if file.is_relative_to(working_directory) else file for file in files
        )
    )


def _is_model_file(path: Path) -> bool:
    return path.name != "pyproject.toml" and not any(component.startswith(".") for component in path.parts)


def _check_program(file: Path, update: bool) -> bool:
    """Return whether the committed program of the model `file` differs from the generated one.

    If it differs, rewrite it if `update` is true, and print a diff otherwise. Line endings are ignored, because git may
    convert them.
    """
    program_path, config = file.with_suffix(".stan"), ModelConfig.from_file(file)
    generated_code = config.build_model().stancode()
    try:
        committed_code = program_path.read_text(encoding="utf-8-sig", errors="replace") if program_path.exists() else ""
    except OSError as error:
        raise FrmstanError(f"Cannot read '{program_path}': {error.strerror}.") from None
    if committed_code == generated_code:
        return False
    if update:
        validate_output_paths(config.input_paths, program_path)
        write_text(generated_code, program_path)
        print_notice(f"Wrote '{program_path}'.")
    else:
        committed_label = f"{program_path} ({'committed' if committed_code else 'missing'})"
        diff_lines = difflib.unified_diff(
            committed_code.split("\n"),
            generated_code.split("\n"),
            committed_label,
            f"{program_path} (generated)",
            lineterm="",
        )
        write_text("\n".join(diff_lines))
    return True


def _validate_cmdstan_pin(settings: Settings) -> None:
    """Raise an error if `settings` pin a CmdStan version that no installation satisfies."""
    if settings.cmdstan_pin is not None:
        from frmstan.engines.cmdstan.toolchain import require_toolchains

        toolchain = require_toolchains(settings)[0]
        print_notice(f"CmdStan {toolchain.version} satisfies the pin {settings.cmdstan_pin.text}.")
