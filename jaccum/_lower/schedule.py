"""The microbatches of a call: their rows, and with `trim` the axes that are cut."""

import contextlib
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import jax
from jax import Array

from jaccum._base import warn
from jaccum._call import trim as _trim
from jaccum._call.call import Call
from jaccum._call.trim import Trim
from jaccum._jaxpr import jaxprs
from jaccum._jaxpr.jaxprs import Program
from jaccum._loop import by_length, plan
from jaccum._loop.by_length import ByLength, Cut
from jaccum._loop.plan import Plan, Shape
from jaccum._partition import graph
from jaccum._partition.graph import Graph, Value
from jaccum._positions.ties import Ties

_Place = tuple[str, int]
"""A field of `Inputs`, and a position in it."""


def consecutive(call: Call) -> Plan:
    size = call.settings.microbatch_size
    return plan.consecutive(call.inputs.rows, call.row_axes, size, call.replicas)


def of(call: Call) -> Plan:
    """It cuts all axes that have the length, until `tied` has seen the program."""
    if (trim := call.settings.trim) is None:
        return consecutive(call)
    lengths, full = _trim.lengths(trim, call.batch, call.num_rows)
    cuts = find_cuts(call, trim, full)
    return by_length.trimmed(consecutive(call), trim, lengths, full, cuts, call.inputs)


@contextlib.contextmanager
def explaining(call: Call, planned: Plan, shape: Shape) -> Iterator[None]:
    """Says what `trim` has cut, if `fun` fails for a microbatch of that `shape`."""
    try:
        yield
    except Exception as error:
        if not shape.cut or isinstance(error, Warning):
            raise
        others = (
            "Other arguments"
            if call.settings.is_declared
            else "Arrays that `fun` closes over, and arguments without rows,"
        )
        raise ValueError(
            f"`fun` cannot be traced once `trim` has cut {planned.describe(shape)}. If "
            "that is too much or too little, name the axes of the positions in "
            f"`Trim(..., axes=...)`. {others} are not cut: pass those that have rows "
            "in `batch_argnums`, and slice a table of positions to the length of the "
            "rows. If a kernel needs whole blocks, lower `halvings`.\n"
            f"The error is: {error}"
        ) from error


def find_cuts(call: Call, trim: Trim, full: int) -> tuple[Cut, ...]:
    """The arrays that may have positions, and their axes."""
    cuts, given = [], _trim.entries(trim.axes, call.batch)
    for (name, field, i), entry in zip(call.batch_leaves, given, strict=True):
        if field is None:
            continue
        shape = getattr(call.inputs, field)[i].shape
        row_axis = call.row_axes[i] if field == "rows" else None
        if axes := _trim.axes_to_cut(name, shape, row_axis, entry, full):
            cuts.append(Cut(name, field, i, axes, isinstance(entry, str)))
    if not cuts:
        raise ValueError(
            f"`trim` has nothing to cut: its mask has {full} positions, and `axes` "
            "finds them in no array of the batch. Return a mask of the shape (rows, "
            "length) that the batch is padded to, or name the positions in `axes`."
        )
    for name, i in () if call.settings.is_declared else call.other_leaves():
        shape = call.inputs.shared[i].shape
        axes = _trim.axes_to_cut(name, shape, 0, "auto", full)
        if axes and shape[0] == call.num_rows:
            cuts.append(Cut(name, "shared", i, axes, is_guess=True))
    return tuple(cuts)


class _Mask(NamedTuple):
    """What `Trim.mask` does with the batch.

    Attributes:
        axes: For each array that it reads, those that become its positions.
        fills: What the padding holds, in an array that it only compares with that.
    """

    axes: dict[_Place, list[int]]
    fills: dict[_Place, float]


