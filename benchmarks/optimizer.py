"""`accumulate` beside `optax.MultiSteps`.

Large temporaries come fresh from the operating system on every call. To time the work
without those page faults, set MALLOC_MMAP_MAX_=0, MALLOC_ARENA_MAX=1 and
MALLOC_TRIM_THRESHOLD_=1099511627776, with which glibc keeps what it frees.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import optax

import jaccum
from benchmarks import harness, transformer
from benchmarks.compiles import compilations
from benchmarks.harness import Step, mib, ms, race, table, times, update_step

EVERY = 8
ADAMW = optax.adamw(1e-3)
CLIPPED = optax.chain(optax.clip_by_global_norm(1.0), ADAMW)
SHAPES = [(1024, 1024)] * 16


def windows(inner, params, argument, *, make_step=update_step, should_skip=None):
    """One window with jaccum, and one with `MultiSteps`."""
    ours = jaccum.accumulate(inner, EVERY, should_skip=should_skip)
    peer = optax.MultiSteps(inner, EVERY, should_skip_update_fn=should_skip)
    return [
        Step(make_step(tx), (params, tx.init(params)), argument, calls=EVERY)
        for tx in (ours, peer)
    ]


def compare(names, steps):
    """A row for each name, against the last step."""
    *seconds, peer = race(steps)
    for name, step, ours in zip(names, steps[:-1], seconds, strict=True):
        temporaries = mib(step.temporaries), mib(steps[-1].temporaries)
        yield name, ms(ours), ms(peer), times(peer / ours), *temporaries


def with_train_step(weights, tokens):
    step = jaccum.train_step(transformer.loss, jaccum.accumulate(CLIPPED, EVERY))
    carry = weights, step.init(weights)
    return Step(lambda carry, x: step(*carry, x)[:2], carry, tokens, calls=EVERY)


def plain_step(tx):
    def step(carry, tokens):
        return update_step(tx)(carry, jax.grad(transformer.loss)(carry[0], tokens))

    return step


def workloads(more):
    # These go first, to find the allocator as a new training process does.
    for rows in (1, 8):
        weights, tokens = transformer.weights(), transformer.tokens(rows)
        steps = windows(CLIPPED, weights, tokens, make_step=plain_step)
        count = rows * transformer.LENGTH
        names = [f"`train_step`, {count} tokens", f"Transformer step, {count} tokens"]
        if not more:
            del names[1], steps[0]
        yield from compare(names, [with_train_step(weights, tokens), *steps])
    for name, inner, dtype, skip in [
        ("AdamW", ADAMW, jnp.float32, None),
        ("Clipped AdamW", CLIPPED, jnp.float32, None),
        ("AdamW, `skip_not_finite`", ADAMW, jnp.float32, optax.skip_not_finite),
        ("Lion", optax.lion(1e-4), jnp.float32, None),
        ("AdamW, bfloat16", ADAMW, jnp.bfloat16, None),
    ][: None if more else 2]:
        params, grads = (harness.normal(SHAPES, dtype, seed) for seed in (0, 1))
        yield from compare([name], windows(inner, params, grads, should_skip=skip))


def beside_two_programs():
    params, grads = (harness.normal(SHAPES, seed=seed) for seed in (0, 1))
    add = jax.jit(optax.tree.add, donate_argnums=0)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(carry, total):
        carry = update_step(ADAMW)(carry, optax.tree.scale(1 / EVERY, total))
        return carry, optax.tree.zeros_like(total)

    tx = jaccum.accumulate(ADAMW, EVERY)
    ours = Step(update_step(tx), (params, tx.init(params)), grads, calls=EVERY)
    held = [(params, ADAMW.init(params)), optax.tree.zeros_like(params)]

    def by_hand():
        for _ in range(EVERY):
            held[1] = add(held[1], grads)
        held[:] = update(*held)
        return held

    mine, theirs = race([ours, by_hand], rounds=21)
    yield "AdamW", ms(mine), ms(theirs), times(mine / theirs)


def outside_jit():
    params = harness.normal([(256, 256)] * 16)
    runs, counts = [], []
    for tx in (jaccum.accumulate(ADAMW, EVERY), optax.MultiSteps(ADAMW, EVERY)):

        def window(tx=tx):
            state = tx.init(params)
            for _ in range(EVERY):
                _, state = tx.update(params, state, params)
            return state

        window()
        with compilations() as seen:
            window()
        runs.append(window)
        counts.append(len(seen))
    yield "Compilations in the second window", *counts
    yield "A window, 1M parameters", *map(ms, race(runs, rounds=1))


def growth():
    for name, small, large in [
        ("4M to 40M parameters", [(256, 1024)] * 16, [(2560, 1024)] * 16),
        ("100 to 1,000 leaves", [(64, 64)] * 100, [(64, 64)] * 1000),
    ]:
        trees = [harness.normal(shapes) for shapes in (small, large)]
        steps = [step for tree in trees for step in windows(ADAMW, tree, tree)]
        for what, seconds in [
            ("run", race(steps, rounds=5)),
            ("compile", [step.compile_seconds for step in steps]),
        ]:
            cells = [
                f"{ms(a)} to {ms(b)} ({times(b / a)})"
                for a, b in (seconds[::2], seconds[1::2])
            ]
            yield f"{name}: {what}", *cells


def main():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.optimizer", description=__doc__
    )
    parser.add_argument(
        "--more", action="store_true", help="rows and tables that the manual omits"
    )
    args = parser.parse_args()
    harness.print_machine()
    pair = ["jaccum", "`MultiSteps`"]
    sizes = ["Temporaries: jaccum", "`MultiSteps`"]
    header = ["A window of 8 calls", *pair, "Speed-up", *sizes]
    table(header, workloads(args.more))
    if args.more:
        header = ["Against two programs", "jaccum", "By hand", "Time"]
        table(header, beside_two_programs())
        table(["Outside `jit`", *pair], outside_jit())
        table(["10x the size", *pair], growth())


if __name__ == "__main__":
    main()
