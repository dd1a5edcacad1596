"""Finding the operations that make wide arrays, and reduce each position's part."""

import dataclasses
import itertools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.dtypes import extended

from jaccum._jaxpr import jaxprs
from jaccum._partition import graph, rewrites
from jaccum._partition.graph import Graph, Node, Value
from jaccum._tiles import one_position
from jaccum._tiles.one_position import Places, Step

_FEW = 32  # The most numbers that a position may be reduced to.


class Layout(NamedTuple):
    """Which of a stretch's positions an array has, and where.

    Attributes:
        axes: Those of the positions, in order. None has a length of 1.
        ids: The number of each position, with an axis for each of `axes`.
    """

    axes: tuple[int, ...]
    ids: np.ndarray

    @classmethod
    def of(cls, places: Places, ids: np.ndarray) -> "Layout":
        kept = [
            a
            for a, n in zip(places, ids.shape, strict=True)
            if a is not None and n != 1
        ]
        return cls(tuple(sorted(kept)), ids.squeeze().transpose(np.argsort(kept)))


@dataclasses.dataclass(eq=False)
class Stretch:
    """Operations that all treat each position by itself.

    Attributes:
        vocabulary: The length of the axis that makes its arrays wide.
        few: The most numbers that a position may have in a result.
        count: The number of positions.
        steps: In order, each with a value that has its positions, and their axes there.
            One without such axes only rearranges them.
        waits: The products of other stretches, on whose results it depends.
    """

    products: list[Node]
    vocabulary: int
    few: int
    count: int
    waits: frozenset[Node]
    layouts: dict[Value, Layout] = dataclasses.field(default_factory=dict)
    steps: dict[Node, tuple[Step, Value | None]] = dataclasses.field(
        default_factory=dict
    )

    def has(self, x: Value) -> np.ndarray:
        """For each position, whether `x` has it."""
        return np.isin(np.arange(self.count), self.layouts[x].ids)

    def is_narrow(self, x: Value) -> bool:
        return math.prod(x.shape) <= self.few * self.layouts[x].ids.size

    def is_wide(self, x: Value, count: int) -> bool:
        """Whether each of `count` positions has most of the vocabulary."""
        return 2 * math.prod(x.shape) > self.vocabulary * count

    def can_have(self, x: Value, layout: Layout) -> bool:
        """Anything between narrow and wide is the next layer's input."""
        count = layout.ids.size
        fits = math.prod(x.shape) <= self.few * count or self.is_wide(x, count)
        return fits and count > 0 and not jnp.issubdtype(x.aval.dtype, extended)

    @property
    def nbytes(self) -> int:
        """Those of its largest array."""
        return max(x.nbytes for x in self.layouts)

    def absorb(self, other: "Stretch", ours: np.ndarray, theirs: np.ndarray) -> None:
        """Takes in a stretch whose positions `theirs` are `ours`."""
        ids = np.full(other.count, -1)
        ids[theirs] = ours
        new = ids < 0
        ids[new] = self.count + np.arange(new.sum())
        self.count += int(new.sum())
        self.layouts |= {
            k: Layout(x.axes, ids[x.ids]) for k, x in other.layouts.items()
        }
        self.products += other.products
        self.steps |= other.steps
        self.few, self.waits = max(self.few, other.few), self.waits | other.waits


class Widening(NamedTuple):
    """A product, with the positions in its operand `side`."""

    side: int
    width: int
    vocabulary: int


