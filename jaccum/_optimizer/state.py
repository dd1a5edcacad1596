"""The state of `accumulate`: how to read it, and how to get one from `MultiSteps`."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaccum._base import checks
from jaccum._base.public import Public
from jaccum._base.types import Path, PyTree, Tree
from jaccum._core import accumulator
from jaccum._core.accumulator import AccumulatorState
from jaccum._core.rules import Largest, ReduceOp

UPDATE_SCOPE = "jaccum.update"
"""The profiler's name for the `update` of `accumulate` and of `lazy`."""


class _Fields(NamedTuple):
    grad_sum: PyTree
    grad_count: Array
    global_step: Array
    grad_weight: Array
    inner_state: PyTree
    updated: Array
    dropped: Array
    value_sum: Array
    # Not `grad_weight`: some of a window's gradients may have come without a value.
    value_weight: Array
    last_value: Array


class WindowState(_Fields, metaclass=Public):
    """The state of `accumulate`.

    Read it through the attributes below. The other fields store the accumulator and
    the value, under names that leave `"count"` and `"value"` to the inner optimizer in
    `optax.tree.get` and `optax.tree.set`.

    Attributes:
        inner_state: The inner optimizer's state.
        dropped: How many gradients were stale or skipped so far, over all replicas.
    """

    __slots__ = ()

    @property
    def updated(self) -> Array:  # pyright: ignore[reportIncompatibleVariableOverride] - read-only
        """Whether this very call ran the inner optimizer."""
        flag = self[self._fields.index("updated")]
        if _is_variable(flag):
            return _with_truth_value(type(flag))(_array(flag))
        return flag

    @property
    def accumulator(self) -> AccumulatorState:
        """The open window."""
        scalars = self.grad_count, self.global_step, self.grad_weight
        return AccumulatorState(_maxima_inside(self.grad_sum), *map(_array, scalars))

    @property
    def value(self) -> Array:
        """The last closed window's `value`, reduced like the gradients; 0 at first."""
        return _array(self.last_value)


def _is_variable(x: object) -> bool:
    return hasattr(type(x), "get_metadata")


@functools.cache
def _with_truth_value(variable: type) -> type:
    """A class of Flax NNX variables that `if` can test, which Flax's own cannot be."""
    return type(variable.__name__, (variable,), {"__bool__": lambda x: bool(x[...])})


def _array(field: object) -> Array:
    """The array in a field, which Flax NNX wraps in a `Variable`."""
    (array,) = jax.tree.leaves(field)
    return array


def _maxima_outside(sums: Tree) -> Tree:
    """Swaps a `Largest` and the NNX `Variable` around it, which holds only arrays."""

    def pack(x: object) -> PyTree:
        if not _is_variable(x) or not any(
            map(_is_largest, jax.tree.leaves(x, _is_largest))
        ):
            return x
        return Largest(jax.tree.map(lambda y: y.largest, x, is_leaf=_is_largest))

    return jax.tree.map(pack, sums, is_leaf=_is_variable)


def _maxima_inside(sums: Tree) -> Tree:
    return jax.tree.map(
        lambda x: jax.tree.map(Largest, x.largest) if _is_largest(x) else x,
        sums,
        is_leaf=_is_largest,
    )


def _is_largest(x: object) -> bool:
    return isinstance(x, Largest)


def new_window(accumulator: AccumulatorState, inner_state: object) -> WindowState:
    return WindowState(
        *accumulator._replace(sum=_maxima_outside(accumulator.sum)),
        inner_state,
        updated=jnp.zeros((), bool),
        dropped=jnp.zeros((), jnp.int32),
        value_sum=jnp.zeros_like(accumulator.weight),
        value_weight=jnp.zeros_like(accumulator.weight),
        last_value=jnp.zeros((), accumulator.weight.dtype),
    )


