"""What each primitive does along an axis that is cut.

Every value for shorter rows is to be the full one, less some positions. So numbers and
indices keep their full values. A rule shows that an operation preserves this, or adapts
the operation so that it does, or raises `Mismatch`.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaccum._partition.graph import Node
from jaccum._positions import links, padding
from jaccum._positions.links import Link
from jaccum._positions.padding import END, START, Axis, Lost
from jaccum._positions.step import COUNTS, MOVES, Step, cut_of
from jaccum._positions.ties import COMPARISONS


def follow(step: Step, link: Link) -> list[Axis | None]:
    """Each result's axis in `link`, along which some operand is cut."""
    if step.name in ("slice", "split"):
        return [_slice(step, link, *x) for x in _bounds(step, link.operands[0][1])]
    is_entrywise = links.is_entrywise(step.own)
    rule = _entrywise if is_entrywise else _RULES.get(step.name) or step.refuse()
    return [rule(step, link)] * len(step.own.outputs)


def _all_cut(step: Step, link: Link) -> list[Axis]:
    axes = step.along(link)
    return [axes[i] or step.refuse() for i, _ in link.operands]


def _entrywise(step: Step, link: Link) -> Axis:
    axes, name = step.along(link), step.name
    pairs = zip(axes, step.given, strict=True)
    fills = [axis.fill if axis else x.number for axis, x in pairs]
    if name == "select_n" and fills[0] is not None:
        deciding = [0, 1 + int(fills[0])]
    else:
        deciding = padding.deciding(name, fills)[:1]
    found = step.join(_all_cut(step, link))
    fill = padding.result(name, step.own.outputs[0].aval.dtype, fills)
    if chosen := [x for i in deciding if (x := axes[i]) and x.end]:
        return (
            step.join(chosen)
            if fill is None
            else step.join(chosen).holding(Lost.FILL, fill)
        )
    if fill is not None:
        return found.holding(Lost.FILL, fill)
    if found.lost is not Lost.PATTERN:
        return found._replace(is_offset=_is_offset(name, axes, fills))
    varying = [bool(x and x.end) for x in axes]
    of_rows = [x.of_rows for x in step.given]
    if name in COMPARISONS and of_rows == varying[::-1] and sum(varying) == 1:
        # This makes a mask of lengths. Only what it is used on tells its side.
        step.demands.untied[found.end] = step.full
        rises = (name in ("ge", "gt")) == (
            varying[0] == ((axes[varying[1]] or found).slope != -1)
        )
        is_padding = name == "ne" or rises == (step.ends.padded == END)
        return found._replace(has_data=True, is_offset=is_padding).holding(Lost.DATA)
    slopes = [x.slope if x and x.end else 0 for x in axes]
    return found._replace(slope=_slope(name, slopes, fills))


def _is_offset(
    name: str, axes: Sequence[Axis | None], fills: Sequence[float | None]
) -> bool:
    """A guess, for a mask that is not known to be one: a wrong one only costs time."""
    varying = [x for x in axes if x and x.lost is not Lost.FILL]
    even = [n for x, n in zip(axes, fills, strict=True) if x not in varying]
    if name in ("and", "mul"):
        return all(x.is_offset for x in varying)
    if name == "select_n" and even:
        return not any(n == 0 or padding.is_masked(n) for n in even)
    is_added = name in ("add", "sub") and any(n != 0 for n in even)
    return is_added or name == "not" or any(x.is_offset for x in varying)


def _slope(
    name: str, slopes: Sequence[float | None], numbers: Sequence[float | None]
) -> float | None:
    """An index that wraps around keeps its slope."""
    if name == "select_n":
        return slopes[1] if len({*slopes[1:]}) == 1 else None
    first, last = slopes[0], slopes[-1]
    if first is None or last is None:
        return None
    if name == "mul":
        factor = numbers[0] if last else numbers[1]
        return factor and factor * (first + last)
    if name in padding.COPIES or (name == "rem" and not last):
        return first
    return {"add": first + last, "sub": first - last, "neg": -first}.get(name)


