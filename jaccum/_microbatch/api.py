"""The public functions: their contracts, their checks and their compilation."""

import dataclasses
import functools
import inspect
import numbers
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import ParamSpec

import jax

from jaccum._base import checks, jit, mapped
from jaccum._base.types import AxisName, Fun, Leaf, Mask, Prefix, PyTree
from jaccum._core.rules import ReduceOp
from jaccum._microbatch import call, gradient, mapping, outputs
from jaccum._microbatch.settings import Argument, Settings
from jaccum._microbatch.trim import Trim

_P = ParamSpec("_P")
_Arguments = Argument | Sequence[Argument]


def value_and_grad(
    fun: Callable[_P, PyTree],
    *,
    microbatch_size: int | None,
    has_aux: bool = False,
    batch_argnums: _Arguments = 1,
    batch_axes: Prefix = 0,
    key_argnums: _Arguments = (),
    state_argnum: Argument | None = None,
    reduction: ReduceOp | str | None = None,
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
    carry_state: bool = True,
    optimize: bool = True,
) -> Callable[_P, tuple[PyTree, PyTree]]:
    """Like `jax.value_and_grad` on the whole batch, in one microbatch's memory.

    It differentiates with respect to argument 0, whose leaves get `None` unless they
    are floating-point arrays. Other arguments and keywords pass through. The result is
    compiled: arrays are traced, and any other leaf is a constant, so a new value of one
    compiles again.

    Args:
        fun: Returns the loss, `(loss, aux)`, `(loss, state)` or `(loss, state, aux)`.
            The loss is a scalar or a `Loss`.
        microbatch_size: The most rows that `fun` sees at once, or `None` for all. It
            need not divide the batch. With `axis_name` it is per replica.
        has_aux: Whether `fun` returns `aux`.
        batch_argnums: The arguments that are split into rows, by position or by name.
        batch_axes: The axis of the rows, as in `vmap`'s `in_axes`: a prefix tree of the
            batch, or of the tuple of them if `batch_argnums` is a sequence. `None` is a
            leaf that every microbatch gets whole.
        key_argnums: The arguments that hold random keys. These differ per microbatch
            and per replica.
        state_argnum: An argument that `fun` returns anew, which is carried from one
            microbatch to the next.
        reduction: Whether a scalar loss is a mean or a sum over rows. A `Loss` says so
            itself. `None` is a mean, and warns of a loss that does not look like one.
        aux_reduction: A prefix tree of `"mean"`, `"sum"`, `"max"`, `"min"`, `"concat"`,
            `"stack"` or `None` for `aux`. Without a rule a float scalar combines like
            the loss, and any other array is an error. A `Loss` always combines by its
            own weight.
        state_reduction: A prefix tree that says how the replicas' states combine:
            `"max"`, `"min"`, or `"sum"` to add up their changes. By default floats are
            averaged, and the rest comes from replica 0.
        skip_empty: Do not run a microbatch whose terms all weigh 0.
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
        carry_state: With `False`, every microbatch gets the state that came in, and
            the states that they return combine as the replicas' do, with means weighted
            by rows. Running averages then move once a call. Keys are still carried.
        optimize: With `False`, run the plain loop: differentiate each microbatch's own
            loss, weigh the gradient, and add it. That holds a second gradient, and does
            not read the traced program, so it also does not warn of what is in it.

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
    return _compile(gradient.value_and_grad, _with_loss(**locals()))


def gradient_settings(fun: Fun, **options: PyTree) -> Settings:
    """Checks the options of `value_and_grad`, and fills in its defaults."""
    given = inspect.signature(value_and_grad).bind(fun, **options)
    given.apply_defaults()
    return _with_loss(**given.arguments)


def microbatch(
    fun: Callable[_P, PyTree],
    *,
    microbatch_size: int | None,
    batch_argnums: _Arguments = 1,
    batch_axes: Prefix = 0,
    key_argnums: _Arguments = (),
    out_reduction: Prefix = None,
    axis_name: AxisName = None,
    trim: Trim | None = None,
    optimize: bool = True,
) -> Callable[_P, PyTree]:
    """Runs `fun` on the whole batch, in one microbatch's memory.

    It has a reverse-mode derivative, in its arguments and in what `fun` closes over.
    The backward pass runs each microbatch again with the same keys, and sums in at
    least float32. So any loss of its results is exact, even one in which rows meet.

    Args:
        fun: Returns a tree of arrays and `Loss`es.
        microbatch_size: The most rows that `fun` sees at once, or `None` for all.
        batch_argnums: As in `value_and_grad`, but the batch may be argument 0.
        batch_axes: As in `value_and_grad`.
        key_argnums: As in `value_and_grad`.
        out_reduction: A prefix tree of rules for the result, as `aux_reduction` is for
            `aux`. Means are weighted by rows. A float scalar without a rule is a mean,
            where `optax.microbatch` would sum it.
        axis_name: As in `value_and_grad`.
        trim: As in `value_and_grad`. Results have zeros where positions were cut.
        optimize: As in `value_and_grad`.

    Returns:
        A function of `fun`'s arguments that returns the combined result.

    Examples:
        >>> embed = jaccum.microbatch(
        ...     lambda w, rows: w * rows, microbatch_size=2, out_reduction="concat"
        ... )
        >>> float(jax.grad(lambda w: embed(w, jnp.arange(5.0)).var())(1.0))
        4.0
    """
    settings = _settings(
        fun,
        microbatch_size,
        batch_argnums,
        batch_axes,
        key_argnums,
        axis_name,
        trim=trim,
        optimize=optimize,
        aux_reduction=outputs.check_rules(
            "out_reduction", out_reduction, outputs.RULES
        ),
        reduction_is_given=out_reduction is not None,
    )
    return _compile(mapping.evaluate, settings)


def _compile(run: Callable[[call.Call], object], settings: Settings) -> Fun:
    def microbatched(args: list[PyTree], kwargs: dict[str, PyTree]) -> PyTree:
        return run(call.Call(settings, args, kwargs))

    compiled = jit.Jitted(microbatched)

    @functools.wraps(settings.fun, updated=())
    def wrapped(*args: PyTree, **kwargs: PyTree) -> PyTree:
        return compiled(*call.carry_numbers(settings, args, kwargs))

    return wrapped


def _with_loss(**options: PyTree) -> Settings:
    for option, rules, owner in [
        ("aux_reduction", outputs.RULES, "has_aux"),
        ("state_reduction", outputs.STATE_RULES, "state_argnum"),
    ]:
        options[option] = outputs.check_rules(option, options[option], rules)
        if jax.tree.leaves(options[option]) and not options[owner]:
            raise ValueError(f"`{option}` has nothing to act on. Set `{owner}` too.")
    for option in ("dtype", "grad_dtype"):
        options[option] = checks.float_dtypes(option, options[option])
    given = options["reduction"]
    options["reduction"] = ReduceOp("mean" if given is None else given)
    return _settings(**options, has_loss=True, reduction_is_given=given is not None)


def _settings(
    fun: Fun,
    microbatch_size: int | None,
    batch_argnums: _Arguments,
    batch_axes: Prefix,
    key_argnums: _Arguments,
    axis_name: AxisName,
    **options: PyTree,
) -> Settings:
    if microbatch_size is not None:
        microbatch_size = checks.size("microbatch_size", microbatch_size)
    batch, keys = _as_tuple(batch_argnums), _as_tuple(key_argnums)
    state, first = options.get("state_argnum"), int(options.get("has_loss", False))
    named = [*batch, *keys, *([] if state is None else [state])]
    valid = all(isinstance(x, str) or (type(x) is int and x >= first) for x in named)
    if not (batch and valid and len(set(named)) == len(named)):
        raise ValueError(
            f"batch_argnums={batch}, key_argnums={keys} and state_argnum={state} must "
            f"be distinct names, or positions from {first} up, with at least one batch."
            + " Argument 0 is the parameters."
            * first
        )
    batch_axes = _batch_axes(batch_axes, batch_argnums)
    if (trim := options["trim"]) is not None:
        _check_trim(trim, microbatch_size, options)
        if not _is_sequence(batch_argnums):
            options["trim"] = dataclasses.replace(trim, axes=(trim.axes,))
    axes = mapped.as_axes(axis_name)
    return Settings(fun, microbatch_size, batch, batch_axes, keys, axes, **options)


def _check_trim(trim: object, size: int | None, options: Mapping[str, object]) -> None:
    if not isinstance(trim, Trim):
        raise TypeError(
            f"`trim` is {checks.describe(trim)}. Pass "
            "`jaccum.Trim(lambda batch: batch['mask'])`."
        )
    if size is None:
        problem = (
            "needs a `microbatch_size`, which counts rows of full length. Pass one"
        )
    elif options.get("transform") is not None:
        problem = (
            "changes which rows share a microbatch, and so what `transform` would see. "
            "Leave that out"
        )
    elif "stack" in jax.tree.leaves(options["aux_reduction"]):
        problem = (
            "has a number of microbatches that depends on the data, so 'stack' has no "
            "shape. Use 'concat' with one entry for each row"
        )
    else:
        return
    raise ValueError(f"`trim` {problem}, or leave `trim` out.")


def _is_sequence(x: Leaf) -> bool:
    return isinstance(x, Sequence) and not isinstance(x, str)


def _as_tuple(entries: Leaf) -> tuple[Argument, ...]:
    return tuple(entries) if _is_sequence(entries) else (entries,)


def _batch_axes(given: Prefix, batch_argnums: _Arguments) -> tuple[Prefix, ...]:
    """One prefix tree for each batch argument."""
    for path, axis in jax.tree.leaves_with_path(given):
        if isinstance(axis, bool) or not isinstance(axis, numbers.Integral):
            raise TypeError(
                f"{checks.leaf_name('batch_axes', path)} is {checks.describe(axis)}. "
                "Pass the axis of the rows as an int, or None for a leaf that has none."
            )
    given, count = jax.tree.map(operator.index, given), len(_as_tuple(batch_argnums))
    if not _is_sequence(batch_argnums) or given is None or isinstance(given, int):
        return (given,) * count
    if not _is_sequence(given) or len(given) != count:
        raise ValueError(
            f"`batch_axes` is {given}, but `batch_argnums` is a sequence of {count}. "
            "Pass one axis for all, or a tuple with an entry for each argument."
        )
    return tuple(given)
