"""Cutting a batch into microbatches without moving a row between devices.

A contiguous slice of a sharded batch would gather it. So the batch is viewed as
(shards, rows of a shard), and each microbatch takes the same slice of every shard. On
one device, and within a replica, there is one shard, and the slices are contiguous.
"""

import dataclasses
import itertools
import math

import jax
from jax.sharding import AbstractMesh, NamedSharding

from jaccum._base import checks
from jaccum._base.arrays import sharded_over
from jaccum._base.types import Axes, PyTree
from jaccum._core import rules
from jaccum._microbatch.call import Call


@dataclasses.dataclass(frozen=True)
class Split:
    """`num_full` microbatches of `size` rows from each shard, then one of `rest`."""

    shards: int
    size: int
    num_full: int
    rest: int

    @property
    def count(self) -> int:
        return self.num_full + bool(self.rest)

    @property
    def sizes(self) -> tuple[int, ...]:
        return (self.size, self.rest) if self.rest else (self.size,)

    @property
    def length(self) -> int:
        return self.num_full * self.size + self.rest

    def along(self, axis: int) -> rules.Concat:
        """Takes microbatches out of an array, and puts their results back in order."""
        return rules.Concat(self.shards, self.length, self.size, axis)


def plan(call: Call, mesh: AbstractMesh, replicas: Axes) -> Split:
    """Splits the rows of one replica over the mesh axes `replicas`."""
    rows = call.num_rows // math.prod(mesh.shape[axis] for axis in replicas)
    limit = min(rows, call.settings.microbatch_size or rows)
    counts = _shard_counts(call, mesh, replicas)
    shards = max((n for n in counts if rows % n == 0 and n <= limit), default=1)
    size = limit // shards
    return Split(shards, size, *divmod(rows // shards, size))


def known_shards(call: Call, mesh: AbstractMesh, replicas: Axes) -> int:
    """How many ways Explicit axes shard one replica's rows."""
    rows = zip(call.inputs.rows, call.row_axes, strict=True)
    named = ({*sharded_over(x)[axis]} - {*replicas} for x, axis in rows)
    return math.lcm(*(math.prod(mesh.shape[a] for a in names) for names in named))


def _shard_counts(call: Call, mesh: AbstractMesh, replicas: Axes) -> set[int]:
    """The numbers of shards that the rows may be in.

    An Auto axis does not show whether it shards them. A view with more shards than
    there are moves nothing either, so every combination of Auto axes is a candidate.
    """
    known = known_shards(call, mesh, replicas)
    within_replica = replicas or {*call.settings.axes} & {*mesh.manual_axes}
    sizes = [] if within_replica else [mesh.shape[axis] for axis in mesh.auto_axes]
    return {
        known * math.prod(some)
        for n in range(len(sizes) + 1)
        for some in itertools.combinations(sizes, n)
    }


def current_mesh(tree: PyTree) -> AbstractMesh:
    """The mesh from `jax.set_mesh`, or else that of an array or sharding in `tree`."""
    context = jax.sharding.get_abstract_mesh()
    leaves = jax.tree.leaves(tree)
    shardings = [jax.typeof(x).sharding for x in leaves if checks.is_array(x)]
    shardings += [x for x in leaves if isinstance(x, NamedSharding)]
    meshes = (context, *(x.mesh.abstract_mesh for x in shardings))
    return next((mesh for mesh in meshes if not mesh.empty), context)
