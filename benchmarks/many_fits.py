"""Measures the speedup and overhead of a Dask cluster and of threads. It needs the `dask` extra and two idle cores.

    python benchmarks/many_fits.py [--fits 40] [--rows 50000] [--backends stanli cmdstan]

Times are wall-clock times, and exclude worker start-up and compilation.
"""

import argparse
import os
import time
import warnings

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np
import pandas as pd
from distributed import Client, LocalCluster
from timing import measure_wall_seconds

import frmstan as fs

TRUE_VALUES = {"b_Intercept": 1.6, "b_zAge": 0.1, "b_zBase": 0.7, "b_Trt1": -0.3, "sd_patient__Intercept": 0.5}


def start_cluster(worker_count):
    """Start a local Dask cluster with `worker_count` single-threaded workers and no dashboard."""
    scheduler_options = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    return LocalCluster(
        n_workers=worker_count,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs=scheduler_options,
    )


def benchmark_batch(fit_count, backend):
    """Print the speed of `sample_many` on `fit_count` data sets, locally and on Dask, relative to a serial loop."""
    model = fs.Model("count ~ zAge + zBase + Trt + (1 | patient)", fs.load_dataset("epilepsy"), "poisson")
    model = model.update(rewrite=model.choices)
    datasets = list(model.simulate(fit_count, TRUE_VALUES, seed=1))
    settings = {"backend": backend, "cores": 1, "progress": False}
    batch = fs.sample_many(model, datasets, seed=1, **settings)

    def sample_in_loop():
        # The loop reuses the batch's seeds, so that every method produces identical draws.
        for data, posterior in zip(datasets, batch.values(), strict=True):
            model.update(data=data).sample(seed=posterior.provenance["seed"], **settings)

    loop_seconds = measure_wall_seconds(sample_in_loop)
    seconds_by_method = {"sample_many": measure_wall_seconds(fs.sample_many, model, datasets, seed=1, **settings)}
    for worker_count in (1, 2):
        with start_cluster(worker_count) as cluster, Client(cluster) as client:
            fs.sample_many(model, datasets[:4], executor=client, **settings)  # triggers the workers' imports
            seconds_by_method[f"Dask, {worker_count} worker(s)"] = measure_wall_seconds(
                fs.sample_many, model, datasets, seed=1, executor=client, **settings
            )
    loop_milliseconds = 1000 * loop_seconds / fit_count
    print(f"\n{fit_count} Poisson fits with 59 groups on {backend}: a loop takes {loop_milliseconds:.0f} ms per fit")
    for method, seconds in seconds_by_method.items():
        overhead_milliseconds = 1000 * (seconds - loop_seconds) / fit_count
        print(f"  {method:20}{loop_seconds / seconds:6.2f}x the loop's speed{overhead_milliseconds:+8.0f} ms per fit")
    speedup = seconds_by_method["Dask, 1 worker(s)"] / seconds_by_method["Dask, 2 worker(s)"]
    print(f"  Two workers are {speedup:.2f}x as fast as one.")


def benchmark_threads(row_count, backend):
    """Print the time of one chain on `row_count` rows with one thread and with two."""
    rng = np.random.default_rng(1)
    data = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=list("abc"))
    data["g"] = rng.integers(200, size=row_count)
    mean = np.exp(0.5 + 0.3 * data.a - 0.2 * data.b + rng.normal(0, 0.5, 200)[data.g])
    model = fs.Model("y ~ a + b + c + (1 | g)", data.assign(y=rng.negative_binomial(3, 3 / (3 + mean))), "negbinomial")
    seconds, step_counts = [], []
    for thread_count in (1, 2):
        start = time.perf_counter()
        posterior = model.sample(1, seed=1, backend=backend, threads=thread_count, progress=False)
        seconds.append(time.perf_counter() - start - posterior.provenance["compile_seconds"])
        step_counts.append(posterior.nuts_params().query("Parameter == 'n_leapfrog__'").Value.sum())
    print(
        f"\nOne negative binomial chain of {row_count:,} rows on {backend}: {seconds[0]:.1f} s with one thread, and "
        f"{seconds[1]:.1f} s with two ({seconds[0] / seconds[1]:.2f}x; {step_counts[0]:,.0f} and "
        f"{step_counts[1]:,.0f} leapfrog steps)."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--fits", type=int, default=40)
    parser.add_argument("--rows", type=int, default=50_000)
    parser.add_argument("--backends", nargs="+", default=["stanli", "cmdstan"])
    options = parser.parse_args()
    warnings.simplefilter("ignore", fs.FrmstanWarning)
    benchmark_batch(options.fits, options.backends[0])
    for backend in options.backends:
        benchmark_threads(options.rows, backend)


if __name__ == "__main__":
    main()
