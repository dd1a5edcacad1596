"""Running the loop once per replica when `axis_name` names an axis of the mesh.

Left to itself, the compiler reduces the gradient after every microbatch. A `shard_map`
over the data axes alone keeps each replica's sum local until the end, and leaves the
other axes to the compiler.
"""

import functools
import math
import re
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaccum._base import arrays, mapped
from jaccum._base.types import ArrayTree, Axes, Fun, PyTree, Shaped
from jaccum._core import rules
from jaccum._microbatch import batch, keys, views
from jaccum._microbatch.call import Call, Inputs
from jaccum._microbatch.model import Model
from jaccum._microbatch.outputs import Running, Tally
from jaccum._programs import localize


class Replica(NamedTuple):
    """What the loop starts from.

    Attributes:
        inputs: This replica's.
        axes: The bound axes that it has to reduce over.
        own: Its part of the arrays that were given for each replica.
    """

    model: Model
    inputs: Inputs
    axes: Axes
    own: ArrayTree


def unbound_axes(call: Call) -> tuple[jax.sharding.AbstractMesh, Axes]:
    """The mesh, and those axes in `axis_name` that the caller has not mapped over."""
    settings = call.settings
    mesh = batch.current_mesh((call.inputs, settings.grad_sharding))
    unbound = tuple(axis for axis in settings.axes if not mapped.is_bound(axis))
    for axis in unbound:
        if axis not in mesh.axis_names:
            raise ValueError(
                f"axis_name={axis!r} is neither a mapped axis nor an axis of the "
                f"current mesh, whose axes are {mesh.axis_names}. Call this inside "
                "`pmap`, `shard_map` or `jax.set_mesh`, or leave `axis_name` out."
            )
    return mesh, unbound


def mapped_axes(call: Call) -> Axes:
    """The axes that `run` maps over: none, for a batch that they cannot shard."""
    mesh, axes = unbound_axes(call)
    return () if call.num_rows % math.prod(mesh.shape[a] for a in axes) else axes


def run(
    call: Call,
    body: Callable[[Replica], tuple[ArrayTree, ArrayTree]],
    own: ArrayTree = None,
    *,
    varied: Collection[int],
    uncast: Collection[int] = (),
) -> tuple[Model, ArrayTree, ArrayTree]:
    """Runs `common, own = body(replica)` on each replica.

    Args:
        call: The arguments.
        body: Returns what all replicas agree on, and what each has of its own. Over
            `mapped_axes`, the latter are joined along axis 0.
        own: Arrays that are split along axis 0 over `mapped_axes`.
        varied: The shared inputs that will be differentiated.
        uncast: As for `Model`.
    """
    (mesh, unbound), over = unbound_axes(call), mapped_axes(call)
    axes = tuple(a for a in call.settings.axes if a in over or a not in unbound)
    bound = tuple(a for a in axes if a not in over)
    # Parameters that did not vary would have every microbatch's gradient reduced.
    inputs, checked = call.inputs, mapped.checked(bound)
    call.inputs = inputs._replace(
        shared=[
            mapped.vary(x, checked) if i in varied else x
            for i, x in enumerate(inputs.shared)
        ],
        keys=mapped.vary(inputs.keys, checked),
        state=mapped.vary(inputs.state, checked),
    )
    split = batch.plan(call, mesh, over)

    def attempt(view: views.View) -> tuple[Model, ArrayTree, ArrayTree]:
        trace = functools.partial(Model, call, split, view, uncast)
        is_nested = over and mapped.checked(mesh.manual_axes)
        model = _without_checks(over, trace) if is_nested else trace()

        def replica(inputs: Inputs, own: ArrayTree) -> tuple[ArrayTree, ArrayTree]:
            if axes:
                index = lax.axis_index(axes)
                inputs = inputs._replace(
                    keys=[keys.fold_in(x, index) for x in inputs.keys]
                )
            inputs = inputs._replace(state=model.cast_state(inputs.state))
            return body(Replica(model, inputs, axes, own))

        if not over:
            return model, *replica(model.inputs, own)
        with jax.sharding.use_abstract_mesh(mesh):
            return model, *_map_over(over, replica, model, own)

    try:
        return views.first_that_works(mesh, over, attempt)
    except Exception as error:
        if cause := _blame_split(error, call, split):
            raise ValueError(f"{cause} JAX says: {error}") from error
        raise


