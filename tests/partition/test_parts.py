"""Loops, solves and kernels where a call has only a part of the batch."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest

import jaccum
from tests.partition import reading, test_kernels, test_layouts, test_loops
from tests.support import MAPS, assert_close, by_replica, make_mesh, replica

slow = pytest.mark.slow
OPS = test_loops.BY_ROW | {
    "kernel": test_kernels.differentiable(test_kernels.call),
    "convolution": jax.vmap(lambda x: test_layouts.convolve(x[None], x[:, None], 2)[0]),
}
W, X = 1 + reading.normal(4) / 4, reading.normal(16, 2, 4)


def everything(h):
    return functools.reduce(lambda h, op: jnp.tanh(op(h)), OPS.values(), h)


def window(loss):
    tx = jaccum.accumulate(optax.sgd(1.0), every=2)
    step = jaccum.train_step(loss, tx, microbatch_size=2)
    w, state = jnp.asarray(W), step.init(W)
    for part in (X[:4], X[4:]):
        w, state, _ = step(w, state, part)
    return W - w


@functools.cache
def expected(op):
    return jax.jit(jax.value_and_grad(reading.loss_of(op)))(W, X)


def test_a_window():
    assert_close(window(reading.loss_of(everything)), expected(everything)[1], 1e-4)


def test_a_window_refuses_a_kernel_with_the_number_of_rows_in_it():
    kernel = functools.partial(test_kernels.call, kernel=test_kernels.with_count)
    with pytest.raises(ValueError, match="pallas_call"):
        window(reading.loss_of(test_kernels.differentiable(kernel)))


def test_a_window_refuses_a_solve_with_the_number_of_rows_in_it():
    def op(h):
        return test_loops.diagonal_solve(h, solve=lambda x: x / len(h))

    with pytest.raises(ValueError, match="number of rows"):
        window(reading.loss_of(op))


@pytest.mark.parametrize(
    "kind", ["pmap", *(pytest.param(x, marks=slow) for x in ("unchecked", "vmap"))]
)
def test_replicas(kind):
    loss = reading.loss_of(everything)
    split = jaccum.value_and_grad(loss, microbatch_size=2, axis_name="data")
    found = MAPS[kind](lambda x: split(W, x))(by_replica(X))
    assert_close(replica(found), expected(everything), 1e-4)


@slow
@pytest.mark.parametrize("name", ["solve", "optimize_remat", "interp", "convolution"])
def test_checked_replicas(name):
    loss = reading.loss_of(OPS[name])
    split = jaccum.value_and_grad(loss, microbatch_size=2, axis_name="data")
    found = MAPS["checked"](lambda x: split(W, x))(by_replica(X))
    assert_close(replica(found), expected(OPS[name]), 1e-4)


@slow
@pytest.mark.parametrize("name", ["optimize_remat"])
def test_an_explicit_mesh(name):
    mesh = make_mesh(explicit=True, data=2)
    x, right = (
        jax.device_put(X, jax.NamedSharding(mesh, jax.P("data"))),
        expected(OPS[name]),
    )
    split = jaccum.value_and_grad(reading.loss_of(OPS[name]), microbatch_size=2)
    with jax.set_mesh(mesh):
        assert_close(split(W, x), right, 1e-4)


@slow
@pytest.mark.parametrize("name", OPS)
def test_a_sharded_batch(name):
    x = jax.device_put(X, jax.NamedSharding(make_mesh(data=2), jax.P("data")))
    split = jaccum.value_and_grad(reading.loss_of(OPS[name]), microbatch_size=2)
    assert_close(split(W, x), expected(OPS[name]), 1e-4)
