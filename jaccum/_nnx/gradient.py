"""`value_and_grad` of a function of NNX objects."""

import functools
from collections.abc import Callable, Sequence

from flax import nnx

from jaccum._base import jit
from jaccum._base.types import PyTree
from jaccum._call.call import Call
from jaccum._call.settings import Settings
from jaccum._lower import check as checking
from jaccum._lower import lower
from jaccum._nnx import objects
from jaccum._nnx.objects import Arguments, Variables
from jaccum._nnx.pure import Pure
from jaccum._nnx.rules import Rules


def value_and_grad(
    settings: Settings, rules: Rules, wrt: nnx.filterlib.Filter
) -> Callable[..., tuple[PyTree, nnx.State]]:
    def microbatched(
        params: nnx.State, arguments: Arguments
    ) -> tuple[object, nnx.State, Variables]:
        pure = Pure(settings, rules, params, arguments)
        value, grads = pure.run(lambda *given: lower.value_and_grad(Call(*given)))
        value, changes = pure.finish(value)
        return value, grads, changes

    compiled = jit.Jitted(microbatched)

    @functools.wraps(settings.fun, updated=())
    def wrapped(*args: object, **kwargs: object) -> tuple[object, nnx.State]:
        found, params, arguments = objects.take_apart(settings, wrt, args, kwargs)
        value, grads, changes = compiled(params, arguments)
        nnx.update(found, nnx.from_flat_state(changes))
        return value, grads

    return wrapped


def check(
    settings: Settings,
    rules: Rules,
    wrt: nnx.filterlib.Filter,
    args: Sequence[object],
    tolerance: float | None,
) -> float:
    _, params, arguments = objects.take_apart(settings, wrt, args, {})
    pure = Pure(settings, rules, params, arguments)
    return pure.run(lambda *given: checking.compare(tolerance, *given))
