"""Runs one tool on one model in a subprocess."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

PEERS_DIRECTORY = Path(__file__).parent / "peers"
ENGINE_NAMES = ("stanli", "cmdstan")
PEER_NAMES = ("brms", "bambi")
TOOL_NAMES = ENGINE_NAMES + PEER_NAMES
BASELINE_PREFIX = "baseline-"  # precedes the name of an engine that runs under --baseline-python
# Idle threads busy-wait, which would count as CPU time.
SINGLE_THREAD_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}


def build_argument_parser(description):
    """Return a parser with the options that `run_tool` reads."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tools", nargs="+", choices=TOOL_NAMES, default=TOOL_NAMES)
    parser.add_argument("--bambi-python", default=sys.executable, help="a Python interpreter with Bambi and nutpie")
    parser.add_argument("--baseline-python", help="a Python interpreter with another version of frmstan to compare")
    parser.add_argument("--cores", type=int, default=2)
    return parser


def build_worker_command(tool, options):
    """Return the interpreter and the script that run a job with `tool`."""
    if tool == "brms":
        return ["Rscript", PEERS_DIRECTORY / "fit_brms.R"]
    if tool == "bambi":
        return [options.bambi_python, PEERS_DIRECTORY / "fit_bambi.py"]
    interpreter = options.baseline_python if tool.startswith(BASELINE_PREFIX) else sys.executable
    return [interpreter, PEERS_DIRECTORY / "fit_frmstan.py"]


def run_tool(tool, model_name, case, output_directory, options, seeds=(), is_cold_start=False):
    """Fit `case` with `tool` once for each of `seeds`, and write the results and caches to `output_directory`.

    Without `seeds`, only compile the model. If `is_cold_start` is true, fit and summarize it once and write no result.
    """
    output_prefix = output_directory / f"{model_name}-{tool}"
    data_path, job_path = Path(f"{output_prefix}.csv"), Path(f"{output_prefix}.job")
    (output_directory / "brms").mkdir(parents=True, exist_ok=True)
    case.load_data().to_csv(data_path, index=False)
    job = {
        "formula": case.bambi_formula if tool == "bambi" and case.bambi_formula else case.formula,
        "family": case.family,
        "backend": tool.removeprefix(BASELINE_PREFIX),
        "data_path": str(data_path),
        "output_prefix": str(output_prefix),
        "cache_directory": str(output_directory / "brms"),
        "seeds": list(seeds),
        "cores": options.cores,
        "is_cold_start": is_cold_start,
    }
    job_path.write_text(json.dumps(job))
    cache_environment = {
        "FRMSTAN_CACHE_DIR": str(output_directory / "frmstan"),
        "NUMBA_CACHE_DIR": str(output_directory / "numba"),
        "PYTENSOR_FLAGS": f"base_compiledir={output_directory / 'pytensor'}",
    }
    environment = os.environ | SINGLE_THREAD_ENVIRONMENT | cache_environment
    command = [*build_worker_command(tool, options), job_path]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    if process.returncode:
        raise SystemExit(f"{tool} failed on {model_name}:\n{process.stderr[-3000:]}")
