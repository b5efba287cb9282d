"""Lets any thread evaluate a stanli model.

Stan's derivatives need an autodiff stack for each thread, and stanli crashes the process on a thread that has none.
Such a thread runs its work inside a print callback, during which it has one. stanli prints under a lock, so these
threads run one at a time.
"""

import functools
from collections.abc import Callable
from concurrent.futures import Future

from frmstan.engines.stanli.private_api import PrintCallback, make_callback_trigger, thread_state


def ensure_autodiff_stack[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Decorate `function` so that the calling thread has an autodiff stack while it runs."""

    @functools.wraps(function)
    def call_with_stack(*args: P.args, **kwargs: P.kwargs) -> T:
        if getattr(thread_state, "has_autodiff_stack", False):
            return function(*args, **kwargs)
        result: Future[T] = Future()
        thread_state.pending_call = result, functools.partial(function, *args, **kwargs)
        _get_callback_trigger()()
        return result.result(timeout=0)

    return call_with_stack


def _run_pending_call(*_: object) -> None:
    """Run the calling thread's pending function, if any, and store its result or exception in its future."""
    if pending_call := getattr(thread_state, "pending_call", None):
        result, function = pending_call
        thread_state.pending_call, thread_state.has_autodiff_stack = None, True
        try:
            result.set_result(function())
        except BaseException as error:  # an exception cannot propagate through C
            result.set_exception(error)
        finally:
            thread_state.has_autodiff_stack = False


_print_callback = PrintCallback(_run_pending_call)  # global, because C code holds a pointer to it


@functools.cache
def _get_callback_trigger() -> Callable[[], None]:
    """Return the function that invokes `_run_pending_call` on the calling thread, with an autodiff stack."""
    return make_callback_trigger(_print_callback)
