"""Windows that replicas share, and their checkpoints."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax import P

import jaccum
from benchmarks import processes
from tests import support
from tests.support import MAPS, assert_close, assert_same, by_replica, replica

INNER = optax.chain(optax.clip_by_global_norm(2.0), optax.sgd(0.1, momentum=0.9))


def checked(fun, in_specs, out_specs):
    mesh = support.make_mesh(data=4)
    return jax.jit(
        jax.shard_map(fun, mesh=mesh, in_specs=in_specs, out_specs=out_specs)
    )


@pytest.mark.grid(mapping=["pmap", "checked"])
@pytest.mark.parametrize("mapping", MAPS)
def test_empty_stale_and_nan_replicas_still_give_the_big_batch(mapping):
    tx = jaccum.accumulate(
        INNER, 2, axis_name="data", should_skip=optax.skip_not_finite
    )

    def step(params, state, batch, local_step):
        value, grads = jax.value_and_grad(support.plain_loss)(params, batch)
        updates, state = tx.update(
            grads,
            state,
            params,
            weight=batch["mask"].sum(),
            value=value,
            local_step=local_step,
        )
        return optax.apply_updates(params, updates), state

    batches = [by_replica(support.make_batch(12, seed)) for seed in range(3)]
    batches[0]["mask"][1] = 0
    batches[1]["x"][2] = np.nan
    steps = np.array([[0, 0, 0, -1], [0, 0, 0, 0], [0, 0, 0, 0]])
    start = support.make_params()
    params, state = jaccum.split_replicas((start, tx.init(start)), 4)
    mapped, updated = MAPS[mapping](step), []
    for batch, local_step in zip(batches, steps, strict=True):
        params, state = mapped(params, state, batch, local_step)
        updated.append(jaccum.has_updated(state).tolist())

    kept = [
        (i, r) for i in range(3) for r in range(4) if (i, r) not in [(0, 3), (1, 2)]
    ]
    big = support.concat([replica(batches[i], r) for i, r in kept])
    assert updated == [[False] * 4, [False] * 4, [True] * 4]
    assert state.dropped.tolist() == [2] * 4
    for r in range(4):
        assert_close(
            replica(params, r), support.train_on_big_batches(INNER, start, [big])
        )
        assert_close(replica(state.value, r), support.plain_loss(start, big))


@pytest.mark.grid
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("explicit", [True, False])
def test_a_tuple_of_axes_shares_one_window(check_vma, explicit):
    axes, mesh = ("host", "data"), support.make_mesh(explicit, host=2, data=2)
    tx, start = jaccum.accumulate(INNER, 2, axis_name=axes), support.make_params()
    step = support.per_replica(support.train_step(tx), mesh, axes, check_vma)
    batches = [support.make_batch(8, seed) for seed in range(2)]
    with jax.set_mesh(mesh):
        carry = jax.device_put(
            jaccum.split_replicas((start, tx.init(start)), 4), P(axes)
        )
        for batch in batches:
            carry, _ = step(carry, jax.device_put(by_replica(batch), P(axes)))
        params, _ = jaccum.merge_replicas(carry)
    big = support.concat(batches)
    assert_close(params, support.train_on_big_batches(INNER, start, [big]))


def test_one_replicas_flush_closes_the_window_for_all():
    tx = jaccum.accumulate(optax.sgd(1.0), 9, axis_name="data")
    step = MAPS["checked"](lambda g, flush: tx.update(g, tx.init(0.0), flush=flush)[0])
    assert step(jnp.arange(4.0), jnp.arange(4) == 2).tolist() == [-1.5] * 4


def test_replicated_parameters_stay_replicated_through_a_checked_scan():
    tx, start = jaccum.accumulate(INNER, 2, axis_name="data"), support.make_params()

    def train(params, batches):
        def step(carry, batch):
            params, state = carry
            local = jax.lax.pcast(params, "data", to="varying")
            grads = jax.grad(support.plain_loss)(local, batch)
            updates, state = tx.update(grads, state, params, weight=batch["mask"].sum())
            return (optax.apply_updates(params, updates), state), None

        (params, state), _ = jax.lax.scan(step, (params, tx.init(params)), batches)
        zeros = jax.tree.map(jnp.zeros_like, params)
        updates, _ = tx.update(zeros, state, params, weight=0, flush=True)
        return optax.apply_updates(params, updates)

    batches = [support.make_batch(8, seed) for seed in range(3)]
    stacked = jax.tree.map(lambda *x: np.stack(x), *batches)
    params = checked(train, (P(), P(None, "data")), P())(start, stacked)
    big = [support.concat(batches[:2]), batches[2]]
    assert_close(params, support.train_on_big_batches(INNER, start, big))


SGD = jaccum.accumulate(optax.sgd(1.0), 1, axis_name="data")


@pytest.mark.parametrize(
    "use",
    [
        lambda g, n: jaccum.apply(jaccum.init(g, axis_name="data"), g).step,
        lambda g, n: jaccum.apply(jaccum.init(g), g, weight=n).step,
        lambda g, n: jaccum.take(jaccum.apply(jaccum.init(g), g), axis_name="data")[0],
        lambda g, n: SGD.update(g, SGD.init(g))[0],
    ],
)
def test_a_gradient_that_shard_map_has_summed_is_refused(use):
    def body(w, x):
        return use(jax.grad(lambda w: jnp.mean(w * x))(w), x.sum())

    with pytest.raises(ValueError, match=r'pcast\(params, .data., to="varying"\)'):
        checked(body, (P(), P("data")), P())(1.0, jnp.ones(4))


def test_replica_loss_makes_summed_gradients_the_global_batchs():
    def grad(params, batch):
        return jax.grad(
            lambda p: jaccum.replica_loss(support.weighted_loss(p, batch), "data")
        )(params)

    params, batch = support.make_params(), support.make_batch(12)
    batch["mask"][:3] = 0
    grads = checked(grad, (P(), P("data")), P())(params, batch)
    assert_close(grads, support.plain_grad(params, batch))


@pytest.mark.grid(through_disk=[True])
@pytest.mark.parametrize("through_disk", [True, False])
def test_a_run_saved_in_mid_window_on_four_devices_resumes_on_two(
    tmp_path, through_disk
):
    start, batches = support.make_params(), [support.make_batch(8, s) for s in range(4)]

    def train(carry, replicas, batches):
        tx = jaccum.accumulate(INNER, 8 // replicas, axis_name="data")
        step = jax.pmap(
            support.train_step(tx), "data", devices=jax.devices("cpu")[:replicas]
        )
        carry = jaccum.split_replicas(carry, replicas)
        for batch in batches:
            for part in range(4 // replicas):
                rows = replica(by_replica(batch, 4 // replicas), part)
                carry, _ = step(carry, by_replica(rows, replicas))
        return jaccum.merge_replicas(carry)

    fresh = (start, jaccum.accumulate(INNER, 2).init(start))
    saved = train(fresh, 4, batches[:3])
    assert saved[1].accumulator.count == 4
    if through_disk:
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / "run", saved)
            checkpointer.wait_until_finished()
            saved = checkpointer.restore(tmp_path / "run", fresh)
    assert_close(train(saved, 2, batches[3:]), train(fresh, 4, batches))


def test_merge_undoes_split_for_every_kind_of_leaf():
    rows = jaccum.IndexedSlices([1.0, 2.0], [4, 1], (5,))
    tx = jaccum.accumulate(jaccum.accumulate(optax.adam(0.1), 2), 2, max_rows=3)
    state = tx.init(jnp.zeros(5))
    for _ in range(3):
        _, state = tx.update(rows, state, value=2.0)
    tree = (state, state.accumulator, jax.random.PRNGKey(0))
    merged, key, name = jaccum.merge_replicas(
        jaccum.split_replicas((tree, jax.random.key(3), "adam"), 3)
    )
    assert_same(merged, tree)
    assert (key, name) == (jax.random.key(3), "adam")
    with pytest.raises(ValueError, match="same leading replica axis"):
        jaccum.merge_replicas(merged)


@pytest.mark.slow
def test_two_processes_match_one_big_batch():
    outputs = processes.launch("tests.optimizer.two_processes", timeout=240)
    assert [out.split()[-1] for out in outputs] == ["matched"] * 2
