"""What a loop differentiates, and how each gradient is kept."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import cast

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaccum._base import arrays
from jaccum._base.types import Axes, Total
from jaccum._core import row_rules, rules
from jaccum._loop import placement
from jaccum._loop.backward import Backward
from jaccum._loop.plan import Plan, Shape
from jaccum._rows import slices
from jaccum._rows.slices import Gradient


@dataclasses.dataclass(frozen=True)
class Parameter:
    """A leaf that gets a gradient.

    Attributes:
        leaf: Its position among the leaves of argument 0.
        position: Its position among the shared inputs.
        dtype: That of its sum.
    """

    name: str
    leaf: int
    position: int
    sparse: bool
    keep_max: bool
    dtype: np.dtype
    grad_dtype: np.dtype
    place: placement.Place

    @property
    def is_summed(self) -> bool:
        """Whether its gradient is a plain sum of dense arrays."""
        return not (self.sparse or self.keep_max)

    def rule(self, i: int, passes: Mapping[Shape, Backward], plan: Plan) -> rules.Rule:
        """How to combine its gradients, which are number `i` of each backward pass."""
        if not self.sparse:
            return (rules.KeepMax if self.keep_max else rules.Sum)(self.dtype)
        grads = {k: cast(slices.IndexedSlices, x.grads[i]) for k, x in passes.items()}
        # Room for the look-ups of `plan.size` rows, in whichever microbatch they are.
        stride, rest = 0, 0
        for shape, x in grads.items():
            if shape.rows < plan.size:
                rest = x.indices.size
            else:
                stride = max(stride, -(-x.indices.size * plan.size // shape.rows))
        count = stride * (plan.length // plan.size) + rest
        if count > grads[plan.shapes[0]].dense_shape[0]:
            return row_rules.Tabled(self.dtype)
        return row_rules.Listed(count, stride, self.dtype)

    def cast(self, grad: Gradient) -> Gradient:
        if isinstance(grad, slices.IndexedSlices):
            return grad.with_values(grad.values.astype(self.grad_dtype))
        return grad.astype(self.grad_dtype)


def extra(position: int, dtype: DTypeLike) -> Parameter:
    """A shared input that gets a gradient, though it is no leaf of argument 0."""
    place = placement.Place(None, jax.memory.Space.Device)
    wide = arrays.at_least_float32(dtype)
    return Parameter("", -1, position, False, False, wide, wide, place)


def shard(
    parameters: Sequence[Parameter],
    axes: Axes,
    placed: Collection[int] | None,
    sums: list[Total],
) -> list[Total]:
    """Lays out the sums as `grad_sharding` says, but over the replicas' `axes`."""
    given = {i: x.place for i, x in enumerate(parameters) if x.place.is_given}
    return [
        given[i].shard(total, axes)
        if isinstance(total, Array) and i in given and i not in (placed or ())
        else total
        for i, total in enumerate(sums)
    ]
