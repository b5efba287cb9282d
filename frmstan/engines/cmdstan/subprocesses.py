"""Helpers that run child processes, kill them on an interrupt, and always wait for them to exit."""

import os
import signal
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path

from frmstan.errors import FrmstanError

Command = Sequence[str | Path]


class ProcessError(FrmstanError):
    """A process could not start, or exited with an error. The message is its output."""


def run_command(command: Command, directory: Path, environment: Mapping[str, str]) -> str:
    """Run `command` in `directory` with `environment`, and return its output. An interrupt kills its process group."""
    with _start_process(command, directory, environment, start_new_session=True) as process:
        try:
            output, _ = process.communicate()
        except BaseException:
            _kill_process_group(process)
            process.wait()
            raise
    _check_exit_code(process, output)
    return output


def run_parallel_commands(
    commands: Sequence[Command],
    directory: Path,
    environment: Mapping[str, str],
    max_workers: int,
    handle_line: Callable[[int, str], bool],
) -> None:
    """Run `commands` in `directory`, at most `max_workers` at a time. A failure or an interrupt kills all of them.

    `handle_line` receives a command's index and each line of its output. Lines for which it returns False are included
    in the error if the command fails.
    """
    processes: list[subprocess.Popen[str]] = []
    stop_event, start_lock = threading.Event(), threading.Lock()

    def run_process(index: int) -> None:
        with start_lock:
            if stop_event.is_set():
                return
            process = _start_process(commands[index], directory, environment, start_new_session=False)
            processes.append(process)
        with process:
            output = "".join(line for line in process.stdout or () if not handle_line(index, line))
        _check_exit_code(process, output)

    with ThreadPoolExecutor(max_workers) as pool:
        try:
            for future in as_completed([pool.submit(run_process, index) for index in range(len(commands))]):
                future.result()
        finally:
            stop_event.set()
            with start_lock:
                for process in processes:
                    process.kill()


def _start_process(
    command: Command, directory: Path, environment: Mapping[str, str], start_new_session: bool
) -> subprocess.Popen[str]:
    """Start `command` with standard error merged into its output, in a new process group if `start_new_session`."""
    try:
        return subprocess.Popen(
            command,
            cwd=directory,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=start_new_session,
        )
    except OSError as error:
        raise ProcessError(f"Cannot run '{command[0]}': {error.strerror}.") from error


def _kill_process_group(process: subprocess.Popen[str]) -> None:
    """Kill `process` and all of its descendants."""
    if os.name == "nt":
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(process.pid)], capture_output=True)
        return
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def _check_exit_code(process: subprocess.Popen[str], output: str) -> None:
    """Raise `ProcessError` with `output` if `process` failed or was killed by a signal."""
    if process.returncode < 0:
        raise ProcessError(f"{output}\nThe process was stopped by a signal: {signal.strsignal(-process.returncode)}.")
    if process.returncode > 0:
        raise ProcessError(output.strip() or f"The process ended with exit code {process.returncode}.")
