"""Takes the trained leaves out of the caller's parameters, and puts them back."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from jaccum._base import checks
from jaccum._base.types import Path, Tree


def floats(params: Tree) -> Tree:
    """`params`, with `None` for the leaves that are not floating-point arrays."""

    def keep(x: object) -> object:
        if checks.is_array(x) or isinstance(x, jax.ShapeDtypeStruct):
            return x if jnp.issubdtype(x.dtype, jnp.inexact) else None
        return None

    return jax.tree.map(keep, params)


def replace(tree: Tree, leaves: Mapping[Path, object]) -> Tree:
    return jax.tree.map_with_path(leaves.get, tree)


def merge(tree: Tree, changes: object) -> Tree:
    """`tree`, with the leaves that are not `None` in `changes`."""
    return replace(tree, dict(jax.tree.leaves_with_path(changes)))
