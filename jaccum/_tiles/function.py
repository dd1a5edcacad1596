"""A stretch as a function of one position, and the masks that make its results zero."""

import functools
import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray

from jaccum._base import arrays, checks, mapped
from jaccum._base.types import Axes
from jaccum._jaxpr import effects, jaxprs, primitives
from jaccum._jaxpr.jaxprs import Program
from jaccum._partition import zeros
from jaccum._partition.graph import Node, Value
from jaccum._tiles import one_position
from jaccum._tiles.one_position import Places, Step
from jaccum._tiles.stretches import Stretch

_MASKING = ("and", "broadcast_in_dim", "custom_jvp_call", "mul", "select_n")
_Coordinates = Sequence[np.ndarray]
"""For each axis of an operation's positions, where each of the stretch's lies on it."""


class Input(NamedTuple):
    """An array that is made outside, and the entry of it that each position reads.

    Attributes:
        axes: Those of its positions. With none, all positions read all of it.
        entries: For each of the stretch's positions, its own, counted along `axes`.
        gathered: The Explicit axes that shard the positions, and so nothing else.
    """

    value: Value
    axes: tuple[int, ...]
    entries: np.ndarray
    gathered: Axes

    @property
    def type(self) -> ShapedArray:
        """That of one position's part, without the axes of the positions."""
        own = one_position.shortened(self.value.aval, self.axes, self.gathered)
        kept = [a for a in range(own.ndim) if a not in self.axes]
        spec = jax.P(*(arrays.partitions(own.sharding.spec)[a] for a in kept))
        shape = tuple(own.shape[a] for a in kept)
        return own.update(shape=shape, sharding=own.sharding.update(spec=spec))


class Mask(NamedTuple):
    """An input, and whether it masks a position out by being true, and not 0."""

    position: int
    is_negated: bool


class _Operation(NamedTuple):
    """A step, and the keys of its arrays.

    Attributes:
        coordinates: A rearrangement has none.
        is_own: Whether the step has the position, if it lacks some that are run.
    """

    step: Step
    coordinates: list[Hashable] | None
    inputs: list[Hashable]
    outputs: list[Hashable]
    is_own: Hashable | None = None


