"""`accumulate`'s masks, dtypes and other options."""

import pickle

import chex
import equinox as eqx
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import jaccum
from tests import support
from tests.support import assert_close, assert_same

ONE = jnp.ones(())
SGD = optax.sgd(1.0)
PARAMS = {"base": jnp.ones(2), "scale": jnp.ones(2), "w": jnp.ones(2)}
MASKS = {
    "frozen": {"base": True, "scale": False, "w": False},
    "keep_max": lambda params: {name: name == "scale" for name in params},
}


def full(value):
    return jax.tree.map(lambda x: jnp.full_like(x, value), PARAMS)


def firsts(tree):
    return {name: float(np.ravel(x)[0]) for name, x in tree.items()}


def calls_to_close(tx):
    state = tx.init(ONE)
    for calls in range(1, 10):
        _, state = tx.update(ONE, state)
        if state.updated:
            return calls


@pytest.mark.parametrize("grad", [jnp.full(2, np.nan), None])
def test_a_frozen_leaf_has_no_sum_is_never_checked_and_never_moves(grad):
    inner = optax.chain(
        optax.clip_by_global_norm(1.0), optax.adamw(0.1, weight_decay=1)
    )
    tx = jaccum.accumulate(
        inner, 2, frozen=MASKS["frozen"], should_skip=optax.skip_not_finite
    )
    state = tx.init(PARAMS)
    for value in (1, 5):
        updates, state = tx.update(full(value) | {"base": grad}, state, PARAMS)

    zeros = {"base": jnp.zeros(2)}
    expected, inner_state = inner.update(full(3) | zeros, inner.init(PARAMS), PARAMS)
    assert state.accumulator.sum["base"] is None
    assert_same(updates["base"], zeros["base"])
    assert_close((updates, state.inner_state), (expected | zeros, inner_state))


def test_a_maximum_is_unweighted_and_starts_again_with_each_window():
    tx = jaccum.accumulate(SGD, 3, **MASKS)
    state, seen = tx.init(PARAMS), []
    for value, weight in [(8, 1), (2, 2), (99, 0), (-6, 1), (-3, 2), (-9, 0)]:
        updates, state = tx.update(full(value), state, weight=weight)
        seen.append(firsts(updates))
    assert seen[2] == {"base": 0, "scale": -8, "w": -4}
    assert seen[5] == {"base": 0, "scale": 3, "w": 4}
    assert optax.tree.get(state, "value") is None


@pytest.mark.parametrize("mapping", ["pmap", "checked"])
def test_masks_hold_over_replicas_and_through_a_merge(mapping):
    tx = jaccum.accumulate(SGD, 2, axis_name="data", **MASKS)
    step = support.MAPS[mapping](tx.update)
    grads = dict.fromkeys(PARAMS, -np.arange(4.0, 0, -1, "float32")[:, None] * [1, 1])
    _, state = step(grads, jaccum.split_replicas(tx.init(PARAMS), 4))
    state = jaccum.split_replicas(jaccum.merge_replicas(state), 4)
    updates, _ = step(optax.tree.scale(3, grads), state)
    assert firsts(updates) == {"base": 0, "scale": 1, "w": 5}


def test_masked_states_round_trip(tmp_path):
    tx = jaccum.accumulate(SGD, 2, **MASKS)
    fresh = tx.init(PARAMS)
    _, state = tx.update(full(8), fresh)
    eqx.tree_serialise_leaves(tmp_path / "state.eqx", state)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "orbax", state)
        checkpointer.wait_until_finished()
        from_orbax = checkpointer.restore(tmp_path / "orbax", fresh)
    for restored in (
        from_orbax,
        eqx.tree_deserialise_leaves(tmp_path / "state.eqx", fresh),
        flax.serialization.from_bytes(fresh, flax.serialization.to_bytes(state)),
        pickle.loads(pickle.dumps(state)),
    ):
        updates, _ = tx.update(full(2), restored)
        assert firsts(updates) == {"base": 0, "scale": -8, "w": -5}


