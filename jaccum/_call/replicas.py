"""The mesh of a call, and who maps each of the axes in `axis_name`."""

import math
from typing import NamedTuple

import jax
from jax.sharding import AbstractMesh, NamedSharding

from jaccum._base import checks, mapped
from jaccum._base.types import Axes


class Replicas(NamedTuple):
    """The axes in `axis_name`.

    Attributes:
        mesh: The caller's.
        bound: Those that the caller has mapped over, by `pmap`, `shard_map` or `vmap`.
        unbound: The others, which are axes of the mesh.
        mapped: Those that jaccum maps over: `unbound`, if they divide the batch.
        axes: All that are bound where the loop runs, in the order of `axis_name`.
    """

    mesh: AbstractMesh
    bound: Axes
    unbound: Axes
    mapped: Axes
    axes: Axes

    def count(self, axes: Axes) -> int:
        """How many devices lie along these axes of the mesh."""
        return math.prod(self.mesh.shape[axis] for axis in axes)


def find(axes: Axes, mesh: AbstractMesh, num_rows: int) -> Replicas:
    bound = tuple(filter(mapped.is_bound, axes))
    unbound = tuple(axis for axis in axes if axis not in bound)
    for axis in unbound:
        if axis not in mesh.axis_names:
            raise ValueError(
                f"axis_name={axis!r} is neither a mapped axis nor an axis of the "
                f"current mesh, whose axes are {mesh.axis_names}. Call this inside "
                "`pmap`, `shard_map` or `jax.set_mesh`, or leave `axis_name` out."
            )
    if num_rows % math.prod(mesh.shape[axis] for axis in unbound):
        return Replicas(mesh, bound, unbound, (), bound)
    return Replicas(mesh, bound, unbound, unbound, axes)


def current_mesh(tree: object) -> AbstractMesh:
    """The mesh from `jax.set_mesh`, or else that of an array or sharding in `tree`."""
    context = jax.sharding.get_abstract_mesh()
    if not context.empty:
        return context
    leaves = jax.tree.leaves(tree)
    shardings = [jax.typeof(x).sharding for x in leaves if checks.is_array(x)]
    shardings += [x for x in leaves if isinstance(x, NamedSharding)]
    meshes = (x.mesh.abstract_mesh for x in shardings)
    return next((mesh for mesh in meshes if not mesh.empty), context)
