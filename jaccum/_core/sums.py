"""The sums that an accumulator stores: a tree in which each leaf's type names its rule.

A leaf is an array, a `RowBuffer` or a `Largest`. Gradients here have been through
`align`: one array, sparse leaf or `None` for each leaf of the sum.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaccum._base.types import ArrayTree, Axes, Fun, Leaf, PyTree, Total
from jaccum._core import row_rules, rules
from jaccum._core.rules import ReduceOp
from jaccum._rows import slices
from jaccum._rows.buffer import is_buffer
from jaccum._rows.slices import IndexedSlices


def is_total(x: Leaf) -> bool:
    """Whether `x` is one leaf of a sum, though it is a tuple of arrays."""
    return is_buffer(x) or isinstance(x, rules.Largest)


def rule_of(
    total: Total, reduction: ReduceOp = ReduceOp.SUM, per_row: bool = False
) -> rules.Sum | rules.KeepMax | row_rules.Buffered:
    if is_buffer(total):
        return row_rules.Buffered(reduction, per_row)
    if isinstance(total, rules.Largest):
        return rules.KeepMax()
    return rules.of_reduction(reduction)


def map_sums(fun: Fun, sums: ArrayTree, *rest: PyTree) -> PyTree:
    return jax.tree.map(fun, sums, *rest, is_leaf=is_total)


def add(sums: ArrayTree, grads: ArrayTree, weight: Array) -> ArrayTree:
    """Adds `weight * grads`. At weight 0 that is nothing, even for NaN."""

    def add_leaf(total: Total, grad: Leaf) -> Total:
        if grad is None:
            return total
        if slices.is_slices(grad) and not is_total(total):
            return slices.add_rows(total, row_rules.weigh(grad, weight))
        grad = grad if is_buffer(total) else slices.to_dense(grad)
        return rule_of(total).add(total, grad, weight)

    return map_sums(add_leaf, sums, grads)


def over_replicas(sums: ArrayTree, axes: Axes) -> ArrayTree:
    """Joins the replicas' sums. Row buffers are gathered, never densified."""
    return map_sums(lambda x: rule_of(x).join(x, axes), sums) if axes else sums


def over_leading_axis(sums: ArrayTree) -> ArrayTree:
    """Joins sums that are stacked along axis 0."""
    return map_sums(lambda x: rule_of(x).pool(x), sums)


def finish(
    sums: ArrayTree, weight: Array, reduction: ReduceOp, per_row: bool = False
) -> ArrayTree:
    """Turns sums into gradients: arrays, and `IndexedSlices` for row buffers."""
    return map_sums(lambda x: rule_of(x, reduction, per_row).finish(x, weight), sums)


def clear(sums: ArrayTree, when: Array) -> ArrayTree:
    return map_sums(lambda x: rule_of(x).clear(x, when), sums)


def nothing_like(grads: ArrayTree) -> ArrayTree:
    """Zeros, or all-padding slices, of the types in `grads`."""

    def nothing(x: Leaf) -> Leaf:
        if not slices.is_slices(x):
            return jnp.zeros_like(x)
        padding = jnp.full_like(x.indices, x.dense_shape[0])
        return IndexedSlices(jnp.zeros_like(x.values), padding, x.dense_shape)

    return jax.tree.map(nothing, grads, is_leaf=slices.is_slices)
