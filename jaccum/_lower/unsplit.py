"""The plain way, for a batch that is not split: one call of `fun` on all of it."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array

from jaccum._base import arrays, checks, jit
from jaccum._base.types import PyTree
from jaccum._call import results
from jaccum._call.call import Call, Inputs
from jaccum._core.loss import Loss, is_loss, is_weightless
from jaccum._jaxpr import jaxprs
from jaccum._loop import tiling
from jaccum._loop.gradient import Others
from jaccum._loop.loop import Loop
from jaccum._loop.model import Traced
from jaccum._loop.plan import Plan, Shape
from jaccum._loop.results import Result, output
from jaccum._loop.views import View
from jaccum._lower import empty_rows, parameters, reading
from jaccum._lower.sums import Sums
from jaccum._partition import arrange
from jaccum._partition.graph import Value
from jaccum._tiles import skipping


def _is_empty(term: Loss) -> Array:
    """A sum counts whatever it weighs, unless it is the NaN of an empty batch."""
    counts = jnp.isfinite(term.value) & (term.reduction == "sum")
    return is_weightless(jnp.float32(term.weight), term.reduction) & ~counts


def evaluate(call: Call) -> PyTree:
    """What `fun` returns. JAX differentiates it as it is, unless it has tiles."""

    def hidden() -> object:
        return jit.hide(reading.run_whole(call, call.inputs), checks.is_array)

    program, structure = jaxprs.trace(hidden)
    program, args = jaxprs.with_closure(program)
    view = View(call.replicas.mesh)

    traced, tiles = tiling.apply(
        program, (), call.settings.tile_size, view, lambda x: Traced(x, structure)
    )
    return jit.reveal(skipping.run(tiles, view.lockstep_axes, lambda: traced(args)))


def add(call: Call, sums: Sums) -> PyTree:
    """Adds the gradient to `sums`, and returns what `fun` does."""
    settings, found = call.settings, []

    def body(inputs: Inputs, _: Shape) -> Result:
        loss, state, aux = results.unpack(settings, reading.run_whole(call, inputs))
        total, counted = reading.scalar(loss), None
        if is_loss(loss):
            counted = ~jnp.stack(list(map(_is_empty, loss.terms))).all()
        leaves, structure = jax.tree.flatten(aux, is_loss)
        rules = checks.broadcast_prefix(
            "aux_reduction", settings.aux_reduction, "aux", aux, is_loss
        )
        pairs = zip(leaves, rules, strict=True)
        aux = structure.unflatten(
            jnp.asarray(x)[None] if rule == "stack" and not is_loss(x) else x
            for x, rule in pairs
        )
        result = results.pack(settings, *jit.numbers_to_arrays((loss, state)), aux)
        leaves, structure = jax.tree.flatten(jit.hide(result, checks.is_array))
        found[:] = structure, list(map(jax.typeof, leaves))
        outputs = [
            output("", arrange.as_numbers(x), jnp.zeros(()), "stack") for x in leaves
        ]
        total = total.astype(arrays.at_least_float32(total.dtype))
        return Result(
            dataclasses.replace(
                empty_rows.marker(None, counted), value=total, dtype=total.dtype
            ),
            outputs,
            inputs.state,
        )

    replicas = call.replicas._replace(mapped=(), axes=call.replicas.bound)
    loop = Loop(
        body,
        call.inputs,
        Plan(1, call.num_rows, call.num_rows, tuple(call.row_axes)),
        replicas,
        settings.optimize,
        settings.tile_size,
        can_retrace=True,
        state_rules=[None] * len(call.inputs.state),
        transform=settings.transform
        and functools.partial(parameters.transform, call, sums.params),
    )
    stacks = sums.run(loop, Others()).aux
    leaves = (
        arrange.restore(Value(x), y[0]) for x, y in zip(found[1], stacks, strict=True)
    )
    return jit.reveal(found[0].unflatten(leaves))
