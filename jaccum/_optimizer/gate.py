"""Running the inner optimizer on closing calls only, without spare buffers.

Speed here is decided by XLA's buffer assignment. `tests/optimizer/test_compiled.py`
holds the CPU's temporaries, and `benchmarks/optimizer.py` its times.
"""

from collections.abc import Callable, Hashable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaccum._base import mapped
from jaccum._base.arrays import vary_like
from jaccum._base.types import Shaped, Tree
from jaccum._core import sums as _sums
from jaccum._core.sums import LeafSum
from jaccum._jaxpr import jaxprs
from jaccum._rows.slices import is_slices

_Sums = TypeVar("_Sums")
_Kept = TypeVar("_Kept")
_Updates = TypeVar("_Updates")


def replace(
    run: Array,
    join: Callable[[_Sums], object],
    divide: Callable[[_Sums], _Sums],
    close: Callable[[_Sums], _Kept],
    sums: _Sums,
    kept: _Kept,
) -> tuple[_Sums, _Kept]:
    """If `run`, clears `sums` and replaces `kept`. Otherwise it touches neither.

    Args:
        run: Whether to call `close`.
        join: Makes one sum of all replicas' `sums`.
        divide: Divides sums by their weight.
        close: From the joined and divided sums, returns the new `kept`.
        sums: The accumulator's sums.
        kept: What an idle call leaves as it is.
    """
    # A CPU would store the quotient in a temporary, so it divides first, in place.
    sums = vary_like(sums, jax.eval_shape(divide, sums))
    sums = lax.platform_dependent(
        sums, cpu=lambda x: _branch(run, lambda: divide(x), lambda: x), default=_same
    )

    @jax.jit  # Traced once, for both its types and its branch.
    def closing() -> tuple[_Sums, _Kept]:
        new = close(lax.platform_dependent(join(sums), cpu=_same, default=divide))
        dense = [
            x for x in jax.tree.leaves(sums, _sums.is_total) if isinstance(x, Array)
        ]
        # Fresh zeros would be copied into place, where a select is not.
        return _sums.clear(sums, run & _true_after(new, run, dense)), vary_like(
            new, kept
        )

    types = jax.eval_shape(closing)
    return _branch(run, closing, lambda: vary_like((sums, kept), types))


def emit(
    run: Array,
    add: Callable[[_Sums], _Sums],
    divide: Callable[[_Sums], _Sums],
    close: Callable[[_Sums], tuple[_Updates, _Kept]],
    sums: _Sums,
    kept: _Kept,
    varying: frozenset[Hashable],
) -> tuple[_Updates, _Sums, _Kept]:
    """Adds a gradient, and returns the window's updates if `run`, and else zeros.

    A conditional that returns updates, sums and state needs a third set of
    parameter-sized buffers, and fills them on idle calls too. So an update is returned
    in the buffer of its sum, which is about to be cleared, and the idle branch is the
    identity. The selects that tell the two apart fuse into whatever reads them.

    An accelerator adds after the conditional, where one kernel adds, clears and applies
    the updates: five passes over the parameters' size instead of nine. Its closing
    branch adds the gradient too. A CPU has no such kernel, and pays for every temporary
    in page faults, so it adds and divides first, in place.

    Args:
        run: Whether to call `close`.
        add: Adds this call's gradient to `sums`.
        divide: Divides `sums` by their weight if `run`.
        close: From the divided sums, returns the updates and the new `kept`.
        sums: The accumulator's sums.
        kept: What an idle call leaves as it is.
        varying: The checked axes over which the updates may be typed as varying.

    Returns:
        `(updates, sums, kept)`. If `run`, the caller has to clear `sums`.
    """
    # Each is traced once, however many back ends' branches call it.
    add, close = jax.jit(add), jax.jit(close)
    add_and_divide = jax.jit(lambda sums: divide(add(sums)))
    sums = vary_like(sums, jax.eval_shape(add_and_divide, sums))
    program, (update_types, kept_types) = jax.make_jaxpr(close, return_shape=True)(sums)
    before_branch: dict[str, Callable[[_Sums], _Sums]] = {"cpu": add_and_divide}
    if jaxprs.shrinks(jaxprs.program(program)):
        before_branch["cuda"] = _in_place(run, add_and_divide)
    sums = lax.platform_dependent(sums, default=_same, **before_branch)
    types, structure = jax.tree.flatten_with_path(update_types, is_slices)
    totals = dict(jax.tree.leaves_with_path(sums, _sums.is_total))
    reused = {
        i: totals[path]
        for i, (path, update) in enumerate(types)
        if path in totals and _fits(update, totals[path], varying)
    }

    def closing() -> tuple[list[Array], _Kept]:
        done = dict.fromkeys(before_branch, _same)
        updates, new = close(
            lax.platform_dependent(sums, default=add_and_divide, **done)
        )
        buffers = jax.tree.leaves(updates, is_slices)
        stored = _true_after(new, run, list(reused.values()))
        for i, total in reused.items():
            buffers[i] = jnp.where(stored, buffers[i].astype(total.dtype), total)
        return buffers, vary_like(new, kept)

    def idle() -> tuple[list[Array], _Kept]:
        buffers = [
            reused[i] if i in reused else _sums.nothing_like(update)
            for i, (_, update) in enumerate(types)
        ]
        return buffers, vary_like(kept, kept_types)

    buffers, kept = _branch(run, closing, idle)
    for i in reused:
        path, update = types[i]
        totals[path] = buffers[i]
        buffers[i] = jnp.where(run, buffers[i], 0).astype(update.dtype)
    sums = jax.tree.structure(sums, _sums.is_total).unflatten(totals.values())
    sums = lax.platform_dependent(sums, cpu=_same, default=add)
    return structure.unflatten(buffers), sums, kept