def test_masks_work_in_an_nnx_optimizer():
    def named(name):
        return lambda tree: jax.tree.map_with_path(lambda p, _: p[0].key == name, tree)

    model = nnx.Dict({name: nnx.Param(x) for name, x in PARAMS.items()})
    tx = jaccum.accumulate(SGD, 2, frozen=named("base"), keep_max=named("scale"))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    state = tx.init(nnx.state(model))  # Without the optimizer, leaves stay wrapped.
    for value in (8.0, 2.0):
        grads = optax.tree.full_like(nnx.state(model), value)
        updates, state = tx.update(grads, state)
        assert_same(
            jax.tree.leaves(optimizer.update(model, grads)), jax.tree.leaves(updates)
        )
        merged = jaccum.merge_replicas(jaccum.split_replicas(optimizer.opt_state, 2))
        assert_same(jax.tree.leaves(merged), jax.tree.leaves(optimizer.opt_state))
    assert firsts(nnx.to_pure_dict(nnx.state(model))) == {
        "base": 1,
        "scale": -7,
        "w": -4,
    }


def test_a_state_made_with_other_masks_works_or_says_what_to_do():
    plain, masked = jaccum.accumulate(SGD, 2), jaccum.accumulate(SGD, 2, **MASKS)
    _, state = plain.update(full(8), plain.init(PARAMS))
    frozen = jaccum.accumulate(SGD, 2, frozen=MASKS["frozen"])
    assert firsts(frozen.update(full(2), state)[0]) == {"base": 0, "scale": -5, "w": -5}
    with pytest.raises(ValueError, match=r"grads\['scale'\].*keep_max.*tx.init"):
        masked.update(full(2), state)
    with pytest.raises(ValueError, match=r"grads\['base'\].*frozen"):
        plain.update(full(2), masked.init(PARAMS))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"frozen": {"nope": True}}, ValueError, "`frozen` does not match"),
        ({"keep_max": "yes"}, TypeError, "keep_max.*booleans"),
        ({"keep_max": True, "max_rows": 2}, ValueError, r"params\['base'\].*max_rows"),
    ],
)
def test_a_wrong_mask_is_named(options, error, message):
    with pytest.raises(error, match=message):
        jaccum.accumulate(SGD, 2, **options).init(PARAMS)


def test_each_leaf_is_summed_in_its_own_dtype():
    dtype = {"base": None, "scale": None, "w": jnp.bfloat16}
    tx = jaccum.accumulate(SGD, 2, dtype=dtype, reduction="sum")
    _, state = tx.update(full(256), tx.init(PARAMS))  # bfloat16 has no 257.
    updates, _ = tx.update(full(1), state)
    assert firsts(updates) == {"base": -257, "scale": -257, "w": -256}


def test_per_row_divides_by_the_gradients_that_touched_a_row():
    tx = jaccum.accumulate(SGD, 2, max_rows=2, per_row=True)
    state = tx.init(jnp.zeros(3))
    for values, rows in [([2.0, 6.0], [0, 1]), ([4.0, 0.0], [0, 3])]:
        update, state = tx.update(jaccum.IndexedSlices(values, rows, (3,)), state)
    assert update.tolist() == [-3, -6, 0]


def test_should_skip_is_given_the_step_and_the_parameters():
    def should_skip(grads, step, params):
        return grads == 10 * step + params, ()

    tx = jaccum.accumulate(SGD, 2, should_skip=should_skip)
    state, dropped = tx.init(ONE), []
    for grad in (7.0, 1.0, 17.0, 7.0, 17.0):
        _, state = tx.update(grad * ONE, state, 7 * ONE)
        dropped.append(int(state.dropped))
    assert dropped == [1, 1, 1, 1, 2]


@pytest.mark.parametrize("frozen", [None, MASKS["frozen"]])
def test_lookahead_inside_matches_lookahead_on_big_batches(frozen):
    inner = optax.lookahead(optax.adamw(0.1, weight_decay=1), 2, 0.5)
    tx = jaccum.accumulate(inner, 2, frozen=frozen)

    def train(tx, values):
        params = optax.LookaheadParams.init_synced(PARAMS)
        state = tx.init(params)
        for value in values:
            updates, state = tx.update(full(value), state, params)
            params = optax.apply_updates(params, updates)
        return params

    still = {"base": PARAMS["base"]} if frozen else {}
    expected = [part | still for part in train(inner, [2, -1])]
    assert_close(list(train(tx, [1, 3, 2, -4])), expected)


