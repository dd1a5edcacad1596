"""Which integers count along the rows, to prove `x[arange(rows), y]` row by row."""

import itertools
import math
from collections.abc import Iterable

import jax.numpy as jnp

from jaccum._partition.graph import Fact, Node, Rows, Value

EVERY = frozenset({-1})
_KEEP = ("broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "pvary")


def annotate(node: Node, fact: Fact) -> Fact:
    """Adds what a primitive's result has for positions and zeros."""
    given, name = [x.fact for x in node.operands], node.name
    zero = name in ("broadcast_in_dim", "convert_element_type") and given[0].zero
    zero |= name == "lt" and given[0].positions == EVERY and given[1].zero
    if name == "select_n" and given[0].zero:  # How NumPy's negative indices wrap.
        return fact._replace(positions=given[1].positions)
    found = _positions(node, fact.rows) if fact.rows else frozenset()
    return fact._replace(positions=found, zero=zero) if zero or found else fact


def _positions(node: Node, rows: Rows) -> frozenset[int]:
    out, params = node.outputs[0], node.eqn.params
    if not jnp.issubdtype(out.aval.dtype, jnp.integer) or out.aval.dtype.itemsize < 4:
        return frozenset()
    if node.name == "iota" and params["dimension"] == rows.axis:
        return EVERY
    if node.name == "concatenate":
        last = params["dimension"] == len(out.shape) - 1 != rows.axis
        starts = itertools.accumulate((x.shape[-1] for x in node.operands), initial=0)
        pairs = zip(starts, node.operands, strict=False)
        return frozenset(i + k for i, x in pairs if last for k in _columns(x))
    if node.name == "slice" and not params["strides"]:
        (x,), start = node.operands, params["start_indices"][-1]
        is_whole = x.shape[:-1] == out.shape[:-1] and rows.axis < len(x.shape) - 1
        own = {k - start for k in _columns(x) if is_whole}
        return frozenset(own.intersection(range(out.shape[-1])))
    if node.name in _KEEP and node.operands[0].fact.positions == EVERY:
        return EVERY if _keeps_axis(node, node.operands[0], rows) else frozenset()
    return frozenset()


def _columns(x: Value) -> Iterable[int]:
    return range(x.shape[-1]) if x.fact.positions == EVERY else x.fact.positions


def _keeps_axis(node: Node, x: Value, rows: Rows) -> bool:
    """Whether the axis of the rows comes out whole, with its entries in order."""
    old, new, own = x.shape, node.outputs[0].shape, x.fact.rows
    if own is None or old[own.axis] != new[rows.axis]:
        return False
    if node.name != "reshape":
        return True
    is_in_place = math.prod(old[: own.axis]) == math.prod(new[: rows.axis])
    return is_in_place and node.eqn.params["dimensions"] is None
