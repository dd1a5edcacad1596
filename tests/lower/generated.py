"""Random losses, which mix operations within a row with operations along the rows.

An axis is described by its factors, of which `None` is the number of rows. So a loss is
drawn once, and can then be called on any number of rows.
"""

import functools
import math
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaccum


def _waves(size):
    return jnp.cos(1.7 * jnp.arange(size))


def _along(values, x, axis):
    return jnp.expand_dims(values, [a for a in range(x.ndim) if a != axis])


def _with_backward(change):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, x), lambda x, g: (change(x, g),))
    return identity


def _clip(axis):
    def change(_, g):
        norm = jnp.sqrt(jnp.sum(g**2, axis, keepdims=True))
        return g * jnp.minimum(1, 0.02 / (norm + 1e-9))

    return _with_backward(change)


def _with_tangent(x, axis):
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvps(lambda t, _, x: jnp.cumsum(t * jnp.cos(x), axis))
    return identity(x)


def _scaled(x, a, clip):
    """A rule with a parameter, whose gradient sums over rows and may be clipped."""
    scale = jax.custom_vjp(lambda x, a: x * a)
    scale.defvjp(
        lambda x, a: (x * a, (x, a)),
        lambda saved, g: (
            g * saved[1],
            jnp.clip(jnp.sum(g * saved[0]), -0.01, 0.01)
            if clip
            else jnp.vdot(g, saved[0]),
        ),
    )
    return scale(x, a)


def _recurrent(x, a, axis):
    def step(h, x):
        h = jnp.tanh(a * h + x)
        return h, h

    x = jnp.moveaxis(x, axis, 0)
    return jnp.moveaxis(lax.scan(step, jnp.zeros_like(x[0]), x)[1], 0, axis)


def _mapped(x, a, axis):
    mapped = lax.map(lambda x: jnp.sin(a * x) + x.mean(), jnp.moveaxis(x, axis, 0))
    return jnp.moveaxis(mapped, 0, axis)


def _indexed(x, axis, write):
    """`x[arange(n), best]`, with `arange` along `axis`."""
    flat = jnp.moveaxis(x, axis, 0)
    shape, flat = flat.shape, flat.reshape(len(flat), -1)
    at = jnp.arange(len(flat)), jnp.argmax(flat + _waves(flat.shape[1]), 1)
    flat = flat.at[at].add(flat[:, 0]) if write else flat + flat[at][:, None]
    return jnp.moveaxis(flat.reshape(shape), 0, axis)


def _pooled(x, axis):
    window = [2 if a == axis else 1 for a in range(x.ndim)]
    return lax.reduce_window(x, 0.0, lax.add, window, [1] * x.ndim, "SAME")


def _padded(x, axis):
    widths = [(int(a == axis), 0) for a in range(x.ndim)]
    return lax.slice_in_dim(jnp.pad(x, widths), 0, x.shape[axis], axis=axis)


def _product(x, p, axis):
    size = x.shape[axis]
    w = jnp.resize(p["w"], (size, size)) / size**0.5
    return jnp.moveaxis(jnp.tensordot(x, w, (axis, 0)), -1, axis)


def _attended(x, axis):
    flat = jnp.moveaxis(x, axis, 0)
    shape, flat = flat.shape, flat.reshape(len(flat), -1)
    mixed = jax.nn.softmax(flat @ flat.T / flat.shape[1]) @ flat
    return jnp.moveaxis(mixed.reshape(shape), 0, axis)


KEY = np.array([0, 7], np.uint32)

