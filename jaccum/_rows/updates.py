"""Adding updates to parameters, a table's touched rows alone."""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaccum._base import checks
from jaccum._base.arrays import promote
from jaccum._base.types import Leaf, Path, PyTree
from jaccum._rows import merging, slices
from jaccum._rows.slices import IndexedSlices, is_slices, is_sparse


def apply_updates(params: PyTree, updates: PyTree) -> PyTree:
    """Like `optax.apply_updates`, but an update may be `IndexedSlices` or `None`.

    In a donated step, a table's touched rows are changed in place.

    Args:
        params: The parameters.
        updates: A tree like `params`. `None` leaves its parameters as they are.

    Returns:
        The new parameters, in their own dtypes.

    Examples:
        >>> update = jaccum.IndexedSlices(jnp.ones(1), jnp.array([1]), (3,))
        >>> jaccum.apply_updates(jnp.zeros(3), update).tolist()
        [0.0, 1.0, 0.0]
    """

    def apply(path: Path, update: Leaf, param: Leaf) -> Leaf:
        if update is None or param is None:
            return param
        if not is_slices(update):
            return optax.apply_updates(param, slices.to_dense(update))
        name = checks.leaf_name("updates", path)
        slices.check_slices(name, update)
        if update.dense_shape != jnp.shape(param):
            raise ValueError(
                f"{name} has dense shape {update.dense_shape}, but its parameter has "
                f"shape {jnp.shape(param)}. Pass `table.shape` as `dense_shape`."
            )
        return _add_update(param, update)

    return jax.tree.map_with_path(
        apply, updates, params, is_leaf=lambda x: x is None or is_sparse(x)
    )


@jax.jit
def _add_update(table: Array, update: IndexedSlices) -> Array:
    if table.dtype == update.values.dtype and table.dtype.itemsize >= 4:
        return slices.add_rows(table, slices.canonical(update))
    # A narrow row is rounded once, after the whole update is added, as optax does.
    merged = merging.merge(update)
    dtype = promote(table.dtype, merged.values.dtype)
    old = merging.get_rows(table, merged.indices).astype(dtype)
    return merging.set_rows(table, merged.indices, old + merged.values.astype(dtype))
