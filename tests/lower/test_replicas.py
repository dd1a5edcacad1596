"""Meshes and mapped replicas."""

from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaccum
from benchmarks import hlo, processes
from tests.lower import models
from tests.lower.models import auto, make_batch, make_params, whole
from tests.support import MAPS, assert_close, by_replica, make_mesh, replica

P, B = make_params(), make_batch(12)


def on_mesh(p, b):
    return jax.device_put(p, jax.P()), jax.device_put(b, jax.P("data"))


def sharded_logits(p, b):
    """As models on a mesh are written: they name the axis of the batch."""
    if jax.sharding.get_abstract_mesh().explicit_axes:
        x = p["table"].at[b["tokens"]].get(out_sharding=jax.P("data"))
    else:
        x = jax.lax.with_sharding_constraint(p["table"][b["tokens"]], jax.P("data"))
    return jax.nn.relu(models.encode(p, x)) @ p["out"]


def sharded_masked(p, b):
    z = sharded_logits(p, b)
    advantage = b["reward"] - b["reward"].mean()
    losses = jnp.where(b["mask"] > 0, jax.nn.logsumexp(z, -1), 0) * advantage[:, None]
    return losses.sum() / b["mask"].sum() + p["scale"] ** 2, z.argmax(-1)


def sharded_spread(p, b):
    z = sharded_logits(p, b)
    z += jax.random.normal(jax.random.key(0), z.shape)
    return jnp.std(z.reshape(-1, 5)[:, 0] ** 2), z.max()


@pytest.mark.grid
@pytest.mark.parametrize("explicit", [False, True], ids=["auto", "explicit"])
@pytest.mark.parametrize("axis_name", [None, "data"])
@pytest.mark.parametrize("loss", [sharded_masked, sharded_spread])
def test_on_a_mesh_the_batch_is_all_replicas_rows(explicit, axis_name, loss):
    size = 2 if axis_name else 8
    with jax.set_mesh(make_mesh(explicit, data=4)):
        args = on_mesh(P, B)
        got = auto(loss, size, axis_name=axis_name, has_aux=True)(*args)
        assert_close(got, whole(loss, has_aux=True)(*args))


@pytest.mark.parametrize(("axis_name", "size"), [(None, 1), ("data", 3)])
def test_beside_an_explicit_model_axis(axis_name, size):
    def loss(w, x):
        h = jax.nn.relu(x @ w)
        return jnp.std(h) + jnp.sum(w**2) * h.max(), h

    with jax.set_mesh(make_mesh(True, data=2, model=2)):
        w = jax.device_put(np.asarray(P["layers"])[0], jax.P(None, "model"))
        x = jax.device_put(
            np.float32(np.cos(np.arange(32))).reshape(8, 4), jax.P("data")
        )
        models.assert_exact(loss, w, x, size=size, axis_name=axis_name, has_aux=True)


def test_gradients_cross_devices_once():
    params = {"w": jnp.ones((64, 64))}

    def loss(p, b):
        return jnp.std(jnp.tanh(b["x"] @ p["w"]).sum(1))

    with jax.set_mesh(make_mesh(data=4)):
        args = on_mesh(params, {"x": jnp.ones((16, 64))})
        compiled = jax.jit(auto(loss, 1, axis_name="data")).lower(*args).compile()
    assert 1 <= hlo.work(compiled).communicated / hlo.nbytes(params) < 1.1


def test_a_batch_that_the_replicas_do_not_divide():
    with jax.set_mesh(make_mesh(data=4)):
        models.assert_exact(models.advantages, P, make_batch(7), axis_name="data")


@pytest.mark.grid(name=["pmap", "checked"])
@pytest.mark.parametrize("name", MAPS)
@pytest.mark.parametrize("size", [2, None])
def test_mapped_replicas_are_exact_for_a_loss(name, size):
    def loss(p, b, count):
        z = models.logits(p, b)
        return models.weighted(p, b), count + len(z), (z, z.mean())

    options = {"state_argnum": 2, "state_reduction": "sum", "has_aux": True}
    grad_fn = auto(loss, size, axis_name="data", **options)
    (value, count, (z, mean)), grads = MAPS[name](lambda b: grad_fn(P, b, 5))(
        by_replica(B)
    )
    assert_close(replica((value.value, grads), 3), whole(models.masked_mean)(P, B))
    assert_close(z.reshape(12, 3, 5), models.logits(P, B))
    assert_close(replica((count, mean, value.weight)), (17, z.mean(), B["mask"].sum()))


def on_replicas(name, loss, *args, size=2, **options):
    grad_fn = auto(loss, size, axis_name="data", **options)
    return MAPS[name](lambda b: grad_fn(P, b, *args))(by_replica(B))


