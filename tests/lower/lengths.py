"""Losses that use the length, and whose padding is masked wherever it is read."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

FULL, KEY = 8, jax.random.key(0)
LENGTHS = np.array([3, 8, 1, 4, 2, 3])
PARAMS = {"w": np.float32(0.7), "table": np.sin(np.arange(FULL, dtype="float32") + 1)}


def make_batch(side):
    mask = np.float32(np.arange(FULL) < LENGTHS[:, None])
    x = np.random.default_rng(0).normal(size=mask.shape).astype("float32")
    return {"x": x, "mask": mask if side == "right" else mask[:, ::-1]}


def length(x):
    return x.shape[1]


def positions(x):
    return jnp.arange(length(x))[None]


def counting_scan(p, h, m):
    def step(carry, x):
        return carry + 1, x * carry

    return lax.scan(step, 1.0, h.T)[1].T, m


def masked_scan(p, h, m):
    def step(carry, given):
        new = jnp.where(given[1] > 0, jnp.sin(carry + given[0]), carry)
        return new, new

    return lax.scan(step, jnp.zeros(len(h)), (h.T, m.T))[1].T, m


def attention(p, h, m):
    allowed = jnp.tri(length(h), dtype=bool)[None] & (m[:, None] > 0)
    weights = jax.nn.softmax(jnp.where(allowed, h[:, None] * h[..., None], -1e9))
    return jnp.einsum("nqk,nk->nq", weights, h), m


def by_index(h):
    return h[:, length(h) - 1 - jnp.arange(length(h))]


def by_loop(p, h, m):
    def step(i, total):
        return total + (h * m)[:, i] * i

    return h + lax.fori_loop(0, length(h), step, jnp.zeros(len(h)))[:, None], m


def last(h, m):
    index = length(m) - 1 - jnp.argmax(m[:, ::-1], 1)
    return h[jnp.arange(len(h)), index][:, None]


def of_values(fun):
    return lambda p, h, m: (fun(h, m), m)


def of_both(fun):
    return lambda p, h, m: (fun(h), fun(m))


# Each takes the parameters, some values and their mask, and gives the last two anew.
STEPS = {
    "added length": of_values(lambda h, m: h + length(h) / 8),
    "length in an array": of_values(lambda h, m: h / jnp.full(h.shape, length(h))),
    "length as a power": of_values(lambda h, m: jnp.cos(h) ** length(h)),
    "arange": of_values(lambda h, m: h + positions(h) / length(h)),
    "arange backwards": of_values(lambda h, m: h * positions(h)[:, ::-1] / 4),
    "linspace": of_values(lambda h, m: h * jnp.linspace(1, 2, length(h))[None]),
    "NumPy table": of_values(lambda h, m: h * np.linspace(1, 2, length(h))[None]),
    "table": lambda p, h, m: (h + p["table"][: length(h)][None], m),
    "end of a table": lambda p, h, m: (h + p["table"][-length(h) :][None], m),
    "entry of a table": lambda p, h, m: (h + p["table"][length(h) - 1], m),
    "sum of ones": of_values(lambda h, m: h / jnp.ones_like(h).sum(1, keepdims=True)),
    "count of padding": of_values(lambda h, m: h + (1 - m).sum(1, keepdims=True) / 8),
    "sum of arange": of_values(lambda h, m: h + positions(h).sum() / 28),
    "running ones": of_values(lambda h, m: h + jnp.cumsum(jnp.ones_like(h), 1) / 8),
    "running mask": of_values(lambda h, m: h + jnp.cumsum(m, 1) / 8),
    "running sum": of_values(lambda h, m: jnp.cumsum(h * m, 1)),
    "row's variance": of_values(lambda h, m: h + jnp.var(h * m, 1, keepdims=True)),
    "first position": of_values(lambda h, m: h + jnp.argmax(m, 1)[:, None] / 8),
    "last value": of_values(lambda h, m: h + last(h, m)),
    "noise": of_values(lambda h, m: h + jax.random.normal(KEY, h.shape)),
    "shared noise": of_values(lambda h, m: h * jax.random.normal(KEY, h[:1].shape)),
    "centered": of_values(lambda h, m: h - (h * m).sum() / (m.sum() + 1)),
    "centered by position": of_values(lambda h, m: h - (h * m).mean(0)[None]),
    "sorted": lambda p, h, m: (jnp.sort(h * m, 1), jnp.ones_like(m)),
    "reversed": of_both(lambda x: x[:, ::-1]),
    "reversed by index": of_both(by_index),
    "rolled on": of_both(lambda x: jnp.roll(x, 1, 1)),
    "rolled back": of_both(lambda x: jnp.roll(x, -1, 1)),
    "without the first": of_both(lambda x: x[:, 1:]),
    "without the last": of_both(lambda x: x[:, :-1]),
    "shifted": of_both(lambda x: jnp.pad(x, [(0, 0), (1, 0)])[:, :-1]),
    "doubled": of_both(lambda x: jnp.concatenate([x, x], 1)),
    "appended": of_both(lambda x: jnp.concatenate([x, jnp.ones((len(x), 1))], 1)),
    "flattened": of_both(lambda x: jnp.abs(x.ravel()).reshape(x.shape)),
    "counting scan": counting_scan,
    "masked scan": masked_scan,
    "loop by index": by_loop,
    "attention": attention,
}
# The sides of padding for which a step keeps `trim` from cutting.
NOT_CUT = {
    "length as a power": ["left", "right"],
    "linspace": ["right"],
    "sum of arange": ["left", "right"],
    "sorted": ["left", "right"],
    "reversed by index": ["left", "right"],
    "doubled": ["left", "right"],
    "counting scan": ["left"],
}
ENDINGS = {
    "masked mean": lambda h, m: jnp.sum(jnp.sin(h) * m) / m.sum(),
    "mean": lambda h, m: jnp.mean(jnp.sin(h) * m),
    "deviation": lambda h, m: jnp.std(h * m),
    "by position": lambda h, m: jnp.sum(jnp.cos((h * m).sum(0)) * positions(h)[0]),
    "sorted rows": lambda h, m: jnp.sum(jnp.sort(h * m + 1, 0)[-2] * positions(h)[0]),
}


def loss(*steps, ending="masked mean"):
    def fun(p, b):
        h, m = jnp.tanh(p["w"] * b["x"]), b["mask"]
        for name in steps:
            h, m = STEPS[name](p, h, m)
        return ENDINGS[ending](h, m)

    return fun


def generate(seed):
    """Some steps, an ending and a side."""
    rng = np.random.default_rng(seed)
    names = [x for x in STEPS if len(NOT_CUT.get(x, ())) < 2]
    steps = rng.choice(names, rng.integers(2, 5)).tolist()
    if "appended" in steps:  # The table has no more entries.
        steps = [x for x in steps if "table" not in x]
    return steps, str(rng.choice(list(ENDINGS))), str(rng.choice(["left", "right"]))
