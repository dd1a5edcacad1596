"""`optimize=False` against a loop written by hand, and the faster forms against it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaccum
from benchmarks import hlo
from tests import declared, support
from tests.jaxpr.test_in_place import D, dense, generated, make_params, scanned
from tests.loop.test_custom_rules import LOSSES, W, X
from tests.support import assert_close

ONE = jnp.ones(())


@pytest.mark.grid
@pytest.mark.parametrize(
    "name", ["injects", "injects for each row", "clips with an epsilon"]
)
@pytest.mark.parametrize("front", ["value_and_grad", "microbatch"])
def test_the_plain_loop_is_the_one_written_by_hand(name, front):
    loss, options = LOSSES[name], {"microbatch_size": 3, "optimize": False}
    parts = [X[i : i + 3] for i in range(0, 8, 3)]
    expected = sum(len(x) / 8 * jax.grad(loss)(W, x) for x in parts)
    if front == "microbatch":
        found = jax.grad(declared.microbatch(loss, **options))(W, X)
    else:
        found = declared.value_and_grad(loss, **options)(W, X)[1]
    assert_close(found, expected)


@pytest.mark.grid(seed=[3, 4, 8])
@pytest.mark.parametrize("seed", range(12))
def test_each_faster_form_equals_the_plain_loop(seed, monkeypatch):
    """The seeds go through every guard, every back end's branches, and a window."""
    support.pretend(monkeypatch, ["cpu", "cuda", "tpu"][seed % 3])
    errors, params = generated(100 + seed), make_params(seed)
    x = np.random.default_rng(seed).normal(size=(6 + seed % 2, D)).astype("float32")
    x[2], mask = np.nan, np.float32([1, 3, 0, 0, 2, 0, 1])[: len(x)]
    reduction = "sum" if seed in (4, 9) else "mean"

    def loss(params, batch):
        each = errors(params, batch[0])
        first = jaccum.reduce_loss(each, batch[1], reduction=reduction)
        return first + jaccum.reduce_loss(each**2, batch[1] > 1) if seed == 6 else first

    def run(optimize):
        tx = optax.sgd(1.0)
        tx = jaccum.accumulate(tx, 1, reduction=reduction) if seed > 7 else tx
        step = declared.train_step(
            loss, tx, microbatch_size=2, skip_empty=seed % 5 == 3, optimize=optimize
        )
        return step(params, step.init(params), (x, mask))[::2]

    found = run(True)
    assert_close(found, run(False), 1e-4)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(found))


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.parametrize("optimize", [True, False])
def test_a_batch_of_masked_nans_gives_zero(monkeypatch, platform, optimize):
    support.pretend(monkeypatch, platform)
    grad_fn = declared.value_and_grad(
        lambda w, x: jaccum.reduce_loss(w * x, x > 0),
        microbatch_size=2,
        optimize=optimize,
    )
    assert grad_fn(ONE, jnp.full(4, np.nan))[1] == 0


def test_the_plain_loop_is_exact_for_weights_that_are_learned():
    def loss(w, x):
        return jaccum.reduce_loss(w[0] * x, jnp.exp(w[1] * x))

    args = jnp.array([1.0, 0.3]), jnp.arange(5.0)
    found = declared.value_and_grad(loss, microbatch_size=2, optimize=False)(*args)[1]
    assert_close(found, jax.grad(lambda *args: loss(*args).value)(*args))


def test_only_the_plain_loop_holds_a_second_gradient():
    params = {"stack": jax.ShapeDtypeStruct((16, 128, 128), "float32")}

    def temporaries(optimize):
        grad_fn = declared.value_and_grad(
            lambda p, x: scanned(dense)(x, p).mean(),
            microbatch_size=2,
            optimize=optimize,
        )
        compiled = jax.jit(grad_fn).lower(params, jnp.ones((8, 128))).compile()
        return hlo.temporaries(compiled) / hlo.nbytes(params)

    assert temporaries(True) < 0.4 < 1 <= temporaries(False)


ROWS, EMPTY_FIRST = jnp.arange(1.0, 7), jnp.array([0.0, 0, 1, 2, 1, 0])


def test_an_empty_microbatch_moves_the_state_by_its_own_rows():
    def loss(w, batch, total):
        return jaccum.reduce_loss(w * batch[0], batch[1]), total + batch[0].sum()

    grad_fn = declared.value_and_grad(loss, microbatch_size=2, state_argnum=2)
    assert grad_fn(ONE, (ROWS, EMPTY_FIRST), 0.0)[0][1] == 21


@pytest.mark.parametrize(
    ("aux", "rule", "expected"),
    [(jnp.sum, "sum", 21), (jnp.min, "min", 1), (jaccum.reduce_loss, None, 3.5)],
)
def test_an_empty_microbatch_gives_its_own_aux(aux, rule, expected):
    grad_fn = declared.value_and_grad(
        lambda w, b: (jaccum.reduce_loss(w * b[0], b[1]), aux(b[0])),
        microbatch_size=2,
        has_aux=True,
        aux_reduction=rule,
    )
    assert float(grad_fn(ONE, (ROWS, EMPTY_FIRST))[0][1]) == expected


def test_an_empty_microbatch_has_its_own_side_effects():
    seen = []

    def loss(w, batch):
        jax.debug.callback(lambda x: seen.append(float(x)), batch[0].sum())
        return jaccum.reduce_loss(w * batch[0], batch[1])

    declared.value_and_grad(loss, microbatch_size=2)(ONE, (ROWS, EMPTY_FIRST))
    jax.effects_barrier()
    assert sorted(seen) == [3, 7, 11]


@pytest.mark.parametrize("optimize", [True, False])
def test_a_window_is_not_divided_by_a_weight_that_comes_from_a_callback(optimize):
    masks = iter(np.float32([[1, 0], [1, 2], [3, 3], [0, 1]]))

    def loss(w, x):
        mask = jax.experimental.io_callback(lambda: next(masks), x, ordered=True)
        return jaccum.reduce_loss(w * x, mask)

    tx = jaccum.accumulate(optax.sgd(1.0), 2)
    step = declared.train_step(loss, tx, microbatch_size=2, optimize=optimize)
    w, state = ONE, tx.init(ONE)
    for x in jnp.arange(8.0).reshape(2, 4):
        w, state, _ = step(w, state, x)
    assert_close(1 - w, np.average(range(8), weights=[1, 0, 1, 2, 3, 3, 0, 1]))
