"""What the inner optimizer is given, and what is kept of what it returns."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaccum._base import arrays, checks
from jaccum._base.types import Path, PyTree, Shaped, Tree
from jaccum._core import sums as _sums
from jaccum._optimizer.lazy import holds_lazy
from jaccum._optimizer.state import refuse_truncation
from jaccum._rows import slices
from jaccum._rows.slices import IndexedSlices


class Leaves(NamedTuple):
    """What is known of a gradient's leaves, by their paths.

    Attributes:
        params: Their parameters, as far as the caller gave them.
        dtypes: The dtypes of the gradients that came in.
        frozen: For each frozen leaf, something of its shape.
        depth: As in `lookahead.Trained`.
    """

    params: dict[Path, object]
    dtypes: dict[Path, np.dtype]
    frozen: dict[Path, Shaped]
    depth: int

    def integers(self) -> set[Path]:
        """The leaves that have no gradient because of their type."""
        return {
            path
            for path, x in self.params.items()
            if path not in self.dtypes
            and checks.is_numeric(x)
            and not jnp.issubdtype(slices.dtype_of(x), jnp.inexact)
        }

    def replace_untrained(
        self, updates: Tree, nothing: Callable[[object], object]
    ) -> Tree:
        """Keeps weight decay and momentum off frozen leaves, and off integers.

        Their updates become `nothing(x)`, for an `x` of the right type.
        """
        integers = self.integers()

        def replace(path: Path, update: object) -> object:
            if (path := path[self.depth :]) in integers:
                return nothing(self.params[path])
            return nothing(update) if path in self.frozen else update

        return jax.tree.map_with_path(replace, updates, is_leaf=slices.is_slices)


def is_slot(x: object) -> bool:
    """Whether `x` stands for one leaf in a tree of sums, where `None` is no sum."""
    return x is None or _sums.is_total(x)


def like_gradients(params: Tree, grads: object, depth: int) -> Tree:
    """Shards `params` as `grads`, where Explicit types would not let the two be added.

    A gradient that is sharded less than its parameter can be, and moves nothing.
    """
    by_path = dict(jax.tree.leaves_with_path(grads, _sums.is_total))

    def move(path: Path, x: Array) -> Array:
        grad = by_path.get(path[depth:], x)
        if not checks.is_array(grad) or jnp.shape(grad) != jnp.shape(x):
            return x
        pairs = zip(arrays.sharded_over(grad), arrays.sharded_over(x), strict=True)
        if all(wanted in ((), own) for wanted, own in pairs):
            return x
        sharding = jax.typeof(grad).sharding
        spec = jax.P(*arrays.partitions(sharding.spec))
        return jax.sharding.reshard(x, sharding.update(spec=spec))

    return jax.tree.map_with_path(move, params)


def gradient(total: object, leaves: Leaves, state: object) -> PyTree:
    """A window's finished gradient, in the dtypes that came in."""
    lazy = holds_lazy(state)

    def convert(
        path: Path, x: Array | IndexedSlices | None
    ) -> Array | IndexedSlices | None:
        like = leaves.frozen.get(path, x)
        if like is None:
            return None
        own = slices.dtype_of(like)
        known = [
            leaves.dtypes.get(path),
            getattr(leaves.params.get(path), "dtype", None),
        ]
        floats = [
            dtype
            for dtype in (*known, own, jnp.dtype("float32"))
            if dtype is not None and jnp.issubdtype(dtype, jnp.inexact)
        ]
        dtype = jax.dtypes.canonicalize_dtype(floats[0])
        dtype = own if own.kind == "c" and dtype.kind != "c" else dtype
        if x is None or path in leaves.frozen:
            sharding = arrays.explicit_sharding(like) if checks.is_array(like) else None
            zero = jnp.zeros((), dtype)
            return lax.broadcast(zero, slices.shape_of(like), out_sharding=sharding)
        if not isinstance(x, IndexedSlices):
            return x.astype(dtype)
        x = x.with_values(x.values.astype(dtype))
        return x if lazy else slices.to_dense(x)

    return jax.tree.map_with_path(
        convert, total, is_leaf=lambda x: x is None or slices.is_slices(x)
    )


def keep_types(new: Tree, old: object, leaves: Leaves) -> Tree:
    """Gives a new state the types of the old, as both sides of a conditional need."""
    if jax.tree.structure(new) != jax.tree.structure(old):
        raise ValueError(
            f"`inner` changed the structure of its state, from "
            f"{jax.tree.structure(old)} to {jax.tree.structure(new)}. It has to keep "
            "it. If a frozen leaf's gradient is None, pass `params` to `update`. In "
            "place of `optax.monitor`, whose state starts empty, use `optax.snapshot`."
        )
    unused = leaves.integers()
    pairs = zip(jax.tree.leaves_with_path(old), jax.tree.leaves(new), strict=True)
    for (path, was), now in pairs:
        if not any(path[i:] in unused for i in range(len(path) + 1)):
            refuse_truncation(path, was, now)
    return arrays.cast_like(new, old)
