"""A `fun` that is a Flax NNX module, or a method of one."""

import functools
import inspect
import sys

from jaccum._base.types import Fun, PyTree

_KEYWORD = "the module"


def as_argument(fun: Fun) -> tuple[Fun, dict[str, PyTree]]:
    """`fun`, and the keywords to call it with, which hold its module.

    Training changes a module in place, so a compiled call would keep old weights.
    """
    module = fun.__self__ if inspect.ismethod(fun) else fun
    nnx = sys.modules.get("flax.nnx")  # Whoever has such a model has imported it.
    if not (nnx and isinstance(module, nnx.Module)):
        return fun, {}
    method = fun.__func__ if inspect.ismethod(fun) else type(module).__call__

    @functools.wraps(fun, updated=())
    def with_module(*args: PyTree, **kwargs: PyTree) -> PyTree:
        return method(kwargs.pop(_KEYWORD), *args, **kwargs)

    return with_module, {_KEYWORD: module}
