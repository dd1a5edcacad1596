"""One AdamW update of the Flax decoder on four devices, in each way of sharding it."""

import functools
from typing import NamedTuple

import jax
import optax
from jax.sharding import AxisType, NamedSharding

import jaccum
from benchmarks.accelerators import many_calls, one_call
from benchmarks.accelerators.flax_decoder import FlaxDecoder
from benchmarks.accelerators.many_calls import ADAMW, EVERY
from benchmarks.accelerators.targets import place
from benchmarks.harness import update_step


def whole(path, x):
    return jax.P()


def over_data(path, x):
    return jax.P(*[None] * (x.ndim - 1), "data")


def over_model(path, x):
    """Megatron's layout: a block's first matrices by columns, its last by rows."""
    name, lead = jax.tree_util.keystr(path), [None] * (x.ndim - 2)
    if "norm" in name:
        return jax.P()
    by_rows = any(word in name for word in ("out", "down", "embed"))
    return jax.P(*lead, "model", None) if by_rows else jax.P(*lead, None, "model")


class Form(NamedTuple):
    """`params` and `grads` give a leaf's spec. AdamW's moments lie like `grads`."""

    axis_name: str | None = None
    params: object = whole
    grads: object = whole
    model_axis: int = 1
    unrolled: bool = False
    reduced: bool = False
    across_calls: bool = False


FORMS = {
    "No `axis_name`": Form(),
    "No `axis_name`, unrolled": Form(unrolled=True),
    "`axis_name`": Form("data"),
    "ZeRO-1": Form("data", grads=over_data),
    "ZeRO-2": Form(grads=over_data),
    "FSDP": Form(None, over_data, over_data),
    "FSDP, `axis_name`": Form("data", over_data, over_data),
    "`reduced` parameters": Form(reduced=True),
    "2 x 2 with a model axis, `axis_name`": Form("data", over_model, over_model, 2),
    "`train_step` over `accumulate(axis_name)`": Form("data", across_calls=True),
}


def model_of(decoder, row):
    return FlaxDecoder.like(decoder.unrolled() if FORMS[row].unrolled else decoder)


def cost(target, decoder, row, contestant):
    form, model = FORMS[row], model_of(decoder, row)
    sizes = {"data": 4 // form.model_axis}
    if form.model_axis > 1:
        sizes["model"] = form.model_axis
    mesh = target.mesh(AxisType.Explicit if form.reduced else AxisType.Auto, **sizes)
    params = model.params()
    params = place(params, _shardings(mesh, form.params, params))
    rows = sizes["data"] * (1 if form.across_calls else one_call.MICROBATCHES)
    batch = place(model.batch(rows), NamedSharding(mesh, jax.P("data")))
    lower = _across_calls if form.across_calls else _in_one_call
    with jax.set_mesh(mesh):
        lowered = lower(mesh, form, model, contestant, params, batch)
    calls = EVERY if form.across_calls else 1
    return target.cost(lowered, f"meshes {row} {contestant}", calls)


def _shardings(mesh, spec_of, tree):
    return jax.tree.map_with_path(
        lambda path, x: NamedSharding(mesh, spec_of(path, x) if x.ndim else jax.P()),
        tree,
    )


def _in_one_call(mesh, form, model, contestant, params, batch):
    layout = _shardings(mesh, form.grads, params)
    replicas = mesh.shape["data"]
    if contestant == "jaccum":
        grad_fn = one_call.ours(
            model,
            1 if form.axis_name else replicas,
            axis_name=form.axis_name,
            **({"grad_sharding": layout} if form.grads is over_data else {}),
        )
    elif form.grads is over_data and (form.params is over_data or not form.axis_name):
        shard = functools.partial(jax.lax.with_sharding_constraint, shardings=layout)
        grad_fn = one_call.peer(model, replicas, each=shard)
    elif form.reduced:
        add_up = functools.partial(jax.sharding.reshard, out_shardings=layout)
        grad_fn = one_call.peer(model, replicas, total=add_up)
    else:
        grad_fn = one_call.peer(model, replicas)

    def step(params, state, batch):
        value, grads = grad_fn(_reduced(params) if form.reduced else params, batch)
        if form.reduced:
            grads = jax.sharding.reshard(grads, layout)
        return *update_step(ADAMW)((params, state), grads), value

    state = jax.eval_shape(ADAMW.init, params)
    state = place(state, _shardings(mesh, form.grads, state))
    kept = jax.tree.map(lambda x: x.sharding, (params, state))
    step = jax.jit(step, donate_argnums=(0, 1), out_shardings=(*kept, None))
    return step.lower(params, state, batch)


def _reduced(params):
    """Marks all but the norms' gains. JAX refuses `x * gain` for a `reduced` gain."""

    def mark(path, x):
        if "norm" in jax.tree_util.keystr(path):
            return x
        return jax.sharding.reshard(x, jax.P(reduced={"data"}))

    return jax.tree.map_with_path(mark, params)


def _across_calls(mesh, form, model, contestant, params, batch):
    if contestant == "jaccum":
        tx = jaccum.accumulate(ADAMW, EVERY, axis_name=form.axis_name)
        step = jaccum.train_step(model.loss, tx, donate=True)
        init = step.init
    else:
        tx = optax.MultiSteps(ADAMW, EVERY)
        step = jax.jit(many_calls.plain_step(model, tx), donate_argnums=(0, 1))
        init = tx.init
    init = jax.jit(init, keep_unused=True).lower(params).compile()
    return step.lower(params, place(init.out_info, init.output_shardings), batch)
