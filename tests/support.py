"""A small masked regression, and the big-batch oracle that tests compare with."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType

import jaccum


def make_params(seed=0):
    rng = np.random.default_rng(seed)
    shapes = {"w": (6, 8), "v": (8, 2), "b": (2,)}
    return {
        k: jnp.asarray(rng.normal(size=s) / 2, "float32") for k, s in shapes.items()
    }


def make_batch(rows, seed=0):
    rng = np.random.default_rng(seed + 1000)
    return {
        "x": rng.normal(size=(rows, 6)).astype("float32"),
        "y": rng.normal(size=(rows, 2)).astype("float32"),
        "mask": rng.choice([0, 1, 1, 3], rows).astype("float32"),
    }


def errors(params, batch):
    prediction = jnp.tanh(batch["x"] @ params["w"]) @ params["v"] + params["b"][None]
    return jnp.sum((prediction - batch["y"]) ** 2, axis=1)


def plain_loss(params, batch):
    """The oracle's loss, which uses nothing from jaccum."""
    total = jnp.sum(batch["mask"])
    return jnp.sum(batch["mask"] * errors(params, batch)) / jnp.where(total, total, 1)


def weighted_loss(params, batch):
    return jaccum.reduce_loss(errors(params, batch), batch["mask"])


plain_grad = jax.jit(jax.grad(plain_loss))


def concat(batches):
    return jax.tree.map(lambda *parts: np.concatenate(parts), *batches)


def train_on_big_batches(inner, params, batches):
    state = inner.init(params)
    for batch in batches:
        updates, state = inner.update(plain_grad(params, batch), state, params)
        params = optax.apply_updates(params, updates)
    return params


def train_step(tx):
    """`step((params, state), batch)` for any `accumulate`."""

    def step(carry, batch):
        params, state = carry
        value, grads = jax.value_and_grad(plain_loss)(params, batch)
        weight = batch["mask"].sum()
        updates, state = tx.update(grads, state, params, weight=weight, value=value)
        return (optax.apply_updates(params, updates), state), state.updated

    return step


def make_mesh(explicit=False, **sizes):
    types = (AxisType.Explicit if explicit else AxisType.Auto,) * len(sizes)
    devices = jax.devices("cpu")[: np.prod(list(sizes.values()))]
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), types, devices=devices)


def shard(mesh, tree):
    """Along axis 0, over devices that may belong to other processes."""

    def put(x):
        sharding, x = jax.NamedSharding(mesh, jax.P("data")), np.asarray(x)
        return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)

    return jax.tree.map(put, tree)


def per_replica(fun, mesh, axes="data", check_vma=True):
    """`shard_map` over a leading replica axis, as `pmap` does."""

    def body(*args):
        result = fun(*jax.tree.map(lambda x: x[0], args))
        return jax.tree.map(lambda x: x[None], result)

    spec = jax.P(axes)
    return jax.jit(
        jax.shard_map(
            body, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=check_vma
        )
    )


MAPS = {
    "pmap": lambda fun: jax.pmap(fun, "data", devices=jax.devices("cpu")[:4]),
    "checked": lambda fun: per_replica(fun, make_mesh(data=4)),
    "unchecked": lambda fun: per_replica(fun, make_mesh(data=4), check_vma=False),
    "vmap": lambda fun: jax.jit(jax.vmap(fun, axis_name="data")),
}


def by_replica(batch, n=4):
    return jax.tree.map(lambda x: x.reshape(n, -1, *x.shape[1:]), batch)


def replica(tree, i=0):
    return jax.tree.map(lambda x: np.asarray(x)[i], tree)


def assert_close(actual, expected, tol=1e-5):
    chex.assert_trees_all_close(*jax.device_get((actual, expected)), rtol=tol, atol=tol)


def assert_same(actual, expected):
    chex.assert_trees_all_equal(*jax.device_get((actual, expected)))


def memory_spaces(fun, *args):
    """Where `fun` puts its results. JAX 0.10's CPU back end has it in types alone."""
    return {x.memory_space for x in jax.make_jaxpr(fun)(*args).out_avals}


def pretend(monkeypatch, platform):
    """Runs another back end's branches on this one."""

    def choose(*args, default, **branches):
        return branches.get(platform, default)(*args)

    monkeypatch.setattr(jax.lax, "platform_dependent", choose)
