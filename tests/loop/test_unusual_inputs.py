"""Models and arguments that are rare, but that `jax.value_and_grad` takes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaccum
from tests import declared

W, X = np.split(np.random.default_rng(0).normal(size=(7, 3)).astype("float32"), [3])


def check(fun, params, *args):
    def unsplit(params):
        loss = fun(params, *args)
        return getattr(loss, "value", loss)

    loss, grads = declared.value_and_grad(fun, microbatch_size=2)(params, *args)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5),
        (getattr(loss, "value", loss), grads),
        jax.jit(jax.value_and_grad(unsplit))(params),
    )


def test_custom_gradient_closes_over_an_argument():
    def loss(w, x, strength):
        reverse = jax.custom_gradient(lambda h: (h, lambda g: -strength * g))
        return jnp.tanh(reverse(x @ w)).mean()

    check(loss, W, X, jnp.float32(0.3))


def test_custom_jvp_closes_over_the_rows():
    def loss(w, x):
        slope, straight = jnp.cos(x), jax.custom_jvp(lambda h: jnp.round(h))
        straight.defjvp(lambda hs, dhs: (jnp.round(hs[0]), slope * dhs[0]))
        return jaccum.reduce_loss(straight(x @ w), x[:, 0] > 0)

    check(loss, W, X)


def test_sum_with_signed_weights_that_cancel():
    def loss(w, batch):
        scores = batch["x"] @ w
        ratios = jnp.exp(scores - lax.stop_gradient(scores))
        return jaccum.reduce_loss(ratios, batch["advantages"], reduction="sum")

    check(loss, W, {"x": X, "advantages": jnp.array([1.0, -1, 2, 1])})


def unmasked_sum(w, batch):
    return jaccum.Loss(jnp.tanh(batch["x"] @ w).sum(), batch["mask"].sum(), "sum")


def test_sum_counts_at_weight_zero():
    check(unmasked_sum, W, {"x": X, "mask": jnp.array([1.0, 0, 0, 0])})


@pytest.mark.parametrize("skip_empty", [False, True])
def test_masked_sum_keeps_nan_out(skip_empty):
    def loss(w, x):
        return jaccum.reduce_loss(w * x, x == x, reduction="sum")

    grad_fn = declared.value_and_grad(loss, microbatch_size=1, skip_empty=skip_empty)
    value, grad = grad_fn(jnp.ones(()), jnp.array([2, jnp.nan, 3]))
    assert (value.value, value.weight, grad) == (5, 2, 5)


def test_scan_over_no_layers():
    def loss(params, x):
        return lax.scan(lambda h, w: (h @ w, None), x @ params[0], params[1])[0].mean()

    check(loss, (W, jnp.zeros((0, 3, 3))), X)


def test_narrow_index_into_a_long_table():
    def loss(table, x, i):
        return jnp.mean(x * lax.dynamic_index_in_dim(table, i))

    check(loss, jnp.ones((300, 3)), X, jnp.uint8(200))


def test_keys_are_concatenated():
    keys = jax.random.split(jax.random.key(0), 3)
    grad_fn = declared.value_and_grad(
        lambda w, k: (w.sum(), k),
        microbatch_size=2,
        has_aux=True,
        aux_reduction="concat",
    )
    assert (grad_fn(W, keys)[0][1] == keys).all()


def test_batch_in_argument_0_may_be_edited():
    def doubled(batch):
        batch["x"] = 2 * batch["x"]
        return batch["x"].mean()

    mean = declared.microbatch(doubled, microbatch_size=2, batch_argnums=0)({"x": X})
    np.testing.assert_allclose(mean, 2 * X.mean(), atol=1e-6)


def test_a_metric_that_would_be_lost_is_refused():
    nnx = pytest.importorskip("flax.nnx")

    def evaluate(w, x, metric):
        metric.update(values=x @ w)
        return x.mean()

    with pytest.raises(ValueError, match=r"changes args\[2\]"):
        declared.microbatch(evaluate, microbatch_size=2)(W, X, nnx.metrics.Average())


def test_one_axis_is_mapped_and_one_is_not():
    def loss(w, x):
        return jaccum.reduce_loss(jnp.tanh(x @ w), x[:, 0] > 0)

    x, auto = np.concatenate([X, -2 * X]), jax.sharding.AxisType.Auto
    grad_fn = declared.value_and_grad(loss, microbatch_size=1, axis_name=("a", "b"))
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), axis_types=(auto, auto))):
        mapped = jax.shard_map(
            grad_fn, in_specs=(jax.P(), jax.P("a")), out_specs=jax.P(), axis_names={"a"}
        )
        grads = jax.jit(mapped)(W, x)[1]
    expected = jax.jit(jax.grad(lambda w: loss(w, x).value))(W)
    np.testing.assert_allclose(grads, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("max", [3, 1.5, True]),
        ("min", [1, 0.5, False]),
        ("sum", [4, 2, 1]),
        ("stack", [[3, 1], [1.5, 0.5], [True, False]]),
    ],
)
def test_python_numbers_in_aux(rule, expected):
    grad_fn = declared.value_and_grad(
        lambda w, x: (jnp.mean(w * x), [len(x), len(x) / 2, len(x) > 1]),
        microbatch_size=3,
        has_aux=True,
        aux_reduction=rule,
    )
    assert [x.tolist() for x in grad_fn(jnp.ones(()), jnp.ones(4))[0][1]] == expected


@pytest.mark.parametrize("dtype", [str, bytes, object, "datetime64[Y]"])
def test_strings_beside_the_rows(dtype):
    batch = {"x": jnp.array([1.0, 2, 3, 6]), "id": np.array(["2001"] * 4, dtype)}

    def run(axes):
        return declared.value_and_grad(
            lambda w, b: jnp.mean(w * b["x"]), microbatch_size=2, batch_axes=axes
        )(jnp.ones(()), batch)

    assert run({"x": 0, "id": None})[1] == 3
    with pytest.raises(TypeError, match=r"\['id'\].*`batch_axes` of None"):
        run(0)


@pytest.mark.parametrize("trim", [None, jaccum.Trim(lambda x: x)])
def test_no_tracer_leaks(trim):
    def total(w, x):
        scale = 2 * w
        mean = declared.microbatch(
            lambda w, x: jaccum.reduce_loss(w * scale * x, x),
            microbatch_size=1,
            trim=trim,
        )
        return mean(w, x).value

    with jax.checking_leaks():
        assert jax.grad(total)(jnp.ones(()), jnp.array([[1.0, 0], [3, 0]])) == 10
