"""A Llama-shaped decoder written by hand: float32 weights, bfloat16 arithmetic."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks import harness

HEAD = 128


@dataclasses.dataclass(frozen=True)
class Decoder:
    """By default 888M parameters, on rows of 1,024 tokens."""

    width: int = 2048
    hidden: int = 5632
    depth: int = 16
    unrolled_depth: int = 4
    vocabulary: int = 32_000
    length: int = 1024
    scanned: bool = True
    checkpointed: bool = True
    dtype: str = "bfloat16"  # Of the arithmetic.

    def unrolled(self):
        """With fewer layers, because each one is compiled by itself."""
        depth = self.unrolled_depth
        return dataclasses.replace(self, depth=depth, scanned=False, checkpointed=False)

    def without_checkpoints(self):
        return dataclasses.replace(self, checkpointed=False)

    def batch(self, rows):
        tokens = jax.ShapeDtypeStruct((rows, self.length), jnp.int32)
        mask = jax.ShapeDtypeStruct((rows, self.length), jnp.float32)
        return {"tokens": tokens, "labels": tokens, "mask": mask}

    def random_batch(self, lengths):
        """Random tokens, with a row of each of `lengths`, which are cut to fit."""
        shape = 2, len(lengths), self.length
        ids = np.random.default_rng(0).integers(0, self.vocabulary, shape, np.int32)
        mask = np.float32(np.arange(self.length) < np.asarray(lengths)[:, None])
        return {"tokens": ids[0], "labels": ids[1], "mask": mask}

    def random_params(self):
        """Small, or 16 layers would amplify bfloat16's rounding to a tenth."""
        leaves, structure = jax.tree.flatten(self.params())
        shapes, scale = [x.shape for x in leaves], 0.45 / self.width**0.5
        return structure.unflatten(harness.normal(shapes, scale=scale))

    def params(self):
        def weights(*shape):
            return jax.ShapeDtypeStruct(shape, jnp.float32)

        def layer(*stack):
            d, h = self.width, self.hidden
            shapes = dict.fromkeys(("query", "key", "value", "out"), (d, d))
            shapes |= {"gate": (d, h), "up": (d, h), "down": (h, d)}
            shapes |= {"attention_norm": (d,), "mlp_norm": (d,)}
            return {name: weights(*stack, *shape) for name, shape in shapes.items()}

        return {
            "embedding": weights(self.vocabulary, self.width),
            "layers": layer(self.depth) if self.scanned else [layer()] * self.depth,
            "norm": weights(self.width),
        }

    def logits(self, params, tokens):
        x = params["embedding"][tokens].astype(self.dtype)
        layer = _layer
        if self.checkpointed:
            layer = jax.checkpoint(layer, prevent_cse=not self.scanned)
        if self.scanned:
            x, _ = jax.lax.scan(lambda *args: (layer(*args), None), x, params["layers"])
        else:
            for weights in params["layers"]:
                x = layer(x, weights)
        return _norm(x, params["norm"]) @ params["embedding"].astype(x.dtype).T

    def token_losses(self, params, batch):
        logits = self.logits(params, batch["tokens"]).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"])

    def summed_loss(self, params, batch):
        return jnp.sum(self.token_losses(params, batch) * batch["mask"])

    def loss(self, params, batch):
        return self.summed_loss(params, batch) / batch["mask"].sum()


def _norm(x, gain):
    wide = x.astype(jnp.float32)
    scale = jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + 1e-6)
    return (wide * scale * (1 + gain)).astype(x.dtype)


def _layer(x, weights):
    def linear(name, x):
        return x @ weights[name].astype(x.dtype)

    h = _norm(x, weights["attention_norm"])
    heads = (*x.shape[:2], -1, HEAD)
    q, k, v = (linear(name, h).reshape(heads) for name in ("query", "key", "value"))
    mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
    x += linear("out", mixed.reshape(x.shape))
    h = _norm(x, weights["mlp_norm"])
    return x + linear("down", jax.nn.silu(linear("gate", h)) * linear("up", h))


FULL = Decoder()
# Deep, which costs nothing to compile, so that the gradient outgrows a TPU's cache.
SMALL = Decoder(
    width=512, hidden=1024, depth=48, unrolled_depth=1, vocabulary=1024, length=32
)
