import contextlib
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaccum
from tests import support
from tests.lower import lengths, models
from tests.lower.models import assert_exact, auto, make_params, shapes, whole
from tests.support import assert_close, make_mesh

P = make_params() | {"positions": jnp.sin(jnp.arange(32.0)).reshape(8, 4)}
LENGTHS = np.array([1, 8, 2, 4, 2, 1, 3, 7, 4, 2, 2, 1, 5])
B = models.make_batch(13, length=8) | {
    "mask": np.float32(np.arange(8) < LENGTHS[:, None])
}
TRIM = jaccum.Trim(lambda b: b["mask"], halvings=2)
KEY = jax.random.key(0)


def hidden(p, b):
    x = p["table"][b["tokens"]] + p["positions"][: b["tokens"].shape[1]][None]
    return models.encode(p, jnp.cumsum(x, 1)) * b["mask"][:, :, None]


def noisy(p, b):
    h = hidden(p, b)
    keys = jax.random.split(KEY, len(h))
    each = jax.vmap(lambda key: jax.random.normal(key, h.shape[1:]))(keys)
    noise = each + jax.random.normal(KEY, h.shape) + jax.random.normal(KEY, h.shape[1:])
    return jnp.mean((h * noise) ** 2)


def whitened(p, b):
    weights = b["tokens"] - b["tokens"].mean(0)[None]
    return jnp.std(hidden(p, b).sum(-1).ravel() * weights.ravel())


def scores(p, b):
    return hidden(p, b).sum(-1) - 1


def filled(p, b, fill):
    return jnp.where(b["mask"] > 0, scores(p, b), fill)


LOSSES = {
    "masked mean": lambda p, b: jnp.sum(hidden(p, b) ** 2) / b["mask"].sum(),
    "mean over positions": lambda p, b: jnp.mean(hidden(p, b) ** 2),
    "a number made of the length": lambda p, b: jnp.sum(
        hidden(p, b) / jnp.sqrt(jnp.maximum(b["mask"].shape[1], 1))
    ),
    "mean of means": lambda p, b: jnp.std(hidden(p, b).mean(1)),
    "by position": lambda p, b: jnp.sum(hidden(p, b).sum(0) ** 2) / 99,
    "penalty on positions": lambda p, b: (
        jnp.std(hidden(p, b)) + jnp.sum(p["positions"][: b["mask"].shape[1]] ** 2)
    ),
    "closed-over key": noisy,
    "early results": whitened,
    "the length as an argument": lambda p, b: jax.checkpoint(lambda h, n: h.sum() / n)(
        hidden(p, b), b["mask"].size
    ),
    # Zeros will not do for the positions that these have filled.
    "filled with -inf": lambda p, b: jax.nn.logsumexp(filled(p, b, -jnp.inf) / 2),
    "filled with NaN": lambda p, b: jnp.nanmedian(filled(p, b, jnp.nan)),
    "filled by adding": lambda p, b: jax.nn.logsumexp(
        scores(p, b) - 1e9 * (1 - b["mask"])
    ),
    "masked after a logarithm": lambda p, b: jnp.sum(
        jnp.sort(jnp.log(jnp.exp(scores(p, b)) * (b["tokens"] + 1)) * b["mask"], 0)[-3:]
    ),
    "filled and shifted": lambda p, b: jax.nn.logsumexp(filled(p, b, -9.0)[:, :-1]),
    "filled before the parameters": lambda p, b: jnp.sum(
        hidden(p, b) * jnp.nanmedian(filled(P, b, jnp.nan))
    ),
    "filled inside rowwise": lambda p, b: jax.nn.logsumexp(
        jaccum.rowwise()(filled)(p, b, -jnp.inf)
    ),
}


@pytest.mark.grid(name=[next(iter(LOSSES)), "filled with -inf"])
@pytest.mark.parametrize("name", LOSSES)
def test_losses(name):
    assert_exact(LOSSES[name], P, B, size=2, trim=TRIM)
    made = shapes(auto(LOSSES[name], 2, trim=TRIM), P, B, primitive="tanh")
    assert {shape[:2] for shape in made} == {(8, 2), (4, 4), (2, 8), (1, 8)}


def test_padding_on_the_left_and_results_at_full_length():
    def loss(p, b):
        z = models.logits(p, b) * b["mask"][:, :, None]
        z *= jax.random.normal(KEY, z.shape)
        return jnp.std(z.mean(0)), z

    batch = B | {"mask": B["mask"][:, ::-1]}
    trim = jaccum.Trim(lambda b: b["mask"], halvings=1, side="left")
    assert_exact(loss, P, batch, size=2, trim=trim, has_aux=True)


def test_microbatch():
    def total(wrap, p):
        return jnp.sum(
            wrap(lambda p, b: hidden(p, b) / b["mask"].sum(0)[:, None])(p, B) ** 2
        )

    def split(fun):
        return jaccum.microbatch(
            fun, microbatch_size=2, out_reduction="auto", trim=TRIM
        )

    grad_fn = jax.jit(jax.value_and_grad(total, 1), static_argnums=0)
    assert_close(grad_fn(split, P), grad_fn(lambda f: f, P))


