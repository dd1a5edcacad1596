"""Masking again at full length, what leaves a trimmed head with its positions.

Zeros stand where positions were cut. But `where(mask, x, -inf)` has something else
there, which a `logsumexp` or a quantile over the batch reads. So `x` leaves the head
instead, and the steps from the mask on are repeated outside it.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping

from jaccum._auto.cut import Cut, Side
from jaccum._programs import jaxprs
from jaccum._programs.by_row import graph, layouts, proof
from jaccum._programs.by_row.graph import COPY, Node, Value

_LAYERS = (*layouts.PRODUCTS[1:], "gather")


def repeat_outside(cut: Cut, is_cut: Callable[[Value], bool]) -> None:
    """Adds those steps to `cut`. `is_cut` tells the values that lose positions."""
    copies: dict[Node, list[tuple[Node, Side]]] = {}

    @functools.cache
    def outside(x: Value, side: Side, limit: int) -> Value:
        node = cut.makers.get(x)
        if node not in cut.looped or not is_cut(x) or not _is_cheap(node, limit):
            return x
        inputs = [outside(y, side, limit) for y in node.inputs]
        masks = (y for y in inputs if cut.makers.get(y) not in cut.looped)
        if not any(y.fact.rows and is_cut(y) for y in masks):
            return x
        outputs = list(map(dataclasses.replace, node.outputs))
        copy = dataclasses.replace(node, inputs=inputs, outputs=outputs)
        copies.setdefault(node, []).append((copy, side))
        cut.makers.update(dict.fromkeys(outputs, copy))
        return outputs[node.outputs.index(x)]

    for node, side in cut.sides.items():
        if side is not Side.HEAD:
            for x in (node, *node.members):
                x.inputs = [outside(y, side, _size(y)) for y in x.inputs]
    cut.sides = dict(
        pair for own in cut.sides.items() for pair in (own, *copies.get(own[0], ()))
    )


def fills(x: Value, makers: Mapping[Value, Node]) -> Iterator[Node]:
    """The `where`s from which `x` gets a scalar other than zero."""
    if (node := makers.get(x)) is None:
        return
    sources = [graph.unspread(y, makers) for y in node.inputs]
    arrays = [y for y in sources if y.shape]
    if node.members:
        yield from fills(x, {**makers, **graph.makers(node.members)})
    elif node.path and (programs := jaxprs.subprograms(node.eqn)):
        for body in (graph.build(y, node.path, regions=False) for y in programs):
            if len(body.outputs) == len(node.outputs):
                given = zip(node.inputs[::-1], body.inputs[::-1], strict=False)
                inner = [*(Node(COPY, (), [a], [b]) for a, b in given), *body.nodes]
                own = body.outputs[node.outputs.index(x)]
                yield from fills(own, {**makers, **graph.makers(inner)})
    elif node.name == "select_n":
        if not all(y.shape or y.is_zero for y in sources[1:]):
            yield node
    elif len(arrays) == 1 and node.name not in _LAYERS:
        yield from fills(arrays[0], makers)


def _size(x: Value) -> int:
    return getattr(x.aval, "size", 0)


def _is_cheap(node: Node, limit: int) -> bool:
    """Whether it can run on the whole batch, and needs nothing larger from the head."""
    if node.members or node.name in _LAYERS or proof.has_effects(node):
        return False
    if node.name.startswith("random_") or any(x.fact.keyed for x in node.inputs):
        return False
    is_plain = not node.bodies or node.name == "custom_jvp_call"
    return is_plain and all(_size(x) <= limit for x in node.inputs if x.fact.rows)
