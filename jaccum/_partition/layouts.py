"""For each primitive that can treat rows one by one: when it does, and where they go.

A rule reads the equation's own parameters and shapes, and gives `None` unless it can
prove that each row of the results comes from that row alone. A primitive without a rule
gets `_as_mapped`.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax.numpy as jnp

from jaccum._jaxpr import high_level
from jaccum._partition import batching, kernels, ragged
from jaccum._partition.graph import Node, Rows, Value

ELEMENTWISE = frozenset(
    """abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh
    atanpi bessel_i0e bessel_i1e cbrt ceil clamp clz complex conj convert_element_type
    copy cos cosh cospi digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1
    floor fma fmuladd ge gt igamma igamma_grad_a igammac imag integer_pow is_finite
    layout_constraint le le_to lgamma log log1p log2 log2p1 logistic lt lt_to max min
    mul mulhi name ne neg nextafter not one_minus_square or polygamma population_count
    pow pvary real reduce_precision regularized_incomplete_beta rem reshard round rsqrt
    select_n sharding_constraint shift_left shift_right_arithmetic shift_right_logical
    sign sin sinh sinpi sqrt square stage stop_gradient sub tan tanh tanpi threefry2x32
    xor zeta polynomial xla_metadata_value""".split()  # noqa: SIM905 - a list would take a hundred lines.
)

SUMMED = Rows(0, -1)
"""Stands for a result that is the sum, over the rows, of what each gives alone."""

_Rule = Callable[[Node, int], Rows | Sequence[Rows | None] | None]
_AnyRule = TypeVar("_AnyRule", bound=_Rule)
_RULES: dict[str, _Rule] = {}


def follow(node: Node) -> Sequence[Rows | None] | None:
    """The layouts of the results. Some operand has rows."""
    total, *others = {x.fact.rows.total for x in node.operands if x.fact.rows}
    is_elementwise = node.name in ELEMENTWISE or high_level.elementwise(node.eqn)
    rule = _elementwise if is_elementwise else _RULES.get(node.name, _as_mapped)
    if others:
        return None
    if node.name in ("optimization_barrier", "device_put"):
        return [x.fact.rows for x in node.operands]
    try:
        rows = rule(node, total)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        return None  # A new JAX has given the primitive other parameters.
    if rows is None or isinstance(rows, Rows):
        return rows and [rows] * len(node.outputs)
    return rows


def _rule(*names: str) -> Callable[[_AnyRule], _AnyRule]:
    def register(rule: _AnyRule) -> _AnyRule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def common(layouts: Sequence[Rows | None]) -> Rows | None:
    """The one layout that fits all of `layouts`, if there is one."""
    if None in layouts or len({(x.total, x.axis) for x in layouts if x}) != 1:
        return None
    definite = {x for x in layouts if x and x.inner is not None}
    return None if len(definite) > 1 else next(iter(definite), layouts[0])


def _all(values: Sequence[Value]) -> Rows | None:
    return common([x.fact.rows for x in values])


def _first(node: Node, count: int = 1) -> Rows | None:
    """The layout of the first `count` operands, if no other has rows."""
    others = any(x.fact.rows for x in node.operands[count:])
    return None if others else _all(node.operands[:count])


def _moved(rows: Rows | None, removed: Sequence[int]) -> Rows | None:
    """The layout once some axes are `removed`, unless the rows' is among them."""
    if rows is None or rows.axis in removed:
        return None
    return rows._replace(axis=rows.axis - sum(a < rows.axis for a in removed))


def _elementwise(node: Node, _: int) -> Rows | None:
    rows = _all([x for x in node.operands if x.fact.rows])
    rank = len(node.outputs[0].shape)
    if rows is None or any(len(x.shape) not in (0, rank) for x in node.operands):
        return None
    shared = [x for x in node.operands if x.shape and not x.fact.rows]
    return rows if all(x.shape[rows.axis] == 1 for x in shared) else None


def _as_mapped(node: Node, _: int) -> Rows | None:
    """Linear algebra, and whatever else takes any number of leading axes."""
    rows = _all([x for x in node.operands if x.fact.rows])
    return rows if rows and batching.is_mapped(node, rows.axis) else None


_rule(kernels.NAME)(kernels.follow)


@_rule("random_bits", "random_split", "random_fold_in", "random_gamma")
def _with_keys(node: Node, total: int) -> Rows | None:
    """Other generators make an array of keys draw from its first alone."""
    key = node.operands[0]
    if "fry" not in str(key.aval.dtype) and not key.fact.keyed:
        return None
    if node.name == "random_gamma" and not key.fact.rows:
        return None  # It splits that key, once for each entry of the whole array.
    if len(node.operands) == 1:
        return _first(node)
    return _elementwise(node, total) or _as_mapped(node, total)


