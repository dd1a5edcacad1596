"""Losses as people write them are exact, and their models stay in microbatches."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental import ode

import jaccum
from tests.lower import models
from tests.lower.models import (
    assert_exact,
    assert_splits,
    auto,
    encode,
    logits,
    make_batch,
    make_params,
    shapes,
    token_losses,
    whole,
)
from tests.support import assert_close

P, B = make_params(), make_batch()
KEY = jax.random.key(3)


def flattened(p, b):
    z = jax.nn.log_softmax(logits(p, b)).reshape(-1, models.VOCABULARY)
    labels, mask = b["labels"].ravel(), b["mask"].ravel()
    return -jnp.vdot(z[jnp.arange(len(labels)), labels], mask) / mask.sum()


def dice(p, b):
    q, truth = jax.nn.softmax(logits(p, b)), jax.nn.one_hot(b["labels"], 5)
    return jnp.mean(2 * (q * truth).sum((0, 1)) / (q + truth).sum((0, 1)))


def preferences(p, b):
    """Two views, concatenated: row `i` is not entries `2i` and `2i + 1`."""
    both = {k: jnp.concatenate([b[k], b[k][:, ::-1]]) for k in ("tokens", "labels")}
    scores = token_losses(p, both)[:, 0]
    return (
        jnp.sum(jnp.cumsum(scores) ** 2) / 99
        + jnp.subtract(*jnp.split(scores, 2)).std()
    )


def time_major(p, b):
    losses = token_losses(p, b).T.ravel()
    return jnp.mean(jnp.diff(losses) ** 2)


def mixed_inputs(p, b):
    x = jax.nn.one_hot(b["tokens"], 4)
    x = 0.7 * x + 0.3 * jnp.roll(x, 1, 0)
    return jnp.mean(encode(p, (x - x.mean(0)) / x.std()) ** 2)


def noisy(p, b):
    def layer(h, given):
        return jnp.tanh(h @ given[0]) * jax.random.bernoulli(
            given[1], 0.8, h.shape
        ), None

    x = p["table"][b["tokens"]]
    x += jax.random.normal(KEY, x.shape)
    return lax.scan(layer, x, (p["layers"], jax.random.split(KEY)))[0].mean()


def chunked(p, b):
    """A scan over positions, which sums over rows as it goes."""

    def position(total, x):
        z = jnp.tanh(x[0]) @ p["out"]
        losses = optax.softmax_cross_entropy_with_integer_labels(z, x[1])
        return total + jnp.sum(losses * x[2]), None

    xs = [
        jnp.swapaxes(x, 0, 1) for x in (p["table"][b["tokens"]], b["labels"], b["mask"])
    ]
    return lax.scan(position, 0.0, xs)[0] / b["mask"].sum()


def mask_beside_activations(p, b):
    """Rows meet before and after a block that passes their weights on."""
    weights = b["mask"] / b["mask"].sum()
    block = jax.checkpoint(lambda weights: (token_losses(p, b), weights**2))
    losses, weights = block(weights)
    return jnp.sum(losses * (weights / weights.sum()))


LOSSES = {
    "mask beside activations": mask_beside_activations,
    "masked mean": models.masked_mean,
    "z-loss": models.with_z_loss,
    "penalty": models.with_penalty,
    "advantages": models.advantages,
    "in-batch negatives": models.in_batch_negatives,
    "flattened": flattened,
    "sum": lambda p, b: token_losses(p, b).sum(),
    "root": lambda p, b: jnp.sqrt(models.plain_mean(p, b)),
    "dice": dice,
    "concatenated views": preferences,
    "time-major": time_major,
    "mixed inputs": mixed_inputs,
    "closed-over key": noisy,
    "chunked": chunked,
    "first rows": lambda p, b: jnp.where(
        jnp.arange(len(b["mask"])) < 5, token_losses(p, b).sum(1), 0
    ).sum(),
    "capped count": lambda p, b: jnp.sum(token_losses(p, b) / min(len(b["mask"]), 4)),
    "top k": lambda p, b: lax.top_k(token_losses(p, b).sum(1), 5)[0].mean(),
    "tied maxima": lambda p, b: (
        jnp.max(token_losses(p, b) * 0 + p["scale"] * b["mask"])
        + jnp.tanh(token_losses(p, b)).max()
    ),
    "jitted": jax.jit(models.with_z_loss),
    "checkpointed": jax.checkpoint(models.masked_mean),
    "in a branch": lambda p, b: lax.cond(
        p["scale"] < 9, models.plain_mean, lambda p, b: p["scale"], p, b
    ),
    "vmap over rows": lambda p, b: jax.vmap(models.masked_mean, (None, 0))(p, b).std(),
    "map over rows": lambda p, b: lax.map(lambda b: models.masked_mean(p, b), b).std(),
}


@pytest.mark.grid(
    name=[
        "masked mean",
        "advantages",
        "in-batch negatives",
        "closed-over key",
        "chunked",
    ]
)
@pytest.mark.parametrize("name", LOSSES)
def test_losses(name):
    assert_splits(LOSSES[name])  # In microbatches of 3, 3 and 1.


@pytest.mark.grid(size=[7])
@pytest.mark.parametrize("size", [1, 7, None])
def test_sizes(size):
    assert_exact(models.with_penalty, size=size)


def with_metrics(p, b):
    z = logits(p, b)
    right = (z.argmax(-1) == b["labels"]) & (b["mask"] > 0)
    metrics = {"top": z.max(), "right": right.sum(), "any": right.any()}
    metrics |= {"norm": jnp.sqrt(jnp.sum(0 * z)), "by class": z.mean((0, 1))}
    losses = optax.softmax_cross_entropy_with_integer_labels(z, b["labels"])
    return losses.mean(where=b["mask"] > 0), metrics


@pytest.mark.parametrize(
    "loss", [models.with_z_loss, models.with_penalty, models.advantages, flattened]
)
def test_the_model_runs_once_where_a_loss_would_do(loss):
    def count(fun):
        return len(shapes(fun, P, make_batch(6), primitive="tanh"))

    by_hand = auto(models.weighted, 2, reduction="mean")
    assert count(auto(loss, 2)) == count(by_hand)
    assert count(auto(models.in_batch_negatives, 2)) > count(by_hand)


def test_metrics_need_no_rules_and_keep_logits_in_their_microbatch():
    assert_exact(with_metrics, has_aux=True)
    made = shapes(auto(with_metrics, has_aux=True), P, B)
    assert max(np.prod(x) for x in made if x[-1:] == (5,)) < 7 * 3 * 5


@pytest.mark.parametrize("size", [3, None])
def test_aux_comes_back_as_it_is(size):
    def loss(p, b):
        z = logits(p, b)
        return z.mean(), (jnp.moveaxis(z, 0, -1), len(z), "name", jax.random.split(KEY))

    (_, (z, rows, name, keys)), _ = auto(loss, size, has_aux=True)(P, B)
    assert_close(z, loss(P, B)[1][0])
    assert (rows, name) == (7, "name")
    assert (keys == jax.random.split(KEY)).all()


def test_a_loss_of_several_terms():
    def loss(p, b):
        rows = jaccum.reduce_loss(b["reward"] * p["scale"], reduction="sum")
        return models.weighted(p, b) + rows + jnp.std(logits(p, b))

    value, grads = auto(loss)(P, B)
    assert_close(value, loss(P, B))
    assert_close(grads, whole(lambda p, b: loss(p, b).value)(P, B)[1])


def test_state_is_the_whole_batchs():
    def loss(p, b, state):
        z = logits(p, b)
        new = {"mean": 0.9 * state["mean"] + 0.1 * z.mean((0, 1)), "n": state["n"] + 1}
        return jnp.mean((z - state["mean"]) ** 2), new, z.min()

    state = {"mean": jnp.ones(5), "n": 2}
    value, grads = auto(loss, state_argnum=2, has_aux=True)(P, B, state)
    assert_close(value, loss(P, B, state))
    assert_close(grads, jax.grad(lambda p: loss(p, B, state)[0])(P))


def test_batch_axes():
    def loss(p, b, weights):
        b = b | {"mask": b["mask"].T * weights[None]}
        return models.masked_mean(p, b)

    axes = {"tokens": 0, "labels": 0, "mask": -1, "reward": None}, None
    args = P, B | {"mask": B["mask"].T}, jnp.arange(3.0)
    assert_splits(loss, *args, batch_argnums=(1, 2), batch_axes=axes)


@pytest.mark.parametrize("wrap", [lambda k: k, jax.random.key_data])
def test_listed_keys_differ_by_row_and_agree_between_passes(wrap):
    def loss(w, x, key):
        first, second = jax.random.split(key)
        noise, shift = jax.random.normal(first, x.shape), jax.random.normal(second)
        return jnp.std(w * (x + noise) + shift), (noise, x * 0 + shift)

    x = jnp.arange(7.0)
    grad_fn = auto(loss, 2, key_argnums=2, has_aux=True)
    (value, (noise, shift)), grad = grad_fn(jnp.ones(()), x, wrap(KEY))
    assert (len(np.unique(noise)), len(np.unique(shift))) == (7, 1)
    assert_close((value, grad), (jnp.std(x + noise),) * 2)
    assert (7,) not in shapes(grad_fn, 1.0, x, wrap(KEY), primitive="random_bits")


def test_a_count_inside_a_scan_is_not_rounded():
    def loss(p, b):
        def layer(h, w):
            return jnp.tanh(h @ w), jnp.sum(h > 0)

        h, counts = lax.scan(layer, p["table"][b["tokens"]], p["layers"])
        return h.mean(), (counts, jnp.bincount(b["labels"].ravel(), length=5))

    assert_exact(loss, has_aux=True)


@pytest.mark.grid
@pytest.mark.parametrize(("rows", "size"), [(100, 24), (50, 12), (200, 48)])
@pytest.mark.parametrize("in_scan", [False, True])
def test_counts_in_floats_are_whole_numbers(rows, size, in_scan):
    def counted(h, w):
        h = jnp.tanh(h @ w)
        return h, jnp.zeros(4).at[h.argmax(1)].add(1.0)

    def loss(p, b):
        h = p["table"][b["tokens"][:, 0]]
        layers = p["layers"]
        h, counts = lax.scan(counted, h, layers) if in_scan else counted(h, layers[0])
        return h.mean(), counts.astype(int)

    assert_exact(loss, P, make_batch(rows), size=size, has_aux=True)


def test_a_float16_sum_over_rows_does_not_overflow():
    def loss(w, x):
        values = jnp.float16(300 * jnp.tanh(w * x))
        sums = jax.ops.segment_sum(values, jnp.arange(len(x)), len(x))
        return jnp.mean(jnp.float32(sums) ** 2) / 9e4

    assert_exact(loss, jnp.ones(()), jnp.linspace(1, 2, 512), size=2, tol=1e-2)


def test_positions_that_a_reshape_has_moved():
    def loss(p, b):
        z = jnp.tile(logits(p, b)[:, 0], (2, 1))
        pairs = jnp.broadcast_to(jnp.arange(len(z)), (2, len(z))).reshape(-1, 2)
        return jnp.vdot(z[pairs].sum((1, 2)), jnp.tile(b["reward"], 2))

    assert_exact(loss)


def test_the_value_of_a_rule_counts_and_not_its_functions():
    rounded = jax.custom_jvp(lambda x: jnp.round(x))
    rounded.defjvp(lambda x, t: (x[0], t[0]))
    assert_exact(lambda p, b: rounded(logits(p, b)).var())


def test_a_backward_rule_that_is_not_needed_is_not_run():
    doubled = jax.custom_vjp(lambda x: 2 * x)
    doubled.defvjp(lambda x: (2 * x, None), lambda _, g: 1 / 0)

    def loss(p, b):
        z = logits(p, b)
        return jnp.mean(z * lax.stop_gradient(doubled(z)))

    assert_exact(loss)


def test_odeint():
    def loss(w, x):
        return ode.odeint(lambda y, _, w: -y * w, x, jnp.arange(2.0), w)[1].mean()

    assert_exact(loss, jnp.array(0.5), B["reward"], tol=1e-4)


def test_groups_that_do_not_divide_a_microbatch():
    def loss(p, b):
        rewards = b["reward"].reshape(-1, 4)
        advantages = (rewards - rewards.mean(1, keepdims=True)).reshape(-1, 1)
        return jnp.sum(token_losses(p, b) * advantages * b["mask"]) / b["mask"].sum()

    assert_exact(loss, P, make_batch(8))


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_other_generators_draw_the_whole_batchs_numbers(impl):
    def loss(p, b):
        z, key = logits(p, b), jax.random.key(0, impl=impl)
        each = jax.vmap(jax.random.normal)(jax.random.split(key, len(z)))
        return jnp.mean(z * jax.random.normal(key, z.shape) * each[:, None, None])

    with jax.threefry_partitionable(False):
        assert_splits(loss)


@pytest.mark.parametrize("by_row", [False, True])
def test_gamma_draws_are_the_whole_batchs(by_row):
    def loss(p, b):
        z = jnp.exp(logits(p, b)[:, 0, 0])
        if by_row:
            return jax.vmap(jax.random.gamma)(jax.random.split(KEY, len(z)), z).mean()
        return jnp.mean(jax.random.gamma(KEY, z) * jax.random.gamma(KEY, 2, z.shape))

    assert_splits(loss, tol=1e-4)


@pytest.mark.parametrize("region", [contextlib.nullcontext, jaccum.rowwise])
def test_gamma_draws_from_a_listed_key_differ_by_row(region):
    def loss(w, x, key):
        with region():
            noise = jax.random.gamma(key, 2 + 0 * x)
        return jnp.mean(w * noise), noise

    grad_fn = auto(loss, 2, key_argnums=2, has_aux=True)
    (_, noise), grad = grad_fn(jnp.ones(()), jnp.zeros(6), KEY)
    assert len(np.unique(noise)) == 6
    assert_close(grad, noise.mean())


def test_jaxs_strictest_settings():
    def loss(p, b):
        z = jax.nn.relu(logits(p, b))
        picked = z[jnp.arange(len(z)), 0, b["labels"][:, 0]]
        return jnp.std(z * jax.random.normal(KEY, z.shape)) + z.max() + picked.sum()

    with (
        jax.checking_leaks(),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        assert_exact(loss)


def test_narrow_parameters():
    params = jax.tree.map(jnp.bfloat16, P)
    assert_exact(models.with_penalty, params, B, tol=0.05)


def test_complex_parameters():
    def loss(w, x):
        return jnp.abs(jnp.sum(jnp.exp(w * x)) * w)

    assert_exact(loss, jnp.array(0.3 + 0.5j), B["reward"])


def test_a_batch_that_is_all_padding():
    assert_exact(models.masked_mean, P, B | {"mask": 0 * B["mask"]})


def hard_negatives(p, b):
    table = p["table"].astype(jnp.float32)
    hardest = b["labels"][jnp.argsort(token_losses(p, b).sum(1))]
    return models.masked_mean(p, b) + jnp.mean(table[hardest][:, 0, 0] * b["reward"])


@pytest.mark.parametrize("loss", [models.in_batch_negatives, hard_negatives])
def test_sparse(loss):
    _, grads = auto(loss, sparse={k: k == "table" for k in P})(P, B)
    assert isinstance(grads["table"], jaccum.IndexedSlices)
    assert_close(jaccum.densify(grads), whole(loss)(P, B)[1])


def test_a_penalty_on_a_sparse_table_is_refused():
    with pytest.raises(ValueError, match=r"params\['table'\] is marked sparse"):
        auto(models.with_penalty, sparse={k: k == "table" for k in P})(P, B)


def test_second_derivatives():
    def along(grad_fn):
        return jax.jit(lambda p: jax.jvp(lambda p: grad_fn(p, B)[1], (p,), (P,))[1])(P)

    def loss(p, b):
        return jnp.std(jax.nn.silu(jax.nn.relu(logits(p, b))))

    assert_close(along(auto(loss)), along(whole(loss)), 1e-4)


@pytest.mark.parametrize("loss", [models.masked_mean, models.in_batch_negatives])
def test_each_effect_happens_once(loss):
    rows, totals = [], []

    def noted(p, b):
        jax.debug.callback(rows.extend, token_losses(p, b))
        jax.debug.callback(totals.append, value := loss(p, b))
        return value

    value, _ = auto(noted)(P, B)
    jax.effects_barrier()
    assert (len(rows), totals) == (7, [value])


def test_a_reference_is_written_once():
    count = jax.new_ref(jnp.zeros(()))

    def loss(p, b):
        count[...] += b["mask"].sum()
        return token_losses(p, b).sum() / count[...]

    got = auto(loss)(P, B)
    assert count[...] == B["mask"].sum()
    assert_close(
        got, whole(lambda p, b: token_losses(p, b).sum() / B["mask"].sum())(P, B)
    )


def test_microbatch_differentiates_its_batch_and_closure():
    def total(wrap, p, x):
        def fun(x):
            h = encode(p, x - x.mean(0))
            return {"h": h / h.std(), "top": h.max(), "rows": len(x)}

        result = wrap(fun)(x)
        return jnp.sum(result["h"] ** 3) + result["top"] * result["rows"]

    def split(fun):
        return jaccum.microbatch(fun, microbatch_size=3, batch_argnums=0)

    x = P["table"][B["tokens"]]
    grad_fn = jax.jit(jax.value_and_grad(total, (1, 2)), static_argnums=0)
    assert_close(grad_fn(split, P, x), grad_fn(lambda f: f, P, x), 1e-4)
    made = shapes(lambda *args: grad_fn(split, *args), P, x, primitive="tanh")
    assert {shape[0] for shape in made} == {1, 3}


@pytest.mark.parametrize("size", [3, None])
def test_a_loss_that_is_no_scalar_is_refused(size):
    with pytest.raises(TypeError, match="must be a scalar"):
        auto(token_losses, size)(P, B)
