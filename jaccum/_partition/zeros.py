"""What is zero, with a zero derivative, in a microbatch whose masks are all zero."""

import operator
from collections.abc import Iterable, Mapping, Sequence

from jaccum._core import rules
from jaccum._jaxpr import flow, jaxprs, primitives
from jaccum._partition import layouts
from jaccum._partition.counts import Counts
from jaccum._partition.graph import COPY, Graph, Node, Value


def is_constant(x: Value, makers: Mapping[Value, Node]) -> bool:
    """Whether `x` is the number 0, or an array that is filled with it."""
    while x in makers and primitives.spreads(makers[x].eqn):
        x = makers[x].inputs[0]
    return x.number == 0


def find(nodes: Sequence[Node], masks: Sequence[Value], counts: Counts) -> set[Value]:
    keys, zero = {counts.key(x) for x in masks}, {*masks}
    shapes = {(x.shape, x.aval.dtype) for x in masks}

    def is_mask(x: Value) -> bool:
        is_like = not x.fact.trained and (x.shape, x.aval.dtype) in shapes
        return is_like and counts.key(x) in keys

    zero.update(x for node in nodes for x in filter(is_mask, node.inputs))
    return Zeros(zero).run(nodes)


class Zeros:
    """Follows values that are all `zero`, or all `true`, through some nodes."""

    def __init__(self, zero: set[Value], true: Iterable[Value] = ()) -> None:
        self._zero, self._true = zero, {*true}

    def _is_zero(self, x: Value) -> bool:
        return x in self._zero or x.number == 0

    def run(self, nodes: Sequence[Node]) -> set[Value]:
        for node in nodes:
            given = list(map(self._is_zero, node.inputs))
            if node.bodies:
                found = self._nested(node, given)
            else:
                found = [self._primitive(node, given)] * len(node.outputs)
            self._zero.update(
                x for x, on in zip(node.outputs, found, strict=True) if on
            )
        return self._zero

    def _primitive(self, node: Node, given: list[bool]) -> bool:
        name = node.name
        if name in ("eq", "ge", "le", "not") and all(given):
            self._true.update(node.outputs)
        if name in ("broadcast_in_dim", "reshape") and node.inputs[0] in self._true:
            self._true.update(node.outputs)
        if name == "select_n" and (given[0] or node.inputs[0] in self._true):
            return given[1 if given[0] else 2]
        if name in (*layouts.PRODUCTS, "and"):
            return any(given)
        if name in ("gt", "lt", "ne", "or"):
            return all(given)
        if name in (COPY, "div"):
            return given[0]
        added = () if node.members else layouts.addends(node)
        pairs = zip(node.operands, given, strict=True)
        return bool(added) and all(is_zero for x, is_zero in pairs if x in added)

    def _nested(self, node: Node, given: list[bool]) -> list[bool]:
        if node.name == "custom_jvp_call" and jaxprs.calls_function_in(
            node.eqn, rules.__file__
        ):
            return [any(given)]  # It is `reduce_loss`'s product.
        if node.name == "cond":
            branches = (_body(x, given[1:]) for x in node.bodies)
            return list(map(all, zip(*branches, strict=True)))
        if scan := jaxprs.as_scan(node.eqn):
            a, b = scan.num_consts, scan.num_consts + scan.num_carry
            return flow.fixed_point(
                lambda carry: _body(node.bodies[0], [*given[:a], *carry, *given[b:]]),
                given[a:b],
                operator.and_,
            )
        if jaxprs.remat_options(node.eqn):
            return _body(node.bodies[0], given)
        return [False] * len(node.outputs)


def _body(body: Graph, given: Sequence[bool]) -> list[bool]:
    if not any(given):
        return [False] * len(body.outputs)
    inputs = {x for x, on in zip(body.inputs, given, strict=True) if on}
    zero = Zeros(inputs).run(body.nodes)
    return [x in zero or x.number == 0 for x in body.outputs]
