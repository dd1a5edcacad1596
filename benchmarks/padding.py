"""`skip_empty` on batches whose last rows are padding."""

import jax.numpy as jnp

import jaccum
from benchmarks import harness, transformer
from benchmarks.harness import ms, race, table, times
from benchmarks.microbatch import step_of

ROWS, SIZE = 32, 4


def loss(weights, batch):
    tokens, mask = batch
    return jnp.sum(transformer.token_losses(weights, tokens) * mask) / mask.sum()


def grad_fn(skip_empty):
    return jaccum.value_and_grad(loss, microbatch_size=SIZE, skip_empty=skip_empty)


def rows():
    weights, tokens = transformer.weights(), transformer.tokens(ROWS)

    def batch(real):
        mask = jnp.zeros((ROWS, transformer.LENGTH))
        return tokens, mask.at[:real].set(1)

    steps = [
        step_of(grad_fn(skip_empty), weights, batch(ROWS))
        for skip_empty in (True, False)
    ]
    for name, real in [("Half", ROWS // 2), ("None", ROWS)]:
        for step in steps:
            step.args = weights, batch(real)
        skipping, plain = race(steps)
        yield name, ms(skipping), ms(plain), times(skipping / plain)


def main():
    harness.print_machine()
    table(["Rows of padding", "`skip_empty=True`", "Without", "Time"], rows())


if __name__ == "__main__":
    main()