def test_the_state_stays_in_host_memory():
    inner = optax.adam(0.1)
    tx = jaccum.accumulate(inner, 2, keep_max=MASKS["keep_max"])
    mesh = support.make_mesh(data=1)
    host = jax.NamedSharding(mesh, jax.P(), memory_kind="pinned_host")
    state = jax.device_put(tx.init(PARAMS), host)
    spaces = support.memory_spaces(lambda s: tx.update(PARAMS, s)[1], state)
    for value in (1, 5):
        updates, state = tx.update(full(value), state, value=1.0)
    expected = inner.update(full(3) | {"scale": jnp.full(2, 5.0)}, inner.init(PARAMS))
    assert_close((updates, state.inner_state), expected)
    assert spaces == {jax.memory.Space.Host}


@pytest.mark.parametrize(("reduction", "expected"), [("mean", -5), ("sum", -13)])
def test_a_multi_steps_window_converts_for_replicas(reduction, expected):
    old = optax.MultiSteps(SGD, 2, use_grad_mean=reduction == "mean")
    _, state = old.update(9 * ONE, old.init(ONE))
    state = jaccum.from_multi_steps(state, reduction=reduction, num_replicas=4)
    tx = jaccum.accumulate(SGD, 2, reduction=reduction, axis_name="data")
    step = support.MAPS["vmap"](tx.update)
    assert step(jnp.ones(4), jaccum.split_replicas(state, 4))[0][0] == expected


@pytest.mark.parametrize("form", [float, jnp.float32, lambda x: lambda _: x * ONE])
def test_a_float_length_is_rounded_up_unless_it_is_all_but_whole(form):
    assert calls_to_close(jaccum.accumulate(SGD, form(3.000001))) == 3
    assert calls_to_close(jaccum.accumulate(SGD, form(3.001))) == 4


@pytest.mark.parametrize("every", [0.5, np.nan, np.inf])
def test_a_float_length_that_counts_nothing_is_refused(every):
    with pytest.raises(ValueError, match="`every` is"):
        jaccum.accumulate(SGD, every)


@pytest.mark.parametrize(
    ("reduction", "weight", "expected"),
    [("mean", None, np.mean([1, 2, 3, 10])), ("mean", 1, 6), ("sum", None, 16)],
)
def test_a_mean_loss_gives_the_default_weight(reduction, weight, expected):
    tx = jaccum.accumulate(SGD, 2, reduction=reduction)
    state = tx.init(ONE)
    for rows in ([1.0, 2.0, 3.0], [10.0]):
        loss = jaccum.reduce_loss(jnp.array(rows), reduction=reduction)
        update, state = tx.update(loss.value, state, value=loss, weight=weight)
    assert (-update, state.value) == (expected, expected)


@pytest.mark.parametrize("weight", [None, 1])
def test_a_loss_needs_one_weight(weight):
    tx, loss = jaccum.accumulate(SGD, 2), jaccum.Loss(2.0, 4)
    with pytest.raises(ValueError, match=r"2 terms.*one call"):
        tx.update(ONE, tx.init(ONE), value=loss + loss, weight=weight)


@pytest.mark.parametrize(
    "wrap", [lambda tx: jaccum.accumulate(tx, 1), jaccum.lazy], ids=["window", "lazy"]
)
def test_a_state_that_would_be_truncated_to_an_integer_is_refused(wrap):
    inner = optax.GradientTransformation(
        lambda w: {"total": jnp.zeros(w.shape, int)},
        lambda g, state, _: (g, {"total": state["total"] + g}),
    )
    tx, grad = wrap(inner), jaccum.IndexedSlices([0.5], [1], (3,))
    with pytest.raises(ValueError, match=r"inner_state\['total'\].*integer.*0\.0"):
        tx.update(grad, tx.init(jnp.ones(3)))


