import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest

import jaccum
from benchmarks import hlo
from benchmarks.compiles import compilations
from tests import support
from tests.support import assert_close, weighted_loss

INNER = optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(0.1, momentum=0.9))
PARAMS = support.make_params()
BATCHES = [support.make_batch(8, seed) for seed in range(4)]
BIG = [support.concat(BATCHES[:2]), support.concat(BATCHES[2:])]
SPECS = {"w": jax.P(None, "model"), "v": jax.P(), "b": jax.P()}
MESHES = pytest.mark.parametrize("explicit", [False, True], ids=["auto", "explicit"])


def make_step(every=2, fun=weighted_loss, window=(), **options):
    tx = jaccum.accumulate(INNER, every, axis_name="data", **dict(window))
    return jaccum.train_step(fun, tx, microbatch_size=2, **options)


def sharded_loss(params, batch):
    hidden = jnp.tanh(batch["x"] @ params["w"])
    explicit = jax.sharding.get_abstract_mesh().explicit_axes
    output = jnp.dot(
        hidden, params["v"], out_sharding=jax.P("data") if explicit else None
    )
    errors = jnp.sum((output + params["b"][None] - batch["y"]) ** 2, axis=1)
    return jaccum.reduce_loss(errors, batch["mask"])


def shardings(tree):
    return [x.sharding.devices_indices_map(x.shape) for x in jax.tree.leaves(tree)]


@pytest.mark.grid(mapping=["pmap"])
@pytest.mark.parametrize("mapping", ["pmap", "checked"])
def test_mapped_replicas_match_big_batches(mapping):
    step = make_step()
    mapped = support.MAPS[mapping](lambda carry, batch: step(*carry, batch)[:2])
    carry = jaccum.split_replicas((PARAMS, step.init(PARAMS)), 4)
    for batch in BATCHES:
        carry = mapped(carry, support.by_replica(batch))
    expected = support.train_on_big_batches(INNER, PARAMS, BIG)
    assert_close(support.replica(carry[0], 3), expected)


@MESHES
def test_plain_jit_reduces_once_a_window_and_keeps_the_layout(explicit):
    step = make_step(fun=sharded_loss, donate=True)
    with jax.set_mesh(support.make_mesh(explicit, data=2, model=2)):
        params = jax.device_put(jax.device_get(PARAMS), SPECS)
        batches, state = jax.device_put(BATCHES, jax.P("data")), step.init(params)
        assert state.grad_sum["w"].sharding.spec == jax.P("data", None, "model")
        layout = shardings((params, state))
        params, state, _ = step(params, state, batches[0])
        assert shardings((params, state)) == layout
        with compilations() as seen:
            for batch in batches[1:]:
                params, state, _ = step(params, state, batch)
        assert not seen
    assert_close(params, support.train_on_big_batches(INNER, PARAMS, BIG))


@pytest.mark.grid
@pytest.mark.parametrize("ahead", [False, True], ids=["adamw", "lookahead"])
@pytest.mark.parametrize("windowed", [False, True])
def test_a_gradient_may_be_sharded_further_than_its_parameter(ahead, windowed):
    def loss(params, x):
        return jnp.mean((x @ params["w"].T) ** 2)

    tx = optax.lookahead(INNER, 2, 0.5) if ahead else optax.adamw(0.1, weight_decay=0.5)
    params = {"w": jnp.arange(16.0).reshape(4, 4) - 5}
    params = optax.LookaheadParams.init_synced(params) if ahead else params
    x = jnp.arange(32.0).reshape(8, 4)
    grads = jax.grad(loss)(params.fast if ahead else params, x)
    expected = optax.apply_updates(params, tx.update(grads, tx.init(params), params)[0])

    step = jaccum.train_step(
        loss,
        jaccum.accumulate(tx, 1, axis_name="data") if windowed else tx,
        microbatch_size=2,
        axis_name="data",
        grad_sharding={"w": jax.P(("model", "data"))},
    )
    with jax.set_mesh(support.make_mesh(True, data=2, model=2)):
        params, x = jax.device_put((params, x), (jax.P("model"), jax.P("data")))
        new, _, _ = step(params, step.init(params), x)
    assert_close(new, expected)
    assert shardings(new) == shardings(params)


