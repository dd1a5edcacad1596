"""Matching a gradient to its sum, leaf by leaf, or saying why it does not match."""

from collections.abc import Hashable
from typing import NoReturn

import jax
import jax.numpy as jnp

from jaccum._base import checks, mapped
from jaccum._base.checks import leaf_name, leaf_names
from jaccum._base.types import PyTree
from jaccum._core.sums import LeafSum, is_total
from jaccum._rows import slices
from jaccum._rows.buffer import is_buffer


def _is_leaf(x: object) -> bool:
    return x is None or slices.is_sparse(x)


def _is_nothing(x: object) -> bool:
    return x is None or (checks.is_array(x) and x.dtype == jax.dtypes.float0)


def _is_like(grad: object, total: LeafSum) -> bool:
    """The usual case, which needs no closer look."""
    return (
        isinstance(grad, jax.Array)
        and isinstance(total, jax.Array | jax.ShapeDtypeStruct)
        and (grad.shape, grad.dtype) == (total.shape, total.dtype)
    )


def align(sums: object, grads: object, *, weightless: bool = False) -> PyTree:
    """Checks `grads`, and gives one gradient or `None` for each leaf of `sums`.

    A `weightless` gradient is known to add nothing, so dense zeros may stand in for a
    buffered leaf's rows.
    """
    leaves, structure = jax.tree.flatten_with_path(grads, _is_leaf)
    try:
        subtrees = structure.flatten_up_to(sums)
    except (TypeError, ValueError):
        _refuse_structure(sums, grads)
    aligned = []
    for (path, grad), total in zip(leaves, subtrees, strict=True):
        if _is_nothing(grad):
            aligned += [None] * len(jax.tree.leaves(total, is_total))
        elif total is None:
            raise ValueError(
                f"{leaf_name('grads', path)} is unexpected: it was None or frozen when "
                "the state was made, and has no sum. Pass None for it, or take the "
                "sums from a new `init`."
            )
        elif not (is_total(total) or jax.tree_util.all_leaves([total])):
            _refuse_structure(sums, grads)
        elif _is_like(grad, total):
            aligned.append(grad)
        elif weightless and is_buffer(total) and checks.is_array(grad):
            aligned.append(None)
        else:
            _check_leaf(leaf_name("grads", path), grad, total)
            aligned.append(grad)
    return jax.tree.structure(sums, is_total).unflatten(aligned)


def _refuse_structure(sums: object, grads: object) -> NoReturn:
    expected = leaf_names("grads", sums, is_total)
    given = leaf_names("grads", grads, slices.is_sparse)
    offered = set(leaf_names("grads", grads, _is_leaf))
    missing = [name for name in expected if name not in offered]
    extra = sorted(set(given) - set(expected))
    found = [
        f"{label} {', '.join(names[:5])}{', ...' if len(names) > 5 else ''}"
        for label, names in (("missing", missing), ("unexpected", extra))
        if names
    ]
    problem = "; ".join(found) or (
        f"expected {jax.tree.structure(sums, is_total)}, "
        f"got {jax.tree.structure(grads, slices.is_sparse)}"
    )
    raise ValueError(
        f"`grads` does not have the structure of its sum: {problem}.\nPass a tree "
        "like the `params` given to `init`, with None for a leaf that has no gradient."
    ) from None


def _check_leaf(name: str, grad: object, total: LeafSum) -> None:
    if slices.is_slices(grad):
        slices.check_slices(name, grad)
    elif not slices.is_sparse(grad):
        if not checks.is_numeric(grad) or slices.dtype_of(grad) == jnp.bool_:
            raise TypeError(
                f"{name} is {checks.describe(grad)}, which is not a gradient. Pass "
                "an array of numbers, `IndexedSlices`, `BCOO`, `BCSR` or None."
            )
        if is_buffer(total):
            raise TypeError(
                f"{name} is dense, but `max_rows` sums it in a buffer of rows. Pass "
                "`IndexedSlices` (see `jaccum.value_and_grad(sparse=...)`), or set "
                "its `max_rows` to None."
            )
    shape = slices.shape_of(grad)
    if shape != total.shape:
        remedy = (
            "If axis 0 holds one gradient per example, average over it first."
            if shape[1:] == total.shape
            else "Nothing broadcasts: match the `params` given to `init`."
        )
        raise ValueError(
            f"{name} has shape {shape}, but its sum has shape {total.shape}.\n{remedy}"
        )
    if slices.dtype_of(grad).kind == "c" and total.dtype.kind != "c":
        raise TypeError(
            f"{name} is complex, but its sum has dtype {total.dtype}. Give `init` a "
            "complex parameter, or pass the real part."
        )


def refuse_presummed(
    grads: object, axes: frozenset[Hashable], sums: object = None
) -> None:
    """Refuses a gradient that `shard_map` types as the same on all replicas.

    Each leaf has to vary over `axes`, and over those of its leaf in `sums`.
    """
    totals = dict(jax.tree.leaves_with_path(sums, is_total))
    for path, grad in jax.tree.leaves_with_path(grads, slices.is_sparse):
        required = axes | mapped.varying(totals.get(path))
        if required and (missing := sorted(required - mapped.varying(grad), key=str)):
            axis = missing[0] if len(missing) == 1 else tuple(missing)
            raise ValueError(
                f"{leaf_name('grads', path)} does not vary over {axis!r}, but its sum "
                "is per replica. Under `shard_map`, the gradient of replicated "
                "parameters is already summed over replicas, and would be summed "
                "twice.\nDifferentiate with respect to "
                f'`jax.lax.pcast(params, {axis!r}, to="varying")` instead.'
            )
