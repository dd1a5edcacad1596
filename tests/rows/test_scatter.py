"""Duplicate rows add up in a fixed order off the CPU."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaccum
from jaccum import IndexedSlices
from tests import support
from tests.support import assert_close

SHAPE = (6, 2)


@pytest.fixture(scope="module")
def _off_the_cpu():
    """Makes the CPU run what an accelerator would."""
    with pytest.MonkeyPatch.context() as patch:
        choose = lax.platform_dependent
        patch.setattr(
            lax,
            "platform_dependent",
            lambda *args, default, **_: choose(*args, cpu=default, default=default),
        )
        jax.clear_caches()
        yield
    jax.clear_caches()


def rows(*shape):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(*shape, 2)).astype("float32")
    return values, rng.integers(-6, 7, shape, "int32")


def oracle(values, indices):
    table = np.zeros((7, 2), values.dtype)
    np.add.at(table, np.where(indices < 0, indices + 6, indices), values)
    return table[:6]


def dense(values, indices):
    return jaccum.densify(IndexedSlices(values, indices, SHAPE))


def descend(table, values, indices, axis_name=None):
    """A step through the row buffer, `lazy` and `apply_updates`."""
    inner = jaccum.lazy(optax.sgd(-1.0))
    tx = jaccum.accumulate(inner, 1, reduction="sum", max_rows=6, axis_name=axis_name)
    updates, _ = tx.update(IndexedSlices(values, indices, SHAPE), tx.init(table))
    return jaccum.apply_updates(table, updates)


@pytest.mark.parametrize(
    "step",
    [
        lambda _, *grad: dense(*grad),
        lambda table, *grad: jaccum.apply_updates(table, IndexedSlices(*grad, SHAPE)),
        descend,
    ],
)
def test_no_scatter_meets_duplicates_on_a_gpu(step):
    def unique_flags(platform):
        traced = jax.jit(step).trace(jnp.zeros(SHAPE), *rows(9))
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        scatters = re.findall(r'"stablehlo\.scatter".*?stablehlo\.return', text, re.S)
        adds = [x for x in scatters if re.search(r"stablehlo\.add .*<f32>", x)]
        return {"unique_indices = true" in x for x in adds}

    assert unique_flags("cuda") == {True}
    assert unique_flags("cpu") == {False}  # It keeps its faster, ordered scatter.


@pytest.mark.usefixtures("_off_the_cpu")
class TestOffTheCpu:
    @pytest.mark.parametrize("count", [0, 1, 37])
    def test_duplicates_add_up(self, count):
        assert_close(dense(*rows(count)), oracle(*rows(count)))

    def test_a_nan_stays_in_its_row(self):
        values, indices = rows(37)
        values[np.argmax(indices == 2), 0] = np.nan
        expected = oracle(values, indices)
        np.testing.assert_allclose(dense(values, indices), expected, atol=1e-5)
        assert np.isnan(expected).sum() == 1

    def test_an_overflowing_buffer_is_nan(self):
        grad = IndexedSlices([1.0, 2, 3], [4, 0, 5], (6,))
        state = jaccum.apply(jaccum.init(jnp.zeros(6), max_rows=2), grad)
        assert np.isnan(jaccum.take(state)[0].values).all()

    def test_under_vmap_and_grad(self):
        values, indices = rows(2, 9)
        scale = (
            np.arange(14, dtype="float32").reshape(7, 2) * (np.arange(7) < 6)[:, None]
        )
        grad = jax.grad(lambda *x: jnp.sum(dense(*x) * scale[:6]))
        expected = scale[np.where(indices < 0, indices + 6, indices)]
        assert_close(jax.jit(jax.vmap(grad))(values, indices), expected)

    def test_replicas_under_shard_maps_checks(self):
        values, indices = rows(4, 3)
        step = support.MAPS["checked"](lambda *x: descend(jnp.zeros(SHAPE), *x, "data"))
        assert_close(step(values, indices), np.stack([oracle(values, indices)] * 4))

    def test_a_table_on_an_explicit_mesh(self):
        with jax.set_mesh(support.make_mesh(True, data=2)):
            table, *grad = jax.device_put((np.zeros(SHAPE), *rows(8)), jax.P("data"))
            new = jaccum.apply_updates(table, IndexedSlices(*grad, SHAPE))
        assert new.sharding.is_equivalent_to(table.sharding, 2)
        assert_close(new, oracle(*rows(8)))
