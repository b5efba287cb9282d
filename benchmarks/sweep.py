"""Compares the minimum bulk ESS per CPU second with brms's, for every family and kind of term, at two data sizes.

    python benchmarks/sweep.py OUTPUT_DIRECTORY [families | terms | NAME or PATTERN ...] [--rerun frmstan]

brms generates its program, which runs on the same engine as frmstan's. Each tool uses its default warm-up and 1,000
draws per chain, and the minimum is over the parameters that it reports. C++ compilation is excluded for both, as is
the time that brms spends in R. frmstan is timed from the formula to the recovered draws.

A run is stopped at the CPU time limit. brms is then credited with the maximum of the ESS estimator, N log10 N for N
draws, so the ratio is a lower bound. An interrupted sweep resumes from OUTPUT_DIRECTORY, and a higher limit repeats
only the runs that were stopped. The script needs Rscript with brms, cmdstanr and splines2.
"""

import argparse
import fnmatch
import functools
import hashlib
import json
import math
import multiprocessing
import multiprocessing.connection
import os
import re
import resource
import signal
import subprocess
import sys
import tempfile
import time
import timeit
import warnings
from dataclasses import dataclass
from pathlib import Path

from tools import ENGINE_NAMES, PEERS_DIRECTORY, SINGLE_THREAD_ENVIRONMENT

os.environ.update(SINGLE_THREAD_ENVIRONMENT)

import family_cases
import numpy as np
import term_cases
from arviz_stats.base import array_stats
from sweep_case import SweepCase

import frmstan as fs
from frmstan.engines import SamplerOptions, select_engine
from frmstan.engines.stanli.engine import load_stanli_model

DRAWS_PER_CHAIN = 1000
CASES_BY_SUITE = {"families": family_cases.CASES, "terms": term_cases.CASES}
SIZES, TOOLS = ("small", "large"), ("frmstan", "brms")
# Matches the variables of brms's program that are not reported in its fit.
BRMS_INTERNAL_PATTERN = re.compile(r"z_|zs_|zb|zerr|zcar|nszcar|zme|Xme|L|lprior|hs_local|R2D2_phi|udf|dfm")


@functools.cache
def get_simulated_data(simulate_data, row_count):
    """Return the data and matrices of `simulate_data(row_count)`, and a hash of the data."""
    data, matrices = simulate_data(row_count)
    return data, matrices, hashlib.sha256(data.to_csv(float_format="%.8g").encode()).hexdigest()


@dataclass(frozen=True)
class SweepJob:
    """One case at one data size, with the files that store its results."""

    name: str
    case: SweepCase
    row_count: int
    chain_count: int
    options: argparse.Namespace

    @functools.cached_property
    def output_prefix(self):
        """The prefix of the job's files. It includes a hash of the model and data, so no stale result is read."""
        *_, data_hash = get_simulated_data(self.case.simulate_data, self.row_count)
        identity = self.case.formula, self.case.family, self.case.prior, data_hash
        job_hash = hashlib.sha256(repr(identity).encode()).hexdigest()[:8]
        return self.options.output_directory / f"{self.name}-{self.row_count}-{job_hash}"

    def get_data(self):
        """Return the data, and the matrices that the formula uses."""
        data, matrices, _ = get_simulated_data(self.case.simulate_data, self.row_count)
        return data, {name: matrix for name, matrix in matrices.items() if name in re.split(r"\W", self.case.formula)}

    def build_model(self):
        data, matrices = self.get_data()
        return fs.Model(self.case.formula, data, self.case.family, self.case.prior or None, data2=matrices or None)

    def read_brms_program(self):
        """Return brms's Stan code and data."""
        # brms encodes a missing value as Inf.
        data_text = Path(f"{self.output_prefix}.data.json").read_text().replace('"Inf"', "Infinity")
        return Path(f"{self.output_prefix}.stan").read_text(), json.loads(data_text)

    def get_result_path(self, tool):
        return Path(f"{self.output_prefix}-{tool}-{self.options.backend}-{self.chain_count}.json")

    def read_result(self, tool):
        """Return the result of `tool`. It is empty if the run failed, and has no "ess" if the run was stopped."""
        path = self.get_result_path(tool)
        return json.loads(path.read_text()) if path.exists() else {}

    def is_pending(self, tool):
        """Return whether `tool` is to be rerun, has no result, or was stopped at a lower CPU time limit."""
        result = self.read_result(tool)
        return tool in self.options.rerun or ("ess" not in result and result.get("seconds", 0) < self.options.cpu_limit)


