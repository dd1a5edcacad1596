"""The checked options of one `value_and_grad` or `microbatch`."""

import dataclasses
from typing import TypeAlias

from jaccum._base.types import Axes, Fun, Mask, Prefix
from jaccum._core.rules import ReduceOp

Argument: TypeAlias = int | str
"""A position, or a parameter's name."""


@dataclasses.dataclass(frozen=True, eq=False)
class Settings:
    """`batch_axes` has an entry for each of `batch_argnums`."""

    fun: Fun
    microbatch_size: int | None
    batch_argnums: tuple[Argument, ...]
    batch_axes: Prefix
    key_argnums: tuple[Argument, ...]
    axes: Axes
    # Whether `fun` returns a loss to differentiate. The rest is for those that do.
    has_loss: bool = False
    aux_reduction: Prefix = None
    has_aux: bool = False
    state_argnum: Argument | None = None
    state_reduction: Prefix = None
    reduction: ReduceOp = ReduceOp.MEAN
    skip_empty: bool = False
    transform: Fun | None = None
    dtype: Prefix = None
    sparse: Mask = None
    keep_max: Mask = None
    grad_dtype: Prefix = None
    grad_sharding: Prefix = None
