"""A custom rule's derivative, as programs that can be read and run on fewer rows."""

from jaccum._jaxpr import custom, linearity
from jaccum._jaxpr.flow import Labels, union
from jaccum._partition import graph, twins
from jaccum._partition.graph import Graph, Node


def differentiated(node: Node) -> tuple[bool, ...]:
    """The inputs that a custom rule is read for. A backward rule serves all at once."""
    if node.name == "custom_jvp_call":
        return tuple(x.fact.active for x in node.inputs)
    closed = node.eqn.params.get("num_consts", 0)
    inputs = enumerate(node.inputs)
    return tuple(x.fact.active or (i >= closed and x.is_inexact) for i, x in inputs)


def of(
    node: Node, active: tuple[bool, ...], sizes: tuple[int, int] | None = None
) -> list[Graph]:
    """`custom.derivative` by the `active` inputs.

    With the `sizes` of the batch in the trace and in its twin, they get twins too.
    """
    if active not in node.derivatives:
        programs = custom.derivative(node.eqn, active)
        found = [graph.build(x, node.path, regions=False) for x in programs]
        if sizes and node.twin and len(node.twin.inputs) == len(active):
            others = custom.derivative(node.twin.eqn, active)
            for ours, twin in zip(found, others, strict=True):
                twins.pair(ours, graph.build(twin, regions=False), *sizes)
        node.derivatives[active] = found
        if len(programs) > 1:
            count = sum(x.is_inexact for x in node.outputs)
            node.linearity = union(linearity.of_outputs(programs[1], count))
    return node.derivatives[active]


def injects(labels: Labels) -> bool:
    """Whether a backward rule may give a gradient for cotangents of zero."""
    return bool(linearity.offsets(labels)) or linearity.UNKNOWN in labels
