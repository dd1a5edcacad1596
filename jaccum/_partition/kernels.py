"""A Pallas kernel whose grid gives each row its own blocks.

One axis of the grid runs along the rows. If a step cannot tell where it is on that
axis, and is handed nothing by earlier steps, fewer rows only make the axis shorter.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, Self

import jax
from jax import Array
from jax.core import ShapedArray

from jaccum._jaxpr import jaxprs
from jaccum._jaxpr.jaxprs import Jaxpr
from jaccum._partition import graph
from jaccum._partition.graph import Node, Rows, Value

NAME = "pallas_call"


class _BlockMapping(Protocol):
    """How the grid cuts one array. Pallas does not export this class, or the next."""

    block_shape: Sequence[object]
    index_map_jaxpr: Jaxpr
    array_aval: ShapedArray

    def replace(self, **fields: object) -> Self: ...


class _GridMapping(Protocol):
    grid: Sequence[Any]  # A dynamic bound has a class of its own.
    grid_names: Sequence[object] | None
    block_mappings: Sequence[_BlockMapping]
    vmapped_dims: Sequence[int]
    num_dynamic_grid_bounds: int
    num_index_operands: int
    num_scratch_operands: int
    get_grid_indices: object
    local_grid_env: object

    def replace(self, **fields: object) -> Self: ...


class _Blocks(NamedTuple):
    """An operand or a result, with the blocks that each step of the grid gets.

    Attributes:
        index_map: From a step's position in the grid to the index of its block.
    """

    value: Value
    shape: Sequence[object]
    index_map: graph.Graph

    def axes(self, grid_axis: int) -> list[int]:
        """The axes along which the block's index depends on `grid_axis`."""
        inputs, nodes, outputs = self.index_map
        reads = (graph.needed(nodes, [x])[1] for x in outputs)
        return [a for a, read in enumerate(reads) if inputs[grid_axis] in read]

    def rows(self, grid_axis: int, steps: int, total: int, each: int) -> Rows | None:
        """Its layout, if all `steps` have their own block, and a row has `each`."""
        inputs, _, outputs = self.index_map
        axes = self.axes(grid_axis)
        if len(axes) != 1 or len(outputs) != len(self.shape):
            return None
        size = _block_size(self.shape[axes[0]])
        is_own = outputs[axes[0]] is inputs[grid_axis]
        fits = size and size * steps == self.value.shape[axes[0]]
        return Rows(total, axes[0], each * size) if is_own and fits else None


def _block_size(dimension: object) -> int:
    """0 for blocks that may overlap, or whose size is only known as the kernel runs."""
    kind = type(dimension).__name__
    return (
        vars(dimension)["block_size"] if kind == "Blocked" else int(kind == "Squeezed")
    )


def _grid(node: Node) -> _GridMapping:
    return node.eqn.params["grid_mapping"]


def _blocks(node: Node) -> list[_Blocks]:
    grid = _grid(node)
    first = grid.num_dynamic_grid_bounds + grid.num_index_operands
    values = [*node.operands[first:], *node.outputs]
    return [
        _Blocks(x, own.block_shape, graph.build(_index_map(own), regions=False))
        for x, own in zip(values, grid.block_mappings, strict=True)
    ]


def _index_map(mapping: _BlockMapping) -> jaxprs.Program:
    return jaxprs.program(mapping.index_map_jaxpr)


def _rows_axis(inputs: Sequence[_Blocks]) -> int:
    """The axis of the grid that picks the rows of the first input that has some."""
    rows, index_map = next(
        (x.value.fact.rows, x.index_map) for x in inputs if x.value.fact.rows
    )
    return index_map.inputs.index(index_map.outputs[rows.axis])


def follow(node: Node, total: int) -> list[Rows | None] | None:
    """The layouts of the results."""
    grid, params = _grid(node), node.eqn.params
    scalars = node.operands[: grid.num_dynamic_grid_bounds + grid.num_index_operands]
    if any(x.fact.rows for x in scalars) or params["mesh"] is not None:
        return None
    if grid.get_grid_indices or grid.local_grid_env or _differs_from_twin(node):
        return None
    blocks = _blocks(node)
    inputs, outputs = blocks[: -len(node.outputs)], blocks[-len(node.outputs) :]
    steps = grid.grid[axis := _rows_axis(inputs)]
    if not isinstance(steps, int) or steps % total:
        return None
    each = steps // total
    for x in inputs:
        if (rows := x.value.fact.rows) and rows.inner:
            each = rows.inner // (_block_size(x.shape[rows.axis]) or rows.inner + 1)
    if not each or steps % (total * each):
        return None
    for x in inputs:
        if (rows := x.value.fact.rows) is None:
            if x.axes(axis):
                return None
        elif not (own := x.rows(axis, steps, total, each)) or (
            rows._replace(inner=rows.inner or own.inner) != own
        ):
            return None
    found = [x.rows(axis, steps, total, each) for x in outputs]
    # What the kernel does not write of a result is left from the operand in its place.
    for i, j in params["input_output_aliases"]:
        rows, own = node.operands[grid.num_dynamic_grid_bounds + i].fact.rows, found[j]
        if not (rows and own and rows._replace(inner=rows.inner or own.inner) == own):
            return None
    if None in found or _knows_position(node, axis) or _hands_on(node, axis):
        return None
    resized(node, lambda x: x.shape)  # A new JAX may raise here, and not in the loop.
    return found


