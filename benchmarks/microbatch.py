"""`value_and_grad` beside `optax.microbatch`, `with_refs` and the unsplit batch."""

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding

import jaccum
import jaccum.testing
from benchmarks import harness, refs, transformer
from benchmarks.harness import Step, mib, ms, race, table, times


def mlp_loss(weights, x):
    for w in weights:
        x = jnp.tanh(x @ w)
    return jnp.mean(x**2)


def with_refs(loss, size, mesh):
    """On a mesh, each replica has sums of its own, and they are added up once."""

    replicas = mesh.size if mesh else 1

    def run(params, batch):
        share = size / replicas / (len(batch) * replicas)
        return refs.value_and_grad(loss, params, batch, size // replicas, share)

    if mesh is None:
        return run
    return jax.shard_map(
        lambda *args: jax.lax.psum(run(*args), "data"),
        mesh=mesh,
        in_specs=(jax.P(), jax.P("data")),
        out_specs=jax.P(),
        check_vma=False,
    )


def peer(loss, size):
    mean = optax.microbatching.AccumulationType.MEAN
    return optax.microbatch(jax.value_and_grad(loss), 1, size, mean)


def step_of(grad_fn, params, batch):
    """`jit` drops the unused carry, so every contestant allocates its result anew."""
    return Step(lambda _, *args: grad_fn(*args), (jnp.zeros(()), params), params, batch)


def compare(name, loss, params, batch, size, mesh=None, rounds=5):
    options = {"axis_name": "data"} if mesh else {}
    ours = jaccum.value_and_grad(
        loss, microbatch_size=size // (mesh.size if mesh else 1), **options
    )
    others = peer(loss, size), with_refs(loss, size, mesh), jax.value_and_grad(loss)
    steps = [step_of(grad_fn, params, batch) for grad_fn in (ours, *others)]
    seconds = race(steps, rounds)
    if not all(harness.error(s.carry[1], steps[-1].carry[1]) < 1e-4 for s in steps):
        raise ArithmeticError(f"{name}: a gradient is not the unsplit batch's.")
    cells = [
        f"{ms(t)}, {mib(s.temporaries)}" for t, s in zip(seconds, steps, strict=True)
    ]
    return name, *cells[:2], times(seconds[1] / seconds[0]), *cells[2:]


def workloads():
    *params, batch = harness.normal([(1024, 1024)] * 8 + [(256, 1024)])
    yield compare("MLP", mlp_loss, params, batch, 32, rounds=11)
    mesh = Mesh(jax.devices()[:4], ("data",))
    params = jax.device_put(params, NamedSharding(mesh, jax.P()))
    batch = jax.device_put(batch, NamedSharding(mesh, jax.P("data")))
    yield compare(f"MLP, {mesh.size} devices", mlp_loss, params, batch, 32, mesh)
    weights, tokens = transformer.weights(), transformer.tokens(32)
    yield compare("Transformer", transformer.loss, weights, tokens, 4, rounds=11)


def main():
    jaccum.testing.set_virtual_cpus_to_at_least(4)
    harness.print_machine()
    header = ["Time, temporaries", "jaccum", "`optax.microbatch`", "Speed-up"]
    table([*header, "`with_refs`", "Unsplit"], workloads())


if __name__ == "__main__":
    main()
