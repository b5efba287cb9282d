"""Any text passed as a formula, a family or a prior gives a program or a FrmstanError, never another exception."""

import random
import re
import warnings

import numpy as np
import pandas as pd
import pytest

import frmstan as fs
from frmstan.families.registry import get_families

_rng = np.random.default_rng(1)
DATA = pd.DataFrame(
    {
        "y": _rng.normal(size=24),
        "k": _rng.permutation([1, 2, 3, 4] * 6),
        "p": _rng.uniform(0.1, 0.9, 24),
        "b": [0, 1, 1] * 8,
        "n": 5,
        "x": _rng.normal(size=24),
        "f": list("abc") * 8,
        "o": pd.Categorical(list("lmhl") * 6, list("lmh"), ordered=True),
        "time": [1, 2, 3, 4] * 6,
        "g": np.repeat(range(6), 4),
    }
)
# Seed inputs, valid or nearly so. Their mutations cover much more of the compiler than random text does.
MODELS = [
    (
        "y ~ x * f + (1 + x | g)",
        "student(link = 'identity')",
        "prior(lkj(2), class = cor) + prior(normal(0, 1), class = b)",
    ),
    ("y ~ 0 + Intercept + poly(x, 2) + (x || g / f); sigma ~ (1 | g)", "gaussian", "prior(normal(0, log(2)), lb = 0)"),
    ("y ~ scale(x) + (1 | a | g); sigma ~ x + (1 | a | g)", "brmsfamily('gaussian', link_sigma = 'softplus')", "flat"),
    ("k | trials(n) ~ (x + f + o)^2 - x:f", "binomial('probit')", "set_prior('constant(1)', class = 'b', coef = 'x')"),
    (
        "k ~ offset(log(p)) + I(x^2); zi ~ f",
        "zero_inflated_poisson()",
        "prior(logistic(0, 1), class = Intercept, dpar = zi)",
    ),
    (
        "p | cens(b) + weights(k) ~ x + (1 | gr(g, dist = 'student'))",
        "lognormal",
        "prior(exponential(1), class = sd, group = g)",
    ),
    (
        "p | trunc(lb = 0, ub = 1) ~ cut(x, c(-9, 0, 9)); nu = 4",
        "student",
        "prior(uniform(0, 5), class = sigma, ub = 5)",
    ),
    (
        "o | thres(2) ~ cs(x) + (1 | mm(g, k))",
        "acat(threshold = 'equidistant')",
        "prior(student_t(3, 0, 2.5), class = Intercept)",
    ),
    ("f ~ x + (1 | g)", "categorical(refcat = 'b')", "c(prior(cauchy(0, 1), dpar = mua))"),
    ("y ~ s(x, k = 4, by = f) + mo(o)", "gaussian", "prior(dirichlet(c(1, 2)), class = simo, coef = moo1)"),
    ("y ~ gp(x, k = 5, c = 1.25) + me(p, n)", "gaussian", "prior(normal(0, 1), class = sdgp)"),
    ("y | se(p, sigma = TRUE) ~ x + f", "gaussian", "prior(horseshoe(df = 1, par_ratio = 0.1))"),
    (
        "y ~ a * exp(-c * x); a + c ~ 1; nl = TRUE",
        "gaussian",
        "prior(normal(1, 2), nlpar = a) + prior(gamma(2, 1), nlpar = c, lb = 0)",
    ),
    ("y ~ x + arma(time, g, p = 1, q = 1, cov = TRUE)", "student", "prior(normal(0, 0.5), class = ar)"),
    ("y ~ t2(x, p, k = 3) + rr(0 + f | g, d = 1)", "gaussian", "prior(exponential(2), class = sds)"),
    ("y ~ x + ar1(0 + o | g)", "mixture(gaussian, student, order = 'mu')", ""),
]
TOKEN_PATTERN = re.compile(r"[\w.]+|'[^']*'|\|\||\S")
EDGE_CASE_TOKENS = [
    "0",
    "-1",
    "1e999",
    "1e-320",
    "1e9",
    "0.5",
    "NA",
    "NULL",
    "TRUE",
    "Inf",
    "''",
    "``",
    ".",
    "c()",
    "1:3",
    "%in%",
    "é",
]
ALL_TOKENS = sorted(
    {*EDGE_CASE_TOKENS, *DATA, *(token for model in MODELS for text in model for token in TOKEN_PATTERN.findall(text))}
)


def mutate_text(text, rng):
    """Return `text` with one or two random edits of its tokens."""
    tokens = TOKEN_PATTERN.findall(text) or [""]
    for _ in range(rng.choice([1, 1, 2])):
        index = rng.randrange(len(tokens))
        if rng.random() < 0.75:  # replacing a name or a number usually keeps the syntax valid
            operand_indices = [position for position, token in enumerate(tokens) if token[-1:].isalnum()]
            index = rng.choice(operand_indices or [index])
            tokens[index] = rng.choice(rng.choice([EDGE_CASE_TOKENS, list(DATA), ALL_TOKENS]))
        else:
            tokens[index : index + rng.randrange(4)] = [rng.choice([*ALL_TOKENS, ""])]
    return " ".join(tokens)


def try_compile(formula, family, prior):
    """Compile the model, and return False on FrmstanError. Any other exception or a RuntimeWarning fails the test."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", RuntimeWarning)
            warnings.simplefilter("ignore", fs.FrmstanWarning)
            model = fs.Model(formula, DATA, family, prior)
            model.stancode(), model.standata(), model.get_prior(), model.explain()
    except fs.FrmstanError:
        return False
    except Exception as error:
        error.add_note(f"The input was {(formula, family, prior)}")
        raise
    return True


@pytest.mark.slow
@pytest.mark.parametrize(
    ("argument_index", "mutation_count", "min_accepted_count"),
    [(0, 20, 20), (1, 10, 2), (2, 12, 2)],
    ids=["formula", "family", "prior"],
)
def test_model_with_mutated_input_compiles_or_raises_frmstan_error(argument_index, mutation_count, min_accepted_count):
    rng = random.Random(argument_index)
    cases = [
        [*model[:argument_index], mutate_text(model[argument_index], rng), *model[argument_index + 1 :]]
        for model in MODELS
        for _ in range(mutation_count)
    ]
    accepted_count = sum(try_compile(*case) for case in cases)
    assert min_accepted_count <= accepted_count < len(cases)


@pytest.mark.parametrize("family", get_families())
def test_family_with_any_response_compiles_or_raises_frmstan_error(family):
    responses = [
        *"ykpbnfo",
        "k | trials(n)",
        "cbind(p / 3, 2 * p / 3, 1 - p)",
        "cbind(k, n - k) | trials(n)",
        "p | dec(b)",
    ]
    accepted_count = sum(try_compile(f"{response} ~ x", family, "") for response in responses)
    assert accepted_count > 0
