"""A program, with each of its stretches as a loop over tiles."""

import functools
import math
import operator
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh

from jaccum._base import arrays, mapped
from jaccum._base.types import Axes
from jaccum._call.settings import TileSize
from jaccum._jaxpr import jaxprs, ordering
from jaccum._jaxpr.jaxprs import Equation, Program
from jaccum._partition import graph, replay
from jaccum._partition.graph import Fact, Node, Value
from jaccum._partition.layouts import LAYERS
from jaccum._tiles import loops, one_position, stretches
from jaccum._tiles.function import Function, Input, Mask
from jaccum._tiles.loops import Tiles

_WIDEST = 8  # The most bytes that a cast may give each entry of a product.


def _chosen_size(count: int) -> int:
    """A quarter of the positions, in whole blocks of a matrix unit.

    Each tile reads the layer and its gradient's sum again. With 1,024 positions an H100
    still moves fewer bytes than it does for whole logits under optax.
    """
    return min(1024, 128 * math.ceil(count / 512))


class Tiled(NamedTuple):
    """A stretch, in the place of its nodes."""

    function: Function
    size: int
    name: str

    @property
    def invars(self) -> list[Value]:
        return [x.value for x in self.function.inputs]

    @property
    def outvars(self) -> Sequence[Value]:
        return self.function.results

    @property
    def has_effects(self) -> bool:
        return False

    @property
    def product(self) -> Node:
        return self.function.stretch.products[0]


class Rewritten(NamedTuple):
    """A program whose `nodes` have stretches among them."""

    inputs: list[Value]
    nodes: Sequence[Node | Tiled]
    outputs: list[Value]

    @property
    def stretches(self) -> list[Tiled]:
        return [x for x in self.nodes if isinstance(x, Tiled)]


def may_apply(program: Program, size: TileSize, least: int) -> bool:
    """A quick look, which spares most programs `find`."""
    products = (x for x in jaxprs.walk(program) if stretches.widening(x))
    return size is not None and any(
        x.outvars[0].aval.size >= least // _WIDEST for x in products
    )


def find(
    program: Program, active: Collection[int], size: TileSize, least: int
) -> Rewritten | None:
    """`None` if nothing is to be tiled. The `active` inputs will be differentiated."""

    def read(opens: Collection[int] | None) -> tuple[Rewritten, list[Node]]:
        def is_open(eqn: Equation) -> bool:
            is_call = jaxprs.is_call(eqn) or jaxprs.remat_options(eqn) is not None
            return is_call and (opens is None or id(eqn) in opens)

        whole = graph.build(program, regions=False, opens=is_open)
        found = _with_stretches(whole, active, size, least)
        return found, whole.nodes

    found, nodes = read(None)
    if not found.stretches:
        return None
    calls = _calls_to_open(found, nodes)
    opens_a_layer = any(
        id(eqn) not in calls and (node.name in LAYERS or not jaxprs.is_call(eqn))
        for node in nodes
        for eqn in node.path[:-1]
    )
    return read(calls)[0] if opens_a_layer else found


def _calls_to_open(found: Rewritten, nodes: Sequence[Node]) -> set[int]:
    """Those that hold a part of a stretch, and any plain call of a narrow result.

    The layers keep their calls, which they may share, and their checkpoints.
    """
    makers = graph.makers(nodes)
    own = [x for tiled in found.stretches for x in tiled.function.nodes]
    own += [x for node in own for x in one_position.indexing(node, makers)]
    calls = {id(eqn) for node in own for eqn in node.path[:-1]}
    later = {x for tiled in found.stretches for x in tiled.outvars}
    for node in nodes:
        if not later.isdisjoint(node.inputs):
            later.update(node.outputs)
            calls.update(map(id, filter(jaxprs.is_call, node.path[:-1])))
    return calls


