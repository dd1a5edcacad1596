"""Some rows of the whole batch's random bits, without drawing the others."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaccum._partition.graph import Node


def is_counted(node: Node, shape: Sequence[int]) -> bool:
    """Whether each entry is a hash of the key and of its position, as by default."""
    params, (key,) = node.eqn.params, node.inputs
    return (
        node.name == "random_bits"
        and jax.config.values["jax_threefry_partitionable"]
        and (str(key.aval.dtype), key.shape) == ("key<fry>", ())
        and params["bit_width"] <= 32
        and params.get("num_streams", 1) == 1
        and math.prod(shape) < 2**32
    )


def at(
    node: Node, key: Array, whole: Sequence[int], positions: Sequence[Array]
) -> Array:
    """The entries at some `positions` along each axis of a draw of the shape `whole`.

    For dropout from a key that is closed over, that takes the temporaries of Flax's WMT
    example from 37% of the unsplit batch's to 13%. `test_losses` would notice
    if JAX drew in another way.
    """
    from jax.extend.random import threefry2x32_p

    (bits,), shape = node.outputs, tuple(map(len, positions))
    counts = jnp.zeros(shape, jnp.uint32)
    for axis, own in enumerate(positions):
        steps = own.astype(jnp.uint32) * jnp.uint32(math.prod(whole[axis + 1 :]))
        counts += lax.broadcast_in_dim(steps, shape, (axis,))
    high, low = jax.random.key_data(key)
    zeros = counts * 0 * high  # Under `vmap`, all operands have to be mapped alike.
    first, second = threefry2x32_p.bind(
        zeros + high, zeros + low, zeros, zeros + counts
    )
    return (first ^ second).astype(bits.aval.dtype)
