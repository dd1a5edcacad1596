"""Gradients of tables as rows, from a model that was written for dense ones.

The loss is traced, and its program is run again with a marker in place of each table.
Every look-up adds a zero array, its tap, to the rows that it read, and notes their
indices. The gradient of a tap is the gradient of those rows, so no table-sized array is
ever made.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaccum._base import mapped
from jaccum._base.arrays import vary_like
from jaccum._programs import jaxprs
from jaccum._rows.merging import join
from jaccum._rows.slices import IndexedSlices


@dataclasses.dataclass(frozen=True)
class _Table:
    """The marker. Casts wait for the look-up, so that they cost rows, not a table."""

    name: str
    array: Array
    casts: tuple[Any, ...] = ()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Read:
    """One look-up. Each enclosing scan adds a leading axis to its arrays."""

    table: str = dataclasses.field(metadata={"static": True})
    indices: Array
    rows: Array


# Taps and reads are dicts by the equation's position, nested as the programs are.
_ByEquation = dict[int, Any]


def _is_read(x: Any) -> bool:
    return isinstance(x, _Read)


def value_and_grad(
    fun: Callable[[dict[str, Array], Any], tuple[Array, Any]],
    tables: dict[str, Array],
    dense: Any,
) -> tuple[Any, dict[str, IndexedSlices], Any]:
    """Differentiates `loss, aux = fun(tables, dense)`, where `tables` is by name.

    Returns:
        `aux`, the gradients of the tables as rows, and the gradient of `dense`.
    """
    program, structure = jaxprs.trace(fun, tables, dense)
    markers = [_Table(name, tables[name]) for name in sorted(tables)]

    def tapped(taps: _ByEquation, dense: Any) -> tuple[Array, Any]:
        outputs, reads = _run(program, markers + jax.tree.leaves(dense), taps)
        loss, aux = structure.unflatten(_no_tables(outputs, "the function's result"))
        return loss, (aux, reads)

    _, (_, reads) = jax.eval_shape(tapped, {}, dense)
    # `zeros_like` keeps the axes that the rows vary over. A tap that did not vary would
    # get the sum of all replicas' gradients, which belong to different rows.
    taps = jax.tree.map(lambda read: jnp.zeros_like(read.rows), reads, is_leaf=_is_read)
    (by_tap, dense_grads), (aux, reads) = jax.grad(tapped, (0, 1), has_aux=True)(
        taps, dense
    )
    found = list(
        zip(jax.tree.leaves(reads, _is_read), jax.tree.leaves(by_tap), strict=True)
    )
    grads = {
        name: _table_grad(table, [(r.indices, g) for r, g in found if r.table == name])
        for name, table in tables.items()
    }
    return aux, grads, dense_grads


def _table_grad(table: Array, parts: list[tuple[Array, Array]]) -> IndexedSlices:
    none = jnp.zeros(0, jnp.int32), jnp.zeros(0, table.dtype)
    slices = [IndexedSlices(g, i, table.shape) for i, g in (none, *parts)]
    grad = join(slices, table.shape)
    # Under `shard_map`'s checks, a replicated table gets all replicas' gradients.
    shared = mapped.varying(grad) - mapped.varying(table)
    grad = mapped.concatenate(grad, tuple(sorted(shared, key=str)))
    return mapped.vary(grad, mapped.varying(table))


def _run(
    program: jaxprs.Program, args: Sequence[Any], taps: _ByEquation
) -> tuple[list[Any], _ByEquation]:
    env = {**program.constants, **dict(zip(program.inputs, args, strict=True))}
    reads = {}
    for position, eqn in enumerate(program.equations):
        inputs = [jaxprs.read(env, atom) for atom in eqn.invars]
        if any(isinstance(x, _Table) for x in inputs):
            outputs, reads[position] = _use_table(eqn, inputs, taps.get(position))
        else:
            outputs = jaxprs.bind(eqn, inputs)
        env.update(zip(eqn.outvars, outputs, strict=True))
    return [jaxprs.read(env, atom) for atom in program.outputs], reads


def _use_table(eqn: Any, inputs: list[Any], tap: Any) -> tuple[list[Any], Any]:
    if jaxprs.is_call(eqn):
        return _run(jaxprs.body(eqn), inputs, tap or {})
    if (options := jaxprs.remat_options(eqn)) is not None:
        return _remat(jaxprs.body(eqn), options, inputs, tap or {})
    if scan := jaxprs.as_scan(eqn):
        return _scan(jaxprs.body(eqn), scan, inputs, tap or {})
    table, *rest = inputs
    _no_tables(rest, f"`{jaxprs.name(eqn)}`")
    if jaxprs.is_identity(eqn) and not rest:
        (array,) = jaxprs.bind(eqn, [table.array])
        return [dataclasses.replace(table, array=array)], None
    if (dtype := jaxprs.float_cast(eqn)) is not None:
        return [dataclasses.replace(table, casts=(*table.casts, dtype))], None
    lookup = jaxprs.as_lookup(eqn, inputs)
    if lookup is None:
        _refuse(table, f"`{jaxprs.name(eqn)}`")
    (out,) = jaxprs.bind(eqn, [table.array, *rest])
    last = tuple(range(out.ndim - len(lookup.row_axes), out.ndim))
    rows = jnp.moveaxis(jaxprs.outside(out), lookup.row_axes, last)
    if tap is not None:
        out = jaxprs.add_inside(eqn, out, jnp.moveaxis(tap, last, lookup.row_axes))
    with jaxprs.context(eqn):
        for dtype in table.casts:
            out = out.astype(dtype)
    return [out], _Read(table.name, vary_like(lookup.indices, rows), rows)


def _remat(
    body: jaxprs.Program, options: Any, inputs: list[Any], taps: _ByEquation
) -> tuple[list[Any], _ByEquation]:
    tables = {}  # NNX returns a module's state, tables and all.

    def run() -> Any:
        outputs, reads = _run(body, inputs, taps)
        tables.update((i, x) for i, x in enumerate(outputs) if isinstance(x, _Table))
        return [x.array if isinstance(x, _Table) else x for x in outputs], reads

    outputs, reads = jax.checkpoint(run, **options)()
    for i, table in tables.items():
        outputs[i] = dataclasses.replace(table, array=outputs[i])
    return outputs, reads


def _scan(
    body: jaxprs.Program, scan: jaxprs.Scan, inputs: list[Any], taps: Any
) -> tuple[list[Any], _ByEquation]:
    consts = inputs[: scan.num_consts]
    moving = _no_tables(inputs[scan.num_consts :], "the carry or `xs` of a `scan`")

    def step(carry: list[Any], sliced: Any) -> Any:
        xs, taps = sliced
        outputs, reads = _run(body, [*consts, *carry, *xs], taps)
        _no_tables(outputs, "the result of a `scan`")
        return outputs[: scan.num_carry], (outputs[scan.num_carry :], reads)

    carry, xs = moving[: scan.num_carry], moving[scan.num_carry :]
    carry, (ys, reads) = lax.scan(step, carry, (xs, taps), **scan.options)
    return [*carry, *ys], reads


def _no_tables(values: list[Any], where: str) -> list[Any]:
    for value in values:
        if isinstance(value, _Table):
            _refuse(value, where)
    return values


def _refuse(table: _Table, where: str) -> NoReturn:
    raise ValueError(
        f"{table.name} is marked sparse, but is used in {where}, which is not a "
        "look-up of whole rows. Read it only as `table[ids]` or "
        "`jnp.take(table, ids, axis=0)`, outside any `cond` or `while_loop`; or, for a "
        "tied output layer or a penalty on the table, leave it out of `sparse`."
    )
