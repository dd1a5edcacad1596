"""Trains LoRA adapters of a Flax NNX decoder, and resumes in the middle of a window.

    python examples/nnx_decoder.py CHECKPOINTS --calls 202
    python examples/nnx_decoder.py CHECKPOINTS --calls 400

The second run goes on from the first one's checkpoint, two calls into a window of four,
and ends where one run of 400 calls would. The task is to go on counting from a random
token, in rows of random lengths.
"""

import argparse
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx

import jaccum
import jaccum.nnx

VOCABULARY, LENGTH, ROWS, EVERY = 32, 16, 8, 4


class Block(nnx.Module):
    def __init__(self, width, rank, rate, rngs):
        def linear(inputs, outputs):
            return nnx.LoRALinear(inputs, outputs, lora_rank=rank, rngs=rngs)

        self.norms = nnx.List(nnx.RMSNorm(width, rngs=rngs) for _ in range(2))
        self.qkv, self.out = linear(width, 3 * width), linear(width, width)
        self.up, self.down = linear(width, 4 * width), linear(4 * width, width)
        self.dropout = nnx.Dropout(rate, rngs=rngs)

    def __call__(self, x):
        heads = self.qkv(self.norms[0](x)).reshape(*x.shape[:2], 12, -1)
        mixed = jax.nn.dot_product_attention(*jnp.split(heads, 3, 2), is_causal=True)
        x += self.dropout(self.out(mixed.reshape(x.shape)))
        return x + self.dropout(self.down(nnx.gelu(self.up(self.norms[1](x)))))


class Decoder(nnx.Module):
    def __init__(self, *, width=64, depth=2, rank=8, rate=0.1, seed=0):
        rngs = nnx.Rngs(seed)
        self.embed = nnx.Embed(VOCABULARY, width, rngs=rngs)

        @nnx.split_rngs(splits=depth)
        @nnx.vmap
        def stack(rngs):
            return Block(width, rank, rate, rngs)

        self.blocks = stack(rngs)
        self.head = nnx.LoRALinear(width, VOCABULARY, lora_rank=rank, rngs=rngs)

    def __call__(self, tokens):
        layer = nnx.remat(lambda x, block: block(x))
        layers = nnx.scan(layer, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return self.head(layers(self.embed(tokens), self.blocks))


def loss_fn(model, batch, metrics):
    logits, labels = model(batch["tokens"][:, :-1]), batch["tokens"][:, 1:]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    metrics.update(values=losses, logits=logits, labels=labels, mask=batch["mask"])
    return losses.mean(where=batch["mask"])


def make_batch(call):
    rng = np.random.default_rng(call)
    starts = rng.integers(VOCABULARY, size=(ROWS, 1))
    lengths = rng.integers(1, LENGTH + 1, size=(ROWS, 1))
    return {
        "tokens": np.int32((starts + np.arange(LENGTH + 1)) % VOCABULARY),
        "mask": np.arange(LENGTH) < lengths,
    }


def make_metrics():
    return nnx.MultiMetric(loss=nnx.metrics.Average(), accuracy=nnx.metrics.Accuracy())


def train(folder, calls):
    """Trains until `calls` calls are done in all, and saves everything that changes."""
    model, metrics = Decoder(), make_metrics()
    tx = jaccum.accumulate(optax.adamw(1e-2), EVERY)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.LoRAParam)
    step = jaccum.nnx.train_step(loss_fn, microbatch_size=2, donate=True)

    run = {"model": model, "optimizer": optimizer, "metrics": metrics}
    changing = nnx.Any(nnx.LoRAParam, nnx.Not(nnx.Param))  # All but the frozen base.
    with ocp.CheckpointManager(folder.resolve()) as manager:
        if (done := manager.latest_step()) is not None:
            like = ocp.args.StandardRestore(nnx.state(run, changing))
            nnx.update(run, manager.restore(done, args=like))
        for call in range(done or 0, calls):
            step(model, optimizer, make_batch(call), metrics)
            if (call + 1) % (10 * EVERY) == 0:
                means = metrics.compute()
                print(f"{call + 1:5}", *(f"{k} {x:.3f}" for k, x in means.items()))
                metrics.reset()
        manager.save(calls, args=ocp.args.StandardSave(nnx.state(run, changing)))
    return run


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkpoints", type=pathlib.Path, help="a folder")
    parser.add_argument("--calls", type=int, default=400, help="when to stop")
    options = parser.parse_args()
    train(options.checkpoints, options.calls)


if __name__ == "__main__":
    main()
