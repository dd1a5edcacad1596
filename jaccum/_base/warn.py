"""Warnings that come once, and point at the caller's line."""

import contextlib
import contextvars
import functools
import inspect
import os
import sys
import warnings
from collections.abc import Iterator

_LIBRARIES = ("jaccum", "jax", "jaxlib", "optax", "flax", "equinox", "chex")
_PLUMBING = (contextlib.__file__, functools.__file__)
_given: contextvars.ContextVar[set[str] | None] = contextvars.ContextVar(
    "warnings", default=None
)


def is_library(filename: str) -> bool:
    """Whether a file is jaccum's, JAX's or a framework's, and so not the caller's."""
    files = (getattr(sys.modules.get(name), "__file__", None) for name in _LIBRARIES)
    folders = tuple(os.path.dirname(file) + os.sep for file in files if file)
    return filename.startswith(folders) or filename in _PLUMBING


@contextlib.contextmanager
def once() -> Iterator[None]:
    """Gives each warning once, however often the code inside traces a function."""
    given = _given.get()
    token = _given.set(set() if given is None else given)
    try:
        yield
    finally:
        _given.reset(token)


def warn(message: str) -> None:
    if (given := _given.get()) is not None:
        if message in given:
            return
        given.add(message)
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back and is_library(frame.f_code.co_filename):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
