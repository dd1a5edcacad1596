"""A sum of sparse gradients in a fixed number of rows."""

import functools
from collections.abc import Callable
from typing import ClassVar, NamedTuple, TypeGuard

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaccum._base.arrays import nan_if
from jaccum._rows.slices import IndexedSlices
from jaccum._rows.tables import assign_slots, sum_slots


class _Fields(NamedTuple):
    values: Array
    indices: Array
    weights: Array


class RowBuffer(_Fields):
    """The summed rows, their sorted and padded indices, and each row's own weight.

    The table's number of rows has to be static, and checkpoint libraries rebuild a
    named tuple from its class and its arrays alone. So each number of rows has a
    subclass, which carries it.
    """

    __slots__ = ()
    num_rows: ClassVar[int]

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.num_rows, *self.values.shape[1:])

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def __reduce__(self) -> tuple[Callable[..., "RowBuffer"], tuple[int | Array, ...]]:
        return build, (self.num_rows, *self)


@functools.cache
def _buffer_class(num_rows: int) -> type[RowBuffer]:
    return type("RowBuffer", (RowBuffer,), {"__slots__": (), "num_rows": num_rows})


def build(num_rows: int, *fields: Array) -> RowBuffer:
    return _buffer_class(num_rows)(*fields)


def is_buffer(x: object) -> TypeGuard[RowBuffer]:
    return isinstance(x, RowBuffer)


def empty(
    shape: tuple[int, ...], max_rows: int, dtype: DTypeLike, weight_dtype: DTypeLike
) -> RowBuffer:
    return build(
        shape[0],
        jnp.zeros((max_rows, *shape[1:]), dtype),
        jnp.full(max_rows, shape[0], jnp.int32),
        jnp.zeros(max_rows, weight_dtype),
    )


def compact(rows: RowBuffer, max_rows: int) -> RowBuffer:
    """Merges unsorted rows with duplicates into a buffer of `max_rows`."""
    indices, slots = assign_slots(rows.indices, max_rows, rows.num_rows)
    values = sum_slots(rows.values, slots, max_rows)
    # An overflow needs no flag. The buffer stays full, so any new row overflows it
    # again, and without a new row the NaNs stay where they are.
    values = nan_if(jnp.any(slots >= max_rows), values)
    return type(rows)(values, indices, sum_slots(rows.weights, slots, max_rows))


def add(buffer: RowBuffer, rows: IndexedSlices, weight: Array) -> RowBuffer:
    """Adds one gradient, which is canonical, weighted and free of duplicates."""
    joined = type(buffer)(
        jnp.concatenate([buffer.values, rows.values.astype(buffer.dtype)]),
        jnp.concatenate([buffer.indices, rows.indices]),
        jnp.concatenate([buffer.weights, jnp.broadcast_to(weight, rows.indices.shape)]),
    )
    return compact(joined, buffer.indices.size)
