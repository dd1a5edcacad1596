"""The pure accumulator: what is accepted, when it is ready, and what comes out."""

import functools
import logging
import math
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer
from jax.typing import ArrayLike, DTypeLike

from jaccum._base import checks, jit, mapped
from jaccum._base.arrays import (
    at_least_float32,
    on_device,
    promote,
    store_like,
    sum_dtype,
)
from jaccum._base.public import Public
from jaccum._base.types import (
    Axes,
    AxisName,
    PyTree,
    Shaped,
)
from jaccum._base.warn import warn
from jaccum._core import align
from jaccum._core import sums as _sums
from jaccum._core.rules import Largest, ReduceOp
from jaccum._core.sums import LeafSum
from jaccum._rows import buffer, slices

_logger = logging.getLogger("jaccum")


class _Fields(NamedTuple):
    sum: PyTree
    count: Array  # pyright: ignore[reportIncompatibleMethodOverride] - hides tuple.count
    step: Array
    weight: Array


class AccumulatorState(_Fields, metaclass=Public):
    """An open window of gradients. Its structure, shapes and dtypes never change.

    Attributes:
        sum: The weighted sum of the accepted gradients.
        count: How many were accepted, as an int32. It decides readiness.
        step: The global step, as an int32. It decides staleness.
        weight: Their total weight, which divides the mean. It equals `count` when no
            weights are given.
    """

    __slots__ = ()


def init(
    params: object,
    *,
    dtype: object = None,
    step: ArrayLike = 0,
    axis_name: AxisName = None,
    max_rows: object = None,
) -> AccumulatorState:
    """Makes an empty accumulator for the gradients of `params`.

    Args:
        params: A tree of arrays or `ShapeDtypeStruct`s. The sum keeps their sharding.
        dtype: The sum's dtype, or a prefix tree of dtypes and `None`. By default it
            is float32 for narrower leaves, and otherwise the leaf's own. Complex leaves
            stay complex.
        step: The first global step.
        axis_name: Mapped axes over which each replica keeps its own sum. This makes the
            state a valid loop carry under `shard_map`'s checks. They need not be bound.
        max_rows: A prefix tree of ints and `None`. A leaf with a number is summed in a
            buffer of that many distinct rows, and takes sparse gradients only. More
            distinct rows in one window make that leaf NaN for that window.

    Returns:
        The state to pass to `apply` and `take`.

    Examples:
        >>> jaccum.init({"w": jnp.ones(2, jnp.bfloat16)}).sum
        {'w': Array([0., 0.], dtype=float32)}
    """
    return empty(params, dtype, step, mapped.as_axes(axis_name), max_rows)


def empty(
    params: object,
    dtype: object,
    step: ArrayLike,
    axes: Axes,
    max_rows: object,
    frozen: object = None,
    keep_max: object = None,
) -> AccumulatorState:
    """`init`, in which a `frozen` leaf has no sum and a `keep_max` leaf a maximum."""
    step = jnp.array(checks.step("step", step)).astype(jnp.int32)
    leaves, structure = jax.tree.flatten(params)
    names = checks.leaf_names("params", params)
    dtype = checks.float_dtypes("dtype", dtype)
    # `optax.tree_map_params` passes a placeholder with no leaves to match.
    chosen = leaves and checks.broadcast_prefix("dtype", dtype, "params", params)
    limits = leaves and checks.broadcast_prefix("max_rows", max_rows, "params", params)
    skipped = leaves and checks.mask("frozen", frozen, params)
    largest = leaves and checks.mask("keep_max", keep_max, params)
    dtypes = list(map(_leaf_dtype, names, leaves, chosen))
    weight_dtype = jnp.finfo(promote(jnp.float32, *map(at_least_float32, dtypes))).dtype

    def start(i: int) -> LeafSum | None:
        if skipped[i]:
            return None
        if largest[i]:
            return _no_maximum(names[i], leaves[i], dtypes[i], limits[i])
        if limits[i] is None:
            return jnp.zeros_like(leaves[i], dtypes[i])
        shape = slices.shape_of(leaves[i])
        if not shape:
            raise ValueError(
                f"`max_rows` covers {names[i]}, a scalar, which has no rows. Pass a "
                "tree with a number for each table and None for every other leaf."
            )
        size = checks.size("max_rows", limits[i])
        return buffer.empty(shape, size, dtypes[i], weight_dtype)

    sums = structure.unflatten(map(start, range(len(leaves))))
    sums, count, weight = mapped.vary(
        (sums, jnp.zeros((), jnp.int32), jnp.zeros((), weight_dtype)),
        mapped.checked(axes),
    )
    return AccumulatorState(sums, count, step, weight)


