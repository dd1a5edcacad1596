import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jaccum
from benchmarks import hlo
from benchmarks.compiles import compilations
from tests import declared, support
from tests.support import assert_close, assert_same, plain_loss, weighted_loss

PARAMS = support.make_params()
ONE = np.float32(1)


@settings(max_examples=25)
@given(
    mask=st.lists(st.sampled_from([0, 0, 1, 2.5]), min_size=1, max_size=12),
    size=st.none() | st.integers(1, 14),
    reduction=st.sampled_from(["mean", "sum"]),
)
@example(mask=[0, 0, 1, 1, 0], size=2, reduction="mean")
@example(mask=[0, 0, 0], size=2, reduction="mean")
def test_it_equals_the_whole_batch(mask, size, reduction):
    batch = support.make_batch(len(mask)) | {"mask": np.float32(mask)}

    def loss(params, rows):
        assert len(rows["x"]) <= (size or len(mask))
        errors = support.errors(params, rows)
        return jaccum.reduce_loss(errors, rows["mask"], reduction=reduction)

    value, grads = declared.value_and_grad(loss, microbatch_size=size)(PARAMS, batch)

    scale = sum(mask) if reduction == "sum" else 1
    whole = jax.jit(jax.value_and_grad(lambda p: scale * plain_loss(p, batch)))(PARAMS)
    assert_close((value.value, grads), whole, 5e-5)
    assert (value.weight, value.reduction) == (sum(mask), reduction)


@pytest.mark.parametrize("size", [2, 8])
@pytest.mark.parametrize(("reduction", "expected"), [("mean", 3), ("sum", 15)])
def test_uneven_splits_of_a_scalar_loss(size, reduction, expected):
    grad_fn = jaccum.value_and_grad(
        lambda w, x: getattr(jnp, reduction)(w * x),
        microbatch_size=size,
        reduction=reduction,
    )
    assert grad_fn(ONE, np.arange(1.0, 6)) == (expected, expected)


def test_a_penalty_counts_once_and_a_masked_nan_microbatch_not_at_all():
    def loss(w, x, mask):
        return jaccum.reduce_loss(w * x, mask) + w**2

    grad_fn = declared.value_and_grad(loss, microbatch_size=1, batch_argnums=(1, 2))
    value, grad = grad_fn(ONE, np.array([1, np.nan, 3]), np.array([1, 0, 3]))
    assert (value.value, grad) == (3.5, 4.5)


def test_a_negative_weight_on_the_device_is_loud():
    grad_fn = declared.value_and_grad(
        lambda w, x: jaccum.Loss(w, x.sum()), microbatch_size=1
    )
    value, grad = grad_fn(ONE, np.array([2.0, -1]))
    assert np.isnan([value.value, grad]).all()


def test_narrow_gradients_sum_in_float32_and_come_back_narrow():
    ones = jnp.ones(1024, jnp.bfloat16)
    grad_fn = declared.value_and_grad(lambda w, x: jnp.mean(w * x), microbatch_size=1)
    value, grad = grad_fn(ones[0], ones)
    assert (value, grad, value.dtype, grad.dtype) == (1, 1, ones.dtype, ones.dtype)


def test_other_leaves_get_none_and_other_arguments_pass_through():
    def loss(model, x, power, *, scale, names):
        assert (power, names) == (2, ["a"])
        return scale * jnp.mean(model["act"](model["w"] * x**power + model["n"]))

    model = {"w": ONE, "n": jnp.array(1), "act": jax.nn.relu, "rate": 0.5}
    grad_fn = declared.value_and_grad(loss, microbatch_size=2)
    _, grads = grad_fn(model, np.array([1.0, 2, 2]), 2, scale=jnp.array(2), names=["a"])
    assert grads == {"w": 6, "n": None, "act": None, "rate": 0}


@pytest.mark.parametrize("config", [types.SimpleNamespace(), type("Config", (), {})()])
def test_a_mutated_argument_is_read_again(config):
    grad_fn = declared.value_and_grad(
        lambda w, x, c, n: c.scale * w * x[:n].mean(), microbatch_size=2
    )
    for config.scale in (1.0, 2.0):
        assert grad_fn(ONE, np.ones(4), config, np.int64(2))[1] == config.scale


def test_a_state_may_come_back_wider():
    grad_fn = declared.value_and_grad(
        lambda w, x, s: (w, s + x.sum()), microbatch_size=2, state_argnum=2
    )
    assert grad_fn(ONE, np.ones(5), jnp.bfloat16(256))[0][1] == 261


