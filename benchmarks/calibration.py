"""Runs simulation-based calibration on a small model for each optimizer pass, with its choices fixed.

    python benchmarks/calibration.py [--fits 100] [--workers 2] [--plots OUTPUT_DIRECTORY] [PATTERN]

The true values are drawn from the unoptimized program's prior, so no pass affects them. The script fails if any model's
ranks are not uniform, at a family-wise error rate of 1% over all models and variables.
"""

import argparse
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

import frmstan as fs

SIGNIFICANCE_LEVEL = 0.01
G_TERM, SLOPE_TERM, H_TERM = "(1 | g)", "(1 + x | g)", "(1 | h)"
STATISTICS, POOL_ROWS, PENALIZED = "sufficient statistics", "pool rows", "penalised coefficients"
MARGINALIZED, PARTLY_CENTERED = "integrated out", "partly centred"
# Each case has a formula, a family, choices, and optionally priors by class.
CASES = {
    "whitening, sufficient statistics": ("y ~ x + z + f", "gaussian", {"whiten": True, STATISTICS: True}),
    "marginalized slopes": ("y ~ x + (x | g)", "gaussian", {SLOPE_TERM: MARGINALIZED, STATISTICS: True}),
    "marginalized crossed effects": (
        "y ~ x + (1 | g) + (1 | h)",
        "gaussian",
        {G_TERM: MARGINALIZED, H_TERM: PARTLY_CENTERED, STATISTICS: False},
    ),
    "pooled levels, sparse cross-products": (
        "y ~ x + (1 | g) + (1 | h)",
        "gaussian",
        {"pool levels": True, "cross products": "sparse"},
    ),
    "pooled levels, dense cross-products": (
        "y ~ x + (x | g) + (1 | h)",
        "gaussian",
        {"pool levels": True, "cross products": "dense"},
    ),
    "marginalized nested factors": (
        "y ~ x + (x | h) + (1 | h:f)",
        "gaussian",
        {"(1 + x | h)": MARGINALIZED, "(1 | h:f)": MARGINALIZED},
    ),
    "marginalized location-scale": (
        "y ~ x + (1 | p | g); sigma ~ (1 | p | g)",
        "gaussian",
        {"(1 + sigma_Intercept | g)": MARGINALIZED, STATISTICS: True},
    ),
    "partly centered slopes": ("count ~ x + (x | g)", "poisson", {SLOPE_TERM: PARTLY_CENTERED, POOL_ROWS: False}),
    "jointly centered effects": (
        "count ~ x + z + (x | g) + (1 | h)",
        "poisson",
        {SLOPE_TERM: "jointly centred", H_TERM: "jointly centred"},
    ),
    "skew-centered binary": (
        "binary ~ x + (1 | h) + (1 | many_levels)",
        "bernoulli",
        {"(1 | many_levels)": "skew-centred", "marginal scale": True},
        {"sd": "gamma(4, 2)"},
    ),
    "skew-centered ordinal": (
        "rating ~ x + (1 | many_levels)",
        "cumulative",
        {"(1 | many_levels)": "skew-centred"},
        {"Intercept": "normal(0, 2)", "sd": "gamma(4, 2)"},
    ),
    "skew-centered counts": ("count ~ x + (1 | many_levels)", "poisson", {"(1 | many_levels)": "skew-centred"}),
    "jointly centered thresholds": (
        "rating ~ x + (1 | g) + (1 | h)",
        "cumulative",
        {G_TERM: PARTLY_CENTERED, H_TERM: "jointly centred"},
    ),
    "softplus sds": ("binary ~ x + (x | g) + (1 | h)", "bernoulli", {"softplus sds": True}),
    "centered totals": ("binary | trials(n) ~ x + (x | h)", "binomial", {"(1 + x | h)": "centred totals"}),
    "partly centered wide block": (
        "count ~ x + (x + z + f | h)",
        "poisson",
        {"(1 + x + z + fb + fc | h)": PARTLY_CENTERED},
    ),
    "indexed effects": (
        "count ~ (0 + f | h)",
        "poisson",
        {"(0 + fa + fb + fc | h)": "non-centred", POOL_ROWS: False, "look up effects": True},
    ),
    "pooled rows": ("count ~ f + (1 | h)", "negbinomial", {POOL_ROWS: True}),
    "split cases": ("count ~ x", "zero_inflated_poisson", {POOL_ROWS: False, "split cases": True}),
    "indexed dummies": ("count ~ x + many_levels", "poisson", {POOL_ROWS: False, "index dummies": True}),
    "partial predictors": ("count ~ x + f + (f | h)", "poisson", {"partial predictors": True}),
    "fused GLM": ("binary ~ x + z + (1 | g)", "bernoulli", {POOL_ROWS: False, "fuse": True}),
    "merged logistic terms, factored exp": (
        "binary | trials(n) ~ (1 | g) + (1 | h)",
        "binomial",
        {"merge logistic terms": True, "factor exp": True},
    ),
    "partly centered smooth": ("count ~ s(x, k = 6)", "poisson", {PENALIZED: PARTLY_CENTERED}),
    "low-rank centering": ("y ~ many_levels:x + many_levels:z", "gaussian", {"low rank b": True}, {"b": "R2D2()"}),
    "partly centered approximate GP": ("y ~ gp(x, k = 6)", "gaussian", {PENALIZED: PARTLY_CENTERED}),
    "partly centered exact GP": ("count ~ gp(g)", "poisson", {PENALIZED: PARTLY_CENTERED}),
    "partly centered multi-membership": ("count ~ (1 | mm(g, h))", "poisson", {PENALIZED: PARTLY_CENTERED}),
    "partly centered Student-t effects": (
        "count ~ (1 | gr(g, dist = 'student'))",
        "poisson",
        {G_TERM: PARTLY_CENTERED},
    ),
    "partly centered non-linear model": (
        "bf(y ~ a * exp(x), a ~ (1 | g), nl = TRUE)",
        "gaussian",
        {"(1 | g) on a": PARTLY_CENTERED},
    ),
    "marginalized GP": ("y ~ gp(g)", "gaussian", {"integrate out gp(g)": True}),
    "marginalized wide block": ("y ~ (x + z + f | h)", "gaussian", {"(1 + x + z + fb + fc | h)": MARGINALIZED}),
    "marginalized latent covariate": ("y ~ me(x, error)", "gaussian", {"integrate out zmex": True}),
    "series: marginalized slopes": (
        "y ~ time + (time | series) + ar(time, series, cov = TRUE)",
        "gaussian",
        {"(1 + time | series)": MARGINALIZED, STATISTICS: True},
    ),
    "series: whitened covariance": (
        "y ~ x + unstr(time, series); sigma ~ 0 + factor(time)",
        "gaussian",
        {"whiten cortime": True},
    ),
    "series: whitened correlations": ("y ~ x + unstr(time, series)", "gaussian", {"whiten cortime": True}),
}
PRIOR_BY_CLASS = {
    "b": "normal(0, 0.5)",
    "Intercept": "normal(0.5, 0.7)",
    "sd": "gamma(4, 8)",
    "sds": "gamma(4, 8)",
    "sdgp": "gamma(4, 8)",
    "meanme": "normal(0, 1)",
    "sdme": "gamma(4, 4)",
    "sigma": "gamma(4, 4)",
    "shape": "gamma(4, 1)",
}


