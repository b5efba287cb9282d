"""Progress reporting on standard error: a progress bar on a terminal, and periodic log lines otherwise."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from frmstan.engines.options import SamplerOptions
from frmstan.errors import print_notice

if TYPE_CHECKING:
    from rich.progress import Progress

# A fit that finishes within this delay shows no progress, which avoids the cost of importing rich.
PROGRESS_DELAY_SECONDS = 0.5
LOG_INTERVAL_SECONDS = 10.0

_terminal_lock = threading.Lock()  # two live displays would overwrite each other


def compute_refresh_interval(options: SamplerOptions) -> int:
    """Return the number of iterations between a chain's progress reports in a run with `options`."""
    return min(max(options.iterations_per_chain // 50, 1), 100)


@contextmanager
def show_spinner(message: str, enabled: bool) -> Iterator[None]:
    """Show `message` during a step of unknown duration, if `enabled`."""
    with ExitStack() as stack:
        if enabled and (display := _open_live_display(stack)):
            display.add_task(message, total=None)
        elif enabled:
            print_notice(f"{message}...")
        yield


@contextmanager
def show_sampling_progress(options: SamplerOptions, activity: str = "Sampling") -> Iterator[Callable[[int, int], None]]:
    """Show the progress of a run with `options`, labeled `activity`.

    Yield a thread-safe callback that takes a chain's ID and its current iteration.
    """
    label = f"{activity} {options.chains} {'chains' if options.chains > 1 else 'chain'}"
    chain_iterations = [0] * options.chains
    with show_progress_bar(label, options.chains * options.iterations_per_chain, options.progress) as report_progress:

        def report_iteration(chain_id: int, iteration: int) -> None:
            chain_iterations[chain_id - options.first_chain] = iteration
            report_progress(sum(chain_iterations))

        yield report_iteration


@contextmanager
def show_progress_bar(label: str, total: int, enabled: bool) -> Iterator[Callable[[int], None]]:
    """Show progress through `total` steps under `label`, if `enabled`.

    Yield a thread-safe callback that takes the number of completed steps.
    """
    with ExitStack() as stack:
        yield _ProgressReporter(label, total, stack).report_progress if enabled else lambda _: None


class _ProgressReporter:
    """The state of one progress display, which is opened on first use and closed with `stack`."""

    def __init__(self, label: str, total: int, stack: ExitStack) -> None:
        self._label, self._total, self._stack = label, total, stack
        self._start_time = self._last_log_time = time.monotonic()
        self._display: Progress | None = None
        self._lock = threading.Lock()

    def report_progress(self, completed_count: int) -> None:
        """Display `completed_count` steps as done, unless the initial delay has not yet passed."""
        if time.monotonic() - self._start_time >= PROGRESS_DELAY_SECONDS:
            with self._lock:
                self._update_display(completed_count / self._total)

    def _update_display(self, fraction: float) -> None:
        """Set the progress bar to `fraction`. Without a bar, log a line if the log interval has passed."""
        if self._display is None and (display := _open_live_display(self._stack)):
            display.add_task(self._label, total=1, completed=fraction)  # type: ignore[arg-type]
            self._display = display
        if self._display:
            self._display.update(self._display.task_ids[0], completed=fraction)
        elif (now := time.monotonic()) - self._last_log_time >= LOG_INTERVAL_SECONDS:
            self._last_log_time = now
            print_notice(f"{self._label}: {fraction:.0%} after {now - self._start_time:.0f} s")


def _open_live_display(stack: ExitStack) -> Progress | None:
    """Return a display that closes with `stack`, or None if standard error is not a terminal or already has one."""
    if not (sys.stderr and sys.stderr.isatty() and _terminal_lock.acquire(blocking=False)):
        return None
    stack.callback(_terminal_lock.release)
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    display = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    return stack.enter_context(display)
