"""The arguments of `sample`: their defaults, their validation, and remedies for unsupported ones such as brms's."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields, replace
from numbers import Real
from os import PathLike
from typing import Any

from frmstan.codegen.program import Program
from frmstan.engines import SamplerOptions
from frmstan.engines.cmdstan.approximations import APPROXIMATION_ALGORITHMS
from frmstan.errors import FrmstanError, format_names, print_notice
from frmstan.settings import load_settings
from frmstan.validation import reject_unknown_arguments

_MODEL_ARGUMENTS = ("prior", "sample_prior", "family", "data", "reparameterize", "rewrite")
NUTS_ALGORITHM = "sampling"  # brms's name for NUTS
_NUTS_ONLY_ARGUMENTS = ("warmup", "adapt_delta", "max_treedepth", "thin", "init_jitter", "executor")
_RECORDED_OPTIONS = ("seed", "chains", "draws", "thin", "max_treedepth", "threads")
_AUTOMATIC_OPTIONS = ("warmup", "adapt_delta", "init", "init_jitter")
_STAN_DEFAULT_WARMUP, _STAN_DEFAULT_ADAPT_DELTA = 1000, 0.8


class InitialEstimate(dict[str, float]):
    """A value of `init` that adds a point to the mode search. An ordinary dict disables the search instead."""


@dataclass(frozen=True, eq=False)
class SampleArguments:
    """The unvalidated arguments of one call of `sample`. `SampleRequest.from_arguments` validates them."""

    chains: int = 4
    draws: int = 1000
    warmup: int | None = None
    seed: int | None = None
    backend: str | None = None
    cores: int | None = None
    _: KW_ONLY
    cmdstan: str | None = None
    adapt_delta: float | None = None
    max_treedepth: int = 10
    thin: int = 1
    init: Any = None
    init_jitter: float = 0
    algorithm: str = NUTS_ALGORITHM
    threads: int = 1
    executor: object = None
    progress: bool = True
    file: str | PathLike[str] | None = None

    @classmethod
    def from_call(cls, /, *args: Any, **keywords: Any) -> SampleArguments:
        """Bind `args` and `keywords` as `sample` does, and raise `FrmstanError` for an unknown keyword."""
        defaults = cls().to_keywords()
        arguments = cls(*args, **{name: value for name, value in keywords.items() if name in defaults})
        reject_unknown_arguments("sample", keywords, defaults, _build_advice(keywords, arguments.warmup))
        return arguments

    def to_keywords(self) -> dict[str, Any]:
        """Return every argument by name."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def to_record(self) -> dict[str, Any]:
        """Return the arguments that are stored in a fit's provenance: all except `file` and `executor`."""
        return {name: value for name, value in self.to_keywords().items() if name not in ("file", "executor")}

    def is_default(self, name: str) -> bool:
        """Return whether the argument `name` has its default value."""
        return bool(getattr(self, name) == getattr(SampleArguments, name))


