"""How long `value_and_grad` takes to trace and lower, beside `optax.microbatch`."""

import argparse
import statistics
import time

import jax
import jax.numpy as jnp
import optax

import jaccum
from benchmarks import harness
from benchmarks.harness import ms, table, times

WIDTH, ROWS, SIZE = 64, 32, 4
VECTOR = jax.ShapeDtypeStruct((WIDTH,), jnp.float32)
MATRIX = jax.ShapeDtypeStruct((WIDTH, WIDTH), jnp.float32)
BLOCK = {"gain": VECTOR, "up": MATRIX, "gate": MATRIX, "down": MATRIX}


def block(x, weights):
    h = x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6) * weights["gain"]
    return (
        x + (jax.nn.silu(h @ weights["gate"]) * (h @ weights["up"])) @ weights["down"]
    )


def dense(x, weights):
    return jnp.tanh(x @ weights[0] + weights[1])


def grad_fns(layer, is_masked):
    """jaccum's, with a declared reduction too, and optax's, which divides last."""

    def errors(params, batch):
        x = batch["x"]
        for weights in params:
            x = layer(x, weights)
        return jnp.mean(x**2, axis=-1)

    def loss(params, batch):
        if is_masked:
            return summed(params, batch) / batch["mask"].sum()
        return errors(params, batch).mean()

    def summed(params, batch):
        return errors(params, batch) @ batch["mask"]

    def peer(params, batch):
        if not is_masked:
            mean = optax.microbatching.AccumulationType.MEAN
            return optax.microbatch(jax.value_and_grad(loss), 1, SIZE, mean)(
                params, batch
            )
        total = optax.microbatch(jax.value_and_grad(summed), 1, SIZE)(params, batch)
        return optax.tree.scale(1 / batch["mask"].sum(), total)

    def weighted(params, batch):
        return jaccum.reduce_loss(errors(params, batch), batch["mask"])

    declared = jaccum.value_and_grad(
        weighted if is_masked else loss, microbatch_size=SIZE, reduction="mean"
    )
    return jaccum.value_and_grad(loss, microbatch_size=SIZE), declared, peer


def seconds(grad_fn, params):
    """Processor time to trace, and to trace and lower, from empty caches."""
    batch = {
        "x": jax.ShapeDtypeStruct((ROWS, WIDTH), jnp.float32),
        "mask": jax.ShapeDtypeStruct((ROWS,), jnp.float32),
    }
    jax.clear_caches()
    start = time.process_time()
    traced = jax.jit(grad_fn).trace(params, batch)
    middle = time.process_time()
    traced.lower()
    return middle - start, time.process_time() - start


def rows(layers, leaves, rounds):
    blocks, pairs = [BLOCK] * layers, [(MATRIX, VECTOR)] * (leaves // 2)
    for name, layer, params, is_masked in [
        (f"{layers} unrolled layers", block, blocks, False),
        (f"{leaves:,} leaves, masked", dense, pairs, True),
        (f"{layers} layers, one jitted block", jax.jit(block), blocks, False),
    ]:
        found = [
            [t for fun in grad_fns(layer, is_masked) for t in seconds(fun, params)]
            for _ in range(rounds)
        ]
        ours, lowered, declared, _, peer, theirs = map(
            statistics.median, zip(*found, strict=True)
        )
        ratios = ours / declared, ours / peer, lowered / theirs
        yield name, ms(ours), ms(declared), ms(peer), *map(times, ratios)


def main(argv=None):
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.tracing", description=__doc__
    )
    parser.add_argument("--tiny", action="store_true", help="only show that it runs")
    sizes = (2, 4, 1) if parser.parse_args(argv).tiny else (60, 1000, 3)
    harness.print_machine()
    header = ["Tracing", "jaccum", "Declared", "`optax.microbatch`"]
    header += ["Over declared", "Over optax", "With lowering"]
    table(header, rows(*sizes))


if __name__ == "__main__":
    main()
