"""`jaccum.nnx.value_and_grad`, against Flax's own on the whole batch."""

import functools
import pathlib
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaccum
import jaccum.nnx
from benchmarks import hlo, processes
from tests import support
from tests.nnx import two_processes as decoder

BATCH = support.make_batch(12)


class Net(nnx.Module):
    def __init__(self, *, rate=0.0, norm=False, seed=0):
        rngs = nnx.Rngs(seed)
        self.first = nnx.Linear(6, 8, rngs=rngs)
        self.norm = nnx.BatchNorm(8, momentum=0.5, rngs=rngs) if norm else jnp.tanh
        self.dropout = nnx.Dropout(rate, rngs=rngs)
        self.last = nnx.Linear(8, 2, rngs=rngs)

    def __call__(self, x):
        return self.last(self.dropout(self.norm(self.first(x))))


def errors(model, batch):
    return jnp.sum((model(batch["x"]) - batch["y"]) ** 2, axis=1)


def loss(model, batch):
    return jaccum.reduce_loss(errors(model, batch), batch["mask"])


def plain_loss(model, batch):
    return jnp.sum(errors(model, batch) * batch["mask"]) / batch["mask"].sum()


plain_grad = nnx.jit(nnx.grad(plain_loss))


def compile_(grad_fn, model, *args):
    """The program of a step that hands back the gradient alone."""
    graph, state = nnx.split(model)
    step = jax.jit(lambda state, *args: grad_fn(nnx.merge(graph, state), *args)[1])
    return step.lower(state, *args).compile()


@pytest.mark.parametrize("wrap", [lambda f: f, nnx.jit], ids=["eager", "jit"])
def test_a_step_with_nnx_optimizer_is_the_big_batchs(wrap):
    def with_aux(model, batch):
        return loss(model, batch), {"rows": errors(model, batch)}

    grad_fn = jaccum.nnx.value_and_grad(
        with_aux, microbatch_size=5, has_aux=True, aux_reduction="concat"
    )

    @wrap
    def step(model, optimizer):
        (value, aux), grads = grad_fn(model, BATCH)
        optimizer.update(model, grads)
        return value.value, aux["rows"], grads

    model, start = Net(), Net()
    actual = step(model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param))

    grads = plain_grad(start, BATCH)
    support.assert_close(
        actual, (plain_loss(start, BATCH), errors(start, BATCH), grads)
    )
    moved = optax.tree.add_scale(nnx.state(start, nnx.Param), -0.1, grads)
    support.assert_close(nnx.state(model, nnx.Param), moved)


@pytest.mark.parametrize("size", [None, 12])
def test_an_unsplit_batch_is_flaxs_own_to_the_random_number(size):
    ours, theirs = (Net(rate=0.5, norm=True) for _ in range(2))

    actual = jaccum.nnx.value_and_grad(plain_loss, microbatch_size=size)(ours, BATCH)

    support.assert_close(actual, nnx.jit(nnx.value_and_grad(plain_loss))(theirs, BATCH))
    support.assert_close(*(nnx.state(x, nnx.Not(nnx.RngKey)) for x in (ours, theirs)))


def test_statistics_move_once_a_microbatch_and_eager_calls_compile_once():
    traced = chex.assert_max_traces(lambda *args: loss(*args), n=1)
    grad_fn = jaccum.nnx.value_and_grad(traced, microbatch_size=4, reduction="mean")
    model, expected = Net(rate=0.5, norm=True), Net(rate=0.5, norm=True)

    for _ in range(3):
        grad_fn(model, BATCH)
        for part in np.split(BATCH["x"], 3):
            expected.norm(expected.first(part))

    support.assert_close(*(nnx.state(x, nnx.BatchStat) for x in (model, expected)))


def test_a_change_of_mode_is_seen_and_eval_mode_changes_nothing():
    model = Net(rate=0.5, norm=True)
    grad_fn = jaccum.nnx.value_and_grad(loss, microbatch_size=4)
    grad_fn(model, BATCH)
    model.eval()
    before = jax.tree.leaves(model)

    _, grads = grad_fn(model, BATCH)

    assert all(x is y for x, y in zip(jax.tree.leaves(model), before, strict=True))
    support.assert_close(grads, plain_grad(model, BATCH))


class Noise(nnx.Module):
    """Returns one number for each of its draws."""

    def __init__(self, layout, impl="threefry2x32"):
        self.w, self.layout = nnx.Param(jnp.ones(())), layout
        stream = nnx.RngStream(jax.random.key(0, impl=impl), tag="default")
        self.stream = stream.split(2) if layout == "stacked" else stream

    def __call__(self):
        def draw(stream):
            return jax.random.bits(stream())

        if self.layout == "plain":
            return jnp.stack([draw(self.stream), draw(self.stream)])
        scanned = nnx.scan(draw, in_axes=0, out_axes=0)
        if self.layout == "split":
            scanned = nnx.split_rngs(splits=2)(scanned)
        return scanned(self.stream)


