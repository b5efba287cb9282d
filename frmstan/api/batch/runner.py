"""Runs many fits under one progress bar, in this process or on an executor, and collects their errors and warnings."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

from frmstan.engines.progress import show_progress_bar
from frmstan.errors import FrmstanError, emit_warning
from frmstan.sampling.arguments import SampleArguments, SampleRequest
from frmstan.sampling.executor import execute_tasks, resolve_engine_arguments, resolve_executor


@dataclass
class BatchRunner:
    """Runs fits that share the validated sampler `arguments`, and records their `failures` and `warnings` by key."""

    arguments: SampleArguments
    executor: object
    show_progress: bool
    failures: dict[Hashable, str] = field(default_factory=dict)
    warnings: dict[Hashable, tuple[str, ...]] = field(default_factory=dict)

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> BatchRunner:
        """Validate the `keywords` of `Model.sample`, and select the engine for every fit."""
        arguments = SampleArguments.from_call(**keywords)
        if arguments.file is not None:
            raise FrmstanError(
                "file cannot store several fits. Omit it, and use sample_many(folder=...) to save each fit."
            )
        executor, arguments = resolve_executor(arguments.executor), replace(arguments, executor=None)
        backend = SampleRequest.from_arguments(arguments).resolve_backend(arguments.backend)
        engine_arguments: dict[str, Any] = resolve_engine_arguments(backend, arguments.cmdstan, arguments.progress)
        cores = 1 if executor and arguments.cores is None else arguments.cores  # an executor allocates the processors
        return cls(replace(arguments, **engine_arguments, cores=cores, progress=False), executor, arguments.progress)

    def run_tasks[K: Hashable, T](
        self, keys: Sequence[K], tasks: Iterable[Callable[[], T]], reused: Collection[K] = (), fail_fast: bool = False
    ) -> Iterator[tuple[K, T]]:
        """Run `tasks`, one for each of `keys` that is not in `reused`, and yield each key and value on completion.

        `reused` has the keys of fits that were loaded instead of sampled, whose `warnings` are reported with the
        others. With `fail_fast`, the first failure raises `FrmstanError`. Otherwise it is raised only if every fit
        fails.
        """
        task_keys = [key for key in keys if key not in reused]
        with (
            show_progress_bar("Fitting", len(task_keys), self.show_progress) as report_progress,
            closing(execute_tasks(tasks, self.executor)) as results,
        ):
            for completed_count, (index, result) in enumerate(results, 1):
                key = task_keys[index]
                if result.warnings:
                    self.warnings[key] = result.warnings
                if result.value is None and fail_fast:
                    raise FrmstanError(f"Fit {key!r} of {len(keys):,} failed. {result.error_message}")
                if result.value is None:
                    self.failures[key] = result.error_message
                else:
                    yield key, result.value
                report_progress(completed_count)
        self.failures = {key: self.failures[key] for key in keys if key in self.failures}
        self.warnings = {key: self.warnings[key] for key in keys if key in self.warnings}
        self._report_problems(len(keys))

    def _report_problems(self, fit_count: int) -> None:
        """Summarize `failures` and `warnings` in one warning each, or raise if all `fit_count` fits failed."""
        for key, error_message in list(self.failures.items())[:1]:
            if len(self.failures) == fit_count:
                raise FrmstanError(f"Every fit failed. The first, {key!r}: {error_message}")
            emit_warning(f"{len(self.failures):,} of {fit_count:,} fits failed. The first, {key!r}: {error_message}")
        for key, messages in list(self.warnings.items())[:1]:
            emit_warning(
                f"{len(self.warnings):,} of {fit_count:,} fits gave a warning. The first, {key!r}: {messages[0]}"
            )