def _same(step: Step, link: Link) -> Axis:
    axes = _all_cut(step, link)
    return axes[0] if len(axes) == 1 else step.either(axes)


def _combine(step: Step, link: Link, found: Axis) -> bool:
    """Makes sure that a sum or the like has all positions. Says if it extends them."""
    if found.lost is Lost.PATTERN:
        step.refuse(COUNTS)
    if found.lost is Lost.DATA or padding.is_neutral(step.name, found.fill):
        return False
    step.extend(link)
    return True


def _can_extend(step: Step, link: Link) -> bool:
    """Only where it is cheap, and so not for attention's scores."""
    ((_, axis),), axes = link.operands, step.given[0].axes
    cut = cut_of(step.full.inputs[0], step.own.inputs[0], axis, axes[axis])
    return bool(cut) and len(axes) == 1 and not (step.sealed or axes[axis].tail)


def _reduction(step: Step, link: Link) -> Axis | None:
    (found,) = _all_cut(step, link)
    if link.result is not None:
        is_zero = found.fill == 0 and step.name == "reduce_sum"
        return found.holding(found.lost, 0.0 if is_zero else None)
    if found.is_offset and found.lost is Lost.DATA and _can_extend(step, link):
        # As in `std(x * mask)`. If the padding adds nothing, nor do more copies of it.
        step.extend(link)
    elif not _combine(step, link, found) and step.name.startswith("arg"):
        step.plain(*link.operands[0])
        cut = step.cut(*link.operands[0])
        if found.tail:
            step.refuse()
        if step.ends.settle(found.end) == START:
            step.after.append(lambda index: index + (cut.full - cut.short))
    return None


def _dot(step: Step, link: Link) -> Axis | None:
    axes = _all_cut(step, link)
    found = step.join(axes)
    if link.result is not None:
        return found.mixed()
    if not any(x.fill == 0 for x in axes):
        _combine(step, link, found)
    return None


def _cumulative(step: Step, link: Link) -> Axis:
    (found,), params = _all_cut(step, link), step.own.eqn.params
    if link.result != params["axis"]:
        return found.holding(found.lost)
    step.plain(*link.operands[0])
    if found.lost is Lost.PATTERN:
        step.equate(found.end, START if params["reverse"] else END, COUNTS)
        return found.holding(Lost.PATTERN)
    if not _combine(step, link, found):
        return found.holding(Lost.DATA if found.tail else found.lost)
    found = found._replace(end=found.end or step.ends.unknown(step.own))
    cuts = [step.cut(*link.operands[0])._replace(end=found.end)]
    step.after.append(functools.partial(padding.crop, cuts=cuts, ends=step.ends))
    return found.holding(Lost.PATTERN)


def _reverse(step: Step, link: Link) -> Axis:
    (found,) = _all_cut(step, link)
    if link.result not in step.own.eqn.params["dimensions"]:
        return found
    return found._replace(end=-found.end, slope=found.slope and -found.slope)


def _along_other_axes(step: Step, link: Link) -> Axis:
    params, rank = step.own.eqn.params, len(step.own.outputs[0].shape)
    axis = link.operands[0][1]
    if step.name == "tile":
        moves = params["reps"][axis] != 1 or len(step.own.inputs[0].shape) != rank
    elif step.name == "fft":
        moves = axis >= rank - len(params["fft_lengths"])
    else:
        moves = axis == params.get("dimension", params.get("axis", -1)) % rank
    found = step.refuse() if moves else step.join(_all_cut(step, link))
    return found.holding(found.lost)


_Range = tuple[int, int, int]


