"""The batch of a call without a `reduction`, and options about single microbatches."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaccum
from tests.lower import models
from tests.lower.models import (
    assert_exact,
    assert_splits,
    auto,
    make_batch,
    make_params,
    token_losses,
    whole,
)
from tests.support import assert_close

P, B = make_params(), make_batch()
PARTS = [jax.tree.map(lambda x, i=i: x[i : i + 3], B) for i in (0, 3, 6)]
GAPS = B | {"mask": B["mask"].at[3:6].set(0)}


def rewarded(p, b, reward):
    return jnp.vdot(token_losses(p, b)[:, 0], reward) / len(reward)


def test_other_arrays_that_have_the_rows_are_split_too():
    assert_splits(rewarded, P, B, B["reward"])
    assert_splits(lambda p, b: rewarded(p, b, B["reward"]))
    assert_splits(lambda p, b: rewarded(p, b, np.asarray(B["reward"])))
    got = auto(rewarded)(P, B, reward=B["reward"])
    assert_close(got, whole(rewarded)(P, B, B["reward"]))


def test_a_loss_that_takes_one_number_of_rows():
    def loss(p, b):
        x = p["table"][b["tokens"]].reshape(7 * 3, 4)
        return jnp.sum(models.encode(p, x) ** 2) / 21

    assert_splits(loss)


def test_leaves_of_other_lengths():
    def loss(p, b):
        first, second = jnp.split(token_losses(p, b).sum(1), 2)
        margins = second - first + b["offsets"]
        return b["scale"] * jax.nn.softplus(margins).mean() * b["classes"][1]

    more = {"offsets": jnp.arange(7.0), "scale": 2.0, "classes": jnp.arange(5.0)}
    assert_splits(loss, P, make_batch(14) | more)


def test_a_python_float_is_differentiated_but_not_trained():
    params = P | {"scale": 0.5}
    assert_exact(models.with_penalty, params, B)
    step = jaccum.train_step(models.with_penalty, optax.sgd(1.0))
    with pytest.raises(TypeError, match=r"params\['scale'\].*Python float"):
        step(params, step.init(params), B)


def test_a_state_for_each_row():
    def loss(p, b, hidden):
        hidden += token_losses(p, b)[:, 0]
        return jnp.mean(hidden**2), hidden

    got = auto(loss, state_argnum=2)(P, B, B["reward"])
    assert_close(got, whole(loss, has_aux=True)(P, B, B["reward"]))


def test_rules_ask_for_the_whole_batchs_result():
    def loss(p, b):
        losses = token_losses(p, b)
        return models.masked_mean(p, b), (losses.std(), losses.max(), losses)

    assert_exact(loss, has_aux=True, aux_reduction=("mean", "max", "concat"))


def squashed(grads):
    return jax.tree.map(jnp.tanh, grads)


def penalized(p, b):
    return models.masked_mean(p, b) + p["scale"] ** 2


@pytest.mark.grid(loss=[penalized])
@pytest.mark.parametrize("loss", [models.masked_mean, penalized])
def test_transform_sees_a_microbatchs_own_gradient_and_weighs_its_count(loss):
    value, grads = auto(loss, transform=squashed)(P, B)
    each = [squashed(whole(loss)(P, x)[1]) for x in PARTS]
    weights = jnp.array([x["mask"].sum() for x in PARTS])
    expected = jax.tree.map(lambda *x: jnp.average(jnp.stack(x), 0, weights), *each)
    assert_close((value, grads), (loss(P, B), expected))


def test_transform_of_a_sum():
    def loss(p, b):
        return token_losses(p, b).sum()

    each = [squashed(whole(loss)(P, x)[1]) for x in PARTS]
    grads = auto(loss, transform=squashed)(P, B)[1]
    assert_close(grads, jax.tree.map(lambda *x: sum(x), *each))


@pytest.mark.grid(loss=[penalized])
@pytest.mark.parametrize("loss", [models.masked_mean, penalized])
def test_skip_empty_does_not_run_what_the_mask_hides(loss):
    seen = []

    def noted(p, b):
        jax.debug.callback(seen.extend, p["scale"] * b["reward"])
        return loss(p, b)

    got = auto(noted, skip_empty=True)(P, GAPS)
    jax.effects_barrier()
    assert len(seen) == 4
    assert_close(got, whole(loss)(P, GAPS))


def test_skip_empty_runs_rows_that_count_though_the_count_omits_them():
    def loss(p, b):
        return token_losses(p, b).sum() / b["mask"].sum()

    with pytest.warns(UserWarning, match="skips nothing"):
        assert_exact(loss, P, GAPS, skip_empty=True)


def test_a_loss_keeps_its_guard_against_an_empty_microbatch():
    def loss(p, b):
        losses = token_losses(p, b) / b["mask"].sum(1, keepdims=True)
        return jaccum.reduce_loss(losses, b["mask"])

    value, grads = auto(loss)(P, GAPS)
    kept = jax.tree.map(lambda x: x[np.array([0, 1, 2, 6])], B)
    assert_close((value.value, grads), whole(lambda p, b: loss(p, b).value)(P, kept))


def test_carried_state():
    def loss(p, b, scale):
        return scale * models.masked_mean(p, b), scale / 2

    (value, state), grads = auto(loss, state_argnum=2, carry_state=True)(P, B, 1.0)

    def expected(p):
        sums = (models.masked_mean(p, x) * x["mask"].sum() for x in PARTS)
        return sum(x / 2**i for i, x in enumerate(sums)) / B["mask"].sum()

    assert_close((value, grads, state), (*jax.value_and_grad(expected)(P), 1 / 8))


def test_stack_beside_the_whole_batchs_metrics():
    def loss(p, b):
        value = models.masked_mean(p, b)
        return value, (value, token_losses(p, b).std())

    (value, (each, spread)), grads = auto(
        loss, has_aux=True, aux_reduction=("stack", None)
    )(P, B)
    assert_close((value, grads), whole(models.masked_mean)(P, B))
    assert_close(each, jnp.stack([models.masked_mean(P, x) for x in PARTS]))
    assert_close(spread, token_losses(P, B).std())


def test_stack_refuses_random_numbers_that_microbatches_would_repeat():
    def loss(p, b, key):
        value = jnp.mean(p["scale"] * jax.random.normal(key, b["reward"].shape))
        return value, value

    options, args = (
        {"has_aux": True, "aux_reduction": "stack"},
        (P, B, jax.random.key(0)),
    )
    with pytest.raises(ValueError, match=r"test_options.py:\d+.*`key_argnums`"):
        auto(loss, **options)(*args)
    assert len(np.unique(auto(loss, key_argnums=2, **options)(*args)[0][1])) == 3


@pytest.mark.parametrize(
    "option",
    [
        {"transform": squashed},
        {"skip_empty": True},
        {"keep_max": {k: k == "scale" for k in P}},
        {"aux_reduction": "stack"},
        {"carry_state": True},
    ],
    ids=lambda option: next(iter(option)),
)
def test_they_refuse_what_a_window_would(option):
    def loss(p, b, state):
        return token_losses(p, b).std(), state, state

    with pytest.raises(ValueError, match=r'test_options.py:\d+.*reduction="mean"'):
        auto(loss, has_aux=True, state_argnum=2, **option)(P, B, 1.0)
