"""GPT-2's forward pass in JAX, on a flat dict of weights with the published names."""

import jax
import jax.numpy as jnp
import numpy as np


def random_weights(*, vocabulary, width, layers, positions, seed=0):
    rng = np.random.default_rng(seed)
    shapes = {"wte.weight": (vocabulary, width), "wpe.weight": (positions, width)}
    norms = ["ln_f"]
    for i in range(layers):
        norms += [f"h.{i}.ln_1", f"h.{i}.ln_2"]
        for name, fan_in, fan_out in [
            ("attn.c_attn", width, 3 * width),
            ("attn.c_proj", width, width),
            ("mlp.c_fc", width, 4 * width),
            ("mlp.c_proj", 4 * width, width),
        ]:
            shapes[f"h.{i}.{name}.weight"] = (fan_in, fan_out)
            shapes[f"h.{i}.{name}.bias"] = (fan_out,)
    weights = {name: rng.normal(0, 0.02, shape) for name, shape in shapes.items()}
    for name in norms:
        weights |= {f"{name}.weight": np.ones(width), f"{name}.bias": np.zeros(width)}
    return {name: jnp.asarray(x, jnp.float32) for name, x in weights.items()}


def logits(weights, tokens, num_heads):
    """Maps `[rows, length]` tokens to next-token logits. Padding goes on the right."""

    def linear(name, x):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(name, x):
        x -= x.mean(axis=-1, keepdims=True)
        x *= jax.lax.rsqrt(jnp.mean(x**2, axis=-1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    rows, length = tokens.shape
    x = weights["wte.weight"][tokens] + weights["wpe.weight"][:length]
    for i in range(sum(name.endswith("ln_1.weight") for name in weights)):
        qkv = linear(f"h.{i}.attn.c_attn", norm(f"h.{i}.ln_1", x))
        q, k, v = jnp.unstack(qkv.reshape(rows, length, 3, num_heads, -1), axis=2)
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += linear(f"h.{i}.attn.c_proj", mixed.reshape(x.shape))
        hidden = jax.nn.gelu(linear(f"h.{i}.mlp.c_fc", norm(f"h.{i}.ln_2", x)))
        x += linear(f"h.{i}.mlp.c_proj", hidden)
    return norm("ln_f", x) @ weights["wte.weight"].T


def token_losses(weights, tokens, num_heads):
    """The loss of predicting each token but the first, as `[rows, length - 1]`."""
    scores = jax.nn.log_softmax(logits(weights, tokens[:, :-1], num_heads))
    return -jnp.take_along_axis(scores, tokens[:, 1:, None], axis=-1)[..., 0]
