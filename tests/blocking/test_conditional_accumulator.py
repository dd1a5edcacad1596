import concurrent.futures
import contextlib
import dis
import functools
import itertools
import os
import signal
import sys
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


def at_instruction(number, action, call):
    """Runs `action` before the given instruction of `call`, as a signal handler would.

    Returns whether `call` got that far. Python checks for no signal at a return, and
    what follows the outermost one is the caller's.
    """
    instructions, reached = itertools.count(), []

    def trace(frame, event, _):
        frame.f_trace_opcodes = True
        if "/jax/" in frame.f_code.co_filename:
            return None
        name = dis.opname[frame.f_code.co_code[frame.f_lasti]]
        counts = event == "opcode" and not name.startswith("RETURN")
        if counts and next(instructions) == number:
            reached.append(True)
            action()
        return trace

    previous = sys.gettrace()
    sys._getframe().f_trace_opcodes = True  # Python 3.12 looks before it starts.
    sys.settrace(trace)
    try:
        call()
    except (KeyboardInterrupt, TimeoutError, jaccum.AccumulatorClosedError):
        pass
    finally:
        sys.settrace(previous)
    return bool(reached)


def interrupt():
    raise KeyboardInterrupt


def calls_of(acc, taken):
    """Each method, as one call that passes every result it gets to `taken`."""
    return {
        "apply": functools.partial(acc.apply_grad, np.ones(2, "float32")),
        "take": lambda: taken.extend(map(acc.take_grad, [1], [DEADLINE])),
        "timeout": functools.partial(acc.take_grad, 9, 0.001),
        "set_step": functools.partial(acc.set_global_step, 7),
        "state": functools.partial(getattr, acc, "state"),
        "close": acc.close,
    }


@pytest.mark.grid(method=["apply", "take", "close"])
@pytest.mark.parametrize(
    "method", ["apply", "serve", "take", "timeout", "set_step", "state", "close"]
)
@pytest.mark.parametrize("handler", ["interrupt", "close"])
def test_a_signal_at_any_instruction_loses_nothing(method, handler):
    def close_and_save():
        acc.close()
        assert acc.state.sum[0] == acc.state.count

    for number in itertools.count(0, 1 if handler == "interrupt" else 7):
        with running(np.zeros(2, "float32"), reduction="sum") as (acc, pool):
            acc.apply_grad(np.full(2, 1, "float32"))
            taken, waiting = [], []
            if method in ("serve", "close"):
                waiting.append(enqueue(acc, pool, 2))
            call = calls_of(acc, taken)["apply" if method == "serve" else method]
            action = interrupt if handler == "interrupt" else close_and_save
            reached = at_instruction(number, action, call)

            state = acc.state
            assert (state.count, state.step) == (acc.num_accumulated(), acc.global_step)
            assert state.sum.tolist() == [state.count.item()] * 2
            assert len(acc._takers) <= len(waiting)
        taken += [x.result() for x in waiting if not x.exception(DEADLINE)]
        total = state.count.item() + sum(x.tolist()[0] for x in taken)
        assert total in ((1, 2) if method in ("apply", "serve") else (1,))
        if not reached:
            break
    assert number > 10


@contextlib.contextmanager
def handling_sigint(handler):
    previous = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def sigint_after(seconds):
    threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGINT)).start()


def test_real_interrupts_lose_nothing():
    acc, grad = jaccum.ConditionalAccumulator(jnp.zeros(50_000)), jnp.ones(50_000)
    accepted = 0
    with handling_sigint(signal.default_int_handler):
        for i in range(30):  # The first lands while the add is being compiled.
            with contextlib.suppress(KeyboardInterrupt):
                sigint_after(0.003 + i / 7000)
                while True:
                    accepted += acc.apply_grad(grad)
            assert acc.state.sum[-1] == acc.num_accumulated()
            assert accepted <= acc.num_accumulated() <= accepted + i + 1


def test_a_real_handler_closes_and_saves_while_the_main_thread_waits():
    acc, saved = jaccum.ConditionalAccumulator(0.0), []
    acc.apply_grad(3.0)

    def handler(*_):
        acc.close()
        saved.append(acc.state)

    with handling_sigint(handler):
        sigint_after(0.05)
        with pytest.raises(jaccum.AccumulatorClosedError):
            acc.take_grad(2, DEADLINE)
    assert saved[0].sum == 3


def test_a_nan_check_does_not_destroy_the_sum():
    def push():
        with jax.debug_nans():
            return acc.apply_grad(np.array([np.nan, 1], "float32"))

    with running(jnp.zeros(2)) as (acc, pool):
        assert pool.submit(push).result(DEADLINE)
    assert acc.state.sum[1] == 1


def test_the_precision_of_the_constructors_thread_holds():
    with jax.enable_x64():
        acc = jaccum.ConditionalAccumulator(np.zeros(()))
        acc.apply_grad(np.float64(1 + 2**-40))
        assert acc.take_grad(1, 0).item() == 1 + 2**-40


def test_the_blocking_accumulator_sums_in_its_dtype():
    acc = jaccum.ConditionalAccumulator(
        jnp.zeros(()), dtype=jnp.bfloat16, reduction="sum"
    )
    acc.apply_grad(256.0)
    acc.apply_grad(1.0)
    assert acc.take_grad(2, 60) == 256
