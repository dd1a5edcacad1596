"""`reduction="auto"` on an unchanged loss, beside the same loss rewritten by hand."""

import functools

import jax
import jax.numpy as jnp
import optax

import jaccum
from benchmarks.accelerators.one_call import MICROBATCHES

Z_LOSS = 1e-4
CONTESTANTS = ("auto", "by hand")


def _token_losses(model, params, batch):
    logits = model.logits(params, batch["tokens"]).astype(jnp.float32)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"])
    return losses, jax.nn.logsumexp(logits, -1) ** 2


def masked_mean(model, contestant, size):
    def unchanged(params, batch):
        (losses, squares), mask = _token_losses(model, params, batch), batch["mask"]
        z_loss = jnp.sum(squares * mask) / mask.sum()
        return jnp.sum(losses * mask) / mask.sum() + Z_LOSS * z_loss

    def rewritten(params, batch):
        losses, squares = _token_losses(model, params, batch)
        return jaccum.reduce_loss(losses + Z_LOSS * squares, batch["mask"])

    if contestant == "auto":
        return jaccum.value_and_grad(unchanged, microbatch_size=size, reduction="auto")
    return jaccum.value_and_grad(rewritten, microbatch_size=size)


def in_batch_negatives(model, contestant, size):
    def embed(params, batch):
        """A query and a passage for each row: its first and its last position."""
        logits = model.logits(params, batch["tokens"])
        return [logits[:, i, :256].astype(jnp.float32) for i in (0, -1)]

    def loss(embed, params, batch):
        queries, passages = embed(params, batch)
        scores, labels = queries @ passages.T, jnp.arange(len(queries))
        return optax.softmax_cross_entropy_with_integer_labels(scores, labels).mean()

    if contestant == "auto":
        unchanged = functools.partial(loss, embed)
        return jaccum.value_and_grad(unchanged, microbatch_size=size, reduction="auto")
    split = jaccum.microbatch(embed, microbatch_size=size, out_reduction="concat")
    return jax.value_and_grad(functools.partial(loss, split))


LOSSES = {
    "Masked mean and z-loss, beside a `Loss`": masked_mean,
    "In-batch negatives, beside `microbatch`": in_batch_negatives,
}


def cost(target, decoder, row, contestant):
    arguments = target.on_one_device((decoder.params(), decoder.batch(MICROBATCHES)))
    lowered = jax.jit(LOSSES[row](decoder, contestant, 1)).lower(*arguments)
    return target.cost(lowered, f"auto {row} {contestant}", closes=False)
