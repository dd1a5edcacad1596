"""The microbatches of a call: their rows, and with `trim` the axes that are cut."""

import contextlib
from collections.abc import Iterator

from jaccum._call import trim as _trim
from jaccum._call.call import Call
from jaccum._call.trim import Trim
from jaccum._loop import by_length, plan
from jaccum._loop.by_length import Cut
from jaccum._loop.plan import Plan, Shape


def consecutive(call: Call) -> Plan:
    size = call.settings.microbatch_size
    return plan.consecutive(call.inputs.rows, call.row_axes, size, call.replicas)


def of(call: Call) -> Plan:
    if (trim := call.settings.trim) is None:
        return consecutive(call)
    lengths, full = _trim.lengths(trim, call.batch, call.num_rows)
    cuts = find_cuts(call, trim, full)
    return by_length.trimmed(consecutive(call), trim, lengths, full, cuts, call.inputs)


@contextlib.contextmanager
def explaining(planned: Plan, shape: Shape) -> Iterator[None]:
    """Says what `trim` has cut, if `fun` fails for a microbatch of that `shape`."""
    try:
        yield
    except Exception as error:
        if not shape.cut or isinstance(error, Warning):
            raise
        raise ValueError(
            f"`fun` cannot be traced once `trim` has cut {planned.describe(shape)}. If "
            "that is too much or too little, name the axes of the positions in "
            "`Trim(..., axes=...)`. Other arguments are not cut: slice a table of "
            "positions to the length of the rows. If a kernel needs whole blocks, "
            f"lower `halvings`.\nThe error is: {error}"
        ) from error


def find_cuts(call: Call, trim: Trim, full: int) -> tuple[Cut, ...]:
    """The arrays of the batch that have positions, and their axes."""
    cuts, given = [], _trim.entries(trim.axes, call.batch)
    for (name, field, i), entry in zip(call.batch_leaves, given, strict=True):
        if field is None:
            continue
        shape = getattr(call.inputs, field)[i].shape
        row_axis = call.row_axes[i] if field == "rows" else None
        if axes := _trim.axes_to_cut(name, shape, row_axis, entry, full):
            cuts.append(Cut(name, field, i, axes))
    if not cuts:
        raise ValueError(
            f"`trim` has nothing to cut: its mask has {full} positions, and `axes` "
            "finds them in no array of the batch. Return a mask of the shape (rows, "
            "length) that the batch is padded to, or name the positions in `axes`."
        )
    return tuple(cuts)
