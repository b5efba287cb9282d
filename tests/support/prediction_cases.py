"""Synthetic data, draws and method arguments on which the predictions of frmstan and brms are compared.

`python tests/support/prediction_cases.py OUTPUT_DIRECTORY` writes them for tests/prediction/brms_numbers.R. They come
from NumPy's RandomState, whose streams are stable across versions, so only brms's results need to be stored.
"""

import json
import sys
import zlib
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

import frmstan as fs

CHAIN_COUNT, DRAWS_PER_CHAIN, ROW_COUNT = 2, 251, 36


@cache
def get_training_data():
    rng = np.random.RandomState(1)
    table = pd.DataFrame(
        {
            "x": rng.normal(size=ROW_COUNT).round(2),
            "z": rng.gamma(4, 0.3, ROW_COUNT).round(2),
            "f": np.resize(["a", "b", "c"], ROW_COUNT),
            "flag": rng.rand(ROW_COUNT) < 0.5,
            "g": np.repeat([10, 2, 300, 41], ROW_COUNT // 4),
            "h": rng.choice(["p", "q", "r"], ROW_COUNT),
            "n": rng.randint(3, 9, ROW_COUNT),
            "dose": rng.randint(0, 4, ROW_COUNT),
            "y": rng.normal(0.5, 1.3, ROW_COUNT).round(2),
            "size": rng.gamma(3, 0.5, ROW_COUNT).round(2),
            "share": rng.beta(3, 2, ROW_COUNT).round(3),
            "count": rng.poisson(2, ROW_COUNT),
            "rating": rng.randint(1, 5, ROW_COUNT),
            "choice": rng.choice(["bus", "car", "foot"], ROW_COUNT),
        }
    )
    return table.assign(wins=rng.binomial(table["n"], 0.6), won=rng.randint(2, size=ROW_COUNT))


def make_newdata():
    return get_training_data().iloc[[20, 3, 35, 3]].assign(x=[-3, 0.1, 2.5, 1], z=[0.2, 3, 1, 1]).reset_index(drop=True)


def _simulate_column(label, class_):
    """Return autocorrelated draws, seeded by `label`, within the support of the parameter class `class_`."""
    rng = np.random.RandomState(zlib.crc32(label.encode()))
    center, values = rng.normal(0, 0.3), rng.normal(0, 0.12, CHAIN_COUNT * DRAWS_PER_CHAIN)
    for index in range(1, len(values)):
        values[index] += 0.4 * values[index - 1]
    values += center
    if label.startswith("b_Intercept["):
        return values / 3 + int(label[-2]) - 2
    if class_ == "disc":
        return np.ones_like(values)
    if class_ in ("b", "bcs", "bsp", "r"):
        return values / (3 if class_ == "bcs" else 1)
    if class_ in ("cor", "rescor"):
        return np.tanh(values) / 2
    return 1 / (1 + np.exp(1 - values)) if class_ == "zi" else np.exp(values) * (4 if class_ in ("nu", "phi") else 1)


def _simulate_draws(model):
    """Return a table of synthetic draws of the variables of `model`, indexed by chain and draw."""
    columns = {}
    for variable in (variable for variable in model.ir.variables if variable.class_ != "Intercept"):
        values = np.column_stack([_simulate_column(label, variable.class_) for label in variable.labels])
        values = values / values.sum(axis=1, keepdims=True) if variable.class_ == "simo" else values
        columns |= dict(zip(variable.labels, values.T, strict=True))
    index = pd.MultiIndex.from_product([range(CHAIN_COUNT), range(DRAWS_PER_CHAIN)], names=["chain", "draw"])
    return pd.DataFrame(columns, index)


def make_posterior(formula, family="gaussian", training_data=None, **arguments):
    """Return a posterior with synthetic draws. `training_data` defaults to `get_training_data()`."""
    model = fs.Model(formula, get_training_data() if training_data is None else training_data, family, **arguments)
    return model.from_draws(_simulate_draws(model), "own")


# Each case has its formulas, its family, the arguments of fitted() calls and those of conditional_effects() calls.
CASES = {
    "varying slopes": (
        ["y ~ x * f + (1 + x | g)"],
        "gaussian",
        [{"re_formula": "~(1 | g)"}, {"re_formula": "~0", "robust": True, "probs": [0.1, 0.5]}],
        [{}, {"effects": "f:x", "prob": 0.8, "robust": False}, {"effects": "x:g", "re_formula": None}],
    ),
    "distributional": (
        ["y ~ poly(x, 2) + flag + (1 | i | g)", "sigma ~ log(z) + (1 | i | g)"],
        "student",
        [{"dpar": "sigma"}, {"dpar": "sigma", "scale": "linear", "re_formula": "~0"}, {"dpar": "nu"}],
        [{}, {"effects": "z", "dpar": "sigma"}],
    ),
    "offset": (
        ["count ~ x * scale(z) + offset(log(n)) + (1 | g) + (1 | h)"],
        "negbinomial",
        [{"re_formula": "~(1 | h)"}, {"scale": "linear"}],
        [{}, {"effects": "z:x", "surface": True}, {"effects": "x", "method": "posterior_linpred"}],
    ),
    "trials": (
        ["wins | trials(n) ~ x + f + (x || g)"],
        "binomial(link = 'probit')",
        [{"dpar": "mu"}, {"re_formula": "~(0 + x | g)"}],
        [{}, {"effects": "x", "conditions": {"n": [5, 10], "f": ["c", "b"]}}],
    ),
    "zero-inflated": (
        ["count ~ x + z + f + flag", "zi ~ z"],
        "zero_inflated_poisson",
        [{"dpar": "zi"}, {"dpar": "mu"}],
        [{"effects": "z:x", "int_conditions": {"x": [1, -1.234], "z": [2, 0.5]}}, {"effects": "flag:f"}],
    ),
    "nested": (["won ~ 0 + f + x:z + (1 | g/h)"], "bernoulli", [{"re_formula": "~(1 | g)"}], [{}]),
    "lognormal": (["size ~ I(x^2) + z", "sigma ~ f"], "lognormal", [{"dpar": "mu"}], [{}]),
    "proportions": (["share ~ x + (0 + f | g)"], "Beta", [{"re_formula": "~0"}], [{"effects": "x"}]),
    "monotonic": (["size ~ mo(dose) * x"], "Gamma", [{"scale": "linear"}], [{}, {"effects": "x:dose"}]),
    "ordinal": (
        ["rating ~ x + f + (1 | g)"],
        "cumulative",
        [{"scale": "linear"}],
        [{"categorical": True}, {"effects": "x:f", "categorical": False}],
    ),
    "category-specific": (["rating ~ z + cs(x)"], "acat", [{"scale": "linear"}], [{"categorical": True}]),
    "nominal": (
        ["choice ~ x + flag"],
        "categorical",
        [{"dpar": "mucar"}, {"scale": "linear"}],
        [{"categorical": True}],
    ),
    "two responses": (
        ["bf(y ~ x + (1 | i | g)) + bf(size ~ x + z + (1 | i | g)) + set_rescor(TRUE)"],
        "gaussian",
        [{"resp": "size", "re_formula": "~0"}],
        [{"effects": "x"}],
    ),
    "non-linear": (
        ["bf(y ~ a * exp(b * x) + n / 10, a ~ z, b ~ 1 + (1 | g), nl = TRUE)"],
        "gaussian",
        [{"nlpar": "b"}],
        [{}],
    ),
    "weighted": (["y | weights(z) + trunc(lb = -4) ~ x"], "gaussian", [{"dpar": "mu"}], [{}]),
}
RESOLUTION = 3


@cache
def get_case_posterior(name):
    formulas, family, _, _ = CASES[name]
    return make_posterior("; ".join(formulas), family)


if __name__ == "__main__":
    output_directory = Path(sys.argv[1])
    get_training_data().to_csv(output_directory / "data.csv", index=False)
    make_newdata().to_csv(output_directory / "newdata.csv", index=False)
    for name in CASES:
        get_case_posterior(name).as_draws().to_csv(output_directory / f"{name}.csv", index=False)
    config = {"chains": CHAIN_COUNT, "resolution": RESOLUTION, "cases": CASES}
    (output_directory / "cases.json").write_text(json.dumps(config))
