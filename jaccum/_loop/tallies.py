"""The running totals of `fun`'s outputs, over microbatches and then over replicas."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from jax import Array

from jaccum._base.types import Axes, Total
from jaccum._core import rules
from jaccum._core.loss import Loss
from jaccum._loop.plan import Plan
from jaccum._loop.results import Output

Values = dict[int, Array | Loss]
"""Some of the combined outputs, by position."""

_WEIGHTS = rules.Sum()


class Running(NamedTuple):
    total: Total
    weight: Array


@dataclasses.dataclass(frozen=True)
class Tally:
    """Combines one `Output`."""

    like: Output
    rule: rules.Rule

    @classmethod
    def of(cls, like: Output, plan: Plan) -> "Tally":
        by_name = {
            "mean": rules.Mean(),
            "sum": rules.Sum(),
            "max": rules.MAX,
            "min": rules.MIN,
            "concat": plan.along(0),
            "stack": rules.Stack(plan.count),
        }
        return cls(like, by_name[like.rule])

    def start(self) -> Running:
        return Running(
            self.rule.start(self.like.value), _WEIGHTS.start(self.like.weight)
        )

    def add(self, running: Running, x: Output, number: Array) -> Running:
        weight = x.weight if x.rule == "mean" else None
        return Running(
            self.rule.add(running.total, x.value, weight, number),
            _WEIGHTS.add(
                running.weight, x.weight if x.count is None else x.count, None
            ),
        )

    def finish(self, running: Running, axes: Axes) -> Array | Loss:
        """Joins the replicas, and gives the total the form that `fun` returned."""
        total, weight = running
        if axes:
            total, weight = self.rule.join(total, axes), _WEIGHTS.join(weight, axes)
        value = self.rule.finish(total, weight).astype(self.like.dtype)
        return Loss(value, weight, self.like.rule) if self.like.is_loss else value


def finish(
    tallies: Sequence[Tally], totals: Sequence[Running], axes: Axes
) -> tuple[Values, Values]:
    """The outputs that all replicas agree on, and those that are this one's own."""
    common: Values = {}
    own: Values = {}
    for i, (tally, total) in enumerate(zip(tallies, totals, strict=True)):
        is_own = tally.like.rule in ("concat", "stack")
        (own if is_own else common)[i] = tally.finish(total, axes)
    return common, own
