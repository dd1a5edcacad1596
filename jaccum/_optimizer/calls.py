"""What `train_step` tells an `accumulate` about the loss of one call.

A wrapper may pass no keyword on, so this goes round it, while the step is traced.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jax import Array

from jaccum._base.types import Axes
from jaccum._core.rules import ReduceOp


class OfLoss(NamedTuple):
    """What is known of a loss.

    Attributes:
        is_read: Whether it was read, and not declared. Its gradient then counts even
            at a weight of 0.
        is_weighted: Whether its calls may not all be weighed alike.
        divisor: From a window's total weight, what its sum is divided by.
        obstacle: Why it is right only in a window of one call.
        axes: Those over which the step has already added up the replicas.
    """

    reduction: ReduceOp
    is_read: bool
    is_weighted: bool
    divisor: Callable[[Array], Array] | None = None
    obstacle: str | None = None
    axes: Axes = ()


_current: contextvars.ContextVar[OfLoss | None] = contextvars.ContextVar(
    "loss", default=None
)


@contextlib.contextmanager
def telling(loss: OfLoss | None) -> Iterator[OfLoss | None]:
    """Makes `loss` the current one, and gives the one before it."""
    before, token = _current.get(), _current.set(loss)
    try:
        yield before
    finally:
        _current.reset(token)
