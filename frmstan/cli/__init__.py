"""The command-line interface. Commands import the compiler lazily, so that help and usage errors appear quickly."""

import click

from frmstan.cli import check, describe, fit, toolchain
from frmstan.cli.error_handling import ErrorHandlingGroup
from frmstan.version import __version__

version_option = click.version_option(__version__, prog_name="frmstan", message="%(prog)s %(version)s")


@click.group(
    cls=ErrorHandlingGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    epilog="\b\nExample:\n  frmstan dataset sleepstudy > sleepstudy.csv\n"
    '  frmstan sample "Reaction ~ Days + (Days | Subject)" sleepstudy.csv',
)
@version_option
def main() -> None:
    """Compile brms-style regression formulas to Stan, and fit them.

    Results go to standard output and messages to standard error. The exit code is 0 on success, 1 for invalid input,
    2 for invalid usage, 3 if `check` finds a difference, and 4 if a fit has not converged.
    """


for _command in (*describe.COMMANDS, *fit.COMMANDS, check.check, toolchain.cmdstan, toolchain.cache, toolchain.doctor):
    main.add_command(version_option(_command))
