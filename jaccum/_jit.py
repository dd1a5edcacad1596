"""`jax.jit` for functions whose arguments mix arrays with other objects."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaccum._checks import is_array, is_numeric


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Constant:
    """A leaf that is compiled in."""

    value: Any

    def _key(self) -> Any:
        return (
            id(self.value)
            if _may_change(self.value)
            else (type(self.value), self.value)
        )

    def __hash__(self) -> int:
        return hash(self._key())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Constant) and self._key() == other._key()


def _may_change(x: Any) -> bool:
    """Whether `x` has no hash of its contents. Functions are trusted, as by `jit`."""
    try:
        hash(x)
    except TypeError:
        return True
    return type(x).__hash__ is object.__hash__ and not callable(x)


def is_data(x: Any) -> bool:
    """Arrays, but for NumPy's ints and bools, which may set shapes like Python's."""
    return is_array(x) and not isinstance(x, np.integer | np.bool_)


def numbers_to_arrays(tree: Any) -> Any:
    """Makes a loop's carry traceable: a number in it changes from step to step."""
    return jax.tree.map(lambda x: jnp.asarray(x) if is_numeric(x) else x, tree)


def hide(tree: Any, is_traced: Callable[[Any], bool] = is_data) -> Any:
    """Moves the leaves that cannot be traced into the tree's structure."""
    return jax.tree.map(lambda x: x if is_traced(x) else _Constant(x), tree)


def reveal(tree: Any) -> Any:
    """Undoes `hide`."""
    return jax.tree.map(
        lambda x: x.value if isinstance(x, _Constant) else x,
        tree,
        is_leaf=lambda x: isinstance(x, _Constant),
    )


def jit(
    fun: Callable[..., Any], is_traced: Callable[[Any], bool] = is_data
) -> Callable[..., Any]:
    """Compiles `fun` once for each set of untraced leaves."""

    def compile_anew() -> Any:
        def traced(args: Any) -> Any:
            return hide(fun(*reveal(args)))

        traced.__name__ = fun.__name__
        return jax.jit(traced)

    cached = compile_anew()

    def call(*args: Any) -> Any:
        # The cache could not tell that a mutable object has changed.
        mutable = any(
            not is_traced(x) and _may_change(x) for x in jax.tree.leaves(args)
        )
        return reveal((compile_anew() if mutable else cached)(hide(args, is_traced)))

    return call


def is_array_or_float(x: Any) -> bool:
    """Traces Python floats too: they are data, where ints and bools may set shapes."""
    return is_array(x) or isinstance(x, float)
