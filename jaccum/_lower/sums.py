"""Where a call's loops put their gradients: into a result, or into a window."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import Array

from jaccum._base import arrays, mapped
from jaccum._call.replicas import Replicas
from jaccum._core.loss import Loss
from jaccum._loop import gradient, mesh
from jaccum._loop.gradient import Combined, Others
from jaccum._loop.loop import Loop
from jaccum._loop.parameters import Parameter
from jaccum._rows.slices import Gradient, IndexedSlices


class Sums(Protocol):
    @property
    def params(self) -> Sequence[Parameter]: ...

    def run(self, loop: Loop, others: Others) -> Combined:
        """Runs a loop, and adds its gradients."""
        ...

    def add(self, i: int, grad: Gradient) -> None:
        """Adds this replica's part of a gradient from outside the loops."""
        ...


def plus(a: Gradient | None, b: Gradient) -> Gradient:
    if a is None:
        return b
    if isinstance(a, IndexedSlices) and isinstance(b, IndexedSlices):
        axis = a.indices.ndim - 1
        pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
        joined = (jnp.concatenate([x, y.astype(x.dtype)], axis) for x, y in pairs)
        return jax.tree.structure(a).unflatten(joined)
    assert isinstance(a, Array)
    assert isinstance(b, Array)
    dtype = arrays.promote(a.dtype, b.dtype)
    return a.astype(dtype) + arrays.shard_like(b.astype(dtype), a)


class Result:
    """The gradients of one call."""

    def __init__(self, params: Sequence[Parameter], replicas: Replicas) -> None:
        self.params, self._bound = params, replicas.bound
        self._totals: dict[int, Gradient] = {}
        self._direct: list[tuple[int, Gradient]] = []

    def run(self, loop: Loop, others: Others) -> Combined:
        combined, grads = gradient.sums_of(loop, self.params, others)
        self._totals = {i: plus(self._totals.get(i), x) for i, x in enumerate(grads)}
        return combined

    def add(self, i: int, grad: Gradient) -> None:
        if isinstance(grad, IndexedSlices):
            grad = mapped.concatenate(grad, self._bound)
        elif not self.params[i].is_summed:
            grad = mapped.psum(grad, self._bound)
        self._direct.append((i, grad))

    def finish(self) -> list[Gradient]:
        """Gradients cross the replicas that the caller has mapped here, once."""
        totals = dict(self._totals)
        for i, grad in self._direct:
            totals[i] = plus(totals[i], grad)
        return [
            gradient.finish(x, totals[i], self._bound)
            for i, x in enumerate(self.params)
        ]


class Window:
    """A window's sums, as in `gradient.Added`."""

    loss: Loss

    def __init__(
        self, params: Sequence[Parameter], replicas: Replicas, sums: Mapping[int, Array]
    ) -> None:
        self.params, self._replicas, self.sums = params, replicas, dict(sums)
        self.grads: dict[int, Gradient] = {}

    def run(self, loop: Loop, others: Others) -> Combined:
        combined, (self.sums, grads, self.loss) = gradient.add_to(
            loop, self.params, self.sums, others
        )
        self.grads |= {i: plus(self.grads.get(i), x) for i, x in grads.items()}
        return combined

    def add(self, i: int, grad: Gradient) -> None:
        if self._replicas.unbound:
            grad = mesh.on_first_replica(self._replicas, grad)
        self.grads[i] = plus(self.grads.get(i), grad)
