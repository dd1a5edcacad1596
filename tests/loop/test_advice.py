"""What a call says about arguments that were probably meant otherwise."""

import collections

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest

from tests import declared

W = jnp.ones((4, 8))
BATCH = {"x": jnp.ones((8, 4)), "y": jnp.zeros(8, int)}


def trace(fun, *args, params=W):
    grad_fn = declared.value_and_grad(fun, microbatch_size=2)
    return jax.eval_shape(lambda: grad_fn(params, *args or (BATCH,)))


def test_an_error_notes_labels_that_were_left_out():
    with pytest.raises(TypeError, match=r"(?s)args\[2\].*8 rows.*`batch_argnums`"):
        trace(lambda w, x, y: jnp.mean(x @ w[:, 0] - y), BATCH["x"], BATCH["y"])


Pair = collections.namedtuple("Pair", "w b")


@pytest.mark.parametrize("params", [{"w": W, "b": 0.0}, [W, [0.5]], Pair(W, 0.0)])
def test_a_python_float_among_the_parameters_has_a_gradient(params):
    grads = trace(lambda _, b: b["x"].mean(), params=params)[1]
    assert jax.tree.structure(grads) == jax.tree.structure(params)


def test_a_modules_own_float_is_a_constant():
    model = {"drop": eqx.nn.Dropout(0.1), "norm": eqx.nn.LayerNorm(4)}
    grads = trace(lambda m, b: jax.vmap(m["norm"])(b["x"]).mean(), params=model)[1]
    assert grads["drop"].p is None
