"""Measures how often mle() reaches the reference maximum of difficult random problems. It needs R with glmmTMB.

The outcome is "warning" if the fit raises an error or reports converged=False. Otherwise it is "correct" if the log
likelihood is within 0.01 of the reference, or is higher and an independent evaluation at the estimates confirms it.
Any other outcome is "wrong without warning", even if the fit warns that it is singular.
"""

import os

os.environ |= dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1")

import argparse
import warnings

import numpy as np
import pandas as pd
from mle_problems import PROBLEM_GENERATORS
from mle_references import maximize_with_glmmtmb

import frmstan as fs

TOLERANCE = 0.01
OUTCOMES = ["correct", "warning", "wrong without warning"]


def fit_problem(problem):
    """Return the fit if it has converged, and otherwise None."""
    with warnings.catch_warnings(action="ignore"):
        try:
            fit = fs.Model(problem.formula, problem.data, problem.family, prior=problem.prior).mle()
        except fs.FrmstanError:
            return None
    return fit if fit.convergence.converged else None


def classify_fit(loglik, reference, independent_loglik):
    """Return the outcome of a converged fit. `independent_loglik` is computed at its estimates, or is None."""
    is_confirmed = independent_loglik is not None and abs(independent_loglik - loglik) < TOLERANCE
    is_correct = loglik > reference - TOLERANCE and (loglik < reference + TOLERANCE or is_confirmed)
    return "correct" if is_correct else "wrong without warning"


def run_benchmark(count, seed, kinds=tuple(PROBLEM_GENERATORS)):
    """Return a row for each of `count` problems, which are drawn from the seeds that follow `seed * count`."""
    rows, jobs, glmmtmb_rows = [], [], []
    for index in range(count):
        kind, problem_seed = kinds[index % len(kinds)], seed * count + index
        problem = PROBLEM_GENERATORS[kind](np.random.default_rng(problem_seed))
        rows.append(row := {"kind": kind, "seed": problem_seed, "outcome": "warning"})
        if (fit := fit_problem(problem)) is None:
            continue
        row["loglik"] = fit.loglik
        if problem.glmmtmb_job:
            data = {name: column.tolist() for name, column in problem.data.items()}
            jobs.append(problem.glmmtmb_job | {"data": data, "theta": fit.theta.tolist()})
            glmmtmb_rows.append(row)
            continue
        with np.errstate(all="ignore"):
            row["reference"] = problem.maximize()
            independent_loglik = problem.evaluate(fit.estimates) if problem.evaluate else None
        row["outcome"] = classify_fit(fit.loglik, row["reference"], independent_loglik)
    for row, result in zip(glmmtmb_rows, maximize_with_glmmtmb(jobs), strict=True):
        row["reference"] = result["maximum"]
        row["outcome"] = classify_fit(row["loglik"], result["maximum"], result["loglik_at_theta"])
    return pd.DataFrame(rows, columns=["kind", "seed", "outcome", "loglik", "reference"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=32 * len(PROBLEM_GENERATORS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kinds", nargs="+", choices=PROBLEM_GENERATORS, default=list(PROBLEM_GENERATORS))
    options = parser.parse_args()
    results = run_benchmark(options.count, options.seed, options.kinds)
    counts = pd.crosstab(results["kind"], results["outcome"]).reindex(options.kinds, columns=OUTCOMES, fill_value=0)
    counts.loc["all"] = counts.sum()
    print(counts.to_string())
    if len(failures := results[results["outcome"] != "correct"]):
        print("\n" + failures.to_string(index=False))


if __name__ == "__main__":
    main()
