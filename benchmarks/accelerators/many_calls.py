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
        value, grads = jax.value_and_grad(model.mean_loss)(params, batch)
        return *update_step(tx)((params, state), grads), value

    return step


def cost(target, decoder, row, contestant):
    tx = WRAPPERS[contestant](UPDATES.get(row, CLIPPED), EVERY)
    if row in UPDATES:
        side = 2 * decoder.width
        params = [jax.ShapeDtypeStruct((side, side), jnp.float32)] * 16
        step = jax.jit(update_step(tx), donate_argnums=0)
        arguments = (params, jax.eval_shape(tx.init, params)), params
    else:
        model = models(decoder)[row]
        if contestant == "jaccum":
            step = jaccum.train_step(model.loss, tx, donate=True)
        else:
            step = jax.jit(plain_step(model, tx), donate_argnums=(0, 1))
        params = model.params()
        arguments = params, jax.eval_shape(tx.init, params), model.batch(1)
    lowered = step.lower(*target.on_one_device(arguments))
    return target.cost(lowered, f"many calls {row} {contestant}", calls=EVERY)
