"""Keywords whose loss no other test would notice. `tests/faults.py` finds them."""

import jax
import jax.numpy as jnp
import optax
import pytest

import jaccum
from tests import support

ZERO = jnp.zeros(())


def test_where_drops_a_gradient():
    assert jaccum.apply(jaccum.init(ZERO), 1.0, where=False).count == 0


def test_an_axis_name_makes_the_state_a_checked_loops_carry():
    def total(grads):
        state = jaccum.init(ZERO, axis_name="data")
        return jax.lax.scan(lambda s, g: (jaccum.apply(s, g), None), state, grads)[
            0
        ].sum

    assert support.MAPS["checked"](total)(jnp.ones((4, 3))).tolist() == [3] * 4


def test_the_blocking_accumulator_sums_in_its_dtype():
    acc = jaccum.ConditionalAccumulator(ZERO, dtype=jnp.bfloat16, reduction="sum")
    acc.apply_grad(256.0)
    acc.apply_grad(1.0)
    assert acc.take_grad(2, 60) == 256


@pytest.mark.parametrize(
    ("options", "update", "runs"),
    [({}, 257, 3), ({"dtype": jnp.bfloat16}, 256, 3), ({"skip_empty": True}, 257, 2)],
)
def test_a_step_passes_its_options_on(options, update, runs):
    def loss(w, sign, x):
        return jaccum.reduce_loss(sign * w * x, x > 0, reduction="sum"), 1

    step = jaccum.train_step(
        loss,
        optax.sgd(1.0),
        microbatch_size=1,
        batch_argnums=2,
        has_aux=True,
        aux_reduction="sum",
        **options,
    )
    w, _, (_, count) = step(ZERO, step.init(ZERO), -1, jnp.array([256.0, 0, 1]))
    assert (w, count) == (update, runs)
