"""Real layers split unchanged, and others do inside `rowwise`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental import pallas

import jaccum
from tests.lower.models import (
    assert_exact,
    assert_splits,
    auto,
    encode,
    make_batch,
    make_params,
    shapes,
    token_losses,
    whole,
)
from tests.support import assert_close

P, B = make_params(), make_batch()
KEY = jax.random.key(0)
X = P["table"][B["tokens"]]


def masked(x, b):
    return jnp.sum(x**2 * b["mask"][:, :, None]) / b["mask"].sum()


def test_flax_layers():
    nn = pytest.importorskip("flax.linen", exc_type=ImportError)

    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens, mask):
            x = nn.Embed(5, 4)(tokens)
            mask = nn.combine_masks(
                nn.make_attention_mask(mask, mask), nn.make_causal_mask(tokens)
            )
            attention = nn.remat(nn.MultiHeadAttention)(2, deterministic=True)
            x += attention(nn.LayerNorm()(x), mask=mask)
            x = nn.Dropout(0.2, deterministic=False)(nn.gelu(nn.Dense(4)(x)))
            x = nn.GroupNorm(2)(nn.Conv(4, (2,), padding="CAUSAL")(nn.RMSNorm()(x)))
            x = nn.max_pool(nn.relu(x), (2,), (1,), "SAME") + nn.ConvTranspose(4, (2,))(
                x
            )
            x = nn.BatchNorm(use_running_average=True)(
                nn.avg_pool(x, (2,), (1,), "SAME")
            )
            return nn.tanh(nn.RNN(nn.GRUCell(4))(x, seq_lengths=tokens[:, 0] % 3 + 1))

    variables = jax.jit(Model().init)(KEY, B["tokens"], B["mask"])

    def loss(params, b):
        given = variables | {"params": params}
        return masked(Model().apply(given, b["tokens"], b["mask"], rngs=KEY), b)

    assert_splits(loss, variables["params"], B, tol=1e-4)


def test_equinox_layers():
    layers = (
        eqx.nn.Embedding(5, 4, key=KEY),
        eqx.nn.MultiheadAttention(2, 4, key=KEY),
        eqx.nn.LayerNorm(4),
        eqx.nn.Conv1d(3, 3, 3, padding=1, key=KEY),
        eqx.nn.MLP(4, 4, 4, 1, jnp.tanh, key=KEY),
        eqx.nn.RotaryPositionalEmbedding(4),
        eqx.nn.Dropout(0.2),
    )

    def loss(layers, b):
        embed, attend, norm, convolve, mlp, rotate, drop = layers

        def row(tokens, key):
            x = jax.vmap(embed)(tokens)
            x = jax.vmap(norm)(x + attend(rotate(x), x, x, jnp.tri(3, dtype=bool)))
            return jax.vmap(mlp)(drop(convolve(x), key=key))

        keys = jax.random.split(KEY, len(b["tokens"]))
        return masked(jax.vmap(row)(b["tokens"], keys), b)

    expected = eqx.filter_jit(eqx.filter_value_and_grad(loss))(layers, B)
    assert_close(*map(jax.tree.leaves, (auto(loss)(layers, B), expected)), 1e-4)
    made = shapes(lambda b: auto(loss)(layers, b), B, primitive="tanh")
    assert {shape[0] for shape in made} == {1, 3}


def test_jaxs_attention():
    def loss(p, b):
        q = encode(p, p["table"][b["tokens"]]).reshape(-1, 3, 2, 2)
        lengths = b["mask"].sum(1).astype(int)
        x = jax.nn.dot_product_attention(
            q, q[:, :, :1], q[:, :, 1:], is_causal=True, key_value_seq_lengths=lengths
        )
        return masked(x.reshape(-1, 3, 4), b)

    assert_splits(loss, primitive="exp")


@pytest.mark.parametrize("across_rows", [False, True])
def test_cudnns_attention_splits_along_its_batch_axis_alone(monkeypatch, across_rows):
    """It is only traced, so JAX has to be kept from looking for a GPU."""
    cudnn = pytest.importorskip("jax._src.cudnn.fused_attention_stablehlo")
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 99900)
    monkeypatch.setattr(cudnn, "check_is_flash_attention", lambda *_, **__: None)

    def loss(w, x):
        q = jnp.bfloat16(x @ w).reshape(1 if across_rows else len(x), -1, 2, 64)
        h = jax.nn.dot_product_attention(
            q, q, q, is_causal=True, implementation="cudnn"
        )
        return jnp.std(jnp.tanh(h.reshape(x.shape) @ w))

    args = jnp.ones((128, 128)), jnp.ones((7, 64, 128))
    made = shapes(auto(loss), *args, primitive="dot_product_attention_fwd_wrapper")
    expected = {(1, 7 * 64)} if across_rows else {(1, 64), (3, 64)}
    assert {x[:2] for x in made if len(x) == 4} == expected


def test_less_common_operations_within_a_row():
    def loss(p, b):
        x = p["table"][b["tokens"]]
        h = lax.associative_scan(jnp.multiply, x, axis=1)
        h = jnp.repeat(jnp.fft.irfft(jnp.fft.rfft(h, axis=1) ** 2, 3, axis=1), 2, 0)
        h = jax.image.resize(h, (len(h), 5, 4), "linear")
        h = jnp.einsum("btd,de,bse->bts", h, p["layers"][0], h)
        h = lax.platform_dependent(jnp.tanh(h / 9), cpu=jnp.sin, default=jnp.sin)
        steps = lax.while_loop(
            lambda x: x[0] < 2,
            lambda x: (x[0] + 1, x[1] / 2),
            (0, lax.stop_gradient(h)),
        )
        h += jnp.linalg.cholesky(h @ h.mT + jnp.eye(5)) + jnp.tril(h) + steps[1]
        return jnp.std(jnp.tanh(h))

    assert_splits(loss, tol=1e-4)


def test_optaxs_losses():
    def loss(p, b):
        z = encode(p, p["table"][b["tokens"]])
        target = jax.nn.one_hot(b["labels"], 4)
        parts = [
            optax.sigmoid_focal_loss(z, target).sum(-1),
            optax.huber_loss(z, target).sum(-1),
            optax.safe_softmax_cross_entropy(z, optax.smooth_labels(target, 0.1)),
            optax.cosine_distance(z, target + 1, epsilon=1e-6),
            optax.kl_divergence(jax.nn.log_softmax(z), target),
            optax.ctc_loss(
                z, 0 * b["mask"], b["labels"][:, :1] % 3 + 1, 0 * z[:, 0, :1]
            )[:, None],
        ]
        return jnp.mean(sum(parts), where=b["mask"] > 0)

    assert_splits(loss, primitive="log", tol=1e-4)


def _square(x_ref, out_ref):
    out_ref[...] = x_ref[...] ** 2


@jax.custom_vjp
def kernel(x):
    like = jax.ShapeDtypeStruct(x.shape, x.dtype)
    block = pallas.BlockSpec((1, *x.shape[1:]), lambda i: (i, 0, 0))
    return pallas.pallas_call(
        _square, like, grid=len(x), in_specs=[block], out_specs=block, interpret=True
    )(x)


kernel.defvjp(lambda x: (kernel(x), x), lambda x, g: (2 * x * g,))


def with_kernel(kernel):
    def loss(p, b):
        layer = jax.checkpoint(lambda h, w: (jnp.tanh(kernel(h) @ w), None))
        return masked(
            lax.scan(layer, kernel(p["table"][b["tokens"]]), p["layers"])[0], b
        )

    return loss


def test_a_kernel_inside_rowwise():
    assert_splits(with_kernel(jaccum.rowwise()(kernel)))


def experts(x, weights):
    """Sorts the tokens by expert and back, and gives the router's loss."""
    flat = x.reshape(-1, x.shape[-1])
    chosen = (flat[:, 0] > 0).astype(int)
    order = jnp.argsort(chosen)
    out = lax.ragged_dot(flat[order], weights, jnp.bincount(chosen, length=2))
    return jnp.tanh(out[jnp.argsort(order)]).reshape(x.shape), flat[:, 0].mean() ** 2


