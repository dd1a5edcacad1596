"""Names for the types of pytrees, arrays and axes."""

from collections.abc import Callable, Hashable
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np
from jax.core import ShapedArray

PyTree: TypeAlias = Any
"""Nested containers, with leaves of any kind."""

Tree = TypeVar("Tree")
"""A pytree that comes back in the structure that it came in."""

Leaf: TypeAlias = Any
"""One leaf of a pytree, before anything has checked what it is."""

Prefix: TypeAlias = Any
"""One setting for a whole pytree, or a tree of settings for its subtrees."""

Mask: TypeAlias = Any
"""A prefix tree of booleans, or a function from the parameters to one."""

Total: TypeAlias = Any
"""What a rule has combined so far: an array, or a tuple of arrays."""

Shaped: TypeAlias = jax.Array | np.ndarray | jax.ShapeDtypeStruct | ShapedArray
"""An array, or what describes one."""

Fun: TypeAlias = Callable[..., PyTree]
"""A user's function."""

Axes: TypeAlias = tuple[Hashable, ...]
AxisName: TypeAlias = Hashable | tuple[Hashable, ...] | None
IsLeaf: TypeAlias = Callable[[object], bool]
Path: TypeAlias = jax.tree_util.KeyPath
