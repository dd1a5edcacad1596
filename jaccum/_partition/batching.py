"""A rule for primitives that have none: what `vmap` makes is row by row."""

import functools
import itertools
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

import jax
from jax import Array, lax

from jaccum._jaxpr import jaxprs
from jaccum._partition.graph import Node

if TYPE_CHECKING:
    from jax.extend.core import Primitive

# JAX's own, which it makes but does not export.
_UNEXPORTED = frozenset(
    """cholesky_update geqp3 geqrf hessenberg householder_product ormqr random_clone
    lu_pivots_to_permutation random_gamma_grad random_poisson symmetric_product
    tridiagonal""".split()  # noqa: SIM905 - as short as the other lists of names.
)


@functools.cache
def _exported() -> frozenset[object]:
    from jax.extend.core import Primitive, primitives

    names = (vars(x).values() for x in (lax, lax.linalg, primitives))
    return frozenset(x for x in itertools.chain(*names) if isinstance(x, Primitive))


def is_trusted(primitive: "Primitive") -> bool:
    """Whether it is JAX's own, and so refuses an operand with too few axes.

    Another library's may normalize a vector, accept a scalar while it is traced, and be
    batched as if it were elementwise.
    """
    return primitive in _exported() or primitive.name in _UNEXPORTED


def is_mapped(node: Node, axis: int) -> bool:
    """Whether `vmap` makes this very equation of one entry along `axis`, at any size.

    It maps the operands that have rows, and the axes before `axis` too.
    """
    eqn = node.eqn
    if not is_trusted(eqn.primitive) or jaxprs.subprograms(eqn):
        return False
    keys = (x for x in node.operands if "key<" in str(x.aval.dtype))
    if not all("fry" in str(x.aval.dtype) for x in keys):
        return (
            False  # Other generators make an array of keys draw from its first alone.
        )
    types = tuple(jax.ShapeDtypeStruct(x.shape, x.aval.dtype) for x in node.operands)
    axes = tuple(0 if x.fact.rows else None for x in node.operands)
    return _is_mapped(eqn.primitive, tuple(eqn.params.items()), types, axes, axis)


@functools.lru_cache(maxsize=1024)
def _is_mapped(
    primitive: "Primitive",
    params: tuple[tuple[str, Hashable], ...],
    types: tuple[jax.ShapeDtypeStruct, ...],
    in_axes: tuple[int | None, ...],
    axis: int,
) -> bool:
    def one_entry(*args: Array) -> list[Array]:
        return jax.tree.leaves(primitive.bind(*args, **dict(params)))

    def larger(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return x.update(shape=[n + (a == axis) for a, n in enumerate(x.shape)])

    def entry(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return x.update(shape=x.shape[axis + 1 :])

    def trace(
        fun: Callable[..., list[Array]],
        change: Callable[[jax.ShapeDtypeStruct], jax.ShapeDtypeStruct],
    ) -> jaxprs.Program:
        pairs = zip(types, in_axes, strict=True)
        return jaxprs.trace(fun, *(x if a is None else change(x) for x, a in pairs))[0]

    def is_same(program: jaxprs.Program) -> bool:
        found = [
            (x.primitive, x.params, x.invars, x.outvars) for x in program.equations
        ]
        return found == [
            (primitive, dict(params), [*program.inputs], [*program.outputs])
        ]

    mapped = one_entry
    for _ in range(axis + 1):
        mapped = jax.vmap(mapped, in_axes)
    try:
        trace(one_entry, entry)  # `vmap` itself never checks that an entry will do.
        return is_same(trace(mapped, lambda x: x)) and is_same(trace(mapped, larger))
    except Exception:  # It needs that axis, or has no batching rule.
        return False
