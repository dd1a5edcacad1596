"""The 5M-parameter transformer: 6 layers of width 256, on rows of 64 tokens."""

import jax

from examples import gpt2

LENGTH = 64


def weights():
    return gpt2.random_weights(vocabulary=1024, width=256, layers=6, positions=LENGTH)


def tokens(rows):
    return jax.random.randint(jax.random.key(0), (rows, LENGTH + 1), 0, 1024)


def token_losses(weights, tokens):
    return gpt2.token_losses(weights, tokens, num_heads=4)


def loss(weights, tokens):
    return token_losses(weights, tokens).mean()
