"""Where rows meet, only that operation runs on the whole batch."""

import cProfile
import inspect
import pstats

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from benchmarks import hlo
from tests.lower.models import assert_exact, auto, shapes, whole

RNG = np.random.default_rng(0)
P = {
    name: jnp.float32(RNG.normal(size=shape) / 20)
    for name, shape in {"up": (32, 256), "down": (256, 32), "out": (32, 2048)}.items()
}
X = jnp.float32(RNG.normal(size=(64, 16, 32)))
MANY = jax.ShapeDtypeStruct((4096, 16, 32), "float32")


def block(p, h):
    return h + jax.nn.gelu(h @ p["up"]) @ p["down"]


def share_of_memory(loss, **options):
    ours, theirs = (
        hlo.temporaries(jax.jit(f).lower(P, X).compile())
        for f in (auto(loss, 2, **options), whole(loss, **options))
    )
    return ours / theirs


def sorted_tokens(h):
    tokens = h.reshape(-1, 32)
    return tokens[jnp.argsort(tokens[:, 0] > 0)].reshape(h.shape)


MEETINGS = {
    "batch normalization": lambda h: jax.nn.standardize(h, (0, 1)),
    "branch": lambda h: lax.cond(jnp.isfinite(h).all(), lambda: h, lambda: 0 * h),
    "sort": sorted_tokens,
    "fewer rows": lambda h: h[1:] - h[:-1],
    "attention": lambda h: jax.nn.softmax(h[:, 0] @ h[:, 1].T)[:, :16, None] * h,
}


@pytest.mark.grid(name=["batch normalization", "sort"])
@pytest.mark.parametrize("name", MEETINGS)
def test_microbatches_resume_after_rows_have_met(name):
    def loss(p, x):
        return jnp.mean(block(p, block(p, MEETINGS[name](block(p, block(p, x))))) ** 2)

    assert_exact(loss, P, X, size=2, tol=1e-4)
    assert share_of_memory(loss) < 0.2


@pytest.mark.parametrize("metric", [jnp.std, lambda z: z[0, 0, 0]], ids=["std", "one"])
def test_a_logged_number_does_not_keep_the_logits(metric):
    def loss(p, x):
        logits = x @ p["out"]
        return jax.nn.logsumexp(logits, -1).mean(), metric(logits)

    assert_exact(loss, P, X, size=2, tol=1e-4, has_aux=True)
    assert share_of_memory(loss, has_aux=True) < 0.2


def test_a_stage_that_would_save_nothing_has_no_loop():
    def loss(p, x):
        scores = block(p, x).mean((1, 2))
        return jnp.tanh(scores - scores.mean()).var()

    assert (64,) in shapes(auto(loss, 2), P, X, primitive="tanh")


def normalized_layers(p, x):
    def layer(h, _):
        return block(p, h - h.mean(0)), None

    return lax.scan(layer, x, length=3)[0].mean()


def with_dropout(p, x, key):
    h = jnp.tanh(x @ p["up"])
    return jnp.mean((h * jax.random.bernoulli(key, 0.9, h.shape)) @ p["down"])


def line_of(fun, offset):
    return f"test_stages.py:{inspect.getsourcelines(fun)[1] + offset}\\b"


def test_a_lost_saving_is_named_by_its_bytes_its_line_and_a_remedy():
    message = rf'\d MiB.*{line_of(normalized_layers, 2)}.*reduction="mean"'
    with pytest.warns(UserWarning, match=message) as caught:
        jax.eval_shape(auto(normalized_layers, 2), P, MANY)
    assert [x.filename for x in caught] == [__file__]
    jax.eval_shape(auto(normalized_layers, 2), P, X[:8])  # That is too little to tell.


@pytest.mark.parametrize("size", [2, 64])
def test_random_numbers_that_cannot_be_drawn_in_parts_are_named(size):
    key = jax.random.key(0, impl="rbg")
    with pytest.warns(UserWarning, match=f"{line_of(with_dropout, 2)}.*key_argnums"):
        jax.eval_shape(auto(with_dropout, size), P, MANY, key)
    jax.eval_shape(auto(with_dropout, size, key_argnums=2), P, MANY, key)
    jax.eval_shape(auto(with_dropout, size), P, MANY, jax.random.key(0))


def calls_while_tracing(loss, params):
    with cProfile.Profile() as profile:
        jax.eval_shape(auto(loss, 2), params, X)
    stats = pstats.Stats(profile).stats
    return sum(x[1] for (path, *_), x in stats.items() if "/jaccum/" in path)


@pytest.mark.parametrize("meets", [False, True])
def test_tracing_is_linear_in_layers(meets):
    def loss(layers, x):
        for w in layers:
            x = jnp.tanh((x - x.mean(0) if meets else x) @ w)
        return x.mean()

    few, many = (calls_while_tracing(loss, [jnp.eye(32)] * n) for n in (4, 12))
    assert many < 5 * few


def test_tracing_is_linear_in_leaves_that_are_stacked():
    def loss(leaves, x):
        return jnp.mean(x * jnp.stack(leaves).sum(0))

    few, many = (calls_while_tracing(loss, [X[0, 0]] * n) for n in (20, 200))
    assert many < 12 * few


def test_layers_that_share_a_block_share_its_trace():
    shared = jax.jit(block)

    def loss(layers, x):
        for p in layers:
            x = shared(p, x)
        return x.mean()

    def functions(count):
        text = jax.jit(auto(loss, 2)).lower([P] * count, X).as_text()
        return text.count("stablehlo.tanh")

    assert functions(8) == functions(4)
