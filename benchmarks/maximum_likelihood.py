"""Compares the CPU time of mle() with glmmTMB's, and the ESS per CPU second of metropolis() with an R version's.

Each fit is timed from the data frame to the standard errors. The time is the median of up to seven runs in one
single-threaded process.
"""

import os

os.environ |= dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1")

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from models import BenchmarkCase
from tools import PEERS_DIRECTORY

import frmstan as fs
from frmstan.stats.convergence import ess_bulk

ZIP, NEGBINOMIAL = "zero_inflated_poisson", "negbinomial"
CASES = {
    "sleepstudy": BenchmarkCase("sleepstudy", "Reaction ~ Days + (Days | Subject)", factor_columns=("Subject",)),
    "Penicillin": BenchmarkCase("lme4/Penicillin", "diameter ~ 1 + (1 | plate) + (1 | sample)"),
    "cbpp": BenchmarkCase("cbpp", "incidence | trials(size) ~ period + (1 | herd)", "binomial", ("period", "herd")),
    "epilepsy": BenchmarkCase("epilepsy", "count ~ zAge + zBase * Trt + (1 | patient)", "poisson", ("Trt", "patient")),
    "salamanders_zip": BenchmarkCase("Salamanders", "count ~ mined + (1 | site); zi ~ mined", ZIP),
    "salamanders_nb": BenchmarkCase("Salamanders", "count ~ spp + mined + (1 | site)", NEGBINOMIAL),
    "grouseticks": BenchmarkCase(
        "lme4/grouseticks",
        "TICKS ~ YEAR + (1 | BROOD) + (1 | INDEX) + (1 | LOCATION)",
        "poisson",
        ("YEAR", "BROOD", "INDEX", "LOCATION"),
    ),
    "Contraception": BenchmarkCase(
        "mlmRev/Contraception", "use ~ age + urban + livch + (urban | district)", "bernoulli"
    ),
    "VerbAgg": BenchmarkCase("lme4/VerbAgg", "r2 ~ Anger + Gender + btype + situ + (1 | id) + (1 | item)", "bernoulli"),
    "Chem97": BenchmarkCase("mlmRev/Chem97", "score ~ gcsecnt + (1 | school) + (1 | lea)"),
    "InstEval": BenchmarkCase("lme4/InstEval", "y ~ service + (1 | s) + (1 | d) + (1 | dept)"),
}
METROPOLIS_MODELS = ("salamanders_zip", "cbpp")
R_FAMILIES = {"bernoulli": "binomial", ZIP: "poisson", NEGBINOMIAL: "nbinom2"}


def prepare_glmmtmb_job(name, data, directory):
    """Write `data` to `directory`, and return the job for fit_glmmtmb.R that fits the model `name` to it."""
    case, data_path = CASES[name], directory / f"{name}.csv"
    data.to_csv(data_path, index=False)
    formula, _, zi_formula = case.formula.partition("; zi")
    return {
        "data_path": str(data_path),
        "formula": formula.replace("incidence | trials(size)", "cbind(incidence, size - incidence)"),
        "zi": zi_formula or "~0",
        "family": R_FAMILIES.get(case.family, case.family),
        "run_metropolis": name in METROPOLIS_MODELS,
    }


def measure_glmmtmb(datasets):
    """Return glmmTMB's results for `datasets`. Both are keyed by model name."""
    with tempfile.TemporaryDirectory() as directory:
        jobs_path, results_path = Path(directory, "jobs.json"), Path(directory, "results.json")
        jobs = {name: prepare_glmmtmb_job(name, data, Path(directory)) for name, data in datasets.items()}
        jobs_path.write_text(json.dumps(jobs))
        subprocess.run(["Rscript", PEERS_DIRECTORY / "fit_glmmtmb.R", jobs_path, results_path], check=True)
        return json.loads(results_path.read_text())


def measure_frmstan(case, data):
    """Return the fit of `case` to `data`, and its median CPU seconds."""
    seconds = []
    while len(seconds) < 7 and sum(seconds) < 3:
        start = time.process_time()
        fit = fs.Model(case.formula, data, case.family).mle()
        assert fit.se.notna().all()
        seconds.append(time.process_time() - start)
    return fit, statistics.median(seconds)


def compare_metropolis(fits, r_results):
    """Print the efficiency of `metropolis()` on `fits` and that of the R chains in `r_results`."""
    print(f"\nMetropolis: minimum bulk ESS per CPU second\n{'':16} {'frmstan':>9} {'R':>9} {'ratio':>7}")
    for name in (name for name in METROPOLIS_MODELS if name in fits):
        start = time.process_time()
        posterior = fits[name].metropolis(seed=1)
        seconds = time.process_time() - start
        speed = posterior.ess(list(fits[name].theta.index))["Bulk_ESS"].min() / seconds
        r_draws = np.array(r_results[name]["draws"]).T[:, None]
        r_speed = ess_bulk(r_draws).min() / r_results[name]["metropolis_seconds"]
        print(f"{name:16} {speed:9.1f} {r_speed:9.1f} {speed / r_speed:7.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    datasets = {name: CASES[name].load_data() for name in parser.parse_args().models}
    r_results, fits, ratios = measure_glmmtmb(datasets), {}, []
    print(f"{'':16} {'rows':>7} {'frmstan':>9} {'glmmTMB':>9} {'ratio':>7} {'log likelihood difference':>27}")
    for name, data in datasets.items():
        fits[name], seconds = measure_frmstan(CASES[name], data)
        r_seconds, loglik_difference = r_results[name]["seconds"], fits[name].loglik - r_results[name]["loglik"]
        ratios.append(r_seconds / seconds)
        print(f"{name:16} {len(data):7} {seconds:9.3f} {r_seconds:9.3f} {ratios[-1]:7.1f} {loglik_difference:27.1e}")
    print(f"Geometric mean of the ratios: {statistics.geometric_mean(ratios):.1f}")
    compare_metropolis(fits, r_results)


if __name__ == "__main__":
    main()
