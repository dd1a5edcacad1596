import concurrent.futures
import contextlib
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding

import jaccum
from tests import support

DEADLINE = 60


@contextlib.contextmanager
def running(params=0.0, **options):
    """An accumulator and a pool. Closing the one frees the other's threads."""
    with (
        concurrent.futures.ThreadPoolExecutor(12) as pool,
        jaccum.ConditionalAccumulator(params, **options) as acc,
    ):
        yield acc, pool


def enqueue(acc, pool, num_required, timeout=DEADLINE):
    """Starts a taker, and returns once it is in the queue."""
    waiting, end = len(acc._takers), time.monotonic() + DEADLINE
    future = pool.submit(acc.take_grad, num_required, timeout)
    while len(acc._takers) == waiting and not future.done():
        assert time.monotonic() < end
        time.sleep(0.001)
    return future


def test_each_accepted_gradient_is_taken_exactly_once():
    total, done, timeouts = 10_000, threading.Event(), []

    def produce(first):
        accepted = np.zeros(total)
        for i in range(first, total, 8):
            grad = np.zeros(total, "float32")
            grad[i] = 1
            accepted[i] = acc.apply_grad(grad, acc.global_step - (i % 10 == 0))
        return accepted

    def consume(num_required):
        taken = np.zeros(total)
        while not done.is_set():
            try:
                grads = np.asarray(acc.take_grad(num_required, timeout=0.003))
            except TimeoutError:
                timeouts.append(num_required)
            else:
                assert grads.sum() >= num_required
                taken += grads
        return taken

    with running(jnp.zeros(total), reduction="sum") as (acc, pool):
        takers = [pool.submit(consume, n) for n in (3, 17, 200)]
        accepted = sum(pool.map(produce, range(8), timeout=3 * DEADLINE))
        done.set()
        taken = [taker.result(DEADLINE) for taker in takers]

    np.testing.assert_array_equal(sum(taken) + acc.state.sum, accepted)
    assert timeouts
    assert 0 < np.sum(taken) <= accepted.sum() <= 0.9 * total


def test_takers_are_served_in_order_by_the_completing_gradient():
    with running() as (acc, pool):
        first, second = enqueue(acc, pool, 2), enqueue(acc, pool, 1)
        assert acc.apply_grad(1.0, 0)
        assert acc.num_accumulated() == 1  # Enough for the second, which must wait.
        assert acc.apply_grad(3.0, 0, weight=3)
        assert not acc.apply_grad(100.0, 0)  # The straggler.
        assert acc.apply_grad(7.0, 1)
        assert (first.result(DEADLINE), second.result(DEADLINE)) == (2.5, 7)
        assert acc.global_step == 2


def test_a_timeout_loses_nothing_and_lets_the_next_taker_through():
    with running(name="grads") as (acc, pool):
        acc.apply_grad(4.0)
        first, second = enqueue(acc, pool, 5, timeout=0.3), enqueue(acc, pool, 1)
        assert "'grads' holds 1 of 5" in str(first.exception(DEADLINE))
        assert second.result(DEADLINE) == 4


@pytest.mark.parametrize("served", [False, True])
@pytest.mark.parametrize("max_rows", [None, 2])
def test_an_interrupted_wait_loses_nothing(monkeypatch, served, max_rows):
    def push(value):
        acc.apply_grad(jaccum.IndexedSlices([value], [1], (2,)))

    def interrupted(event, timeout):
        if served:  # The interrupt lands just after the taker's gradients have come.
            push(2.0)
            push(6.0)
        raise KeyboardInterrupt

    acc = jaccum.ConditionalAccumulator(jnp.zeros(2), max_rows=max_rows)
    push(1.0)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(threading.Event, "wait", interrupted)
        acc.take_grad(2, DEADLINE)
    assert acc.num_accumulated() == (3 if served else 1)
    assert jaccum.densify(acc.take_grad(1, 0)).tolist() == [0, 3 if served else 1]


