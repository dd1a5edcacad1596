"""Notices a number among the arguments that has a function compiled again and again."""

import collections
from collections.abc import Callable, Hashable

import jax
from jax.tree_util import DictKey, GetAttrKey

from jaccum._base.types import Path
from jaccum._base.warn import warn

_PATIENCE = 4  # Fewer values are more likely modes, or the phases of a run.


class History:
    """The numbers that one function has been traced with. It warns once."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, dict[object, None]] = collections.defaultdict(dict)
        self._has_warned = False

    def note(self, arguments: object, is_number: Callable[[object], bool]) -> None:
        leaves = jax.tree.leaves_with_path(arguments)
        # A number that changes along with the shapes is not what made the trace.
        shapes = hash(tuple(getattr(x, "shape", None) for _, x in leaves))
        for path, x in leaves:
            if not is_number(x) or self._has_warned:
                continue
            values = self._seen[shapes, path]
            values[x] = None
            if len(values) >= _PATIENCE:
                self._has_warned = True
                warn(
                    f"{_describe(path)} has been {', '.join(map(str, values))} in "
                    "turn, and each new value compiles the program again. Pass a "
                    "number that changes as an array: `jnp.asarray(x)`."
                )


def _describe(path: Path) -> str:
    named = [step for step in path if isinstance(step, DictKey | GetAttrKey)]
    if not named:
        return "A number among the arguments"
    last = named[-1]
    return f"The number `{last.key if isinstance(last, DictKey) else last.name}`"