# These keep the shape. Each takes the activations, the parameters and an axis.
STEPS = {
    "tanh": lambda x, p, _: jnp.tanh(x * p["a"] + p["b"]),
    "relu": lambda x, p, _: jax.nn.relu(x + p["b"]) + 0.3 * x,
    "product": _product,
    "softmax": lambda x, _, a: 2 * jax.nn.softmax(x, a),
    "centre": lambda x, _, a: x - 0.7 * x.mean(a, keepdims=True),
    "variance": lambda x, _, a: x / jnp.sqrt(x.var(a, keepdims=True) + 1),
    "largest": lambda x, _, a: x - 0.5 * x.max(a, keepdims=True),
    "largest of all": lambda x, _, a: x - 0.5 * x.max(),
    "cumsum": lambda x, _, a: jnp.sin(jnp.cumsum(x, a)),
    "sort": lambda x, _, a: jnp.sort(x, a),
    "flip": lambda x, _, a: x + 0.5 * jnp.flip(x, a),
    "roll": lambda x, _, a: x + 0.5 * jnp.roll(x, 1, a),
    "shift": lambda x, _, a: x + _padded(x, a),
    "pool": lambda x, _, a: _pooled(x, a) / 2,
    "take": lambda x, _, a: x + jnp.take(x, jnp.arange(x.shape[a]) // 2, a) / 2,
    "first": lambda x, _, a: x + lax.index_in_dim(x, 0, a) / 2,
    "argsort": lambda x, _, a: x + jnp.take_along_axis(x, jnp.argsort(x, a), a) / 2,
    "read": lambda x, _, a: _indexed(x, a, write=False),
    "write": lambda x, _, a: _indexed(x, a, write=True),
    "positions": lambda x, _, a: x + _along(_waves(x.shape[a]), x, a),
    "constant": lambda x, _, a: x + _along(np.linspace(0, 1, x.shape[a]), x, a),
    "parameters": lambda x, p, a: x + _along(jnp.resize(p["w"], x.shape[a]), x, a),
    "literal": lambda x, _, a: x * min(x.shape[a], 3) / 3,
    "count": lambda x, _, a: x + 1 / x.shape[a],
    "noise": lambda x, _, a: x + jax.random.normal(KEY, x.shape) / 3,
    "keys": lambda x, _, a: (
        x + _along(jax.vmap(jax.random.normal)(jax.random.split(KEY, x.shape[a])), x, a)
    ),
    "counts": lambda x, _, a: x + jnp.sum(x > 0.1, a, keepdims=True) / 7,
    "count of all": lambda x, _, a: x + jnp.sum(x > 0.1) / 50,
    "histogram": lambda x, _, a: (
        x + jnp.bincount(jnp.int8(x.ravel() > 0), length=2)[1] / 50
    ),
    "attention": lambda x, _, a: x + _attended(x, a),
    "recurrent": lambda x, p, a: _recurrent(x, p["a"], a),
    "map": lambda x, p, a: _mapped(x, p["a"], a),
    "stop": lambda x, _, a: x - lax.stop_gradient(x.mean(a, keepdims=True)) / 2,
    "clip": lambda x, _, a: _clip(a)(x),
    "global clip": lambda x, _, a: _clip(None)(x),
    "clipped parameter": lambda x, p, _: x * _clip(None)(p["a"]),
    "flipped gradient": lambda x, _, a: _with_backward(lambda _, g: jnp.flip(g, a))(x),
    "injection": lambda x, _, a: _with_backward(lambda x, g: g + x / x.size)(x),
    "tangent": lambda x, _, a: _with_tangent(x, a),
    "rule": lambda x, p, _: _scaled(x, p["a"], clip=False),
    "clipping rule": lambda x, p, _: _scaled(x, p["a"], clip=True),
}


def _layers(step, pair, p, counts=False):
    """A scan that also sums an auxiliary loss over its layers."""

    def layer(carry, scale):
        x, side = step(carry[0], p)
        x = jnp.tanh(x * scale)
        return ((x, side), carry[1] + jnp.mean(x**2)), jnp.sum(x > 0) if counts else 0

    (pair, total), positive = lax.scan(layer, (pair, 0.0), p["w"][:2])
    return pair, total + positive.sum() / 10


def _branch(condition, step, pair, p):
    return lax.cond(condition, step, lambda pair, _: pair, pair, p), 0


# Each runs a step on the activations and the data beside them, and gives an extra loss.
WRAPPERS = {
    "nothing": lambda step, pair, p: (step(pair, p), 0),
    "jit": lambda step, pair, p: (jax.jit(step)(pair, p), 0),
    "checkpoint": lambda step, pair, p: (jax.checkpoint(step)(pair, p), 0),
    "cond": lambda step, pair, p: _branch(p["a"] > 0, step, pair, p),
    "cond on rows": lambda step, pair, p: _branch(pair[0].sum() > 0, step, pair, p),
    "layers": _layers,
    "counting layers": functools.partial(_layers, counts=True),
}
FIXED = {"a": np.float32(0.8), "b": np.float32(0.2), "w": np.float32([0.5, -1, 0.3])}
# Along another axis than the rows', these keep the promise of `rowwise`.
PROMISED = (
    "tanh",
    "product",
    "softmax",
    "variance",
    "sort",
    "clip",
    "rule",
    "recurrent",
)


def _step(rng, axis, is_within, names):
    """A step on the activations, or on data that never meets a parameter."""
    name, on_side, mixes = (
        rng.choice(names),
        rng.random() < 0.35,
        rng.random() < 0.5,
    )
    change = STEPS[name]
    if is_within and rng.random() < 0.2:
        name = rng.choice(PROMISED)
        name, change = f"rowwise {name}", jaccum.rowwise()(STEPS[name])

    def step(pair, p):
        x, side = pair
        if on_side:
            side = change(side, jax.tree.map(jnp.asarray, FIXED), axis)
        x = jnp.tanh(x * p["a"]) if on_side else change(x, p, axis)
        return x + jnp.sin(side) * x / 2 if mixes else x, side

    wrapper = rng.choice([*WRAPPERS, *["nothing"] * 4])
    name += f"{' of the data' * on_side} along {axis} in {wrapper}"
    return functools.partial(WRAPPERS[wrapper], step), name


def _reshaping(rng, axes, axis):
    """An operation that changes the shape, and the axes after it."""
    kind = rng.choice(
        ["move", "merge", "merge", "part", "join", "stack", "half", "sum"]
    )
    new, factors = list(axes), axes[axis]
    size = math.prod(n or 1 for group in axes for n in group)
    if kind == "merge" and axis + 1 < len(axes):
        new[axis : axis + 2] = [factors + axes[axis + 1]]
        return lambda x: lax.collapse(x, axis, axis + 2), new
    if kind == "part" and len(factors) > 1 and len(axes) < 4:
        # The factors may come apart in another order than they were merged in.
        factors = rng.sample(factors, len(factors)) if rng.random() < 0.3 else factors
        new[axis : axis + 1] = parts = factors[:1], factors[1:]
        sizes = [-1 if None in part else math.prod(part) for part in parts]
        return lambda x: x.reshape(*x.shape[:axis], *sizes, *x.shape[axis + 1 :]), new
    if kind == "join" and size < 100:
        new[axis] = [2, *factors]
        return lambda x: jnp.concatenate([x, jnp.sin(x)], axis), new
    if kind == "stack" and size < 100 and len(axes) < 4:
        new.insert(axis, [2])
        return lambda x: jnp.stack([x, jnp.cos(x)], axis), new
    if kind == "half" and 2 in factors and len(factors) > 1:
        new[axis] = list(factors)
        new[axis].remove(2)
        return lambda x: functools.reduce(jnp.subtract, jnp.split(x, 2, axis)), new
    if kind == "sum" and len(axes) > 1 and None not in factors:
        del new[axis]
        return lambda x: jnp.tanh(x.sum(axis)), new
    new.insert(0, new.pop(axis))
    return lambda x: jnp.moveaxis(x, axis, 0), new


ENDINGS = {
    "mean": lambda x, b: jnp.mean(x**2),
    "in order": lambda x, b: jnp.vdot(x.ravel(), _waves(x.size)) / x.size**0.5,
    "masked": lambda x, b: jnp.sum(x**2 * (x > 0)) / b["mask"].sum(),
    "root": lambda x, b: jnp.sqrt(jnp.mean(x**2)),
    "hardest": lambda x, b: lax.top_k(x.ravel(), 3)[0].mean(),
    "sum": lambda x, b: jnp.sum(x**2) / 50,
    "where": lambda x, b: jnp.mean(x**2, where=x > -0.3),
    "guarded": lambda x, b: jnp.sum(x**2) / jnp.maximum(b["mask"].sum(), 2) / 9,
    "by size": lambda x, b: jnp.sum(x**2 / x.size),
    "two counts": lambda x, b: jnp.mean(x**2) + x.sum() / (b["mask"].sum() + 1e-8),
    "one count": lambda x, b: (x.sum() + 0.1 * jnp.sum(x**2)) / (2 * b["mask"].sum()),
    "two means": lambda x, b: jnp.mean(x**2) / b["mask"].mean(),
    "product": lambda x, b: jnp.mean(x**2) * b["mask"].mean(),
}
METRICS = {
    "largest": jnp.max,
    "spread": jnp.std,
    "count": lambda x: jnp.sum(x > 0.123),
    "any": lambda x: jnp.any(x > 1.234),
    "histogram": lambda x: jnp.zeros(2).at[jnp.int32(x > 0.123)].add(1).astype(int),
    "entry": lambda x: x.ravel()[1],
    "median": jnp.median,
    "by column": lambda x: x.mean(0),
}


def draw(seed, in_parts=False):
    """Returns a loss with `aux`, its arguments, a microbatch size, and what it does.

    A loss for a batch that comes `in_parts`, as calls or replicas, seldom mixes rows.
    It has no `aux` with rows and no draw, which would be each call's own.
    """
    rng = random.Random(seed)
    rows, stays = (6, 0.9) if in_parts else (rng.choice([4, 5, 6]), 0.6)
    kinds = [x for x in STEPS if not (in_parts and x in ("noise", "keys"))]
    widths = [rng.choice([2, 3, rows, 2 * rows]), rng.choice([2, 3, rows])]
    axes, steps, names = [[None], *([n] for n in widths)], [], []
    in_order = True
    for _ in range(rng.randint(1, 3) if in_parts else rng.randint(2, 7)):
        within = [i for i, factors in enumerate(axes) if None not in factors]
        axis = rng.choice(
            within if within and rng.random() < stays else range(len(axes))
        )
        if rng.random() < 0.4:
            change, axes = _reshaping(rng, axes, axis)
            steps.append(lambda pair, _, f=change: (jax.tree.map(f, pair), 0))
            names.append(str(axes))
        else:
            # Once axes were merged, their factors may not say where the rows are.
            is_within = axis in within and in_order
            step, name = _step(rng, axis, is_within, kinds)
            steps.append(step)
            names.append(name)
        in_order &= all(len(x) == 1 for x in axes)
    ending, start = rng.choice(list(ENDINGS)), rng.choice([0, 0, 0, 1, 2])
    metric = rng.choice(list(METRICS)[:5] if in_parts else list(METRICS))

    def loss(p, batch):
        x, extra = batch["x"] * batch["mask"][:, None, None] + batch["x"] / 2, 0
        side = jnp.cos(3 * batch["x"])
        for i, step in enumerate(steps):
            (x, side), more = step((x * p["a"] if i == start else x, side), p)
            extra += more
        x += p["b"] * side
        aux = METRICS[metric](x), side.sum(), *[x] * (not in_parts)
        return ENDINGS[ending](x, batch) + extra, aux

    data = np.random.default_rng(seed)
    params = {"a": 0.9, "b": 0.1, "w": data.normal(size=7)}
    batch = {"x": data.normal(size=(rows, *widths)), "mask": np.arange(rows) % 3 != 1}
    args = jax.tree.map(np.float32, (params, batch))
    size = rng.randint(1, rows - 1)
    return (
        loss,
        jax.tree.map(jnp.asarray, args),
        size,
        [rows, widths, *names, ending, metric],
    )
