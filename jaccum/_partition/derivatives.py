"""A custom rule's derivative, as programs that can be read and run on fewer rows."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import Tracer

from jaccum._jaxpr import jaxprs, linearity
from jaccum._jaxpr.jaxprs import Equation, Program
from jaccum._partition import graph
from jaccum._partition.graph import Graph, Node


class StaleRuleError(Exception):
    """A rule closes over a value of the trace that called it, which has ended."""


def of(node: Node, active: tuple[bool, ...]) -> list[Graph]:
    """The derivative by the `active` inputs. Only inexact results have tangents.

    Of a `custom_jvp` it is one graph, from the inputs and tangents to the results and
    theirs. Of a `custom_vjp` it is two: from the inputs to the results and what is
    saved, and from that and the results' cotangents to the inputs'.
    """
    if active not in node.derivatives:
        programs = _trace(node.eqn, active)
        found = [graph.build(x, node.path, regions=False) for x in programs]
        if node.twin and len(node.twin.inputs) == len(active):
            for ours, twin in zip(found, _trace(node.twin.eqn, active), strict=True):
                graph.pair(ours, graph.build(twin, regions=False))
        node.derivatives[active] = found
    return node.derivatives[active]


def injects(node: Node, active: tuple[bool, ...]) -> bool:
    """Whether a `custom_vjp` may give a gradient for cotangents of zero."""
    count = sum(jnp.issubdtype(x.aval.dtype, jnp.inexact) for x in node.outputs)
    found = linearity.of_outputs(_trace(node.eqn, active)[1], count)
    return any(linearity.offsets(x) or linearity.UNKNOWN in x for x in found)


def _trace(eqn: Equation, active: tuple[bool, ...]) -> list[Program]:
    floats = [jnp.issubdtype(x.aval.dtype, jnp.inexact) for x in eqn.outvars]

    def call(args: Sequence[Array], *varied: Array) -> tuple[list[Array], list[Array]]:
        new = iter(varied)
        pairs = zip(args, active, strict=True)
        results = jaxprs.bind(eqn, [next(new) if on else x for x, on in pairs])
        return list(itertools.compress(results, floats)), results

    def push(args: list[Array], tangents: list[Array]) -> list[Array]:
        varied = list(itertools.compress(args, active))
        _, pushed, results = jax.jvp(
            lambda *xs: call(args, *xs), varied, tangents, has_aux=True
        )
        return [*results, *pushed]

    def pull(args: list[Array], cotangents: list[Array]) -> list[Array]:
        varied = itertools.compress(args, active)
        _, pull_back, results = jax.vjp(
            lambda *xs: call(args, *xs), *varied, has_aux=True
        )
        return [*results, *pull_back(cotangents)]

    types = [x.aval for x in eqn.invars]
    cotangents = [x.aval.to_ct_aval() for x in itertools.compress(eqn.outvars, floats)]
    try:
        if jaxprs.name(eqn) == "custom_jvp_call":
            tangents = list(itertools.compress(types, active))
            programs = [jaxprs.trace(push, types, tangents)[0]]
        else:
            both, _ = jaxprs.trace(pull, types, cotangents)
            programs = list(jaxprs.split(both, len(cotangents), len(floats)))
    except jax.errors.UnexpectedTracerError as error:
        raise StaleRuleError(eqn) from error
    if any(isinstance(x, Tracer) for x in programs[0].constants.values()):
        raise StaleRuleError(eqn)
    return programs
