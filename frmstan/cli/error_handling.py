"""The handling of errors, warnings, signals and exit codes that all commands share."""

import os
import re
import signal
import sys
import warnings
from typing import Any

import click

from frmstan.errors import FrmstanError, FrmstanWarning, print_notice

EXIT_ERROR = 1
EXIT_DRIFT = 3
EXIT_NOT_CONVERGED = 4
# By shell convention, a process that is terminated by a signal exits with 128 plus the signal number.
_SIGNAL_EXIT_OFFSET = 128
_SIGPIPE = 13
_KEYWORD_ARGUMENT_PATTERN = re.compile(
    r"(?<= )(adapt_delta|allow_new_levels|backend|max_treedepth|re_formula|resp)=(True|(?=\S))"
)


class ErrorHandlingGroup(click.Group):
    """A command group that converts exceptions and signals to messages and exit codes."""

    def main(self, *args: Any, **kwargs: Any) -> Any:
        """Run the command line without click's expansion on Windows, which turns the formula `~0` into a path."""
        kwargs["windows_expand_args"] = False
        return super().main(*args, **kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        """Run the command in `ctx`, and print its warnings and errors to standard error without a traceback."""
        # Exiting by an exception runs the cleanup that stops the chains and removes partially written files.
        previous_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(_SIGNAL_EXIT_OFFSET + number))
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("always", FrmstanWarning)
                warnings.showwarning = lambda message, *_, **__: print_notice(
                    f"Warning: {_translate_keywords_to_options(message)}"
                )
                return super().invoke(ctx)
        except BrokenPipeError:
            _redirect_stdout_to_null()
            ctx.exit(_SIGNAL_EXIT_OFFSET + _SIGPIPE)
        except KeyboardInterrupt:
            print_notice("Interrupted.")
            ctx.exit(_SIGNAL_EXIT_OFFSET + signal.SIGINT)
        except MemoryError:
            print_notice("Error: Out of memory. Use fewer rows, terms or draws.")
            ctx.exit(EXIT_ERROR)
        except (FrmstanError, OSError, UnicodeError) as error:
            print_notice(f"Error: {_translate_keywords_to_options(error)}")
            ctx.exit(EXIT_ERROR)
        finally:
            signal.signal(signal.SIGTERM, previous_handler)


def _translate_keywords_to_options(message: object) -> str:
    """Replace keyword arguments in `message`, such as allow_new_levels=True, with their command-line options.

    Only the first line is changed, because later lines may quote the user's input.
    """
    first_line, newline, remainder = str(message).partition("\n")
    translated_line = _KEYWORD_ARGUMENT_PATTERN.sub(
        lambda match: f"--{match[1].replace('_', '-')}{'' if match[2] else ' '}", first_line
    )
    return translated_line + newline + remainder


def _redirect_stdout_to_null() -> None:
    """Redirect standard output to the null device, so that Python's flush at exit does not fail on the closed pipe."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
