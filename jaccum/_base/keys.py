"""Random keys that differ by replica and by microbatch."""

import jax
import jax.numpy as jnp
from jax import Array

from jaccum._base import checks


def is_typed(x: object) -> bool:
    return checks.is_array(x) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def check(name: str, x: object) -> None:
    is_raw = checks.is_array(x) and x.dtype == jnp.uint32 and x.ndim
    if not (is_raw or is_typed(x)):
        raise TypeError(
            f"{name} is {checks.describe(x)}, but `key_argnums` needs random keys. "
            "Pass `jax.random.key(seed)`."
        )


def fold_in(key: Array, number: Array) -> Array:
    """Derives new keys from an array of typed or raw ones."""
    if not is_typed(key):
        return jax.random.key_data(fold_in(jax.random.wrap_key_data(key), number))

    def derive(key: Array) -> Array:
        if "unsafe_rbg" not in str(jax.random.key_impl(key)):
            return jax.random.fold_in(key, number)
        # Its folds commute: ours with the caller's before it, and with `fun`'s after.
        (key,) = jax.random.split(key, 1)
        return jax.random.split(jax.random.fold_in(key, number), 1)[0]

    return jax.vmap(derive)(key.reshape(-1)).reshape(key.shape)
