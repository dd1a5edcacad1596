"""Timing contestants side by side, and printing what was measured."""

import os
import platform
import random
import statistics
import time

import jax
import jax.numpy as jnp
import optax

from benchmarks import hlo


class Step:
    """A compiled `carry = fun(carry, *args)` that donates its carry."""

    def __init__(self, fun, carry, *args, calls=1):
        self.carry, self.args, self.calls = jax.tree.map(jnp.copy, carry), args, calls
        start = time.perf_counter()
        self.compiled = jax.jit(fun, donate_argnums=0).lower(carry, *args).compile()
        self.compile_seconds = time.perf_counter() - start
        self.temporaries = hlo.temporaries(self.compiled)

    def __call__(self):
        for _ in range(self.calls):
            self.carry = self.compiled(self.carry, *self.args)
        return self.carry


def update_step(tx, apply_updates=optax.apply_updates):
    def step(carry, grads):
        params, state = carry
        updates, state = tx.update(grads, state, params)
        return apply_updates(params, updates), state

    return step


def race(contestants, rounds=9):
    """Median seconds for each function, over interleaved rounds after a warm-up.

    Each round has another order. A call after one that took much memory is slower: by
    8% after the transformer's unsplit batch.
    """
    times, rng = [[] for _ in contestants], random.Random(0)
    for _ in range(rounds + 1):
        pairs = list(zip(contestants, times, strict=True))
        for run, record in rng.sample(pairs, len(pairs)):
            start = time.perf_counter()
            jax.block_until_ready(run())
            record.append(time.perf_counter() - start)
    return [statistics.median(record[1:]) for record in times]


@jax.jit
def error(tree, truth):
    """The L2 distance of two trees, over the second's norm."""
    return optax.tree.norm(optax.tree.sub(tree, truth)) / optax.tree.norm(truth)


def normal(shapes, dtype=jnp.float32, seed=0, scale=0.03):
    keys = jax.random.split(jax.random.key(seed), len(shapes))
    pairs = zip(keys, shapes, strict=True)
    return [scale * jax.random.normal(key, shape, dtype) for key, shape in pairs]


def ms(seconds):
    return f"{1e3 * seconds:.{0 if seconds >= 0.1 else 1}f} ms"


def mib(nbytes):
    return f"{nbytes / 2**20:.1f} MiB"


def gib(nbytes):
    return f"{nbytes / 2**30:.2f} GiB"


def times(ratio):
    return f"{ratio:.{1 if ratio >= 3 else 2}f}x"


def _lines(header, rows):
    yield f"| {' | '.join(header)} |\n|{'---|' * len(header)}\n"
    for row in rows:
        yield f"| {' | '.join(map(str, row))} |\n"


def markdown(header, rows):
    return "".join(_lines(header, rows))


def table(header, rows):
    """Prints a Markdown table, a row at a time as they are measured."""
    for line in _lines(header, rows):
        print(line, end="", flush=True)
    print()


def print_machine():
    device = jax.local_devices()[0]
    print(
        f"*{device.device_kind}, {os.cpu_count()} {platform.machine()} cores; "
        f"jax {jax.__version__}, optax {optax.__version__}*\n"
    )
