"""Running the loop once per replica when `axis_name` names an axis of the mesh.

Left to itself, the compiler reduces the gradient after every microbatch. A `shard_map`
over the data axes alone keeps each replica's sum local until the end, and leaves the
other axes to the compiler.
"""

import functools
from collections.abc import Callable
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaccum._base import arrays, keys, mapped, versions
from jaccum._base.types import Axes, Shaped
from jaccum._call.call import Inputs
from jaccum._call.replicas import Replicas
from jaccum._core import rules
from jaccum._jaxpr import localize
from jaccum._loop.model import Replica
from jaccum._loop.plan import Plan
from jaccum._loop.prepare import Prepared

_T = TypeVar("_T")
_Given = TypeVar("_Given")
_Common = TypeVar("_Common")
_Rows = TypeVar("_Rows")
_Own = TypeVar("_Own")


def run(
    replicas: Replicas,
    prepared: Prepared,
    body: Callable[[Replica, _Given], tuple[_Common, _Rows, _Own]],
    given: _Given,
) -> tuple[_Common, _Rows, _Own]:
    """Runs `body` on each replica.

    It returns what all replicas agree on, its own rows of some results, and other
    arrays of its own. Over the axes that jaccum maps, the rows are concatenated, and
    the others are stacked along a leading axis, as `given` is.
    """
    model, axes = prepared.model, replicas.axes

    def on_replica(
        inputs: Inputs, plan: Plan, given: _Given
    ) -> tuple[_Common, _Rows, _Own]:
        if axes:
            own = [keys.fold_in(x, lax.axis_index(axes)) for x in inputs.keys]
            inputs = inputs._replace(keys=own)
        inputs = inputs._replace(state=model.cast_state(inputs.state))
        return body(Replica(model, plan.on_replica(axes), inputs, axes), given)

    def on_shard(
        inputs: Inputs, plan: Plan, given: _Given
    ) -> tuple[_Common, _Rows, _Own]:
        common, rows, own = on_replica(
            inputs, plan, jax.tree.map(lambda x: x[0], given)
        )
        return common, rows, jax.tree.map(lambda x: x[None], own)

    operands = prepared.inputs, prepared.plan, given
    if not replicas.mapped:
        return on_replica(*operands)
    whole = jax.tree.map(lambda _: -1, prepared.inputs)
    along = (
        whole._replace(rows=list(prepared.plan.row_axes)),
        *jax.tree.map(lambda _: 0, operands[1:]),
    )
    with jax.sharding.use_abstract_mesh(replicas.mesh):
        return _map_over(replicas.mapped, on_shard, operands, along)


def _map_over(
    axes: Axes,
    fun: Callable[..., _T],
    operands: tuple[object, ...],
    split_along: tuple[object, ...],
) -> _T:
    """`split_along` has an axis for each array in `operands`, or -1 for none."""
    mesh = jax.sharding.get_abstract_mesh()
    explicit = tuple(axis for axis in axes if axis in mesh.explicit_axes)
    remaining = tuple(axis for axis in mesh.explicit_axes if axis not in axes)
    if mesh.explicit_axes:  # `shard_map` does not reshard over these by itself.
        specs = jax.tree.map(
            functools.partial(_spec, axes, explicit), operands, split_along
        )
        operands = jax.sharding.reshard(operands, specs)
    # With the checks on, a model that starts a `scan` from zeros would fail to trace.
    shard_map = functools.partial(
        jax.shard_map,
        in_specs=jax.tree.map(
            lambda at: (
                PartitionSpec(*[None] * at, axes) if at >= 0 else PartitionSpec()
            ),
            split_along,
        ),
        out_specs=(PartitionSpec(), PartitionSpec(axes), PartitionSpec(axes)),
        axis_names=set(axes),
        check_vma=False,
    )
    if not remaining or versions.SHARD_MAP_KEEPS_EXPLICIT_AXES:
        return shard_map(fun)(*operands)
    # An older JAX gathers whatever crosses a `shard_map` while sharded over an Explicit
    # axis that it does not map. So those axes are Auto just for the crossing.
    fun = jax.jit(functools.partial(_without_scalar_residuals, fun))
    types = jax.eval_shape(shard_map(fun), *operands)
    local = jax.tree.map(functools.partial(_spec, axes, ()), operands)
    inside = jax.sharding.explicit_axes(fun, axes=remaining, in_sharding=local)
    outside = jax.tree.map(functools.partial(_spec, (), ()), types)
    crossing = jax.sharding.auto_axes(
        shard_map(inside), axes=remaining, out_sharding=outside
    )
    return cast(Callable[..., _T], crossing)(*operands)


def _without_scalar_residuals(fun: Callable[..., _T], *args: object) -> _T:
    """A `shard_map`'s derivative cannot save a scalar of another mesh's type."""

    def on_scalars(lifted: tuple[object, ...]) -> _T:
        return fun(*jax.tree.map(lambda x, y: x if y.ndim else x[0], lifted, args))

    lifted = jax.tree.map(lambda x: x if x.ndim else x[None], args)
    return jax.checkpoint(on_scalars, prevent_cse=False)(lifted)


def _spec(without: Axes, over: Axes, x: Shaped, axis: int = -1) -> PartitionSpec:
    """`x`'s Explicit sharding `without` some axes, and with `over` first on `axis`."""
    spec = localize.without(jax.typeof(x).sharding.spec, without)
    names = list(arrays.partitions(spec))
    if over and axis >= 0:
        names[axis] = over + mapped.as_axes(names[axis])
    return spec.update(partitions=names)


def on_first_replica(replicas: Replicas, tree: _T) -> _T:
    """Adds a replica axis, along which all but the first have zeros."""
    mesh, axes = replicas.mesh, replicas.unbound
    count = replicas.count(axes)
    explicit = tuple(axis for axis in axes if axis in mesh.explicit_axes)

    def spread(x: Array) -> Array:
        x = rules.fill(lax.broadcast(x, (count,)), jnp.arange(count) > 0, 0)
        if not explicit:
            return x
        return jax.sharding.reshard(
            x, jax.NamedSharding(mesh, _spec(axes, explicit, x, 0))
        )

    return jax.tree.map(spread, tree)
