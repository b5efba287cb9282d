"""The options of one NUTS run. User-supplied options are validated here, before they reach an engine."""

import math
import os
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from frmstan.errors import FrmstanError
from frmstan.ir.expr import Array
from frmstan.validation import validate_boolean, validate_integer

_STAN_INT_MAX = 2**31 - 1
_INTEGER_RANGES: dict[str, tuple[int, int | None]] = {
    "chains": (1, 1000),
    "draws": (1, None),
    "warmup": (0, None),
    "seed": (0, 2**32 - 1),
    "cores": (1, None),
    "threads": (1, 1000),
    "max_treedepth": (1, 30),  # Stan counts the 2^depth leapfrog steps in a 32-bit integer
    "thin": (1, None),
}


@dataclass(frozen=True, eq=False)
class SamplerOptions:
    """Validated sampler options. `draws` is the number of draws per chain, after thinning.

    `init` is None or "random", a radius on the unconstrained scale, or initial values by name: one mapping, or one per
    chain. A mapping must have a constrained value for every parameter of the program. `warmup=0` disables adaptation.
    """

    chains: int = 4
    draws: int = 1000
    warmup: int = 1000
    seed: int | None = None
    cores: int | None = None
    adapt_delta: float = 0.8
    max_treedepth: int = 10
    thin: int = 1
    init: str | float | Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None
    inv_metric: Array | None = None  # variances, or a covariance matrix
    chain_inv_metrics: Sequence[Array] = ()  # one per chain, overriding `inv_metric`; stanli only
    step_size: float | None = None
    progress: bool = True
    threads: int = 1  # per chain, for a program that uses reduce_sum
    first_chain: int = 1  # the first chain's ID; the seed and the ID determine a chain's random number stream

    def __post_init__(self) -> None:
        if self.seed is None:
            self._set_field("seed", random.SystemRandom().randrange(_STAN_INT_MAX))
        for name, (minimum, maximum) in _INTEGER_RANGES.items():
            if name != "cores" or self.cores is not None:
                value = validate_integer(name, getattr(self, name), minimum, maximum)
                # A message names Stan's limit only for a value that exceeds it.
                self._set_field(name, validate_integer(name, value, minimum, maximum or _STAN_INT_MAX))
        if self.iterations_per_chain > _STAN_INT_MAX:
            raise FrmstanError(f"warmup + draws * thin must be at most {_STAN_INT_MAX}. Reduce warmup, draws or thin.")
        if not _is_number(self.adapt_delta) or not 0 < self.adapt_delta < 1:
            raise FrmstanError(f"adapt_delta must be a number above 0 and below 1, not {self.adapt_delta!r}.")
        self._set_field("adapt_delta", float(self.adapt_delta))
        validate_boolean("progress", self.progress)
        self._set_field("init", _validate_init(self.init, self.chains))

    def _set_field(self, name: str, value: object) -> None:
        """Set the field `name` of this frozen instance to `value`."""
        object.__setattr__(self, name, value)

    def select_chain(self, index: int) -> SamplerOptions:
        """Return options that run only the chain at `index`, with the same draws as in a run of all chains."""
        init = self.chain_inits[index] if self.chain_inits else self.init
        return replace(self, chains=1, first_chain=self.first_chain + index, init=init, progress=False)

    @property
    def metric_type(self) -> str:
        """The type of the inverse metric: "dense" or "diag"."""
        inv_metric = next(iter(self.chain_inv_metrics), self.inv_metric)
        return "dense" if inv_metric is not None and inv_metric.ndim == 2 else "diag"

    @property
    def iterations_per_chain(self) -> int:
        """The number of iterations per chain, including warm-up and those that thinning discards."""
        return self.warmup + self.draws * self.thin

    @property
    def parallel_chains(self) -> int:
        """The number of chains to run concurrently: `cores`, or as many as the available CPUs allow."""
        cpu_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return min(self.chains, self.cores or (cpu_count or 1) // self.threads or 1)

    @property
    def init_radius(self) -> float:
        """The half-width of the interval of random initial values, on the unconstrained scale."""
        return self.init if isinstance(self.init, float) else 2.0

    @property
    def chain_inits(self) -> tuple[Mapping[str, Array], ...]:
        """The initial values of each chain, or an empty tuple if they are random."""
        if isinstance(self.init, Mapping):
            return (self.init,) * self.chains
        return self.init if isinstance(self.init, tuple) else ()


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _validate_init(init: Any, chain_count: int) -> object:
    """Return `init` normalized to None, a float radius, a dict of arrays, or a tuple of `chain_count` such dicts."""
    if init is None or (isinstance(init, str) and init == "random"):
        return None
    if _is_number(init) and 0 <= init < math.inf:
        return float(init)
    if isinstance(init, Mapping):
        return _validate_initial_values(init)
    if isinstance(init, list | tuple) and all(isinstance(chain_init, Mapping) for chain_init in init):
        if len(init) != chain_count:
            raise FrmstanError(f"init has {len(init)} dicts for {chain_count} chains. Pass one dict, or one per chain.")
        return tuple(_validate_initial_values(chain_init) for chain_init in init)
    raise FrmstanError(
        "init must be 'random', a radius of at least 0, a dict of initial values or a list with one dict per chain, "
        f"not {init!r}."
    )


def _validate_initial_values(values: Mapping[Any, Any]) -> dict[str, Array]:
    """Return `values` with string keys and finite float arrays."""
    return {str(name): _validate_finite_array(name, value) for name, value in values.items()}


def _validate_finite_array(name: str, value: Any) -> Array:
    """Return `value`, the initial value of `name`, as a float array. Raise unless it is numeric and finite."""
    try:
        array = np.asarray(value)
    except ValueError:  # a ragged sequence
        array = np.asarray(None)
    if array.dtype.kind not in "iuf" or not np.isfinite(array).all():
        raise FrmstanError(f"The initial value of '{name}' in init must be a finite number.")
    return array.astype(float)
