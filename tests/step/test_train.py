import sys

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaccum
from benchmarks import hlo
from benchmarks.compiles import compilations
from tests import support
from tests.support import assert_close, assert_same, weighted_loss

INNER = optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(0.1, momentum=0.9))
SGD = optax.sgd(1.0)
PARAMS = support.make_params()
BATCHES = [support.make_batch(6, seed) for seed in range(4)]
BIG = [support.concat(BATCHES[:2]), support.concat(BATCHES[2:])]
ONE = jnp.ones(())


def mean_loss(w, rows):
    return jnp.mean(w * rows)


def train(step, params, batches):
    state = step.init(params)
    for batch in batches:
        params, state, _ = step(params, state, batch)
    return params, state


@pytest.mark.parametrize("windowed", [False, True])
def test_it_matches_big_batches(windowed):
    tx = jaccum.accumulate(INNER, 2) if windowed else INNER
    step = jaccum.train_step(weighted_loss, tx, microbatch_size=4)
    assert_same(step.init(PARAMS), tx.init(PARAMS))
    params, _ = train(step, PARAMS, BATCHES if windowed else BIG)
    assert_close(params, support.train_on_big_batches(INNER, PARAMS, BIG))


BACKTRACKING = optax.chain(
    optax.sgd(9.0), optax.scale_by_backtracking_linesearch(9, store_grad=True)
)


@pytest.mark.grid(tx=[BACKTRACKING])
@pytest.mark.parametrize(
    "tx", [optax.lbfgs(), BACKTRACKING], ids=["zoom", "backtracking"]
)
def test_a_line_search_sees_the_whole_batch(tx):
    @jax.jit
    def unsplit(params, state, batch):
        def value_fn(params):
            return support.plain_loss(params, batch)

        value, grad = jax.value_and_grad(value_fn)(params)
        updates, state = tx.update(
            grad, state, params, value=value, grad=grad, value_fn=value_fn
        )
        return optax.apply_updates(params, updates), state

    expected = PARAMS, tx.init(PARAMS)
    for batch in BIG:
        expected = unsplit(*expected, batch)
    params, _ = train(
        jaccum.train_step(weighted_loss, tx, microbatch_size=4), PARAMS, BIG
    )
    assert_close(params, expected[0], 1e-4)


def test_a_run_switches_between_the_step_and_update_at_any_call():
    tx = jaccum.accumulate(INNER, 3)
    step, by_hand = (
        jaccum.train_step(weighted_loss, tx),
        jax.jit(support.train_step(tx)),
    )
    mixed = expected = PARAMS, tx.init(PARAMS)
    for i, batch in enumerate(BATCHES * 2):
        before, (expected, _) = mixed[0], by_hand(expected, batch)
        if i % 2:
            mixed, _ = by_hand(mixed, batch)
        else:
            *mixed, loss = step(*mixed, batch)
            assert_close(loss.value, support.plain_loss(before, batch))
        assert_close(tuple(mixed), expected)


def test_flush_closes_a_short_window_and_compiles_nothing():
    step = jaccum.train_step(mean_loss, jaccum.accumulate(SGD, 9))
    zero, first, second = -0.0 * ONE, jnp.array([1.0, 3.0]), jnp.array([5.0, 7.0])
    state = step.init(zero)
    with jax.transfer_guard_host_to_device("disallow"):
        w, state, _ = step(zero, state, first)
    assert np.signbit(w)  # Adding a zero update would have lost the sign.
    with compilations() as seen:
        w, state, _ = step(w, state, second, flush=True)
    assert (w, state.updated, seen) == (-4, True, [])


@pytest.mark.grid
@pytest.mark.parametrize("bad", [0.0, -1.0, np.nan])
@pytest.mark.parametrize("size", [None, 1])
def test_a_call_without_a_valid_weight_leaves_no_nan(bad, size):
    def loss(w, batch):
        return jaccum.Loss(mean_loss(w, batch[0]), batch[1].sum())

    step = jaccum.train_step(loss, jaccum.accumulate(SGD, 9), microbatch_size=size)
    w, state = train(step, 0 * ONE, [(jnp.full(2, np.nan), jnp.full(2, bad))])
    w, state, _ = step(w, state, (jnp.array([1.0, 3.0]), jnp.ones(2)), flush=True)
    assert (w, state.dropped) == (-2, bad != 0)


