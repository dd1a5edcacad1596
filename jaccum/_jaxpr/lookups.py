"""Gradients of tables as rows, from a model that was written for dense ones.

The loss is traced, and its program is run again with a marker in place of each table.
Every look-up adds a zero array, its tap, to the rows that it read, and notes their
indices. The gradient of a tap is the gradient of those rows, so no table-sized array is
ever made.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaccum._base import mapped
from jaccum._base.arrays import vary_like
from jaccum._base.types import PyTree, Tree
from jaccum._jaxpr import jaxprs, primitives
from jaccum._jaxpr.jaxprs import Equation
from jaccum._rows.merging import join
from jaccum._rows.slices import IndexedSlices


@dataclasses.dataclass(frozen=True)
class _Table:
    """The marker. Casts wait for the look-up, so that they cost rows, not a table."""

    name: str
    array: Array
    casts: tuple[np.dtype, ...] = ()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Read:
    """One look-up. Each enclosing scan adds a leading axis to its arrays."""

    table: str = dataclasses.field(metadata={"static": True})
    indices: Array
    rows: Array


_Aux = TypeVar("_Aux")
_Value = Array | _Table
# Taps and reads are dicts by the equation's position, nested as the programs are.
_ByEquation = dict[int, PyTree]


def _is_read(x: object) -> bool:
    return isinstance(x, _Read)


def vjp(
    fun: Callable[[dict[str, Array], Tree], tuple[object, _Aux]],
    tables: dict[str, Array],
    dense: Tree,
) -> tuple[Callable[[object], tuple[dict[str, IndexedSlices], Tree]], _Aux]:
    """Differentiates `result, aux = fun(tables, dense)`, where `tables` is by name.

    Returns:
        A function from the result's cotangent to the gradients of the tables, as rows,
        and of `dense`; and `aux`.
    """
    if not tables:
        return jax.vjp(fun, tables, dense, has_aux=True)[1:]
    program, structure = jaxprs.trace(fun, tables, dense)
    markers = [_Table(name, tables[name]) for name in sorted(tables)]

    def tapped(
        taps: _ByEquation, dense: Tree
    ) -> tuple[object, tuple[_Aux, _ByEquation]]:
        outputs, reads = _run(program, markers + jax.tree.leaves(dense), taps)
        result, aux = structure.unflatten(_no_tables(outputs, "the function's result"))
        return result, (aux, reads)

    _, (_, reads) = jax.eval_shape(tapped, {}, dense)
    # `zeros_like` keeps the axes that the rows vary over. A tap that did not vary would
    # get the sum of all replicas' gradients, which belong to different rows.
    taps = jax.tree.map(lambda read: jnp.zeros_like(read.rows), reads, is_leaf=_is_read)
    _, pull_back, (aux, reads) = jax.vjp(tapped, taps, dense, has_aux=True)

    def gradients(cotangent: object) -> tuple[dict[str, IndexedSlices], Tree]:
        by_tap, dense_grads = pull_back(cotangent)
        parts = {name: [] for name in tables}
        found = jax.tree.leaves(reads, _is_read), jax.tree.leaves(by_tap)
        for read, grad in zip(*found, strict=True):
            parts[read.table].append((read.indices, grad))
        return {k: _table_grad(tables[k], parts[k]) for k in tables}, dense_grads

    return gradients, aux


def _table_grad(table: Array, parts: list[tuple[Array, Array]]) -> IndexedSlices:
    none = jnp.zeros(0, jnp.int32), jnp.zeros(0, table.dtype)
    slices = [IndexedSlices(g, i, table.shape) for i, g in (none, *parts)]
    grad = join(slices, table.shape)
    # Under `shard_map`'s checks, a replicated table gets all replicas' gradients.
    shared = mapped.varying(grad) - mapped.varying(table)
    grad = mapped.concatenate(grad, tuple(sorted(shared, key=str)))
    return mapped.vary(grad, mapped.varying(table))


def _run(
    program: jaxprs.Program, args: Sequence[_Value], taps: _ByEquation
) -> tuple[Sequence[_Value], _ByEquation]:
    env: dict[jaxprs.Variable, _Value] = {**program.constants}
    env.update(zip(program.inputs, args, strict=True))
    reads, positions = {}, itertools.count()

    def step(eqn: Equation, inputs: list[_Value]) -> Sequence[_Value]:
        position = next(positions)
        if not any(isinstance(x, _Table) for x in inputs):
            return jaxprs.bind(eqn, cast(list[Array], inputs))
        outputs, reads[position] = _use_table(eqn, inputs, taps.get(position))
        return outputs

    jaxprs.evaluate(program.equations, env, step)
    return [jaxprs.read(env, atom) for atom in program.outputs], reads


def _use_table(
    eqn: Equation, inputs: list[_Value], tap: PyTree
) -> tuple[Sequence[_Value], PyTree]:
    if jaxprs.is_call(eqn):
        return _run(jaxprs.body(eqn), inputs, tap or {})
    if (options := jaxprs.remat_options(eqn)) is not None:
        return _remat(jaxprs.body(eqn), options, inputs, tap or {})
    if scan := jaxprs.as_scan(eqn):
        return _scan(jaxprs.body(eqn), scan, inputs, tap or {})
    table = cast(_Table, inputs[0])
    rest = _no_tables(inputs[1:], f"`{jaxprs.name(eqn)}`")
    if primitives.is_identity(eqn) and not rest:
        (array,) = jaxprs.bind(eqn, [table.array])
        return [dataclasses.replace(table, array=array)], None
    if (dtype := primitives.float_cast(eqn)) is not None:
        return [dataclasses.replace(table, casts=(*table.casts, dtype))], None
    lookup = primitives.as_lookup(eqn, [table.array, *rest])
    if lookup is None:
        _refuse(table, f"`{jaxprs.name(eqn)}`")
    (out,) = jaxprs.bind(eqn, [table.array, *rest])
    last = tuple(range(out.ndim - len(lookup.row_axes), out.ndim))
    rows = jnp.moveaxis(primitives.outside(out), lookup.row_axes, last)
    if tap is not None:
        out = primitives.add_inside(eqn, out, jnp.moveaxis(tap, last, lookup.row_axes))
    with jaxprs.context(eqn):
        for dtype in table.casts:
            out = out.astype(dtype)
    return [out], _Read(table.name, vary_like(lookup.indices, rows), rows)


def _remat(
    body: jaxprs.Program,
    options: dict[str, Any],
    inputs: list[_Value],
    taps: _ByEquation,
) -> tuple[Sequence[_Value], _ByEquation]:
    tables = {}  # NNX returns a module's state, tables and all.

    def run() -> PyTree:
        outputs, reads = _run(body, inputs, taps)
        tables.update((i, x) for i, x in enumerate(outputs) if isinstance(x, _Table))
        return [x.array if isinstance(x, _Table) else x for x in outputs], reads

    outputs, reads = jax.checkpoint(run, **options)()
    for i, table in tables.items():
        outputs[i] = dataclasses.replace(table, array=outputs[i])
    return outputs, reads


def _scan(
    body: jaxprs.Program, scan: jaxprs.Scan, inputs: list[_Value], taps: _ByEquation
) -> tuple[Sequence[_Value], _ByEquation]:
    consts = inputs[: scan.num_consts]
    moving = _no_tables(inputs[scan.num_consts :], "the carry or `xs` of a `scan`")

    def step(
        carry: list[Array], sliced: tuple[list[Array], _ByEquation]
    ) -> tuple[list[Array], tuple[list[Array], _ByEquation]]:
        xs, taps = sliced
        results, reads = _run(body, [*consts, *carry, *xs], taps)
        outputs = _no_tables(results, "the result of a `scan`")
        return outputs[: scan.num_carry], (outputs[scan.num_carry :], reads)

    carry, xs = moving[: scan.num_carry], moving[scan.num_carry :]
    carry, (ys, reads) = lax.scan(step, carry, (xs, taps), **scan.options)
    return [*carry, *ys], reads


def _no_tables(values: Sequence[_Value], where: str) -> list[Array]:
    for value in values:
        if isinstance(value, _Table):
            _refuse(value, where)
    return cast(list[Array], list(values))


def _refuse(table: _Table, where: str) -> NoReturn:
    raise ValueError(
        f"{table.name} is marked sparse, but is used in {where}, which is not a "
        "look-up of whole rows. Read it only as `table[ids]` or "
        "`jnp.take(table, ids, axis=0)`, outside any `cond` or `while_loop`; or, for a "
        "tied output layer or a penalty on the table, leave it out of `sparse`."
    )
