"""Optimizers and updates that touch only the rows that have a gradient."""

import logging
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaccum._base import checks, jit
from jaccum._base.arrays import replicate
from jaccum._base.types import Path, PyTree
from jaccum._base.warn import warn
from jaccum._jaxpr import elementwise
from jaccum._optimizer.state import UPDATE_SCOPE, WindowState, refuse_truncation
from jaccum._rows import merging, slices
from jaccum._rows.slices import IndexedSlices, is_slices, is_sparse
from jaccum._rows.tables import get_rows, set_rows

_logger = logging.getLogger("jaccum")
_ACCUMULATORS = (WindowState, optax.MultiStepsState, optax.ApplyEvery)


class LazyState(NamedTuple):
    """Marks a state as `lazy`'s, so that `accumulate` finds it inside a chain."""

    inner_state: PyTree


def holds_lazy(state: object) -> bool:
    return bool(checks.find(state, LazyState))


def lazy(inner: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Runs an element-wise optimizer on the touched rows of each table alone.

    Duplicate rows are merged first. Dense leaves are treated as `inner` treats them.
    For Adagrad and plain SGD this equals the dense update, also with
    `clip_by_global_norm` first. For Adam it is "lazy Adam": the moments of rows without
    a gradient do not decay. Put the whole chain inside `lazy`, `accumulate` outside.

    Labels and masks that go by a leaf's size or shape find the whole table's.
    `optax.lookahead` runs on whole tables, and warns.

    Args:
        inner: The optimizer. One that mixes rows, such as LAMB or Adafactor, or that
            adds noise to a table, is a `ValueError` when it first meets
            `IndexedSlices`.

    Returns:
        An optax transformation, which gives `IndexedSlices` for `IndexedSlices`. Apply
            them with `jaccum.apply_updates`.

    Examples:
        >>> table = jnp.zeros(4)
        >>> tx = jaccum.lazy(optax.sgd(0.5))
        >>> grad = jaccum.IndexedSlices(jnp.ones(2), jnp.array([2, 2]), (4,))
        >>> updates, _ = tx.update(grad, tx.init(table))
        >>> jaccum.apply_updates(table, updates).tolist()
        [0.0, 0.0, -1.0, 0.0]
    """
    inner = checks.transformation(inner)

    def init(params: optax.Params) -> LazyState:
        state = inner.init(params)
        if checks.find(state, _ACCUMULATORS):
            raise ValueError(
                "An accumulator inside `lazy` would see each call's rows alone, and "
                "lose the rest of its window. Write "
                "`jaccum.accumulate(jaccum.lazy(inner), every, max_rows=...)`."
            )
        return LazyState(state)

    def lazy_update(
        grads: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None,
        extra_args: dict[str, object],
    ) -> tuple[PyTree, PyTree]:
        return _update_rows(inner, grads, state, params, extra_args)

    compiled = jit.Jitted(lazy_update, jit.is_array_or_float)

    @jax.named_scope(UPDATE_SCOPE)
    def update(
        updates: object, state: PyTree, params: object = None, **extra_args: object
    ) -> tuple[PyTree, LazyState]:
        slices.check_all_slices("grads", updates)
        updates, new = compiled(updates, state.inner_state, params, extra_args)
        return updates, LazyState(new)

    return optax.GradientTransformationExtraArgs(init, update)


def _update_rows(
    inner: optax.GradientTransformationExtraArgs,
    grads: optax.Updates,
    state: optax.OptState,
    params: optax.Params | None,
    extra_args: dict[str, object],
) -> tuple[PyTree, PyTree]:
    leaves, structure = jax.tree.flatten(grads, is_sparse)
    names = checks.leaf_names("grads", grads, is_sparse)
    named = dict(zip(names, leaves, strict=True))
    sparse = {name: x for name, x in named.items() if is_sparse(x)}
    if not sparse:
        return inner.update(grads, state, params, **extra_args)
    if checks.find(state, optax.LookaheadState):
        warn(
            "`optax.lookahead` moves every row when it synchronizes, so `lazy` runs "
            f"it on the whole of {', '.join(sparse)}, as a dense optimizer. Leave "
            "`lazy` out and call `jaccum.densify` on the gradients."
        )
        dense = structure.unflatten(map(slices.to_dense, leaves))
        return inner.update(dense, state, params, **extra_args)
    tables = {name: merging.merge(x) for name, x in sparse.items()}

    # For each leaf of the state and the parameters: the table whose rows it follows.
    held, held_structure = jax.tree.flatten((state, params))
    owners = _state_owners(inner, grads, tables, state)
    owners += checks.leaf_names("grads", params)
    followers: dict[str, dict[int, Array]] = {name: {} for name in tables}
    for i, name in enumerate(owners):
        if name in tables:
            _check_rows(name, tables[name], held[i])
            followers[name][i] = held[i]

    def update(
        grad_rows: dict[str, Array], held_rows: dict[str, dict[int, Array]]
    ) -> tuple[PyTree, PyTree]:
        changed = {i: x for rows in held_rows.values() for i, x in rows.items()}
        state, params = held_structure.unflatten(
            changed.get(i, x) for i, x in enumerate(held)
        )
        grads = structure.unflatten((named | grad_rows).values())
        return inner.update(grads, state, params, **extra_args)

    counts = elementwise.rows_needed(update, tables, followers, (leaves, held))
    views = {name: _View(table, counts[name]) for name, table in tables.items()}
    for name, view in views.items():
        if view.is_whole and view.count > 4 * view.table.indices.size:
            _logger.warning(
                "The optimizer treats %s by its shape, so `lazy` reads the whole "
                "table on every step. Choose labels and masks by name to avoid that.",
                name,
            )
    updates, new_state = update(
        {name: view.gradient() for name, view in views.items()},
        {
            name: jax.tree.map(view.read, followers[name])
            for name, view in views.items()
        },
    )

    updated = dict(zip(names, structure.flatten_up_to(updates), strict=True))
    new, state_structure = jax.tree.flatten(new_state)
    paths = [path for path, _ in jax.tree.leaves_with_path(new_state)]
    for name, view in views.items():
        rows = view.table.with_values(view.touched(updated[name]))
        updated[name] = _shaped_like(slices.canonical(rows), sparse[name])
        for i in followers[name]:
            if i < len(new):
                refuse_truncation(paths[i], held[i], new[i])
                new[i] = set_rows(held[i], rows.indices, view.touched(new[i]))
    return structure.unflatten(updated.values()), state_structure.unflatten(new)


class _View(NamedTuple):
    """The `count` rows that `inner` sees: the touched ones and padding, or them all."""

    table: IndexedSlices
    count: int  # pyright: ignore[reportIncompatibleMethodOverride] - hides tuple.count

    @property
    def is_whole(self) -> bool:
        return self.count == self.table.dense_shape[0]

    def gradient(self) -> Array:
        if self.is_whole:
            return slices.to_dense(self.table)
        return slices.pad(self.table, self.count).values

    def read(self, x: Array) -> Array:
        if self.is_whole:
            return replicate(jnp.asarray(x))
        return get_rows(x, slices.pad(self.table, self.count).indices)

    def touched(self, x: Array) -> Array:
        if self.is_whole:
            return get_rows(x, self.table.indices)
        return x[: self.table.indices.size]


def _check_rows(name: str, table: IndexedSlices, follower: Array) -> None:
    if jnp.shape(follower)[:1] != table.dense_shape[:1]:
        raise ValueError(
            f"{name} has dense shape {table.dense_shape}, but its table has shape "
            f"{jnp.shape(follower)}. Pass `table.shape` as `dense_shape`."
        )


def _shaped_like(update: IndexedSlices, grad: object) -> IndexedSlices:
    """Pads an update to its gradient's shapes, as `optax.apply_if_finite` needs."""
    if not is_slices(grad):
        return update
    shape, dtype = jnp.shape(grad.indices), slices.dtype_of(grad.indices)
    update = slices.pad(update, math.prod(shape))
    holds_padding = jnp.iinfo(dtype).max >= update.dense_shape[0]
    return IndexedSlices(
        update.values.reshape(*shape, *update.values.shape[1:]),
        update.indices.reshape(shape).astype(dtype if holds_padding else jnp.int32),
        update.dense_shape,
    )


def _state_owners(
    inner: optax.GradientTransformation,
    grads: object,
    tables: dict[str, IndexedSlices],
    state: object,
) -> list[str | None]:
    """Finds the state's leaves that follow each table, by making the tables longer.

    Matching by shape would confuse a table with a dense leaf of the same shape.
    """
    growth = {name: extra for extra, name in enumerate(tables, start=1)}

    def init(growth: dict[str, int]) -> PyTree:
        def stand_in(path: Path, x: object) -> object:
            extra = growth.get(checks.leaf_name("grads", path))
            if extra is None:
                return x
            num_rows, *row = slices.shape_of(x)
            return jnp.zeros((num_rows + extra, *row), slices.dtype_of(x))

        return jax.eval_shape(
            lambda: inner.init(
                jax.tree.map_with_path(stand_in, grads, is_leaf=is_sparse)
            )
        )

    fresh, grown = init(dict.fromkeys(growth, 0)), init(growth)
    if len(jax.tree.leaves(fresh)) != len(jax.tree.leaves(state)):
        raise ValueError(
            "The state given to `lazy` does not match the gradients. Pass the state "
            "that `init` made from a tree with the gradients' leaves."
        )
    if checks.leaf_names("", fresh) == checks.leaf_names("", grown):
        by_growth = {extra: name for name, extra in growth.items()}
        pairs = zip(jax.tree.leaves(fresh), jax.tree.leaves(grown), strict=True)
        owners = [
            None if old.shape == new.shape else by_growth.get(len(new) - len(old), "")
            for old, new in pairs
        ]
    else:  # A longer table got another label.
        owners = [name if name in tables else None for name in _by_path(grads, fresh)]
    for name, leaf in zip(owners, jax.tree.leaves(fresh), strict=True):
        if name is not None and (not name or leaf.shape != tables[name].dense_shape):
            elementwise.refuse("keeps state that is not one value for each element")
    return owners


def _by_path(grads: object, state: object) -> Iterator[str | None]:
    """For each array in `state`, the gradient with whose path its own path ends."""
    paths = {path for path, _ in jax.tree.leaves_with_path(grads, is_sparse)}
    for path, leaf in jax.tree.leaves_with_path(state):
        ends = [path[i:] for i in range(len(path) + 1) if path[i:] in paths]
        yield checks.leaf_name("grads", ends[0]) if ends and leaf.ndim else None
