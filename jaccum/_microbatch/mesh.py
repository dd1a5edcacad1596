"""Running the loop once per replica when `axis_name` names an axis of the mesh.

Left to itself, the compiler reduces the gradient after every microbatch. A `shard_map`
over the data axes alone keeps each replica's sum local until the end, and leaves the
other axes to the compiler.
"""

import dataclasses
import math
from typing import Any

import jax
from jax.sharding import PartitionSpec

from jaccum import _checks, _jit, _replicas
from jaccum._arrays import explicit_sharding
from jaccum._microbatch import loop, outputs, split
from jaccum._microbatch.options import Options
from jaccum._replicas import Axes


def run(options: Options, args: list[Any], kwargs: Any) -> tuple[Any, Any]:
    """Returns `(value, grads)` for one call."""
    unbound = tuple(axis for axis in options.axes if not _replicas.is_bound(axis))
    if unbound:
        totals, rows = _run_on_mesh(options, unbound, args, kwargs)
    else:
        totals, rows = loop.run(options, args, kwargs)
    loss, aux = outputs.finish(totals.outputs, rows)
    value = [loss]
    value += [] if options.state_argnum is None else [_jit.reveal(totals.state)]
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
        args, kwargs = _jit.reveal(others)
        return loop.run(options, [batch.get(i, x) for i, x in enumerate(args)], kwargs)

    others = _jit.hide(
        ([None if i in batch else x for i, x in enumerate(args)], kwargs)
    )
    # With the checks on, a model that starts a `scan` from zeros would fail to trace.
    return jax.shard_map(
        replica,
        mesh=mesh,
        in_specs=(PartitionSpec(axes), PartitionSpec()),
        out_specs=(PartitionSpec(), PartitionSpec(axes)),
        axis_names=set(axes),
        check_vma=False,
    )(_place(batch, axes, split_rows=True), _place(others, axes, split_rows=False))


def _spec_axes(x: Any) -> list[Axes]:
    """The Explicit mesh axes that shard each of `x`'s axes."""
    sharding = explicit_sharding(x) if _checks.is_array(x) else None
    return [] if sharding is None else list(map(_replicas.as_axes, sharding.spec))


def _refuse_sharded(params: Any, axes: Axes) -> None:
    for path, leaf in jax.tree.leaves_with_path(params):
        if used := [a for names in _spec_axes(leaf) for a in names if a in axes]:
            raise ValueError(
                f"{_checks.leaf_name('params', path)} is sharded over {used[0]!r}, but "
                "`axis_name` needs the parameters replicated over it. For FSDP, leave "
                "`axis_name` out: the sum then keeps the parameters' sharding."
            )


def _place(tree: Any, axes: Axes, *, split_rows: bool) -> Any:
    """Reshards over Explicit `axes`, where `shard_map` will not do it by itself."""

    def place(x: Any) -> Any:
        sharding = explicit_sharding(x)
        if sharding is None:
            return x
        spec = [tuple(a for a in names if a not in axes) for names in _spec_axes(x)]
        if split_rows:
            explicit = sharding.mesh.explicit_axes
            spec[0] = (*(a for a in axes if a in explicit), *spec[0])
        spec = PartitionSpec(*(names or None for names in spec))
        return jax.sharding.reshard(x, sharding.update(spec=spec))

    return jax.tree.map(place, tree)
