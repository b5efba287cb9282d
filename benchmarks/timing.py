"""Timers for the benchmarks."""

import time


def measure_cpu_seconds(function, *arguments):
    """Return the CPU time that this process spends on `function(*arguments)`."""
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start


def measure_wall_seconds(function, *arguments, **keywords):
    """Return the wall-clock time of `function(*arguments, **keywords)`."""
    start = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - start
