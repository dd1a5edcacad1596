"""Fine-tuning distilgpt2: gradient error, memory and time. It downloads the model."""

import functools
import pathlib
import sys

import jax
import numpy as np
import optax

import jaccum
from benchmarks import harness, hlo
from benchmarks.harness import Step, gib, race, table

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))
import finetune

ROWS, SIZE, LENGTH = 16, 2, 128
EVERY = ROWS // SIZE


def contestants(loss):
    """By name: a gradient function that gives `(weight, grads)`, and a wrapper."""

    def whole(weights, batch):
        return batch[1].sum(), jax.grad(lambda w: loss(w, batch).value)(weights)

    def ours(weights, batch):
        return None, jaccum.value_and_grad(loss, microbatch_size=SIZE)(weights, batch)[
            1
        ]

    def peer(weights, batch):
        mean = optax.microbatching.AccumulationType.MEAN
        return optax.microbatch(whole, 1, SIZE, mean)(weights, batch)

    return {
        "Unsplit": (whole, None),
        "`jaccum.value_and_grad`": (ours, None),
        "`jaccum.accumulate`": (whole, jaccum.accumulate),
        "`optax.microbatch`": (peer, None),
        "`optax.MultiSteps`": (whole, optax.MultiSteps),
    }


def make_step(grad_fn, wrap, inner, weights, batch):
    tx = wrap(inner, EVERY) if wrap else inner

    def step(carry, batch):
        call, params, state = carry
        if wrap:
            batch = [x.reshape(EVERY, SIZE, -1)[call % EVERY] for x in batch]
        weight, grads = grad_fn(params, batch)
        updates, state = tx.update(grads, state, params, weight=weight)
        return call + 1, optax.apply_updates(params, updates), state

    carry = np.int32(0), weights, tx.init(weights)
    return Step(step, carry, batch, calls=EVERY if wrap else 1)


def gradient(contestant, weights, batch):
    """The gradient that the optimizer is given, in float64."""
    record = optax.GradientTransformationExtraArgs(
        optax.tree.zeros_like,
        lambda grads, *_, **__: (optax.tree.zeros_like(grads), grads),
    )
    *_, state = make_step(*contestant, record, weights, batch)()
    for field in ("inner_state", "inner_opt_state"):
        state = getattr(state, field, state)
    return np.concatenate(
        [np.ravel(x) for x in jax.tree.leaves(state)], dtype="float64"
    )


def main():
    harness.print_machine()
    weights, config, tokenizer = finetune.load_model("distilbert/distilgpt2")
    batch = [x[:ROWS] for x in finetune.tokenize(None, tokenizer, LENGTH)]
    entries = contestants(
        functools.partial(finetune.loss_fn, num_heads=config["n_head"])
    )

    truth = gradient(entries["Unsplit"], weights, batch)
    errors = [
        np.linalg.norm(gradient(entry, weights, batch) - truth) / np.linalg.norm(truth)
        for entry in entries.values()
    ]
    inner = finetune.make_optimizer(1e-4)
    steps = [make_step(*entry, inner, weights, batch) for entry in entries.values()]
    results = zip(entries, errors, steps, race(steps, rounds=3), strict=True)
    table(
        ["One update", "Gradient's relative error", "Peak memory", "Time"],
        [
            (n, f"{e:.1e}" if e else 0, gib(hlo.peak(s.compiled)), f"{t:.1f} s")
            for n, e, s, t in results
        ],
    )
    del steps
    lengths = batch[1].sum(axis=1)
    print(f"The paragraphs have {lengths.min():.0f} to {lengths.max():.0f} tokens.")
    print("With its defaults, `examples/finetune.py` prints:\n\n> ", end="")
    finetune.main([])


if __name__ == "__main__":
    main()
