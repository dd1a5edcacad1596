"""`jaccum.nnx.train_step`, against Flax's own gradient and optimizer on big batches."""

import jax
import jax.numpy as jnp
import nnx_decoder
import numpy as np
import optax
import pytest
from flax import nnx

import jaccum
import jaccum.nnx
from benchmarks import hlo
from benchmarks.compiles import compilations
from tests import support
from tests.nnx.test_value_and_grad import Net, errors, loss, plain_loss
from tests.support import assert_close

INNER = optax.chain(optax.clip_by_global_norm(2.0), optax.adamw(0.1, weight_decay=0.5))
BATCHES = [support.make_batch(8, seed) for seed in range(4)]
BIG = [support.concat(BATCHES[:2]), support.concat(BATCHES[2:])]
JIT = pytest.mark.parametrize("wrap", [lambda f: f, nnx.jit], ids=["eager", "jit"])
WINDOWS = pytest.mark.parametrize("windowed", [False, True], ids=["alone", "window"])


def by_flax(model, batches, wrt=nnx.Param, tx=INNER):
    @nnx.jit
    def step(model, optimizer, batch):
        grads = nnx.grad(plain_loss, argnums=nnx.DiffState(0, wrt))(model, batch)
        optimizer.update(model, grads)

    optimizer = nnx.Optimizer(model, tx, wrt=wrt)
    for batch in batches:
        step(model, optimizer, batch)
    return weights(model)


def weights(model):
    return nnx.state(model, nnx.Not(nnx.RngState))


def optimizer_for(model, windowed, wrt=nnx.Param, **options):
    tx = jaccum.accumulate(INNER, 2, **options) if windowed else INNER
    return nnx.Optimizer(model, tx, wrt=wrt)


@pytest.mark.grid
@JIT
@WINDOWS
def test_it_trains_the_optimizers_variables_as_big_batches_do(wrap, windowed):
    def fun(model, batch, metric):
        metric.update(values=errors(model, batch))
        return loss(model, batch)

    model, wrt, metric = Net(), nnx.PathContains("last"), nnx.metrics.Average()
    optimizer, base = optimizer_for(model, windowed, wrt), model.first.kernel[...]
    step = jaccum.nnx.train_step(fun, microbatch_size=3)
    call = wrap(lambda *args: step(*args))
    first, *rest = BATCHES if windowed else BIG
    value = call(model, optimizer, first, metric)
    assert_close(value.value, plain_loss(Net(), first))
    assert_close(metric.compute(), errors(Net(), first).mean())
    for batch in rest:
        call(model, optimizer, batch, metric)

    assert_close(weights(model), by_flax(Net(), BIG, wrt))
    assert (optimizer.step[...], metric.count[...]) == (len(rest) + 1, 32)
    assert (model.first.kernel[...] == base).all()


def test_it_equals_the_gradient_and_the_update_with_dropout_and_statistics():
    def fun(model, batch):
        return loss(model, batch), errors(model, batch)

    options = {"microbatch_size": 4, "has_aux": True, "aux_reduction": "concat"}
    options["reduction"] = "mean"
    step = jaccum.nnx.train_step(fun, **options)
    grad_fn = jaccum.nnx.value_and_grad(fun, **options)
    tx = jaccum.accumulate(optax.sgd(0.1, momentum=0.5), 2)
    models = [Net(rate=0.5, norm=True) for _ in range(2)]
    ours, theirs = ((x, nnx.Optimizer(x, tx, wrt=nnx.Param)) for x in models)
    for batch in BATCHES[:3]:
        value, grads = grad_fn(theirs[0], batch)
        theirs[1].update(theirs[0], grads, weight=value[0].weight, value=value[0])
        assert_close(step(*ours, batch), value)
    assert_close(*(nnx.state(x, nnx.Not(nnx.RngKey)) for x in (ours, theirs)))


