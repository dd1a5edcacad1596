"""A maximum, minimum, `any` or `all`, within each row and then over the rows."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaccum._partition.graph import Node

REDUCE: dict[str, Callable[..., Array]] = {
    "reduce_max": lax.reduce_max,
    "reduce_min": lax.reduce_min,
    "reduce_and": lax.reduce_and,
    "reduce_or": lax.reduce_or,
}


def in_two_steps(node: Node, others: tuple[int, ...], x: Array) -> Array:
    """A reduction over the `others` axes first, so that `x` stays in its microbatch."""
    reduce, axes = REDUCE[node.name], node.eqn.params["axes"]
    (axis,) = (a - sum(b < a for b in others) for a in axes if a not in others)
    each = reduce(x, others)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return reduce(each, (axis,))
    ties = jnp.sum(x == jnp.expand_dims(each, others), others, dtype=jnp.float32)
    return _extreme(reduce, axis, each, ties)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _extreme(
    reduce: Callable[..., Array], axis: int, each: Array, ties: Array
) -> Array:
    return reduce(each, (axis,))


@_extreme.defjvp
def _extreme_jvp(
    reduce: Callable[..., Array],
    axis: int,
    primals: tuple[Array, Array],
    tangents: tuple[Array, Array],
) -> tuple[Array, Array]:
    """JAX shares a maximum's derivative among all entries that tie, not among rows."""
    each, ties = primals
    best = reduce(each, (axis,))
    counts = jnp.where(each == jnp.expand_dims(best, axis), ties, 0)
    shares = counts / counts.sum(axis, keepdims=True)
    return best, (shares.astype(each.dtype) * tangents[0]).sum(axis, dtype=each.dtype)
