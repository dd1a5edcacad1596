"""Merging, reading and writing rows, which are given as indices and values."""

import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaccum._base.arrays import at_least_float32, explicit_sharding, promote
from jaccum._rows import scatter


def assign_slots(indices: Array, size: int, num_rows: int) -> tuple[Array, Array]:
    """Numbers the distinct rows among canonical `indices`.

    Returns:
        The lowest `size` distinct rows, sorted and padded, and the position of each
        index among all distinct rows. Padding gets the position -1.
    """
    ordered, order = lax.sort_key_val(
        indices, jnp.arange(indices.size, dtype="int32"), is_stable=False
    )
    is_new = ordered != jnp.concatenate([jnp.full(1, -1, "int32"), ordered])[:-1]
    rank = jnp.cumsum(is_new, dtype="int32") - 1
    distinct = jnp.full(size, num_rows, "int32").at[rank].set(ordered, mode="drop")
    slots = jnp.zeros_like(rank).at[order].set(rank, unique_indices=True)
    return distinct, jnp.where(indices < num_rows, slots, -1)


def sum_slots(values: Array, slots: Array, size: int) -> Array:
    zeros = jnp.zeros((size, *values.shape[1:]), values.dtype)
    return scatter.add(zeros, slots, values)


def get_rows(table: Array, indices: Array) -> Array:
    """Reads rows. Padding reads the last row, for `set_rows` to drop."""
    sharding = explicit_sharding(table)
    whole = None if sharding is None else sharding.update(spec=PartitionSpec())
    return jnp.asarray(table).at[indices].get(mode="clip", out_sharding=whole)


def set_rows(table: Array, indices: Array, rows: Array) -> Array:
    table = jnp.asarray(table)
    return table.at[indices].set(
        rows.astype(table.dtype), mode="drop", out_sharding=explicit_sharding(table)
    )


def merge(indices: Array, values: Array, num_rows: int) -> tuple[Array, Array]:
    """Adds up the duplicates among canonical rows, and sorts and pads them."""
    size = min(indices.size, num_rows)
    indices, slots = assign_slots(indices, size, num_rows)
    sums = sum_slots(values.astype(at_least_float32(values.dtype)), slots, size)
    return indices, sums.astype(values.dtype)


def add_update(table: Array, indices: Array, values: Array) -> Array:
    """Adds canonical rows. A narrow row is rounded once, as optax rounds it."""
    if table.dtype == values.dtype and table.dtype.itemsize >= 4:
        return scatter.add(table, indices, values)
    indices, values = merge(indices, values, len(table))
    dtype = promote(table.dtype, values.dtype)
    old = get_rows(table, indices).astype(dtype)
    return set_rows(table, indices, old + values.astype(dtype))
