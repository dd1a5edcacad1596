"""A `fun` that is a Flax NNX module, or a method of one."""

import functools
import inspect

from jaccum._base.types import Fun, PyTree

_KEYWORD = "the module"


def as_argument(fun: Fun) -> tuple[Fun, dict[str, PyTree]]:
    """`fun`, and the keywords to call it with, which hold its module.

    Training changes a module in place, so a compiled call would keep old weights.
    """
    module = fun.__self__ if inspect.ismethod(fun) else fun
    if not any(
        x.__module__.startswith("flax.nnx") for x in inspect.getmro(type(module))
    ):
        return fun, {}
    method = fun.__func__ if inspect.ismethod(fun) else type(module).__call__

    @functools.wraps(fun, updated=())
    def with_module(*args: PyTree, **kwargs: PyTree) -> PyTree:
        return method(kwargs.pop(_KEYWORD), *args, **kwargs)

    return with_module, {_KEYWORD: module}