def draws(model, mask):
    return jaccum.reduce_loss(model.w * mask, mask), model()


DRAWS = {
    "microbatch_size": 1,
    "reduction": "mean",
    "has_aux": True,
    "aux_reduction": "stack",
}


@pytest.mark.parametrize(
    ("layout", "impl"),
    [
        ("plain", "threefry2x32"),
        ("plain", "unsafe_rbg"),
        ("split", "threefry2x32"),
        ("stacked", "threefry2x32"),
    ],
)
def test_streams_differ_though_replica_0_skips_every_microbatch(layout, impl):
    grad_fn = jaccum.nnx.value_and_grad(
        draws, axis_name="data", skip_empty=True, **DRAWS
    )
    mask = np.repeat(np.float32([0, 1, 1, 1]), 2)
    with jax.set_mesh(support.make_mesh(data=4)):
        model, twin = Noise(layout, impl), Noise(layout, impl)
        drawn = np.stack([grad_fn(model, mask)[0][1] for _ in range(3)])
        support.assert_same(grad_fn(twin, mask)[0][1], drawn[0])

    assert not drawn[:, :2].any()
    assert len(np.unique(drawn[:, 2:])) == 3 * 6 * 2  # Calls, microbatches and draws.


@pytest.mark.grid(mapping=["pmap", "checked"])
@pytest.mark.parametrize("mapping", support.MAPS)
def test_streams_and_state_under_the_callers_own_map(mapping):
    def fun(model, mask):
        model.rows[...] += len(mask)
        return draws(model, mask)

    model = Noise("plain")
    model.rows = nnx.Variable(jnp.int32(10))
    graph, state = nnx.split(model)
    grad_fn = jaccum.nnx.value_and_grad(
        fun, axis_name="data", state_reduction="sum", **DRAWS
    )

    def step(state, mask):
        model = nnx.merge(graph, state)
        results = [grad_fn(model, mask) for _ in range(2)]
        return [x[0][1] for x in results], results[0][1]["w"][...], model.rows[...]

    mask = np.arange(1, 9, dtype="float32")
    states = jaccum.split_replicas(state, 4)
    drawn, grad, rows = support.MAPS[mapping](step)(states, mask.reshape(4, 2))

    assert len(np.unique(drawn)) == 2 * 8 * 2
    support.assert_close(grad, np.full(4, mask @ mask / mask.sum()))
    assert rows.tolist() == [26] * 4


def test_other_arguments_may_be_nnx_objects_and_go_by_name():
    def fun(model, reference, *, batch, rngs, metric, scale):
        per_row = jnp.sum((model(batch["x"]) - reference(batch["x"])) ** 2, axis=1)
        metric.update(values=per_row)
        return scale * per_row.mean(), jax.random.bits(rngs.noise())

    def others():
        return {"rngs": nnx.Rngs(noise=0), "metric": nnx.metrics.Average(), "scale": 3}

    grad_fn = jaccum.nnx.value_and_grad(
        fun, batch_argnums="batch", **DRAWS | {"microbatch_size": 4}
    )
    model, reference, ours, theirs = Net(), Net(seed=1), others(), others()
    (_, first), grads = grad_fn(model, reference, batch=BATCH, **ours)
    (_, second), _ = grad_fn(model=model, reference=reference, batch=BATCH, **ours)

    expected = nnx.grad(lambda model: fun(model, reference, batch=BATCH, **others())[0])
    support.assert_close(grads, nnx.jit(expected)(model))
    fun(model, reference, batch=BATCH, **theirs)
    support.assert_close(ours["metric"].compute(), theirs["metric"].compute())
    assert ours["metric"].count[...] == 24
    later = jax.random.bits(ours["rngs"].noise())
    assert len(np.unique([*first, *second, later])) == 7


def test_keys_and_state_of_the_callers_own_beside_the_models():
    def fun(model, batch, key, count):
        return loss(model, batch), count + 1, jax.random.bits(key)

    model = Net(norm=True)
    (_, count, drawn), _ = jaccum.nnx.value_and_grad(
        fun, key_argnums=2, state_argnum="count", **DRAWS | {"microbatch_size": 4}
    )(model, BATCH, jax.random.key(0), 5)

    assert (count, len(np.unique(drawn))) == (8, 3)
    assert model.norm.mean[...].all()


