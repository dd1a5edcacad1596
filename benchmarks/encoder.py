"""The gradient of a loss with in-batch negatives, in several ways."""

import functools

import jax
import jax.numpy as jnp
import optax

import jaccum
from benchmarks import harness
from benchmarks.harness import mib, ms, race, table, times
from benchmarks.microbatch import step_of
from examples import bert

MICROBATCHES, SIZE, LENGTH = 16, 8, 32
MODEL = {"vocabulary": 1024, "width": 256, "layers": 4, "positions": LENGTH}


def embed(weights, pairs):
    """Maps `[rows, 2, length]` tokens to `[rows, 2, width]` vectors."""
    tokens = pairs.reshape(-1, pairs.shape[-1])
    vectors = bert.embed(weights, (tokens, tokens > 0), num_heads=4)
    return vectors.reshape(len(pairs), 2, -1)


def mapped(weights, pairs):
    parts = pairs.reshape(-1, SIZE, *pairs.shape[1:])
    vectors = jax.lax.map(jax.checkpoint(functools.partial(embed, weights)), parts)
    return vectors.reshape(len(pairs), 2, -1)


def loss(weights, pairs, embed=embed):
    queries, passages = jnp.unstack(embed(weights, pairs), axis=1)
    scores, labels = 20 * queries @ passages.T, jnp.arange(len(pairs))
    return optax.softmax_cross_entropy_with_integer_labels(scores, labels).mean()


def contestants():
    def through(embed):
        return jax.value_and_grad(functools.partial(loss, embed=embed))

    ours = jaccum.microbatch(embed, microbatch_size=SIZE, out_reduction="concat")
    return {
        "Unsplit": through(embed),
        "One microbatch's negatives": jaccum.value_and_grad(
            loss, microbatch_size=SIZE, reduction="mean"
        ),
        "`jaccum.value_and_grad`": jaccum.value_and_grad(loss, microbatch_size=SIZE),
        "`jaccum.microbatch`": through(ours),
        "`lax.map` and `jax.checkpoint`": through(mapped),
    }


def rows():
    weights, grad_fns = bert.random_weights(**MODEL), contestants()
    shape = MICROBATCHES * SIZE, 2, LENGTH
    pairs = jax.random.randint(jax.random.key(0), shape, 0, MODEL["vocabulary"])
    steps = [step_of(grad_fn, weights, pairs) for grad_fn in grad_fns.values()]
    seconds = race(steps, rounds=3)
    truth = steps[0].carry[1]
    for name, step, time in zip(grad_fns, steps, seconds, strict=True):
        error = optax.tree.norm(optax.tree.sub(step.carry[1], truth))
        yield (
            name,
            f"{error / optax.tree.norm(truth):.1e}" if error else 0,
            ms(time),
            times(time / seconds[1]),
            mib(step.temporaries),
            times(step.temporaries / steps[0].temporaries),
        )


def main():
    harness.print_machine()
    time = ["Time", "Over a single pass"]
    memory = ["Temporaries", "Over the unsplit batch's"]
    table(["In-batch negatives", "Gradient's relative error", *time, *memory], rows())


if __name__ == "__main__":
    main()
