"""Whether a backward pass gives zeros, and no NaN, for cotangents that are zero.

JAX's own rules are linear, and do. A `custom_vjp` that normalizes or quantizes its
cotangent may divide zero by zero.
"""

from collections.abc import Sequence

from jaccum._programs import jaxprs, primitives
from jaccum._programs.jaxprs import Program


def divides_by(program: Program, marks: Sequence[bool]) -> bool:
    """Whether `program` may divide by something that comes from a marked input."""
    marked = {x for x, mark in zip(program.inputs, marks, strict=True) if mark}
    for eqn in program.equations:
        inputs = [not jaxprs.is_literal(x) and x in marked for x in eqn.invars]
        if not any(inputs):
            continue
        if any(inputs[i] for i in primitives.divisors(eqn)):
            return True
        if scan := jaxprs.as_scan(eqn):
            first = scan.num_consts
            inputs[first : first + scan.num_carry] = [True] * scan.num_carry
        for inner in jaxprs.subprograms(eqn):
            # Calls, loops and branches take the last operands. Kernels are not read.
            count = len(inner.inputs)
            if not primitives.is_kernel(eqn) and divides_by(
                inner, ([True] * count + inputs)[len(inputs) :]
            ):
                return True
        marked.update(eqn.outvars)
    return False
