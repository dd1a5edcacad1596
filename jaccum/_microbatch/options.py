"""The settings of one `value_and_grad`."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jaccum._base.mapped import Axes
from jaccum._core.rules import ReduceOp


@dataclasses.dataclass(frozen=True, eq=False)
class Options:
    fun: Callable[..., Any]
    microbatch_size: int | None
    has_aux: bool
    batch_argnums: tuple[int, ...]
    key_argnums: tuple[int, ...]
    state_argnum: int | None
    reduction: ReduceOp
    aux_reduction: Any
    transform: Callable[[Any], Any] | None
    dtype: Any
    axes: Axes
    sparse: Any

    def __post_init__(self) -> None:
        argnums = self.argnums
        if (
            not self.batch_argnums
            or any(type(i) is not int or i < 1 for i in argnums)
            or len(set(argnums)) < len(argnums)
        ):
            raise ValueError(
                f"batch_argnums={self.batch_argnums}, key_argnums={self.key_argnums} "
                f"and state_argnum={self.state_argnum} must be distinct positions from "
                "1 up, with at least one batch. Argument 0 is the parameters."
            )

    @property
    def argnums(self) -> tuple[int, ...]:
        """The positions of all arguments that do not pass through."""
        state = () if self.state_argnum is None else (self.state_argnum,)
        return self.batch_argnums + self.key_argnums + state
