"""What public models do: experts on sorted tokens, and negatives from a flat batch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaccum
from jaccum._jaxpr import jaxprs
from jaccum._partition import ragged
from tests.partition.reading import ROWS, arguments, assert_exact, loss_of, normal
from tests.support import assert_close, make_mesh, shard

SHAPE, WIDE = (5, 3), 7
TOKENS = ROWS * SHAPE[0]
UP, DOWN = normal(3, 3, WIDE), normal(3, WIDE, 3)
SIZES = np.array([8, 0, 19])  # A group is empty, and the last tokens are in none.


def ragged_experts(x, sizes, between=jnp.tanh):
    return lax.ragged_dot(between(lax.ragged_dot(x, UP, sizes)), DOWN, sizes)


def dense_experts(x, sizes):
    every = jnp.broadcast_to(x, (1, 3, *x.shape))
    hidden = jnp.tanh(jnp.einsum("genk,ekh->genh", every, UP))
    ends, at = jnp.cumsum(sizes)[:, None], jnp.arange(len(x))
    is_own = (at >= ends - sizes[:, None]) & (at < ends)
    return (jnp.einsum("genh,ehk->genk", hidden, DOWN)[0] * is_own[..., None]).sum(0)


def routed(experts):
    """Sends each token to two of three `experts`."""

    def layer(h):
        flat = h.reshape(-1, 3)
        chosen = lax.top_k(flat, 2)[1].ravel()
        order = jnp.argsort(chosen)
        out = experts(flat[order // 2], jnp.bincount(chosen, length=3))
        return h + out[jnp.argsort(order)].reshape(*h.shape[:2], 2, 3).sum(2)

    return layer


def already_sorted(h):
    return ragged_experts(h.reshape(-1, 3), SIZES)


def negatives(h):
    """Any row's tokens may be drawn."""
    drawn = np.random.default_rng(0).integers(0, TOKENS, (*h.shape[:2], WIDE))
    return jnp.tanh(h.reshape(-1, 3)[drawn] * h[:, :, None]).sum((2, 3))


def widest(op):
    """The most entries in an array of the split gradient that has the wide axis."""
    split = jaccum.value_and_grad(loss_of(op), microbatch_size=2)
    program = jaxprs.trace(split, *arguments(SHAPE))[0]
    shapes = [x.aval.shape for eqn in jaxprs.walk(program) for x in eqn.outvars]
    return max(np.prod(x) for x in shapes if WIDE in x)


@pytest.mark.parametrize(
    ("op", "whole"),
    [
        (routed(ragged_experts), 2 * TOKENS * WIDE),
        (routed(dense_experts), 6 * TOKENS * WIDE),
        (negatives, 3 * TOKENS * WIDE),
    ],
    ids=["ragged", "dense", "negatives"],
)
def test_microbatches_resume_after_a_look_up(op, whole):
    assert widest(op) <= whole / 2
    assert_exact(op, SHAPE, size=4)


@pytest.mark.parametrize(
    "op",
    [
        already_sorted,
        lambda h: already_sorted(h.swapaxes(0, 1)),
        lambda h: lax.scan(
            lambda x, _: (already_sorted(x), None), h.reshape(-1, 3), None, 2
        )[0],
        routed(functools.partial(ragged_experts, between=lambda x: jnp.roll(x, 1, 0))),
        lambda h: lax.ragged_dot(h[:, 0], h.reshape(2, 3, -1), np.array([1, 5])),
    ],
    ids=["sorted", "time first", "scanned", "tokens meet", "rows as weights"],
)
def test_a_ragged_product_is_exact(op):
    assert_exact(op, SHAPE)


def test_the_experts_get_their_gradient():
    def loss(up, x):
        return jnp.sin(routed(lambda x, n: lax.ragged_dot(x, up, n))(x)).mean()

    args = normal(3, 3, 3), normal(ROWS, *SHAPE)
    split = jaccum.value_and_grad(loss, microbatch_size=2)
    assert_close(jax.jit(split)(*args), jax.jit(jax.value_and_grad(loss))(*args), 1e-4)


def test_a_ragged_product_takes_its_entries_in_any_order():
    x, at = normal(TOKENS, 3), jnp.array([20, 7, 29, 8, 0])
    part = ragged.at(at, lambda args: [lax.ragged_dot(*args)], [x[at], UP, SIZES])
    assert_close(part, lax.ragged_dot(x, UP, SIZES)[at], 1e-5)


@pytest.mark.parametrize("op", [already_sorted, negatives])
def test_a_part_of_the_batch_is_refused(op):
    loss, (w, x) = loss_of(op), arguments(SHAPE)
    tx = jaccum.accumulate(optax.sgd(1.0), every=2)
    step = jaccum.train_step(loss, tx, microbatch_size=2)
    with pytest.raises(ValueError, match="test_public_idioms"):
        step(w, step.init(w), x)
    split = jaccum.value_and_grad(loss, microbatch_size=2, axis_name="i")
    with pytest.raises(ValueError, match="Rows meet"):
        jax.vmap(split, (None, 0), axis_name="i")(w, np.stack([x, -x]))
    clipped = jaccum.value_and_grad(loss, microbatch_size=2, transform=lambda g: g)
    with pytest.raises(ValueError, match="test_public_idioms"):
        clipped(w, x)


@pytest.mark.parametrize("op", [routed(ragged_experts), negatives])
def test_a_sharded_batch(op):
    loss, (w, x) = loss_of(op), arguments(SHAPE)
    expected = jax.jit(jax.value_and_grad(loss))(w, x)
    split = jaccum.value_and_grad(loss, microbatch_size=2)
    assert_close(split(w, shard(make_mesh(data=2), x)), expected, 1e-4)


@pytest.mark.parametrize("count", [2, WIDE])
def test_a_look_up_on_an_explicit_mesh(count):
    def loss(w, x, drawn, spec=None):
        table = (x * w).reshape(-1, 3)
        return jnp.sin(table.at[drawn].get(out_sharding=spec)).mean()

    w, x = arguments(SHAPE)
    drawn = np.random.default_rng(0).integers(0, TOKENS, (ROWS, count))
    expected = jax.jit(jax.value_and_grad(loss))(w, x, drawn)
    split = jaccum.value_and_grad(
        functools.partial(loss, spec=jax.P("data")), microbatch_size=2
    )
    mesh = make_mesh(explicit=True, data=2)
    args = shard(mesh, (x, drawn))
    with jax.set_mesh(mesh):
        assert_close(split(w, *args), expected, 1e-4)


def test_microbatch_and_its_gradient():
    op, x = routed(ragged_experts), normal(ROWS, *SHAPE)
    found, expected = (
        jax.jit(jax.value_and_grad(lambda x, f=f: jnp.sin(f(x)).sum()))(x)
        for f in (jaccum.microbatch(op, microbatch_size=2, batch_argnums=0), op)
    )
    assert_close(found, expected, 1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_trimming_moves_no_token_to_another_group():
    def loss(w, batch):
        out = already_sorted(batch["x"] * w).reshape(batch["x"].shape)
        return (out * batch["mask"][..., None]).sum()

    w, x = arguments((8, 3))
    batch = {"x": x, "mask": np.arange(8) < np.array([[2], [8], [3], [1], [7], [4]])}
    trim = jaccum.Trim(lambda b: b["mask"], halvings=1, axes=1)
    split = jaccum.value_and_grad(loss, microbatch_size=2, trim=trim)
    assert_close(split(w, batch), jax.value_and_grad(loss)(w, batch), 1e-4)
