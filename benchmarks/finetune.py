"""Fine-tuning distilgpt2: gradient error, memory and time. It downloads the model."""

import functools
import pathlib
import statistics
import sys
import time

import jax
import jax.numpy as jnp
import optax

import jaccum
from benchmarks import harness, hlo
from benchmarks.harness import Step, gib, table, update_step

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))
import finetune

ROUNDS = 3
# Keeps the gradient's norm, which the clip after it would hide.
NORM = optax.GradientTransformation(
    lambda _: jnp.zeros(()), lambda grads, *_: (grads, optax.tree.norm(grads))
)


def contestants(loss, tx, size):
    """By name, a `step((params, state), batch)`. The unsplit batch's is the first."""

    def ours(**options):
        step = jaccum.train_step(loss, tx, microbatch_size=size, **options)
        return lambda carry, batch: step(*carry, batch)[:2]

    def plain(grad_fn):
        return lambda carry, batch: update_step(tx)(carry, grad_fn(carry[0], batch))

    def whole(weights, batch):
        return jax.grad(loss)(weights, batch)

    def summed(weights, batch):
        return jax.grad(lambda x: loss(x, batch) * batch["answers"].sum())(weights)

    def peer(weights, batch):
        total = optax.microbatch(summed, 1, size)(weights, batch)
        return optax.tree.scale(1 / batch["answers"].sum(), total)

    return {
        "Unsplit": plain(whole),
        "`train_step` with `trim`": ours(trim=finetune.TRIM),
        "Without `trim`": ours(),
        "Without tiles too": ours(tile_size=None),
        "`optax.microbatch`, summed and divided": plain(peer),
    }


def first_gradient(state):
    """After one update, Adam's first moment has the gradient's direction."""
    norm, inner = state
    moment = optax.tree.get(inner, "mu")
    return optax.tree.scale(norm / optax.tree.norm(moment), moment)


def rows(funs, carry, batch):
    steps = {name: Step(fun, carry, batch) for name, fun in funs.items()}
    seconds, errors, truth = {name: [] for name in steps}, {}, None
    for turn in range(ROUNDS):
        for name, step in steps.items():
            start = time.perf_counter()
            _, state = jax.block_until_ready(step())
            seconds[name].append(time.perf_counter() - start)
            if turn == 0 and truth is None:
                truth = jax.block_until_ready(first_gradient(state))
            elif turn == 0:
                errors[name] = f"{harness.error(first_gradient(state), truth):.0e}"
    for name, step in steps.items():
        spent = statistics.median(seconds[name]), step.compile_seconds
        peak = gib(hlo.peak(step.compiled))
        yield name, errors.get(name, "-"), peak, *(f"{x:.1f} s" for x in spent)


def main(argv=None):
    """Takes the example's options."""
    args = finetune.make_parser().parse_args(argv)
    harness.print_machine()
    weights, config, tokenizer = finetune.load_model(args.model)
    data = finetune.tokenize(finetune.read_pairs(args.text), tokenizer, args.length)
    batch = finetune.take(data, slice(args.batch_size))
    loss = functools.partial(finetune.loss_fn, num_heads=config["n_head"])
    tx = optax.chain(NORM, finetune.make_optimizer(args.learning_rate))
    funs = contestants(loss, tx, args.microbatch_size)
    table(
        ["One update", "Gradient error", "Peak memory", "Time", "Compiling"],
        rows(funs, (weights, tx.init(weights)), batch),
    )
    real, answers = (batch[x].mean() for x in ("real", "answers"))
    print(f"Real tokens are {real:.0%} of the batch, and answers {answers:.0%}.")


if __name__ == "__main__":
    main()
