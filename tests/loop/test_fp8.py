"""`keep_max` on Flax's FP8 layers, whose scaling state comes back as a gradient."""

import functools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT as SCALES
from flax.training.train_state import TrainState

import jaccum
from tests import declared, support

KEEP_MAX = {"params": False, SCALES: True}
SGD = optax.sgd(0.05)
OVERWRITE = optax.stateless(optax.tree.sub)
TX = optax.partition(
    {"params": SGD, SCALES: OVERWRITE}, {"params": "params", SCALES: SCALES}
)


class Model(nn.Module):
    # This layer rounds to FP8 and multiplies in float32, so any split can be exact.
    layer: type = nn.NANOOFp8DotGeneralOp

    @nn.compact
    def __call__(self, x):
        dot = functools.partial(self.layer, amax_history_length=4)
        x = nn.tanh(nn.Dense(8, dot_general_cls=dot)(x))
        return nn.Dense(2, dot_general_cls=dot)(x)


def errors(variables, batch):
    return jnp.sum((Model().apply(variables, batch["x"]) - batch["y"]) ** 2, axis=1)


def loss(variables, batch):
    return jaccum.reduce_loss(errors(variables, batch), batch["mask"])


@jax.jit
@jax.grad
def plain_grad(variables, batch):
    return errors(variables, batch) @ batch["mask"] / batch["mask"].sum()


def make_batch(seed):
    """The weights rise along the batch, so that every microbatch has its own share."""
    return support.make_batch(16, seed) | {"mask": np.arange(1, 17, dtype="float32")}


@functools.cache
def big_batches():
    """Flax's own variables before each of three steps, and after the last."""
    variables = jax.jit(Model().init)(jax.random.key(0), make_batch(0)["x"])
    states = [TrainState.create(apply_fn=None, params=variables, tx=SGD)]
    for seed in range(3):
        grads = plain_grad(states[-1].params, make_batch(seed))
        states.append(jax.jit(TrainState.apply_gradients)(states[-1], grads=grads))
    return jax.device_get([state.params for state in states])


def assert_close(actual, expected):
    """Scales are as small as 1e-6, so they are compared relatively."""
    support.assert_close(actual["params"], expected["params"])
    scales = jax.device_get((actual[SCALES], expected[SCALES]))
    chex.assert_trees_all_close(*scales, rtol=1e-5, atol=0)


def histories(variables, kind=""):
    found = jax.tree.leaves_with_path(variables[SCALES])
    return np.stack([x for k, x in found if f"{kind}_amax_history" in k[-1].key])


@pytest.mark.grid(replicas=["mesh"])
@pytest.mark.parametrize("replicas", ["none", "mesh", "checked"])
def test_gradients_and_scaling_state_are_the_big_batchs(replicas):
    grad_fn = declared.value_and_grad(
        loss,
        microbatch_size=3,
        keep_max=KEEP_MAX,
        axis_name=None if replicas == "none" else "data",
    )
    mapped = support.MAPS[replicas](grad_fn) if replicas in support.MAPS else None
    for seed, variables in enumerate(big_batches()[:3]):
        batch = make_batch(seed)
        if mapped:
            copies = jaccum.split_replicas(variables, 4)
            grads = support.replica(mapped(copies, support.by_replica(batch))[1], 3)
        else:
            with jax.set_mesh(support.make_mesh(data=1 if replicas == "none" else 4)):
                _, grads = grad_fn(variables, batch)

        assert_close(grads, plain_grad(variables, batch))


@pytest.mark.parametrize("layer", [nn.NANOOFp8DotGeneralOp, nn.Fp8DirectDotGeneralOp])
def test_a_plain_masked_mean_needs_no_reduction(layer):
    def fun(variables, batch):
        out = Model(layer).apply(variables, batch["x"])
        return jnp.sum((out - batch["y"]) ** 2, 1) @ batch["mask"] / batch["mask"].sum()

    batch = make_batch(0)
    variables = jax.jit(Model(layer).init)(jax.random.key(0), batch["x"])
    grad_fn = jaccum.value_and_grad(fun, microbatch_size=4, keep_max=KEEP_MAX)
    found, expected = grad_fn(variables, batch)[1], jax.grad(fun)(variables, batch)
    np.testing.assert_allclose(histories(found), histories(expected), rtol=0.1)
    if layer is nn.NANOOFp8DotGeneralOp:
        assert_close(found, expected)


def test_the_layer_that_multiplies_in_fp8_has_the_big_batchs_records():
    def fun(variables, batch):
        out = Model(nn.Fp8DirectDotGeneralOp).apply(variables, batch["x"])
        return jnp.mean((out - batch["y"]) ** 2)

    variables = jax.jit(Model(nn.Fp8DirectDotGeneralOp).init)(
        jax.random.key(0), make_batch(0)["x"]
    )
    grad_fn = declared.value_and_grad(fun, microbatch_size=4, keep_max=KEEP_MAX)
    actual = histories(grad_fn(variables, make_batch(0))[1])

    # On JAX 0.10 the CPU's FP8 product changes a little with the number of rows.
    expected = histories(jax.jit(jax.grad(fun))(variables, make_batch(0)))
    np.testing.assert_allclose(actual, expected, rtol=0.1)


@pytest.mark.grid(axis_name=[None])
@pytest.mark.parametrize("axis_name", [None, "data"])
def test_train_step_trains_as_flaxs_train_state_does(axis_name):
    step = declared.train_step(
        loss, TX, microbatch_size=3, keep_max=KEEP_MAX, axis_name=axis_name
    )
    variables, *_, expected = big_batches()
    with jax.set_mesh(support.make_mesh(data=2 if axis_name else 1)):
        state = step.init(variables)
        for seed in range(3):
            variables, state, _ = step(variables, state, make_batch(seed))

    support.assert_close(variables, expected)


@pytest.mark.grid(front=["train_step"])
@pytest.mark.parametrize("front", ["update", "train_step"])
def test_a_window_keeps_the_largest_of_its_calls(front):
    tx = jaccum.accumulate(TX, 2, keep_max=KEEP_MAX)
    start, batch = big_batches()[0], make_batch(0)
    parts = [support.replica(support.by_replica(batch, 2), i) for i in range(2)]

    @jax.jit
    def update(variables, state, part):
        grads, weight = plain_grad(variables, part), part["mask"].sum()
        updates, state = tx.update(grads, state, variables, weight=weight)
        return optax.apply_updates(variables, updates), state, None

    step = (
        update
        if front == "update"
        else declared.train_step(loss, tx, microbatch_size=3)
    )
    variables, state = start, tx.init(start)
    for part in parts:
        variables, state, _ = step(variables, state, part)

    grads = [plain_grad(start, part) for part in parts]
    support.assert_close(histories(variables), np.maximum(*map(histories, grads)))
    for kind in ("input", "kernel"):  # The third kind depends on a call's own weight.
        support.assert_close(
            *(histories(x, kind) for x in (variables, big_batches()[1]))
        )
    mean = optax.incremental_update(
        *grads, parts[0]["mask"].sum() / batch["mask"].sum()
    )
    moved = optax.tree.add_scale(start["params"], -0.05, mean["params"])
    support.assert_close(variables["params"], moved)
