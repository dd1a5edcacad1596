"""Other forms of some operations in which rows meet, which hold less of the batch."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaccum._base import arrays, mapped
from jaccum._base.types import Axes
from jaccum._jaxpr import jaxprs
from jaccum._partition.graph import Node, Rows

EXTREMES: dict[str, Callable[..., Array]] = {
    "reduce_max": lax.reduce_max,
    "reduce_min": lax.reduce_min,
    "reduce_and": lax.reduce_and,
    "reduce_or": lax.reduce_or,
}


def in_parts(node: Node, are_replicas: bool) -> Callable[[Array], Array] | None:
    """`node` as a function of its one operand, whose first part is row by row."""
    rows = node.inputs[0].fact.rows if len(node.inputs) == 1 else None
    if rows and node.name in EXTREMES:
        others = tuple(a for a in node.eqn.params["axes"] if a != rows.axis)
        return functools.partial(in_steps, node, others) if others else None
    if rows and node.name == "slice" and not are_replicas:
        strides, (x,), (out,) = node.eqn.params["strides"], node.inputs, node.outputs
        is_few = 4 * out.shape[rows.axis] <= x.shape[rows.axis] and out.nbytes
        is_plain = out.is_inexact and not (strides or arrays.explicit_sharding(x.aval))
        return (
            functools.partial(_slice_as_sum, node, rows)
            if is_few and is_plain
            else None
        )
    return None


def _slice_as_sum(node: Node, rows: Rows, x: Array) -> Array:
    """Each microbatch adds those of the rows that it holds."""
    params, (out,) = node.eqn.params, node.outputs
    starts, limits = list(params["start_indices"]), list(params["limit_indices"])
    first, count = starts[rows.axis], out.shape[rows.axis]
    starts[rows.axis], limits[rows.axis] = 0, x.shape[rows.axis]
    x = jnp.moveaxis(lax.slice(x, starts, limits), rows.axis, 0)
    at = jnp.arange(len(x)) - first
    total = jnp.zeros((count, *x.shape[1:]), x.dtype)
    total = total.at[jnp.where(at < 0, count, at)].add(x, mode="drop")
    return jnp.moveaxis(total, 0, rows.axis)


def in_steps(node: Node, first: tuple[int, ...], x: Array) -> Array:
    """An extreme that reduces the `first` axes first, so that `x` need not be whole.

    Of several, the last has a step of its own, which can run in a tile of logits.
    """
    reduce, axes = EXTREMES[node.name], node.eqn.params["axes"]
    steps = [first[-1:], first[:-1], tuple(a for a in axes if a not in first)]
    ties, done = None, []
    for step in filter(None, steps):
        own = tuple(a - sum(b < a for b in done) for a in step)
        best = reduce(x, own) if ties is None else _extreme(reduce, own, x, ties)
        if jnp.issubdtype(x.dtype, jnp.floating):
            is_best = x == jnp.expand_dims(best, own)
            ties = jnp.where(is_best, jnp.float32(1) if ties is None else ties, 0).sum(
                own
            )
        x, done = best, [*done, *step]
    return x


def is_extreme(node: Node) -> bool:
    """Whether it is a maximum, minimum, `any` or `all` over the rows alone."""
    if node.name == "custom_jvp_call":
        return jaxprs.calls_function_in(node.eqn, __file__)
    return node.name in EXTREMES and len(node.eqn.params["axes"]) == 1


def over_replicas(node: Node, args: list[Array], axes: Axes, own_share: bool) -> Array:
    """An extreme over all replicas' rows.

    With `own_share` all replicas have its whole cotangent, and each takes its share.
    """
    last = node.bodies[0].nodes[0] if node.bodies else node
    reduce, (axis,) = EXTREMES[last.name], last.eqn.params["axes"]

    def gather(x: Array) -> Array:
        x = jnp.moveaxis(x, axis, 0)
        if not (own_share and axes):
            return mapped.concatenate(x, axes)
        every = mapped.concatenate(lax.stop_gradient(x), axes)
        every = mapped.vary(every, mapped.varying(x))
        return lax.dynamic_update_slice_in_dim(
            every, x, lax.axis_index(axes) * len(x), 0
        )

    if node.bodies:
        return _extreme(reduce, (0,), *map(gather, args))
    return reduce(gather(args[0]), (0,))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _extreme(
    reduce: Callable[..., Array], axes: Sequence[int], each: Array, ties: Array
) -> Array:
    return reduce(each, axes)


@_extreme.defjvp
def _extreme_jvp(
    reduce: Callable[..., Array],
    axes: Sequence[int],
    primals: tuple[Array, Array],
    tangents: tuple[Array, Array],
) -> tuple[Array, Array]:
    """JAX shares a maximum's derivative among all entries that tie, not among rows."""
    each, ties = primals
    best = reduce(each, axes)
    counts = jnp.where(each == jnp.expand_dims(best, axes), ties, 0)
    shares = counts / counts.sum(axes, keepdims=True)
    return best, (shares.astype(each.dtype) * tangents[0]).sum(axes, dtype=each.dtype)
