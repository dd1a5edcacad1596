"""`jax.jit` for functions whose arguments mix arrays with other objects."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from jaccum._checks import is_array


@dataclasses.dataclass(frozen=True, eq=False)
class _Constant:
    """A leaf that is compiled in. An unhashable one is known by its identity."""

    value: Any

    def _key(self) -> Any:
        try:
            hash(self.value)
        except TypeError:
            return id(self.value)
        return type(self.value), self.value

    def __hash__(self) -> int:
        return hash(self._key())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Constant) and self._key() == other._key()


jax.tree_util.register_static(_Constant)


def hide(tree: Any, is_traced: Callable[[Any], bool] = is_array) -> Any:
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
    fun: Callable[..., Any], is_traced: Callable[[Any], bool] = is_array
) -> Callable[..., Any]:
    """Compiles `fun` once for each set of untraced leaves."""

    def traced(args: Any) -> Any:
        return hide(fun(*reveal(args)))

    traced.__name__ = getattr(fun, "__name__", "jaccum")
    compiled = jax.jit(traced)
    return lambda *args: reveal(compiled(hide(args, is_traced)))


def is_array_or_float(x: Any) -> bool:
    """Traces Python floats too: they are data, where ints and bools may set shapes."""
    return is_array(x) or isinstance(x, float)