def _read_mask(call: Call, trim: Trim, full: int) -> _Mask:
    leaves, structure = jax.tree.flatten(call.batch)
    places = {
        k: (field, i) for k, (_, field, i) in enumerate(call.batch_leaves) if field
    }

    def mask(arrays: dict[int, Array]) -> object:
        return trim.mask(
            *structure.unflatten((dict(enumerate(leaves)) | arrays).values())
        )

    traced, _ = jaxprs.trace(mask, {k: leaves[k] for k in places})
    program = graph.build(traced, regions=False)
    inputs = dict(zip(program.inputs, places.values(), strict=True))
    ties, (result,) = Ties(program, full, ()), program.outputs
    axes = {
        inputs[x]: [
            a
            for a in range(len(x.shape))
            if ties.group((x, a)) == ties.group((result, 1))
        ]
        for x in graph.needed(program.nodes, [result])[1]
        if x in inputs
    }
    source, fill = _compared(program)
    return _Mask(axes, {inputs[source]: fill} if source in inputs else {})


def _compared(program: Graph) -> tuple[Value, float]:
    """The `x` and the `fill` of a mask that is `x != fill`. Any mask is `mask != 0`.

    For `x > fill` it is a guess. A fill only ever adds to what is taken on trust.
    """
    makers = graph.makers(program.nodes)
    x = program.outputs[0]
    while node := makers.get(x):
        fill = node.inputs[1].number if node.name in ("gt", "ne") else None
        if fill is not None:
            return node.inputs[0], fill
        is_exact = (
            x.aval.dtype == bool or not node.inputs or not node.inputs[0].is_inexact
        )
        if node.name != "convert_element_type" or not is_exact:
            break
        x = node.inputs[0]
    return x, 0


def tied(call: Call, planned: Plan, traced: Program) -> Plan:
    """Leaves the axes uncut that only happen to have the length.

    The last inputs of `traced`, a program of `fun`, are the leaves of `call.inputs`.
    """
    if not isinstance(planned, ByLength) or call.settings.trim is None:
        return planned
    mask = _read_mask(call, call.settings.trim, planned.full)
    program = graph.build(traced, regions=False)
    structure = jax.tree.structure(call.inputs)
    inputs = structure.unflatten(program.inputs[-structure.num_leaves :])

    def value(field: str, position: int) -> Value:
        return getattr(inputs, field)[position]

    masks = {value(*place): axes for place, axes in mask.axes.items()}
    ties = Ties(program, planned.full, masks)

    def group(cut: Cut, axis: int) -> Hashable:
        return ties.group((value(cut.field, cut.position), axis))

    sure = {ties.group((x, a)) for x, axes in masks.items() for a in axes}
    sure |= {group(x, a) for x in planned.cuts for a in x.axes if not x.is_guess}
    sure.add(ties.group(Ties.LENGTHS))
    found = {group(x, a) for x in planned.cuts for a in x.axes}
    read = {*graph.needed(program.nodes, program.outputs)[1]}
    used = {
        group(x, a)
        for x in planned.cuts
        for a in x.axes
        if value(x.field, x.position) in read
    }
    if sure.isdisjoint(used) and read.isdisjoint(masks):
        # `fun` has a mask of its own. A width would meet a parameter.
        cut = {value(x.field, x.position) for x in planned.cuts}
        widths = {
            ties.group((x, a))
            for x in {*program.inputs} - cut
            for a in range(len(x.shape))
        }
        left = used if len(used) == 1 else used - widths
        sure |= left if len(left) == 1 else set()
    if (used and sure.isdisjoint(used)) or sure.isdisjoint(found):
        warn.warn(
            "`trim` cuts nothing, as `fun` uses no axis of the batch together with the "
            "positions of its mask. Name them in `Trim(..., axes=...)`."
        )
        return planned.with_cuts(())
    cuts = (
        x._replace(
            axes=tuple(a for a in x.axes if group(x, a) in sure),
            fill=mask.fills.get((x.field, x.position)),
        )
        for x in planned.cuts
    )
    return planned.with_cuts(tuple(x for x in cuts if x.axes))
