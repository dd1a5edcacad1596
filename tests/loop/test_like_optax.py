"""What optax's own tests promise the users of `optax.microbatch`.

Each behaviour holds here, or is a difference that docs/from-optax.md lists.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaccum
from tests import declared
from tests.support import assert_close

ZERO = jnp.zeros(())


X = np.random.default_rng(0).normal(size=(10, 3)).astype("float32")
Y = X[::-1] ** 2 + 1


@pytest.mark.parametrize("size", [1, 3, 10, None])
def test_each_output_has_its_own_rule(size):
    def fun(scale, x, y):
        return {
            "rows": (x * y, scale * x / y),
            "sum": jnp.sum(scale + x, axis=0),
            "mean": (jnp.mean(x), {"y": jnp.mean(y, axis=0)}),
        }

    rules = {"rows": "concat", "sum": "sum", "mean": "mean"}
    split = jaccum.microbatch(
        fun, microbatch_size=size, batch_argnums=(1, 2), out_reduction=rules
    )
    assert_close(split(0.5, X, Y), fun(0.5, X, Y))


def named(a, b, c):
    return jnp.sum(a * b + c)


def keyword_only(a, b, *, c):
    return named(a, b, c)


def variadic(*args, **kwargs):
    return named(*args, **kwargs)


@pytest.mark.parametrize(
    ("fun", "batch", "num_positional"),
    [
        (named, (0, 1, "c"), 3),
        (named, (0, 1, "c"), 0),
        (named, ("c", "a", "b"), 1),
        (keyword_only, (0, 1, "c"), 0),
        (variadic, (0, "b", "c"), 1),
        (variadic, ("a", "b", "c"), 0),
    ],
)
def test_the_batch_is_found_however_it_is_passed(fun, batch, num_positional):
    args = [X, Y, 2 * X]
    keywords = dict(list(zip("abc", args, strict=True))[num_positional:])
    split = jaccum.microbatch(
        fun, microbatch_size=5, batch_argnums=batch, out_reduction="sum"
    )
    assert_close(split(*args[:num_positional], **keywords), named(*args))


def test_the_parameters_may_be_a_keyword():
    def loss(params, x):
        return jnp.mean(jnp.sin(params * x))

    grad_fn = declared.value_and_grad(loss, microbatch_size=5)
    assert_close(grad_fn(params=ZERO, x=X), jax.value_and_grad(loss)(ZERO, X))


@pytest.mark.parametrize(
    ("batch", "axes"), [((0, 1), (0, 1)), ((1, 0), (1, 0)), (("b", "a"), (-1, 0))]
)
def test_axes_follow_the_order_of_the_batchs_arguments(batch, axes):
    split = jaccum.microbatch(
        lambda a, b: b @ a,
        microbatch_size=2,
        batch_argnums=batch,
        batch_axes=axes,
        out_reduction="sum",
    )
    assert_close(split(X, b=Y.T), Y.T @ X)


def over_rows(fun, size, rule):
    return jaccum.microbatch(
        fun, microbatch_size=size, batch_argnums=0, out_reduction=rule
    )


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.int32])
def test_a_sum_keeps_its_dtype(dtype):
    total = over_rows(lambda x: x.sum(0), 2, "sum")(jnp.ones((6, 2), dtype))
    assert (total.dtype, total.tolist()) == (dtype, [6, 6])


def test_microbatches_are_consecutive_rows():
    firsts = over_rows(lambda x: x[0], 3, "stack")(jnp.arange(7))
    assert firsts.tolist() == [0, 3, 6]


def test_vmap_in_microbatches():
    assert_close(over_rows(jax.vmap(jnp.sum), 4, "concat")(X), X.sum(1))


def test_per_example_gradients_are_transformed_and_measured():
    grad = jax.grad(lambda w, x: jnp.sum((w - x) ** 2) / 2)

    def per_example(x):
        grads = jax.vmap(grad, (None, 0))(ZERO, x)
        return jnp.sum(grads**2), jnp.abs(grads)

    actual = over_rows(per_example, 4, ("sum", "concat"))(X)
    assert_close(actual, (np.sum(X.sum(1) ** 2), np.abs(X.sum(1))))


def test_a_traced_number_of_real_rows():
    def loss(w, batch):
        return jaccum.reduce_loss(w * batch[0], batch[1], reduction="sum")

    grad_fn = declared.value_and_grad(loss, microbatch_size=4, skip_empty=True)
    first = jax.jit(lambda n: grad_fn(ZERO, (jnp.arange(16.0), jnp.arange(16) < n))[1])
    assert [first(4), first(12)] == [6, 66]


def test_an_empty_batch_is_refused():
    with pytest.raises(ValueError, match="empty"):
        over_rows(jnp.sum, 2, "sum")(jnp.zeros((0, 4)))


@pytest.mark.parametrize("wrap", [declared.microbatch, declared.value_and_grad])
def test_the_loop_has_a_name_in_a_profile(wrap):
    split = wrap(lambda w, x: jnp.mean(w * x), microbatch_size=2)
    text = jax.jit(split).lower(ZERO, X).as_text(debug_info=True)
    assert "jaccum.microbatches" in text