def test_a_summed_loss_fills_a_summed_window():
    tx = jaccum.accumulate(SGD, 2, reduction="sum")
    step = jaccum.train_step(
        lambda w, rows: jnp.sum(w * rows), tx, microbatch_size=2, reduction="sum"
    )
    w, state = train(step, ONE, jnp.arange(6.0).reshape(2, 3))
    assert (w, state.value) == (1 - 15, 15)


def test_should_skip_drops_a_whole_call():
    tx = jaccum.accumulate(SGD, 2, should_skip=optax.skip_not_finite)
    step = jaccum.train_step(mean_loss, tx, microbatch_size=1)
    w, state = train(step, 0 * ONE, jnp.array([[1, 3], [100, np.inf], [5, 7]]))
    assert (w, state.dropped) == (-4, 1)


def test_transform_clips_each_microbatch():
    step = jaccum.train_step(
        mean_loss,
        jaccum.accumulate(SGD, 2),
        microbatch_size=1,
        transform=lambda g: jnp.minimum(g, 3),
    )
    assert train(step, 0 * ONE, jnp.array([[1.0, 9], [9, 1]]))[0] == -2


def test_the_windows_masks_and_dtypes_apply():
    @jax.custom_jvp
    def opaque(x):
        return x

    opaque.defjvp(lambda *_: pytest.fail("A frozen leaf was differentiated."))

    def loss(p, rows):
        return mean_loss(opaque(p["base"]) * p["w"] + p["scale"], rows)

    seen = []
    spy = optax.stateless(lambda g, _: seen.append(g["w"].dtype) or g)
    inner = optax.chain(spy, optax.add_decayed_weights(1.0), SGD)
    masks = {name: {"base": False, "scale": False, "w": False} for name in "fk"}
    tx = jaccum.accumulate(
        inner,
        2,
        frozen=masks["f"] | {"base": True},
        keep_max=masks["k"] | {"scale": True},
    )
    step = jaccum.train_step(loss, tx, grad_dtype=jnp.bfloat16)
    params = dict.fromkeys(masks["f"], ONE)
    params, _ = train(step, params, jnp.array([[8.0], [2.0]]))
    assert params == {"base": 1, "scale": -8, "w": -5}
    assert seen == [jnp.bfloat16]


@pytest.mark.parametrize("max_rows", [None, 4])
def test_sparse_rows_match_the_dense_big_batch(max_rows):
    def loss(table, ids):
        return jnp.mean(table[ids] ** 2)

    inner, table = optax.adagrad(0.5), jnp.arange(16.0).reshape(8, 2)
    ids = jnp.array([[1, 1, 3], [3, 6, 0]])
    tx = jaccum.accumulate(
        jaccum.lazy(inner) if max_rows else inner, 2, max_rows=max_rows
    )
    step = jaccum.train_step(loss, tx, microbatch_size=2, sparse=True)
    update, _ = inner.update(jax.grad(loss)(table, ids), inner.init(table))
    assert_close(train(step, table, ids)[0], table + update)


@pytest.mark.grid(windowed=[True])
@pytest.mark.parametrize("windowed", [False, True])
def test_an_equinox_model_with_state_and_metrics_runs_and_lowers(windowed):
    def loss(net, rows, seen, *, power):
        outputs = jax.vmap(net[0])(rows) * net[1]
        return jnp.mean(outputs**power), seen + len(rows), outputs.max()

    net = eqx.nn.MLP(2, 1, 3, 1, key=jax.random.key(0)), jnp.array(2)
    rows = jnp.arange(8.0).reshape(4, 2)
    step = jaccum.train_step(
        loss,
        jaccum.accumulate(SGD, 1) if windowed else SGD,
        microbatch_size=2,
        state_argnum="seen",
        has_aux=True,
        aux_reduction="max",
    )
    arguments = net, step.init(net), rows, jnp.array(10)
    compiled = step.lower(*arguments, power=2).compile()
    new, _, value = compiled(*arguments, power=2)

    grads = eqx.filter_grad(lambda net: loss(net, rows, 0, power=2)[0])(net)
    expected = eqx.apply_updates(net, optax.tree.scale(-1, grads))
    assert eqx.tree_equal(new, expected, rtol=1e-5, atol=1e-6)
    assert_close(value, loss(net, rows, 10, power=2))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: tx,
        lambda tx: optax.MultiSteps(tx, 1),
        lambda tx: jaccum.accumulate(tx, 1),
    ],
)
def test_the_optimizer_is_given_the_loss(wrap):
    def update(grads, state, params=None, *, value):
        return value * jnp.ones_like(grads), state

    tx = wrap(optax.GradientTransformationExtraArgs(lambda _: (), update))
    step = jaccum.train_step(mean_loss, tx, microbatch_size=1)
    assert train(step, 2 * ONE, [jnp.array([1.0, 5.0])])[0] == 2 + 6


