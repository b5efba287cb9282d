"""Runs tasks on an optional executor, and collects their values, errors and warnings."""

from collections.abc import Callable, Generator, Iterable
from concurrent.futures import CancelledError, Executor, Future, as_completed
from dataclasses import dataclass
from functools import partial
from typing import Any

from frmstan.engines import select_engine
from frmstan.engines.stanli.signals import defer_signal_exceptions
from frmstan.errors import FrmstanError, capture_warnings
from frmstan.settings import load_settings


@dataclass(frozen=True)
class TaskResult[T]:
    """The value and warnings of a task, or its `error_message` if it failed."""

    value: T | None = None
    error_message: str = ""
    warnings: tuple[str, ...] = ()

    def get_or_raise(self) -> T:
        """Return the value, or raise `FrmstanError` if the task failed."""
        if self.value is None:
            raise FrmstanError(self.error_message)
        return self.value


def resolve_executor(executor: Any) -> Executor | None:
    """Return `executor` as an `Executor` or None, converting a Dask client."""
    if executor is None or isinstance(executor, Executor):
        return executor
    if hasattr(executor, "get_executor"):  # a Dask client; pure=False stops it from hashing and deduplicating tasks
        return executor.get_executor(pure=False)
    raise FrmstanError(
        f"executor must be a concurrent.futures.Executor or a Dask client, not {executor!r}. "
        "Pass, for example, ProcessPoolExecutor(4) or dask.distributed.Client(cluster)."
    )


def resolve_engine_arguments(backend: str | None, cmdstan: str | None, progress: bool) -> dict[str, str | None]:
    """Resolve `backend` and `cmdstan` in the calling process, so that a worker's settings cannot change the engine."""
    settings = load_settings(backend, cmdstan)
    if settings.cmdstan_pin and settings.backend != "stanli":
        return {"backend": "cmdstan", "cmdstan": settings.cmdstan_pin.text}
    return pin_engine(select_engine(backend, cmdstan, progress=progress).description)


def pin_engine(description: dict[str, str]) -> dict[str, str | None]:
    """Return the arguments of `select_engine` that select the engine and version in `description`."""
    name = description["engine"]
    return {"backend": name, "cmdstan": description["engine_version"] if name == "cmdstan" else None}


def execute_tasks[T](tasks: Iterable[Callable[[], T]], executor: object) -> Generator[tuple[int, TaskResult[T]]]:
    """Yield the index and result of each of `tasks` as it completes on `executor`, or in this process if that is None.

    Closing the generator cancels the tasks that have not started.
    """
    if (pool := resolve_executor(executor)) is None:
        for index, task in enumerate(tasks):
            # An exception from a signal handler, such as the caller's timeout, must not count as a task failure.
            with defer_signal_exceptions(reraise=True):
                result = _run_task(task)
            yield index, result
        return
    pending: dict[Future[TaskResult[T]], int] = {}
    try:
        for index, task in enumerate(tasks):
            try:
                pending[pool.submit(partial(_run_task, task))] = index
            except Exception as error:
                yield index, _make_executor_failure(error)
        for future in as_completed(list(pending)):
            try:
                result = future.result()
            except (Exception, CancelledError) as error:
                result = _make_executor_failure(error)
            yield pending.pop(future), result
    finally:
        for future in pending:
            future.cancel()


def _run_task[T](task: Callable[[], T]) -> TaskResult[T]:
    """Run `task`, and return its value and warnings, or the message of the exception that it raised."""
    with capture_warnings() as messages:
        try:
            return TaskResult(task(), warnings=tuple(messages))
        except Exception as error:
            return TaskResult(error_message=str(error) if isinstance(error, FrmstanError) else repr(error))


def _make_executor_failure(error: BaseException) -> TaskResult[Any]:
    """Return the result of a task that the executor did not complete because of `error`."""
    return TaskResult(
        error_message=f"The executor did not finish the task: {error!r}. Check its workers, and run it again."
    )