def _no_maximum(name: str, leaf: Shaped, dtype: np.dtype, limit: int | None) -> Largest:
    if limit is not None or dtype.kind == "c":
        cause = "is complex" if limit is None else "has a `max_rows` too"
        raise ValueError(
            f"`keep_max` covers {name}, which {cause}. A maximum is kept of dense, "
            "real gradients only: set this leaf's `keep_max` to False."
        )
    # Most 8-bit floats have no infinity.
    dtype = dtype if dtype.itemsize > 1 else np.dtype(np.float32)
    return Largest(jnp.full_like(leaf, -jnp.inf, dtype))


def _leaf_dtype(name: str, leaf: object, dtype: DTypeLike | None) -> np.dtype:
    if isinstance(leaf, jax.ShapeDtypeStruct | Array):
        own = leaf.dtype
    elif checks.is_numeric(leaf):
        own = slices.dtype_of(leaf)
    else:
        raise TypeError(
            f"{name} is {checks.describe(leaf)}, but must be an array or a "
            "`ShapeDtypeStruct`. Replace such leaves with None, as `equinox.filter` "
            "does."
        )
    return sum_dtype(own, dtype)


def _check_type(state: object) -> AccumulatorState:
    if not isinstance(state, AccumulatorState):
        raise TypeError(
            f"`state` is {checks.describe(state)}. Pass the `AccumulatorState` from "
            "`jaccum.init` or `jaccum.apply`; `take` returns it third."
        )
    return state


def check_state(state: object) -> None:
    state = _check_type(state)
    if state.count.ndim:
        raise ValueError(
            f"`state` has a leading replica axis: its count has shape "
            f"{state.count.shape}. Inside `shard_map`, take `x[0]` of every leaf; "
            "outside, call `jaccum.merge_replicas`."
        )


def check_per_row(per_row: bool, buffered: bool) -> None:
    if per_row and not buffered:
        raise ValueError(
            "`per_row=True` divides the rows of buffered leaves, but no leaf is "
            "buffered. Give the tables a `max_rows`, or leave `per_row` out."
        )


def has_buffers(state: AccumulatorState) -> bool:
    return any(map(buffer.is_buffer, jax.tree.leaves(state.sum, buffer.is_buffer)))


class Offer(NamedTuple):
    """The checked arguments of one `apply`.

    Attributes:
        factor: What `grads` is multiplied by, if that is not `weight`.
    """

    grads: PyTree
    local_step: ArrayLike | None = None
    weight: ArrayLike | None = None
    where: ArrayLike | None = None
    factor: ArrayLike | None = None


def offer(
    state: AccumulatorState,
    grads: object,
    local_step: ArrayLike | None,
    weight: ArrayLike | None,
    where: ArrayLike | None = None,
) -> Offer:
    """Runs the checks that need host values, which are gone once `add` is traced."""
    if weight is not None:
        weight = checks.weight(weight, state.weight.dtype)
        if not (checks.on_host(weight) and np.less_equal(weight, 1)):
            warn_of_overflow(state.sum)
    return Offer(
        align.align(state.sum, grads, weightless=checks.is_host_zero(weight)),
        None if local_step is None else checks.step("local_step", local_step),
        weight,
        None if where is None else checks.flag("where", where),
    )


def warn_of_overflow(sums: object) -> None:
    """Warns of a sum whose dtype has too small a range for weighted gradients."""
    for i, total in enumerate(jax.tree.leaves(sums, _sums.is_total)):
        narrow = total.dtype.itemsize < 4 and total.dtype != jnp.bfloat16
        if narrow and not isinstance(total, Largest):
            warn(
                f"{checks.leaf_names('grads', sums, _sums.is_total)[i]} is summed in "
                f"{total.dtype}, where `weight * gradient` overflows at "
                f"{float(jnp.finfo(total.dtype).max):,.0f} even if the mean fits. "
                "Leave `dtype` out or use bfloat16, or divide every weight by a "
                "window's usual total."
            )
            return


def accepts(
    step: ArrayLike, local_step: ArrayLike | None, weight: ArrayLike | None
) -> ArrayLike:
    """Whether a gradient is fresh and its weight valid, on the host or the device."""
    valid = True if weight is None else (weight >= 0) & (weight < math.inf)  # pyright: ignore[reportOperatorIssue] - never complex
    return valid if local_step is None else valid & (local_step >= step)  # pyright: ignore[reportOperatorIssue] - never complex


