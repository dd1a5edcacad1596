"""The state that `fun` returns anew, through the loop and then over the replicas."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaccum._base import arrays, mapped
from jaccum._base.types import Axes, Total
from jaccum._core import rules
from jaccum._jaxpr import flow, jaxprs
from jaccum._jaxpr.flow import Labels
from jaccum._jaxpr.jaxprs import Equation
from jaccum._loop.loop import Loop
from jaccum._loop.model import Model


@dataclasses.dataclass(frozen=True)
class _Carried:
    """An array that each microbatch gets from the one before it."""

    rule: str | None

    def start(self, x: Array) -> Array:
        return x

    def read(self, total: Array) -> Array:
        return total

    def write(self, total: Array, new: Array, rows: int) -> Array:
        return new

    def finish(self, old: Array, total: Array, axes: Axes) -> Array:
        return rules.join_state(self.rule, old, total, axes) if axes else total


class _Combination(NamedTuple):
    old: Array
    new: Array
    rows: Array


@dataclasses.dataclass(frozen=True)
class _Combined:
    """An array that every microbatch gets as it came in. What they return combines."""

    rule: str | None

    def start(self, x: Array) -> _Combination:
        is_float = jnp.issubdtype(x.dtype, jnp.inexact)
        wide = x.astype(arrays.at_least_float32(x.dtype)) if is_float else x
        rows = mapped.vary(jnp.zeros((), jnp.float32), mapped.varying(x))
        return _Combination(x, wide, rows)

    def read(self, total: _Combination) -> Array:
        return total.old

    def write(self, total: _Combination, new: Array, rows: int) -> _Combination:
        so_far, new = total.new, new.astype(total.new.dtype)
        if self.rule == "sum":
            joined = so_far + (new - total.old.astype(new.dtype))
        elif self.rule in ("max", "min"):
            joined = (jnp.maximum if self.rule == "max" else jnp.minimum)(so_far, new)
        elif jnp.issubdtype(new.dtype, jnp.inexact):
            # A running mean keeps the very bits of what no microbatch changes.
            share = (rows / (total.rows + rows)).astype(new.dtype)
            joined = jnp.where(new == so_far, new, so_far + share * (new - so_far))
        else:
            joined = so_far
        joined = jnp.where(total.rows == 0, new, joined)
        return _Combination(total.old, joined, total.rows + rows)

    def finish(self, old: Array, total: _Combination, axes: Axes) -> Array:
        new = total.new
        if (
            axes
            and self.rule in (None, "mean")
            and jnp.issubdtype(new.dtype, jnp.inexact)
        ):
            # Replicas that skip microbatches have different numbers of rows.
            rows = total.rows + (mapped.psum(total.rows, axes) == 0)
            weighed = mapped.psum(rules.weigh(new, rows), axes)
            new = rules.divide(weighed, mapped.psum(rows, axes))
        elif axes:
            new = rules.join_state(self.rule, old, new, axes)
        return new.astype(old.dtype)


class _Wrapped(flow.Flow):
    """Collects the labels of the integers that are taken for a key's data."""

    def __init__(self) -> None:
        super().__init__()
        self.found: set[Hashable] = set()

    def operation(self, eqn: Equation, operands: list[Labels]) -> list[Labels]:
        if jaxprs.name(eqn) == "random_wrap":
            self.found |= operands[0]
        if jaxprs.name(eqn).startswith("random_"):
            return [flow.NONE] * len(eqn.outvars)
        return super().operation(eqn, operands)


def _keys(model: Model) -> set[Hashable]:
    """The positions of the state's keys. Only its use tells a raw key from a count."""
    types, program = model.full.types.state, model.full.traced.program
    raw = {i for i, x in enumerate(types) if x.dtype == jnp.uint32}
    wrapped, first = _Wrapped(), len(types) - len(program.inputs)
    if raw:
        wrapped.run(program, [frozenset({i} & raw) for i in range(first, len(types))])
    typed = (jnp.issubdtype(x.dtype, jax.dtypes.prng_key) for x in types)
    return wrapped.found | {i for i, x in enumerate(typed) if x}


class Keeper(NamedTuple):
    """Keeps each of the state's arrays through the loop."""

    model: Model
    leaves: Sequence[_Carried | _Combined]

    def start(self, state: list[Array]) -> list[Total]:
        return [how.start(x) for how, x in zip(self.leaves, state, strict=True)]

    def read(self, totals: list[Total]) -> list[Array]:
        """The state that the next microbatch gets."""
        return [how.read(x) for how, x in zip(self.leaves, totals, strict=True)]

    def write(self, totals: list[Total], state: list[Array], rows: int) -> list[Total]:
        parts = zip(self.leaves, totals, self.model.cast_state(state), strict=True)
        return [how.write(total, new, rows) for how, total, new in parts]

    def finish(self, old: list[Array], totals: list[Total], axes: Axes) -> list[Array]:
        """The state that the call returns, the same on all replicas."""
        parts = zip(self.leaves, old, totals, strict=True)
        return [how.finish(x, total, axes) for how, x, total in parts]


def keeper(loop: Loop, model: Model) -> Keeper:
    types = model.full.types.state
    carried = range(len(types)) if loop.carry_state else _keys(model)

    def keep(i: int, rule: str | None) -> _Carried | _Combined:
        has_mean = jnp.issubdtype(types[i].dtype, jnp.inexact)
        rule = None if rule == "mean" and not has_mean else rule
        return (_Carried if i in carried else _Combined)(rule)

    return Keeper(model, [keep(*x) for x in enumerate(loop.state_rules)])
