"""`value_and_grad` beside `optax.microbatch`, `with_refs` and the unsplit batch."""

import jax
import optax

import jaccum
from benchmarks import refs
from benchmarks.accelerators.flax_decoder import FlaxDecoder

MICROBATCHES = 8


def ours(model, size, **options):
    return jaccum.value_and_grad(model.loss, microbatch_size=size, **options)


def peer(model, size, each=lambda grads: grads, total=lambda grads: grads):
    """Sums, then divides by the batch's tokens, so that it too is exact.

    `each` lays out a microbatch's gradient, and `total` their sum.
    """

    def summed(params, batch):
        value, grads = jax.value_and_grad(model.summed_loss)(params, batch)
        return value, each(grads)

    def run(params, batch):
        value, grads = optax.microbatch(summed, 1, size)(params, batch)
        return jax.tree.map(lambda x: x / batch["mask"].sum(), (value, total(grads)))

    return run


def with_refs(model, size):
    def run(params, batch):
        share = 1 / batch["mask"].sum()
        return refs.value_and_grad(model.summed_loss, params, batch, size, share)

    return run


def unsplit(model, size):
    return jax.value_and_grad(model.loss)


CONTESTANTS = {
    "jaccum": ours,
    "optax": peer,
    "with_refs": with_refs,
    "unsplit": unsplit,
}


def models(decoder):
    return {
        "Scanned": decoder.without_checkpoints(),
        "Scanned and checkpointed": decoder,
        "Unrolled": decoder.unrolled(),
        "Flax, scanned and checkpointed": FlaxDecoder.like(decoder),
    }


def cost(target, decoder, row, contestant):
    model = models(decoder)[row]
    lowered = lower(target, model, contestant, MICROBATCHES, size=1)
    return target.cost(lowered, f"one call {row} {contestant}", closes=False)


def lower(target, model, contestant, rows, size):
    arguments = target.on_one_device((model.params(), model.batch(rows)))
    return jax.jit(CONTESTANTS[contestant](model, size)).lower(*arguments)
