"""The head as a function of one microbatch, in the form that the loops take."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray

from jaccum._base import arrays
from jaccum._call.call import Call, Inputs
from jaccum._loop import keys
from jaccum._lower import traces
from jaccum._lower.cut import Cut, Side
from jaccum._lower.trimming import Trimming
from jaccum._partition import graph, proof, regions, replay
from jaccum._partition.graph import Node, Value
from jaccum._partition.replay import Replay, Values


class Extras(NamedTuple):
    """What the loops split beside the call's own arrays, or share.

    Attributes:
        ids: Each row's position in the batch.
        given: What the head reads of the early results.
        seeds: The cotangents of the head's results.
    """

    ids: Array
    given: list[Array]
    seeds: list[Array]


@dataclasses.dataclass(frozen=True)
class Head:
    """The part of the head that makes some `results`.

    A result leaves a microbatch by rows, or else as a term of a sum over microbatches.

    Attributes:
        silent: Whether it leaves out what only prints.
        mesh: The one that the whole batch was traced under.
    """

    call: Call
    cut: Cut
    trimming: Trimming | None
    results: Sequence[Value]
    silent: bool
    mesh: jax.sharding.AbstractMesh = dataclasses.field(
        default_factory=jax.sharding.get_abstract_mesh
    )

    def _needed(
        self, cut: Cut, results: Sequence[Value]
    ) -> tuple[list[Node], list[Value]]:
        def keep(node: Node) -> bool:
            return not self.silent and proof.has_effects(node)

        nodes, reads = graph.needed(cut.nodes(Side.HEAD), results, keep=keep)
        return nodes, [x for x in reads if x in cut.makers]

    @property
    def nodes(self) -> list[Node]:
        return self._needed(self.cut, self.results)[0]

    @property
    def reads(self) -> list[Value]:
        """The early results that it needs."""
        return self._needed(self.cut, self.results)[1]

    def extras(self, env: Values, seeds: Values) -> tuple[Extras, object]:
        """They, and their entry in `batch_axes`."""
        total, groups = self.call.num_rows, ({x: env[x] for x in self.reads}, seeds)
        given, by_row = (
            [
                replay.by_row(y, x.fact.rows, total) if x.fact.rows else y
                for x, y in group.items()
            ]
            for group in groups
        )
        axes = ([0 if x.fact.rows else None for x in group] for group in groups)
        ids = jnp.arange(total, dtype=jnp.int32)
        return Extras(ids, given, by_row), Extras._make([0, *axes])

    def run(self, inputs: Inputs, extras: Extras) -> list[Array]:
        """What one microbatch has of each result, at full length."""
        given = dict(zip(self.reads, extras.given, strict=True))
        shorter = self.trimming and self.trimming.of(inputs)
        if not (self.trimming and shorter):
            return self._run(self.cut, self.results, inputs, extras.ids, given)
        fit, count = self.trimming.fit, len(extras.ids)
        shared = [x for x in self.results if self.cut.is_of_shared(x)]
        others = [x for x in self.results if x not in shared]
        quiet = dataclasses.replace(self, silent=True)
        found = quiet._run(self.cut, shared, inputs, extras.ids, given)
        own = {shorter.values[x]: y for x, y in given.items()}
        own = {x: fit(y, self._exported(x, count, y)) for x, y in own.items()}
        results = [shorter.values[x] for x in others]
        cut_short = self._run(shorter.cut, results, inputs, extras.ids, own)
        pairs = zip(others, cut_short, strict=True)
        extended = self.trimming.extended
        found += [fit(y, self._exported(x, count, y), x in extended) for x, y in pairs]
        by_value = dict(zip([*shared, *others], found, strict=True))
        return [by_value[x] for x in self.results]

    def _exported(self, x: Value, count: int, like: Array) -> tuple[int, ...]:
        """The shape of `count` rows of `x`, as `replay.by_row` lays them out."""
        shape = list(x.shape)
        if x.fact.rows:
            each = shape.pop(x.fact.rows.axis) // self.call.num_rows
            shape = [count, *[each] * (each > 1), *shape]
        return (*shape, *like.shape[len(shape) :])  # A key's data has one more axis.

    def _run(
        self,
        cut: Cut,
        results: Sequence[Value],
        inputs: Inputs,
        ids: Array,
        given: Values,
    ) -> list[Array]:
        nodes, reads = self._needed(cut, results)
        left = self.trimming is not None and self.trimming.trim.side == "left"
        own = self._own_regions(cut, nodes, inputs)
        whole, ours = (
            {
                a
                for x, axis in zip(rows, self.call.row_axes, strict=True)
                for a in arrays.sharded_over(x)[axis]
            }
            for rows in (self.call.inputs.rows, inputs.rows)
        )
        gathered = tuple(whole - ours - {*self.call.replicas.mapped})
        part = Replay(
            cut.proof, ids, self.mesh, gathered, keys.fold_in, own, left, self.silent
        )
        env = dict(zip(cut.inputs, jax.tree.leaves(inputs), strict=True))
        for x in reads:
            env[x] = given[x]
            if rows := x.fact.rows:
                env[x] = part.place(replay.from_rows(env[x], rows, len(x.shape)), x)
        part.run(nodes, env, plain_sums=True)
        return [_export(cut, part, x, replay.read(env, x)) for x in results]

    def _own_regions(
        self, cut: Cut, nodes: list[Node], inputs: Inputs
    ) -> dict[Node, Node]:
        """Each region's counterpart in a trace of this very microbatch."""
        if not any(x.members for x in graph.walk(nodes)):
            return {}
        own = traces.trace_microbatch(self.call, jax.tree.map(jax.typeof, inputs))
        ours, theirs = regions.find(cut.trace.graph), regions.find(own)
        return dict(zip(ours, theirs, strict=True)) if len(ours) == len(theirs) else {}