@_rule("bitcast_convert_type", "random_wrap", "random_unwrap", "random_seed")
def _on_last_axis(node: Node, _: int) -> Rows | None:
    rows = _first(node)
    return rows if rows and rows.axis < len(node.outputs[0].shape) else None


@_rule("broadcast_in_dim")
def _broadcast(node: Node, _: int) -> Rows | None:
    rows = _first(node)
    axes = node.eqn.params["broadcast_dimensions"]
    return rows and rows._replace(axis=axes[rows.axis])


@_rule("transpose")
def _transpose(node: Node, _: int) -> Rows | None:
    rows, order = _first(node), list(node.eqn.params["permutation"])
    return rows and rows._replace(axis=order.index(rows.axis))


@_rule("reshape")
def _reshape(node: Node, total: int) -> Rows | None:
    rows, old, new = _first(node), node.operands[0].shape, node.outputs[0].shape
    if rows is None or 0 in old:
        return None
    if (order := node.eqn.params["dimensions"]) is not None:
        rows = rows._replace(axis=list(order).index(rows.axis))
        old = tuple(old[axis] for axis in order)
    after = math.prod(old[rows.axis + 1 :])
    for inner in [rows.inner] if rows.inner else [old[rows.axis] // total, 1]:
        stride = inner * after  # How far apart two rows are, in memory.
        for axis, size in enumerate(new):
            step = math.prod(new[axis + 1 :])
            if stride % step == 0 and (step * size) % (stride * total) == 0:
                if rows.inner is None and (size, step) == (old[rows.axis], after):
                    return Rows(total, axis, None)
                return Rows(total, axis, stride // step)
    return None


@_rule("squeeze")
def _squeeze(node: Node, _: int) -> Rows | None:
    return _moved(_first(node), node.eqn.params["dimensions"])


@_rule("unstack")
def _unstack(node: Node, _: int) -> Rows | None:
    return _moved(_first(node), [node.eqn.params["axis"]])


@_rule("stack")
def _stack(node: Node, _: int) -> Rows | None:
    rows = _all(node.operands)
    return rows and rows._replace(
        axis=rows.axis + (node.eqn.params["axis"] <= rows.axis)
    )


@_rule("tile")
def _tile(node: Node, _: int) -> Rows | None:
    same_rank = len(node.operands[0].shape) == len(node.outputs[0].shape)
    return _first(node) if same_rank else None


def _in_blocks(rows: Rows, bounds: Sequence[int], total: int) -> Rows | None:
    """The layout, if all `bounds` along its axis lie between whole runs of the rows."""
    block = total * (rows.inner or 1)
    return None if any(bound % block for bound in bounds) else rows


@_rule("concatenate")
def _concatenate(node: Node, total: int) -> Rows | None:
    rows = _all(node.operands)
    if rows is None or rows.axis != node.eqn.params["dimension"]:
        return rows
    sizes = [x.shape[rows.axis] for x in node.operands]
    return _in_blocks(rows._replace(inner=rows.inner or 1), sizes, total)


@_rule("split")
def _split(node: Node, total: int) -> Rows | None:
    rows, params = _first(node), node.eqn.params
    if rows is None or rows.axis != params["axis"]:
        return rows
    return _in_blocks(rows, params["sizes"], total) if all(params["sizes"]) else None


@_rule("slice")
def _slice(node: Node, total: int) -> Rows | None:
    rows, params = _first(node), node.eqn.params
    if rows is None or (params["strides"] and params["strides"][rows.axis] != 1):
        return None
    start, limit = (params[k][rows.axis] for k in ("start_indices", "limit_indices"))
    return _in_blocks(rows, (start, limit), total) if start < limit else None


@_rule("pad")
def _pad(node: Node, total: int) -> Rows | None:
    if (rows := _first(node)) is None:
        return None
    low, high, gap = node.eqn.params["padding_config"][rows.axis]
    if gap or min(low, high) < 0:
        return None
    rows = rows._replace(inner=rows.inner or 1) if low or high else rows
    return _in_blocks(rows, (low, high), total)


@_rule("dynamic_slice")
def _dynamic_slice(node: Node, _: int) -> Rows | None:
    rows, old, new = _first(node), node.operands[0].shape, node.outputs[0].shape
    return rows if rows and old[rows.axis] == new[rows.axis] else None


@_rule("dynamic_update_slice")
def _dynamic_update_slice(node: Node, _: int) -> Rows | None:
    rows, old, new = _first(node, 2), node.operands[0].shape, node.operands[1].shape
    return rows if rows and old[rows.axis] == new[rows.axis] else None


@_rule("reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "argmax", "argmin")
@_rule("reduce_and", "reduce_or", "reduce_xor")
def _reduction(node: Node, _: int) -> Rows | None:
    kept = _moved(_first(node), node.eqn.params["axes"])
    return SUMMED if kept is None and node.name == "reduce_sum" else kept


@_rule("reduce")
def _reduce(node: Node, _: int) -> Rows | None:
    return _moved(_first(node, len(node.outputs)), node.eqn.params["dimensions"])


@_rule("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "sort", "rev", "top_k")
def _along_axis(node: Node, _: int) -> Rows | None:
    rows, params = _all(node.operands), node.eqn.params
    axes = params.get("dimensions", [params.get("axis", params.get("dimension", -1))])
    rank = len(node.operands[0].shape)
    return None if rows is None or rows.axis in [a % rank for a in axes] else rows


@_rule("approx_top_k")
def _approximate_top(node: Node, _: int) -> Rows | None:
    rows, axis = _first(node), node.eqn.params["reduction_dimension"]
    return rows if rows and rows.axis != axis % len(node.operands[0].shape) else None


@_rule("fft")
def _fft(node: Node, _: int) -> Rows | None:
    rows, count = _first(node), len(node.eqn.params["fft_lengths"])
    return rows if rows and rows.axis < len(node.operands[0].shape) - count else None


@_rule("cholesky", "eigh", "lu", "qr", "svd")
def _on_matrices(node: Node, _: int) -> Rows | None:
    rows = _all(node.operands)
    return rows if rows and rows.axis < len(node.operands[0].shape) - 2 else None


@_rule("triangular_solve")
def _triangular_solve(node: Node, total: int) -> Rows | None:
    """With one matrix for all rows, each may be one of the right-hand sides."""
    matrix, vectors = node.operands
    if matrix.fact.rows:
        return _on_matrices(node, total)
    free = len(vectors.shape) - (1 if node.eqn.params["left_side"] else 2)
    rows = vectors.fact.rows
    return rows if rows and rows.axis == free else None


@_rule("reduce_window", "reduce_window_sum", "reduce_window_max", "reduce_window_min")
@_rule("select_and_scatter", "select_and_scatter_add", "select_and_gather_add")
def _window(node: Node, _: int) -> Rows | None:
    rows, params = _all([x for x in node.operands if x.shape]), node.eqn.params
    if rows is None or any(params["padding"][rows.axis]):
        return None
    names = ("window_dimensions", "window_strides", "base_dilation", "window_dilation")
    alone = all(params[k][rows.axis] == 1 for k in names if k in params)
    return rows if alone else None


@_rule("dot_general")
def _dot(node: Node, _: int) -> Rows | None:
    summed, batched = node.eqn.params["dimension_numbers"]
    left, right = (x.fact.rows for x in node.operands[:2])
    if left and right:
        rows = common([left, right._replace(axis=left.axis)])
        if rows and (left.axis, right.axis) in zip(*summed, strict=True):
            return SUMMED
        if rows and (left.axis, right.axis) in zip(*batched, strict=True):
            return rows._replace(axis=list(batched[0]).index(left.axis))
        return None
    side = int(left is None)
    rows = _moved(left or right, [*summed[side], *batched[side]])
    # The result has the batch axes, then the left's others, then the right's.
    before = len(node.operands[0].shape) - len(summed[0]) if side else len(batched[0])
    return rows and rows._replace(axis=before + rows.axis)


def _has_own_scales(node: Node) -> bool:
    """Whether the scales of a product's two factors have the rows where those do."""
    pairs = zip(node.operands[:2], node.operands[2:], strict=True)
    return all(_all(x) or not (x[0].fact.rows or x[1].fact.rows) for x in pairs)


@_rule("scaled_dot")
def _scaled_dot(node: Node, total: int) -> Rows | None:
    rows = _dot(node, total) if _has_own_scales(node) else None
    return None if rows is SUMMED else rows


@_rule("scaled_matmul_wrapper")
def _scaled_matmul(node: Node, _: int) -> Rows | None:
    """It is `bmk,bnk->bmn`."""
    left, right = (x.fact.rows for x in node.operands[:2])
    if not _has_own_scales(node):
        return None
    if left and right:
        return _all(node.operands) if left.axis == 0 else None
    rows = left or right
    return rows._replace(axis=1 if left else 2) if rows and rows.axis == 1 else None


@_rule(ragged.NAME)
def _ragged_dot(node: Node, _: int) -> Rows | None:
    """The rows lie along the ragged axis, or each has its own groups."""
    if ragged.is_along_rows(node):
        return _first(node)
    numbers = node.eqn.params["ragged_dot_dimension_numbers"]
    (summed, _), batched = numbers.dot_dimension_numbers
    (uneven,), (left, right, sizes) = numbers.lhs_ragged_dimensions, node.operands
    ours, theirs = left.fact.rows, right.fact.rows
    if not (ours and theirs) or uneven in batched[0]:
        return None
    axis = list(zip(*batched, strict=True)).index((ours.axis, theirs.axis))
    layouts: list[Rows | None] = [x._replace(axis=axis) for x in (ours, theirs)]
    if len(sizes.shape) > 1 or sizes.fact.rows:
        layouts.append(sizes.fact.rows if len(sizes.shape) > 1 else None)
    rows = common(layouts)
    return rows and rows._replace(axis=axis + (uneven in summed))


def groups_by_row(node: Node) -> str | None:
    """The parameter that counts a convolution's groups, if each row has its own.

    That is what `vmap` makes of a convolution with a kernel for each row.
    """
    if node.name != "conv_general_dilated":
        return None
    images, kernel, _ = node.eqn.params["dimension_numbers"]
    left, right = (x.fact.rows for x in node.operands)
    if not (left and right and right.axis == kernel[0]):
        return None
    counts = {images[0]: "batch_group_count", images[1]: "feature_group_count"}
    return counts.get(left.axis)


def _grouped_convolution(node: Node, groups: int, total: int) -> int | None:
    """The result's `inner`, if no group has entries of two rows."""
    found = set[int]()
    for x in node.operands:
        if (rows := x.fact.rows) and rows.inner:
            each, rest = divmod(rows.inner * groups, x.shape[rows.axis])
            found.add(0 if rest else each)
    (each,) = found or [groups // total]
    if not each or groups % (each * total):
        return None
    features = node.eqn.params["dimension_numbers"][2][1]
    return each * node.outputs[0].shape[features] // groups


@_rule("conv_general_dilated")
def _convolution(node: Node, total: int) -> Rows | None:
    params = node.eqn.params
    images, kernel, out = params["dimension_numbers"]
    left, right = (x.fact.rows for x in node.operands)
    if groups := groups_by_row(node):
        inner = _grouped_convolution(node, params[groups], total)
        return Rows(total, out[1], inner) if inner else None
    if left and right:  # A kernel's gradient sums over the batch as over features.
        sums = (left.axis, right.axis) == (images[1], kernel[1])
        alike = common([left, right._replace(axis=left.axis)])
        return SUMMED if sums and alike and params["feature_group_count"] == 1 else None
    # Otherwise each group has to have all the rows.
    groups = params["batch_group_count"]
    if left and left.axis == images[0]:
        size, rows = node.operands[0].shape[left.axis], left._replace(axis=out[0])
    elif right and right.axis == kernel[0]:
        size, rows = node.operands[1].shape[right.axis], right._replace(axis=out[1])
        groups *= params["feature_group_count"]
    else:
        return None
    if groups == 1:
        return rows
    return _in_blocks(rows._replace(inner=rows.inner or 1), [size // groups], total)


@_rule("dot_product_attention_fwd_wrapper", "dot_product_attention_bwd_wrapper")
def _cudnn_attention(node: Node, _: int) -> Sequence[Rows] | None:
    """Its first axis is the batch. Operands that are not used have no entries."""
    query, key, value, bias, *others = node.operands
    is_shared = not bias.fact.rows and bias.shape[0] in (0, 1)
    given = [query, key, value, *[bias] * (not is_shared), *others]
    rows = _all([x for x in given if 0 not in x.shape])
    is_packed = any(0 not in x.shape for x in others[2:6])  # Offsets, and pages.
    if rows is None or rows.axis or is_packed:
        return None
    # Dropout, and a function of the scores, can tell a row's position.
    if node.eqn.params["dropout_rate"] or node.eqn.params.get("score_mod"):
        return None
    return [rows, rows, rows, SUMMED if is_shared else rows][: len(node.outputs)]


class _Indexing(NamedTuple):
    """The axes of a gather, or of a scatter, whose updates are like a gather's result.

    Attributes:
        window: The result's axes that lie within one slice of the operand.
        dropped: The operand's axes that have no axis in that slice.
        indexed: For each column of the indices, the operand's axis.
        batched: Pairs of the operand's and the indices' axes that run together.
    """

    window: Sequence[int]
    dropped: Sequence[int]
    indexed: Sequence[int]
    batched: Sequence[tuple[int, int]]


def _indexing(node: Node) -> _Indexing:
    window, collapsed, indexed, ours, theirs = node.eqn.params["dimension_numbers"]
    batched = list(zip(ours, theirs, strict=True))
    return _Indexing(window, [*collapsed, *ours], list(indexed), batched)


def own_column(node: Node) -> int | None:
    """The column of the indices that has each row's own position: `x[arange(n), y]`."""
    (operand, indices), axes = node.operands[:2], _indexing(node)
    ours, theirs = operand.fact.rows, indices.fact.rows
    if not (ours and theirs and ours.axis in {*axes.indexed} & {*axes.dropped}):
        return None
    column = axes.indexed.index(ours.axis)
    same = operand.shape[ours.axis] == indices.shape[theirs.axis]
    return column if same and indices.fact.positions & {column, -1} else None


def _slices(node: Node, shape: tuple[int, ...]) -> Rows | None:
    """The layout of what a gather reads or a scatter writes, which has `shape`."""
    (operand, indices), axes = node.operands[:2], _indexing(node)
    ours, theirs = operand.fact.rows, indices.fact.rows
    if theirs is None:
        if ours is None or (kept := _moved(ours, axes.dropped)) is None:
            return None
        axis = axes.window[kept.axis]
        whole = shape[axis] == operand.shape[ours.axis]
        return ours._replace(axis=axis) if whole else None
    if theirs.axis == len(indices.shape) - 1:
        return None
    if ours is None:
        rows = None if any(theirs.axis == a for _, a in axes.batched) else theirs
    elif (ours.axis, theirs.axis) in axes.batched or own_column(node) is not None:
        rows = common([theirs, ours._replace(axis=theirs.axis)])
    else:
        return None
    others = [axis for axis in range(len(shape)) if axis not in axes.window]
    return rows and rows._replace(axis=others[theirs.axis])


@_rule("gather")
def _gather(node: Node, _: int) -> Rows | None:
    return _slices(node, node.outputs[0].shape)


@_rule("scatter", "scatter-add", "scatter-sub", "scatter-mul")
@_rule("scatter-max", "scatter-min")
def _scatter(node: Node, _: int) -> Rows | None:
    operand, _indices, updates = node.operands
    rows = common([_slices(node, updates.shape), updates.fact.rows])
    if rows is None:
        return None
    if (ours := operand.fact.rows) is None:
        is_number = jnp.issubdtype(updates.aval.dtype, jnp.number)
        return SUMMED if node.name == "scatter-add" and is_number else None
    return ours._replace(inner=rows.inner)


_SAME_SCALE = """broadcast_in_dim convert_element_type copy cumsum device_put name neg
pvary reduce_sum reshape reshard rev sharding_constraint slice split squeeze
stop_gradient tile transpose unstack add add_any sub concatenate pad stack"""
_SUMS = frozenset(_SAME_SCALE.split())
_PICKS = {"select_n": slice(1, None), "dynamic_update_slice": slice(2)}
_PICKS |= dict.fromkeys(("dynamic_slice", "gather"), slice(1))
PRODUCTS = ("mul", "dot_general", "conv_general_dilated")
LAYERS = (*PRODUCTS[1:], ragged.NAME)


def addends(node: Node) -> Sequence[Value]:
    """The operands that the results are sums of entries of, if that is all it does."""
    if node.name in _SUMS:
        return node.operands
    if node.name == "scatter-add":
        return node.operands[::2]
    fills = node.name == "gather" and node.eqn.params["mode"].name == "FILL_OR_DROP"
    return () if fills else node.operands[_PICKS.get(node.name, slice(0))]


def is_linear_in_sums(node: Node) -> bool:
    """Whether it may run before its summed operands are complete."""
    summed = [x for x in node.operands if x.fact.summed]
    if node.name in PRODUCTS:
        return len(summed) == 1
    if node.name == "div":
        return node.outputs[0].is_inexact and not node.operands[1].fact.summed
    if node.name == "convert_element_type":
        old, new = summed[0].aval.dtype, node.outputs[0].aval.dtype
        return old == new or (node.outputs[0].is_inexact and new.itemsize > 1)
    return len(summed) == sum(x.fact.summed for x in addends(node))
