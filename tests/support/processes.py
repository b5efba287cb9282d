"""Helpers that start and monitor subprocesses."""

import subprocess
import sys
import time

TIMEOUT_SECONDS = 120


def spawn_python(code, *arguments, **popen_options):
    """Start an interpreter that runs `code` with `arguments`, and capture its output as text."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **popen_options)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"The condition was still false after {TIMEOUT_SECONDS} seconds."
        time.sleep(0.02)


def is_process_running(pid):
    """Return whether the process `pid` exists and is not a zombie."""
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")
