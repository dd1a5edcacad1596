"""The random draws in code that is not read, and which keys they come from."""

import itertools

import jax.numpy as jnp

from jaccum._jaxpr import flow, jaxprs
from jaccum._jaxpr.flow import NONE, Labels
from jaccum._jaxpr.jaxprs import Equation
from jaccum._partition.graph import Node, Value

NAMES = ("random_bits", "random_split", "random_gamma", "rng_bit_generator")
"""What these make of one key depends on the shape of their last result."""

LISTED = "a key whose draws need only match in distribution"
_BY_ROW = "something that each row has its own of"


def is_key(x: Value) -> bool:
    dtype = getattr(x.aval, "dtype", None)
    is_raw = dtype == jnp.uint32 and x.shape[-1:] in ((2,), (4,))
    return is_raw or "key<" in str(dtype)


class _Draws(flow.Flow):
    """Finds each draw's size, with the loops that repeat it, and its key's labels."""

    def __init__(self, node: Node) -> None:
        super().__init__()
        self.found: dict[tuple[int, tuple[int, ...]], set[Labels]] = {}
        env = {x: _origin(x) for x in node.inputs}
        for x in node.members or [node]:
            results = self.step(x.eqn, [env.get(y, NONE) for y in x.inputs])
            env.update(zip(x.outputs, results, strict=True))

    def operation(self, eqn: Equation, operands: list[Labels]) -> list[Labels]:
        if jaxprs.name(eqn) in NAMES:
            scans = filter(None, map(jaxprs.as_scan, self.enclosing))
            size = *(x.options["length"] for x in scans), *eqn.outvars[-1].aval.shape
            self.found.setdefault((id(eqn), size), set()).add(operands[0])
        return super().operation(eqn, operands)


def _origin(x: Value) -> Labels:
    if x.fact.keyed and is_key(x):
        return frozenset({LISTED})
    return frozenset({_BY_ROW}) if x.fact.rows else NONE


def differing(node: Node, other: Node) -> list[Labels]:
    """For each draw that has another size in `other`, where its key comes from.

    That is empty for a key that all microbatches share.
    """
    ours, theirs = _Draws(node).found, _Draws(other).found
    pairs = itertools.zip_longest(ours, theirs, fillvalue=(0, ()))
    return [x for own, twin in pairs if own[1] != twin[1] for x in ours.get(own, ())]
