"""Delays Ctrl-C between donating arrays and storing their successors.

The call stays on the caller's thread, whose mesh and other settings of JAX it needs.
"""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

import jax
from jax.core import Tracer


@contextlib.contextmanager
def deferred_once_donated(tree: object) -> Iterator[None]:
    """Delays Ctrl-C to the end of the block, if an array of `tree` has been deleted.

    Until then it acts at once, so that it still stops a long compilation.
    """
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() != threading.main_thread():
        yield
        return
    deferred: list[FrameType | None] = []

    def on_interrupt(number: int, frame: FrameType | None) -> None:
        if any(map(_is_deleted, jax.tree.leaves(tree))):
            deferred.append(frame)
        else:
            signal.signal(signal.SIGINT, handler)  # The block may not have begun yet.
            handler(number, frame)

    try:
        signal.signal(signal.SIGINT, on_interrupt)
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is on_interrupt:
            signal.signal(signal.SIGINT, handler)
        if deferred:
            handler(signal.SIGINT, deferred.pop())


def _is_deleted(x: object) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, Tracer) and x.is_deleted()