def noisy(p, b):
    z = models.logits(p, b)
    return jnp.mean((z + jax.random.normal(jax.random.key(0), z.shape)) ** 2)


def normalized(p, b):
    x = jax.nn.standardize(p["table"][b["tokens"]], (0, 1))
    return jnp.mean(models.encode(p, x) ** 2)


GLOBAL = {
    "mean": models.plain_mean,
    "masked": models.masked_mean,
    "sum": lambda p, b: models.token_losses(p, b).sum(),
    "by its length": lambda p, b: models.token_losses(p, b).sum() / len(b["mask"]),
    "half a sum": lambda p, b: optax.l2_loss(models.token_losses(p, b)).sum() / 9e1,
    "sum of means": lambda p, b: models.logits(p, b).mean((1, 2)).sum(),
    "sum of means of 3": lambda p, b: models.token_losses(p, b).mean(1).sum(),
    "several terms": models.with_penalty,
    "advantages": models.advantages,
    "largest": lambda p, b: models.token_losses(p, b).max(),
    "noise": noisy,
    "batch normalization": normalized,
}


@pytest.mark.grid
@pytest.mark.parametrize("name", MAPS)
@pytest.mark.parametrize("loss", GLOBAL)
def test_mapped_replicas_give_the_global_batchs_result(name, loss):
    got = on_replicas(name, GLOBAL[loss])
    assert_close(replica(got, 3), whole(GLOBAL[loss])(P, B), 2e-5)


@pytest.mark.grid(name=["pmap"])
@pytest.mark.parametrize("name", MAPS)
def test_and_its_metrics_and_state(name):
    def loss(p, b, mean):
        z = models.logits(p, b)
        metrics = z.max(), jnp.sum(z > 0), jnp.any(z > 1), z.std(), z.mean((0, 1))
        return models.masked_mean(p, b), 0.9 * mean + 0.1 * z.mean(), metrics

    value, _ = on_replicas(name, loss, 1.0, state_argnum=2, has_aux=True)
    assert_close(replica(value, 1), loss(P, B, 1.0))


def test_a_half_is_no_mean_over_two_rows():
    def loss(p, b):
        return optax.l2_loss(p["scale"] * b["reward"]).sum()

    batch, grad_fn = make_batch(8), auto(loss, 1, axis_name="data")
    got = MAPS["vmap"](lambda b: grad_fn(P, b))(by_replica(batch))
    assert_close(replica(got), whole(loss)(P, batch))


def test_rows_beside_the_batch_that_are_only_reduced():
    def loss(p, b, rewards, lengths):
        total = jnp.sum(models.token_losses(p, b) * b["mask"]) * rewards.std()
        return total / lengths.sum(), len(rewards)

    args = B, B["reward"], B["mask"].sum(1)
    grad_fn = auto(loss, 2, axis_name="data", has_aux=True)
    got = MAPS["vmap"](lambda *args: grad_fn(P, *args))(*by_replica(args))
    assert_close(replica(got), whole(loss, has_aux=True)(P, *args))


def test_one_axis_is_mapped_and_one_is_the_meshs():
    grad_fn = auto(models.with_penalty, 2, axis_name=("data", "more"))
    specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P()}
    expected = whole(models.with_penalty)(P, B)
    with jax.set_mesh(make_mesh(data=2, more=2)):
        mapped = jax.jit(jax.shard_map(grad_fn, axis_names={"data"}, **specs))
        assert_close(mapped(*jax.device_get((P, B))), expected)


def test_a_replica_of_one_row_or_of_no_tokens():
    batch = make_batch(4)
    batch["mask"] = batch["mask"].at[2].set(0)
    grad_fn = auto(models.with_z_loss, 1, axis_name="data")
    got = MAPS["checked"](lambda b: grad_fn(P, b))(by_replica(batch))
    assert_close(replica(got, 2), whole(models.with_z_loss)(P, batch))


@pytest.mark.parametrize(
    "loss",
    [
        models.in_batch_negatives,
        lambda p, b: jnp.sort(models.token_losses(p, b)[:, 0])[1],
        lambda p, b: jnp.diff(models.token_losses(p, b), axis=0).mean(),
        lambda p, b: models.token_losses(p, b)[0].mean(),
    ],
    ids=["pairs", "sort", "neighbours", "index"],
)
def test_rows_that_meet_in_another_way_are_refused(loss):
    with pytest.raises(ValueError, match=r'\.py:\d+.*reduction="mean".*plain `jit`'):
        on_replicas("vmap", loss)


