"""Cuts the whole batch's program where rows meet.

The head runs in microbatches, and the tail once. Where rows meet before any parameter
has come in, as in normalized advantages or mixed inputs, that part runs first and once,
and the head goes on from its results.
"""

import enum
import functools
import math
from collections.abc import Collection, Sequence

import jax
from jax import Array

from jaccum._call.call import Call, Inputs
from jaccum._jaxpr import jaxprs
from jaccum._jaxpr.jaxprs import Equation
from jaccum._lower import extremes, traces
from jaccum._partition import graph, layouts, proof, replay
from jaccum._partition.graph import COPY, SCOPE, Fact, Node, Rows, Value


class Side(enum.Enum):
    EARLY = enum.auto()
    HEAD = enum.auto()
    TAIL = enum.auto()


class Cut:
    """The program of one call, with a side for each node.

    Attributes:
        sides: The nodes, in order.
        makers: The node that makes each value.
        meetings: For a value that needs all rows, where they first meet.
        looped: The nodes of the head that are too large to run on the whole batch, when
            the tail needs their results.
    """

    def __init__(
        self, call: Call, types: Inputs, trained: Collection[int] | None
    ) -> None:
        """Takes the positions of the `trained` shared inputs. `None` is every float."""
        self.trace, self.proof = traces.trace_twice(call, types)
        self.inputs, nodes, outputs = self.trace.graph
        self.sides: dict[Node, Side] = {}
        self.makers: dict[Value, Node] = {}
        self.meetings: dict[Value, tuple[Equation, ...]] = {}
        self._late: set[Value] = set()
        self._after_early: set[Value] = set()
        self._copies: dict[Value, Value] = {}
        self._renamed: dict[Value, Value] = {}
        self._label(call, types, trained)
        for node in graph.needed(nodes, outputs, keep=proof.has_effects)[0]:
            self._place(node)
        self.outputs = [self._renamed.get(x, x) for x in outputs]
        self.proof.constants(self.outputs)
        self._keep_to_two_passes()
        self.looped = self._find_looped(max(x.size for x in types.rows))

    def nodes(self, side: Side) -> list[Node]:
        return [node for node, own in self.sides.items() if own is side]

    def _label(
        self, call: Call, types: Inputs, trained: Collection[int] | None
    ) -> None:
        given = jax.tree.structure(types).unflatten(self.inputs)
        for i, x in enumerate(given.shared):
            on = proof.is_inexact(x) if trained is None else i in trained
            x.fact = Fact(trained=on, active=on)
        for x, axis in zip(given.rows, call.row_axes, strict=True):
            x.fact = Fact(Rows(axis), active=trained is None and proof.is_inexact(x))
        for x in given.keys:
            x.fact = Fact(keyed=True)
        if trained is None:  # `microbatch` differentiates what `fun` closes over.
            for x in (x for node in self.trace.graph.nodes for x in node.inputs):
                if isinstance(x.constant, Array) and proof.is_inexact(x):
                    x.fact = Fact(trained=not self.proof.hint(x), active=True)

    def _place(self, node: Node) -> None:
        for x in (node, *node.members):
            x.inputs = [self._renamed.get(y, y) for y in x.inputs]
        given = node.inputs
        if self._joins_region(node):
            return self._add(node, Side.HEAD)
        late = not self._late.isdisjoint(given)
        trained = any(x.fact.trained for x in given)
        copies = given if late else list(map(self._copy, given))
        has_rows = any(x.fact.rows for x in copies)
        waits = any(x in self.meetings for x in given)
        if not late and (has_rows or trained or not waits):
            if self._prove_with(node, copies) and (has_rows or node.outputs):
                return self._add(node, Side.HEAD)
            if self._open(node):
                return None
            if copies != given:
                self._prove_with(node, given, copies)
        else:
            self.proof.node(node)
        late |= trained or proof.has_effects(node)
        return self._add(node, Side.TAIL if late else Side.EARLY)

    def _joins_region(self, node: Node) -> bool:
        """Whether a region only adds to the means that earlier ones have left."""
        means = [x for x in node.inputs if x in self.meetings]
        if node.name != SCOPE or not means:
            return False
        if any(x not in self.makers or self.makers[x].name != SCOPE for x in means):
            return False
        if any(self.sides[self.makers[x]] is not Side.HEAD for x in means):
            return False
        return self._prove_with(node, node.inputs)

    def _prove_with(
        self, node: Node, inputs: list[Value], old: Sequence[Value] = ()
    ) -> bool:
        changes = dict(zip(old or node.inputs, inputs, strict=True))
        for x in (node, *node.members):
            x.inputs = [changes.get(y, y) for y in x.inputs]
        self.proof.node(node)
        return self.proof.runs(node)

    def _copy(self, x: Value) -> Value:
        """`x` as the head gets it, if it is made for the whole batch first."""
        rows = self.proof.hint(x)
        is_constant = rows and not (x.fact.rows or x.fact.trained)
        if not (x in self.meetings or is_constant):
            return x
        if x not in self._copies:
            fact = Fact(rows, active=x.fact.active, keyed=x.fact.keyed, degree=None)
            self._copies[x] = copy = Value(x.aval, twin=x.twin, fact=fact)
            node = Node(COPY, (), [x], [copy])
            self.sides[node], self.makers[copy] = Side.EARLY, node
            self._after_early.add(copy)
        return self._copies[x]

    def _add(self, node: Node, side: Side) -> None:
        self.sides[node] = side
        self.makers.update(dict.fromkeys(node.outputs, node))
        if not self._after_early.isdisjoint(node.inputs):
            self._after_early.update(node.outputs)
            # It would be moved out of the head, gradient and all, for an early meeting.
            if any(x.fact.trained for x in node.inputs):
                for x in node.outputs:
                    x.fact = x.fact._replace(trained=True)
        earlier = [x for x in node.inputs if x in self.meetings]
        earlier.sort(key=lambda x: x not in self._late)
        for x in node.outputs:
            if side is not Side.HEAD or x.fact.averaged:
                own = x.fact.met or node.path
                starts = not earlier or (
                    side is Side.TAIL and earlier[0] not in self._late
                )
                self.meetings[x] = own if starts else self.meetings[earlier[0]]
            if side is Side.TAIL or (x.fact.averaged and x.fact.trained):
                self._late.add(x)

    def _open(self, node: Node) -> bool:
        """Replaces a node in which rows meet by parts, of which the first may split."""
        if jaxprs.remat_options(node.eqn) and not node.members:
            body = node.bodies[0]
        elif node.name in extremes.REDUCE and (rows := node.inputs[0].fact.rows):
            others = tuple(a for a in node.eqn.params["axes"] if a != rows.axis)
            if not others or node.inputs[0] in self._late:
                return False
            parts = functools.partial(extremes.in_two_steps, node, others)
            body = graph.build(jaxprs.trace(parts, node.inputs[0].aval)[0], node.path)
        else:
            return False
        self._renamed.update(zip(body.inputs, node.inputs, strict=True))
        for inner in graph.needed(body.nodes, body.outputs, keep=proof.has_effects)[0]:
            self._place(inner)
        results = [self._renamed.get(x, x) for x in body.outputs]
        self._renamed.update(zip(node.outputs, results, strict=True))
        return True

    def _keep_to_two_passes(self) -> None:
        """Moves what lies between two early meetings out of the head.

        Each meeting would otherwise cost a pass over the batch.
        """
        wanted, after = set[Value](), self._after_early
        for node, side in reversed(self.sides.items()):
            between = any(x in wanted and x in after for x in node.outputs)
            if side is Side.EARLY or between:
                self.sides[node] = Side.EARLY
                wanted.update(node.inputs)

    def _find_looped(self, largest: int) -> set[Node]:
        """All of the head but for constants, and for cheap work on masks and labels."""
        looped: set[Node] = set()
        made, of_data = set[Value](), {x for x in self.inputs if x.fact.rows}
        for node, side in self.sides.items():
            values = (*node.inputs, *node.outputs)
            has_rows = any(x.fact.rows for x in values)
            if side is not Side.HEAD or not of_data.isdisjoint(node.inputs):
                of_data.update(node.outputs)
            is_costly = (
                node.name in layouts.PRODUCTS[1:]
                or bool(node.bodies)
                or any(math.prod(x.shape) > largest for x in node.outputs)
            )
            draws = node.name.startswith("random_") or bool(node.bodies)
            must = (
                bool(node.members)
                or any(x.fact.trained or (draws and x.fact.keyed) for x in node.inputs)
                or (is_costly and not of_data.isdisjoint(node.inputs))
            )
            must = (has_rows and must) or not made.isdisjoint(node.inputs)
            if side is Side.HEAD and (must or proof.has_effects(node)):
                looped.add(node)
                made.update(x for x in node.outputs if not x.fact.averaged)
        return looped

    def is_of_shared(self, x: Value) -> bool:
        """Whether the head makes `x` without reading any row, as it does a penalty."""
        node = self.makers.get(x)
        is_head = node is None or self.sides[node] is Side.HEAD
        return (
            is_head and node not in self.looped and not (x.fact.rows or x.fact.averaged)
        )

    def is_plain_sum(self, x: Value) -> bool:
        """Whether the head gives its own rows' sum for `x`, and not a mean's part."""
        node = self.makers[x]
        return replay.is_sum(node) and node.name != "scatter-add"