@pytest.mark.parametrize("scanned", [False, True])
def test_what_leaves_rowwise_without_rows_is_averaged(scanned):
    def model(p, b):
        def layer(carry, _):
            x, total = carry[0] * p["scale"], carry[1]
            with jaccum.rowwise():
                x, balance = experts(x, p["layers"])
                return (x, total + balance), None

        carry = p["table"][b["tokens"]], 0.0
        if scanned:
            return lax.scan(layer, carry, length=2)[0]
        return layer(layer(carry, None)[0], None)[0]

    def loss(p, b):
        x, balance = model(p, b)
        return masked(x, b) + balance**2

    def expected(p, b):
        parts = [jax.tree.map(lambda x, i=i: x[i : i + 3], b) for i in (0, 3, 6)]
        balance = sum(model(p, part)[1] * len(part["mask"]) / 7 for part in parts)
        return masked(model(p, b)[0], b) + balance**2

    assert_close(auto(loss)(P, B), whole(expected)(P, B))


@pytest.mark.parametrize("optimize", [True, False])
def test_a_gradient_that_is_injected_inside_rowwise_counts_once(optimize):
    attach = jax.custom_vjp(lambda x, auxiliary: x)
    attach.defvjp(lambda x, _: (x, None), lambda _, g: (g, jnp.ones(())))

    def loss(p, b):
        x = p["table"][b["tokens"]]
        with jaccum.rowwise():
            x = attach(x, jnp.mean(jnp.sin(x)))
        return masked(encode(p, x), b)

    assert_splits(loss, optimize=optimize)


