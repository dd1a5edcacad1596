"""`jax.jit` for functions whose arguments mix arrays with other objects."""

import dataclasses
import functools
import inspect
from collections.abc import Hashable
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.core import Tracer

from jaccum._base import warn
from jaccum._base.checks import is_array, is_numeric
from jaccum._base.types import Fun, IsLeaf, Leaf, PyTree


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Constant:
    """A leaf that is compiled in."""

    value: Leaf

    def _key(self) -> Hashable:
        value = self.value
        return id(value) if _may_change(value) else (type(value), value)

    def __hash__(self) -> int:
        return hash(self._key())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Constant) and self._key() == other._key()


def _may_change(x: Leaf) -> bool:
    """Whether `x` has no hash of its contents. Functions are trusted, as by `jit`."""
    try:
        hash(x)
    except TypeError:
        return True
    is_function = (
        inspect.isroutine(x)
        or isinstance(x, type | functools.partial | jnp.ufunc | np.ufunc)
        or hasattr(x, "__wrapped__")
    )
    return type(x).__hash__ is object.__hash__ and not is_function


def is_data(x: Leaf) -> bool:
    """Arrays, but for NumPy's ints and bools, which may set shapes like Python's."""
    if isinstance(x, jax.ShapeDtypeStruct | jax.Ref):
        return True
    return is_array(x) and not isinstance(x, np.integer | np.bool_)


def is_array_or_float(x: Leaf) -> bool:
    """Traces Python floats too: they are data, where ints and bools may set shapes."""
    return is_data(x) or is_array(x) or isinstance(x, float)


def numbers_to_arrays(tree: PyTree) -> PyTree:
    """Makes a loop's carry traceable: a number in it changes from step to step."""
    return jax.tree.map(lambda x: jnp.asarray(x) if is_numeric(x) else x, tree)


def hide(tree: PyTree, is_traced: IsLeaf = is_data) -> PyTree:
    """Moves the leaves that cannot be traced into the tree's structure."""
    return jax.tree.map(lambda x: x if is_traced(x) else _Constant(x), tree)


def reveal(tree: PyTree) -> PyTree:
    """Undoes `hide`."""
    return jax.tree.map(
        lambda x: x.value if isinstance(x, _Constant) else x,
        tree,
        is_leaf=lambda x: isinstance(x, _Constant),
    )


def is_tracing(leaves: list[Leaf]) -> bool:
    """Whether the caller is being traced, even if none of its `leaves` is."""
    # Outside a trace this operation returns its operand, and runs nothing.
    probe = checkpoint_name(np.False_, "jaccum")
    return any(isinstance(x, Tracer) for x in (probe, *leaves))


class _Stage:
    """A lowered or compiled program, whose callers still pass the untraced leaves."""

    def __init__(self, stage: PyTree, prepare: Fun) -> None:
        self._stage, self._prepare = stage, prepare

    def __getattr__(self, name: str) -> PyTree:
        return getattr(self._stage, name)

    def compile(self, *args: PyTree, **kwargs: PyTree) -> "_Stage":
        return _Stage(self._stage.compile(*args, **kwargs), self._prepare)

    def __call__(self, *args: PyTree, **kwargs: PyTree) -> PyTree:
        args, kwargs = self._prepare((args, kwargs))
        return reveal(self._stage(*args, **kwargs))


class Jitted:
    """Compiles `fun` once for each set of untraced leaves.

    Two kinds of call trace `fun` anew, and leave nothing in the cache. One is a call
    under the caller's own trace, where Python state is read as if `fun` were called
    directly. The other has a mutable argument, whose changes no cache could see.
    """

    def __init__(
        self, fun: Fun, is_traced: IsLeaf = is_data, donate: tuple[int, ...] = ()
    ) -> None:
        self._fun, self._is_traced, self._donate = fun, is_traced, donate
        self._cached = self._compile(reveal)

    def __call__(self, *args: PyTree, **kwargs: PyTree) -> PyTree:
        compiled, (args, kwargs) = self._choose((args, kwargs))
        return reveal(compiled(*args, **kwargs))

    def lower(self, *args: PyTree, **kwargs: PyTree) -> jax.stages.Lowered:
        compiled, given = self._choose((args, kwargs))
        lowered = compiled.lower(*given[0], **given[1])
        if all(map(self._is_traced, jax.tree.leaves((args, kwargs)))):
            return lowered
        return cast(jax.stages.Lowered, _Stage(lowered, lambda x: self._choose(x)[1]))

    def _compile(self, restore: Fun) -> jax.stages.Wrapped:
        fun = self._fun

        def traced(*args: PyTree, **kwargs: PyTree) -> PyTree:
            args, kwargs = restore((args, kwargs))
            with warn.once():
                return hide(fun(*args, **kwargs))

        traced.__name__ = fun.__name__
        return jax.jit(traced, donate_argnums=self._donate)

    def _choose(self, given: PyTree) -> tuple[jax.stages.Wrapped, PyTree]:
        leaves, structure = jax.tree.flatten(given)
        constants = {i: x for i, x in enumerate(leaves) if not self._is_traced(x)}
        if not is_tracing(leaves) and not any(map(_may_change, constants.values())):
            return self._cached, hide(given, self._is_traced) if constants else given

        # JAX's caches keep the arguments' structure, so the constants stay out of it.
        def restore(arrays: PyTree) -> PyTree:
            traced = iter(jax.tree.leaves(arrays))
            return structure.unflatten(
                constants[i] if i in constants else next(traced)
                for i in range(structure.num_leaves)
            )

        blanked = (None if i in constants else x for i, x in enumerate(leaves))
        return self._compile(restore), structure.unflatten(blanked)
