"""The total weights of the loss's terms, which a microbatch's share is of.

They are known before any gradient is made, from a pass of their own. Where they come
from masks, JAX removes the model from that pass.
"""

import functools
import operator
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaccum._base import mapped
from jaccum._base.types import Axes, Total
from jaccum._core import rules
from jaccum._core.loss import is_weightless
from jaccum._jaxpr import effects
from jaccum._loop import fold
from jaccum._loop.model import Model, Replica, Traced
from jaccum._loop.outputs import Output, Result
from jaccum._loop.plan import Shape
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


def can_survey(model: Model) -> bool:
    """Whether a pass without side effects finds the weights that the loop will.

    It would repeat a callback that brings data, and miss a write to a `jax.Ref`.
    """
    if not any(map(effects.has_effects, model.programs)):
        return True
    weights = [at for _, at in model.full.term_positions()]
    return not effects.reads_own_writes(model.full.traced.program, weights) and not any(
        effects.calls_back(effects.silence(x)) for x in model.programs
    )


def _terms_and_state(model: Model, shape: Shape) -> Traced[Result]:
    traced = model.forward[shape]
    return Traced(effects.silence(traced.program), traced.structure)


def survey(
    replica: Replica, tallies: Sequence[Tally], keeper: Keeper, skips: bool
) -> tuple[list[Whole], Array]:
    """Runs `fun` without side effects, for each term's whole and for what is empty.

    That is, for each microbatch, its number of rows if it is empty, and else 0.
    """
    plan, flags = replica.plan, rules.Stack(replica.plan.count)

    def step(totals: _Survey, shape: Shape, number: Array) -> _Survey:
        inputs = fold.take(plan, replica.inputs, shape, number)
        given = inputs._replace(state=keeper.read(totals.state))
        result = _terms_and_state(replica.model, shape)(given)
        empty = is_empty(result.terms)
        state = keeper.write(totals.state, result.state, shape.rows)
        if skips:
            state = jax.tree.map(
                functools.partial(jnp.where, empty), totals.state, state
            )
        terms = zip(tallies, totals.terms, result.terms, strict=True)
        running = [tally.add(total, x, number) for tally, total, x in terms]
        rows = empty.astype(jnp.int32) * shape.rows
        return _Survey(running, flags.add(totals.empty, rows, None, number), state)

    running = [tally.start() for tally in tallies]
    like = functools.reduce(operator.and_, (x.weight == 0 for x in running))
    empty = flags.start(like.astype(jnp.int32))
    with jax.named_scope("jaccum.weights"):
        start = _Survey(running, empty, keeper.start(replica.inputs.state))
        running, empty, _ = fold.fold(plan, step, start)
    return [over_batch(x, replica.axes) for x in running], empty


class _Survey(NamedTuple):
    terms: list[Running]
    empty: Array
    state: list[Total]
