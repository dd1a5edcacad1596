"""Slips that would give a wrong gradient warn, and correct code does not."""

import collections
import inspect

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaccum
from tests import support

W, ONE = jnp.ones((4, 8)), jnp.ones(())
BATCH = {"x": jnp.ones((8, 4)), "mask": jnp.ones((8, 8)), "y": jnp.zeros(8, int)}


def trace(fun, *args, size=2, params=W, **options):
    grad_fn = jaccum.value_and_grad(fun, microbatch_size=size, **options)
    return jax.eval_shape(lambda: grad_fn(params, *args or (BATCH,)))


def each(w, b):
    return b["x"] @ w


DIVIDING = [
    lambda w, b: (each(w, b) * b["mask"]).sum() / b["mask"].sum(),
    lambda w, b: each(w, b).sum() / jnp.maximum(b["mask"].sum(1).sum(), 1),
    lambda w, b: jnp.mean(each(w, b), where=b["mask"] > 0),
    lambda w, b: jnp.average(each(w, b), weights=b["mask"]),
    lambda w, b: jnp.mean(each(w, b) / (b["x"].std() + 1e-8)),
    lambda w, b: jnp.mean(each(w, b) * lax.rsqrt(b["x"].var())),
    lambda w, b: jnp.sum(each(w, b) * (b["mask"] / b["mask"].sum(keepdims=True))),
    lambda w, b: each(w, b).sum() * jnp.count_nonzero(b["y"]).astype(float) ** -1,
    jax.jit(lambda w, b: each(w, b).sum() / b["mask"].sum()),
    jax.checkpoint(lambda w, b: each(w, b).sum() / b["mask"].sum()),
    lambda w, b: w.sum() / lax.scan(lambda n, m: (n + m.sum(), 0), 0.0, b["mask"].T)[0],
    lambda w, b: lax.cond(w[0, 0] > 0, lambda: w.sum() / b["mask"].sum(), w.sum),
]


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("loss", DIVIDING)
def test_dividing_by_a_statistic_warns_once_with_the_line(loss, size):
    line = inspect.unwrap(loss).__code__.co_firstlineno
    message = rf'test_advice.py:{line}, .*divides.*reduction="auto"'
    with pytest.warns(UserWarning, match=message) as caught:
        trace(loss, size=size)
    assert [x.filename for x in caught] == [__file__]


def normalized(x):
    return (x - x.mean()) / x.std()


def chosen(w, b):
    return jnp.take_along_axis(jax.nn.softmax(each(w, b)), b["y"][:, None], 1)


CORRECT = {
    "plain mean": lambda w, b: each(w, b).mean() + jnp.sum(w**2) / jnp.linalg.norm(w),
    "layer norm": lambda w, b: jax.nn.standardize(each(w, b)).mean(),
    "mean of rows": lambda w, b: jnp.mean(each(w, b).sum(1) / b["mask"].sum(1)),
    "vmap": lambda w, b: jax.vmap(normalized)(each(w, b)).mean(),
    "map": lambda w, b: lax.map(normalized, each(w, b)).mean(),
    "tokens": lambda w, b: lax.map(normalized, each(w, b).reshape(-1, 4)).mean(),
    "unrolled": lambda w, b: jnp.stack([normalized(x) for x in each(w, b)]).mean(),
    "ratio": lambda w, b: jnp.mean(chosen(w, b) / lax.stop_gradient(chosen(w, b))),
    "entropy": lambda w, b: optax.softmax_cross_entropy_with_integer_labels(
        each(w, b), b["y"]
    ).mean(),
    "unused": lambda w, b: (w.sum() / b["mask"].sum(), each(w, b).mean())[1],
    "penalty": lambda w, b: jaccum.reduce_loss(each(w, b), b["mask"]) + jnp.sum(w**2),
    "same weights": lambda w, b: jaccum.reduce_loss(each(w, b)) + each(w, b).mean(),
}


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("name", CORRECT)
def test_correct_code_is_silent(name, size):
    assert trace(CORRECT[name], size=size)[1].shape == W.shape


@pytest.mark.parametrize("options", [{"size": 8}, {"reduction": "mean"}])
def test_an_unsplit_batch_and_a_given_reduction_are_trusted(options):
    assert trace(DIVIDING[0], **options)[1].shape == W.shape


def test_an_example_that_is_transformed_by_itself_may_divide():
    assert trace(DIVIDING[0], size=1, transform=jnp.sign)[1].shape == W.shape


def test_so_may_each_row_of_a_time_major_batch():
    def loss(w, x):
        return jnp.stack([normalized(x[:, i] @ w) for i in range(x.shape[1])]).mean()

    assert trace(loss, jnp.ones((3, 8, 4)), batch_axes=1)[1].shape == W.shape


def test_a_metric_may_divide():
    def loss(w, b):
        return each(w, b).mean(), DIVIDING[0](w, b)

    assert trace(loss, has_aux=True)[1].shape == W.shape


