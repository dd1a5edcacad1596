import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.lower.models import make_batch
from tests.support import assert_close, assert_same

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
import jaccum.nnx  # noqa: E402 - it needs Flax.

B = make_batch()


class Model(nnx.Module):
    def __init__(self, rate=0.0):
        rngs = nnx.Rngs(0)
        self.embed, self.drop = nnx.Embed(5, 4, rngs=rngs), nnx.Dropout(rate, rngs=rngs)
        self.attend = nnx.MultiHeadAttention(2, 4, decode=False, rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)

    def __call__(self, tokens):
        return self.drop(self.attend(self.embed(tokens)))


def loss(model, b):
    pooled = jnp.sum(model(b["tokens"]) * b["mask"][:, :, None], 1)
    return jnp.mean(jnp.sin(model.norm(pooled)) * b["reward"][:, None]), pooled


def arrays(*objects):
    leaves = jax.tree.leaves(nnx.state(objects))
    return [x for x in leaves if not jnp.issubdtype(x.dtype, jax.dtypes.prng_key)]


def test_value_gradient_and_statistics_are_the_whole_batchs():
    ours, theirs = Model(), Model()
    options = {"microbatch_size": 3, "has_aux": True}
    got = jaccum.nnx.value_and_grad(loss, **options)(ours, B)
    assert_close(got, nnx.jit(nnx.value_and_grad(loss, has_aux=True))(theirs, B), 1e-4)
    assert_close(arrays(ours), arrays(theirs))


def test_train_step():
    ours, theirs = Model(), Model()
    optimizers = [
        nnx.Optimizer(x, optax.sgd(0.1), wrt=nnx.Param) for x in (ours, theirs)
    ]
    options = {"microbatch_size": 3, "has_aux": True}
    jaccum.nnx.train_step(loss, **options)(ours, optimizers[0], B)
    optimizers[1].update(theirs, nnx.jit(nnx.grad(loss, has_aux=True))(theirs, B)[0])
    assert_close(arrays(ours), arrays(theirs), 1e-4)


def test_dropout_draws_the_whole_batchs_masks():
    ours, theirs = Model(0.5), Model(0.5)
    grad_fn = jaccum.nnx.value_and_grad(loss, microbatch_size=3, has_aux=True)
    oracle = nnx.jit(nnx.value_and_grad(loss, has_aux=True))
    for _ in range(2):
        assert_close(grad_fn(ours, B), oracle(theirs, B), 1e-4)


def test_a_window_weighs_by_the_count_of_a_plain_loss():
    def masked(model, b):
        return jnp.sum(model(b["tokens"]).sum(2) ** 2 * b["mask"]) / b["mask"].sum()

    ours, theirs = Model(), Model()
    tx, step = optax.sgd(0.1), jaccum.nnx.train_step(masked, microbatch_size=2)
    optimizer = nnx.Optimizer(ours, jaccum.accumulate(tx, 2), wrt=nnx.Param)
    for rows in (slice(0, 3), slice(3, None)):
        step(ours, optimizer, jax.tree.map(lambda x, rows=rows: x[rows], B))
    nnx.Optimizer(theirs, tx, wrt=nnx.Param).update(theirs, nnx.grad(masked)(theirs, B))
    assert_close(arrays(ours), arrays(theirs), 1e-4)


def test_a_stream_differs_by_row_and_call_and_not_by_pass():
    def dropped(model, x):
        kept = model.drop(x)
        return jnp.std(kept * model.norm.scale[0]), kept

    model, x = Model(0.5), jnp.ones((6, 64))
    options = {"microbatch_size": 2, "has_aux": True}
    grad_fn = jaccum.nnx.value_and_grad(dropped, **options)
    ((value, first), grads), ((_, second), _) = grad_fn(model, x), grad_fn(model, x)
    assert len(np.unique(np.concatenate([first, second]), axis=0)) == 12
    assert_close((value, grads["norm"]["scale"][0]), (first.std(),) * 2)


def test_check_changes_nothing():
    model = Model()
    before = arrays(model)
    assert jaccum.nnx.check(loss, model, B, has_aux=True) < 1e-4
    with pytest.raises(ValueError, match="Leave `reduction` out"):
        jaccum.nnx.check(
            loss, model, B, has_aux=True, reduction="mean", aux_reduction="concat"
        )
    assert_same(arrays(model), before)


def test_check_passes_with_dropout_unless_a_reduction_is_declared():
    def mean(model, b):
        return jnp.mean(model(b["tokens"]) ** 2)

    model = Model(0.5)
    assert jaccum.nnx.check(mean, model, B) < 1e-5
    with pytest.raises(ValueError, match="turn the randomness off"):
        jaccum.nnx.check(mean, model, B, reduction="mean")


@pytest.mark.parametrize(
    "choose", [lambda x: x, lambda x: x.__call__], ids=["module", "method"]
)
def test_a_module_as_the_function_has_its_weights_of_today(choose):
    model = nnx.Sequential(
        nnx.Linear(3, 2, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(1))
    )
    x = jnp.arange(12.0).reshape(4, 3)
    predict = jaccum.microbatch(choose(model), microbatch_size=2, batch_argnums=0)
    with pytest.raises(ValueError, match=r"in place.*model\.eval\(\)"):
        predict(x)
    model.eval()
    for _ in range(2):
        assert_close(predict(x), model(x))
        model.layers[0].kernel[...] += 1
