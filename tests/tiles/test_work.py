"""What runs: each tile once, in place, and no position that weighs 0."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaccum
from jaccum._jaxpr import jaxprs
from jaccum._tiles import rewrite
from tests.support import assert_close
from tests.tiles import heads
from tests.tiles.heads import VOCABULARY, WIDTH, cross_entropy, most_positions
from tests.tiles.test_losses import BATCH, PARAMS, TILE, tiled


def products_run(fun, *args):
    """How many products of a tile's positions and the layer run, by watching them."""
    count = 0

    def step(eqn, operands):
        nonlocal count
        if jaxprs.name(eqn) == "while":
            test, body = (
                jaxprs.program(eqn.params[f"{x}_jaxpr"]) for x in ("cond", "body")
            )
            a = eqn.params["cond_nconsts"]
            b = a + eqn.params["body_nconsts"]
            carry = operands[b:]
            while run(test, [*operands[:a], *carry])[0]:
                carry = run(body, [*operands[a:b], *carry])
            return carry
        if jaxprs.name(eqn) == "cond":
            index = int(operands[0])
            return run(jaxprs.subprograms(eqn)[index], operands[1:])
        if jaxprs.passes_operands(eqn) and any(
            map(is_product, jaxprs.walk(jaxprs.body(eqn)))
        ):
            return run(jaxprs.body(eqn), operands)
        count += is_product(eqn)
        return jaxprs.bind(eqn, operands)

    def is_product(eqn):
        shapes = [x.aval.shape for x in (*eqn.invars, *eqn.outvars)]
        return jaxprs.name(eqn) == "dot_general" and any(
            VOCABULARY in x for x in shapes
        )

    def run(program, args):
        env = program.environment(args)
        jaxprs.evaluate(program.equations, env, step)
        return [jaxprs.read(env, x) for x in program.outputs]

    run(jaxprs.trace(fun, *args)[0], jax.tree.leaves(args))
    return count


