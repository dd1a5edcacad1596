"""For each primitive: which axes of its operands and results run together."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from jaccum._jaxpr import high_level
from jaccum._partition import layouts
from jaccum._partition.graph import COPY, Node, Value

ENTRYWISE = layouts.ELEMENTWISE | {
    COPY,
    *("bitcast_convert_type", "random_bits", "random_clone", "random_fold_in"),
    *("random_seed", "random_split", "random_unwrap", "random_wrap"),
}
CUMULATIVE = ("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum")
REDUCTIONS = ("argmax", "argmin", "reduce_and", "reduce_max", "reduce_min")
REDUCTIONS += ("reduce_or", "reduce_prod", "reduce_sum", "reduce_xor")
WINDOWS = ("reduce_window_max", "reduce_window_min", "reduce_window_sum")
SCATTERS = ("scatter", "scatter-add", "scatter-max", "scatter-min", "scatter-mul")
SCATTERS += ("scatter-sub",)
_KEEP_AXES = ("concatenate", "dynamic_slice", "dynamic_update_slice", "fft", "pad")
_KEEP_AXES += ("rev", "slice", "sort", "split", "tile", "top_k")


class Link(NamedTuple):
    """Axes that run together.

    Attributes:
        operands: The position of each operand that has one, and its axis.
        result: The axis of the results. `None` if it is reduced, or indexed.
    """

    operands: list[tuple[int, int]]
    result: int | None


_Rule = Callable[[Node], Iterator[Link]]
_RULES: dict[str, _Rule] = {}


def is_entrywise(node: Node) -> bool:
    return node.name in ENTRYWISE or bool(high_level.elementwise(node.eqn))


def of(node: Node) -> list[Link] | None:
    """`None` for a reshape, a node with a body and a primitive that is not known."""
    try:
        return list((_in_place if is_entrywise(node) else _RULES[node.name])(node))
    except (AttributeError, LookupError, TypeError, ValueError):
        return None  # It may also have other parameters in a new JAX.


def _rule(*names: str) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _others(x: Value, axes: Iterable[int]) -> list[int]:
    return sorted({*range(len(x.shape))} - {*axes})


@_rule(*CUMULATIVE, *WINDOWS, *_KEEP_AXES)
def _in_place(node: Node) -> Iterator[Link]:
    for axis, size in enumerate(node.outputs[0].shape):
        given = (
            (i, axis)
            for i, x in enumerate(node.inputs)
            if axis < len(x.shape) and (x.shape[axis] != 1 or size == 1)
        )
        yield Link(list(given), axis)


@_rule("iota", "empty")
def _new(node: Node) -> Iterator[Link]:
    return (Link([], axis) for axis in range(len(node.outputs[0].shape)))


@_rule("broadcast_in_dim")
def _broadcast(node: Node) -> Iterator[Link]:
    kept, old = list(node.eqn.params["broadcast_dimensions"]), node.inputs[0].shape
    for axis, size in enumerate(node.outputs[0].shape):
        is_kept = axis in kept and old[kept.index(axis)] == size
        yield Link([(0, kept.index(axis))] if is_kept else [], axis)


@_rule("transpose")
def _transpose(node: Node) -> Iterator[Link]:
    order = node.eqn.params["permutation"]
    return (Link([(0, old)], new) for new, old in enumerate(order))


@_rule(*REDUCTIONS, "squeeze", "unstack")
def _without_axes(node: Node) -> Iterator[Link]:
    params = node.eqn.params
    gone = params.get("axes", params.get("dimensions", [params.get("axis")]))
    yield from (Link([(0, axis)], None) for axis in gone)
    for new, old in enumerate(_others(node.inputs[0], gone)):
        yield Link([(0, old)], new)


@_rule("stack")
def _stack(node: Node) -> Iterator[Link]:
    for old, new in enumerate(_others(node.outputs[0], [node.eqn.params["axis"]])):
        yield Link([(i, old) for i in range(len(node.inputs))], new)


@_rule("dot_general")
def _dot(node: Node) -> Iterator[Link]:
    summed, batched = node.eqn.params["dimension_numbers"]
    yield from (Link([(0, a), (1, b)], None) for a, b in zip(*summed, strict=True))
    kept = [[(0, a), (1, b)] for a, b in zip(*batched, strict=True)]
    for i, x in enumerate(node.inputs):
        kept += [[(i, axis)] for axis in _others(x, [*summed[i], *batched[i]])]
    yield from (Link(x, axis) for axis, x in enumerate(kept))


@_rule("conv_general_dilated")
def _convolution(node: Node) -> Iterator[Link]:
    images, kernel, out = node.eqn.params["dimension_numbers"]
    yield Link([(0, images[0])], out[0])
    yield Link([(1, kernel[0])], out[1])
    yield Link([(0, images[1]), (1, kernel[1])], None)
    yield from (Link([(0, a)], b) for a, b in zip(images[2:], out[2:], strict=True))


def indexed_axes(node: Node) -> Sequence[int]:
    """For each column of a gather's or a scatter's indices, the operand's axis."""
    return node.eqn.params["dimension_numbers"][2]


def _slices(node: Node, slices: Value) -> Iterator[tuple[int | None, int | None, int]]:
    """The axis of the operand and that of the indices, for each of the `slices`."""
    window, collapsed, _, ours, theirs = node.eqn.params["dimension_numbers"]
    kept = _others(node.inputs[0], [*collapsed, *ours])
    yield from ((old, None, new) for old, new in zip(kept, window, strict=True))
    batched = dict(zip(theirs, ours, strict=True))
    for axis, new in enumerate(_others(slices, window)):
        yield batched.get(axis), axis, new


@_rule("gather")
def _gather(node: Node) -> Iterator[Link]:
    for *given, new in _slices(node, node.outputs[0]):
        yield Link([(i, axis) for i, axis in enumerate(given) if axis is not None], new)
    yield from (Link([(0, a)], None) for a in node.eqn.params["dimension_numbers"][1])


@_rule(*SCATTERS)
def _scatter(node: Node) -> Iterator[Link]:
    for given in _slices(node, node.inputs[2]):
        found = [(i, axis) for i, axis in enumerate(given) if axis is not None]
        yield Link(found, given[0])
    yield from (Link([(0, a)], a) for a in node.eqn.params["dimension_numbers"][1])
