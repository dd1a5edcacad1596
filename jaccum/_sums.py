"""The accumulator's arithmetic. Nothing outside this file adds, divides or resets.

A sum is a tree whose leaves are arrays or row buffers. Gradients here have been through
`_gradients.align`: one array, sparse leaf or `None` for each leaf of the sum.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaccum import _replicas
from jaccum._arrays import at_least_float32, promote, shard_like
from jaccum._reduction import ReduceOp
from jaccum._sparse import buffer, rows, slices
from jaccum._sparse.buffer import is_buffer
from jaccum._sparse.slices import IndexedSlices


def map_sums(fun: Callable[..., Any], sums: Any, *rest: Any) -> Any:
    return jax.tree.map(fun, sums, *rest, is_leaf=is_buffer)


def weigh_rows(grad: Any, weight: Array, dtype: Any) -> IndexedSlices:
    """Gives `weight * grad` as canonical rows: all padding if the weight is 0."""
    kept = slices.keep_rows(slices.canonical(grad), weight > 0)
    wide = at_least_float32(dtype)
    values = kept.values.astype(wide) * weight.astype(wide)
    return IndexedSlices(values, kept.indices, kept.dense_shape)


def add(sums: Any, grads: Any, weight: Array) -> Any:
    """Adds `weight * grads`. At weight 0 that is nothing, even for NaN."""

    def add_leaf(total: Any, grad: Any) -> Any:
        if grad is None:
            return total
        if is_buffer(total):
            merged = rows.merge(weigh_rows(grad, weight, total.dtype))
            return buffer.add(total, merged, weight)
        if slices.is_slices(grad):
            return slices.add_rows(total, weigh_rows(grad, weight, total.dtype))
        wide = at_least_float32(total.dtype)
        grad = shard_like(jnp.astype(slices.to_dense(grad), wide), total)
        term = weight.astype(wide) * jnp.where(weight > 0, grad, 0)
        return (total.astype(wide) + term).astype(total.dtype)

    return map_sums(add_leaf, sums, grads)


def divide(total: Array, weight: Array) -> Array:
    """Divides a sum by its weight. One of weight 0 is zero, and stays so."""
    wide = promote(at_least_float32(total.dtype), weight.dtype)
    divisor = slices.along_rows(jnp.where(weight == 0, 1, weight), total)
    return (total.astype(wide) / divisor.astype(wide)).astype(total.dtype)


def divide_dense(sums: Any, weight: Array, reduction: ReduceOp) -> Any:
    """Finishes the dense leaves, and leaves row buffers for `result`."""
    return map_sums(lambda x: x if is_buffer(x) else result(x, weight, reduction), sums)


def result(
    total: Any, weight: Array, reduction: ReduceOp, per_row: bool = False
) -> Any:
    """Turns a finished leaf into a gradient: an array, or `IndexedSlices`."""
    if not is_buffer(total):
        return divide(total, weight) if reduction is ReduceOp.MEAN else total
    values = result(total.values, total.weights if per_row else weight, reduction)
    return IndexedSlices(values, total.indices, total.shape)


def over_replicas(sums: Any, axes: _replicas.Axes) -> Any:
    """Adds up the replicas' sums. Row buffers are gathered, never densified."""

    def reduce_leaf(total: Any) -> Any:
        if not is_buffer(total):
            return _replicas.psum(total, axes)
        return buffer.compact(_replicas.concatenate(total, axes), total.indices.size)

    return map_sums(reduce_leaf, sums) if axes else sums


def over_leading_axis(sums: Any) -> Any:
    """Adds up sums that are stacked along axis 0."""

    def reduce_leaf(total: Any) -> Any:
        if not is_buffer(total):
            return jax.tree.map(lambda x: x.sum(0, dtype=x.dtype), total)
        arrays = [jax.tree.leaves(field)[0] for field in total]  # NNX wraps them.
        joined = type(total)(*(x.reshape(-1, *x.shape[2:]) for x in arrays))
        merged = buffer.compact(joined, arrays[1].shape[1])
        return jax.tree.unflatten(jax.tree.structure(total), merged)

    return map_sums(reduce_leaf, sums)


def clear(sums: Any, when: Any) -> Any:
    """Empties sums. It selects, because multiplying by zero would keep a NaN."""

    def fill(tree: Any, value: int) -> Any:
        return jax.tree.map(
            lambda x: jnp.where(slices.along_rows(when, x), x.dtype.type(value), x),
            tree,
        )

    def clear_leaf(total: Any) -> Any:
        if not is_buffer(total):
            return fill(total, 0)
        return type(total)(*map(fill, total, (0, total.num_rows, 0)))

    return map_sums(clear_leaf, sums)


def nothing_like(grads: Any) -> Any:
    """Zeros, or all-padding slices, of the types in `grads`."""

    def nothing(x: Any) -> Any:
        if not slices.is_slices(x):
            return jnp.zeros_like(x)
        padding = jnp.full_like(x.indices, x.dense_shape[0])
        return IndexedSlices(jnp.zeros_like(x.values), padding, x.dense_shape)

    return jax.tree.map(nothing, grads, is_leaf=slices.is_slices)
