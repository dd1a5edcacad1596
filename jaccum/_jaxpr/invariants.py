"""Finding the scalars that a program makes from its parameters alone, in float16."""

from collections.abc import Collection, Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaccum._jaxpr import flow, jaxprs
from jaccum._jaxpr.flow import Labels
from jaccum._jaxpr.jaxprs import Equation, Program, Variable

_VARIES, _TRAINED, _HALF, _SCALAR = "varies", "trained", "half", "scalar"


class _Invariants(flow.Flow):
    def step(self, eqn: Equation, operands: list[Labels]) -> list[Labels]:
        if jaxprs.has_rule(eqn):  # What it may inject has to be weighed in the loop.
            return [frozenset({_VARIES})] * len(eqn.outvars)
        return super().step(eqn, operands)

    def operation(self, eqn: Equation, operands: list[Labels]) -> list[Labels]:
        labels = flow.union(operands) | ({_VARIES} if eqn.effects else set())
        if _VARIES in labels or _TRAINED not in labels:
            return [labels] * len(eqn.outvars)
        atoms = (*eqn.invars, *eqn.outvars)
        if any(getattr(x.aval, "dtype", None) == jnp.float16 for x in atoms):
            labels |= {_HALF}
        scalar = labels | {_SCALAR} if _HALF in labels else labels
        return [labels if x.aval.shape else scalar for x in eqn.outvars]


def _given(
    program: Program, trained: Collection[int], fixed: Collection[int]
) -> list[Labels]:
    return [
        frozenset({_TRAINED} if i in trained else () if i in fixed else {_VARIES})
        for i in range(len(program.inputs))
    ]


def has_any(program: Program, trained: Collection[int], fixed: Collection[int]) -> bool:
    """Inputs that are neither `trained` nor `fixed` differ between microbatches."""
    outputs = (x.aval for eqn in jaxprs.walk(program) for x in eqn.outvars)
    if not any(getattr(x, "dtype", None) == jnp.float16 for x in outputs):
        return False
    labels = _Invariants().run(program, _given(program, trained, fixed))
    return _SCALAR in flow.union(labels)


def last_ones(
    program: Program, trained: Collection[int], fixed: Collection[int]
) -> list[Variable]:
    """Those that are outputs, or meet what varies. Calls have to be inlined first."""
    env = _Invariants().environment(program, _given(program, trained, fixed))
    varying = (
        e for e in program.equations if any(_VARIES in env[x] for x in e.outvars)
    )
    used = [*(x for eqn in varying for x in eqn.invars), *program.outputs]
    return [
        x
        for x in dict.fromkeys(jaxprs.variables(used))
        if _SCALAR in env[x] and _VARIES not in env[x]
        if not x.aval.shape and jnp.issubdtype(x.aval.dtype, jnp.floating)
    ]


def inline(program: Program, args: Sequence[Array]) -> list[Array]:
    """Runs a program, so that a trace of it has no calls.

    A checkpoint round a loss is one. One round a layer stays, as it saves memory.
    """

    def step(eqn: Equation, inputs: list[Array]) -> list[Array]:
        is_scalar = not any(getattr(x.aval, "shape", ()) for x in eqn.outvars)
        with jaxprs.at_line_of(eqn):
            if jaxprs.is_call(eqn) or (jaxprs.remat_options(eqn) and is_scalar):
                with jaxprs.context(eqn):
                    return inline(jaxprs.body(eqn), inputs)
            return jaxprs.bind(eqn, inputs)

    env = program.environment(args)
    jaxprs.evaluate(program.equations, env, step)
    return [jaxprs.read(env, x) for x in program.outputs]


def divert(
    program: Program, args: Sequence[Array], taps: dict[Variable, Array]
) -> list[Array]:
    """Runs a program so that the `taps`, zeros, get those scalars' cotangents."""

    def step(eqn: Equation, inputs: list[Array]) -> list[Array]:
        with jaxprs.at_line_of(eqn):
            outputs = jaxprs.bind(eqn, inputs)
        return [
            lax.stop_gradient(y) + taps[x].astype(y.dtype) if x in taps else y
            for x, y in zip(eqn.outvars, outputs, strict=True)
        ]

    env = program.environment(args)
    jaxprs.evaluate(program.equations, env, step)
    return [jaxprs.read(env, x) for x in program.outputs]
