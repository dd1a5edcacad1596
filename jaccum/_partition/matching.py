"""Matching two traces of one function, for other numbers of rows or of positions.

They have the same operations, but that JAX leaves out a slice or a reshape which would
do nothing. `aligned` pairs what it can, which will do for a hint. A result may only
rest on `exactly`.
"""

import difflib
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from jaccum._partition.graph import Node, Value


class Mismatch(Exception):
    """One trace cannot stand for the other, from this node on."""

    def __init__(self, node: Node, reason: str = "has other operations") -> None:
        self.path, self.reason = node.path, reason


def _outline(node: Node) -> Hashable:
    return node.name, len(node.inputs), len(node.outputs)


def _with_ranks(node: Node) -> Hashable:
    return _outline(node), *(len(x.shape) for x in node.outputs)


def aligned(
    nodes: Sequence[Node],
    others: Sequence[Node],
    outline: Callable[[Node], Hashable] = _with_ranks,
) -> Iterator[tuple[Node, Node]]:
    """Pairs nodes that have the same `outline`, in order, and leaves out the rest."""
    ours, theirs = list(map(outline, nodes)), list(map(outline, others))
    same = itertools.takewhile(lambda x: x[0] == x[1], zip(ours, theirs, strict=False))
    start = sum(1 for _ in same)
    yield from zip(nodes[:start], others, strict=False)
    matcher = difflib.SequenceMatcher(None, ours[start:], theirs[start:], False)
    for i, j, count in matcher.get_matching_blocks():
        yield from zip(nodes[start + i :][:count], others[start + j :], strict=False)


class Skeleton(NamedTuple):
    """A trace, without the nodes that another may lack.

    Attributes:
        skipped: Those nodes, by their results.
    """

    nodes: list[Node]
    skipped: dict[Value, Node]

    def chain(self, x: Value) -> list[Node]:
        """The skipped nodes that end in `x`, in order."""
        found = []
        while node := self.skipped.get(x):
            found.append(node)
            x = node.inputs[0]
        return found[::-1]

    def origin(self, x: Value) -> Value:
        """What the skipped nodes have made `x` of."""
        return next((node.inputs[0] for node in self.chain(x)), x)


def skeleton(nodes: Sequence[Node], is_optional: Callable[[Node], bool]) -> Skeleton:
    skipped = {x.outputs[0]: x for x in nodes if is_optional(x)}
    optional = {*skipped.values()}
    return Skeleton([x for x in nodes if x not in optional], skipped)


def exactly(ours: Skeleton, theirs: Skeleton) -> dict[Value, Value]:
    """Their counterpart of each value that our nodes make.

    Raises:
        Mismatch: Unless all nodes pair up, and each pair reads the same pairs' results.
    """
    pairs = dict(aligned(ours.nodes, theirs.nodes, _outline))
    paired = {*pairs, *pairs.values()}
    for node in (*ours.nodes, *theirs.nodes):
        if node not in paired:
            raise Mismatch(node)
    made, their_results = dict[Value, Value](), set[Value]()
    for node, other in pairs.items():
        for x, y in zip(node.inputs, other.inputs, strict=True):
            x, y = ours.origin(x), theirs.origin(y)
            if made.get(x) is not (y if y in their_results else None):
                raise Mismatch(node)
        made.update(zip(node.outputs, other.outputs, strict=True))
        their_results.update(other.outputs)
    return made