@pytest.mark.parametrize(
    ("reduction", "wrap"),
    [("sum", lambda f: f), ("mean", jax.jit), ("mean", jax.checkpoint)],
)
def test_a_loss_that_is_made_inside_rowwise_keeps_its_weights(reduction, wrap):
    def loss(p, b):
        losses = token_losses(p, b)
        return jaccum.reduce_loss(losses, b["mask"], reduction=reduction) * 2

    args = make_params(), make_batch()
    value, grads = auto(jaccum.rowwise()(wrap(loss)))(*args)
    assert_close((value.value, grads), whole(lambda *x: loss(*x).value)(*args))


def positions_that_enter(z, b):
    rows = jnp.arange(len(z))
    with jaccum.rowwise():
        return z[rows, b["labels"][:, 0]]


def positions_that_leave(z, b):
    with jaccum.rowwise():
        rows = jnp.arange(len(z))
    return jax.nn.log_softmax(z @ z.T)[rows, rows]


@jaccum.rowwise()
def a_shared_key_beside_the_rows_own(z, b):
    keys = jax.vmap(jax.random.key)(b["labels"][:, 0])
    own = jax.vmap(jax.random.normal)(keys)
    return z[:, 0] * (own + jax.random.normal(jax.random.key(0), own.shape))


@pytest.mark.parametrize(
    "tail",
    [positions_that_enter, positions_that_leave, a_shared_key_beside_the_rows_own],
)
def test_what_rowwise_cannot_run_in_microbatches_is_exact(tail):
    assert_splits(lambda p, b: tail(token_losses(p, b)[:, [0, 1, 2, 0, 1]], b).mean())


def test_a_listed_key_that_is_carried_along_the_rows_differs_by_microbatch():
    def step(key, x):
        key, own = jax.random.split(key)
        return key, x * jax.random.normal(own)

    def loss(w, x, key):
        with jaccum.rowwise():
            noisy = lax.scan(step, key, w * x)[1]
        return noisy.sum(), noisy

    grad_fn = auto(loss, 2, key_argnums=2, has_aux=True)
    (_, noisy), _ = grad_fn(jnp.ones(()), jnp.ones(4), jax.random.key(0))
    assert len(np.unique(noisy)) == 4


def test_a_mean_from_outside_is_the_whole_batchs_inside_rowwise():
    def loss(p, b):
        def layer(x, w):
            mean = x.mean(0)
            with jaccum.rowwise():
                return jnp.tanh((x - mean) @ w), None

        return masked(lax.scan(layer, p["table"][b["tokens"]], p["layers"])[0], b)

    assert_exact(loss)


def test_each_microbatch_draws_its_own_numbers_inside_rowwise():
    def loss(w, x, key):
        with jaccum.rowwise():
            noise = jax.random.normal(key, x.shape)
        return jnp.std(w * noise), noise

    args = jnp.ones(()), jnp.zeros(6), KEY
    (value, noise), _ = auto(loss, 2, key_argnums=2, has_aux=True)(*args)
    assert len(np.unique(noise)) == 6
    assert_close(value, noise.std())
    assert_exact(loss, *args, size=2, has_aux=True)


def test_poisson_noise_from_a_shared_key_does_not_repeat_inside_rowwise():
    def loss(w, x):
        with jaccum.rowwise():
            noise = jax.random.poisson(KEY, 30.0, x.shape)
        return jnp.mean(w * x * noise), noise

    assert_exact(loss, jnp.ones(()), jnp.ones((6, 3)), size=2, has_aux=True)


def test_rowwise_code_that_branches_on_the_rows_is_refused():
    def loss(p, b):
        x = p["table"][b["tokens"]]
        with jaccum.rowwise():
            x = jnp.sin(x) if len(x) > 3 else jnp.cos(x)
        return masked(x, b)

    with pytest.raises(ValueError, match=r"test_models.py:\d+.*Do not branch"):
        auto(loss)(P, B)


def test_a_rule_that_closes_over_the_models_values():
    def loss(p, b):
        x = p["table"][b["tokens"]]
        gate = jax.custom_vjp(lambda x: x)
        gate.defvjp(lambda x: (x, None), lambda _, g: (g * b["mask"][:, :, None],))
        return jnp.std(encode(p, gate(x)))

    with pytest.warns(UserWarning, match="closes over"):
        assert_exact(loss)


@pytest.mark.parametrize("flag", ["jax_remat3", "jax_custom_vjp3", "jax_custom_jvp3"])
def test_jaxs_next_defaults(flag):
    if flag not in jax.config.values:
        pytest.skip(f"this JAX has no {flag}")

    def loss(p, b):
        clip = jax.custom_vjp(lambda x: x)
        clip.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.01, 0.01),))
        block = jax.checkpoint(lambda x: jax.nn.relu(clip(encode(p, x))))
        return masked(block(p["table"][b["tokens"]]), b)

    old = jax.config.values[flag]
    jax.config.update(flag, True)
    try:
        assert_splits(loss)
    finally:
        jax.config.update(flag, old)
