"""Every use of stanli's private names and undocumented behavior, each with the public call that would replace it.

Other modules import `stanli` from here, and use only its public names. The version numbers in comments are those of
upstream releases that have the replacement.
"""

import base64
import ctypes
import functools
import json
import os
import re
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any

# stanli creates an autodiff stack only on the thread that first imports it. Upstream: any thread works (0.32).
thread_state = threading.local()
thread_state.has_autodiff_stack = "stanli" not in sys.modules

import stanli as stanli  # noqa: E402 - after recording whether this thread is the first to import it

# The embedded compiler's version, which a test compares with the binary. Upstream: no call known.
STANC_VERSION = "2.40.0"
_PRINT_PROGRAM = 'parameters { real a; } model { print("", a); a ~ std_normal(); }'
_EVAL_REPLACEMENT = (b"\x04\0\x04\0\0\0eval", b"\x04\0\x07\0\0\0PPlus__")  # a tag, and a name after its length
_compiler_lock, _print_lock = threading.Lock(), threading.Lock()

PrintCallback = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t)
_discard_output = PrintCallback(lambda *_: None)
_print_state = SimpleNamespace(callback=None)  # the process-wide print callback; None prints to standard output


def get_runtime_path() -> Path:
    """Return the path of stanli's shared library."""
    return stanli._runtime_lib_path()  # upstream: stanli.runtime_path() (0.26)


def compile_to_mir(program: str) -> str:
    """Translate the Stan `program` to stanli's intermediate representation."""
    # stanli runs a void function only if stanc inlines it, which it skips for a large program unless forced.
    environment = {"STANLI_NO_O1_FALLBACK": "1"} if re.search(r"\bvoid\b", program) else {}
    # The embedded stanc has global state. Upstream: no call known for either.
    with _compiler_lock, _set_environment(environment):
        prefix, _, payload = stanli.stan_to_mir(program).partition(":")
    # stanc wraps the vector arguments of a function that calls itself or its overload in `eval`, which stanli lacks.
    # Unary plus is the same identity. Upstream: no fix known.
    return f"{prefix}:{base64.b64encode(base64.b64decode(payload).replace(*_EVAL_REPLACEMENT)).decode()}"


@contextmanager
def _set_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set those of the environment `variables` that are unset, for the duration of the context."""
    added = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def create_model(**arguments: Any) -> tuple[Any, list[str]]:
    """Return `stanli.Model(**arguments)` and the text of its warnings, which are not issued."""
    model, messages = stanli.Model.__new__(stanli.Model), []
    collector = SimpleNamespace(warn=lambda message, *_, **__: messages.append(message))
    # Upstream: no call known. catch_warnings() would do once it is context-aware by default.
    _override_globals(stanli.Model.__init__, warnings=collector)(model, **arguments)
    return model, messages


def is_dropped_output_warning(message: str) -> bool:
    """Return whether stanli's warning `message` says that draws will lack the program's derived variables."""
    return "draws carry only the constrained parameters" in message  # upstream: no warning category known


def is_raised_by_stanli(error: Exception) -> bool:
    """Return whether stanli raised `error`, as opposed to a signal handler that ran during a call to it."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame.f_globals.get("__name__") == stanli.__name__  # upstream: no exception class known


def sample_model(
    model: Any,
    first_chain: int,
    report_progress: Callable[[int, int], object],
    exceptions: list[BaseException],
    **arguments: Any,
) -> Any:
    """Call `model.sample(**arguments)` without printing, with chains numbered from `first_chain`.

    `report_progress` receives the chain and the iteration. Sampling stops once `exceptions` has an entry.
    """
    sample = _override_globals(
        stanli.Model.sample,
        _lib=_ChainNumberingLibrary(first_chain),  # upstream: sample(chain_id=) (0.36)
        # Upstream: no progress callback or cancellation argument known.
        _print_sample_progress=lambda chain, iteration, *_: report_progress(chain, iteration),
        _print_sample_reports=lambda *_: None,
        _InterruptWatch=lambda: _InterruptPoller(exceptions),
    )
    return sample(model, **arguments)


def make_callback_trigger(callback: Any) -> Callable[[], None]:
    """Return a function that calls `callback` on the calling thread, while that thread has an autodiff stack.

    stanli's BridgeStan interface creates a stack for the duration of one evaluation, so the function evaluates a
    program that prints. The caller must keep `callback`, a `PrintCallback`, alive. Upstream: unnecessary (0.32).
    """
    with _print_lock:
        _print_state.callback = callback
        _load_bridgestan_library().bs_set_print_callback(callback, None)
    model = BridgeStanModel(compile_to_mir(_PRINT_PROGRAM), "{}")

    def trigger_callback() -> None:
        point, gradient = ctypes.c_double(), ctypes.c_double()
        model.write_gradient(ctypes.addressof(point), ctypes.addressof(gradient))

    return trigger_callback