@pytest.mark.grid(explicit=[True])
@MESHES
def test_gradients_cross_devices_in_the_closing_branch_only(explicit):
    step = make_step(window={"should_skip": optax.skip_not_finite} if explicit else {})
    with jax.set_mesh(support.make_mesh(explicit, data=4)):
        params, batch = jax.device_put((PARAMS, BATCHES[0]), (jax.P(), jax.P("data")))
        found = hlo.collectives(step.lower(params, step.init(params), batch).compile())
    assert sum(c.nbytes for c in found if not c.in_branch) <= 32
    closing = sum(c.nbytes for c in found if c.in_branch)
    assert hlo.nbytes(PARAMS) <= closing <= hlo.nbytes(PARAMS) + 8


@pytest.mark.grid(explicit=[True])
@MESHES
def test_a_window_resumes_on_other_devices(explicit, tmp_path):
    step, checkpointer = make_step(), ocp.StandardCheckpointer()
    with jax.set_mesh(support.make_mesh(explicit, data=4)), checkpointer:
        params = jax.device_put(PARAMS, jax.P())
        _, state, _ = step(params, step.init(params), BATCHES[0])
        checkpointer.save(tmp_path / "state", step.merge(state))

    step, checkpointer = make_step(every=3), ocp.StandardCheckpointer()
    with jax.set_mesh(support.make_mesh(explicit, data=2)), checkpointer:
        params = jax.device_put(PARAMS, jax.P())
        with pytest.raises(ValueError, match=r"step\.split"):
            step(params, jax.device_get(state), BATCHES[1])
        merged = checkpointer.restore(tmp_path / "state", step.merge(step.init(params)))
        odd = support.make_batch(5)  # The replicas cannot divide it.
        params, state, _ = step(params, step.split(merged, params), odd)
    big = [support.concat([BATCHES[0], odd])]
    assert_close(params, support.train_on_big_batches(INNER, PARAMS, big))


@pytest.mark.grid
@MESHES
@pytest.mark.parametrize("windowed", [False, True])
def test_grad_sharding_shards_the_state_and_not_the_parameters(explicit, windowed):
    options = {
        "grad_sharding": {"w": jax.P(None, "data"), "v": jax.P("data"), "b": None}
    }
    plain = jaccum.train_step(weighted_loss, INNER, axis_name="data", **options)
    step = make_step(**options) if windowed else plain
    with jax.set_mesh(support.make_mesh(explicit, data=4)):
        params = jax.device_put(PARAMS, jax.P())
        state = step.init(params)
        layout = shardings((params, state))
        for batch in BATCHES[:2] if windowed else BIG[:1]:
            params, state, _ = step(params, state, batch)
    assert shardings((params, state)) == layout
    assert optax.tree.get(state, "trace")["v"].addressable_data(0).shape == (2, 2)
    assert_close(params, support.train_on_big_batches(INNER, PARAMS, BIG[:1]))


@pytest.mark.grid(explicit=[False])
@MESHES
def test_rows_and_maxima_are_joined_under_plain_jit(explicit):
    def loss(params, ids):
        rows = params["table"].at[ids].get(out_sharding=None)
        return jnp.mean(rows**2) + params["scale"] * ids.mean()

    inner = optax.sgd(1.0)
    tx = jaccum.accumulate(
        jaccum.lazy(inner),
        2,
        axis_name="data",
        max_rows={"table": 6, "scale": None},
        keep_max={"table": False, "scale": True},
    )
    step = jaccum.train_step(loss, tx, sparse={"table": True, "scale": False})
    table = jnp.arange(16.0).reshape(8, 2)
    batches = jnp.array([[1, 1, 3, 7], [3, 6, 0, 1]])
    expected = table - jax.grad(lambda t: jnp.mean(t[batches] ** 2))(table)
    batches = jax.device_get(batches)
    with jax.set_mesh(support.make_mesh(explicit, data=2)):
        params = jax.device_put({"table": table, "scale": 0.0}, jax.P())
        params, state, _ = step(params, jax.jit(step.init)(params), batches[0])
        params, _, _ = step(params, step.split(step.merge(state), params), batches[1])
    assert_close(params["table"], expected)
    assert params["scale"] == -5 / 2  # The largest replica's mean, times its share.
