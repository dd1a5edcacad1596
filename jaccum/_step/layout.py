"""Where an optimizer's state lies on a mesh, under plain `jit`.

Each replica keeps its open window in its own row of a leading axis, which is sharded
over the data axes. All else in the state is stored once. The gradient then crosses
devices only where those rows are added up: in the branch that closes the window.
"""

import functools
import math
from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import Tracer
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaccum._base import checks, jit, mapped
from jaccum._base.arrays import on_device
from jaccum._base.types import Axes, Path, PyTree, Tree
from jaccum._base.versions import partitions
from jaccum._call import replicas
from jaccum._core import sums as _sums
from jaccum._jaxpr import localize
from jaccum._loop import placement
from jaccum._optimizer import window as _window
from jaccum._optimizer.lookahead import Trained
from jaccum._optimizer.replicas import merge_replicas, open_window
from jaccum._optimizer.state import WindowState

Shardings = tuple[NamedSharding | None, ...]


class Layout:
    """Lays out a state like `params`, or as `grad_sharding` says.

    Attributes:
        axes: Those of the window's axes that need a leading replica axis.
    """

    def __init__(self, trained: Trained, axes: Axes, grad_sharding: object) -> None:
        params, self._depth = trained
        leaves = dict(jax.tree.leaves_with_path(params))
        own = list(map(_sharding_of, leaves.values()))
        given = checks.broadcast_prefix(
            "grad_sharding", grad_sharding, "params", params
        )
        named = [x for x in (*own, *given) if isinstance(x, NamedSharding)]
        self._mesh: Mesh | AbstractMesh = replicas.current_mesh(named)
        self._is_concrete = not jit.is_tracing(list(leaves.values()))
        if self._is_concrete:
            meshes = (jax.sharding.get_mesh(), *(x.mesh for x in named))
            self._mesh = next((x for x in meshes if not x.empty), self._mesh)
        self._shapes = {path: x.shape for path, x in leaves.items()}
        self._specs = {
            path: _spec_of(a if b is None else b)
            for path, a, b in zip(leaves, own, given, strict=True)
        }
        self._given = {p for p, x in zip(leaves, given, strict=True) if x is not None}
        unbound = tuple(axis for axis in axes if not mapped.is_bound(axis))
        self.axes = unbound if {*unbound} <= {*self._mesh.axis_names} else ()

    def like_gradients(self, params: Tree) -> Tree:
        """Shards `params` as their gradients, for `init` to copy the layout from."""

        def place(path: Path, x: Array) -> Array:
            path = path[self._depth :]
            moves = path in self._given and checks.is_array(x) and not self._mesh.empty
            return self._put(x, self._specs[path]) if moves else x

        return jax.tree.map_with_path(place, params)

    def split(self, merged: PyTree) -> PyTree:
        """Puts a state on the mesh, and gives its open window to replica 0."""
        if self.axes:
            _window.check_state(merged)
            if jnp.ndim(merged.accumulator.count):
                raise ValueError(
                    "`merged` has a replica axis already. Pass what `step.merge` gave."
                )
        if self._mesh.empty or mapped.in_shard_map():
            return merged

        def place(path: Path, x: object) -> object:
            return self._put(x, self._spec(path, x)) if checks.is_array(x) else x

        state = jax.tree.map_with_path(place, merged) if self._is_concrete else merged
        if not self.axes:
            return state
        count = math.prod(self._mesh.shape[axis] for axis in self.axes)

        def spread(fields: Tree) -> Tree:
            copies = jax.tree.map(lambda x: lax.broadcast(x, (count,)), fields)
            return _sums.clear(copies, jnp.arange(count) > 0)

        def stacked(x: Array) -> NamedSharding:
            spec = localize.without(_spec_of(x.sharding), self.axes)
            return NamedSharding(self._mesh, PartitionSpec(self.axes, *spec))

        fields = open_window(state)
        if not self._is_concrete:
            return keep_on_replicas(
                state._replace(**spread(fields)), self._mesh, self.axes
            )
        spread = jax.jit(spread, out_shardings=jax.tree.map(stacked, fields))
        return state._replace(**spread(fields))

    def _spec(self, path: Path, x: Array) -> PartitionSpec:
        """A leaf follows the parameter that it has the shape of, and is named after."""
        for start in range(len(path) + 1):
            if self._shapes.get(path[start:]) == x.shape:
                return self._specs[path[start:]]
        return PartitionSpec()

    def _put(self, x: Array, spec: PartitionSpec) -> Array:
        sharding = NamedSharding(self._mesh, spec)
        if self._is_concrete:
            return jax.device_put(x, sharding)
        return placement.Place(sharding, jax.memory.Space.Device, True).shard(x)


def _sharding_of(x: object) -> object:
    return getattr(jax.typeof(x) if isinstance(x, Tracer) else x, "sharding", None)


def _spec_of(sharding: object) -> PartitionSpec:
    spec = getattr(sharding, "spec", sharding)
    return PartitionSpec(*partitions(spec) if isinstance(spec, PartitionSpec) else ())


