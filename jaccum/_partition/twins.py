"""Matching a program with its trace for other sizes, its twin.

A twin shows what one trace cannot: which numbers count the rows, and which results of
code that is not read have rows.
"""

import math
from collections.abc import Sequence

import numpy as np

from jaccum._jaxpr import linearity
from jaccum._partition import matching
from jaccum._partition.graph import Graph, Node, Rows, Value


def growing(x: Value) -> list[int]:
    """The axes that have another size in the twin."""
    sizes = zip(x.shape, x.twin.shape, strict=True) if x.twin else ()
    return [axis for axis, (ours, theirs) in enumerate(sizes) if ours != theirs]


def is_irregular(x: Value) -> bool:
    """Whether the twin shows that it changes with the batch, other than by its rows."""
    if x.twin is None:
        return False
    rows, axes = x.fact.rows or x.hint, growing(x)
    if axes != ([rows.axis] if rows and (axes or x.fact.rows) else []):
        return True
    table = linearity.literal(x.constant) if axes else None
    return table is not None and bool((table != table.flat[0]).any())


def pair(graph: Graph, twin: Graph, total: int, other: int) -> None:
    """Links a graph for `total` rows with its `twin` for `other`, and notes hints."""

    def pair_values(values: Sequence[Value], twins: Sequence[Value]) -> None:
        for x, own in zip(values, twins, strict=False):
            if len(x.shape) == len(own.shape):
                x.twin = own
                x.hint = _rows(x, total, other) or x.hint
                x.exponent = _exponent(x, other / total)

    def pair_constants(values: Sequence[Value], twins: Sequence[Value]) -> None:
        for x, own in zip(values, twins, strict=False):
            if x.constant is not None:
                pair_values([x], [own])

    def pair_nodes(nodes: Sequence[Node], twins: Sequence[Node]) -> None:
        for node, own in matching.aligned(nodes, twins):
            node.twin = own
            pair_values(node.outputs, own.outputs)
            pair_constants(node.inputs, own.inputs)
            for body, own_body in zip(node.bodies, own.bodies, strict=False):
                pair(body, own_body, total, other)
            pair_nodes(node.members, own.members)

    pair_values(graph.inputs, twin.inputs)
    pair_nodes(graph.nodes, twin.nodes)
    pair_constants(graph.outputs, twin.outputs)


def _rows(x: Value, total: int, other: int) -> Rows | None:
    """The one axis of `x` that is a multiple of the batch size in both traces."""
    if x.twin is None or len(axes := growing(x)) != 1:
        return None
    each, rest = divmod(x.shape[axes[0]], total)
    fits = each and not rest and x.twin.shape[axes[0]] == each * other
    return Rows(total, axes[0], each) if fits else None


def _exponent(x: Value, ratio: float) -> int | None:
    ours, theirs = x.number, x.twin and x.twin.number
    if ours is None or theirs is None or ours == theirs or math.isnan(ours):
        return 0
    rounding = 1e-2 if x.aval.dtype.itemsize < 4 else 1e-6
    close = (d for d in (1, -1) if np.isclose(ours * ratio**d, theirs, rounding, 0))
    return next(close, None)
