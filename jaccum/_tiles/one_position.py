"""Proving that one operation treats each position by itself, and running it on one.

Positions may span several axes, such as the rows and the length. `_partition` proves
each of them in turn, and shortens it to 1.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.sharding import NamedSharding

from jaccum._base import arrays, keys, mapped
from jaccum._base.types import Axes
from jaccum._jaxpr import jaxprs, localize
from jaccum._jaxpr.jaxprs import Program
from jaccum._partition import graph, hints, layouts, proof, replay
from jaccum._partition.graph import Fact, Graph, Node, Rows, Value
from jaccum._partition.replay import Replay

Places: TypeAlias = tuple[int | None, ...]
"""For each of an operation's axes of positions, that of one array, if it has it."""

_INDEXING = (
    *("add", "broadcast_in_dim", "concatenate", "convert_element_type", "iota"),
    *("lt", "pvary", "reshape", "select_n", "slice", "squeeze"),
)


class Step(NamedTuple):
    """An operation that has been proved, and where its arrays have the positions."""

    node: Node
    inputs: Sequence[Places]
    outputs: Sequence[Places]


def _alone(
    nodes: Sequence[Node], outputs: Sequence[Value]
) -> tuple[list[Value], Program]:
    """Some nodes as a program, and the values that it takes."""
    reads = graph.needed(nodes, outputs)[1]
    inputs = [x for x in reads if x.constant is None or x.shape]

    def run(*args: Array) -> list[Array]:
        env = dict(zip(inputs, args, strict=True))
        jaxprs.evaluate(
            nodes,
            env,
            lambda node, given: replay.as_traced(
                node, [env.get(x, y) for x, y in zip(node.inputs, given, strict=True)]
            ),
        )
        return [env[x] for x in outputs]

    return inputs, jaxprs.trace(run, *(x.aval for x in inputs))[0]


def _prove(program: Program, size: int, given: Places, wanted: Places) -> Graph | None:
    """Follows one axis of `size` positions, from some inputs or back from outputs."""
    whole = graph.build(program, regions=False)
    for x, axis in zip(whole.outputs, wanted, strict=False):
        x.hint = None if axis is None else Rows(size, axis)
    for x, axis in zip(whole.inputs, given, strict=False):
        x.hint = None if axis is None else Rows(size, axis)
    reader = proof.Proof(is_hinting=True, has_hinted=True)
    while reader.has_hinted:
        reader.has_hinted = False
        hints.spread(whole.nodes)
        facts = [
            Fact(x.hint and x.hint.definite(x.shape), active=x.is_inexact)
            for x in whole.inputs
        ]
        reader.graph(whole, facts)
    values = (*whole.inputs, *whole.outputs)
    is_proved = (
        all(map(proof.can_run_per_microbatch, whole.nodes))
        and all(x.fact.rows for x in whole.outputs)
        and all(x.shape[x.fact.rows.axis] == size for x in values if x.fact.rows)
    )
    return whole if is_proved else None


def _axes(values: Sequence[Value]) -> Places:
    return tuple(x.fact.rows and x.fact.rows.axis for x in values)


def indexing(node: Node, makers: Mapping[Value, Node]) -> list[Node]:
    """What makes a gather's indices, which may count positions: `x[arange(n), y]`."""
    found: dict[Node, None] = {}

    def visit(x: Value) -> None:
        maker = makers.get(x)
        if maker and maker.name in _INDEXING and maker not in found:
            for y in maker.inputs:
                visit(y)
            found[maker] = None

    if node.name == "gather":
        visit(node.inputs[1])
    return list(found)


