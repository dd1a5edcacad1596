"""`ConditionalAccumulator.apply_grad` beside a bare jitted, donated add."""

import concurrent.futures

import jax
import optax

import jaccum
from benchmarks import harness
from benchmarks.harness import race, table, times

CALLS = 240


def compare(name, shapes):
    grads = harness.normal(shapes)
    add, total = jax.jit(optax.tree.add, donate_argnums=0), [harness.normal(shapes)]
    acc = jaccum.ConditionalAccumulator(grads)

    def bare():
        for _ in range(CALLS):
            total[0] = add(total[0], grads)
        return total

    def push(calls):
        for _ in range(calls):
            acc.apply_grad(grads, 0)

    def threads(count):
        with concurrent.futures.ThreadPoolExecutor(count) as pool:
            list(pool.map(push, [CALLS // count] * count))
        return acc.state  # Waits for the additions.

    mine, theirs, eight = race([lambda: threads(1), bare, lambda: threads(8)])
    micros = (f"{1e6 * seconds / CALLS:.0f} µs" for seconds in (mine, theirs))
    return name, *micros, times(mine / theirs), times(mine / eight)


def main():
    harness.print_machine()
    workloads = {"4M parameters": [(1024, 1024)] * 4, "A scalar": [()]}
    header = ["One call", "`apply_grad`", "Bare add", "Time", "Throughput of 8 threads"]
    table(header, (compare(*item) for item in workloads.items()))


if __name__ == "__main__":
    main()
