"""A generated Stan program: its source code, and the data to run it with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from frmstan.codegen.explain import describe_rewrites
from frmstan.codegen.lower import LoweredProgram, lower_plan
from frmstan.codegen.names import sanitize_comment
from frmstan.codegen.reduce_sum import compute_grainsize
from frmstan.codegen.render import render_program
from frmstan.ir.expr import Array, Data, Parameter, get_concrete_shape
from frmstan.notation.text import render_text
from frmstan.notation.tokens import Section
from frmstan.passes.plan import Plan


@dataclass(frozen=True, eq=False)
class Program:
    """The Stan `code` for `plan`, with the mappings between the plan's symbols and the program's variables."""

    plan: Plan
    lowered: LoweredProgram
    code: str
    thread_count: int = 1  # per chain; `code` is the same for any value above 1

    @classmethod
    def from_plan(
        cls, plan: Plan, header: Sequence[str], thread_count: int = 1, equation: Sequence[Section] = ()
    ) -> Program:
        """Generate the program for `plan`. Its leading comment has `header`, `equation` and the plan's decisions.

        If no sum benefits from threads, the result is the single-threaded program, whatever `thread_count` is.
        """
        lowered = lower_plan(plan, header, is_threaded=thread_count > 1)
        # The equation names constants that come from the data, so that other rows give the same program.
        equation_lines = render_text(equation, {symbol: name for name, symbol in lowered.data_symbols.items()})
        paragraphs = filter(None, (equation_lines, describe_rewrites(plan)))
        comment_lines = (sanitize_comment(line) for paragraph in paragraphs for line in ("", *paragraph))
        lowered = replace(lowered, ast=replace(lowered.ast, header=(*lowered.ast.header, *comment_lines)))
        return cls(plan, lowered, render_program(lowered.ast), thread_count if lowered.grainsize_row_counts else 1)

    def build_data(self, recover: bool = True) -> dict[str, Any]:
        """Return the Stan data. `recover=False` disables the large generated quantities, which are faster in NumPy."""
        values = {name: _to_stan_value(symbol) for name, symbol in self.lowered.data_symbols.items()}
        if self.lowered.recovery_flag_name:
            values[self.lowered.recovery_flag_name] = int(recover)
        return values | {
            name: compute_grainsize(row_count, self.thread_count)
            for name, row_count in self.lowered.grainsize_row_counts.items()
        }

    def extract_parameter_values(self, output: Mapping[str, Array], draw_count: int) -> dict[Parameter, Array]:
        """Return the plan's parameters from an engine's `output`, with the chains concatenated to `draw_count` draws.

        A parameter of size zero, which Stan omits from `output`, gets an empty array.
        """
        return {
            parameter: output.get(name, np.empty(0)).reshape(draw_count, *get_concrete_shape(parameter))
            for parameter, name in self.lowered.parameter_names.items()
        }


def _to_stan_value(symbol: Data) -> Any:
    """Return the value of `symbol` as an array or a Python scalar, with indices converted to one-based."""
    value = np.array(symbol.value, dtype=float if symbol.kind == "real" else int, order="C")
    if symbol.kind == "index":
        value += 1
    return value if value.ndim else value.item()