def prove(
    node: Node,
    sizes: Sequence[int | None],
    known: Mapping[Value, Places],
    before: Sequence[Node] = (),
) -> Step | None:
    """Finds the places of all of a node's arrays, from those that are `known`.

    `sizes` has `None` for an axis that it lacks. The nodes `before` it are read too.
    """
    if node.has_effects or node.name.startswith("random_"):
        return None
    made = [x for x in node.inputs if any(x in y.outputs for y in before)]
    outputs = [*node.outputs, *made]
    inputs, program = _alone([*before, node], outputs)
    found: dict[Value, list[int | None]] = {x: [] for x in (*inputs, *outputs)}
    for i, size in enumerate(sizes):
        axes: Places = (None,) * len(found)
        if size is not None:
            given, wanted = (
                tuple(known[x][i] if x in known else None for x in values)
                for values in (inputs, node.outputs)
            )
            if (whole := _prove(program, size, given, wanted)) is None:
                return None
            axes = _axes([*whole.inputs, *whole.outputs])
        for places, axis in zip(found.values(), axes, strict=True):
            places.append(axis)
    if any(tuple(found[x]) != places for x, places in known.items()):
        return None
    nowhere = [None] * len(sizes)
    ours = (
        [tuple(found.get(x, nowhere)) for x in xs] for xs in (node.inputs, node.outputs)
    )
    return Step(node, *ours)


def rearranged(
    node: Node, axes: Sequence[int], ids: np.ndarray
) -> list[tuple[tuple[int, ...], np.ndarray]] | None:
    """For a slice or a reshape along the positions, each result's `axes` and `ids`."""
    old, params = node.inputs[0].shape, node.eqn.params
    if node.name == "slice":
        steps = params["strides"] or [1] * len(old)
        bounds = params["start_indices"], params["limit_indices"], steps
        return [(tuple(axes), ids[(*(slice(*(x[a] for x in bounds)) for a in axes),)])]
    if node.name == "split" and params["axis"] in axes:
        parts = np.split(
            ids, np.cumsum(params["sizes"])[:-1], axes.index(params["axis"])
        )
        return [(tuple(axes), x) for x in parts]
    if node.name == "reshape" and params["dimensions"] is None:
        new, end = node.outputs[0].shape, max(axes, default=-1) + 1
        ranks = (n for n in range(len(new) + 1) if math.prod(new[:n]) == ids.size)
        if math.prod(old[:end]) == ids.size and (rank := next(ranks, None)) is not None:
            return [(tuple(range(rank)), ids.reshape(new[:rank]))]
    return None


def shortened(aval: ShapedArray, places: Places, gathered: Axes = ()) -> ShapedArray:
    """The type of one position of an array, or of a weight that is `gathered`."""
    shape = tuple(1 if a in places else n for a, n in enumerate(aval.shape))
    spec = localize.without(
        aval.sharding.spec, _names(aval.sharding, places) + gathered
    )
    return aval.update(shape=shape, sharding=aval.sharding.update(spec=spec))


def _names(sharding: NamedSharding, places: Places) -> Axes:
    """The axes of the mesh that shard the positions."""
    named = enumerate(arrays.partitions(sharding.spec))
    free = jax.P.UNCONSTRAINED
    return sum(
        (mapped.as_axes(x) for a, x in named if a in places and x is not free), ()
    )


def run_rearranged(step: Step, x: Array) -> list[Array]:
    """At one position, only a slice along its other axes is left to do."""
    node, params = step.node, step.node.eqn.params
    if node.name == "slice":
        steps = params["strides"] or [1] * x.ndim
        bounds = zip(
            params["start_indices"], params["limit_indices"], steps, strict=True
        )
        own = [(0, 1, 1) if a in step.inputs[0] else b for a, b in enumerate(bounds)]
        x = lax.slice(x, *zip(*own, strict=True))
    types = (
        shortened(y.aval, at) for y, at in zip(node.outputs, step.outputs, strict=True)
    )
    return [
        lax.reshape(x, y.shape, out_sharding=arrays.explicit_sharding(y)) for y in types
    ]


