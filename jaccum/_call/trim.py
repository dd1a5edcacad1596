"""`Trim`, and what it says of a batch: each row's length, and the axes to cut."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaccum._base import checks
from jaccum._base.types import Prefix


@dataclasses.dataclass(frozen=True, eq=False)
class Trim:
    """Groups rows by length, and cuts the padding off each microbatch.

    Pass it as `trim=`. `microbatch_size` then counts rows of full length: a microbatch
    of half the length holds twice the rows. Rows are grouped on the device, so the
    model is compiled once for each length, and a new batch compiles nothing.

    You promise that cutting positions beyond a row's length changes no row's result.
    That holds for causal attention on the right, and wherever attention is masked, if
    each metric and each term of the loss is masked too. `jaccum.check` tests it.

    Attributes:
        mask: A function of the batch arguments that gives a `(rows, length)` array,
            which is nonzero wherever a position matters. That includes a prompt, which
            the loss may leave out.
        axes: A prefix tree of the batch: an axis, a tuple of them, or `None`. `"auto"`
            is every axis, but that of the rows, whose size is `length` or `length + 1`,
            and which `fun` uses together with the mask's positions. Each loses the
            same number of positions.
        halvings: How often the length may be halved, rounding up.
        side: Where the padding is, `"right"` or `"left"`.

    Examples:
        >>> def loss(w, x):
        ...     return jnp.mean(w * x, where=x > 0)
        >>> x = jnp.array([[1.0, 0, 0, 0], [2, 3, 4, 5], [6, 7, 0, 0]])
        >>> trim = jaccum.Trim(lambda x: x > 0)
        >>> grad_fn = jaccum.value_and_grad(loss, microbatch_size=1, trim=trim)
        >>> print(f"{grad_fn(jnp.ones(()), x)[1]:.1f}")
        4.0
    """

    mask: Callable[..., ArrayLike]
    _: dataclasses.KW_ONLY
    axes: Prefix = "auto"
    halvings: int = 3
    side: Literal["left", "right"] = "right"

    def __post_init__(self) -> None:
        if not callable(self.mask):
            raise TypeError(
                f"`mask` is {checks.describe(self.mask)}. Pass a function of the batch "
                "that gives it: `Trim(lambda batch: batch['mask'])`."
            )
        if not _is_int(self.halvings):
            raise TypeError(
                f"`halvings` is {checks.describe(self.halvings)}. Pass an int."
            )
        if self.halvings < 0:
            raise ValueError(f"`halvings` is {self.halvings}. Pass 0 or more.")
        if self.side not in ("left", "right"):
            raise ValueError(
                f"`side` is {self.side!r}. Pass the padding's: 'left' or 'right'."
            )
        for path, x in jax.tree.leaves_with_path(self.axes):
            if not (_is_int(x) or (isinstance(x, str) and x == "auto")):
                raise TypeError(
                    f"{checks.leaf_name('axes', path)} is {x!r}. Pass an axis, a tuple "
                    "of them, None or 'auto'."
                )


def _is_int(x: object) -> bool:
    return isinstance(x, numbers.Integral) and not isinstance(x, bool)


def lengths(trim: Trim, batch: tuple[object, ...], rows: int) -> tuple[Array, int]:
    """Each row's length, and the full one."""
    mask = trim.mask(*batch)
    if (
        not checks.is_array(mask)
        or mask.ndim != 2
        or len(mask) != rows
        or not mask.size
    ):
        raise ValueError(
            f"The result of `Trim`'s `mask` is {checks.describe(mask)}, but must have "
            f"the shape (rows, length), with {rows} rows. Return an array that is "
            "nonzero wherever a position matters: put the rows first, and reduce any "
            "other axis with `any`."
        )
    full = mask.shape[1]
    counts = jnp.arange(1, full + 1, dtype=jnp.int32)
    counts = counts if trim.side == "right" else counts[::-1]
    return jnp.max(jnp.where(jnp.astype(mask, bool), counts[None], 0), axis=1), full


def entries(axes: object, tree: object) -> list[object]:
    """Each leaf's entry in `axes`, in which a tuple is either a container or axes."""
    if (
        isinstance(axes, tuple | list)
        and isinstance(tree, tuple | list)
        and len(axes) == len(tree)
    ):
        return [x for pair in zip(axes, tree, strict=True) for x in entries(*pair)]
    are_axes = isinstance(axes, tuple | list) and all(map(_is_int, axes))
    if are_axes or axes is None or jax.tree_util.all_leaves([axes]):
        return [axes] * len(jax.tree.leaves(tree))
    children, structure = jax.tree.flatten(axes, lambda x: x is not axes)
    try:
        subtrees = structure.flatten_up_to(tree)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"`Trim`'s `axes` does not match the batch: {error}\nPass one entry for "
            "all leaves, or a tree with the same keys as the batch."
        ) from None
    return [x for pair in zip(children, subtrees, strict=True) for x in entries(*pair)]


def axes_to_cut(
    name: str, shape: tuple[int, ...], row_axis: int | None, entry: object, full: int
) -> tuple[int, ...]:
    """The axes of one array that lose positions, from its entry in `Trim.axes`."""
    if isinstance(entry, str):
        fits = (a for a, n in enumerate(shape) if n in (full, full + 1))
        return tuple(a for a in fits if a != row_axis)
    given: list[int] = jax.tree.leaves(entry)
    for axis in given:
        if not -len(shape) <= axis < len(shape):
            problem = "which it does not have"
        elif axis % len(shape) == row_axis:
            problem = "which holds its rows"
        elif shape[axis] < full - 1:
            problem = f"which is shorter than the mask's {full} positions"
        else:
            continue
        raise ValueError(
            f"`Trim`'s `axes` cuts axis {axis} of {name}, of shape {shape}, {problem}. "
            "Give each leaf the axes of its positions, or None if it has none."
        )
    return tuple(sorted({int(axis) % len(shape) for axis in given}))
