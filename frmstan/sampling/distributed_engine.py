"""An engine that runs each chain as a task of an executor."""

from collections.abc import Mapping
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from frmstan.engines import Engine, RawDraws, SamplerOptions, select_engine
from frmstan.engines.progress import show_progress_bar
from frmstan.errors import emit_warning
from frmstan.sampling.executor import execute_tasks, pin_engine


@dataclass(frozen=True)
class DistributedEngine:
    """Runs each chain of `engine` on `executor`. A chain keeps its ID, and therefore its random number stream."""

    engine: Engine
    executor: Executor

    @property
    def description(self) -> dict[str, str]:
        return self.engine.description

    def sample(self, program: str, data: Mapping[str, Any], options: SamplerOptions) -> RawDraws:
        """Run one task per chain, emit each distinct warning once, and return the draws in chain order."""
        sample_chain = partial(_sample_chain, pin_engine(self.description), program, dict(data))
        tasks = (partial(sample_chain, options.select_chain(index)) for index in range(options.chains))
        completed = {}
        with (
            show_progress_bar("Sampling chains", options.chains, options.progress) as report_progress,
            closing(execute_tasks(tasks, self.executor)) as results,
        ):
            for index, result in results:
                completed[index] = result.get_or_raise(), result.warnings
                report_progress(len(completed))
        for message in dict.fromkeys(message for _, messages in completed.values() for message in messages):
            emit_warning(message)
        chains = [completed[index][0] for index in range(options.chains)]
        return RawDraws(
            {name: np.concatenate([chain.values[name] for chain in chains]) for name in chains[0].values},
            {name: np.concatenate([chain.stats[name] for chain in chains]) for name in chains[0].stats},
            max(chain.compile_seconds for chain in chains),
            sum(chain.compile_cpu_seconds for chain in chains),
        )


def _sample_chain(
    engine_arguments: Mapping[str, str | None], program: str, data: Mapping[str, Any], options: SamplerOptions
) -> RawDraws:
    """Sample `program` on a worker, with the engine that `engine_arguments` select."""
    return select_engine(**engine_arguments, progress=False).sample(program, data, options)
