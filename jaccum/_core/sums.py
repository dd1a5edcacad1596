"""The sums that an accumulator stores: a tree in which each leaf's type names its rule.

A leaf is an array, a `RowBuffer` or a `Largest`. Gradients here have been through
`align`: one array, sparse leaf or `None` for each leaf of the sum.
"""

from collections.abc import Callable
from typing import TypeAlias, TypeGuard, cast

import jax
import jax.numpy as jnp
from jax import Array

from jaccum._base.types import Axes, PyTree, Tree
from jaccum._core import row_rules, rules
from jaccum._core.rules import ReduceOp
from jaccum._rows import slices
from jaccum._rows.buffer import RowBuffer, is_buffer
from jaccum._rows.slices import IndexedSlices, Sparse

LeafSum: TypeAlias = Array | RowBuffer | rules.Largest
"""One leaf of a sum."""


def is_total(x: object) -> TypeGuard[RowBuffer | rules.Largest]:
    """Whether `x` is one leaf of a sum, though it is a tuple of arrays."""
    return is_buffer(x) or isinstance(x, rules.Largest)


def rule_of(
    total: LeafSum, reduction: ReduceOp = ReduceOp.SUM, per_row: bool = False
) -> rules.Sum | rules.KeepMax | row_rules.Buffered:
    if is_buffer(total):
        return row_rules.Buffered(reduction, per_row)
    if isinstance(total, rules.Largest):
        return rules.KeepMax()
    return rules.of_reduction(reduction)


def map_sums(fun: Callable[..., object], sums: Tree, *rest: object) -> Tree:
    return jax.tree.map(fun, sums, *rest, is_leaf=is_total)


def add(sums: Tree, grads: object, weight: Array) -> Tree:
    """Adds `weight * grads`. At weight 0 that is nothing, even for NaN."""

    def add_leaf(total: LeafSum, grad: "Array | Sparse | None") -> LeafSum:
        if grad is None:
            return total
        if isinstance(total, RowBuffer):
            return row_rules.Buffered().add(total, cast(Sparse, grad), weight)
        if isinstance(total, rules.Largest):
            return rules.KeepMax().add(total, slices.to_dense(grad), weight)
        if slices.is_slices(grad):
            return slices.add_rows(total, row_rules.weigh(grad, weight))
        return rules.Sum().add(total, slices.to_dense(grad), weight)

    return map_sums(add_leaf, sums, grads)


def over_replicas(sums: Tree, axes: Axes) -> Tree:
    """Joins the replicas' sums. Row buffers are gathered, never densified."""
    return map_sums(lambda x: rule_of(x).join(x, axes), sums) if axes else sums


def over_leading_axis(sums: Tree) -> Tree:
    """Joins sums that are stacked along axis 0."""
    return map_sums(lambda x: rule_of(x).pool(x), sums)


def finish(
    sums: object, weight: Array, reduction: ReduceOp, per_row: bool = False
) -> PyTree:
    """Turns sums into gradients: arrays, and `IndexedSlices` for row buffers."""
    return map_sums(lambda x: rule_of(x, reduction, per_row).finish(x, weight), sums)


def clear(sums: Tree, when: Array) -> Tree:
    return map_sums(lambda x: rule_of(x).clear(x, when), sums)


def nothing_like(grads: Tree) -> Tree:
    """Zeros, or all-padding slices, of the types in `grads`."""

    def nothing(x: Array | IndexedSlices) -> Array | IndexedSlices:
        if not isinstance(x, IndexedSlices):
            return jnp.zeros_like(x)
        padding = jnp.full_like(x.indices, x.dense_shape[0])
        return IndexedSlices(jnp.zeros_like(x.values), padding, x.dense_shape)

    return jax.tree.map(nothing, grads, is_leaf=slices.is_slices)
