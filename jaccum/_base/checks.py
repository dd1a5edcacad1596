"""Argument checks, with errors that name the argument or the leaf."""

import numbers
from collections.abc import Callable
from typing import Any, TypeGuard, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaccum._base.types import IsLeaf, Tree

_T = TypeVar("_T")
_INT32 = np.iinfo(np.int32)


def leaf_name(root: str, path: jax.tree_util.KeyPath) -> str:
    """Spells a leaf as the caller would: `grads['head']['bias']`."""
    return root + jax.tree_util.keystr(path)


def leaf_names(root: str, tree: object, is_leaf: IsLeaf | None = None) -> list[str]:
    """Spells every leaf of `tree`, in order."""
    return [leaf_name(root, p) for p, _ in jax.tree.leaves_with_path(tree, is_leaf)]


def find(tree: object, types: type[_T] | tuple[type[_T], ...]) -> list[_T]:
    """The outermost nodes of `tree` that are of these types."""
    nodes = jax.tree.leaves(tree, lambda x: isinstance(x, types))
    return [x for x in nodes if isinstance(x, types)]


def is_array(x: object) -> TypeGuard[Array]:
    return isinstance(x, jax.Array | np.ndarray | np.generic)


def is_numeric(x: object) -> TypeGuard[Array | float]:
    """Whether `x` is a Python number, or an array of numbers or booleans."""
    if is_array(x):
        return jnp.issubdtype(x.dtype, jnp.number) or x.dtype == np.bool_
    return isinstance(x, int | float | complex)


def is_inexact_array(x: object) -> TypeGuard[Array]:
    return is_array(x) and jnp.issubdtype(x.dtype, jnp.inexact)


def on_host(x: object) -> bool:
    """Whether `x` can be read without waiting for a device."""
    return not isinstance(x, jax.Array)


def is_host_zero(x: object) -> bool:
    return x is not None and on_host(x) and bool(x == 0)


def describe(x: object) -> str:
    if is_array(x):
        return f"an array of dtype {x.dtype} and shape {x.shape}"
    return f"of type {type(x).__name__}"


def scalar(name: str, x: object, expected: str, *kinds: type) -> Array | float:
    """Refuses anything but a scalar whose dtype is one of `kinds`."""
    if not is_numeric(x) or not any(
        jnp.issubdtype(x.dtype if is_array(x) else type(x), kind) for kind in kinds
    ):
        raise TypeError(f"`{name}` is {describe(x)}. Pass {expected}.")
    if np.ndim(x) != 0:
        raise ValueError(
            f"`{name}` has shape {np.shape(x)}, but must be a scalar. Reduce it, and "
            f"pass {expected}."
        )
    return x


def step(name: str, x: object) -> ArrayLike:
    """Checks a global or local step."""
    x = scalar(name, x, "an integer step", jnp.integer)
    if not on_host(x):
        return x
    if not _INT32.min <= x <= _INT32.max:
        raise ValueError(f"`{name}` is {x}. Steps are int32: pass one that fits.")
    return np.int32(x)


def count(name: str, x: object) -> ArrayLike:
    """Checks a number of gradients. It may be a float, as schedules return them."""
    x = scalar(name, x, "a number of gradients", jnp.integer, jnp.floating)
    if not on_host(x):
        return x
    if not (1 <= x <= _INT32.max and x == int(x)):
        raise ValueError(
            f"`{name}` is {x}, but it counts gradients. Pass a whole number that is "
            "at least 1 and fits an int32."
        )
    return np.int32(x)


def size(name: str, x: object) -> int:
    """Checks a number that sets a shape."""
    if isinstance(x, bool) or not isinstance(x, numbers.Integral):
        raise TypeError(f"`{name}` is {describe(x)}. It sets a shape: pass an int.")
    if int(x) < 1:
        raise ValueError(f"`{name}` is {x}. Pass an int that is at least 1.")
    return int(x)


def flag(name: str, x: object) -> ArrayLike:
    x = scalar(name, x, "one boolean", jnp.bool_)
    return np.bool_(x) if on_host(x) else x


def weight(x: object, dtype: DTypeLike) -> ArrayLike:
    """Checks a gradient's weight, and gives a host number the dtype of the total."""
    expected = "the number of rows or tokens behind the gradient"
    x = scalar("weight", x, expected, jnp.integer, jnp.floating, jnp.bool_)
    if not on_host(x):
        return x
    if not 0 <= float(x) <= float(jnp.finfo(dtype).max):
        raise ValueError(
            f"`weight` is {x}, but must be finite and not negative. Pass {expected}, "
            "or 0 for a gradient that should add nothing."
        )
    return np.array(x, dtype)


def float_dtypes(name: str, dtypes: Tree) -> Tree:
    """Checks a prefix tree of dtypes for gradients, in which `None` is the default."""

    def check(path: jax.tree_util.KeyPath, dtype: DTypeLike) -> np.dtype:
        if not jnp.issubdtype(dtype, jnp.inexact):
            raise TypeError(
                f"{leaf_name(name, path)}={jnp.dtype(dtype).name} cannot hold "
                "gradients. Pass a floating-point dtype, or None for the default."
            )
        return jax.dtypes.canonicalize_dtype(dtype)

    return jax.tree.map_with_path(check, dtypes)


def transformation(
    inner: optax.GradientTransformation, name: str = "inner"
) -> optax.GradientTransformationExtraArgs:
    if not (hasattr(inner, "init") and hasattr(inner, "update")):
        raise TypeError(
            f"`{name}` is {describe(inner)}. Pass an optax transformation, such as "
            "`optax.adam(1e-3)`."
        )
    return optax.with_extra_args_support(inner)


def depends(fun: Callable[[list[Array]], object], arrays: list[Array]) -> bool:
    """Whether the result of `fun` may change with `arrays`. Nothing is computed.

    `vmap` follows its argument through every call, loop and branch, and refuses a
    result that it has reached. If it fails for any other reason, the answer is yes too.
    """
    mapped = jax.vmap(fun, out_axes=None, axis_size=1)
    try:
        jax.eval_shape(lambda: mapped([x[None] for x in arrays]))
    except Exception:
        return True
    return False


def broadcast_prefix(
    name: str,
    prefix: object,
    root: str,
    tree: object,
    is_leaf: IsLeaf | None = None,
) -> list[Any]:
    """Gives each leaf of `tree` its entry in `prefix`, where `None` is an entry."""
    entries, structure = jax.tree.flatten(prefix, is_leaf=lambda x: x is None)
    try:
        subtrees = structure.flatten_up_to(tree)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"`{name}` does not match `{root}`: {error}\nPass one value for all "
            f"leaves, or a tree with the same keys as `{root}`."
        ) from None
    return [
        entry
        for entry, subtree in zip(entries, subtrees, strict=True)
        for _ in jax.tree.leaves(subtree, is_leaf)
    ]


def mask(name: str, given: object, params: object) -> list[bool]:
    """Gives each leaf of `params` its flag, from a mask like `optax.masked`'s."""

    def is_flag(x: object) -> bool:
        return isinstance(x, bool | np.bool_)

    # An Equinox module of booleans is callable too, but it is a mask.
    if callable(given) and not any(map(is_flag, jax.tree.leaves(given))):
        given = given(params)
    for path, entry in jax.tree.leaves_with_path(given):
        if not is_flag(entry):
            raise TypeError(
                f"{leaf_name(name, path)} is {describe(entry)}. Pass a tree of Python "
                "booleans, or a function from the parameters to one."
            )
    return [bool(x) for x in broadcast_prefix(name, given, "params", params)]
