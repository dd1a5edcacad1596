"""The tail and its derivative, which says what each of the head's results is worth.

Both are one program. Only what the derivative needs is run before the gradient's loop,
so where that is masks alone, as for a masked mean, the model runs once.
"""

from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import Tracer

from jaccum._base import arrays
from jaccum._base.types import PyTree
from jaccum._jaxpr import jaxprs, lookups, primitives
from jaccum._lower.cut import Cut, Side
from jaccum._partition import graph, proof, replay
from jaccum._partition.derivatives import StaleRuleError
from jaccum._partition.graph import Node, Value
from jaccum._partition.replay import Values
from jaccum._rows.slices import IndexedSlices

Objective = Callable[[PyTree], tuple[Array, Array]]
"""From `fun`'s result to the scalar to differentiate, and its weight."""


class Tail:
    """Runs in two parts: `start`, and then `finish`.

    Attributes:
        first: The values that `start` needs.
        reads: Those that `finish` needs.
    """

    def __init__(
        self, cut: Cut, objective: Objective, tables: Mapping[Value, str]
    ) -> None:
        nodes = _with_casts(cut, tables)
        _, reads = graph.needed(nodes, cut.outputs, keep=lambda _: True)
        self.reads = [x for x in reads if x.constant is None]
        looked_up = {tables[x]: x for x in self.reads if x in tables}
        self._varied = [x for x in self.reads if x.fact.active and x not in tables]
        self._cut, self._tables = cut, looked_up

        def both(*values: Array) -> tuple[object, ...]:
            known = dict(zip(self.reads, values, strict=True))

            def run(
                by_name: dict[str, Array], dense: list[Array]
            ) -> tuple[Array, tuple[Array, Array, list[Array]]]:
                env = known | dict(zip(self._varied, dense, strict=True))
                env |= {looked_up[name]: x for name, x in by_name.items()}
                replay.run_whole(nodes, env)
                outputs = [replay.read(env, x) for x in cut.outputs]
                scalar, weight = objective(cut.trace.result(outputs))
                return scalar, (scalar, weight, outputs)

            by_name = {name: known[x] for name, x in looked_up.items()}
            dense = [known[x] for x in self._varied]
            pull_back, (scalar, weight, outputs) = lookups.vjp(run, by_name, dense)
            one = arrays.full_like(jax.typeof(scalar), 1)
            return (weight, *pull_back(one)), outputs

        try:
            program, structure = jaxprs.trace(both, *(x.aval for x in self.reads))
        except jax.errors.UnexpectedTracerError as error:
            raise StaleRuleError from error
        members = (x for node in nodes for x in node.members or [node])
        closed = {id(x.constant) for node in members for x in node.inputs}
        closed |= {id(x.constant) for x in cut.outputs}
        if any(
            isinstance(x, Tracer) and id(x) not in closed
            for x in program.constants.values()
        ):
            raise StaleRuleError
        self._graph = graph.build(program, regions=False)
        self._early = structure.children()[0]
        self._env: Values = {}
        # Effects keep their order, so one that gives data brings all the others early.
        effects = list(filter(proof.has_effects, self._graph.nodes))
        early = {*effects} if any(x.name not in proof.PRINTS for x in effects) else ()
        self._started, needs = graph.needed(
            self._graph.nodes,
            self._graph.outputs[: self._early.num_leaves],
            keep=lambda node: node in early,
        )
        self._names = dict(zip(self._graph.inputs, self.reads, strict=True))
        self.first = [self._names[x] for x in needs if x in self._names]

    def _run(self, nodes: Sequence[Node], env: Values) -> None:
        self._env |= {own: env[x] for own, x in self._names.items() if x in env}
        replay.run_whole(nodes, self._env)

    def start(self, env: Values) -> tuple[Array, Values, dict[Value, IndexedSlices]]:
        """The loss's weight, the seeds, and the gradients of the tail's own look-ups.

        A value on which the loss does not depend gets no seed: zeros would make a NaN
        of an infinite derivative, and would be as large as the logits in `aux`.
        """
        self._run(self._started, env)
        outputs = self._graph.outputs[: self._early.num_leaves]
        weight, by_name, dense = self._early.unflatten(
            jnp.asarray(replay.read(self._env, x)) for x in outputs
        )
        makers = {x: node for node in self._started for x in node.outputs}
        found = zip(
            self._varied, dense, outputs[len(outputs) - len(dense) :], strict=True
        )
        seeds = {x: seed for x, seed, own in found if not _is_zero(own, makers)}
        return weight, seeds, {self._tables[k]: x for k, x in by_name.items()}

    def finish(self, env: Values) -> PyTree:
        """`fun`'s result."""
        outputs, done = self._graph.outputs[self._early.num_leaves :], {*self._started}
        rest = [node for node in self._graph.nodes if node not in done]
        self._run(graph.needed(rest, outputs, keep=proof.has_effects)[0], env)
        return self._cut.trace.result([replay.read(self._env, x) for x in outputs])


def _with_casts(cut: Cut, tables: Mapping[Value, str]) -> list[Node]:
    """The tail, and the casts of the sparse tables that it reads."""
    casts, copies = [], {*tables}
    for node in cut.nodes(Side.HEAD):
        if node.members or len(node.inputs) != 1 or node.inputs[0] not in copies:
            continue
        if primitives.is_identity(node.eqn) or primitives.float_cast(node.eqn):
            casts.append(node)
            copies.update(node.outputs)
    tail = cut.nodes(Side.TAIL)
    return graph.needed(casts, (x for node in tail for x in node.inputs))[0] + tail


def _is_zero(x: Value, makers: Mapping[Value, Node]) -> bool:
    while x in makers and primitives.spreads(makers[x].eqn):
        x = makers[x].inputs[0]
    is_literal = x.constant is not None and not isinstance(x.constant, Array)
    return is_literal and not x.shape and not x.constant
