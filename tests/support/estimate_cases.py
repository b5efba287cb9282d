"""Models and calls on which frmstan's estimates are compared with those of R's emmeans and marginaleffects.

Each call has its R code, on the fit `m`, and the equivalent Python. `python tests/support/estimate_cases.py DIRECTORY`
writes the data, the draws and the R code for tests/estimates/r_numbers.R.
"""

import json
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

import frmstan as fs

if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1]))

from support.prediction_cases import CHAIN_COUNT, make_posterior


@cache
def get_unbalanced_data():
    """Return 90 rows with unequal cells. `plot` is nested in `f`, and no row has both f = "c" and k = 9."""
    rng, count = np.random.RandomState(3), 90
    data = pd.DataFrame(
        {
            "f": rng.choice(["a", "b-1", "c"], count, p=[0.5, 0.3, 0.2]),
            "h": rng.choice(["p", "q"], count, p=[0.65, 0.35]),
            "k": rng.choice([2, 5, 7, 9], count),
            "treated": rng.binomial(1, 0.35, count),
            "x": rng.normal(1, 1, count).round(2),
            "z": rng.gamma(4, 0.5, count).round(2),
            "g": rng.choice(list("ABCDEFGH"), count),
            "rating": rng.randint(1, 5, count),
        }
    )
    data.loc[(data["f"] == "c") & (data["k"] == 9), "k"] = 2
    data["plot"] = data["f"].str[0] + (rng.randint(6, size=count) % data["f"].map({"a": 3, "b-1": 2, "c": 1})).map(str)
    eta = (
        0.3 * data["x"] + 0.5 * (data["f"] == "c") + data["g"].map(dict(zip("ABCDEFGH", rng.randn(8) / 2, strict=True)))
    )
    return data.assign(
        y=(eta + rng.randn(count)).round(2),
        size=np.exp(eta + rng.randn(count) / 2).round(2),
        count=rng.poisson(data["z"] * np.exp(eta)),
        won=rng.binomial(1, 1 / (1 + np.exp(-eta))),
    )


def _list_weighted_calls(specs):
    return {
        f"emmeans(m, ~ {specs}, weights = '{weights}')": lambda m, weights=weights: m.emmeans(specs, weights=weights)
        for weights in ("equal", "proportional", "outer", "cells", "flat")
    }


def _list_contrast_calls(specs, methods):
    return {
        f"contrast(emmeans(m, ~ {specs}), '{method}')": lambda m, method=method: m.emmeans(specs).contrast(method)
        for method in methods.split()
    }


def _list_adjusted_calls(methods):
    return {
        f"pairs(emmeans(m, ~ k | h), adjust = '{method}')": (
            lambda m, method=method: m.emmeans("k | h").contrast("pairwise", adjust=method)
        )
        for method in methods.split()
    }


def _on_response_scale(m, specs, **options):
    return m.emmeans(specs, scale="response", **options)


