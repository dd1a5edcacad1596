"""What a loop is asked to do. It never sees the caller's function."""

import dataclasses
from collections.abc import Callable, Sequence

from jaccum._base.types import Axes
from jaccum._call.call import Inputs
from jaccum._call.replicas import Replicas
from jaccum._call.settings import TileSize
from jaccum._jaxpr.jaxprs import Program
from jaccum._loop.plan import Plan, Shape
from jaccum._loop.results import Result
from jaccum._rows.slices import Gradient


@dataclasses.dataclass(frozen=True)
class Loop:
    """A function of one microbatch, and the arrays that it is to be run on.

    Attributes:
        body: It is traced once for each shape of microbatch.
        own_axes: The mapped axes over which each replica keeps its own results.
        reads_rules: Whether `body` may have custom rules that nothing has proved.
        can_retrace: Whether `body` may be called again, where its program will not do.
        transform: Applied to each microbatch's gradients.
        revise: Corrects the plan, from the body's program for a full microbatch.
        state_rules: The entry in `state_reduction` for each array of the state.
    """

    body: Callable[[Inputs, Shape], Result]
    inputs: Inputs
    plan: Plan
    replicas: Replicas
    optimize: bool
    tile_size: TileSize
    own_axes: Axes = ()
    reads_rules: bool = False
    can_retrace: bool = False
    skip_empty: bool = False
    transform: Callable[[list[Gradient]], list[Gradient]] | None = None
    state_rules: Sequence[str | None] = ()
    carry_state: bool = True
    revise: Callable[[Plan, Program], Plan] | None = None

    @property
    def joined_axes(self) -> Axes:
        return tuple(axis for axis in self.replicas.axes if axis not in self.own_axes)
