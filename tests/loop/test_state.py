"""The state through the loop, and `carry_state=False`, which moves it once a call."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaccum
from tests import declared, support
from tests.support import assert_close

X = np.float32([1, 2, 3, 10, 5, 8, -4, 7, 0, 6])
STATE = {
    "mean": np.float32(2),
    "high": np.float32(99),
    "low": np.float32(-99),
    "seen": np.int32(5),
    "calls": np.int32(7),
    "narrow": jnp.bfloat16(1),
    "fixed": np.float32(0.1),
}
RULES = dict.fromkeys(STATE) | {"high": "max", "low": "min", "seen": "sum"}


def loss(w, x, state):
    new = state | {
        "mean": 0.9 * state["mean"] + 0.1 * x.mean(),
        "high": x.max(),
        "low": x.min(),
        "seen": state["seen"] + len(x),
        "calls": state["calls"] + 1,
        "narrow": x.mean().astype(jnp.bfloat16),
    }
    return jnp.mean((w * x - state["mean"]) ** 2), new


@pytest.mark.parametrize("replicas", [None, "auto", "explicit", "checked"])
def test_the_state_and_the_gradient_are_the_whole_batchs(replicas):
    grad_fn = declared.value_and_grad(
        loss,
        microbatch_size=3,
        state_argnum=2,
        state_reduction=RULES,
        carry_state=False,
        axis_name=replicas and "data",
    )
    args = np.float32(1), X, jax.device_get(STATE)
    if replicas == "checked":
        specs = jax.P(), jax.P("data"), jax.P()
        grad_fn = jax.shard_map(grad_fn, in_specs=specs, out_specs=jax.P())
    with jax.set_mesh(support.make_mesh(replicas == "explicit", data=2)):
        found = jax.device_get(jax.jit(grad_fn)(*args))
    expected = jax.value_and_grad(loss, has_aux=True)(*args)
    narrow = [x[0][1].pop("narrow") for x in (found, expected)]
    assert_close(found, expected)
    assert narrow[0].dtype == jnp.bfloat16
    assert float(narrow[0]) == pytest.approx(float(narrow[1]), 1e-2)
    assert replicas or found[0][1]["fixed"] == STATE["fixed"]


@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey])
def test_a_key_in_the_state_is_still_carried(make):
    def drawing(w, x, key):
        key, own = jax.random.split(key)
        return jnp.mean(w * x), key, jax.random.uniform(own)

    grad_fn = declared.value_and_grad(
        drawing,
        microbatch_size=2,
        state_argnum=2,
        has_aux=True,
        aux_reduction="stack",
        carry_state=False,
    )
    assert len(np.unique(grad_fn(jnp.ones(()), X, make(0))[0][2])) == 5


@pytest.mark.grid
@pytest.mark.parametrize("axis_name", [None, "data"])
@pytest.mark.parametrize(("real", "expected"), [(6, X[:6].mean()), (0, 4)])
def test_skipped_microbatches_are_left_out_of_the_mean(axis_name, real, expected):
    grad_fn = declared.value_and_grad(
        lambda w, b, state: (jaccum.reduce_loss(w * b[0], b[1]), b[0].mean()),
        microbatch_size=2 if axis_name else 1,
        state_argnum=2,
        carry_state=False,
        skip_empty=True,
        axis_name=axis_name,
    )
    mesh = support.make_mesh(data=2 if axis_name else 1)
    with jax.set_mesh(mesh):
        found = grad_fn(np.float32(1), (X[:8], np.arange(8) < real), 4.0)[0][1]
    assert_close(found, np.float32(expected))


def test_a_skipped_microbatch_does_not_move_a_state_that_weights_read():
    def counting(w, batch, runs):
        return jaccum.reduce_loss(w * batch[0], batch[1] * runs), runs + 1

    grad_fn = declared.value_and_grad(
        counting, microbatch_size=1, state_argnum=2, skip_empty=True
    )
    found = grad_fn(jnp.ones(()), (X[:3], np.float32([1, 0, 1])), 1.0)[1]
    assert_close(found, np.average(X[:3], weights=[1, 0, 2]))


def test_a_raw_key_is_told_from_a_count_by_its_use():
    def fun(w, x, state):
        key, sub = jax.random.split(state["key"])
        noise = jax.random.uniform(jax.random.fold_in(sub, state["count"][0]))
        new = {"key": key, "count": state["count"] + 1}
        return jnp.mean(w * x), new, (noise, state["count"][0])

    grad_fn = declared.value_and_grad(
        fun,
        microbatch_size=4,
        state_argnum=2,
        carry_state=False,
        state_reduction={"key": "sum", "count": None},
        has_aux=True,
        aux_reduction="stack",
    )
    state = {"key": jax.random.PRNGKey(0), "count": np.zeros(2, "uint32")}
    (_, new, (noise, counts)), _ = grad_fn(jnp.ones(()), X, state)
    assert len(np.unique(noise)) == 3
    assert (counts.tolist(), new["count"].tolist()) == ([0, 0, 0], [1, 1])
