"""`lax.custom_linear_solve`, which `jnp.linalg.solve` and the iterative solvers use.

It has up to four programs: the solver, the product with the matrix, and their
transposes. Each maps vectors like the right-hand side to others. If all do so row by
row, then so do the solve and its derivatives, which JAX makes of nothing else.
"""

import itertools
from collections.abc import Callable, Sequence

import jax
from jax import Array

from jaccum._jaxpr import jaxprs
from jaccum._jaxpr.jaxprs import Equation, Jaxpr

NAME = "custom_linear_solve"

_SOLVER_FIRST = ("solve", "transpose_solve", "matvec", "vecmat")


def _parts(eqn: Equation) -> dict[str, range]:
    """For each program, the positions of the operands that it closes over."""
    lengths = eqn.params["const_lengths"]
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    found = dict(zip(lengths._fields, itertools.starmap(range, bounds), strict=True))
    given = eqn.params["jaxprs"]
    return {k: found[k] for k in _SOLVER_FIRST if getattr(given, k) is not None}


def first_vector(eqn: Equation) -> int:
    """The position of the right-hand side's first leaf among the operands."""
    return sum(eqn.params["const_lengths"])


def programs(eqn: Equation) -> list[tuple[jaxprs.Program, list[int]]]:
    """Its programs, the solver first, with the positions of the operands they take."""
    vectors = range(first_vector(eqn), len(eqn.invars))
    return [
        (jaxprs.program(getattr(eqn.params["jaxprs"], k)), [*own, *vectors])
        for k, own in _parts(eqn).items()
    ]


def are_products(eqn: Equation) -> list[bool]:
    """Which programs are products. JAX never differentiates the solvers."""
    return [not k.endswith("solve") for k in _parts(eqn)]


def run(
    eqn: Equation,
    call: Callable[[int, Array, Sequence[Array]], list[Array]],
    ids: Array,
    args: Sequence[Array],
) -> list[Array]:
    """Solves for the rows `ids`. `call(i, ids, args)` runs one of the programs."""
    parts, first = _parts(eqn), first_vector(eqn)

    def trace(i: int, own: range) -> Jaxpr:
        def program(ids: Array, closed: list[Array], b: list[Array]) -> list[Array]:
            return call(
                i, ids, [*args[: own.start], *closed, *args[own.stop : first], *b]
            )

        return jax.make_jaxpr(program)(ids, [args[j] for j in own], [*args[first:]])

    traced = {k: trace(i, own) for i, (k, own) in enumerate(parts.items())}
    lengths = eqn.params["const_lengths"]
    closed = {k: [ids, *(args[j] for j in own)] for k, own in parts.items()}
    return eqn.primitive.bind(
        *(x for k in lengths._fields for x in closed.get(k, ())),
        *args[first:],
        const_lengths=lengths._replace(**{k: len(x) for k, x in closed.items()}),
        jaxprs=eqn.params["jaxprs"]._replace(**traced),
    )
