"""Models that name the data axis, ZeRO, and parameters in other placements."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import NamedSharding

import jaccum
from benchmarks import hlo
from tests import declared, support
from tests.support import assert_close

EXPLICIT = pytest.mark.parametrize("explicit", [False, True], ids=["auto", "explicit"])
RNG = np.random.default_rng(0)
PARAMS = {
    "in": RNG.normal(size=(8, 16)).astype("float32") / 3,
    "stack": RNG.normal(size=(4, 16, 16)).astype("float32") / 4,
}
X = RNG.normal(size=(16, 8)).astype("float32")
MASK = np.float32([0, 0, 1, 3, 1, 0, 2, 2, 0, 0, 0, 0, 1, 1, 0, 1])
SIZE = hlo.nbytes(PARAMS)
WHOLE = P()


def model(name_axis=lambda x: x, product=jnp.dot):
    def errors(params, x):
        @jax.checkpoint
        def layer(x, w):
            return name_axis(jax.nn.relu(product(x, w)) + x), None

        x = name_axis(product(x, params["in"]))
        return jnp.mean(lax.scan(layer, x, params["stack"])[0] ** 2, axis=1)

    return lambda params, batch: jaccum.reduce_loss(errors(params, batch[0]), batch[1])


def expected():
    return jax.value_and_grad(lambda p: model()(p, (X, MASK)).value)(PARAMS)


EXPECTED = jax.device_get(jax.jit(expected)())


def run(mesh, loss, specs=WHOLE, x=X, **options):
    """Checks the result. Returns the gradient, and the large collectives."""
    grad_fn = declared.value_and_grad(loss, **{"microbatch_size": 2} | options)
    with jax.set_mesh(mesh):
        args = jax.device_put((PARAMS, (x, MASK)), (specs, P("data")))
        compiled = jax.jit(grad_fn).lower(*args).compile()
        value, grads = compiled(*args)
        whole = (
            jax.jit(lambda g: jax.sharding.reshard(g, P()))(grads)
            if mesh.explicit_axes
            else grads
        )
    assert_close((value.value, whole), EXPECTED, 1e-4)
    return grads, [c for c in hlo.collectives(compiled) if c.nbytes > 32]


def naming(mesh, spec, named=False):
    sharding = NamedSharding(mesh, spec) if named else spec
    if not mesh.explicit_axes:
        return model(lambda x: lax.with_sharding_constraint(x, sharding))
    return model(product=lambda x, w: jnp.dot(x, w, out_sharding=sharding))


def lies_as(grads, mesh, specs):
    specs = jax.tree.broadcast(specs, grads)
    return all(
        x.sharding.is_equivalent_to(NamedSharding(mesh, specs[k]), x.ndim)
        for k, x in grads.items()
    )


@pytest.mark.grid
@EXPLICIT
@pytest.mark.parametrize(("named", "size"), [(False, 1), (False, 3), (True, 4)])
def test_a_model_that_names_the_axis_reduces_once(explicit, named, size):
    mesh = support.make_mesh(explicit, data=4)
    loss = naming(mesh, P("data"), named)
    _, found = run(mesh, loss, microbatch_size=size, axis_name="data")
    assert [(c.kind, c.in_loop) for c in found] == [("all-reduce", False)]


@EXPLICIT
def test_a_model_axis_stays_the_compilers(explicit):
    mesh = support.make_mesh(explicit, data=2, model=2)
    specs = {"in": P(None, "model"), "stack": P(None, None, "model")}
    grads, found = run(mesh, naming(mesh, P("data", "model")), specs, axis_name="data")
    assert lies_as(grads, mesh, specs)
    assert max(c.nbytes for c in found if c.in_loop) <= 2 * 2 * 16 * 4  # Activations.
    assert sum(c.nbytes for c in found if not c.in_loop) < 0.6 * SIZE


@EXPLICIT
def test_a_backward_rule_may_name_the_axis_and_the_model_use_collectives(explicit):
    constrain = jax.sharding.reshard if explicit else lax.with_sharding_constraint
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (constrain(g, P("data")),))
    loss = model(lambda x: identity(x) * lax.pmean(jnp.ones(()), "data"))
    run(support.make_mesh(explicit, data=4), loss, axis_name="data")


@pytest.mark.grid(size=[3])
@pytest.mark.parametrize("size", [2, 3])
def test_a_model_may_close_over_an_array_on_an_explicit_mesh(size):
    mesh = support.make_mesh(True, data=2, model=2)
    ones = jax.device_put(np.ones(16, "float32"), NamedSharding(mesh, P()))
    run(mesh, model(lambda x: x * ones), axis_name="data", microbatch_size=size)


@EXPLICIT
def test_a_shard_map_over_the_axis_is_refused(explicit):
    def own(x):
        return jax.shard_map(jnp.abs, in_specs=P("data"), out_specs=P("data"))(x)

    with pytest.raises(ValueError, match=r"(?s)shard_map.*Leave `axis_name` out"):
        run(support.make_mesh(explicit, data=2), model(own), axis_name="data")


def test_a_shard_map_over_the_model_axis_is_kept():
    def own(x):
        spec = P(None, "model")
        return jax.shard_map(
            lambda x: x,
            in_specs=spec,
            out_specs=spec,
            axis_names={"model"},
            check_vma=False,
        )(x)

    run(support.make_mesh(data=2, model=2), model(own), axis_name="data")


def test_a_named_sharding_that_cannot_divide_a_microbatch_is_refused():
    mesh = support.make_mesh(True, data=4)
    with pytest.raises(ValueError, match=r"jax.P\(...\).*leave `axis_name` out"):
        run(mesh, naming(mesh, P("data"), named=True), axis_name="data")


def test_a_microbatch_too_small_for_the_models_shardings_is_refused():
    mesh = support.make_mesh(True, data=4)
    with pytest.raises(ValueError, match=r"microbatch_size is 2.*at least 4"):
        run(mesh, naming(mesh, P("data")))


def test_a_collective_needs_a_batch_that_the_replicas_divide():
    grad_fn = declared.value_and_grad(
        lambda w, x: lax.pmean(jnp.mean(w * x), "data"),
        microbatch_size=2,
        axis_name="data",
    )
    with (
        jax.set_mesh(support.make_mesh(data=4)),
        pytest.raises(ValueError, match=r"6 rows.*multiple of 4"),
    ):
        grad_fn(jnp.ones(()), jnp.ones(6))


ZERO = {"in": P("data"), "stack": P(None, "data")}


@pytest.mark.grid
@EXPLICIT
@pytest.mark.parametrize("fsdp", [False, True])
def test_zero_one_is_one_reduce_scatter(explicit, fsdp):
    mesh = support.make_mesh(explicit, data=4)
    options = {} if fsdp and explicit else {"grad_sharding": ZERO}
    grads, found = run(
        mesh,
        naming(mesh, P("data")),
        ZERO if fsdp else P(),
        axis_name="data",
        **options,
    )
    assert lies_as(grads, mesh, ZERO)
    assert not any(c.in_loop for c in found)
    moved = {
        k: sum(c.nbytes for c in found if c.kind == k) for k in {c.kind for c in found}
    }
    assert moved == {"reduce-scatter": SIZE // 4} | (
        {"all-gather": SIZE} if fsdp else {}
    )


@EXPLICIT
def test_zero_one_beside_a_model_axis(explicit):
    mesh = support.make_mesh(explicit, data=2, model=2)
    specs = {"in": P(None, "model"), "stack": P(None, None, "model")}
    zero = {"in": P(None, ("model", "data")), "stack": P("data", None, "model")}
    loss = naming(mesh, P("data", "model"))
    grads, found = run(mesh, loss, specs, axis_name="data", grad_sharding=zero)
    assert lies_as(grads, mesh, zero)
    assert sum(c.nbytes for c in found if not c.in_loop) == SIZE // 4


@pytest.mark.grid
@EXPLICIT
@pytest.mark.parametrize("specs", [ZERO, P("data")], ids=["in a layer", "by layer"])
def test_zero_two_keeps_the_sum_sharded(explicit, specs):
    mesh = support.make_mesh(explicit, data=4)
    grads, found = run(mesh, model(), microbatch_size=4, grad_sharding=specs)
    assert lies_as(grads, mesh, specs)
    assert all(c.in_loop and "gather" not in c.kind for c in found)


def test_inside_shard_map_a_replica_gets_its_part():
    grad_fn = declared.value_and_grad(
        model(), microbatch_size=2, axis_name="data", grad_sharding=ZERO
    )
    mapped = jax.shard_map(
        lambda *args: grad_fn(*args)[1],
        mesh=support.make_mesh(data=4),
        in_specs=(P(), P("data")),
        out_specs=ZERO,
    )
    assert_close(jax.jit(mapped)(PARAMS, (X, MASK)), EXPECTED[1], 1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"microbatch_size": 4},
        {"microbatch_size": 12},
        {"microbatch_size": 4, "skip_empty": True},
        {"axis_name": "data"},
    ],
    ids=str,
)
def test_reduced_parameters_give_unreduced_gradients(options):
    mesh = support.make_mesh(True, data=4)
    grads, found = run(mesh, model(), P(reduced={"data"}), **options)
    assert all(x.sharding.spec.unreduced == {"data"} for x in grads.values())
    assert not found


@pytest.mark.parametrize("axis_name", [None, "data"])
def test_parameters_in_host_memory(axis_name):
    def loss(params, batch):
        return model()(jax.device_put(params, jax.memory.Space.Device), batch)

    mesh = support.make_mesh(data=2)
    host = NamedSharding(mesh, P(), memory_kind="pinned_host")
    params = jax.device_put(PARAMS, host)
    grad_fn = declared.value_and_grad(loss, microbatch_size=4, axis_name=axis_name)
    assert_close(grad_fn(params, (X, MASK))[1], EXPECTED[1], 1e-4)
    types = jax.make_jaxpr(lambda p: grad_fn(p, (X, MASK))[1])(params).out_avals
    assert {x.memory_space for x in types} == {jax.memory.Space.Host}


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        (P("model"), ValueError, r"params\['in'\].*no 'model'"),
        (P(None, None, "data"), ValueError, r"params\['in'\].*\(8, 16\)"),
        ("data", TypeError, r"params\['in'\].*PartitionSpec"),
        ({"in": P()}, ValueError, "`grad_sharding` does not match"),
    ],
)
def test_a_wrong_sharding_names_the_leaf(given, error, message):
    with pytest.raises(error, match=message):
        run(support.make_mesh(data=4), model(), grad_sharding=given)
