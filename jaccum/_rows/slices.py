"""`IndexedSlices`, the other sparse formats, and the way back to arrays."""

import dataclasses
import math
import operator
import sys
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, TypeAlias, TypeGuard, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import GetAttrKey
from jax.typing import ArrayLike

from jaccum._base import checks
from jaccum._base.arrays import along_rows, replicate
from jaccum._base.public import Public
from jaccum._base.types import PyTree
from jaccum._base.warn import warn
from jaccum._rows import scatter, tables

if TYPE_CHECKING:
    from jax.experimental.sparse import BCOO, BCSR

_LARGE = 100_000_000


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, init=False, eq=False)
class IndexedSlices(metaclass=Public):
    """The gradient of `table[indices]`, held as rows instead of as a table.

    Duplicates add, any order will do, and negative indices wrap. The index
    `dense_shape[0]` is padding. Other indices out of range are a `ValueError` in host
    data, and are ignored on the device.

    Attributes:
        values: The rows, of shape `indices.shape + dense_shape[1:]`.
        indices: Integers that say which row of the table each belongs to.
        dense_shape: The table's shape. It is static.

    Examples:
        >>> grad = jaccum.IndexedSlices(jnp.ones(3), jnp.array([2, 0, 2]), (4,))
        >>> jaccum.densify(grad).tolist()
        [1.0, 0.0, 2.0, 0.0]
    """

    values: Array
    indices: Array
    dense_shape: tuple[int, ...]

    def __init__(
        self,
        values: ArrayLike | Sequence[object],
        indices: ArrayLike | Sequence[object],
        dense_shape: Sequence[int],
    ) -> None:
        try:
            shape = tuple(operator.index(n) for n in dense_shape)
        except TypeError:
            raise TypeError(
                f"`dense_shape` is {dense_shape!r}, but must be a sequence of static "
                "ints. Pass `table.shape`."
            ) from None
        if not shape or min(shape) < 0:
            raise ValueError(
                f"`dense_shape` is {shape}, which has no rows. Pass `table.shape`."
            )
        if isinstance(values, list | tuple):
            values = np.asarray(values)
        if isinstance(indices, list | tuple):
            indices = np.asarray(indices, None if indices else np.int32)
        vars(self).update(values=values, indices=indices, dense_shape=shape)

    __array_ufunc__ = None  # Makes NumPy leave `table + slices` to `__radd__`.

    def __radd__(self, table: object) -> Array:
        """`table + slices`: how `optax.apply_updates` and `nnx.Optimizer` apply one."""
        if not checks.is_array(table):
            return NotImplemented
        return add_update("updates", table, self)

    def with_values(self, values: Array) -> "IndexedSlices":
        return IndexedSlices(values, self.indices, self.dense_shape)

    def tree_flatten_with_keys(
        self,
    ) -> tuple[list[tuple[Hashable, object]], tuple[int, ...]]:
        fields = [(GetAttrKey(k), getattr(self, k)) for k in ("values", "indices")]
        return fields, self.dense_shape

    @classmethod
    def tree_unflatten(
        cls, shape: tuple[int, ...], leaves: Sequence[object]
    ) -> "IndexedSlices":
        # JAX puts arbitrary objects in the leaves, so this bypasses `__init__`.
        self = object.__new__(cls)
        vars(self).update(values=leaves[0], indices=leaves[1], dense_shape=shape)
        return self


Sparse: TypeAlias = "IndexedSlices | BCOO | BCSR"


def is_slices(x: object) -> TypeGuard[IndexedSlices]:
    return isinstance(x, IndexedSlices)


def is_sparse(x: object) -> TypeGuard[Sparse]:
    # Whoever holds a matrix has imported its module. That needs SciPy, and we do not.
    module = sys.modules.get("jax.experimental.sparse")
    matrices = getattr(module, "BCOO", ()), getattr(module, "BCSR", ())
    return isinstance(x, (IndexedSlices, *matrices))


def shape_of(x: object) -> tuple[int, ...]:
    """The dense shape of a dense or sparse leaf."""
    return x.dense_shape if is_slices(x) else tuple(getattr(x, "shape", ()))


def dtype_of(x: object) -> np.dtype:
    """The dtype that a dense or sparse leaf has on the device."""
    x = x.values if is_slices(x) else x
    return jax.dtypes.canonicalize_dtype(getattr(x, "dtype", type(x)))


def check_slices(name: str, slices: IndexedSlices) -> None:
    """Checks dtypes and shapes, and the range of indices that are on the host."""
    values, indices, shape = slices.values, slices.indices, slices.dense_shape
    if not (
        checks.is_numeric(indices) and jnp.issubdtype(dtype_of(indices), jnp.integer)
    ):
        raise TypeError(
            f"{name}.indices is {checks.describe(indices)}, but must hold integers. "
            "A plain optax transformation takes indices for gradients: wrap it in "
            "`jaccum.lazy`, or call `jaccum.densify` first."
        )
    if not checks.is_numeric(values):
        raise TypeError(
            f"{name}.values is {checks.describe(values)}. Pass an array of numbers."
        )
    expected = np.shape(indices) + shape[1:]
    if np.shape(values) != expected:
        raise ValueError(
            f"{name}.values has shape {np.shape(values)}, but indices of shape "
            f"{np.shape(indices)} into a table of shape {shape} need {expected}. "
            "Pass one row for each index."
        )
    if checks.on_host(indices) and np.size(indices):
        for index in (int(np.min(indices)), int(np.max(indices))):
            if abs(index) > shape[0]:
                raise ValueError(
                    f"{name}.indices holds {index}, which is out of range for "
                    f"{shape[0]} rows. Check `dense_shape`, and use {shape[0]} for "
                    "padding."
                )


