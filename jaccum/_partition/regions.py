"""Finding the code inside `rowwise` in a microbatch's own trace.

Such code cannot be retyped for fewer rows, as nothing is known of its primitives. The
two traces have the same operations, but for those that only change a shape: JAX leaves
them out where there is nothing to change, as for one row.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaccum._jaxpr import jaxprs
from jaccum._partition import graph
from jaccum._partition.graph import SCOPE, Graph, Node, Value

_Shape = Callable[[Value], tuple[int, ...]]


class Match(NamedTuple):
    """A region as a microbatch runs it, up to reshapes of what enters and leaves.

    Attributes:
        nodes: Those of the microbatch's trace.
        inputs: For each value that they read, the whole batch's.
        outputs: For each of the whole batch's results, theirs.
    """

    nodes: Sequence[Node]
    inputs: dict[Value, Value]
    outputs: list[Value]


def find(whole: Graph) -> list[Node]:
    return [node for node in graph.walk(whole.nodes) if node.name == SCOPE]


def _skeleton(region: Node, shape: _Shape) -> tuple[list[Node], dict[Value, Value]]:
    """The nodes that do more than reshape, and what the others' results are made of."""
    nodes, origins = [], {}
    for node in region.members:
        if _only_reshapes(node, shape):
            origins[node.outputs[0]] = origins.get(node.inputs[0], node.inputs[0])
        else:
            nodes.append(node)
    return nodes, origins


def _only_reshapes(node: Node, shape: _Shape) -> bool:
    params = node.eqn.params
    if node.name == "transpose":
        order = [a for a in params["permutation"] if shape(node.inputs[0])[a] != 1]
        return order == sorted(order)
    if node.name == "reshape":
        return params["dimensions"] is None
    if node.name not in ("squeeze", "broadcast_in_dim"):
        return False
    return math.prod(shape(node.inputs[0])) == math.prod(shape(node.outputs[0]))


def match(region: Node, own: Node | None, shape: _Shape) -> Match:
    """Matches a region with `own`, its trace for a microbatch of these `shape`s."""
    found = own and _match(region, own, shape)
    if not found:
        raise ValueError(
            f"The code inside `jaccum.rowwise()` at {jaxprs.location(*region.path)} "
            "has other operations for a microbatch than for the whole batch, so the "
            "two cannot be matched. Do not branch on the number of rows there, and "
            "keep `rowwise` to the kernel itself; or choose a `microbatch_size` that "
            "leaves no microbatch of one row."
        )
    return found


def _match(region: Node, own: Node, shape: _Shape) -> Match | None:
    ours, our_origins = _skeleton(region, shape)
    theirs, their_origins = _skeleton(own, lambda x: x.shape)
    if [_outline(x) for x in ours] != [_outline(x) for x in theirs]:
        return None
    made: dict[Value, Value] = {}
    inputs: dict[Value, Value] = {}
    for node, other in zip(ours, theirs, strict=True):
        for x, y in zip(node.inputs, other.inputs, strict=True):
            x, y = our_origins.get(x, x), their_origins.get(y, y)
            if x in region.inputs:
                if not _fits(x, y, shape):
                    return None
                inputs.setdefault(y, x)
            elif made.get(x, y) is not y or (x in made) == (y.constant is not None):
                return None
        made.update(zip(node.outputs, other.outputs, strict=True))
    # What is only reshaped on its way through stands for itself.
    origins = [our_origins.get(x, x) for x in region.outputs]
    inputs |= {x: x for x in origins if x in region.inputs}
    outputs = [made.get(x, x) for x in origins]
    pairs = zip(region.outputs, outputs, strict=True)
    if not all(y in inputs or _fits(x, y, shape) for x, y in pairs):
        return None
    nodes, _ = graph.needed(own.members, outputs, keep=lambda x: x in theirs)
    return Match(nodes, inputs, outputs)


def _outline(node: Node) -> tuple[str, int, int]:
    return node.name, len(node.inputs), len(node.outputs)


def _fits(x: Value, own: Value, shape: _Shape) -> bool:
    ours, theirs = ([n for n in sizes if n != 1] for sizes in (shape(x), own.shape))
    return (x.aval.dtype, math.prod(ours)) == (own.aval.dtype, math.prod(theirs))
