"""`Equation`, the result of `Model.equation`."""

from collections.abc import Iterator, Sequence

from frmstan.binding.bound_model import BoundModel
from frmstan.ir.expr import Array
from frmstan.ir.model import ModelIR
from frmstan.notation.latex import render_latex
from frmstan.notation.sections import build_sections
from frmstan.notation.text import render_text
from frmstan.notation.tokens import Section, Statement

_MAX_CONSTANT_SIZE = 36  # a 6 by 6 covariance matrix


class Equation:
    """A model in mathematical notation. It prints as text, renders in a notebook, and has the source `latex`."""

    def __init__(self, sections: Sequence[Section]) -> None:
        self._text, self._latex_rows = "\n".join(render_text(sections)), render_latex(sections)

    @property
    def latex(self) -> str:
        """An `align*` environment, which needs the LaTeX package amsmath."""
        return f"\\begin{{align*}}\n{self._latex_rows}\n\\end{{align*}}"

    def __repr__(self) -> str:
        return self._text

    def _repr_latex_(self) -> str:
        return f"$$\\begin{{aligned}}\n{self._latex_rows}\n\\end{{aligned}}$$"


def build_equation(model: BoundModel, notes: Sequence[str] = (), include_priors: bool = True) -> Equation:
    """Return the equation of `model`, followed by the user's constants, the coding of binary responses and `notes`.

    Without `include_priors`, the section of the priors is omitted.
    """
    texts = {
        "Constants": list(_describe_user_constants(model)),
        "Notes": [*describe_response_coding(model.ir), *notes],
    }
    appendix = (Section(title, [Statement((), line) for line in lines]) for title, lines in texts.items() if lines)
    return Equation([*build_sections(model, include_priors), *appendix])


def _describe_user_constants(model: BoundModel) -> Iterator[str]:
    """Yield the value of each small data stanvar of `model`, because Stan code refers to it only by its name."""
    for item in model.specification.stanvars.select_block("data"):
        if item.value is not None and item.value.size <= _MAX_CONSTANT_SIZE:
            yield f"{item.name} = {_format_array(item.value)}"


def _format_array(value: Array) -> str:
    """Return the number or array `value`, with each row in parentheses."""
    return f"({', '.join(map(_format_array, value))})" if value.ndim else f"{value:.7g}"


def describe_response_coding(model: ModelIR) -> list[str]:
    """Return a line for each labeled Bernoulli response of `model` that says which label is coded as a success."""
    return [
        f"A success is {response.name} = '{response.categories[1]}', not '{response.categories[0]}'."
        for response in model.responses
        if response.categories and response.family == "bernoulli"
    ]
