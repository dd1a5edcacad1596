"""`value_and_grad(sparse=)` against dense autodiff."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import P, lax

import jaccum
from benchmarks import hlo
from tests import declared, support
from tests.support import assert_close

RNG = np.random.default_rng(0)
TABLE = RNG.normal(size=(40, 3)).astype("float32")
PARAMS = {"table": TABLE, "other": TABLE[:9, 0] + 1, "w": TABLE + 2}
MASK = {"table": True, "other": True, "w": False}
IDS = np.array([[3, 3], [-1, 39], [0, 7], [7, -40], [45, -45], [3, 40], [1, 2], [5, 5]])


def scanned(table, ids):
    def step(carry, column):
        carry = jnp.tanh(carry + table[column])
        return carry, carry * table[1]

    return lax.scan(step, jnp.zeros((len(ids), 3)), ids.T, reverse=True)[1].swapaxes(
        0, 1
    )


LOOKUPS = {
    "index": lambda t, i: t[i],
    "take": lambda t, i: jnp.take(t, i, axis=0, fill_value=1),
    "clip": lambda t, i: jnp.take(t, i, axis=0, mode="clip"),
    "wrap": lambda t, i: jnp.take(t, i, axis=0, mode="wrap"),
    "narrow ids": lambda t, i: t[i.astype(jnp.uint8)],
    "twice": lambda t, i: t[i] * t[i[:, ::-1]],
    "static rows": lambda t, i: t[i] + t[4] * t[10:14:2],
    "one row": lambda t, i: lax.map(lambda n: t[n], i[:, 0]),
    "vmap": jax.vmap(jax.vmap(lambda t, n: t[n], (None, 0)), (None, 0)),
    "vmap of a window": jax.vmap(
        lambda t, n: lax.dynamic_slice_in_dim(t, n[0], 2), (None, 0)
    ),
    "jit": lambda t, i: (
        jax.jit(lambda t: t.astype(jnp.float16))(t)[i].astype("float32")
        + jax.jit(lambda: t[i])()
    ),
    "remat": jax.checkpoint(lambda t, i: jnp.sin(t[i])),
    "scan": scanned,
    "nested scan": lambda t, i: lax.map(lambda row: scanned(t, row[None]), i),
    "unused": lambda t, i: i * 1.0,
}


def check(loss, params, ids, mask, tol=1e-5, **options):
    value, grads = declared.value_and_grad(
        loss, microbatch_size=3, sparse=mask, **options
    )(params, ids)
    expected = eqx.filter_jit(eqx.filter_value_and_grad(loss))(params, ids)
    assert_close((value, jaccum.densify(grads)), expected, tol)
    return [x for x in jax.tree.leaves(grads, is_slices) if is_slices(x)]


def is_slices(x):
    return isinstance(x, jaccum.IndexedSlices)


def loss_of(lookup):
    def loss(params, ids):
        rows = lookup(params["table"], ids)
        return (
            jnp.mean(jnp.sin(rows) * params["w"][0, 0])
            + params["other"][ids % 9].mean()
        )

    return loss


@pytest.mark.grid(
    name=["index", "take", "static rows", "vmap of a window", "jit", "remat", "scan"]
)
@pytest.mark.parametrize("name", LOOKUPS)
def test_lookups_equal_dense_autodiff(name):
    tol = 1e-3 if name == "jit" else 1e-5
    assert len(check(loss_of(LOOKUPS[name]), PARAMS, IDS, MASK, tol)) == 2


def test_flax_linen():
    model, ids = (
        nn.Sequential([nn.Embed(40, 3, dtype=jnp.bfloat16), nn.Dense(2)]),
        IDS[:4],
    )
    params = model.init(jax.random.key(0), ids)

    def mask(params):
        return jax.tree.map_with_path(lambda p, _: p[-1].key == "embedding", params)

    assert check(lambda p, i: jnp.mean(model.apply(p, i) ** 2), params, ids, mask, 1e-2)


def test_flax_nnx():
    rngs = nnx.Rngs(0)
    graph, params = nnx.split(
        nnx.Sequential(nnx.Embed(40, 3, rngs=rngs), nnx.Linear(3, 2, rngs=rngs))
    )
    mask = jax.tree.map(lambda x: x.shape == (40, 3), params)
    assert check(
        lambda p, i: jnp.mean(nnx.merge(graph, p)(i) ** 2), params, IDS[:4], mask
    )


@pytest.mark.parametrize("num_rows", [1, 40])
def test_nnx_remat_and_a_table_of_one_row(num_rows):
    graph, params = nnx.split(nnx.Embed(num_rows, 3, rngs=nnx.Rngs(0)))

    def loss(params, ids):
        model = nnx.merge(graph, params, copy=True)
        return jnp.mean(nnx.remat(lambda m, i: m(i))(model, ids) * model(ids + 1))

    assert check(loss, params, IDS % 39, True)


def test_an_equinox_module_of_booleans_is_a_mask():
    key = jax.random.key(0)
    model = eqx.nn.Sequential(
        [eqx.nn.Embedding(40, 3, key=key), eqx.nn.MLP(3, 2, 4, 1, key=key)]
    )
    mask = jax.tree.map(lambda x: getattr(x, "shape", ()) == (40, 3), model)
    assert check(
        lambda m, i: jnp.mean(jax.vmap(m)(i) ** 2), model, IDS[:4].ravel(), mask
    )


@pytest.mark.grid(setting=["explicit", "auto and model", "checked"])
@pytest.mark.parametrize(
    "setting", ["auto", "explicit", "auto and model", *support.MAPS]
)
def test_rows_are_gathered_from_all_replicas(setting):
    loss = loss_of(LOOKUPS["twice"])
    grad_fn = declared.value_and_grad(
        loss, microbatch_size=1, sparse=MASK, axis_name="data"
    )
    if setting in support.MAPS:
        mapped = support.MAPS[setting](lambda ids: grad_fn(PARAMS, ids))
        result = support.replica(mapped(support.by_replica(IDS)), 2)
    else:
        sizes = {"data": 2, "model": 2} if "model" in setting else {"data": 4}
        with jax.set_mesh(support.make_mesh(setting == "explicit", **sizes)):
            result = jax.device_get(grad_fn(PARAMS, jax.device_put(IDS, P("data"))))
    assert is_slices(result[1]["table"])
    assert_close(jaccum.densify(result), jax.value_and_grad(loss)(PARAMS, IDS))


def test_checked_shard_map_sums_rows_as_it_sums_dense_gradients():
    loss = loss_of(LOOKUPS["index"])
    grad_fn = declared.value_and_grad(loss, microbatch_size=1, sparse=MASK)
    mapped = jax.shard_map(
        lambda p, i: grad_fn(p, i)[1],
        mesh=support.make_mesh(data=4),
        in_specs=(P(), P("data")),
        out_specs=P(),
    )
    expected = jax.grad(lambda p: 4 * loss(p, IDS))(PARAMS)
    assert_close(jaccum.densify(jax.jit(mapped)(PARAMS, IDS)), expected)


@pytest.mark.parametrize("explicit", [False, True])
def test_a_sharded_table_and_its_constraint(explicit):
    def loss(table, ids):
        if explicit:
            table = jax.sharding.reshard(table, P("data"))
            return jnp.sin(table.at[ids].get(out_sharding=P("data"))).mean()
        return jnp.sin(lax.with_sharding_constraint(table, P("data"))[ids]).mean()

    tx, ids = jaccum.lazy(optax.adagrad(0.1)), IDS % 40

    @jax.jit
    def step(table, ids):
        _, grad = declared.value_and_grad(loss, microbatch_size=4, sparse=True)(
            table, ids
        )
        return jaccum.apply_updates(table, tx.update(grad, tx.init(table), table)[0])

    with jax.set_mesh(support.make_mesh(explicit, data=4)):
        table = step(*jax.device_put((TABLE, ids), P("data")))
    grad, dense = jax.grad(lambda t: jnp.sin(t[ids]).mean())(TABLE), optax.adagrad(0.1)
    assert_close(table, TABLE + dense.update(grad, dense.init(TABLE))[0])


def test_a_transform_sees_the_true_norm_and_no_indices():
    def clip(grads):
        return optax.tree.scale(0.1 / optax.tree.norm(grads), grads)

    results = [
        declared.value_and_grad(
            loss_of(LOOKUPS["index"]), microbatch_size=1, sparse=mask, transform=clip
        )(PARAMS, IDS)
        for mask in (MASK, None)
    ]
    assert_close(jaccum.densify(results[0]), results[1])


def test_four_lookups_cost_four_rows_even_after_a_cast():
    table, ids = jnp.ones((100_000, 8)), jnp.array([5, 9, 5, 99_999])
    grad_fn = jax.jit(
        declared.value_and_grad(
            lambda t, i: t.astype(jnp.bfloat16)[i].mean(),
            microbatch_size=2,
            sparse=True,
        )
    )
    assert grad_fn(table, ids)[1].values.size == 32
    assert hlo.temporaries(grad_fn.lower(table, ids).compile()) < 0.01 * table.nbytes


@pytest.mark.parametrize(
    ("use", "operation"),
    [
        (lambda t, i: t[i] @ t.T, "transpose"),
        (lambda t, i: t[i] + jnp.sum(t), "reduce_sum"),
        (lambda t, i: lax.cond(i[0, 0] > 0, lambda: t[i], lambda: -t[i]), "cond"),
        (lambda t, i: t[i, 0], "gather"),
        (lambda t, i: t[:, :2], "slice"),
        (lambda t, i: lax.map(jnp.sin, t), "scan"),
        (lambda t, i: jax.nn.relu(t)[i], "custom_jvp_call"),
    ],
)
def test_any_other_use_names_the_leaf_and_the_operation(use, operation):
    grad_fn = declared.value_and_grad(loss_of(use), microbatch_size=3, sparse=MASK)
    with pytest.raises(
        ValueError, match=rf"params\['table'\].*`{operation}`.*leave it out"
    ):
        grad_fn(PARAMS, IDS)


@pytest.mark.parametrize(
    ("mask", "error", "message"),
    [({"table": True}, ValueError, "does not match"), ("table", TypeError, "booleans")],
)
def test_bad_masks_are_named(mask, error, message):
    with pytest.raises(error, match=message):
        declared.value_and_grad(
            loss_of(LOOKUPS["index"]), microbatch_size=3, sparse=mask
        )(PARAMS, IDS)
