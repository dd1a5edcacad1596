"""The loop without a gradient, which totals some outputs."""

from collections.abc import Callable, Sequence

from jax import Array

from jaccum._base.types import Total
from jaccum._call.call import Inputs
from jaccum._loop import fold
from jaccum._loop.plan import Plan, Shape
from jaccum._loop.results import Output
from jaccum._loop.tallies import Running, Tally

Run = Callable[[Inputs, Shape, list[Total]], tuple[Sequence[Output], list[Total]]]
"""From a microbatch and what is carried, to its outputs and what is carried on."""


def totals(
    plan: Plan, inputs: Inputs, run: Run, tallies: Sequence[Tally], carried: list[Total]
) -> list[Running]:
    def step(
        before: tuple[list[Running], list[Total]], shape: Shape, number: Array
    ) -> tuple[list[Running], list[Total]]:
        outputs, carried = run(fold.take(plan, inputs, shape, number), shape, before[1])
        added = zip(tallies, before[0], outputs, strict=True)
        return [tally.add(total, x, number) for tally, total, x in added], carried

    return fold.fold(plan, step, ([tally.start() for tally in tallies], carried))[0]
