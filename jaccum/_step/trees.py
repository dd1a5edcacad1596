"""Takes the trained leaves out of the caller's parameters, and puts them back."""

import jax
import jax.numpy as jnp

from jaccum._base import checks
from jaccum._base.types import Leaf, PyTree


def floats(params: PyTree) -> PyTree:
    """`params`, with `None` for the leaves that are not floating-point arrays."""

    def keep(x: Leaf) -> Leaf:
        shaped = checks.is_array(x) or isinstance(x, jax.ShapeDtypeStruct)
        return x if shaped and jnp.issubdtype(x.dtype, jnp.inexact) else None

    return jax.tree.map(keep, params)


def merge(tree: PyTree, changes: PyTree) -> PyTree:
    """`tree`, with the leaves that are not `None` in `changes`."""
    by_path = dict(jax.tree.leaves_with_path(changes))
    return jax.tree.map_with_path(by_path.get, tree)
