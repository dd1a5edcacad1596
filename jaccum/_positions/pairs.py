"""For each node and value of a trace for shorter rows, the one for full rows."""

from collections.abc import Sequence

from jaccum._jaxpr import jaxprs
from jaccum._jaxpr.jaxprs import Program
from jaccum._partition import graph, matching
from jaccum._partition.graph import Graph, Node, Value
from jaccum._partition.matching import Mismatch

# JAX leaves these out where they would change nothing, as `table[:length]` may.
_OPTIONAL = ("broadcast_in_dim", "dynamic_slice", "pad", "reshape", "slice", "squeeze")


class Pairs:
    """Matches two graphs, but not the bodies of their nodes.

    Attributes:
        nodes: It lacks the nodes that would do nothing at full length.
        values: The result of such a node has the same counterpart as its operand.
    """

    def __init__(self, full: Graph, own: Graph, where: Node) -> None:
        """A mismatch that has no node of its own is reported for `where`."""
        self._ours, self._theirs = (
            matching.skeleton(x.nodes, lambda x: x.name in _OPTIONAL)
            for x in (full, own)
        )
        made = matching.exactly(self._ours, self._theirs)
        if (len(full.inputs), len(full.outputs)) != (len(own.inputs), len(own.outputs)):
            raise Mismatch(where)
        self.nodes = dict(zip(self._theirs.nodes, self._ours.nodes, strict=True))
        self.values = dict(zip(own.inputs, full.inputs, strict=True))
        self.values |= {y: x for x, y in made.items()}
        for other, node in list(self.nodes.items()):
            self._pair(node, node.inputs, other.inputs)
        self._pair(where, full.outputs, own.outputs)

    def _pair(self, node: Node, full: Sequence[Value], own: Sequence[Value]) -> None:
        if len(full) != len(own):
            raise Mismatch(node)
        for x, y in zip(full, own, strict=True):
            if y not in self.values:
                self._pair_chains(node, x, y)
            if self.values[y] is not x and not _is_same_constant(self.values[y], x):
                raise Mismatch(node)

    def _pair_chains(self, node: Node, x: Value, y: Value) -> None:
        ours, theirs = self._ours.chain(x), self._theirs.chain(y)
        x, y = self._ours.origin(x), self._theirs.origin(y)
        if y not in self.values and (x.constant is None or y.constant is None):
            raise Mismatch(node)
        x = self.values.setdefault(y, x)
        # What is left out comes first where it is ambiguous, as in `table[:n][1:]`.
        pairs = {b: a for a, b in matching.aligned(ours[::-1], theirs[::-1])}
        if len(pairs) != len(ours):
            raise Mismatch(node)
        for other in theirs:
            if twin := pairs.get(other):
                self.nodes[other], x = twin, twin.outputs[0]
                self._pair(twin, twin.inputs[1:], other.inputs[1:])
            if self.values.setdefault(other.outputs[0], x) is not x:
                raise Mismatch(node)


def _is_same_constant(x: Value, y: Value) -> bool:
    return x.constant is not None and x.constant is y.constant


def opened(region: Node) -> Graph:
    """The code inside `rowwise`, with its calls inlined and its bodies laid out."""
    nodes, renamed = [], dict[Value, Value]()
    for member in region.members:
        eqn = member.eqn
        pairs = zip(eqn.invars, member.inputs, strict=True)
        given = {k: renamed.get(x, x) for k, x in pairs if not jaxprs.is_literal(k)}
        program = Program(list(given), [eqn], eqn.outvars, {})
        built = graph.build(program, member.path[:-1], regions=False)
        inputs = dict(zip(built.inputs, given.values(), strict=True))
        for node in built.nodes:
            node.inputs = [inputs.get(x, x) for x in node.inputs]
        outputs = (inputs.get(x, x) for x in built.outputs)
        renamed.update(zip(member.outputs, outputs, strict=True))
        nodes += built.nodes
    return Graph(region.inputs, nodes, [renamed[x] for x in region.outputs])