def admit(state: AccumulatorState, offered: Offer) -> tuple[Array, Array, Array]:
    """Whether a gradient is accepted; its weight and its factor, which are 0 if not."""
    _, local_step, weight, where, factor = offered
    weight = jnp.astype(1 if weight is None else weight, state.weight.dtype)
    local_step = None if local_step is None else jnp.astype(local_step, jnp.int32)
    accepted = jnp.logical_and(
        accepts(state.step, local_step, weight), where is None or where
    )
    weight = jnp.where(accepted, weight, 0)
    if factor is None:
        return accepted, weight, weight
    return accepted, weight, jnp.where(accepted, jnp.astype(factor, weight.dtype), 0)


@jax.named_call
def add(state: AccumulatorState, offered: Offer) -> AccumulatorState:
    old, offered = on_device((state, offered))
    accepted, weight, factor = admit(old, offered)
    new = AccumulatorState(
        _sums.add(old.sum, offered.grads, factor),
        old.count + accepted.astype(jnp.int32),
        old.step,
        old.weight + weight,
    )
    return store_like(new, state)


def ceil_count(count: ArrayLike) -> ArrayLike:
    """Rounds a number of gradients up, unless only rounding put it over an integer."""
    if not jnp.issubdtype(slices.dtype_of(count), jnp.floating):
        return count
    if checks.on_host(count):
        xp, x = np, np.asarray(count, np.float64)
    else:
        xp, x = jnp, jnp.astype(count, at_least_float32(slices.dtype_of(count)))
    with np.errstate(invalid="ignore"):
        nearest = xp.round(x)
        return xp.where((abs(x - nearest) <= 1e-6 * x), nearest, xp.ceil(x))


_add = jax.jit(add)


