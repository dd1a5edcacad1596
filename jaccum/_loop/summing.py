"""The loop that sums one replica's gradients: differentiate, weigh, add."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jax import Array

from jaccum._base.types import Total
from jaccum._core import rules
from jaccum._loop import fold, seeds
from jaccum._loop.adders import Adder
from jaccum._loop.backward import Backward
from jaccum._loop.empties import Guard, Totals
from jaccum._loop.model import Replica
from jaccum._loop.plan import Shape
from jaccum._loop.results import Output
from jaccum._loop.seeds import Seeding
from jaccum._loop.state import Keeper
from jaccum._loop.tallies import Running, Tally
from jaccum._loop.weights import Whole


class Method(NamedTuple):
    """The parts of the loop that have more than one form. `method.choose` picks them.

    Attributes:
        wholes: Each term over the whole batch, given the totals so far and a
            microbatch's terms.
        seed: Shares out a microbatch's weight between cotangents and a factor.
        scale: From the first term and a gradient's factor, the weight to add it with.
        guard: Keeps an empty microbatch out of the sums.
        add: Runs the backward pass, and adds its gradients.
        shard: Lays out the sums.
        finish: Makes the sums whole after the loop, given the outputs' totals.
    """

    wholes: Callable[[list[Running], list[Output]], list[Whole]]
    seed: Seeding
    scale: Callable[[Whole, Array | None], Array | None]
    guard: Guard
    add: Adder
    shard: Callable[[list[Total]], list[Total]]
    finish: Callable[[Totals], list[Total]]


def product(a: Array | None, b: Array | None) -> Array | None:
    """Multiplies two weights, where `None` is 1. A `b` of 0 wins over NaN."""
    if a is None or b is None:
        return b if a is None else a
    return rules.weigh(a, b)


def run(
    replica: Replica,
    passes: Mapping[Shape, Backward],
    method: Method,
    sums: list[Total],
    tallies: Sequence[Tally],
    keeper: Keeper,
) -> Totals:
    """Adds every microbatch's gradients to `sums`, and totals its outputs and state."""
    guard = method.guard

    def step(totals: Totals, shape: Shape, number: Array) -> Totals:
        inputs = fold.take(replica.plan, replica.inputs, shape, guard.source(number))
        inputs = inputs._replace(state=keeper.read(totals.state))
        result, saved = passes[shape].forward(inputs)
        state = keeper.write(totals.state, result.state, shape.rows)
        outputs, count = guard.mute(result.outputs, number), len(result.terms)
        added = zip(tallies, totals.outputs, outputs, strict=True)
        running = [tally.add(total, x, number) for tally, total, x in added]

        wholes = method.wholes(running[:count], result.terms)
        given = [(x.cotangent,) for x in result.seeds]
        shares = guard.mute(given or seeds.shares(outputs[:count], wholes), number)
        seeded = method.seed(shares, replica.share_of_rows(shape))
        weight = product(seeded.factor, guard.keep(result.terms, number))
        weight = method.scale(wholes[0], weight)
        grads = method.add(totals.grads, passes[shape], saved, seeded, weight, number)
        return Totals(method.shard(grads), running, state)

    outputs = [tally.start() for tally in tallies]
    start = Totals(method.shard(sums), outputs, keeper.start(replica.inputs.state))
    skipping = fold.with_skipping(step, passes, replica.model.view)
    totals = fold.fold(replica.plan, guard.around(skipping), start)
    return totals._replace(grads=guard.finish(method.finish(totals)))