def write_brms_programs(jobs):
    """Run brms to write the Stan code and data of those `jobs` that lack them."""
    with tempfile.TemporaryDirectory() as directory:
        requests = []
        for job in jobs:
            if Path(f"{job.output_prefix}.stan").exists():
                continue
            data, matrices = job.get_data()
            data_path = f"{directory}/{job.output_prefix.name}.csv"
            matrix_paths = {name: f"{directory}/{job.output_prefix.name}-{name}.csv" for name in matrices}
            data.to_csv(data_path, index=False)
            for name, matrix in matrices.items():
                matrix.to_csv(matrix_paths[name])
            paths = {"data_path": data_path, "matrix_paths": matrix_paths, "output_prefix": str(job.output_prefix)}
            requests.append({"formula": job.case.formula, "family": job.case.family, "prior": job.case.prior} | paths)
        if requests:
            jobs_path = Path(directory, "jobs.json")
            jobs_path.write_text(json.dumps(requests))
            subprocess.run(["Rscript", PEERS_DIRECTORY / "brms_programs.R", jobs_path], check=True)


def sample_frmstan(job, chain_count, draw_count):
    """Return frmstan's draws for `job`, of shape (`chain_count`, `draw_count`, variables)."""
    model = job.build_model()
    posterior = model.sample(chain_count, draw_count, seed=1, backend=job.options.backend, cores=1, progress=False)
    return posterior.as_draws().drop(columns=["lp__", "lprior"]).to_numpy().reshape(chain_count, draw_count, -1)


def sample_brms(job, chain_count, draw_count):
    """Return the draws of brms's program for `job`, of shape (`chain_count`, `draw_count`, variables)."""
    options = SamplerOptions(chain_count, draw_count, warmup=draw_count, seed=1, cores=1, progress=False)
    values = select_engine(job.options.backend, None, progress=False).sample(*job.read_brms_program(), options).values
    reported_values = [value for name, value in values.items() if not BRMS_INTERNAL_PATTERN.match(name)]
    return np.concatenate([value.reshape(chain_count, draw_count, -1) for value in reported_values], axis=2)


def compute_min_ess(draws):
    """Return the minimum bulk ESS over the non-constant variables of `draws`."""
    is_varying = draws.std(axis=(0, 1)) > 1e-12  # the diagonal of a correlation matrix varies by rounding error
    return float(array_stats.ess(draws[:, :, is_varying], chain_axis=0, draw_axis=1, method="bulk").min())


def get_cpu_seconds():
    """Return the CPU time of this process and of its terminated children."""
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def measure_job(job, tool):
    """Sample `job` with `tool` and write the result.

    This must run in its own process, which receives SIGXCPU at the CPU time limit, as does each CmdStan chain.
    """
    sample, cpu_limit = {"frmstan": sample_frmstan, "brms": sample_brms}[tool], job.options.cpu_limit
    if job.options.backend == "cmdstan":
        sample(job, 1, 10)  # compiles
    original_limits, start = resource.getrlimit(resource.RLIMIT_CPU), get_cpu_seconds()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (math.ceil(time.process_time() + cpu_limit), original_limits[1]))
    try:
        draws = sample(job, job.chain_count, DRAWS_PER_CHAIN)
    except fs.FrmstanError:
        if get_cpu_seconds() - start >= cpu_limit:
            signal.raise_signal(signal.SIGXCPU)
        raise
    seconds = get_cpu_seconds() - start
    resource.setrlimit(resource.RLIMIT_CPU, original_limits)
    job.get_result_path(tool).write_text(json.dumps({"seconds": seconds, "ess": compute_min_ess(draws)}))


def run_in_subprocesses(pending_runs, max_process_count):
    """Call `measure_job` on each (job, tool) pair of `pending_runs`, in at most `max_process_count` processes."""
    active_runs = {}
    while pending_runs or active_runs:
        while pending_runs and len(active_runs) < max_process_count:
            job, tool = pending_runs.pop(0)
            job.get_result_path(tool).unlink(missing_ok=True)
            worker = multiprocessing.get_context("fork").Process(target=measure_job, args=(job, tool))
            worker.start()
            active_runs[worker.sentinel] = worker, job, tool
        for sentinel in multiprocessing.connection.wait(active_runs):
            worker, job, tool = active_runs.pop(sentinel)
            worker.join()
            if worker.exitcode == -signal.SIGXCPU:
                job.get_result_path(tool).write_text(json.dumps({"seconds": job.options.cpu_limit}))
            print(job.name, job.row_count, tool, job.read_result(tool) or "failed", file=sys.stderr, flush=True)


def format_result(result):
    if "ess" in result:
        return f"{result['ess']:.0f} in {result['seconds']:.2f} s"
    return f"over {result['seconds']:g} s" if result else "failed"


