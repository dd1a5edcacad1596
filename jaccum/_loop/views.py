"""The meshes that `fun` can be traced under, when jaccum maps it over replicas.

Most models trace as they will run, with the data axes Manual. One that names those axes
in a sharding cannot. It is traced on the whole mesh, and its programs are retyped.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from jaccum._base import arrays, mapped
from jaccum._base.types import Axes, Shaped
from jaccum._call.replicas import Replicas
from jaccum._jaxpr import jaxprs, localize
from jaccum._jaxpr.jaxprs import Jaxpr, Program

_T = TypeVar("_T")


class MapsAxis(ValueError):
    """The model has a `shard_map` of its own over an axis that jaccum maps."""


@dataclasses.dataclass(frozen=True)
class View:
    """How `fun` is traced.

    Attributes:
        mesh: The caller's mesh.
        axes: Its axes that jaccum maps over. With none, `fun` is traced as it is.
        trace_mesh: The mesh to trace under, unless that is the replica's own.
        unsharded_rows: Whether the rows are typed as not sharded over `axes`.
    """

    mesh: AbstractMesh
    axes: Axes = ()
    trace_mesh: AbstractMesh | None = None
    unsharded_rows: bool = False

    @property
    def local_mesh(self) -> AbstractMesh:
        return self.mesh.update_axis_types(dict.fromkeys(self.axes, AxisType.Manual))

    @property
    def has_compiler_axes(self) -> bool:
        """Whether the compiler spreads a replica's work, and puts collectives in it."""
        mesh = self.local_mesh
        return any(mesh.shape[a] > 1 for a in (*mesh.auto_axes, *mesh.explicit_axes))

    @property
    def lockstep_axes(self) -> Axes:
        """The axes whose replicas would hang, if one of them made fewer trips."""
        return self.local_mesh.manual_axes if self.has_compiler_axes else ()

    def _retype(
        self,
        aval: ShapedArray,
        mesh: AbstractMesh | None,
        spec: PartitionSpec | None = None,
        **fields: object,
    ) -> ShapedArray:
        if not hasattr(aval, "weak_type") or hasattr(aval, "inner_aval"):
            return aval
        own: PartitionSpec = aval.sharding.spec if spec is None else spec
        if not self.axes:
            return aval.update(sharding=aval.sharding.update(spec=own), **fields)
        own = own if mesh else localize.without(own, self.axes)
        sharding = NamedSharding(mesh or self.local_mesh, own)
        unchecked = aval.manual_axis_type.update(varying=frozenset())
        return aval.update(sharding=sharding, manual_axis_type=unchecked, **fields)

    def type_of(self, x: Shaped) -> ShapedArray:
        return self._retype(jax.typeof(x), self.trace_mesh)

    def local_type(self, aval: Shaped) -> ShapedArray:
        return self._retype(mapped.type_of(aval), None)

    def type_of_rows(
        self, x: Shaped, shape: tuple[int, ...], axis: int, gathered: bool
    ) -> ShapedArray:
        """The type of a part of `x`, whose rows may be `gathered` within a replica."""
        names = arrays.sharded_over(x)
        if gathered:
            names[axis] = tuple(a for a in names[axis] if a in self.axes)
        if self.unsharded_rows:
            names[axis] = tuple(a for a in names[axis] if a not in self.axes)
        spec = PartitionSpec(*(n or None for n in names))
        return self._retype(jax.typeof(x), self.trace_mesh, spec, shape=shape)

    def _jaxpr(
        self, fun: Callable[..., object], *types: object
    ) -> tuple[Jaxpr, object]:
        if not self.axes:
            return jax.make_jaxpr(fun, return_shape=True)(*types)
        sizes = localize.axis_sizes(self.mesh, self.axes)
        with localize.using(self.trace_mesh or self.local_mesh):
            jaxpr, result = jax.make_jaxpr(fun, axis_env=sizes, return_shape=True)(
                *types
            )
        program = jaxprs.program(jaxpr)
        if localize.maps_axes(program, self.axes):
            raise MapsAxis("It has a `shard_map` of its own over that axis.")
        if self.trace_mesh is None and localize.names_axes(program, self.axes):
            raise ValueError("A sharding names a Manual axis.")
        return jaxpr, result

    def call(self, fun: Callable[[], _T]) -> _T:
        """Calls `fun`, which traces parts of the model, where the model was traced."""
        results: list[_T] = []
        self._jaxpr(lambda: results.append(fun()))
        return results[0]

    def trace(
        self, fun: Callable[..., object], *types: object
    ) -> tuple[Program, jaxprs.Structure]:
        """A program that can be run within `derive`, and its result's structure."""
        jaxpr, result = self._jaxpr(fun, *types)
        return jaxprs.program(jaxpr), jax.tree.structure(result)

    def derive(
        self, fun: Callable[..., object], *types: object
    ) -> tuple[Program, jaxprs.Structure]:
        """A program that can be run on a replica, and its result's structure."""
        jaxpr, result = self._jaxpr(fun, *types)
        if self.trace_mesh is not None:
            jaxpr = localize.localize(jaxpr, self.mesh, self.axes)
        return jaxprs.program(jaxpr), jax.tree.structure(result)


def candidates(replicas: Replicas) -> Iterator[View]:
    """The views to try in turn, until JAX accepts the model under one."""
    mesh, axes = replicas.mesh, replicas.mapped
    yield View(mesh, axes)
    if axes:
        yield View(mesh, axes, mesh)
    if any(axis in mesh.explicit_axes for axis in axes):
        # An Explicit axis has to divide a replica's rows. One of size 1 always does,
        # but only a `PartitionSpec` can name it: a `NamedSharding` brings its own mesh.
        sizes = tuple(1 if a in axes else n for a, n in mesh.shape.items())
        small = AbstractMesh(
            sizes,
            mesh.axis_names,
            mesh.axis_types,
            abstract_device=mesh.abstract_device,
        )
        yield View(mesh, axes, small)
        # So does an array that `fun` closes over. Then trace with the batch unsharded.
        yield View(mesh, axes, mesh, unsharded_rows=True)
