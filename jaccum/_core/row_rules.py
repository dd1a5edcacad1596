"""The rules for gradients that are rows of a table."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaccum._base import arrays, mapped
from jaccum._base.types import Axes, Tree
from jaccum._core import rules
from jaccum._rows import buffer, merging, slices
from jaccum._rows.buffer import RowBuffer
from jaccum._rows.slices import IndexedSlices, Sparse


def weigh(grad: Sparse, weight: Array | None) -> IndexedSlices:
    """`weight * grad` as canonical rows. At weight 0 they stay, with zero values."""
    rows = slices.canonical(grad)
    if weight is None:
        return rows
    return rows.with_values(rules.weigh(rows.values, weight))


@dataclasses.dataclass(frozen=True)
class Buffered(rules.Rule[IndexedSlices, RowBuffer]):
    """A sum in a fixed number of distinct rows, from one call to the next."""

    reduction: rules.ReduceOp = rules.ReduceOp.SUM
    per_row: bool = False

    def add(
        self,
        total: RowBuffer,
        x: Sparse,
        weight: Array | None,
        index: Array | None = None,
    ) -> RowBuffer:
        weight = jnp.ones((), total.weights.dtype) if weight is None else weight
        rows = slices.keep_rows(weigh(x, weight), weight > 0)
        return buffer.add(total, merging.merge(rows), weight)

    def join(self, total: RowBuffer, axes: Axes) -> RowBuffer:
        return buffer.compact(mapped.concatenate(total, axes), total.indices.size)

    def finish(self, total: RowBuffer, weight: Array) -> IndexedSlices:
        values = rules.of_reduction(self.reduction).finish(
            total.values, total.weights if self.per_row else weight
        )
        return IndexedSlices(values, total.indices, total.shape)

    def pool(self, totals: RowBuffer) -> RowBuffer:
        fields = [jax.tree.leaves(field)[0] for field in totals]  # NNX wraps them.
        fields = [arrays.replicate(x) for x in fields]
        joined = type(totals)(*(x.reshape(-1, *x.shape[2:]) for x in fields))
        merged = buffer.compact(joined, fields[1].shape[1])
        return jax.tree.unflatten(jax.tree.structure(totals), merged)

    def clear(self, total: RowBuffer, when: Array) -> RowBuffer:
        empty = zip(total, (0, total.num_rows, 0), strict=True)
        return type(total)(*(rules.fill(field, when, value) for field, value in empty))


@dataclasses.dataclass(frozen=True)
class Listed(rules.Rule[IndexedSlices, IndexedSlices]):
    """All of a batch's `count` look-ups in a list, `stride` for each microbatch.

    They are merged once. Merging each microbatch's into a buffer would cost the square
    of the number of microbatches.
    """

    count: int
    stride: int
    dtype: np.dtype

    def start(self, like: IndexedSlices) -> IndexedSlices:
        shape = like.dense_shape
        values = jnp.zeros((self.count, *shape[1:]), self.dtype)
        rows = IndexedSlices(values, jnp.full(self.count, shape[0], jnp.int32), shape)
        return mapped.vary(rows, mapped.varying(like))

    def add(
        self, total: IndexedSlices, x: IndexedSlices, weight: Array | None, index: Array
    ) -> IndexedSlices:
        def write(whole: Array, part: Array) -> Array:
            part, start = part.astype(whole.dtype), index * self.stride
            return lax.dynamic_update_slice_in_dim(whole, part, start, 0)

        return jax.tree.map(write, total, weigh(x, weight))

    def join(self, total: IndexedSlices, axes: Axes) -> IndexedSlices:
        return mapped.concatenate(total, axes)

    def finish(self, total: IndexedSlices, weight: Array) -> IndexedSlices:
        return merging.merge(total)


class Table(NamedTuple):
    values: Array
    touched: Array


@dataclasses.dataclass(frozen=True)
class Tabled(rules.Rule[IndexedSlices, Table]):
    """A sum of a table's size, for a batch with more look-ups than it has rows."""

    dtype: np.dtype

    def start(self, like: IndexedSlices) -> Table:
        shape = like.dense_shape
        table = Table(jnp.zeros(shape, self.dtype), jnp.zeros(shape[0], jnp.int32))
        return mapped.vary(table, mapped.varying(like))

    def add(
        self, total: Table, x: IndexedSlices, weight: Array | None, index: Array
    ) -> Table:
        rows = weigh(x, weight)
        wide = arrays.at_least_float32(self.dtype)
        rows = merging.merge(rows.with_values(rows.values.astype(wide)))
        touched = total.touched.at[rows.indices].set(1, mode="drop")
        return Table(slices.add_rows(total.values, rows), touched)

    def join(self, total: Table, axes: Axes) -> Table:
        return mapped.psum(total, axes)

    def finish(self, total: Table, weight: Array) -> IndexedSlices:
        size = len(total.touched)
        (indices,) = jnp.nonzero(total.touched, size=size, fill_value=size)
        values = total.values.at[indices].get(mode="fill", fill_value=0)
        return IndexedSlices(values, indices.astype(jnp.int32), total.values.shape)


def _map_floats(fun: Callable[[Array], Array], total: Tree) -> Tree:
    def visit(x: Array) -> Array:
        return fun(x).astype(x.dtype) if jnp.issubdtype(x.dtype, jnp.inexact) else x

    return jax.tree.map(visit, total)


def scale(total: Tree, factor: Array) -> Tree:
    """Multiplies a dense or sparse sum, and leaves its indices alone."""
    return _map_floats(lambda x: rules.weigh(x, factor), total)


def divide(total: Tree, weight: Array) -> Tree:
    """Divides a dense or sparse sum, and leaves its indices alone."""
    return _map_floats(lambda x: rules.divide(x, weight), total)
