"""The checked options of one `value_and_grad` or `microbatch`."""

import dataclasses
from collections.abc import Callable
from typing import Literal, TypeAlias

from jaccum._base.types import Axes, Mask, Prefix
from jaccum._call.trim import Trim
from jaccum._core.rules import ReduceOp

Argument: TypeAlias = int | str
"""A position, or a parameter's name."""
TileSize: TypeAlias = int | Literal["auto"] | None


@dataclasses.dataclass(frozen=True, eq=False)
class Settings:
    """The options, with those that describe the batch made alike.

    Attributes:
        batch_axes: An entry for each of `batch_argnums`.
        trim: Its `axes` is a prefix tree of the tuple of the batch arguments.
        is_declared: Whether the caller has said how the results of microbatches
            combine. Otherwise `fun` is read, and `reduction` says nothing.
    """

    fun: Callable[..., object]
    microbatch_size: int | None
    batch_argnums: tuple[Argument, ...]
    batch_axes: Prefix
    key_argnums: tuple[Argument, ...]
    axes: Axes
    optimize: bool = True
    tile_size: TileSize = "auto"
    trim: Trim | None = None
    is_declared: bool = False
    # Whether `fun` returns a loss to differentiate. The rest is for those that do.
    has_loss: bool = False
    aux_reduction: Prefix = None
    has_aux: bool = False
    state_argnum: Argument | None = None
    state_reduction: Prefix = None
    reduction: ReduceOp = ReduceOp.MEAN
    carry_state: bool = False
    skip_empty: bool = False
    transform: Callable[..., object] | None = None
    dtype: Prefix = None
    sparse: Mask = None
    keep_max: Mask = None
    grad_dtype: Prefix = None
    grad_sharding: Prefix = None