def test_close_wakes_every_taker_and_keeps_the_state():
    with running() as (acc, pool):
        acc.apply_grad(4.0)
        takers = [enqueue(acc, pool, 2) for _ in range(3)]
        acc.close()
        for taker in takers:
            assert isinstance(
                taker.exception(DEADLINE / 2), jaccum.AccumulatorClosedError
            )
    for call in (lambda: acc.apply_grad(1.0), lambda: acc.take_grad(1, 0)):
        with pytest.raises(jaccum.AccumulatorClosedError, match="closed"):
            call()
    assert (acc.state.sum, acc.num_accumulated()) == (4, 1)


def test_bad_input_loses_nothing():
    acc = jaccum.ConditionalAccumulator({"w": jnp.zeros(2, jnp.bfloat16)})
    acc.apply_grad({"w": np.ones(2)})
    for call, message in [
        (lambda: acc.apply_grad({"w": np.ones(3)}), r"grads\['w'\] has shape"),
        (lambda: acc.apply_grad({"w": np.ones(2)}, weight=-1), "`weight`"),
        (lambda: acc.take_grad(0, 0), "`num_required`"),
        (lambda: acc.take_grad(1, -1), "`timeout`"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert not acc.apply_grad({"w": np.ones(2)}, weight=jnp.nan * jnp.ones(()))
    assert acc.take_grad(1, 0)["w"].tolist() == [1, 1]
    assert (acc.name, acc.dtype) == ("accumulator", np.float32)


@pytest.mark.parametrize("home", ["host", "device", "auto", "explicit"])
def test_gradients_come_from_anywhere(home):
    devices, params = jax.devices("cpu"), np.zeros(4, "float32")
    if home == "device":
        params = jax.device_put(params, devices[2])
    elif home != "host":
        mesh = support.make_mesh(home == "explicit", data=2)
        params = jax.device_put(params, NamedSharding(mesh, jax.P("data")))
    acc = jaccum.ConditionalAccumulator(params, reduction="sum")
    acc.set_global_step(jax.device_put(1, devices[3]))
    rows = jaccum.IndexedSlices(np.ones(1), [3], (4,))
    for device in devices[:4]:
        grad, step, weight = jax.device_put((np.ones(4), 1, 2.0), device)
        assert acc.apply_grad(grad, step, weight=weight)
        assert acc.apply_grad(jax.device_put(rows, device))
    assert acc.apply_grad(np.ones(4))
    result = acc.take_grad(9, 0)
    assert result.tolist() == [9, 9, 9, 13]
    assert result.devices() == jnp.asarray(params).devices()


def test_a_threads_own_mesh_does_not_matter():
    params = jnp.zeros(4)
    with jax.set_mesh(support.make_mesh(True, data=4)):
        acc = jaccum.ConditionalAccumulator(params)
        acc.set_global_step(2)
        acc.apply_grad(jax.device_put(np.arange(4.0), jax.P("data")))
        assert acc.state.count.item() == 1
        assert acc.take_grad(1, 0).tolist() == [0, 1, 2, 3]


def test_a_worker_may_reuse_its_numpy_buffer():
    grad = np.zeros(2**20 + 16, "float32")
    offset = -grad.ctypes.data % 64 // 4  # JAX shares aligned memory without a copy.
    grad = grad[offset : offset + 2**20]
    acc = jaccum.ConditionalAccumulator(grad, reduction="sum")
    for i in range(20):
        grad[:] = i
        acc.apply_grad(grad)
    grad[:] = np.nan
    assert (np.asarray(acc.take_grad(20, 0)) == 190).all()


def test_snapshots_and_results_stay_valid_while_others_apply():
    with running(jnp.zeros(1000), reduction="sum") as (acc, pool):
        acc.apply_grad(np.ones(1000))
        result = acc.take_grad(1, 0)
        pushes = [pool.submit(acc.apply_grad, np.ones(1000)) for _ in range(200)]
        snapshots = [acc.state for _ in range(50)]
        assert all(push.result(DEADLINE) for push in pushes)
    assert all((np.asarray(state.sum) == state.count).all() for state in snapshots)
    assert result.sum() == 1000
