"""The pure accumulator: `init`, `apply` and `take`."""

import logging
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import settings, stateful
from hypothesis import strategies as st
from jax.experimental import sparse
from jax.sharding import NamedSharding

import jaccum
from benchmarks.compiles import compilations
from tests import support
from tests.support import MAPS, assert_close, assert_same, make_mesh

NUMBERS = st.integers(-8, 8).map(float)


class AgainstNumPy(stateful.RuleBasedStateMachine):
    """The model keeps a list of the accepted gradients, and no running sum."""

    def __init__(self):
        super().__init__()
        self.state, self.window, self.step = jaccum.init(np.zeros(3, "float32")), [], 0

    @stateful.rule(
        values=st.lists(NUMBERS | st.just(np.nan), min_size=3, max_size=3),
        rows=st.none() | st.lists(st.integers(-3, 3), min_size=3, max_size=3),
        lag=st.integers(-1, 2),
        weight=st.sampled_from([0, 0.5, 1, 3, -1, np.nan, np.inf]),
        where=st.booleans(),
    )
    def apply(self, values, rows, lag, weight, where):
        grad = dense = np.array(values, "float32")
        if rows is not None:
            grad, dense = jaccum.IndexedSlices(grad, rows, (3,)), np.zeros(3)
            for row, value in zip(rows, values, strict=True):
                if row != 3:
                    dense[row] += value
        self.state = jaccum.apply(
            self.state, grad, self.step - lag, weight=jnp.float32(weight), where=where
        )
        if lag <= 0 and where and 0 <= weight < np.inf:
            self.window.append((weight, dense))

    @stateful.rule(
        required=st.integers(1, 3), reduction=st.sampled_from(["sum", "MEAN"])
    )
    def take(self, required, reduction):
        grads, ready, self.state = jaccum.take(
            self.state, required, reduction=reduction
        )
        expected = np.zeros(3)
        assert ready == (len(self.window) >= required)
        if ready:
            total = sum(w for w, _ in self.window) if reduction == "MEAN" else 1
            expected += sum(w * g / total for w, g in self.window if w)
            self.window, self.step = [], self.step + 1
        np.testing.assert_allclose(grads, expected, atol=1e-5)

    @stateful.rule(step=st.integers(0, 5))
    def set_step(self, step):
        self.state, self.step = jaccum.set_global_step(self.state, step), step

    @stateful.invariant()
    def scalars_agree(self):
        assert jaccum.num_accumulated(self.state) == len(self.window)
        assert self.state.step == self.step
        assert self.state.weight == sum(w for w, _ in self.window)


TestAgainstNumPy = AgainstNumPy.TestCase
TestAgainstNumPy.settings = settings(max_examples=60, stateful_step_count=30)


def mean_of(grads, weights=None, **options):
    state = jaccum.init(grads[0], **options)
    for i, grad in enumerate(grads):
        state = jaccum.apply(state, grad, weight=weights and weights[i])
    return jaccum.take(state)[0]


def test_weights_give_the_mean_over_tokens_not_the_mean_of_means():
    assert mean_of([1.0, 3.0], [1, 3]) == 2.5


def test_narrow_gradients_sum_in_float32():
    assert mean_of([jnp.ones((), jnp.bfloat16)] * 1024) == 1
    assert mean_of([jnp.float16(30_000)] * 4) == 30_000
    assert mean_of([jnp.float16(30_000)], [1000]) == 30_000


def test_wide_and_complex_leaves_keep_their_dtype():
    with jax.enable_x64():
        grads = [{"a": np.float64(x), "z": np.complex64(x * 1j)} for x in (1, 1e-9)]
        mean = mean_of(grads, [0.1, 0.3])
        assert (mean["a"].dtype, mean["z"].dtype) == (np.float64, np.complex64)
        assert float(mean["a"]) == pytest.approx((0.1 + 0.3e-9) / 0.4, rel=1e-14)
        assert complex(mean["z"]) == pytest.approx(0.25j)


def test_dtype_overrides_the_sum_but_keeps_imaginary_parts():
    mean = mean_of([(jnp.ones(2), jnp.array(1j))], dtype=jnp.bfloat16)
    assert mean[0].dtype == jnp.bfloat16
    assert mean[1] == 1j


def test_strict_promotion_rules_are_respected():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        grads = [jnp.full((2, 2), x, jnp.bfloat16) for x in (1, 3)]
        assert_same(mean_of(grads, [jnp.int32(1), 3]), np.full((2, 2), 2.5))


