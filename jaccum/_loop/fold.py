"""The one loop. Weights, gradients and `microbatch`'s results differ in its body."""

import functools
from collections.abc import Callable, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaccum._base import keys
from jaccum._call.call import Inputs
from jaccum._loop.backward import Backward
from jaccum._loop.plan import Plan, Shape
from jaccum._loop.views import View
from jaccum._tiles import skipping

_T = TypeVar("_T")
Step = Callable[[_T, Shape, Array], _T]
"""From the totals so far, and a microbatch's shape and number, to the new totals."""


def fold(plan: Plan, step: Step[_T], totals: _T) -> _T:
    """Runs `step` for each microbatch in turn. It is traced once for each shape."""

    def trip(shape: Shape, _: object, carry: tuple[Array, _T]) -> tuple[Array, _T]:
        number, totals = carry
        return number + shape.rows // plan.size, step(totals, shape, number)

    carry = jnp.zeros((), jnp.int32), totals
    with jax.named_scope("jaccum.microbatches"):
        for shape, count in plan.segments():
            if isinstance(count, int) and count == 1:
                carry = trip(shape, None, carry)
            else:
                carry = lax.fori_loop(0, count, functools.partial(trip, shape), carry)
    return carry[1]


def with_skipping(
    step: Step[_T], passes: Mapping[Shape, Backward], view: View
) -> Step[_T]:
    """`step`, whose loops over tiles leave out what no result needs."""
    return lambda totals, shape, number: skipping.run(
        passes[shape].tiles, view.lockstep_axes, lambda: step(totals, shape, number)
    )


def take(plan: Plan, inputs: Inputs, shape: Shape, number: Array) -> Inputs:
    """One microbatch's rows and keys. An unsplit batch keeps the keys that came in."""
    if plan.count == 1:
        return inputs
    whole = zip(inputs.rows, plan.row_axes, strict=True)
    rows = [plan.along(axis).take(x, number, shape.rows) for x, axis in whole]
    own = [keys.fold_in(key, number) for key in inputs.keys]
    return inputs._replace(rows=plan.cut("rows", rows, shape), keys=own)
