"""The one loop. `value_and_grad`, `microbatch` and `train_step` differ in its body."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaccum._base.types import ArrayTree, PyTree
from jaccum._microbatch import keys
from jaccum._microbatch.call import Inputs
from jaccum._microbatch.model import Model


class Microbatch(NamedTuple):
    """One trip of the loop, which has `size` rows from each shard."""

    size: int
    number: Array
    inputs: Inputs


Step = Callable[[ArrayTree, Microbatch], tuple[ArrayTree, list[Array]]]


def fold(
    model: Model,
    inputs: Inputs,
    step: Step,
    totals: ArrayTree,
    *,
    skipped: Array | None = None,
    source: Callable[[Array], Array] = lambda index: index,
) -> tuple[ArrayTree, list[Array]]:
    """Runs `totals, state = step(totals, microbatch)` for each microbatch in turn.

    Args:
        model: Says how the batch is split.
        inputs: One replica's, with their casts.
        step: The body. It is traced once for each size.
        totals: What to start from.
        skipped: For each microbatch, whether to leave it out.
        source: For a microbatch's number, that of the one whose rows and keys it gets.

    Returns:
        The last totals and state.
    """
    split = model.split

    def take(size: int, index: Array, state: list[Array]) -> Microbatch:
        if split.count == 1:  # An unsplit batch also keeps its keys.
            return Microbatch(size, index, inputs._replace(state=state))
        whole = zip(inputs.rows, model.call.row_axes, strict=True)
        rows = [split.along(axis).take(x, source(index), size) for x, axis in whole]
        own = [keys.fold_in(key, source(index)) for key in inputs.keys]
        return Microbatch(
            size, index, inputs._replace(rows=rows, keys=own, state=state)
        )

    def trip(size: int, position: tuple[Array, ArrayTree], _: None = None) -> PyTree:
        index, carry = position

        def advance(carry: ArrayTree) -> ArrayTree:
            totals, state = step(carry[0], take(size, index, carry[1]))
            return totals, model.cast_state(state)

        if skipped is None:
            return (index + 1, advance(carry)), None
        # With the branches the other way round, a GPU copies the totals.
        return (index + 1, lax.cond(skipped[index], lambda x: x, advance, carry)), None

    position = jnp.zeros((), jnp.int32), (totals, inputs.state)
    with jax.named_scope("jaccum.microbatches"):
        if split.num_full == 1:
            position, _ = trip(split.size, position)
        else:
            body = functools.partial(trip, split.size)
            position, _ = lax.scan(body, position, length=split.num_full)
        if split.rest:
            position, _ = trip(split.rest, position)
    return position[1]
