"""Retyping a program that was traced on a whole mesh, to run on one replica.

Inside a `shard_map` over the data axes, a model cannot name them in a sharding. So such
a model is traced outside, and those axes are then struck from every type and every
constraint in its program. The other axes stay as they were.
"""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any, cast

import jax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from jaccum._base import arrays, mapped
from jaccum._base.types import Axes
from jaccum._jaxpr import jaxprs
from jaccum._jaxpr.jaxprs import Equation, Jaxpr, Program, Variable


def without(spec: PartitionSpec, axes: Axes) -> PartitionSpec:
    def keep(names: Hashable) -> Hashable:
        if names is PartitionSpec.UNCONSTRAINED:
            return names
        return tuple(a for a in mapped.as_axes(names) if a not in axes) or None

    return PartitionSpec(
        *map(keep, arrays.partitions(spec)),
        unreduced=spec.unreduced - {*axes},
        reduced=spec.reduced - {*axes},
    )


def _is_sharding(x: object) -> bool:
    return isinstance(x, NamedSharding)


def names_axes(program: Program, axes: Axes) -> bool:
    """Whether a sharding in `program` names one of `axes`."""
    found: list[NamedSharding] = []
    for eqn in jaxprs.walk(program):
        jaxprs.map_params(eqn, _is_sharding, found.append)
    return any(without(x.spec, axes) != without(x.spec, ()) for x in found)


def maps_axes(program: Program, axes: Axes) -> bool:
    """Whether `program` has a `shard_map` of its own over one of `axes`."""
    return any(jaxprs.manual_axes(eqn) & {*axes} for eqn in jaxprs.walk(program))


def axis_sizes(mesh: AbstractMesh, axes: Axes) -> list[tuple[Hashable, int]]:
    """What `make_jaxpr` needs, to trace collectives over `axes` outside their map."""
    return [(axis, mesh.shape[axis]) for axis in axes if not mapped.is_bound(axis)]


def localize(jaxpr: Jaxpr, mesh: AbstractMesh, axes: Axes) -> Jaxpr:
    """Retypes `jaxpr` for the inside of a `shard_map` over `axes` of `mesh`."""
    from jax.extend import core

    renamed: dict[Variable, core.Var] = {}

    def local_mesh(old: AbstractMesh) -> AbstractMesh:
        if old.axis_names != mesh.axis_names:
            return old
        types = dict(zip(old.axis_names, old.axis_types, strict=True))
        return mesh.update_axis_types(types | dict.fromkeys(axes, AxisType.Manual))

    def applies(x: object) -> bool:
        return isinstance(x, NamedSharding | AbstractMesh) or jaxprs.is_jaxpr(x)

    def retype(x: NamedSharding | AbstractMesh | Jaxpr) -> Any:
        if isinstance(x, NamedSharding):
            return x.update(
                mesh=local_mesh(x.mesh.abstract_mesh), spec=without(x.spec, axes)
            )
        if isinstance(x, AbstractMesh):
            return local_mesh(x)
        inner = getattr(x, "jaxpr", x)
        fields = ("constvars", "invars", "outvars")
        atoms = {k: [*map(atom, getattr(inner, k))] for k in fields}
        return jaxprs.edit(x, eqns=[*map(equation, inner.eqns)], **atoms)

    def atom(x: Variable) -> Variable | core.Literal | core.Var:
        if not hasattr(x.aval, "sharding"):
            return x
        aval = x.aval.update(sharding=retype(x.aval.sharding))
        if jaxprs.is_literal(x):
            return core.Literal(x.val, aval)
        return renamed.setdefault(x, cast(type[core.Var], type(x))(aval))

    def equation(eqn: Equation) -> Equation | core.JaxprEqn:
        # A new equation records the settings that it is made under.
        with eqn.ctx.manager, using(local_mesh(jax.sharding.get_abstract_mesh())):
            if jaxprs.is_high_level(eqn) and jaxprs.passes_operands(eqn):
                (inner,) = filter(jaxprs.is_jaxpr, jaxprs.parameters(eqn).values())
                local = jaxprs.program(retype(inner))
                new = jaxprs.with_body(eqn, local, axis_sizes(mesh, axes))
                return new.replace(
                    invars=[*map(atom, eqn.invars)], outvars=[*map(atom, eqn.outvars)]
                )
            return core.new_jaxpr_eqn(
                [*map(atom, eqn.invars)],
                [*map(atom, eqn.outvars)],
                eqn.primitive,
                jaxprs.map_params(eqn, applies, retype),
                eqn.effects,
                eqn.source_info,
            )

    return retype(jaxpr)


@contextlib.contextmanager
def using(mesh: AbstractMesh) -> Iterator[None]:
    """Makes `mesh` the current one, even if it differs from that in size."""
    use = jax.sharding.use_abstract_mesh
    with use(AbstractMesh((), ())), use(mesh):
        yield
