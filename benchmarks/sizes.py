"""Time against peak memory, over microbatch sizes."""

import jax

import jaccum
from benchmarks import harness, hlo, transformer
from benchmarks.harness import mib, ms, race, table
from benchmarks.microbatch import peer, step_of

ROWS, SIZES = 32, (1, 2, 4, 8, 16)
CONTESTANTS = ("jaccum", "optax", "unsplit")


def rows():
    loss = transformer.loss
    grad_fns = {}
    for size in SIZES:
        grad_fns["jaccum", size] = jaccum.value_and_grad(loss, microbatch_size=size)
        grad_fns["optax", size] = peer(loss, size)
    grad_fns["unsplit", ROWS] = jax.value_and_grad(loss)
    weights, tokens = transformer.weights(), transformer.tokens(ROWS)
    steps = [step_of(grad_fn, weights, tokens) for grad_fn in grad_fns.values()]
    cells = {
        key: f"{ms(seconds)}, {mib(hlo.peak(step.compiled))}"
        for key, step, seconds in zip(grad_fns, steps, race(steps, 5), strict=True)
    }
    for size in (*SIZES, ROWS):
        yield size, *(cells.get((name, size), "-") for name in CONTESTANTS)


def main():
    harness.print_machine()
    table(["Rows at once", *CONTESTANTS], rows())


if __name__ == "__main__":
    main()
