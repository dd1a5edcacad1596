"""BERT's forward pass in JAX, on a dict of weights with the published names.

The layers' weights are stacked under "layers", so that one layer is compiled.
"""

import jax
import jax.numpy as jnp
import numpy as np


def from_published(arrays):
    """Stacks the layers, and drops what a sentence's vector does not depend on."""
    arrays = {name.removeprefix("bert."): x for name, x in arrays.items()}
    depth, first = sum(n.endswith("query.weight") for n in arrays), "encoder.layer.0."
    names = [name.removeprefix(first) for name in arrays if name.startswith(first)]
    weights = {
        name: x
        for name, x in arrays.items()
        if name.startswith("embeddings.") and not name.endswith("_ids")
    }
    weights["layers"] = {
        name: np.stack([arrays[f"encoder.layer.{i}.{name}"] for i in range(depth)])
        for name in names
    }
    return jax.tree.map(lambda x: jnp.array(x, jnp.float32), weights)


def to_published(weights):
    arrays = jax.tree.map(np.asarray, weights)
    for name, stack in arrays.pop("layers").items():
        arrays |= {f"encoder.layer.{i}.{name}": x for i, x in enumerate(stack)}
    return arrays


def random_weights(*, vocabulary, width, layers, positions, seed=0):
    rng = np.random.default_rng(seed)
    shapes = {
        "embeddings.word_embeddings.weight": (vocabulary, width),
        "embeddings.position_embeddings.weight": (positions, width),
        "embeddings.token_type_embeddings.weight": (2, width),
    }
    norms = ["embeddings"]
    for i in range(layers):
        norms += [f"encoder.layer.{i}.attention.output", f"encoder.layer.{i}.output"]
        for name, fan_out, fan_in in [
            ("attention.self.query", width, width),
            ("attention.self.key", width, width),
            ("attention.self.value", width, width),
            ("attention.output.dense", width, width),
            ("intermediate.dense", 4 * width, width),
            ("output.dense", width, 4 * width),
        ]:
            shapes[f"encoder.layer.{i}.{name}.weight"] = (fan_out, fan_in)
            shapes[f"encoder.layer.{i}.{name}.bias"] = (fan_out,)
    arrays = {name: rng.normal(0, 0.02, shape) for name, shape in shapes.items()}
    for name in norms:
        arrays[f"{name}.LayerNorm.weight"] = np.ones(width)
        arrays[f"{name}.LayerNorm.bias"] = np.zeros(width)
    return from_published(arrays)


def linear(weights, name, x):
    return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]


def norm(weights, name, x):
    x -= x.mean(axis=-1, keepdims=True)
    x *= jax.lax.rsqrt(jnp.mean(x**2, axis=-1, keepdims=True) + 1e-12)
    return x * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]


def hidden_states(weights, tokens, mask, num_heads):
    """Maps `[rows, length]` tokens to vectors, without dropout. Padding is masked."""
    rows, length = tokens.shape

    def layer(x, w):
        q, k, v = (
            linear(w, f"attention.self.{name}", x).reshape(rows, length, num_heads, -1)
            for name in ("query", "key", "value")
        )
        mixed = jax.nn.dot_product_attention(q, k, v, mask=mask[:, None, None, :])
        x += linear(w, "attention.output.dense", mixed.reshape(x.shape))
        x = norm(w, "attention.output", x)
        wide = jax.nn.gelu(linear(w, "intermediate.dense", x), approximate=False)
        return norm(w, "output", x + linear(w, "output.dense", wide)), None

    x = weights["embeddings.word_embeddings.weight"][tokens]
    x += weights["embeddings.position_embeddings.weight"][:length]
    x += weights["embeddings.token_type_embeddings.weight"][0]
    return jax.lax.scan(layer, norm(weights, "embeddings", x), weights["layers"])[0]


def embed(weights, sentences, num_heads):
    """A unit vector for each row of `(tokens, mask)`, along its tokens' mean."""
    tokens, mask = sentences
    states = hidden_states(weights, tokens, mask, num_heads)
    pooled = jnp.sum(states * mask[..., None], axis=1)
    return pooled / jnp.linalg.norm(pooled, axis=1, keepdims=True)
