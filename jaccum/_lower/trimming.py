"""`trim` for a program that is read: loops for each length, and the rest at full."""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaccum._base import warn
from jaccum._call.call import Inputs
from jaccum._jaxpr import jaxprs
from jaccum._loop import by_length
from jaccum._loop.by_length import ByLength
from jaccum._lower import reading, schedule
from jaccum._lower.reading import Reading
from jaccum._partition import graph, hints, kernels, samples
from jaccum._partition.graph import Node, Value
from jaccum._partition.partition import Kind

# JAX leaves these out where they would change nothing, as `table[:length]` may.
_OPTIONAL = ("broadcast_in_dim", "dynamic_slice", "pad", "reshape", "slice", "squeeze")
_SCALES = ("div", "mul")
_Numbers = dict[Value, list["_Operand"]]
"""For a scalar that is made of constants alone, the operands that it is made of."""


class _Operand(NamedTuple):
    """An input of a node for shorter rows, and of its counterpart for full ones."""

    full: Node
    own: Node
    position: int

    def lengthen(self, numbers: _Numbers) -> None:
        """Makes it the number that it is at full length, as `jnp.sqrt(length)` is."""
        x = self.own.inputs[self.position]
        if x.constant is not None:
            self.own.inputs[self.position] = self.full.inputs[self.position]
        for operand in numbers.get(x, ()):
            operand.lengthen(numbers)


class _Mismatch(Exception):
    """The program for shorter rows is not the full one's, with positions cut off."""

    def __init__(self, node: Node) -> None:
        self.path = node.path


class Shorter(NamedTuple):
    """The reading for rows of one length, and its counterparts of the full values."""

    reading: Reading
    values: dict[Value, Value]


class Trimming(NamedTuple):
    """What the loops need to trim their microbatches.

    Attributes:
        shorter: For each number of positions that may be cut off.
        extended: The loops' results that are read again, at all their positions.
    """

    plan: ByLength
    shorter: dict[int, Shorter]
    extended: Collection[Value]

    def fit(self, x: Array, shape: Sequence[int], extend: bool = False) -> Array:
        """Cuts positions off `x`, or fills them: with zeros, or with its last one."""
        left = self.plan.left
        extra = [b - a for a, b in zip(x.shape, shape, strict=False)]
        extra += [0] * (x.ndim - len(extra))  # A key's data has one more axis.
        if not any(extra):
            return x
        if not extend:
            padding = [(n, 0, 0) if left else (0, n, 0) for n in extra]
            return lax.pad(x, jnp.zeros((), x.dtype), padding)
        for axis, n in enumerate(extra):
            if n:
                edge = lax.index_in_dim(x, 0 if left else -1, axis)
                fill = jnp.broadcast_to(
                    edge, (*x.shape[:axis], n, *x.shape[axis + 1 :])
                )
                x = lax.concatenate([fill, x] if left else [x, fill], axis)
        return x


def prepare(full: Reading) -> Trimming | None:
    """Traces `fun` for each length. `None` if nothing is trimmed."""
    call, planned, shorter = full.call, schedule.of(full.call), {}
    if not isinstance(planned, ByLength):
        return None
    for shape in planned.shorter:
        types = _shortened(full.types, planned.cuts, shape.cut)
        with schedule.explaining(planned, shape):
            own = reading.for_types(
                call, full.inputs, types, full.trained, bool(full.batch)
            )
        try:
            shorter[shape.cut] = Shorter(own, _match(full, own, shape.cut))
        except _Mismatch as mismatch:
            warn.warn(
                f"At {jaxprs.location(*mismatch.path)}, `fun` does something for "
                "shorter rows that cannot be matched with full ones, so `trim` cuts "
                "nothing. Do not branch on the length, or use it inside `rowwise` or a "
                "custom rule. Keep the positions on an axis of their own until rows "
                "meet."
            )
            return None
    exports = {x for xs in full.stages.exports.values() for x in xs}
    read = exports & {x for node in full.stages.outside for x in node.inputs}
    lengths = planned.lengths + _margin(planned, read, shorter)
    return Trimming(dataclasses.replace(planned, lengths=lengths), shorter, read)


def _margin(
    planned: ByLength, read: Collection[Value], shorter: dict[int, Shorter]
) -> int:
    """The padding to leave each row, if results with positions are `read`.

    Zeros will not do for the positions that were cut: `where(mask, x, -inf)` has
    something else there, which a `logsumexp` or a quantile over the batch reads. So a
    result's last position is repeated, and that has to be padding, in `x[:, :-1]` too.
    """
    by, (_, values) = next(iter(shorter.items()))
    margin = 0
    for x in read:
        sizes = zip(x.shape, values.get(x, x).shape, strict=True)
        for ours, theirs in (pair for pair in sizes if pair[0] != pair[1]):
            positions = ours * by // (ours - theirs)  # It may be merged with the rows.
            margin = max(margin, 1, 1 + planned.full - positions)
    return margin


def _shortened(types: Inputs, cuts: Sequence[by_length.Cut], by: int) -> Inputs:
    new = types._replace(shared=[*types.shared], rows=[*types.rows])
    for _, field, i, axes in cuts:
        x = getattr(new, field)[i]
        shape = tuple(n - by * (axis in axes) for axis, n in enumerate(x.shape))
        getattr(new, field)[i] = x.update(shape=shape)
    return new