def check_all_slices(root: str, tree: object) -> None:
    for path, leaf in jax.tree.leaves_with_path(tree, is_slices):
        if is_slices(leaf):
            check_slices(checks.leaf_name(root, path), leaf)


def widen(indices: ArrayLike) -> Array:
    """Makes indices wide enough to be compared with any number of rows."""
    indices = jnp.asarray(indices)
    return indices.astype(jnp.int32) if indices.dtype.itemsize < 4 else indices


def canonical(leaf: Sparse) -> IndexedSlices:
    """Gives flat int32 indices that are in range, or padding with zero values."""
    slices = leaf if isinstance(leaf, IndexedSlices) else _from_matrix(leaf)
    shape, num_rows = slices.dense_shape, slices.dense_shape[0]
    indices = replicate(widen(slices.indices)).reshape(-1)
    values = replicate(jnp.asarray(slices.values)).reshape(indices.size, *shape[1:])
    indices = jnp.where(indices < 0, indices + num_rows, indices)
    valid = (indices >= 0) & (indices < num_rows)
    return keep_rows(IndexedSlices(values, indices.astype(jnp.int32), shape), valid)


def keep_rows(slices: IndexedSlices, keep: ArrayLike) -> IndexedSlices:
    """Turns flat rows into padding, except where `keep` (one flag, or one a row)."""
    values, shape = slices.values, slices.dense_shape
    return IndexedSlices(
        jnp.where(along_rows(keep, values), values, jnp.zeros((), values.dtype)),
        jnp.where(keep, slices.indices, shape[0]),
        shape,
    )


def pad(slices: IndexedSlices, count: int) -> IndexedSlices:
    """Appends padding to flat rows, until there are `count`."""
    values, shape = slices.values, slices.dense_shape
    extra = count - slices.indices.size
    if not extra:
        return slices
    return IndexedSlices(
        jnp.pad(values, [(0, extra)] + [(0, 0)] * (values.ndim - 1)),
        jnp.pad(slices.indices, (0, extra), constant_values=shape[0]),
        shape,
    )


def _from_matrix(matrix: "BCOO | BCSR") -> IndexedSlices:
    """Gives each stored entry a row of its own."""
    from jax.experimental.sparse import BCSR

    coo = matrix.to_bcoo() if isinstance(matrix, BCSR) else matrix
    if coo.n_batch or not coo.n_sparse:
        coo = coo.update_layout(
            n_batch=0,
            n_dense=min(coo.n_dense, coo.ndim - 1),
            on_inefficient=None,  # pyright: ignore[reportArgumentType] - documented
        )
    rows, *columns = coo.indices.T
    values = jnp.zeros((coo.nse, *coo.shape[1:]), coo.dtype)
    values = values.at[(jnp.arange(coo.nse), *columns)].set(coo.data, mode="drop")
    return IndexedSlices(values, rows, coo.shape)


def add_rows(table: Array, slices: IndexedSlices) -> Array:
    """Adds canonical `slices` to `table`."""
    return scatter.add(table, slices.indices, slices.values)


def add_update(name: str, table: ArrayLike, update: IndexedSlices) -> Array:
    """Checks the update of a parameter, and adds it."""
    check_slices(name, update)
    if update.dense_shape != jnp.shape(table):
        raise ValueError(
            f"{name} has dense shape {update.dense_shape}, but its parameter has "
            f"shape {jnp.shape(table)}. Pass `table.shape` as `dense_shape`."
        )
    return _add_update(table, update)


@jax.jit
def _add_update(table: Array, update: IndexedSlices) -> Array:
    rows = canonical(update)
    return tables.add_update(table, rows.indices, rows.values)


def to_dense(leaf: "Array | Sparse") -> Array:
    return _to_dense(leaf) if is_sparse(leaf) else cast(Array, leaf)


@jax.jit
def _to_dense(leaf: Sparse) -> Array:
    if not isinstance(leaf, IndexedSlices):
        return leaf.todense()
    rows = canonical(leaf)
    dtype = rows.values.dtype
    # Duplicates add up in at least float32, like every other sum of gradients.
    narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    table = jnp.zeros(rows.dense_shape, jnp.float32 if narrow else dtype)
    return add_rows(table, rows).astype(dtype)


def densify(tree: object) -> PyTree:
    """Turns every `IndexedSlices`, `BCOO` and `BCSR` leaf into an array.

    It warns when an array has 100,000,000 elements or more.

    Args:
        tree: Any pytree.

    Returns:
        The same tree, in which every other leaf is the same object.

    Examples:
        >>> rows = jaccum.IndexedSlices(jnp.ones((1, 2)), jnp.array([-1]), (2, 2))
        >>> jaccum.densify({"table": rows})["table"].tolist()
        [[0.0, 0.0], [1.0, 1.0]]
    """
    check_all_slices("tree", tree)
    for path, leaf in jax.tree.leaves_with_path(tree, is_sparse):
        if is_sparse(leaf) and (size := math.prod(shape_of(leaf))) >= _LARGE:
            warn(
                f"Densifying {checks.leaf_name('tree', path)} makes an array of "
                f"{size:,} elements. `jaccum.lazy` and `max_rows` keep it sparse."
            )
    return jax.tree.map(to_dense, tree, is_leaf=is_sparse)


Gradient = Array | IndexedSlices
