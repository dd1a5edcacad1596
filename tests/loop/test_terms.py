"""Losses of several terms, and weights that depend on the parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

import jaccum
from tests import declared, support
from tests.support import assert_close

PARAMS = support.make_params()
BATCH = support.make_batch(12) | {
    "other": np.float32([0, 0, 0, 1, 2, 0, 0, 0, 5, 1, 0, 1])
}


def parts(params, batch):
    errors = support.errors(params, batch)
    gate = jax.nn.sigmoid(batch["x"] @ params["w"][:, 0])
    return errors, gate, jnp.sum(params["v"] ** 2)


def ours(params, batch):
    errors, gate, penalty = parts(params, batch)
    terms = [
        jaccum.reduce_loss(gate, reduction="sum") / 10,
        jaccum.reduce_loss(errors, batch["mask"]),
        jaccum.reduce_loss(errors, gate),
    ]
    return 2 * (sum(terms) - jaccum.reduce_loss(errors**2, batch["other"])) + penalty


def plain(params, batch):
    errors, gate, penalty = parts(params, batch)
    means = [jnp.average(errors, weights=w) for w in (batch["mask"], gate)]
    other = jnp.average(errors**2, weights=batch["other"])
    return 2 * (gate.sum() / 10 + sum(means) - other) + penalty


EXPECTED = jax.device_get(jax.jit(jax.value_and_grad(plain))(PARAMS, BATCH))


@pytest.mark.grid(size=[5])
@pytest.mark.parametrize("size", [None, 2, 5])
def test_terms_equal_the_whole_batch(size):
    value, grads = declared.value_and_grad(ours, microbatch_size=size)(PARAMS, BATCH)
    assert_close((value.value, grads), EXPECTED, 1e-4)
    assert [x.reduction for x in value.terms] == ["sum", "mean", "mean", "mean"]
    assert value.terms[3].weight == 10


@pytest.mark.grid
@pytest.mark.parametrize("mapping", ["checked", "vmap"])
@pytest.mark.parametrize("size", [1, 3])
def test_terms_equal_the_whole_batch_across_replicas(mapping, size):
    grad_fn = declared.value_and_grad(ours, microbatch_size=size, axis_name="data")
    result = support.MAPS[mapping](lambda x: grad_fn(PARAMS, x))(
        support.by_replica(BATCH)
    )
    value, grads = support.replica(result, 2)
    assert_close((value.value, grads), EXPECTED, 1e-4)


def test_one_term_with_learned_weights_is_exact_across_replicas():
    def gated(params, batch):
        return jaccum.reduce_loss(*parts(params, batch)[:2])

    grad_fn = declared.value_and_grad(gated, microbatch_size=2, axis_name="data")
    with jax.set_mesh(support.make_mesh(data=4)):
        grads = grad_fn(PARAMS, BATCH)[1]
    assert_close(grads, jax.jit(jax.grad(lambda p: gated(p, BATCH).value))(PARAMS))


def test_replica_loss_and_microbatch_are_exact_too():
    def share(params, batch):
        return jaccum.replica_loss(ours(params, batch), "data")

    mapped = jax.vmap(jax.value_and_grad(share), (None, 0), axis_name="data")
    shares = jax.jit(mapped)(PARAMS, support.by_replica(BATCH))
    assert_close(jax.tree.map(lambda x: x.sum(0), shares), EXPECTED, 1e-4)
    pooled = declared.microbatch(ours, microbatch_size=5)
    result = jax.jit(jax.value_and_grad(lambda p: pooled(p, BATCH).value))(PARAMS)
    assert_close(result, EXPECTED, 1e-4)


def test_aux_follows_the_first_mean():
    def loss(w, x):
        both = jaccum.reduce_loss(w * x, reduction="sum") + jaccum.reduce_loss(x, x)
        return both + jaccum.reduce_loss(x), (x.mean(), both)

    grad_fn = declared.value_and_grad(loss, microbatch_size=1, has_aux=True)
    (_, (scalar, both)), _ = grad_fn(jnp.ones(()), jnp.array([1.0, 3.0]))
    assert (scalar, [float(x) for x in both.terms]) == (2.5, [4, 2.5])


def test_masks_cost_no_second_forward_pass_and_side_effects_fire_once():
    seen = []

    @jax.jit
    def loss(params, batch):
        def note(total, row):
            jax.debug.callback(seen.append, row)
            return total + row, None

        errors = support.errors(params, batch)
        jax.debug.callback(seen.append, errors.sum())
        weight, _ = jax.lax.scan(note, jnp.zeros(()), batch["other"])
        return jaccum.reduce_loss(errors, batch["mask"]) + jaccum.Loss(
            errors[0], weight
        )

    lowered = jax.jit(declared.value_and_grad(loss, microbatch_size=4)).lower(
        PARAMS, BATCH
    )
    assert lowered.as_text().count("stablehlo.tanh") == 1
    jax.block_until_ready(lowered.compile()(PARAMS, BATCH))
    jax.effects_barrier()
    assert len(seen) == 3 + 12


def test_the_algebra_of_terms():
    mean, total = jaccum.Loss(2.0, 3), jaccum.Loss(5.0, 7, "sum")
    both = 1 + (total - mean) * 2
    assert [(x.value, x.weight) for x in both.terms] == [(10, 7), (-3, 3)]
    assert (float(both), mean.terms, sum([total]), total + 0) == (
        7,
        (mean,),
        total,
        total,
    )
    assert float(jax.jit(lambda x: x / 7)(both)) == pytest.approx(1)
    assert float(1 - mean) == -1


def test_a_weight_of_zero_has_its_derivative():
    slope = jax.grad(lambda w: jaccum.reduce_loss(jnp.array([1.0, 7, np.nan]), w).value)
    assert slope(jnp.array([2.0, 0, 0])).tolist() == [0, 3, -0.5]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x.reduction, ValueError, "one call"),
        (lambda x: x * x, TypeError, "scalars only"),
        (lambda x: x.terms[0] + x.terms[0] + 1, TypeError, "once per microbatch"),
        (
            lambda _: declared.value_and_grad(ours, microbatch_size=2, transform=abs)(
                PARAMS, BATCH
            ),
            ValueError,
            "`transform`.*4 terms",
        ),
    ],
)
def test_what_several_terms_cannot_do(call, error, message):
    with pytest.raises(error, match=message):
        call(jaccum.Loss(1.0, 1, "sum") + jaccum.Loss(1.0, 1))


def test_a_callback_that_brings_data_is_called_once_a_microbatch():
    masks = iter(np.float32([[1, 0], [0, 0], [1, 2]]))

    def loss(w, x):
        mask = io_callback(lambda: next(masks), x, ordered=True)
        return jaccum.reduce_loss(w * x, mask)

    x = jnp.array([1, 2, np.nan, 4, 5, 7])
    assert_close(
        declared.value_and_grad(loss, microbatch_size=2)(jnp.ones(()), x)[1], 5
    )


def counting_loss():
    """Weighs the first microbatch 1 a row, the next 2, and so on."""
    calls = jax.new_ref(jnp.zeros(()))

    def loss(w, x):
        calls[...] += 1
        return jaccum.reduce_loss(w * x, jnp.full(len(x), calls[...]))

    return loss, calls


def test_a_weight_may_come_from_a_reference_that_the_loss_writes():
    (loss, calls), x = counting_loss(), jnp.arange(5.0)
    value, grad = declared.value_and_grad(loss, microbatch_size=2)(jnp.ones(()), x)
    expected = np.average(x, weights=[1, 1, 2, 2, 3])
    assert_close((value.value, grad, calls[...]), (expected, expected, 3))


def test_such_a_weight_is_refused_where_it_is_needed_before_the_loop():
    grad_fn = declared.value_and_grad(
        counting_loss()[0], microbatch_size=2, skip_empty=True
    )
    with pytest.raises(ValueError, match=r"`jax.Ref`.*`state_argnum`"):
        grad_fn(jnp.ones(()), jnp.arange(4.0))


def test_a_reference_that_no_weight_reads_leaves_several_terms_exact():
    seen, x = jax.new_ref(jnp.zeros(())), jnp.arange(4.0)

    def loss(w, x):
        seen[...] += len(x)
        return jaccum.reduce_loss(w * x, x > 0) + jaccum.reduce_loss(w * x, x > 2)

    grad = declared.value_and_grad(loss, microbatch_size=2)(jnp.ones(()), x)[1]
    assert_close((grad, seen[...]), (2 + 3, 4))


def test_a_rule_that_divides_by_its_cotangent_makes_no_nan_of_an_empty_microbatch():
    @jax.custom_vjp
    def quantized(x):
        return x

    def backward(_, g):
        return (jnp.round(g / jnp.abs(g).max()) * jnp.abs(g).max(),)

    quantized.defvjp(lambda x: (x, None), backward)

    def loss(w, x):
        y, _ = jax.lax.scan(lambda y, _: (quantized(w * y), None), x, length=1)
        return jaccum.reduce_loss(y, x > 0)

    x = jnp.array([-1.0, 1, 3])
    assert declared.value_and_grad(loss, microbatch_size=1)(jnp.ones(()), x)[1] == 2


def test_a_gradient_that_a_rule_injects_counts_once():
    attach = jax.custom_vjp(lambda x, auxiliary: x)
    attach.defvjp(lambda x, _: (x, None), lambda _, g: (g, jnp.ones(())))

    def loss(w, x):
        return jaccum.reduce_loss(attach(w * x, w**2), w + x)

    args = jnp.ones(()), jnp.arange(4.0)
    expected = jax.grad(lambda *args: loss(*args).value)(*args)
    assert_close(declared.value_and_grad(loss, microbatch_size=2)(*args)[1], expected)


def test_a_penalty_that_is_a_term_outlives_an_empty_mean():
    def loss(w, x):
        return jaccum.reduce_loss(w * x, 0 * x) + jaccum.Loss(10 * w**2, 1)

    value, grad = declared.value_and_grad(loss, microbatch_size=2)(
        jnp.ones(()), jnp.arange(5.0)
    )
    assert_close((value.value, grad), (10.0, 20.0))
