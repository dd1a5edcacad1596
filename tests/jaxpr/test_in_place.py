"""Adding inside the backward pass, on generated models, against `jax.grad`."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaccum
from benchmarks import hlo
from tests import declared
from tests.support import assert_close

D, DEPTH = 4, 3


def dense(x, w):
    return jnp.tanh(x @ w)


def scanned(layer, **options):
    def run(x, p):
        return lax.scan(lambda x, w: (layer(x, w), None), x, p["stack"], **options)[0]

    return run


@jax.custom_vjp
def custom(x, w):
    return x @ w


custom.defvjp(lambda x, w: (x @ w, (x, w)), lambda r, g: (g @ r[1].T, r[0].T @ g))


def shared_by_trips(x, p):
    return lax.fori_loop(0, 3, lambda _, x: dense(x, p["w"]) * p["b"], x)


def indexed_by_trips(x, p):
    return lax.fori_loop(0, DEPTH, lambda i, x: dense(x, p["stack"][i]), x)


def nested(x, p):
    return lax.fori_loop(0, 2, lambda _, x: scanned(dense)(x, p), x)


def along_axis_one(x, p):
    return scanned(dense)(
        x, {"stack": jnp.moveaxis(p["stack"].reshape(D, DEPTH, D), 1, 0)}
    )


def carried_weight(x, p):
    def step(carry, _):
        return (dense(*carry), carry[1] * 0.9), None

    return lax.scan(step, (x, p["w"]), length=2)[0][0]


def halves(x, p):
    a, b = jnp.split(p["w"], 2, axis=1)
    return jnp.concatenate([x @ b, jnp.sin(x @ a)], axis=1)


def ids(x):
    return jnp.argmax(x, axis=1) * 2 - 1  # With -1, which wraps.


BLOCKS = {
    "product": lambda x, p: dense(x, p["w"]),
    "transposed": lambda x, p: dense(x, p["w"].T),
    "reshaped": lambda x, p: jnp.einsum(
        "nd,dab->nab", x, p["w"].reshape(D, 2, 2)
    ).reshape(x.shape),
    "gain": lambda x, p: x * p["b"] + p["b"],
    "same cotangent": lambda x, p: dense(x, p["w"] + p["v"]),
    "doubled": lambda x, p: dense(x, p["w"] + p["w"]),
    "scaled": lambda x, p: dense(x, 2 * p["v"]),
    "scan": scanned(dense),
    "reversed scan": scanned(dense, reverse=True, unroll=2),
    "checkpointed scan": scanned(jax.checkpoint(dense)),
    "transposed layers": scanned(lambda x, w: dense(x, w.T) + dense(x, w)),
    "along axis one": along_axis_one,
    "swapped stack": lambda x, p: scanned(dense)(
        x, {"stack": p["stack"].swapaxes(1, 2)}
    ),
    "part of a stack": lambda x, p: scanned(dense)(x, {"stack": p["stack"][1:]}),
    "shared by trips": shared_by_trips,
    "indexed by trips": indexed_by_trips,
    "nested": nested,
    "carried weight": carried_weight,
    "static layers": lambda x, p: dense(dense(x, p["stack"][2]), p["stack"][0]),
    "unstacked": lambda x, p: dense(dense(x, jnp.unstack(p["stack"])[1]), p["w"]),
    "halves": halves,
    "strided": lambda x, p: x + p["table"][1::2][:, 0],
    "window": lambda x, p: x + lax.dynamic_slice(p["table"], (p["n"], 0), (1, D)),
    "look-up": lambda x, p: x + p["table"][ids(x)],
    "tied": lambda x, p: jnp.tanh(p["table"][ids(x)] @ p["table"].T)[:, :D] + x,
    "jit": jax.jit(lambda x, p: dense(dense(x, p["w"]), p["w"])),
    "checkpoint": jax.checkpoint(lambda x, p: dense(x, p["w"]) + p["table"][ids(x)]),
    "cond": lambda x, p: lax.cond(p["n"] > 0, dense, lambda x, w: x, x, p["v"]),
    "custom": lambda x, p: custom(x, p["w"]),
    "stopped": lambda x, p: dense(x, lax.stop_gradient(p["w"])),
}


def make_params(seed):
    rng = np.random.default_rng(seed)
    shapes = {
        "w": (D, D),
        "v": (D, D),
        "b": (D,),
        "stack": (DEPTH, D, D),
        "table": (8, D),
    }
    return {
        k: jnp.asarray(rng.normal(size=s) / 2, "float32") for k, s in shapes.items()
    }


def generated(seed):
    """Between them, six seeds use every block. Each uses some more, twice or not."""
    names = list(BLOCKS)[seed % 6 :: 6]
    rng = np.random.default_rng(seed)
    names = rng.permutation([*names, *rng.choice(list(BLOCKS), 2)])

    def errors(params, x):
        for name in names:
            x = BLOCKS[name](x, params | {"n": jnp.array(9)})
        return jnp.sum(x**2, axis=1)

    return errors


@pytest.mark.grid(seed=[0, 1, 2, 9, 10, 11])
@pytest.mark.parametrize("seed", range(12))
def test_generated_models_equal_jax_grad(seed):
    errors, params = generated(seed), make_params(seed)
    x = np.random.default_rng(seed).normal(size=(6 + seed // 6, D)).astype("float32")
    mask = np.float32([1, 3, 0, 0, 2, 0, 1])[: len(x)]
    expected = jax.jit(jax.grad(lambda p: errors(p, x) @ mask / mask.sum()))(params)
    x[2] = np.nan  # In a microbatch of weight 0.
    grad_fn = declared.value_and_grad(
        lambda p, b: jaccum.reduce_loss(errors(p, b[0]), b[1]), microbatch_size=2
    )
    assert_close(grad_fn(params, (x, mask))[1], expected, 1e-4)


def narrow(x, w):
    return jnp.tanh(x @ w.astype(x.dtype))


MIXED = {
    "scan": scanned(narrow),
    "checkpointed": scanned(jax.checkpoint(narrow)),
    "whole tree": lambda x, p: scanned(narrow)(x, optax.tree.cast(p, x.dtype)),
    "static layers": lambda x, p: narrow(narrow(x, p["stack"][0].T), p["stack"][1]),
    "shared by trips": lambda x, p: lax.fori_loop(
        0, 9, lambda _, x: narrow(x, p["stack"][0]), x
    ),
}


@pytest.mark.parametrize("name", MIXED)
def test_bfloat16_is_no_further_from_float32_than_the_unsplit_batch(name):
    def loss(params, x):
        return jnp.mean((MIXED[name](x, params).astype("float32") - 0.3) ** 2)

    rng = np.random.default_rng(0)
    params = {"stack": jnp.asarray(rng.normal(size=(3, 32, 32)) / 5, "float32")}
    x = jnp.asarray(rng.normal(size=(256, 32)), jnp.bfloat16)
    truth, unsplit = (
        jax.jit(jax.grad(loss))(params, x.astype(d)) for d in ("float32", x.dtype)
    )
    ours = declared.value_and_grad(loss, microbatch_size=4)(params, x)[1]
    distances = [optax.tree.norm(optax.tree.sub(g, truth)) for g in (ours, unsplit)]
    assert distances[0] <= 1.02 * distances[1] < 0.05 * optax.tree.norm(truth)


def test_a_narrow_loss_does_not_round_the_shares():  # A third is 0.334 in bfloat16.
    def loss(w, x):
        return jnp.mean(w * x).astype(jnp.bfloat16)

    grad = declared.value_and_grad(loss, microbatch_size=1)(jnp.ones(()), jnp.ones(3))[
        1
    ]
    assert grad == pytest.approx(1, rel=1e-6)


def lower(block, stack=(16, 128, 128), dtype="float32", platform=None):
    def loss(params, batch):
        return jaccum.reduce_loss(block(batch[0], params)[:, 0], batch[1])

    params = {"stack": jax.ShapeDtypeStruct(stack, "float32")}
    batch = jnp.ones((8, stack[-1]), dtype), jnp.ones(8)
    traced = jax.jit(declared.value_and_grad(loss, microbatch_size=2)).trace(
        params, batch
    )
    return traced.lower(lowering_platforms=platform and (platform,)), hlo.nbytes(params)


@pytest.mark.parametrize(
    "block",
    [
        scanned(dense),
        scanned(jax.checkpoint(dense)),
        jax.jit(scanned(jax.checkpoint(lambda x, w: dense(dense(x, w), w.T)))),
        lambda x, p: lax.fori_loop(
            0, 16, jax.checkpoint(lambda i, x: dense(x, p["stack"][i])), x
        ),
        lambda x, p: x * p["stack"][x[:, 0].astype(int)][:, 0] * p["stack"][1, 1],
    ],
    ids=["scan", "checkpoint", "tied", "indexed", "look-up"],
)
def test_no_second_gradient_exists(block):
    lowered, size = lower(block)
    assert hlo.temporaries(lowered.compile()) < 0.4 * size


@pytest.mark.parametrize(
    ("name", "stacks", "layers"),
    [("scan", 1, 0), ("whole tree", 1, 0), ("checkpointed", 0, 2)],
)
def test_weights_are_cast_once_unless_they_are_checkpointed(name, stacks, layers):
    text = lower(MIXED[name], (5, 7, 7), jnp.bfloat16)[0].as_text()
    cast = r"stablehlo.convert .*\(tensor<{0}xf32>\) -> tensor<{0}xbf16>"
    found = [len(re.findall(cast.format(shape), text)) for shape in ("5x7x7", "7x7")]
    assert found == [stacks, layers]
    if stacks:
        assert re.search(cast.format("5x7x7"), text.partition("stablehlo.while")[0])


def test_a_cpu_transposes_no_cotangent():
    def loss(w, x):
        return jnp.tanh(x @ w).mean()

    def transposes(grad_fn, rows):
        args = (jax.ShapeDtypeStruct(x, "float32") for x in [(16, 80), (rows, 6, 16)])
        text = jax.jit(grad_fn).lower(*args).compile().as_text()
        return "f32[80,24]" in text

    assert transposes(jax.grad(loss), 4)
    assert not transposes(jaccum.value_and_grad(loss, microbatch_size=4), 8)


def test_a_gpu_gets_a_float32_product_with_nothing_before_its_add():
    text = lower(lambda x, p: narrow(x, p["stack"]), (7, 7), jnp.bfloat16, "cuda")[
        0
    ].as_text()
    assert re.search(r"dot_general.*bf16>\) -> tensor<7x7xf32>", text)
    # The one select, or call of one, is after the loop.
    assert len(re.findall(r"call @_where.*-> tensor<7x7xf32>", text)) == 1
    assert re.search(
        r"(%\d+) = stablehlo.transpose.*7x7xf32>\n.*stablehlo.add %\w+, \1", text
    )


@pytest.mark.grid
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("wrap", [jax.jit, lambda f: jax.jit(jax.checkpoint(f))])
def test_layers_that_share_a_block_share_its_rewrite(wrap, dtype):
    block = wrap(lambda x, w: narrow(narrow(x, w[0]), w[1].T) + narrow(x, w[0]))

    def loss(params, x):
        for layer in [*params, params[0]]:
            x = block(x, layer)
        return jnp.mean(x.astype("float32") ** 2)

    def layers(count):
        return [[make_params(i)[k] for k in "wv"] for i in range(count)]

    x = jnp.asarray(np.random.default_rng(0).normal(size=(6, D)), dtype)
    ours = jax.jit(declared.value_and_grad(loss, microbatch_size=2))
    few, many = (
        ours.lower(layers(n), x).as_text().count("dot_general") for n in (4, 9)
    )
    assert few == many
    expected = jax.jit(jax.value_and_grad(loss))(layers(4), x)
    assert_close(ours(layers(4), x), expected, 1e-5 if dtype == "float32" else 2e-2)


@pytest.mark.grid(name=["checkpointed"])
@pytest.mark.parametrize("name", ["checkpointed", "scan"])
def test_the_rewritten_loop_works_under_vmap_and_grad(name):
    def loss(params, x):
        return jnp.mean(
            MIXED[name](x.astype(jnp.float16), params).astype("float32") ** 2
        )

    def curvature(grad_fn):
        norm = jax.grad(lambda p, x: optax.tree.norm(grad_fn(p, x)[1]))
        return jax.jit(jax.vmap(norm, (None, 0)))({"stack": make_params(0)["stack"]}, x)

    x = np.random.default_rng(0).normal(size=(2, 6, D)).astype("float32")
    ours = declared.value_and_grad(loss, microbatch_size=2)
    assert_close(curvature(ours), curvature(jax.value_and_grad(loss)), 2e-2)
