"""A ResNet-18 with batch normalization, and the ways to take its gradient."""

import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import jaccum

Norm = functools.partial(nn.BatchNorm, use_running_average=False, momentum=0.9)
Conv = functools.partial(nn.Conv, use_bias=False)


class Block(nn.Module):
    width: int
    stride: int

    @nn.compact
    def __call__(self, x):
        y = nn.relu(Norm()(Conv(self.width, (3, 3), self.stride)(x)))
        y = Norm()(Conv(self.width, (3, 3))(y))
        if y.shape != x.shape:
            x = Norm()(Conv(self.width, (1, 1), self.stride)(x))
        return nn.relu(x + y)


class Net(nn.Module):
    width: int
    block: type = Block

    @nn.compact
    def __call__(self, x):
        x = nn.relu(Norm()(Conv(self.width, (7, 7), 2)(x)))
        x = nn.max_pool(x, (3, 3), (2, 2), "SAME")
        for i in range(8):
            stride = 2 if i in (2, 4, 6) else 1
            x = self.block(self.width * 2 ** (i // 2), stride, name=f"block{i}")(x)
        return nn.Dense(1000)(x.mean((1, 2)))


@dataclasses.dataclass(frozen=True)
class Work:
    """`rows` images of `side` pixels squared, in microbatches of `size`."""

    rows: int
    size: int
    side: int
    width: int = 64

    def arguments(self):
        """The parameters, the batch and the running statistics."""
        key, shape = jax.random.key(0), (self.rows, self.side, self.side, 3)
        batch = jax.random.normal(key, shape), jnp.arange(self.rows) % 1000
        variables = Net(self.width).init(key, batch[0][:1])
        return variables["params"], batch, variables["batch_stats"]

    def shapes(self):
        return jax.eval_shape(self.arguments)

    def loss(self, params, batch, statistics, block=Block):
        variables = {"params": params, "batch_stats": statistics}
        net = Net(self.width, block)
        logits, new = net.apply(variables, batch[0], mutable="batch_stats")
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch[1])
        return losses.mean(), new["batch_stats"]


def _split(work, **options):
    return jaccum.value_and_grad(
        work.loss, microbatch_size=work.size, state_argnum=2, **options
    )


def _whole(work, block=Block):
    return jax.value_and_grad(functools.partial(work.loss, block=block), has_aux=True)


CONTESTANTS = {
    "Unsplit": _whole,
    "Unsplit, each block checkpointed": lambda work: _whole(work, nn.remat(Block)),
    "jaccum": _split,
    '`reduction="mean"`': functools.partial(_split, reduction="mean"),
}
IMAGENET = Work(rows=256, size=16, side=224)
SMALL = Work(rows=64, size=8, side=64)
TINY = Work(rows=8, size=2, side=32, width=8)
