"""`trim` for a program that is read: loops for each length, and the rest at full."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
from jax import Array

from jaccum._base import warn
from jaccum._call.call import Inputs
from jaccum._jaxpr import jaxprs
from jaccum._loop.by_length import ByLength, Cut
from jaccum._loop.plan import Shape
from jaccum._lower import reading, schedule
from jaccum._lower.reading import Reading
from jaccum._partition import graph
from jaccum._partition.graph import COPY, Graph, Node, Value
from jaccum._partition.matching import Mismatch
from jaccum._partition.partition import Kind
from jaccum._positions import padding
from jaccum._positions.cropping import Cropping, States
from jaccum._positions.padding import END, START, Axis, Ends, Lost, State
from jaccum._positions.pairs import Pairs
from jaccum._positions.step import MOVES, cut_of

_LEAVES = "gives positions to the whole batch that cannot be put back in their places"


@dataclasses.dataclass
class Shorter:
    """The program for rows of one length.

    Attributes:
        values: Its counterparts of the full program's values.
        cuts: What the full values lose that enter the loops, or leave them.
        repeated: The results that get their last position back in place of zeros.
        margin: The positions of padding that a row has to keep, to be run by it.
    """

    reading: Reading
    values: dict[Value, Value]
    ends: Ends
    cuts: dict[Value, list[padding.Cut]] = dataclasses.field(default_factory=dict)
    repeated: set[Value] = dataclasses.field(default_factory=set)
    margin: int = 0

    def crop(self, x: Value, array: Array) -> Array:
        return padding.crop(array, self.cuts.get(x, ()), self.ends)

    def extend(self, x: Value, array: Array) -> Array:
        zeros = x not in self.repeated
        return padding.extend(array, self.cuts.get(x, ()), self.ends, zeros)


class Trimming(NamedTuple):
    """A plan, and the program for each number of positions that it may cut off."""

    plan: ByLength
    shorter: dict[int, Shorter]


def prepare(full: Reading) -> Trimming | None:
    """Traces `fun` for each length. `None` if nothing is trimmed."""
    call, shorter = full.call, dict[int, Shorter]()
    if call.settings.trim is None:
        return None
    planned = schedule.tied(call, schedule.of(call), full.program)
    if not isinstance(planned, ByLength):
        return None
    if any(x is reading.ASKED for x in jax.tree.leaves(full.values.aux)):
        warn.warn(
            "`trim` cuts nothing, as beside `skip_empty` a rule in `aux_reduction` "
            "needs `fun` itself on each microbatch, where it would see a shorter "
            "length. Leave one of the two options out."
        )
        return None
    for shape in reversed(planned.shorter):
        try:
            shorter[shape.cut] = _for_shape(full, planned, shape)
        except Mismatch as mismatch:
            if shorter:  # JAX traces other operations for very few positions.
                break
            warn.warn(
                f"At {jaxprs.location(*mismatch.path)}, `fun` {mismatch.reason}, so "
                "`trim` cuts nothing. Write it without branching on the length, with "
                "the padding masked and left at its end of the rows, and with what "
                "needs the length outside `rowwise` and custom rules. Or leave `trim` "
                "out."
            )
            return None
    planned = dataclasses.replace(
        planned,
        lengths=planned.lengths + max(x.margin for x in shorter.values()),
        shorter=tuple(x for x in planned.shorter if x.cut in shorter),
    )
    return Trimming(planned, shorter)


def _shortened(types: Inputs, cuts: Sequence[Cut], by: int) -> Inputs:
    new = types._replace(shared=[*types.shared], rows=[*types.rows])
    for cut in cuts:
        x = getattr(new, cut.field)[cut.position]
        shape = tuple(n - by * (axis in cut.axes) for axis, n in enumerate(x.shape))
        getattr(new, cut.field)[cut.position] = x.update(shape=shape)
    return new


def _for_shape(full: Reading, planned: ByLength, shape: Shape) -> Shorter:
    types = _shortened(full.types, planned.cuts, shape.cut)
    with schedule.explaining(full.call, planned, shape):
        own = reading.for_types(
            full.call, full.inputs, types, full.trained, bool(full.batch), full.also
        )
    ours, theirs = (
        Graph(x.inputs, list(x.kinds), x.outputs)
        for x in (full.partition, own.partition)
    )
    if not ours.nodes:
        return Shorter(
            own, dict(zip(ours.inputs, theirs.inputs, strict=True)), Ends(END)
        )
    pairs = Pairs(ours, theirs, ours.nodes[-1])
    made = (x for node in pairs.nodes for x in node.outputs)
    values = {pairs.values[x]: x for x in (*theirs.inputs, *made)}
    cropping = Cropping(START if planned.left else END)
    found = Shorter(own, values, cropping.ends)
    states = _of_inputs(full, own, planned)
    nodes, reads = _in_loops(full, found, pairs)
    for x in (x for x in reads if x in own.partition.makers):
        _enter(full, found, cropping, states, pairs.values[x])
    live = {*theirs.outputs, *(x for node in theirs.nodes for x in node.inputs)}
    cropping.run(pairs, nodes, states, live)
    read = {x for node in full.stages.outside for x in node.inputs}
    for x in _exports(full):
        _leave(full, found, states[values[x]], x, is_read=x in read)
    cropping.finish()
    found.margin = max(found.margin, cropping.demands.margin)
    return found


def _exports(found: Reading) -> Iterator[Value]:
    return (x for exports in found.stages.exports.values() for x in exports)


def _of_inputs(full: Reading, own: Reading, planned: ByLength) -> States:
    inputs, end = own.by_role(), START if planned.left else END
    states = {x: State({}, of_rows=bool(x.fact.rows)) for x in own.partition.inputs}
    for cut in planned.cuts:
        shape = getattr(full.types, cut.field)[cut.position].shape
        has_rows = cut.field == "rows" or (
            0 not in cut.axes and shape[0] == full.call.num_rows
        )
        lost = Lost.DATA if cut.fill is None else Lost.FILL
        like = (
            Axis(lost, end, 0, fill=cut.fill, has_data=True)
            if has_rows
            else Axis(Lost.PATTERN, end, 0)
        )
        axes = {
            a: like._replace(positions=shape[a], spare=max(shape[a] - planned.full, 0))
            for a in cut.axes
        }
        states[getattr(inputs, cut.field)[cut.position]] = State(axes, of_rows=has_rows)
    return states


def _in_loops(
    full: Reading, found: Shorter, pairs: Pairs
) -> tuple[list[Node], list[Value]]:
    """The nodes that a loop may run for shorter rows, and what else they read."""
    ours, theirs = full.partition, found.reading.partition
    for other, node in pairs.nodes.items():
        kinds = ours.kinds[node], theirs.kinds[other]
        if kinds[0] is not kinds[1] and Kind.WHOLE in kinds:
            raise Mismatch(_line(full, node.outputs[0]) if node.outputs else node)
    counts = (
        x for node in ours.nodes(Kind.BY_ROW) for x in node.outputs if x.fact.summed
    )
    results = [*_exports(full), *counts]
    for x in results:
        if x not in found.values or not _has_same_rows(x, found.values[x]):
            raise Mismatch(_line(full, x), _LEAVES)
    for stage, exports in full.stages.exports.items():
        given = {found.values.get(x) for x in full.stages.body(stage, exports, True)[1]}
        wanted = [found.values[x] for x in exports]
        for x in found.reading.stages.body(stage, wanted, True)[1]:
            if x in theirs.makers and x not in given:
                raise Mismatch(_line(found.reading, x))
    return graph.needed(
        theirs.nodes(Kind.SHARED, Kind.BY_ROW),
        [found.values[x] for x in results],
        keep=lambda x: x.has_effects,
    )


def _has_same_rows(x: Value, own: Value) -> bool:
    ours, theirs = x.fact.rows, own.fact.rows
    if not (ours and theirs):
        return (ours, x.fact.summed) == (theirs, own.fact.summed)
    if ours.axis != theirs.axis:
        return False
    # Positions may lie within a row, so that the runs of all rows are what is equal.
    a, b = (
        y.shape[rows.axis] // (rows.definite(y.shape).inner or 1)
        for y, rows in [(x, ours), (own, theirs)]
    )
    return a == b or ours.inner == theirs.inner


def _enter(
    full: Reading, found: Shorter, cropping: Cropping, states: States, x: Value
) -> None:
    """`x` is made outside the loops, at full length, and each cuts what it needs."""
    own, line = found.values.get(x), _line(full, x)
    if own is None or not _has_same_rows(x, own):
        raise Mismatch(line, MOVES)
    state, found.cuts[x] = cropping.pattern(x, own, line)
    maker = found.reading.partition.makers[own]
    if maker.name == COPY and maker.inputs[0] in found.reading.partition.inputs:
        given = states[maker.inputs[0]]  # It is an argument that has the batch's rows.
        for axis, like in given.axes.items():
            cropping.ends.equate(state.axes[axis].end, like.end)
        state = given
    states[own] = state._replace(of_rows=True)


def _leave(
    full: Reading, found: Shorter, state: State, x: Value, is_read: bool
) -> None:
    """`x` is a loop's result, which gets its positions back.

    Zeros will not do if it `is_read` again: `where(mask, x, -inf)` has something else
    there, which a quantile over the batch sees. So its last position is repeated.
    """
    found.cuts[x] = []
    for axis, kept in state.axes.items():
        cut = cut_of(x, found.values[x], axis, kept)
        is_pattern = kept.lost is Lost.PATTERN and (is_read or not kept.has_data)
        if cut is None or is_pattern or kept.tail:
            raise Mismatch(_line(full, x), _LEAVES)
        found.cuts[x].append(cut)
        if is_read or (kept.lost is Lost.FILL and kept.fill != 0):
            found.repeated.add(x)
    if x in found.repeated:
        found.margin = max(found.margin, *(1 - y.spare for y in state.axes.values()))


def _line(found: Reading, x: Value) -> Node:
    """The node that makes `x`, or the original that it is a copy of."""
    node = found.partition.makers[x]
    return node if node.path else found.partition.makers.get(node.inputs[0], node)