def widening(eqn: jaxprs.Equation) -> list[Widening]:
    """The ways in which a product may widen positions. Of two matrices, either may."""
    if jaxprs.name(eqn) != "dot_general":
        return []
    summed, batched = eqn.params["dimension_numbers"]
    shapes = [x.aval.shape for x in eqn.invars]
    width = math.prod(shapes[0][a] for a in summed[0])
    free = [
        [n for a, n in enumerate(shape) if a not in axes and n != 1]
        for shape, axes in zip(shapes, summed, strict=True)
    ]
    if batched[0] or not (width and all(free)) or 0 in eqn.outvars[0].aval.shape:
        return []
    # A layer has one free axis, unless it has several heads.
    least = min(map(len, free))
    found = (
        Widening(1 - i, width, math.prod(x))
        for i, x in enumerate(free)
        if len(x) == least
    )
    return sorted(
        (x for x in found if x.vocabulary > width), key=lambda x: -x.vocabulary
    )


def find(whole: Graph, least: int) -> tuple[list[Node], list[Stretch]]:
    """The stretches whose products have `least` entries, and the program's nodes.

    Among those, a reduction over both positions and vocabulary has become several.
    """
    finder = _Finder(whole, least, ())
    taken = {x for stretch in finder.stretches() for x in stretch.products}
    either_way = (x for x in finder.nodes if len(widening(x.eqn)) > 1)
    if turned := {x for x in either_way if x.outputs[0].aval.size >= least} - taken:
        finder = _Finder(whole, least, turned)
    return finder.nodes, finder.stretches()


