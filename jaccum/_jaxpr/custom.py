"""Finding a program's custom backward rules, and tracing each one by itself."""

import functools
import inspect
import itertools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import Tracer

from jaccum._jaxpr import flow, high_level, jaxprs, linearity, localize
from jaccum._jaxpr.flow import NONE, Labels
from jaccum._jaxpr.jaxprs import Equation, Program, Variable

_JAX_NN = inspect.getfile(inspect.unwrap(jax.nn.softplus))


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
    eqn = use.eqn
    active = [i in use.differentiated for i in range(len(eqn.invars))]
    with eqn.ctx.manager:
        return _pull_back(eqn, active, keeps_results=False), sum(_floats(eqn))


def _floats(eqn: Equation) -> list[bool]:
    return list(map(_is_float, eqn.outvars))


def _call(
    eqn: Equation, active: Sequence[bool], args: Sequence[Array], *varied: Array
) -> tuple[list[Array], list[Array]]:
    """The inexact results, and all of them, with `varied` as the `active` operands."""
    new, pairs = iter(varied), zip(args, active, strict=True)
    results = jaxprs.bind(eqn, [next(new) if on else x for x, on in pairs])
    return list(itertools.compress(results, _floats(eqn))), results


def _pull_back(eqn: Equation, active: Sequence[bool], keeps_results: bool) -> Program:
    def pull(args: list[Array], cotangents: list[Array]) -> list[Array]:
        call = functools.partial(_call, eqn, active, args)
        varied = itertools.compress(args, active)
        _, pull_back, results = jax.vjp(call, *varied, has_aux=True)
        return [*(results if keeps_results else ()), *pull_back(cotangents)]

    given = [x.aval.to_ct_aval() for x in itertools.compress(eqn.outvars, _floats(eqn))]
    mesh = jax.sharding.get_abstract_mesh()
    trace = jax.make_jaxpr(pull, axis_env=localize.axis_sizes(mesh, mesh.manual_axes))
    return jaxprs.program(trace([x.aval for x in eqn.invars], given))


def identity(eqn: Equation) -> Hashable:
    """It is equal for equations that have the same function and the same rule.

    Those of `jax.nn`, such as `relu`, wrap one jitted function, and close over nothing.
    """
    inner = () if high_level.rule(eqn) else jaxprs.body(eqn).equations
    if (
        len(inner) == 1
        and jaxprs.is_call(inner[0])
        and jaxprs.calls_function_in(eqn, _JAX_NN)
    ):
        return "jax.nn", id(jaxprs.body(inner[0]).equations)
    return id(eqn)


class StaleRuleError(Exception):
    """A rule closes over a value of the trace that called it, which has ended."""


def derivative(eqn: Equation, active: Sequence[bool]) -> Program:
    """A rule's derivative by the `active` inputs. Only inexact results have tangents.

    That of a `custom_jvp` takes the inputs and their tangents, and gives the results
    and theirs. That of a `custom_vjp` takes the inputs and the results' cotangents, and
    gives the results and the inputs' cotangents.
    """

    def push(args: list[Array], tangents: list[Array]) -> list[Array]:
        call = functools.partial(_call, eqn, active, args)
        varied = list(itertools.compress(args, active))
        _, pushed, results = jax.jvp(call, varied, tangents, has_aux=True)
        return [*results, *pushed]

    types = [x.aval for x in eqn.invars]
    try:
        if (high_level.rule(eqn) or jaxprs.name(eqn)) == "custom_jvp_call":
            tangents = list(itertools.compress(types, active))
            program = jaxprs.trace(push, types, tangents)[0]
        else:
            program = _pull_back(eqn, active, keeps_results=True)
    except jax.errors.UnexpectedTracerError as error:
        raise StaleRuleError(eqn) from error
    if any(isinstance(x, Tracer) for x in program.constants.values()):
        raise StaleRuleError(eqn)
    return program
