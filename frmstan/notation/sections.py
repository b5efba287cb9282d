"""Builds the statements of a model: its likelihood, then a definition for each symbol in use, and then its priors."""

from collections.abc import Iterator

from frmstan.binding.bound_model import BoundModel
from frmstan.ir.expr import Data, Expr, Let, Size
from frmstan.ir.model import Density
from frmstan.ir.notation import Annotation, Notation, shorten_list
from frmstan.notation.predictors import annotate_predictors
from frmstan.notation.printer import NotationPrinter
from frmstan.notation.priors import describe_density, print_priors
from frmstan.notation.tokens import Section, Statement

_USER_CODE_BLOCKS = ("tdata", "parameters", "tparameters", "model", "likelihood")


def build_sections(model: BoundModel, include_priors: bool = True) -> list[Section]:
    """Return the non-empty sections of the equation of `model`. Only their constants depend on the rows of the data.

    Without `include_priors`, the section of the priors is omitted.
    """
    return [section for section in _SectionBuilder(model).build() if include_priors or section.title != "Priors"]


class _SectionBuilder:
    """A builder of the sections of `model`. Each log density is printed, unless a printed annotation replaces it."""

    def __init__(self, model: BoundModel) -> None:
        self._model, self._ir = model, model.ir
        predictor_annotations = annotate_predictors(model)
        self._annotations = {**model.ir.annotations, **predictor_annotations}
        self._predictors: dict[Expr, list[Statement]] = {expr: [] for expr in predictor_annotations}
        self._column_names = set(model.frame.table.column_names)
        self._printer = NotationPrinter(
            self._annotations,
            {response.row_count for response in model.ir.responses},
            self._column_names,
            {
                block.effects: [coefficient.full_label for coefficient in block.coefficients]
                for block in model.ir.all_blocks
            },
        )
        self._replaced_densities = set(model.missing_response_densities)  # the likelihood states these
        self._printed_notations: set[Notation] = set()
        self._definitions: list[Statement] = []
        self._data_notes: list[Statement] = []

    def build(self) -> list[Section]:
        likelihood = [
            statement
            for response in self._ir.responses
            for statement in self._print_annotation(self._annotations.get(response.likelihood.expr))
        ]
        likelihood += [
            self._printer.print_statement(describe_density(density.expr, density.comment))
            for density in self._find_remaining_densities()
            if density.role == "likelihood"
        ]
        self._define_pending_symbols()
        other_densities = [density for density in self._find_remaining_densities() if density.role != "likelihood"]
        priors = print_priors(self._model, other_densities, self._printer)
        self._define_pending_symbols()
        if self._model.specification.sample_prior == "only":
            likelihood.append(Statement((), "Prior only: the likelihood is omitted."))
        sections = [
            Section("Likelihood", likelihood),
            Section("Predictors", [statement for group in self._predictors.values() for statement in group]),
            Section("Terms", self._definitions),
            Section("Priors", priors),
            Section("Stan code", list(self._list_user_code())),
            Section("Data", list(dict.fromkeys(self._data_notes))),
        ]
        return [section for section in sections if section.statements]

    def _list_user_code(self) -> Iterator[Statement]:
        """Yield the user's statements that can affect the model. The other sections call them as `user_` functions."""
        spec = self._model.specification
        codes = [
            (block, item.snippet.text) for block in _USER_CODE_BLOCKS for item in spec.stanvars.select_block(block)
        ]
        for origin, code in (*codes, *(("prior", code) for code in spec.priors.unchecked)):
            yield from (Statement((), f"{origin}: {line.strip()}") for line in code.splitlines() if line.strip())

    def _print_annotation(self, annotation: Annotation | None) -> Iterator[Statement]:
        """Yield the statements of `annotation` that are not yet printed, and record the densities that they replace."""
        if annotation is None:
            return
        self._replaced_densities.update(annotation.replaced_densities)
        for notation in annotation.statements:
            if notation not in self._printed_notations:
                self._printed_notations.add(notation)
                yield self._printer.print_statement(notation)

    def _define_pending_symbols(self) -> None:
        """Add a definition or a description for each symbol that the printer has met, including those in them."""
        printer = self._printer
        while printer.pending:
            expr = printer.pending.popleft()
            statements = self._predictors.get(expr, self._data_notes if isinstance(expr, Data) else self._definitions)
            if expr in self._annotations:
                statements += self._print_annotation(self._annotations[expr])
            elif isinstance(expr, Let):
                note = shorten_list(expr.comment.split(", "))
                statements.append(printer.print_statement(Notation("{} = {}", expr, expr.definition, note=note)))
            elif isinstance(expr, Data) and self._needs_description(expr):
                note = shorten_list(expr.comment.split(", "))
                note += f"; {expr.section}" if "(" in expr.section and expr.section not in note else ""
                statements.append(printer.print_statement(Notation("{:all}", expr, note=note)))

    def _needs_description(self, data: Data) -> bool:
        """Return whether `data` has a description, and is printed by a name that is not that of a column."""
        is_named = isinstance(data, Size) or any(isinstance(dim, Size) for dim in data.shape) or len(data.shape) > 1
        return is_named and data.comment not in ("", data.name) and data.name not in self._column_names

    def _find_remaining_densities(self) -> Iterator[Density]:
        """Yield the densities that depend on parameters, and that no printed statement replaces."""
        for density in self._ir.densities:
            if density.expr.depends_on_parameters and density.expr not in self._replaced_densities:
                yield density