def discard(when: Array, sums: _Sums) -> _Sums:
    """Clears `sums` in a branch, so that other calls do not pass over them."""
    return _branch(when, lambda: _sums.clear(sums, when), lambda: sums)


def _same(tree: Tree) -> Tree:
    return tree


def _in_place(run: Array, change: Callable[[Tree], Tree]) -> Callable[[Tree], Tree]:
    """`change` if `run`, with its result stored in its argument's buffers.

    Where a gradient is read twice, as for its norm and then to be clipped, XLA stores
    it in between. A conditional of its own makes that the sum's buffer, and no
    temporary.
    """
    return lambda tree: lax.cond(~run, _same, change, tree)


def _branch(run: Array, closing: Callable[[], Tree], idle: Callable[[], Tree]) -> Tree:
    """`closing() if run else idle()`, arranged so that the idle side copies nothing.

    On a GPU, XLA copies the sums on every idle call unless that side comes second. On a
    CPU it has to come first, and an optimizer that cannot work in place, such as Lion,
    needs copies. The inner conditional gives them a branch that never runs.
    """
    idle = jax.jit(idle)  # Traced once, for all of its places.
    nested = jax.jit(lambda: lax.cond(run, closing, idle))
    return lax.platform_dependent(
        cpu=lambda: lax.cond(run, nested, idle),
        default=lambda: lax.cond(~run, idle, nested),
    )


def _true_after(state: object, true: Array, sums: list[Array]) -> ArrayLike:
    """`True`, but not before XLA has stored the leaves of `state` that are like `sums`.

    Lion's update and new momentum each read what the other overwrites. In no set order
    XLA's CPU back end copies both; with the state first, one copy is enough. A branch
    that never runs sets that order for free, and unlike a barrier it survives fusion.

    On a CPU it saves one gradient of temporaries in `train_step`, and over half of the
    time of Lion's window. `test_temporaries_do_not_exceed_the_peers` notices its loss.
    """
    shapes = {total.shape for total in sums}
    leaves = [
        x
        for x in jax.tree.leaves(state)
        if x.shape in shapes
        and jnp.issubdtype(x.dtype, jnp.floating)
        and jax.typeof(x).memory_space == jax.memory.Space.Device
    ]
    axes = mapped.varying(leaves)
    if not leaves or any(not axes <= mapped.varying(total) for total in sums):
        return True

    def read() -> Array:
        return jnp.stack([x.sum() > 0 for x in leaves]).any()

    def yes() -> Array:
        return mapped.vary(jnp.array(True), axes)

    return lax.platform_dependent(cpu=lambda: lax.cond(true, yes, read), default=yes)


def _fits(update: Shaped, total: LeafSum, varying: frozenset[Hashable]) -> bool:
    """Whether `update` comes out of `total`'s buffer with its value and type intact."""
    if is_slices(update) or _sums.is_total(total):
        return False
    own = mapped.varying(update)
    return (
        update.shape == total.shape
        and (update.dtype == total.dtype or _is_narrower(update.dtype, total.dtype))
        and jax.typeof(update).sharding.spec == jax.typeof(total).sharding.spec
        and own <= mapped.varying(total) <= own | varying
    )


def _is_narrower(a: np.dtype, b: np.dtype) -> bool:
    both_real = jnp.issubdtype(a, jnp.floating) and jnp.issubdtype(b, jnp.floating)
    return both_real and a.itemsize < b.itemsize
