"""`value_and_grad` beside `optax.microbatch`, a plain `scan` and the unsplit batch."""

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding

import jaccum
import jaccum.testing
from benchmarks import harness, transformer
from benchmarks.harness import Step, mib, ms, race, table, times


def mlp_loss(weights, x):
    for w in weights:
        x = jnp.tanh(x @ w)
    return jnp.mean(x**2)


def by_hand(loss, size):
    def run(params, batch):
        # Strided, so that the rows of a sharded batch stay on their devices.
        parts = batch.reshape(size, -1, *batch.shape[1:]).swapaxes(0, 1)

        def step(total, part):
            return optax.tree.add(total, jax.value_and_grad(loss)(params, part)), None

        total, _ = jax.lax.scan(step, (0.0, optax.tree.zeros_like(params)), parts)
        return optax.tree.scale(1 / len(parts), total)

    return run


def peer(loss, size):
    mean = optax.microbatching.AccumulationType.MEAN
    return optax.microbatch(jax.value_and_grad(loss), 1, size, mean)


def step_of(grad_fn, params, batch):
    """`jit` drops the unused carry, so every contestant allocates its result anew."""
    return Step(lambda _, *args: grad_fn(*args), (jnp.zeros(()), params), params, batch)


def compare(name, loss, params, batch, size, axis_name=None, replicas=1):
    ours = jaccum.value_and_grad(
        loss, microbatch_size=size // replicas, axis_name=axis_name
    )
    grad_fns = [ours, peer(loss, size), by_hand(loss, size), jax.value_and_grad(loss)]
    steps = [step_of(grad_fn, params, batch) for grad_fn in grad_fns]
    seconds = race(steps, rounds=15)
    cells = [
        f"{ms(t)}, {mib(s.temporaries)}" for t, s in zip(seconds, steps, strict=True)
    ]
    return name, *cells[:2], times(seconds[1] / seconds[0]), *cells[2:]


def workloads():
    *params, batch = harness.normal([(1024, 1024)] * 8 + [(256, 1024)])
    yield compare("MLP", mlp_loss, params, batch, 32)
    mesh = Mesh(jax.devices()[:4], ("data",))
    params = jax.device_put(params, NamedSharding(mesh, jax.P()))
    batch = jax.device_put(batch, NamedSharding(mesh, jax.P("data")))
    yield compare(
        f"MLP, {mesh.size} devices", mlp_loss, params, batch, 32, "data", mesh.size
    )
    weights, tokens = transformer.weights(), transformer.tokens(32)
    yield compare("Transformer", transformer.loss, weights, tokens, 4)


def growth():
    params = harness.normal([(1024, 1024)] * 8)
    counts = (8, 80)
    steps = [
        step_of(
            jaccum.value_and_grad(mlp_loss, microbatch_size=32),
            params,
            *harness.normal([(32 * count, 1024)]),
        )
        for count in counts
    ]
    for count, step, seconds in zip(counts, steps, race(steps, rounds=5), strict=True):
        yield count, ms(seconds), ms(step.compile_seconds), mib(step.temporaries)


def main():
    jaccum.testing.set_virtual_cpus_to_at_least(4)
    harness.print_machine()
    header = ["Time, temporaries", "jaccum", "`optax.microbatch`", "Speed-up"]
    table([*header, "Plain `scan`", "Unsplit"], workloads())
    table(["MLP: microbatches", "Run", "Compile", "Temporaries"], growth())


if __name__ == "__main__":
    main()
