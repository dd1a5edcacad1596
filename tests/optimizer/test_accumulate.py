"""`accumulate` as an optax transformation, against big batches."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaccum
from benchmarks.compiles import compilations
from tests import support
from tests.support import assert_close, assert_same

SCHEDULE = optax.warmup_cosine_decay_schedule(0.01, 0.1, 1, 4)
OPTIMIZERS = {
    "momentum": optax.sgd(SCHEDULE, momentum=0.9),
    "clipped adamw": optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(SCHEDULE)),
    "lion": optax.lion(0.01),
    "adafactor": optax.adafactor(0.1, min_dim_size_to_factor=2),
    "lamb": optax.lamb(SCHEDULE),
}


def feed(tx, grads, params=None, **per_call):
    """Returns the update of every call, and the last state."""
    params = jnp.zeros(()) if params is None else params
    state, updates = tx.init(params), []
    for i, grad in enumerate(grads):
        keywords = {name: values[i] for name, values in per_call.items()}
        grad = jnp.full_like(params, grad)
        update, state = tx.update(grad, state, params, **keywords)
        updates.append(update.item())
    return updates, state


def sgd(every, **options):
    return jaccum.accumulate(optax.sgd(1.0), every, **options)


@pytest.mark.grid(name=["momentum", "clipped adamw"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_unequal_microbatches_match_big_batches(name):
    inner, params = OPTIMIZERS[name], support.make_params()
    windows = [[support.make_batch(n, 9 * w + n) for n in (2, 7)] for w in range(3)]
    tx = jaccum.accumulate(inner, 2)
    step, carry = jax.jit(support.train_step(tx)), (params, tx.init(params))
    for window in windows:
        for batch in window:
            carry, _ = step(carry, batch)

    big = [support.concat(window) for window in windows]
    assert_close(carry[0], support.train_on_big_batches(inner, params, big))
    assert carry[1].accumulator.step == 3


def test_idle_calls_give_exact_zeros_and_keep_the_inner_state():
    tx, params = jaccum.accumulate(optax.adamw(0.1), 2), jnp.ones(())
    _, closed = feed(tx, [1, 2], params)
    updates, idle = feed(tx, [1, 2, np.nan], params)
    assert updates[2] == 0
    assert_same(idle.inner_state, closed.inner_state)


def test_inner_runs_once_per_window():
    calls = []

    def update(grads, state, params):
        jax.debug.callback(calls.append, grads)
        return grads, state

    inner = optax.GradientTransformation(lambda _: (), update)
    feed(jaccum.accumulate(inner, 4), range(8))
    jax.effects_barrier()
    assert calls == [1.5, 5.5]


def test_flush_closes_the_last_short_window():
    assert feed(sgd(4), [2, 4], flush=[False, jnp.array(True)])[0] == [0, -3]
    updates, _ = feed(sgd(4), [2, 4, 0], weight=[1, 1, 0], flush=[False, False, True])
    assert updates == [0, 0, -3]


def test_a_window_of_weight_zero_is_cleared_without_a_step():
    tx = jaccum.accumulate(optax.adamw(0.1), 2)
    updates, state = feed(tx, [np.nan, 1], jnp.ones(()), weight=[0, 0])
    assert updates == [0, 0]
    assert_same(state, tx.init(jnp.ones(())))


def test_a_nan_does_not_outlive_its_window():
    tx = jaccum.accumulate(optax.chain(optax.zero_nans(), optax.sgd(1.0)), 2)
    assert sum(feed(tx, [np.nan, 1, 1, 1, 1, 1])[0]) == -2


def test_mixed_dtypes_agree_between_branches():
    params = jnp.ones(1, jnp.bfloat16)
    updates, _ = feed(jaccum.accumulate(optax.adafactor(0.1), 2), [1, 3], params)
    assert float(jnp.bfloat16(1 + updates[1])) == pytest.approx(0.8984, abs=1e-4)


@pytest.mark.grid
@pytest.mark.parametrize("sum_dtype", [None, jnp.bfloat16])
@pytest.mark.parametrize("grad_dtype", [jnp.bfloat16, jnp.float32])
def test_dtypes_are_the_bare_optimizers_and_survive_scan(grad_dtype, sum_dtype):
    params, grads = jnp.ones(3, jnp.bfloat16), jnp.ones((2, 3), grad_dtype)
    inner = optax.adam(0.1)
    tx = jaccum.accumulate(inner, 2, dtype=sum_dtype)
    state, updates = jax.lax.scan(
        lambda state, grad: tx.update(grad, state, params)[::-1], tx.init(params), grads
    )
    expected, _ = jax.jit(inner.update)(grads[0], inner.init(params), params)
    assert updates.dtype == expected.dtype
    assert_close(updates[1], expected, 1e-2 if grad_dtype == jnp.bfloat16 else 1e-6)
    chex.assert_trees_all_equal_dtypes(state.inner_state, inner.init(params))


def test_a_window_shortened_on_resume_closes_with_all_it_holds():
    _, state = feed(sgd(4), [1, 2, 3])
    assert sgd(2).update(jnp.array(6.0), state)[0] == -3


def test_a_schedule_sets_each_windows_length():
    updates, _ = feed(sgd(lambda step: step + 1, reduction="sum"), [1] * 6)
    assert updates == [-1, 0, -2, 0, 0, -3]


def test_the_optimizer_sees_the_windows_value():
    tx = jaccum.accumulate(optax.contrib.reduce_on_plateau(), 2)
    _, state = feed(tx, [1, 1, 1], value=[1.0, 9.0, 100.0])
    assert state.value == 5
    assert optax.tree.get(state, "best_value") == 5


def test_the_value_is_weighted_and_leaves_out_dropped_calls():
    losses = [1.0, np.nan, jaccum.Loss(3.0, 3)]
    _, state = feed(
        sgd(2), [0] * 3, value=losses, weight=[1, 5, 3], local_step=[0, -1, 0]
    )
    assert (state.value, state.dropped) == (2.5, 1)


@pytest.mark.parametrize(
    "should_skip",
    [
        optax.skip_not_finite,
        functools.partial(optax.skip_large_updates, max_squared_norm=100),
    ],
)
def test_a_skipped_call_does_not_count_or_claim_an_update(should_skip):
    tx = sgd(2, should_skip=should_skip)
    assert jaccum.has_updated(feed(tx, [1, 3])[1])
    assert not jaccum.has_updated(feed(tx, [1, 3, np.inf])[1])
    updates, state = feed(tx, [1, np.nan, -np.inf, 3])
    assert (updates, state.dropped) == ([0, 0, 0, -2], 2)


def test_extra_arguments_come_from_the_closing_call():
    def update(grads, state, params=None, *, scale, fn, flip):
        return fn(grads) * (-scale if flip else scale), state

    tx = jaccum.accumulate(
        optax.GradientTransformationExtraArgs(lambda _: (), update), 2
    )
    extra = {"scale": [5.0, 10.0], "fn": [jnp.square] * 2, "flip": [True] * 2}
    assert feed(tx, [1, 3], **extra)[0] == [0, -40]


def test_calls_outside_jit_compile_nothing_after_the_first_window():
    tx = jaccum.accumulate(optax.adam(0.1), 2)
    feed(tx, [1.0, 2.0], weight=[1, 2], value=[1.0, 2.0])
    with compilations() as seen:
        numbers = [0.0, 1.0, 2.0, 3.0]
        feed(tx, numbers, weight=range(4), value=numbers, flush=[False, True] * 2)
    assert not seen


@pytest.mark.parametrize(
    "wrap",
    [
        lambda make: optax.chain(optax.clip(9.0), make(0.1, 2)),
        lambda make: optax.masked(make(0.1, 2), {"a": True, "b": False}),
        lambda make: optax.partition(
            {"x": make(0.1, 2), "y": optax.set_to_zero()}, {"a": "x", "b": "y"}
        ),
        lambda make: optax.inject_hyperparams(make)(0.1, 2),
        lambda make: optax.apply_if_finite(make(0.1, 2), 3),
    ],
)
def test_it_works_inside_wrappers_as_multi_steps_does(wrap):
    def ours(rate, every):
        return jaccum.accumulate(optax.adam(rate), every)

    def peer(rate, every):
        steps = optax.MultiSteps(optax.adam(rate), lambda _: every)
        return steps.gradient_transformation()

    def run(tx):
        params = {"a": jnp.ones(2), "b": jnp.ones(2)}
        grads = dict.fromkeys("ab", jnp.array([[1.0, 2], [3, -7], [5, 1], [0, 1]]))
        return jax.lax.scan(
            lambda s, g: tx.update(g, s, params)[::-1], tx.init(params), grads
        )

    state, updates = run(wrap(ours))
    assert_close(updates, run(wrap(peer))[1])
    assert jaccum.has_updated(state)


def test_it_works_around_wrappers_and_itself():
    inner = optax.apply_if_finite(optax.inject_hyperparams(optax.sgd)(1.0), 2)
    tx = jaccum.accumulate(jaccum.accumulate(inner, 2), 2)
    updates, state = feed(tx, [1, 2, 3, 6, 0, 0])
    assert updates == [0, 0, 0, -3, 0, 0]
    assert jaccum.has_updated(state)
    assert not state.inner_state.updated


def test_vmap_and_grad_reach_hyperparameters_that_inner_closes_over():
    def final(rate, every):
        tx = jaccum.accumulate(optax.sgd(rate), every)
        grads = jnp.array([1.0, 3, 5, 7])
        _, updates = jax.lax.scan(
            lambda s, g: tx.update(g, s)[::-1], tx.init(0.0), grads
        )
        return updates.sum()

    slopes = jax.vmap(jax.grad(final))(jnp.array([0.1, 0.2]), jnp.array([2, 4]))
    assert slopes.tolist() == [-8, -4]


def test_tree_utilities_reach_the_inner_optimizer_alone():
    tx = jaccum.accumulate(optax.adam(0.1), 2, max_rows={"t": None})
    state = tx.init({"t": jnp.ones(2)})
    state = optax.tree.set(state, count=jnp.int32(7))
    assert (optax.tree.get(state, "count"), state.accumulator.count) == (7, 0)
    assert optax.tree.get(state, "value") is None
    marked = optax.tree_map_params(tx, lambda _: "param", state)
    assert marked.accumulator.sum == marked.inner_state[0].mu == {"t": "param"}


def test_integer_leaves_are_left_alone():
    params = {"w": jnp.ones(2), "n": jnp.array([2**30 + 1])}
    tx = jaccum.accumulate(optax.adamw(0.5, weight_decay=1.0), 1)
    updates, _ = tx.update({"w": jnp.ones(2), "n": None}, tx.init(params), params)
    assert optax.apply_updates(params, updates)["n"] == 2**30 + 1


def test_a_leaf_without_a_gradient_in_the_closing_call_keeps_its_sum():
    tx = sgd(2)
    _, state = tx.update({"w": jnp.array(4.0)}, tx.init({"w": 0.0}))
    assert tx.update({"w": None}, state)[0] == {"w": -2}


@pytest.mark.grid
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("calls", [3, 5])
def test_a_multi_steps_run_continues(reduction, calls):
    inner, grads = optax.sgd(0.1, momentum=0.9), [1.0, 2, 3, 4, 8, 16]
    peer = optax.MultiSteps(inner, 3, use_grad_mean=reduction == "mean")
    state = jaccum.from_multi_steps(feed(peer, grads[:calls])[1], reduction=reduction)
    tx = jaccum.accumulate(inner, 3, reduction=reduction)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, tx.init(jnp.zeros(())))
    for grad in grads[calls:]:
        update, state = tx.update(jnp.array(grad), state, value=7.0)
    assert update == pytest.approx(feed(peer, grads)[0][-1])
    assert state.accumulator.step == 2
    assert state.value == (7 if reduction == "mean" else 7 * (6 - calls))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sgd(0), ValueError, "`every` is 0"),
        (lambda: sgd("4"), TypeError, "`every`"),
        (lambda: feed(sgd(lambda _: 0), [1]), ValueError, r"every\(step\)"),
        (lambda: sgd(2, per_row=True), ValueError, "max_rows"),
        (lambda: jaccum.accumulate(optax.adam, 2), TypeError, "`inner`"),
        (lambda: feed(sgd(2), [1], weight=[-1]), ValueError, "`weight`"),
        (lambda: feed(sgd(2), [1], value=[np.ones(2)]), ValueError, "`value`"),
        (lambda: feed(sgd(2, axis_name="x"), [1]), ValueError, "not a mapped axis"),
        (lambda: sgd(2).update(1.0, ()), TypeError, "WindowState"),
        (lambda: jaccum.has_updated(()), ValueError, "no `WindowState`"),
        (lambda: jaccum.from_multi_steps({}), TypeError, "MultiStepsState"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
