"""Which axes of a program's inputs hold the same positions.

An axis that has the mask's length may be a width. It holds positions if it runs
together with the mask's somewhere, directly or by way of others.
"""

import itertools
import math
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence

from jaccum._jaxpr import jaxprs
from jaccum._partition.graph import Graph, Node, Value
from jaccum._positions import links

COMPARISONS = ("eq", "ge", "gt", "le", "lt", "ne")
_Place = tuple[Value, int]


class Ties:
    """Groups the axes of one program, which has been built without regions."""

    LENGTHS = "what is compared with a row's length, or indexed by it"

    def __init__(self, program: Graph, full: int, masks: Collection[Value]) -> None:
        """Takes the `full` length, and the inputs that the mask is made of."""
        self._full, self._parents = full, dict[Hashable, Hashable]()
        self._lengths = {full - 1, full, full + 1}
        self._sources = {x: frozenset({x in masks}) for x in program.inputs}
        self._counted: set[Value] = set()
        self._visit(program.nodes)

    def group(self, place: Hashable) -> Hashable:
        """It is equal for a value and an axis that are tied to another."""
        while (parent := self._parents.get(place, place)) != place:
            self._parents[place] = self._parents.get(parent, parent)
            place = parent
        return place

    def _tie(self, places: Iterable[Hashable]) -> None:
        for a, b in itertools.pairwise(places):
            self._parents[self.group(a)] = self.group(b)

    def _is_long(self, place: _Place) -> bool:
        return place[0].shape[place[1]] in self._lengths

    def _long_axes(self, x: Value) -> list[_Place]:
        return [(x, a) for a in range(len(x.shape)) if self._is_long((x, a))]

    def _visit(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            sources = (self._sources.get(x, ()) for x in node.inputs)
            self._sources |= dict.fromkeys(node.outputs, frozenset().union(*sources))
            self._follow_counts(node)
            if node.bodies:
                self._enter(node)
            elif node.name == "reshape":
                self._reshape(node.inputs[0], node.outputs[0])
            elif (found := links.of(node)) is None:
                self._guess(node)
            else:
                for operands, axis in found:
                    results = [] if axis is None else [(x, axis) for x in node.outputs]
                    places = [*((node.inputs[i], a) for i, a in operands), *results]
                    self._tie(x for x in places if x[0].shape[x[1]] > 1)
                    if any(map(self._is_long, places)):  # A prefix may be added.
                        sizes = (x.shape[a] for x, a in results)
                        self._lengths.update(n for n in sizes if 2 * n > self._full)
                self._tie([self.LENGTHS, *self._meets_lengths(node)])

    def _follow_counts(self, node: Node) -> None:
        """An axis that is indexed by a function of `arange(length)` is tied to that."""
        made = [*node.outputs] * (node.name == "iota")
        made += [x for x in node.inputs if x.constant is not None]
        self._counted.update(x for x in made if self._long_axes(x) and not x.is_inexact)
        if node.name == "gather" and node.inputs[1] in self._counted:
            places = ((node.inputs[0], a) for a in links.indexed_axes(node))
            indexed = [x for x in places if self._is_long(x)]
            self._tie([*indexed[:1], *self._long_axes(node.inputs[1])[-1:]])
        elif not self._counted.isdisjoint(node.inputs):
            self._counted.update(x for x in node.outputs if not x.is_inexact)

    def _meets_lengths(self, node: Node) -> Iterator[_Place]:
        """The axes in `arange(length) < lengths` and `x[rows, lengths - 1]`."""

        def is_lengths(x: Value) -> bool:
            return self._sources.get(x) == {True} and math.prod(x.shape[1:]) <= 2

        if node.name in COMPARISONS:
            for x, other in (node.inputs, node.inputs[::-1]):
                if is_lengths(other) and not self._sources.get(x):
                    yield from self._long_axes(x)[-1:]
        if node.name == "gather" and is_lengths(node.inputs[1]):
            places = [(node.inputs[0], a) for a in links.indexed_axes(node)]
            yield from [x for x in places if self._is_long(x)][-1:]

    def _reshape(self, old: Value, new: Value) -> None:
        """Ties one axis on each side, of every run that is merged or split."""
        starts = [
            [math.prod(x.shape[:a]) for a in range(len(x.shape) + 1)]
            for x in (old, new)
        ]
        for low, high in itertools.pairwise(sorted({*starts[0]} & {*starts[1]})):
            runs = [
                [
                    (x, a)
                    for a, n in enumerate(x.shape)
                    if n > 1 and low <= own[a] < high
                ]
                for x, own in zip((old, new), starts, strict=True)
            ]
            long = [list(filter(self._is_long, run)) for run in runs]
            if all(runs) and (any(long) or max(map(len, runs)) == 1):
                self._tie(a[-1] if a else b[0] for a, b in zip(long, runs, strict=True))

    def _guess(self, node: Node) -> None:
        """For a kernel: each value's only axis of the length, or else like axes."""
        found = [self._long_axes(x) for x in (*node.inputs, *node.outputs)]
        self._tie(x[0] for x in found if len(x) == 1)
        for a, b in itertools.combinations(itertools.chain(*found), 2):
            if a[1] == b[1]:
                self._tie([a, b])

    def _enter(self, node: Node) -> None:
        steps: list[_Place] = []

        def same(outer: Sequence[Value], inner: Sequence[Value]) -> None:
            for x, y in zip(outer, inner, strict=False):
                extra = len(x.shape) - len(y.shape)  # A scan has an axis of steps.
                steps.extend([(x, 0)] * (extra == 1))
                for axis in range(len(y.shape) if extra >= 0 else 0):
                    self._tie([(x, axis + extra), (y, axis)])

        for body, given in zip(node.bodies, operands_of_bodies(node), strict=True):
            same(given, body.inputs)
            for x, y in zip(given, body.inputs, strict=False):
                self._sources[y] = self._sources.get(x, frozenset())
            self._visit(body.nodes)
        for body in node.bodies[node.name == "while" :]:
            same(node.outputs, body.outputs)
        first, count = carries(node)
        same(node.inputs[first:], node.outputs[:count])
        self._tie(steps)


def carries(node: Node) -> tuple[int, int]:
    """Where a loop's carries start among its inputs, and how many there are."""
    if scan := jaxprs.as_scan(node.eqn):
        return scan.num_consts, scan.num_carry
    count = len(node.outputs) if node.name == "while" else 0
    return len(node.inputs) - count, count


def operands_of_bodies(node: Node) -> list[list[Value]]:
    """What each of its bodies is called with."""
    if node.name == "while":
        tested, first = node.eqn.params["cond_nconsts"], carries(node)[0]
        return [node.inputs[:tested] + node.inputs[first:], node.inputs[tested:]]
    return [node.inputs[node.name == "cond" :]] * len(node.bodies)
