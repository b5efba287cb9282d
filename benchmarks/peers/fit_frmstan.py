"""Fits one job of the sampling benchmark for each seed, using frmstan with its default settings.

`--baseline-python` also runs this script with earlier releases, so it must use only their public API.
"""

import pandas as pd
from jobs import get_cpu_seconds, read_job, write_compile_seconds, write_result

import frmstan as fs

job = read_job()
data = pd.read_csv(job["data_path"])


def fit_model(**settings):
    model = fs.Model(job["formula"], data, job["family"])
    return model.sample(backend=job["backend"], cores=job["cores"], progress=False, **settings)


if job["is_cold_start"]:
    print(fit_model().summary())
    raise SystemExit
start = get_cpu_seconds()
fit_model(draws=10, seed=1)  # compiles, and triggers lazy imports
write_compile_seconds(job, get_cpu_seconds() - start)
for seed in job["seeds"]:
    start = get_cpu_seconds()
    posterior = fit_model(seed=seed)
    seconds = get_cpu_seconds() - start
    draws = posterior.as_draws().drop(columns=["lp__", "lprior"]).to_numpy().T
    divergences = int(posterior.nuts_params().query("Parameter == 'divergent__'")["Value"].sum())
    write_result(job, seed, draws.reshape(len(draws), 4, -1), seconds=seconds, divergences=divergences)
