"""Sparse gradients and `lazy` beside dense optax, on an embedding table."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaccum
from benchmarks import harness, hlo
from benchmarks.harness import Step, ms, race, table, times, update_step

ROWS, WIDTH, MICROBATCHES, SIZE = 1_000_000, 64, 8, 1024


def loss(table, ids):
    return jnp.mean(jnp.tanh(table[ids]).sum(axis=1) ** 2)


def make(inner, num_rows, *, sparse, across_calls):
    """One update from 8 microbatches of Zipf-distributed ids."""
    ids = np.random.default_rng(0).zipf(1.1, (MICROBATCHES, SIZE)) % num_rows
    ids = jnp.asarray(ids, jnp.int32)
    if sparse:
        grad_fn = jaccum.value_and_grad(loss, microbatch_size=SIZE, sparse=True)
        tx = jaccum.lazy(inner)
        tx = (
            jaccum.accumulate(tx, MICROBATCHES, max_rows=ids.size)
            if across_calls
            else tx
        )
    else:
        # In one call dense optax gets the unsplit batch, which is its fastest form.
        grad_fn = jax.value_and_grad(loss)
        tx = optax.MultiSteps(inner, MICROBATCHES) if across_calls else inner
    update = update_step(tx, jaccum.apply_updates if sparse else optax.apply_updates)

    def step(carry, ids):
        call, (params, state) = carry
        batch = ids[call % MICROBATCHES] if across_calls else ids.ravel()
        return call + 1, update((params, state), grad_fn(params, batch)[1])

    (params,) = harness.normal([(num_rows, WIDTH)])
    carry = jnp.int32(0), (params, tx.init(params))
    return Step(step, carry, ids, calls=MICROBATCHES if across_calls else 1)


def compare(name, inner, across_calls):
    ours, dense = (
        make(inner, ROWS, sparse=s, across_calls=across_calls) for s in (True, False)
    )
    mine, theirs = race([ours, dense], rounds=5 if across_calls else 21)
    del dense
    large = make(inner, 10 * ROWS, sparse=True, across_calls=across_calls)
    again, larger = race([ours, large], rounds=41)
    share = ours.temporaries / hlo.nbytes(ours.carry[1][0])
    name += ", across calls" if across_calls else ", one call"
    return (
        name,
        ms(mine),
        ms(theirs),
        times(theirs / mine),
        times(larger / again),
        f"{share:.3f}",
    )


def main():
    harness.print_machine()
    optimizers = {"Adagrad": optax.adagrad(0.1), "Adam": optax.adam(1e-3)}
    header = ["One update", "jaccum", "Dense optax", "Speed-up"]
    table(
        [*header, "Time with a 10x table", "Temporaries, in tables"],
        (
            compare(*item, across)
            for across in (False, True)
            for item in optimizers.items()
        ),
    )


if __name__ == "__main__":
    main()
