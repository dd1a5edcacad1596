"""Finding the rows of what comes from no array of the batch: labels, masks, noise.

An operation on rows may need another operand by rows too. Each microbatch can always
take its own rows of that. But it is cheaper to make only those, so the need is passed
back as a hint, to the constant, the `arange` or the random draw that it comes from.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

from jaccum._jaxpr import jaxprs
from jaccum._partition import layouts
from jaccum._partition.graph import Graph, Node, Rows, Value

DRAWS = ("random_bits", "random_split")
"""These can make an axis of rows whose entries differ, as can `iota`."""

_ATTEMPTS = 64


def new_rows(node: Node, x: Value) -> Rows | None:
    """The hinted rows of a result, if they can be made from operands that have none."""
    if (rows := x.hint) is None:
        return None
    name, params = node.name, node.eqn.params
    if name in DRAWS:
        fits = rows.axis >= len(node.inputs[0].shape)
        return rows.definite(x.shape) if fits else None
    if name == "iota" and params["dimension"] == rows.axis:
        return rows.definite(x.shape)
    if name == "tile":
        given = node.inputs[0].shape
        fills = len(given) == len(x.shape) and given[rows.axis] == 1
    elif name == "broadcast_in_dim" and rows.axis in params["broadcast_dimensions"]:
        own = list(params["broadcast_dimensions"]).index(rows.axis)
        fills = node.inputs[0].shape[own] == 1
    else:
        fills = name in ("broadcast_in_dim", "empty", "iota")
    return rows._replace(inner=None) if fills else None


def by_rows(x: Value, rows: Rows) -> Value:
    """A stand-in for `x`, of which each microbatch takes its own rows."""
    fact = x.fact._replace(rows=rows.definite(x.shape), zero=False)
    return Value(x.aval, fact=fact, twin=x.twin)


def _choices(x: Value, like: Rows) -> Iterator[Rows]:
    """The layouts that `x` has room for, those most `like` the given one first."""
    if not x.shape or hasattr(x.aval, "inner_aval"):
        return
    for axis in sorted(range(len(x.shape)), key=lambda axis: axis != like.axis):
        each, rest = divmod(x.shape[axis], like.total)
        for inner in dict.fromkeys((like.inner or each, each, 1)):
            if each and not rest and each % inner == 0:
                yield Rows(like.total, axis, inner)


def search(
    node: Node, like: Rows, accepts: Callable[[Node], bool]
) -> Sequence[Value] | None:
    """Operands for `node` that it `accepts`, with some shared ones taken by rows."""
    options = [
        [*(by_rows(x, rows) for rows in _choices(x, like) if x.fact.is_shared), x]
        for x in node.inputs
    ]
    trial = dataclasses.replace(node)
    for operands in itertools.islice(itertools.product(*options), _ATTEMPTS):
        trial.operands = operands
        if any(x.fact.rows for x in operands) and accepts(trial):
            return operands
    return None


def spread(nodes: Sequence[Node]) -> None:
    """Passes the hints on results back to the operands."""
    for node in reversed(nodes):
        for derivative in itertools.chain(*node.derivatives.values()):
            spread(derivative.nodes)
        if node.bodies:
            _spread_through_bodies(node)
        elif node.path and not node.members and not node.has_effects:
            for i, x in enumerate(node.outputs):
                if x.hint and x.fact.is_shared and not new_rows(node, x):
                    _spread_from(node, i, x.hint)


def _spread_from(node: Node, i: int, wanted: Rows) -> None:
    def accepts(trial: Node) -> bool:
        found = layouts.follow(trial)
        return bool(found and layouts.common([found[i], wanted]))

    operands = search(node, wanted, accepts) or ()
    for x, operand in zip(node.inputs, operands, strict=False):
        if operand is not x:
            x.hint = x.hint or operand.fact.rows


def _spread_through_bodies(node: Node) -> None:
    def share(sources: Sequence[Value], targets: Sequence[Value]) -> None:
        for x, target in zip(reversed(sources), reversed(targets), strict=False):
            if x.hint and x.fact.is_shared and not target.hint:
                axis = x.hint.axis + len(target.shape) - len(x.shape)
                target.hint = x.hint._replace(axis=axis) if axis >= 0 else None

    bodies: Sequence[Graph] = node.bodies
    if jaxprs.name(node.eqn) == "while":
        spread(bodies[0].nodes)
        bodies = bodies[1:]
    for body in bodies:
        share(node.outputs, body.outputs)
        spread(body.nodes)
        share(body.inputs, node.inputs)
