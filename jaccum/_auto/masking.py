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
_SINGULAR = ("log", "pow", "rsqrt", "sqrt")


def repeat_outside(cut: Cut, is_cut: Callable[[Value], bool]) -> None:
    """Adds those steps to `cut`. `is_cut` tells the values that lose positions."""
    copies: dict[Node, list[tuple[Node, Side]]] = {}

    def is_looped(x: Value) -> bool:
        return cut.makers.get(x) in cut.looped and is_cut(x)

    @functools.cache
    def outside(x: Value, side: Side, limit: int, is_divisor: bool = False) -> Value:
        """`x`, or its copy. Only a `where` can keep the zeros out of a divisor."""
        if not (is_looped(x) and _is_cheap(node := cut.makers[x], limit)):
            return x
        divisor, selects = _divisor(node), node.name == "select_n"
        inputs = [
            outside(y, side, limit, y is divisor or (is_divisor and not selects))
            for y in node.inputs
        ]
        masks = (y for y in inputs if y.fact.rows and is_cut(y) and not is_looped(y))
        starts = any(masks) and (selects or not is_divisor)
        if not (starts or inputs != node.inputs):
            return x
        if divisor and divisor in inputs and is_looped(divisor):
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


def _divisor(node: Node) -> Value | None:
    """The input for which a zero would give no finite result or derivative."""
    if node.name == "div":
        return node.inputs[1]
    inverts = node.name == "integer_pow" and node.eqn.params["y"] < 0
    return node.inputs[0] if inverts or node.name in _SINGULAR else None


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