def tiles(count):
    return -(-int(count) // TILE)


ALL, COUNTED = tiles(BATCH["mask"].size), tiles(BATCH["mask"].sum())


def unsplit(loss, **options):
    return tiled(loss, microbatch_size=None, **options)


@pytest.mark.parametrize(
    ("loss", "products"),
    [
        (heads.unmasked, 3 * ALL),
        (heads.untied, 3 * COUNTED),
        (heads.ignored_labels, 3 * COUNTED),
        (heads.mask_over_the_vocabulary, 3 * COUNTED),
        (heads.declared, 3 * COUNTED),
        (heads.last_position, 3 * tiles(heads.ROWS)),
        # The weights are applied outside, so only their cotangents show the zeros.
        (heads.weights_in_a_product, 3 * COUNTED + ALL - COUNTED),
        (heads.preferences, 2 * 4 * COUNTED),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_the_products_that_run(loss, products):
    assert ALL > COUNTED > 1
    assert products_run(unsplit(loss), PARAMS, BATCH) == products


def test_a_metric_of_all_positions_costs_them_a_forward_pass_alone():
    fun = unsplit(heads.with_metrics, has_aux=True)
    assert products_run(fun, PARAMS, BATCH) == 3 * COUNTED + ALL - COUNTED
    assert_close(
        fun(PARAMS, BATCH),
        jax.value_and_grad(heads.with_metrics, has_aux=True)(PARAMS, BATCH),
    )


def test_an_evaluation_skips_them_too():
    fun = jaccum.microbatch(heads.untied, microbatch_size=None, tile_size=TILE)
    assert products_run(fun, PARAMS, BATCH) == COUNTED
    assert_close(fun(PARAMS, BATCH), heads.untied(PARAMS, BATCH))


def tile_loops(fun, *args):
    found = (x for x in heads.equations(fun, *args) if jaxprs.name(x) == "while")
    return [x for x in found if jaxprs.in_scope(x, "jaccum.tiles")]


@pytest.mark.parametrize(
    ("loss", "options"),
    [(heads.tied, {}), (heads.untied, {}), (heads.declared, {"reduction": "mean"})],
)
def test_the_layer_s_gradient_is_added_to_the_sum_itself(loss, options):
    """No zeros of the layer's shape are made inside the loop over microbatches."""
    found = heads.equations(tiled(loss, **options), PARAMS, BATCH)
    bodies = [jaxprs.body(x) for x in found if jaxprs.name(x) == "scan"]
    inside = (x for body in bodies for x in jaxprs.walk(body))
    made = [
        x.outvars[0].aval.shape for x in inside if jaxprs.name(x) == "broadcast_in_dim"
    ]
    assert made
    assert not {(VOCABULARY, WIDTH), (WIDTH, VOCABULARY)} & {*made}


def large(rows, length, vocabulary=2**15):
    params = {"table": (vocabulary, 16), "mix": (16, 16), "out": (16, vocabulary)}
    params = {k: jax.ShapeDtypeStruct(x, "float32") for k, x in params.items()}
    batch = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((rows, length)[: x.ndim], x.dtype), BATCH
    )
    return params, batch


@pytest.mark.parametrize(
    ("loss", "positions", "options", "is_tiled"),
    [
        (heads.untied, 2048, {}, False),
        (heads.untied, 2049, {}, True),
        (heads.declared, 2049, {"reduction": "mean"}, True),
        (heads.untied, 2049, {"tile_size": None}, False),
        (heads.untied, 2049, {"optimize": False}, False),
        (heads.policy, 16384, {}, False),
        (heads.policy, 16385, {}, True),
    ],
)
def test_by_default_only_large_logits_are_tiled(loss, positions, options, is_tiled):
    fun = jaccum.value_and_grad(loss, microbatch_size=1, **options)
    assert bool(tile_loops(fun, *large(2, positions))) == is_tiled


def test_returned_logits_stay_whole():
    def loss(p, b):
        z = heads.logits(p, b)
        return cross_entropy(z, b["y"]).mean(), z

    assert not tile_loops(tiled(loss, has_aux=True), PARAMS, BATCH)


def test_the_layers_are_not_tiled_and_keep_their_checkpoints():
    def loss(p, b):
        h = heads.hidden(p, b["x"])
        h = jax.checkpoint(
            lambda h: h + jnp.tanh(h @ p["out"][:, :24]) @ p["table"][:24]
        )(h)
        return cross_entropy(h @ p["out"], b["y"]).mean()

    found = heads.equations(tiled(loss), PARAMS, BATCH)
    assert any(
        jaxprs.name(x) == "optimization_barrier"
        and any(y.aval.shape == (4, 7, WIDTH) for y in x.invars)
        for x in found
    )
    assert any(y.aval.shape == (4, 7, 24) for x in found for y in x.outvars)
    assert most_positions(tiled(loss), PARAMS, BATCH) == TILE


def test_a_batch_in_which_nothing_counts_runs_no_tile():
    def loss(p, b):
        return (cross_entropy(heads.logits(p, b), b["y"]) * b["mask"]).sum()

    batch = BATCH | {"mask": np.zeros_like(BATCH["mask"])}
    assert products_run(unsplit(loss), PARAMS, batch) == 0
    assert_close(tiled(loss)(PARAMS, batch), jax.value_and_grad(loss)(PARAMS, batch))


def test_a_head_whose_tiles_cannot_be_traced_runs_whole_and_says_so(monkeypatch):
    def broken(*_):
        raise NotImplementedError("a new primitive")

    monkeypatch.setattr(rewrite, "run", broken)
    with pytest.warns(UserWarning, match=r"logits stay whole.*a new primitive"):
        found = tiled(heads.untied)(PARAMS, BATCH)
    assert_close(found, jax.value_and_grad(heads.untied)(PARAMS, BATCH))


@pytest.mark.parametrize(
    ("size", "error"),
    [(0, ValueError), ("big", ValueError), (2.0, TypeError), (True, TypeError)],
)
def test_a_bad_size_is_refused(size, error):
    with pytest.raises(error, match="`tile_size` is"):
        tiled(heads.untied, tile_size=size)
