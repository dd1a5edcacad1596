"""Tracing a block once, where the model calls one jitted function for many layers.

A graph has its calls inlined. So the runs of nodes that came from one function, and of
which the same was proved, are put back into one `jit`. For 30 layers that takes the
time to trace from 4.7 times the declared loop's to 1.4 times.
`test_layers_that_share_a_block_share_its_trace` notices.
"""

import collections
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from jax import Array

from jaccum._jaxpr import custom, jaxprs
from jaccum._partition import graph
from jaccum._partition.graph import CUSTOM, Graph, Node, Value

_LEAST = 3  # Fewer operations are traced as fast as their call.


class Block(NamedTuple):
    """Some nodes as a function, and what is equal for blocks that run alike."""

    graph: Graph
    signature: Hashable


def group(nodes: Sequence[Node], results: Sequence[Value]) -> Iterator[Node | Block]:
    """`nodes`, with the repeated runs among them as blocks."""
    uses = collections.Counter([*results, *(x for node in nodes for x in node.inputs)])
    for run in _runs(nodes, 0):
        if isinstance(run, Node):
            yield run
            continue
        inside = collections.Counter(x for node in run for x in node.inputs)
        made = dict.fromkeys(x for node in run for x in node.outputs)
        inputs = [x for x in inside if x not in made and x.constant is None]
        block = Graph(inputs, run, [x for x in made if uses[x] > inside[x]])
        yield Block(block, tuple(_signature(block)))


def _call(node: Node, depth: int) -> tuple[Hashable, Hashable]:
    """The call at `depth` that a node came from, and the function that it calls."""
    callers = list(itertools.takewhile(jaxprs.is_call, node.path[-2::-1]))[::-1]
    if depth < len(callers):
        return tuple(map(id, callers[: depth + 1])), id(
            jaxprs.body(callers[depth]).equations
        )
    return node, custom.identity(node.eqn) if node.name in CUSTOM else None


def _runs(nodes: Sequence[Node], depth: int) -> Iterator[Node | list[Node]]:
    runs = [
        (key, list(run))
        for key, run in itertools.groupby(nodes, lambda x: _call(x, depth))
    ]
    calls = collections.Counter(function for (_, function), _ in runs)
    for (call, function), run in runs:
        is_worth = len(run) >= _LEAST or any(x.bodies for x in run)
        if function and calls[function] > 1 and is_worth and all(map(_is_plain, run)):
            yield run
        elif isinstance(call, Node) or not is_worth:
            yield from run
        else:
            yield from _runs(run, depth + 1)


def _is_plain(node: Node) -> bool:
    """Whether `_signature` tells all that decides how it runs."""
    return not any(
        x.members
        or x.full
        or x.has_effects
        or any(isinstance(y.constant, Array) for y in x.inputs)
        for x in graph.walk([node])
    )


def _signature(block: Graph) -> Iterator[Hashable]:
    numbers = {x: i for i, x in enumerate(block.inputs)}

    def describe(x: Value) -> Hashable:
        if x.constant is None:
            return numbers.setdefault(x, len(numbers)), x.fact, x.aval
        is_plain = x.number is not None and x.exponent == 0
        return (repr(x.constant), x.aval) if is_plain else (id(x.constant), x.exponent)

    for node in block.nodes:
        same = node.path and (
            custom.identity(node.eqn) if node.name in CUSTOM else id(node.eqn)
        )
        yield same, *map(describe, (*node.inputs, *node.outputs))
        yield tuple(x.fact for x in node.operands)
        for body in itertools.chain(node.bodies, *node.derivatives.values()):
            yield from _signature(body)
    yield tuple(map(describe, block.outputs))
