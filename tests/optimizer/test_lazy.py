"""`lazy` on element-wise optimizers, alone and in a window of rows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaccum
from benchmarks import hlo
from jaccum import IndexedSlices
from tests import support
from tests.support import assert_close, assert_same

SHAPE = (12, 4)
# The dense leaf has the table's shape, so that matching state by shape would fail.
PARAMS = {"table": jnp.linspace(1, 2, 48).reshape(SHAPE), "w": jnp.ones(SHAPE)}
MAX_ROWS = {"table": 8, "w": None}


def gradient(rows, seed=0):
    rng = np.random.default_rng(seed)
    values, dense = (rng.normal(size=(n, 4)).astype("float32") for n in (len(rows), 12))
    return {"table": IndexedSlices(values, rows, SHAPE), "w": dense}


def train(tx, grads, **keywords):
    params, state = PARAMS, tx.init(PARAMS)
    for i, grad in enumerate(grads):
        updates, state = tx.update(
            grad, state, params, **{k: v[i] for k, v in keywords.items()}
        )
        params = jaccum.apply_updates(params, updates)
    return params


@pytest.mark.parametrize(
    "inner",
    [
        optax.sgd(optax.linear_schedule(1, 0.1, 3)),
        optax.adagrad(0.1),
        optax.chain(optax.clip_by_global_norm(1.0), optax.adagrad(0.1)),
        optax.partition(
            {"a": optax.adagrad(0.1), "b": optax.lamb(0.1)}, {"table": "a", "w": "b"}
        ),
    ],
)
def test_lazy_equals_the_dense_update_where_it_can(inner):
    grads = [gradient(rows, rows[0]) for rows in ([1, 1, -1, 12], [11, 0, 1, 5])]
    assert_close(train(jaccum.lazy(inner), grads), train(inner, jaccum.densify(grads)))


def test_lazy_adam_leaves_untouched_rows_and_their_moments():
    grads = [gradient(rows, seed) for seed, rows in enumerate(([1, 2], [2, 2], [1, 3]))]
    table, mu, nu = np.array(PARAMS["table"]), np.zeros(SHAPE), np.zeros(SHAPE)
    for t, grad in enumerate(grads, start=1):
        dense = np.zeros(SHAPE)
        np.add.at(dense, grad["table"].indices, grad["table"].values)
        for r in set(grad["table"].indices):
            mu[r], nu[r] = (
                0.9 * mu[r] + 0.1 * dense[r],
                0.99 * nu[r] + 0.01 * dense[r] ** 2,
            )
            table[r] -= 0.1 * mu[r] / (1 - 0.9**t) / np.sqrt(nu[r] / (1 - 0.99**t))
    inner = optax.adam(0.1, b2=0.99)
    expected = {"table": table, "w": train(inner, jaccum.densify(grads))["w"]}
    assert_close(train(jaccum.lazy(inner), grads), expected)


@pytest.mark.parametrize(
    "inner",
    [
        optax.adamw(0.1),
        optax.lion(0.1),
        optax.rmsprop(0.1, momentum=0.9),
        optax.radam(0.1),
        optax.apply_if_finite(optax.inject_hyperparams(optax.adam)(0.1), 2),
    ],
)
def test_with_every_row_touched_lazy_is_the_optimizer_itself(inner):
    grads = [gradient(list(range(12)), seed) for seed in range(2)]
    assert_close(train(jaccum.lazy(inner), grads), train(inner, jaccum.densify(grads)))


@pytest.mark.parametrize(
    "inner",
    [
        optax.lamb(0.1),
        optax.lars(0.1),
        optax.adafactor(0.1),
        optax.adafactor(0.1, min_dim_size_to_factor=2),
        optax.clip_by_block_rms(1.0),
        optax.chain(optax.adam(0.1), optax.clip_by_global_norm(1.0)),
        optax.apply_if_finite(optax.lamb(0.1), 2),
        optax.sm3(0.1),
        optax.contrib.muon(0.1),
        optax.stateless(lambda g, _: jax.tree.map(lambda x: x.cumsum(0), g)),
    ],
)
def test_an_optimizer_that_mixes_rows_is_refused(inner):
    with pytest.raises(ValueError, match="element-wise"):
        train(jaccum.lazy(inner), [gradient([1, 2])])


def test_params_may_hold_leaves_that_have_no_gradient():
    extra = {"act": jax.nn.relu, "key": jax.random.key(0), "n": jnp.arange(2)}
    nothing = dict.fromkeys(extra)
    tx = jaccum.accumulate(
        jaccum.lazy(optax.adagrad(0.1)), 1, max_rows=MAX_ROWS | nothing
    )
    updates, _ = tx.update(
        gradient([1]) | nothing, tx.init(PARAMS | nothing), PARAMS | extra
    )
    trained = jaccum.apply_updates(PARAMS | extra, updates)
    expected = train(optax.adagrad(0.1), jaccum.densify([gradient([1])]))
    assert_close({name: trained[name] for name in PARAMS}, expected)


def big_batch(grads, weights):
    scale = np.array(weights, "float32") / sum(weights)
    values = np.concatenate(
        [s * g["table"].values for s, g in zip(scale, grads, strict=True)]
    )
    indices = np.concatenate([g["table"].indices for g in grads])
    dense = sum(s * g["w"] for s, g in zip(scale, grads, strict=True))
    return {"table": IndexedSlices(values, indices, SHAPE), "w": dense}


@pytest.mark.parametrize("lazy", [True, False])
def test_a_window_equals_the_big_batch(lazy):
    inner = optax.chain(jaccum.lazy(optax.adam(0.1))) if lazy else optax.adam(0.1)
    grads = [
        gradient(rows, i) for i, rows in enumerate([[1, 1], [4, 1], [0, 4], [7, 8]])
    ]
    big = [big_batch(grads[:2], [1, 3]), big_batch(grads[2:], [2, 1])]
    tx = jaccum.accumulate(inner, 2, max_rows=MAX_ROWS)
    expected = train(inner, big if lazy else jaccum.densify(big))
    assert_close(train(tx, grads, weight=[1, 3, 2, 1]), expected)


@pytest.mark.parametrize("mapping", support.MAPS)
def test_a_window_over_replicas_equals_the_big_batch(mapping):
    inner = jaccum.lazy(optax.adam(0.1))
    tx = jaccum.accumulate(inner, 1, max_rows=MAX_ROWS, axis_name="data")
    grads, weights = [gradient([i, 1], i) for i in range(4)], np.array([1, 2, 3, 4])
    stacked = jax.tree.map(lambda *x: np.stack(x), *grads)
    params = support.MAPS[mapping](lambda g, w: train(tx, [g], weight=[w]))(
        stacked, weights
    )
    assert_close(support.replica(params, 1), train(inner, [big_batch(grads, weights)]))


def test_idle_calls_return_padding_and_zeros_can_flush():
    tx = jaccum.accumulate(jaccum.lazy(optax.sgd(-1.0)), 5, max_rows=MAX_ROWS)
    updates, state = tx.update(gradient([1]), tx.init(PARAMS))
    assert_same(updates["table"], IndexedSlices(np.zeros((8, 4)), [12] * 8, SHAPE))
    zeros = jax.tree.map(jnp.zeros_like, PARAMS)
    updates, _ = tx.update(zeros, state, weight=0, flush=True)
    assert_close(jaccum.densify(updates), jaccum.densify(gradient([1])))


@pytest.mark.parametrize(("limit", "dropped"), [(1.01, 0), (0.99, 1)])
def test_should_skip_sees_merged_values_and_no_indices(limit, dropped):
    skip = functools.partial(optax.skip_large_updates, max_squared_norm=limit)
    tx = jaccum.accumulate(optax.sgd(1.0), 2, should_skip=skip)
    grad = IndexedSlices([0.5, 0.5, 50], [1000, 1000, 2000], (2000,))
    assert tx.update(grad, tx.init(jnp.zeros(2000)))[1].dropped == dropped


@pytest.mark.parametrize("across_calls", [False, True])
def test_a_donated_step_needs_no_table_sized_temporary(across_calls):
    tx = jaccum.lazy(optax.adam(0.1))
    tx = jaccum.accumulate(tx, 4, max_rows=64) if across_calls else tx
    grad_fn = jaccum.value_and_grad(
        lambda t, i: jnp.sin(t[i]).mean(), microbatch_size=8, sparse=True
    )

    def step(table, state, ids):
        updates, state = tx.update(grad_fn(table, ids)[1], state, table)
        return jaccum.apply_updates(table, updates), state

    table = jax.ShapeDtypeStruct((100_000, 16), jnp.float32)
    args = table, jax.eval_shape(tx.init, table), jnp.arange(16)
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(*args).compile()
    assert hlo.temporaries(compiled) < 0.01 * hlo.nbytes(table)


ADAM, ROWS = optax.adam(0.1), [gradient([1])]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: train(jaccum.accumulate(jaccum.lazy(ADAM), 2), ROWS),
            ValueError,
            r"\['table'\].*max_rows",
        ),
        (
            lambda: train(jaccum.lazy(jaccum.accumulate(ADAM, 2)), ROWS),
            ValueError,
            "inside `lazy`",
        ),
        (
            lambda: train(jaccum.lazy(optax.MultiSteps(ADAM, 2)), ROWS),
            ValueError,
            "inside `lazy`",
        ),
        (lambda: train(optax.sgd(0.1), ROWS), TypeError, "must hold integers"),
        (
            lambda: train(optax.chain(optax.clip(1.0), jaccum.lazy(ADAM)), ROWS),
            TypeError,
            "integers",
        ),
        (
            lambda: jaccum.apply(jaccum.init(PARAMS, max_rows=MAX_ROWS), PARAMS),
            TypeError,
            r"\['table'\] is dense",
        ),
        (lambda: jaccum.init(PARAMS, max_rows=0), ValueError, "`max_rows` is 0"),
        (
            lambda: jaccum.init(PARAMS, max_rows={"table": 2}),
            ValueError,
            "does not match",
        ),
        (lambda: jaccum.init({"b": 1.0}, max_rows=2), ValueError, r"\['b'\], a scalar"),
        (
            lambda: jaccum.apply_updates(jnp.ones((3, 4)), ROWS[0]["table"]),
            ValueError,
            "dense_shape",
        ),
        (lambda: IndexedSlices([1.0], [0], 3), TypeError, "table.shape"),
    ],
)
def test_misuse_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
