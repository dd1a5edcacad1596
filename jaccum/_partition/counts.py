"""Reading a divisor as a count: a sum over rows, perhaps scaled, perhaps guarded."""

import math
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaccum._jaxpr import primitives
from jaccum._partition.graph import COPY, Node, Value

_MOVES = ("broadcast_in_dim", "reshape", "squeeze", "stop_gradient", "transpose")
REPLICA_SUMS = ("psum", "psum_invariant")
_TINY = 1e-6
# For a comparison of a count with 0, its result if the count is positive.
_IF_POSITIVE = {
    "eq": False,
    "ge": True,
    "gt": True,
    "le": False,
    "lt": False,
    "ne": True,
}
_MIRRORED = {"ge": "le", "gt": "lt", "le": "ge", "lt": "gt"}


class Count(NamedTuple):
    """A value that is `scale * total`, but for a guard against a total of 0.

    Attributes:
        total: The complete sum over rows.
        mask: What it sums, without the casts and broadcasts on the way.
        repeats: How often it counts each entry of `mask`.
        key: It is equal for two counts of the same mask.
        scale: The literal factors.
        exponent: The power of the batch size in those factors.
        guarded: The guard's result, and the scale at that point.
        guard: The guard's steps and their bounds, but for those that change no
            positive total.
    """

    total: Value
    mask: Value
    repeats: float
    key: Hashable
    scale: float = 1
    exponent: int = 0
    guarded: tuple[Value, float] | None = None
    guard: tuple[tuple[str, float], ...] = ()

    @property
    def is_whole_number(self) -> bool:
        return not self.mask.is_inexact

    def apply_guard(self, total: Array) -> Array:
        """What is divided by, in place of a positive `total`."""
        for name, bound in self.guard:
            bound *= self.repeats
            total = total + bound if name == "add" else jnp.maximum(total, bound)
        return total

    @property
    def is_nearly_unguarded(self) -> bool:
        return all(bound <= _TINY for _, bound in self.guard)


