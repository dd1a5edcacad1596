"""One operation in two traces, and what a rule may demand of it or change in it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NoReturn

from jax import Array

from jaccum._partition.graph import Node, Value
from jaccum._partition.matching import Mismatch
from jaccum._positions import padding
from jaccum._positions.links import Link
from jaccum._positions.padding import Axis, Cut, Ends, Lost, State

MOVES = "moves positions in a way that cannot be followed"
COUNTS = "combines all positions of something that is not masked, such as `arange`"
CLASH = "combines positions that are in different orders"
_Edit = Callable[[Array], Array]


@dataclasses.dataclass
class Demands:
    """What has to hold for all operations together.

    Attributes:
        margin: The positions of padding that each row has to keep.
        untied: The ends that have to be known from the batch's, and who needs them.
    """

    ends: Ends
    margin: int = 0
    untied: dict[int, Node] = dataclasses.field(default_factory=dict)


def cut_of(x: Value, own: Value, axis: int, found: Axis) -> Cut | None:
    """`None` if a microbatch's positions cannot be told apart along the axis."""
    full, short = x.shape[axis] // found.outer, own.shape[axis] // found.outer
    rows = x.fact.rows and x.fact.rows.definite(x.shape)
    if not found.positions or full % found.positions:
        return None
    if rows and rows.axis == axis and (rows.inner or 1) % full:
        return None
    return Cut(axis, full, short, full // found.positions, found.end)


@dataclasses.dataclass
class Step:
    """One operation, for full rows and for shorter ones.

    Attributes:
        sealed: Whether it will run as it was traced, and so has to be right as it is.
        before: The changes to make to its operands, by position.
        after: Those to its results.
    """

    full: Node
    own: Node
    given: Sequence[State]
    demands: Demands
    sealed: bool
    before: list[tuple[int, _Edit]] = dataclasses.field(default_factory=list)
    after: list[_Edit] = dataclasses.field(default_factory=list)

    @property
    def name(self) -> str:
        return self.own.name

    @property
    def ends(self) -> Ends:
        return self.demands.ends

    def refuse(self, reason: str = MOVES) -> NoReturn:
        raise Mismatch(self.full, reason)

    def equate(self, a: int, b: int, reason: str = CLASH) -> None:
        if not self.ends.equate(a, b):
            self.refuse(reason)

    def keep_padding(self, axis: Axis, count: int = 1) -> None:
        """Demands that the last `count` positions which are kept are padding."""
        if axis.end:
            self.demands.margin = max(self.demands.margin, count - axis.spare)

    def cut(self, i: int, axis: int) -> Cut:
        x, own = self.full.inputs[i], self.own.inputs[i]
        return cut_of(x, own, axis, self.given[i].axes[axis]) or self.refuse()

    def plain(self, i: int, axis: int) -> Axis:
        """An operand's axis, which must hold the positions and nothing else."""
        found = self.given[i].axes[axis]
        is_plain = found.positions == self.full.inputs[i].shape[axis]
        return found if is_plain else self.refuse()

    def along(self, link: Link) -> list[Axis | None]:
        """Each operand's axis in `link`, if it has one that is cut."""
        axes = dict(link.operands)
        return [x.axes.get(axes.get(i, -1)) for i, x in enumerate(self.given)]

    def extend(self, link: Link) -> None:
        """Has it run on operands of full length, which are filled along `link`."""
        for i, axis in link.operands:
            found, cuts = self.given[i].axes[axis], [self.cut(i, axis)]
            if found.tail:
                self.refuse()
            self.keep_padding(found)
            edit = functools.partial(padding.extend, cuts=cuts, ends=self.ends)
            self.before.append((i, edit))

    def join(self, axes: Sequence[Axis]) -> Axis:
        """What holds for any entrywise function of values with these `axes`."""
        varying = [x for x in axes if x.end]
        if not varying:
            return axes[0].holding(Lost.FILL)
        first, kinds = varying[0], {x.lost for x in varying}
        for x in varying:
            self.equate(first.end, x.end)
            if x.outer != first.outer:
                self.refuse(CLASH)
        lost = next(x for x in (Lost.DATA, Lost.PATTERN, Lost.FILL) if x in kinds)
        tail = max(x.tail for x in varying)
        if tail and Lost.PATTERN in kinds:
            self.refuse()
        data = [x for x in varying if x.has_data]
        spare = min((x.spare for x in data), default=0)
        positions = first.positions * all(x.positions for x in varying)
        found = first._replace(has_data=bool(data), spare=spare, tail=tail)
        is_offset = any(x.is_offset for x in varying)
        return found._replace(positions=positions, is_offset=is_offset).holding(lost)

    def either(self, axes: Sequence[Axis]) -> Axis:
        """What holds for a value that may have any of these `axes`."""
        found, fills = self.join(axes), {x.fill for x in axes}
        is_same = found.lost is Lost.FILL and len(fills) == 1
        return found.holding(Lost.FILL, fills.pop()) if is_same else found