def merge(state: WindowState) -> WindowState:
    _window.check_state(state)
    opened = state.accumulator
    if jnp.ndim(opened.step):  # As `pmap` and `shard_map` hold it.
        return merge_replicas(state)
    if not jnp.ndim(opened.count):
        return state
    return state._replace(**_pool(open_window(state)))


@jax.jit
def _pool(fields: Tree) -> Tree:
    return _sums.over_leading_axis(on_device(fields))


def check_replicas(state: WindowState, mesh: AbstractMesh, axes: Axes) -> None:
    """Refuses a state that has not one open window for each replica over `axes`."""
    opened = state.accumulator
    wanted = (math.prod(mesh.shape[axis] for axis in axes),) if axes else ()
    if (opened.count.shape, opened.step.shape) != (wanted, ()):
        remedy = (
            "Make it with `step.init` on this mesh, or convert it: "
            "`step.split(step.merge(opt_state), params)`."
            if axes
            else "Inside `shard_map`, take `x[0]` of every leaf that `split_replicas` "
            "laid out. Outside, call `step.merge`."
        )
        raise ValueError(
            f"`opt_state` counts its open windows in shape {opened.count.shape}, but "
            f"this call needs {wanted}, and everything else only once. {remedy}"
        )


def per_replica(
    fun: Callable[..., WindowState],
    axes: Axes,
    state: WindowState,
    shared: object,
    *own: object,
) -> WindowState:
    """`state = fun(state, shared, *own)`, for each open window and row of `own`."""
    if not axes:
        return fun(state, shared, *own)

    def one(step: Array, shared: object, own: tuple[PyTree, ...]) -> dict[str, object]:
        fields, *rest = own
        given = state._replace(global_step=step, **fields)
        return open_window(fun(given, shared, *rest))

    fields = open_window(state)
    each = jax.vmap(one, (None, None, 0))
    if explicit := jax.sharding.get_abstract_mesh().explicit_axes:
        # Under `vmap`, JAX cannot type the shardings of a sort or a scatter.
        specs = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, fields)
        each = cast(
            Callable[..., dict[str, object]],
            jax.sharding.auto_axes(each, axes=explicit, out_sharding=specs),
        )
    return state._replace(**each(state.global_step, shared, (fields, *own)))


def auto_shardings(leaves: list[object], kinds: set[type]) -> Shardings:
    """Each leaf's sharding over Auto axes, which a trace cannot see."""
    if any(issubclass(kind, Tracer) for kind in kinds):
        return ()
    given = [getattr(x, "sharding", None) for x in leaves]
    if not any(issubclass(kind, NamedSharding) for kind in set(map(type, given))):
        return ()
    found = tuple(map(_over_auto_axes, given))
    return found if any(found) else ()


@functools.lru_cache(maxsize=1024)
def _over_auto_axes(sharding: object) -> NamedSharding | None:
    """Spells equal layouts alike, as they come back from `jit` in several forms."""
    if not isinstance(sharding, NamedSharding) or sharding.memory_kind == "pinned_host":
        return None
    mesh = sharding.mesh
    others = [a for a, n in mesh.shape.items() if n == 1 or a not in mesh.auto_axes]
    names = list(partitions(localize.without(sharding.spec, tuple(others))))
    while names and names[-1] is None:
        names.pop()
    is_auto = len(others) < len(mesh.shape)
    return NamedSharding(mesh, PartitionSpec(*names)) if is_auto else None


def restore_shardings(new: Tree, shardings: Shardings) -> Tree:
    """Gives arrays the `auto_shardings` that they came in with.

    Otherwise the compiler may hand the parameters back sharded like their gradients,
    and the next call would compile again.
    """
    leaves, structure = jax.tree.flatten(new)
    if len(leaves) != len(shardings):
        return new
    return structure.unflatten(
        x if sharding is None else lax.with_sharding_constraint(x, sharding)
        for x, sharding in zip(leaves, shardings, strict=True)
    )


def keep_on_replicas(
    state: WindowState, mesh: Mesh | AbstractMesh, axes: Axes
) -> WindowState:
    """Keeps each open window on its replica, and leaves the other axes as they are."""
    explicit = tuple(axis for axis in axes if axis in mesh.explicit_axes)
    auto = tuple(axis for axis in axes if axis not in explicit)

    def constrain(x: Array) -> Array:
        if explicit:
            _, *rest = localize.without(jax.typeof(x).sharding.spec, axes)
            spec = PartitionSpec(explicit, *rest)
            x = jax.sharding.reshard(x, NamedSharding(mesh, spec))
        if auto:
            spec = PartitionSpec(auto, *[PartitionSpec.UNCONSTRAINED] * (x.ndim - 1))
            x = lax.with_sharding_constraint(x, NamedSharding(mesh, spec))
        return x

    return state._replace(**jax.tree.map(constrain, open_window(state)))
