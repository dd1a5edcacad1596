"""Which sparse gradients an optimizer can take. It gets the others dense.

`IndexedSlices` is a pytree, so a plain transformation takes its indices for gradients,
and its duplicate rows for distinct ones. Only `lazy` and `accumulate` understand it. No
state shows which parts of a chain or a partition see a table, so a trace is read.
"""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import jax

from jaccum._base import checks
from jaccum._base.types import Path, PyTree
from jaccum._jaxpr import elementwise, flow, jaxprs, primitives
from jaccum._jaxpr.flow import Labels
from jaccum._jaxpr.jaxprs import Equation
from jaccum._optimizer.lazy import LazyState
from jaccum._optimizer.state import UPDATE_SCOPE, WindowState
from jaccum._rows import slices
from jaccum._rows.buffer import is_buffer
from jaccum._rows.slices import IndexedSlices, is_slices

Update: TypeAlias = Callable[[PyTree], tuple[PyTree, PyTree]]
"""From gradients to an optimizer's updates and new state."""

_GRADIENT, _OWN_RESULT, _ALTERED = (
    frozenset({x}) for x in ("gradient", "own result", "altered")
)


def densify_for(update: Update, state: object, grads: PyTree) -> PyTree:
    """`grads`, dense wherever a plain transformation would see `IndexedSlices`."""
    if isinstance(state, LazyState | WindowState):
        return grads
    leaves = jax.tree.leaves_with_path(grads, is_slices)
    tables = {path: x for path, x in leaves if is_slices(x)}
    if not tables:
        return grads
    if not checks.find(state, (LazyState, WindowState)):
        return slices.densify(grads)
    if _takes(update, grads, tables):
        return grads
    kept = {
        path: x
        for path, x in tables.items()
        if len(tables) > 1 and _takes(update, grads, {path: x})
    }
    for window in checks.find(state, WindowState):
        for path, total in jax.tree.leaves_with_path(window.grad_sum, is_buffer):
            if is_buffer(total) and path in tables and path not in kept:
                raise ValueError(
                    f"`max_rows` needs {checks.leaf_name('grads', path)} as rows, but "
                    "the optimizer cannot pass them to `accumulate` and back. Put "
                    "`accumulate` outermost, with the other transformations inside "
                    "it, or leave `max_rows` and `lazy` out."
                )
    return _dense_except(grads, kept)


def _dense_except(grads: PyTree, kept: Mapping[Path, IndexedSlices]) -> PyTree:
    others = jax.tree.map_with_path(
        lambda path, x: 0 if path in kept else x, grads, is_leaf=is_slices
    )
    return jax.tree.map_with_path(kept.get, slices.densify(others))


def _takes(update: Update, grads: PyTree, tables: dict[Path, IndexedSlices]) -> bool:
    """Whether only `lazy` and `accumulate` handle `tables` and their sparse updates."""

    def results(given: list[IndexedSlices]) -> tuple[PyTree, PyTree]:
        kept = dict(zip(tables, given, strict=True))
        updates, state = update(_dense_except(grads, kept))
        arrays = filter(checks.is_array, jax.tree.leaves(state))
        return checks.find(updates, IndexedSlices), list(arrays)

    try:
        program, structure = jaxprs.trace(results, list(tables.values()))
    except elementwise.NotElementwise:
        raise
    except Exception:  # If the rows are not the cause, it fails again on dense ones.
        return False
    uses = _Uses()
    labels = uses.run(program, [_GRADIENT] * len(program.inputs))
    count = structure.children()[0].num_leaves
    return (
        not uses.reads_gradient
        and all(x == _OWN_RESULT for x in labels[:count])
        and not _GRADIENT & flow.union(labels[count:])
    )


class _Uses(flow.Flow):
    """Finds what is done to sparse gradients and updates outside our own optimizers.

    `optax.apply_if_finite` does no harm: it tests them, and chooses them or zeros.
    """

    reads_gradient = False

    def step(self, eqn: Equation, operands: list[Labels]) -> list[Labels]:
        if jaxprs.in_scope(eqn, UPDATE_SCOPE):
            return [_OWN_RESULT] * len(eqn.outvars)
        return super().step(eqn, operands)

    def operation(self, eqn: Equation, operands: list[Labels]) -> list[Labels]:
        if primitives.is_identity(eqn):
            return operands
        labels = flow.NONE if jaxprs.name(eqn) == "is_finite" else flow.union(operands)
        self.reads_gradient |= labels >= _GRADIENT
        return [_ALTERED if labels else flow.NONE] * len(eqn.outvars)
