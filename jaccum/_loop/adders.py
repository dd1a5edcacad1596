"""Running one microbatch's backward pass, and adding its gradients to their sums."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Protocol

from jax import Array

from jaccum._base.types import Total
from jaccum._core import row_rules, rules
from jaccum._jaxpr import in_place
from jaccum._loop.backward import Backward
from jaccum._loop.model import Model
from jaccum._loop.seeds import Seeds
from jaccum._rows.slices import Gradient


class Adder(Protocol):
    def __call__(
        self,
        sums: list[Total],
        backward: Backward,
        saved: list[Array],
        seeds: Seeds,
        weight: Array | None,
        number: Array,
    ) -> list[Total]:
        """Adds `weight` times microbatch `number`'s gradients. `None` is 1."""
        ...


def _add(
    rule: rules.Rule,
    total: Total,
    grad: Gradient,
    seeds: Seeds,
    weight: Array | None,
    number: Array,
) -> Total:
    if isinstance(total, rules.Largest) and seeds.factor is not None:
        grad = row_rules.scale(grad, seeds.factor)  # A maximum ignores `weight`'s size.
    return rule.add(total, grad, weight, number)


@dataclasses.dataclass(frozen=True)
class AddAfter:
    """The plain way: make all the gradients, transform them, and add them."""

    rules: Sequence[rules.Rule]
    transform: Callable[[list[Gradient]], list[Gradient]] = list

    def __call__(
        self,
        sums: list[Total],
        backward: Backward,
        saved: list[Array],
        seeds: Seeds,
        weight: Array | None,
        number: Array,
    ) -> list[Total]:
        grads = self.transform(backward.backward(saved, seeds.cotangents))
        parts = zip(self.rules, sums, grads, strict=True)
        return [_add(*part, seeds, weight, number) for part in parts]


@dataclasses.dataclass(frozen=True)
class AddInside:
    """Adds each dense gradient where the backward pass makes it.

    No second tree of gradients then exists, and each sum is read and written once.

    Attributes:
        dense: Which sums to add to in that way.
        sharded: The axes of some sums that are sharded, though their types hide it.
    """

    rules: Sequence[rules.Rule]
    model: Model
    dense: Collection[int]
    sharded: Mapping[int, frozenset[int]] = dataclasses.field(default_factory=dict)

    def __call__(
        self,
        sums: list[Total],
        backward: Backward,
        saved: list[Array],
        seeds: Seeds,
        weight: Array | None,
        number: Array,
    ) -> list[Total]:
        at, view = backward.output_positions, self.model.view
        outputs = in_place.run(
            backward.program,
            backward.arguments(saved, seeds.cotangents),
            {at[i]: sums[i] for i in self.dense},
            weight,
            sharded={at[i]: axes for i, axes in self.sharded.items()},
            reduced=view.has_compiler_axes and not view.axes,
        )
        parts = zip(self.rules, sums, backward.gradients(outputs), strict=True)
        return [
            part[2] if i in self.dense else _add(*part, seeds, weight, number)
            for i, part in enumerate(parts)
        ]
