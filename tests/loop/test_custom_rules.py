"""Backward rules that are not linear, or that inject a gradient of their own."""

import contextlib
import inspect
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax
from jax.experimental import ode, pallas

import jaccum
from tests import declared, support
from tests.support import assert_close

RNG = np.random.default_rng(0)
X = jnp.asarray(RNG.normal(size=(8, 4)), "float32")
W = jnp.asarray(RNG.normal(size=(2, 4, 4)) / 2, "float32")
MASK = jnp.array([1.0, 3, 0, 0, 0, 2, 1, 1])
FRONTS = {
    "value_and_grad": declared.value_and_grad,
    "microbatch": lambda f, **o: jax.value_and_grad(declared.microbatch(f, **o)),
}


def with_rule(backward):
    """The identity, with `backward` from its result's cotangent to its argument's."""
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (backward(g),))
    return identity


def attacher(gradient=jnp.ones_like, **options):
    """Passes `x` on, and gives an auxiliary loss a gradient, as expert layers do."""

    @jax.custom_vjp
    def attach(x, auxiliary):
        return x

    attach.defvjp(lambda x, a: (x, a), lambda a, g: (g, gradient(a)), **options)
    return attach


def attached(attach):
    return lambda w, x: jnp.mean(attach(x @ w[0], jnp.mean(jnp.sin(x @ w[0]))) ** 2)


def over_layers(w, x):
    def layer(carry, w):
        h = jnp.tanh(carry[0] @ w)
        return (h, carry[1] + jnp.mean(h**2)), None

    return attacher()(*lax.scan(layer, (x, jnp.zeros(())), w)[0]).mean()


def in_a_branch(w, x):
    branches = attached(attacher()), lambda w, x: jnp.mean(x @ w[1])
    return lax.cond(w[0, 0, 0] < 9, *branches, w, x)


def row_by_row(w, x):
    def row(x):
        return attacher()(x @ w[0], jnp.sin(x @ w[1]).sum()) ** 2

    return lax.map(row, x).mean()


def through(rule):
    return lambda w, x: jnp.mean(with_rule(rule)(x @ w[0]) ** 2)


def by_norm(g):
    norm = jnp.linalg.norm(g, axis=-1, keepdims=True)
    return g * jnp.minimum(1, 0.3 / (norm + 1e-12))


def doubled_by_a_kernel(g):
    def kernel(x, y):
        y[...] = 2 * x[...]

    return pallas.pallas_call(kernel, jax.typeof(g), interpret=True)(g)


def by_callback(g):
    return jax.pure_callback(np.asarray, g, g)


LOSSES = {
    "injects": lambda w, x: attached(attacher())(w, x),
    "injects in jit": lambda w, x: attached(jax.jit(attacher()))(w, x),
    "injects in checkpoint": lambda w, x: attached(jax.checkpoint(attacher()))(w, x),
    "injects in a branch": in_a_branch,
    "injects over layers": over_layers,
    "injects alone": lambda w, x: attacher()(x @ w[0], jnp.mean(x @ w[1])).mean(),
    "injects by a callback": lambda w, x: attached(
        attacher(lambda a: by_callback(jnp.ones_like(a)))
    )(w, x),
    "injects a decay": lambda w, x: jnp.mean(x @ with_rule(lambda g: g + 0.1)(w[0])),
    "injects for each row": lambda w, x: jnp.mean(
        attacher()(x @ w[0], jnp.sin(x @ w[0]).sum(1)) ** 2
    ),
    "injects for each flattened row": lambda w, x: jnp.mean(
        attacher()(x @ w[0], jnp.sin(x @ w[0]).ravel()) ** 2
    ),
    "injects in a loop over rows": row_by_row,
    "injects into nothing trained": lambda w, x: jnp.mean(
        with_rule(by_norm)(attacher()(x @ w[0], x.mean())) ** 2
    ),
    "clips with an epsilon": through(by_norm),
    "clips by value": through(lambda g: jnp.clip(g, -0.03, 0.03)),
    "clips by where": through(lambda g: jnp.where(g > 0.03, 0.03, g)),
    "squashes": through(lambda g: jnp.tanh(20 * g)),
    "quantizes": through(lambda g: (g * 40).astype("int8").astype(g.dtype) / 40),
    "clips after a kernel": through(lambda g: by_norm(doubled_by_a_kernel(g))),
    "injects a decay in a float16 penalty": lambda w, x: (
        jnp.mean(x @ w[1])
        + jnp.float32(jnp.sum(jnp.float16(with_rule(lambda g: g + 8)(w[0])) * 0))
    ),
    "calls back": through(by_callback),
}


