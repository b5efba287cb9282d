"""Propagates exceptions from Python signal handlers through a native call."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

type SignalHandler = Callable[[int, FrameType | None], Any]


@contextmanager
def defer_signal_exceptions(reraise: bool = False) -> Iterator[list[BaseException]]:
    """Yield a list that collects the exceptions raised by signal handlers, and raise the first one on exit.

    During a native call, handlers run inside ctypes callbacks, which print and discard exceptions. The native code
    must poll the list and return once it is not empty. Handlers run only on the main thread, so on any other thread
    the list stays empty. With `reraise`, an exception also propagates at once, for Python code that may catch it.
    """
    exceptions: list[BaseException] = []
    try:
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for signal_number in signal.valid_signals():
                    if callable(handler := signal.getsignal(signal_number)):
                        stack.enter_context(_wrap_handler(signal_number, handler, exceptions, reraise))
            yield exceptions
    finally:
        if exceptions:
            raise exceptions[0] from exceptions[0].__cause__


@contextmanager
def _wrap_handler(
    signal_number: int, handler: SignalHandler, exceptions: list[BaseException], reraise: bool
) -> Iterator[None]:
    """Install a wrapper that calls `handler` and appends any exception that it raises to `exceptions`."""

    def call_handler(number: int, frame: FrameType | None) -> None:
        try:
            handler(number, frame)
        except BaseException as error:
            exceptions.append(error)
            if reraise:
                raise

    signal.signal(signal_number, call_handler)
    try:
        yield
    finally:
        if signal.getsignal(signal_number) is call_handler:  # a handler may have installed its successor
            signal.signal(signal_number, handler)
