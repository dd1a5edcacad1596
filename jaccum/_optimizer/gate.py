"""Running the inner optimizer on closing calls only, without spare buffers.

Speed here is decided by XLA's buffer assignment. `tests/test_compiled.py` holds the
temporaries, and `benchmarks/optimizer.py` the times.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaccum._base import mapped
from jaccum._base.arrays import vary_like
from jaccum._core import sums as _sums
from jaccum._rows.buffer import is_buffer
from jaccum._rows.slices import is_slices


def gate(
    run: Array,
    close: Callable[[], tuple[Any, Any]],
    sums: Any,
    kept: Any,
    varying: frozenset[Any],
) -> tuple[Any, Any, Any]:
    """Computes `updates, kept = close()` if `run`, and otherwise zeros and `kept`.

    A conditional that returns updates, sums and state needs a third set of
    parameter-sized buffers, and fills them on idle calls too. So an update leaves in
    the buffer of its sum, which is about to be cleared, and the idle branch is the
    identity. The selects that tell the two apart fuse into whatever reads them.

    Args:
        run: Whether to call `close`.
        close: Returns the updates and the new `kept`.
        sums: The accumulator's sums.
        kept: What an idle call leaves as it is.
        varying: The checked axes over which the updates may be typed as varying.

    Returns:
        `(updates, sums, kept)`. If `run`, the caller has to clear `sums`.
    """
    close = jax.jit(close)  # Traced once, for both its types and its branch.
    update_types, kept_types = jax.eval_shape(close)
    types, update_structure = jax.tree.flatten(update_types, is_slices)
    totals, sum_structure = jax.tree.flatten(sums, is_buffer)
    riders = {
        i
        for i, update in enumerate(types)
        if update_structure == sum_structure and _fits(update, totals[i], varying)
    }

    def closing() -> Any:
        updates, new = close()
        carried = jax.tree.leaves(updates, is_slices)
        stored = _after(new, run, [totals[i] for i in riders])
        for i in riders:
            update = carried[i].astype(totals[i].dtype)
            carried[i] = jnp.where(stored, update, totals[i])
        return carried, vary_like(new, kept)

    def idle() -> Any:
        carried = [
            totals[i] if i in riders else _sums.nothing_like(x)
            for i, x in enumerate(types)
        ]
        return carried, vary_like(kept, kept_types)

    # An optimizer that cannot work in place, such as Lion, needs copies, and XLA puts
    # them in the idle branch. The second conditional gives them one that never runs.
    carried, kept = lax.cond(run, lambda: lax.cond(run, closing, idle), idle)
    for i in riders:
        totals[i] = carried[i]
        carried[i] = jnp.where(run, carried[i], 0).astype(types[i].dtype)
    return update_structure.unflatten(carried), sum_structure.unflatten(totals), kept


def _after(state: Any, true: Array, sums: list[Any]) -> Any:
    """`True`, but not before XLA has stored the leaves of `state` that are like `sums`.

    Lion's update and new momentum each read what the other overwrites. In no set order
    XLA's CPU back end copies both; with the state first, one copy is enough. A branch
    that never runs sets that order for free, and unlike a barrier it survives fusion.
    """
    shapes = {total.shape for total in sums}
    leaves = [
        x
        for x in jax.tree.leaves(state)
        if x.shape in shapes and jnp.issubdtype(x.dtype, jnp.floating)
    ]
    axes = mapped.varying(leaves)
    if not leaves or any(not axes <= mapped.varying(total) for total in sums):
        return True

    def read() -> Array:
        return jnp.stack([x.sum() > 0 for x in leaves]).any()

    def yes() -> Array:
        return mapped.vary(jnp.array(True), axes)

    return lax.platform_dependent(cpu=lambda: lax.cond(true, yes, read), default=yes)


def _fits(update: Any, total: Any, varying: frozenset[Any]) -> bool:
    """Whether `update` comes out of `total`'s buffer with its value and type intact."""
    if is_slices(update) or is_buffer(total):
        return False
    own = mapped.varying(update)
    return (
        update.shape == total.shape
        and (update.dtype == total.dtype or _is_narrower(update.dtype, total.dtype))
        and jax.typeof(update).sharding.spec == jax.typeof(total).sharding.spec
        and own <= mapped.varying(total) <= own | varying
    )


def _is_narrower(a: Any, b: Any) -> bool:
    both_real = jnp.issubdtype(a, jnp.floating) and jnp.issubdtype(b, jnp.floating)
    return both_real and a.itemsize < b.itemsize