def test_replicas_split_the_batch_unless_the_statistic_is_summed_over_them():
    def summed(w, b):
        return each(w, b).sum() / lax.pmean(b["mask"].sum(), "data")

    with jax.set_mesh(support.make_mesh(data=2)):
        trace(summed, size=None, axis_name="data")
        with pytest.warns(UserWarning, match="divides"):
            trace(DIVIDING[0], size=None, axis_name="data")


@pytest.mark.parametrize("wrap", [lambda tx: tx, optax.chain])
def test_a_window_warns_for_an_unsplit_call_and_names_loss(wrap):
    step = jaccum.train_step(DIVIDING[0], wrap(jaccum.accumulate(optax.sgd(1.0), 2)))
    with pytest.warns(UserWarning, match="divides.*Return a `Loss`"):
        step.lower(W, step.init(W), BATCH)


def test_a_mean_over_rows_added_to_a_mean_over_tokens_warns():
    def loss(w, b):
        return jaccum.reduce_loss(each(w, b), b["mask"]) - 2 * each(w, b).mean()

    line = loss.__code__.co_firstlineno + 1
    with pytest.warns(UserWarning, match=rf":{line}, .*added to a `Loss`.*auto"):
        trace(loss)


@pytest.mark.parametrize(
    "loss",
    [
        lambda w, x, y: jnp.mean((x @ w[:, 0] - y) ** 2),
        lambda w, x, y: jnp.where(y > 0, x @ w[:, 0], 0).mean(),
        lambda w, x, y: jnp.mean(jax.nn.one_hot(y, 8) * (x @ w)),
        lambda w, x, y: (x @ w)[jnp.arange(len(x)), y].mean(),
        lambda w, x, _: jnp.mean((x @ w[:, 0] - BATCH["y"]) ** 2),
    ],
)
def test_labels_left_out_of_the_batch_warn(loss):
    with pytest.warns(UserWarning, match="broadcast against.*`batch_argnums`"):
        trace(loss, BATCH["x"], BATCH["y"], size=1)


def test_an_error_notes_labels_that_were_left_out():
    with pytest.raises(TypeError, match=r"(?s)args\[2\].*8 rows.*`batch_argnums`"):
        trace(lambda w, x, y: jnp.mean(x @ w[:, 0] - y), BATCH["x"], BATCH["y"])


@pytest.mark.parametrize(
    "loss",
    [
        lambda w, x, c: jnp.mean(x @ w * c[None, :, 0]),
        lambda w, x, c: jnp.mean(c @ (x @ w).T),
        lambda w, x, c: jnp.mean(((x @ w)[:, None] - c[None]) ** 2),
        lambda w, x, c: jax.vmap(lambda x: jnp.sum((x @ w - c) ** 2))(x).mean(),
        lambda w, x, c: jax.vmap(lambda c: jnp.sum((x @ w - c) ** 2, 1))(c).mean(),
    ],
)
def test_a_table_that_has_as_many_rows_by_chance_is_silent(loss):
    assert trace(loss, BATCH["x"], jnp.ones((8, 8)), size=1)[1].shape == W.shape


def dropping(derive):
    def loss(w, b, key):
        return jnp.mean(each(w, b) * jax.random.bernoulli(derive(key, b), 0.5, (1, 8)))

    return loss


@pytest.mark.parametrize(
    ("key", "derive"),
    [
        (jax.random.PRNGKey(0), lambda key, _: key),
        (jax.random.split(jax.random.PRNGKey(0)), lambda key, _: key[1]),
        (jnp.array(3), lambda step, _: jax.random.fold_in(jax.random.key(0), step)),
    ],
)
def test_a_raw_key_or_a_seed_that_every_microbatch_shares_warns(key, derive):
    with pytest.warns(UserWarning, match=r"args\[2\].*shares.*`key_argnums`"):
        trace(dropping(derive), BATCH, key)


def test_a_raw_key_that_is_listed_or_folded_with_the_rows_is_silent():
    key = jax.random.PRNGKey(0)
    trace(dropping(lambda key, _: key), BATCH, key, key_argnums=2)
    folded = dropping(lambda key, b: jax.random.fold_in(key, b["y"][0]))
    assert trace(folded, BATCH, key)[1].shape == W.shape


Pair = collections.namedtuple("Pair", "w b")


@pytest.mark.parametrize("params", [{"w": W, "b": 0.0}, [W, [0.5]], Pair(W, 0.0)])
def test_a_python_float_among_the_parameters_warns(params):
    with pytest.warns(UserWarning, match=r"params\S+ is a Python float.*jnp.asarray"):
        trace(lambda _, b: b["x"].mean(), params=params)


def test_a_modules_own_float_is_silent():
    model = {"drop": eqx.nn.Dropout(0.1), "norm": eqx.nn.LayerNorm(4)}
    grads = trace(lambda m, b: jax.vmap(m["norm"])(b["x"]).mean(), params=model)[1]
    assert grads["drop"].p is None


def test_a_failure_of_the_analysis_breaks_nothing(monkeypatch):
    monkeypatch.setattr("jaccum._jaxpr.slips.follow", None)
    assert np.shape(trace(DIVIDING[0])[1]) == W.shape