def test_donation_flush_and_tx_kwargs_compile_once():
    model = Net()
    tx = jaccum.accumulate(optax.chain(INNER, optax.contrib.reduce_on_plateau()), 9)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    step = jaccum.nnx.train_step(loss, microbatch_size=4, donate=True)
    old = model.last.kernel[...], jax.tree.leaves(optimizer.opt_state.grad_sum)[0]
    step(model, optimizer, BATCHES[0], tx_kwargs={"value": 7.0})
    assert all(x.is_deleted() for x in old)
    with compilations() as seen:
        step(model, optimizer, BATCHES[1], flush=True, tx_kwargs={"value": 7.0})
    assert not seen
    assert optimizer.opt_state.updated
    assert_close(optax.tree.get(nnx.as_pure(optimizer.opt_state), "best_value"), 7)
    assert_close(weights(model), by_flax(Net(), BIG[:1]))


def test_a_clone_that_shares_the_donated_buffers_stays_valid():
    def fun(model, batch, reference):
        return loss(model, batch) + 0 * reference(batch["x"]).sum()

    model = Net()
    reference, optimizer = nnx.clone(model), optimizer_for(model, False)
    step = jaccum.nnx.train_step(fun, donate=True, reduction="mean")
    step(model, optimizer, BIG[0], reference)
    assert_close(weights(reference), weights(Net()))
    assert_close(weights(model), by_flax(Net(), BIG[:1]))


def test_a_line_search_evaluates_the_model():
    tx = optax.chain(optax.sgd(9.0), optax.scale_by_backtracking_linesearch(9))
    model, expected = Net(), Net()
    jaccum.nnx.train_step(loss, microbatch_size=3)(
        model, nnx.Optimizer(model, tx, wrt=nnx.Param), BIG[0]
    )
    graph = nnx.graphdef(expected)
    plain = jaccum.train_step(lambda s, b: plain_loss(nnx.merge(graph, s), b), tx)
    state = nnx.state(expected)
    assert_close(weights(model), weights(plain(state, plain.init(state), BIG[0])[0]))


