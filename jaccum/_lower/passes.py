"""The whole batch's values, each made once: on all rows, or by a loop."""

from collections.abc import Collection, Iterable, Sequence

import jax
from jax import Array

from jaccum._base import keys, mapped
from jaccum._jaxpr import jaxprs
from jaccum._loop import mapping
from jaccum._loop.results import Result
from jaccum._lower import trimming
from jaccum._lower.microbatch import Microbatch, StageLoop, own_ids
from jaccum._lower.reading import Reading, Returned
from jaccum._partition import arrange, graph, replay, rewrites
from jaccum._partition.graph import COPY, CUSTOM, Node, Value
from jaccum._partition.replay import Replay, Values
from jaccum._partition.stages import Stage


class Passes:
    """Makes values when they are asked for.

    All loops have the same microbatches, and so draw the same random numbers.

    Attributes:
        env: The values that are known.
        printed: The stages that have printed what they print.
    """

    def __init__(self, reading: Reading) -> None:
        self.reading, self.stages = reading, reading.stages
        given = jax.tree.leaves(reading.inputs)
        self.env: Values = dict(zip(reading.partition.inputs, given, strict=True))
        self.printed: set[Stage] = set()
        self._trimming = trimming.prepare(reading)
        self._effects = [x for x in self.stages.outside if x.has_effects]

    def stage_loop(self, stage: Stage) -> StageLoop:
        return StageLoop(self.reading, self._trimming, stage)

    def prepare(
        self, stage: Stage, results: Iterable[Value], prints: bool
    ) -> StageLoop:
        """The loop for some of a stage's `results`, with all that it reads."""
        _, reads = self.stages.body(stage, results, prints)
        self.make(reads)
        loop = self.stage_loop(stage)
        loop.give(self.env, reads)
        return loop

    def missing(self, stage: Stage) -> list[Value]:
        return [x for x in self.stages.exports.get(stage, ()) if x not in self.env]

    def keep(self, values: Sequence[Value], totals: Sequence[Array]) -> None:
        """Takes what a loop has put together."""
        self.env.update(zip(values, map(arrange.restore, values, totals), strict=True))

    def make(self, values: Collection[Value], effects: Collection[Node] = ()) -> None:
        """Adds `values` to `env`, and runs some nodes for their `effects`."""
        while True:
            nodes, reads = self._needed(values, {*effects})
            waiting = [x for x in reads if x not in self.env and self.stages.of(x)]
            if not waiting:
                break
            stage = min(filter(None, map(self.stages.of, waiting)))
            wanted = [x for x in waiting if self.stages.of(x) == stage]
            # A pass that has to run the model may as well give all of its results.
            runs_model = any(x.fact.trained for x in wanted)
            self._run(stage, self.missing(stage) if runs_model else wanted, runs_model)
        jaxprs.evaluate(nodes, self.env, self._forward)
        done = {*nodes}
        self._effects = [x for x in self._effects if x not in done]

    def finish(self) -> Returned:
        """What `fun` returns, once all its effects have happened."""
        for node, stage in self.stages.looped.items():
            if node.has_effects and stage not in self.printed:
                self._run(stage, self.missing(stage), prints=True)
        outputs = self.reading.partition.outputs
        self.make(outputs, self._effects)
        return self.reading.returned([self.read(x) for x in outputs])

    def read(self, x: Value) -> Array:
        batch = self.reading.batch
        return (
            batch.number(x)
            if batch and x.constant is not None
            else jaxprs.read(self.env, x)
        )

    def _needed(
        self, values: Collection[Value], effects: set[Node]
    ) -> tuple[list[Node], list[Value]]:
        """Effects keep their order, so one that gives data brings the earlier ones."""
        outside = list(self.stages.outside)
        effects = effects.intersection(self._effects)
        found = graph.needed(outside, values, self.env, keep=effects.__contains__)
        impure = [x for x in found[0] if x in self._effects and x.is_impure]
        if not impure:
            return found
        effects |= {*self._effects[: self._effects.index(impure[-1])]}
        return graph.needed(outside, values, self.env, keep=effects.__contains__)

    def _run(self, stage: Stage, values: list[Value], prints: bool) -> None:
        prints = prints and stage not in self.printed
        self.printed.update([stage] * prints)
        loop = self.prepare(stage, values, prints)

        def body(microbatch: Microbatch) -> Result:
            return Result(
                None,
                list(map(microbatch.exported, values, microbatch.run(values, prints))),
                [],
            )

        # A gradient's own derivative is JAX's, which can be a Hessian-vector product.
        own_backward = self.reading.trained is None
        self.keep(values, mapping.evaluate(loop.loop(body), own_backward))

    def _forward(self, node: Node, args: list[Array]) -> list[Array]:
        """Under differentiation a custom rule gives the value, and not its function."""
        active = {i: y for i, y in enumerate(args) if node.inputs[i].fact.active}
        rules = (jaxprs.name(eqn) in CUSTOM for eqn in node.equations())
        if (
            self.reading.trained is None
            or not (active and any(rules))
            or rewrites.is_extreme(node)
        ):
            return self.step(node, args)

        def run(varied: dict[int, Array]) -> tuple[list[Array], list[Array]]:
            return [], self.step(node, list((dict(enumerate(args)) | varied).values()))

        return jax.vjp(run, active, has_aux=True)[2]

    def step(
        self, node: Node, args: list[Array], own_share: bool = False
    ) -> list[Array]:
        """Runs a node outside the loops. `own_share` is as in `over_replicas`."""
        reading, axes = self.reading, self.reading.shared_axes
        if reading.batch is None:
            return replay.as_traced(node, args)
        if node.name == COPY:
            is_own = node.inputs[0].fact.summed and not self.stages.of(node.inputs[0])
            return mapped.psum(args, axes) if is_own else args
        if node not in reading.partition.mixed_at:
            return self._all_rows().step(node, args)
        if node.inputs and node.inputs[0].fact.rows:
            return [rewrites.over_replicas(node, args, axes, own_share)]
        pairs = zip(node.inputs, args, strict=True)
        return replay.as_traced(
            node, [y if x.constant is None else self.read(x) for x, y in pairs]
        )

    def _all_rows(self) -> Replay:
        reading, mesh = self.reading, jax.sharding.get_abstract_mesh()
        ids = own_ids(reading, reading.call.num_rows)
        return Replay(ids, mesh, keys.fold_in, reading.batch, silent=False)
