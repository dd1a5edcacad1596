"""What JAX's primitives do to arrays: which read rows, and which only move values.

Their names and parameters are not stable, so only this package reads them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaccum._base.arrays import explicit_sharding, replicate
from jaccum._jaxpr.jaxprs import Equation, Variable, context, name
from jaccum._rows.slices import widen

Product = Callable[[Array, Array, DTypeLike], Array]

# These give back their operand's values, and change at most its placement or label.
_IDENTITIES = {"copy", "device_put", "name", "pvary", "reshard", "sharding_constraint"}


def is_identity(eqn: Equation) -> bool:
    return name(eqn) in _IDENTITIES and len(eqn.invars) == 1


def is_constraint(eqn: Equation) -> bool:
    return name(eqn) == "sharding_constraint"


def float_cast(eqn: Equation) -> np.dtype | None:
    """The dtype that `eqn` casts to, if it is a cast to a floating-point dtype."""
    if name(eqn) != "convert_element_type":
        return None
    dtype = eqn.params["new_dtype"]
    return dtype if jnp.issubdtype(dtype, jnp.inexact) else None


def is_addition(eqn: Equation) -> bool:
    shapes = {x.aval.shape for x in eqn.invars} if "add" in name(eqn) else ()
    return name(eqn) in ("add", "add_any") and len(shapes) == 1


def permutation(eqn: Equation) -> tuple[int, ...] | None:
    return tuple(eqn.params["permutation"]) if name(eqn) == "transpose" else None


def is_reshape(eqn: Equation) -> bool:
    if name(eqn) not in ("reshape", "squeeze", "broadcast_in_dim"):
        return False
    same_size = eqn.invars[0].aval.size == eqn.outvars[0].aval.size
    return same_size and not (name(eqn) == "reshape" and eqn.params["dimensions"])


def rearranges(eqn: Equation) -> bool:
    """Whether `eqn` only moves all of an array, or one layer of a stack of them."""
    if name(eqn) == "slice":
        return eqn.outvars[0].aval.shape[:1] == (1,)
    moves = ("transpose", "split", "unstack", "reshard", "sharding_constraint")
    return name(eqn) in moves or is_reshape(eqn)


def spreads(eqn: Equation) -> bool:
    """Whether `eqn` gives zeros for zeros, from one operand."""
    named = name(eqn) in ("broadcast_in_dim", "convert_element_type")
    return named or is_identity(eqn)


class Block(NamedTuple):
    """Where an operand lies in a result that is otherwise zero, or other operands.

    Attributes:
        starts: Its offset, for each axis of the result along which it is only a part.
        new_axis: The axis of the result that it lacks, if there is one.
    """

    operand: Variable
    starts: dict[int, int]
    new_axis: int | None = None


def blocks(eqn: Equation, is_zero: Callable[[Variable], bool]) -> list[Block] | None:
    """Recognizes the gradients of static slices, of `split` and of `unstack`."""
    operands, params = eqn.invars, eqn.params
    if name(eqn) == "pad" and is_zero(operands[1]):
        padding = params["padding_config"]
        if all(low >= 0 and high >= 0 and not gap for low, high, gap in padding):
            starts = {axis: p[0] for axis, p in enumerate(padding) if any(p)}
            return [Block(operands[0], starts)]
    if name(eqn) == "stack":
        axis = params["axis"]
        return [Block(x, {axis: i}, axis) for i, x in enumerate(operands)]
    if name(eqn) == "concatenate":
        axis = params["dimension"]
        sizes = [x.aval.shape[axis] for x in operands]
        return [Block(x, {axis: sum(sizes[:i])}) for i, x in enumerate(operands)]
    return None


def is_update(eqn: Equation) -> bool:
    """Whether `eqn` writes its second operand into its first, at the indices after."""
    return name(eqn) == "dynamic_update_slice"


def as_scatter_add(eqn: Equation) -> Callable[[Array, Array, Array], Array] | None:
    """`eqn` as a function of `(operand, indices, updates)` of any dtype."""
    if name(eqn) != "scatter-add":
        return None
    names = ("dimension_numbers", "indices_are_sorted", "unique_indices", "mode")
    return jax.tree_util.Partial(lax.scatter_add, **{k: eqn.params[k] for k in names})


def sums_products(eqn: Equation) -> bool:
    """Whether `eqn` sums over a batch, and gives zeros if its floats are all zero."""
    products = ("dot_general", "conv_general_dilated", "ragged_dot_general")
    return name(eqn) in (*products, "reduce_sum", "scatter-add")


def as_product(eqn: Equation) -> Product | None:
    """`eqn` as a function of two operands and the dtype of the result."""
    if name(eqn) != "dot_general":
        return None
    names = ("dimension_numbers", "precision", "out_sharding")
    options = {k: eqn.params[k] for k in names}
    if not isinstance(options["precision"], tuple | None):  # An algorithm sets dtypes.
        return None
    return lambda a, b, dtype: lax.dot_general(
        a, b, preferred_element_type=dtype, **options
    )


def as_flat_product(eqn: Equation) -> Product | None:
    """`as_product`, with the axes that it sums over merged into one.

    XLA's CPU back end would merge them itself, by transposing both operands. That takes
    up to 40% of the product's time. `test_a_cpu_transposes_no_cotangent` notices.
    """
    summed, batched = eqn.params["dimension_numbers"]
    if len(summed[0]) < 2 or batched[0] or explicit_sharding(eqn.outvars[0].aval):
        return None

    def flatten(x: Array, axes: Sequence[int]) -> Array:
        x = jnp.moveaxis(x, axes, range(len(axes)))
        return x.reshape(math.prod(x.shape[: len(axes)]), *x.shape[len(axes) :])

    numbers = {"dimension_numbers": (((0,), (0,)), batched)}
    product = as_product(eqn.replace(params=eqn.params | numbers))
    return product and (
        lambda a, b, dtype: product(flatten(a, summed[0]), flatten(b, summed[1]), dtype)
    )


def outside(x: Array) -> Array:
    """Retypes an equation's operand or result for the caller's mesh.

    On an Explicit mesh, JAX 0.10 runs a look-up with `out_sharding` under Auto axes.
    """
    mesh, own = jax.sharding.get_abstract_mesh(), jax.typeof(x).sharding.mesh
    retyped = mesh.explicit_axes and own.auto_axes != mesh.auto_axes
    return jax.sharding.reshard(x, jax.P()) if retyped else x


def add_inside(eqn: Equation, out: Array, term: Array) -> Array:
    """Adds `term`, which has the type of `outside(out)`, to the result of `eqn`."""
    sharding = jax.typeof(out).sharding
    with context(eqn):
        if sharding.mesh.auto_axes != jax.typeof(term).sharding.mesh.auto_axes:
            term = jax.sharding.reshard(term, sharding)
        return out + term


class Lookup(NamedTuple):
    """The rows that an equation reads.

    Attributes:
        indices: Flat. Rows that get no gradient are padding.
        row_axes: The axes of the result that lie within one slice of the table. With
            these moved last, the result reshapes to one row for each index.
    """

    indices: Array
    row_axes: tuple[int, ...]


def as_lookup(eqn: Equation, args: Sequence[Array]) -> Lookup | None:
    """Recognizes an equation that reads whole rows of its first operand."""
    shape, params = eqn.invars[0].aval.shape, eqn.params
    if name(eqn) == "gather":
        return _gather(shape, params, outside(args[1]))
    if name(eqn) == "broadcast_in_dim":  # How Flax reads a table of one row.
        out, row_rank = eqn.outvars[0].aval.shape, len(shape) - 1
        split = len(out) - row_rank
        aligned = tuple(params["broadcast_dimensions"][1:]) == tuple(
            range(split, len(out))
        )
        if shape[0] == 1 and aligned and out[split:] == shape[1:]:
            return Lookup(jnp.zeros(math.prod(out[:split]), jnp.int32), ())
    if name(eqn) not in ("slice", "dynamic_slice"):
        return None
    length, *row = eqn.outvars[0].aval.shape
    if tuple(row) != shape[1:]:
        return None
    if name(eqn) == "slice":
        start, stride = params["start_indices"][0], (params["strides"] or (1,))[0]
    else:
        start, stride = jnp.clip(widen(outside(args[1])), 0, shape[0] - length), 1
    offsets = stride * jnp.arange(length, dtype=jnp.int32)
    return Lookup(jnp.astype(start, jnp.int32) + offsets, ())


def _gather(
    shape: tuple[int, ...], params: dict[str, Any], starts: Array
) -> Lookup | None:
    numbers, sizes = params["dimension_numbers"], tuple(params["slice_sizes"])
    mapped = numbers.start_index_map
    if sizes[1:] != shape[1:] or numbers.operand_batching_dims or 0 not in mapped:
        return None
    starts = replicate(widen(starts)).reshape(-1, len(mapped))
    limits = jnp.array([shape[axis] - sizes[axis] for axis in mapped], starts.dtype)
    clipped = jnp.clip(starts, 0, limits[None])
    first = clipped[:, mapped.index(0), None].astype(jnp.int32)
    indices = first + jnp.arange(sizes[0], dtype=jnp.int32)[None]
    if params["mode"] != lax.GatherScatterMode.CLIP:
        # In every other mode, the gradient's scatter drops what is out of range.
        inside = jnp.all(starts == clipped, axis=1, keepdims=True)
        indices = jnp.where(inside, indices, shape[0])
    return Lookup(indices.reshape(-1), tuple(numbers.offset_dims))
