"""Where a gradient goes: its sharding and memory, and the collective that it takes."""

import dataclasses
import enum
import functools
import itertools
import math
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec, Sharding

from jaccum._base import arrays, checks, mapped
from jaccum._base.types import Axes
from jaccum._jaxpr import localize


@dataclasses.dataclass(frozen=True)
class Place:
    """A gradient's sharding, if it is given or typed, and its memory space."""

    sharding: NamedSharding | None
    space: enum.Enum  # A member of `jax.memory.Space`.
    is_given: bool = False

    @property
    def spec(self) -> PartitionSpec:
        return self.sharding.spec if self.sharding else PartitionSpec()

    @property
    def sharded(self) -> frozenset[int]:
        return frozenset(
            i for i, names in enumerate(arrays.partitions(self.spec)) if names
        )

    def spans(self, axes: Axes) -> bool:
        """Whether the gradient is anything but the same on all replicas over `axes`."""
        return localize.without(self.spec, axes) != localize.without(self.spec, ())

    def shard(self, x: Array, without: Axes = ()) -> Array:
        """Gives `x` the sharding, over those mesh axes that are not mapped here."""
        if self.sharding is None:
            return x
        mesh = jax.sharding.get_abstract_mesh()
        mesh = self.sharding.mesh if mesh.empty else mesh
        spec = localize.without(self.spec, (*mesh.manual_axes, *without))
        if mesh.explicit_axes:
            known = localize.without(spec, mesh.auto_axes)
            if known.unreduced - arrays.unreduced(x):
                return x
            x = jax.sharding.reshard(x, NamedSharding(mesh, known))
        if mesh.auto_axes and self.is_given:
            hidden = localize.without(spec, mesh.explicit_axes)
            x = lax.with_sharding_constraint(x, NamedSharding(mesh, hidden))
        return x

    def put(self, x: Array) -> Array:
        return arrays.to_memory(self.shard(x), self.space)


def of(name: str, param: Array, given: object, mesh: AbstractMesh) -> Place:
    """The place in `grad_sharding`, or else the parameter's own."""
    space = jax.typeof(param).memory_space
    if given is None:
        own = arrays.explicit_sharding(param)
        if own is not None:
            own = own.update(
                spec=own.spec.update(unreduced=own.spec.reduced, reduced=set())
            )
        return Place(own, space)
    if not isinstance(given, PartitionSpec | Sharding):
        raise TypeError(
            f"`grad_sharding` for {name} is {checks.describe(given)}. Pass a "
            "`PartitionSpec`, a sharding or None."
        )
    if isinstance(given, Sharding):
        on_host = given.memory_kind == "pinned_host"
        space = jax.memory.Space.Host if on_host else jax.memory.Space.Device
        if not isinstance(given, NamedSharding):
            return Place(None, space)
        given = given.spec
    _check(name, param, given, dict(mesh.shape))
    return Place(
        None if mesh.empty else NamedSharding(mesh, given), space, is_given=True
    )


def _check(
    name: str, param: Array, spec: PartitionSpec, sizes: dict[Hashable, int]
) -> None:
    names = [mapped.as_axes(x) for x in arrays.partitions(spec)]
    if unknown := [a for a in itertools.chain(*names) if a not in sizes]:
        problem = f"the current mesh has the axes {tuple(sizes)}, and no {unknown[0]!r}"
    elif len(names) > param.ndim or any(
        n % math.prod(sizes[a] for a in axes)
        for n, axes in zip(param.shape, names, strict=False)
    ):
        problem = f"a mesh of {sizes} cannot divide its shape {param.shape} so"
    else:
        return
    raise ValueError(
        f"`grad_sharding` for {name} is {spec}, but {problem}. Call this under "
        "`jax.set_mesh`, with a tree that has a fitting `PartitionSpec` or None for "
        "each leaf."
    )


def _partition_around(names: Hashable, axes: Axes) -> tuple[Axes, Axes]:
    """One dimension's mesh axes before any of `axes`, and the run of those next."""
    names = mapped.as_axes(names)
    before = tuple(itertools.takewhile(lambda a: a not in axes, names))
    return before, tuple(itertools.takewhile(lambda a: a in axes, names[len(before) :]))


def reduce_scatter(x: Array, spec: PartitionSpec, axes: Axes) -> Array:
    """Sums `x` over the bound `axes`, and keeps this replica's part under `spec`."""
    left = axes
    for dimension, names in enumerate(arrays.partitions(spec)):
        if over := _partition_around(names, axes)[1]:
            options = {"axis_name": over, "scatter_dimension": dimension, "tiled": True}
            x = mapped.add_up(functools.partial(lax.psum_scatter, **options), x)
            left = tuple(a for a in left if a not in over)
    return mapped.psum(x, left)


def sum_replicas(stack: Array, place: Place, axes: Axes) -> Array:
    """Sums the replicas' sums, which lie along axis 0, straight into their place."""
    assert place.sharding is not None
    mesh, spec = place.sharding.mesh, place.spec
    if spec.unreduced:
        return lax.reduce_sum(stack, (0,), out_sharding=place.sharding)
    # Only a fully manual map gives a true reduce-scatter, and keeps the other axes.
    cuts = [_partition_around(names, axes) for names in arrays.partitions(spec)]
    before = PartitionSpec(axes, *(a or None for a, _ in cuts))
    after = PartitionSpec(*(a + b or None for a, b in cuts))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        if mesh.explicit_axes:
            stack = jax.sharding.reshard(
                stack, localize.without(before, mesh.auto_axes)
            )
        return jax.shard_map(
            lambda x: reduce_scatter(jnp.squeeze(x, 0), spec, axes),
            in_specs=before,
            out_specs=after,
            axis_names={*mesh.auto_axes, *mesh.explicit_axes},
            check_vma=False,
        )(stack)
