"""The public functions of one call: their contracts, and their compilation."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec

from jaccum._base import jit
from jaccum._base.types import AxisName, Fun, Mask, Prefix, PyTree
from jaccum._call import call, modules
from jaccum._call.options import Arguments, with_loss, without_loss
from jaccum._call.settings import Argument, Settings, TileSize
from jaccum._call.trim import Trim
from jaccum._core.rules import ReduceOp
from jaccum._lower import check as _check
from jaccum._lower import lower

_P = ParamSpec("_P")


def value_and_grad(
    fun: Callable[_P, PyTree],
    *,
    microbatch_size: int | None,
    has_aux: bool = False,
    batch_argnums: Arguments = 1,
    batch_axes: Prefix = 0,
    key_argnums: Arguments = (),
    state_argnum: Argument | None = None,
    reduction: ReduceOp | str | None = "auto",
    aux_reduction: Prefix = None,
    state_reduction: Prefix = None,
    skip_empty: bool = False,
    transform: Fun | None = None,
    dtype: Prefix = None,
    axis_name: AxisName = None,
    sparse: Mask = None,
    keep_max: Mask = None,
    grad_dtype: Prefix = None,
    grad_sharding: Prefix = None,
    trim: Trim | None = None,
    carry_state: bool | None = None,
    tile_size: TileSize = "auto",
    optimize: bool = True,
) -> Callable[_P, tuple[PyTree, PyTree]]:
    """`jax.value_and_grad` of the whole batch, in one microbatch's memory.

    What treats each row by itself runs in microbatches, and the rest once. So the
    value, `aux`, the state, the gradient and the random numbers are the whole batch's.

    It differentiates argument 0, whose leaves get `None` unless they are floating-point
    arrays, or Python floats in dicts, lists and tuples. The result is compiled: arrays
    are traced, and any other leaf is a constant, so a new value of one compiles again.

    `transform`, `skip_empty`, `keep_max`, `carry_state=True` and `"stack"` are about
    single microbatches. Without a `reduction` they need a loss that is one mean or one
    sum over rows, and any other is a `ValueError`.

    Args:
        fun: Returns the loss, `(loss, aux)`, `(loss, state)` or `(loss, state, aux)`.
            The loss is a scalar or a `Loss`.
        microbatch_size: The most rows that the model sees at once, or `None` for all.
            It need not divide the batch. With `axis_name` it is per replica.
        has_aux: Whether `fun` returns `aux`.
        batch_argnums: The arguments whose largest array has the rows, by position or by
            name. With a `reduction` it must list every argument that has rows.
        batch_axes: The axis of the rows, as in `vmap`'s `in_axes`: a prefix tree of the
            batch, or of the tuple of them if `batch_argnums` is a sequence. `None` is a
            leaf that has none.
        key_argnums: Arguments that hold random keys, from which each microbatch and
            replica draws numbers of its own. They are needed with a `reduction`, and
            for a generator that cannot be drawn in parts.
        state_argnum: An argument that `fun` returns anew, such as batch statistics.
        reduction: `"mean"` or `"sum"` says that `fun` may be called on each microbatch,
            call and replica, and the results combined so, or by its `Loss`. Nothing
            checks that. With `"auto"`, `fun` is read.
        aux_reduction: With a `reduction`, a prefix tree of `"mean"`, `"sum"`, `"max"`,
            `"min"`, `"concat"`, `"stack"` or `None` for `aux`. Without a rule a float
            scalar combines like the loss, a `Loss` by its own weight, and any other
            array is an error. With `"auto"`, only `"stack"` changes the result.
        state_reduction: With a `reduction`, a prefix tree that says how the replicas'
            states combine: `"max"`, `"min"`, or `"sum"` to add up their changes. By
            default floats are averaged, and the rest comes from replica 0.
        skip_empty: Do not run a microbatch that the loss masks out.
        transform: Applied to each microbatch's gradient before it is weighted and
            added. For a sparse leaf it sees the values, with duplicates merged.
        dtype: The sum's dtype, or a prefix tree of them. By default at least float32.
        axis_name: Axes to reduce over, once, after the loop: mapped axes, or axes of
            the current mesh.
        sparse: A mask like `optax.masked`'s. Masked tables get `IndexedSlices`, and
            `fun` may only look up their rows.
        keep_max: A mask of leaves that take the largest of the microbatches' gradients,
            and not their sum: FP8 scaling state.
        grad_dtype: The gradient's dtype, or a prefix tree of them. By default the
            parameters' own.
        grad_sharding: A prefix tree of shardings or `PartitionSpec`s for the gradient.
            With `axis_name` it costs one reduce-scatter. Without, the sum is sharded.
        trim: A `Trim`, to group the rows by length and cut their padding off.
        carry_state: Whether each microbatch gets the state that the one before it
            returned. By default it does only with a `reduction`. With `False` the
            states then combine as the replicas' do, but keys are still carried.
        tile_size: The most positions, over all rows of a microbatch, whose logits
            exist at once. `"auto"` chooses one where the logits would take over 256
            MiB, or 2 GiB if the loss needs each tile twice. `None` keeps them whole.
        optimize: With `False`, run the plain loop: make each microbatch's whole
            gradient, and then add it. That holds a second gradient, and has no tiles.

    Returns:
        A function of `fun`'s arguments that returns `(value, grads)`. `value` has the
            form of `fun`'s result.

    Examples:
        >>> def loss(w, rows):
        ...     return jnp.mean(w * rows)
        >>> grad_fn = jaccum.value_and_grad(loss, microbatch_size=2)
        >>> value, grad = grad_fn(jnp.array(2.0), jnp.arange(1.0, 6.0))
        >>> print(f"{value:.1f} {grad:.1f}")
        6.0 3.0
    """
    return _compile(lower.value_and_grad, with_loss(**locals()))


def gradient_settings(fun: Fun, **options: PyTree) -> Settings:
    """Checks the options of `value_and_grad`, and fills in its defaults."""
    given = inspect.signature(value_and_grad).bind(fun, **options)
    given.apply_defaults()
    return with_loss(**given.arguments)


def microbatch(
    fun: Callable[_P, PyTree],
    *,
    microbatch_size: int | None,
    batch_argnums: Arguments = 1,
    batch_axes: Prefix = 0,
    key_argnums: Arguments = (),
    out_reduction: Prefix = "auto",
    axis_name: AxisName = None,
    trim: Trim | None = None,
    tile_size: TileSize = "auto",
    optimize: bool = True,
) -> Callable[_P, PyTree]:
    """Runs `fun` on the whole batch, in one microbatch's memory.

    It has a reverse-mode derivative, in its arguments and in what `fun` closes over.
    The backward pass runs each microbatch again with the same keys, and sums in at
    least float32. So any loss of its results is exact, even one in which rows meet.

    Args:
        fun: Any function of the batch.
        microbatch_size: The most rows that the model sees at once, or `None` for all.
        batch_argnums: As in `value_and_grad`, but the batch may be argument 0.
        batch_axes: As in `value_and_grad`.
        key_argnums: As in `value_and_grad`.
        out_reduction: With `"auto"` the result is the whole batch's. Anything else says
            that `fun` may be called on each microbatch, and is a prefix tree of rules
            for its result, as `aux_reduction` is for `aux`. Means are weighted by rows.
        axis_name: As in `value_and_grad`.
        trim: As in `value_and_grad`. Results have zeros where positions were cut.
        tile_size: As in `value_and_grad`.
        optimize: As in `value_and_grad`.

    Returns:
        A function of `fun`'s arguments that returns the combined result.

    Examples:
        >>> embed = jaccum.microbatch(lambda w, rows: w * rows, microbatch_size=2)
        >>> float(jax.grad(lambda w: embed(w, jnp.arange(5.0)).var())(1.0))
        4.0
    """
    return _compile(lower.evaluate, without_loss(**locals()))


def check(
    fun: Callable[..., object],
    *args: object,
    microbatch_size: int | None = 1,
    tolerance: float | None = None,
    **options: object,
) -> float:
    """Tests whether microbatches give the whole batch's result.

    It compares the value, `aux`, the state and the gradient with the unsplit batch's,
    and changes nothing. Use it for what you promise: `trim`, `rowwise`, a `reduction`.

    Args:
        fun: The loss, as in `value_and_grad`.
        *args: Its arguments, with a small batch whose rows differ as real ones do.
        microbatch_size: As in `value_and_grad`, and less than the batch's rows.
        tolerance: The largest relative error to accept. By default it follows the
            narrowest dtype in `fun`: 1e-4 for float32, 1e-2 for float16 and 5e-2 for
            bfloat16.
        **options: Those of `value_and_grad`.

    Returns:
        The norm of the gradient's error, over the norm of the gradient.

    Raises:
        ValueError: If any of them differs by more than `tolerance`. It
            gives the error, the worst leaf, the likely cause and the remedy.

    Examples:
        >>> def loss(w, rows):
        ...     return jnp.sum(w * rows**2) / rows.sum()
        >>> w, rows = jnp.ones(()), jnp.array([1.0, 3.0])
        >>> jaccum.check(loss, w, rows, reduction="mean")  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        ValueError: Microbatches do not give the whole batch's result...
        >>> jaccum.check(loss, w, rows) < 1e-6
        True
    """
    settings = gradient_settings(fun, microbatch_size=microbatch_size, **options)
    return _check.compare(tolerance, settings, args, {})


def _compile(run: Callable[[call.Call], object], settings: Settings) -> Fun:
    fun, module = modules.as_argument(settings.fun)
    own = dataclasses.replace(settings, fun=fun)

    def microbatched(args: list[PyTree], kwargs: dict[str, PyTree]) -> PyTree:
        return run(call.Call(own, args, kwargs))

    compiled = jit.Jitted(microbatched)

    @functools.wraps(settings.fun, updated=())
    def wrapped(*args: PyTree, **kwargs: PyTree) -> PyTree:
        return compiled(*call.carry_numbers(settings, args, kwargs | module))

    return wrapped