def _blame_split(error: Exception, call: Call, split: batch.Split) -> str | None:
    """Explains a model that fails because its rows could not stay on their devices."""
    (mesh, unbound), over = unbound_axes(call), mapped_axes(call)
    if unbound != over and "unbound axis name" in str(error):
        count = math.prod(mesh.shape[axis] for axis in unbound)
        return (
            f"`fun` communicates over {unbound}, but {count} replicas cannot share "
            f"{call.num_rows} rows equally, so it runs without them. Pad the batch to "
            f"a multiple of {count} rows, and mask the padding."
        )
    shards = batch.known_shards(call, mesh, over)
    if split.shards < shards and re.search("evenly divide|ShardingType", repr(error)):
        return (
            f"`fun` needs its rows sharded {shards} ways, but microbatch_size is "
            f"{call.settings.microbatch_size}. Make that at least {shards}, or pass "
            "`axis_name`, which makes it the size on each replica."
        )
    return None


def _without_checks(axes: Axes, trace: Callable[[], Model]) -> Model:
    """Traces a model as `_map_over` runs it, whatever the caller's map checks."""
    models = []
    jax.eval_shape(
        jax.shard_map(
            lambda: models.append(trace()),
            in_specs=(),
            out_specs=None,
            axis_names=set(axes),
            check_vma=False,
        )
    )
    return models[0]


def _map_over(axes: Axes, fun: Fun, model: Model, own: ArrayTree) -> ArrayTree:
    mesh = jax.sharding.get_abstract_mesh()
    operands = model.inputs, own
    split_along = (
        jax.tree.map(lambda _: -1, model.inputs)._replace(rows=model.call.row_axes),
        jax.tree.map(lambda _: 0, own),
    )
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
        out_specs=(PartitionSpec(), PartitionSpec(axes)),
        axis_names=set(axes),
        check_vma=False,
    )
    if not remaining or jax.__version_info__ >= (0, 11, 2):
        return shard_map(fun)(*operands)
    # An older JAX gathers whatever crosses a `shard_map` while sharded over an Explicit
    # axis that it does not map. So those axes are Auto just for the crossing.
    fun = jax.jit(functools.partial(_without_scalar_residuals, fun))
    types = jax.eval_shape(shard_map(fun), *operands)
    local = jax.tree.map(functools.partial(_spec, axes, ()), operands)
    inside = jax.sharding.explicit_axes(fun, axes=remaining, in_sharding=local)
    outside = jax.tree.map(functools.partial(_spec, (), ()), types)
    return jax.sharding.auto_axes(
        shard_map(inside), axes=remaining, out_sharding=outside
    )(*operands)


def _without_scalar_residuals(fun: Fun, *args: ArrayTree) -> ArrayTree:
    """A `shard_map`'s derivative cannot save a scalar of another mesh's type."""

    def run(lifted: ArrayTree) -> ArrayTree:
        return fun(*jax.tree.map(lambda x, y: x if y.ndim else x[0], lifted, args))

    lifted = jax.tree.map(lambda x: x if x.ndim else x[None], args)
    return jax.checkpoint(run, prevent_cse=False)(lifted)


def _spec(without: Axes, over: Axes, x: Shaped, axis: int = -1) -> PartitionSpec:
    """`x`'s Explicit sharding `without` some axes, and with `over` first on `axis`."""
    spec = localize.without(jax.typeof(x).sharding.spec, without)
    names = list(arrays.partitions(spec))
    if over and axis >= 0:
        names[axis] = over + mapped.as_axes(names[axis])
    return spec.update(partitions=names)


def finish(
    tallies: Sequence[Tally], totals: Sequence[Running], axes: Axes
) -> tuple[dict[int, PyTree], dict[int, PyTree]]:
    """The outputs by position: those that all replicas agree on, and this one's own."""
    parts: tuple[dict[int, PyTree], dict[int, PyTree]] = {}, {}
    for i, (tally, total) in enumerate(zip(tallies, totals, strict=True)):
        parts[tally.is_per_replica][i] = tally.finish(total, axes)
    return parts


def result(model: Model, values: dict[int, PyTree]) -> tuple[PyTree, PyTree]:
    """The loss and `aux`, from all that `finish` gave."""
    ordered = [values[i] for i in range(len(values))]
    return model.result_types(model.split.size).with_values(ordered)


def on_first_replica(call: Call, tree: ArrayTree) -> ArrayTree:
    """Adds a replica axis, along which all but the first have zeros."""
    mesh, axes = unbound_axes(call)
    count = math.prod(mesh.shape[axis] for axis in axes)
    explicit = tuple(axis for axis in axes if axis in mesh.explicit_axes)

    def spread(x: Array) -> Array:
        x = rules.fill(lax.broadcast(x, (count,)), jnp.arange(count) > 0, 0)
        if not explicit:
            return x
        return jax.sharding.reshard(
            x, jax.NamedSharding(mesh, _spec(axes, explicit, x, 0))
        )

    return jax.tree.map(spread, tree)
