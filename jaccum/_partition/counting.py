"""What a primitive's result has of the rows' positions, and of their number.

Positions prove `x[arange(rows), labels]` to be row by row. The power of the batch size
tells a plain mean from a sum, and both from a loss that is neither.
"""

import functools
import itertools
from collections.abc import Sequence

import jax.numpy as jnp

from jaccum._partition import layouts
from jaccum._partition.graph import Fact, Node

_EVERY = frozenset({-1})


def annotate(node: Node, fact: Fact) -> Fact:
    """Adds what a primitive's result has for a degree, positions and zeros."""
    given, name = [x.fact for x in node.inputs], node.name
    zero = name in ("broadcast_in_dim", "convert_element_type") and given[0].zero
    zero |= name == "lt" and given[0].positions == _EVERY and given[1].zero
    if name == "select_n" and given[0].zero:  # How NumPy's negative indices wrap.
        return fact._replace(positions=given[1].positions, degree=given[1].degree)
    positions = _positions(node, fact)
    degree = None if name == "iota" and positions else _degree(node)
    if degree is not None and fact.averaged and any(x.rows for x in given):
        degree += 1
    return fact._replace(degree=degree, positions=positions, zero=zero)


def _positions(node: Node, fact: Fact) -> frozenset[int]:
    out, params = node.outputs[0], node.eqn.params
    if not (fact.rows and jnp.issubdtype(out.aval.dtype, jnp.integer)):
        return frozenset()
    if node.name == "iota":
        counts = params["dimension"] == fact.rows.axis and out.aval.dtype.itemsize > 2
        return _EVERY if counts else frozenset()
    if node.name == "concatenate":
        last = params["dimension"] == len(out.shape) - 1 != fact.rows.axis
        starts = itertools.accumulate((x.shape[-1] for x in node.inputs), initial=0)
        pairs = zip(starts, node.inputs, strict=False)
        return frozenset(i for i, x in pairs if last and x.fact.positions == _EVERY)
    keeps = ("broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "pvary")
    if node.name in keeps and (rows := node.inputs[0].fact.rows):
        same = node.inputs[0].shape[rows.axis] == out.shape[fact.rows.axis]
        wide = out.aval.dtype.itemsize > 2
        if same and wide and node.inputs[0].fact.positions == _EVERY:
            return _EVERY
    return frozenset()


def _degree(node: Node) -> int | None:
    given, added = node.inputs, layouts.addends(node)
    if node.name == "gather" and layouts.own_column(node) is not None:
        given = given[:1]
    degrees = [x.fact.degree for x in given if x not in added]
    if None in degrees:
        return None
    known = [x or 0 for x in degrees]
    if node.name in layouts.PRODUCTS:
        return sum(known)
    if node.name == "div":
        return functools.reduce(int.__sub__, known)
    return None if any(known) else same_degree([x.fact for x in added])


def same_degree(facts: Sequence[Fact]) -> int | None:
    degrees = {x.degree for x in facts if not x.zero} or {0}
    return degrees.pop() if len(degrees) == 1 else None