def test_each_variable_has_its_own_rule_across_replicas():
    def fun(model, rows):
        model.stats["total"][...] += rows.sum()
        model.stats["top"][...] = jnp.maximum(model.stats["top"][...], rows.max())
        model.last = rows.sum()  # An array that is no variable.
        return model.w * rows.mean()

    model = Noise("plain")
    model.stats = nnx.Dict(total=nnx.Variable(100.0), top=nnx.Variable(0.0))
    model.last = jnp.zeros(())
    rules = {"stats": {"total": "sum", "top": "max"}}
    with jax.set_mesh(support.make_mesh(data=2)):
        jaccum.nnx.value_and_grad(
            fun,
            microbatch_size=1,
            reduction="mean",
            axis_name="data",
            state_reduction=rules,
        )(model, np.float32([1, 2, 8, 4]))

    found = model.stats["total"][...], model.stats["top"][...], model.last
    assert found == (115, 8, 3)


def test_masks_and_dtypes_are_laid_out_like_the_gradient():
    def fun(model, ids):
        return jnp.mean(model(ids) ** 2)

    def only(name):
        return functools.partial(nnx.map_state, lambda path, _: name in path)

    rngs, ids = nnx.Rngs(0), np.int32([3, 1, 3, 7])
    model = nnx.Sequential(nnx.Embed(50, 4, rngs=rngs), nnx.Linear(4, 1, rngs=rngs))
    dtypes = nnx.map_state(
        lambda path, _: jnp.bfloat16 if "kernel" in path else None, nnx.state(model)
    )
    _, grads = jaccum.nnx.value_and_grad(
        fun,
        microbatch_size=2,
        reduction="mean",
        sparse=only("embedding"),
        keep_max=only("bias"),
        dtype=jnp.float32,
        grad_dtype=dtypes,
    )(model, ids)

    plain = nnx.jit(nnx.grad(fun))
    (table, linear), whole = grads["layers"].values(), plain(model, ids)["layers"]
    assert isinstance(table["embedding"].get_value(), jaccum.IndexedSlices)
    support.assert_close(jaccum.densify(table), whole[0])
    assert linear["kernel"].dtype == jnp.bfloat16
    support.assert_close(linear["kernel"], whole[1]["kernel"], 1e-2)
    halves = [plain(model, x)["layers"][1]["bias"][...] / 2 for x in np.split(ids, 2)]
    support.assert_close(linear["bias"][...], np.maximum(*halves))


class Adapted(nnx.Module):
    """Frozen weights, as a `Param` and as a plain `Variable`, under small adapters."""

    def __init__(self):
        rng, shape = np.random.default_rng(0), (8, 256, 256)
        self.base = nnx.Param(jnp.float32(rng.normal(size=shape) / 16))
        self.buffer = nnx.Variable(jnp.float32(rng.normal(size=shape) / 16))
        self.gain = nnx.LoRAParam(jnp.ones((8, 256)))

    def __call__(self, x):
        @nnx.remat
        def layer(x, m):
            return jnp.tanh(x @ m.base[...] @ m.buffer[...] * m.gain[...])

        return nnx.scan(layer, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self)


@pytest.mark.grid(skip_empty=[True])
@pytest.mark.parametrize("skip_empty", [False, True])
def test_a_frozen_base_is_not_summed_copied_or_communicated(skip_empty):
    def fun(model, batch):
        return jaccum.reduce_loss(model(batch["x"]).sum(1), batch["mask"])

    model = Adapted()
    x = np.random.default_rng(1).normal(size=(12, 256)).astype("float32")
    batch, base = {"x": x, "mask": BATCH["mask"]}, model.base.get_value()
    plain = nnx.grad(
        lambda model: model(x).sum(1) @ batch["mask"] / batch["mask"].sum(),
        argnums=nnx.DiffState(0, nnx.LoRAParam),
    )
    expected = nnx.jit(plain)(nnx.clone(model))
    grad_fn = jaccum.nnx.value_and_grad(
        fun,
        microbatch_size=2,
        wrt=nnx.LoRAParam,
        axis_name="data",
        skip_empty=skip_empty,
    )
    with jax.set_mesh(support.make_mesh(data=2)):
        support.assert_close(grad_fn(model, batch)[1], expected, 1e-4)
        compiled = compile_(grad_fn, model, batch)

    assert model.base.get_value() is base
    assert hlo.temporaries(compiled) < base.nbytes / 2
    communicated = sum(x.nbytes for x in hlo.collectives(compiled))
    assert hlo.nbytes(expected) <= communicated < 1.1 * hlo.nbytes(expected)


