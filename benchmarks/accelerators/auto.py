"""An unchanged loss, beside the same loss rewritten for a declared reduction."""

import functools

import jax
import jax.numpy as jnp
import optax

import jaccum
from benchmarks.accelerators.many_calls import CLIPPED, EVERY
from benchmarks.accelerators.one_call import MICROBATCHES

Z_LOSS = 1e-4
CONTESTANTS = ("unchanged", "declared")
WINDOW = "A window of 8 calls, beside a `Loss`"


def _token_losses(model, params, batch):
    logits = model.logits(params, batch["tokens"]).astype(jnp.float32)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"])
    return losses, jax.nn.logsumexp(logits, -1) ** 2


def _masked_mean(model, contestant):
    """The loss, and its options."""

    def unchanged(params, batch):
        (losses, squares), mask = _token_losses(model, params, batch), batch["mask"]
        z_loss = jnp.sum(squares * mask) / mask.sum()
        return jnp.sum(losses * mask) / mask.sum() + Z_LOSS * z_loss

    def rewritten(params, batch):
        losses, squares = _token_losses(model, params, batch)
        return jaccum.reduce_loss(losses + Z_LOSS * squares, batch["mask"])

    if contestant == "unchanged":
        return unchanged, {}
    return rewritten, {"reduction": "mean"}


def masked_mean(model, contestant, size):
    loss, options = _masked_mean(model, contestant)
    return jaccum.value_and_grad(loss, microbatch_size=size, **options)


def window(model, contestant):
    """A step for one row a call, and its arguments' shapes."""
    loss, options = _masked_mean(model, contestant)
    tx, params = jaccum.accumulate(CLIPPED, EVERY), model.params()
    step = jaccum.train_step(loss, tx, donate=True, **options)
    return step, (params, jax.eval_shape(tx.init, params), model.batch(1))


def in_batch_negatives(model, contestant, size):
    def embed(params, batch):
        """A query and a passage for each row: its first and its last position."""
        logits = model.logits(params, batch["tokens"])
        return [logits[:, i, :256].astype(jnp.float32) for i in (0, -1)]

    def loss(embed, params, batch):
        queries, passages = embed(params, batch)
        scores, labels = queries @ passages.T, jnp.arange(len(queries))
        return optax.softmax_cross_entropy_with_integer_labels(scores, labels).mean()

    if contestant == "unchanged":
        unchanged = functools.partial(loss, embed)
        return jaccum.value_and_grad(unchanged, microbatch_size=size)
    split = jaccum.microbatch(embed, microbatch_size=size, out_reduction="concat")
    return jax.value_and_grad(functools.partial(loss, split))


LOSSES = {
    "Masked mean and z-loss, beside a `Loss`": masked_mean,
    "In-batch negatives, beside `microbatch`": in_batch_negatives,
}
ROWS = [*LOSSES, WINDOW]


def cost(target, decoder, row, contestant):
    if row == WINDOW:
        step, arguments = window(decoder, contestant)
        lowered = step.lower(*target.on_one_device(arguments))
        return target.cost(lowered, f"auto {row} {contestant}", calls=EVERY)
    arguments = target.on_one_device((decoder.params(), decoder.batch(MICROBATCHES)))
    lowered = jax.jit(LOSSES[row](decoder, contestant, 1)).lower(*arguments)
    return target.cost(lowered, f"auto {row} {contestant}", closes=False)
