"""`accumulate`: many calls, one update."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaccum._base import checks, jit, mapped
from jaccum._base.arrays import cast_like, vary_like
from jaccum._base.mapped import Axes, AxisName
from jaccum._core import accumulator, align
from jaccum._core import sums as _sums
from jaccum._core.accumulator import AccumulatorState, Offer
from jaccum._core.loss import is_loss
from jaccum._core.rules import ReduceOp
from jaccum._optimizer.gate import gate
from jaccum._optimizer.lazy import holds_lazy
from jaccum._optimizer.state import WindowState, is_window, new_window
from jaccum._rows import merging, slices
from jaccum._rows.buffer import is_buffer


def accumulate(
    inner: optax.GradientTransformation,
    every: ArrayLike | Callable[[Array], ArrayLike],
    *,
    reduction: ReduceOp | str = "mean",
    dtype: DTypeLike | None = None,
    axis_name: AxisName = None,
    should_skip: Callable[[Any, Array, Any], tuple[ArrayLike, Any]] | None = None,
    max_rows: Any = None,
    per_row: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Runs an optimizer once per window of gradients, as if on one big batch.

    Calls that do not close a window return exact zeros and leave the inner state as it
    is. A window of total weight 0 is cleared without running `inner`. Put `accumulate`
    outermost: whatever is chained after it runs on every call.

    `update(grads, state, params=None, **keywords)` takes these keywords:

    - `weight`: the number of rows or tokens that `grads` is a mean over.
    - `value`: this microbatch's loss. It is reduced like the gradients, passed to
      `inner`, and left in `state.value`.
    - `local_step`: the global step that `grads` was computed at. A stale gradient is
      dropped.
    - `flush`: close the window after this gradient. To close it without a new one, pass
      zeros and `weight=0`.
    - Any others go to `inner`, from the closing call. Arrays and floats are traced, and
      other values are compiled in.

    Args:
        inner: The optimizer. It gets the window's gradient in the dtype that came in.
        every: How many accepted gradients close a window, per replica: a number, or a
            schedule of the global step.
        reduction: Whether `inner` gets the weighted mean or the weighted sum.
        dtype: The sum's dtype. By default at least float32.
        axis_name: Mapped axes whose replicas share a window. Gradients cross devices in
            the closing call only.
        should_skip: Drops a gradient, as `optax.skip_not_finite` does. For a sparse
            leaf it sees the values, with duplicates merged.
        max_rows: Which leaves to sum in row buffers, as in `init`. Unless `inner` uses
            `lazy`, it gets them densified.
        per_row: Average buffered rows one by one, as in `take`.

    Returns:
        An optax transformation whose state is a `WindowState`.

    Examples:
        >>> tx = jaccum.accumulate(optax.sgd(1.0), every=2)
        >>> state = tx.init(jnp.zeros(()))
        >>> for grad, tokens in [(1.0, 1), (3.0, 3)]:
        ...     update, state = tx.update(jnp.array(grad), state, weight=tokens)
        ...     print(update, state.updated)
        0.0 False
        -2.5 True
    """
    inner = checks.transformation(inner)
    dtype = checks.float_dtypes("dtype", dtype)
    accumulator.check_per_row(per_row, bool(jax.tree.leaves(max_rows)))
    window = _Window(
        inner,
        every if callable(every) else checks.count("every", every),
        ReduceOp(reduction),
        mapped.as_axes(axis_name),
        should_skip,
        per_row,
    )
    # Without this, every call made outside `jit` would compile the conditional again.
    step = jit.Jitted(window.step, jit.is_array_or_float)

    def init(params: Any) -> WindowState:
        empty = accumulator.init(
            params, dtype=dtype, axis_name=axis_name, max_rows=max_rows
        )
        return new_window(empty, inner.init(params))

    def update(
        updates: Any,
        state: Any,
        params: Any = None,
        *,
        weight: ArrayLike | None = None,
        value: Any = None,
        local_step: ArrayLike | None = None,
        flush: ArrayLike = False,
        **extra_args: Any,
    ) -> tuple[Any, WindowState]:
        offered = window.offer(updates, state, local_step, weight)
        if value is not None:
            value = value.value if is_loss(value) else value
            checks.scalar("value", value, "the loss", jnp.floating, jnp.integer)
            value = jnp.asarray(value) if checks.on_host(value) else value
        flush = checks.flag("flush", flush)
        return step(state, offered, params, value, flush, extra_args)

    return optax.GradientTransformationExtraArgs(init, update)


