"""Models whose logits are their largest array, and the contestants that tiles meet."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaccum
from benchmarks import padded
from benchmarks.accelerators import one_call
from benchmarks.accelerators.decoder import Decoder
from benchmarks.contest import Contest, one_program

# The width, depth and vocabulary of two public models, with 4,096 tokens a microbatch.
GEMMA = Decoder(width=640, hidden=2048, depth=18, vocabulary=262_144, length=4096)
QWEN = Decoder(width=1024, hidden=3072, depth=28, vocabulary=151_936, length=2048)
SMALL = Decoder(width=128, hidden=256, depth=2, vocabulary=2**17, length=4096)
TOKENS = 4096
GSM8K = "GSM8K with `trim`, a third of each row a prompt"
TITLES = {"jaccum": "Tiles", "untiled": "Without", "optax": "`optax.microbatch`"}


@dataclasses.dataclass(frozen=True)
class Policy(Decoder):
    """Each row's log-probability goes through a sigmoid, as in DPO.

    So a tile's cotangents wait for all of the row's tiles. They are made twice.
    """

    def _row_losses(self, params, batch):
        scores = -jnp.sum(self.token_losses(params, batch) * batch["mask"], 1)
        return -jax.nn.log_sigmoid(scores / self.length + 8) * batch["mask"].sum(1)

    def summed_loss(self, params, batch):
        return self._row_losses(params, batch).sum()


def policy(model):
    return Policy(**dataclasses.asdict(model))


def trips(model):
    """How often each loop over a microbatch's tiles runs, if all positions count."""
    return {"backward": 4, "forward": 4 * isinstance(model, Policy)}


def contestants(model, size, tile_size="auto", **options):
    return {
        "jaccum": one_call.ours(model, size, tile_size=tile_size, **options),
        "untiled": one_call.ours(model, size, tile_size=None, **options),
        "optax": one_call.peer(model, size),
    }


def contest(model, lengths, prompt, size, rounds, **options):
    """Rows of `lengths`, of which the first share, `prompt`, weighs 0."""
    lengths = np.minimum(lengths, model.length)

    def data():
        batch = model.random_batch(lengths)
        batch["real"] = batch["mask"]
        answer = np.arange(model.length) >= np.floor(prompt * lengths)[:, None]
        return model.random_params(), batch | {"mask": batch["mask"] * answer}

    shapes = model.batch(len(lengths))
    entries = {
        name: one_program(grad_fn, model, shapes | {"real": shapes["mask"]})
        for name, grad_fn in contestants(model, size, **options).items()
    }
    return Contest(entries, data, rounds)


def contests(model, rows, size, rounds, tile_size="auto"):
    """By name, what makes each contest, on `rows` full rows with `size` at once."""
    make = functools.partial(contest, size=size, rounds=rounds, tile_size=tile_size)
    full = [model.length] * rows
    # As many positions in a microbatch, and twice as many in the batch.
    short = dataclasses.replace(model, length=min(model.length, 512))
    ratio = model.length // short.length
    lengths = np.array(padded.LENGTHS["gsm8k"][: 2 * rows * ratio])
    trimmed = {"size": size * ratio, "trim": jaccum.Trim(lambda batch: batch["real"])}
    # For a policy, "auto" waits for larger logits than a CPU has time for.
    twice = 1024 if tile_size == "auto" else tile_size
    return {
        "All tokens count": functools.partial(make, model, full, 0),
        "A quarter count": functools.partial(make, model, full, 0.75),
        GSM8K: functools.partial(
            make, short, -(-lengths * short.length // 512), 1 / 3, **trimmed
        ),
        "A policy's loss": functools.partial(
            make, policy(model), full, 0, tile_size=twice
        ),
    }
