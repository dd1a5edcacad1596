"""`microbatch`, and its derivative, against the unsplit function."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaccum
from benchmarks import hlo
from tests import declared, support
from tests.support import assert_close

RNG = np.random.default_rng(0)
W, X = (RNG.normal(size=s).astype("float32") for s in [(4, 3), (12, 4)])
RULES = {"rows": "concat", "total": "sum", "top": "max", "low": "min", "count": "sum"}
RULES |= {"mean": None, "masked": None}


def everything(w, x, scale):
    y = jnp.tanh(x @ w) * scale
    return {
        "rows": y,
        "total": y.sum(0),
        "top": y.max(0),
        "low": y.min(),
        "count": jnp.sum(y > 0),
        "mean": jnp.mean(y**2),
        "masked": jaccum.reduce_loss(y[:, 0], jax.nn.relu(y[:, 1]) + 0.1),
    }


def rows_meet(out):
    spread = jax.nn.logsumexp(out["rows"] @ out["rows"].T, axis=1) @ jnp.arange(12.0)
    mixed = out["total"] @ out["top"] + out["low"] * out["count"]
    return spread + mixed + out["mean"] * out["masked"].value * out[
        "masked"
    ].weight, out


def derivative(wrap):
    def loss(w, x, scale):
        return rows_meet(wrap(lambda w, x: everything(w, x, scale))(w, x))

    return jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))


EXPECTED = jax.device_get(derivative(lambda fun: fun)(W, X, 2.0))


@pytest.mark.parametrize("size", [None, 5])
def test_any_loss_of_its_results_is_exact(size):
    def wrap(fun):
        return jaccum.microbatch(fun, microbatch_size=size, out_reduction=RULES)

    assert_close(derivative(wrap)(W, X, 2.0), EXPECTED, 1e-4)


@pytest.mark.grid(axis_name=["data"])
@pytest.mark.parametrize(
    ("explicit", "axis_name"), [(False, "data"), (True, "data"), (True, None)]
)
def test_on_a_mesh(explicit, axis_name):
    def named(w, x, scale):
        constrain = (
            jax.sharding.reshard if explicit else jax.lax.with_sharding_constraint
        )
        return everything(w, constrain(x, jax.P("data")), scale)

    def loss(w, x, scale):
        out = jaccum.microbatch(
            named, microbatch_size=4, out_reduction=RULES, axis_name=axis_name
        )(w, x, scale)
        return rows_meet(jax.sharding.reshard(out, jax.P()) if explicit else out)

    with jax.set_mesh(support.make_mesh(explicit, data=2)):
        args = *jax.device_put((W, X), (jax.P(), jax.P("data"))), 2.0
        compiled = (
            jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True)).lower(*args).compile()
        )
        assert_close(compiled(*args), EXPECTED, 1e-4)
    assert any(c.in_loop for c in hlo.collectives(compiled)) == (axis_name is None)


@pytest.mark.parametrize("closed_over", [False, True])
def test_the_derivative_beside_an_explicit_model_axis(closed_over):
    def fun(w, x):
        y = x @ w[0] * w[1]
        return {"rows": jnp.tanh(y), "mean": jnp.mean(y**2)}

    def split(w, x):
        return jaccum.microbatch(
            lambda given, x: fun(w if closed_over else given, x),
            microbatch_size=3,
            out_reduction={"rows": "concat", "mean": "mean"},
            axis_name="data",
        )(w, x)

    def loss(w, x, run):
        out = run(w, x)
        return jnp.var(out["rows"]) * out["mean"]

    rng = np.random.default_rng(0)
    w, x = (rng.normal(size=(n, 4)).astype("float32") for n in (4, 14))
    given = (w, np.float32(0.7)), x
    expected = jax.device_get(jax.grad(loss, (0, 1))(*given, fun))
    with jax.set_mesh(support.make_mesh(True, data=2, model=2)):
        args = jax.device_put(given, ((jax.P(None, "model"), jax.P()), jax.P("data")))
        grads = jax.jit(jax.grad(loss, (0, 1)), static_argnums=2)(*args, split)
    assert_close(grads, expected, 1e-4)


@pytest.mark.grid(mapping=["checked"])
@pytest.mark.parametrize("mapping", ["checked", "vmap"])
def test_inside_a_map_each_replica_keeps_its_rows(mapping):
    run = jaccum.microbatch(
        everything, microbatch_size=2, out_reduction=RULES, axis_name="data"
    )
    mapped = support.MAPS[mapping](lambda w, x: run(w, x, 2.0))

    def loss(w, x):
        out = mapped(jnp.stack([w] * 4), support.by_replica(x))
        first = jax.tree.map(lambda x: x[0], out)
        return rows_meet(first | {"rows": out["rows"].reshape(12, 3)})

    grads, out = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(W, X)
    assert_close((grads, out), (EXPECTED[0][:2], EXPECTED[1]), 1e-4)


def test_the_backward_pass_has_the_same_keys_and_the_batch_may_come_first():
    def noisy(x, key):
        return x * jax.random.normal(key, x.shape[1:])

    run = jaccum.microbatch(
        lambda x, key: noisy(x.T, key)[0],
        microbatch_size=1,
        batch_argnums=0,
        batch_axes=-1,
        key_argnums="key",
        out_reduction="stack",
    )
    noise, pull_back = jax.vjp(
        lambda x: run(x, key=jax.random.key(0)), jnp.ones((2, 3))
    )
    assert len(np.unique(noise)) == 6
    assert_close(pull_back(jnp.ones((3, 2)))[0], noise.T)


def test_narrow_parameters_sum_in_float32():
    run = jaccum.microbatch(
        lambda w, x: jnp.sum(w * x), microbatch_size=1, out_reduction="sum"
    )
    ones = jnp.ones(1024, jnp.bfloat16)
    assert jax.value_and_grad(run)(ones[0], ones) == (1024, 1024)


def test_a_masked_nan_stays_out_of_the_gradient():
    run = declared.microbatch(
        lambda w, x: jaccum.reduce_loss(w * x, x > 0), microbatch_size=1
    )
    assert jax.grad(lambda w: run(w, jnp.array([1, np.nan, 3])).value)(1.0) == 2


def test_its_gradient_holds_one_microbatchs_activations():
    def encode(w, x):
        return jax.lax.scan(lambda x, w: (jax.nn.gelu(x @ w), None), x, w)[0].mean(1)

    def temporaries(encode):
        def loss(w, x):
            z = encode(w, x)
            return optax.softmax_cross_entropy_with_integer_labels(
                z @ z.T, jnp.arange(64)
            ).mean()

        args = jnp.ones((6, 32, 32)), jnp.ones((64, 32, 32))
        return hlo.temporaries(jax.jit(jax.grad(loss)).lower(*args).compile())

    ours = jaccum.microbatch(encode, microbatch_size=4, out_reduction="concat")
    assert temporaries(ours) < 0.1 * temporaries(encode)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (None, r"result\['y'\].*`out_reduction`"),
        ("stack", r"result\['y'\] has shape \(5, 4\).*\(2, 4\).*'concat'"),
        ("all", "out_reduction is 'all'"),
    ],
)
def test_a_wrong_rule_names_the_leaf(rule, message):
    with pytest.raises(ValueError, match=message):
        jaccum.microbatch(lambda _, x: {"y": x}, microbatch_size=5, out_reduction=rule)(
            W, X
        )
