"""Mapped axes, and the types that `shard_map`'s checks give to values."""

from collections.abc import Callable, Hashable, Iterable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray, Tracer
from jax.typing import ArrayLike, DTypeLike

from jaccum._base.types import (
    Axes,
    AxisName,
    PyTree,
    Shaped,
    Tree,
)


def as_axes(axis_name: AxisName) -> Axes:
    if axis_name is None:
        return ()
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def is_bound(axis: Hashable) -> bool:
    try:
        lax.axis_size(axis)
    except NameError:
        return False
    return True


def bound_axes(axis_name: AxisName) -> Axes:
    """Returns the axes as a tuple, and insists that the caller is mapped over them."""
    axes = as_axes(axis_name)
    for axis in axes:
        if not is_bound(axis):
            raise ValueError(
                f"axis_name={axis!r} is not a mapped axis here. Make this call inside "
                "a `pmap`, `shard_map` or `vmap` with that axis name, or leave "
                "`axis_name` out: under plain `jit` gradients are already global."
            )
    return axes


def in_shard_map() -> bool:
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def type_of(x: Shaped) -> ShapedArray:
    return x if isinstance(x, ShapedArray) else jax.typeof(x)


def varying(tree: object) -> frozenset[Hashable]:
    """The axes over which some leaf is typed as differing between replicas."""
    return frozenset().union(
        *(
            type_of(x).manual_axis_type.varying
            for x in jax.tree.leaves(tree)
            if isinstance(x, Tracer | ShapedArray | jax.ShapeDtypeStruct)
        )
    )


def checked(axes: Axes) -> frozenset[Hashable]:
    """Those of `axes` that belong to a `shard_map` with its checks on."""
    return varying([lax.axis_index(axis) for axis in axes if is_bound(axis)])


def vary(tree: Tree, axes: Iterable[Hashable]) -> Tree:
    """Types every leaf as differing over the checked `axes`. It costs nothing."""
    axes = frozenset(axes)

    def cast(x: Array) -> PyTree:
        missing = tuple(sorted(axes - varying(x), key=str))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(cast, tree)


def psum(tree: Tree, axes: Axes) -> Tree:
    if not axes:
        return tree
    return add_up(lambda x: lax.psum(x, axes), vary(tree, checked(axes)))


def add_up(collective: Callable[[Tree], Tree], tree: Tree) -> Tree:
    """Runs a collective that adds.

    XLA's CPU back end adds bfloat16 in float32 anyway, but aborts if it has to convert
    in a `shard_map` over some axes of a mesh. `test_a_bfloat16_sum_crosses_beside_a_
    model_axis` notices.
    """

    def is_narrow(x: object) -> bool:
        return getattr(x, "dtype", None) == jnp.bfloat16

    def widened(tree: Tree) -> Tree:
        wide = jax.tree.map(lambda x: x.astype("float32") if is_narrow(x) else x, tree)
        return jax.tree.map(
            lambda x, y: y.astype(x.dtype) if is_narrow(x) else y,
            tree,
            collective(wide),
        )

    if not any(map(is_narrow, jax.tree.leaves(tree))):
        return collective(tree)
    return lax.platform_dependent(tree, cpu=widened, default=collective)


def psum_scalars(scalars: list[ArrayLike], dtype: DTypeLike, axes: Axes) -> list[Array]:
    """Sums scalars over replicas as `dtype`, all in one collective."""
    arrays = [jnp.asarray(x).astype(dtype) for x in scalars]
    return list(psum(jnp.stack(arrays), axes)) if axes else arrays


def concatenate(tree: Tree, axes: Axes) -> Tree:
    """Joins the replicas' leaves along axis 0. Every replica gets the result."""
    for axis in reversed(axes):
        checks = checked((axis,))
        to = "invarying" if checks else "varying"
        tree = lax.all_gather(vary(tree, checks), axis, tiled=True, to=to)
    return tree


def first(x: Array, axes: Axes) -> Array:
    """Replica 0's value of an array."""
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        data = first(jax.random.key_data(x), axes)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    mine = jnp.where(lax.axis_index(axes) == 0, x, jnp.zeros_like(x))
    return psum(mine, axes).astype(x.dtype)
