"""Cutting a batch into microbatches without moving a row between devices.

A contiguous slice of a sharded batch would gather it. So the batch is viewed as
(shards, rows of a shard), and each microbatch takes the same slice of every shard. On
one device there is one shard, and the slices are contiguous.
"""

import dataclasses
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, PartitionSpec

from jaccum._base import checks
from jaccum._base.arrays import explicit_sharding, replicate, sharded_over
from jaccum._rows.slices import is_sparse


def count_rows(batch: dict[int, Any]) -> int:
    """Checks the batch arguments, given by position, and returns their length."""
    first: tuple[str, int] | None = None
    for argnum, tree in batch.items():
        for path, leaf in jax.tree.leaves_with_path(tree, is_sparse):
            name = checks.leaf_name(f"args[{argnum}]", path)
            if is_sparse(leaf):
                raise TypeError(
                    f"{name} is {type(leaf).__name__}, which cannot be split by rows. "
                    "Pass padded arrays of indices and values, or densify it."
                )
            if not checks.is_array(leaf) or not leaf.ndim:
                raise ValueError(
                    f"{name} is {checks.describe(leaf)}, which has no rows to split. "
                    "Pass it in an argument that is not in `batch_argnums`."
                )
            first = first or (name, leaf.shape[0])
            if leaf.shape[0] != first[1]:
                raise ValueError(
                    f"{name} has {leaf.shape[0]} rows, but {first[0]} has {first[1]}. "
                    "Give all batch leaves the same length along axis 0, and pass "
                    "other arrays in an argument that is not in `batch_argnums`."
                )
    if first is None or first[1] == 0:
        found = "it holds no arrays" if first is None else f"{first[0]} has 0 rows"
        raise ValueError(
            f"The batch is empty: {found}. Pass at least one row, or skip this batch."
        )
    return first[1]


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

    def take(self, batch: Any, index: Any, size: int) -> Any:
        """Microbatch number `index`, with `size` rows from each shard."""

        def take_leaf(x: Array) -> Array:
            if self.shards == 1:
                x = replicate(x, axis=0)
                return lax.dynamic_slice_in_dim(x, index * self.size, size)
            view = _regroup(x, 0, 1, (self.shards, len(x) // self.shards))
            part = lax.dynamic_slice_in_dim(view, index * self.size, size, axis=1)
            return _regroup(part, 0, 2, (self.shards * size,))

        return batch if self.count == 1 else jax.tree.map(take_leaf, batch)

    def join(self, stacks: list[Array]) -> Array:
        """Puts stacks of microbatches' rows back into the batch's order."""
        parts = []
        for x in stacks:
            size = x.shape[1] // self.shards
            by_shard = _regroup(x, 1, 1, (self.shards, size)).swapaxes(0, 1)
            parts.append(_regroup(by_shard, 1, 2, (len(x) * size,)))
        joined = jnp.concatenate(parts, axis=1)
        return _regroup(joined, 0, 2, (self.shards * joined.shape[1],))


def _regroup(x: Array, axis: int, count: int, sizes: tuple[int, ...]) -> Array:
    """Replaces `count` axes by `sizes`, of which the first inherits the sharding."""
    shape = (*x.shape[:axis], *sizes, *x.shape[axis + count :])
    sharding = explicit_sharding(x)
    if sharding is not None:
        spec = tuple(sharding.spec)
        padding = (None,) * (len(sizes) - 1)
        spec = (*spec[: axis + 1], *padding, *spec[axis + count :])
        sharding = sharding.update(spec=PartitionSpec(*spec))
    return lax.reshape(x, shape, out_sharding=sharding)


def plan(
    batch: dict[int, Any], microbatch_size: int | None, mesh: AbstractMesh
) -> Split:
    rows = count_rows(batch)
    limit = min(rows, microbatch_size or rows)
    fitting = [n for n in _shard_counts(batch, mesh) if rows % n == 0 and n <= limit]
    shards = max(fitting, default=1)
    size = limit // shards
    return Split(shards, size, *divmod(rows // shards, size))


def _shard_counts(batch: Any, mesh: AbstractMesh) -> set[int]:
    """The numbers of shards that the rows may be in.

    An Auto axis does not show whether it shards them. A view with more shards than
    there are moves nothing either, so every combination of Auto axes is a candidate.
    """
    leaves = jax.tree.leaves(batch)
    known = math.lcm(
        *(math.prod(mesh.shape[axis] for axis in sharded_over(x)[0]) for x in leaves)
    )
    sizes = [mesh.shape[axis] for axis in mesh.auto_axes]
    return {
        known * math.prod(some)
        for n in range(len(sizes) + 1)
        for some in itertools.combinations(sizes, n)
    }


def current_mesh(tree: Any) -> AbstractMesh:
    """The mesh from `jax.set_mesh`, or else the one that an array in `tree` is on."""
    context = jax.sharding.get_abstract_mesh()
    arrays = filter(checks.is_array, jax.tree.leaves(tree))
    meshes = (context, *(jax.typeof(x).sharding.mesh for x in arrays))
    return next((mesh for mesh in meshes if not mesh.empty), context)