@pytest.mark.grid
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize(("front", "size"), [("value_and_grad", 3), ("microbatch", 2)])
def test_a_rule_gives_the_whole_batchs_gradient(name, front, size):
    ours = FRONTS[front](LOSSES[name], microbatch_size=size)
    expected = jax.jit(jax.value_and_grad(LOSSES[name]))(W, X)
    assert_close(jax.jit(ours)(W, X), expected, 1e-4)


def masked(w, batch, reduction="mean"):
    h = attacher()(batch[0] @ w[0], jnp.mean(jnp.sin(batch[0] @ w[1])))
    return jaccum.reduce_loss(h**2, batch[1], reduction=reduction)


@pytest.mark.grid
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("axis_name", [None, "data"])
def test_an_injected_mean_is_weighed_by_rows_and_not_by_the_mask(reduction, axis_name):
    expected = jax.grad(lambda w: masked(w, (X, MASK), reduction).value)(W)
    ours = declared.value_and_grad(masked, microbatch_size=2, axis_name=axis_name)
    with jax.set_mesh(support.make_mesh(data=2)):
        found = ours(*jax.device_get((W, (X, MASK))), reduction)[1]
    assert_close(found, expected, 1e-4)


@pytest.mark.parametrize("mapping", [None, "pmap", "checked"])
def test_microbatch_injects_once_over_replicas(mapping):
    loss = attached(attacher())
    grad = jax.grad(declared.microbatch(loss, microbatch_size=1, axis_name="data"))
    w, x = jax.device_get((W, X))
    if mapping == "pmap":
        found = jax.pmap(grad, "data", in_axes=(None, 0))(w, x.reshape(4, 2, 4)).mean(0)
    else:
        mapped = jax.shard_map(grad, in_specs=(P(), P("data")), out_specs=P())
        with jax.set_mesh(support.make_mesh(data=4)):
            found = jax.jit(mapped if mapping else grad)(w, x)
    assert_close(found, jax.grad(loss)(W, X), 1e-4)


@pytest.mark.parametrize("name", ["injects", "clips with an epsilon"])
def test_a_rule_in_a_window_of_one_call(name):
    tx = jaccum.accumulate(optax.sgd(1.0), 1)
    step = declared.train_step(LOSSES[name], tx, microbatch_size=2)
    assert_close(W - step(W, tx.init(W), X)[0], jax.grad(LOSSES[name])(W, X), 1e-4)


def test_a_clip_sees_its_share_of_all_replicas_weight():
    def loss(w, batch):
        return jaccum.reduce_loss(with_rule(by_norm)(batch[0] @ w[0]) ** 2, batch[1])

    expected = jax.grad(lambda w: loss(w, (X, MASK)).value)(W)
    ours = declared.value_and_grad(loss, microbatch_size=1, axis_name="data")
    with jax.set_mesh(support.make_mesh(data=4)):
        assert_close(ours(*jax.device_get((W, (X, MASK))))[1], expected, 1e-4)


def test_a_linear_rule_with_a_loop_keeps_float16_loss_scaling_finite():
    total = jax.custom_vjp(lambda z: jax.nn.logsumexp(z, -1))

    def backward(z, g):
        def column(j, grad):
            return grad.at[:, j].set(g * jax.nn.softmax(z)[:, j])

        return (lax.fori_loop(0, 4, column, jnp.zeros_like(z)),)

    total.defvjp(lambda z: (total(z), z), backward)

    def loss(w, x):
        return 2.0**17 * jnp.mean(total(jnp.float32(jnp.float16(x) @ jnp.float16(w))))

    x = RNG.normal(size=(64, 4)).astype("float32")
    found = declared.value_and_grad(loss, microbatch_size=1)(W[0], x)[1]
    np.testing.assert_allclose(found, jax.grad(loss)(W[0], x), 5e-2)


def test_the_model_is_traced_for_other_rows_only_if_a_rule_injects():
    def sizes(name):
        seen = []

        def loss(w, x):
            seen.append(len(x))
            return LOSSES[name](w, x)

        jax.eval_shape(declared.value_and_grad(loss, microbatch_size=2), W, X)
        return seen

    assert (sizes("clips with an epsilon"), sizes("injects")) == ([2], [2, 4])


