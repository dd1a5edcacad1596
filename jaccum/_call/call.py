"""Sorts a call's arguments into batch, keys, state and shared.

Nothing below it knows which argument an array came in.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import GetAttrKey

from jaccum._base import checks, jit, keys
from jaccum._base.types import Path, PyTree, Tree
from jaccum._call import replicas
from jaccum._call.settings import Argument, Settings
from jaccum._jaxpr import jaxprs
from jaccum._rows.slices import is_sparse


class Inputs(NamedTuple):
    """A call's arrays, by what a microbatch gets of them.

    Attributes:
        shared: Arrays that every microbatch gets whole. Argument 0's come first.
        rows: Arrays of which each microbatch gets some rows.
        keys: Random keys, from which each microbatch derives its own.
        state: Arrays that `fun` returns anew.
        narrow: Casts of `shared`, by position and dtype name.
    """

    shared: list[Array]
    rows: list[Array]
    keys: list[Array]
    state: list[Array]
    narrow: dict[int, dict[str, Array]]


class _Change(NamedTuple):
    """An array that `fun` has replaced in one of its arguments."""

    name: str
    old: Array
    new: Array


class _Place(NamedTuple):
    """Where a leaf went: a field of `Inputs` and a position, or else its value."""

    field: str | None
    at: PyTree


def _positional_names(fun: Callable[..., object]) -> list[str]:
    try:
        parameters = inspect.signature(fun).parameters.values()
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return []
    return [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]


_NO_BATCH = (
    " If `fun` closes over the batch, make that an argument. If the batch is the only "
    "argument of `microbatch`, pass `batch_argnums=0`."
)


def find(
    fun: Callable[..., object],
    option: str,
    entry: Argument,
    given: dict[Argument, object],
) -> Argument:
    """The position or the keyword under which the call has passed `entry`."""
    if entry in given:
        return entry
    names = dict(enumerate(_positional_names(fun)))
    other = (names | {name: i for i, name in names.items()}).get(entry)
    if other not in given:
        raise TypeError(
            f"`{option}` names argument {entry!r}, but the call has only "
            f"{list(given)}. Pass it, by position or by name, or correct `{option}`."
            + _NO_BATCH
            * (option == "batch_argnums" and len(given) == 1)
        )
    return other


def label(argument: Argument) -> str:
    return argument if isinstance(argument, str) else f"args[{argument}]"


def map_python_floats(fun: Callable[[Path, float], object], params: Tree) -> Tree:
    """Maps those that JAX would differentiate. A module's own are its settings."""
    if {float, complex}.isdisjoint(jit.types_in(params)):
        return params

    def is_opaque(x: object) -> bool:
        return not isinstance(x, Mapping | list | tuple)

    def visit(path: Path, x: PyTree) -> object:
        return fun(path, x) if type(x) in (float, complex) else x

    return jax.tree.map_with_path(visit, params, is_leaf=is_opaque)


def carry_numbers(
    settings: Settings, args: Sequence[object], kwargs: dict[str, PyTree]
) -> tuple[list[PyTree], dict[str, PyTree]]:
    """Makes arrays of the numbers that are trained or carried, and so no constants."""
    given = dict(enumerate(args)) | kwargs
    if settings.has_loss:
        at = find(settings.fun, "fun", 0, given)
        given[at] = map_python_floats(lambda _, x: jnp.asarray(x), given[at])
    if settings.state_argnum is not None:
        at = find(settings.fun, "state_argnum", settings.state_argnum, given)
        given[at] = jit.numbers_to_arrays(given[at])
    return [given[i] for i in range(len(args))], {k: given[k] for k in kwargs}


