"""The interface that every engine implements, and its result type."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from frmstan.engines.options import SamplerOptions
from frmstan.ir.expr import Array

SAMPLER_STAT_NAMES = ("lp__", "accept_stat__", "stepsize__", "treedepth__", "n_leapfrog__", "divergent__", "energy__")


@dataclass(frozen=True)
class RawDraws:
    """The output of one run, under the Stan program's variable names.

    Each array in `values` has the shape (chains, draws, *declared shape). Stan omits variables of size zero. For NUTS,
    `stats` has the keys in `SAMPLER_STAT_NAMES`. Both compile times are about zero if a cached build was used.
    """

    values: dict[str, Array]
    stats: dict[str, Array]
    compile_seconds: float
    compile_cpu_seconds: float


class Engine(Protocol):
    """A backend that runs Stan programs."""

    @property
    def description(self) -> dict[str, str]:
        """The name and versions, under the keys "engine", "engine_version" and "stanc_version"."""

    def sample(self, program: str, data: Mapping[str, Any], options: SamplerOptions) -> RawDraws:
        """Run NUTS with `options` on the Stan source code `program` and its `data`."""
