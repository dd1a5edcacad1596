"""A float16 penalty, whose share for one microbatch would underflow."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaccum
from tests import declared, support

X, MASK = np.zeros(258, "float16"), np.float32(np.arange(258) % 3) * 900


def penalty(w):
    return 2e-6 * jnp.sum(w.astype("float16") ** 2)


LOSSES = {
    "scalar": lambda w, b: jnp.mean(b[0] * w[0].astype("float16")) + penalty(w),
    "jitted": jax.jit(lambda w, b: jnp.mean(b[0] * w[0] + penalty(w), dtype="float32")),
    "checkpointed": jax.checkpoint(lambda w, b: jnp.mean(b[0] * w[0]) + penalty(w)),
    "added": lambda w, b: jaccum.reduce_loss(b[0] * w[0], b[1]) + penalty(w),
    "term": lambda w, b: jaccum.reduce_loss(b[0], b[1]) + jaccum.Loss(penalty(w), 1),
}


def expected(name, w):
    def loss(w):
        value = LOSSES[name](w, (X, MASK))
        return value.value if isinstance(value, jaccum.Loss) else value

    grad = np.float32(jax.grad(loss)(w))
    assert grad.min() > 9e-5
    return grad


@pytest.mark.grid
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", LOSSES)
def test_a_penalty_does_not_underflow(name, dtype):
    w = jnp.array([25.0, 50.0], dtype)
    found = declared.value_and_grad(LOSSES[name], microbatch_size=1)(w, (X, MASK))[1]
    np.testing.assert_allclose(np.float32(found), expected(name, w), 2e-2)


def test_nor_under_microbatch():
    loss, w = (
        declared.microbatch(LOSSES["jitted"], microbatch_size=1),
        jnp.array([25.0, 50]),
    )
    found, by_rows = jax.grad(lambda w, x: loss(w, (x, MASK)), (0, 1))(w, X)
    np.testing.assert_allclose(found, expected("jitted", w), 2e-2)
    np.testing.assert_allclose(by_rows, 25 / len(X), 2e-2)


@pytest.mark.parametrize("explicit", [False, True])
def test_nor_in_a_window_over_replicas_with_a_remainder(explicit):
    w = np.float32([25, 50])
    tx = jaccum.accumulate(optax.sgd(1e4), 1, axis_name="data")
    step = declared.train_step(LOSSES["added"], tx, microbatch_size=2)
    with jax.set_mesh(support.make_mesh(explicit, data=2)):
        new = np.asarray(step(w, step.init(w), (X, MASK))[0])
    np.testing.assert_allclose((w - new) / 1e4, expected("added", w), 2e-2)


def test_a_scalar_that_multiplies_the_rows_keeps_its_gradient():
    def loss(w, x):
        scale = jnp.exp(w.astype("float16")).sum()
        return jnp.mean(jnp.sin(scale.astype("float32") * x) * w[0]) + 3 * scale

    args = jnp.array([0.1, -0.4]), jnp.arange(5.0)
    found = declared.value_and_grad(loss, microbatch_size=2)(*args)
    support.assert_close(found, jax.value_and_grad(loss)(*args), 5e-3)
