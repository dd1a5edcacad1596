"""Keeping a microbatch that weighs 0 out of the sums, even if its gradient is NaN."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaccum._base.types import Axes, Total
from jaccum._core import row_rules, rules
from jaccum._loop import weights
from jaccum._loop.fold import Step
from jaccum._loop.plan import Shape
from jaccum._loop.results import Output
from jaccum._loop.tallies import Running

_T = TypeVar("_T")


class Totals(NamedTuple):
    """What the loop carries: for each parameter, output and array of the state."""

    grads: list[Total]
    outputs: list[Running]
    state: list[Total]


class Guard:
    """Does nothing, which suits a loss whose microbatches all count."""

    def around(self, step: Step[Totals]) -> Step[Totals]:
        return step

    def source(self, number: Array) -> Array:
        """The microbatch whose rows and keys microbatch `number` gets."""
        return number

    def mute(self, tree: _T, number: Array) -> _T:
        """Zeros the outputs, or the cotangents, of a microbatch that is not its own."""
        return tree

    def keep(self, terms: Sequence[Output], number: Array) -> Array | None:
        """Whether to add a microbatch's gradient. `None` is always."""
        return None

    def finish(self, grads: list[Total]) -> list[Total]:
        return grads


@dataclasses.dataclass(frozen=True)
class Masked(Guard):
    """The plain way: an empty microbatch runs, and zeros replace its gradient.

    Attributes:
        coupled: The axes over which `fun` exchanges values. Another replica's loss
            then has a gradient here.
    """

    coupled: Axes

    def keep(self, terms: Sequence[Output], number: Array) -> Array:
        return ~weights.everywhere(weights.adds_nothing(terms), self.coupled)


@dataclasses.dataclass(frozen=True)
class Skipped(Guard):
    """`skip_empty`: the microbatches that are `skipped` do not run."""

    skipped: Array

    def around(self, step: Step[Totals]) -> Step[Totals]:
        def unless_skipped(totals: Totals, shape: Shape, number: Array) -> Totals:
            # With the branches the other way round, a GPU copies the totals.
            return lax.cond(
                self.skipped[number],
                lambda totals: totals,
                lambda totals: step(totals, shape, number),
                totals,
            )

        return unless_skipped


@dataclasses.dataclass(frozen=True)
class StandIns(Guard):
    """An `empty` microbatch runs on another's rows, with cotangents of zero.

    A select would stop XLA from fusing the matmul and the add, which for unrolled
    layers is 11% of an H100's bytes. `test_a_gpu_gets_a_float32_product_with_nothing_
    before_its_add` notices. The backward pass has to be linear, and all else that the
    microbatch gives has to count for nothing at a weight of 0.
    """

    empty: Array
    other: Array

    @classmethod
    def of(cls, empty: Array) -> "StandIns":
        # Found inside the loop, it makes an H100's scheduler hold the logits longer.
        return cls(empty, jnp.argmin(empty).astype(jnp.int32))

    def source(self, number: Array) -> Array:
        return jnp.where(self.empty[number], self.other, number)

    def mute(self, tree: _T, number: Array) -> _T:
        return rules.fill(tree, self.empty[number], 0)

    def finish(self, grads: list[Total]) -> list[Total]:
        """If all were empty, none could stand in, and the sums are cleared.

        A branch spares an accelerator a pass over them. A CPU would copy them for it,
        which `test_no_second_gradient_exists` notices.
        """
        keep = jnp.any(~self.empty)

        def select(sums: list[Total]) -> list[Total]:
            return row_rules.scale(sums, keep)

        def branch(sums: list[Total]) -> list[Total]:
            return lax.cond(keep, lambda sums: sums, select, sums)

        return lax.platform_dependent(grads, cpu=select, default=branch)


@dataclasses.dataclass(frozen=True)
class SkippedTogether(Skipped):
    """Like `Skipped`, where a replica that left a collective out would hang the rest.

    A microbatch that is `empty` on this replica alone runs, and is then discarded.
    """

    empty: Array

    def around(self, step: Step[Totals]) -> Step[Totals]:
        def discarding(old: Totals, shape: Shape, number: Array) -> Totals:
            def choose(old: _T, new: _T) -> _T:
                return jax.tree.map(
                    lambda *x: jnp.where(self.empty[number], *x), old, new
                )

            new = step(old, shape, number)
            # `keep` has guarded the dense sums, which are not worth a second copy.
            pairs = zip(old.grads, new.grads, strict=True)
            grads = [b if isinstance(b, Array) else choose(a, b) for a, b in pairs]
            return Totals(grads, *choose(old[1:], new[1:]))

        return super().around(discarding)

    def keep(self, terms: Sequence[Output], number: Array) -> Array:
        return ~self.empty[number]
