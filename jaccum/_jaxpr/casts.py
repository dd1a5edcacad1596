"""Casting weights once a call, instead of once a microbatch.

A mixed-precision model casts each weight where it uses it. `wanted` finds those casts,
the caller makes them before its loop, and `run` hands the copies to the model. A `scan`
over layers then also stops saving a narrow copy of them for its backward pass.

Casts under `jax.checkpoint` stay: the model has asked to trade their time for memory.
"""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaccum._jaxpr import jaxprs, primitives
from jaccum._jaxpr.jaxprs import Equation, Program, Variable

_Known = dict[int, list[set[str]]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Copies:
    """An array's narrow copies by dtype name, and whether it is differentiated."""

    narrow: dict[str, Array]
    differentiated: bool = dataclasses.field(default=False, metadata={"static": True})


@jax.custom_jvp
def _cast(wide: Array, narrow: Array) -> Array:
    """`narrow`, with the derivative of the cast that made it from `wide`."""
    return narrow


_cast.defjvp(lambda xs, dxs: (xs[1], dxs[0].astype(xs[1].dtype)))


def _narrowing(eqn: Equation) -> str | None:
    if (dtype := primitives.float_cast(eqn)) is None:
        return None
    old, new = eqn.invars[0].aval, eqn.outvars[0].aval
    real = all(jnp.issubdtype(x.dtype, jnp.floating) for x in (old, new))
    plain = real and old.sharding == new.sharding and not new.weak_type
    return dtype.name if plain and dtype.itemsize < old.dtype.itemsize else None


def _wants(program: Program, known: _Known) -> dict[Variable, set[str]]:
    """For each variable, the dtypes that it is cast to, or a rearrangement of it is."""
    wants = collections.defaultdict(set)
    for eqn in reversed(program.equations):
        found = []
        if dtype := _narrowing(eqn):
            found = [{dtype}]
        elif primitives.rearranges(eqn):
            found = [set().union(*(wants[x] for x in eqn.outvars))]
        elif jaxprs.is_call(eqn):
            found = wanted(jaxprs.body(eqn), known)
        elif scan := jaxprs.as_scan(eqn):
            found = wanted(jaxprs.body(eqn), known)
            for i in range(scan.num_consts, scan.num_consts + scan.num_carry):
                found[i] = set()
        for atom, dtypes in zip(eqn.invars, found, strict=False):
            if not jaxprs.is_literal(atom):
                wants[atom] |= dtypes
    return wants


def wanted(program: Program, known: _Known | None = None) -> list[set[str]]:
    """For each input, the names of the narrower dtypes that `program` casts it to."""
    known = {} if known is None else known
    if id(program.equations) not in known:
        wants = _wants(program, known)
        known[id(program.equations)] = [wants[x] for x in program.inputs]
    return list(known[id(program.equations)])


class _Caches(NamedTuple):
    """What is known of the bodies, which several layers may share."""

    wanted: _Known
    jitted: dict[int, Callable[..., list[Array]]]


def run(
    program: Program,
    args: Sequence[Array],
    given: Mapping[int, Copies],
    caches: _Caches | None = None,
) -> list[Array]:
    """Runs `program`, with the `given` copies of some inputs in place of its casts."""
    caches = caches or _Caches({}, {})
    env, none = program.environment(args), Copies({})
    copies = {program.inputs[i]: x for i, x in given.items()}

    def step(eqn: Equation, inputs: list[Array]) -> list[Array]:
        held = [
            none if jaxprs.is_literal(x) else copies.get(x, none) for x in eqn.invars
        ]
        if not any(x.narrow for x in held):
            return jaxprs.bind(eqn, inputs)
        if (narrow := held[0].narrow.get(_narrowing(eqn) or "")) is not None:
            with jaxprs.context(eqn):
                return [_cast(inputs[0], narrow) if held[0].differentiated else narrow]
        if not primitives.rearranges(eqn):
            return _enter(eqn, inputs, held, caches)
        outputs = jaxprs.bind(eqn, inputs)
        moved = {k: jaxprs.bind(eqn, [x]) for k, x in held[0].narrow.items()}
        for i, x in enumerate(eqn.outvars):
            copies[x] = Copies({k: moved[k][i] for k in moved}, held[0].differentiated)
        return outputs

    jaxprs.evaluate(program.equations, env, step)
    return [jaxprs.read(env, x) for x in program.outputs]


def _enter(
    eqn: Equation, inputs: list[Array], held: list[Copies], caches: _Caches
) -> list[Array]:
    scan = jaxprs.as_scan(eqn)
    if not (scan or jaxprs.is_call(eqn)):
        return jaxprs.bind(eqn, inputs)
    body = jaxprs.body(eqn)
    if not any(
        x.narrow.keys() & y
        for x, y in zip(held, wanted(body, caches.wanted), strict=True)
    ):
        return jaxprs.bind(eqn, inputs)
    if not scan:
        block = jax.jit(lambda inputs, held: run(body, inputs, held, caches))
        with jaxprs.context(eqn):
            block = caches.jitted.setdefault(id(body.equations), block)
            return block(inputs, dict(enumerate(held)))
    a, b = scan.num_consts, scan.num_consts + scan.num_carry

    def step(
        carry: list[Array], sliced: tuple[list[Array], list[dict[str, Array]]]
    ) -> tuple[list[Array], list[Array]]:
        xs, narrow = sliced
        layers = [
            Copies(y, x.differentiated) for x, y in zip(held[b:], narrow, strict=True)
        ]
        given = [*held[:a], *[Copies({})] * len(carry), *layers]
        outputs = run(body, [*inputs[:a], *carry, *xs], dict(enumerate(given)), caches)
        return outputs[: len(carry)], outputs[len(carry) :]

    xs = inputs[b:], [x.narrow for x in held[b:]]
    with jaxprs.context(eqn):
        carry, ys = lax.scan(step, inputs[a:b], xs, **scan.options)
    return [*carry, *ys]