def test_a_wrapped_window_still_gets_the_weights():
    tx = optax.chain(optax.zero_nans(), jaccum.accumulate(SGD, 2))
    batches = [jnp.array([1.0, 2.0, 3.0]), jnp.array([10.0])]
    assert train(jaccum.train_step(mean_loss, tx), 0 * ONE, batches)[0] == -4


def test_a_wrapped_summed_window_adds_each_call_once():
    tx = optax.chain(optax.zero_nans(), jaccum.accumulate(SGD, 2, reduction="sum"))
    step = jaccum.train_step(lambda w, x: jnp.sum(w * x), tx, reduction="sum")
    assert train(step, 0 * ONE, jnp.array([[1.0, 2.0], [3.0, 10.0]]))[0] == -16


def test_a_wrapped_window_still_keeps_the_largest():
    tap = jax.custom_vjp(lambda x, largest: x)
    tap.defvjp(lambda x, _: (x, x), lambda x, g: (g, x.max()))
    tx = jaccum.accumulate(SGD, 1, keep_max={"w": False, "largest": True})
    step = jaccum.train_step(
        lambda p, x: jnp.mean(tap(p["w"] * x, p["largest"])),
        optax.apply_if_finite(tx, 1),
        microbatch_size=2,
    )
    params, _ = train(step, {"w": ONE, "largest": 0 * ONE}, [jnp.arange(1.0, 9.0)])
    assert params == {"w": 1 - 4.5, "largest": -8}


@pytest.mark.parametrize("every", [None, 1])
def test_lookahead_trains_the_fast_parameters(every):
    inner = optax.lookahead(SGD, 2, 0.5)
    tx = jaccum.accumulate(inner, every) if every else inner
    step = jaccum.train_step(mean_loss, tx, donate=True)
    params = optax.LookaheadParams.init_synced(jnp.ones(()))  # One array, twice.
    assert train(step, params, jnp.array([[1.0], [5.0]]))[0] == (-2, -2)


def test_donation_reuses_the_buffers_even_of_a_state_that_holds_the_parameters():
    inner = optax.GradientTransformation(lambda p: p, lambda g, state, _: (g, state))
    step = jaccum.train_step(mean_loss, jaccum.accumulate(inner, 2), donate=True)
    w = jnp.ones(2)
    state = step.init(w)
    step(w, state, jnp.ones(2))
    assert w.is_deleted()
    assert state.accumulator.sum.is_deleted()


def test_it_runs_in_the_callers_scan_and_sees_python_state_there():
    scale = [1.0]
    step = jaccum.train_step(
        lambda w, rows: scale[0] * mean_loss(w, rows),
        jaccum.accumulate(SGD, 2),
        donate=True,
    )
    for scale[0] in (1.0, 5.0):
        (w, _), _ = jax.lax.scan(
            lambda carry, rows: (step(*carry, rows)[:2], None),
            (0 * ONE, step.init(ONE)),
            jnp.array([[1.0], [3.0]]),
        )
        assert w == -2 * scale[0]


@pytest.mark.parametrize("windowed", [False, True])
def test_parameters_and_state_stay_in_host_memory(windowed):
    inner = optax.sgd(1.0, momentum=0.5)
    step = jaccum.train_step(
        lambda w, rows: mean_loss(jax.device_put(w, jax.memory.Space.Device), rows),
        jaccum.accumulate(inner, 1) if windowed else inner,
    )
    host = jax.NamedSharding(
        support.make_mesh(data=1), jax.P(), memory_kind="pinned_host"
    )
    given = *jax.device_put((ONE, step.init(ONE)), host), np.full(2, 3.0)
    assert float(step(*given)[0]) == -2
    spaces = support.memory_spaces(lambda *given: step(*given)[:2], *given)
    assert spaces == {jax.memory.Space.Host}


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="The bound is the CPU's.")
def test_no_second_gradient_exists():
    def loss(layers, rows):
        return jnp.mean(
            jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), rows, layers)[0]
        )

    layers, rows = (jax.ShapeDtypeStruct(s, "float32") for s in [(16, 64, 64), (2, 64)])
    step = jaccum.train_step(loss, jaccum.accumulate(optax.adamw(0.1), 8), donate=True)
    state = jax.eval_shape(step.init, layers)
    chex.assert_trees_all_equal_shapes(state, step.init(layers))
    compiled = step.lower(layers, state, rows).compile()
    assert hlo.temporaries(compiled) < 0.5 * hlo.nbytes(layers)


