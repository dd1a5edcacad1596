"""Where a backward pass is not linear in its cotangents.

JAX's own rules are linear. A `custom_vjp` that normalizes or quantizes its cotangent
may divide zero by zero. One that injects an auxiliary loss adds a gradient of its own.
"""

from collections.abc import Iterator, Sequence

import jax.numpy as jnp

from jaccum._programs import jaxprs, primitives
from jaccum._programs.jaxprs import Equation, Program


def _uses(
    program: Program, marks: Sequence[bool]
) -> Iterator[tuple[Equation, list[bool]]]:
    """The equations that read what comes from a marked input, and which operands do."""
    marked = {x for x, mark in zip(program.inputs, marks, strict=True) if mark}
    for eqn in program.equations:
        inputs = [not jaxprs.is_literal(x) and x in marked for x in eqn.invars]
        if not any(inputs):
            continue
        if scan := jaxprs.as_scan(eqn):
            first = scan.num_consts
            inputs[first : first + scan.num_carry] = [True] * scan.num_carry
        yield eqn, inputs
        for inner in () if primitives.is_kernel(eqn) else jaxprs.subprograms(eqn):
            # Calls, loops and branches take the last operands.
            yield from _uses(
                inner, ([True] * len(inner.inputs) + inputs)[len(inputs) :]
            )
        marked.update(eqn.outvars)


def divides_by(program: Program, marks: Sequence[bool]) -> bool:
    """Whether `program` may divide by something that comes from a marked input."""
    uses = _uses(program, marks)
    return any(inputs[i] for eqn, inputs in uses for i in primitives.divisors(eqn))


def adds_to(program: Program, marks: Sequence[bool]) -> bool:
    """Whether `program` may add an unmarked float to one from a marked input."""
    return any(
        jnp.issubdtype(x.aval.dtype, jnp.inexact)
        and not (mark or (jaxprs.is_literal(x) and not x.aval.shape and x.val == 0))
        for eqn, inputs in _uses(program, marks)
        if primitives.adds(eqn)
        for x, mark in zip(eqn.invars, inputs, strict=True)
    )
