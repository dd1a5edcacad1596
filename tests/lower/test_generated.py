import jax
import optax
import pytest

import jaccum
from tests.lower import generated
from tests.lower.models import assert_exact, whole
from tests.support import assert_close, by_replica, replica


@pytest.mark.grid(seed=range(2))
@pytest.mark.parametrize("seed", range(24))
def test_value_and_grad(seed):
    loss, args, size, _ = generated.draw(seed)
    assert_exact(loss, *args, size=size, tol=2e-4, has_aux=True, optimize=seed % 6 > 0)


@pytest.mark.grid(seed=[24])
@pytest.mark.parametrize("seed", range(24, 30))
def test_microbatch_and_its_derivative(seed):
    loss, args, size, _ = generated.draw(seed)
    split = jaccum.microbatch(loss, microbatch_size=size)
    got = jax.jit(jax.value_and_grad(split, has_aux=True))(*args)
    assert_close(got, whole(loss, has_aux=True)(*args), 2e-4)


def in_a_window(seed):
    loss, (params, batch), size, _ = generated.draw(seed, in_parts=True)
    tx, options = jaccum.accumulate(optax.sgd(1.0), 2), {"has_aux": True}
    step = jaccum.train_step(loss, tx, microbatch_size=size, **options)
    carry = params, tx.init(params)
    for rows in (slice(0, 2), slice(2, None)):
        carry = step(*carry, {k: x[rows] for k, x in batch.items()})[:2]
    (value, _), grads = whole(loss, **options)(params, batch)
    found = carry[1].value, optax.tree.sub(params, carry[0])
    assert_close(found, (value, grads), 2e-4)


def on_replicas(seed):
    loss, (params, batch), size, _ = generated.draw(seed, in_parts=True)
    grad_fn = jaccum.value_and_grad(
        loss, microbatch_size=size, has_aux=True, axis_name="data"
    )
    mapped = jax.jit(jax.vmap(grad_fn, (None, 0), axis_name="data"))
    found = replica(mapped(params, by_replica(batch, 2)))
    assert_close(found, whole(loss, has_aux=True)(params, batch), 2e-4)


def is_served(run, seed):
    try:
        run(seed)
    except ValueError as error:
        if 'reduction="' not in str(error):
            raise
        return False
    return True


@pytest.mark.grid(first=[0])
@pytest.mark.parametrize("first", range(0, 24, 6))
@pytest.mark.parametrize("run", [in_a_window, on_replicas])
def test_a_batch_in_parts_is_exact_or_refused(run, first):
    served = [is_served(run, seed) for seed in range(first, first + 6)]
    assert any(served)
