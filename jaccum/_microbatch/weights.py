"""The weights of the loss's terms, which are known before any gradient is made.

Each backward pass then starts from its microbatch's share of the total weight, so the
sum needs no division, and float16 and FP8 see the big batch's magnitudes. Where the
weights come from masks, JAX removes the model from the pass that finds them.
"""

import functools
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaccum._base import mapped
from jaccum._base.types import ArrayTree, Axes, Axis
from jaccum._core import rules
from jaccum._core.loss import is_weightless, slopes
from jaccum._microbatch.call import Inputs
from jaccum._microbatch.fold import Microbatch, fold
from jaccum._microbatch.model import Model
from jaccum._microbatch.outputs import Output, Running, Tally


class Whole(NamedTuple):
    """One term, over the whole batch.

    Attributes:
        weight: What a microbatch's weight is divided by.
        mean: Its value. It is read only where weights depend on the parameters.
    """

    weight: Array
    mean: Array


def is_empty(terms: Sequence[Output]) -> Array:
    return functools.reduce(
        operator.and_, (is_weightless(x.weight, x.rule) for x in terms)
    )


def adds_nothing(terms: Sequence[Output]) -> Array:
    """Like `is_empty`, but a sum's value counts whatever its weight."""
    sums = (~(jnp.abs(x.value) > 0) for x in terms if x.rule == "sum")
    return functools.reduce(operator.and_, sums, is_empty(terms))


def varying(terms: Sequence[Output]) -> frozenset[Axis]:
    """The checked axes over which `adds_nothing` may differ."""
    return mapped.varying([x if x.rule == "sum" else x.weight for x in terms])


def everywhere(flags: Array, axes: Axes) -> Array:
    """Whether each flag holds on all replicas."""
    return mapped.psum((~flags).astype(jnp.int32), axes) == 0 if axes else flags


def survey(
    model: Model, inputs: Inputs, tallies: Sequence[Tally], skips: bool
) -> tuple[list[Running], Array]:
    """Runs `fun` without side effects, for each term's totals and what is empty."""
    flags = rules.Stack(model.split.count)

    def step(totals: ArrayTree, part: Microbatch) -> ArrayTree:
        result = model.silent[part.size](part.inputs)
        empty, state = is_empty(result.terms), model.cast_state(result.state)
        if skips:
            state = [
                jnp.where(empty, a, b)
                for a, b in zip(part.inputs.state, state, strict=True)
            ]
        terms = zip(tallies, totals[0], result.terms, strict=True)
        running = [tally.add(total, x, part.number) for tally, total, x in terms]
        return (running, flags.add(totals[1], empty, None, part.number)), state

    running = [tally.start() for tally in tallies]
    start = (
        running,
        flags.start(functools.reduce(operator.and_, (x.weight == 0 for x in running))),
    )
    with jax.named_scope("jaccum.weights"):
        return fold(model, inputs, step, start)[0]


def warn_of_second_pass() -> None:
    warnings.warn(
        "`fun` gets data from an `io_callback`, or its weights from a `jax.Ref` that "
        "it writes. With `skip_empty` or several terms, a pass before the loop repeats "
        "that callback and leaves out those writes, so the weights may be wrong. Pass "
        "the data in the batch, and what changes in `state_argnum`.",
        stacklevel=1,
    )


def over_batch(running: Running, axes: Axes, estimate: bool) -> Whole:
    """Joins a term's totals. An `estimate` of the weight needs no collective."""
    weight = mapped.psum(running.weight, axes)
    mean = rules.divide(mapped.psum(running.total, axes), weight)
    return Whole(running.weight * lax.axis_size(axes) if estimate else weight, mean)


class Seeds(NamedTuple):
    """How one microbatch's gradient gets its share of the whole.

    Attributes:
        cotangents: For each term, those of its value and of its weight.
        factor: What its gradient is still to be multiplied by, or `None`.
    """

    cotangents: list[tuple[Array, Array]]
    factor: Array | None = None


def seeds(
    terms: Sequence[Output], wholes: Sequence[Whole], unit: bool, constant: bool
) -> Seeds:
    """With `unit` the gradient is the microbatch's own. Weights may be `constant`."""

    def cotangents(x: Output, whole: Whole) -> tuple[Array, Array]:
        if x.rule == "sum":
            return jnp.ones((), x.value.dtype), jnp.zeros((), x.weight.dtype)
        return slopes(x.value, x.weight, whole.weight, whole.mean)

    given = list(map(cotangents, terms, wholes))
    share, by_weight = given[0]
    if unit:
        by_weight = (
            jnp.zeros_like(share) if constant else rules.divide(by_weight, share)
        )
        return Seeds([(jnp.ones_like(share), by_weight)], share)
    if len(terms) > 1 or terms[0].dtype.itemsize >= 4:
        return Seeds(given)
    # A narrow loss rounds its cotangent, and with it every element the same way.
    info = jnp.finfo(terms[0].dtype)
    rounded = lax.reduce_precision(share, info.nexp, info.nmant)
    rounded = jnp.where(share == 0, 0, jnp.maximum(rounded, float(info.tiny)))
    return Seeds([(rounded, by_weight)], rules.divide(share, rounded))


def stand_ins(empty: Array | None) -> Callable[[Array], Array]:
    """For a microbatch, gives itself, or if it is empty one that is not."""
    if empty is None:
        return lambda index: index
    other = jnp.argmin(empty).astype(jnp.int32)
    return lambda index: jnp.where(empty[index], other, index)
