"""Merging the duplicate rows of sparse gradients."""

import jax
import jax.numpy as jnp

from jaccum._base.arrays import replicate
from jaccum._base.types import Tree
from jaccum._rows import tables
from jaccum._rows.slices import IndexedSlices, Sparse, canonical, is_sparse


def merge(leaf: Sparse) -> IndexedSlices:
    """Adds up a sparse leaf's duplicates. Rows come out sorted, unique and padded."""
    rows = canonical(leaf)
    indices, values = tables.merge(rows.indices, rows.values, rows.dense_shape[0])
    return IndexedSlices(values, indices, rows.dense_shape)


def join(parts: list[IndexedSlices], shape: tuple[int, ...]) -> IndexedSlices:
    """Flattens and concatenates slices of a table of the given shape."""
    values = [replicate(x.values).reshape(x.indices.size, *shape[1:]) for x in parts]
    indices = [x.indices.reshape(-1) for x in parts]
    return IndexedSlices(jnp.concatenate(values), jnp.concatenate(indices), shape)


def values_only(grads: Tree) -> Tree:
    """Replaces sparse leaves by their merged rows, whose norms are the dense ones."""
    return jax.tree.map(
        lambda x: merge(x).values if is_sparse(x) else x, grads, is_leaf=is_sparse
    )
