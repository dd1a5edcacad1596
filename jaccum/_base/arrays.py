"""The types of arrays: dtypes, memory spaces, and shardings on an Explicit mesh."""

import enum
from collections.abc import Hashable
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jaccum._base import mapped
from jaccum._base.types import Axes, Shaped, Tree
from jaccum._base.versions import partitions


def promote(*dtypes: DTypeLike) -> np.dtype:
    """The dtype that holds all of `dtypes`, whatever promotion rule is in force."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*dtypes)


def at_least_float32(dtype: DTypeLike) -> np.dtype:
    if jnp.issubdtype(dtype, jnp.inexact) and jnp.finfo(dtype).bits >= 32:
        return jax.dtypes.canonicalize_dtype(dtype)
    return np.dtype(np.float32)


def sum_dtype(own: DTypeLike, chosen: DTypeLike | None) -> np.dtype:
    """The dtype in which to sum values of the dtype `own`. Complex stays complex."""
    if chosen is None:
        return at_least_float32(own)
    is_complex = jnp.issubdtype(own, jnp.complexfloating)
    return promote(chosen, jnp.complex64) if is_complex else np.dtype(chosen)


def along_rows(x: ArrayLike, rows: Array) -> Array:
    """Shapes a scalar, or one number a row, to broadcast against `rows`."""
    return jnp.expand_dims(x, tuple(range(jnp.ndim(x), rows.ndim)))


def nan_if(bad: Array, x: Array) -> Array:
    """NaN if `bad`, and else `x`. Unlike `where`, it does not trip `debug_nans`."""
    one = (~bad).astype(x.dtype)
    return x * (one / one)


def explicit_sharding(x: Shaped) -> NamedSharding | None:
    """The sharding in `x`'s type, which it has only on an Explicit mesh."""
    sharding = mapped.type_of(x).sharding
    return sharding if sharding.mesh.explicit_axes else None


def sharded_over(x: Shaped) -> list[Axes]:
    """The Explicit mesh axes that shard each of `x`'s axes."""
    return [
        mapped.as_axes(names) for names in partitions(mapped.type_of(x).sharding.spec)
    ]


def unreduced(x: Shaped) -> frozenset[Hashable]:
    """The mesh axes over which `x` is a sum that is yet to be taken."""
    return mapped.type_of(x).sharding.spec.unreduced


def reduced_like(scalar: Array, x: Shaped) -> Array:
    """Spreads `scalar` so that it can multiply `x`, which is unreduced."""
    sharding = mapped.type_of(x).sharding
    spec = PartitionSpec(*partitions(sharding.spec), reduced=unreduced(x))
    return jax.sharding.reshard(
        lax.broadcast(scalar, x.shape), sharding.update(spec=spec)
    )


def full_like(
    like: Shaped,
    value: ArrayLike,
    dtype: DTypeLike | None = None,
    shape: tuple[int, ...] | None = None,
) -> Array:
    """A constant in device memory that is sharded, and varies, as `like` does."""
    shape = tuple(like.shape if shape is None else shape)
    dtype = cast(DTypeLike, dtype or like.dtype)
    sharding = explicit_sharding(like)
    if unreduced(like):
        return jnp.zeros(shape, dtype, out_sharding=sharding)
    is_key = jnp.issubdtype(dtype, jax.dtypes.prng_key)
    scalar = jnp.zeros((), dtype) if is_key else jnp.array(value, dtype)
    full = lax.broadcast(scalar, shape, out_sharding=sharding)
    return mapped.vary(full, mapped.varying(like))


def is_on_device(x: Shaped) -> bool:
    return mapped.type_of(x).memory_space == jax.memory.Space.Device


def to_memory(x: Array, space: enum.Enum) -> Array:
    return x if mapped.type_of(x).memory_space == space else jax.device_put(x, space)


def on_device(tree: Tree) -> Tree:
    """Brings the arrays that live in host memory to where they can be computed on."""

    def fetch(x: Array) -> Array:
        return to_memory(x, jax.memory.Space.Device) if isinstance(x, Array) else x

    return jax.tree.map(fetch, tree)


def store_like(tree: Tree, like: object) -> Tree:
    """Undoes `on_device`: gives each leaf the memory space of its counterpart."""
    return jax.tree.map(
        lambda x, model: to_memory(x, mapped.type_of(model).memory_space), tree, like
    )


def shard_like(x: Array, like: Shaped) -> Array:
    """Gives `x` the memory space and the Explicit sharding of `like`."""
    x = to_memory(x, mapped.type_of(like).memory_space)
    sharding = explicit_sharding(like)
    if sharding is None or sharding.spec == mapped.type_of(x).sharding.spec:
        return x
    return jax.sharding.reshard(x, sharding)


def replicate(x: Array, axis: int | None = None) -> Array:
    """Unshards one axis in `x`'s type, or all, so that it can be sorted or indexed."""
    sharding = explicit_sharding(x)
    if sharding is None:
        return x
    named = enumerate(partitions(sharding.spec))
    spec = [None if axis in (None, i) else names for i, names in named]
    return jax.sharding.reshard(x, sharding.update(spec=PartitionSpec(*spec)))


def regroup(x: Array, axis: int, count: int, sizes: tuple[int, ...]) -> Array:
    """Replaces `count` axes by `sizes`, of which the first inherits the sharding."""
    shape = (*x.shape[:axis], *sizes, *x.shape[axis + count :])
    sharding = explicit_sharding(x)
    if sharding is not None:
        spec = partitions(sharding.spec)
        padding = (None,) * (len(sizes) - 1)
        spec = (*spec[: axis + 1], *padding, *spec[axis + count :])
        sharding = sharding.update(spec=PartitionSpec(*spec))
    return lax.reshape(x, shape, out_sharding=sharding)


def cast_like(tree: Tree, like: object) -> Tree:
    """Gives leaves the dtypes and shardings of `like`, and varies them as it does."""

    def convert(x: Array, model: Shaped) -> Array:
        dtype = mapped.type_of(model).dtype
        x = x if jnp.issubdtype(dtype, jax.dtypes.extended) else jnp.astype(x, dtype)
        return mapped.vary(shard_like(x, model), mapped.varying(model))

    return jax.tree.map(convert, tree, like)


def vary_like(tree: Tree, like: object) -> Tree:
    """Varies each leaf over the axes of its counterpart, as branches and loops need."""
    return jax.tree.map(
        lambda x, model: mapped.vary(x, mapped.varying(model)), tree, like
    )