def _export(cut: Cut, part: Replay, x: Value, array: Array) -> Array:
    array = as_numbers(array)
    if x.fact.rows:
        return replay.by_row(array, x.fact.rows, len(part.ids))
    is_mean = x.fact.averaged and not cut.is_plain_sum(x)
    if is_mean or jnp.issubdtype(array.dtype, jnp.inexact):
        array = array.astype(arrays.at_least_float32(array.dtype))
    elif array.dtype == jnp.bool_:
        array = array.astype(jnp.int32)
    if x.fact.averaged:
        return array * part.share if is_mean else array
    # All microbatches have the same. A sum of their shares would be rounded.
    return jnp.where(jnp.any(part.ids == 0), array, jnp.zeros_like(array))


def as_numbers(x: Array) -> Array:
    return jax.random.key_data(x) if keys.is_typed(x) else jnp.asarray(x)


def axes_of(call: Call) -> tuple[object, ...]:
    """The entry in `batch_axes` for the call's own arrays."""
    return Inputs._make([None, call.row_axes, None, None, None])


def rule(x: Value) -> str:
    return "concat" if x.fact.rows else "sum"


def restore(x: Value, array: Array) -> Array:
    """The whole batch's `x`, from what the loop has made of its exports."""
    is_key = jnp.issubdtype(x.aval.dtype, jax.dtypes.prng_key)
    if x.fact.rows:
        array = replay.from_rows(array, x.fact.rows, len(x.shape) + is_key)
    if is_key:
        return _wrapper(x.aval)(array)
    if jnp.issubdtype(array.dtype, jnp.inexact) and not proof.is_inexact(x):
        array = jnp.round(array)
    return arrays.shard_like(array.astype(x.aval.dtype), x.aval)


def _wrapper(like: ShapedArray) -> Callable[[Array], Array]:
    """Undoes `key_data`. Only a key tells its generator, and its type does not."""
    found = []
    jax.eval_shape(lambda key: found.append(jax.random.key_impl(key)), like)
    return lambda data: jax.random.wrap_key_data(data, impl=found[0])
