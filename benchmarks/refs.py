"""JAX's own way to add gradients in place: a loop over `jax.vjp(...).with_refs`."""

import jax
import jax.numpy as jnp


def value_and_grad(loss, params, batch, size, share):
    """Of the sum of the microbatches' losses, times `share`.

    That goes in as the cotangent, so the sums need no pass after the loop.
    """
    parts = jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), batch)
    sums = jax.tree.map(lambda x: jax.new_ref(jnp.zeros_like(x)), params)

    def step(total, part):
        value, backward = jax.vjp(lambda params: loss(params, part), params)
        backward.with_refs(sums)(jnp.asarray(share, value.dtype))
        return total + value, None

    total, _ = jax.lax.scan(step, jnp.zeros(()), parts)
    return total * share, jax.tree.map(jax.ref.freeze, sums)
