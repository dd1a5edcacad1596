"""Tiles beside the other options, on meshes, and under JAX's transformations."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaccum
from benchmarks import hlo
from tests import support
from tests.support import assert_close
from tests.tiles import heads
from tests.tiles.heads import VOCABULARY, cross_entropy, masked, most_positions
from tests.tiles.test_losses import BATCH, PARAMS, TILE, tiled, whole
from tests.tiles.test_work import tile_loops


@pytest.mark.grid
@pytest.mark.parametrize("size", [1, 3, None])
@pytest.mark.parametrize(
    "options", [{}, {"reduction": "mean"}, {"skip_empty": True}], ids=str
)
def test_any_microbatch_and_reduction(size, options):
    fun = tiled(heads.declared, microbatch_size=size, tile_size=6, **options)
    assert most_positions(fun, PARAMS, BATCH) == 6
    (value, grads), truth = fun(PARAMS, BATCH), whole(heads.untied)
    assert_close((value.value, grads), truth)


def test_metrics_are_the_whole_batch_s():
    fun = tiled(heads.with_metrics, has_aux=True)
    assert most_positions(fun, PARAMS, BATCH) == TILE
    assert_close(fun(PARAMS, BATCH), whole(heads.with_metrics, has_aux=True))


def test_trim():
    batch = heads.make_batch(8, 16)
    batch["real"] = np.arange(16) < np.array([4, 16, 8, 3, 8, 2, 7, 4])[:, None]
    batch["mask"] = batch["real"] * (np.arange(16, dtype=np.float32) > 0)
    fun = tiled(
        heads.tied, microbatch_size=2, trim=jaccum.Trim(lambda b: b["real"], halvings=1)
    )
    assert len(tile_loops(fun, PARAMS, batch)) >= 2
    assert most_positions(fun, PARAMS, batch) == TILE
    assert_close(fun(PARAMS, batch), jax.value_and_grad(heads.tied)(PARAMS, batch))


def test_a_window():
    tx = jaccum.accumulate(optax.sgd(1.0), every=2)
    step = jaccum.train_step(heads.tied, tx, microbatch_size=2, tile_size=TILE)
    params, state = PARAMS, step.init(PARAMS)
    halves = [jax.tree.map(lambda x, i=i: x[i : i + 4], BATCH) for i in (0, 4)]
    assert most_positions(step, params, state, halves[0]) == TILE
    for half in halves:
        params, state, _ = step(params, state, half)
    assert_close(optax.tree.sub(PARAMS, params), whole(heads.tied)[1])


@pytest.mark.grid(kind=["checked"])
@pytest.mark.parametrize("kind", support.MAPS)
def test_replicas(kind):
    fun = tiled(heads.shifted, microbatch_size=2, axis_name="data")
    mapped = support.MAPS[kind](lambda b: fun(PARAMS, b))
    assert tile_loops(mapped, support.by_replica(BATCH))
    assert_close(
        support.replica(mapped(support.by_replica(BATCH))), whole(heads.shifted)
    )


@pytest.mark.grid
@pytest.mark.parametrize("explicit", [False, True], ids=["Auto", "Explicit"])
@pytest.mark.parametrize("axis_name", [None, "data"])
@pytest.mark.parametrize("constrained", [False, True], ids=["free", "constrained"])
def test_a_vocabulary_that_is_sharded_over_a_model_axis(
    explicit, axis_name, constrained
):
    """The replicas have different numbers of tiles to run, and must not hang."""
    mesh = support.make_mesh(explicit, data=2, model=2)

    def loss(p, b):
        z = jnp.tanh(b["h"] @ p["mix"]) @ p["out"]
        if constrained and jax.sharding.get_abstract_mesh().axis_names:
            place = (
                jax.sharding.reshard if explicit else jax.lax.with_sharding_constraint
            )
            z = place(z, jax.P("data", None, "model"))
        return masked(
            optax.softmax_cross_entropy(z, jax.nn.one_hot(b["y"], VOCABULARY)),
            b["mask"],
        )

    params = {k: PARAMS[k] for k in ("mix", "out")}
    batch = BATCH | {"h": np.asarray(PARAMS["table"])[BATCH["x"]]}
    batch["mask"] = batch["mask"] * (np.arange(8) % 7 < 4)[:, None].astype(np.float32)
    truth = jax.value_and_grad(loss)(params, batch)
    with jax.set_mesh(mesh):
        params = jax.device_put(params, {"mix": jax.P(), "out": jax.P(None, "model")})
        batch = jax.device_put(batch, jax.P("data"))
        fun = tiled(loss, microbatch_size=2 if axis_name else 4, axis_name=axis_name)
        assert tile_loops(fun, params, batch)
        compiled = jax.jit(fun).lower(params, batch).compile()
        assert_close(compiled(params, batch), truth)
    # No device has all of the vocabulary, or another's positions.
    assert not re.search(rf"{VOCABULARY}\]\S* (dot|exponential)\(", compiled.as_text())
    assert not [
        x
        for x in hlo.collectives(compiled)
        if x.kind == "all-gather" and x.in_loop and x.nbytes >= 4 * 14 * heads.WIDTH
    ]


def test_a_layer_that_is_sharded_over_the_rows_own_axis():
    def loss(w, h, y, **sharding):
        return cross_entropy(jnp.dot(h, w, **sharding), y).mean()

    args = PARAMS["out"], PARAMS["table"][BATCH["x"]], BATCH["y"]
    truth = jax.value_and_grad(loss)(*args)
    with jax.set_mesh(support.make_mesh(explicit=True, data=2)):
        fun = tiled(functools.partial(loss, out_sharding=jax.P("data")))
        args = jax.device_put(args, jax.P("data"))
        assert tile_loops(fun, *args)
        assert_close(fun(*args), truth)


def test_a_gradient_of_the_gradient():
    def norm(grad_fn):
        return jax.jit(jax.grad(lambda p: optax.tree.norm(grad_fn(p, BATCH)[1])))(
            PARAMS
        )

    assert_close(norm(tiled(heads.tied)), norm(jax.value_and_grad(heads.tied)))


def test_a_position_that_weighs_0_has_a_derivative_by_its_weight():
    def by_weights(grad_fn):
        def slope(mask):
            value, grads = grad_fn(PARAMS, BATCH | {"mask": mask})
            return value + (grads["out"] * PARAMS["out"]).sum()

        return jax.jit(jax.grad(slope))(BATCH["mask"])

    truth = by_weights(jax.value_and_grad(heads.untied))
    assert np.all(truth[BATCH["mask"] == 0])
    assert_close(by_weights(tiled(heads.untied)), truth)


@pytest.mark.grid
@pytest.mark.parametrize("size", [4, None])
def test_the_derivative_of_microbatch(size):
    def loss(fun):
        def of(p, mask):
            return jnp.sum(fun(p, BATCH | {"mask": mask}) ** 2)

        return jax.value_and_grad(of, (0, 1))

    def scores(p, b):
        return (cross_entropy(heads.logits(p, b), b["y"]) * (1 + b["mask"])).sum(1) / 10

    ours = loss(jaccum.microbatch(scores, microbatch_size=size, tile_size=TILE))
    assert most_positions(ours, PARAMS, BATCH["mask"]) == TILE
    assert_close(
        jax.jit(ours)(PARAMS, BATCH["mask"]),
        jax.jit(loss(scores))(PARAMS, BATCH["mask"]),
    )


def test_bfloat16_tiles_are_summed_in_float32():
    """Summed in bfloat16, 512 equal tiles would stop growing at 256."""

    def loss(p, b):
        return (
            (b.astype("bfloat16") @ p.astype("bfloat16"))
            .astype("float32")
            .max(-1)
            .sum()
        )

    params, batch = jnp.zeros((2, 8)).at[:, 0].set(1), jnp.ones((2, 1024, 2))
    for size in (1, None):
        fun = tiled(loss, microbatch_size=size, tile_size=2)
        assert tile_loops(fun, params, batch)
        assert fun(params, batch)[1][0, 0] == 2048