def test_a_draw_that_has_no_parts_asks_for_its_key():
    def loss(p, b, key, region=jaccum.rowwise):
        with region():
            noise = jax.random.beta(key, 1.0, 2.0, b["reward"].shape)
        return jnp.mean(noise * p["scale"]), noise

    with pytest.raises(ValueError, match=r"`key_argnums`.*rowwise"):
        on_replicas("vmap", loss, jax.random.key(0), nullcontext, has_aux=True)
    with pytest.raises(ValueError, match="reduction"):
        on_replicas("vmap", loss, jax.random.key(0), has_aux=True)
    options = {"has_aux": True, "key_argnums": 2}
    (_, noise), grads = on_replicas("vmap", loss, jax.random.key(0), **options)
    assert len(np.unique(noise)) == 12
    assert_close(grads["scale"][0], noise.mean())


def gathered_negatives(p, b):
    z = models.logits(p, b)
    others = jax.lax.all_gather(z[:, 1], "data", tiled=True)
    labels = jnp.arange(len(z)) + len(z) * jax.lax.axis_index("data")
    scores = z[:, 0] @ others.T * jnp.exp(p["scale"])
    return optax.softmax_cross_entropy_with_integer_labels(scores, labels).mean()


def summed_count(p, b):
    total = jnp.sum(models.token_losses(p, b) * b["mask"])
    return jax.lax.psum(total, "data") / jax.lax.psum(b["mask"].sum(), "data")


def own_count(p, b):
    return models.masked_mean(p, b) + 0 * jax.lax.axis_index("data")


@pytest.mark.grid
@pytest.mark.parametrize("name", ["pmap", "checked"])
@pytest.mark.parametrize(
    ("loss", "oracle"),
    [
        (gathered_negatives, models.in_batch_negatives),
        (summed_count, models.masked_mean),
        (own_count, models.masked_mean),
    ],
)
def test_a_loss_that_names_the_axis_is_written_for_one_replica(name, loss, oracle):
    assert_close(replica(on_replicas(name, loss)), whole(oracle)(P, B), 2e-5)


@pytest.mark.grid(loss=[own_count])
@pytest.mark.parametrize("loss", [own_count, models.plain_mean])
def test_and_may_have_a_transform(loss):
    def named(p, b):
        value = loss(p, b) + p["scale"] ** 2
        return value, jax.lax.pmean(b["reward"].mean(), "data")

    plain = on_replicas("vmap", named, has_aux=True)
    got = on_replicas("vmap", named, has_aux=True, transform=lambda grads: grads)
    oracle = models.masked_mean if loss is own_count else loss
    value, grads = whole(lambda p, b: oracle(p, b) + p["scale"] ** 2)(P, B)
    for found in (plain, got):
        assert_close(replica(found), ((value, B["reward"].mean()), grads))


def test_such_a_replica_may_have_nothing_to_count():
    def loss(p, b):
        count = b["mask"].sum()
        total = jnp.sum(models.token_losses(p, b) * b["mask"])
        return total / count + 0 * jax.lax.axis_index("data"), jnp.int32(count)

    batch = B | {"mask": B["mask"].at[:3].set(0)}
    grad_fn = auto(loss, 2, axis_name="data", has_aux=True)
    (value, counts), grads = MAPS["vmap"](lambda b: grad_fn(P, b))(by_replica(batch))
    assert_close(replica((value, grads)), whole(models.masked_mean)(P, batch))
    assert counts[0] == 0


def test_replicas_add_one_small_collective_and_none_in_the_loop():
    def collectives(loss, **options):
        grad_fn = auto(loss, 1, axis_name="data", **options)
        specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P()}
        mapped = jax.shard_map(grad_fn, mesh=make_mesh(data=4), **specs)
        return hlo.collectives(jax.jit(mapped).lower(P, B).compile())

    ours = collectives(models.masked_mean)
    declared = collectives(models.weighted, reduction="mean")
    assert not any(x.in_loop for x in ours)
    assert len(ours) <= len(declared) + 1
    assert sum(x.nbytes for x in ours) <= hlo.nbytes(P) + 32


@pytest.mark.slow
def test_two_processes_match_one_big_batch():
    outputs = processes.launch("tests.lower.two_processes", timeout=240)
    assert [out.split()[-1] for out in outputs] == ["matched"] * 2


def test_microbatch_over_mapped_replicas():
    def fun(p, b):
        return models.weighted(p, b), models.token_losses(p, b)

    split = jaccum.microbatch(fun, microbatch_size=2, axis_name="data")
    loss, losses = MAPS["checked"](lambda b: split(P, b))(by_replica(B))
    assert_close((replica(loss), losses.reshape(12, 3)), fun(P, B))