class _Finder:
    def __init__(self, whole: Graph, least: int, turned: Collection[Node]) -> None:
        """For the `turned` products it takes the second way in which they widen."""
        self.nodes: list[Node] = []
        self._least, self._turned = least, turned
        self._makers: dict[Value, Node] = {}
        self._owners: dict[Value, Stretch] = {}
        self._waits: dict[Value, frozenset[Node]] = {}
        for node in graph.needed(
            whole.nodes, whole.outputs, keep=lambda x: x.has_effects
        )[0]:
            self._place(node)
        self._leave(whole.outputs)

    def stretches(self) -> list[Stretch]:
        return list(dict.fromkeys(self._owners.values()))

    def _place(self, node: Node) -> None:
        owned = [x for x in node.inputs if x in self._owners]
        if not (owned and not widening(node.eqn) and self._join(node, owned)):
            if parts := self._in_steps(node):
                for part in parts:
                    self._place(part)
                return
            waits = self._leave(node.inputs)
            self._waits.update(dict.fromkeys(node.outputs, waits))
            self._start(node, waits)
        self.nodes.append(node)
        self._makers.update(dict.fromkeys(node.outputs, node))

    def _leave(self, values: Sequence[Value]) -> frozenset[Node]:
        """Notes that `values` are needed whole. Returns the products they wait for."""
        for x in values:
            if (stretch := self._owners.get(x)) and not stretch.is_narrow(x):
                for y in stretch.layouts:
                    del self._owners[y]
                    self._waits[y] = stretch.waits
        owners = {self._owners[x] for x in values if x in self._owners}
        waits = [self._waits.get(x, frozenset()) for x in values]
        return frozenset().union(*waits, *(x.waits.union(x.products) for x in owners))

    def _start(self, node: Node, waits: frozenset[Node]) -> None:
        found = widening(node.eqn)
        if not found or math.prod(node.outputs[0].shape) < self._least:
            return
        side, width, vocabulary = found[node in self._turned]
        x, summed = node.inputs[side], node.eqn.params["dimension_numbers"][0][side]
        axes = tuple(a for a, n in enumerate(x.shape) if a not in summed and n != 1)
        sizes = [x.shape[a] for a in axes]
        if step := one_position.prove(node, sizes, {x: axes}):
            ids, (logits,) = np.arange(math.prod(sizes)).reshape(sizes), node.outputs
            few = max(1, min(_FEW, width - 1, vocabulary // 4))
            stretch = Stretch([node], vocabulary, few, ids.size, waits)
            stretch.layouts[logits] = Layout.of(step.outputs[0], ids)
            stretch.steps[node], self._owners[logits] = (step, logits), stretch

    def _join(self, node: Node, owned: Sequence[Value]) -> bool:
        """Adds a node to the stretch of its `owned` operands, if that can be proved."""
        stretch, *others = dict.fromkeys(self._owners[x] for x in owned)
        given = (self._waits.get(x, frozenset()) for x in node.inputs)
        waits = stretch.waits.union(*given, *(x.waits for x in others))
        if any(not waits.isdisjoint(x.products) for x in (stretch, *others)):
            return False
        found = self._rearranges(node, stretch) or self._prove(node, owned)
        if found is None:
            return False
        step, lead, layouts = found
        pairs = list(zip(node.outputs, layouts, strict=True))
        if not all(itertools.starmap(stretch.can_have, pairs)):
            return False
        for x in owned:
            ours, other = stretch.layouts[owned[0]].ids, self._owners[x]
            if other is not stretch:
                stretch.absorb(other, ours, other.layouts[x].ids)
                self._owners.update(dict.fromkeys(other.layouts, stretch))
            elif not np.array_equal(ours, stretch.layouts[x].ids):
                return False
        stretch.layouts.update(pairs)
        stretch.steps[node], stretch.waits = (step, lead), waits
        self._owners.update(dict.fromkeys(node.outputs, stretch))
        return True

    def _rearranges(
        self, node: Node, stretch: Stretch
    ) -> tuple[Step, None, list[Layout]] | None:
        layout = stretch.layouts.get(node.inputs[0])
        if not (layout and (found := one_position.rearranged(node, *layout))):
            return None
        step = Step(node, [layout.axes], [axes for axes, _ in found])
        return step, None, [Layout.of(*x) for x in found]

    def _prove(
        self, node: Node, owned: Sequence[Value]
    ) -> tuple[Step, Value, list[Layout]] | None:
        layouts = {x: self._owners[x].layouts[x] for x in owned}
        ids = layouts[owned[0]].ids
        if any(x.ids.shape != ids.shape for x in layouts.values()):
            return None
        known = {x: layout.axes for x, layout in layouts.items()}
        before = [
            x
            for x in one_position.indexing(node, self._makers)
            if x.outputs[0] not in self._owners
        ]
        step = one_position.prove(node, ids.shape, known)
        if before and not step:
            step = one_position.prove(node, ids.shape, known, before)
        return (
            (step, owned[0], [Layout.of(x, ids) for x in step.outputs])
            if step
            else None
        )

    def _in_steps(self, node: Node) -> list[Node]:
        """A wide array's sum or extreme over positions, from that of each position."""
        is_reduction = node.name == "reduce_sum" or node.name in rewrites.EXTREMES
        stretch = self._owners.get(node.inputs[0]) if is_reduction else None
        if stretch is None or stretch.is_narrow(x := node.inputs[0]):
            return []
        axes, positions = node.eqn.params["axes"], stretch.layouts[x].axes
        own = tuple(a for a in axes if a not in positions)
        rest = tuple(a - sum(b < a for b in own) for a in axes if a in positions)
        if not (own and rest):
            return []

        def in_steps(x: Array) -> Array:
            if node.name in rewrites.EXTREMES:
                return rewrites.in_steps(node, own, x)
            return lax.reduce_sum(lax.reduce_sum(x, own), rest)

        body = graph.build(jaxprs.trace(in_steps, x.aval)[0], node.path[:-1], False)
        names = {body.inputs[0]: x, body.outputs[0]: node.outputs[0]}
        parts = graph.needed(body.nodes, body.outputs)[0]
        for part in parts:
            part.inputs = [names.get(y, y) for y in part.inputs]
            part.outputs = [names.get(y, y) for y in part.outputs]
        return parts


def results(
    stretch: Stretch, nodes: Sequence[Node], outputs: Collection[Value]
) -> list[Value]:
    """Those of its values that anything else reads."""
    read = {
        *outputs,
        *(x for node in nodes if node not in stretch.steps for x in node.inputs),
    }
    return [x for x in stretch.layouts if x in read]