def call(tx, fun=mean_loss, state=None, flush=False, **options):
    step = jaccum.train_step(fun, tx, **options)
    step(ONE, step.init(ONE) if state is None else state, jnp.ones(2), flush=flush)


WINDOW = jaccum.accumulate(SGD, 2)


@pytest.mark.parametrize(
    ("run", "error", "message"),
    [
        (lambda: call(optax.adam), TypeError, "`tx`"),
        (lambda: call(SGD, flush=True), ValueError, "`flush`.*accumulate"),
        (lambda: call(WINDOW, dtype=jnp.bfloat16), ValueError, "`dtype`.*`tx`"),
        (lambda: call(WINDOW, axis_name="data"), ValueError, "`axis_name`.*`tx`"),
        (lambda: call(WINDOW, keep_max=True), ValueError, "`keep_max`.*`tx`"),
        (lambda: call(WINDOW, reduction="sum"), ValueError, "loss is a sum"),
        (lambda: call(optax.chain(WINDOW), reduction="sum"), ValueError, "is a sum"),
        (
            lambda: call(jaccum.accumulate(SGD, 2, reduction="sum"), reduction="mean"),
            ValueError,
            "loss is a mean",
        ),
        (
            lambda: call(
                WINDOW,
                lambda w, x: sum([jaccum.reduce_loss(w * x)] * 2),
                reduction="mean",
            ),
            ValueError,
            "2 terms.*one call",
        ),
        (lambda: call(WINDOW, state=()), TypeError, "WindowState"),
        (lambda: call(WINDOW, state=WINDOW.init(jnp.ones(3))), ValueError, "has shape"),
        (lambda: call(WINDOW, state=WINDOW.init([ONE])), ValueError, "has no sum"),
        (lambda: call(jaccum.accumulate(SGD, 2, axis_name="x")), ValueError, "'x'"),
    ],
)
def test_bad_arguments_are_named(run, error, message):
    with pytest.raises(error, match=message):
        run()


@pytest.mark.parametrize(
    ("options", "update", "runs"),
    [({}, 257, 3), ({"dtype": jnp.bfloat16}, 256, 3), ({"skip_empty": True}, 257, 2)],
)
def test_a_step_passes_its_options_on(options, update, runs):
    def loss(w, sign, x):
        return jaccum.reduce_loss(sign * w * x, x > 0, reduction="sum"), 1

    step = jaccum.train_step(
        loss,
        optax.sgd(1.0),
        microbatch_size=1,
        batch_argnums=2,
        reduction="sum",
        has_aux=True,
        aux_reduction="sum",
        **options,
    )
    w, _, (_, count) = step(
        jnp.zeros(()), step.init(jnp.zeros(())), -1, jnp.array([256.0, 0, 1])
    )
    assert (w, count) == (update, runs)


def test_a_sum_of_weight_zero_closes_a_window():
    def loss(w, x):
        return jaccum.Loss(jnp.sum(w * x), 0.0, "sum")

    step = jaccum.train_step(
        loss, jaccum.accumulate(optax.sgd(1.0), 1, reduction="sum")
    )
    w = jnp.zeros(())
    assert step(w, step.init(w), jnp.array([1.0, 2.0]))[0] == -3


@pytest.mark.parametrize("windowed", [False, True])
def test_a_call_runs_none_of_our_functions_for_each_leaf(windowed):
    def count_calls(num_leaves):
        tx = jaccum.accumulate(INNER, 2) if windowed else INNER
        step = jaccum.train_step(lambda p, x: mean_loss(sum(p), x), tx, donate=True)
        rows, events = jnp.ones(2), []
        carry = train(step, [jnp.ones(()) for _ in range(num_leaves)], [rows] * 2)
        sys.setprofile(lambda frame, event, _: events.append((event, frame.f_globals)))
        try:
            step(*carry, rows)
        finally:
            sys.setprofile(None)
        return sum(
            e == "call" and x["__name__"].startswith("jaccum") for e, x in events
        )

    assert count_calls(12) == count_calls(2) > 0
