"""Warnings of a call that runs, but may not give the whole batch's result."""

import contextlib

import jax.numpy as jnp
from jax import lax

from jaccum._base import warn
from jaccum._call.call import Call
from jaccum._jaxpr import flow, slips
from jaccum._jaxpr.flow import Labels
from jaccum._jaxpr.slips import Kind, Slip
from jaccum._loop.model import Model
from jaccum._loop.plan import Plan


def is_split(call: Call, plan: Plan) -> bool:
    replicas = call.replicas
    count = replicas.count(replicas.mapped) * lax.axis_size(replicas.bound)
    return plan.count > 1 or count > 1


def warn_of_slips(call: Call, plan: Plan, model: Model, changed: str | None) -> None:
    """`changed` names an argument that `fun` has changed in place, if there is one."""
    settings, split = call.settings, is_split(call, plan)
    warn_of_change(changed)
    found: dict[Kind, Slip] = {}
    if settings.optimize and (split or settings.in_window):
        with contextlib.suppress(Exception):  # Advice never breaks a call.
            found = _find(call, plan, model)
    if split:
        _warn_of_arguments(call, found)
    if not settings.reduction_is_given:
        _warn_of_reduction(call, model, found)


def warn_of_change(name: str | None) -> None:
    if name:
        warn.warn(
            f"`fun` changes {name} in place, and the change is lost: dropout would "
            "repeat its mask, and batch statistics would never move. For a Flax NNX "
            "model, use `jaccum.nnx.value_and_grad`. Otherwise pass what changes in "
            "`state_argnum`."
        )


def unsplit_arguments(call: Call) -> dict[int, str]:
    """The arrays beside the batch that have its number of rows, by position."""
    passed = ((i, name, call.inputs.shared[i]) for i, name in call.passed.items())
    return {i: name for i, name, x in passed if x.shape[:1] == (call.num_rows,)}


def _find(call: Call, plan: Plan, model: Model) -> dict[Kind, Slip]:
    """The first slip of each kind that reaches a result which it makes wrong."""
    variant, unsplit = model.full, unsplit_arguments(call)

    def shared(i: int) -> Labels:
        x, labels = model.shared[i], set()
        if i >= len(call.inputs.shared) and x.shape[:1] == (call.num_rows,):
            labels.add(slips.Unsplit("an array that `fun` closes over"))
        labels |= {slips.Unsplit(unsplit[i])} if i in unsplit else set()
        if i in call.passed and jnp.issubdtype(x.dtype, jnp.integer):
            labels.add(slips.Seed(call.passed[i]))
        return frozenset(labels)

    types, rows = variant.types, frozenset({slips.ROWS})
    inputs = [*map(shared, variant.positions), *[rows] * len(types.rows)]
    inputs += [frozenset({slips.OWN_KEY})] * (len(types.keys) + len(types.state))
    whole = plan.count == 1 and not call.settings.in_window
    labels = slips.follow(
        variant.traced.program,
        inputs,
        plan.size * plan.shards,
        call.num_rows,
        call.row_axes,
        call.replicas.axes if whole else (),
    )
    wanted = {Kind.BROADCASTS: flow.union(labels), Kind.DRAWS: flow.union(labels)}
    terms = zip(variant.traced.types().terms, variant.term_positions(), strict=True)
    for term, (value, weight) in terms:
        if not term.is_loss:
            wanted[Kind.DIVIDES] = labels[value]
        elif labels[weight] & slips.FROM_BATCH:
            wanted[Kind.ADDS] = wanted.get(Kind.ADDS, flow.NONE) | labels[value]
    found = {
        kind: [x for x in own if isinstance(x, Slip) and x.kind is kind]
        for kind, own in wanted.items()
    }
    return {k: min(x, key=lambda x: x[1:]) for k, x in found.items() if x}


def _warn_of_arguments(call: Call, found: dict[Kind, Slip]) -> None:
    if slip := found.get(Kind.BROADCASTS):
        warn.warn(
            f"At {slip.location}, a microbatch's one row is broadcast against "
            f"{slip.name}, which has all {call.num_rows}. If that belongs to the "
            "batch, pass it as an argument, and name it in `batch_argnums`."
        )
    if call.shared_keys:
        shared = f"{call.shared_keys[0]} is a random key"
    elif slip := found.get(Kind.DRAWS):
        shared = f"At {slip.location}, {slip.name} gives a random key"
    else:
        return
    warn.warn(
        f"{shared} that every microbatch shares, so all would draw the same numbers. "
        "Pass a key, and name its argument in `key_argnums`. To share it, close over "
        "it, or put it in the batch with a `batch_axes` of None."
    )


def _warn_of_reduction(call: Call, model: Model, found: dict[Kind, Slip]) -> None:
    settings, result = call.settings, model.full.traced.types()
    option = "reduction" if settings.has_loss else "out_reduction"
    remedy = f'Pass `{option}="auto"`, or return a `Loss` from `jaccum.reduce_loss`.'
    if settings.in_window:
        remedy = (
            "Return a `Loss` from `jaccum.reduce_loss`, which weighs the calls of a "
            'window too; `reduction="auto"` is exact within one call.'
        )
    trusted = f"If it is right as it is, say so with `{option}`."
    # With `transform`, each microbatch's own loss is what was asked for.
    if (slip := found.get(Kind.DIVIDES)) and settings.transform is None:
        warn.warn(
            f"At {slip.location}, the loss divides by a statistic of the batch, such "
            "as a mask's sum. Each part of the batch has its own, so the gradient is "
            f"not the whole batch's. {remedy} {trusted}"
        )
    elif slip := found.get(Kind.ADDS):
        warn.warn(
            f"At {slip.location}, a scalar that comes from the batch is added to a "
            "`Loss`, and so is weighted by that one's weights, and not by its own. "
            'Pass `reduction="auto"`, or make it a `Loss` too, with '
            f"`jaccum.reduce_loss`. {trusted}"
        )
    elif settings.trim is not None and not all(
        x.is_loss for x in result.terms or result.outputs
    ):
        warn.warn(
            "With `trim`, a plain mean over positions would divide by the cut length, "
            f"and `fun` returns a plain scalar. {remedy} {trusted}"
        )
