"""Running a loop over tiles only for the positions that need it, and only once.

Where the backward loop does not wait for the forward loop's results, it runs first and
gives them too. The forward loop is left with the positions that get no gradient.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaccum._base import arrays, mapped
from jaccum._base.types import Axes
from jaccum._jaxpr import effects, jaxprs, ordering
from jaccum._jaxpr.jaxprs import Equation, Program, Variable
from jaccum._tiles import loops
from jaccum._tiles.loops import Tiles

_T = TypeVar("_T")


class _Loops(NamedTuple):
    """A backward and a forward scan, or one of them, as one equation."""

    scans: Sequence[Equation]

    @property
    def invars(self) -> list[Variable]:
        return [x for eqn in self.scans for x in eqn.invars]

    @property
    def outvars(self) -> list[Variable]:
        return [x for eqn in self.scans for x in eqn.outvars]

    @property
    def effects(self) -> tuple[()]:
        return ()


def _scans(program: Program, tiles: Tiles) -> list[Equation]:
    """Its backward loop and then its forward loop, if `program` has them."""
    scans = [x for x in program.equations if jaxprs.name(x) == "scan"]
    return [
        x for scope in tiles.scopes[::-1] for x in scans if jaxprs.in_scope(x, scope)
    ]


def _joined(
    equations: Sequence[Equation | _Loops], scans: Sequence[Equation]
) -> list[Equation | _Loops] | None:
    """`None` if one of the `scans` reads a result of the other."""
    made = {x for eqn in scans for x in eqn.outvars}
    if not made.isdisjoint(jaxprs.variables(_Loops(scans).invars)):
        return None
    found = ordering.around(equations, scans, lambda x: bool(x.effects))
    return found and [*found[0], _Loops(scans), *found[1]]


def makes_twice(program: Program, tiles: Collection[Tiles]) -> bool:
    """Whether the cotangents of a stretch's results depend on those results."""
    program = program._replace(equations=effects.needed(program))
    return any(_joined(program.equations, _scans(program, x)) is None for x in tiles)


def run(tiles: Collection[Tiles], axes: Axes, fun: Callable[[], _T]) -> _T:
    """Calls `fun`, which runs those loops. Replicas along `axes` make as many trips."""
    if not tiles:
        return fun()
    program, structure = jaxprs.trace(fun)
    program = program._replace(equations=effects.needed(program))
    equations: Sequence[Equation | _Loops] = program.equations
    for scans in (_scans(program, x) for x in tiles):
        if len(scans) == 2 and (joined := _joined(equations, scans)):
            equations = joined
        else:
            alone = {id(x): _Loops([x]) for x in scans}
            equations = [alone.get(id(x), x) for x in equations]

    def step(eqn: Equation | _Loops, args: list[Array]) -> list[Array]:
        if isinstance(eqn, _Loops):
            return _with_plain_derivative(eqn, axes, args)
        with jaxprs.at_line_of(eqn):
            return jaxprs.bind(eqn, args)

    env = program.environment([])
    jaxprs.evaluate(equations, env, step)
    return structure.unflatten(jaxprs.read(env, x) for x in program.outputs)


def _by_scan(
    group: _Loops, args: Sequence[Array]
) -> list[tuple[Equation, list[Array]]]:
    given = iter(args)
    return [(eqn, [next(given) for _ in eqn.invars]) for eqn in group.scans]


def _with_plain_derivative(group: _Loops, axes: Axes, args: list[Array]) -> list[Array]:
    """A position that weighs 0 has a derivative by its weight, and so has to run."""
    fun = jax.custom_jvp(lambda *args: _skipping(_by_scan(group, args), axes))

    def push(
        primals: Sequence[Array], tangents: Sequence[Array]
    ) -> tuple[list[Array], list[Array]]:
        moved = {
            i: x for i, x in enumerate(tangents) if not isinstance(x, SymbolicZero)
        }

        def plain(varied: dict[int, Array]) -> list[Array]:
            args = list((dict(enumerate(primals)) | varied).values())
            return [x for scan in _by_scan(group, args) for x in jaxprs.bind(*scan)]

        return jax.jvp(plain, ({i: primals[i] for i in moved},), (moved,))

    fun.defjvp(push, symbolic_zeros=True)
    return fun(*args)


def _skipping(scans: Sequence[tuple[Equation, list[Array]]], axes: Axes) -> list[Array]:
    """Sorts the positions by the first scan that needs them, and runs those tiles."""
    size = scans[0][1][-1].shape[2]
    needed = [loops.in_groups(args[-1]) for _, args in scans]
    needed = [needed[0], *(needed[0] | x for x in needed[1:])]
    order = jnp.argsort(sum((~x).astype(jnp.int32) for x in needed), 1, stable=True)
    counts = [x.sum(1, keepdims=True, dtype=jnp.int32) for x in needed]
    sharding = arrays.explicit_sharding(order)
    slots = lax.broadcasted_iota(jnp.int32, order.shape, 1, out_sharding=sharding)
    ids = jnp.where(slots < counts[-1], order, ~order[:, :1]).astype(jnp.int32)
    ends = -(-jnp.stack([x.max() for x in counts]) // size)
    ends = lax.pmax(ends, axes) if axes else ends

    start, stacks, found = ends[0] * 0, [], []
    for (eqn, args), end in zip(scans, ends, strict=True):
        carry, stacks = _loop(
            eqn, args, loops.in_tiles(ids, size), (start, end), stacks
        )
        start = end
        found.append((carry, list(stacks)))

    back = jnp.argsort(order, 1)

    def unsorted(stack: Array) -> Array:
        return loops.in_tiles(loops.take(loops.in_groups(stack), back), size)

    return [x for carry, own in found for x in (*carry, *map(unsorted, own))]


def _loop(
    eqn: Equation,
    args: list[Array],
    ids: Array,
    trips: tuple[Array, Array],
    earlier: Sequence[Array],
) -> tuple[list[Array], list[Array]]:
    """Runs some trips of a scan. Its results continue those of an `earlier` one."""
    scan, body = jaxprs.as_scan(eqn), effects.silence(jaxprs.body(eqn))
    assert scan is not None
    first, count = scan.num_consts, scan.num_carry
    xs = [*args[first + count : -2], arrays.cast_like(ids, args[-2]), args[-1]]
    stacks = earlier[: len(eqn.outvars) - count] or [
        arrays.full_like(x.aval, 0) for x in eqn.outvars[count:]
    ]

    def trip(
        i: Array, state: tuple[list[Array], list[Array]]
    ) -> tuple[list[Array], list[Array]]:
        own = [
            lax.dynamic_index_in_dim(x, i, keepdims=False, allow_negative_indices=False)
            for x in xs
        ]
        found = jaxprs.run(body, [*args[:first], *state[0], *own])
        write = functools.partial(
            lax.dynamic_update_index_in_dim,
            index=i,
            axis=0,
            allow_negative_indices=False,
        )
        return found[:count], list(map(write, state[1], found[count:]))

    with jaxprs.context(eqn):
        state = mapped.vary(
            (args[first : first + count], list(stacks)), mapped.varying(trips)
        )
        return lax.fori_loop(*trips, trip, state)
