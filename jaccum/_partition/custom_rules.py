"""Running a function with a custom derivative, and that derivative, on a microbatch."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, cast

import jax
from jax import Array
from jax.core import ShapedArray
from jax.custom_derivatives import SymbolicZero

from jaccum._base import arrays
from jaccum._jaxpr import jaxprs
from jaccum._partition import derivatives, proof
from jaccum._partition.graph import Fact, Graph, Node

_Vary = Callable[[list[Array]], list[Array]]


class _Microbatch(Protocol):
    @property
    def is_differentiated(self) -> bool: ...

    def call(
        self, body: Graph, args: Sequence[Array], wanted: Sequence[Fact] = ()
    ) -> list[Array]: ...


def run(
    with_ids: Callable[[Array], _Microbatch],
    ids: Array,
    node: Node,
    args: list[Array],
    vary: _Vary,
) -> list[Array]:
    """`with_ids` makes the microbatch that has the rows `ids`."""
    rule = _Rule(with_ids, node, vary)
    if node.name == "custom_jvp_call":
        fun = jax.custom_jvp(rule.value)
        fun.defjvp(rule.push, symbolic_zeros=True)
    else:
        fun = jax.custom_vjp(rule.value)
        fun.defvjp(rule.forward, rule.backward)
    return fun(ids, args)


class _Rule(NamedTuple):
    with_ids: Callable[[Array], _Microbatch]
    node: Node
    vary: _Vary

    @property
    def _results(self) -> list[Fact]:
        return [x.fact for x in self.node.outputs]

    def _call(
        self, ids: Array, body: Graph, args: list[Array], wanted: Sequence[Fact]
    ) -> list[Array]:
        return self.vary(self.with_ids(ids).call(body, args, wanted))

    def value(self, ids: Array, args: list[Array]) -> list[Array]:
        """Under differentiation JAX takes the rule's value, which may be another."""
        node, (body,) = self.node, self.node.bodies
        is_active = any(x.fact.active for x in node.inputs)
        if is_active and self.with_ids(ids).is_differentiated:
            body = derivatives.of(node, derivatives.differentiated(node))[0]
            body = body._replace(outputs=body.outputs[: len(node.outputs)])
        return self._call(ids, body, args, self._results)

    def _proved(self, varied: Sequence[bool]) -> tuple[bool, ...]:
        """The inputs to differentiate by: those that were proved, if they will do."""
        active = derivatives.differentiated(self.node)
        is_proved = any(x.fact.active for x in self.node.inputs)
        if is_proved and all(map(bool.__ge__, active, varied)):
            return active
        derivatives.of(self.node, tuple(varied))  # A rule's own error is the clearest.
        if mixed_at := proof.Proof().rule(self.node, tuple(varied), self._results):
            raise ValueError(
                f"Rows meet in a derivative at {jaxprs.location(*mixed_at)}, which "
                "`value_and_grad` had no reason to read. To differentiate this far, "
                "use `jaccum.microbatch`."
            )
        return tuple(varied)

    def push(
        self, given: tuple[Array, list[Array]], tangents: tuple[Array, list[Array]]
    ) -> tuple[list[Array], list[Array]]:
        (ids, args), outputs = given, self.node.outputs
        active = self._proved([not isinstance(x, SymbolicZero) for x in tangents[1]])
        (both,) = derivatives.of(self.node, active)
        moved = map(_instantiate, itertools.compress(tangents[1], active))
        wanted = [*self._results, *(x.fact for x in outputs if x.is_inexact)]
        results = self._call(ids, both, [*args, *moved], wanted)
        pushed = iter(results[len(outputs) :])
        return results[: len(outputs)], [
            next(pushed) if x.is_inexact else _no_tangent(y)
            for x, y in zip(outputs, results, strict=False)
        ]

    def forward(self, ids: Array, args: list[Array]) -> tuple[list[Array], list[Array]]:
        active = self._proved(derivatives.differentiated(self.node))
        first, _ = derivatives.of(self.node, active)
        results = self._call(ids, first, args, self._results)
        count = len(self.node.outputs)
        return results[:count], [ids, *results[count:]]

    def backward(
        self, saved: list[Array], cotangents: list[Array]
    ) -> tuple[None, list[Array | None]]:
        (ids, *kept), node = saved, self.node
        active = derivatives.differentiated(node)
        given = itertools.compress(cotangents, (x.is_inexact for x in node.outputs))
        wanted = list(map(proof.cotangent, proof.tangents(node, active)))
        second = derivatives.of(node, active)[1]
        grads = iter(self._call(ids, second, [*kept, *given], wanted))
        return None, [next(grads) if on else None for on in active]


def _instantiate(x: Array | SymbolicZero) -> Array:
    is_zero = isinstance(x, SymbolicZero)
    return arrays.full_like(cast(ShapedArray, x.aval), 0) if is_zero else x


def _no_tangent(x: Array) -> Array:
    return cast(Array, SymbolicZero(jax.typeof(x).to_tangent_aval()))
