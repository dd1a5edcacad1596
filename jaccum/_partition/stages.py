"""Which loop runs each operation that treats rows by themselves.

Where rows meet, one loop over the microbatches has to end, and the next starts from the
result. A later loop is handed the earlier values that it reads, or computes them again.
"""

import collections
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaccum._jaxpr import jaxprs
from jaccum._partition import graph, layouts
from jaccum._partition.graph import Node, Value
from jaccum._partition.partition import Kind, Partition

_WIDE = 4  # A value this many times as large as what it is made of is computed again.
_LONGEST = 32  # One made of more values is kept, so that the work stays linear.


class Stage(NamedTuple):
    """A loop over `total` rows, which has to wait for `level` earlier ones."""

    level: int
    total: int


class Stages:
    """The loops of a partition.

    Attributes:
        looped: The stage of each node that runs in microbatches. Cheap work on masks
            and labels is done on all rows at once, and again in a loop that needs it.
        outside: The other nodes, in order, with the number of loops that they wait for.
        exports: What each stage gives to those, to later stages and to the caller.
    """

    def __init__(self, partition: Partition, share: float | None, stores: bool) -> None:
        """Plans the loops.

        Args:
            partition: The program.
            share: A microbatch's share of the rows, by which a loop is judged to be
                worth having. With `None` all are.
            stores: Whether values with rows may be kept for a later loop.
        """
        self.partition = partition
        self.looped: dict[Node, Stage] = {}
        self.outside: dict[Node, int] = {}
        self._unlooped: set[Node] = set()
        self._assign(_must_loop(partition))
        self._postpone()
        self._stored = self._find_stored() if stores else {}
        if share is not None:
            self._drop_small_loops(share)
        self.outside = {
            x: self.outside[x] for x in partition.kinds if x in self.outside
        }
        self.exports: dict[Stage, list[Value]] = collections.defaultdict(list)
        wanted = self._read_outside().union(*self._stored.values())
        for node, stage in self.looped.items():
            self.exports[stage] += [x for x in node.outputs if x in wanted]

    def of(self, x: Value) -> Stage | None:
        """The loop that makes `x`."""
        return (
            self.looped.get(self.partition.makers[x])
            if x in self.partition.makers
            else None
        )

    def body(
        self, stage: Stage, results: Iterable[Value], prints: bool
    ) -> tuple[list[Node], list[Value]]:
        """The nodes that a loop runs for `results`, and the values that it reads."""
        earlier = (xs for own, xs in self.exports.items() if own.level < stage.level)
        known = {x for xs in earlier for x in xs}
        nodes = self.partition.nodes(Kind.SHARED, Kind.BY_ROW)
        return graph.needed(
            [x for x in nodes if x not in self._unlooped],
            results,
            known,
            keep=lambda x: prints and x.has_effects and self.looped.get(x) == stage,
        )

    def _read_outside(self) -> set[Value]:
        """What is read by the nodes that have to run outside the loops."""
        kinds = self.partition.kinds
        outside = [x for x in self.partition.kinds if x in self.outside]
        nodes, _ = graph.needed(
            outside,
            self.partition.outputs,
            keep=lambda x: kinds[x] is Kind.WHOLE or x in self._unlooped,
        )
        return {*self.partition.outputs, *(x for node in nodes for x in node.inputs)}

    def _assign(self, looped: set[Node]) -> None:
        """Gives each node the first level at which its inputs are there."""
        inside: dict[Value, int] = {}  # The first loop that can have each value.
        outside: dict[Value, int] = {}  # How many loops it waits for otherwise.
        after_effect = 0
        for node, kind in self.partition.kinds.items():
            first, waits = (
                max((d.get(x, 0) for x in node.inputs), default=0)
                for d in (inside, outside)
            )
            if node.is_impure:
                waits = after_effect = max(waits, after_effect)
            if node in looped:
                self.looped[node] = Stage(first, node.total or self.partition.total)
                waits = first + 1
            else:
                self.outside[node] = waits
            inside.update(
                dict.fromkeys(node.outputs, waits if kind is Kind.WHOLE else first)
            )
            outside.update(dict.fromkeys(node.outputs, waits))

    def _postpone(self) -> None:
        """Moves a node to the first loop that needs it."""
        exported, first_use = self._read_outside(), dict[Value, int]()
        for node, kind in reversed(self.partition.kinds.items()):
            uses = [first_use[x] for x in node.outputs if x in first_use]
            if (stage := self.looped.get(node)) is None:
                for x in node.inputs if uses and kind is Kind.SHARED else ():
                    first_use[x] = min([*uses, first_use.get(x, uses[0])])
                continue
            is_free = exported.isdisjoint(node.outputs) and not node.has_effects
            if uses and is_free and not any(x.fact.summed for x in node.outputs):
                self.looped[node] = stage = stage._replace(level=min(uses))
            for x in node.inputs:
                first_use[x] = min(stage.level, first_use.get(x, stage.level))

    def _entering(self, nodes: Sequence[Node]) -> list[Value]:
        """The values from earlier loops that some nodes of one stage read."""
        read = dict.fromkeys(x for node in nodes for x in node.inputs)
        own = self.looped[nodes[0]]
        return [x for x in read if self.of(x) not in (None, own)]

    def _by_stage(self) -> dict[Stage, list[Node]]:
        found = collections.defaultdict(list)
        for node, stage in self.looped.items():
            found[stage].append(node)
        return dict(sorted(found.items()))

    def _find_stored(self) -> dict[Stage, set[Value]]:
        """For each stage, what earlier ones keep for it."""
        known, found = self._read_outside(), dict[Stage, set[Value]]()
        order = {node: i for i, node in enumerate(self.looped)}
        for stage, nodes in self._by_stage().items():
            pending, stored = self._entering(nodes), set[Value]()
            while pending:
                pending.sort(key=lambda x: -order[self.partition.makers[x]])
                x = pending.pop()
                if x in known:
                    stored.add(x)
                elif (sources := self._narrower_sources(x, known)) is not None:
                    pending += sources
                elif x.fact.rows:
                    known.add(x)
                    stored.add(x)
            found[stage] = stored
        return found

    def _narrower_sources(self, x: Value, known: set[Value]) -> list[Value] | None:
        """What to keep in place of `x`, if that is cheaper to compute again."""
        pending, seen, sources, products = [x], {x}, [], 0
        while pending:
            node = self.partition.makers[pending.pop()]
            products += _is_layer(node) and node.name != "custom_jvp_call"
            for y in node.inputs:
                if y in seen or not y.fact.rows:
                    continue
                seen.add(y)
                is_source = self.of(y) is None or y in known
                if is_source or _WIDE * y.nbytes <= x.nbytes:
                    sources.append(y)
                else:
                    pending.append(y)
            if products > 1 or len(seen) > _LONGEST:
                return None
        is_narrow = _WIDE * sum(y.nbytes for y in sources) <= x.nbytes
        is_there = all(self.of(y) is None or y in known for y in sources)
        if is_narrow or (is_there and not products):
            return [y for y in sources if self.of(y)]
        return None

    def _drop_small_loops(self, share: float) -> None:
        """Runs a later stage on all rows, if that holds less than a microbatch does."""
        stages = self._by_stage()
        sizes = {stage: activations(nodes) for stage, nodes in stages.items()}
        for stage, nodes in stages.items():
            if not stage.level or any(x.members for x in graph.walk(nodes)):
                continue
            unsplit = sizes[stage] + sum(x.nbytes for x in self._entering(nodes))
            split = sum(x.nbytes for x in self._stored.get(stage, ()))
            if unsplit - split <= share * max(sizes.values()):
                self._stored.pop(stage, None)
                self._unlooped.update(nodes)
                self.outside |= {x: self.looped.pop(x).level for x in nodes}