def _override_globals(function: Any, **overrides: object) -> Any:
    """Return a copy of `function` whose module globals include `overrides`.

    Patching stanli, redirecting output or filtering warnings would affect every thread; this affects one call.
    """
    copy = FunctionType(function.__code__, {**function.__globals__, **overrides}, argdefs=function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class _ChainNumberingLibrary:
    """A proxy for stanli's C library that sets `chain_id`, an option that `Model.sample` does not expose."""

    def __init__(self, first_chain: int) -> None:
        self._first_chain = first_chain

    def __getattr__(self, name: str) -> Any:
        return getattr(stanli._lib, name)

    def stanli_sample_opts_init(self, options_reference: Any) -> None:
        stanli._lib.stanli_sample_opts_init(options_reference)
        options_reference._obj.chain_id = self._first_chain


class _InterruptPoller(nullcontext[None]):
    """Replaces stanli's `_InterruptWatch`, which handles only SIGINT. Sampling stops once `exceptions` has an entry."""

    def __init__(self, exceptions: list[BaseException]) -> None:
        super().__init__()
        self._exceptions = exceptions
        self.poll = stanli._SamplePollCallback(lambda _: bool(exceptions))

    def raise_interrupt(self) -> None:
        """Raise the exception that stopped the sampler."""
        raise self._exceptions[0]


@functools.cache
def _load_bridgestan_library() -> ctypes.CDLL:
    """Return stanli's library, with the prototypes of the BridgeStan functions that this module calls."""
    library = ctypes.CDLL(str(get_runtime_path()))
    pointer, flag = ctypes.c_void_p, ctypes.c_bool
    library.bs_model_construct.restype = library.bs_rng_construct.restype = pointer
    library.bs_model_construct.argtypes = [ctypes.c_char_p, ctypes.c_uint, pointer]
    library.bs_rng_construct.argtypes = [ctypes.c_uint, pointer]
    library.bs_param_num.argtypes = [pointer, flag, flag]
    library.bs_param_constrain.argtypes = [pointer, flag, flag, *[pointer] * 4]
    library.bs_log_density_gradient.argtypes = [pointer, flag, flag, *[pointer] * 4]
    library.bs_model_destruct.argtypes = library.bs_rng_destruct.argtypes = [pointer]
    library.bs_free_error_msg.argtypes = [pointer]
    return library


class BridgeStanGenerator:
    """Stan's random number generator for `seed`. Upstream: `bridgestan.StanRNG`, from another package."""

    def __init__(self, seed: int) -> None:
        library = _load_bridgestan_library()
        self.handle: int = library.bs_rng_construct(seed, None)
        weakref.finalize(self, library.bs_rng_destruct, self.handle)


class BridgeStanModel:
    """The program `mir` with the JSON `data`, behind BridgeStan's C interface. It is not thread-safe.

    Arrays are passed by address, and hold doubles. Upstream: `stanli.bridgestan_model()`, which needs another package.
    """

    def __init__(self, mir: str, data: str) -> None:
        self._library, self._error = _load_bridgestan_library(), ctypes.c_char_p()
        self._error_address, self._log_density = ctypes.addressof(self._error), ctypes.c_double()
        # Upstream: stanli.bridgestan_data() (0.27) builds this manifest.
        manifest = json.loads(data) | {"__stanli": {"build_id": stanli.build_id(), "mir": mir, "name": "model"}}
        with _print_lock:  # discards stanli's notice that it interprets a part of the program
            self._library.bs_set_print_callback(_print_state.callback or _discard_output, None)
            try:
                self._handle = self._library.bs_model_construct(json.dumps(manifest).encode(), 1, self._error_address)
            finally:
                self._library.bs_set_print_callback(_print_state.callback, None)
        if not self._handle:
            raise RuntimeError(self._take_error())
        weakref.finalize(self, self._library.bs_model_destruct, self._handle)
        self.output_size: int = self._library.bs_param_num(self._handle, False, True)

    def write_outputs(self, point: int, outputs: int, generator: BridgeStanGenerator) -> str:
        """Write the parameters and generated quantities at `point` to `outputs`. Return Stan's error, or ""."""
        status = self._library.bs_param_constrain(
            self._handle, False, True, point, outputs, generator.handle, self._error_address
        )
        return self._take_error() if status else ""

    def write_gradient(self, point: int, gradient: int) -> str:
        """Write the gradient of the log density at `point` to `gradient`. Return Stan's error, or ""."""
        status = self._library.bs_log_density_gradient(
            self._handle, True, True, point, ctypes.byref(self._log_density), gradient, self._error_address
        )
        return self._take_error() if status else ""

    def _take_error(self) -> str:
        """Return the message of the last error, and free it."""
        message = (self._error.value or b"").decode(errors="replace")
        self._library.bs_free_error_msg(self._error)
        self._error.value = None
        return message or "unknown error"
