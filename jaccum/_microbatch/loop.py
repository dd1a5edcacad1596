"""The loop over one replica's microbatches, and the one reduction after it."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaccum._base import checks, jit, mapped
from jaccum._base.arrays import at_least_float32, cast_like, vary_like
from jaccum._core import accumulator, align, row_rules
from jaccum._core import sums as _sums
from jaccum._core.rules import ReduceOp
from jaccum._microbatch import gradient, outputs, split
from jaccum._microbatch.options import Options
from jaccum._rows import merging
from jaccum._rows.slices import IndexedSlices


class Totals(NamedTuple):
    """The results that are the same on every replica."""

    grads: Any
    outputs: Any
    state: Any


def run(options: Options, args: list[Any], kwargs: Any) -> tuple[Totals, list[Array]]:
    """Returns the totals, and this replica's rows of each concatenated `aux` leaf."""
    axes = options.axes
    checked = mapped.checked(axes)
    # Parameters that did not vary would have every microbatch's gradient reduced.
    params = gradient.Params(
        jit.reveal(mapped.vary(jit.hide(args[0]), checked)), options.sparse
    )
    batch = {i: args[i] for i in options.batch_argnums}
    plan = split.plan(batch, options.microbatch_size, split.current_mesh(args))

    # Jitted, so that asking for its types does not trace the model again.
    @functools.partial(jax.jit, static_argnums=0)
    def microbatch(size: int, index: Array, state: Any) -> gradient.Result:
        given = dict(enumerate(args)) | plan.take(batch, index, size)
        for i in options.key_argnums:
            given[i] = _fold_keys(i, args[i], axes, index if plan.count > 1 else None)
        if options.state_argnum is not None:
            given[options.state_argnum] = jit.reveal(state)
        call = list(given.values())
        return gradient.differentiate(options, params, call, kwargs, size * plan.shards)

    def step(size: int, position: tuple[Array, Totals], _: None = None) -> Any:
        index, carry = position
        result = microbatch(size, index, carry.state)
        loss = result.outputs[0]
        weight = loss.weight if loss.rule == "mean" else jnp.ones((), loss.weight.dtype)
        if loss.is_loss and loss.rule == "mean":
            grads = params.gradient(result.dense | result.tables)
            align.refuse_presummed(grads, mapped.varying(weight))
        # A table's rows are stacked and merged once. Merging them into a carried buffer
        # would cost the square of the number of microbatches.
        tables = {
            name: row_rules.weigh(grad, weight) for name, grad in result.tables.items()
        }
        sums = _sums.add(carry.grads, result.dense, weight)
        running = outputs.add(carry.outputs, result.outputs)
        if not axes:
            # The last addition also divides. The carry then is the result, and shares
            # its buffers; dividing after the loop leaves part of it in temporaries.
            divisor = jnp.where(index == plan.count - 1, running[0].weight, 1)
            sums = _sums.finish(sums, divisor, ReduceOp(loss.rule))
        totals = Totals(sums, running, vary_like(result.state, carry.state))
        return (index + 1, totals), (tables, outputs.rows_to_concat(result.outputs))

    state = None if options.state_argnum is None else args[options.state_argnum]
    state = mapped.vary(jit.hide(state), checked)
    index = jnp.zeros((), jnp.int32)
    types = microbatch.eval_shape(plan.size, index, state)
    carry = Totals(
        vary_like(accumulator.init(params.dense, dtype=options.dtype).sum, types.dense),
        outputs.empty(types.outputs),
        cast_like(state, types.state),
    )
    position, stack = lax.scan(
        functools.partial(step, plan.size), (index, carry), length=plan.num_full
    )
    stacks = [stack]
    if plan.rest:
        position, last = step(plan.rest, position)
        stacks.append(jax.tree.map(lambda x: x[None], last))

    tables, concat = zip(*stacks, strict=True)
    totals = _reduce(params, position[1], tables, axes)
    return totals, [plan.join(list(leaf)) for leaf in zip(*concat, strict=True)]


@jax.named_scope("jaccum.reduce")
def _reduce(params: gradient.Params, carry: Totals, stacks: Any, axes: Any) -> Totals:
    totals = outputs.over_replicas(carry.outputs, axes)
    weight, reduction = totals[0].weight, ReduceOp(totals[0].rule)
    dense = (
        accumulator.finish(carry.grads, weight, reduction, axes)
        if axes
        else carry.grads
    )
    grads = {name: x.astype(params.dense[name].dtype) for name, x in dense.items()}
    for name, table in params.tables.items():
        joined = merging.join([stack[name] for stack in stacks], table.shape)
        merged = merging.merge(mapped.concatenate(joined, axes))
        values = _sums.finish(merged.values, weight, reduction).astype(table.dtype)
        grads[name] = IndexedSlices(values, merged.indices, table.shape)
    state = (
        jax.tree.map(lambda x: _shared(x, axes), carry.state) if axes else carry.state
    )
    return Totals(params.gradient(grads), totals, state)


def _shared(x: Array, axes: Any) -> Array:
    """One value for all replicas: the mean of a float, and otherwise replica 0's."""
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return mapped.first(x, axes)
    wide = x.astype(at_least_float32(x.dtype))
    return (mapped.psum(wide, axes) / lax.axis_size(axes)).astype(x.dtype)


def _fold_keys(argnum: int, keys: Any, axes: Any, index: Array | None) -> Any:
    """Makes keys differ by replica and microbatch. An unsplit batch keeps its own."""
    numbers = [lax.axis_index(axes)] if axes else []
    numbers += [] if index is None else [index]

    def fold(path: Any, key: Any) -> Array:
        dtype = getattr(key, "dtype", None)
        if dtype == jnp.uint32 and key.ndim:
            return jax.random.key_data(fold(path, jax.random.wrap_key_data(key)))
        if dtype is None or not jnp.issubdtype(dtype, jax.dtypes.prng_key):
            raise TypeError(
                f"{checks.leaf_name(f'args[{argnum}]', path)} is "
                f"{checks.describe(key)}, but `key_argnums` needs random keys. Pass "
                "`jax.random.key(seed)`."
            )
        for number in numbers:
            flat = jax.vmap(jax.random.fold_in, (0, None))(key.reshape(-1), number)
            key = flat.reshape(key.shape)
        return key

    return jax.tree.map_with_path(fold, keys)
