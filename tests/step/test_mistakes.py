"""Mistakes in setting up or calling a step, and correct code that resembles them."""

import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaccum

ONE, X = jnp.ones(()), jnp.arange(8.0).reshape(4, 2)
SGD, ADAM = optax.sgd(1.0), optax.adam(0.1)
WINDOWS = pytest.mark.parametrize(
    "wrap",
    [lambda tx: tx, lambda tx: jaccum.accumulate(tx, 1)],
    ids=["alone", "window"],
)


def mean_loss(w, x):
    return jnp.mean(w * x)


@WINDOWS
@pytest.mark.parametrize(
    ("other", "shape", "message"),
    [
        (optax.sgd(0.1, momentum=0.9), 2, r"lacks \[0\]\.count"),
        (optax.adamw(0.1), 2, "it is PyTreeDef"),
        (ADAM, 3, r"\[0\]\.mu has shape \(3,\), and not \(2,\)"),
    ],
)
def test_another_optimizers_state_is_named(wrap, other, shape, message):
    step, w = jaccum.train_step(mean_loss, wrap(ADAM)), jnp.ones(2)
    state, foreign = step.init(w), other.init(jnp.ones(shape))
    is_window = isinstance(state, jaccum.WindowState)
    with pytest.raises(ValueError, match=rf"`opt_state`.*{message}.*step\.init"):
        step(w, state._replace(inner_state=foreign) if is_window else foreign, X)


def test_a_windows_state_is_named_and_an_optimizers_own_error_is_kept():
    with pytest.raises(ValueError, match=r"`opt_state`.*step\.init"):
        jaccum.train_step(mean_loss, ADAM)(ONE, jaccum.accumulate(ADAM, 2).init(ONE), X)
    step = jaccum.train_step(mean_loss, optax.stateless(lambda *_: {}["mine"]))
    with pytest.raises(KeyError, match="mine"):
        step(ONE, step.init(ONE), X)


@WINDOWS
def test_donated_parameters_may_also_be_another_argument(wrap):
    step = jaccum.train_step(
        lambda w, x, anchor: mean_loss(w - anchor, x), wrap(SGD), donate=True
    )
    w = anchor = jnp.ones(())
    state = step.init(w)
    for _ in range(2):
        w, state, _ = step(w, state, X, anchor=anchor)
    assert (w, anchor) == (-6, 1)


def test_parameters_that_were_donated_before_are_named():
    step = jaccum.train_step(lambda p, x: mean_loss(p["w"], x), ADAM, donate=True)
    old = {"w": jnp.ones(())}
    first = step.init(old)
    new, state, _ = step(old, first, X)
    with pytest.raises(ValueError, match=r"`params` has been deleted.*last call"):
        step(old, state, X)
    with pytest.raises(ValueError, match="`opt_state` has been deleted"):
        step(new, first, X)
    assert step(new, state, X)[0]["w"] == pytest.approx(0.8, abs=1e-4)  # None is lost.


@pytest.mark.parametrize(("during", "steps"), [("tracing", 0), ("storing", 1)])
def test_ctrl_c_leaves_a_donated_nnx_model_at_a_whole_step(monkeypatch, during, steps):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    from jaccum.nnx import train_step

    def interrupted(fun):
        def wrapper(*args):
            signal.raise_signal(signal.SIGINT)
            return fun(*args)

        return wrapper

    def loss(model, x):
        return mean_loss(model.w[...], x)

    model = nnx.Dict(w=nnx.Param(jnp.ones(())))
    optimizer = nnx.Optimizer(model, SGD, wrt=nnx.Param)
    step = train_step(interrupted(loss) if during == "tracing" else loss, donate=True)
    if during == "storing":
        copy = nnx.Dict(w=nnx.Param(jnp.ones(())))
        step(copy, nnx.Optimizer(copy, SGD, wrt=nnx.Param), X)  # Compiles it.
        monkeypatch.setattr(nnx, "update", interrupted(nnx.update))
    outer = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            step(model, optimizer, X)
    finally:
        left = signal.signal(signal.SIGINT, outer)
    assert left is signal.default_int_handler
    assert (model.w[...], optimizer.step[...]) == (1 - 3.5 * steps, steps)