class Normalized(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.layer = nnx.WeightNorm(nnx.Linear(6, 2, rngs=rngs), rngs=rngs)

    def __call__(self, x):
        return nnx.remat(lambda layer, x: layer(x))(self.layer, x)


def test_a_layer_that_overwrites_its_parameter_does_so_as_in_flax():
    ours, theirs = Normalized(), Normalized()
    actual = jaccum.nnx.value_and_grad(loss, microbatch_size=3)(ours, BIG[0])[1]
    assert_close(actual, nnx.jit(nnx.grad(plain_loss))(theirs, BIG[0]))
    assert_close(weights(ours), weights(theirs))


@WINDOWS
def test_such_a_layer_trains_as_on_big_batches(windowed):
    model, step = Normalized(), jaccum.nnx.train_step(loss, microbatch_size=4)
    optimizer = optimizer_for(model, windowed)
    for batch in BATCHES if windowed else BIG:
        step(model, optimizer, batch)
    assert_close(weights(model), by_flax(Normalized(), BIG))


@WINDOWS
def test_sparse_rows_are_updated_lazily(windowed):
    def fun(model, ids):
        return jnp.mean(model(ids) ** 2)

    model, ids = nnx.Embed(9, 2, rngs=nnx.Rngs(0)), np.int32([3, 1, 3, 7])
    table, tx = model.embedding[...], jaccum.lazy(optax.sgd(1.0))
    optimizer = nnx.Optimizer(
        model, jaccum.accumulate(tx, 2, max_rows=4) if windowed else tx, wrt=nnx.Param
    )
    mask = jax.tree.map(lambda _: True, nnx.state(model))
    step = jaccum.nnx.train_step(fun, microbatch_size=1, sparse=mask)
    for part in np.split(ids, 2 if windowed else 1):
        step(model, optimizer, part)
    expected = table - jax.grad(lambda t: jnp.mean(t[ids] ** 2))(table)
    assert_close(model.embedding[...], expected)


@pytest.mark.grid(wrap=[nnx.jit], explicit=[True])
@JIT
@pytest.mark.parametrize("explicit", [False, True], ids=["auto", "explicit"])
def test_replicas_share_a_window_and_resume_on_other_devices(wrap, explicit):
    def start(every):
        model, tx = Net(), jaccum.accumulate(INNER, every, axis_name="data")
        nnx.update(model, jax.device_put(nnx.state(model), jax.P()))
        return model, nnx.Optimizer(model, tx, wrt=nnx.Param)

    step = jaccum.nnx.train_step(loss, microbatch_size=1)
    call = wrap(lambda *args: step(*args))
    with jax.set_mesh(support.make_mesh(explicit, data=4)):
        run, batch = start(2), jax.device_put(BATCHES[0], jax.P("data"))
        found = hlo.collectives(step.lower(*run, batch).compile())
        assert sum(c.nbytes for c in found if not c.in_branch) <= 32
        call(*run, batch)
        step.merge(run[1])
        saved = jax.device_get(nnx.state(run[1]))
    with jax.set_mesh(support.make_mesh(explicit, data=2)):
        run = start(3)
        nnx.update(run[1], saved)
        call(*run, jax.device_put(BATCHES[1], jax.P("data")))
    assert_close(weights(run[0]), by_flax(Net(), BIG[:1]))


@WINDOWS
def test_grad_sharding_shards_the_optimizer_and_metrics_add_up(windowed):
    def fun(model, batch, metric):
        metric.update(values=batch["mask"])
        return loss(model, batch)

    step = jaccum.nnx.train_step(fun, axis_name="data", grad_sharding=jax.P("data"))
    with jax.set_mesh(support.make_mesh(data=2)):
        model, metric = Net(), nnx.metrics.Average()
        nnx.update(model, jax.device_put(nnx.state(model), jax.P()))
        optimizer = optimizer_for(model, windowed, axis_name="data")
        for batch in BATCHES[:2] if windowed else BIG[:1]:
            step(model, optimizer, batch, metric)
    moments = optax.tree.get(nnx.as_pure(optimizer.opt_state), "mu")
    assert moments["first"]["kernel"].addressable_data(0).shape == (3, 8)
    assert (metric.total[...], metric.count[...]) == (BIG[0]["mask"].sum(), 16)
    assert_close(weights(model), by_flax(Net(), BIG[:1]))


@pytest.mark.grid(wrt=[nnx.LoRAParam], windowed=[True])
@pytest.mark.parametrize("wrt", [nnx.Param, nnx.LoRAParam], ids=["all", "lora"])
@WINDOWS
def test_its_temporaries_are_the_functional_steps(wrt, windowed):
    model, batch = nnx_decoder.Decoder(width=128, depth=4), nnx_decoder.make_batch(0)
    optimizer, metrics = optimizer_for(model, windowed, wrt), nnx_decoder.make_metrics()
    step = jaccum.nnx.train_step(nnx_decoder.loss_fn, microbatch_size=1, donate=True)
    ours = step.lower(model, optimizer, batch, metrics).compile()

    graph, params, keys, rest = nnx.split(model, wrt, nnx.RngKey, ...)

    def fun(params, batch, keys, rest):
        model = nnx.merge(graph, params, keys, rest, copy=True)
        return nnx_decoder.loss_fn(model, batch, nnx_decoder.make_metrics())

    step = jaccum.train_step(
        fun, optimizer.tx, microbatch_size=1, key_argnums=2, donate=True
    )
    theirs = step.lower(params, step.init(params), batch, keys, rest).compile()
    assert hlo.temporaries(ours) < 1.1 * hlo.temporaries(theirs)


COMBINED = [{"axis_name": "data"}, {"carry_state": False}]


@pytest.mark.parametrize("options", COMBINED)
def test_a_metric_that_the_loss_resets_is_of_the_last_batch(options):
    def fun(model, batch, metric):
        metric.reset()
        metric.update(values=batch["x"])
        return loss(model, batch)

    model, metric = Net(), nnx.metrics.Average()
    step = jaccum.nnx.train_step(fun, microbatch_size=4, **options)
    with jax.set_mesh(support.make_mesh(data=2) if "axis_name" in options else None):
        optimizer = optimizer_for(model, False)
        for batch in BATCHES[:3]:
            step(model, optimizer, batch, metric)
            assert metric.count[...] == batch["x"].size
            assert_close(metric.compute(), batch["x"].mean())


@pytest.mark.parametrize("options", COMBINED)
def test_a_metric_that_cannot_be_added_up_is_refused(options):
    def fun(model, batch, metric):
        metric.update(values=batch["x"])
        return loss(model, batch)

    grad_fn = jaccum.nnx.value_and_grad(
        fun, microbatch_size=4, reduction="mean", **options
    )
    with (
        jax.set_mesh(support.make_mesh(data=2)),
        pytest.raises(ValueError, match=r"count.*`aux`"),
    ):
        grad_fn(Net(), BATCHES[0], nnx.metrics.Welford())


@pytest.mark.grid(replicas=[2])
@pytest.mark.parametrize("replicas", [None, 2])
def test_uncarried_statistics_move_once_while_metrics_add_up_and_streams_differ(
    replicas,
):
    def fun(model, batch, metric):
        metric.update(values=batch["mask"])
        return loss(model, batch), model.dropout(jnp.ones(64))

    model, expected = Net(rate=0.5, norm=True), Net(norm=True)
    metric, optimizer = nnx.metrics.Average(), optimizer_for(model, False)
    step = jaccum.nnx.train_step(
        fun,
        microbatch_size=3,
        reduction="mean",
        carry_state=False,
        axis_name=replicas and "data",
        has_aux=True,
        aux_reduction="stack",
    )
    with jax.set_mesh(replicas and support.make_mesh(data=replicas)):
        _, masks = step(model, optimizer, BIG[0], metric)
    expected(BIG[0]["x"])
    assert_close(model.norm.mean[...], expected.norm.mean[...])
    assert (metric.total[...], metric.count[...]) == (BIG[0]["mask"].sum(), 16)
    assert len(np.unique(masks, axis=0)) == 6


@pytest.mark.grid
@WINDOWS
@pytest.mark.parametrize(
    "options",
    [
        {"optimize": False},
        {"trim": jaccum.Trim(lambda batch: batch["mask"], halvings=1)},
    ],
    ids=["plain", "trim"],
)
def test_the_loops_options_pass_through(options, windowed):
    def fun(model, batch):
        lengths.add(batch["mask"].shape[1])
        return jaccum.reduce_loss(jnp.sum(model(batch["x"]) ** 2, 2), batch["mask"])

    rng, lengths = np.random.default_rng(0), set()
    mask = np.arange(4) < np.array([[1], [4], [2], [1], [2], [3]])
    batch = {"x": rng.normal(size=(6, 4, 6)).astype("float32"), "mask": mask}
    model, tx = Net(), optax.sgd(1.0)
    grads = nnx.jit(nnx.grad(lambda model: fun(model, batch).value))(model)
    expected = optax.tree.sub(weights(model), grads)
    tx = jaccum.accumulate(tx, 1) if windowed else tx
    step = jaccum.nnx.train_step(fun, microbatch_size=1, reduction="mean", **options)
    step(model, nnx.Optimizer(model, tx, wrt=nnx.Param), batch)
    assert_close(weights(model), expected)
    assert lengths == ({2, 4} if "trim" in options else {4})


def test_misuse_is_named():
    with pytest.raises(TypeError, match=r"`wrt` to `nnx\.Optimizer`"):
        jaccum.nnx.train_step(loss, wrt=nnx.Param)
    with pytest.raises(ValueError, match="`microbatch_size` is 0"):
        jaccum.nnx.train_step(loss, microbatch_size=0)
    model, step = Net(), jaccum.nnx.train_step(loss)
    with pytest.raises(TypeError, match=r"`optimizer`.*nnx\.Optimizer"):
        step(model, BATCHES[0])
    with pytest.raises(ValueError, match=r"`flush`.*accumulate"):
        step(model, optimizer_for(model, False), BATCHES[0], flush=True)
