"""Between a value's own layout and the loops', which have the rows along axis 0."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, NamedSharding

from jaccum._base import arrays
from jaccum._jaxpr import localize
from jaccum._partition.graph import Rows, Value


def by_row(x: Array, rows: Rows, count: int) -> Array:
    """Puts the `count` rows along axis 0, and the rest of their axis along axis 1."""
    size = x.shape[rows.axis] // count
    inner = rows.inner or size
    x = jnp.moveaxis(_on_mesh(x, jax.sharding.get_abstract_mesh()), rows.axis, 0)
    if size == inner:
        return x if size == 1 else arrays.regroup(x, 0, 1, (count, size))
    x = arrays.regroup(arrays.replicate(x, 0), 0, 1, (size // inner, count, inner))
    return arrays.regroup(jnp.swapaxes(x, 0, 1), 1, 2, (size,))


def from_rows(x: Array, rows: Rows, rank: int) -> Array:
    """Undoes `by_row`, for an array that had `rank` axes."""
    if x.ndim > rank:
        count, size = x.shape[:2]
        if (inner := rows.inner or size) != size:
            x = arrays.regroup(arrays.replicate(x, 0), 1, 1, (size // inner, inner))
            x = arrays.regroup(jnp.swapaxes(x, 0, 1), 0, 3, (count * size,))
        else:
            x = arrays.regroup(x, 0, 2, (count * size,))
    return jnp.moveaxis(x, 0, rows.axis)


def export(x: Value, array: Array, count: int) -> Array:
    """`count` rows of `x`, or their part of it, in a form that a loop can combine."""
    array = as_numbers(array)
    if x.fact.rows:
        return by_row(array, x.fact.rows, count)
    if jnp.issubdtype(array.dtype, jnp.inexact):
        return array.astype(arrays.at_least_float32(array.dtype))
    return array.astype(jnp.int32) if array.dtype == jnp.bool_ else array


def restore(x: Value, array: Array) -> Array:
    """All of `x`, from what a loop has made of its exports."""
    is_key = jnp.issubdtype(x.aval.dtype, jax.dtypes.prng_key)
    if x.fact.rows:
        array = from_rows(array, x.fact.rows, len(x.shape) + is_key)
    if is_key:
        found = []  # Only a key tells its generator, and its type does not.
        jax.eval_shape(lambda key: found.append(jax.random.key_impl(key)), x.aval)
        return jax.random.wrap_key_data(array, impl=found[0])
    if jnp.issubdtype(array.dtype, jnp.inexact) and not x.is_inexact:
        array = jnp.round(array)
    array = _on_mesh(array.astype(x.aval.dtype), x.aval.sharding.mesh)
    return arrays.shard_like(array, x.aval)


def _on_mesh(x: Array, mesh: AbstractMesh) -> Array:
    """Rows may meet where JAX has made Explicit axes Auto, as it does to index."""
    own = jax.typeof(x).sharding.mesh
    if own.empty or mesh.empty or own.manual_axes != mesh.manual_axes:
        return x
    if own.explicit_axes == mesh.explicit_axes:
        return x
    with localize.using(mesh):
        return jax.sharding.reshard(x, NamedSharding(mesh, jax.P()))


def as_numbers(x: Array) -> Array:
    x = jnp.asarray(x)
    is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(x) if is_key else x
