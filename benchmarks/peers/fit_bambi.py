"""Fits one job of the sampling benchmark for array seed, using Bambi on nutpie with four chains and other defaults."""

import arviz
import bambi
import numpy as np
import nutpie
import pandas as pd
from jobs import get_cpu_seconds, read_job, write_compile_seconds, write_result

BAMBI_FAMILIES = {"negbinomial": "negativebinomial"}
job = read_job()
data = pd.read_csv(job["data_path"])
compile_model, compile_seconds = nutpie.compile_pymc_model, []


def compile_with_timer(*args, **kwargs):
    """Compile a model and record the CPU time, so that it can be excluded from the sampling time."""
    start = get_cpu_seconds()
    compiled_model = compile_model(*args, **kwargs)
    compile_seconds.append(get_cpu_seconds() - start)
    return compiled_model


def fit_model(**settings):
    formula = bambi.Formula(*map(str.strip, job["formula"].split(";")))
    model = bambi.Model(formula, data, family=BAMBI_FAMILIES.get(job["family"], job["family"]))
    return model.fit(inference_method="nutpie", chains=4, cores=job["cores"], progressbar=False, **settings)


if job["is_cold_start"]:
    print(arviz.summary(fit_model()))
    raise SystemExit
nutpie.compile_pymc_model = compile_with_timer
fit_model(draws=10, tune=10, random_seed=1)
write_compile_seconds(job, compile_seconds[0])
for seed in job["seeds"]:
    start = get_cpu_seconds()
    result = fit_model(random_seed=seed)
    seconds = get_cpu_seconds() - start - compile_seconds[-1]
    arrays = [np.asarray(variable) for variable in result.posterior.data_vars.values()]
    draws = np.concatenate([array.reshape(*array.shape[:2], -1) for array in arrays], axis=2).transpose(2, 0, 1)
    divergences = int(result.sample_stats["diverging"].sum())
    write_result(job, seed, draws, seconds=seconds, divergences=divergences)