def test_a_window_on_a_mesh():
    loss, batch = LOSSES["mean over positions"], jax.tree.map(lambda x: x[:12], B)
    tx = jaccum.accumulate(optax.sgd(1.0), 1, axis_name="data")
    step = jaccum.train_step(loss, tx, microbatch_size=2, reduction="auto", trim=TRIM)
    with jax.set_mesh(make_mesh(data=2)):
        params = step(P, step.init(P), batch)[0]
    assert_close(params, optax.tree.sub(P, whole(loss)(P, batch)[1]))


@pytest.mark.slow
def test_positions_that_are_merged_where_rows_meet():
    def loss(p, b):
        return jnp.mean(jnp.diff(hidden(p, b).ravel()) ** 2)

    assert_exact(loss, P, B, size=2, trim=TRIM)


def test_a_fill_on_the_left_is_kept():
    def loss(p, b):
        x = models.logits(p, b).sum(-1)
        return jax.nn.logsumexp(jnp.where(b["mask"] > 0, x, -9.0)[:, 1:])

    trim = jaccum.Trim(lambda b: b["mask"], halvings=1, side="left")
    assert_exact(loss, P, B | {"mask": B["mask"][:, ::-1]}, size=2, trim=trim)


def with_own_keys(h):
    def row(key, h):
        return h * jax.random.normal(key, h.T.shape).T

    keys = jax.vmap(jax.random.key)(jnp.int32(h[:, 0, 0] > 0))
    return jax.vmap(row)(keys, h)


@pytest.mark.parametrize("inside", [lambda h: h.mean(1), with_own_keys])
def test_rowwise_code_that_uses_the_length_is_not_trimmed(inside):
    def loss(p, b):
        return jnp.sum(jaccum.rowwise()(inside)(hidden(p, b)))

    with pytest.warns(UserWarning, match=r"test_trim.py:\d+.*cuts nothing"):
        assert_exact(loss, P, B, size=2, trim=TRIM)


def test_a_model_that_takes_one_length_is_refused():
    def loss(p, b):
        return jnp.std(p["table"][b["tokens"]] + p["positions"])

    with pytest.raises(ValueError, match=r"args\[1\]\['tokens'\].*axes="):
        auto(loss, 2, trim=TRIM)(P, B)


def halved(side="right", mask=lambda b: b["mask"]):
    return jaccum.Trim(mask, halvings=1, side=side)


def assert_cut(fun, *args, trim, **options):
    """Exact, and the model's `tanh` runs on two rows of four positions."""
    grad_fn = jaccum.value_and_grad(fun, microbatch_size=1, trim=trim, **options)
    assert_close(grad_fn(*args), whole(fun)(*args), 1e-4)
    assert (2, 4) in {x[:2] for x in shapes(grad_fn, *args, primitive="tanh")}


def expecting(name, side):
    if side in lengths.NOT_CUT.get(name, ()):
        return pytest.warns(UserWarning, match=r"lengths.py:\d+.*cuts nothing")
    return contextlib.nullcontext()


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", lengths.NOT_CUT)
def test_what_cannot_be_followed_is_not_cut(name, side):
    grad_fn = auto(lengths.loss(name), 1, trim=halved(side))
    with expecting(name, side):
        jax.eval_shape(grad_fn, lengths.PARAMS, lengths.make_batch(side))


@pytest.mark.slow
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", lengths.STEPS)
def test_each_use_of_the_length(name, side):
    args = lengths.PARAMS, lengths.make_batch(side)
    with expecting(name, side):
        assert_exact(lengths.loss(name), *args, size=1, tol=1e-4, trim=halved(side))


USES = ["table", "arange", "NumPy table", "noise", "count of padding", "last value"]
USES += ["reversed", "centered", "shared noise", "length in an array"]


