"""Finding the constants that count the rows, where a twin has not shown them."""

import collections
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from jaccum._jaxpr import jaxprs
from jaccum._partition import graph, layouts
from jaccum._partition.graph import COPY, Node, Value


def mark_means(nodes: Sequence[Node], total: int) -> None:
    """Takes a sum over a constant that equals its rows, or its entries, for a mean."""
    _Means(nodes, total).mark()
    for node in nodes:
        for body in node.bodies:
            mark_means(body.nodes, total)


class _Means:
    def __init__(self, nodes: Sequence[Node], total: int) -> None:
        self._nodes, self._total = nodes, total
        self._makers = graph.makers(nodes)
        self._readers: dict[Value, list[Node]] = collections.defaultdict(list)
        self._of_rows: set[Value] = set()
        for node in nodes:
            for x in node.inputs:
                self._readers[x].append(node)
            if node.total or not self._of_rows.isdisjoint(node.inputs):
                self._of_rows.update(node.outputs)

    def mark(self) -> None:
        for node in self._nodes:
            if node.total and not node.members:
                for x in (x for x in node.outputs if x.fact.summed):
                    self._mark_sum(node, x)

    def _mark_sum(self, node: Node, x: Value) -> None:
        before = list(self._before(node))
        counts = {self._total, *(n for step in (node, *before) for n in _entries(step))}
        chains = [self._all_factors(steps) for steps in self._after(x, 0)]
        inside = self._all_factors(before)
        has_count = [any(self._is_count(*y) for y in (*x, *inside)) for x in chains]
        # On the way into the sum, 0.5 is seldom a count, and a row's own mean never.
        divisions = (x for x in before if x.name == "div" and not self._is_mean(x))
        inside = [] if any(has_count) else self._all_factors(divisions)
        for factors in itertools.compress(chains, (not x for x in has_count)):
            for y, sign in self._numbers([*factors, *inside]):
                divisor = (y.number or 0) ** -sign if y.number else 0
                if any(math.isclose(divisor, n, rel_tol=1e-6) for n in counts if n > 1):
                    y.exponent = -sign
                    break

    def _all_factors(self, steps: Iterable[Node]) -> list[tuple[Value, int]]:
        return [pair for step in steps for pair in self._factors(step)]

    def _numbers(self, factors: list[tuple[Value, int]]) -> list[tuple[Value, int]]:
        return [(y, sign) for x, sign in factors for y in self._literals(x)]

    def _is_mean(self, node: Node) -> bool:
        """Whether it divides a sum within a row by the number of its entries."""
        summed = self._makers.get(node.inputs[0])
        while summed and summed.name == "broadcast_in_dim":
            summed = self._makers.get(summed.inputs[0])
        if not summed or summed.name != "reduce_sum":
            return False
        sizes = [math.prod(x.shape) for x in (*summed.inputs, *summed.outputs)]
        entries = sizes[0] // max(sizes[1], 1)
        return any(x.number == entries for x in self._literals(node.inputs[1]))

    def _is_count(self, x: Value, sign: int) -> bool:
        """Whether a factor already grows with the batch, or shrinks with it."""
        if x in self._of_rows:
            return not x.fact.rows or (sign < 0 and x.shape == ())
        return any(y.exponent != 0 for y in self._literals(x))

    def _literals(self, x: Value) -> list[Value]:
        """The numbers that `x` is made of, if it is made of nothing else."""
        if x in self._of_rows or x.fact.trained or math.prod(x.shape) > 1:
            return []
        if x not in self._makers:
            return [x] if x.number is not None else []
        return [y for given in self._makers[x].inputs for y in self._literals(given)]

    def _factors(self, node: Node) -> Iterator[tuple[Value, int]]:
        """What it multiplies by, with 1, and divides by, with -1."""
        if node.name == "div":
            yield node.inputs[1], -1
        if node.name == "mul":
            made = (
                x for x in node.inputs if self._is_reciprocal(x) or self._literals(x)
            )
            yield from ((x, 1) for x in made)

    def _is_reciprocal(self, x: Value) -> bool:
        node = self._makers.get(x)
        return bool(node and node.name == "div" and self._literals(node.inputs[0]))

    def _after(self, x: Value, depth: int) -> Iterator[list[Node]]:
        """The chains of linear operations that start from `x`."""
        readers = [node for node in self._readers[x] if _passes_on(node, x)]
        if not readers or depth > 16:
            yield []
        for node in readers[: 4 if depth < 4 else depth <= 16]:
            yield from (
                [node, *rest] for rest in self._after(node.outputs[0], depth + 1)
            )

    def _before(self, node: Node) -> Iterator[Node]:
        """The linear operations, within a row, that end in `node`."""
        while rows := [x for x in node.inputs if x.fact.rows and x in self._makers]:
            x = max(rows, key=lambda x: x.fact.trained)
            node = self._makers[x]
            if len(node.inputs) > 2 or not any(
                _passes_on(node, y) for y in node.inputs
            ):
                return
            if node.name in ("add", "sub", *layouts.PRODUCTS[1:]):
                return
            yield node


def _passes_on(node: Node, x: Value) -> bool:
    if node.name in (COPY, "mul"):
        return True
    if node.name == "div":
        return x is node.inputs[0]
    return not (node.bodies or node.members) and x in layouts.addends(node)


def _entries(node: Node) -> Iterator[int]:
    """How many entries it sums, for each of its results and in all."""
    scan = jaxprs.as_scan(node.eqn) if node.bodies else None
    for inner in graph.walk([node]):
        if inner.name in ("reduce_sum", "dot_general") and inner.total:
            size = math.prod(inner.inputs[0].shape) * (
                scan.options["length"] if scan else 1
            )
            yield size
            if not inner.outputs[0].fact.rows:
                yield size // max(math.prod(inner.outputs[0].shape), 1)
