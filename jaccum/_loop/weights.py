"""The total weights of the loss's terms, which a microbatch's share is of.

They are known before any gradient is made, from a pass of their own. Where they come
from masks, JAX removes the model from that pass.
"""

import dataclasses
import functools
import operator
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaccum._base import mapped
from jaccum._base.types import Axes, Total
from jaccum._call.call import Inputs
from jaccum._core import rules
from jaccum._core.loss import is_weightless
from jaccum._jaxpr import effects
from jaccum._loop import forward, results
from jaccum._loop.model import Model, Replica, Traced
from jaccum._loop.plan import Shape
from jaccum._loop.results import Output, Result
from jaccum._loop.state import Keeper
from jaccum._loop.tallies import Running, Tally


class Whole(NamedTuple):
    """One term, over the whole batch.

    Attributes:
        weight: What a microbatch's weight is divided by.
        mean: Its value. It is read only where weights depend on the parameters.
    """

    weight: Array
    mean: Array


def over_batch(running: Running, axes: Axes) -> Whole:
    weight = mapped.psum(running.weight, axes)
    return Whole(weight, rules.divide(mapped.psum(running.total, axes), weight))


def is_empty(terms: Sequence[Output]) -> Array:
    flags = (is_weightless(x.weight, x.rule) for x in terms)
    return functools.reduce(operator.and_, flags)


def adds_nothing(terms: Sequence[Output]) -> Array:
    """Like `is_empty`, but a sum's value counts whatever its weight."""
    sums = (~(jnp.abs(x.value) > 0) for x in terms if x.rule == "sum")
    return functools.reduce(operator.and_, sums, is_empty(terms))


def varying(terms: Sequence[Output]) -> frozenset[Hashable]:
    """The checked axes over which `adds_nothing` may differ."""
    return mapped.varying([x if x.rule == "sum" else x.weight for x in terms])


def everywhere(flags: Array, axes: Axes) -> Array:
    """Whether each flag holds on all replicas."""
    return mapped.psum((~flags).astype(jnp.int32), axes) == 0 if axes else flags


def can_total_first(model: Model) -> bool:
    """Whether a pass without side effects finds the weights that the loop will.

    It would repeat a callback that brings data, and miss a write to a `jax.Ref`.
    """
    if not any(map(effects.has_effects, model.programs)):
        return True
    weights = model.full.weight_positions()
    return not effects.reads_own_writes(model.full.traced.program, weights) and not any(
        effects.calls_back(effects.silence(x)) for x in model.programs
    )


def total_weights(
    replica: Replica, tallies: Sequence[Tally], keeper: Keeper, skips: bool
) -> tuple[list[Whole], Array]:
    """Runs the body without side effects, for each term's whole and for what is empty.

    That is, for each microbatch, its number of rows if it is empty, and else 0.
    """

    def empty_rows(terms: Sequence[Output], rows: int) -> Output:
        count = is_empty(terms).astype(jnp.int32) * rows
        return results.output("", count, jnp.zeros(()), "stack")

    def run(
        inputs: Inputs, shape: Shape, old: list[Total]
    ) -> tuple[list[Output], list[Total]]:
        traced, _ = replica.model.forward[shape]
        quiet = Traced[Result](effects.silence(traced.program), traced.structure)
        result = quiet(inputs._replace(state=keeper.read(old)))
        new = keeper.write(old, result.state, shape.rows)
        if skips:
            new = jax.tree.map(
                functools.partial(jnp.where, is_empty(result.terms)), old, new
            )
        return [*result.terms, empty_rows(result.terms, shape.rows)], new

    zeros = [dataclasses.replace(x.like, weight=x.start().weight) for x in tallies]
    tallies = [*tallies, Tally.of(empty_rows(zeros, 0), replica.plan)]
    with jax.named_scope("jaccum.weights"):
        state = keeper.start(replica.inputs.state)
        *terms, empty = forward.totals(
            replica.plan, replica.inputs, run, tallies, state
        )
    return [over_batch(x, replica.axes) for x in terms], empty.total
