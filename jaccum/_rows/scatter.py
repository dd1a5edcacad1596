"""Adding rows to a table, with the same bits on every device and in every run."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaccum._base.arrays import along_rows, at_least_float32, explicit_sharding


def add(table: Array, indices: Array, values: Array) -> Array:
    """Adds each row of `values` at its index. One outside the table is dropped.

    The CPU adds duplicates in order. A GPU adds them as its threads arrive, so replicas
    that hold the same rows would drift apart: there, duplicates are summed first.
    `test_no_scatter_meets_duplicates_on_a_gpu` notices if that is lost.
    """
    if not indices.size or not jnp.issubdtype(table.dtype, jnp.inexact):
        return _scatter(table, indices, values)
    return lax.platform_dependent(
        table, indices, values, cpu=_scatter, default=_sum_and_scatter
    )


def _scatter(
    table: Array, indices: Array, values: Array, unique: bool = False
) -> Array:
    return table.at[indices].add(
        values.astype(table.dtype),
        mode="drop",
        wrap_negative_indices=False,
        unique_indices=unique,
        out_sharding=explicit_sharding(table),
    )


def _sum_and_scatter(table: Array, indices: Array, values: Array) -> Array:
    values = values.astype(at_least_float32(table.dtype))
    return _scatter(table, *_sum_duplicates(indices, values, len(table)), unique=True)


@jax.jit(static_argnums=2)
def _sum_duplicates(indices: Array, values: Array, size: int) -> tuple[Array, Array]:
    """Sums each index's rows into one. The others get distinct indices past `size`."""
    positions = jnp.arange(indices.size, dtype=indices.dtype)
    indices, order = lax.sort_key_val(indices, positions, is_stable=True)
    rows = values.at[order].get(mode="promise_in_bounds", unique_indices=True)

    def combine(
        left: tuple[Array, Array], right: tuple[Array, Array]
    ) -> tuple[Array, Array]:
        same = along_rows(left[0] == right[0], right[1])
        return right[0], jnp.where(same, left[1] + right[1], right[1])

    _, sums = lax.associative_scan(combine, (indices, rows))
    is_last = jnp.append(indices[1:] != indices[:-1], True)
    return jnp.where(is_last & (indices < size), indices, size + positions), sums
