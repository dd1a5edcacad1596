"""`IndexedSlices`: making them dense, and applying them."""

import jax
import jax.numpy as jnp
import pytest

import jaccum
from jaccum import IndexedSlices


def test_densify_wraps_pads_and_ignores_what_is_out_of_range_on_the_device():
    indices = jnp.array([[-1, 2], [3, 4], [-4, -5]], jnp.int8)
    other = object()
    dense, same = jaccum.densify(
        (IndexedSlices(jnp.ones((3, 2)), indices, (3,)), other)
    )
    assert dense.tolist() == [0, 0, 2]
    assert same is other
    with pytest.raises(ValueError, match=r"tree\[0\].indices holds 4"):
        jaccum.densify([IndexedSlices([1.0], [4], (3,))])


def test_densify_warns_about_large_tables():
    huge = IndexedSlices(jnp.ones((1, 100)), jnp.zeros(1, int), (1_000_000, 100))
    with pytest.warns(UserWarning, match="100,000,000 elements"):
        jax.eval_shape(jaccum.densify, huge)


def test_a_narrow_row_is_rounded_once():
    update = IndexedSlices(jnp.full(4, 0.5), jnp.zeros(4, int), (2,))
    assert jaccum.apply_updates(jnp.full(2, 256, jnp.bfloat16), update).tolist() == [
        258,
        256,
    ]