def simulate_design(row_count=60):
    """Return `row_count` rows of predictors. The responses are placeholders, which calibration replaces."""
    rng = np.random.default_rng(1)
    x = rng.normal(size=row_count)
    z = 0.8 * x + 0.6 * rng.normal(size=row_count)
    data = pd.DataFrame({"x": x, "z": z, "f": rng.choice(list("abc"), row_count)})
    data["g"], data["h"] = np.append(rng.choice(7, row_count - 1), 7), rng.integers(4, size=row_count)
    data["many_levels"] = [f"w{level:02}" for level in rng.permutation(row_count) % 14]
    data["series"], data["time"] = np.divmod(np.arange(row_count), 3)
    return data.assign(
        n=50,
        error=0.5,
        y=rng.normal(size=row_count),
        count=rng.poisson(2, row_count),
        binary=rng.integers(2, size=row_count),
        rating=np.arange(row_count) % 3 + 1,
    )


def build_model(formula, family, choices, case_priors=None):
    """Return the model of `formula` and `family`, with proper priors and the optimizer's `choices` fixed."""
    data, prior_by_class = simulate_design(), PRIOR_BY_CLASS | (case_priors or {})
    prior_keys = fs.Model(formula, data, family).get_prior()[["class", "dpar", "nlpar"]].drop_duplicates().to_numpy()
    priors = [
        fs.set_prior(prior_by_class[class_], class_, dpar=dpar, nlpar=nlpar)
        for class_, dpar, nlpar in prior_keys
        if class_ in prior_by_class
    ]
    return fs.Model(formula, data, family, priors, rewrite=choices)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--fits", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--backend", default="stanli")
    parser.add_argument("--plots", type=Path, help="the output directory for the rank plots")
    options = parser.parse_args()
    warnings.simplefilter("ignore", fs.FrmstanWarning)  # the table reports their count
    cases = {name: case for name, case in CASES.items() if options.pattern in name}
    executor, is_calibrated = ProcessPoolExecutor(options.workers) if options.workers else None, True
    print(f"{'Case':36}Variables  Failed  Warned  Cover 50  Cover 90   Min. Holm p  Seconds")
    for name, case in cases.items():
        start = time.perf_counter()
        result = build_model(*case).calibrate(
            options.fits, seed=options.seed, draws=300, backend=options.backend, executor=executor, progress=False
        )
        table = result.table
        is_calibrated &= not result.failures and table.p_holm.min() * len(cases) >= SIGNIFICANCE_LEVEL
        print(
            f"{name:36}{len(table):9}{len(result.failures):8}{len(result.warnings):8}{table.cover_50.mean():10.3f}"
            f"{table.cover_90.mean():10.3f}{table.p_holm.min():14.3f}{time.perf_counter() - start:9.0f}",
            flush=True,
        )
        if options.plots:
            options.plots.mkdir(parents=True, exist_ok=True)
            result.plot("ecdf").savefig(options.plots / f"{name}.png")
    print("Every pass is calibrated." if is_calibrated else "At least one pass is NOT calibrated.")
    return int(not is_calibrated)


if __name__ == "__main__":
    sys.exit(main())