def _bounds(step: Step, axis: int) -> list[tuple[_Range, _Range]]:
    """Each result's start, stop and stride: for full rows, and for shorter ones."""

    def of(node: Node) -> list[_Range]:
        params, size = node.eqn.params, node.inputs[0].shape[axis]
        if node.name == "slice":
            stride = params["strides"][axis] if params["strides"] else 1
            return [
                (params["start_indices"][axis], params["limit_indices"][axis], stride)
            ]
        if params["axis"] != axis:
            return [(0, size, 1)] * len(node.outputs)
        stops = itertools.accumulate(map(int, params["sizes"]), initial=0)
        return [(a, b, 1) for a, b in itertools.pairwise(stops)]

    return list(zip(of(step.full), of(step.own), strict=True))


def _slice(step: Step, link: Link, full: _Range, own: _Range) -> Axis | None:
    (found,), axis = _all_cut(step, link), link.operands[0][1]
    size, short = step.full.inputs[0].shape[axis], step.own.inputs[0].shape[axis]
    if (full, own) == ((0, size, 1), (0, short, 1)):
        return found
    if not found.end:
        kept = len(range(*full))
        return None if kept == len(range(*own)) else found._replace(positions=kept)
    step.plain(0, axis)
    dropped = {START: full[0], END: size - full[1]}
    fixed = [x for x, n in [(START, own[0]), (END, short - own[1])] if dropped[x] == n]
    if not fixed or (full[2], own[2]) != (1, 1):
        step.refuse()
    if len(fixed) == 2:
        found = found._replace(positions=full[1] - full[0])
        if found.lost is Lost.PATTERN and not found.has_data:
            return found
        count = dropped[step.ends.settle(found.end)] - found.tail
        step.keep_padding(found, max(count, 0))
        return found._replace(spare=found.spare - max(count, 0), tail=max(-count, 0))
    if full[1] - full[0] != own[1] - own[0]:
        step.refuse()
    depth = dropped[fixed[0]] + own[1] - own[0]
    if found.lost is Lost.PATTERN:
        step.equate(found.end, -fixed[0], MOVES)
    elif step.ends.settle(found.end) == fixed[0]:
        step.keep_padding(found, depth - found.tail)
    elif depth > short - found.tail:
        step.refuse()
    return None


def _with_neighbours(
    step: Step, i: int, axis: int, added: dict[int, list[tuple[int, float | None]]]
) -> Axis:
    """An operand's axis, with runs of some size and number `added` at its ends."""
    found = step.plain(i, axis)
    found = found._replace(end=found.end or step.ends.unknown(step.own))
    runs = [x for x in added[step.ends.settle(found.end)] if x[0]]
    found = found._replace(positions=step.full.outputs[0].shape[axis], slope=None)
    if not runs:
        return found
    if found.lost is Lost.PATTERN:
        step.refuse()
    count = sum(size for size, _ in runs)
    step.keep_padding(found, count + min(found.spare, 0))
    fill = 0 if found.lost is Lost.DATA else found.fill
    if not found.tail and fill is not None and all(x == fill for _, x in runs):
        return found._replace(spare=found.spare + count)
    return found._replace(tail=found.tail + count)


def _concatenate(step: Step, link: Link) -> Axis:
    axis = link.operands[0][1]
    if axis != step.own.eqn.params["dimension"]:
        return _same(step, link)
    i, *others = (i for i, x in enumerate(step.along(link)) if x)
    if others:
        step.refuse()
    pairs = zip(step.own.inputs, step.given, strict=True)
    runs = [(x.shape[axis], state.number) for x, state in pairs]
    return _with_neighbours(step, i, axis, {START: runs[:i], END: runs[i + 1 :]})


def _pad(step: Step, link: Link) -> Axis:
    (found,), axis = _all_cut(step, link), link.operands[0][1]
    configs = [x.eqn.params["padding_config"] for x in (step.own, step.full)]
    (low, high, gap), number = configs[0][axis], step.given[1].number
    if configs[0] != configs[1] or gap or min(low, high) < 0:
        step.refuse()
    if not (low or high):
        return found if found.fill == number else found.holding(found.lost)
    return _with_neighbours(
        step, 0, axis, {START: [(low, number)], END: [(high, number)]}
    )