def test_none_and_float0_add_nothing():
    params = {"layer": {"a": jnp.ones(2), "b": jnp.ones(2)}, "n": jnp.arange(2)}
    grads = jax.grad(lambda p: p["layer"]["a"].sum(), allow_int=True)(params)
    state = jaccum.apply(jaccum.init(params), grads)
    state = jaccum.apply(state, {"layer": None, "n": None})
    expected = {"layer": {"a": np.full(2, 0.5), "b": np.zeros(2)}, "n": np.zeros(2)}
    assert_same(jaccum.take(state, 2)[0], expected)


@pytest.mark.grid
@pytest.mark.parametrize("max_rows", [None, 3])
@pytest.mark.parametrize(
    "convert",
    [
        sparse.BCOO.fromdense,
        sparse.BCSR.fromdense,
        lambda x: sparse.BCOO.fromdense(x, n_dense=1, nse=3),
        lambda x: sparse.BCOO.fromdense(x, n_batch=1),
    ],
)
def test_sparse_matrices_are_gradients(convert, max_rows):
    dense = jnp.array([[0.0, 2], [0, 0], [3, 4]])
    state = jaccum.apply(
        jaccum.init(dense, max_rows=max_rows), convert(dense), weight=2
    )
    assert_close(jaccum.densify(jaccum.take(state)[0]), dense)
    assert_same(jaccum.densify(convert(dense)), dense)


def test_inputs_stay_valid_and_an_unready_take_changes_nothing():
    empty = jaccum.init(jnp.zeros(2))
    state = jaccum.apply(empty, jnp.array([jnp.nan, 1]))
    grads, ready, after = jaccum.take(state, 2)
    assert not ready
    assert_same((grads, empty.sum, after), (np.zeros(2), np.zeros(2), state))
    chex.assert_trees_all_equal_shapes_and_dtypes(empty, after)


def test_new_values_do_not_recompile():
    def cycle(state, n):
        state = jaccum.apply(state, np.ones(5), n, weight=n - 1, where=n > 2)
        state = jaccum.apply(state, np.ones(5), n, weight=n / 2, where=True)
        return jaccum.take(state, n)[2]

    with compilations() as first:
        state = cycle(jaccum.init(np.zeros(5)), 1)
    with compilations() as later:
        cycle(cycle(state, 2), 3)
    assert first
    assert not later


@pytest.mark.grid
@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("abstract", [False, True])
def test_the_sum_keeps_the_sharding(explicit, abstract):
    sharding = NamedSharding(make_mesh(explicit, data=4), jax.P("data"))
    array = jax.device_put(jnp.ones((8, 2), jnp.bfloat16), sharding)
    shape = jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)
    state = jaccum.init(shape if abstract else array)
    assert state.sum.sharding.is_equivalent_to(sharding, 2)
    with jax.set_mesh(sharding.mesh):
        rows = jaccum.IndexedSlices(np.ones((1, 2)), [7], (8, 2))
        grads, _, state = jaccum.take(jaccum.apply(jaccum.apply(state, array), rows))
    assert grads.sharding.is_equivalent_to(sharding, 2)
    assert np.asarray(grads)[:, 0].tolist() == [0.5] * 7 + [1]


def test_lowering_the_step_takes_effect_and_warns(caplog):
    state = jaccum.apply(jaccum.init(0.0, step=5), 1.0)
    with caplog.at_level(logging.WARNING, "jaccum"):
        jaccum.set_global_step(state, 5)
        assert jax.jit(jaccum.set_global_step)(state, 1).step == 1
        assert not caplog.records
        lowered = jaccum.set_global_step(state, 2)
    assert "from 5 to 2" in caplog.text
    assert_same(lowered, state._replace(step=2))


GOOD = {"head": {"bias": np.ones(3, "float32")}}


def bias(leaf):
    return {"head": {"bias": leaf}}


