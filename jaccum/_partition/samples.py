"""The random draws in code that is not read, and which keys they come from."""

import itertools

import jax.numpy as jnp

from jaccum._jaxpr import flow, jaxprs
from jaccum._jaxpr.flow import NONE, Labels
from jaccum._jaxpr.jaxprs import Equation
from jaccum._partition.graph import Node, Value

_KEEP_KEYS = ("random_clone", "random_fold_in", "random_unwrap", "random_wrap")

LISTED = "a key whose draws need only match in distribution"
_BY_ROW = "something that each row has its own of"


def is_key(x: Value) -> bool:
    dtype = getattr(x.aval, "dtype", None)
    is_raw = dtype == jnp.uint32 and x.shape[-1:] in ((2,), (4,))
    return is_raw or "key<" in str(dtype)


def is_draw(eqn: Equation) -> bool:
    """Whether what it makes of a key may depend on the shape of its last result."""
    name, first = jaxprs.name(eqn), eqn.invars[0].aval if eqn.invars else None
    takes_key = "key<" in str(getattr(first, "dtype", None)) and bool(eqn.outvars)
    if not takes_key or name in _KEEP_KEYS:
        return name in ("rng_bit_generator", "rng_uniform")
    return name == "random_split" or "key<" not in str(eqn.outvars[-1].aval.dtype)


class _Draws(flow.Flow):
    """Finds each draw's size, with the loops that repeat it, and its key's labels."""

    def __init__(self, node: Node) -> None:
        super().__init__()
        self.found: dict[tuple[int, tuple[int, ...]], set[Labels]] = {}
        operands = zip(node.inputs, node.operands or node.inputs, strict=True)
        env = {x: _origin(operand) for x, operand in operands}
        for x in node.members or [node]:
            results = self.step(x.eqn, [env.get(y, NONE) for y in x.inputs])
            env.update(zip(x.outputs, results, strict=True))

    def operation(self, eqn: Equation, operands: list[Labels]) -> list[Labels]:
        if is_draw(eqn):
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
