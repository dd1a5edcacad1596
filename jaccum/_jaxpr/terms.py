"""Finding the terms that a backward pass makes a gradient from.

A gradient is a sum of terms: products, scatters and reductions that JAX then casts,
transposes, pads and adds up. `Terms` walks back from the outputs through those steps,
and gives each term a `Route` into its sum, so that the steps need not run.
"""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaccum._base import mapped
from jaccum._base.types import Shaped
from jaccum._jaxpr import jaxprs, primitives
from jaccum._jaxpr.jaxprs import Equation, Program, Variable


@dataclasses.dataclass(frozen=True)
class Route:
    """How a term gets into a sum.

    Attributes:
        key: Which sum.
        like: The sum's type.
        whole: The axes of the sum that cannot be sliced, because they are sharded.
        order: For each axis of the sum, the axis of the term; `None` for a single row.
        starts: The term's offset, for each axis of the sum that it covers only in part.
        prepare: A reshape of the term that comes first. It hides the axes.
        constrain: A sharding constraint, for a term that covers the whole sum.
        in_blocks: Whether it may be added in pieces, other than a `scan`'s rows.
        added_in: The dtype in which the program adds it to other terms, if it does.
    """

    key: int
    like: Shaped
    whole: frozenset[int]
    order: tuple[int | None, ...]
    starts: Mapping[int, int | Array] = dataclasses.field(default_factory=dict)
    prepare: Callable[[Array], Array] | None = None
    constrain: Callable[[Array], Array] | None = None
    in_blocks: bool = True
    added_in: np.dtype | None = None

    @property
    def is_direct(self) -> bool:
        in_order = self.order == tuple(range(len(self.order)))
        return in_order and not self.starts and not self.prepare

    @property
    def is_static(self) -> bool:
        """Whether it holds no function or array, so that `signature` says it all."""
        traced = any(isinstance(x, Array) for x in self.starts.values())
        return not (self.prepare or self.constrain or traced)

    def signature(self) -> Hashable:
        starts = tuple(sorted(self.starts.items()))
        fields = self.whole, self.order, starts, self.in_blocks, self.added_in
        return self.key, self.like, *fields

    def renumbered(self, key: int) -> Self:
        return dataclasses.replace(self, key=key, like=jax.typeof(self.like))

    def after(self, step: Callable[[Array], Array]) -> Self:
        """The route of `x`, if this one is that of `step(x)`."""
        rest = self.prepare or (lambda x: x)
        return dataclasses.replace(self, prepare=lambda x: rest(step(x)))

    def transposed(self, permutation: tuple[int, ...]) -> Self:
        if self.prepare:
            return self.after(lambda x: lax.transpose(x, permutation))
        order = tuple(None if a is None else permutation[a] for a in self.order)
        return dataclasses.replace(self, order=order)

    def has_parts(self, axes: Iterable[int]) -> bool:
        """Whether the term can be added in pieces along its `axes`."""
        return not self.prepare and self.whole.isdisjoint(map(self.order.index, axes))

    def part(
        self, starts: Mapping[int, int | Array], new_axis: int | None = None
    ) -> Self:
        """The route of the block at `starts`, which may lack the term's `new_axis`."""
        moved = dict(self.starts)
        for axis, start in starts.items():
            own = self.order.index(axis)
            moved[own] = moved[own] + start if own in moved else start
        order = self.order
        if new_axis is not None:
            order = tuple(
                None if a in (None, new_axis) else a - (a > new_axis) for a in order
            )
        return dataclasses.replace(self, order=order, starts=moved)

    def arrange(self, x: Array) -> Array:
        """Gives the term `x` the axes of the sum."""
        x = self.prepare(x) if self.prepare else x
        x = jnp.transpose(x, [a for a in self.order if a is not None])
        x = jnp.expand_dims(x, [i for i, a in enumerate(self.order) if a is None])
        return self.constrain(x) if self.constrain and not self.starts else x


