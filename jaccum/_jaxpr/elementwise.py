"""Whether an optimizer gives the same answer on some rows as on the whole table.

The update is traced on whole tables, and with a number of rows that no other axis has.
It mixes rows if it consumes the row axis of the parameters or the state, or if more
than shapes change with every such number. It may reduce the gradient alone, as
global-norm clipping does: the rows that are left out are zero there.

Labels and masks that go by size change the program too, but only at some numbers. Such
an optimizer is given enough rows to choose as it does for the whole table.
"""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple, NoReturn, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from jaccum._base.types import Shaped, Tree
from jaccum._jaxpr import flow, jaxprs
from jaccum._jaxpr.flow import Labels
from jaccum._jaxpr.jaxprs import Equation, Program, Variable
from jaccum._rows.slices import IndexedSlices

Counts: TypeAlias = dict[str, int]
"""A number of rows for each table."""

_HELD: Labels = frozenset({"held"})


class _Traced(NamedTuple):
    counts: Counts
    program: Program
    outline: list[Hashable]


class NotElementwise(ValueError):
    """The optimizer inside `lazy` would be wrong on the touched rows alone."""


def refuse(reason: str) -> NoReturn:
    raise NotElementwise(
        f"`lazy` needs an element-wise optimizer, but this one {reason}, so it would "
        "be wrong on the touched rows alone. Use one such as Adam, Adagrad or SGD for "
        "the tables, or leave `lazy` out and call `jaccum.densify` on the gradients."
    )


def rows_needed(
    update: Callable[[dict[str, Array], dict[str, Tree]], object],
    tables: dict[str, IndexedSlices],
    held: dict[str, Tree],
    others: object,
) -> Counts:
    """Checks an update, and finds how many rows make it treat each table as a whole.

    Args:
        update: A function of each table's rows of the gradient, and of `held`.
        tables: The merged gradients, by name.
        held: For each table, the parameters and the state that follow its rows.
        others: Whatever else `update` reads.
    """
    grads = {name: table.values for name, table in tables.items()}
    sizes = {name: table.dense_shape[0] for name, table in tables.items()}
    marks = [flow.NONE] * len(grads) + [_HELD] * len(jax.tree.leaves(held))

    def trace(counts: Counts) -> _Traced:
        args = [
            {k: _resized(v, counts[k]) for k, v in x.items()} for x in (grads, held)
        ]
        program = jaxprs.trace(update, *args)[0]
        return _Traced(counts, program, list(_outline(program)))

    whole = trace(sizes)

    def attempt(counts: Counts) -> _Traced | None:
        try:
            return whole if counts == sizes else trace(counts)
        except Exception:  # Under another label, a table no longer matches its state.
            return None

    taken = {n for x in jax.tree.leaves(others) for n in getattr(x, "shape", ())}
    taken.update(sizes.values())
    inner_axes = {n for x in jax.tree.leaves((grads, held)) for n in x.shape[1:]}
    probe = _probe(attempt, whole, taken)
    _HeldRows(set(probe.counts.values()) - inner_axes).run(probe.program, marks)
    if _draws_noise(probe.program, set(probe.counts.values())):
        raise NotElementwise(
            "The optimizer inside `lazy` draws random numbers for the touched rows "
            "alone. That is not the dense optimizer's noise, and it shows which rows "
            "were touched, so it gives no privacy. Leave `lazy` out and call "
            "`jaccum.densify` on the gradients, which `train_step` does by itself."
        )

    counts = {name: len(rows) for name, rows in grads.items()}
    while not _alike(attempt(counts), whole):
        counts = {name: min(4 * n or 1, sizes[name]) for name, n in counts.items()}
    return counts


def _resized(tree: Tree, count: int) -> Tree:
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((count, *x.shape[1:]), x.dtype), tree
    )


def _alike(first: _Traced | None, second: _Traced) -> bool:
    return first is not None and first.outline == second.outline


def _probe(
    attempt: Callable[[Counts], _Traced | None], whole: _Traced, taken: set[int]
) -> _Traced:
    """The whole tables' program, if possible with rows that only their axis has."""

    def after(counts: Counts) -> Counts:
        return {
            name: next(n for n in itertools.count(count + 1) if n not in taken)
            for name, count in counts.items()
        }

    near = after(whole.counts)
    probe = None
    for counts in (after(dict.fromkeys(near, 7918)), near):
        probe = attempt(counts)
        if probe and _alike(probe, whole):
            return probe
    if probe and not _alike(attempt(after(near)), probe):
        refuse("depends on the number of rows, as a mean over a table does")
    return whole


class _HeldRows(flow.Flow):
    """Follows the rows of the parameters and the state, and refuses what mixes them.

    Args:
        rows: The lengths that only a table's row axis has.
    """

    def __init__(self, rows: set[int]) -> None:
        super().__init__()
        self._rows = rows

    def environment(
        self, program: Program, inputs: Sequence[Labels]
    ) -> dict[Variable, Labels]:
        return super().environment(program, self._with_rows(program.inputs, inputs))

    def step(self, eqn: Equation, operands: list[Labels]) -> list[Labels]:
        return self._with_rows(eqn.outvars, super().step(eqn, operands))

    def operation(self, eqn: Equation, operands: list[Labels]) -> list[Labels]:
        traversed, labels = jaxprs.axes_traversed(eqn), flow.union(operands)
        if any(eqn.invars[0].aval.shape[axis] in self._rows for axis in traversed):
            refuse(f"runs `{jaxprs.name(eqn)}` along a table's rows")
        bodies = jaxprs.subprograms(eqn)
        for body in bodies:  # Any operand may reach any of its inputs.
            self.enter(eqn, body, [labels] * len(body.inputs))
        if labels and not bodies and any(self._row_axes(x) != 1 for x in eqn.outvars):
            refuse(f"combines a table's rows in `{jaxprs.name(eqn)}`")
        return [labels] * len(eqn.outvars)

    def _row_axes(self, x: Variable) -> int:
        return sum(n in self._rows for n in x.aval.shape)

    def _with_rows(
        self, variables: Sequence[Variable], labels: Sequence[Labels]
    ) -> list[Labels]:
        pairs = zip(variables, labels, strict=True)
        return [own if own and self._row_axes(x) else flow.NONE for x, own in pairs]


def _draws_noise(program: Program, rows: set[int]) -> bool:
    """Whether some operation turns a random key into a value for each row."""
    return any(
        not _is_key(x.aval) and rows.intersection(x.aval.shape)
        for eqn in jaxprs.walk(program)
        if any(_is_key(x.aval) for x in eqn.invars) and not jaxprs.subprograms(eqn)
        for x in eqn.outvars
    )


def _is_key(x: Shaped) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _outline(program: Program) -> Iterator[Hashable]:
    """A program's operations, their connections and its constants, but no shapes."""
    known = {var: _identify(value) for var, value in program.constants.items()}
    known.update((var, ("input", i)) for i, var in enumerate(program.inputs))

    def read(atom: Variable) -> Hashable:
        return _identify(atom.val) if jaxprs.is_literal(atom) else known.get(atom)

    for step, eqn in enumerate(program.equations):
        yield jaxprs.name(eqn), tuple(map(read, eqn.invars))
        known.update((var, (step, i)) for i, var in enumerate(eqn.outvars))
        for sub in jaxprs.subprograms(eqn):
            yield from _outline(sub)
    yield tuple(map(read, program.outputs))


def _identify(constant: Array) -> Hashable:
    if isinstance(constant, Tracer):
        return id(constant)
    if np.ndim(constant) or _is_key(constant):
        return None
    return np.asarray(jax.device_get(constant)).tobytes()