def _window(step: Step, link: Link) -> Axis:
    """A convolution, or pooling."""
    params, (i, axis) = step.own.eqn.params, link.operands[0]
    if link.result is None or i:
        step.refuse()
    found, at = step.given[0].axes[axis], axis
    if step.name in links.WINDOWS:
        size, gaps = params["window_dimensions"][at], params["base_dilation"][at]
        dilation = params["window_dilation"][at]
    else:
        images, kernel, _ = params["dimension_numbers"]
        if axis == images[0]:
            return found.mixed()
        at = images.index(axis) - 2
        size = step.own.inputs[1].shape[kernel[at + 2]]
        gaps = params["lhs_dilation"][at]
        dilation = params["rhs_dilation"][at]
    stride, reach = params["window_strides"][at], (size - 1) * dilation
    low, high = params["padding"][at]
    if (reach, stride, gaps, low, high) == (0, 1, 1, 0, 0):
        return found.mixed()
    is_alike = step.full.eqn.params["padding"][at][0] == low
    if gaps != 1 or found.outer != 1 or found.tail or not (is_alike and found.has_data):
        step.refuse()
    end = step.ends.settle(found.end)
    lost = step.full.inputs[0].shape[axis] - step.own.inputs[0].shape[axis]
    if end == START and lost % stride:
        step.refuse()
    if found.lost is not Lost.DATA:
        step.keep_padding(found, reach)
    is_plain = found.positions and stride == 1
    positions = step.full.outputs[0].shape[link.result] if is_plain else 0
    return found._replace(positions=positions).holding(Lost.DATA)


def _reindex(step: Step, axis: int, operand: int, column: int | None) -> Axis:
    """Converts an index into an axis of the first operand."""
    found, cut = step.plain(0, axis), step.cut(0, axis)
    step.keep_padding(found)

    def edit(indices: Array) -> Array:
        changed = padding.reindex(indices, cut, step.ends)
        if column is None:
            return changed
        return jnp.where(
            lax.broadcast_to_rank(
                jnp.arange(indices.shape[-1]) == column, indices.ndim
            ),
            changed,
            indices,
        )

    step.before.append((operand, edit))
    return found


def _is_whole(step: Step, axis: int, sizes: Callable[[Node], int]) -> bool:
    return all(sizes(x) == x.inputs[0].shape[axis] for x in (step.full, step.own))


def _read(step: Step, axis: int, operand: int, column: int | None) -> None:
    found = _reindex(step, axis, operand, column)
    sizes = {x.eqn.params["slice_sizes"][axis] for x in (step.full, step.own)}
    if found.lost is Lost.PATTERN or found.tail or sizes != {1}:
        step.refuse()


def _dynamic_slice(step: Step, link: Link) -> Axis | None:
    axis = link.operands[0][1]
    if _is_whole(step, axis, lambda x: x.outputs[0].shape[axis]):
        return _same(step, link)
    return _read(step, axis, 1 + axis, None)


def _gather(step: Step, link: Link) -> Axis | None:
    (_, axis), indexed = link.operands[0], list(links.indexed_axes(step.own))
    if link.operands[-1][0] == 0:
        if _is_whole(step, axis, lambda x: x.eqn.params["slice_sizes"][axis]):
            return _same(step, link) if link.result is not None else step.refuse()
        if axis not in indexed:
            step.refuse()
        return _read(step, axis, 1, indexed.index(axis))
    found = step.join(_all_cut(step, link))
    read = [x for a in indexed if (x := step.given[0].axes.get(a))]
    if not read or found.lost is not Lost.PATTERN:
        return found.mixed()
    index = step.given[1]
    if index.of_rows and index.axes[link.operands[-1][1]].slope == -1:
        # Each row is reversed within its own length, as in Flax's RNNs.
        for end in (found.end, *(x.end for x in read)):
            step.equate(end, END, MOVES)
        return found._replace(has_data=True).holding(Lost.DATA)
    return found._replace(has_data=False).holding(Lost.PATTERN)