def everything(w, rows, key, state):
    """Uses keys, carried state and every kind of `aux` at once."""
    state = {"seen": state["seen"] + len(rows), "total": state["total"] + rows.sum()}
    aux = {
        "mean": rows.mean(),
        "big": jaccum.reduce_loss(rows, rows > 7),
        "count": rows.sum() > 0,
        "moments": jnp.stack([rows.mean(), (rows**2).mean()]),
        "max": -rows.min(),
        "rows": rows,
        "noise": jax.random.uniform(key, rows.shape),
    }
    return jnp.mean(w * rows), state, aux


RULES = {
    "count": "sum",
    "moments": "mean",
    "max": "max",
    "rows": "concat",
    "noise": "concat",
}


@pytest.mark.grid(setting=["one device", "explicit", "checked"])
@pytest.mark.parametrize("setting", ["one device", "auto", "explicit", *support.MAPS])
def test_keys_state_aux_and_transform_work_together(setting):
    replicas = 1 if setting == "one device" else 4
    grad_fn = declared.value_and_grad(
        everything,
        microbatch_size=2,
        has_aux=True,
        key_argnums=2,
        state_argnum=3,
        aux_reduction=RULES | {"mean": None, "big": None},
        transform=lambda grad: jnp.minimum(grad, 9),
        axis_name=None if replicas == 1 else "data",
    )
    rows = np.arange(1.0, 13, dtype="float32")

    def call(rows):
        return grad_fn(ONE, rows, jax.random.key(0), {"seen": 0, "total": 0.0})

    if setting in support.MAPS:
        result = support.MAPS[setting](call)(rows.reshape(4, 3))
        joined = {k: np.ravel(result[0][2][k]) for k in ("rows", "noise")}
        (value, state, aux), grad = support.replica(result, 3)
        aux |= joined
    elif replicas == 1:
        (value, state, aux), grad = call(rows)
    else:
        with jax.set_mesh(support.make_mesh(setting == "explicit", data=4)):
            (value, state, aux), grad = jax.device_get(
                call(jax.device_put(rows, jax.P("data")))
            )

    parts = [
        r[i : i + 2] for r in rows.reshape(replicas, -1) for i in range(0, len(r), 2)
    ]
    assert_close(grad, sum(len(p) * min(p.mean(), 9) for p in parts) / 12)
    assert_close(
        (value, state), (6.5, {"seen": 12 // replicas, "total": 78 / replicas})
    )
    assert len(set(aux.pop("noise").tolist())) == 12
    expected = {
        "mean": 6.5,
        "big": jaccum.Loss(10, 5),
        "count": len(parts),
        "moments": np.array([6.5, (rows**2).mean()]),
        "max": -1,
        "rows": rows,
    }
    assert_close(aux, expected)


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_dropout_masks_differ_and_repeat_from_the_seed(make_key):
    def loss(w, rows, key):
        kept = jax.random.bernoulli(key, 0.5, rows.shape)
        return jnp.mean(w * rows * kept), kept

    grad_fn = declared.value_and_grad(
        loss, microbatch_size=1, has_aux=True, key_argnums=2, aux_reduction="concat"
    )
    masks = [grad_fn(ONE, np.ones((4, 32)), make_key(s))[0][1] for s in (0, 0, 1)]
    assert_same(masks[0], masks[1])
    assert len(np.unique(np.concatenate(masks), axis=0)) == 8


def test_integers_and_keys_in_the_state_come_from_replica_zero():
    def loss(w, rows, state):
        n = rows.sum().astype(int)
        return w * rows.sum(), (n, n > 1, jax.random.fold_in(state[2], n))

    grad_fn = declared.value_and_grad(
        loss, microbatch_size=1, state_argnum=2, axis_name="data"
    )

    def call(rows):
        (_, (n, flag, key)), _ = grad_fn(ONE, rows, (0, False, jax.random.key(0)))
        return n, flag, key == jax.random.fold_in(jax.random.key(0), 1)

    results = support.MAPS["checked"](call)(np.arange(1.0, 5).reshape(4, 1))
    assert [x.tolist() for x in results] == [[1] * 4, [False] * 4, [True] * 4]


def test_the_model_is_traced_twice_at_most_and_a_second_call_compiles_nothing():
    sizes = []

    def loss(params, batch):
        sizes.append(len(batch["x"]))
        return weighted_loss(params, batch)

    grad_fn = declared.value_and_grad(loss, microbatch_size=3)
    grad_fn(PARAMS, support.make_batch(20))
    with compilations() as seen:
        grad_fn(PARAMS, support.make_batch(20, seed=1))
    assert (sizes, seen) == ([3, 2], [])


def test_it_composes_with_vmap_grad_and_checkpoint():
    def sharpness(grad_fn, params, batch):
        return optax.tree.norm(jax.checkpoint(grad_fn)(params, batch)[1])

    ours = declared.value_and_grad(jax.checkpoint(weighted_loss), microbatch_size=2)
    batches = support.by_replica(support.make_batch(10), 2)
    batches["mask"][0, :2] = 0
    results = [
        jax.jit(jax.vmap(jax.grad(functools.partial(sharpness, fn)), (None, 0)))(
            PARAMS, batches
        )
        for fn in (ours, jax.value_and_grad(plain_loss))
    ]
    assert_close(*results)


def test_its_result_feeds_accumulate():
    grad_fn = declared.value_and_grad(weighted_loss, microbatch_size=2)
    tx, batches = (
        jaccum.accumulate(optax.sgd(-1.0), 2),
        [support.make_batch(n) for n in (3, 8)],
    )
    state = tx.init(PARAMS)
    for batch in batches:
        loss, grads = grad_fn(PARAMS, batch)
        updates, state = tx.update(grads, state, weight=loss.weight, value=loss)
    whole = jax.value_and_grad(plain_loss)(PARAMS, support.concat(batches))
    assert_close((state.value, updates), whole)


def test_temporaries_do_not_grow_with_the_batch():
    def temporaries(rows):
        grad_fn = declared.value_and_grad(
            lambda w, x: jnp.tanh(x @ w).mean(), microbatch_size=8
        )
        compiled = (
            jax.jit(grad_fn).lower(jnp.ones((64, 64)), jnp.ones((rows, 64))).compile()
        )
        return hlo.temporaries(compiled)

    assert temporaries(8000) < 1.05 * temporaries(80)


def mean(w, x):
    return jnp.mean(w * x)


X = np.ones(4)


@pytest.mark.parametrize(
    ("fun", "options", "args", "error", "message"),
    [
        (
            mean,
            {},
            (ONE, {"a": X, "b": X[:3]}),
            ValueError,
            r"\['b'\] has 3 rows.*same length",
        ),
        (mean, {}, (ONE, jaccum.IndexedSlices(X, [0] * 4, (9,))), TypeError, "by rows"),
        (mean, {}, (ONE, X[:0]), ValueError, "empty.*at least one row"),
        (mean, {}, (ONE, {"n": 3}), ValueError, r"\['n'\].*no rows"),
        (
            mean,
            {"microbatch_size": 0},
            (),
            ValueError,
            "`microbatch_size` is 0.*at least 1",
        ),
        (mean, {"microbatch_size": 2.0}, (), TypeError, "`microbatch_size`"),
        (mean, {"batch_argnums": 0}, (), ValueError, "Argument 0 is the parameters"),
        (mean, {"key_argnums": 1}, (), ValueError, "distinct"),
        (mean, {"key_argnums": 2}, (ONE, X, 0), TypeError, "random keys"),
        (mean, {}, (ONE,), TypeError, "by position"),
        (mean, {}, (jnp.arange(2), X), TypeError, "no floating-point array"),
        (jnp.multiply, {}, (ONE, X), TypeError, r"shape \(2,\).*scalar.*Reduce"),
        (lambda w, x: 1, {}, (ONE, X), TypeError, "real float"),
        (mean, {"has_aux": True}, (ONE, X), TypeError, r"must return `\(loss, aux\)`"),
        (
            lambda w, x: (w, {"y": x}),
            {"has_aux": True},
            (ONE, X),
            ValueError,
            r"aux\['y'\].*aux_reduction",
        ),
        (lambda w, x: (w, 1), {"has_aux": True}, (ONE, X), ValueError, "aux_reduction"),
        (
            lambda w, x: (w, w),
            {"has_aux": True, "aux_reduction": "concat"},
            (ONE, X),
            ValueError,
            "2 rows",
        ),
        (mean, {"has_aux": True, "aux_reduction": "mode"}, (), ValueError, "'mode'"),
        (
            lambda w, x, s: (w, [s]),
            {"state_argnum": 2},
            (ONE, X, 0),
            ValueError,
            "same structure",
        ),
        (mean, {"axis_name": "data"}, (ONE, X), ValueError, "neither a mapped axis"),
    ],
)
def test_bad_calls_name_the_cause(fun, options, args, error, message):
    with pytest.raises(error, match=message):
        declared.value_and_grad(fun, **{"microbatch_size": 2} | options)(*args)
