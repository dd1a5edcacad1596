"""Merging duplicate rows, and reading and writing a table's rows."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaccum._base.arrays import at_least_float32, explicit_sharding, replicate
from jaccum._base.types import ArrayTree, Leaf, Shaped
from jaccum._rows import scatter
from jaccum._rows.slices import IndexedSlices, canonical, is_sparse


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


def merge(leaf: Leaf) -> IndexedSlices:
    """Adds up a sparse leaf's duplicates. Rows come out sorted, unique and padded."""
    rows = canonical(leaf)
    shape, dtype = rows.dense_shape, rows.values.dtype
    size = min(rows.indices.size, shape[0])
    indices, slots = assign_slots(rows.indices, size, shape[0])
    values = sum_slots(rows.values.astype(at_least_float32(dtype)), slots, size)
    return IndexedSlices(values.astype(dtype), indices, shape)


def join(parts: list[IndexedSlices], shape: tuple[int, ...]) -> IndexedSlices:
    """Flattens and concatenates slices of a table of the given shape."""
    values = [replicate(x.values).reshape(x.indices.size, *shape[1:]) for x in parts]
    indices = [x.indices.reshape(-1) for x in parts]
    return IndexedSlices(jnp.concatenate(values), jnp.concatenate(indices), shape)


def values_only(grads: ArrayTree) -> ArrayTree:
    """Replaces sparse leaves by their merged rows, whose norms are the dense ones."""
    return jax.tree.map(
        lambda x: merge(x).values if is_sparse(x) else x, grads, is_leaf=is_sparse
    )


def get_rows(table: Shaped, indices: Array) -> Array:
    """Reads rows. Padding reads the last row, for `set_rows` to drop."""
    sharding = explicit_sharding(table)
    whole = None if sharding is None else sharding.update(spec=PartitionSpec())
    return jnp.asarray(table).at[indices].get(mode="clip", out_sharding=whole)


def set_rows(table: Shaped, indices: Array, rows: Array) -> Array:
    table = jnp.asarray(table)
    return table.at[indices].set(
        rows.astype(table.dtype), mode="drop", out_sharding=explicit_sharding(table)
    )