def has_updated(opt_state: object) -> Array:
    """Says whether the call that returned `opt_state` ran the inner optimizer.

    After a call that an outer `optax.apply_if_finite` found not finite, the answer is
    False. Its state does not show when it gives up and passes such a gradient on.

    Args:
        opt_state: A `WindowState`, or any optimizer state that holds one. The outermost
            one answers; if several stand side by side, any of them.

    Returns:
        A boolean scalar.

    Examples:
        >>> tx = optax.chain(optax.zero_nans(), jaccum.accumulate(optax.sgd(1.0), 2))
        >>> _, state = tx.update(jnp.ones(1), tx.init(jnp.ones(1)))
        >>> bool(jaccum.has_updated(state))
        False
    """
    flags = _update_flags(opt_state)
    if not flags:
        raise ValueError(
            f"`opt_state` is {checks.describe(opt_state)} and holds no `WindowState`. "
            "Pass the state of an optimizer that uses `jaccum.accumulate`."
        )
    return jnp.stack(flags).any(0)


def _update_flags(state: object) -> list[Array]:
    """Each window's `updated`, unless a wrapper has kept it from an earlier call."""
    flags = []
    kinds = WindowState, optax.ApplyIfFiniteState, optax.MultiStepsState
    for part in checks.find(state, kinds):
        if isinstance(part, WindowState):
            flags.append(_array(part.updated))
        elif isinstance(part, optax.ApplyIfFiniteState):
            passed_on = _array(part.last_finite)
            flags += [x & passed_on for x in _update_flags(part.inner_state)]
        else:
            passed_on = _array(part.mini_step) == 0
            flags += [x & passed_on for x in _update_flags(part.inner_opt_state)]
    return flags


def refuse_truncation(path: Path, old: Array, new: Array) -> None:
    """Refuses a float for a leaf of an inner optimizer's state that holds integers."""
    stored, wanted = jax.typeof(old).dtype, jax.typeof(new).dtype
    if jnp.issubdtype(wanted, jnp.inexact) and not jnp.issubdtype(stored, jnp.inexact):
        raise ValueError(
            f"{checks.leaf_name('inner_state', path)} starts as {stored}, so the "
            f"{wanted} that `inner` puts there would be truncated to an integer. Make "
            "it a float in `inner.init`, or the parameter that it is made from: 0.0, "
            "not 0. If it belongs to an integer parameter that is not trained, pass "
            "`params` to `update`."
        )


def from_multi_steps(
    multi_steps_state: optax.MultiStepsState,
    *,
    reduction: ReduceOp | str = "mean",
    num_replicas: int = 1,
) -> WindowState:
    """Converts the state of `optax.MultiSteps`, even in mid-window.

    The gradients in its open window each count and weigh `num_replicas`.

    Args:
        multi_steps_state: The state to convert.
        reduction: `"sum"` if it was made with `use_grad_mean=False`.
        num_replicas: For an `accumulate` with `axis_name`, how many replicas each of
            those gradients is the mean of (with `"sum"`, the sum). Pass the result
            through `split_replicas`.

    Returns:
        The state for `accumulate` with the same inner optimizer.

    Examples:
        >>> old = optax.MultiSteps(optax.sgd(1.0), 2)
        >>> _, state = old.update(jnp.array(1.0), old.init(jnp.array(0.0)))
        >>> tx = jaccum.accumulate(optax.sgd(1.0), 2)
        >>> float(tx.update(jnp.array(3.0), jaccum.from_multi_steps(state))[0])
        -2.0
    """
    old = multi_steps_state
    if not isinstance(old, optax.MultiStepsState):
        raise TypeError(
            f"`multi_steps_state` is {checks.describe(old)}. Pass the "
            "`optax.MultiStepsState` itself: take it out of any chain, and restore a "
            "checkpoint into `MultiSteps(...).init(params)` first."
        )
    if jnp.ndim(old.mini_step):
        raise ValueError(
            "`multi_steps_state` has a leading replica axis. Remove it with "
            "`jaccum.merge_replicas` first, and pass `num_replicas`."
        )
    empty = accumulator.init(old.acc_grads, step=old.gradient_step)
    count = jnp.array(old.mini_step, jnp.int32) * checks.size(
        "num_replicas", num_replicas
    )
    # `MultiSteps` holds a running mean, unless it sums.
    weight = count if ReduceOp(reduction) is ReduceOp.MEAN else jnp.minimum(count, 1)
    state = accumulator.apply(empty, old.acc_grads, weight=weight)
    state = state._replace(count=count, weight=count.astype(state.weight.dtype))
    return new_window(state, old.inner_opt_state)