def _pairs(full: Sequence[Node], own: Sequence[Node]) -> Iterator[tuple[Node, Node]]:
    """The nodes that surely are the same operation."""

    def runs(nodes: Sequence[Node]) -> list[list[Node]]:
        """Each ends in a node that is not optional, or in the program's end."""
        ends = [i + 1 for i, x in enumerate(nodes) if x.name not in _OPTIONAL]
        return [list(nodes[a:b]) for a, b in itertools.pairwise([0, *ends, len(nodes)])]

    for ours, theirs in itertools.zip_longest(runs(full), runs(own), fillvalue=[]):
        last = [
            [x.name for x in run[-1:] if x.name not in _OPTIONAL]
            for run in (ours, theirs)
        ]
        if last[0] != last[1]:
            raise _Mismatch((ours or theirs)[-1])
        if [x.name for x in ours] == [x.name for x in theirs]:
            yield from zip(ours, theirs, strict=True)
        elif last[0]:
            yield ours[-1], theirs[-1]


def _adopt(full: Node, own: Node, by: int, numbers: _Numbers) -> None:
    """Gives a node the divisors and the random numbers that it has at full length."""
    # The code of a region, a custom rule or a kernel cannot be changed.
    if own.members or own.name in (*graph.CUSTOM, kernels.NAME):
        draws = any(samples.LISTED not in x for x in samples.differing(full, own))
        if draws or _factors(full) != _factors(own):
            raise _Mismatch(full)
        return
    pairs = enumerate(zip(full.inputs, own.inputs, strict=False))
    known = {i: _Operand(full, own, i) for i, x in pairs if _are_numbers(*x, numbers)}
    if known and len(known) == len(own.inputs) and not own.bodies:
        numbers.update({x: list(known.values()) for x in own.outputs})
    for i, operand in known.items():
        if own.name in _SCALES and own.inputs[i].is_inexact:
            operand.lengthen(numbers)
    if own.name in hints.DRAWS:
        (x,), (y,), key = full.outputs, own.outputs, own.inputs[0].fact
        is_new = own.name == "random_bits" and key.keyed and y.fact.rows
        if not (is_new or _lines_up(x, y, by, merged=False)):
            raise _Mismatch(full)
        own.full = None if is_new or x.shape == y.shape else full
    elif (
        own.path
        and samples.is_draw(own.eqn)
        and full.outputs[-1].shape != own.outputs[-1].shape
    ):
        raise _Mismatch(full)
    for body, own_body in zip(full.bodies, own.bodies, strict=True):
        if jaxprs.remat_options(own.eqn) is not None:
            numbers.update({own_body.inputs[i]: [x] for i, x in known.items()})
        for pair in _pairs(body.nodes, own_body.nodes):
            _adopt(*pair, by, numbers)


def _are_numbers(x: Value, own: Value, numbers: _Numbers) -> bool:
    are_constants = x.constant is not None and own.constant is not None
    return x.aval == own.aval and not x.shape and (are_constants or own in numbers)


def _factors(node: Node) -> set[bytes]:
    """The literal floats that it multiplies or divides by, at any depth."""
    scaling = (x for x in node.equations() if jaxprs.name(x) in _SCALES)
    literals = (x for eqn in scaling for x in eqn.invars if jaxprs.is_literal(x))
    floats = (x for x in literals if jnp.issubdtype(x.aval.dtype, jnp.inexact))
    return {np.asarray(x.val).tobytes() for x in floats}


def _lines_up(x: Value, own: Value, by: int, merged: bool, total: int = 1) -> bool:
    """Whether each axis of `own` is that of `x`, or has lost `by` positions."""
    rows, ours, theirs = x.fact.rows, list(x.shape), list(own.shape)
    if (x.fact.summed, bool(rows), len(ours)) != (
        own.fact.summed,
        bool(own.fact.rows),
        len(theirs),
    ):
        return False
    if rows and own.fact.rows and ours[rows.axis] != theirs[rows.axis]:
        ours[rows.axis] //= total
        theirs[rows.axis] //= total
        inners = rows.inner, own.fact.rows.inner
        if not merged or inners not in ((1, 1), (ours[rows.axis], theirs[rows.axis])):
            return False
    elif rows != own.fact.rows:
        return False
    return all(a - b in (0, by) for a, b in zip(ours, theirs, strict=True))


def _match(full: Reading, own: Reading, by: int) -> dict[Value, Value]:
    ours, theirs, numbers = full.partition, own.partition, _Numbers()
    values = dict(zip(ours.inputs, theirs.inputs, strict=True))
    for node, other in _pairs(list(ours.kinds), list(theirs.kinds)):
        if ours.kinds[node] is not theirs.kinds[other] and node.name not in _OPTIONAL:
            raise _Mismatch(node)
        if len(node.outputs) == len(other.outputs):
            values.update(zip(node.outputs, other.outputs, strict=True))
        if ours.kinds[node] is not Kind.WHOLE:
            _adopt(node, other, by, numbers)
    for x in _boundary(full):
        if not (x in values and _lines_up(x, values[x], by, True, ours.total)):
            raise _Mismatch(_line(full, x))
    if missing := set(_boundary(own, results=False)) - {*values.values()}:
        raise _Mismatch(_line(own, missing.pop()))
    return values


def _boundary(found: Reading, results: bool = True) -> Iterator[Value]:
    """What enters the loops from outside, and the `results` that leave them."""
    for stage, exports in found.stages.exports.items():
        reads = found.stages.body(stage, exports, prints=True)[1]
        yield from (x for x in reads if x in found.partition.makers)
        yield from exports if results else ()


def _line(found: Reading, x: Value) -> Node:
    """The node that makes `x`, or the original that it is a copy of."""
    node = found.partition.makers[x]
    return node if node.path else found.partition.makers.get(node.inputs[0], node)
