"""The printing of expressions: the text must have the value of the expression, and the LaTeX must be well formed."""

import math

import numpy as np
import pytest

from frmstan.ir.evaluator import evaluate_constant
from frmstan.ir.expr import Data, const
from frmstan.ir.functions import elementwise as f
from frmstan.ir.notation import Notation
from frmstan.ir.traversal import walk_nodes
from frmstan.notation.latex import render_latex
from frmstan.notation.printer import NotationPrinter
from frmstan.notation.tokens import Section

OPERATIONS = (
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: a * b,
    lambda a, b: a / b,
    lambda a, b: -a,
    lambda a, b: f.square(a),
    lambda a, b: a * f.inv(b),
    lambda a, b: a * f.inv_sqrt(f.square(b)),
    lambda a, b: f.inv_square(a),
    lambda a, b: f.power(f.square(a), f.tanh(b)),
    lambda a, b: f.expm1(f.tanh(a)),
    lambda a, b: f.log1m(-f.square(a)),
    lambda a, b: f.exp(f.log(f.square(a)) - f.lgamma(2 + f.tanh(b))),
)
FUNCTIONS = {**vars(math), "Gamma": math.gamma}


def make_random_expr(rng, depth):
    if not depth:
        value = round(rng.uniform(0.5, 2) * rng.choice([-1, 1]), 3)
        return const(value) if rng.random() < 0.2 else Data("x", np.asarray(value))
    return OPERATIONS[rng.integers(len(OPERATIONS))](make_random_expr(rng, depth - 1), make_random_expr(rng, depth - 1))


def print_notation(notation):
    return NotationPrinter({}, (), (), {}).print_statement(notation)


def test_printer_random_expressions_keep_their_value():
    rng = np.random.default_rng(1)
    for _ in range(150):
        expr = make_random_expr(rng, 3)
        with np.errstate(all="ignore"):
            if not all(0 < abs(evaluate_constant(node)) < 1e6 for node in walk_nodes([expr])):
                continue
        text = "".join(token.text for token in print_notation(Notation("{}", expr)).tokens)
        assert eval(text.replace("^", "**"), FUNCTIONS) == pytest.approx(float(evaluate_constant(expr))), text


@pytest.mark.parametrize(
    ("notation", "expected"),
    [
        (Notation("sigma_y[i]^2"), r"\sigma _{\text{y},\,i}^{2}"),
        (Notation("a^(b + c)"), "a^{b + c}"),
        (Notation("{}", 1e-8), r"1 \times 10^{-8}"),
        (Notation("gamma(1)"), r"\text{gamma}(1)"),
        (Notation("{}", "mu"), r"\text{mu}"),
        (Notation("{}", r"50%_\x{"), r"{\text{50}\%\_\backslash \text{x}\{}"),
    ],
)
def test_render_latex_of_statement_matches_source(notation, expected):
    assert render_latex([Section("Title", [print_notation(notation)])]).endswith(rf"&\quad {expected}")
