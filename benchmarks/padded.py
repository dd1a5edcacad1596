"""Padded batches of real lengths, and the contestants that `trim` meets on them."""

import dataclasses
import json
import pathlib
from typing import NamedTuple

import jax
import numpy as np
import optax

import jaccum
from benchmarks.accelerators import one_call
from benchmarks.contest import Contest, Entry, one_program

LENGTHS = json.loads(pathlib.Path(__file__).with_name("lengths.json").read_text())
TRIM = jaccum.Trim(lambda batch: batch["mask"])
TITLES = {
    "jaccum": "`trim`",
    "untrimmed": "Without `trim`",
    "optax": "`optax.microbatch`",
    "unsplit": "Unsplit",
    "by hand": "Bucketed by hand",
    "real tokens": "Real tokens alone",
}


class Workload(NamedTuple):
    """Rows of `lengths`, padded or cut to `full`, and `size` full rows a microbatch."""

    lengths: np.ndarray
    full: int
    size: int

    @classmethod
    def of(cls, lengths, full, size):
        return cls(np.minimum(lengths, full), full, size)

    def model(self, decoder):
        return dataclasses.replace(decoder, length=self.full)

    def tiny(self):
        """Lengths in the same proportions, and few of them."""
        return self.of(-(-self.lengths[:4] * 8 // self.full), 8, 2)


WORKLOADS = {
    "GSM8K": Workload.of(LENGTHS["gsm8k"], 512, 8),
    "Instructions": Workload.of(LENGTHS["instructions"], 1024, 4),
    "No padding": Workload.of([512] * 32, 512, 8),
}
REAL = ("GSM8K", "Instructions")


def buckets(work, lengths):
    """Each microbatch's length and rows, the shortest first.

    The rows that do not fill a microbatch move up to the next length, as under `trim`.
    """
    order = np.argsort(lengths, kind="stable")
    for halving in range(TRIM.halvings, -1, -1):
        length, rows = -(-work.full >> halving), work.size << halving
        while len(order) >= rows and lengths[order[rows - 1]] <= length:
            yield length, order[:rows]
            order = order[rows:]
    if len(order):
        yield work.full, order


def by_hand(model, work):
    """Sorts on the host, and calls one program for each shape, which donates its sums.

    It compiles only the shapes that this batch needs. Sorting and cutting are timed.
    """
    shapes = sorted({(len(rows), n) for n, rows in buckets(work, work.lengths)})

    def add(total, params, batch, share):
        def loss(params):
            return share * model.summed_loss(params, batch)

        return optax.tree.add(total, jax.value_and_grad(loss)(params))

    def zeros(params):
        return np.float32(0), optax.tree.zeros_like(params)

    def lower():
        params, step = model.params(), jax.jit(add, donate_argnums=0)
        total = jax.eval_shape(zeros, params)
        parts = (dataclasses.replace(model, length=n).batch(k) for k, n in shapes)
        steps = [step.lower(total, params, part, np.float32(1)) for part in parts]
        return [jax.jit(zeros).lower(params), *steps]

    def start(programs, params, batch):
        steps = dict(zip(shapes, programs[1:], strict=True))

        def run():
            total, lengths = programs[0](params), np.count_nonzero(batch["mask"], 1)
            share = np.float32(1 / lengths.sum())
            for length, rows in buckets(work, lengths):
                part = {name: x[rows, :length] for name, x in batch.items()}
                total = steps[len(rows), length](total, params, part, share)
            return total

        return run

    return Entry(lower, start)


def real_tokens(model, work):
    """The goal: as many rows, all of the mean length, in microbatches as large."""
    length, rows = round(work.lengths.mean()), len(work.lengths)
    model = dataclasses.replace(model, length=length)
    count = max(1, round(rows * length / (work.size * work.full)))
    entry = one_program(
        one_call.ours(model, -(-rows // count)), model, model.batch(rows)
    )

    def start(programs, params, _):
        return entry.start(programs, params, model.random_batch([length] * rows))

    return Entry(entry.lower, start, gradient=None)


def contest(decoder, work):
    model, size = work.model(decoder), work.size
    grad_fns = {
        "jaccum": one_call.ours(model, size, trim=TRIM),
        "untrimmed": one_call.ours(model, size),
        "optax": one_call.peer(model, size),
        "unsplit": one_call.unsplit(model, size),
    }
    entries = {
        k: one_program(x, model, model.batch(len(work.lengths)))
        for k, x in grad_fns.items()
    }
    if is_padded := work.lengths.min() < work.full:
        entries["by hand"] = by_hand(model, work)
        entries["real tokens"] = real_tokens(model, work)

    def data():
        return model.random_params(), model.random_batch(work.lengths)

    return Contest(entries, data, rounds=3 if is_padded else 9)