def _with_stretches(
    whole: graph.Graph, active: Collection[int], size: TileSize, least: int
) -> Rewritten:
    for i in active:
        whole.inputs[i].fact = Fact(active=True)
    plain, found = stretches.find(whole, least // _WIDEST)
    for node in plain:
        on = node.name != "stop_gradient" and any(x.fact.active for x in node.inputs)
        for x in node.outputs:
            x.fact = Fact(active=on and x.is_inexact)
    nodes: Sequence[Node | Tiled] = plain
    makers = graph.makers(plain)
    for stretch in found:
        own = size if isinstance(size, int) else _chosen_size(stretch.count)
        if own >= stretch.count or stretch.nbytes <= least:
            continue
        results = stretches.results(stretch, plain, whole.outputs)
        tiled = Tiled(Function(stretch, results, makers), own, loops.new_name())
        if others := ordering.around(nodes, [*stretch.steps], lambda x: x.has_effects):
            nodes = [*others[0], tiled, *others[1]]
    return Rewritten(whole.inputs, nodes, whole.outputs)


def run(
    found: Rewritten, args: Sequence[Array], mesh: AbstractMesh, local: Axes
) -> tuple[list[Array], list[Tiles]]:
    """The results, and the loops. The `local` axes of `mesh` shard nothing here."""
    made: list[Tiles] = []

    def step(node: Node | Tiled, given: list[Array]) -> list[Array]:
        if isinstance(node, Tiled):
            results, tiles = _run_tiled(node, given, *_groups(node, mesh, local))
            made.append(tiles)
            return results
        with jaxprs.at_line_of(node.eqn):
            return replay.as_traced(node, given)

    env = dict(zip(found.inputs, args, strict=True))
    jaxprs.evaluate(found.nodes, env, step)
    return [jaxprs.read(env, x) for x in found.outputs], made


def _groups(tiled: Tiled, mesh: AbstractMesh, local: Axes) -> tuple[int, Axes]:
    """In how many groups devices may hold the positions, and on which Explicit axes."""
    stretch, (logits,) = tiled.function.stretch, tiled.product.outputs
    first = stretch.layouts[logits].axes[0]
    names = tuple(a for a in arrays.sharded_over(logits.aval)[first] if a not in local)
    sizes = (mesh.shape[a] for a in (*names, *mesh.auto_axes) if a not in local)
    groups = math.gcd(math.prod(sizes), logits.shape[first], stretch.count)
    fits = groups % math.prod(mesh.shape[a] for a in names) == 0
    return groups, names if fits else ()


def _run_tiled(
    tiled: Tiled, args: list[Array], groups: int, names: Axes
) -> tuple[list[Array], Tiles]:
    function, count = tiled.function, tiled.function.stretch.count
    program, layouts = function.trace(), function.stretch.layouts
    used = {x for eqn in program.equations for x in jaxprs.variables(eqn.invars)}
    kept = [i for i, x in enumerate(program.inputs) if x in used]

    @functools.cache
    def given(i: int) -> Array:
        x, array = function.inputs[i], jnp.asarray(args[i])
        array = (
            _by_position(x, array, groups, names)
            if x.axes
            else arrays.shard_like(array, x.type)
        )
        return mapped.vary(array, function.varying)

    def counts(mask: Mask) -> Array:
        array = given(mask.position)
        return loops.is_nonzero(~array if mask.is_negated else array)

    def needed(x: Value, masks: list[Sequence[Mask]]) -> Array:
        has = function.stretch.has(x)
        found = _in_groups(
            jnp.full(count, True) if has.all() else jnp.asarray(has), groups, names
        )
        for group in masks:
            found &= functools.reduce(operator.or_, map(counts, group))
        return mapped.vary(found, function.varying)

    tiles = Tiles(
        program._replace(inputs=[program.inputs[i] for i in kept]),
        [bool(function.inputs[i].axes) for i in kept],
        function.is_read.reshape(groups, -1),
        max(1, tiled.size // groups),
        tiled.name,
    )
    is_active = any(x.fact.active for x in function.results)
    results = (tiles.differentiable if is_active else tiles.forward)(
        list(map(given, kept)), list(map(needed, function.results, function.masks()))
    )
    return [
        _restore(x, *layouts[x], y)
        for x, y in zip(function.results, results, strict=True)
    ], tiles


def _at(x: Array, index: np.ndarray) -> Array:
    if np.array_equal(index, np.arange(len(x))):
        return x
    x = arrays.replicate(x, 0)
    return x.at[index].get(
        mode="promise_in_bounds", out_sharding=arrays.explicit_sharding(x)
    )


def _sharded(x: Array, names: Axes) -> Array:
    """Shards the first axis over the Explicit axes `names`."""
    if (sharding := arrays.explicit_sharding(x)) is None:
        return x
    spec = jax.P(names or None, *arrays.partitions(sharding.spec)[1:])
    return jax.sharding.reshard(x, sharding.update(spec=spec))


def _in_groups(x: Array, groups: int, names: Axes) -> Array:
    return arrays.regroup(_sharded(x, names), 0, 1, (groups, len(x) // groups))


def _by_position(x: Input, array: Array, groups: int, names: Axes) -> Array:
    rank = len(x.axes)
    array = jnp.moveaxis(array, x.axes, range(rank))
    for axis in range(1, rank):
        array = arrays.replicate(array, axis)
    array = arrays.regroup(array, 0, rank, (math.prod(array.shape[:rank]),))
    return _in_groups(_at(array, x.entries), groups, names)


def _restore(x: Value, axes: tuple[int, ...], ids: np.ndarray, array: Array) -> Array:
    array = _at(arrays.regroup(array, 0, 2, (math.prod(array.shape[:2]),)), ids.ravel())
    array = arrays.regroup(array, 0, 1, ids.shape) if axes else lax.squeeze(array, (0,))
    return arrays.shard_like(jnp.moveaxis(array, range(len(axes)), axes), x.aval)