_ROWS = "newdata = m$data[1:3, ]"
# Each case has its formula, its family, and its calls.
POSTERIOR_CASES = {
    "factorial": (
        "bf(y ~ f * h + factor(k) + treated * f + poly(x, 2) * h + log(z) + (1 | g))",
        "gaussian",
        {
            **_list_weighted_calls("h"),
            **_list_weighted_calls("k | f"),
            **_list_contrast_calls("k | h", "pairwise revpairwise trt.vs.ctrl trt.vs.ctrlk consec poly eff del.eff"),
            **_list_contrast_calls("f * treated", "pairwise"),
            "emmeans(m, ~ 1)": lambda m: m.emmeans("~ 1"),
            "emmeans(m, c('h', 'f'), by = 'treated')": lambda m: m.emmeans(["h", "f"], by="treated"),
            "emmeans(m, ~ f * x, at = list(x = c(2, 0.5), f = c('c', 'a')), weights = 'proportional')": (
                lambda m: m.emmeans("~ f * x", at={"x": [2, 0.5], "f": ["c", "a"]}, weights="proportional")
            ),
            "emmeans(m, ~ f, at = list(x = c(0, 3), treated = 1, k = c(2, 7)), weights = 'cells')": (
                lambda m: m.emmeans("f", at={"x": [0, 3], "treated": 1, "k": [2, 7]}, weights="cells")
            ),
            "emmeans(m, ~ f, at = list(treated = c(0, 1)), weights = 'cells')": (
                lambda m: m.emmeans("f", at={"treated": [0, 1]}, weights="cells")
            ),
            "emmeans(m, ~ k * treated, weights = 1:6)": lambda m: m.emmeans("k:treated", weights=range(1, 7)),
            "emmeans(m, ~ g, re_formula = NULL)": lambda m: m.emmeans("g", re_formula=None),
            "contrast(emmeans(m, ~ f), list(first = c(1, -0.5, -0.5), sum = c(1, 1, 0)))": (
                lambda m: m.emmeans("f").contrast({"first": [1, -0.5, -0.5], "sum": {"a": 1, "b-1": 1}})
            ),
            "contrast(emmeans(m, ~ f), 'trt.vs.ctrl', ref = 2)": (
                lambda m: m.emmeans("f").contrast("trt.vs.ctrl", ref="b-1")
            ),
            "pairs(emmeans(m, ~ f * h), by = 'f')": lambda m: m.emmeans("f * h").contrast("pairwise", by="f"),
            "contrast(emmeans(m, ~ f * treated | h), interaction = c('consec', 'pairwise'))": (
                lambda m: m.emmeans("f * treated | h").contrast(interaction=["consec", "pairwise"])
            ),
            "pairs(pairs(emmeans(m, ~ h | f)), by = NULL)": (
                lambda m: m.emmeans("h | f").contrast("pairwise").contrast("pairwise", by=[])
            ),
            "emtrends(m, ~ h | x, var = 'x', at = list(x = c(0, 2)), delta.var = 1e-7)": (
                lambda m: m.emtrends("h | x", "x", at={"x": [0, 2]})
            ),
            "emtrends(m, ~ 1, var = 'log(z)')": lambda m: m.emtrends("1", "log(z)"),
        },
    ),
    "nested": (
        "bf(y ~ f + plot + h)",
        "gaussian",
        {
            **_list_weighted_calls("f"),
            **_list_weighted_calls("h"),
            **_list_weighted_calls("1"),
            **_list_weighted_calls("plot"),
        },
    ),
    "offset": (
        "bf(count ~ f * h + x + offset(log(z)))",
        "poisson",
        {
            "emmeans(m, ~ f, type = 'response')": lambda m: _on_response_scale(m, "f"),
            "emmeans(m, ~ f, at = list(z = 1))": lambda m: m.emmeans("f", at={"z": 1}),
            "pairs(emmeans(m, ~ f | h, type = 'response'))": lambda m: _on_response_scale(m, "f | h").contrast(
                "pairwise"
            ),
            "pairs(regrid(emmeans(m, ~ f)))": lambda m: m.emmeans("f").regrid().contrast("pairwise"),
            "contrast(emmeans(m, ~ f * h, type = 'response'), interaction = 'pairwise')": (
                lambda m: _on_response_scale(m, "f * h").contrast(interaction="pairwise")
            ),
        },
    ),
    "logit": (
        "bf(won ~ f * x + h + z)",
        "bernoulli",
        {
            "pairs(emmeans(m, ~ f, type = 'response'))": lambda m: _on_response_scale(m, "f").contrast("pairwise"),
            "pairs(emmeans(m, ~ f, epred = TRUE))": lambda m: m.emmeans("f", scale="epred").contrast("pairwise"),
            "emtrends(m, ~ f, var = 'x', epred = TRUE, delta.var = 1e-7)": lambda m: m.emtrends(
                "f", "x", scale="epred"
            ),
            "avg_comparisons(m, variables = 'f', comparison = 'lnoravg')": lambda m: m.avg_comparisons(
                "f", comparison="lnor"
            ),
            "avg_comparisons(m, variables = 'h', comparison = 'liftavg')": lambda m: m.avg_comparisons(
                "h", comparison="lift"
            ),
            f"comparisons(m, variables = c('f', 'x'), {_ROWS})": lambda m: m.comparisons(["f", "x"]).query("rowid < 3"),
            f"comparisons(m, variables = 'h', comparison = 'lnratio', {_ROWS})": (
                lambda m: m.comparisons("h", comparison="lnratio").head(3)
            ),
            **{
                f"slopes(m, variables = 'z', slope = '{slope}', eps = 1e-7, {_ROWS})": (
                    lambda m, slope=slope: m.slopes("z", slope=slope).head(3)
                )
                for slope in ("dydx", "eyex", "eydx", "dyex")
            },
            "avg_slopes(m, variables = 'z', slope = 'eyex', by = 'h', eps = 1e-7)": (
                lambda m: m.avg_slopes("z", slope="eyex", by="h")
            ),
        },
    ),
    "probit": (
        "bf(won ~ f + h)",
        "bernoulli(link = 'probit')",
        {
            "emmeans(m, ~ f, type = 'response')": lambda m: _on_response_scale(m, "f"),
            "pairs(emmeans(m, ~ f, type = 'response'))": lambda m: _on_response_scale(m, "f").contrast("pairwise"),
        },
    ),
    "hurdle": (
        "bf(count ~ f + x, hu ~ h + treated)",
        "hurdle_poisson",
        {
            "emmeans(m, ~ f, type = 'response', weights = 'flat')": lambda m: _on_response_scale(
                m, "f", weights="flat"
            ),
            "emmeans(m, ~ h, dpar = 'hu', type = 'response')": lambda m: _on_response_scale(m, "h", dpar="hu"),
            "emmeans(m, ~ f | h, epred = TRUE)": lambda m: m.emmeans("f | h", scale="epred"),
        },
    ),
    "ordinal": (
        "bf(rating ~ f + h + x)",
        "cumulative",
        {
            "emmeans(m, ~ f)": lambda m: m.emmeans("f"),
            "pairs(emmeans(m, ~ f, type = 'response'))": lambda m: _on_response_scale(m, "f").contrast("pairwise"),
            "emmeans(m, ~ f | rep.meas, epred = TRUE)": lambda m: m.emmeans("f", scale="epred"),
            "emmeans(m, ~ rep.meas | h, epred = TRUE)": lambda m: m.emmeans("rep.meas | h", scale="epred"),
        },
    ),
    "multivariate": (
        "bf(y ~ f + x) + bf(size ~ f * h) + set_rescor(TRUE)",
        "gaussian",
        {
            "emmeans(m, ~ f, resp = 'size')": lambda m: m.emmeans("f", resp="size"),
            "pairs(emmeans(m, ~ f | rep.meas))": lambda m: m.emmeans("f | rep.meas").contrast("pairwise"),
        },
    ),
    "non-linear": (
        "bf(y ~ a * exp(b * x), a ~ f + h, b ~ treated, nl = TRUE)",
        "gaussian",
        {
            "emmeans(m, ~ f, nlpar = 'a')": lambda m: m.emmeans("f", nlpar="a"),
            "emmeans(m, ~ f, epred = TRUE)": lambda m: m.emmeans("f", scale="epred"),
        },
    ),
}
ML_CASES = {
    "mixed poisson": (
        "count ~ f + factor(k) * h + x + offset(log(z)) + (1 | g)",
        "poisson",
        {
            **_list_contrast_calls("k | h", "pairwise trt.vs.ctrl consec poly eff"),
            **_list_adjusted_calls("none sidak bonferroni holm hochberg fdr BY scheffe mvt"),
            "emmeans(m, ~ f, type = 'response', weights = 'proportional')": (
                lambda m: _on_response_scale(m, "f", weights="proportional")
            ),
            "pairs(emmeans(m, ~ f, type = 'response'))": lambda m: _on_response_scale(m, "f").contrast("pairwise"),
            "pairs(regrid(emmeans(m, ~ f)))": lambda m: _on_response_scale(m, "f").regrid().contrast("pairwise"),
            "contrast(emmeans(m, ~ k), 'consec', adjust = 'tukey')": (
                lambda m: m.emmeans("k").contrast("consec", adjust="tukey")
            ),
        },
    ),
    "logistic": (
        "won ~ f * x + h",
        "binomial",
        {
            "pairs(emtrends(m, ~ f, var = 'x'))": lambda m: m.emtrends("f", "x").contrast("pairwise"),
            "avg_predictions(m, by = 'f')": lambda m: m.avg_predictions(by="f"),
            "avg_comparisons(m, variables = 'f')": lambda m: m.avg_comparisons("f"),
            "avg_slopes(m, variables = 'x', by = 'h')": lambda m: m.avg_slopes("x", by="h"),
            "slopes(m, variables = 'x', newdata = m$frame[1:3, ], numderiv = 'richardson')": lambda m: m.slopes(
                "x"
            ).head(3),
        },
    ),
    "regression": (
        "y ~ factor(k) * h + x",
        "gaussian",
        {**_list_contrast_calls("k | h", "pairwise trt.vs.ctrl consec"), **_list_adjusted_calls("sidak holm scheffe")},
    ),
    "log response": (
        "log(size) ~ f / h",
        "gaussian",
        {
            "pairs(emmeans(m, ~ h | f, type = 'response'))": lambda m: _on_response_scale(m, "h | f").contrast(
                "pairwise"
            )
        },
    ),
}


@cache
def get_case_posterior(name):
    formula, family, _ = POSTERIOR_CASES[name]
    return make_posterior(formula, family, get_unbalanced_data())


@cache
def get_case_fit(name):
    formula, family, _ = ML_CASES[name]
    return fs.Model(formula, get_unbalanced_data(), family.replace("binomial", "bernoulli")).mle()


if __name__ == "__main__":
    output_directory = Path(sys.argv[1])
    get_unbalanced_data().to_csv(output_directory / "data.csv", index=False)
    for name in POSTERIOR_CASES:
        get_case_posterior(name).as_draws().to_csv(output_directory / f"{name}.csv", index=False)
    config = {
        kind: {name: [formula, family, list(calls)] for name, (formula, family, calls) in cases.items()}
        for kind, cases in (("posterior", POSTERIOR_CASES), ("ml", ML_CASES))
    }
    (output_directory / "cases.json").write_text(json.dumps({"chains": CHAIN_COUNT, **config}))
