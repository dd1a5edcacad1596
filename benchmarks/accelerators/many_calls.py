"""A window of `accumulate`, alone and under `train_step`, beside `MultiSteps`."""

import jax
import jax.numpy as jnp
import optax

import jaccum
from benchmarks.harness import update_step

EVERY = 8
ADAMW = optax.adamw(1e-4)
CLIPPED = optax.chain(optax.clip_by_global_norm(1.0), ADAMW)
WRAPPERS = {"jaccum": jaccum.accumulate, "optax": optax.MultiSteps}
UPDATES = {"AdamW": ADAMW, "Clipped AdamW": CLIPPED}


def models(decoder):
    return {
        "`train_step`, scanned": decoder.without_checkpoints(),
        "`train_step`, scanned and checkpointed": decoder,
    }


def plain_step(model, tx):
    def step(params, state, batch):
        value, grads = jax.value_and_grad(model.loss)(params, batch)
        return *update_step(tx)((params, state), grads), value

    return step


def leaves(decoder):
    """The parameters of the rows in `UPDATES`."""
    return [jax.ShapeDtypeStruct((2 * decoder.width,) * 2, jnp.float32)] * 16


def program(decoder, row, contestant):
    """An optimizer, a donating `step(params, state, x)`, and its arguments' shapes.

    The unsplit batch has no window, and takes all of one's rows in a call.
    """
    tx, rows = UPDATES.get(row, CLIPPED), EVERY
    if contestant != "unsplit":
        tx, rows = WRAPPERS[contestant](tx, EVERY), 1
    if row in UPDATES:
        params = x = leaves(decoder)
        step = jax.jit(
            lambda p, s, x: update_step(tx)((p, s), x), donate_argnums=(0, 1)
        )
    else:
        model = models(decoder)[row]
        if contestant == "jaccum":
            step = jaccum.train_step(model.loss, tx, donate=True)
        else:
            step = jax.jit(plain_step(model, tx), donate_argnums=(0, 1))
        params, x = model.params(), model.batch(rows)
    return tx, step, (params, jax.eval_shape(tx.init, params), x)


def cost(target, decoder, row, contestant):
    _, step, arguments = program(decoder, row, contestant)
    lowered = step.lower(*target.on_one_device(arguments))
    return target.cost(lowered, f"many calls {row} {contestant}", calls=EVERY)
