"""Input, output and timing for the Python workers of the sampling benchmark."""

import json
import resource
import sys
from pathlib import Path

import numpy as np


def read_job():
    """Return the job in the JSON file that the first command-line argument names."""
    return json.loads(Path(sys.argv[1]).read_text())


def get_cpu_seconds():
    """Return the CPU time of this process and of its terminated children."""
    return sum(sum(resource.getrusage(scope)[:2]) for scope in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def write_compile_seconds(job, seconds):
    """Write `seconds` if `job` has no seeds. Such a job only fills the cache, which later jobs reuse."""
    if not job["seeds"]:
        Path(f"{job['output_prefix']}.compile_seconds").write_text(str(seconds))


def write_result(job, seed, draws, **measurements):
    """Write `draws`, of shape (variables, chains, draws), and `measurements` for `seed` of `job`."""
    np.ascontiguousarray(draws, dtype=float).tofile(f"{job['output_prefix']}-{seed}.bin")
    Path(f"{job['output_prefix']}-{seed}.json").write_text(json.dumps(measurements))
