"""The public function: its contract, its checks and its compilation."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

from jax.typing import DTypeLike

from jaccum._base import checks, jit, mapped
from jaccum._base.mapped import AxisName
from jaccum._core.rules import ReduceOp
from jaccum._microbatch import mesh, outputs
from jaccum._microbatch.options import Options

_P = ParamSpec("_P")


def value_and_grad(
    fun: Callable[_P, Any],
    *,
    microbatch_size: int | None,
    has_aux: bool = False,
    batch_argnums: int | Sequence[int] = 1,
    key_argnums: int | Sequence[int] = (),
    state_argnum: int | None = None,
    reduction: ReduceOp | str = "mean",
    aux_reduction: Any = None,
    transform: Callable[[Any], Any] | None = None,
    dtype: DTypeLike | None = None,
    axis_name: AxisName = None,
    sparse: Any = None,
) -> Callable[_P, tuple[Any, Any]]:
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
        batch_argnums: The arguments whose leaves are split along axis 0.
        key_argnums: The arguments that hold random keys. These differ per microbatch
            and per replica.
        state_argnum: An argument that `fun` returns anew, which is carried from one
            microbatch to the next. Across replicas its floats are averaged, and the
            rest comes from replica 0.
        reduction: Whether a scalar loss is a mean or a sum over rows. A `Loss` says so
            itself.
        aux_reduction: A prefix tree of `"mean"`, `"sum"`, `"max"`, `"concat"` or `None`
            for `aux`. Without a rule a float scalar combines like the loss, and any
            other array is an error. A `Loss` always combines by its own weight.
        transform: Applied to each microbatch's gradient before it is weighted and
            added. For a sparse leaf it sees the values, with duplicates merged.
        dtype: The sum's dtype. By default at least float32.
        axis_name: Axes to reduce over, once, after the loop: mapped axes, or axes of
            the current mesh over which the parameters are replicated.
        sparse: A mask like `optax.masked`'s. Masked tables get `IndexedSlices`, and
            `fun` may only look up their rows.

    Returns:
        A function of `fun`'s arguments that returns `(value, grads)`. `value` has the
            form of `fun`'s result, and `grads` the dtypes of the parameters.

    Examples:
        >>> def loss(w, rows):
        ...     return jnp.mean(w * rows)
        >>> grad_fn = jaccum.value_and_grad(loss, microbatch_size=2)
        >>> value, grad = grad_fn(jnp.array(2.0), jnp.arange(1.0, 6.0))
        >>> float(value), float(grad)
        (6.0, 3.0)
    """
    if microbatch_size is not None:
        microbatch_size = checks.size("microbatch_size", microbatch_size)
    outputs.check_rules(aux_reduction, has_aux)
    options = Options(
        fun,
        microbatch_size,
        has_aux,
        _as_tuple(batch_argnums),
        _as_tuple(key_argnums),
        state_argnum,
        ReduceOp(reduction),
        aux_reduction,
        transform,
        checks.float_dtypes("dtype", dtype),
        mapped.as_axes(axis_name),
        sparse,
    )

    def microbatched(args: list[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        return mesh.run(options, args, kwargs)

    compiled = jit.Jitted(microbatched)

    @functools.wraps(fun, updated=())
    def wrapped(*args: _P.args, **kwargs: _P.kwargs) -> tuple[Any, Any]:
        if len(args) <= max(options.argnums):
            raise TypeError(
                f"Argument {max(options.argnums)} is named as a batch, keys or state, "
                f"but the call has only {len(args)} positional arguments. Pass these "
                "by position."
            )
        given = list(args)
        if state_argnum is not None:
            # A Python number in the state changes from one microbatch to the next.
            given[state_argnum] = jit.numbers_to_arrays(given[state_argnum])
        return compiled(given, kwargs)

    return wrapped


def _as_tuple(argnums: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(argnums) if isinstance(argnums, Sequence) else (argnums,)
