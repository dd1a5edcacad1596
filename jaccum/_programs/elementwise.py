"""Whether an optimizer gives the same answer on some rows as on the whole table.

The update is traced twice, with numbers of rows that no other axis has. It mixes rows
if it consumes the row axis of the parameters or the state, or if more than shapes
change with the number. It may reduce the gradient alone, as global-norm clipping does:
the rows that are left out are zero there.
"""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import jax
import numpy as np

from jaccum._programs import jaxprs


def refuse(reason: str) -> NoReturn:
    raise ValueError(
        f"`lazy` needs an element-wise optimizer, but this one {reason}, so it would "
        "be wrong on the touched rows alone. Use one such as Adam, Adagrad or SGD for "
        "the tables, or leave `lazy` out and call `jaccum.densify` on the gradients."
    )


def check(update: Callable[[Any, Any], Any], grads: Any, held: Any) -> None:
    """Checks `update(grads, held)`: rows of gradients, and of parameters and state."""
    taken = {n for x in jax.tree.leaves((grads, held)) for n in x.shape[1:]}
    counts = [n for n in (7919, 7927, 7933, 7937, 7949) if n not in taken][:2]

    def trace(count: int) -> jaxprs.Program:
        args = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((count, *x.shape[1:]), x.dtype),
            (grads, held),
        )
        return jaxprs.trace(update, *args)[0]

    programs = [trace(count) for count in counts]
    marks = [False] * len(jax.tree.leaves(grads)) + [True] * len(jax.tree.leaves(held))
    _follow(programs[0], marks, counts[0])
    if list(_outline(programs[0])) != list(_outline(programs[1])):
        refuse("depends on the number of rows, as a mean over a table does")


def _follow(program: jaxprs.Program, marks: list[bool], rows: int) -> None:
    """Follows the values that come from the parameters' or the state's rows."""
    marked = {var for var, mark in zip(program.inputs, marks, strict=True) if mark}

    def has_rows(var: Any) -> bool:
        return rows in var.aval.shape

    for eqn in program.equations:
        inputs = [not jaxprs.is_literal(x) and x in marked for x in eqn.invars]
        traversed = jaxprs.axes_traversed(eqn)
        if any(eqn.invars[0].aval.shape[axis] == rows for axis in traversed):
            refuse(f"runs `{jaxprs.name(eqn)}` along a table's rows")
        inner = jaxprs.subprograms(eqn)
        for sub in inner:
            # Calls and branches take the last operands. Loops feed values back.
            if jaxprs.is_call(eqn) or jaxprs.is_branch(eqn):
                _follow(sub, inputs[len(inputs) - len(sub.inputs) :], rows)
            else:
                _follow(sub, [any(inputs) and has_rows(x) for x in sub.inputs], rows)
        if any(inputs):
            if not inner and any(x.aval.shape.count(rows) != 1 for x in eqn.outvars):
                refuse(f"combines a table's rows in `{jaxprs.name(eqn)}`")
            marked.update(filter(has_rows, eqn.outvars))


def _outline(program: jaxprs.Program) -> Iterator[Any]:
    """A program's operations and literals, without its shapes."""
    for eqn in program.equations:
        literals = filter(jaxprs.is_literal, eqn.invars)
        yield jaxprs.name(eqn), [np.asarray(x.val).tobytes() for x in literals]
        for sub in jaxprs.subprograms(eqn):
            yield from _outline(sub)