@pytest.mark.parametrize("rule", [jnp.add, lambda g, h: jnp.clip(g, -abs(h) / 50)])
def test_a_rule_that_closes_over_the_models_values(rule):
    def loss(w, x):
        return jnp.mean(with_rule(lambda g: rule(g, x))(x @ w[0]) ** 2)

    found = declared.value_and_grad(loss, microbatch_size=3)(W, X)[1]
    assert_close(found, jax.grad(loss)(W, X), 1e-4)


def test_a_mean_that_is_injected_through_its_rows_counts_once():
    def loss(w, x):
        return jnp.mean(attacher()(x @ w[0], jnp.sin(x @ w[1]).sum(1) / len(x)) ** 2)

    found = declared.value_and_grad(loss, microbatch_size=3)(W, X)[1]
    assert_close(found, jax.grad(loss)(W, X), 1e-4)


@pytest.mark.parametrize("axis_name", [None, "data"])
def test_an_injected_gradient_counts_once_though_microbatches_are_skipped(axis_name):
    def loss(w, batch):
        decayed = with_rule(lambda g: g + 0.1)(w)
        return jaccum.reduce_loss((batch[0] @ decayed) ** 2, batch[1])

    expected = jax.grad(lambda w: loss(w, (X, MASK)).value)(W[0])
    options = {"microbatch_size": 2, "skip_empty": True, "axis_name": axis_name}
    with jax.set_mesh(support.make_mesh(data=2)):
        args = jax.device_get((W[0], (X, MASK)))
        assert_close(declared.value_and_grad(loss, **options)(*args)[1], expected, 1e-4)


def two_terms(w, x):
    return masked(w, (x, x[:, 0] > 0)) + jaccum.reduce_loss(x @ w[1])


@pytest.mark.grid
@pytest.mark.parametrize(
    "loss",
    [
        lambda w, x: LOSSES["injects"](w, x) + through(by_norm)(w, x),
        lambda w, x: LOSSES["injects"](w, x) + LOSSES["injects for each row"](w, x),
        lambda w, x: two_terms(w, x).value,
        lambda w, x: attacher(lambda a: jnp.ones_like(a) / len(a))(x, x @ w[0]).sum(),
    ],
)
def test_rules_that_no_declared_reduction_serves_are_exact_by_default(loss):
    found = jaccum.value_and_grad(loss, microbatch_size=3)(W, X)
    assert_close(found, jax.value_and_grad(loss)(W, X), 1e-4)


def on_weights(rule):
    return lambda w, x: jnp.mean((x @ with_rule(rule)(w[0])) ** 2)


def by_value(g):
    return jnp.clip(g, -0.1, 0.1)


def by_global_norm(g):
    return g * jnp.minimum(1, 0.1 / (jnp.linalg.norm(g, keepdims=True) + 1e-12))


def clipping_layer():
    layer = jax.custom_vjp(jnp.matmul)
    layer.defvjp(
        lambda x, w: (x @ w, (x, w)),
        lambda saved, g: (g @ saved[1].T, by_value(saved[0].T @ g)),
    )
    return layer


ACROSS_ROWS = {
    "weights, by value": on_weights(by_value),
    "weights, by sign": on_weights(jnp.sign),
    "weights, in layers": lambda w, x: jnp.mean(
        lax.scan(lambda h, w: (h @ with_rule(by_value)(w), None), x, w)[0] ** 2
    ),
    "weights, in a layer's rule": lambda w, x: jnp.mean(clipping_layer()(x, w[0]) ** 2),
    "weights, in as many layers as rows": lambda w, x: ACROSS_ROWS[
        "weights, in layers"
    ](jnp.concatenate([w, w]) * 1.5, x),
    "a norm for each column": through(lambda g: g / jnp.linalg.norm(g, axis=0)),
    "a global norm": through(by_global_norm),
    "a maximum": jax.checkpoint(through(lambda g: g / abs(g).max())),
    "the loss": lambda w, x: with_rule(by_value)(jnp.mean((x @ w[0]) ** 2)),
}


@pytest.mark.grid(name=["weights, in layers", "a global norm", "the loss"])
@pytest.mark.parametrize("name", ACROSS_ROWS)
def test_a_clip_across_rows_is_exact_with_auto(name):
    loss = ACROSS_ROWS[name]
    expected = jax.jit(jax.grad(loss))(W, X)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Rows meet at")
        found = jaccum.value_and_grad(loss, microbatch_size=4, reduction="auto")(W, X)
    assert_close(found[1], expected, 1e-4)


