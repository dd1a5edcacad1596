"""What optax's own tests promise the users of `MultiSteps`.

Each behaviour holds here, or is a difference that docs/from-optax.md lists.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaccum
from tests.support import assert_close

ZERO = jnp.zeros(())


def history(tx, grads, params=ZERO):
    """The updates and the states of a compiled loop, whose dtypes cannot change."""

    def step(state, grad):
        updates, state = tx.update(grad, state, params)
        return state, (updates, state)

    return jax.lax.scan(step, jax.jit(tx.init)(params), jnp.asarray(grads))[1]


@pytest.mark.parametrize(
    ("inner", "every"),
    [
        (optax.adamw(0.1, weight_decay=0.5), 3),  # It has state, and reads `params`.
        (optax.sgd(1.0), lambda step: jnp.where(step < 2, 1, 4)),
        (optax.chain(optax.zero_nans(), optax.sgd(1.0)), 2),  # Its state is boolean.
    ],
)
def test_updates_come_when_and_as_multi_steps_gives_them(inner, every):
    grads, old = jnp.arange(10.0) ** 2 - 9, optax.MultiSteps(inner, every)
    tx = jaccum.accumulate(inner, every)
    expected, old_states = history(old, grads, ZERO + 2)
    updates, states = history(tx, grads, ZERO + 2)

    assert_close(updates, expected)
    assert states.updated.tolist() == old.has_updated(old_states).tolist()
    assert not updates[~states.updated].any()
    assert states.accumulator.count.tolist() == old_states.mini_step.tolist()
    assert states.accumulator.step.tolist() == old_states.gradient_step.tolist()
    assert not jaccum.has_updated(tx.init(ZERO))


@pytest.mark.parametrize(
    "skip",
    [optax.skip_not_finite, lambda *args: optax.skip_large_updates(*args, 100.0)],
)
def test_a_skipped_gradient_does_not_count_towards_the_window(skip):
    tx = jaccum.accumulate(optax.sgd(1.0), 2, should_skip=skip)
    updates, states = history(tx, [1, 3, np.inf, 5, np.nan, -np.inf, 9])
    assert updates.tolist() == [0, -2, 0, 0, 0, 0, -7]
    assert states.accumulator.count.tolist() == [1, 0, 0, 1, 1, 1, 0]


@pytest.mark.parametrize("moment", [None, jnp.float32])
@pytest.mark.parametrize("param", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("grad", [jnp.float32, jnp.bfloat16])
def test_updates_have_the_bare_optimizers_dtype(moment, param, grad):
    inner, params = optax.adam(0.1, mu_dtype=moment), ZERO.astype(param)
    tx, grads = jaccum.accumulate(inner, 2, dtype=jnp.float32), jnp.ones(3, grad)
    updates, states = jax.eval_shape(lambda: history(tx, grads, params))
    bare, _ = jax.eval_shape(inner.update, grads[0], inner.init(params))
    assert (updates.dtype, states.accumulator.sum.dtype) == (bare.dtype, jnp.float32)
