"""Ctrl-C while Numba has control."""

import gc
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from threading import Thread
from typing import TypeVar

T = TypeVar("T")


def compiling(first_call: Callable[[], T]) -> T:
    """Make a call that compiles or loads code, on a thread that Ctrl-C leaves behind.

    In this thread LLVM would hold the interrupt for seconds, then lose it in a callback and crash.
    """
    result: Future[T] = Future()

    def work() -> None:
        enabled = gc.isenabled()
        gc.disable()  # it would take a tenth of the time
        try:
            result.set_result(first_call())
        except Exception as error:
            result.set_exception(error)
        finally:
            if enabled:
                gc.enable()

    Thread(target=work, daemon=True).start()
    return result.result()


@contextmanager
def interruptible() -> Iterator[None]:
    """Ctrl-C is heard while Numba builds a result, and it wraps that in errors of its own."""
    try:
        yield
    except SystemError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise cause from None
