import functools
import inspect
import re

import jax
import jax.numpy as jnp
import optax
import pytest

import jaccum
from tests.lower import models
from tests.lower.models import make_batch, make_params, token_losses, whole
from tests.support import make_mesh

P, B = make_params(), make_batch(4)
KEY = jax.random.key(0)
declared = functools.partial(jaccum.check, reduction="mean")


def line_of(fun, offset=1):
    return f"{inspect.getsourcefile(fun)}:{inspect.getsourcelines(fun)[1] + offset}\\b"


@pytest.mark.parametrize(
    ("loss", "options"),
    [
        (models.plain_mean, {}),
        (models.weighted, {"sparse": {k: k == "table" for k in P}}),
        (models.advantages, {"microbatch_size": 3}),
    ],
)
def test_a_loss_that_splits(loss, options):
    error = jaccum.check(loss, P, B, **options)
    assert isinstance(error, float)
    assert error < 1e-5


def test_the_error_is_the_gradients_relative_one():
    expected = whole(models.masked_mean)(P, B)[1]
    split = jaccum.value_and_grad(
        models.masked_mean, microbatch_size=1, reduction="mean"
    )
    errors = optax.tree.sub(split(P, B)[1], expected)
    error = float(optax.tree.norm(errors) / optax.tree.norm(expected))
    worst = max(errors, key=lambda k: jnp.linalg.norm(errors[k].ravel()))
    assert declared(models.masked_mean, P, B, tolerance=1) == pytest.approx(error, 1e-4)
    with pytest.raises(
        ValueError, match=re.escape(f"{error:.2g}, most of all in params['{worst}']")
    ):
        declared(models.masked_mean, P, B)


def noisy(p, b, key=KEY):
    return jnp.mean(token_losses(p, b) * jax.random.uniform(key, b["mask"].shape))


def counts_rows(p, b):
    return jnp.mean(token_losses(p, b) * jnp.arange(len(b["mask"]))[:, None])


def normalized_terms(p, b):
    losses = token_losses(p, b)
    losses -= losses.mean(0) / 2
    return jaccum.reduce_loss(losses**2, b["mask"])


def added_mean(p, b):
    return models.weighted(p, b) + jnp.mean(models.logits(p, b) ** 2)


def promised(p, b):
    with jaccum.rowwise():
        total = jnp.cumsum(b["reward"] * p["scale"])
    return total.mean()


clip = jax.custom_vjp(lambda x: x)
clip.defvjp(lambda x: (x, None), lambda _, g: (g / jnp.linalg.norm(g),))

NO_MEANS = {
    "mask": models.masked_mean,
    "advantages": models.advantages,
    "negatives": models.in_batch_negatives,
    "inside a Loss": normalized_terms,
    "beside a Loss": added_mean,
    "rule": lambda p, b: clip(token_losses(p, b)).mean(),
    "sum": lambda p, b: token_losses(p, b).sum(),
    "shared key": noisy,
    "positions": counts_rows,
}


@pytest.mark.grid(name=["mask", "shared key"])
@pytest.mark.parametrize("name", NO_MEANS)
def test_a_reduction_that_is_not_true(name):
    with pytest.raises(ValueError, match="Leave `reduction` out"):
        declared(NO_MEANS[name], P, B)
    assert jaccum.check(NO_MEANS[name], P, B) < 1e-4


def test_other_causes():
    def signs(grads):
        return jax.tree.map(jnp.sign, grads)

    with pytest.raises(ValueError, match=f"rowwise.*{line_of(promised, 2)}"):
        jaccum.check(promised, P, B)
    with pytest.raises(ValueError, match="`transform`"):
        jaccum.check(models.plain_mean, P, B, transform=signs)


def test_aux_is_compared_too():
    def loss(p, b):
        return models.plain_mean(p, b), {"top": b["reward"].max()}

    with pytest.raises(ValueError, match=r"aux\['top'\] differs"):
        declared(loss, P, B, has_aux=True)


