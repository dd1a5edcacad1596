"""`value_and_grad` on meshes: its results, and what its HLO moves between devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import NamedSharding

import jaccum
from benchmarks import hlo
from tests import declared, support
from tests.support import assert_close

EXPLICIT = pytest.mark.parametrize("explicit", [False, True], ids=["auto", "explicit"])
W = np.random.default_rng(0).normal(size=(8, 16)).astype("float32")
X = np.random.default_rng(1).normal(size=(28, 8)).astype("float32")


def loss(w, x):
    return jnp.mean(jnp.tanh(x @ w) ** 2), 2 * x


def compile_on(mesh, w_spec, x_spec, fun=loss, x=X, **options):
    """Checks the result against the whole batch, and returns the collectives."""
    grad_fn = declared.value_and_grad(
        fun, has_aux=True, aux_reduction="concat", **options
    )
    expected = jax.value_and_grad(loss, has_aux=True)(W, x)
    with jax.set_mesh(mesh):
        args = jax.device_put((W, x), (w_spec, x_spec))
        compiled = jax.jit(grad_fn).lower(*args).compile()
        result = compiled(*args)
    assert_close(result, expected)
    if mesh.explicit_axes:
        assert result[1].sharding.is_equivalent_to(NamedSharding(mesh, w_spec), 2)
    return hlo.collectives(compiled)


@pytest.mark.grid
@EXPLICIT
@pytest.mark.parametrize(
    ("sizes", "axis_name"), [({"data": 4}, "data"), ({"a": 2, "b": 2}, ("a", "b"))]
)
def test_a_data_mesh_reduces_once_after_the_loop(explicit, sizes, axis_name):
    mesh = support.make_mesh(explicit, **sizes)
    found = compile_on(mesh, P(), P(axis_name), microbatch_size=2, axis_name=axis_name)
    assert [(c.kind, c.in_loop) for c in found] == [("all-reduce", False)]


@EXPLICIT
def test_model_sharded_weights_are_not_gathered(explicit):
    mesh = support.make_mesh(explicit, data=2, model=2)
    found = compile_on(
        mesh, P(None, "model"), P("data"), microbatch_size=4, axis_name="data"
    )
    assert {c.kind for c in found} == {"all-reduce"}
    (large,) = [c for c in found if c.nbytes > 16]
    assert not large.in_loop
    assert large.nbytes < W.nbytes


@pytest.mark.grid
@EXPLICIT
@pytest.mark.parametrize(
    ("sizes", "w_spec"),
    [({"data": 4}, P()), ({"data": 2, "model": 2}, P(None, "model"))],
)
@pytest.mark.parametrize("size", [4, 10])
def test_no_row_moves_without_an_axis_name(explicit, sizes, w_spec, size):
    mesh = support.make_mesh(explicit, **sizes)
    found = compile_on(mesh, w_spec, P("data"), microbatch_size=size)
    assert {c.kind for c in found} == {"all-reduce"}


@EXPLICIT
def test_fsdp_gathers_weights_but_no_rows(explicit):
    def fsdp_loss(w, x):
        whole = jax.sharding.reshard if explicit else jax.lax.with_sharding_constraint
        return loss(whole(w, P()), x)

    mesh = support.make_mesh(explicit, data=4)
    found = compile_on(mesh, P("data"), P("data"), fsdp_loss, microbatch_size=8)
    moves = {(c.kind, c.nbytes) for c in found if "reduce" not in c.kind}
    assert moves == {("all-gather", W.nbytes)}


@pytest.mark.grid
@EXPLICIT
@pytest.mark.parametrize(
    ("x", "x_spec", "options"),
    [
        (X, P("data"), {"microbatch_size": 3}),
        (X, P(), {"microbatch_size": 3, "axis_name": "data"}),
        (X[:7], P(), {"microbatch_size": 3, "axis_name": "data"}),
    ],
    ids=["fewer rows than devices", "replicated batch", "indivisible batch"],
)
def test_awkward_layouts_still_give_the_whole_batch(explicit, x, x_spec, options):
    compile_on(support.make_mesh(explicit, data=4), P(), x_spec, x=x, **options)


@EXPLICIT
def test_the_arguments_mesh_serves_without_set_mesh(explicit):
    def scanned(w, x):
        total, _ = jax.lax.scan(lambda t, row: (t + loss(w, row)[0], None), 0.0, x)
        return total / len(x)

    mesh = support.make_mesh(explicit, data=4)
    w, x = jax.device_put(
        (W, X), (NamedSharding(mesh, P()), NamedSharding(mesh, P("data")))
    )
    result = declared.value_and_grad(scanned, microbatch_size=2, axis_name="data")(w, x)
    assert_close(result, jax.value_and_grad(scanned)(W, X))


def test_replicated_parameters_under_checked_shard_map_reduce_once():
    grad_fn = declared.value_and_grad(
        support.weighted_loss, microbatch_size=2, axis_name="data"
    )
    params, batch = support.make_params(), support.make_batch(20)
    mapped = jax.jit(
        jax.shard_map(
            grad_fn,
            mesh=support.make_mesh(data=4),
            in_specs=(P(), P("data")),
            out_specs=P(),
        )
    )
    assert_close(mapped(params, batch)[1], support.plain_grad(params, batch))
    found = hlo.collectives(mapped.lower(params, batch).compile())
    assert {(c.kind, c.in_loop) for c in found} == {("all-reduce", False)}
    assert len([c for c in found if c.nbytes > 4]) == 1  # The other is the weight's.


def test_summed_gradients_cannot_take_per_replica_weights():
    grad_fn = declared.value_and_grad(support.weighted_loss, microbatch_size=2)
    mapped = jax.shard_map(
        grad_fn,
        mesh=support.make_mesh(data=4),
        in_specs=(P(), P("data")),
        out_specs=P(),
    )
    with pytest.raises(ValueError, match="already summed"):
        jax.jit(mapped)(support.make_params(), support.make_batch(8))


def test_fsdp_with_an_axis_name_gathers_once_and_scatters_once():
    mesh = support.make_mesh(True, data=4)
    found = compile_on(mesh, P("data"), P("data"), microbatch_size=2, axis_name="data")
    large = [(c.kind, c.in_loop) for c in found if c.nbytes > 16]
    assert large == [("all-gather", False), ("reduce-scatter", False)]


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_loss_that_fun_averages_over_replicas_counts_once(check_vma):
    grad_fn = declared.value_and_grad(
        lambda w, x: jax.lax.pmean(loss(w, x)[0], "data"),
        microbatch_size=2,
        axis_name="data",
    )
    mapped = jax.shard_map(
        grad_fn,
        mesh=support.make_mesh(data=4),
        in_specs=(P(), P("data")),
        out_specs=P(),
        check_vma=check_vma,
    )
    assert_close(jax.jit(mapped)(W, X), jax.value_and_grad(lambda w: loss(w, X)[0])(W))


def test_the_parameters_mesh_keeps_a_host_batchs_rows_in_place():
    mesh = support.make_mesh(data=4)
    shardings = NamedSharding(mesh, P()), NamedSharding(mesh, P("data"))
    grad_fn = declared.value_and_grad(lambda w, x: loss(w, x)[0], microbatch_size=4)
    lowered = jax.jit(grad_fn, in_shardings=shardings).lower(
        jax.device_put(W, shardings[0]), X
    )
    assert {c.kind for c in hlo.collectives(lowered.compile())} == {"all-reduce"}


@pytest.mark.parametrize("checked", [False, True])
def test_microbatch_sums_the_replicas_of_a_narrow_gradient_in_float32(checked):
    total = jaccum.microbatch(
        lambda w, x: jnp.sum(x * jnp.float32(w)),
        microbatch_size=1,
        out_reduction="sum",
        axis_name="data",
    )
    grad, x = jax.grad(total), np.float32([256, 0.5, -256, 0] * 2)
    if checked:
        grad = jax.shard_map(grad, in_specs=(P(), P("data")), out_specs=P())
    with jax.set_mesh(support.make_mesh(data=4)):
        assert jax.jit(grad)(np.ones((), jnp.bfloat16), x) == 1


@pytest.mark.parametrize("spec", [None, P("data")])
def test_a_bfloat16_sum_crosses_beside_a_model_axis(spec):
    grad_fn = declared.value_and_grad(
        lambda w, x: jnp.mean((x @ w) ** 2),
        microbatch_size=2,
        axis_name="data",
        dtype=jnp.bfloat16,
        grad_sharding=spec,
    )
    with jax.set_mesh(support.make_mesh(data=2, model=2)):
        args = np.ones((4, 4), "float32"), np.ones((8, 4), "float32")
        grad = grad_fn(*jax.device_put(args, (P(None, "model"), P("data"))))[1]
    assert (np.asarray(grad) == 2).all()


@EXPLICIT
def test_replicas_skip_together_beside_a_model_axis(explicit):
    """One that skipped alone would leave the rest in the compiler's collectives."""

    def masked(w, batch, calls):
        h = batch[0] @ w
        h = h * h.sum(-1, keepdims=True) if explicit else h * jnp.roll(h, 1, -1)
        return jaccum.reduce_loss(jnp.sin(h), batch[1]), calls + 1, batch[0][:, 0]

    x, mask = X[:12].copy(), np.isin(np.arange(12), [0, 1, 2, 7])
    expected = jax.grad(lambda w: masked(w, (x, mask), 0)[0].value)(W)
    ran = np.isin(np.arange(12), [0, 1, 2, 3, 6, 7])
    x[~ran] = np.nan
    grad_fn = declared.value_and_grad(
        masked,
        microbatch_size=2,
        axis_name="data",
        skip_empty=True,
        state_argnum=2,
        state_reduction="sum",
        has_aux=True,
        aux_reduction="concat",
    )
    with jax.set_mesh(support.make_mesh(explicit, data=2, model=2)):
        args = jax.device_put((W, (x, mask)), (P(None, "model"), P("data")))
        (_, calls, rows), grad = grad_fn(*args, 0)
    assert_close((grad, calls, rows), (expected, 3, np.where(ran, x[:, 0], 0)), 1e-3)