class Counts:
    """Reads the values of one program.

    Args:
        makers: The node that makes each value.
    """

    def __init__(self, makers: Mapping[Value, Node]) -> None:
        self.makers = dict(makers)
        self._keys: dict[Value, Hashable] = {}
        self._numbers: dict[Hashable, int] = {}

    def key(self, x: Value, depth: int = 32) -> Hashable:
        """It is equal for values that the same operations make of the same inputs."""
        if x not in self._keys:
            node, key = self.makers.get(x), x
            if x.number is not None:
                key = x.number, x.aval.dtype
            elif x.constant is not None:
                key = id(x.constant)
            elif node and _is_copy(node):
                return self.key(node.inputs[0], depth)
            elif (
                node and depth and not (node.bodies or node.members or node.has_effects)
            ):
                given = (self.key(y, depth - 1) for y in node.inputs)
                params = node.path and str(node.eqn.params)
                key = node.name, params, node.outputs.index(x), *given
            self._keys[x] = self._numbers.setdefault(key, len(self._numbers))
        return self._keys[x]

    def constant(self, x: Value) -> Value | None:
        """The literal that all of `x` is equal to."""
        while (node := self.makers.get(x)) and _keeps_values(node):
            x = node.inputs[0]
        return x if x.number is not None else None

    def source(self, x: Value) -> Value:
        """What `x` has its values from, by casts, broadcasts and factors of 1."""
        while node := self.makers.get(x):
            if _keeps_values(node):
                x = node.inputs[0]
            elif node.name == "mul" and any(map(self._is_one, node.inputs)):
                x = node.inputs[self._is_one(node.inputs[0])]
            else:
                break
        return x

    def _is_one(self, x: Value) -> bool:
        literal = self.constant(x)
        return literal is not None and (literal.number, literal.exponent) == (1, 0)

    def read(self, x: Value) -> Count | None:
        """`x` as a count, if it is one."""
        node = self.makers.get(x)
        if node is None or x.fact.trained:
            return None
        if node.name == COPY and node.inputs[0].fact.summed:
            return self._of_sum(x) if math.prod(x.shape) == 1 else None
        if _keeps_values(node) or node.name == "pvary":
            return self.read(node.inputs[0])
        if node.name in REPLICA_SUMS:
            count = self.read(node.inputs[node.outputs.index(x)])
            return count._replace(total=x) if count and not count.guarded else None
        if node.name in ("mul", "div"):
            return self._scaled(node)
        if node.name == "select_n" and len(node.inputs) == 3:
            return self._selected(node) or self._raised(node)
        if node.name in ("add", "max"):
            return self._bounded(node)
        return None

    def _of_sum(self, total: Value) -> Count:
        (mask,), repeats = self.makers[total].inputs, 1.0
        while self.makers.get(mask) and self.makers[mask].name == "reduce_sum":
            (summed,) = self.makers[mask].inputs
            mask = self.source(summed)
            repeats *= math.prod(summed.shape) / max(math.prod(mask.shape), 1)
        return Count(total, mask, repeats, self.key(mask))

    def _scaled(self, node: Node) -> Count | None:
        for i in (0, 1) if node.name == "mul" else (0,):
            count, factor = self.read(node.inputs[i]), node.inputs[1 - i]
            literal, sign = self.constant(factor), 1 if node.name == "mul" else -1
            if count and literal and literal.number and literal.exponent is not None:
                return count._replace(
                    scale=count.scale * literal.number**sign,
                    exponent=count.exponent + sign * literal.exponent,
                )
        return None

    def _bounded(self, node: Node) -> Count | None:
        for given, other in (node.inputs, node.inputs[::-1]):
            count, bound = self.read(given), self.constant(other)
            if count and bound and not bound.exponent and (bound.number or 0) >= 0:
                return self._guarded(count, node, bound.number or 0)
        return None

    def _guarded(self, count: Count, node: Node, bound: float) -> Count | None:
        if count.exponent or count.scale < 0:
            return None
        bound /= count.scale * count.repeats
        # A positive whole number is at least 1, beside which float32 loses 1e-7.
        name = "add" if node.name == "add" else "max"
        harmless = {"add": 1e-7, "max": 1}[name] * count.is_whole_number
        steps = ((name, bound),) if bound > harmless else ()
        guarded = node.outputs[0], count.scale
        return count._replace(guarded=guarded, guard=count.guard + steps)

    def _selected(self, node: Node) -> Count | None:
        if (test := self.test(node.inputs[0])) is None:
            return None
        count = self.read(node.inputs[1 + test[1]])
        is_same = count is not None and count.key == test[0].key
        return self._guarded(count, node, 0) if count and is_same else None

    def _raised(self, node: Node) -> Count | None:
        """`where(n < 1, 1, n)`, which is a maximum."""
        compared = self.makers.get(self.source(node.inputs[0]))
        if compared is None or compared.name not in _MIRRORED:
            return None
        low, high = node.inputs[1:][:: 1 if _IF_POSITIVE[compared.name] else -1]
        bounds = [self.constant(x) for x in (low, compared.inputs[1])]
        numbers = {x.number if x and x.exponent == 0 else None for x in bounds}
        if len(numbers) > 1 or self.key(high) != self.key(compared.inputs[0]):
            return None
        count, bound = self.read(high), numbers.pop() or 0
        return self._guarded(count, node, bound) if count and bound > 0 else None

    def _any(self, x: Value) -> Count | None:
        """What stands for the count of the mask that `x` is the `any` of."""
        mask = x
        while (node := self.makers.get(mask)) and node.name == "reduce_or":
            mask = self.source(node.inputs[0])
        is_whole = mask.fact.rows and math.prod(x.shape) == 1
        return Count(x, mask, 1, self.key(mask)) if is_whole else None

    def test(self, x: Value) -> tuple[Count, bool] | None:
        """If `x` only tells whether a count is 0: that, and `x` for a positive one."""
        node = self.makers.get(x)
        if node is None or x.fact.trained:
            return None
        if _keeps_values(node):
            return self.test(node.inputs[0])
        if node.name == "reduce_or" and (count := self._any(x)):
            return count, True
        if node.name == "not" and (found := self.test(node.inputs[0])):
            return found[0], not found[1]
        if node.name == "convert_element_type" and x.aval.dtype == jnp.bool_:
            count = self.read(node.inputs[0])
            return (count, True) if count and not count.guarded else None
        for i in (0, 1) if node.name in _IF_POSITIVE else ():
            count, bound = self.read(node.inputs[i]), self.constant(node.inputs[1 - i])
            name = _MIRRORED.get(node.name, node.name) if i else node.name
            if count and bound and count.scale == 1:
                if count.guarded and bound.number:
                    continue
                least = 1 if count.is_whole_number else _TINY
                fits = 0 <= (bound.number or 0) <= least * (name not in ("eq", "ne"))
                if fits and (bound.number != 1 or name in ("ge", "lt")):
                    return count, _IF_POSITIVE[name]
        return None


def _is_copy(node: Node) -> bool:
    return node.name == COPY and not node.inputs[0].fact.summed


def _keeps_values(node: Node) -> bool:
    """Whether each entry of its result is one of its only operand's."""
    if not node.path:
        return _is_copy(node)
    if node.name == "convert_element_type":
        (x,), (out,) = node.inputs, node.outputs
        return (
            out.is_inexact
            or not (x.is_inexact or out.aval.dtype == jnp.bool_)
            or x.aval.dtype == out.aval.dtype
        )
    return not node.members and (
        node.name in _MOVES or primitives.is_identity(node.eqn)
    )