class Call:
    """One call's arguments.

    Attributes:
        inputs: The arrays.
        params: Argument 0 as it came, if the settings have a loss.
        state: The state as it came, or `None`.
        row_axes: For each of `inputs.rows`, the axis of its rows.
        num_rows: Their common length.
        batch: The batch arguments.
        batch_leaves: For each of their leaves, its name, and where in `inputs` it is.
    """

    def __init__(
        self, settings: Settings, args: Sequence[object], kwargs: dict[str, PyTree]
    ) -> None:
        self.settings = settings
        args, kwargs = carry_numbers(settings, args, kwargs)
        given = dict(enumerate(args)) | kwargs
        roles = self._roles(given)
        self._first = find(settings.fun, "fun", 0, given) if settings.has_loss else 0
        self.params = given.get(self._first)
        self.state = next((given[k] for k in roles if roles[k] == "state"), None)
        self.inputs = Inputs([], [], [], [], {})
        self.row_axes: list[int] = []
        self._row_names: list[str] = []
        batch = {k: given[k] for k in roles if roles[k] == "rows"}
        axes = self._axes(batch)
        if not settings.is_declared:
            axes = _of_largest(batch, axes)
        self._layouts = {
            k: self._sort(k, given[k], roles.get(k, "shared"), axes.get(k))
            for k in sorted(given, key=lambda k: k != self._first)
        }
        self.batch = tuple(self._rebuild(k, self.inputs) for k in batch)
        self.batch_leaves = [
            (name, place.field, place.at)
            for k, tree in batch.items()
            for name, place in zip(
                checks.leaf_names(label(k), tree), self._layouts[k][1], strict=True
            )
        ]
        self._order = list(given)
        self._shared = [k for k in given if roles.get(k, "shared") == "shared"]
        self.num_rows = self._count_rows()

    @functools.cached_property
    def replicas(self) -> replicas.Replicas:
        mesh = replicas.current_mesh((self.inputs, self.settings.grad_sharding))
        return replicas.find(self.settings.axes, mesh, self.num_rows)

    def _roles(self, given: dict[Argument, object]) -> dict[Argument, str]:
        s, roles = self.settings, {}
        state = () if s.state_argnum is None else (s.state_argnum,)
        for role, option, entries in [
            ("shared", "fun", (0,) * s.has_loss),
            ("rows", "batch_argnums", s.batch_argnums),
            ("keys", "key_argnums", s.key_argnums),
            ("state", "state_argnum", state),
        ]:
            for entry in entries:
                if (found := find(s.fun, option, entry, given)) in roles:
                    raise ValueError(
                        f"`{option}` names argument {entry!r}, which has another part "
                        "already. The parameters, the batch, the keys and the state "
                        "must be distinct arguments."
                    )
                roles[found] = role
        return roles

    def _axes(self, batch: dict[Argument, object]) -> dict[Argument, list[int | None]]:
        """Each batch leaf's entry in `batch_axes`."""
        entries = self.settings.batch_axes
        found = {}
        for (k, tree), entry in zip(batch.items(), entries, strict=True):
            axes = checks.broadcast_prefix(
                "batch_axes", entry, label(k), tree, is_sparse
            )
            leaves, found[k] = jax.tree.leaves(tree, is_sparse), []
            names = checks.leaf_names(label(k), tree, is_sparse)
            for name, leaf, axis in zip(names, leaves, axes, strict=True):
                if is_sparse(leaf) and axis is not None:
                    raise TypeError(
                        f"{name} is {type(leaf).__name__}, which cannot be split by "
                        "rows. Pass padded arrays of indices and values, or densify it."
                    )
                found[k] += [axis] * len(jax.tree.leaves(leaf))
        return found

    def _sort(
        self, argument: Argument, tree: object, role: str, axes: list[int | None] | None
    ) -> tuple[PyTree, list[_Place]]:
        leaves, structure = jax.tree.flatten(tree)
        places = []
        for i, name in enumerate(checks.leaf_names(label(argument), tree)):
            leaf, field = leaves[i], role
            if axes is not None and (axis := axes[i]) is not None:
                self._note_rows(name, leaf, axis)
            elif axes is not None:
                field = "shared"
            elif role == "keys":
                keys.check(name, leaf)
            if jit.is_data(leaf):
                arrays = getattr(self.inputs, field)
                places.append(_Place(field, len(arrays)))
                arrays.append(leaf if isinstance(leaf, jax.Ref) else jnp.asarray(leaf))
            else:
                places.append(_Place(None, leaf))
        return structure, places

    def _note_rows(self, name: str, leaf: object, axis: int) -> None:
        if not checks.is_array(leaf) or not -leaf.ndim <= axis < leaf.ndim:
            raise ValueError(
                f"{name} is {checks.describe(leaf)}, which has no rows to split along "
                f"axis {axis}. In `batch_axes`, give it the axis of its rows, or None "
                "if every microbatch shares it."
            )
        if not jit.is_data(leaf):
            raise TypeError(
                f"{name} is {checks.describe(leaf)}, which JAX cannot hold, and so "
                "cannot split. Leave it out of the batch, or give it a `batch_axes` of "
                "None."
            )
        self.row_axes.append(axis % leaf.ndim)
        self._row_names.append(name)

    def _count_rows(self) -> int:
        names, axes = self._row_names, self.row_axes
        counts = [x.shape[a] for x, a in zip(self.inputs.rows, axes, strict=True)]
        for name, axis, count in zip(names, axes, counts, strict=True):
            if count != counts[0]:
                raise ValueError(
                    f"{name} has {count} rows along axis {axis}, but {names[0]} has "
                    f"{counts[0]} along axis {axes[0]}. Give all batch leaves the same "
                    "length. If a leaf has its rows along another axis, or has none, "
                    "say so in `batch_axes`."
                )
        if not any(counts):
            found = f"{names[0]} has 0 rows" if counts else "it has no array to split"
            raise ValueError(
                f"The batch is empty: {found}. Pass at least one row, or skip this "
                "batch."
            )
        return counts[0]

    def _rebuild(self, argument: Argument, inputs: Inputs) -> PyTree:
        structure, places = self._layouts[argument]
        return structure.unflatten(
            at if field is None else getattr(inputs, field)[at] for field, at in places
        )

    def other_leaves(self) -> list[tuple[str, int]]:
        """The arrays that have no part in the options: names, and shared positions."""
        found = []
        for k in self._shared:
            if self.settings.has_loss and k == self._first:
                continue
            names = checks.leaf_names(label(k), self._rebuild(k, self.inputs))
            places = zip(names, self._layouts[k][1], strict=True)
            found += [(name, at) for name, (field, at) in places if field]
        return found

    def param_positions(self) -> list[int | None]:
        """For each leaf of argument 0, its position in `inputs.shared`."""
        _, places = self._layouts[self._first]
        return [at if field == "shared" else None for field, at in places]

    def state_tree(self, arrays: list[Array]) -> PyTree:
        """The state, with these `arrays` in it."""
        leaves, structure = jax.tree.flatten(self.state)
        new = iter(arrays)
        return structure.unflatten(next(new) if jit.is_data(x) else x for x in leaves)

    def state_rules(self) -> list[str | None]:
        """The entry in `state_reduction` for each of the state's arrays."""
        given, state, found = self.settings.state_reduction, self.state, []
        chosen = checks.broadcast_prefix("state_reduction", given, "state", state)
        names = checks.leaf_names("state", state)
        for name, x, rule in zip(names, jax.tree.leaves(state), chosen, strict=True):
            if not jit.is_data(x):
                continue
            is_ordered = jnp.issubdtype(x.dtype, jnp.number) or x.dtype == bool
            if rule not in (None, "mean") and not (
                is_ordered and (rule, x.dtype) != ("sum", bool)
            ):
                raise TypeError(
                    f"{name} is an array of dtype {x.dtype}, which has no {rule!r}. "
                    "Give it None in `state_reduction`."
                )
            found.append(rule)
        return found

    def run(self, inputs: Inputs) -> PyTree:
        """Calls `fun` while tracing, and refuses a change in place, which is lost."""
        result, changes = self._run(inputs)
        if changes and (name := self._really_changed(inputs)):
            raise ValueError(
                f"`fun` changes {name} in place, and the change would be lost: dropout "
                "would repeat its mask, and batch statistics would never move. For a "
                "Flax NNX model, use `jaccum.nnx.value_and_grad`, or to evaluate it, "
                "call `model.eval()` first. Otherwise pass what changes in "
                "`state_argnum`."
            )
        return result

    def _really_changed(self, inputs: Inputs) -> str | None:
        """Flax's transforms write every array back, so only the program tells."""
        replaced: list[tuple[str, int]] = []

        def new_values(inputs: Inputs) -> list[Array]:
            changes = self._run(inputs)[1]
            positions = {id(x): i for i, x in enumerate(jax.tree.leaves(inputs))}
            replaced.extend((x.name, positions[id(x.old)]) for x in changes)
            return [x.new for x in changes]

        program, _ = jaxprs.trace(new_values, inputs)
        sources = (jaxprs.source(program, i) for i in range(len(replaced)))
        pairs = zip(replaced, sources, strict=True)
        return next((name for (name, at), source in pairs if source != at), None)

    def _run(self, inputs: Inputs) -> tuple[PyTree, list[_Change]]:
        """Also lists the replaced arrays of argument 0 and of other objects."""
        given = {k: self._rebuild(k, inputs) for k in self._order}

        def watched() -> dict[tuple[Argument, Path], Array]:
            return {
                (k, path): x
                for k in self._shared
                for path, x in jax.tree.leaves_with_path(given[k])
                if jit.is_data(x) and checks.is_array(x)
                if k == self._first or any(isinstance(s, GetAttrKey) for s in path)
            }

        before = watched()
        args = [x for k, x in given.items() if isinstance(k, int)]
        kwargs = {k: x for k, x in given.items() if isinstance(k, str)}
        result = self.settings.fun(*args, **kwargs)
        return result, [
            _Change(checks.leaf_name(label(k), path), before[k, path], x)
            for (k, path), x in watched().items()
            if x is not before.get((k, path), x)
        ]


def _of_largest(
    batch: dict[Argument, object], axes: dict[Argument, list[int | None]]
) -> dict[Argument, list[int | None]]:
    """Keeps the axes of the leaves that have as many rows as the largest array."""

    def rows(x: object, axis: int | None) -> int | None:
        if axis is None or not (checks.is_array(x) and jit.is_data(x)):
            return None
        return x.shape[axis] if -x.ndim <= axis < x.ndim else None

    leaves = {
        k: list(zip(jax.tree.leaves(x), axes[k], strict=True)) for k, x in batch.items()
    }
    found = [pair for own in leaves.values() for pair in own if rows(*pair) is not None]
    if not found:
        return axes
    empty = [(x, axis) for x, axis in found if rows(x, axis) == 0 and x.ndim > 1]
    total = rows(*max(empty or found, key=lambda pair: pair[0].size))
    return {
        k: [axis if rows(x, axis) == total else None for x, axis in own]
        for k, own in leaves.items()
    }
