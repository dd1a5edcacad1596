"""The gradient of any loss: from the last stage back to the first."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaccum._base import arrays
from jaccum._base.types import PyTree
from jaccum._core import row_rules
from jaccum._loop.gradient import Others
from jaccum._loop.results import Result, Seed
from jaccum._lower import backward, empty_rows, own_results
from jaccum._lower.backward import Objective
from jaccum._lower.microbatch import Microbatch
from jaccum._lower.passes import Passes
from jaccum._lower.sums import Sums, plus
from jaccum._partition import arrange, graph
from jaccum._partition.counts import Count
from jaccum._partition.graph import Node, Value
from jaccum._partition.partition import Kind
from jaccum._partition.stages import Stage
from jaccum._rows.slices import Gradient


class Sweep:
    """Adds the gradient of a function of some values to `sums`.

    Attributes:
        asked: The leaves of `aux` that were asked of each microbatch.
    """

    def __init__(self, passes: Passes, sums: Sums, counts: Sequence[Count]) -> None:
        """A microbatch in which the masks of `counts` are zero may be left out."""
        self._passes, self._sums, self._counts = passes, sums, counts
        shared = passes.reading.by_role().shared
        self._params = {shared[x.position]: i for i, x in enumerate(sums.params)}
        self._tables = {shared[x.position]: x.name for x in sums.params if x.sparse}
        self._pending: dict[Value, PyTree] = {}  # Only a table's is sparse.
        self._remaining = dict(passes.stages.outside)
        self._reached: set[Value] = set()
        self.asked: list[PyTree] = []
        self.has_skipped = False

    def run(self, values: Sequence[Value], objective: Objective) -> None:
        partition, stages = self._passes.reading.partition, self._passes.stages
        self._reached = graph.reached(list(partition.kinds), values)
        found = sorted({*filter(None, map(stages.of, self._reached))}, reverse=True)
        last, *earlier = found or [Stage(0, partition.total)]
        nodes = self._take_after(last.level)
        self._add(
            backward.pull_back(self._passes, nodes, self._tables, values, objective)
        )
        self._loop(last, is_last=True)
        for stage in earlier:
            self._outside(stage.level)
            self._loop(stage, is_last=False)
        self._outside(-1)
        replicas = lax.axis_size(self._passes.reading.shared_axes)
        for x, grad in self._pending.items():
            if x in self._params:  # All replicas that share the batch have all of it.
                own = (
                    grad
                    if replicas == 1
                    else row_rules.scale(grad, jnp.float32(1 / replicas))
                )
                self._sums.add(self._params[x], own)

    def _add(self, cotangents: dict[Value, Gradient]) -> None:
        self._pending |= {
            x: plus(self._pending.get(x), y) for x, y in cotangents.items()
        }

    def _take_after(self, level: int) -> list[Node]:
        """What waits for the loops of `level` and has not been differentiated."""
        kinds, found = self._passes.reading.partition.kinds, []
        for node, own in list(self._remaining.items()):
            if kinds[node] is Kind.SHARED:
                found.append(node)
            elif own > level:
                found.append(node)
                del self._remaining[node]
        return found

    def _outside(self, level: int) -> None:
        nodes = self._take_after(level)
        made = [x for node in nodes for x in node.outputs if x in self._pending]
        if made:
            given = [self._pending.pop(x) for x in made]
            self._add(
                backward.pull_back(self._passes, nodes, self._tables, made, given)
            )

    def _loop(self, stage: Stage, is_last: bool) -> None:
        passes, call = self._passes, self._passes.reading.call
        seeded = [x for x in self._pending if passes.stages.of(x) == stage]
        if not (seeded or is_last):
            return
        reads = passes.stages.body(stage, seeded, prints=False)[1]
        others = [
            x
            for x in reads
            if x in self._reached and x in passes.reading.partition.makers
        ]
        others.sort(key=lambda x: bool(x.fact.rows))
        masked = None if others else empty_rows.find(passes, self._counts, seeded)
        zero = masked.zero if masked else ()
        skips = bool(masked and masked.is_proved and call.settings.skip_empty)
        self.has_skipped |= skips
        passes.make(passes.stages.body(stage, passes.missing(stage), False)[1])
        prints = stage not in passes.printed
        passes.printed.add(stage)
        wanted = [x for x in passes.missing(stage) if x in zero or not skips]
        loop = passes.prepare(stage, [*seeded, *wanted], prints)
        cotangents = [loop.add_like(x, self._pending.pop(x)) for x in seeded]
        counted = masked and loop.add(masked.counted_rows(passes), has_rows=True)
        counts = [
            passes.reading.partition.makers[x.total].inputs[0] for x in self._counts[:1]
        ]
        asked = own_results.count(passes.reading.values.aux) * is_last
        results = list(dict.fromkeys([*seeded, *wanted, *(counts if asked else ())]))

        def body(microbatch: Microbatch) -> Result:
            found = dict(zip(results, microbatch.run(results, prints), strict=True))
            is_counted = (
                masked.counts(microbatch[counted], [found[x] for x in seeded])
                if masked and counted
                else None
            )
            seeds = [
                Seed(microbatch.once(x, found[x]), microbatch[slot])
                for x, slot in zip(seeded, cotangents, strict=True)
            ]
            if is_counted is not None:
                sums = [x for x in seeded if not x.fact.rows]
                found |= {x: jnp.where(is_counted, found[x], 0) for x in sums}
            outputs = [microbatch.exported(x, found[x], x in zero) for x in wanted]
            weight = (
                found[counts[0]].reshape(()) if asked and counts else microbatch.rows
            )
            own, _ = own_results.of(call, microbatch, asked, jnp.float32(weight))
            return Result(
                empty_rows.marker(masked, is_counted), (outputs, own), [], seeds
            )

        slots = [loop.slots[x] for x in others]
        positions = Others(
            *([x.position for x in slots if x.field == k] for k in Others._fields)
        )
        combined = self._sums.run(loop.loop(body, skip_empty=skips), positions)
        passes.keep(wanted, combined.aux[0])
        self.asked += combined.aux[1]
        self._add(
            dict(zip(others, map(_restore, others, combined.cotangents), strict=True))
        )


def _restore(x: Value, cotangent: Array) -> Array:
    if x.fact.rows:
        cotangent = arrange.from_rows(cotangent, x.fact.rows, len(x.shape))
    return arrays.shard_like(cotangent.astype(x.aval.dtype), x.aval)
