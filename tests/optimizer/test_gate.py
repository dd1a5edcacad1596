"""Each back end orders a call's work in its own way. Here all of them run on a CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaccum
from tests import support

CLIPPED = optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(0.1, momentum=0.9))


@pytest.mark.grid
@pytest.mark.parametrize("mapping", [None, "checked"])
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_an_accelerators_order_matches_big_batches(monkeypatch, platform, mapping):
    support.pretend(monkeypatch, platform)
    params, batches = (
        support.make_params(),
        [support.make_batch(8, i) for i in range(4)],
    )
    tx = jaccum.accumulate(CLIPPED, 2, axis_name=mapping and "data")
    step, carry = jax.jit(support.train_step(tx)), (params, tx.init(params))
    if mapping:
        step, carry = support.MAPS[mapping](step), jaccum.split_replicas(carry, 4)
    for batch in batches:
        carry, _ = step(carry, support.by_replica(batch) if mapping else batch)

    big = [support.concat(batches[:2]), support.concat(batches[2:])]
    trained = support.replica(carry[0]) if mapping else carry[0]
    support.assert_close(trained, support.train_on_big_batches(CLIPPED, params, big))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_an_accelerator_keeps_dropped_and_weightless_nans_out(monkeypatch, platform):
    support.pretend(monkeypatch, platform)
    inner = optax.chain(optax.clip_by_global_norm(99.0), optax.sgd(1.0))
    tx = jaccum.accumulate(inner, 2, keep_max=[False, True])
    state, seen = tx.init([jnp.zeros(2)] * 2), []
    calls = [(2, 3, 0), (np.nan, 1, -1), (np.nan, 0, 0), (1, 1, 1), (5, 3, 1)]
    for grad, weight, local_step in calls:
        grads = [jnp.full(2, grad, float)] * 2
        updates, state = tx.update(grads, state, weight=weight, local_step=local_step)
        seen.append([float(x[0]) for x in updates])
    assert seen == [[0, 0], [0, 0], [-2, -2], [0, 0], [-4, -5]]


@pytest.mark.parametrize("replicas", [None, 2])
def test_an_accelerators_train_step_matches_big_batches(monkeypatch, replicas):
    support.pretend(monkeypatch, "cuda")
    inner = optax.sgd(0.1, momentum=0.9)  # Unlike a clip, it sees the gradient's scale.
    tx = jaccum.accumulate(inner, 2, axis_name=replicas and "data")
    step = jaccum.train_step(support.weighted_loss, tx, microbatch_size=2)
    batches = [support.make_batch(8, i) for i in range(4)]
    with jax.set_mesh(replicas and support.make_mesh(data=replicas)):
        params = support.make_params()
        state = step.init(params)
        for batch in batches:
            params, state, _ = step(params, state, batch)

    big = [support.concat(batches[:2]), support.concat(batches[2:])]
    expected = support.train_on_big_batches(inner, support.make_params(), big)
    support.assert_close(params, expected)
