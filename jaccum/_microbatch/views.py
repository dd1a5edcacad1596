"""The meshes that `fun` can be traced under, when jaccum maps it over replicas.

Most models trace as they will run, with the data axes Manual. One that names those axes
in a sharding cannot. It is traced on the whole mesh, and its programs are retyped.
"""

import dataclasses
import re
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from jaccum._base import arrays, mapped
from jaccum._base.types import Axes, Fun, PyTree, Shaped
from jaccum._programs import jaxprs, localize
from jaccum._programs.jaxprs import Program

_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True)
class View:
    """How `fun` is traced.

    Attributes:
        mesh: The caller's mesh.
        axes: Its axes that jaccum maps over. With none, `fun` is traced as it is.
        stand_in: The mesh to trace under, unless that is the replica's own.
        whole_rows: Whether the rows are typed as not sharded over `axes`.
    """

    mesh: AbstractMesh
    axes: Axes = ()
    stand_in: AbstractMesh | None = None
    whole_rows: bool = False

    @property
    def local_mesh(self) -> AbstractMesh:
        return self.mesh.update_axis_types(dict.fromkeys(self.axes, AxisType.Manual))

    def _retype(
        self, aval: Shaped, mesh: AbstractMesh | None, **fields: PyTree
    ) -> Shaped:
        if not hasattr(aval, "weak_type") or hasattr(aval, "inner_aval"):
            return aval
        spec = fields.pop("spec", aval.sharding.spec)
        if not self.axes:
            return aval.update(sharding=aval.sharding.update(spec=spec), **fields)
        spec = spec if mesh else localize.without(spec, self.axes)
        sharding = NamedSharding(mesh or self.local_mesh, spec)
        unchecked = aval.manual_axis_type.update(varying=frozenset())
        return aval.update(sharding=sharding, manual_axis_type=unchecked, **fields)

    def type_of(self, x: Shaped) -> Shaped:
        return self._retype(jax.typeof(x), self.stand_in)

    def local_type(self, aval: Shaped) -> Shaped:
        return self._retype(aval, None)

    def type_of_rows(self, x: Shaped, axis: int, rows: int, gathered: bool) -> Shaped:
        """The type of some `rows` of `x`, which may be `gathered` within a replica."""
        shape, names = list(x.shape), arrays.sharded_over(x)
        shape[axis] = rows
        if gathered:
            names[axis] = tuple(a for a in names[axis] if a in self.axes)
        if self.whole_rows:
            names[axis] = tuple(a for a in names[axis] if a not in self.axes)
        spec = PartitionSpec(*(n or None for n in names))
        return self._retype(jax.typeof(x), self.stand_in, shape=tuple(shape), spec=spec)

    def _jaxpr(self, fun: Fun, *types: PyTree) -> PyTree:
        if not self.axes:
            return jax.make_jaxpr(fun, return_shape=True)(*types)
        sizes = [(a, self.mesh.shape[a]) for a in self.axes if not mapped.is_bound(a)]
        with localize.using(self.stand_in or self.local_mesh):
            jaxpr, result = jax.make_jaxpr(fun, axis_env=sizes, return_shape=True)(
                *types
            )
        program = jaxprs.program(jaxpr)
        if localize.maps_axes(program, self.axes):
            raise ValueError("It has a `shard_map` of its own over that axis.")
        if self.stand_in is None and localize.names_axes(program, self.axes):
            raise ValueError("A sharding names a Manual axis.")
        return jaxpr, result

    def trace(self, fun: Fun, *types: PyTree) -> tuple[Program, PyTree]:
        """A program that can be run within `derive`, and its result's structure."""
        jaxpr, result = self._jaxpr(fun, *types)
        return jaxprs.program(jaxpr), jax.tree.structure(result)

    def derive(self, fun: Fun, *types: PyTree) -> tuple[Program, PyTree]:
        """A program that can be run on a replica, and its result's structure."""
        jaxpr, result = self._jaxpr(fun, *types)
        if self.stand_in is not None:
            jaxpr = localize.localize(jaxpr, self.mesh, self.axes)
        return jaxprs.program(jaxpr), jax.tree.structure(result)


def _views(mesh: AbstractMesh, axes: Axes) -> Iterator[View]:
    yield View(mesh, axes)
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
        # So does an array that `fun` closes over. Then the rows have to give way.
        yield View(mesh, axes, mesh, whole_rows=True)


def first_that_works(mesh: AbstractMesh, axes: Axes, run: Callable[[View], _T]) -> _T:
    """Calls `run` with each view in turn, until JAX accepts the model under one."""
    if not axes:
        return run(View(mesh))
    errors = []
    for view in _views(mesh, axes):
        try:
            return run(view)
        except Exception as error:
            if not re.search("[Mm]anual|AbstractMesh|shard_map", str(error)):
                raise
            errors.append(error)
    hint = (
        "On an Explicit mesh, write shardings as `jax.P(...)` and pass arrays as "
        "arguments, not by closure; or make every microbatch a multiple of the number "
        "of replicas. Otherwise, leave"
        if "evenly divide" in str(errors[1])
        else "Leave"
    )
    raise ValueError(
        f"`fun` cannot run once for each replica of axis_name={axes}. {errors[1]}\n"
        f"{hint} `axis_name` out: the result is the same, and gradients cross devices "
        "after every microbatch."
    ) from errors[1]