def apply(
    state: AccumulatorState,
    grads: object,
    local_step: ArrayLike | None = None,
    *,
    weight: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> AccumulatorState:
    """Adds one gradient, unless it is stale.

    The tree is accepted or dropped whole, and a dropped one leaves no trace, even if it
    holds NaN. This is compiled, communicates nothing, and leaves `state` valid.

    Args:
        state: The accumulator.
        grads: A tree like `params`, of arrays, `IndexedSlices`, `BCOO` or `BCSR`.
            `None` and `float0` leaves add nothing.
        local_step: The global step that the gradient was computed at. It is stale if
            that is below `state.step`; pass `local_step + k` to tolerate a lag of `k`.
            By default it is up to date.
        weight: The number of rows or tokens that `grads` is a mean over; 1 by default.
            Weight 0 counts towards readiness and adds nothing. A negative or non-finite
            weight drops the gradient if it is on the device.
        where: A boolean. The gradient is dropped unless it holds.

    Returns:
        The new state.

    Raises:
        ValueError: For a wrong structure or shape, a negative or non-finite host
            weight, or a gradient that `shard_map` has already summed.
        TypeError: For a wrong kind of leaf or argument.

    Examples:
        >>> state = jaccum.init(0.0, step=5)
        >>> state = jaccum.apply(state, 2.0, local_step=5, weight=3)
        >>> state = jaccum.apply(state, 9.0, local_step=4)  # Stale.
        >>> float(state.sum), int(state.count)
        (6.0, 1)
    """
    check_state(state)
    offered = offer(state, grads, local_step, weight, where)
    if mapped.in_shard_map() and not checks.is_host_zero(offered.weight):
        per_replica = mapped.varying((state.count, offered.weight, offered.where))
        align.refuse_presummed(offered.grads, per_replica, state.sum)
    return _add(state, offered)


@jax.jit
def combine(state: AccumulatorState, other: AccumulatorState) -> AccumulatorState:
    """Adds the open window of `other` to that of `state`."""
    both = jax.tree.map(lambda a, b: jnp.stack([a, b]), state, other)
    return _sums.over_leading_axis(both)._replace(step=state.step)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _take(
    state: AccumulatorState,
    num_required: ArrayLike,
    reduction: ReduceOp,
    axes: Axes,
    per_row: bool,
) -> tuple[PyTree, Array, AccumulatorState]:
    stored, state = state, on_device(state)
    count, weight = mapped.psum_scalars(
        [state.count, state.weight], state.weight.dtype, axes
    )
    ready = count >= jnp.astype(ceil_count(num_required), count.dtype)

    def taken() -> PyTree:
        total = _sums.over_replicas(state.sum, axes)
        return _sums.finish(total, weight, reduction, per_row)

    nothing = jax.eval_shape(taken)
    grads = lax.cond(ready, taken, lambda: _sums.nothing_like(nothing))
    sums, count, weight = _sums.clear((state.sum, state.count, state.weight), ready)
    new = AccumulatorState(sums, count, state.step + ready.astype(jnp.int32), weight)
    return grads, ready, store_like(new, stored)


def take(
    state: AccumulatorState,
    num_required: ArrayLike = 1,
    *,
    reduction: ReduceOp | str = "mean",
    axis_name: AxisName = None,
    per_row: bool = False,
) -> tuple[PyTree, Array, AccumulatorState]:
    """Takes all that was accumulated, if there is enough, and starts the next step.

    This is compiled, and leaves `state` valid. Compiled code cannot block, so an
    accumulator that is not ready gives zeros and the same state.

    Args:
        state: The accumulator.
        num_required: How many gradients make it ready, over all replicas together.
        reduction: `"mean"` gives `sum / weight`, or zeros if the weight is 0. `"sum"`
            gives the sum.
        axis_name: Mapped axes to count and reduce over. All replicas get one answer.
        per_row: Divide each buffered row by the weight of the gradients that touched
            it, as TensorFlow does. The result is then not a big batch's.

    Returns:
        `(grads, ready, state)`. `grads` has the sum's dtypes, and buffered leaves are
            sorted, unique and padded `IndexedSlices`. If `ready`, `state` is empty and
            one step further.

    Examples:
        >>> state = jaccum.apply(jaccum.init(0.0), 1.0, weight=1)
        >>> state = jaccum.apply(state, 3.0, weight=3)
        >>> grads, ready, state = jaccum.take(state, 2)
        >>> float(grads), bool(ready), int(state.step)
        (2.5, True, 1)
    """
    check_state(state)
    check_per_row(per_row, has_buffers(state))
    num_required = checks.count("num_required", num_required)
    axes = mapped.bound_axes(axis_name)
    _refuse_shared_sum(state.sum, mapped.checked(axes))
    with jit.allow_own_scalars(jit.types_in(state)):
        return _take(state, num_required, ReduceOp(reduction), axes, per_row)


def _refuse_shared_sum(sums: object, axes: frozenset[Hashable]) -> None:
    for path, total in jax.tree.leaves_with_path(sums, _sums.is_total):
        if missing := sorted(axes - mapped.varying(total), key=str):
            raise ValueError(
                f"{checks.leaf_name('state.sum', path)} does not vary over "
                f"{missing[0]!r}, so reducing it would count it once per replica. If "
                "the gradients are already summed, leave `axis_name` out. Otherwise "
                "pass it to `init` too, and differentiate with respect to "
                f'`jax.lax.pcast(params, {missing[0]!r}, to="varying")`.'
            )


def num_accumulated(state: AccumulatorState, *, axis_name: AxisName = None) -> Array:
    """Counts the gradients accepted since the window opened.

    Dropped gradients are left out. A gradient of weight 0 is counted.

    Args:
        state: The accumulator to inspect.
        axis_name: Mapped axes to count over. By default, this replica alone.

    Returns:
        An int32 scalar.

    Examples:
        >>> state = jaccum.apply(jaccum.init(jnp.zeros(2)), jnp.ones(2))
        >>> int(jaccum.num_accumulated(state))
        1
    """
    _check_type(state)
    return mapped.psum(state.count, mapped.bound_axes(axis_name))


def set_global_step(state: AccumulatorState, step: ArrayLike) -> AccumulatorState:
    """Sets the step that staleness is judged by, and keeps the sum and the count.

    Lowering the step takes effect. When both steps are concrete, it also logs a warning
    on the `jaccum` logger.

    Args:
        state: The accumulator.
        step: The new global step.

    Returns:
        The new state.

    Examples:
        >>> state = jaccum.set_global_step(jaccum.init(0.0), 3)
        >>> int(jaccum.apply(state, 1.0, local_step=2).count)
        0
    """
    _check_type(state)
    new = jnp.astype(checks.step("step", step), jnp.int32)
    if not any(isinstance(x, Tracer) for x in (step, state.step)):
        with jax.ensure_compile_time_eval():
            old, wanted = int(jnp.max(state.step)), int(jnp.asarray(step))
        if wanted < old:
            _logger.warning(
                "Lowering the global step from %d to %d: stale gradients may now be "
                "accepted.",
                old,
                wanted,
            )
    return state._replace(step=jnp.zeros_like(state.step) + new)
