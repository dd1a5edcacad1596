"""Runs the main thread's calls on a helper thread, where no signal can stop them.

Python runs signal handlers, and so raises `KeyboardInterrupt`, on the main thread
alone, between any two instructions. No `try` can protect a donated buffer from that: it
is gone before its successor has been stored. So the main thread only queues a call and
waits. It holds no lock meanwhile, which leaves a signal handler free to make calls.
"""

import _thread
import functools
import os
import queue
import sys
import threading
from collections.abc import Callable
from typing import Generic, ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")


class _Call(Generic[_T]):
    """A call that one thread runs and another waits for."""

    def __init__(self, fun: Callable[[], _T]) -> None:
        self._fun = fun
        self._results: list[_T] = []
        self._errors: list[BaseException] = []
        # `Event` and `Future` are written in Python, and an interrupt can jam them.
        self._running = threading.Lock()
        self._running.acquire()

    def run(self) -> None:
        try:
            self._results.append(self._fun())
        except BaseException as error:
            self._errors.append(error)
        del self._fun  # Its arguments may be large.
        self._running.release()

    def result(self) -> _T:
        self._running.acquire()
        if self._errors:
            raise self._errors.pop()
        return self._results.pop()


@functools.cache
def _calls(pid: int) -> queue.SimpleQueue[_Call]:
    """Starts a process's helper thread, which runs calls in the order they came."""
    calls: queue.SimpleQueue[_Call] = queue.SimpleQueue()

    def serve() -> None:
        while True:
            calls.get().run()

    threading.Thread(target=serve, name="jaccum", daemon=True).start()
    return calls


def _is_exposed() -> bool:
    on_main = threading.get_ident() == threading.main_thread().ident
    return on_main and not sys.is_finalizing()  # By then the helper has stopped.


def start() -> None:
    """Starts the helper now, so that no signal handler has to."""
    _calls(os.getpid())


def prepare(fun: Callable[[], object]) -> Callable[[], None]:
    """Returns a function that queues `fun` in one instruction, and does not wait."""
    return functools.partial(_calls(os.getpid()).put, _Call(fun))


def drain() -> None:
    """Waits for the calls that were queued so far."""
    if not sys.is_finalizing():
        call = _Call(lambda: None)
        _calls(os.getpid()).put(call)
        call.result()


def shielded(fun: Callable[_P, _T]) -> Callable[_P, _T]:
    """Makes `fun` run to its end or not at all, whenever its caller is interrupted."""

    @functools.wraps(fun)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        if not _is_exposed():
            return fun(*args, **kwargs)
        call = _Call(functools.partial(fun, *args, **kwargs))
        try:
            _calls(os.getpid()).put(call)
            return call.result()
        except BaseException:
            drain()  # The caller may go on to change the arguments, or to exit.
            raise

    return wrapper


def wait(event: threading.Event, timeout: float | None) -> None:
    """Waits for `event`, which stays usable if the wait is interrupted."""
    if not _is_exposed():
        event.wait(timeout)
    elif not event.is_set():
        call = _Call(lambda: event.wait(timeout))
        _thread.start_new_thread(call.run, ())  # `Thread.start` waits for an `Event`.
        call.result()