@dataclasses.dataclass(frozen=True, eq=False)
class _Window:
    """The settings of one `accumulate`, and the step that they define."""

    inner: optax.GradientTransformationExtraArgs
    every: Any
    reduction: ReduceOp
    axes: Axes
    should_skip: Any
    per_row: bool

    def offer(self, grads: Any, state: Any, local_step: Any, weight: Any) -> Offer:
        if not is_window(state):
            raise TypeError(
                f"`state` is {checks.describe(state)}. Pass the `WindowState` from "
                "this transformation's `init`, or from `jaccum.from_multi_steps`."
            )
        accumulator.check_state(state.accumulator)
        offered = accumulator.offer(state.accumulator, grads, local_step, weight)
        per_replica = mapped.checked(mapped.bound_axes(self.axes))
        if not checks.is_host_zero(offered.weight):
            align.refuse_presummed(offered.grads, per_replica)
        return offered

    def step(
        self,
        state: WindowState,
        offered: Offer,
        params: Any,
        value: Any,
        flush: Array,
        extra_args: dict[str, Any],
    ) -> tuple[Any, WindowState]:
        before = state.accumulator
        lazy = holds_lazy(state.inner_state)
        if lazy:
            _require_buffers(before.sum, offered.grads)
        offered = offered._replace(
            where=self._keeps(offered.grads, before.step, params)
        )
        grads = accumulator.add(before, offered)
        values = accumulator.add(
            before._replace(sum=state.value_sum, weight=state.value_weight),
            offered._replace(
                grads=value, where=False if value is None else offered.where
            ),
        )
        ready, weight, dropped = self._agree(before, grads, flush)
        run = ready & (weight > 0)
        # Dividing out here fuses with the addition, so `inner` reads a finished
        # gradient from the sum's own buffer instead of from a temporary.
        divisor = jnp.where(run, weight, 1)
        sums = _sums.map_sums(
            lambda x: x if is_buffer(x) else _sums.finish(x, divisor, self.reduction),
            grads.sum,
        )

        @jax.named_scope("jaccum.close_window")
        def close() -> tuple[Any, Any]:
            total = _sums.map_sums(
                lambda x, *like: self._for_inner(x, weight, lazy, *like),
                _sums.over_replicas(sums, self.axes),
                offered.grads,
                _params_or_none(sums, params),
            )
            total_value, value_weight = mapped.psum_scalars(
                [values.sum, values.weight], weight.dtype, self.axes
            )
            mean = _sums.finish(total_value, value_weight, self.reduction)
            extra = extra_args if value is None else {**extra_args, "value": mean}
            updates, new = self.inner.update(total, state.inner_state, params, **extra)
            updates = _spare_integers(updates, offered.grads, params)
            return updates, (cast_like(new, state.inner_state), mean)

        updates, sums, (inner_state, last_value) = gate(
            run,
            close,
            sums,
            (state.inner_state, state.last_value),
            mapped.varying(params),
        )
        values = accumulator.reset(values, ready, run)
        new_state = WindowState(
            *accumulator.reset(grads._replace(sum=sums), ready, run),
            inner_state,
            updated=run,
            dropped=state.dropped + dropped,
            value_sum=values.sum,
            value_weight=values.weight,
            last_value=last_value,
        )
        return updates, vary_like(new_state, state)

    def _keeps(self, grads: Any, step: Array, params: Any) -> Any:
        if self.should_skip is None:
            return None
        if self.should_skip is optax.skip_not_finite:
            # optax counts the bad values, in an int32 copy of the whole gradient.
            leaves = jax.tree.leaves(merging.values_only(grads))
            return jnp.all(jnp.array([jnp.isfinite(x).all() for x in leaves], bool))
        skip, _ = self.should_skip(merging.values_only(grads), step, params)
        return jnp.logical_not(checks.flag("should_skip(...)[0]", skip))

    def _agree(
        self, before: AccumulatorState, after: AccumulatorState, flush: Array
    ) -> tuple[Array, Array, Array]:
        """Returns readiness, total weight and drops, the same on every replica."""
        every = self.every
        if callable(every):
            every = checks.count("every(step)", every(before.step))
        dtype = after.weight.dtype
        surplus = after.count.astype(dtype) - jnp.astype(every, dtype)
        dropped = 1 - (after.count - before.count)
        surplus, flushes, weight, dropped = mapped.psum_scalars(
            [surplus, flush, after.weight, dropped], dtype, self.axes
        )
        return (surplus >= 0) | (flushes > 0), weight, dropped.astype(jnp.int32)

    def _for_inner(
        self, total: Any, weight: Array, lazy: bool, grad: Any, param: Any
    ) -> Any:
        """One leaf of the window's gradient, in the form that `inner` expects."""
        if grad is not None and jnp.issubdtype(slices.dtype_of(grad), jnp.inexact):
            dtype = slices.dtype_of(grad)
        else:
            dtype = param.dtype if checks.is_inexact_array(param) else total.dtype
        if total.dtype.kind == "c" and dtype.kind != "c":
            dtype = total.dtype
        if not is_buffer(total):
            return total.astype(dtype)
        taken = _sums.finish(total, weight, self.reduction, self.per_row)
        taken = slices.IndexedSlices(
            taken.values.astype(dtype), taken.indices, taken.dense_shape
        )
        return taken if lazy else slices.to_dense(taken)


def _params_or_none(sums: Any, params: Any) -> Any:
    """Gives each leaf of `sums` its parameter, where the two trees correspond."""
    by_path = dict(jax.tree.leaves_with_path(params))
    return jax.tree.map_with_path(
        lambda path, _: by_path.get(path), sums, is_leaf=is_buffer
    )


def _spare_integers(updates: Any, grads: Any, params: Any) -> Any:
    """Keeps weight decay off the leaves that have no gradient because of their type."""
    given = {path for path, _ in jax.tree.leaves_with_path(grads, slices.is_sparse)}
    integers = {
        path: jnp.zeros_like(x)
        for path, x in jax.tree.leaves_with_path(params)
        if path not in given
        and checks.is_numeric(x)
        and not jnp.issubdtype(slices.dtype_of(x), jnp.inexact)
    }
    return jax.tree.map_with_path(integers.get, updates) if integers else updates


def _require_buffers(sums: Any, grads: Any) -> None:
    def check(path: Any, total: Any, grad: Any) -> None:
        if slices.is_slices(grad) and not is_buffer(total):
            raise ValueError(
                f"{checks.leaf_name('grads', path)} is `IndexedSlices`, but its sum "
                "is dense, so `lazy` would update every row. Give it a `max_rows` in "
                "`accumulate`: the most distinct rows that one window can touch."
            )

    jax.tree.map_with_path(check, sums, grads, is_leaf=is_buffer)
