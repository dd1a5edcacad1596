"""Tracing `fun` for the whole batch, and for another size to see what grows with it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax.core import ShapedArray

from jaccum._base import checks, jit, mapped
from jaccum._base.types import Axes, PyTree, Shaped
from jaccum._call.call import Call, Change, Inputs
from jaccum._jaxpr import jaxprs
from jaccum._loop.tracing import trace_with_changes
from jaccum._partition import graph
from jaccum._partition.graph import Graph
from jaccum._partition.proof import Proof


class Trace(NamedTuple):
    """`fun`'s program, whose inputs are the leaves of `Inputs`.

    Attributes:
        changed: The name of an argument that `fun` has changed in place, if any.
    """

    graph: Graph
    unflatten: Callable[[Sequence[object]], object]
    changed: str | None

    def result(self, leaves: Sequence[object]) -> PyTree:
        return jit.reveal(self.unflatten(leaves))


def run(call: Call, inputs: Inputs) -> tuple[PyTree, list[Change]]:
    """`call.run` on the whole batch, as the only replica if `fun` has collectives."""
    try:
        return call.run(inputs)
    except NameError:
        if not call.replicas.unbound:
            raise

    def alone(axes: Axes) -> object:
        if not axes:
            return jit.hide(call.run(inputs)[0], checks.is_array)
        one = jax.vmap(lambda: alone(axes[1:]), axis_name=axes[0], axis_size=1)
        return jax.tree.map(lambda x: x[0], one())

    return jit.reveal(alone(call.replicas.unbound)), []


def trace(call: Call, types: Inputs) -> Trace:
    def hidden(inputs: Inputs) -> tuple[object, list[Change]]:
        returned, changes = run(call, inputs)
        return jit.hide(returned, checks.is_array), changes

    program, structure, changed = trace_with_changes(jaxprs.trace, hidden, types)
    return Trace(graph.build(program), structure.unflatten, changed)


def trace_microbatch(call: Call, types: Inputs) -> Graph:
    """The trace in which to find the code inside `rowwise`."""
    try:
        return trace(call, types).graph
    except (TypeError, ValueError, IndexError, AssertionError) as error:
        error.add_note(
            "Code inside `jaccum.rowwise()` is taken from a trace of `fun` for a "
            f"microbatch, here of {types.rows[0].shape[call.row_axes[0]]} rows. Choose "
            "a `microbatch_size` for which all of `fun` can be traced, the last "
            "microbatch too."
        )
        raise


def is_split(call: Call) -> bool:
    size = call.settings.microbatch_size or call.num_rows
    return size < call.num_rows or call.replicas.count(call.replicas.mapped) > 1


def with_rows(call: Call, types: Inputs, count: int) -> Inputs:
    def resize(x: Shaped, axis: int) -> ShapedArray:
        return mapped.type_of(x).update(
            shape=(*x.shape[:axis], count, *x.shape[axis + 1 :])
        )

    return types._replace(rows=list(map(resize, types.rows, call.row_axes)))


def trace_twice(call: Call, types: Inputs) -> tuple[Trace, Proof]:
    """Traces the whole batch, and pairs that with a trace of another size."""
    total = types.rows[0].shape[call.row_axes[0]]
    whole, errors, best = trace(call, types), [], None
    # Half serves a `fun` that caps the batch size, or slices its batch to one.
    for other in [2 * total, *([total // 2] if total > 3 else [])]:
        try:
            twin = trace(call, with_rows(call, types, other)).graph
        except Exception as error:
            errors.append(error)
            continue
        difference = abs(len(twin.nodes) - len(whole.graph.nodes))
        if best is None or difference < best[0]:
            best = difference, twin, other
        if not difference:
            break
    if best is None:
        raise ValueError(
            f'With "auto", `fun` is traced for other numbers of rows, to find where '
            f"rows meet. It works for the batch's {total}, but not for {2 * total}. "
            "Name every argument that has rows in `batch_argnums`, and take the number "
            f"of rows from the batch's shape, not from a constant.\n{errors[0]!r}"
        ) from errors[0]
    graph.pair(whole.graph, best[1])
    return whole, Proof(total, best[2])