def scaled_and_clipped(w, x):
    scale = jax.custom_vjp(jnp.multiply)
    scale.defvjp(
        lambda h, s: (h * s, (h, s)),
        lambda saved, g: (by_value(g) * saved[1], jnp.sum(by_value(g) * saved[0])),
    )
    return jnp.mean(scale(x @ w[0], w[1, 0, 0]) ** 2)


def clipped_for_each_row(w, row):
    return jnp.sum(with_rule(by_global_norm)(row @ w[0]) ** 2)


def solved(g):
    """Solves `2 * y == g` by steps, until the residual's norm is small."""
    return lax.while_loop(
        lambda y: jnp.linalg.norm(g - 2 * y) > 1e-6, lambda y: y + (g - 2 * y) / 3, g
    )


def integrated(w, row):
    return ode.odeint(lambda y, _, w: jnp.tanh(y @ w), row, jnp.array([0, 1.0]), w)[1]


WITHIN_ROWS = {
    "vmap": lambda w, x: jax.vmap(clipped_for_each_row, (None, 0))(w, x).mean(),
    "map": lambda w, x: lax.map(lambda row: clipped_for_each_row(w, row), x).mean(),
    "summed after the clip": scaled_and_clipped,
    "NaNs alone": on_weights(jnp.nan_to_num),
    "a solver": through(solved),
    "transposed": through(lambda g: (g.T / (1 + abs(g.T).max(0))).T),
    "odeint": lambda w, x: jnp.mean(jax.vmap(integrated, (None, 0))(w[0], x) ** 2),
}


@pytest.mark.grid
@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("name", WITHIN_ROWS)
def test_a_rule_that_adds_up_gives_the_whole_batchs_gradient(name, size):
    found = declared.value_and_grad(WITHIN_ROWS[name], microbatch_size=size)(W, X)[1]
    assert_close(found, jax.jit(jax.grad(WITHIN_ROWS[name]))(W, X), 1e-4)


def test_a_rule_with_generic_batching():
    if "generic_batching" not in inspect.signature(jax.custom_vjp.defvjp).parameters:
        pytest.skip("It needs JAX 0.12.2.")
    loss = attached(attacher(generic_batching=True))
    found = declared.value_and_grad(loss, microbatch_size=2)(W, X)[1]
    assert_close(found, jax.grad(loss)(W, X))


@contextlib.contextmanager
def flag(name):
    if name not in jax.config.values or jax.__version_info__ < (0, 10, 2):
        pytest.skip(f"This JAX has no working {name}.")
    old = jax.config.values[name]
    jax.config.update(name, True)
    try:
        yield
    finally:
        jax.config.update(name, old)


@pytest.mark.parametrize("name", ["jax_custom_vjp3", "jax_remat3"])
def test_jaxs_next_defaults_and_an_injected_gradient(name):
    with flag(name):
        loss = jax.checkpoint(attached(attacher()))
        found = declared.value_and_grad(loss, microbatch_size=2)(W, X)[1]
        assert_close(found, jax.grad(loss)(W, X))


def test_jaxs_next_defaults_and_a_checkpointed_look_up():
    with flag("jax_remat3"):
        loss, ids = jax.checkpoint(lambda t, ids: jnp.sin(t[ids]).mean()), jnp.arange(8)
        found = declared.value_and_grad(loss, microbatch_size=2, sparse=True)(
            X, ids % 3
        )
        assert_close(jaccum.densify(found[1]), jax.grad(loss)(X, ids % 3))


@pytest.mark.parametrize("name", ["jax_remat3", "jax_custom_jvp3"])
def test_jaxs_next_defaults_and_a_model_that_names_an_explicit_axis(name):
    with flag(name), jax.set_mesh(support.make_mesh(True, data=2)):
        layer = jax.checkpoint(lambda h: jax.reshard(jax.nn.relu(h), P("data")))

        def loss(w, x):
            return jnp.mean(layer(jax.reshard(x @ w, P("data"))) ** 2)

        args = jax.device_put((np.asarray(W)[0], np.asarray(X)), (P(), P("data")))
        ours = declared.value_and_grad(loss, microbatch_size=2, axis_name="data")
        assert_close(jax.jit(ours)(*args)[1], jax.jit(jax.grad(loss))(*args))
