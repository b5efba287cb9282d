"""Finds the generated program that a Stan file is a copy of: the model's own, or its other form."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from frmstan.binding.bound_model import BoundModel
from frmstan.codegen.compile import compile_model
from frmstan.codegen.program import Program
from frmstan.errors import FrmstanError, format_names
from frmstan.user_code.program_source import ProgramSource

_FORMULA_PREFIX_LENGTH = 20  # the header may wrap a longer part of the formula


@dataclass(frozen=True)
class ProgramForms:
    """The programs of `model`. `get_program` returns its own for `thread_count`, or another number of threads."""

    model: BoundModel
    get_program: Callable[[int], Program]
    thread_count: int = 1

    def __iter__(self) -> Iterator[Program]:
        """Yield the model's own program, and then the optimized or unoptimized form that it does not use."""
        specification, thread_counts = self.model.specification, sorted({1, self.thread_count})
        yield from map(self.get_program, thread_counts)
        other_model = replace(self.model, specification=replace(specification, rewrite=specification.rewrite is False))
        yield from (compile_model(other_model, count) for count in thread_counts)

    def select_program(self, source: ProgramSource) -> Program:
        """Return the program whose declarations are closest to those of `source`, and whose data it can run on."""
        data_names, names = set(source.parse_declarations("data")), set(source.parse_declarations("data", "parameters"))
        declared_names: dict[Program, set[str]] = {}
        for program in self:
            declared_names[program] = {*program.build_data(), *program.lowered.parameter_names.values()}
            if declared_names[program] == names:
                return program
        usable_programs = [program for program in declared_names if data_names.issubset(program.build_data())]
        program = min(usable_programs or declared_names, key=lambda program: len(declared_names[program] ^ names))
        if not usable_programs:
            raise FrmstanError(
                f"'{source.name}' declares the data {format_names(sorted(data_names - set(program.build_data())))}, "
                "which standata() lacks. If it was generated for another model, data set, version of frmstan or number "
                "of threads, edit a new copy of stancode(). Define your own constants in transformed data, and pass "
                "your own data with stanvars=."
            )
        if (absent_names := declared_names[program] - names) and not self._has_formula_comment(program, source):
            raise FrmstanError(
                f"'{source.name}' appears to be the program of another model: it lacks "
                f"{format_names(sorted(absent_names))}, and the comment with this model's formula. Edit a copy of this "
                "model's stancode(), and keep that comment."
            )
        return program

    def _has_formula_comment(self, program: Program, source: ProgramSource) -> bool:
        """Return whether `source` retains the line of the header of `program` that quotes the formula."""
        prefix = self.model.specification.formula.text.partition("\n")[0][:_FORMULA_PREFIX_LENGTH]
        lines = program.code.splitlines()
        return next((line for line in lines if prefix in line), lines[0]) in map(str.strip, source.text.splitlines())