def _scan(model, x):
    axes = nnx.StateAxes({...: None})
    return nnx.scan(lambda m, x: m(x), in_axes=(axes, 0), out_axes=0)(model, x[None])[0]


def _scan_as_carry(model, x):
    step = nnx.scan(lambda m, x: (m, m(x)), in_axes=(nnx.Carry, 0))
    return step(model, x[None])[1][0]


def _vmap(model, x):
    return nnx.vmap(lambda m, x: m(x), in_axes=(None, 0))(model, x[None])[0]


def _shard_map(model, x):
    specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P("data")}
    mesh = support.make_mesh(data=2)
    return nnx.shard_map(lambda m, x: m(x), mesh=mesh, **specs)(model, x)


def _custom_vjp(model, x):
    call = nnx.custom_vjp(lambda m, x: m(x))
    call.defvjp(lambda m, x: (m(x), x), lambda x, grads: (grads[0][0], x))
    return call(model.first, x)


TRANSFORMS = {
    "shard_map": _shard_map,
    "custom_vjp": _custom_vjp,
    "none": lambda model, x: model(x),
    "jit": nnx.jit(lambda model, x: model(x)),
    "remat": nnx.remat(lambda model, x: model(x)),
    "scan": _scan,
    "carry": _scan_as_carry,
    "vmap": _vmap,
    "loop": lambda model, x: nnx.while_loop(
        lambda c: c[1] == 0, lambda c: (c[0], c[0](x).sum()), (model, 0.0)
    )[0](x),
    "cond": lambda model, x: nnx.cond(
        x.sum() > 0, lambda m, x: m(x), lambda m, x: m(-x), model, x
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_model_that_does_not_change_itself_does_not_warn(name):
    model = Net(rate=0.5, norm=True)
    model.eval()
    grad_fn = jaccum.value_and_grad(
        lambda model, x: TRANSFORMS[name](model, x).mean(), microbatch_size=4
    )
    jax.eval_shape(grad_fn, model, BATCH["x"])  # Warnings are errors.


@pytest.mark.grid
@pytest.mark.parametrize("transform", [nnx.scan, nnx.vmap])
@pytest.mark.parametrize("axis", [0, 1])
def test_nor_does_one_that_is_mapped_over_its_layers(transform, axis):
    def fun(model, x):
        return transform(lambda m: m(x), in_axes=axis, out_axes=0)(model).mean()

    layers = nnx.Linear(6, 2, rngs=nnx.Rngs(0))
    layers = jax.tree.map(lambda x: jnp.stack([x] * 3, axis), layers)
    jax.eval_shape(jaccum.value_and_grad(fun, microbatch_size=4), layers, BATCH["x"])


@pytest.mark.grid
@pytest.mark.parametrize("name", ["none", "remat", "carry", "cond"])
@pytest.mark.parametrize("layer", [{"rate": 0.5}, {"norm": True}], ids=str)
def test_the_plain_function_refuses_a_model_that_changes_itself(layer, name):
    grad_fn = jaccum.value_and_grad(
        lambda model, x: TRANSFORMS[name](model, x).mean(), microbatch_size=4
    )
    with pytest.raises(ValueError, match=r"(count|mean).*jaccum\.nnx"):
        jax.eval_shape(grad_fn, Net(**layer), BATCH["x"])


def test_what_is_sown_has_to_be_taken_out_again():
    def fun(model, batch, pop):
        model.last.seen = nnx.Intermediate(batch["x"])
        return loss(model, batch), nnx.pop(model, nnx.Intermediate) if pop else None

    grad_fn = jaccum.nnx.value_and_grad(
        fun, microbatch_size=4, has_aux=True, aux_reduction="concat"
    )
    with pytest.raises(ValueError, match=r"model\.last\.seen.*nnx\.pop"):
        grad_fn(Net(), BATCH, False)
    (_, sown), _ = grad_fn(Net(), BATCH, True)
    support.assert_same(jax.tree.leaves(sown), [BATCH["x"]])


def test_a_change_to_a_differentiated_variable_is_refused():
    grad_fn = jaccum.nnx.value_and_grad(
        loss, microbatch_size=4, wrt=(nnx.Param, nnx.BatchStat)
    )
    with pytest.raises(ValueError, match=r"model\.norm\.mean.*`wrt`"):
        jax.eval_shape(grad_fn, Net(norm=True), BATCH)


@pytest.mark.grid
@pytest.mark.parametrize("wrap", [lambda f: f, nnx.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("kind", ["hijax", "ref"])
def test_a_variable_without_a_plain_array_is_refused_not_skipped(kind, wrap):
    model = Net()
    model.last = nnx.with_vars(model.last, **{kind: True})
    grad_fn = wrap(jaccum.nnx.value_and_grad(loss, microbatch_size=4))
    with pytest.raises(TypeError, match=rf"model\.last\.bias.*{kind}.*with_vars"):
        grad_fn(model, BATCH)

    _, grads = grad_fn(nnx.with_vars(model, hijax=False, ref=False), BATCH)
    chex.assert_trees_all_close(grads, plain_grad(Net(), BATCH), atol=1e-5)


@pytest.mark.grid
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("kind", ["hijax", "ref"])
def test_the_plain_function_refuses_such_a_variable_too(kind, wrap):
    model = Net()
    model.last = nnx.with_vars(model.last, **{kind: True})
    grad_fn = wrap(jaccum.value_and_grad(loss, microbatch_size=4))
    with pytest.raises(TypeError, match=r"last.*with_vars"):
        grad_fn(model, BATCH)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"wrt": nnx.LoRAParam}, TypeError, "LoRAParam.*selects no"),
        ({"argnums": nnx.DiffState(0, nnx.Param)}, TypeError, "wrt=filter"),
        ({"state_reduction": {"nrom": "sum"}}, ValueError, r"model\.nrom"),
        ({"state_reduction": "total"}, ValueError, "'total'"),
        ({"batch_argnums": "rows"}, TypeError, "'rows'"),
    ],
)
def test_bad_options_name_their_cause(options, error, message):
    with pytest.raises(error, match=message):
        jaccum.nnx.value_and_grad(loss, microbatch_size=4, **options)(Net(), BATCH)


