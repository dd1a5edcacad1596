"""`train_step`: the loop over microbatches and the optimizer, as one compiled step."""

from collections.abc import Callable, Mapping
from typing import NoReturn

import jax
import optax
from jax.typing import ArrayLike

from jaccum import _api
from jaccum._base import checks, mapped
from jaccum._base.types import Path, PyTree, Tree
from jaccum._call import call
from jaccum._call.settings import Settings
from jaccum._optimizer.api import Accumulating
from jaccum._optimizer.lookahead import unwrap
from jaccum._optimizer.window import Window
from jaccum._step import compiled, direct, layout, trees, windowed
from jaccum._step.request import Params, Request


def train_step(
    fun: Callable[..., object],
    tx: optax.GradientTransformation,
    *,
    microbatch_size: int | None = None,
    donate: bool = False,
    **options: object,
) -> "TrainStep":
    """One compiled step that equals `value_and_grad`, `tx.update` and `apply_updates`.

    If `tx` is from `accumulate`, the step weighs each call by the count that its loss
    divides by, adds the gradient straight into the window's sum, does not differentiate
    frozen leaves, and leaves the parameters untouched until the window closes. The loss
    must then be one mean over rows, or for `accumulate(reduction="sum")` a sum, and any
    other is a `ValueError`. With `accumulate(axis_name=...)`, gradients cross devices
    once per window: inside `pmap` or `shard_map`, or under plain `jit` for an axis of
    the current mesh.

    The step also works inside your own `jit` and `scan`, and has these methods:

    - `step(params, opt_state, *args, flush=False, tx_kwargs=None, **kwargs)` returns
      `(params, opt_state, value)`, where `value` is `value_and_grad`'s for this call's
      batch. `flush` closes the window of an `accumulate` after that batch. `tx_kwargs`
      is a dict of keywords for `tx.update`, which add to the step's own or replace
      them: `{"value": validation_loss}`.
    - `step.init(params)` is `tx.init` of the floating-point leaves. On a mesh it gives
      each replica's open window a place, and shards the state as `grad_sharding` says.
      For `pmap` and your own `shard_map`, pass `tx.init` through `split_replicas`.
    - `step.merge(opt_state)` adds up the replicas' open windows, for a checkpoint.
    - `step.split(merged, params)` undoes that on any number of devices.
    - `step.lower(...)` takes the step's arguments, or `ShapeDtypeStruct`s.

    Args:
        fun: The loss, as in `value_and_grad`. Under `optax.lookahead` it gets the fast
            parameters.
        tx: An optax transformation. It sees `None` for the leaves that are not
            floating-point arrays, and gets the loss as `value=` if it takes that. Line
            searches, Sophia and SAM get the `grad`, `value_fn`, `obj_fn` or `grad_fn`
            that they need, for the whole batch and in microbatches. A window keeps no
            batches, so it cannot give them a function.
        microbatch_size: The most rows that `fun` sees at once, or `None` for all.
        donate: Reuse the buffers of `params` and `opt_state`, which are then invalid.
            An array that is also among the other arguments is copied first.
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
    return TrainStep(settings_for(fun, tx, microbatch_size, options), tx, bool(donate))


def settings_for(
    fun: Callable[..., object],
    tx: optax.GradientTransformation,
    microbatch_size: int | None,
    options: dict[str, object],
) -> Settings:
    """Checks the options of a step, and adds those that its optimizer decides."""
    checks.transformation(tx, "tx")
    if isinstance(tx, Accumulating):
        options = _adopt(options, tx.window)
    return _api.gradient_settings(fun, microbatch_size=microbatch_size, **options)


def update(
    tx: optax.GradientTransformation, state: PyTree, request: Request[Params]
) -> compiled.Result:
    """What one call computes."""
    call.map_python_floats(_refuse_python_float, request.params)
    if isinstance(tx, Accumulating):
        return windowed.step(tx.window, state, request)
    return direct.step(tx, state, request)


def _refuse_python_float(path: Path, x: float) -> NoReturn:
    raise TypeError(
        f"{checks.leaf_name('params', path)} is the Python float {x}, which `jax.grad` "
        "would train, but for which the optimizer has no state. To train it, make it "
        "an array, with `jnp.asarray`. If it is not trained, pass it in another "
        "argument."
    )


def layout_for(
    tx: optax.GradientTransformation, settings: Settings, params: object, state: object
) -> layout.Layout:
    axes = tx.window.axes if isinstance(tx, Accumulating) else ()
    trained = unwrap(trees.floats(params), state)
    return layout.Layout(trained, axes, settings.grad_sharding)


def _adopt(options: dict[str, object], window: Window) -> dict[str, PyTree]:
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
        def run(
            params: object, state: object, /, *args: object, **kwargs: object
        ) -> compiled.Result:
            tx_kwargs = compiled.take_tx_kwargs(kwargs)
            return update(tx, state, Request(settings, params, args, kwargs, tx_kwargs))

        self._settings, self._tx = settings, tx
        self._has_window = isinstance(tx, Accumulating)
        self._compiled = compiled.Compiled(run, donate)

    def __call__(
        self,
        params: Params,
        opt_state: Tree,
        *args: object,
        flush: ArrayLike = False,
        tx_kwargs: Mapping[str, object] | None = None,
        **kwargs: object,
    ) -> tuple[Params, Tree, PyTree]:
        """Returns `(params, opt_state, value)` after one more batch."""
        (_, *rest), kwargs = call.carry_numbers(self._settings, (None, *args), kwargs)
        return self._compiled(
            (params, opt_state, *rest),
            kwargs | compiled.tx_keyword(tx_kwargs),
            compiled.flush_keyword(flush, self._has_window),
        )

    def lower(
        self,
        params: object,
        opt_state: object,
        *args: object,
        flush: ArrayLike | jax.ShapeDtypeStruct | None = None,
        tx_kwargs: Mapping[str, object] | None = None,
        **kwargs: object,
    ) -> jax.stages.Lowered:
        """Like `jax.jit(step).lower`. Arrays may be `ShapeDtypeStruct`s."""
        (_, *rest), kwargs = call.carry_numbers(self._settings, (None, *args), kwargs)
        kwargs |= compiled.tx_keyword(tx_kwargs)
        if flush is not None:
            kwargs |= compiled.flush_keyword(flush, self._has_window)
        return self._compiled.lower((params, opt_state, *rest), kwargs)

    def init(self, params: PyTree) -> PyTree:
        """`tx.init` of the floating-point leaves, laid out for the step's mesh."""
        tx, settings, floats = self._tx, self._settings, trees.floats(params)
        if settings.grad_sharding is not None:
            placed = layout_for(tx, settings, floats, jax.eval_shape(tx.init, floats))
            return placed.split(tx.init(placed.like_gradients(floats)))
        state = tx.init(floats)
        placed = layout_for(tx, settings, floats, state)
        return placed.split(state) if placed.axes else state

    def merge(self, opt_state: PyTree) -> PyTree:
        """Adds up the replicas' open windows, as `merge_replicas` does, to be saved.

        The result has the form of `tx.init`'s, whatever the number of devices.
        """
        return layout.merge(opt_state) if self._has_window else opt_state

    def split(self, merged: Tree, params: object) -> Tree:
        """Undoes `merge` on any number of devices, laid out like `params`."""
        return layout_for(self._tx, self._settings, params, merged).split(merged)
