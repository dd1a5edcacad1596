"""What an unchanged loss costs to trace and to run, beside a rewritten one."""

import dataclasses
import functools
import statistics
import time

import jax
import jax.numpy as jnp

from benchmarks import harness
from benchmarks.accelerators import auto, decoder
from benchmarks.accelerators.one_call import MICROBATCHES
from benchmarks.harness import mib, ms, race, table, times

TINY = decoder.Decoder(width=256, hidden=512, depth=4, vocabulary=1024, length=32)


def trace_seconds(model, row, contestant):
    """Processor time from empty caches, as in a program that has just started."""
    if row == auto.WINDOW:
        fun, arguments = auto.window(model, contestant)
    else:
        fun = auto.LOSSES[row](model, contestant, 1)
        arguments = model.params(), model.batch(MICROBATCHES)
    jax.clear_caches()
    start = time.process_time()
    jax.jit(fun).trace(*arguments)
    return time.process_time() - start


def tracing(rounds=3):
    unrolled = dataclasses.replace(decoder.FULL.unrolled(), depth=decoder.FULL.depth)
    for layers, model in {"Scanned": decoder.FULL, "Unrolled": unrolled}.items():
        for row in auto.ROWS:
            trace = functools.partial(trace_seconds, model, row)
            seconds = [list(map(trace, auto.CONTESTANTS)) for _ in range(rounds)]
            ours, theirs = map(statistics.median, zip(*seconds, strict=True))
            yield row, layers, ms(ours), ms(theirs), times(ours / theirs)


def gradient_step(grad_fn, params, batch):
    """It leaves the value out, which is a `Loss` for one contestant."""
    return harness.Step(lambda _, *args: grad_fn(*args)[1], params, params, batch)


def running(rows=64, size=8):
    leaves, structure = jax.tree.flatten(TINY.params())
    params = structure.unflatten(harness.normal([x.shape for x in leaves]))
    shape = rows, TINY.length
    tokens = jax.random.randint(jax.random.key(0), shape, 0, TINY.vocabulary)
    batch = {
        "tokens": tokens,
        "labels": tokens[::-1],
        "mask": jnp.float32(tokens > 200),
    }
    for name, loss in auto.LOSSES.items():
        grad_fns = [loss(TINY, name, size) for name in auto.CONTESTANTS]
        steps = [gradient_step(grad_fn, params, batch) for grad_fn in grad_fns]
        seconds = race(steps)
        pairs = zip(seconds, steps, strict=True)
        cells = [f"{ms(t)}, {mib(step.temporaries)}" for t, step in pairs]
        yield name, *cells, times(seconds[0] / seconds[1])


def main():
    harness.print_machine()
    header = ["Unchanged", "Declared", "Ratio"]
    table(["Time to trace", "Layers", *header], tracing())
    table(["Time to run, temporaries", *header], running())


if __name__ == "__main__":
    main()