class Terms:
    """The terms of those outputs of a program that have `routes`.

    Attributes:
        routes: For each term, the sums that it goes into.
        skipped: The ids of the equations that only carry terms to an output.
    """

    def __init__(self, program: Program, routes: Mapping[int, Route]) -> None:
        equations = program.equations
        self._makers = {x: eqn for eqn in equations for x in eqn.outvars}
        atoms = [*program.outputs, *(x for eqn in equations for x in eqn.invars)]
        self._uses = collections.Counter(jaxprs.variables(atoms))
        self._bodies = jaxprs.count_bodies(program)
        self._meshes: dict[int, set[tuple[Hashable, ...]]] = {}
        self.routes: dict[Variable, list[Route]] = {}
        self.literals: list[tuple[Array, Route]] = []
        self.skipped: set[int] = set()
        pending = [(program.outputs[i], route) for i, route in routes.items()]
        while pending:
            pending += self._follow(*pending.pop())

    def only_route(self, x: Variable) -> Route | None:
        """The route of a term that nothing else reads, so that it need not exist."""
        return self.routes[x][0] if x in self.routes and self._uses[x] == 1 else None

    def is_shared(self, eqn: Equation) -> bool:
        """Whether another call has the same body."""
        return self._bodies[id(jaxprs.body(eqn).equations)] > 1

    def is_zero(self, x: Variable) -> bool:
        if jaxprs.is_literal(x):
            return not x.aval.shape and bool(x.val == 0)
        eqn = self._makers.get(x)
        return (
            eqn is not None and primitives.spreads(eqn) and self.is_zero(eqn.invars[0])
        )

    def _follow(self, x: Variable, route: Route) -> list[tuple[Variable, Route]]:
        if self.is_zero(x):
            return []
        if jaxprs.is_literal(x):
            self.literals.append((x.val, route))
            return []
        eqn = self._makers.get(x) if self._uses[x] == 1 else None
        if eqn is not None and (steps := self._operands(eqn, route)) is not None:
            self.skipped.add(id(eqn))
            return steps
        self.routes.setdefault(x, []).append(route)
        return []

    def _operands(
        self, eqn: Equation, route: Route
    ) -> list[tuple[Variable, Route]] | None:
        """The routes of the operands, if `eqn` only carries them towards the sum."""
        if not eqn.invars or not self.is_plain(eqn, route):
            return None
        first = eqn.invars[0]
        if primitives.is_addition(eqn):
            dtype = route.added_in or eqn.outvars[0].aval.dtype
            return [(x, dataclasses.replace(route, added_in=dtype)) for x in eqn.invars]
        if primitives.is_constraint(eqn) or primitives.is_reshape(eqn):

            def step(x: Array) -> Array:
                return jaxprs.bind(eqn, [x])[0]

            if primitives.is_constraint(eqn) and route.is_direct:
                return [
                    (
                        first,
                        dataclasses.replace(route, constrain=route.constrain or step),
                    )
                ]
            return [(first, route.after(step))]
        if primitives.is_identity(eqn):
            return [(first, route)]
        if primitives.float_cast(eqn) is not None:
            # A round trip through 8 bits is the model's own quantization.
            dtypes = first.aval.dtype, eqn.outvars[0].aval.dtype
            real = all(
                jnp.issubdtype(d, jnp.floating) and d.itemsize > 1 for d in dtypes
            )
            return [(first, route)] if real else None
        if (permutation := primitives.permutation(eqn)) is not None:
            return [(first, route.transposed(permutation))]
        blocks = route.in_blocks and primitives.blocks(eqn, self.is_zero)
        if blocks and all(route.has_parts(block.starts) for block in blocks):
            return [(x.operand, route.part(x.starts, x.new_axis)) for x in blocks]
        return None

    def is_plain(self, eqn: Equation, route: Route) -> bool:
        """Whether `eqn` works on arrays that are typed for the mesh of the sum."""
        if id(eqn) not in self._meshes:
            types = (
                getattr(x.aval, "sharding", None) for x in (*eqn.invars, *eqn.outvars)
            )
            self._meshes[id(eqn)] = {
                x.mesh.explicit_axes for x in types if x and not x.mesh.empty
            }
        return self._meshes[id(eqn)] <= {
            mapped.type_of(route.like).sharding.mesh.explicit_axes
        }
