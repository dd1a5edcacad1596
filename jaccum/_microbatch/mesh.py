"""Running the loop once per replica when `axis_name` names an axis of the mesh.

Left to itself, the compiler reduces the gradient after every microbatch. A `shard_map`
over the data axes alone keeps each replica's sum local until the end, and leaves the
other axes to the compiler.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
from jax.sharding import PartitionSpec

from jaccum._base import checks, jit, mapped
from jaccum._base.arrays import sharded_over
from jaccum._base.mapped import Axes
from jaccum._microbatch import loop, outputs, split
from jaccum._microbatch.options import Options


def run(options: Options, args: list[Any], kwargs: Any) -> tuple[Any, Any]:
    """Returns `(value, grads)` for one call."""
    unbound = tuple(axis for axis in options.axes if not mapped.is_bound(axis))
    if unbound:
        totals, rows = _run_on_mesh(options, unbound, args, kwargs)
    else:
        totals, rows = loop.run(options, args, kwargs)
    loss, aux = outputs.finish(totals.outputs, rows)
    value = [loss]
    value += [] if options.state_argnum is None else [jit.reveal(totals.state)]
    value += [aux] if options.has_aux else []
    return (tuple(value) if len(value) > 1 else loss), totals.grads


def _run_on_mesh(options: Options, axes: Axes, args: list[Any], kwargs: Any) -> Any:
    mesh = split.current_mesh((args, kwargs))
    for axis in axes:
        if axis not in mesh.axis_names:
            raise ValueError(
                f"axis_name={axis!r} is neither a mapped axis nor an axis of the "
                f"current mesh, whose axes are {mesh.axis_names}. Call this inside "
                "`pmap`, `shard_map` or `jax.set_mesh`, or leave `axis_name` out."
            )
    _refuse_sharded(args[0], axes)
    batch = {i: args[i] for i in options.batch_argnums}
    if split.count_rows(batch) % math.prod(mesh.shape[axis] for axis in axes):
        # Such a batch cannot be sharded over the axes, so there is nothing to reduce.
        bound = tuple(axis for axis in options.axes if axis not in axes)
        return loop.run(dataclasses.replace(options, axes=bound), args, kwargs)

    def replica(batch: Any, others: Any) -> Any:
        args, kwargs = jit.reveal(others)
        return loop.run(options, [batch.get(i, x) for i, x in enumerate(args)], kwargs)

    others = jit.hide(([None if i in batch else x for i, x in enumerate(args)], kwargs))
    with jax.sharding.use_abstract_mesh(mesh):
        return _map_over(axes, replica, batch, others)


def _map_over(axes: Axes, fun: Any, batch: Any, others: Any) -> Any:
    """Runs `totals, rows = fun(batch, others)` on each replica's part of the batch."""
    mesh = jax.sharding.get_abstract_mesh()
    explicit = tuple(axis for axis in axes if axis in mesh.explicit_axes)
    remaining = tuple(axis for axis in mesh.explicit_axes if axis not in axes)
    operands = batch, others
    if mesh.explicit_axes:  # `shard_map` does not reshard over these by itself.
        operands = jax.sharding.reshard(
            operands, (_specs(batch, axes, rows=explicit), _specs(others, axes))
        )
    # With the checks on, a model that starts a `scan` from zeros would fail to trace.
    shard_map = functools.partial(
        jax.shard_map,
        in_specs=(PartitionSpec(axes), PartitionSpec()),
        out_specs=(PartitionSpec(), PartitionSpec(axes)),
        axis_names=set(axes),
        check_vma=False,
    )
    if not remaining:
        return shard_map(fun)(*operands)
    # JAX 0.10.2 gathers whatever crosses a `shard_map` while sharded over an Explicit
    # axis that it does not map. So those axes are Auto just for the crossing.
    fun = jax.jit(fun)
    types = jax.eval_shape(shard_map(fun), *operands)
    inside = jax.sharding.explicit_axes(
        fun, axes=remaining, in_sharding=_specs(operands, axes)
    )
    return jax.sharding.auto_axes(
        shard_map(inside), axes=remaining, out_sharding=_specs(types, ())
    )(*operands)


def _specs(tree: Any, without: Axes, rows: Axes = ()) -> Any:
    """Each leaf's Explicit sharding `without` some axes, and with `rows` on axis 0."""

    def spec(x: Any) -> PartitionSpec:
        kept = [
            tuple(a for a in names if a not in without) for names in sharded_over(x)
        ]
        if rows:
            kept[0] = rows + kept[0]
        return PartitionSpec(*(names or None for names in kept))

    return jax.tree.map(spec, tree)


def _refuse_sharded(params: Any, axes: Axes) -> None:
    for path, leaf in jax.tree.leaves_with_path(jit.hide(params)):
        if used := [a for names in sharded_over(leaf) for a in names if a in axes]:
            raise ValueError(
                f"{checks.leaf_name('params', path)} is sharded over {used[0]!r}, but "
                "`axis_name` needs the parameters replicated over it. For FSDP, leave "
                "`axis_name` out: the sum then keeps the parameters' sharding."
            )
