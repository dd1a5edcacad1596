"""Every optimizer and wrapper of optax under `train_step`, against the whole batch."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import jaccum
from benchmarks import hlo
from benchmarks.compiles import compilations
from tests import support
from tests.support import assert_close

RNG = np.random.default_rng(0)
PARAMS = {"w": jnp.float32(RNG.normal(size=(3, 2))), "b": jnp.array([0.5, -1.0])}
ROWS = RNG.normal(size=(3, 6, 3)).astype("float32")
MASK = np.float32([1, 0, 3, 1, 1, 0])
ONE, SGD, MOMENTUM = jnp.ones(()), optax.sgd(1.0), optax.sgd(0.1, momentum=0.5)
ONLY_W = {"w": True, "b": False}


def errors(params, x):
    return jnp.sum((jnp.tanh(x @ params["w"]) + params["b"][None] - x[:, :2]) ** 2, 1)


def loss(params, batch):
    return jaccum.reduce_loss(errors(params, batch[0]), batch[1])


def sam(**options):
    ascent = optax.chain(contrib.normalize(), optax.sgd(0.1))
    return contrib.sam(MOMENTUM, ascent, **options)


def backtracking():
    search = optax.scale_by_backtracking_linesearch(9, store_grad=True)
    return optax.chain(optax.sgd(9.0), search)


# A value for each argument that a transformation requires or that makes it do more.
ARGUMENTS = {
    **dict.fromkeys(["learning_rate", "step_size", "weight_decay", "clipping"], 0.1),
    **dict.fromkeys(["max_delta", "max_norm", "threshold", "decay", "eta"], 0.5),
    **dict.fromkeys(["inner", "tx", "fast_optimizer", "base_optimizer"], MOMENTUM),
    **dict.fromkeys(["optimizer", "adv_optimizer"], MOMENTUM),
    **dict.fromkeys(
        ["k", "sync_period", "update_interval", "max_consecutive_errors"], 2
    ),
    **dict.fromkeys(["mask", "freeze_mask"], ONLY_W),
    "gamma": 0.5,
    "key": 0,
    "rank": 1,
    "slow_step_size": 0.5,
    "should_transform_fn": lambda step: step != 1,
    "transforms": {True: MOMENTUM, False: optax.polyak_sgd()},
    "param_labels": ONLY_W,
    "measure_name": "norm",
    "measure": optax.tree.norm,
}
BY_HAND = {
    "chain": lambda: optax.chain(
        optax.clip(0.5), MOMENTUM, contrib.reduce_on_plateau()
    ),
    "named_chain": lambda: optax.named_chain(("a", optax.clip(0.5)), ("b", MOMENTUM)),
    "inject_hyperparams": lambda: optax.inject_hyperparams(
        optax.polyak_sgd, "variant"
    )(),
    "inject_stateful_hyperparams": lambda: optax.inject_hyperparams(optax.adam)(0.1),
    "stateless": lambda: optax.stateless(lambda g, _: optax.tree.scale(-0.1, g)),
    "stateless_with_tree_map": lambda: optax.stateless_with_tree_map(
        lambda g, _: -g / 9
    ),
    "monitor": lambda: optax.monitor({"norm": optax.tree.norm}),
    "measure_with_ema": lambda: optax.measure_with_ema(
        lambda g: optax.tree.scale(-0.1, g), 0.5
    ),
    "MultiSteps": lambda: optax.MultiSteps(MOMENTUM, 2),
    "radam": lambda: optax.radam(0.1),
    "dog": contrib.dog,
    "dowg": contrib.dowg,
    "backtracking": backtracking,
    "opaque_sam": lambda: sam(opaque_mode=True, sync_period=3),
    "chained_sam": lambda: optax.chain(optax.clip(0.5), sam()),
    "hidden_sam": lambda: optax.chain(
        optax.GradientTransformation(*sam()), optax.scale_by_polyak()
    ),
    "masked_sam": lambda: optax.masked(sam(opaque_mode=True), ONLY_W),
    "masked_sophia": lambda: optax.masked(build(contrib.sophia), ONLY_W),
    "masked_lbfgs": lambda: optax.masked(
        optax.lbfgs(), ONLY_W, mask_compatible_extra_args=True
    ),
}
# The oracle's keywords. The others take `value`, or ignore it.
KEYWORDS = {
    **dict.fromkeys(["lbfgs", "backtracking"], ("value", "grad", "value_fn")),
    **dict.fromkeys(["sophia", "masked_sophia"], ("obj_fn",)),
    **dict.fromkeys(["opaque_sam", "masked_sam"], ("grad_fn",)),
    **dict.fromkeys(["sam", "chained_sam"], ()),
    "masked_lbfgs": ("value", "grad", "value_fn"),
}


def build(make):
    names = inspect.signature(make).parameters
    return make(**{name: ARGUMENTS[name] for name in names if name in ARGUMENTS})


def transformations():
    """Each public one, but for the `scale_by_` parts of which the others are chains."""
    found = {
        name: functools.partial(build, make)
        for module in (optax, contrib)
        for name, make in inspect.getmembers(module, inspect.isfunction)
        if "Transformation" in str(inspect.signature(make).return_annotation)
        if not name.startswith(("_", "scale_by_"))
    }
    for name in ("dpsgd", "differentially_private_aggregate", "optimistic_adam"):
        del found[name]  # The first two warn, as tested below. The last is deprecated.
    return found | BY_HAND


TRANSFORMATIONS = transformations()
# One for each thing that an optimizer can ask of the step.
KINDS = ["adamw", "polyak_sgd", "lookahead", "monitor", "MultiSteps", "sam"]
KINDS += [
    "inject_hyperparams",
    "hidden_sam",
    "masked_sam",
    "masked_sophia",
    "backtracking",
]


def whole_batch(tx, names):
    @jax.jit
    def step(params, state, x):
        trained = getattr(params, "fast", params)

        def value_fn(part):
            given = {k: x for k, x in part.items() if isinstance(x, jax.Array)}
            return errors(trained | given, x) @ MASK / MASK.sum()

        value, grad = jax.value_and_grad(value_fn)(trained)
        known = {"value": value, "grad": grad, "value_fn": value_fn, "obj_fn": value_fn}
        known["grad_fn"] = lambda params, _: jax.grad(value_fn)(params)
        keywords = {name: known[name] for name in names}
        update = optax.with_extra_args_support(tx).update
        updates, state = update(grad, state, params, **keywords)
        return optax.apply_updates(params, updates), state

    return step


@pytest.mark.grid(name=KINDS)
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_each_is_the_whole_batchs_alone_and_in_a_window(name):
    tx, names = TRANSFORMATIONS[name](), KEYWORDS.get(name, ("value",))
    start = optax.LookaheadParams.init_synced(PARAMS) if name == "lookahead" else PARAMS
    oracle = whole_batch(tx, names)
    step = jaccum.train_step(loss, tx, microbatch_size=2)
    expected = actual = start, step.init(start)
    for x in ROWS:
        expected, actual = oracle(*expected, x), step(*actual, (x, MASK))[:2]
    assert_close(actual[0], expected[0], 2e-4)
    assert np.isfinite(optax.tree.norm(actual[0]))

    step = jaccum.train_step(loss, jaccum.accumulate(tx, 2))
    actual = start, step.init(start)
    if name == "monitor" or any(name.endswith("_fn") for name in names):
        remedy = "snapshot" if name == "monitor" else "window out.*microbatch_size"
        with pytest.raises(ValueError, match=remedy):
            step(*actual, (ROWS[0], MASK))
        return
    for x, mask in zip(
        ROWS.reshape(6, 3, 3), np.tile(MASK, 3).reshape(6, 3), strict=True
    ):
        actual = step(*actual, (x, mask))[:2]
    assert_close(actual[0], expected[0], 2e-4)


def run(tx, **keywords):
    step = jaccum.train_step(loss, tx, microbatch_size=2)
    return step(PARAMS, step.init(PARAMS), (ROWS[0], MASK), **keywords)


def test_sophia_gets_the_whole_batchs_curvature_in_one_microbatchs_memory():
    def fun(w, x):
        return jnp.mean(jnp.cos(jnp.outer(x, w)))

    tx = contrib.sophia(1.0, b2=0.0)
    step = jaccum.train_step(fun, tx, microbatch_size=8)
    w, x = jnp.linspace(0, 1, 256), jnp.linspace(-1, 2, 1024)
    compiled = step.lower(w, step.init(w), x).compile()
    curvature = optax.tree.get(compiled(w, step.init(w), x)[1], "nu")
    assert_close(curvature, -np.mean(x[:, None] ** 2 * np.cos(np.outer(x, w)), 0) / 256)
    assert hlo.temporaries(compiled) < 4 * w.size * x.size / 4


def normalized(w, batch):
    y = jnp.sin(batch[0] @ w)
    return jnp.mean(y / y.std() * batch[0][:, :2])


def learned_weights(w, batch):
    y = jnp.sin(batch[0] @ w)
    return jaccum.reduce_loss(y**2, jnp.exp(y)) + jaccum.reduce_loss(y, batch[1])


def by_token(w, batch):
    return jaccum.reduce_loss(jnp.sin(batch[0][:, :, None] * w[0]) ** 3, batch[0] > 0)


@pytest.mark.parametrize(
    ("fun", "options"),
    [
        (normalized, {"reduction": "auto"}),
        (learned_weights, {}),
        (learned_weights, {"optimize": False}),
        (by_token, {"trim": jaccum.Trim(lambda batch: batch[0] > 0, halvings=1)}),
    ],
)
def test_the_curvature_is_the_whole_batchs_however_the_loss_is_split(fun, options):
    tx, w, batch = contrib.sophia(1.0, b2=0.0), PARAMS["w"], (ROWS[0], MASK)

    def obj_fn(w):
        return getattr(value := fun(w, batch), "value", value)

    expected = jax.jit(lambda: tx.update(w, tx.init(w), w, obj_fn=obj_fn)[1])()
    step = jaccum.train_step(
        fun, tx, microbatch_size=2, **{"reduction": "mean"} | options
    )
    state = step(w, step.init(w), batch)[1]
    assert_close(*(optax.tree.get(x, "nu") for x in (state, expected)), 1e-4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: optax.chain(sam(), contrib.reduce_on_plateau()), "cannot all.*`sam`"),
        (
            lambda: optax.chain(contrib.sophia(0.1), backtracking()),
            "cannot all.*search",
        ),
        (lambda: contrib.sam(optax.polyak_sgd(), SGD), "cannot all.*inwards"),
        (lambda: contrib.split_real_and_imaginary(contrib.sophia(0.1)), "inwards"),
        (lambda: optax.masked(optax.lbfgs(), ONLY_W), "mask_compatible_extra_args"),
        (lambda: optax.flatten(contrib.sophia(0.1)), "optax.flatten"),
        (lambda: jaccum.accumulate(contrib.sam(contrib.momo(), SGD), 2), "cannot all"),
    ],
)
def test_what_cannot_be_served_says_why(make, message):
    with pytest.raises(ValueError, match=message):
        run(make())


def test_a_window_that_is_hidden_from_its_weights_is_refused():
    with pytest.raises(ValueError, match="outermost"):
        run(contrib.split_real_and_imaginary(jaccum.accumulate(SGD, 2)))


def mean_loss(w, x):
    return jnp.mean(w * x)


@pytest.mark.parametrize("every", [None, 1])
def test_tx_kwargs_replace_the_value_and_compile_nothing(every):
    tx = optax.chain(SGD, contrib.reduce_on_plateau(factor=0.5, patience=1))
    step = jaccum.train_step(mean_loss, jaccum.accumulate(tx, every) if every else tx)
    x = jnp.ones(2)  # The training loss falls on every step.
    carry = step(ONE, step.init(ONE), x, tx_kwargs={"value": 5.0})[:2]
    carry = step(*carry, x, tx_kwargs={"value": 4.0})[:2]
    with compilations() as seen:
        w, state, value = step(*carry, x, tx_kwargs={"value": 4.5})
    assert (w, value, optax.tree.get(state, "scale"), seen) == (-1.5, -1, 0.5, [])


@pytest.mark.parametrize("every", [None, 2])
def test_tx_kwargs_add_keywords_and_a_window_takes_the_closing_calls(every):
    def update(grads, state, params=None, *, rate, mode):
        return {"down": -rate}[mode] * grads, state

    tx = optax.GradientTransformationExtraArgs(lambda _: (), update)
    step = jaccum.train_step(mean_loss, jaccum.accumulate(tx, every) if every else tx)
    w, state = 0 * ONE, step.init(ONE)
    for rate in (1.0, 10.0):
        keywords = {"rate": rate, "mode": "down"}
        w, state, _ = step(w, state, jnp.full(2, 3.0), tx_kwargs=keywords)
    assert w == (-30 if every else -33)


@pytest.mark.parametrize("replicas", [None, 2])
def test_tx_kwargs_reach_the_windows_own_keywords(replicas):
    tx = jaccum.accumulate(SGD, 9, axis_name=replicas and "data")
    step = jaccum.train_step(lambda w, x: jaccum.reduce_loss(w * x, x), tx)
    calls = [([1, 3], 1, 0, 2.0), ([9, 9], 5, -1, 9.0), ([6, 6], 3, 0, 6.0)]
    with jax.set_mesh(replicas and support.make_mesh(data=replicas)):
        w = jnp.zeros(())
        state = step.init(w)
        for x, weight, local_step, value in calls:
            keywords = {"weight": weight, "local_step": local_step, "value": value}
            keywords["flush"] = weight == 3
            w, state, _ = step(w, state, np.float32(x), tx_kwargs=keywords)
    assert_close((w, state.value), (-(2.5 + 3 * 6) / 4, (2 + 3 * 6) / 4))
    assert state.dropped == (replicas or 1)


def test_a_summed_window_counts_the_callers_value_once_over_its_replicas():
    tx = jaccum.accumulate(SGD, 1, reduction="sum", axis_name="data")
    step = jaccum.train_step(lambda w, x: jnp.sum(w * x), tx, reduction="sum")
    with jax.set_mesh(support.make_mesh(data=2)):
        w, x = jnp.zeros(()), np.float32([1, 3])
        w, state, _ = step(w, step.init(w), x, tx_kwargs={"value": 7.0})
    assert (w, state.value) == (-4, 7)


def test_a_window_runs_a_line_search_on_the_callers_function():
    def value_fn(w):
        return (w - 3) ** 2

    step = jaccum.train_step(
        lambda w, x: jnp.mean((w - x) ** 2), jaccum.accumulate(backtracking(), 1)
    )
    w, _, _ = step(
        ONE, step.init(ONE), jnp.full(2, 3.0), tx_kwargs={"value_fn": value_fn}
    )
    tx = backtracking()
    update, _ = tx.update(
        -4 * ONE, tx.init(ONE), ONE, value=4.0, grad=-4.0, value_fn=value_fn
    )
    assert_close(w, 1 + update)


def test_a_condition_gets_its_own_keywords_and_no_value():
    tx = optax.conditionally_mask(
        optax.sgd(1.0), lambda _, loss: loss < 9, forward_extra_args=True
    )
    step = jaccum.train_step(mean_loss, tx)
    args = ONE, step.init(ONE), jnp.ones(2)
    assert [step(*args, tx_kwargs={"loss": x})[0] for x in (1.0, 10.0)] == [0, 1]


def test_an_update_that_wraps_a_plain_one_gets_the_value():
    @functools.wraps(optax.scale(1.0).update)
    def update(grads, state, params=None, **extra):
        return -extra["value"] * grads, state

    tx = optax.GradientTransformationExtraArgs(lambda _: (), update)
    step = jaccum.train_step(mean_loss, tx)
    assert step(ONE, step.init(ONE), jnp.full(2, 3.0))[0] == 1 - 3 * 3


def test_bad_tx_kwargs_are_named():
    with pytest.raises(TypeError, match=r"`tx_kwargs`.*dict"):
        run(SGD, tx_kwargs=1.0)
    with pytest.raises(ValueError, match="`weight` is -1"):
        run(jaccum.accumulate(SGD, 2), tx_kwargs={"weight": -1})
