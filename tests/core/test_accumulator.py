import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaccum
from tests import support


def test_each_leaf_is_summed_in_its_own_dtype():
    params = {"a": jnp.zeros(()), "rest": [jnp.zeros(()), jnp.zeros(())]}
    state = jaccum.init(params, dtype={"a": None, "rest": jnp.bfloat16})
    for value in (256.0, 1.0):  # bfloat16 has no 257.
        state = jaccum.apply(state, {"a": value, "rest": [value, value]})
    assert jaccum.take(state, reduction="sum")[0] == {"a": 257, "rest": [256, 256]}
    with pytest.raises(ValueError, match="`dtype` does not match"):
        jaccum.init(params, dtype={"b": None})


def test_a_weight_of_zero_has_its_derivative():
    def mean(weight):
        state = jaccum.apply(jaccum.init(0.0), 1.0, weight=2.0)
        return jaccum.take(jaccum.apply(state, 7.0, weight=weight))[0]

    assert jax.grad(mean)(0.0) == pytest.approx((7 - 1) / 2)


def test_a_weight_warns_only_where_it_can_overflow_the_sum():
    state = jaccum.init({"w": 0.0}, dtype=jnp.float16)
    for weight in (None, 0, 0.5):
        jaccum.apply(state, {"w": 20.0}, weight=weight)
    jaccum.apply(jaccum.init(0.0, dtype=jnp.bfloat16), 20.0, weight=4096)
    for weight in (4096, jnp.array(4096)):
        with pytest.warns(UserWarning, match=r"grads\['w'\].*float16.*bfloat16"):
            jaccum.apply(state, {"w": 20.0}, weight=weight)


def test_a_traced_count_a_hair_over_an_integer_is_that_integer():
    state = jaccum.apply(jaccum.init(0.0), 1.0)
    assert jaccum.take(state, jnp.float32(1.0000002))[1]
    assert not jaccum.take(state, jnp.float32(1.001))[1]


@pytest.mark.parametrize("on_mesh", [False, True])
def test_defaults_pass_the_transfer_guard_and_host_data_does_not(on_mesh):
    place = jax.NamedSharding(support.make_mesh(data=4), jax.P()) if on_mesh else None
    state, grad = jax.device_put((jaccum.init(jnp.zeros(2)), jnp.ones(2)), place)
    on_host = jax.device_get(state)
    with jax.transfer_guard("disallow"):
        taken, _, _ = jaccum.take(jaccum.apply(state, grad))
        with pytest.raises(jax.errors.JaxRuntimeError, match="host-to-device"):
            jaccum.take(on_host)
    np.testing.assert_array_equal(taken, [1, 1])


def test_the_state_stays_in_host_memory():
    host = jax.NamedSharding(
        support.make_mesh(data=1), jax.P(), memory_kind="pinned_host"
    )
    state = jax.device_put(jaccum.init(jnp.zeros(2)), host)

    def window(state):
        return jaccum.take(
            jaccum.apply(jaccum.apply(state, np.ones(2)), np.full(2, 3.0))
        )

    np.testing.assert_array_equal(window(state)[0], [2, 2])
    assert support.memory_spaces(lambda s: window(s)[2], state) == {
        jax.memory.Space.Host
    }
