"""`jax.jit` for functions whose arguments mix arrays with other objects."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.core import Tracer

from jaccum._base import recompiles, warn
from jaccum._base.checks import is_array, is_numeric
from jaccum._base.types import IsLeaf, Tree

_Result = TypeVar("_Result")
_Arguments: TypeAlias = tuple[tuple[object, ...], dict[str, object]]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Constant:
    """A leaf that is compiled in."""

    value: object

    def _key(self) -> Hashable:
        value = self.value
        return id(value) if _may_change(value) else (type(value), value)

    def __hash__(self) -> int:
        return hash(self._key())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Constant) and self._key() == other._key()


def _may_change(x: object) -> bool:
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


def is_data(x: object) -> bool:
    """Arrays, but for NumPy's ints and bools, which may set shapes like Python's."""
    if isinstance(x, jax.ShapeDtypeStruct | jax.Ref):
        return True
    if isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "MmOSTU":
        return False  # Strings, dates and objects, which JAX cannot hold.
    return is_array(x) and not isinstance(x, np.integer | np.bool_)


def is_array_or_float(x: object) -> bool:
    """Traces Python floats too: they are data, where ints and bools may set shapes."""
    return is_data(x) or is_array(x) or isinstance(x, float)


def is_number(x: object) -> bool:
    """Whether `x` is a number that would be compiled in."""
    return isinstance(x, int | float | np.integer | np.bool_) and not is_data(x)


def numbers_to_arrays(tree: Tree, chosen: IsLeaf = is_numeric) -> Tree:
    """Makes a loop's carry traceable: a number in it changes from step to step."""
    return jax.tree.map(lambda x: jnp.asarray(x) if chosen(x) else x, tree)


def types_in(tree: object) -> set[type]:
    return set(map(type, jax.tree.leaves(tree)))


def allow_own_scalars(given: set[type]) -> contextlib.AbstractContextManager[None]:
    """Lets a default argument past `jax.transfer_guard`, if no other would be moved.

    It is an argument, and no constant, so that another value does not recompile.

    Args:
        given: The types of the leaves that the caller has passed.
    """
    if any(issubclass(kind, np.ndarray | np.generic | float) for kind in given):
        return contextlib.nullcontext()
    return jax.transfer_guard_host_to_device("allow")


def hide(tree: Tree, is_traced: IsLeaf = is_data) -> Tree:
    """Moves the leaves that cannot be traced into the tree's structure."""
    return jax.tree.map(lambda x: x if is_traced(x) else _Constant(x), tree)


def reveal(tree: Tree) -> Tree:
    """Undoes `hide`."""
    return jax.tree.map(
        lambda x: x.value if isinstance(x, _Constant) else x,
        tree,
        is_leaf=lambda x: isinstance(x, _Constant),
    )


def is_tracing(leaves: list[object]) -> bool:
    """Whether the caller is being traced, even if none of its `leaves` is."""
    # Outside a trace this operation returns its operand, and runs nothing.
    probe = checkpoint_name(np.False_, "jaccum")
    return any(isinstance(x, Tracer) for x in (probe, *leaves))


class _Stage:
    """A lowered or compiled program, whose callers still pass the untraced leaves."""

    def __init__(
        self,
        stage: jax.stages.Lowered | jax.stages.Compiled,
        prepare: Callable[[_Arguments], _Arguments],
    ) -> None:
        self._stage, self._prepare = stage, prepare

    def __getattr__(self, name: str) -> object:
        return getattr(self._stage, name)

    def compile(self, *args: Any, **kwargs: Any) -> "_Stage":
        lowered = cast(jax.stages.Lowered, self._stage)
        return _Stage(lowered.compile(*args, **kwargs), self._prepare)

    def __call__(self, *args: object, **kwargs: object) -> object:
        args, kwargs = self._prepare((args, kwargs))
        return reveal(cast(jax.stages.Compiled, self._stage)(*args, **kwargs))


class Jitted(Generic[_Result]):
    """Compiles `fun` once for each set of untraced leaves.

    Two kinds of call trace `fun` anew, and leave nothing in the cache. One is a call
    under the caller's own trace, where Python state is read as if `fun` were called
    directly. The other has a mutable argument, whose changes no cache could see.
    """

    def __init__(
        self,
        fun: Callable[..., _Result],
        is_traced: IsLeaf = is_data,
        donate: tuple[int, ...] = (),
    ) -> None:
        self._fun, self._is_traced, self._donate = fun, is_traced, donate
        self._returns_constants = False
        history = recompiles.History()

        def restore(given: _Arguments) -> _Arguments:
            history.note(given := reveal(given), is_number)
            return given

        self._cached = self._compile(restore)

    def __call__(self, *args: object, **kwargs: object) -> _Result:
        compiled, (args, kwargs) = self._choose((args, kwargs))
        result = compiled(*args, **kwargs)
        return reveal(result) if self._returns_constants else result

    def lower(self, *args: object, **kwargs: object) -> jax.stages.Lowered:
        compiled, given = self._choose((args, kwargs))
        lowered = compiled.lower(*given[0], **given[1])
        if all(map(self._is_traced, jax.tree.leaves((args, kwargs)))):
            return lowered
        return cast(jax.stages.Lowered, _Stage(lowered, lambda x: self._choose(x)[1]))

    def _compile(
        self, restore: Callable[[_Arguments], _Arguments]
    ) -> jax.stages.Wrapped:
        def traced(*args: object, **kwargs: object) -> _Result:
            args, kwargs = restore((args, kwargs))
            with warn.once():
                result = self._fun(*args, **kwargs)
            self._returns_constants |= not all(map(is_data, jax.tree.leaves(result)))
            return hide(result)

        traced.__name__ = self._fun.__name__
        return jax.jit(traced, donate_argnums=self._donate)

    def _choose(self, given: _Arguments) -> tuple[jax.stages.Wrapped, _Arguments]:
        leaves, structure = jax.tree.flatten(given)
        # Outside a trace, one leaf speaks for all of its type, but for NumPy's arrays.
        samples = list(dict(zip(map(type, leaves), leaves, strict=True)).values())
        if is_tracing(samples):
            constants = {i: x for i, x in enumerate(leaves) if not self._is_traced(x)}
        else:
            kinds = {
                type(x)
                for x in samples
                if isinstance(x, np.ndarray) or not self._is_traced(x)
            }
            doubtful = [(i, x) for i, x in enumerate(leaves) if type(x) in kinds]
            constants = {i: x for i, x in doubtful if not self._is_traced(x)}
            if not constants:
                return self._cached, given
            if not any(map(_may_change, constants.values())):
                for i, x in constants.items():
                    leaves[i] = _Constant(x)
                return self._cached, structure.unflatten(leaves)

        # JAX's caches keep the arguments' structure, so the constants stay out of it.
        def restore(arrays: _Arguments) -> _Arguments:
            traced = iter(jax.tree.leaves(arrays))
            return structure.unflatten(
                constants[i] if i in constants else next(traced)
                for i in range(structure.num_leaves)
            )

        blanked = (None if i in constants else x for i, x in enumerate(leaves))
        return self._compile(restore), structure.unflatten(blanked)