EXCHANGES = {
    "ppermute": lambda y: jax.lax.ppermute(y, "data", [(0, 1), (1, 0)]),
    "psum": lambda y: jax.lax.psum(y, "data") - y,
}


@pytest.mark.parametrize(
    ("exchange", "dtype", "options"),
    [
        ("ppermute", "float32", {}),
        ("ppermute", "float32", {"skip_empty": True}),
        ("psum", "bfloat16", {}),
        ("psum", "float32", {"optimize": False}),
    ],
)
def test_a_microbatch_that_is_empty_on_one_replica_serves_the_other(
    exchange, dtype, options
):
    def fun(w, batch):
        x, mask = batch
        own = jaccum.reduce_loss(x * EXCHANGES[exchange](w * x**2), mask)
        return jaccum.Loss(own.value.astype(dtype), own.weight)

    batch = np.float32([[1, 2, 3, 4], [0, 1, 1, 0]])
    grad_fn = declared.value_and_grad(
        fun, microbatch_size=1, axis_name="data", **options
    )
    with jax.set_mesh(support.make_mesh(data=2)):
        value, grad = grad_fn(np.ones((), "float32"), tuple(batch))
    # Rows 1 and 2 count, and get the squares of rows 3 and 0.
    assert float(value.value) == float(grad) == (2 * 16 + 3 * 1) / 2