def test_flax_is_optional():
    script = """
import sys
import jaccum
assert "flax" not in sys.modules
sys.modules["flax"] = None
import jaccum.nnx
"""
    root = pathlib.Path(__file__).parents[2]
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=root, capture_output=True, text=True
    )
    assert "ImportError: `jaccum.nnx` needs Flax" in done.stderr


big_batch = functools.cache(decoder.big_batch)
both_meshes = pytest.mark.parametrize(
    "explicit", [False, True], ids=["auto", "explicit"]
)


@pytest.mark.grid(explicit=[False])
@both_meshes
def test_a_sharded_decoder_is_reduced_once_after_the_loop(explicit):
    value, expected = big_batch()
    grad_fn = jaccum.nnx.value_and_grad(
        decoder.loss, microbatch_size=2, axis_name="data", state_reduction="sum"
    )
    with jax.set_mesh(support.make_mesh(explicit, data=2, model=2)):
        model, batch = decoder.Decoder(), decoder.make_batch()
        graph, state = nnx.split(model)

        def step(state, batch):
            model = nnx.merge(graph, state)
            return *grad_fn(model, batch), model.tokens_seen[...]

        compiled = jax.jit(step).lower(state, batch).compile()
        actual, grads, seen = compiled(state, batch)

    support.assert_close((actual.value, grads), (value, expected))
    assert seen == batch["mask"].size
    local = [x.addressable_data(0).nbytes for x in jax.tree.leaves(grads)]
    params = jax.tree.leaves(nnx.state(model, nnx.Param))
    assert local == [x.addressable_data(0).nbytes for x in params]
    # The model axis exchanges activations, which are smaller than one layer's shard.
    found = hlo.collectives(compiled)
    assert max(x.nbytes for x in found if x.in_loop) < min(local) / 2
    assert (
        sum(local) <= sum(x.nbytes for x in found if not x.in_loop) < 1.1 * sum(local)
    )


@pytest.mark.grid(explicit=[True])
@both_meshes
def test_a_sharded_decoder_with_dropout_and_a_scattered_gradient(explicit):
    def spec(path, _):
        return jax.P(None, "data") if "layers" in path else jax.P("data")

    with jax.set_mesh(support.make_mesh(explicit, data=2, model=2)):
        model, batch = decoder.Decoder(rate=0.5), decoder.make_batch()
        grad_fn = jaccum.nnx.value_and_grad(
            decoder.loss,
            microbatch_size=3,
            axis_name="data",
            grad_sharding=nnx.map_state(spec, nnx.state(model, nnx.Param)),
        )
        (first, grads), (second, _) = grad_fn(model, batch), grad_fn(model, batch)

    assert first.value != second.value
    assert all(x.addressable_data(0).size == x.size / 2 for x in jax.tree.leaves(grads))


@pytest.mark.slow
def test_a_sharded_decoder_across_two_processes():
    outputs = processes.launch("tests.nnx.two_processes", timeout=240)
    assert [out.split()[-1] for out in outputs] == ["matched"] * 2