class Function:
    """The operations of a stretch, and of the wide operands that are cheap to remake.

    Attributes:
        inputs: What they read.
        results: The values that the rest of the program reads.
        is_read: Whether any of those has each position.
    """

    def __init__(
        self, stretch: Stretch, results: Sequence[Value], makers: Mapping[Value, Node]
    ) -> None:
        self.stretch, self.results, self._makers = stretch, results, makers
        self._inputs: dict[Hashable, Input] = {}
        self._operations: list[_Operation] = []
        self._made: set[Hashable] = {*stretch.layouts}
        self._counters = functools.cache(
            lambda n: _constant(np.arange(n, dtype=np.int32))
        )
        (logits,) = stretch.products[0].outputs
        names = arrays.sharded_over(logits.aval)
        self._gathered = sum((names[a] for a in stretch.layouts[logits].axes), ())
        self.is_read = np.any([stretch.has(x) for x in results], axis=0)
        for step, lead in stretch.steps.values():
            if lead is None:
                node = step.node
                self._operations.append(
                    _Operation(step, None, [*node.inputs], [*node.outputs])
                )
                continue
            ids = stretch.layouts[lead].ids
            # A position that it lacks reads the first one's, and its result is dropped.
            where = np.zeros(stretch.count, np.int32)
            where[ids] = np.arange(ids.size).reshape(ids.shape)
            coordinates = np.unravel_index(where, ids.shape) if ids.ndim else ()
            self._add(step, coordinates, [*step.node.outputs])
            has = stretch.has(lead)
            if (self.is_read & ~has).any() and step.node not in stretch.products:
                key = self._read(_constant(has), (0,), [np.arange(stretch.count)])
                self._operations[-1] = self._operations[-1]._replace(is_own=key)
        self.inputs = list(self._inputs.values())

    @property
    def nodes(self) -> list[Node]:
        return [x.step.node for x in self._operations]

    def _add(
        self, step: Step, coordinates: _Coordinates, outputs: list[Hashable]
    ) -> None:
        pairs = zip(step.node.inputs, step.inputs, strict=True)
        inputs = [self._read(x, places, coordinates) for x, places in pairs]
        own = [
            self._read(self._counters(int(x.max()) + 1), (0,), [x]) for x in coordinates
        ]
        self._operations.append(_Operation(step, own, inputs, outputs))
        self._made.update(outputs)

    def _read(self, x: Value, places: Places, coordinates: _Coordinates) -> Hashable:
        if x in self.stretch.layouts or (x.constant is not None and not x.shape):
            return x
        own = {a: c for a, c in zip(places, coordinates, strict=True) if a is not None}
        axes, index = tuple(sorted(own)), np.zeros(self.stretch.count, np.int32)
        for a in axes:
            index = index * x.shape[a] + own[a].astype(np.int32)
        key = x, axes, index.tobytes() if axes else None
        if key not in self._made and key not in self._inputs:
            if step := self._remade(x, places, axes):
                self._add(step, coordinates, [key])
            else:
                self._inputs[key] = Input(x, axes, index, self._gathered)
        return key

    def _remade(self, x: Value, places: Places, axes: Sequence[int]) -> Step | None:
        """What makes `x`, if that belongs in a tile: one-hot labels, or a broadcast."""
        node, count = self._makers.get(x), math.prod(x.shape[a] for a in axes)
        if node is None or len(node.outputs) > 1 or node.name == "dot_general":
            return None
        if not axes:  # A tied layer's gradient then goes straight into the table's.
            is_free = primitives.permutation(node.eqn) is not None
            return Step(node, [places], [places]) if is_free else None
        is_product = any(
            x is y.inputs[i] for y in self.stretch.products for i in (0, 1)
        )
        if is_product or not self.stretch.is_wide(x, count):
            return None
        sizes = [None if a is None else x.shape[a] for a in places]
        return one_position.prove(node, sizes, {x: places})

    def trace(self) -> Program:
        """From each input's `type` to one position's part of each result."""

        def run(*args: Array) -> list[Array]:
            env: dict[Hashable, Array] = {
                key: lax.expand_dims(array, x.axes)
                for (key, x), array in zip(self._inputs.items(), args, strict=True)
            }
            for step, coordinates, inputs, outputs, is_own in self._operations:
                given = [jaxprs.read(env, x) for x in inputs]
                if is_own is not None:
                    given = [_varied_if(env[is_own][0], x) for x in given]
                if coordinates is None:
                    found = one_position.run_rearranged(step, *given)
                else:
                    own = [env[x][0] for x in coordinates]
                    found = one_position.run(step, own, given)
                env.update(zip(outputs, found, strict=True))
            layouts = self.stretch.layouts
            return [
                lax.squeeze(jnp.asarray(env[x]), layouts[x].axes) for x in self.results
            ]

        types = jax.make_jaxpr(lambda xs: mapped.vary(xs, self.varying))(
            [x.type for x in self.inputs]
        ).out_avals
        return effects.silence(jaxprs.trace(run, *types)[0])

    @property
    def varying(self) -> frozenset[Hashable]:
        """The checked axes of a `shard_map` over which any of its arrays varies."""
        return mapped.varying([x.aval for x in self.stretch.layouts])

    def masks(self) -> list[list[Sequence[Mask]]]:
        """For each result, groups of masks. It is 0 where all of one group mask out."""
        factors = {
            key
            for x in self._operations
            if x.step.node.name in _MASKING
            for key in x.inputs
        }
        single = [
            Mask(i, is_negated)
            for i, (key, x) in enumerate(self._inputs.items())
            if key in factors
            and x.axes
            and not (x.value.fact.active or x.type.size > 1)
            for is_negated in (False, True)[: 1 + (x.value.aval.dtype == bool)]
        ]
        groups = [[x] for x in single] + [[x for x in single if not x.is_negated]]
        values = [Value(x.value.aval) for x in self.inputs]
        names = dict(zip(self._inputs, values, strict=True))
        always = {
            names[k]
            for k, x in self._inputs.items()
            if zeros.is_constant(x.value, self._makers)
        }

        def name(key: Hashable, like: Value) -> Value:
            return (
                key
                if isinstance(key, Value)
                else names.setdefault(key, Value(like.aval))
            )

        nodes = []
        for (node, *_), _, inputs, outputs, _ in self._operations:
            read = list(map(name, inputs, node.inputs))
            made = list(map(name, outputs, node.outputs))
            nodes.append(
                Node(node.name, node.path, read, made, node.bodies, operands=read)
            )
        found: list[list[Sequence[Mask]]] = [[] for _ in self.results]
        for group in filter(None, groups):
            plain, negated = (
                {values[x.position] for x in group if x.is_negated == on}
                for on in (False, True)
            )
            zero = zeros.Zeros(always | plain, negated).run(nodes)
            for own in itertools.compress(found, (x in zero for x in self.results)):
                own.append(group)
        return found


def _constant(array: np.ndarray) -> Value:
    return Value(jax.typeof(array), cast(Array, array))


def _varied_if(is_own: Array, x: Array) -> Array:
    """Where a step lacks the position, its derivative may be infinite, even times 0."""
    if not (isinstance(x, Array) and checks.is_inexact_array(x)):
        return x
    return jnp.where(is_own, x, lax.stop_gradient(x))
