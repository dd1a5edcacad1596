"""`train_step`: the loop over microbatches and the optimizer, as one compiled step."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from jaccum._base import checks, jit, mapped
from jaccum._base.types import Fun, Leaf, PyTree
from jaccum._core import accumulator
from jaccum._microbatch import api, call
from jaccum._microbatch.settings import Settings
from jaccum._optimizer.api import Accumulating
from jaccum._optimizer.lookahead import unwrap
from jaccum._optimizer.window import Window
from jaccum._step import direct, layout, trees, windowed


def train_step(
    fun: Fun,
    tx: optax.GradientTransformation,
    *,
    microbatch_size: int | None = None,
    donate: bool = False,
    **options: PyTree,
) -> "TrainStep":
    """One compiled step that equals `value_and_grad`, `tx.update` and `apply_updates`.

    If `tx` is from `accumulate`, the step passes each call's weight and value, adds the
    gradient straight into the window's sum, does not differentiate frozen leaves, and
    leaves the parameters untouched until the window closes. The loss and the window
    must then both be means, or both sums. With `accumulate(axis_name=...)`, gradients
    cross devices once per window: inside `pmap` or `shard_map`, or under plain `jit`
    for an axis of the current mesh.

    The step also works inside your own `jit` and `scan`, and has these methods:

    - `step(params, opt_state, *args, flush=False, **kwargs)` returns `(params,
      opt_state, value)`, where `value` is `value_and_grad`'s for this call's batch.
      `flush` closes the window of an `accumulate` after that batch.
    - `step.init(params)` is `tx.init` of the floating-point leaves. On a mesh it gives
      each replica's open window a place, and shards the state as `grad_sharding` says.
      For `pmap` and your own `shard_map`, pass `tx.init` through `split_replicas`.
    - `step.merge(opt_state)` adds up the replicas' open windows, for a checkpoint.
    - `step.split(merged, params)` undoes that on any number of devices.
    - `step.lower(...)` takes the step's arguments, or `ShapeDtypeStruct`s.

    Args:
        fun: The loss, as in `value_and_grad`. Under `optax.lookahead` it gets the fast
            parameters.
        tx: Any optax transformation. It sees `None` for the leaves that are not
            floating-point arrays, and gets the loss as `value=` if it takes extra
            arguments. optax's line searches, as in `optax.lbfgs`, also get the whole
            batch's `grad=` and `value_fn=`.
        microbatch_size: The most rows that `fun` sees at once, or `None` for all.
        donate: Reuse the buffers of `params` and `opt_state`, which are then invalid.
        **options: Those of `value_and_grad`. Argument positions are `fun`'s. An
            `accumulate` brings its own `dtype`, `axis_name` and `keep_max`.

    Returns:
        The step.

    Examples:
        >>> def loss(w, rows):
        ...     return jnp.mean(w * rows)
        >>> step = jaccum.train_step(loss, jaccum.accumulate(optax.sgd(1.0), 2))
        >>> w = jnp.zeros(())
        >>> opt_state = step.init(w)
        >>> for rows in [jnp.array([1.0, 2.0, 3.0]), jnp.array([10.0])]:
        ...     w, opt_state, value = step(w, opt_state, rows)
        ...     print(f"{w:.1f}")
        0.0
        -4.0
    """
    checks.transformation(tx, "tx")
    if isinstance(tx, Accumulating):
        options = _adopt(options, tx.window)
    settings = api.gradient_settings(fun, microbatch_size=microbatch_size, **options)
    return TrainStep(settings, tx, bool(donate))


def _adopt(options: dict[str, PyTree], window: Window) -> dict[str, PyTree]:
    """Adds the options that the window decides."""
    own = {"dtype": window.dtype, "axis_name": window.axes, "keep_max": window.keep_max}
    given = {
        "dtype": checks.float_dtypes("dtype", options.get("dtype")),
        "axis_name": mapped.as_axes(options.get("axis_name")),
        "keep_max": options.get("keep_max"),
    }
    for name, value in given.items():
        flat = jax.tree.flatten(value)
        if flat[0] and flat != jax.tree.flatten(own[name]):
            raise ValueError(
                f"`{name}` is {options[name]!r} here, but {own[name] or None!r} in "
                f"`tx`, which decides it. Pass `{name}` to `accumulate` alone."
            )
    return options | own


class TrainStep:
    """What `train_step` returns."""

    def __init__(
        self, settings: Settings, tx: optax.GradientTransformation, donate: bool
    ) -> None:
        self._settings, self._tx, self._donate = settings, tx, donate
        self._window = tx.window if isinstance(tx, Accumulating) else None
        if self._window is None:
            run = functools.partial(direct.step, settings, tx)
        else:
            run = functools.partial(windowed.step, settings, self._window)

        def compile_for(shardings: layout.Shardings) -> jit.Jitted:
            def train_step(*args: PyTree, **kwargs: PyTree) -> PyTree:
                params, state, value = run(*args, **kwargs)
                return *layout.keep([params, state], shardings), value

            return jit.Jitted(train_step, donate=(0, 1) if donate else ())

        self._compiled = functools.lru_cache(maxsize=8)(compile_for)

    def __call__(
        self,
        params: PyTree,
        opt_state: PyTree,
        *args: PyTree,
        flush: ArrayLike = False,
        **kwargs: PyTree,
    ) -> tuple[PyTree, PyTree, PyTree]:
        """Returns `(params, opt_state, value)` after one more batch."""
        given, keywords = self._arguments(params, opt_state, args, kwargs)
        if self._donate:
            given[:2] = _unshare(given[:2])
        jitted = self._compiled(layout.auto_shardings(given[:2]))
        with accumulator.allow_own_scalars(given, keywords):
            return jitted(*given, **keywords, **self._flush(flush))

    def lower(
        self,
        params: PyTree,
        opt_state: PyTree,
        *args: PyTree,
        flush: ArrayLike | None = None,
        **kwargs: PyTree,
    ) -> jax.stages.Lowered:
        """Like `jax.jit(step).lower`. Arrays may be `ShapeDtypeStruct`s."""
        given, keywords = self._arguments(params, opt_state, args, kwargs)
        keywords |= {} if flush is None else self._flush(flush)
        jitted = self._compiled(layout.auto_shardings(given[:2]))
        return jitted.lower(*given, **keywords)

    def init(self, params: PyTree) -> PyTree:
        """`tx.init` of the floating-point leaves, laid out for the step's mesh."""
        floats = trees.floats(params)
        if self._settings.grad_sharding is not None:
            placed = self._layout(floats, jax.eval_shape(self._tx.init, floats))
            return self.split(self._tx.init(placed.like_gradients(floats)), params)
        state = self._tx.init(floats)
        placed = self._layout(floats, state)
        return placed.split(state) if placed.axes else state

    def merge(self, opt_state: PyTree) -> PyTree:
        """Adds up the replicas' open windows, as `merge_replicas` does, to be saved.

        The result has the form of `tx.init`'s, whatever the number of devices.
        """
        return opt_state if self._window is None else layout.merge(opt_state)

    def split(self, merged: PyTree, params: PyTree) -> PyTree:
        """Undoes `merge` on any number of devices, laid out like `params`."""
        return self._layout(trees.floats(params), merged).split(merged)

    def _layout(self, params: object, state: object) -> layout.Layout:
        axes = () if self._window is None else self._window.axes
        return layout.Layout(unwrap(params, state), axes, self._settings.grad_sharding)

    def _arguments(
        self,
        params: PyTree,
        opt_state: PyTree,
        args: tuple[PyTree, ...],
        kwargs: dict[str, PyTree],
    ) -> tuple[list[PyTree], dict[str, PyTree]]:
        """Makes arrays of the numbers that change from call to call."""
        (_, *rest), kwargs = call.carry_numbers(self._settings, (None, *args), kwargs)
        if not {int, float, bool}.isdisjoint(map(type, jax.tree.leaves(opt_state))):
            opt_state = jit.numbers_to_arrays(opt_state)
        return [params, opt_state, *rest], kwargs

    def _flush(self, flush: Leaf) -> dict[str, Leaf]:
        if not isinstance(flush, jax.ShapeDtypeStruct):
            flush = checks.flag("flush", flush)
        if self._window is not None:
            return {"flush": np.array(flush) if isinstance(flush, np.bool_) else flush}
        if flush is not np.False_:
            raise ValueError(
                "`flush` closes a window, but `tx` is not from `jaccum.accumulate`. "
                "Put `accumulate` outermost, or leave `flush` out."
            )
        return {}


def _unshare(tree: PyTree) -> PyTree:
    """Copies an array that is held twice, because it can be donated only once."""
    leaves = jax.tree.leaves(tree)
    if len(set(map(id, leaves))) == len(leaves):
        return tree
    seen = set()

    def unshare(x: Leaf) -> Leaf:
        shared = isinstance(x, jax.Array) and id(x) in seen
        seen.add(id(x))
        return jnp.copy(x) if shared else x

    return jax.tree.map(unshare, tree)
