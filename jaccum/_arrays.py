"""The types of arrays: dtypes, and shardings on an Explicit mesh."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jaccum import _replicas


def promote(*dtypes: Any) -> np.dtype:
    """The dtype that holds all of `dtypes`, whatever promotion rule is in force."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*dtypes)


def at_least_float32(dtype: Any) -> np.dtype:
    if jnp.issubdtype(dtype, jnp.inexact) and jnp.finfo(dtype).bits >= 32:
        return jax.dtypes.canonicalize_dtype(dtype)
    return np.dtype(np.float32)


def explicit_sharding(x: Any) -> NamedSharding | None:
    """The sharding in `x`'s type, which it has only on an Explicit mesh."""
    sharding = jax.typeof(x).sharding
    return sharding if sharding.mesh.explicit_axes else None


def sharded_over(x: Any) -> list[_replicas.Axes]:
    """The Explicit mesh axes that shard each of `x`'s axes."""
    return [_replicas.as_axes(names) for names in jax.typeof(x).sharding.spec]


def shard_like(x: Array, like: Any) -> Array:
    sharding = explicit_sharding(like)
    if sharding is None or sharding.spec == jax.typeof(x).sharding.spec:
        return x
    return jax.sharding.reshard(x, sharding)


def replicate(x: Array, axis: int | None = None) -> Array:
    """Unshards one axis in `x`'s type, or all, so that it can be sorted or indexed."""
    sharding = explicit_sharding(x)
    if sharding is None:
        return x
    spec = [None if axis in (None, i) else s for i, s in enumerate(sharding.spec)]
    return jax.sharding.reshard(x, sharding.update(spec=PartitionSpec(*spec)))


def cast_like(tree: Any, like: Any) -> Any:
    """Gives leaves the dtypes and shardings of `like`, and varies them as it does."""

    def cast(x: Any, model: Any) -> Array:
        dtype = jax.typeof(model).dtype
        x = x if jnp.issubdtype(dtype, jax.dtypes.extended) else jnp.astype(x, dtype)
        return _replicas.vary(shard_like(x, model), _replicas.varying(model))

    return jax.tree.map(cast, tree, like)


def vary_like(tree: Any, like: Any) -> Any:
    """Varies each leaf over the axes of its counterpart, as branches and loops need."""
    return jax.tree.map(
        lambda x, model: _replicas.vary(x, _replicas.varying(model)), tree, like
    )
