"""A small language model, losses as people write them, and what to assert of them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import jaccum
from jaccum._jaxpr import jaxprs
from tests.support import assert_close

LENGTH, WIDTH, VOCABULARY = 3, 4, 5


def make_params():
    rng = np.random.default_rng(0)
    shapes = {"layers": (2, WIDTH, WIDTH), "table": (VOCABULARY, WIDTH), "scale": ()}
    shapes["out"] = (WIDTH, VOCABULARY)
    return {k: jnp.asarray(rng.normal(size=s), "float32") for k, s in shapes.items()}


def make_batch(rows=7, seed=0, length=LENGTH):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, length + 1, (rows, 1))
    batch = {
        "tokens": rng.integers(0, VOCABULARY, (rows, length)),
        "labels": rng.integers(0, VOCABULARY, (rows, length)),
        "mask": np.float32(np.arange(length) < lengths),
        "reward": rng.normal(size=rows),
    }
    return jax.tree.map(jnp.asarray, batch)


def encode(p, x):
    layer = jax.checkpoint(lambda h, w: (jnp.tanh(h @ w), None))
    return lax.scan(layer, x, p["layers"])[0]


def logits(p, b):
    return encode(p, p["table"][b["tokens"]]) @ p["out"]


def token_losses(p, b):
    return optax.softmax_cross_entropy_with_integer_labels(logits(p, b), b["labels"])


def plain_mean(p, b):
    return token_losses(p, b).mean()


def masked_mean(p, b):
    return jnp.sum(token_losses(p, b) * b["mask"]) / jnp.maximum(b["mask"].sum(), 1)


def weighted(p, b):
    return jaccum.reduce_loss(token_losses(p, b), b["mask"])


def with_z_loss(p, b):
    z, mask = logits(p, b), b["mask"]
    losses = optax.softmax_cross_entropy_with_integer_labels(z, b["labels"])
    z_loss = jnp.sum(jax.nn.logsumexp(z, -1) ** 2 * mask) / mask.sum()
    return losses.mean(where=mask > 0) + 0.1 * z_loss


def with_penalty(p, b):
    penalty = 0.01 * optax.tree.norm(p, squared=True)
    return masked_mean(p, b) + penalty + jnp.mean(b["reward"] * p["scale"])


def advantages(p, b):
    advantage = (b["reward"] - b["reward"].mean()) / b["reward"].std()
    return jnp.mean((token_losses(p, b) * b["mask"]).sum(1) * advantage)


def in_batch_negatives(p, b):
    z = logits(p, b)
    scores = z[:, 0] @ z[:, 1].T * jnp.exp(p["scale"])
    labels = jnp.arange(len(z))
    return optax.softmax_cross_entropy_with_integer_labels(scores, labels).mean()


def auto(fun, size=3, **options):
    return jaccum.value_and_grad(fun, microbatch_size=size, **options)


def whole(fun, **options):
    return jax.jit(jax.value_and_grad(fun, **options))


def assert_exact(fun, *args, size=3, tol=2e-5, **options):
    args = args or (make_params(), make_batch())
    expected = whole(fun, has_aux=options.get("has_aux", False))(*args)
    got = auto(fun, size, **options)(*args)
    assert jax.tree.map(jnp.result_type, got) == jax.tree.map(jnp.result_type, expected)
    assert_close(got, expected, tol)


def shapes(fun, *args, primitive=None):
    """The shapes that `fun` makes, once JAX has dropped what is unused."""
    from jax.interpreters import partial_eval

    jaxpr = jax.make_jaxpr(fun)(*args).jaxpr
    jaxpr, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return [
        x.aval.shape
        for eqn in jaxprs.walk(jaxprs.program(jaxpr))
        for x in eqn.outvars
        if primitive in (None, jaxprs.name(eqn))
    ]


def assert_splits(fun, *args, size=3, rows=7, primitive="tanh", tol=2e-5, **options):
    """Exact, and the model's `primitive` never sees the whole batch."""
    args = args or (make_params(), make_batch())
    assert_exact(fun, *args, size=size, tol=tol, **options)
    made = shapes(auto(fun, size, **options), *args, primitive=primitive)
    assert made
    assert not any(n % rows == 0 for shape in made for n in shape)