@WINDOWS
def test_an_optimizer_of_per_example_gradients_is_refused(wrap):
    step = jaccum.train_step(mean_loss, wrap(optax.contrib.dpsgd(0.1, 1.0, 0.0, 0)))
    with pytest.raises(ValueError, match=r"microbatch_size=1.*`transform`"):
        step(X, step.init(X), X)


@pytest.mark.parametrize(
    "window",
    [
        jaccum.accumulate,
        optax.MultiSteps,
        lambda tx, every: optax.apply_if_finite(jaccum.accumulate(tx, every), 1),
    ],
)
def test_a_line_search_in_a_window_needs_the_callers_own_function(window):
    search = optax.chain(SGD, optax.scale_by_backtracking_linesearch(2))
    step = jaccum.train_step(mean_loss, window(search, 2))
    with pytest.raises(ValueError, match=r"`value_fn`.*`microbatch_size`"):
        step.lower(ONE, step.init(ONE), X)
    step.lower(ONE, step.init(ONE), X, tx_kwargs={"value_fn": jnp.square})


def scaled(w, x, scale):
    return scale * mean_loss(w, x)


def through(front_end):
    if front_end != "train_step":
        split = getattr(jaccum, front_end)(scaled, microbatch_size=None)
        return lambda x, scale: split(ONE, x, scale=scale)
    step = jaccum.train_step(scaled, SGD)
    return lambda x, scale: step(ONE, step.init(ONE), x, scale=scale)


@pytest.mark.parametrize(
    ("front_end", "kind"),
    [("train_step", float), ("value_and_grad", np.int64), ("microbatch", int)],
)
def test_a_number_that_compiles_every_call_warns_once(front_end, kind):
    call = through(front_end)
    for n in [1, 2, 3, 1, 2]:  # A few modes are no mistake.
        call(X, kind(n))
    with pytest.warns(UserWarning, match=r"`scale` has been 1.*jnp\.asarray") as caught:
        assert len([call(X, kind(n)) for n in (4, 5)]) == 2
    assert [x.filename for x in caught] == [__file__]


def test_a_number_that_follows_the_shapes_or_is_an_array_does_not_warn():
    call = through("train_step")
    for n in range(1, 5):
        assert call(X[:n], n)[2] == pytest.approx(call(X[:n], np.float32(n))[2])


def normalization():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = nnx.BatchNorm(2, use_running_average=True, rngs=nnx.Rngs(0))
    return nnx, model


def lower(params, tx, apply=lambda model: model):
    step = jaccum.train_step(lambda p, x: jnp.mean(apply(p)(x) ** 3), tx)
    return step.lower(params, step.init(params), X)


def is_statistic(tree):
    return jax.tree.map_with_path(
        lambda path, _: any(x in str(path) for x in ("'mean'", "'var'")), tree
    )


@WINDOWS
@pytest.mark.parametrize("form", ["module", "state", "buffer", "linen"])
def test_statistics_among_the_parameters_warn(wrap, form):
    nnx, model = normalization()
    graph, state = nnx.split(model)
    given = {
        "module": (model,),
        "state": (state, lambda state: nnx.merge(graph, state)),
        "buffer": (nnx.Dict(mean=nnx.Variable(ONE)), lambda m: m.mean[...].__mul__),
        "linen": ({"batch_stats": {"mean": ONE}}, lambda p: optax.tree.sum(p).__mul__),
    }[form]
    with pytest.warns(UserWarning, match=r"mean.*jaccum\.nnx") as caught:
        lower(given[0], wrap(optax.adamw(0.1, mask=is_statistic)), *given[1:])
    assert [x.filename for x in caught] == [__file__]


@pytest.mark.parametrize(
    "make",
    [
        lambda mask: optax.selective_transform(ADAM, freeze_mask=mask),
        lambda mask: jaccum.accumulate(optax.chain(ADAM, optax.freeze(mask)), 2),
        lambda mask: jaccum.accumulate(ADAM, 2, frozen=mask),
        lambda mask: optax.apply_if_finite(optax.chain(ADAM, optax.freeze(mask)), 3),
    ],
)
def test_statistics_that_the_optimizer_freezes_do_not_warn(make):
    nnx, model = normalization()
    graph, state = nnx.split(model)
    lower(state, make(is_statistic(state)), lambda state: nnx.merge(graph, state))
