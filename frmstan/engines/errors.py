"""Exceptions for failures that Stan reports, with the same messages for both engines."""

from frmstan.errors import FrmstanError

_MAX_OUTPUT_LINES = 12


class BuildError(FrmstanError):
    """The C++ toolchain could not build a program that stanc accepted."""


class SamplingError(FrmstanError):
    """Stan stopped with an error while it ran a program."""


def make_stanc_error(message: str) -> FrmstanError:
    """Return the error for a program that stanc rejected with `message`."""
    return FrmstanError(
        f"Stan does not accept the program:\n{format_output_tail(message)}\n"
        "Check any Stan code in the model's priors or formulas. If that code is valid, report this as a bug in frmstan."
    )


def make_sampling_error(message: str, algorithm_name: str = "") -> SamplingError:
    """Return the error for a run that failed with `message`. `algorithm_name` is empty for NUTS."""
    output = format_output_tail(message)
    if "initialization failed" in message.lower():
        return SamplingError(
            f"The sampler found no initial values at which the log density and its gradient are finite:\n{output}\n"
            "Check that the links and priors keep each parameter within its bounds, rescale large predictors, "
            "or set initial values with init (try init=0)."
        )
    if algorithm_name:
        return SamplingError(
            f"Stan stopped during {algorithm_name}:\n{output}\n"
            "Try another seed or algorithm, or more informative priors. Omit algorithm to sample with NUTS."
        )
    return SamplingError(
        f"Stan stopped with an error:\n{output}\nCheck the data, priors and sampler settings that the error names."
    )


def format_output_tail(output: str) -> str:
    """Return the last distinct nonblank lines of a tool's `output`, truncated and indented."""
    lines = dict.fromkeys(reversed([line.rstrip()[:400] for line in output.splitlines() if line.strip()]))
    return "\n".join(f"  {line}" for line in reversed(list(lines)[:_MAX_OUTPUT_LINES]))
