"""`trim` under "auto": a head for each length, and one tail, at full length."""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaccum._auto import masking
from jaccum._auto.cut import Cut, Side
from jaccum._base import warn
from jaccum._microbatch import by_length, plan
from jaccum._microbatch.by_length import ByLength
from jaccum._microbatch.call import Call, Inputs
from jaccum._microbatch.trim import Trim
from jaccum._programs import jaxprs
from jaccum._programs.by_row import graph, proof
from jaccum._programs.by_row.graph import Node, Value

# JAX leaves these out where they would change nothing, as `table[:length]` may.
_OPTIONAL = ("broadcast_in_dim", "dynamic_slice", "pad", "reshape", "slice", "squeeze")

_Numbers = dict[Value, tuple[Node, Node]]
"""For a scalar that is made of constants alone, its node at full length and its own."""


class _Mismatch(Exception):
    """The program for shorter rows is not the full one's, with positions cut off."""

    def __init__(self, node: Node) -> None:
        self.path = node.path


class Shorter(NamedTuple):
    """The cut for rows of one length, and its counterparts of the full one's values."""

    cut: Cut
    values: dict[Value, Value]


class Trimming(NamedTuple):
    """What the loops need to trim the head.

    Attributes:
        axes: Those that lose positions, for each of the call's arrays.
        full: The types of those arrays.
        shorter: For each number of positions that may be cut off.
    """

    trim: Trim
    axes: Inputs
    full: Inputs
    cuts: Sequence[by_length.Cut]
    shorter: dict[int, Shorter]

    def of(self, inputs: Inputs) -> Shorter | None:
        """The program for a microbatch, unless that has its full length."""
        _, field, i, (axis, *_) = self.cuts[0]
        full, own = (getattr(x, field)[i].shape[axis] for x in (self.full, inputs))
        return self.shorter.get(full - own)

    def fit(self, x: Array, shape: Sequence[int]) -> Array:
        """Cuts positions off `x`, or puts zeros in their place."""
        left, extra = (
            self.trim.side == "left",
            [b - a for a, b in zip(x.shape, shape, strict=True)],
        )
        if not any(extra):
            return x
        padding = [(n, 0, 0) if left else (0, n, 0) for n in extra]
        return lax.pad(x, jnp.zeros((), x.dtype), padding)


def prepare(
    call: Call, cut: Cut, types: Inputs, trained: Collection[int] | None
) -> Trimming | None:
    """Traces `fun` for each length, and may add to `cut`. `None` trims nothing."""
    if (trim := call.settings.trim) is None:
        return None
    planned = by_length.trimmed(call, trim, plan.consecutive(call))
    if not isinstance(planned, ByLength):
        return None
    cuts = {}
    for shape in planned.shorter:
        try:
            cuts[shape.cut] = Cut(
                call, _shortened(types, planned.cuts, shape.cut), trained
            )
        except (TypeError, ValueError, IndexError, AssertionError) as error:
            raise ValueError(
                "`fun` cannot be traced once `trim` has cut "
                f"{planned.describe(shape)}. In the `axes` of `Trim`, name the axes "
                "that hold positions, and give the other leaves None.\n"
                f"The error was: {error}"
            ) from error
    try:
        shorter = {by: Shorter(x, _match(cut, x, by)) for by, x in cuts.items()}
        _mask_outside(cut, next(iter(shorter.values())).values)
        for by, own in shorter.items():
            _check_boundary(cut, own, by)
    except _Mismatch as mismatch:
        warn.warn(
            f"At {jaxprs.location(*mismatch.path)}, `fun` does something for "
            'shorter rows that "auto" cannot match with full ones, so `trim` cuts '
            "nothing. Do not branch on the length. Keep the positions on an axis of "
            "their own until rows meet, and fill their padding just before that."
        )
        return None
    axes = jax.tree.map(lambda _: None, types)
    for _, field, i, own_axes in planned.cuts:
        getattr(axes, field)[i] = own_axes
    mask = trim.mask(*call.batch)
    given = dataclasses.replace(trim, mask=lambda _: mask)
    return Trimming(given, axes, types, planned.cuts, shorter)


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
    pairs = list(zip(full.inputs, own.inputs, strict=False))
    known = [_are_numbers(x, y, numbers) for x, y in pairs]
    if pairs and all(known) and not own.bodies:
        numbers.update(dict.fromkeys(own.outputs, (full, own)))
    if own.name in ("div", "mul"):
        for i, x in enumerate(own.inputs):
            if known[i] and proof.is_inexact(x):
                _take_number(full, own, i, numbers)
    if own.name in proof.DRAWS:
        (x,), (y,), key = full.outputs, own.outputs, own.inputs[0].fact
        is_new = own.name == "random_bits" and key.keyed and y.fact.rows
        if not (is_new or _lines_up(x, y, by, merged=False)):
            raise _Mismatch(full)
        own.full = None if is_new or x.shape == y.shape else full
    elif own.name in proof.SAMPLES and full.outputs[-1].shape != own.outputs[-1].shape:
        raise _Mismatch(full)
    if own.name not in graph.CUSTOM:
        for body, own_body in zip(full.bodies, own.bodies, strict=True):
            for pair in _pairs(body.nodes, own_body.nodes):
                _adopt(*pair, by, numbers)


