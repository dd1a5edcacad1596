"""What one call of `train_step` costs in Python, beside the same under `jax.jit`."""

import statistics
import time

import jax
import jax.numpy as jnp
import optax

import jaccum
from benchmarks import harness
from benchmarks.harness import table, times

LAYERS, WIDTH = 300, 4  # Arrays this small leave only the cost of the call.


def loss(params, x):
    return sum(jnp.mean(x @ layer["w"] + layer["b"]) for layer in params.values())


def cpu_seconds(runs, rounds=200):
    """Median processor time of each function, over interleaved rounds."""
    seconds = [[] for _ in runs]
    for _ in range(rounds):
        for run, record in zip(runs, seconds, strict=True):
            start = time.process_time()
            run()
            record.append(time.process_time() - start)
    return list(map(statistics.median, seconds))


def loop(call, init):
    layer = {"w": (WIDTH, WIDTH), "b": (WIDTH,)}
    params = {
        f"layer_{i}": {name: jnp.ones(shape) for name, shape in layer.items()}
        for i in range(LAYERS)
    }
    carry, x = [params, init(params)], jnp.ones((4, WIDTH))

    def run():
        *carry[:], value = call(*carry, x)
        value.block_until_ready()

    return run


def rows():
    adam = optax.adam(1e-3)
    for name, tx, donate in [
        ("Adam", adam, False),
        ("Adam, donated", adam, True),
        ("`accumulate` of Adam, donated", jaccum.accumulate(adam, 8), True),
    ]:
        step = jaccum.train_step(loss, tx, microbatch_size=2, donate=donate)
        jitted = jax.jit(step, donate_argnums=(0, 1) if donate else ())
        alone, outer = cpu_seconds([loop(call, step.init) for call in (step, jitted)])
        yield name, harness.ms(alone), harness.ms(outer), times(alone / outer)


def main():
    harness.print_machine()
    header = [f"A call, {2 * LAYERS} parameters", "`train_step`", "Under `jit`", "Time"]
    table(header, rows())


if __name__ == "__main__":
    main()
