"""Optimizers and updates that touch only the rows that have a gradient."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaccum._base import checks, jit
from jaccum._base.arrays import promote
from jaccum._optimizer.state import WindowState
from jaccum._programs import elementwise
from jaccum._rows import merging, slices
from jaccum._rows.slices import IndexedSlices, is_slices, is_sparse

_ACCUMULATORS = (WindowState, optax.MultiStepsState, optax.ApplyEvery)


class LazyState(NamedTuple):
    """Marks a state as `lazy`'s, so that `accumulate` finds it inside a chain."""

    inner_state: Any


def _holds(state: Any, types: Any) -> bool:
    nodes = jax.tree.leaves(state, lambda x: isinstance(x, types))
    return any(isinstance(x, types) for x in nodes)


def holds_lazy(state: Any) -> bool:
    return _holds(state, LazyState)


def lazy(inner: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Runs an element-wise optimizer on the touched rows of each table alone.

    Duplicate rows are merged first. Dense leaves are treated as `inner` treats them.
    For Adagrad and plain SGD this equals the dense update, also with
    `clip_by_global_norm` first. For Adam it is "lazy Adam": the moments of rows without
    a gradient do not decay. Put the whole chain inside `lazy`, `accumulate` outside.

    Args:
        inner: The optimizer. One that mixes rows, such as LAMB or Adafactor, is a
            `ValueError` when it first meets `IndexedSlices`.

    Returns:
        An optax transformation whose updates need `jaccum.apply_updates`.

    Examples:
        >>> table = jnp.zeros(4)
        >>> tx = jaccum.lazy(optax.sgd(0.5))
        >>> grad = jaccum.IndexedSlices(jnp.ones(2), jnp.array([2, 2]), (4,))
        >>> updates, _ = tx.update(grad, tx.init(table))
        >>> jaccum.apply_updates(table, updates).tolist()
        [0.0, 0.0, -1.0, 0.0]
    """
    inner = checks.transformation(inner)

    def init(params: Any) -> LazyState:
        state = inner.init(params)
        if _holds(state, _ACCUMULATORS):
            raise ValueError(
                "An accumulator inside `lazy` would see each call's rows alone, and "
                "lose the rest of its window. Write "
                "`jaccum.accumulate(jaccum.lazy(inner), every, max_rows=...)`."
            )
        return LazyState(state)

    def lazy_update(grads: Any, state: Any, params: Any, extra_args: Any) -> Any:
        return _update_rows(inner, grads, state, params, extra_args)

    compiled = jit.Jitted(lazy_update, jit.is_array_or_float)

    def update(
        updates: Any, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[Any, LazyState]:
        slices.check_all_slices("grads", updates)
        updates, new = compiled(updates, state.inner_state, params, extra_args)
        return updates, LazyState(new)

    return optax.GradientTransformationExtraArgs(init, update)


def _update_rows(
    inner: Any, grads: Any, state: Any, params: Any, extra_args: Any
) -> tuple[Any, Any]:
    leaves, structure = jax.tree.flatten(grads, is_sparse)
    tables = {i: merging.merge(x) for i, x in enumerate(leaves) if is_sparse(x)}
    if not tables:
        return inner.update(grads, state, params, **extra_args)
    names = checks.leaf_names("grads", grads, is_sparse)
    by_name = {names[i]: table for i, table in tables.items()}

    # For each leaf of the state and the parameters: the table whose rows it follows.
    held, held_structure = jax.tree.flatten((state, params))
    owners = _state_owners(inner, grads, by_name, state)
    owners += [by_name.get(name) for name in checks.leaf_names("grads", params)]
    followers = {i: table for i, table in enumerate(owners) if table is not None}
    for i, table in followers.items():
        if jnp.shape(held[i])[:1] != table.dense_shape[:1]:
            raise ValueError(
                f"`IndexedSlices` of dense shape {table.dense_shape} came for a table "
                f"of shape {jnp.shape(held[i])}. Pass `table.shape` as `dense_shape`."
            )

    grad_rows = {i: table.values for i, table in tables.items()}
    held_rows = {i: merging.get_rows(held[i], t.indices) for i, t in followers.items()}

    def update(grad_rows: Any, held_rows: Any) -> Any:
        state, params = held_structure.unflatten(_replace(held, held_rows))
        grads = structure.unflatten(_replace(leaves, grad_rows))
        return inner.update(grads, state, params, **extra_args)

    elementwise.check(update, grad_rows, held_rows)
    updates, new_state = update(grad_rows, held_rows)

    update_leaves = structure.flatten_up_to(updates)
    for i, table in tables.items():
        update_leaves[i] = slices.canonical(
            IndexedSlices(update_leaves[i], table.indices, table.dense_shape)
        )
    new, state_structure = jax.tree.flatten(new_state)
    for i, table in followers.items():
        if i < len(new):
            new[i] = merging.set_rows(held[i], table.indices, new[i])
    return structure.unflatten(update_leaves), state_structure.unflatten(new)


def _replace(leaves: list[Any], changes: dict[int, Any]) -> list[Any]:
    return [changes.get(i, leaf) for i, leaf in enumerate(leaves)]


def _state_owners(
    inner: Any, grads: Any, tables: dict[str, IndexedSlices], state: Any
) -> list[IndexedSlices | None]:
    """Finds the state's leaves that follow each table, by making the tables longer.

    Matching by shape would confuse a table with a dense leaf of the same shape.
    """
    growth = {name: extra for extra, name in enumerate(tables, start=1)}

    def state_shapes(growth: dict[str, int]) -> list[tuple[int, ...]]:
        def stand_in(path: Any, x: Any) -> Any:
            extra = growth.get(checks.leaf_name("grads", path))
            if extra is None:
                return slices.to_dense(x)
            num_rows, *row = slices.shape_of(x)
            return jnp.zeros((num_rows + extra, *row), slices.dtype_of(x))

        def init() -> Any:
            return inner.init(
                jax.tree.map_with_path(stand_in, grads, is_leaf=is_sparse)
            )

        return [x.shape for x in jax.tree.leaves(jax.eval_shape(init))]

    shapes, grown = state_shapes(dict.fromkeys(growth, 0)), state_shapes(growth)
    if len(shapes) != len(jax.tree.leaves(state)):
        raise ValueError(
            "The state given to `lazy` does not match the gradients. Pass the state "
            "that `init` made from a tree with the gradients' leaves."
        )
    owners = []
    by_growth = {growth[name]: table for name, table in tables.items()}
    for old, new in zip(shapes, grown, strict=True):
        table = None if old == new else by_growth.get(new[0] - old[0])
        if old != new and (table is None or old != table.dense_shape):
            elementwise.refuse("keeps state that is not one value for each element")
        owners.append(table)
    return owners


def apply_updates(params: Any, updates: Any) -> Any:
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

    def apply(path: Any, update: Any, param: Any) -> Any:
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
def _add_update(table: Any, update: IndexedSlices) -> Any:
    if table.dtype == update.values.dtype and table.dtype.itemsize >= 4:
        return slices.add_rows(table, slices.canonical(update))
    # A narrow row is rounded once, after the whole update is added, as optax does.
    merged = merging.merge(update)
    dtype = promote(table.dtype, merged.values.dtype)
    old = merging.get_rows(table, merged.indices).astype(dtype)
    return merging.set_rows(table, merged.indices, old + merged.values.astype(dtype))