def test_the_state_of_an_integer_parameter_may_hold_integers():
    params, inner = {"n": jnp.arange(2), "w": ONE}, optax.trace(0.9)
    grads = jax.grad(lambda p: 3 * p["w"], allow_int=True)(params)
    tx = jaccum.accumulate(inner, 1)
    updates, _ = tx.update(grads, tx.init(params), params)
    assert firsts(updates) == {"n": 0, "w": 3}
    with pytest.raises(ValueError, match="pass `params`"):
        tx.update(grads, tx.init(params))


@pytest.mark.parametrize(
    ("wrap", "grads", "expected"),
    [
        (lambda tx: optax.apply_if_finite(tx, 5), [1, np.nan, 1, np.nan], [0, 0, 1, 0]),
        (
            lambda tx: optax.chain(
                optax.apply_if_finite(optax.masked(tx, True), 5), optax.identity()
            ),
            [1, 1, np.inf, 1],
            [0, 1, 0, 0],
        ),
        (lambda tx: optax.MultiSteps(tx, 2), [1] * 5, [0, 0, 0, 1, 0]),
    ],
    ids=["apply_if_finite", "nested", "MultiSteps"],
)
def test_has_updated_is_false_if_a_wrapper_kept_the_old_state(wrap, grads, expected):
    tx = wrap(jaccum.accumulate(SGD, 2))
    state, update = tx.init(ONE), jax.jit(tx.update)
    for grad, moves in zip(grads, expected, strict=True):
        updates, state = update(np.float32(grad), state, ONE)
        assert bool(jaccum.has_updated(state)) == bool(updates) == moves


@pytest.mark.parametrize(
    "option", [{"max_rows": 2}, {"keep_max": True}, {"frozen": True}]
)
def test_tree_map_params_leaves_a_special_sum_whole(option):
    tx = jaccum.accumulate(optax.trace(0.9), 2, **option)
    state = tx.init(PARAMS)
    mapped = optax.tree_map_params(tx, lambda _, x: x, state, full(7))
    chex.assert_trees_all_equal(mapped.accumulator, state.accumulator)
    assert_same(mapped.inner_state.trace, full(7))


def test_a_new_trace_sees_python_state_that_changed():
    rate = [1.0]
    tx = jaccum.accumulate(optax.stateless(lambda g, _: rate[0] * g), 1)
    for rate[0] in (1.0, 5.0):
        assert jax.jit(lambda g: tx.update(g, tx.init(g))[0])(ONE) == rate[0]


def test_debug_nans_is_quiet_on_a_clean_run():
    tx = jaccum.accumulate(SGD, 2, **MASKS)
    state = tx.init(PARAMS)
    with jax.debug_nans(), jax.disable_jit():
        for weight in (0, 0, 1, 1):
            updates, state = tx.update(full(3), state, weight=weight, value=1.0)
    assert firsts(updates) == {"base": 0, "scale": -3, "w": -3}


@pytest.mark.parametrize("on_mesh", [False, True])
def test_defaults_pass_the_transfer_guard_and_host_data_does_not(on_mesh):
    tx = jaccum.accumulate(SGD, 1)
    place = jax.NamedSharding(support.make_mesh(data=4), jax.P()) if on_mesh else None
    grad, state = jax.device_put((ONE, tx.init(ONE)), place)
    tx.update(grad, state)
    with jax.transfer_guard("disallow"):
        update, _ = tx.update(grad, state)
        with pytest.raises(jax.errors.JaxRuntimeError, match="host-to-device"):
            tx.update(np.ones((), "float32"), state)
    assert update == -1


def test_if_can_test_the_flag_of_an_nnx_optimizer():
    model, seen = nnx.Dict(w=nnx.Param(ONE)), []
    optimizer = nnx.Optimizer(model, jaccum.accumulate(SGD, 2), wrt=nnx.Param)
    update = nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.state(model)))
    for _ in range(3):
        update(model, optimizer)
        flag = optimizer.opt_state.updated
        assert bool(flag) == flag[...] == flag.get_value() == jnp.where(flag, 1, 0)
        seen.append(bool(flag))
    assert seen == [False, True, False]