def activations(nodes: Iterable[Node]) -> int:
    """The bytes that some nodes make, as a measure of what they hold for a gradient."""
    total = 0
    for node in nodes:
        total += sum(x.nbytes for x in node.outputs)
        scan = jaxprs.as_scan(node.eqn) if node.bodies else None
        inside = activations(
            x
            for body in node.bodies
            for x in body.nodes
            if x.total or any(y.fact.mixed_at for y in x.outputs)
        )
        total += inside * (scan.options["length"] if scan else 1)
        total += activations(node.members)
    return total


def _is_layer(node: Node) -> bool:
    return node.name in layouts.LAYERS or bool(node.bodies or node.members)


def _must_loop(partition: Partition) -> set[Node]:
    """All that is row by row, but for constants and cheap work on masks and labels."""
    largest = max(x.nbytes for x in partition.inputs if x.fact.rows)
    looped: set[Node] = set()
    made, of_data = set[Value](), {x for x in partition.inputs if x.fact.rows}
    for node, kind in partition.kinds.items():
        has_data = not of_data.isdisjoint(node.inputs)
        if kind is Kind.WHOLE or has_data:
            of_data.update(node.outputs)
        if kind is Kind.SHARED and not made.isdisjoint(node.inputs):
            made.update(node.outputs)
        if kind is not Kind.BY_ROW:
            continue
        is_large = any(x.nbytes > _WIDE * largest for x in node.outputs)
        draws = node.name.startswith("random_") or bool(node.bodies)
        if (
            node.members
            or node.has_effects
            or not made.isdisjoint(node.inputs)
            or any(x.fact.trained or (draws and x.fact.keyed) for x in node.inputs)
            or (has_data and (is_large or _is_layer(node)))
        ):
            looped.add(node)
            made.update(node.outputs)
    return looped