def compare_sampling(job):
    """Return each tool's formatted result for `job`, frmstan's speedup, and whether that is only a lower bound."""
    frmstan_result, brms_result = map(job.read_result, TOOLS)
    fields = [format_result(frmstan_result), format_result(brms_result)]
    if "ess" not in frmstan_result or not brms_result:
        return fields, math.nan, False
    draw_count = job.chain_count * DRAWS_PER_CHAIN
    brms_speed = brms_result.get("ess", draw_count * math.log10(draw_count)) / brms_result["seconds"]
    return fields, frmstan_result["ess"] / frmstan_result["seconds"] / brms_speed, "ess" not in brms_result


def measure_gradient_microseconds(program, data):
    """Return the minimum time of one gradient evaluation of the Stan `program` on `data`."""
    stan_model = load_stanli_model(program, data)
    point = np.full(stan_model.n_unconstrained, 0.1)
    return 1e6 * min(timeit.repeat(lambda: stan_model.log_prob_grad(point), number=1, repeat=30))


def compare_gradients(job):
    """Compare the time of one gradient evaluation for `job`, in the format of `compare_sampling`."""
    model = job.build_model()
    frmstan_time = measure_gradient_microseconds(model.stancode(), model.standata())
    brms_time = measure_gradient_microseconds(*job.read_brms_program())
    return [f"{frmstan_time:.1f} µs", f"{brms_time:.1f} µs"], brms_time / frmstan_time, False


def print_table(jobs, compare):
    """Print a Markdown table with the result of `compare` for each of `jobs`."""
    print("| Model | Rows | frmstan | brms | Speedup |\n|---|--:|--:|--:|--:|")
    speedups = {}
    for job in jobs:
        (frmstan_field, brms_field), speedup, is_lower_bound = compare(job)
        speedups[f"{job.name} at {job.row_count}"] = speedup
        speedup_field = "unknown" if math.isnan(speedup) else f"{'> ' if is_lower_bound else ''}{speedup:.1f}"
        print(f"| {job.name} | {job.row_count} | {frmstan_field} | {brms_field} | {speedup_field} |", flush=True)
    if valid_speedups := [speedup for speedup in speedups.values() if not math.isnan(speedup)]:
        print(f"\nGeometric mean of {len(valid_speedups)}: {np.exp(np.mean(np.log(valid_speedups))):.1f}.", end=" ")
    slow_jobs = [name for name, speedup in speedups.items() if not speedup >= 2]
    print(f"Speedup below 2 or unknown: {', '.join(slow_jobs) or 'none'}.")


def select_jobs(options):
    """Return, for each suite, the jobs that match `options.patterns` and `options.sizes`."""
    return {
        suite: [
            SweepJob(name, case, row_count, chain_count, options)
            for name, case in cases.items()
            if any(pattern == suite or fnmatch.fnmatch(name, pattern) for pattern in options.patterns)
            for size, row_count, chain_count in zip(SIZES, case.row_counts, options.chains, strict=True)
            if size in options.sizes
        ]
        for suite, cases in CASES_BY_SUITE.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("patterns", nargs="*", default=["*"], help=", ".join(family_cases.CASES | term_cases.CASES))
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--backend", choices=ENGINE_NAMES, default="stanli")
    parser.add_argument("--chains", type=int, nargs=2, default=[4, 1], metavar=("SMALL", "LARGE"))
    parser.add_argument("--cpu-limit", type=float, default=30, help="the maximum CPU seconds per run")
    parser.add_argument("--jobs", type=int, default=2, help="the number of concurrent runs")
    parser.add_argument("--rerun", nargs="+", choices=TOOLS, default=[], help="tools whose stored results are stale")
    parser.add_argument("--gradients", action="store_true", help="time single gradient evaluations on stanli instead")
    options = parser.parse_args()
    jobs_by_suite = select_jobs(options)
    if not (jobs := [job for suite_jobs in jobs_by_suite.values() for job in suite_jobs]):
        parser.error(f"no case matches {', '.join(options.patterns)}")
    warnings.simplefilter("ignore")
    options.output_directory.mkdir(parents=True, exist_ok=True)
    write_brms_programs(jobs)
    if not options.gradients:
        # Each run is a fork of this process, so a small fit here keeps lazy imports out of the measurements.
        compute_min_ess(sample_frmstan(SweepJob("", family_cases.CASES["student"], 50, 2, options), 2, 200))
        run_in_subprocesses([(job, tool) for job in jobs for tool in TOOLS if job.is_pending(tool)], options.jobs)
    for suite, suite_jobs in jobs_by_suite.items():
        if suite_jobs:
            print(f"\n### {suite.capitalize()}\n")
            print_table(suite_jobs, compare_gradients if options.gradients else compare_sampling)


if __name__ == "__main__":
    main()