def run(step: Step, coordinates: Sequence[Array], args: list[Array]) -> list[Array]:
    """Runs a proved step at the position that has these `coordinates`."""
    node, mesh = step.node, jax.sharding.get_abstract_mesh()
    if node.name == "gather":
        return [_gather(step, *args)]
    if node.name == "pvary":
        return args
    if node.name in layouts.ELEMENTWISE and not _shardings(node):
        return replay.as_traced(node, args)
    inputs, program = _alone([node], node.outputs)
    given = {
        x: (y, at) for x, y, at in zip(node.inputs, args, step.inputs, strict=True)
    }
    args, places = [given[x][0] for x in inputs], [given[x][1] for x in inputs]
    types = [x.aval for x in inputs]
    for i, coordinate in enumerate(coordinates):
        wanted = tuple(x[i] for x in step.outputs)
        if wanted[0] is None:
            continue
        axes, size = tuple(x[i] for x in places), node.outputs[0].shape[wanted[0]]
        whole = _prove(program, size, axes, wanted)
        if whole is None or _axes([*whole.inputs, *whole.outputs]) != (*axes, *wanted):
            raise ValueError(f"`{node.name}` cannot be run on one position.")
        shardings = [node.outputs[0].aval.sharding, *_shardings(node)]
        gathered = sum((_names(x, wanted[:1]) for x in shardings), ())
        own = functools.partial(
            Replay, mesh=mesh, fold_in=keys.fold_in, gathered=gathered
        )
        types = [
            shortened(x, (axis,), gathered) for x, axis in zip(types, axes, strict=True)
        ]
        program, _ = jaxprs.trace(
            lambda args, ids, own=own, whole=whole: own(ids).call(whole, args),
            types,
            ids := coordinate[None],
        )
        args, types = [*args, ids], [*types, jax.typeof(ids)]
        places.append((None,) * len(coordinates))
    return jaxprs.run(program, list(map(mapped.vary, args, map(mapped.varying, types))))


def _shardings(node: Node) -> list[NamedSharding]:
    return [x for x in node.eqn.params.values() if isinstance(x, NamedSharding)]


def _gather(step: Step, x: Array, indices: Array) -> Array:
    """Where its indices count the positions, as has been proved, they are now 0."""
    node, params = step.node, step.node.eqn.params
    columns = params["dimension_numbers"].start_index_map
    if any(counts := [a in step.inputs[0] for a in columns]):
        indices = jnp.where(
            np.reshape(counts, (1,) * (indices.ndim - 1) + (-1,)), 0, indices
        )
    sizes = tuple(map(min, params["slice_sizes"], x.shape))
    params = params | {"slice_sizes": sizes, "indices_are_sorted": False}

    def gather(x: Array, indices: Array, **changes: object) -> Array:
        eqn = node.eqn.replace(params=params | changes)
        return jaxprs.bind(
            eqn, mapped.vary([x, indices], mapped.varying([x, indices]))
        )[0]

    picks_one = math.prod(sizes) == 1 and indices.size == indices.shape[-1]
    if not (picks_one and node.inputs[0].is_inexact) or arrays.explicit_sharding(x):
        return gather(x, indices)
    return _with_one_hot_derivative(gather, x, indices)


def _with_one_hot_derivative(
    gather: Callable[..., Array], x: Array, indices: Array
) -> Array:
    """`gather(x, indices)`, which picks one entry, such as the label's logit.

    JAX's derivative is a scatter, for which a GPU writes the tile's cotangent in
    float32 and reads it again. A comparison is fused, which saves 40% of the memory.
    `test_tiles_hold_and_move_less_than_optax` notices.
    """

    def push(
        primals: tuple[Array, Array], tangents: tuple[Array, Array]
    ) -> tuple[Array, Array]:
        x, indices = primals
        entries = lax.iota(jnp.int32, x.size).reshape(x.shape)
        picked = gather(entries, indices, fill_value=-1)
        tangent = jnp.where(entries == picked.reshape(()), tangents[0], 0).sum(
            dtype=x.dtype
        )
        return gather(x, indices), tangent.reshape(picked.shape)

    fun = jax.custom_jvp(lambda *args: gather(*args))
    fun.defjvp(push)
    return fun(x, indices)
