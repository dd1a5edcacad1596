"""Random heads, of which many let positions meet, against the whole batch."""

import random

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaccum
from tests.support import assert_close
from tests.tiles import heads
from tests.tiles.heads import cross_entropy, picked
from tests.tiles.test_work import tile_loops


def _also(move):
    """Moves the labels' and the mask's positions as it does the logits'."""
    return lambda p, z, y, m: tuple(map(move, (z, y, m)))


def _logits(change):
    return lambda p, z, y, m: (change(p, z, y, m), y, m)


def _long(z):
    return z.ndim == 3 and z.shape[1] > 3


ON_LOGITS = [
    _logits(lambda p, z, y, m: z + p["bias"][: z.shape[-1]]),
    _logits(lambda p, z, y, m: jnp.tanh(z) * p["temperature"]),
    _logits(lambda p, z, y, m: z / (1 + m[..., None])),
    _logits(lambda p, z, y, m: z * (1 + y[:1, ..., None] % 2)),
    _logits(lambda p, z, y, m: z - 0.5 * jax.nn.one_hot(y, z.shape[-1])),
    _logits(lambda p, z, y, m: jax.nn.log_softmax(z)),
    _logits(lambda p, z, y, m: jax.nn.softplus(z)),
    _logits(lambda p, z, y, m: jax.checkpoint(jnp.sin)(z)),
    _logits(lambda p, z, y, m: jnp.cumsum(z, -1) / 4),
    _logits(lambda p, z, y, m: z[..., ::-1]),
    _logits(lambda p, z, y, m: z[..., 1:]),
    _logits(lambda p, z, y, m: z + lax.stop_gradient(z.max(-1, keepdims=True))),
    _logits(
        lambda p, z, y, m: z * lax.broadcasted_iota(z.dtype, z.shape, z.ndim - 2) / 9
    ),
    _logits(lambda p, z, y, m: z.at[..., 0].set(-3.0)),
    _logits(lambda p, z, y, m: z + jax.random.normal(jax.random.key(0), z.shape)),
    _logits(lambda p, z, y, m: lax.cond(p["temperature"] > 0, jnp.sin, jnp.cos, z)),
    _also(lambda x: x[:, 1:] if x.shape[1:2] in [(7,), (6,)] else x),
    lambda p, z, y, m: (z[:, :-1], y[:, 1:], m[:, 1:]) if _long(z) else (z, y, m),
    lambda p, z, y, m: (z[:, ::2], y[:, ::2], m[:, ::2]) if _long(z) else (z, y, m),
    lambda p, z, y, m: (z.reshape(-1, z.shape[-1]), y.ravel(), m.ravel()),
    lambda p, z, y, m: (z.swapaxes(0, 1), y.T, m.T) if _long(z) else (z, y, m),
    # In these, positions meet.
    _logits(lambda p, z, y, m: z + jnp.roll(z, 1, -2)),
    _logits(lambda p, z, y, m: z - z.mean(-2, keepdims=True)),
    _logits(lambda p, z, y, m: z + z[..., :1, :]),
    _logits(lambda p, z, y, m: z.swapaxes(-1, -2).reshape(z.shape)),
]
REDUCTIONS = [
    lambda z, y: cross_entropy(z, y),
    lambda z, y: -picked(jax.nn.softmax(z), y),
    lambda z, y: jnp.take_along_axis(z, 2 * y[..., None] - 9, -1, mode="clip")[..., 0],
    lambda z, y: jnp.take_along_axis(z, 2 * y[..., None], -1, fill_value=1.0)[..., 0],
    lambda z, y: z[(*jnp.indices(y.shape, sparse=True), y)],
    lambda z, y: z[..., 3] * z.var(-1),
    lambda z, y: lax.top_k(z, 2)[0].sum(-1),
    lambda z, y: picked(z, z.argmax(-1)),
    lambda z, y: jax.nn.logsumexp(z, -1) ** 2 / 9,
]
ENDINGS = [
    lambda x, m: (x * m).sum() / jnp.maximum(m.sum(), 1),
    lambda x, m: jnp.where(m > 0, x, 0).sum() / 9,
    lambda x, m: jnp.where(m > 0, 0.5, x).mean(),
    lambda x, m: jnp.where(m == 0, x, 0).mean(),
    lambda x, m: jnp.mean(x * m + (1 - m) * x**2),
    lambda x, m: jnp.mean(x * m + 1),
    lambda x, m: jnp.exp(x * m / 9).mean(),
    lambda x, m: jnp.mean(jnp.log(1e-3 + x**2) * m),
    lambda x, m: jnp.tanh((x * m).sum(-1) / 9).mean(),
    lambda x, m: jnp.mean((x - x.mean()) ** 2 * m),
    lambda x, m: jnp.mean(jnp.diff(x) ** 2),
    lambda x, m: jnp.mean(x, where=m > 0) if m.size > 16 else x.mean(),
]


def generate(seed):
    """A loss with a metric, and the options to run it with."""
    rng = random.Random(seed)
    steps = rng.choices(ON_LOGITS, k=rng.randrange(4))
    ends = [(rng.choice(REDUCTIONS), rng.choice(ENDINGS)) for _ in range(3)]
    second = rng.choice([0, 1])

    def loss(p, b):
        z, y, m = heads.logits(p, b), b["y"] % 40, b["mask"]
        for step in steps:
            z, y, m = step(p, z, y, m)
        first, other, metric = (end(reduce(z, y), m) for reduce, end in ends)
        return first + other if second else first, metric

    size, tile = rng.choice([None, None, 1, 3, 4]), rng.choice([1, 3, 5, 16])
    return loss, {"microbatch_size": size, "tile_size": tile, "has_aux": True}


def is_tiled_and_right(seed):
    loss, options = generate(seed)
    args, ours = (
        (heads.make_params(), heads.make_batch()),
        jaccum.value_and_grad(loss, **options),
    )
    assert_close(
        ours(*args), jax.jit(jax.value_and_grad(loss, has_aux=True))(*args), 1e-4
    )
    return bool(tile_loops(ours, *args))


@pytest.mark.grid(first=[0])
@pytest.mark.parametrize("first", range(0, 40, 4))
def test_random_heads_give_the_whole_batch(first):
    found = [is_tiled_and_right(seed) for seed in range(first, first + 4)]
    assert any(found)