def test_a_value_that_differs_where_the_gradient_does_not():
    with pytest.raises(ValueError, match="The value is"):
        declared(lambda p, b: models.plain_mean(p, b) + b["reward"].std(), P, B)


@pytest.mark.parametrize("reduction", ["mean", "auto"])
def test_listed_keys(reduction):
    with pytest.raises(ValueError, match="turn the randomness off"):
        jaccum.check(noisy, P, B, KEY, key_argnums=2, reduction=reduction)


def test_state_that_the_loss_reads():
    def loss(p, b, scale):
        return scale * models.plain_mean(p, b), scale / 2

    with pytest.raises(ValueError, match="Leave `carry_state` out"):
        jaccum.check(loss, P, B, 1.0, state_argnum=2, carry_state=True)
    assert jaccum.check(loss, P, B, 1.0, state_argnum=2) < 1e-5


@pytest.mark.parametrize("reduction", ["mean", "auto"])
def test_a_model_that_reads_its_padding(reduction):
    def loss(p, b):
        losses = token_losses(p, b)
        return jaccum.reduce_loss(losses * losses.sum(1, keepdims=True), b["mask"])

    batch = make_batch(4, length=4) | {"mask": jnp.tri(4)}
    options = {"trim": jaccum.Trim(lambda b: b["mask"]), "reduction": reduction}
    assert jaccum.check(models.weighted, P, batch, **options) < 1e-5
    with pytest.raises(ValueError, match="reads its padding"):
        jaccum.check(loss, P, batch, **options)


@pytest.mark.parametrize(("lengths", "size"), [([1, 3, 3, 4], 1), ([1, 1, 2, 2], 3)])
def test_a_batch_that_trim_cuts_nothing_off_warns(lengths, size):
    batch = make_batch(4, length=4) | {"mask": jnp.tri(4)[jnp.array(lengths) - 1]}
    trim = jaccum.Trim(lambda b: b["mask"])
    with pytest.warns(UserWarning, match="`trim` cuts nothing"):
        jaccum.check(models.weighted, P, batch, microbatch_size=size, trim=trim)


def test_the_tolerance_follows_the_dtypes():
    def narrow(p, b):
        return jnp.float32(token_losses(jax.tree.map(jnp.bfloat16, p), b)).mean()

    assert 1e-4 < jaccum.check(narrow, P, B) < 5e-2
    with pytest.raises(ValueError, match="rounding"):
        jaccum.check(narrow, P, B, tolerance=1e-4)


@pytest.mark.parametrize("reduction", ["mean", "auto"])
def test_a_loss_with_a_collective_on_a_mesh(reduction):
    def loss(p, b):
        count = jax.lax.pmean(b["mask"].sum(), "data")
        return jnp.sum(token_losses(p, b) * b["mask"]) / count

    with jax.set_mesh(make_mesh(data=2)):
        options = {"microbatch_size": 2, "axis_name": "data", "reduction": reduction}
        assert jaccum.check(loss, P, B, **options) < 1e-5


def test_a_reference_is_left_as_it_was():
    calls = jax.new_ref(jnp.zeros(()))

    def loss(p, b):
        calls[...] += 1
        return models.plain_mean(p, b)

    jaccum.check(loss, P, B)
    assert calls[...] == 0


def test_what_cannot_be_checked():
    with pytest.warns(UserWarning, match="nothing to split"):
        jaccum.check(models.masked_mean, P, B, microbatch_size=4)
    with pytest.raises(ValueError, match="not finite"):
        jaccum.check(lambda p, b: models.plain_mean(p, b) / 0, P, B)
    with pytest.raises(ValueError, match="`tolerance`"):
        jaccum.check(models.plain_mean, P, B, tolerance=-1)
    with pytest.raises(TypeError, match="outside `jit`"):
        jax.jit(lambda p: jaccum.check(models.plain_mean, p, B))(P)
