"""Finding a program's custom backward rules, and tracing each one by itself."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaccum._jaxpr import flow, jaxprs, linearity, localize
from jaccum._jaxpr.flow import NONE, Labels
from jaccum._jaxpr.jaxprs import Equation, Program, Variable


class Use(NamedTuple):
    """An equation with a rule, through which a gradient goes.

    Attributes:
        enclosing: The calls and loops that it stands in.
        differentiated: The positions of the operands whose cotangents matter.
    """

    eqn: Equation
    enclosing: tuple[Equation, ...]
    differentiated: frozenset[int]

    def describe(self) -> str:
        params = jaxprs.parameters(self.eqn)
        inner = params.get("call_jaxpr")
        name = inner.jaxpr.debug_info.func_name if inner else jaxprs.name(self.eqn)
        return f"`{name}` ({jaxprs.location(*self.enclosing, self.eqn)})"

    def extent(self, operand: int) -> tuple[int, ...]:
        """An operand's shape, after the lengths of the loops that repeat it."""
        scans = filter(None, map(jaxprs.as_scan, self.enclosing))
        return *(x.options["length"] for x in scans), *self.eqn.invars[
            operand
        ].aval.shape


def _is_float(x: Variable) -> bool:
    return not hasattr(x.aval, "dtype") or jnp.issubdtype(x.aval.dtype, jnp.inexact)


class _Tangents(flow.Flow):
    """Labels what has a tangent, and with the rules that it has gone through."""

    def __init__(self) -> None:
        super().__init__()
        self.uses: dict[int, Use] = {}

    def choice(self, predicate: Labels, cases: Sequence[Labels]) -> Labels:
        return flow.union(cases)

    def step(self, eqn: Equation, operands: list[Labels]) -> list[Labels]:
        if not any(operands) or jaxprs.name(eqn) == "stop_gradient":
            return [NONE] * len(eqn.outvars)
        if jaxprs.has_rule(eqn):
            own = frozenset(i for i, x in enumerate(operands) if x)
            old = self.uses.get(id(eqn), Use(eqn, tuple(self.enclosing), own))
            self.uses[id(eqn)] = old._replace(differentiated=old.differentiated | own)
            return self.operation(eqn, [*operands, frozenset({id(eqn)})])
        if jaxprs.name(eqn) == "custom_jvp_call":  # Its body is not differentiated.
            return self.operation(eqn, operands)
        return super().step(eqn, operands)

    def operation(self, eqn: Equation, operands: list[Labels]) -> list[Labels]:
        labels = flow.union(operands)
        return [labels if _is_float(x) else NONE for x in eqn.outvars]


def uses(
    program: Program, inputs: Collection[int], outputs: Collection[int]
) -> list[Use]:
    """The rules between some of a program's inputs and some of its outputs."""
    tangents, moving = _Tangents(), frozenset({"tangent"})
    given = [
        moving if i in inputs and _is_float(x) else NONE
        for i, x in enumerate(program.inputs)
    ]
    labels = tangents.run(program, given)
    reached = flow.union(labels[i] for i in outputs)
    return [use for key, use in tangents.uses.items() if key in reached]


class _Numbers(flow.Recording):
    def constant(self, value: object) -> Labels:
        array = linearity.literal(value)
        if (
            array is None
            or array.shape
            or not jnp.issubdtype(array.dtype, jnp.floating)
        ):
            return NONE
        return frozenset({array.tobytes()})


def numbers(program: Program) -> Callable[[Use], list[Labels]]:
    """The literal floats in each operand of a use, such as a mean's count of rows."""
    found = _Numbers()
    found.run(program, [NONE] * len(program.inputs))
    return lambda use: found.operands.get(id(use.eqn), [NONE] * len(use.eqn.invars))


def cotangents(use: Use) -> dict[int, Labels]:
    """How the cotangent of each differentiated operand depends on those given."""
    program, count = backward(use)
    labels = linearity.of_outputs(program, count, record=True)
    # A solver's loop, such as `odeint`'s, mixes cotangents and other values.
    loops = any(jaxprs.name(eqn) == "while" for eqn in jaxprs.walk(program))
    if loops and linearity.offsets(flow.union(labels)):
        labels = [linearity.LINEAR | {linearity.UNKNOWN}] * len(labels)
    return dict(zip(sorted(use.differentiated), labels, strict=True))


def backward(use: Use) -> tuple[Program, int]:
    """The rule's own program, and how many of its last inputs are cotangents."""
    eqn, wanted = use.eqn, sorted(use.differentiated)
    results = [i for i, x in enumerate(eqn.outvars) if _is_float(x)]

    def pull_back(operands: list[Array], given: list[Array]) -> tuple[Array, ...]:
        def apply(*varied: Array) -> list[Array]:
            new = dict(enumerate(operands)) | dict(zip(wanted, varied, strict=True))
            outputs = jaxprs.bind(eqn, list(new.values()))
            return [outputs[i] for i in results]

        return jax.vjp(apply, *(operands[i] for i in wanted))[1](given)

    given = [eqn.outvars[i].aval.to_ct_aval() for i in results]
    with eqn.ctx.manager:
        mesh = jax.sharding.get_abstract_mesh()
        jaxpr = jax.make_jaxpr(
            pull_back, axis_env=localize.axis_sizes(mesh, mesh.manual_axes)
        )([x.aval for x in eqn.invars], given)
    return jaxprs.program(jaxpr), len(given)