@pytest.mark.parametrize(
    ("grads", "error", "message"),
    [
        (
            bias(np.ones((8, 3))),
            ValueError,
            r"\['bias'\] has shape \(8, 3\).*\n.*average",
        ),
        (bias(1.0), ValueError, r"\['bias'\] has shape \(\).*\(3,\).*\nNothing broad"),
        ({"head": {}}, ValueError, r"missing grads\['head'\]\['bias'\]"),
        ({**GOOD, "tail": 1.0}, ValueError, r"unexpected grads\['tail'\]"),
        ({"head": np.ones(3)}, ValueError, r"unexpected grads\['head'\]"),
        (bias("text"), TypeError, r"\['bias'\] is of type str.*Pass"),
        (bias(np.ones(3, bool)), TypeError, r"\['bias'\].*bool.*Pass"),
        (bias(np.ones(3, "complex64")), TypeError, r"\['bias'\] is complex"),
        (bias(jaccum.IndexedSlices([1.0], [4], (3,))), ValueError, "holds 4"),
        (bias(jaccum.IndexedSlices([1.0], [-4], (3,))), ValueError, "holds -4"),
        (bias(jaccum.IndexedSlices([1.0], [1.0], (3,))), TypeError, "integers.*lazy"),
        (bias(jaccum.IndexedSlices([1.0], [0, 1], (3,))), ValueError, "one row for"),
        (bias(jaccum.IndexedSlices([1.0], [0], (4,))), ValueError, r"shape \(4,\)"),
    ],
)
def test_bad_gradients_name_the_leaf_and_lose_nothing(grads, error, message):
    state = jaccum.apply(jaccum.init(GOOD), GOOD)
    with pytest.raises(error, match=message):
        jaccum.apply(state, grads)
    assert_same(jaccum.take(state)[0], GOOD)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda s: jaccum.apply(s, 1.0, weight=-1), ValueError, "`weight` is -1"),
        (lambda s: jaccum.apply(s, 1.0, weight=np.nan), ValueError, "finite"),
        (lambda s: jaccum.apply(s, 1.0, weight=1e39), ValueError, "finite"),
        (lambda s: jaccum.apply(s, 1.0, weight=jnp.ones(2)), ValueError, "scalar"),
        (lambda s: jaccum.apply(s, 1.0, 0.5), TypeError, "`local_step`.*integer"),
        (lambda s: jaccum.apply(s, 1.0, 2**31), ValueError, "int32"),
        (lambda s: jaccum.apply(s, 1.0, where="no"), TypeError, "`where`.*boolean"),
        (lambda s: jaccum.apply(1.0, s), TypeError, "AccumulatorState"),
        (lambda s: jaccum.take(s, 0), ValueError, "`num_required` is 0"),
        (lambda s: jaccum.take(s, 1.5), ValueError, "whole number"),
        (lambda s: jaccum.take(s, reduction="max"), ValueError, "'mean' or 'sum'"),
        (lambda s: jaccum.take(s, per_row=True), ValueError, "max_rows"),
        (lambda s: jaccum.take(s, axis_name="data"), ValueError, "not a mapped axis"),
        (lambda s: jaccum.take(jaccum.split_replicas(s, 2)), ValueError, "merge_rep"),
        (lambda s: jaccum.init({"act": len}), TypeError, r"params\['act'\]"),
        (lambda s: jaccum.init(1.0, dtype=int), TypeError, "floating-point"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(jaccum.init(0.0))


def test_importing_starts_no_back_end_and_needs_no_jaxpr_api():
    program = """
import sys, jax, optax, jax.experimental.sparse
sys.modules["jax.extend.core"] = None  # As if a future JAX had dropped it.
import jaccum
assert "jaccum.testing" not in sys.modules
import jaccum.testing
jax.config.update("jax_num_cpu_devices", 3)  # Raises once a back end has started.
grad_fn = jaccum.value_and_grad(lambda w, x: (w * x).mean(), microbatch_size=2)
print(grad_fn(jax.numpy.ones(()), jax.numpy.arange(5.0))[1])
"""
    output = subprocess.check_output([sys.executable, "-c", program], timeout=120)
    assert float(output) == 2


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


def test_where_drops_a_gradient():
    assert jaccum.apply(jaccum.init(jnp.zeros(())), 1.0, where=False).count == 0


def test_an_axis_name_makes_the_state_a_checked_loops_carry():
    def total(grads):
        state = jaccum.init(jnp.zeros(()), axis_name="data")
        return jax.lax.scan(lambda s, g: (jaccum.apply(s, g), None), state, grads)[
            0
        ].sum

    assert support.MAPS["checked"](total)(jnp.ones((4, 3))).tolist() == [3] * 4


@pytest.mark.parametrize("mapping", MAPS)
def test_take_counts_and_reduces_over_replicas(mapping):
    def run(grad, weight, local_step):
        state = jaccum.init(0.0, step=1, axis_name="data")
        state = jaccum.apply(state, grad, local_step, weight=weight)
        count = jaccum.num_accumulated(state, axis_name="data")
        early = jaccum.take(state, 4, axis_name="data")
        grads, ready, state = jaccum.take(early[2], 3, axis_name="data")
        return count, early[0], early[1], grads, ready, state.step

    results = MAPS[mapping](run)(
        jnp.array([1.0, 3, np.nan, np.nan]),
        jnp.array([1, 3, 0, 5]),
        jnp.array([1, 1, 1, 0]),
    )
    assert [x.tolist() for x in results] == [
        [x] * 4 for x in (3, 0, False, 2.5, True, 2)
    ]
