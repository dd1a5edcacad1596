"""Asking the proof about an operation, and comparing it with the whole batch."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaccum
from jaccum._jaxpr import jaxprs
from jaccum._partition import graph
from jaccum._partition.graph import Fact, Rows
from jaccum._partition.partition import Partition
from tests.support import assert_close

ROWS = 6


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def loss_of(op):
    """A loss whose gradient goes through `op`, and which tells all entries apart."""

    def loss(w, x):
        results = jax.tree.leaves(op(x * w))
        return sum(jnp.sin(1 + y.real.astype(jnp.float32)).mean() for y in results)

    return loss


def in_layers(op):
    """`op`, which keeps its shape, in each of two scanned and checkpointed layers."""
    layer = jax.checkpoint(lambda h, _: (jnp.tanh(op(h)), None))
    return lambda h: lax.scan(layer, h, None, 2)[0]


def arguments(shape):
    return 1 + normal(shape[-1]) / 4, normal(ROWS, *shape)


def meetings(op, shape):
    """The primitives in which rows of that `shape` meet. Nothing is compiled."""
    program, _ = jaxprs.trace(loss_of(op), *arguments(shape))
    facts = [Fact(trained=True, active=True), Fact(Rows(ROWS, 0))]
    partition = Partition(graph.build(program), facts, ROWS)
    return [jaxprs.name(x[-1]) for x in partition.mixed_at.values()]


def assert_traces(op, shape):
    """It splits, and its program for a microbatch can be traced."""
    assert meetings(op, shape) == []
    split = jaccum.value_and_grad(loss_of(op), microbatch_size=2)
    return jaxprs.trace(split, *arguments(shape))[0]


def assert_exact(op, shape, size=2, tol=1e-4):
    loss, args = loss_of(op), arguments(shape)
    expected = jax.jit(jax.value_and_grad(loss))(*args)
    assert all(np.isfinite(x).all() for x in expected)
    split = jaccum.value_and_grad(loss, microbatch_size=size)
    assert_close(jax.jit(split)(*args), expected, tol)


def assert_splits(op, shape, **options):
    assert meetings(op, shape) == []
    assert_exact(op, shape, **options)


def assert_meets(op, shape, **options):
    assert meetings(op, shape) != []
    assert_exact(op, shape, **options)
