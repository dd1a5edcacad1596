"""The structure of the compiled optimizer step, on which its speed rests."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest

import jaccum
from benchmarks import hlo
from benchmarks.harness import update_step
from tests import support

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="The bounds are for XLA's CPU back end."
)
CLIPPED = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))


def compile_step(tx, dtype=jnp.float32):
    params = [jax.ShapeDtypeStruct((256, 256), dtype)] * 8
    step = jax.jit(update_step(tx), donate_argnums=0)
    return step.lower((params, jax.eval_shape(tx.init, params)), params).compile()


@pytest.mark.parametrize(
    ("inner", "should_skip", "dtype", "bound"),
    [
        (optax.adamw(1e-3), None, jnp.float32, 0.01),
        (optax.adamw(1e-3), optax.skip_not_finite, jnp.float32, 0.3),
        (CLIPPED, None, jnp.float32, 1.1),
        (optax.lion(1e-3), None, jnp.float32, 1.1),
        (optax.adamw(1e-3), None, jnp.bfloat16, 1.1),
    ],
)
def test_temporaries_do_not_exceed_the_peers(inner, should_skip, dtype, bound):
    ours = compile_step(jaccum.accumulate(inner, 8, should_skip=should_skip), dtype)
    peer = compile_step(optax.MultiSteps(inner, 8, True, should_skip), dtype)
    assert hlo.temporaries(ours) < bound * 8 * 256 * 256 * 4
    # From JAX 0.12.2, both keep one gradient for Lion, and ours a few scalars too.
    assert hlo.temporaries(ours) < hlo.temporaries(peer) + 4096


def test_the_step_holds_no_host_callback():
    tx = jaccum.accumulate(CLIPPED, 8, should_skip=optax.skip_not_finite)
    assert not re.search(r'custom_call_target="\w*callback', compile_step(tx).as_text())


@pytest.mark.parametrize("mapping", ["pmap", "checked", "unchecked"])
def test_gradients_cross_devices_in_the_closing_branch_only(mapping):
    tx = jaccum.accumulate(
        CLIPPED, 8, axis_name="data", should_skip=optax.skip_not_finite
    )
    params = support.make_params()
    carry = jaccum.split_replicas((params, tx.init(params)), 4)
    step = support.MAPS[mapping](support.train_step(tx))
    batch = support.by_replica(support.make_batch(8))
    found = hlo.collectives(step.lower(carry, batch).compile())

    assert [c.nbytes for c in found if not c.in_branch] == [16]
    closing = sum(c.nbytes for c in found if c.in_branch)
    assert hlo.nbytes(params) <= closing <= hlo.nbytes(params) + 8


def test_apply_communicates_nothing():
    state = jaccum.split_replicas(jaccum.init(jnp.zeros(9)), 4)
    step = support.MAPS["checked"](jaccum.apply)
    assert not hlo.collectives(step.lower(state, jnp.ones((4, 9))).compile())
