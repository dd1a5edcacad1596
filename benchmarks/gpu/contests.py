"""What is timed: the compiled tables' own programs, on random weights and tokens."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks import harness, logits, padded
from benchmarks.accelerators import many_calls, one_call
from benchmarks.accelerators.decoder import Decoder
from benchmarks.accelerators.many_calls import EVERY
from benchmarks.contest import Contest, Entry, one_program

ROUNDS = 7
TINY = Decoder(
    width=128,
    hidden=8,
    depth=2,
    unrolled_depth=1,
    vocabulary=16,
    length=8,
    dtype="float32",
)
TINY_HEAD = dataclasses.replace(TINY, vocabulary=160)


def in_one_call(model):
    rows = one_call.MICROBATCHES
    entries = {
        name: one_program(make(model, 1), model, model.batch(rows))
        for name, make in one_call.CONTESTANTS.items()
    }
    # Unequal, so that a mean of means fails the check.
    lengths = np.arange(1, rows + 1) * model.length // rows
    return Contest(
        entries, lambda: (model.random_params(), model.random_batch(lengths)), ROUNDS
    )


def _window(decoder, row, contestant):
    """From a new state. Adam's first moment is then a tenth of its gradient."""
    tx, step, shapes = many_calls.program(decoder, row, contestant)

    def start(programs, params, whole, parts):
        inputs = [whole] if contestant == "unsplit" else parts
        carry = [jax.tree.map(jnp.copy, x) for x in (params, tx.init(params))]
        jax.block_until_ready((carry, inputs))

        def run():
            for x in inputs:
                carry[:] = programs[0](*carry, x)[:2]
            return carry

        return run

    def gradient(carry):
        return optax.tree.get(carry[1], "mu")

    return Entry(lambda: [step.lower(*shapes)], start, gradient)


def across_calls(decoder, row):
    def gradients():
        shapes = [x.shape for x in many_calls.leaves(decoder)]
        params, *grads = (harness.normal(shapes, seed=seed) for seed in range(3))
        return params, None, grads * (EVERY // 2)

    def tokens():
        # Full rows, for which `MultiSteps`'s mean of means is exact.
        batch = decoder.random_batch([decoder.length] * EVERY)
        parts = [{k: x[i : i + 1] for k, x in batch.items()} for i in range(EVERY)]
        return decoder.random_params(), *jax.device_put((batch, parts))

    has_model = row not in many_calls.UPDATES
    names = [*many_calls.WRAPPERS, *["unsplit"] * has_model]
    entries = {name: _window(decoder, row, name) for name in names}
    return Contest(entries, tokens if has_model else gradients, ROUNDS)


def tables(decoder):
    """For each table and row, what makes its contest."""
    windows = [*many_calls.UPDATES, *many_calls.models(decoder)]
    return {
        "one-call": {
            row: functools.partial(in_one_call, model)
            for row, model in one_call.models(decoder).items()
        },
        "many-calls": {
            row: functools.partial(across_calls, decoder, row) for row in windows
        },
        "trim": {
            row: functools.partial(
                padded.contest, decoder, work.tiny() if decoder is TINY else work
            )
            for row, work in padded.WORKLOADS.items()
        },
        "tiles": logits.contests(TINY_HEAD, 2, 1, ROUNDS, tile_size=4)
        if decoder is TINY
        else logits.contests(logits.GEMMA, one_call.MICROBATCHES, 1, ROUNDS),
    }
