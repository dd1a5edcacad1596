"""Trains a digit classifier in unequal microbatches, and again in big batches."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from tqdm import tqdm

import jaccum

EPOCHS = 30
MICROBATCHES = (8, 56, 16, 40)  # Rows in each. Together they are one big batch.
BATCH = sum(MICROBATCHES)
TRAIN = 12 * BATCH
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-3))


def init_params():
    first, second = jax.random.split(jax.random.key(0))
    return {
        "hidden": (jax.random.normal(first, (64, 128)) / 8, jnp.zeros(128)),
        "output": (jax.random.normal(second, (128, 10)) / 11, jnp.zeros(10)),
    }


def predict(params, images):
    (w1, b1), (w2, b2) = params["hidden"], params["output"]
    return jnp.tanh(images @ w1 + b1) @ w2 + b2


def loss_fn(params, batch):
    images, labels = batch
    logits = predict(params, images)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def train(name, tx, sizes, images, labels):
    """Feeds every big batch to `tx` in pieces of the given sizes."""
    # Over `accumulate`, the step weighs each piece's gradient by its number of rows.
    step = jaccum.train_step(loss_fn, tx)
    params, rng = init_params(), np.random.default_rng(0)
    state = step.init(params)
    edges = list(itertools.accumulate(sizes))[:-1]
    for _ in tqdm(range(EPOCHS), desc=f"{name:>17}", unit="epoch"):
        for batch in rng.permutation(TRAIN).reshape(-1, BATCH):
            for rows in np.split(batch, edges):
                params, state, _ = step(params, state, (images[rows], labels[rows]))
    return params


def main():
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images, labels = (digits.data[order] / 16).astype(np.float32), digits.target[order]
    every = len(MICROBATCHES)
    runs = {
        "big batches": (OPTIMIZER, [BATCH]),
        "jaccum.accumulate": (jaccum.accumulate(OPTIMIZER, every), MICROBATCHES),
        "optax.MultiSteps": (optax.MultiSteps(OPTIMIZER, every), MICROBATCHES),
    }
    trained = {name: train(name, *run, images, labels) for name, run in runs.items()}

    big, results = trained["big batches"], {}
    print(
        f"\n{'':17}  test accuracy  relative distance from the big batches' parameters"
    )
    for name, params in trained.items():
        guesses = predict(params, images[TRAIN:]).argmax(axis=1)
        accuracy = float(jnp.mean(guesses == labels[TRAIN:]))
        distance = optax.tree.norm(optax.tree.sub(params, big)) / optax.tree.norm(big)
        results[name] = accuracy, float(distance)
        print(f"{name:17}  {accuracy:13.1%}  {distance:.1e}")
    return results


if __name__ == "__main__":
    main()
