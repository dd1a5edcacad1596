"""The code inside `rowwise`: where its rows go, and its form for a microbatch.

Such code cannot be retyped for fewer rows, as nothing is known of its primitives. It is
taken from a microbatch's own trace. The two traces have the same operations, but for
those that only change a shape: JAX leaves them out where there is nothing to change, as
for one row.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jaccum._jaxpr import jaxprs
from jaccum._jaxpr.flow import Labels
from jaccum._partition import graph, hints, layouts, matching, samples, twins
from jaccum._partition.graph import SCOPE, Fact, Graph, Node, Value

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


def draws_by_row(region: Node) -> list[Labels]:
    """The origins of the keys from which it draws more numbers for more rows."""
    return samples.differing(region, region.twin or region)


def facts(region: Node, inherit: Callable[[Node, Fact], Fact]) -> list[Fact] | None:
    """What leaves it without rows is a mean: a sum of the microbatches' shares."""
    if region.twin is None or any(hasattr(x.aval, "inner_aval") for x in region.inputs):
        return None
    if not all(draws_by_row(region)):
        return None  # Each microbatch would draw the first one's numbers.
    # Inside, rows count from the microbatch's first; outside, from the batch's.
    if any(x.fact.positions for x in region.inputs) or _gives_positions(region):
        return None
    unsplit = [x for x in region.inputs if x.fact.is_shared and twins.growing(x)]
    if not all(x.hint for x in unsplit):
        return None
    taken = {x: hints.by_rows(x, x.hint) for x in unsplit if x.hint}
    region.operands = [taken.get(x, x) for x in region.inputs]
    # A mean from outside is the whole batch's, and may only be added to.
    means = {x for x in region.inputs if x.fact.summed}
    for node in region.members:
        node.operands = [taken.get(x, x) for x in node.inputs]
        if not means.isdisjoint(node.inputs):
            has_rows = any(x.fact.rows for x in node.operands)
            if has_rows or not layouts.is_linear_in_sums(node):
                return None
            means.update(node.outputs)
        for x, fact in zip(node.outputs, _guess(node), strict=True):
            fact = inherit(node, fact)
            x.fact = fact._replace(keyed=fact.keyed and samples.is_key(x))
    if any(twins.growing(x) and not x.fact.rows for x in region.outputs):
        return None
    return [x.fact for x in region.outputs]


def _gives_positions(region: Node) -> bool:
    """Whether a result is made of `arange(rows)`, and of no row's data."""
    counts, data = set[Value](), {x for x in region.inputs if x.fact.rows}
    for node in region.members:
        if not data.isdisjoint(node.inputs):
            data.update(node.outputs)
        elif not counts.isdisjoint(node.inputs) or (
            node.name == "iota"
            and node.eqn.params["dimension"] in twins.growing(node.outputs[0])
        ):
            counts.update(node.outputs)
    return not counts.isdisjoint(region.outputs)


def _guess(node: Node) -> Iterator[Fact]:
    """Follows the rows through an equation that need not be proved."""
    given = [x for x in node.operands if x.fact.rows]
    has_rows = not all(x.fact.is_shared for x in node.operands)
    found = layouts.follow(node) if given else None
    for i, x in enumerate(node.outputs):
        rows, read = x.hint if twins.growing(x) else None, found[i] if found else None
        if rows and read and read.axis == rows.axis:
            rows = read
        elif rows and rows.inner != 1:  # Only an operand can tell their order.
            alike = [
                y.fact.rows._replace(axis=rows.axis)
                for y in given
                if y.fact.rows and y.shape[y.fact.rows.axis] == x.shape[rows.axis]
            ]
            rows = layouts.common(alike) if has_rows else hints.new_rows(node, x)
        yield Fact(rows, summed=not rows and (has_rows or bool(twins.growing(x))))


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
    ours = matching.skeleton(region.members, lambda x: _only_reshapes(x, shape))
    theirs = matching.skeleton(
        own.members, lambda x: _only_reshapes(x, lambda y: y.shape)
    )
    try:
        made = matching.exactly(ours, theirs)
    except matching.Mismatch:
        return None
    inputs: dict[Value, Value] = {}
    for node, other in zip(ours.nodes, theirs.nodes, strict=True):
        for x, y in zip(node.inputs, other.inputs, strict=True):
            x, y = ours.origin(x), theirs.origin(y)
            if x in region.inputs:
                if not _fits(x, y, shape):
                    return None
                inputs.setdefault(y, x)
            elif x not in made and y.constant is None:
                return None
    # What is only reshaped on its way through stands for itself.
    origins = list(map(ours.origin, region.outputs))
    inputs |= {x: x for x in origins if x in region.inputs}
    outputs = [made.get(x, x) for x in origins]
    pairs = zip(region.outputs, outputs, strict=True)
    if not all(y in inputs or _fits(x, y, shape) for x, y in pairs):
        return None
    nodes, _ = graph.needed(own.members, outputs, keep=lambda x: x in theirs.nodes)
    return Match(nodes, inputs, outputs)


def _fits(x: Value, own: Value, shape: _Shape) -> bool:
    ours, theirs = ([n for n in sizes if n != 1] for sizes in (shape(x), own.shape))
    return (x.aval.dtype, math.prod(ours)) == (own.aval.dtype, math.prod(theirs))
