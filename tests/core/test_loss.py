import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaccum

LOSSES = np.array([[1.0, 2], [4, 8]], "float32")


@pytest.mark.parametrize(
    ("weights", "total", "weight"),
    [
        (None, 15, 4),
        (2, 30, 8),
        (np.array([1, 3]), 39, 8),  # One for each row, not for each column.
        (np.array([[1, 3]]), 35, 8),
        (np.array([[True, False], [False, True]]), 9, 2),
    ],
)
def test_weights_line_up_with_the_leading_axes(weights, total, weight):
    mean = jaccum.reduce_loss(LOSSES, weights)
    assert (mean.value, mean.weight) == (total / weight, weight)
    summed = jaccum.reduce_loss(LOSSES, weights, reduction="SUM")
    assert (summed.value, summed.weight) == (total, weight)


def test_a_total_weight_of_zero_gives_zero_and_a_zero_gradient():
    value, grad = jax.value_and_grad(
        lambda x: jaccum.reduce_loss(x, jnp.zeros(2)).value
    )(jnp.array([1.0, jnp.nan]))
    assert (value, grad.tolist()) == (0, [0, 0])


def test_narrow_losses_reduce_in_float32():
    loss = jaccum.reduce_loss(jnp.full(4096, 30_000, jnp.float16))
    assert (loss.value.dtype, loss.weight) == (jnp.float32, 4096)
    assert loss.value == pytest.approx(30_000)


def test_scalars_keep_the_weight():
    loss = jaccum.reduce_loss(jnp.array([1.0, 3]))
    results = [
        loss * 3,
        np.float32(3) * loss,
        jnp.array(3) * loss,
        loss / 4,
        1 + loss,
        loss - 1,
    ]
    assert [float(x) for x in results] == [6, 6, 6, 0.5, 3, 1]
    assert all(x.weight == 2 and x.reduction == "mean" for x in results)


def test_the_reduction_is_static_and_belongs_to_the_loss():
    summed = jax.jit(lambda x: 2 * jaccum.reduce_loss(x, reduction="sum"))(LOSSES)
    mean = jaccum.reduce_loss(LOSSES)
    reductions = map(jaccum.get_loss_reduction, (summed, mean, 1.0, None))
    assert list(reductions) == ["sum", "mean", "sum", "sum"]


def test_replica_loss_leaves_sums_and_scalars_unscaled():
    def losses(x):
        summed = jaccum.reduce_loss(x, reduction="sum")
        return [jaccum.replica_loss(loss, "i") for loss in (summed, x.sum())]

    assert [x.tolist() for x in jax.vmap(losses, axis_name="i")(LOSSES)] == [
        [3, 12]
    ] * 2


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: (x + x).weight, ValueError, "2 terms.*one call"),
        (lambda x: x * np.ones(2), TypeError, "scalars only"),
        (lambda x: jaccum.Loss(1.0, 1, "sum") + 1, TypeError, "once per microbatch"),
        (lambda x: jaccum.reduce_loss(LOSSES, np.ones(3)), ValueError, "leading axes"),
        (lambda x: jaccum.reduce_loss(LOSSES[0], LOSSES), ValueError, "leading axes"),
        (lambda x: jaccum.reduce_loss(LOSSES, -LOSSES), ValueError, "negative"),
    ],
)
def test_wrong_combinations_give_the_recipe(call, error, message):
    with pytest.raises(error, match=message):
        call(jaccum.reduce_loss(LOSSES))


def test_a_loss_is_printed_and_compared_as_its_value():
    loss = jaccum.reduce_loss(jnp.array([1.0, 2.0]))
    assert f"{loss:.2f} {loss + loss:5.1e} {round(loss / 7, 2)}" == "1.50 3.0e+00 0.21"
    assert f"{loss}" == str(loss)
    assert 1 < loss <= 1.5 <= loss < loss + loss
    assert np.float32(2) > loss > jnp.ones(())
    assert np.isfinite(loss)
    assert not np.isnan(loss)


def test_a_numpy_scalar_on_the_left_keeps_the_weight():
    loss, two = jaccum.reduce_loss(jnp.array([1.0, 2.0])), np.float32(2)
    results = two * loss, two + loss, two - loss, np.divide(loss, two)
    assert [(x.value, x.weight) for x in results] == [
        (3, 2),
        (3.5, 2),
        (0.5, 2),
        (0.75, 2),
    ]
    assert two != loss


@pytest.mark.parametrize(
    "use", [jnp.isfinite, jnp.isnan, jnp.exp, np.exp, lambda x: jnp.where(True, x, 0)]
)
def test_a_function_of_arrays_names_the_value(use):
    with pytest.raises(TypeError, match=r"`loss\.value`"):
        use(jaccum.reduce_loss(jnp.ones(2)))
