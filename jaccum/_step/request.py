"""What one call of a step is asked to do."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, TypeVar

from jaccum._base.types import PyTree
from jaccum._call.settings import Settings

Params = TypeVar("Params")


@dataclasses.dataclass(frozen=True)
class Request(Generic[Params]):
    """The loss and its arguments, and the keywords for the optimizer.

    Attributes:
        args: `fun`'s positional arguments after the parameters.
        tx_kwargs: The caller's keywords for `tx.update`, with a window's `flush`.
        revise: From `params` and the call's value, the parameters to update. NNX
            layers may overwrite their own.
    """

    settings: Settings
    params: Params
    args: Sequence[object]
    kwargs: dict[str, object]
    tx_kwargs: Mapping[str, PyTree]
    revise: Callable[[Params, PyTree], Params] = lambda params, _: params
