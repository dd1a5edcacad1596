"""Adding updates to parameters, a table's touched rows alone."""

import jax
import optax
from jax import Array

from jaccum._base import checks
from jaccum._base.types import Path, Tree
from jaccum._rows import slices
from jaccum._rows.slices import Sparse, is_slices, is_sparse


def apply_updates(params: Tree, updates: object) -> Tree:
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

    def apply(
        path: Path, update: "Array | Sparse | None", param: Array | None
    ) -> object:
        if update is None or param is None:
            return param
        if not is_slices(update):
            return optax.apply_updates(param, slices.to_dense(update))
        return slices.add_update(checks.leaf_name("updates", path), param, update)

    return jax.tree.map_with_path(
        apply, updates, params, is_leaf=lambda x: x is None or is_sparse(x)
    )
