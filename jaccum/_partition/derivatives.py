"""A custom rule's derivative, as programs that can be read and run on fewer rows."""

import contextlib
import functools
from collections.abc import Hashable

from jaccum._jaxpr import custom, jaxprs, linearity
from jaccum._jaxpr.flow import NONE, Labels, union
from jaccum._jaxpr.jaxprs import Program
from jaccum._partition import graph, twins
from jaccum._partition.graph import Graph, Node


def differentiated(node: Node) -> tuple[bool, ...]:
    """The inputs that a custom rule is read for. A backward rule serves all at once."""
    if node.name == "custom_jvp_call":
        return tuple(x.fact.active for x in node.inputs)
    closed = node.eqn.params.get("num_consts", 0)
    inputs = enumerate(node.inputs)
    return tuple(x.fact.active or (i >= closed and x.is_inexact) for i, x in inputs)


Traced = dict[Hashable, tuple[list[Program], Labels]]
"""The rules that have been traced, which many layers may share."""


def of(
    node: Node,
    active: tuple[bool, ...],
    sizes: tuple[int, int] | None = None,
    traced: Traced | None = None,
) -> list[Graph]:
    """`custom.derivative` by the `active` inputs.

    Of a `custom_vjp` it is two graphs: from the inputs to the results and what is
    saved, and from that and the results' cotangents to the inputs'. With the `sizes` of
    the batch in the trace and in its twin, they get twins too.
    """
    if active not in node.derivatives:
        traced = {} if traced is None else traced
        programs, node.linearity = _trace(node, active, traced)
        found = [graph.build(x, node.path, regions=False) for x in programs]
        if sizes and node.twin and len(node.twin.inputs) == len(active):
            for ours, twin in zip(
                found, _trace(node.twin, active, traced)[0], strict=True
            ):
                twins.pair(ours, graph.build(twin, regions=False), *sizes)
        node.derivatives[active] = found
    return node.derivatives[active]


def _trace(
    node: Node, active: tuple[bool, ...], traced: Traced
) -> tuple[list[Program], Labels]:
    if (key := (custom.identity(node.eqn), active)) not in traced:
        program, results = custom.derivative(node.eqn, active), len(node.outputs)
        traced[key] = [program], NONE
        if node.name == "custom_vjp_call":
            count = sum(x.is_inexact for x in node.outputs)
            labels = union(linearity.of_outputs(program, count)[results:])
            traced[key] = list(jaxprs.split(program, count, results)), labels
    return traced[key]


def is_nonlinear(region: Node) -> bool:
    """Whether a region has a backward rule that is seen not to be linear."""
    for node in region.members:
        if not any(map(jaxprs.has_rule, node.equations())):
            continue
        program, _ = jaxprs.trace(
            functools.partial(jaxprs.bind, node.eqn), [x.aval for x in node.inputs]
        )
        active = [i for i, x in enumerate(node.inputs) if x.fact.active]
        for use in custom.uses(program, active, range(len(node.outputs))):
            with contextlib.suppress(Exception):  # It cannot be traced by itself.
                labels = union(custom.cotangents(use).values())
                if linearity.NONLINEAR in labels and linearity.UNKNOWN not in labels:
                    return True
    return False


def injects(labels: Labels) -> bool:
    """Whether a backward rule may give a gradient for cotangents of zero."""
    return bool(linearity.offsets(labels)) or linearity.UNKNOWN in labels
