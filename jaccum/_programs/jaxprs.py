"""All that jaccum knows about JAX's primitives and jaxprs.

Their names and parameters are not stable, so nothing else may read them. Only `sparse=`
and `lazy` call into this file, and importing it touches none of them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaccum._base.arrays import replicate
from jaccum._rows.slices import widen

# These give back their operand's values, and change at most its placement or label.
_IDENTITIES = {"copy", "device_put", "name", "pvary", "reshard", "sharding_constraint"}
# These keep an axis and still move values along it, under the parameter given.
_ALONG_AXIS = {
    **dict.fromkeys(("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"), "axis"),
    "sort": "dimension",
    "rev": "dimensions",
}


class Program(NamedTuple):
    """A jaxpr, whether it came open or closed."""

    inputs: Sequence[Any]
    equations: Sequence[Any]
    outputs: Sequence[Any]
    constants: dict[Any, Any]


def program(jaxpr: Any) -> Program:
    consts = getattr(jaxpr, "consts", ())
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    constants = dict(zip(jaxpr.constvars, consts, strict=False))
    return Program(jaxpr.invars, jaxpr.eqns, jaxpr.outvars, constants)


def trace(fun: Callable[..., Any], *args: Any) -> tuple[Program, Any]:
    """Returns the program of `fun`, and the structure of its result."""
    jaxpr, result = jax.make_jaxpr(fun, return_shape=True)(*args)
    return program(jaxpr), jax.tree.structure(result)


def is_literal(atom: Any) -> bool:
    return hasattr(atom, "val")


def read(env: dict[Any, Any], atom: Any) -> Any:
    return atom.val if is_literal(atom) else env[atom]


def name(eqn: Any) -> str:
    return eqn.primitive.name


def context(eqn: Any) -> Any:
    """The mesh and the other settings that `eqn` was traced under."""
    return eqn.ctx.manager


def bind(eqn: Any, args: Sequence[Any]) -> list[Any]:
    """Runs one equation."""
    with context(eqn):
        out = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return list(out) if eqn.primitive.multiple_results else [out]


def outside(x: Array) -> Array:
    """Retypes an equation's operand or result for the caller's mesh.

    On an Explicit mesh, JAX 0.10 runs a look-up with `out_sharding` under Auto axes.
    """
    mesh, own = jax.sharding.get_abstract_mesh(), jax.typeof(x).sharding.mesh
    retyped = mesh.explicit_axes and own.auto_axes != mesh.auto_axes
    return jax.sharding.reshard(x, jax.P()) if retyped else x


def add_inside(eqn: Any, out: Array, term: Array) -> Array:
    """Adds `term`, which has the type of `outside(out)`, to the result of `eqn`."""
    sharding = jax.typeof(out).sharding
    with context(eqn):
        if sharding.mesh.auto_axes != jax.typeof(term).sharding.mesh.auto_axes:
            term = jax.sharding.reshard(term, sharding)
        return out + term


def subprograms(eqn: Any) -> list[Program]:
    from jax.extend.core import jaxprs_in_params

    return [program(jaxpr) for jaxpr in jaxprs_in_params(eqn.params)]


def body(eqn: Any) -> Program:
    (jaxpr,) = (eqn.params[k] for k in ("jaxpr", "call_jaxpr") if k in eqn.params)
    return program(jaxpr)


def is_call(eqn: Any) -> bool:
    return name(eqn) in ("jit", "closed_call", "eval_jaxpr")


def is_branch(eqn: Any) -> bool:
    return name(eqn) == "cond"


def is_identity(eqn: Any) -> bool:
    return name(eqn) in _IDENTITIES


def float_cast(eqn: Any) -> Any:
    """The dtype that `eqn` casts to, if it is a cast to a floating-point dtype."""
    if name(eqn) != "convert_element_type":
        return None
    dtype = eqn.params["new_dtype"]
    return dtype if jnp.issubdtype(dtype, jnp.inexact) else None


def remat_options(eqn: Any) -> dict[str, Any] | None:
    """The keywords of the `jax.checkpoint` that made `eqn`, if one did."""
    if name(eqn) not in ("remat2", "checkpoint"):
        return None
    return {
        "policy": eqn.params["policy"],
        "prevent_cse": eqn.params["prevent_cse"] is not False,
    }


class Scan(NamedTuple):
    num_consts: int
    num_carry: int
    options: dict[str, Any]


def as_scan(eqn: Any) -> Scan | None:
    if name(eqn) != "scan":
        return None
    # The parameters that hold these counts differ between versions. Ranks do not: only
    # what is scanned over has one axis more outside the loop than inside.
    inner = body(eqn)

    def unscanned(outside: Sequence[Any], inside: Sequence[Any]) -> int:
        pairs = zip(outside, inside, strict=True)
        return sum(a.aval.ndim == b.aval.ndim for a, b in pairs)

    num_carry = unscanned(eqn.outvars, inner.outputs)
    options = {k: eqn.params[k] for k in ("length", "reverse", "unroll")}
    return Scan(unscanned(eqn.invars, inner.inputs) - num_carry, num_carry, options)


class Lookup(NamedTuple):
    """The rows that an equation reads.

    Attributes:
        indices: Flat. Rows that get no gradient are padding.
        row_axes: The axes of the result that lie within one slice of the table. With
            these moved last, the result reshapes to one row for each index.
    """

    indices: Array
    row_axes: tuple[int, ...]


def as_lookup(eqn: Any, args: Sequence[Any]) -> Lookup | None:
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


def _gather(shape: tuple[int, ...], params: Any, starts: Any) -> Lookup | None:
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


def axes_traversed(eqn: Any) -> tuple[int, ...]:
    """The axes along which `eqn` moves values without changing the shape."""
    if name(eqn) not in _ALONG_AXIS:
        return ()
    axes = eqn.params[_ALONG_AXIS[name(eqn)]]
    return tuple(axes) if isinstance(axes, Sequence) else (axes,)
