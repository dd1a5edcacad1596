"""Meshes, mapped replicas and windows."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaccum
from benchmarks import hlo
from tests import support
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


@pytest.mark.parametrize("name", ["pmap", "checked"])
def test_mapped_replicas_are_weighted_by_rows_and_say_so(name):
    def run(loss):
        grad_fn = auto(loss, 2, axis_name="data")
        return replica(MAPS[name](lambda b: grad_fn(P, b))(by_replica(B)))

    assert_close(run(models.plain_mean), whole(models.plain_mean)(P, B))
    with pytest.warns(UserWarning, match=r"models.py:\d+.*jaccum.Loss"):
        got = run(models.with_penalty)
    each = jax.vmap(whole(models.with_penalty), (None, 0))(P, by_replica(B))
    assert_close(got, jax.tree.map(lambda x: x.mean(0), each))


def test_microbatch_over_mapped_replicas():
    def fun(p, b):
        return models.weighted(p, b), models.token_losses(p, b)

    split = jaccum.microbatch(
        fun, microbatch_size=2, out_reduction="auto", axis_name="data"
    )
    loss, losses = MAPS["checked"](lambda b: split(P, b))(by_replica(B))
    assert_close((replica(loss), losses.reshape(12, 3)), fun(P, B))


def train(step, batches):
    params, state = P, step.init(P)
    for batch in batches:
        params, state, _ = step(params, state, batch)
    return params, state


def descend(loss, batch):
    return optax.tree.sub(P, whole(loss)(P, batch)[1])


def stepper(loss, tx, size=2):
    return jaccum.train_step(loss, tx, microbatch_size=size, reduction="auto")


def test_train_step():
    params, _ = train(stepper(models.in_batch_negatives, optax.sgd(1.0), 5), [B])
    assert_close(params, descend(models.in_batch_negatives, B))


def penalized_mean(p, b):
    z = jax.checkpoint(models.logits)(p, b).reshape(-1, 5)
    picked = z[jnp.arange(len(z)), b["labels"].ravel()]
    return jnp.sum(picked / len(z)) + p["scale"] ** 2 + b["reward"].mean()


BATCHES = [make_batch(8, seed=1), make_batch(4, seed=2)]
BOTH = support.concat(BATCHES)


@pytest.mark.grid
@pytest.mark.parametrize("size", [3, None])
@pytest.mark.parametrize(
    ("loss", "oracle"),
    [(models.weighted, models.masked_mean), (penalized_mean, penalized_mean)],
    ids=["Loss", "plain mean"],
)
def test_a_window_is_exact_for_a_loss_and_a_plain_mean(loss, oracle, size):
    step = stepper(loss, jaccum.accumulate(optax.sgd(1.0), 2), size)
    params, state = train(step, BATCHES)
    assert_close((params, state.value), (descend(oracle, BOTH), oracle(P, BOTH)))


@pytest.mark.grid
@pytest.mark.parametrize("size", [3, None])
@pytest.mark.parametrize("wrap", [lambda tx: tx, optax.chain], ids=["alone", "wrapped"])
def test_a_window_weighs_other_losses_by_rows_and_says_so(size, wrap):
    step = stepper(models.advantages, wrap(jaccum.accumulate(optax.sgd(1.0), 2)), size)
    with pytest.warns(UserWarning, match=r"window.*models.py:\d+.*jaccum.Loss"):
        params, _ = train(step, BATCHES)
    first, second = (descend(models.advantages, batch) for batch in BATCHES)
    assert_close(params, jax.tree.map(lambda a, b: (2 * a + b) / 3, first, second))


def test_a_window_warns_of_a_loss_that_it_cannot_read():
    def loss(p, b):
        return models.token_losses(p, b).reshape(8, 3).std()

    step = stepper(loss, jaccum.accumulate(optax.sgd(1.0), 2), None)
    with pytest.warns(UserWarning, match="cannot be shown to be a plain mean"):
        train(step, BATCHES[:1])


def test_a_summed_window():
    def loss(p, b):
        return models.token_losses(p, b).sum() / 9

    tx = jaccum.accumulate(optax.sgd(1.0), 2, reduction="sum")
    params, state = train(stepper(loss, tx), BATCHES)
    assert_close((params, state.value), (descend(loss, BOTH), loss(P, BOTH)))
    with pytest.raises(ValueError, match="sum"):
        train(stepper(models.plain_mean, tx), BATCHES)


@pytest.mark.parametrize("optimize", [True, False])
def test_a_rule_in_a_window_gets_the_whole_calls_cotangent(optimize):
    clip = jax.custom_vjp(lambda x: x)
    clip.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.02, 0.02),))

    def loss(p, b):
        return jnp.mean(clip(models.logits(p, b)) ** 2)

    tx = jaccum.accumulate(optax.sgd(1.0), 1)
    step = jaccum.train_step(
        loss, tx, microbatch_size=5, reduction="auto", optimize=optimize
    )
    assert_close(train(step, [B])[0], descend(loss, B))


def test_a_window_on_a_mesh():
    tx = jaccum.accumulate(
        optax.sgd(1.0), 2, axis_name="data", frozen={k: k == "out" for k in P}
    )
    with jax.set_mesh(make_mesh(data=4)):
        params, state = train(stepper(models.weighted, tx, 1), BATCHES)
    assert_close(params, descend(models.masked_mean, BOTH) | {"out": P["out"]})
    assert_close(state.value, models.masked_mean(P, BOTH))