def _scatter(step: Step, link: Link) -> Axis | None:
    indexed, (_, axis) = list(links.indexed_axes(step.own)), link.operands[0]
    if link.result is None:  # It adds up all positions, as `segment_sum` does.
        found, updates = step.join(_all_cut(step, link)), step.along(link)[2]
        if any(a in step.given[0].axes for a in indexed):
            step.refuse()
        if updates and updates.fill == 0 and step.name == "scatter-add":
            return None
        _combine(step, link, found)
        return None
    if len(link.operands) > 1:
        return step.join(_all_cut(step, link)).mixed()
    if axis not in indexed:
        step.refuse()
    found, index = step.given[0].axes[axis], step.given[1]
    found = found._replace(end=found.end or step.ends.unknown(step.own))
    step.given = [
        step.given[0]._replace(axes=step.given[0].axes | {axis: found}),
        *step.given[1:],
    ]
    _reindex(step, axis, 1, indexed.index(axis))
    if index.of_rows and found.lost is not Lost.PATTERN and not found.tail:
        step.demands.untied[found.end] = step.full
        return found._replace(has_data=True).holding(Lost.DATA)
    size = step.full.inputs[0].shape[axis]
    at_start = step.ends.settle(found.end) == START
    if index.number is None:
        step.refuse()
    depth = size - 1 - index.number if at_start else index.number
    if depth == size - 1 and found.lost is not Lost.PATTERN:
        return found._replace(tail=max(found.tail, 1))
    if depth >= step.own.inputs[0].shape[axis] - found.tail - 1:
        step.refuse()
    return found._replace(slope=None)


def reshape(step: Step) -> dict[int, Axis]:
    """Follows each cut axis into the one that it is merged into, or split off as."""
    old, new = (
        [x.shape for x in xs]
        for xs in zip(
            *((x.inputs[0], x.outputs[0]) for x in (step.full, step.own)), strict=True
        )
    )
    axes = [a for a, n in enumerate(new[0]) if n != new[1][a]]
    given, found = sorted(step.given[0].axes.items()), {}
    if len(axes) != len(given) or step.own.eqn.params["dimensions"] is not None:
        step.refuse()
    for (axis, x), target in zip(given, axes, strict=True):
        (outer, rest), *others = {
            divmod(math.prod(a[:axis]) * x.outer, math.prod(b[:target]))
            for a, b in zip(old, new, strict=True)
        }
        if others or rest or any(shape[target] % outer for shape in new):
            step.refuse()
        is_merged = new[0][target] != old[0][axis]
        if is_merged and not x.end and step.given[0].number is None:
            x = x._replace(end=step.ends.unknown((step.own, target)))
        found[target] = x._replace(outer=outer)
    return found


_RULES: dict[str, Callable[[Step, Link], Axis | None]] = {
    **dict.fromkeys(links.REDUCTIONS, _reduction),
    **dict.fromkeys(links.CUMULATIVE, _cumulative),
    **dict.fromkeys(links.SCATTERS, _scatter),
    **dict.fromkeys((*links.WINDOWS, "conv_general_dilated"), _window),
    **dict.fromkeys(("fft", "sort", "tile", "top_k"), _along_other_axes),
    **dict.fromkeys(("broadcast_in_dim", "squeeze", "stack", "transpose"), _same),
    **dict.fromkeys(("dynamic_update_slice", "unstack"), _same),
    "concatenate": _concatenate,
    "dot_general": _dot,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "pad": _pad,
    "rev": _reverse,
}
