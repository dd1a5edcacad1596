"""`fit_microbatch_size`: the largest size that fits, found by compiling."""

import re
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
from jax.stages import Compiled, Lowered

from jaccum._base import checks

# JAX has no class for this error. A GPU's autotuner allocates while it compiles, and
# may report a failure under another status code, so the words are all that is left.
_OUT_OF_MEMORY = re.compile(
    r"resource.exhausted|out.of.memory|(failed|unable) to allocate|alloc_failed",
    re.IGNORECASE,
)


def fit_microbatch_size(
    lower: Callable[[int], Lowered],
    sizes: Iterable[int],
    *,
    memory: float | None = None,
) -> int:
    """Finds the largest of `sizes` whose program fits one device's memory.

    It compiles a few sizes, by bisection, and runs none, so it cannot run out of
    memory. It assumes that memory grows with the size; the one it returns always fits.

    A program needs its arguments, results, temporaries and code, with donated buffers
    counted once. Other arrays that you keep on the device are not counted: pass a
    smaller `memory` to leave room for them.

    Args:
        lower: A function from a size to a lowered program, as `jax.jit(f).lower(...)`
            gives. Its arguments may be `ShapeDtypeStruct`s, and its device need not be
            there.
        sizes: The sizes to choose from, in any order.
        memory: The bytes that one device may use. By default, the limit that the
            program's device reports. A CPU reports none.

    Returns:
        One of `sizes`.

    Raises:
        ValueError: If none fits, or if there is no limit to go by.

    Examples:
        >>> def loss(w, x):
        ...     return jnp.tanh(jnp.outer(x, w) @ jnp.outer(w, w)).mean()
        >>> def lower(size):
        ...     grad_fn = jaccum.value_and_grad(loss, microbatch_size=size)
        ...     return jax.jit(grad_fn).lower(jnp.ones(256), jnp.ones(16384))
        >>> jaccum.fit_microbatch_size(lower, [16, 256, 4096], memory=4 * 2**20)
        256
    """
    candidates = _check_sizes(sizes)
    if not callable(lower):
        raise TypeError(
            f"`lower` is {checks.describe(lower)}. Pass a function from a size to a "
            "lowered program."
        )
    if memory is not None:
        checks.scalar("memory", memory, "a number of bytes", jnp.integer, jnp.floating)
        if not memory > 0:
            raise ValueError(f"`memory` is {memory}. Pass a positive number of bytes.")

    best, shortfall = None, ""
    while candidates:
        middle = len(candidates) // 2
        size = candidates[middle]
        shortfall = _shortfall(lower, size, memory)
        if shortfall is None:
            best, candidates = size, candidates[middle + 1 :]
        else:
            candidates = candidates[:middle]
    if best is None:
        raise ValueError(
            f"No microbatch size fits. {shortfall}\nOffer smaller sizes, donate the "
            "parameters and the optimizer's state, use `jax.checkpoint`, or shard the "
            "model."
        )
    return best


def _check_sizes(sizes: Iterable[int]) -> list[int]:
    if not isinstance(sizes, Iterable):
        raise TypeError(
            f"`sizes` is {checks.describe(sizes)}. Pass a list, such as [1, 2, 4, 8]."
        )
    given = sizes.tolist() if isinstance(sizes, jax.Array) else sizes
    checked = {checks.size(f"sizes[{i}]", size) for i, size in enumerate(given)}
    if not checked:
        raise ValueError("`sizes` is empty. Pass a list, such as [1, 2, 4, 8].")
    return sorted(checked)


def _shortfall(
    lower: Callable[[int], Lowered], size: int, memory: float | None
) -> str | None:
    """Says why the program for `size` does not fit, or gives `None` if it does."""
    lowered = lower(size)
    if not hasattr(lowered, "compile"):
        raise TypeError(
            f"`lower({size})` is {checks.describe(lowered)}. Return a lowered program, "
            "such as `jax.jit(f).lower(*args)`."
        )
    try:
        compiled = lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        if not _OUT_OF_MEMORY.search(str(error)):
            raise
        return f"At size {size} the compiler says: {str(error).splitlines()[0]}"
    needed = _peak(compiled)
    limit = _limit(compiled) if memory is None else memory
    if limit is None:
        raise ValueError(
            f"Size {size} needs {_spell(needed)}, but its device reports no memory "
            "limit. Pass `memory`, the bytes that one device may use."
        )
    if needed <= limit:
        return None
    return f"Size {size} needs {_spell(needed)}, and the limit is {_spell(limit)}."


def _peak(compiled: Compiled) -> int:
    """The bytes that one device holds while the program runs."""
    stats = compiled.memory_analysis()
    if stats is None:
        raise ValueError(
            "This back end does not report the memory of a compiled program, so "
            "`fit_microbatch_size` cannot work on it. Choose the size by hand."
        )
    return (
        stats.argument_size_in_bytes
        + stats.output_size_in_bytes
        - stats.alias_size_in_bytes
        + stats.temp_size_in_bytes
        + stats.generated_code_size_in_bytes
    )


def _limit(compiled: Compiled) -> int | None:
    """The smallest limit that one of the program's devices reports."""
    shardings = jax.tree.leaves((compiled.input_shardings, compiled.output_shardings))
    limits = []
    for device in {d for sharding in shardings for d in sharding.device_set}:
        try:
            stats = device.memory_stats() or {}
        except jax.errors.JaxRuntimeError:  # It is another host's, or is not there.
            continue
        limits.append(stats.get("bytes_limit"))
    return min(filter(None, limits), default=None)


def _spell(count: float) -> str:
    return f"{int(count):,} bytes ({count / 2**30:.3g} GiB)"