@pytest.mark.grid(side=["left"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_many_uses_of_the_length_at_once(side):
    fun = lengths.loss(*USES, ending="by position")
    assert_cut(fun, lengths.PARAMS, lengths.make_batch(side), trim=halved(side))


@pytest.mark.grid(seed=[0])
@pytest.mark.parametrize("seed", range(8))
def test_a_generated_loss_is_right_or_not_cut(seed):
    steps, ending, side = lengths.generate(seed)
    fun, batch = lengths.loss(*steps, ending=ending), lengths.make_batch(side)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        assert_exact(fun, lengths.PARAMS, batch, size=1, tol=2e-4, trim=halved(side))


@pytest.mark.grid(way=["window"])
@pytest.mark.parametrize("way", ["window", "skip_empty", "microbatch", "mesh", "pmap"])
def test_the_length_is_the_full_one_however_the_loss_is_run(way):
    fun = lengths.loss("table", "arange", "reversed", "sum of ones", "last value")
    p, batch, trim = lengths.PARAMS, lengths.make_batch("left"), halved("left")
    options, expected = {"microbatch_size": 1, "trim": trim}, whole(fun)(p, batch)[1]
    if way == "window":
        step = jaccum.train_step(fun, jaccum.accumulate(optax.sgd(1.0), 2), **options)
        params, state = p, step.init(p)
        for rows in (slice(3), slice(3, 6)):
            params, state, _ = step(
                params, state, {k: x[rows] for k, x in batch.items()}
            )
        found = optax.tree.sub(p, params)
    elif way == "skip_empty":
        found = jaccum.value_and_grad(fun, skip_empty=True, **options)(p, batch)[1]
    elif way == "microbatch":
        found = jax.jit(jax.grad(jaccum.microbatch(fun, **options)))(p, batch)
    elif way == "mesh":
        with jax.set_mesh(make_mesh(data=2)):
            found = jaccum.value_and_grad(fun, axis_name="data", **options)(p, batch)[1]
    else:
        grad_fn = jaccum.value_and_grad(fun, axis_name="data", **options)
        halves = {k: x.reshape(2, 3, -1) for k, x in batch.items()}
        each = jax.pmap(lambda b: grad_fn(p, b)[1], "data")(halves)
        found = support.replica(each)
    assert_close(found, expected, 1e-4)


@pytest.mark.slow
def test_the_padding_counts_under_a_mask_that_trim_does_not_know():
    def loss(p, b):
        return jnp.std((jnp.tanh(p["w"] * b["x"]) + 1) * b["scored"])

    batch = lengths.make_batch("right")
    assert_cut(loss, lengths.PARAMS, batch | {"scored": batch["mask"]}, trim=halved())


@pytest.mark.grid(reduction=["mean"])
@pytest.mark.parametrize("reduction", ["auto", "mean"])
def test_widths_that_equal_the_length_are_not_cut(reduction):
    def loss(w, b):
        mixed = jnp.einsum("nst,ntd->nsd", b["pairs"], b["x"]) @ w
        each = jnp.tanh(mixed + b["features"].sum(1, keepdims=True))
        return jnp.mean(jnp.sum(each * b["mask"], 1))

    mask, rng = lengths.make_batch("right")["mask"], np.random.default_rng(0)
    x = rng.normal(size=(6, 8, 8)).astype("float32") / 4
    batch = {"mask": mask, "pairs": mask[:, None] * mask[..., None], "x": x}
    batch["features"] = x[:, 0]
    assert_cut(loss, x[0, 0], batch, trim=halved(), reduction=reduction)


def test_other_arguments_with_rows_are_cut():
    def loss(w, tokens, targets, mask):
        errors = jnp.tanh(w * tokens + jnp.arange(tokens.shape[1])[None] / 8) - targets
        return jnp.sum(errors**2 * mask) / mask.sum()

    batch = lengths.make_batch("left")
    args = jnp.ones(()), np.int32(batch["mask"] * 2), batch["x"], batch["mask"]
    trim = halved("left", lambda tokens: tokens != 0)
    assert_cut(loss, *args, trim=trim)
    with pytest.raises(ValueError, match="`batch_argnums`"):
        auto(lambda w, tokens: loss(w, tokens, *args[2:]), 1, trim=trim)(*args[:2])


@pytest.mark.parametrize("uses_lengths", [False, True])
def test_a_mask_that_is_made_of_lengths_finds_the_positions(uses_lengths):
    def mask(b):
        return jnp.arange(b["x"].shape[1])[None] < b["lengths"][:, None]

    def loss(w, b):
        h = jnp.tanh(w * b["x"])
        return jnp.mean(h, where=mask(b) if uses_lengths else b["mask"] > 0)

    batch = lengths.make_batch("right") | {"lengths": lengths.LENGTHS}
    grad_fn = auto(loss, 1, trim=halved(mask=mask))
    assert (2, 4) in shapes(grad_fn, jnp.ones(()), batch, primitive="tanh")


@pytest.mark.parametrize("recurrent", [False, True])
def test_flax_layers_are_cut(recurrent):
    nn = pytest.importorskip("flax.linen", exc_type=ImportError)

    class Model(nn.Module):
        @nn.compact
        def __call__(self, b):
            x, mask = jnp.tanh(b["x"])[..., None], b["mask"]
            if recurrent:
                both = nn.Bidirectional(*(nn.RNN(nn.GRUCell(2)) for _ in range(2)))
                x = both(x, seq_lengths=jnp.int32(mask.sum(1)))
            else:
                allowed = nn.make_causal_mask(mask) * nn.make_attention_mask(mask, mask)
                x = nn.MultiHeadDotProductAttention(1)(x, mask=allowed)
            return jnp.mean(x.sum(-1) * mask)

    batch = lengths.make_batch("right")
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        params = jax.eval_shape(Model().init, KEY, batch)
        grad_fn = auto(Model().apply, 1, trim=halved())
        assert (2, 4) in shapes(grad_fn, params, batch, primitive="tanh")
