"""An NNX decoder under data and tensor parallelism, and one of two processes for it."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import P

import jaccum
import jaccum.nnx
from benchmarks import processes
from tests import support

VOCABULARY, WIDTH, HEADS, LENGTH = 128, 64, 2, 4
ROWS, SPLIT = P("data"), P("data", None, "model")


def product(x, y, spec):
    """`x @ y`, sharded as people write it on each kind of mesh."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.explicit_axes:
        return jnp.dot(x, y, out_sharding=spec)
    return x @ y if mesh.empty else jax.lax.with_sharding_constraint(x @ y, spec)


def weight(rng, shape, *spec):
    value = (rng.normal(size=shape) / shape[-2] ** 0.5).astype("float32")
    mesh = jax.sharding.get_mesh()
    return nnx.Param(jnp.asarray(value) if mesh.empty else put(value, mesh, P(*spec)))


def put(x, mesh, spec):
    sharding = jax.NamedSharding(mesh, spec)
    return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)


class Layers(nnx.Module):
    """Two blocks, stacked for `nnx.scan`."""

    def __init__(self, rng, rate):
        shape = 2, WIDTH, WIDTH
        self.query, self.key, self.value, self.up = (
            weight(rng, shape, None, None, "model") for _ in range(4)
        )
        self.out, self.down = (weight(rng, shape, None, "model") for _ in range(2))
        self.dropout = nnx.Dropout(rate, rngs=nnx.Rngs(1))

    def __call__(self, x):
        q, k, v = (
            product(x, w[...], SPLIT).reshape(*x.shape[:2], HEADS, -1)
            for w in (self.query, self.key, self.value)
        )
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
        scores = jax.nn.softmax(scores - 1e9 * (1 - np.tri(LENGTH, dtype="float32")))
        mixed = jnp.einsum("bhqk,bkhd->bqhd", scores, v).reshape(x.shape)
        x += product(mixed, self.out[...], ROWS)
        hidden = jax.nn.gelu(product(x, self.up[...], SPLIT))
        return x + self.dropout(product(hidden, self.down[...], ROWS))


class Decoder(nnx.Module):
    def __init__(self, rate=0.0):
        rng = np.random.default_rng(0)
        self.embedding = weight(rng, (VOCABULARY, WIDTH))
        self.layers = Layers(rng, rate)
        self.head = weight(rng, (WIDTH, VOCABULARY))
        self.tokens_seen = nnx.Variable(jnp.zeros(()))

    def __call__(self, tokens):
        @nnx.split_rngs(splits=2)
        @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        @nnx.remat
        def blocks(x, layer):
            return layer(x)

        self.tokens_seen[...] += tokens.size
        x = product(jax.nn.one_hot(tokens, VOCABULARY), self.embedding[...], ROWS)
        return product(blocks(x, self.layers), self.head[...], ROWS)


def make_batch(rows=12):
    rng = np.random.default_rng(1)
    batch = {
        "tokens": rng.integers(VOCABULARY, size=(rows, LENGTH + 1), dtype="int32"),
        "mask": rng.choice([0, 1, 1], (rows, LENGTH)).astype("float32"),
    }
    batch["mask"][:4] = 0  # The replicas have very different numbers of tokens.
    mesh = jax.sharding.get_mesh()
    return batch if mesh.empty else {k: put(x, mesh, ROWS) for k, x in batch.items()}


def token_losses(model, batch):
    labels = jax.nn.one_hot(batch["tokens"][:, 1:], VOCABULARY)
    return optax.softmax_cross_entropy(model(batch["tokens"][:, :-1]), labels)


def loss(model, batch):
    return jaccum.reduce_loss(token_losses(model, batch), batch["mask"])


def big_batch():
    """The value and gradient of the whole batch, from Flax, off any mesh."""

    def plain_loss(model, batch):
        return (token_losses(model, batch) * batch["mask"]).sum() / batch["mask"].sum()

    return jax.device_get(
        nnx.jit(nnx.value_and_grad(plain_loss))(Decoder(), make_batch())
    )


def main():
    processes.join(*sys.argv[1:], devices=2)
    value, grads = big_batch()
    mesh = support.make_mesh(data=2, model=2)
    assert [device.process_index for device in mesh.devices[:, 0]] == [0, 1]
    grad_fn = jaccum.nnx.value_and_grad(
        loss, microbatch_size=2, axis_name="data", state_reduction="sum"
    )
    with jax.set_mesh(mesh):
        model = Decoder()
        actual = grad_fn(model, make_batch())

    pairs = (
        jax.tree.leaves((actual[0].value, actual[1])),
        jax.tree.leaves((value, grads)),
    )
    for x, expected in zip(*pairs, strict=True):
        for shard in x.addressable_shards:
            support.assert_close(shard.data, expected[shard.index])
    assert model.tokens_seen.get_value().addressable_data(0) == 12 * LENGTH
    jax.distributed.shutdown()
    print("matched")


if __name__ == "__main__":
    main()
