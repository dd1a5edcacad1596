"""`accumulate`: many calls, one update."""

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaccum._base import checks, jit, mapped
from jaccum._base.types import AxisName, PyTree
from jaccum._core import accumulator
from jaccum._core.loss import Loss, refuse_terms
from jaccum._core.rules import ReduceOp
from jaccum._optimizer import calls
from jaccum._optimizer.state import UPDATE_SCOPE, WindowState
from jaccum._optimizer.window import Every, ShouldSkip, Window, check_every


class Accumulating(optax.GradientTransformationExtraArgs):
    """What `accumulate` returns. Its `window` lets `train_step` add in place."""

    window: Window


def accumulate(
    inner: optax.GradientTransformation,
    every: Every,
    *,
    reduction: ReduceOp | str = "mean",
    dtype: object = None,
    axis_name: AxisName = None,
    should_skip: ShouldSkip | None = None,
    max_rows: object = None,
    per_row: bool = False,
    frozen: object = None,
    keep_max: object = None,
) -> optax.GradientTransformationExtraArgs:
    """Runs an optimizer once per window of gradients, as if on one big batch.

    Calls that do not close a window return exact zeros and leave the inner state as it
    is. A window of total weight 0 is cleared without running `inner`. Put `accumulate`
    outermost: whatever is chained after it runs on every call.

    `update(grads, state, params=None, **keywords)` takes these keywords:

    - `weight`: the number of rows or tokens that `grads` is a mean over.
    - `value`: this microbatch's loss. It is reduced like the gradients, passed to
      `inner`, and left in `state.value`. A mean `Loss` gives the default `weight`.
    - `local_step`: the global step that `grads` was computed at. A stale gradient is
      dropped.
    - `flush`: close the window after this gradient. To close it without a new one, pass
      zeros and `weight=0`.
    - Any others go to `inner`, from the closing call. Arrays and floats are traced, and
      other values are compiled in.

    Args:
        inner: The optimizer. It gets the window's gradient in the dtype that came in.
            If it is `optax.lookahead`, the trees and masks below describe the fast
            parameters.
        every: How many accepted gradients close a window, per replica: a number, or a
            schedule of the global step. A float is rounded up, unless it is within
            1e-6, relatively, of an integer.
        reduction: Whether `inner` gets the weighted mean or the weighted sum.
        dtype: The sum's dtype, or a prefix tree of dtypes and `None`. By default it
            is at least float32.
        axis_name: Mapped axes whose replicas share a window. Gradients cross devices in
            the closing call only.
        should_skip: Drops a gradient, as `optax.skip_not_finite` does. For a sparse
            leaf it sees the values, with duplicates merged.
        max_rows: Which leaves to sum in row buffers, as in `init`. Unless `inner` uses
            `lazy`, it gets them densified.
        per_row: Average buffered rows one by one, as in `take`.
        frozen: A mask, as `optax.masked` takes, of leaves that are not trained. They
            have no sum, are hidden from `should_skip`, reach `inner` as zeros, and get
            updates of exact zeros. Their gradients may be `None` if `params` is given.
        keep_max: A mask of leaves that take the largest of their gradients, unweighted,
            over the window and the replicas, as FP8 scaling state needs.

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
    accumulator.check_per_row(per_row, bool(jax.tree.leaves(max_rows)))
    window = Window(
        checks.transformation(inner),
        every if callable(every) else check_every("every", every),
        ReduceOp(reduction),
        checks.float_dtypes("dtype", dtype),
        mapped.as_axes(axis_name),
        should_skip,
        max_rows,
        per_row,
        frozen,
        keep_max,
    )
    # Without this, every call made outside `jit` would compile the conditional again.
    emit = jit.Jitted(window.emit, jit.is_array_or_float)

    @jax.named_scope(UPDATE_SCOPE)
    def update(
        updates: object,
        state: PyTree,
        params: object = None,
        *,
        weight: ArrayLike | None = None,
        value: Loss | ArrayLike | None = None,
        local_step: ArrayLike | None = None,
        flush: ArrayLike = False,
        **extra_args: object,
    ) -> tuple[PyTree, WindowState]:
        with calls.telling(None) as loss:  # A window inside this one is not the step's.
            if weight is None and isinstance(value, Loss) and not loss:
                weight = value.weight if value.reduction is ReduceOp.MEAN else None
            if loss:
                _check_wrapper(window, loss, weight is not None)
            offered, frozen = window.offer(state, updates, params, local_step, weight)
            if loss and loss.is_read and weight is not None:
                offered = offered._replace(factor=jnp.where(weight == 0, 1, weight))
            scalar = None if value is None else _scalar_value(value)
            given = state, offered, frozen, params, scalar, extra_args
            with jit.allow_own_scalars(jit.types_in(given)):
                return emit(*given, checks.flag("flush", flush), loss and loss.divisor)

    tx = Accumulating(window.init, update)
    tx.window = window
    return tx


def _check_wrapper(window: Window, loss: calls.OfLoss, has_weight: bool) -> None:
    window.check_loss(loss)
    if loss.is_weighted and not (has_weight or window.is_single):
        raise ValueError(
            "`accumulate` is inside a wrapper that passes no keyword on, so every call "
            "would weigh 1, whatever its rows or its count. Put `accumulate` outermost."
        )
    is_doubled = loss.reduction is ReduceOp.SUM and {*loss.axes} & {*window.axes}
    if is_doubled or (loss.divisor and window.axes):
        raise ValueError(
            "`accumulate` has an `axis_name` and is inside a wrapper, so the step "
            "cannot tell how its replicas share a sum, or a guard on the count. Put "
            "`accumulate` outermost, or give `axis_name` to `train_step` alone."
        )


def _scalar_value(value: Loss | ArrayLike) -> Array:
    if isinstance(value, Loss):
        if len(value.terms) > 1:
            refuse_terms(len(value.terms), "weight")
        value = value.value
    checks.scalar("value", value, "the loss", jnp.floating, jnp.integer)
    return jnp.asarray(value)
