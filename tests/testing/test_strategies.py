import dataclasses
import os
import subprocess
import sys
import unittest

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaccum
from jaccum import testing
from tests import support

# Eager `pmap` and `shard_map` are slow, so eager cases get the cheap step below.
COMPILED = [case for case in testing.strategies_and_optimizers() if case[1] == "jit"]


@pytest.mark.grid(
    optimizer=["adam"], strategy=[testing.default_strategy, testing.pmap_strategy]
)
@pytest.mark.parametrize(("strategy", "mode", "optimizer"), COMPILED, ids=str)
def test_accumulate_matches_big_batches(strategy, mode, optimizer):
    inner, start = testing.optimizers[optimizer](), support.make_params()
    tx = jaccum.accumulate(inner, 2, axis_name=strategy.axis_name)
    batches = [support.make_batch(8 * strategy.num_replicas, seed) for seed in range(4)]

    (params, _), updated = strategy.run(
        support.train_step(tx), lambda: (start, tx.init(start)), batches, mode=mode
    )

    big = [support.concat(batches[:2]), support.concat(batches[2:])]
    expected = support.train_on_big_batches(inner, start, big)
    assert updated.tolist() == [[False, True] * 2] * strategy.num_replicas
    for i in range(strategy.num_replicas):
        support.assert_close(support.replica(params, i), expected)


def check_per_replica_gradients(strategy, mode):
    def step(carry, rows):
        w, key, reduce = carry
        grad = jax.grad(lambda w: reduce(w * rows))(w)
        return (w + grad, key, reduce), grad

    n = strategy.num_replicas
    batches = [np.arange(2.0 * n * size) + size for size in (1, 1, 1, 2)]
    (total, key, _), grads = strategy.run(
        step, lambda: (0.0, jax.random.key(1), jnp.sum), batches, mode=mode
    )
    expected = np.stack([batch.reshape(n, -1).sum(1) for batch in batches], axis=1)
    assert isinstance(grads, np.ndarray)
    support.assert_same((total, grads), (expected.sum(1), expected))
    assert key.shape == (n, 2)


@pytest.mark.grid(mode=["jit"])
@pytest.mark.parametrize(
    ("strategy", "mode"), testing.all_strategy_combinations(), ids=str
)
def test_each_replica_sees_its_own_rows(strategy, mode):
    check_per_replica_gradients(strategy, mode)


@pytest.mark.parametrize("strategy", testing.tpu_strategies, ids=str)
def test_the_tpu_strategies_loop_works_on_cpus(strategy):
    check_per_replica_gradients(dataclasses.replace(strategy, _platform="cpu"), "jit")


def test_the_second_worker_is_the_second_device():
    seen = []

    def step(carry, batch):
        seen.append((carry + batch).devices())
        return carry, ()

    testing.one_device_strategy_on_worker_1.run(
        step, lambda: 0.0, [np.ones(1)], mode="eager"
    )
    assert seen == [{jax.devices("cpu")[1]}]


def test_the_lists_hold_every_strategy_under_its_name():
    named = {k: v for k, v in vars(testing).items() if isinstance(v, testing.Strategy)}
    assert {
        str(s): s for s in testing.strategies_minus_tpu + testing.tpu_strategies
    } == named
    others = {s for s, _ in testing.all_strategy_combinations_minus_default()}
    assert others == set(named.values()) - {testing.default_strategy}
    rest = {s for s, _ in testing.all_strategy_minus_default_and_tpu_combinations()}
    assert rest == others - set(testing.tpu_strategies)


def test_absent_hardware_is_a_skip_with_its_reason():
    strategy = dataclasses.replace(testing.pmap_strategy, _positions=(0, 999))
    with pytest.raises(unittest.SkipTest, match=r"needs 1000 CPU.*set_virtual_cpus"):
        strategy.run(None, None, [np.ones(2)])


@pytest.mark.parametrize(
    ("batches", "mode", "message"),
    [
        ([np.ones(3)], "jit", "multiple of 2"),
        ([], "jit", "empty"),
        ([], "graph", "mode"),
    ],
)
def test_bad_runs_are_named(batches, mode, message):
    with pytest.raises(ValueError, match=message):
        testing.pmap_strategy.run(None, None, batches, mode=mode)


def test_virtual_cpus_after_the_start():
    count = len(jax.devices("cpu"))
    testing.set_virtual_cpus_to_at_least(count)
    with pytest.raises(RuntimeError, match="before the first JAX operation"):
        testing.set_virtual_cpus_to_at_least(count + 1)


@pytest.mark.parametrize(
    "env",
    [
        {"XLA_FLAGS": "--xla_force_host_platform_device_count=5"},
        {"JAX_NUM_CPU_DEVICES": "5"},
    ],
)
def test_virtual_cpus_are_never_lowered(env):
    program = (
        "import jax, jaccum.testing as t; t.set_virtual_cpus_to_at_least(2);"
        "print(len(jax.devices('cpu')))"
    )
    command = [sys.executable, "-c", program]
    assert int(subprocess.check_output(command, env=os.environ | env, timeout=120)) == 5
