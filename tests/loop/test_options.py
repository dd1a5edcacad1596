"""Each option of `value_and_grad`, on data where ignoring it gives another answer."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaccum
from benchmarks import hlo
from benchmarks.compiles import compilations
from tests import declared, support
from tests.support import assert_close

ONE, ROWS = jnp.ones(()), jnp.arange(1.0, 5)


def mean(w, x):
    return jnp.mean(w * x)


def test_rows_along_any_axis_and_leaves_that_are_shared():
    def loss(w, batch, y):
        assert batch["positions"].shape[::2] == (3, 4)
        rows = jnp.einsum("abc,c->b", batch["positions"], batch["shared"])
        return jnp.mean(jnp.sin(w * rows) * y[0]) * len(batch["name"])

    rng = np.random.default_rng(0)
    batch = {"positions": rng.normal(size=(3, 5, 4)), "shared": ROWS, "name": "ab"}
    axes = {"positions": 1, "shared": None, "name": None}, -1
    args = ONE, batch, rng.normal(size=(1, 5))
    grad_fn = declared.value_and_grad(
        loss, microbatch_size=2, batch_argnums=[1, 2], batch_axes=axes
    )
    assert_close(grad_fn(*args), jax.value_and_grad(loss)(*args), 1e-4)


@pytest.mark.parametrize("entries", [(1, 2), ("x", "seen")])
def test_arguments_are_found_however_they_are_passed(entries):
    def loss(w, x, seen, *, key):
        return mean(w, x), seen + 1, jax.random.bits(key)

    grad_fn = declared.value_and_grad(
        loss,
        microbatch_size=2,
        batch_argnums=entries[0],
        state_argnum=entries[1],
        key_argnums="key",
        has_aux=True,
        aux_reduction="stack",
    )
    key = jax.random.key(0)
    for result in grad_fn(ONE, ROWS, 1, key=key), grad_fn(ONE, key=key, seen=1, x=ROWS):
        (_, seen, bits), grad = result
        assert (seen, len(set(bits.tolist())), grad) == (3, 2, 2.5)
    with compilations() as seen:
        grad_fn(ONE, ROWS, 7, key=key)
    assert not [name for name in seen if "microbatched" in str(name)]


def padded(w, x, seen):
    aux = {
        "rows": x + 1,
        "each": x.sum() - 9,
        "low": x.min(),
        "count": 1,
        "mean": x.max(),
    }
    return jaccum.reduce_loss(w * x, x > 0), seen + 1, aux


@pytest.mark.parametrize("skip_empty", [False, True])
def test_an_empty_microbatch_counts_unless_it_is_skipped(skip_empty):
    rules = {
        "rows": "concat",
        "each": "stack",
        "low": "min",
        "count": "sum",
        "mean": None,
    }
    grad_fn = declared.value_and_grad(
        padded,
        microbatch_size=2,
        state_argnum=2,
        has_aux=True,
        aux_reduction=rules,
        skip_empty=skip_empty,
    )
    (loss, seen, aux), grad = grad_fn(ONE, jnp.array([0, -5, 1, 2, 6, -1, -7.0]), 0)
    assert_close((loss.value, grad, aux["mean"]), (3, 3, 10 / 3))  # Not 4, by rows.
    found = [seen, aux["count"], aux["low"], aux["each"].tolist(), aux["rows"].tolist()]
    skipped = [2, 2, -1, [0, -6, -4, 0], [0, 0, 2, 3, 7, 0, 0]]
    kept = [4, 4, -7, [-14, -6, -4, -16], [1, -4, 2, 3, 7, 0, -6]]
    assert found == (skipped if skip_empty else kept)


def test_a_skipped_microbatch_is_not_run_and_has_no_rows():
    seen = []

    def loss(table, ids):
        jax.debug.callback(seen.append, ids)
        return jaccum.reduce_loss(table[ids], ids < 4, reduction="sum")

    grad_fn = declared.value_and_grad(
        loss, microbatch_size=1, skip_empty=True, sparse=True
    )
    rows = grad_fn(jnp.ones(6), jnp.array([5, 1, 4, 2]))[1].indices.tolist()
    jax.effects_barrier()
    assert (rows, len(seen)) == ([1, 2, 6, 6], 2)


@pytest.mark.parametrize("skip_empty", [False, True])
def test_replicas_that_exchange_values_are_exact_and_keep_step(skip_empty):
    def loss(w, x):  # An empty replica still moves the others' mean.
        centred = w * x - jax.lax.pmean(jnp.mean(w * x), "data")
        return jaccum.reduce_loss(centred**2, x > 2)

    def plain(w, x):
        return jnp.average((w * x - jnp.mean(w * x, 0)) ** 2, weights=x > 2)

    x = jnp.array([[1.0, 0], [3, 0], [7, 1], [2, 9]])
    grad_fn = declared.value_and_grad(
        loss, microbatch_size=1, axis_name="data", skip_empty=skip_empty
    )
    grads = support.MAPS["pmap"](lambda x: grad_fn(ONE, x)[1])(x)
    assert_close(grads[0], jax.grad(plain)(ONE, x))


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_batch_of_nothing_but_masked_nans_gives_zero(reduction):
    def loss(w, x):
        return jaccum.reduce_loss(w * x, x > 0, reduction=reduction)

    value, grad = declared.value_and_grad(loss, microbatch_size=2)(
        ONE, jnp.full(4, jnp.nan)
    )
    assert (value.value, value.weight, grad) == (0, 0, 0)


def test_dtypes_of_the_sum_and_of_the_result_go_leaf_by_leaf():
    def loss(params, x):
        return jnp.sum(sum(p.astype("float32") for p in params.values()) * x)

    params = {"a": ONE, "b": ONE, "c": ONE.astype(jnp.bfloat16)}
    grads = jaccum.value_and_grad(
        loss,
        microbatch_size=1,
        reduction="sum",
        dtype={"a": jnp.bfloat16, "b": None, "c": None},
        grad_dtype={"a": None, "b": jnp.float16, "c": jnp.float32},
    )(params, jnp.ones(301))[1]
    found = [(float(x), x.dtype.name) for x in grads.values()]
    assert found == [(256, "float32"), (301, "float16"), (301, "float32")]


@pytest.mark.parametrize("size", [8, 400], ids=["table", "list"])
def test_dtype_reaches_sparse_rows(size):
    grad_fn = jaccum.value_and_grad(
        lambda t, i: t[i].sum() * 1.001,
        microbatch_size=4,
        reduction="sum",
        sparse=True,
        dtype=jnp.bfloat16,
    )
    assert (
        grad_fn(jnp.ones(size), jnp.arange(12) % 8)[1].values[:8].tolist()
        == [2] * 4 + [1] * 4
    )


@pytest.mark.parametrize(
    "options",
    [{}, {"transform": lambda g: g}, {"axis_name": "data"}],
    ids=["plain", "transform", "replicas"],
)
def test_a_float16_sum_holds_whatever_mean_fits(options):
    def loss(w, x):
        return jaccum.reduce_loss(w * x, jnp.full(x.shape, 4096))

    grad_fn = declared.value_and_grad(
        loss, microbatch_size=1, dtype=jnp.float16, **options
    )
    with jax.set_mesh(support.make_mesh(data=2)):
        assert grad_fn(np.float32(1), np.full(4, 40_000.0))[1] == 40_000


def test_keep_max_takes_the_largest_share():
    def loss(params, x):
        return jaccum.reduce_loss((params["sum"] - params["max"]) * x, x)

    grad_fn = declared.value_and_grad(
        loss, microbatch_size=1, keep_max={"sum": False, "max": True}
    )
    grads = grad_fn({"sum": ONE, "max": ONE}, jnp.array([3.0, 0, 1, 4]))[1]
    assert grads == {"sum": 26 / 8, "max": -1 / 8}


@pytest.mark.parametrize(
    "dtype", ["int8", "uint8", "bool", "float8_e4m3fn", "bfloat16"]
)
def test_extremes_in_every_dtype(dtype):
    x = jnp.array([-7, -2, -3] if dtype != "uint8" else [7, 2, 3]).astype(dtype)
    x = jnp.stack([x, jnp.zeros_like(x) if dtype == "bool" else -x], axis=1)
    run = jaccum.microbatch(
        lambda _, x: (x[0], x[0]), microbatch_size=1, out_reduction=("max", "min")
    )
    host = np.asarray(x)
    support.assert_same(run(None, x), (host.max(0), host.min(0)))


def test_a_flag_in_the_state_has_no_sum():
    grad_fn = declared.value_and_grad(
        lambda w, x, state: (mean(w, x), state),
        microbatch_size=1,
        state_argnum=2,
        state_reduction="sum",
    )
    with pytest.raises(TypeError, match=r"state\['seen'\].*`state_reduction`"):
        grad_fn(jnp.ones(()), jnp.ones(2), {"seen": jnp.array(True)})


@pytest.mark.parametrize("mapping", ["checked", "auto"])
def test_state_reduction_across_replicas(mapping):
    def loss(w, x, s):
        new = {
            "tokens": s["tokens"] + x.sum().astype(int),
            "top": jnp.maximum(s["top"], x.max()),
        }
        return mean(w, x), new | {"mean": s["mean"] + x.sum()}

    rules = {"tokens": "sum", "top": "max", "mean": None}
    grad_fn = declared.value_and_grad(
        loss, microbatch_size=1, state_argnum=2, state_reduction=rules, axis_name="data"
    )

    def call(x):
        return grad_fn(np.float32(1), x, {"tokens": 100, "top": 0.0, "mean": 0.0})[0][1]

    if mapping == "auto":
        with jax.set_mesh(support.make_mesh(data=4)):
            state = call(np.arange(8.0))
    else:
        state = support.replica(
            support.MAPS[mapping](call)(np.arange(8.0).reshape(4, 2))
        )
    assert state == {"tokens": 128, "top": 7, "mean": 7}


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_keys_differ_by_microbatch_replica_and_step_under_every_generator(impl):
    draw = jaccum.microbatch(
        lambda key, x: jax.random.bits(key, (2,)),
        microbatch_size=1,
        key_argnums=0,
        out_reduction="stack",
        axis_name="data",
    )
    keys = [jax.random.fold_in(jax.random.key(0, impl=impl), step) for step in range(3)]
    with jax.set_mesh(support.make_mesh(data=4)):
        bits = np.concatenate([draw(key, np.ones(12)) for key in keys])
    assert len(np.unique(bits, axis=0)) == 36


def test_a_key_in_the_batch_without_an_axis_is_shared():
    def noisy(w, x, key):
        return mean(w, x) * jax.random.uniform(key)

    args = ONE, ROWS, jax.random.key(0)
    grad_fn = declared.value_and_grad(
        noisy, microbatch_size=2, batch_argnums=(1, 2), batch_axes=(0, None)
    )
    assert_close(grad_fn(*args), jax.jit(jax.value_and_grad(noisy))(*args))


def test_python_state_is_read_again_under_a_new_trace():
    scale = [1.0]
    grad_fn = declared.value_and_grad(
        lambda w, x: scale[0] * mean(w, x), microbatch_size=2
    )
    for scale[0] in (1.0, 2.0):
        assert jax.jit(lambda: grad_fn(ONE, ROWS)[1])() == 2.5 * scale[0]


@pytest.mark.parametrize(
    "members", [{}, {"__call__": lambda self: None}], ids=["plain", "callable"]
)
def test_a_mutable_argument_is_not_kept_alive(members):
    grad_fn = declared.value_and_grad(lambda w, x, _: mean(w, x), microbatch_size=2)
    config = type("Config", (), members)()
    grad_fn(ONE, ROWS, config)
    alive = weakref.ref(config)
    del config
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("size", [6, 600], ids=["table", "list"])
def test_the_rows_that_come_back_do_not_depend_on_the_microbatch_size(size):
    ids, mask = jnp.array([1, 2, 4, 4, 1, 0, 1, 1]), jnp.array([1, 0, 0, 0, 2, 1, 1, 1])

    def loss(table, batch):
        return jaccum.reduce_loss(table[batch[0]] ** 2, batch[1])

    expected = jax.grad(lambda t: loss(t, (ids, mask)).value)(jnp.ones(size))
    for rows in (1, 3):
        grad = declared.value_and_grad(loss, microbatch_size=rows, sparse=True)(
            jnp.ones(size), (ids, mask)
        )[1]
        assert grad.indices.tolist() == [0, 1, 2, 4] + [size] * (min(size, 8) - 4)
        assert_close(jaccum.densify(grad), expected)


def test_sparse_memory_follows_a_small_table():
    def temporaries(rows):
        grad_fn = declared.value_and_grad(
            lambda t, i: jnp.mean(t[i] ** 2), microbatch_size=4, sparse=True
        )
        lowered = jax.jit(grad_fn).lower(jnp.ones((50, 32)), jnp.ones((rows, 16), int))
        return hlo.temporaries(lowered.compile())

    assert temporaries(4000) < 1.1 * temporaries(40)


def test_a_clean_run_raises_no_false_alarm():
    grad_fn = declared.value_and_grad(
        lambda w, x: jaccum.reduce_loss(w * x, x > 2), microbatch_size=2
    )
    with jax.debug_nans(), jax.disable_jit():
        assert grad_fn(ONE, ROWS)[1] == 3.5
    with jax.transfer_guard("disallow"):
        grad = grad_fn(ONE, ROWS)[1]
    assert grad == 3.5


def test_strict_promotion_rules_are_respected():
    def loss(w, x):
        return jaccum.reduce_loss(w * x, x > 2) + jaccum.Loss(
            jnp.sum(w * x), 2
        ), x.max()

    grad_fn = declared.value_and_grad(
        loss, microbatch_size=3, has_aux=True, aux_reduction="max"
    )
    args = ONE.astype(jnp.bfloat16), ROWS.astype(jnp.bfloat16)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        grad = grad_fn(*args)[1]
    assert grad == 8.5


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"batch_axes": 1}, ValueError, r"args\[1\]\['x'\].*axis 1.*`batch_axes`"),
        ({"batch_axes": None}, ValueError, "no array to split"),
        ({"batch_axes": {"y": 0}}, ValueError, "`batch_axes` does not match"),
        ({"batch_axes": {"x": "0"}}, TypeError, r"batch_axes\['x'\].*int"),
        ({"batch_argnums": [1], "batch_axes": (0, 0)}, ValueError, "entry for each"),
        ({"batch_argnums": "rows"}, TypeError, "`batch_argnums` names argument 'rows'"),
        ({"key_argnums": "batch"}, ValueError, "`key_argnums`.*distinct"),
        ({"batch_argnums": "w"}, ValueError, "`batch_argnums`.*distinct"),
        ({"state_reduction": "sum"}, ValueError, "Set `state_argnum`"),
        ({"state_argnum": 2, "state_reduction": "concat"}, ValueError, "'concat'"),
        ({"keep_max": {"w": 1}}, TypeError, r"keep_max\['w'\].*booleans"),
        ({"keep_max": True, "sparse": True}, ValueError, "params is in `keep_max`"),
        ({"grad_dtype": jnp.int32}, TypeError, "grad_dtype=int32"),
        ({"dtype": {"w": jnp.float32}}, ValueError, "`dtype` does not match"),
    ],
)
def test_a_wrong_axis_name_or_mask_is_named(options, error, message):
    with pytest.raises(error, match=message):
        declared.value_and_grad(lambda w, batch: w.sum(), microbatch_size=2, **options)(
            ROWS, {"x": ROWS}
        )
