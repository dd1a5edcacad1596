"""`lazy` with the optax features that look at more than a row's numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.experimental import sparse

import jaccum
from benchmarks import hlo
from jaccum import IndexedSlices
from tests.support import assert_close

SHAPES = {"items": (100, 2), "users": (30, 2)}
PARAMS = {k: jnp.linspace(1, 2, 2 * s[0]).reshape(s) for k, s in SHAPES.items()}
PARAMS["bias"] = jnp.ones(2)


def gradient(rows, seed=0):
    rng, rows = np.random.default_rng(seed), np.asarray(rows, "int32")
    grads = {
        k: IndexedSlices(rng.normal(size=(*rows.shape, 2)).astype("float32"), rows, s)
        for k, s in SHAPES.items()
    }
    return grads | {"bias": rng.normal(size=2).astype("float32")}


GRADS = [gradient([3, 29, 3], 0), gradient([7, 3, 0], 1)]


def train(tx, grads, params=PARAMS, apply=jaccum.apply_updates):
    @jax.jit
    def step(params, state, grad):
        updates, state = tx.update(grad, state, params)
        return apply(params, updates), state

    state = tx.init(params)
    for grad in grads:
        params, state = step(params, state, grad)
    return params


def by_shape(choose, yes, no):
    def label(tree):
        return jax.tree.map(lambda x: "yes" if choose(x) else "no", tree)

    return optax.partition({"yes": yes, "no": no}, label)


FAST, SLOW = optax.sgd(1.0), optax.sgd(0.01)
ADAGRAD = optax.adagrad(0.5)


@pytest.mark.parametrize(
    "inner",
    [
        by_shape(lambda x: x.size > 80, FAST, SLOW),
        by_shape(lambda x: x.size > 200, ADAGRAD, optax.adagrad(0.01)),  # At the edge.
        by_shape(lambda x: len(x) == 100, ADAGRAD, SLOW),
        by_shape(lambda x: 50 < x.size < 1000, ADAGRAD, optax.lamb(0.1)),
        optax.masked(FAST, lambda tree: jax.tree.map(lambda x: x.size > 80, tree)),
    ],
)
def test_labels_go_by_the_whole_table(inner):
    assert_close(train(jaccum.lazy(inner), GRADS), train(inner, jaccum.densify(GRADS)))


def test_a_table_that_is_read_whole_is_still_lazy_and_logged(caplog):
    adam = optax.adam(0.1)
    labelled = jaccum.lazy(by_shape(lambda x: len(x) == 100, adam, adam))
    assert_close(train(labelled, GRADS), train(jaccum.lazy(adam), GRADS))
    assert "grads['items'] by its shape" in caplog.text


@pytest.mark.parametrize("mixing", [optax.lamb(0.1), optax.clip_by_block_rms(1.0)])
def test_the_whole_tables_optimizer_is_the_one_that_is_checked(mixing):
    with pytest.raises(ValueError, match="element-wise"):
        train(jaccum.lazy(by_shape(lambda x: 50 < x.size < 999, mixing, FAST)), GRADS)


def test_a_label_by_size_costs_no_table():
    tx = jaccum.lazy(by_shape(lambda x: x.size > 999, optax.adam(0.1), SLOW))
    table = jax.ShapeDtypeStruct((100_000, 16), jnp.float32)
    grad = IndexedSlices(jnp.ones((4, 16)), jnp.arange(4), table.shape)
    lowered = jax.jit(tx.update, donate_argnums=1).lower(
        grad, jax.eval_shape(tx.init, table)
    )
    assert hlo.temporaries(lowered.compile()) < 0.02 * hlo.nbytes(table)


def raw_noise(grads, _):
    key = jax.random.PRNGKey(0)
    return jax.tree.map(lambda x: x + jax.random.uniform(key, x.shape), grads)


@pytest.mark.parametrize(
    "inner", [optax.noisy_sgd(1.0, key=0), optax.stateless(raw_noise)]
)
def test_noise_on_a_table_is_refused(inner):
    tx = jaccum.lazy(optax.apply_if_finite(inner, 1))
    with pytest.raises(ValueError, match=r"random numbers.*densify"):
        jax.eval_shape(tx.update, GRADS[0], tx.init(PARAMS))


def test_noise_on_dense_leaves_alone_is_allowed():
    inner = by_shape(lambda x: x.ndim == 1, optax.noisy_sgd(1.0, key=0), FAST)
    inner = optax.apply_if_finite(inner, 1)
    assert_close(train(jaccum.lazy(inner), GRADS), train(inner, jaccum.densify(GRADS)))


def test_lookahead_synchronizes_the_rows_of_earlier_steps_too():
    inner = optax.lookahead(FAST, 2, 0.5)
    params = optax.LookaheadParams.init_synced(PARAMS)
    with pytest.warns(UserWarning, match="lookahead"):
        actual = train(jaccum.lazy(inner), GRADS, params)
    assert_close(actual, train(inner, jaccum.densify(GRADS), params))


@pytest.mark.parametrize("rows", [[[3, 4], [3, -1]], np.arange(40) % 7])
def test_apply_if_finite_works_outside(rows):
    good = [gradient(rows, seed) for seed in range(2)]
    bad = good[0] | {
        "users": good[0]["users"].with_values(np.nan * good[0]["users"].values)
    }
    tx = optax.apply_if_finite(jaccum.lazy(ADAGRAD), 3)
    assert_close(
        train(tx, [good[0], bad, good[1]]), train(ADAGRAD, jaccum.densify(good))
    )


TABLES = {"items": True, "users": True, "bias": False}
BATCHES = np.array([[3, 29, 3], [7, 3, 0], [1, 1, 7], [0, 5, 5]])
MOMENTUM = optax.sgd(0.5, 0.9)  # Unlike its lazy form, it moves unread rows.
LAZY, CLIP = jaccum.lazy(MOMENTUM), optax.clip_by_global_norm(0.1)


def lookup_loss(params, ids):
    return jnp.sin(params["items"][ids] * params["users"][ids] + params["bias"]).mean()


def by_name(items, users, bias=MOMENTUM):
    parts = {"items": items, "users": users, "bias": bias}
    return optax.partition(parts, {name: name for name in parts})


def window(inner, users=6):
    rows = {"items": 6, "users": users, "bias": None}
    return jaccum.accumulate(inner, 2, max_rows=rows)


def by_hand(lazy_tables, every, clips, scale):
    """Momentum in NumPy, which leaves the unread rows of `lazy_tables` alone."""
    params = jax.tree.map(np.array, PARAMS)
    trace = jax.tree.map(np.zeros_like, params)
    for ids in BATCHES.reshape(-1, 3 * every):
        grads = jax.device_get(jax.jit(jax.grad(lookup_loss))(params, ids))
        norm = np.sqrt(sum((x**2).sum() for x in grads.values()))
        factor = min(1, 0.1 / norm) if clips else 1
        for name, grad in grads.items():
            rows = np.unique(ids) if name in lazy_tables else slice(None)
            trace[name][rows] = 0.9 * trace[name][rows] + factor * grad[rows]
            params[name][rows] -= 0.5 * scale * trace[name][rows]
    return params


def case(name, tx, lazy_tables=(), every=1, clips=False, scale=1):
    return pytest.param(tx, (lazy_tables, every, clips, scale), id=name)


@pytest.mark.parametrize(
    ("tx", "oracle"),
    [
        case("plain", MOMENTUM),
        case("clip first", optax.chain(CLIP, LAZY), clips=True),
        case("negated after", optax.chain(LAZY, optax.scale(-1)), scale=-1),
        case("apply_if_finite", optax.apply_if_finite(LAZY, 1), SHAPES),
        case("partition", by_name(LAZY, LAZY), SHAPES),
        case("one part", by_name(LAZY, MOMENTUM), ["items"]),
        case("one part of a window", window(by_name(MOMENTUM, LAZY)), ["users"], 2),
        case("window clips", window(optax.chain(CLIP, LAZY)), every=2, clips=True),
        case("wrapped lazy window", optax.chain(window(LAZY)), SHAPES, 2),
        case(
            "negated window",
            optax.chain(window(MOMENTUM, None), optax.scale(-1)),
            every=2,
            scale=-1,
        ),
        case(
            "guarded window",
            optax.apply_if_finite(jaccum.accumulate(MOMENTUM, 2), 1),
            every=2,
        ),
        case("MultiSteps", optax.MultiSteps(MOMENTUM, 2), every=2),
    ],
)
def test_train_step_gives_rows_only_to_what_takes_them(tx, oracle):
    step = jaccum.train_step(lookup_loss, tx, sparse=TABLES)
    params, state = PARAMS, step.init(PARAMS)
    for ids in BATCHES:
        params, state, _ = step(params, state, ids)
    assert_close(params, by_hand(*oracle))


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (optax.chain(CLIP, window(LAZY)), r"grads\['items'\].*outermost"),
        (optax.chain(jaccum.lazy(optax.noisy_sgd(1.0, key=0))), "random numbers"),
        (by_name(jaccum.lazy(optax.lamb(0.1)), LAZY), "element-wise"),
    ],
)
def test_train_step_refuses_rows_that_are_needed_and_cannot_be_used(tx, message):
    step = jaccum.train_step(lookup_loss, tx, sparse=TABLES)
    with pytest.raises(ValueError, match=message):
        step.lower(PARAMS, step.init(PARAMS), BATCHES[0])


def test_optax_applies_sparse_updates_too():
    actual = train(jaccum.lazy(ADAGRAD), GRADS, apply=optax.apply_updates)
    assert_close(actual, train(ADAGRAD, jaccum.densify(GRADS)))
    on_host = optax.apply_updates(np.zeros(3), IndexedSlices([1.0, 2.0], [1, 1], (3,)))
    assert on_host.tolist() == [0, 3, 0]
    with pytest.raises(TypeError, match=r"jaccum\.lazy"):
        train(FAST, GRADS, apply=optax.apply_updates)


def test_an_nnx_optimizer_takes_sparse_gradients():
    def trained(tx, sparse):
        model = nnx.Embed(10, 2, rngs=nnx.Rngs(0))
        graph = nnx.graphdef(model)
        grad_fn = jaccum.value_and_grad(
            lambda params, ids: jnp.sin(nnx.merge(graph, params)(ids)).mean(),
            microbatch_size=2,
            sparse=sparse,
        )

        @nnx.jit
        def step(model, optimizer, ids):
            optimizer.update(model, grad_fn(nnx.state(model), ids)[1])

        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        for ids in ([1, 1, 4, 9], [4, 0, 0, 0]):
            step(model, optimizer, jnp.array(ids))
        return model.embedding[...]

    assert_close(trained(jaccum.lazy(ADAGRAD), True), trained(ADAGRAD, None))


def test_an_nnx_model_takes_a_sparse_window():
    model = nnx.Embed(30, 2, rngs=nnx.Rngs(0))
    grads, table = [grad["users"] for grad in GRADS], model.embedding[...]
    tx = jaccum.accumulate(jaccum.lazy(ADAGRAD), 2, max_rows=6)
    state = tx.init(nnx.state(model))
    for grad in grads:
        params = nnx.state(model)
        updates, state = tx.update(
            jax.tree.map(lambda _, g=grad: g, params), state, params
        )
        nnx.update(model, jaccum.apply_updates(params, updates))
    mean = sum(jaccum.densify(grads)) / 2
    assert_close(model.embedding[...], train(ADAGRAD, [mean], table))


def sparse_step():
    tx = jaccum.lazy(optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1)))
    table = jnp.ones((9, 2), jnp.bfloat16)
    grad = IndexedSlices(jnp.ones((3, 2), table.dtype), jnp.array([3, 9, 3]), (9, 2))
    state, matrix = tx.init(table), sparse.BCOO.fromdense(table)

    def step():
        updates, _ = tx.update(grad, state, table)
        return jaccum.apply_updates(table, updates), jaccum.densify((grad, matrix))

    return step


def test_debug_nans_is_quiet():
    step = sparse_step()
    with jax.debug_nans(), jax.disable_jit():
        assert step()[0][3, 0] < 1


def test_device_arrays_transfer_nothing():
    step = sparse_step()
    with jax.transfer_guard("disallow"):
        table, _ = step()
    assert table[3, 0] < 1