def _are_numbers(x: Value, own: Value, numbers: _Numbers) -> bool:
    are_constants = x.constant is not None and own.constant is not None
    return x.aval == own.aval and not x.shape and (are_constants or own in numbers)


def _take_number(full: Node, own: Node, i: int, numbers: _Numbers) -> None:
    """Makes an input what it is at full length, as `jnp.sqrt(length)` is made."""
    if own.inputs[i].constant is not None:
        own.inputs[i] = full.inputs[i]
        return
    full, own = numbers[own.inputs[i]]
    for j in range(len(own.inputs)):
        _take_number(full, own, j, numbers)


def _lines_up(x: Value, own: Value, by: int, merged: bool, total: int = 1) -> bool:
    """Whether each axis of `own` is that of `x`, or has lost `by` positions."""
    rows, ours, theirs = x.fact.rows, list(x.shape), list(own.shape)
    if (x.fact.averaged, bool(rows), len(ours)) != (
        own.fact.averaged,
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


def _match(full: Cut, own: Cut, by: int) -> dict[Value, Value]:
    values, numbers = dict(zip(full.inputs, own.inputs, strict=True)), _Numbers()
    for node, other in _pairs(list(full.sides), list(own.sides)):
        if full.sides[node] is not own.sides[other] and node.name not in _OPTIONAL:
            raise _Mismatch(node)
        if len(node.outputs) == len(other.outputs):
            values.update(zip(node.outputs, other.outputs, strict=True))
        if full.sides[node] is Side.HEAD:
            _adopt(node, other, by, numbers)
    return values


def _mask_outside(full: Cut, values: Mapping[Value, Value]) -> None:
    """Makes sure that zeros will do, for the positions that the head cuts off."""

    def is_cut(x: Value) -> bool:
        return x not in values or values[x].shape != x.shape

    masking.repeat_outside(full, is_cut)
    for node, side in full.sides.items():
        for x in node.inputs if side is not Side.HEAD else ():
            if full.makers.get(x) in full.looped and is_cut(x):
                for fill in masking.fills(x, full.makers):
                    raise _Mismatch(fill)


def _check_boundary(full: Cut, shorter: Shorter, by: int) -> None:
    own, values = shorter
    for x in _boundary(full):
        if full.is_of_shared(x):  # It is made as for full rows, from uncut arrays.
            reads = graph.needed(full.nodes(Side.HEAD), [x])[1]
            fits = all(
                y.shape == values.get(y, y).shape for y in reads if y in full.inputs
            )
        else:
            fits = x in values and _lines_up(x, values[x], by, True, full.proof.total)
        if not fits:
            raise _Mismatch(_line(full, x))
    if missing := set(_boundary(own, results=False)) - {*values.values()}:
        raise _Mismatch(_line(own, missing.pop()))


def _boundary(cut: Cut, results: bool = True) -> Iterator[Value]:
    """What enters the head from early nodes, and the `results` that may leave it."""
    readers = [
        *((side, x.inputs) for x, side in cut.sides.items()),
        (None, cut.outputs),
    ]
    for side, inputs in readers:
        for x in (x for x in inputs if x in cut.makers):
            maker = cut.makers[x]
            if side is Side.HEAD:
                crosses = cut.sides[maker] is Side.EARLY
            else:
                leaves = maker in cut.looped or x.fact.active
                crosses = results and cut.sides[maker] is Side.HEAD and leaves
            if crosses:
                yield x


def _line(cut: Cut, x: Value) -> Node:
    """The node that makes `x`, or the original that it is a copy of."""
    node = cut.makers[x]
    return node if node.path else cut.makers.get(node.inputs[0], node)