@dataclass(frozen=True)
class SampleRequest:
    """The validated arguments of `sample`.

    `warmup`, `adapt_delta` and `init` are None if the user did not set them, and `options` then has Stan's defaults.
    """

    options: SamplerOptions
    warmup: int | None
    adapt_delta: float | None
    init: str | float | None  # "random", a radius, or "given"
    init_jitter: float
    algorithm: str = NUTS_ALGORITHM
    has_initial_estimate: bool = False

    @classmethod
    def from_arguments(cls, arguments: SampleArguments) -> SampleRequest:
        """Validate `arguments`, and raise `FrmstanError` for an invalid value."""
        warmup, adapt_delta, init, init_jitter = (getattr(arguments, name) for name in _AUTOMATIC_OPTIONS)
        options = SamplerOptions(
            warmup=_STAN_DEFAULT_WARMUP if warmup is None else warmup,
            adapt_delta=_STAN_DEFAULT_ADAPT_DELTA if adapt_delta is None else adapt_delta,
            init=init,
            **{name: getattr(arguments, name) for name in (*_RECORDED_OPTIONS, "cores", "progress")},
        )
        if isinstance(init_jitter, bool) or not isinstance(init_jitter, Real) or not 0 <= float(init_jitter) < 100:
            raise FrmstanError(f"init_jitter must be a number of at least 0 and below 100, not {init_jitter!r}.")
        return cls(
            options,
            None if warmup is None else options.warmup,
            None if adapt_delta is None else options.adapt_delta,
            "given" if options.chain_inits else options.init if isinstance(options.init, float) else init,
            float(init_jitter),
            _validate_algorithm(arguments),
            isinstance(init, InitialEstimate),
        )

    @property
    def is_extendable(self) -> bool:
        """Whether sampling is repeated until it converges, which requires at least the default chains and draws."""
        return self.options.chains >= SamplerOptions.chains and self.options.draws >= SamplerOptions.draws

    def resolve_backend(self, backend: str | None) -> str | None:
        """Return `backend` for NUTS, or "cmdstan" for an approximation, which only CmdStan implements."""
        if self.algorithm == NUTS_ALGORITHM:
            return backend
        if load_settings(backend).backend == "stanli":
            raise FrmstanError(
                f"The embedded engine does not support algorithm='{self.algorithm}'. Use backend='cmdstan'."
            )
        return "cmdstan"

    def resolve_threads(self, program: Program) -> SampleRequest:
        """Return this request, or a single-threaded copy with a notice if `program` is not multithreaded."""
        if self.options.threads == program.thread_count:
            return self
        print_notice("Using one thread per chain: this model has too little per-row work to benefit from threads.")
        return replace(self, options=replace(self.options, threads=1))

    def to_provenance(self) -> dict[str, Any]:
        """Return the settings that determine the draws."""
        settings = {name: getattr(self.options, name) for name in _RECORDED_OPTIONS}
        return settings | {name: getattr(self, name) for name in _AUTOMATIC_OPTIONS}


def _validate_algorithm(arguments: SampleArguments) -> str:
    """Return `arguments.algorithm`. Raise `FrmstanError` if it is unknown or does not accept another argument."""
    name, valid_names = arguments.algorithm, (NUTS_ALGORITHM, *APPROXIMATION_ALGORITHMS)
    if not isinstance(name, str) or name not in valid_names:
        raise FrmstanError(
            f"algorithm must be one of {format_names(valid_names)}, not {name!r}. "
            "The first is NUTS, and the last two are ADVI."
        )
    for option in _NUTS_ONLY_ARGUMENTS:
        if name != NUTS_ALGORITHM and not arguments.is_default(option):
            raise FrmstanError(
                f"algorithm='{name}' runs no chains, so it does not accept {option}. Omit that argument."
            )
    return name


def _build_advice(keywords: Mapping[str, Any], warmup: object) -> dict[str, str]:
    """Return the equivalent call for brms's `iter` and `control` in `keywords`, and for the model's arguments."""
    iter_value, control = keywords.get("iter"), keywords.get("control")
    iteration_count = iter_value if isinstance(iter_value, int) else 2000
    if isinstance(warmup, int):
        call = f"sample(draws={iteration_count - warmup}, warmup={warmup}), or omit warmup"
    else:
        call = f"sample(draws={iteration_count // 2})"
    options = control if isinstance(control, Mapping) and control else {"adapt_delta": 0.95}
    return {
        "iter": f"brms's iter includes the warm-up. Write {call}: the automatic warm-up is usually much shorter.",
        "stan_file": "Only Model.sample() and sample_many() run an edited program.",
        "control": f"Write sample({', '.join(f'{name}={value!r}' for name, value in options.items())}).",
        **{name: f"It is an argument of Model. Write model.update({name}=...).sample()." for name in _MODEL_ARGUMENTS},
    }
