"""Which rows each microbatch gets.

A plan is a sequence of segments. Each is a run of microbatches of one shape, for which
the model is compiled once: here the full microbatches, and then the remainder.

A contiguous slice of a sharded batch would gather it. So the batch is viewed as
(shards, rows of a shard), and each microbatch takes the same slice of every shard. On
one device, and within a replica, there is one shard, and the slices are contiguous.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaccum._base import arrays
from jaccum._base.types import Axes, Shaped
from jaccum._call.replicas import Replicas
from jaccum._core import rules


class Shape(NamedTuple):
    """A microbatch's rows from each shard, and the positions that are cut off them."""

    rows: int
    cut: int = 0


class Segment(NamedTuple):
    shape: Shape
    microbatches: int | Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Plan:
    """Consecutive microbatches of `size` rows from each shard, and then the rest.

    A microbatch's number is the position of its first row, divided by `size`.

    Attributes:
        shards: How many ways one replica's rows are sharded.
        length: The rows of one shard.
        size: The rows that a full microbatch takes from each shard.
        row_axes: For each of the batch's arrays, the axis of its rows.
    """

    shards: int = dataclasses.field(metadata={"static": True})
    length: int = dataclasses.field(metadata={"static": True})
    size: int = dataclasses.field(metadata={"static": True})
    row_axes: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    @property
    def count(self) -> int:
        """How many microbatches there are, at most."""
        return -(-self.length // self.size)

    @property
    def shapes(self) -> list[Shape]:
        """All that may run, the full microbatch's first."""
        return [Shape(rows) for rows in (self.size, self.length % self.size) if rows]

    def on_replica(self, axes: Axes) -> "Plan":
        """Settles what depends on the data. Replicas over `axes` agree on it."""
        return self

    def segments(self) -> list[Segment]:
        full, *rest = (x for x in self.shapes if not x.cut)
        return [Segment(full, self.length // self.size), *(Segment(x, 1) for x in rest)]

    def cut(self, field: str, values: list[Array], shape: Shape) -> list[Array]:
        """Cuts the arrays in one field of `Inputs` to the length that `shape` has."""
        return values

    def describe(self, shape: Shape) -> str:
        """Says what `cut` does."""
        return "nothing"

    def along(self, axis: int) -> "Rows":
        return Rows(self, axis)


@dataclasses.dataclass(frozen=True)
class Rows(rules.Rule):
    """Takes microbatches out of an array, and puts their results back in order."""

    plan: Plan
    axis: int

    def by_shard(self, x: Array) -> Array:
        """Splits the axis of the rows into (shards, rows of a shard)."""
        if self.plan.shards == 1:
            return jnp.expand_dims(arrays.replicate(x, self.axis), self.axis)
        sizes = self.plan.shards, x.shape[self.axis] // self.plan.shards
        return arrays.regroup(x, self.axis, 1, sizes)

    def _flat(self, x: Array) -> Array:
        rows = self.plan.shards * x.shape[self.axis + 1]
        return arrays.regroup(x, self.axis, 2, (rows,))

    def _read(self, whole: Array, start: Array, rows: int) -> Array:
        return lax.dynamic_slice_in_dim(whole, start, rows, self.axis + 1)

    def _write(self, whole: Array, start: Array, part: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(whole, part, start, self.axis + 1)

    def take(self, whole: Array, number: Array, rows: int) -> Array:
        start = number * self.plan.size
        return self._flat(self._read(self.by_shard(whole), start, rows))

    def start(self, like: Shaped) -> Array:
        part = self.by_shard(arrays.full_like(like, 0))
        before, after = part.shape[: self.axis + 1], part.shape[self.axis + 2 :]
        return arrays.full_like(part, 0, shape=(*before, self.plan.length, *after))

    def add(self, total: Array, x: Array, weight: Array | None, index: Array) -> Array:
        x = x if weight is None else rules.weigh(x, weight).astype(total.dtype)
        part = arrays.shard_like(self.by_shard(x), total)
        return self._write(total, index * self.plan.size, part)

    def finish(self, total: Array, weight: Array) -> Array:
        return self._flat(total)


def consecutive(
    given: Sequence[Array],
    row_axes: Sequence[int],
    size: int | None,
    replicas: Replicas,
) -> Plan:
    """Splits one replica's rows of some arrays into microbatches of at most `size`."""
    rows = given[0].shape[row_axes[0]] // replicas.count(replicas.mapped)
    limit, known = min(rows, size or rows), known_shards(given, row_axes, replicas)
    counts = (known * n for n in _hidden_shards(replicas))
    shards = max((n for n in counts if rows % n == 0 and n <= limit), default=1)
    return Plan(shards, rows // shards, limit // shards, tuple(row_axes))


def known_shards(
    given: Sequence[Array], row_axes: Sequence[int], replicas: Replicas
) -> int:
    """How many ways Explicit axes shard one replica's rows."""
    rows = zip(given, row_axes, strict=True)
    named = ({*arrays.sharded_over(x)[axis]} - {*replicas.mapped} for x, axis in rows)
    return math.lcm(*(replicas.count(tuple(names)) for names in named))


def _hidden_shards(replicas: Replicas) -> set[int]:
    """The numbers of shards that Auto axes may put the rows in.

    An Auto axis does not show whether it shards them. A view with more shards than
    there are moves nothing either, so every combination of Auto axes is a candidate.
    """
    mesh = replicas.mesh
    within_replica = replicas.mapped or {*replicas.bound} & {*mesh.manual_axes}
    sizes = [] if within_replica else [mesh.shape[axis] for axis in mesh.auto_axes]
    counts = range(len(sizes) + 1)
    return {math.prod(x) for n in counts for x in itertools.combinations(sizes, n)}
