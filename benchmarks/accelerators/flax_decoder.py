"""The same decoder from Flax NNX's own layers, which cast to its `dtype`.

On a mesh, it constrains its activations to the axis "data", as large models do.
"""

import dataclasses
import functools

import jax
from flax import nnx

from benchmarks.accelerators.decoder import HEAD, Decoder


def _by_rows(x, features=None):
    """Shards rows over "data", and features over the axis given if the mesh has it."""
    mesh = jax.sharding.get_abstract_mesh()
    spec = jax.P("data", None, features if features in mesh.axis_names else None)
    if "data" in mesh.explicit_axes:
        return jax.sharding.reshard(x, spec)
    if "data" in mesh.axis_names:
        return jax.lax.with_sharding_constraint(x, spec)
    return x


class Layer(nnx.Module):
    def __init__(self, config, rngs):
        d, h = config.width, config.hidden
        options = {"dtype": config.dtype, "rngs": rngs}
        linear = functools.partial(nnx.Linear, use_bias=False, **options)
        self.query, self.key, self.value, self.out = (linear(d, d) for _ in range(4))
        self.gate, self.up, self.down = linear(d, h), linear(d, h), linear(h, d)
        self.attention_norm = nnx.RMSNorm(d, **options)
        self.mlp_norm = nnx.RMSNorm(d, **options)

    def __call__(self, x):
        h = self.attention_norm(x)
        heads = (*x.shape[:2], -1, HEAD)
        q, k, v = (
            _by_rows(f(h), "model").reshape(heads)
            for f in (self.query, self.key, self.value)
        )
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x = _by_rows(x + self.out(_by_rows(mixed.reshape(x.shape), "model")))
        h = self.mlp_norm(x)
        gate, up = (_by_rows(f(h), "model") for f in (self.gate, self.up))
        return _by_rows(x + self.down(nnx.silu(gate) * up))


class Model(nnx.Module):
    def __init__(self, config, rngs):
        self.config = config
        options = {"dtype": config.dtype, "rngs": rngs}
        self.embed = nnx.Embed(config.vocabulary, config.width, **options)
        self.norm = nnx.RMSNorm(config.width, **options)
        if config.scanned:
            keys = jax.random.split(rngs.params(), config.depth)
            self.layers = nnx.vmap(lambda key: Layer(config, nnx.Rngs(key)))(keys)
        else:
            self.layers = nnx.List(Layer(config, rngs) for _ in range(config.depth))

    def __call__(self, tokens):
        def apply(x, layer):
            return layer(x)

        if self.config.checkpointed:
            apply = nnx.remat(apply, prevent_cse=not self.config.scanned)
        explicit = "data" in jax.sharding.get_abstract_mesh().explicit_axes
        x = _by_rows(self.embed(tokens, jax.P("data") if explicit else None))
        if self.config.scanned:
            x = nnx.scan(apply, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(
                x, self.layers
            )
        else:
            x = functools.reduce(apply, self.layers, x)
        return _by_rows(self.embed.attend(self.norm(x)), "model")


class FlaxDecoder(Decoder):
    @classmethod
    def like(cls, decoder):
        return cls(**dataclasses.asdict(decoder))

    @functools.cached_property
    def _split(self):
        return nnx.split(nnx.eval_shape(lambda: Model(self, nnx.Rngs(0))))

    def params(self):
        return self._split[1]

    def logits(self, params, tokens):
        return nnx.merge(self._split[0], params)(tokens)