def _differs_from_twin(node: Node) -> bool:
    """Whether its code has the number of rows in it, as from `num_programs`."""

    def code(node: Node) -> list[str]:
        maps = [x.index_map_jaxpr for x in _grid(node).block_mappings]
        return list(map(str, [node.eqn.params["jaxpr"], *maps]))

    return node.twin is not None and code(node) != code(node.twin)


def _knows_position(node: Node, axis: int) -> bool:
    grid = _grid(node)
    visible = [a for a in range(len(grid.grid)) if a not in grid.vmapped_dims]
    is_named = bool(grid.grid_names and grid.grid_names[axis] is not None)
    maps = (jaxprs.walk(_index_map(x)) for x in grid.block_mappings)
    for eqn in (x for found in (node.equations(), *maps) for x in found):
        name = jaxprs.name(eqn)
        if name in ("program_id", "num_programs"):
            if visible[eqn.params["axis"]] == axis:
                return True
        elif name == "axis_index" and is_named:
            return True
    return False


def _hands_on(node: Node, axis: int) -> bool:
    """Whether a step may leave something for another row's.

    That may be in scratch memory, in a block that all rows share, or in the state of a
    random generator.
    """
    grid, kernel = _grid(node), node.eqn.params["jaxpr"]
    if grid.num_scratch_operands and not _is_parallel(node, axis):
        return True
    if any(jaxprs.name(x).startswith("prng_") for x in node.equations()):
        return True
    refs, given = jaxprs.program(kernel).inputs, node.operands
    pairs = zip(refs, given[grid.num_dynamic_grid_bounds :], strict=False)
    own = {*refs} - {ref for ref, x in pairs if not x.fact.rows}
    for effect in kernel.effects:
        if (kind := type(effect).__name__) in ("WriteEffect", "AccumEffect"):
            ref = effect.input if hasattr(effect, "input") else effect.input_index
            if (refs[ref] if isinstance(ref, int) else ref) not in own:
                return True
        elif kind != "ReadEffect":
            return True
    return False


def _is_parallel(node: Node, axis: int) -> bool:
    """Whether `vmap` made that axis, or the kernel lets its steps run in any order."""
    mapped = _grid(node).vmapped_dims
    if axis in mapped:
        return True
    declared = getattr(node.eqn.params["compiler_params"], "dimension_semantics", None)
    kind = declared and declared[axis - sum(a < axis for a in mapped)]
    return getattr(kind, "value", kind) == "parallel"


def resized(
    node: Node, shape: Callable[[Value], tuple[int, ...]], args: Sequence[Array] = ()
) -> dict[str, object]:
    """The parameters for `args`, where each value has that `shape`."""
    grid, params, blocks = _grid(node), node.eqn.params, _blocks(node)
    axis = _rows_axis(blocks)
    last = blocks[-1]
    (along,) = last.axes(axis)
    fewer, whole = shape(last.value)[along], last.value.shape[along]
    sizes = [n * fewer // whole if a == axis else n for a, n in enumerate(grid.grid)]
    mappings = tuple(
        own.replace(array_aval=own.array_aval.update(shape=shape(x.value)))
        for own, x in zip(grid.block_mappings, blocks, strict=True)
    )
    types = zip(params["out_avals"], node.outputs, strict=True)
    changes = {
        "grid_mapping": grid.replace(grid=tuple(sizes), block_mappings=mappings),
        "out_avals": tuple(_retyped(aval, shape(x), args) for aval, x in types),
    }
    if cost := params["cost_estimate"]:
        scaled = {k: n * fewer // whole for k, n in vars(cost).items()}
        changes["cost_estimate"] = dataclasses.replace(cost, **scaled)
    return changes


def _retyped(
    aval: ShapedArray, shape: tuple[int, ...], args: Sequence[Array]
) -> ShapedArray:
    """A result's type on the mesh of `args`, of which the loop may have mapped axes."""
    aval = aval.update(shape=shape)
    if not args or (like := jax.typeof(args[-1])).sharding.mesh.empty:
        return aval
    sharding = like.sharding.update(spec=jax.P(*[None] * len(shape)))
    return aval.update(sharding=sharding, manual_axis_type=like.manual_axis_type)
