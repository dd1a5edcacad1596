"""The gradient of one mean, where each microbatch needs a loss of its own.

A microbatch's loss is its sum over its count, and the loop weighs it by that count. So
`transform` sees its own gradient, and a window gets a sum and a weight.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaccum._base import arrays, mapped
from jaccum._core import rules
from jaccum._core.rules import ReduceOp
from jaccum._jaxpr import jaxprs
from jaccum._loop.gradient import Combined, Others
from jaccum._loop.results import Output, Result, output
from jaccum._lower import empty_rows, own_results, parameters
from jaccum._lower.microbatch import Microbatch, StageLoop
from jaccum._lower.passes import Passes
from jaccum._lower.sums import Sums
from jaccum._partition import arrange, graph
from jaccum._partition.graph import COPY, Node, Value
from jaccum._partition.means import Mean
from jaccum._partition.partition import Kind
from jaccum._partition.replay import Replay, Values
from jaccum._partition.stages import Stage


@dataclasses.dataclass(frozen=True)
class Totals:
    """Scalars of the whole batch.

    Attributes:
        count: What the loss divides by, without its guard.
        guard: What the guard multiplies the loss by.
        penalty: The weight with which a term that reads no row is added.
    """

    count: Array
    guard: Array
    penalty: Array


def _at_least_one(count: Array) -> Array:
    """A count of 0 is not divided by: its sum is taken as it is."""
    return jnp.where(count == 0, 1, count)


def _totals(passes: Passes, mean: Mean, before: Callable[[], Array] | None) -> Totals:
    """`before` gives the weight in a window, which applies the guard when it closes."""
    batch, dtype = passes.reading.batch, arrays.at_least_float32(mean.value.aval.dtype)
    count = jnp.array(batch.rows if batch else passes.reading.partition.total, dtype)
    if mean.counts:
        passes.make([mean.counts[0].total])
        count = passes.env[mean.counts[0].total].astype(dtype).reshape(())
    count = mapped.psum(count, passes.reading.own_axes)
    one = jnp.ones_like(count)
    if before:  # A window drops a call with a weight that is negative, or not finite.
        weights = [x.weight for x in passes.reading.terms if x.reduction == "mean"]
        passes.make(weights)
        given = [jnp.astype(passes.read(x), dtype) for x in weights]
        if given := given + [count] * bool(mean.counts):
            are_valid = jnp.stack([(x >= 0) & (x < jnp.inf) for x in given])
            count = arrays.nan_if(~are_valid.all(), count)
    if mean.guard is None:
        return Totals(count, one, count if before else _at_least_one(count))
    guarded = functools.partial(divisor, mean)
    if before is None:
        own = _at_least_one(guarded(count))
        return Totals(count, _at_least_one(count) / own, own)
    if not mean.has_penalty:
        return Totals(count, one, count)
    # Over the window these add up to its divisor, so that the penalty counts once.
    old = before().astype(dtype)
    new, old = (jnp.where(x == 0, 0, guarded(x)) for x in (old + count, old))
    return Totals(count, one, new - old)


def divisor(mean: Mean, total: Array) -> Array:
    """What a mean divides by, if its first count has this `total`."""
    assert mean.guard is not None
    ratio = mean.guard.repeats / mean.counts[0].repeats
    return mean.guard.apply_guard(total * ratio) / ratio


class _Term:
    """One mean, as a program for one microbatch."""

    def __init__(self, passes: Passes, mean: Mean) -> None:
        partition, self.mean = passes.reading.partition, mean
        self._multiples: dict[Value, float] = {}
        for x in mean.counts:
            self._multiples[x.total] = ratio = x.repeats / mean.counts[0].repeats
            self._multiples |= {x.guarded[0]: ratio * x.guarded[1]} if x.guarded else {}
        self.replaced = {*self._multiples, *mean.tests}
        self.count = (
            partition.makers[mean.counts[0].total].inputs[0] if mean.counts else None
        )
        self._nodes = [
            x
            for x in mean.nodes
            if partition.kinds.get(x) is not Kind.BY_ROW
            and not (x in partition.mixed_at or x.has_effects or x.outputs[0].fact.rows)
        ]
        reads = graph.needed(self._nodes, [mean.value], self.replaced)[1]
        self.sums = [x for x in reads if partition.kind(x) is Kind.BY_ROW]

    def reads(self, values: Sequence[Value]) -> list[Value]:
        """What it needs from outside the loop, to make `values` as well as the loss."""
        reads = graph.needed(self._nodes, [*values, self.mean.value], self.replaced)[1]
        return [x for x in reads if x not in self.replaced and x not in self.sums]

    def depends_on_count(self, values: Sequence[Value]) -> bool:
        reads = graph.needed(self._nodes, values, self.replaced)[1]
        return not self.replaced.isdisjoint(reads)

    def start(self, env: Values, count: Array) -> None:
        """Puts the whole batch's `count` in place of the guarded one."""
        for x, factor in self._multiples.items():
            value = _at_least_one(count) * factor
            env[x] = jnp.full(
                x.shape, value if x.is_inexact else jnp.round(value), x.aval.dtype
            )
        env |= {
            x: jnp.full(x.shape, on, x.aval.dtype) for x, on in self.mean.tests.items()
        }

    def make(self, replay: Replay, env: Values, values: Sequence[Value]) -> None:
        def step(node: Node, args: list[Array]) -> list[Array]:
            if node.name == COPY:
                return (
                    [jnp.astype(args[0], node.outputs[0].aval.dtype)]
                    if node.inputs[0] in self.sums
                    else args
                )
            for i in range(len(args)):
                if (node, i) in self.mean.penalties and replay.once is not None:
                    args[i] = args[i] * replay.once.astype(node.inputs[i].aval.dtype)
            return replay.step(node, args)

        jaxprs.evaluate(graph.needed(self._nodes, values, env)[0], env, step)


class Added(NamedTuple):
    """What the loop has combined, and whether a count of 0 is proved to add nothing."""

    combined: Combined
    asked: list[object]
    counts: list[Array]
    vanishes: bool


def add(
    passes: Passes,
    sums: Sums,
    means: Sequence[Mean],
    before: Callable[[], Array] | None,
    has_window: bool,
) -> Added:
    """Adds the gradient of `means` to `sums`. `before` is as in `_totals`."""
    call = passes.reading.call
    totals = [_totals(passes, x, before) for x in means]
    body = _Body(passes, means, totals, before is not None, has_window)
    transform = call.settings.transform and functools.partial(
        parameters.transform, call, sums.params
    )
    loop = body.loop.loop(
        body,
        skip_empty=body.skips,
        transform=transform,
        state_rules=call.state_rules() if own_results.carries(call) else (),
    )
    combined = sums.run(loop, Others())
    passes.keep(body.exports, combined.aux[0])
    vanishes = body.is_masked or not any(x.counts for x in means)
    return Added(combined, combined.aux[1], [x.count for x in totals], vanishes)


class _Body:
    """The loop in which each microbatch returns its own loss for each mean.

    Attributes:
        is_masked: Whether the sums are proved to be zero where the masks are.
        skips: Whether a microbatch that is masked out is not run.
        exports: What the loop also makes for the code after it.
    """

    def __init__(
        self,
        passes: Passes,
        means: Sequence[Mean],
        totals: Sequence[Totals],
        in_window: bool,
        has_window: bool,
    ) -> None:
        reading, settings = passes.reading, passes.reading.call.settings
        self._passes, self._in_window = passes, in_window
        self._terms = [_Term(passes, x) for x in means]
        # Replicas with losses of their own average them, but for a window's sum.
        self._replicas = lax.axis_size(reading.own_axes)
        self._divisors = [
            1
            if x.counts or (has_window and x.reduction is ReduceOp.SUM)
            else self._replicas
            for x in means
        ]
        summed = [x for term in self._terms for x in term.sums if x.fact.summed]
        counts = [x for mean in means for x in mean.counts]
        masked = empty_rows.find(passes, counts, summed)
        self.is_masked = bool(masked and masked.is_proved)
        self.skips = self.is_masked and settings.skip_empty

        # Any looped value that the sums read is made again, and so is differentiated.
        stage = Stage(0, reading.partition.total)
        last = max(filter(None, map(passes.stages.of, summed)), default=stage)
        self._results = [[*x.sums, *filter(None, [x.count])] for x in self._terms]
        self._reads = [
            [x for x in passes.stages.body(stage, own, False)[1] if x.constant is None]
            for own in self._results
        ]
        self.exports = [] if self._changes_values() else passes.missing(last)
        if masked and self.skips:
            self.exports = [x for x in self.exports if x in masked.zero]
        self._results[0] = list(dict.fromkeys([*self._results[0], *self.exports]))
        self._prints = last == stage and stage not in passes.printed
        passes.printed.update([stage] * self._prints)

        self.loop = self._prepare(stage)
        self._totals = [
            [self.loop.add(x, has_rows=False) for x in vars(own).values()]
            for own in totals
        ]
        self._guard = None
        if masked and (reading.terms or settings.skip_empty or settings.transform):
            self._guard = masked, self.loop.add(masked.counted_rows(passes), True)

    def _changes_values(self) -> bool:
        """Whether the model's values differ from the program's, as its count does."""
        for term, reads in zip(self._terms, self._reads, strict=True):
            differs = self._replicas > 1 or any(x.guarded for x in term.mean.counts)
            if term.mean.nested or (differs and term.depends_on_count(reads)):
                return True
        return False

    def _prepare(self, stage: Stage) -> StageLoop:
        passes = self._passes
        _, first = passes.stages.body(stage, self._results[0], self._prints)
        outside = [x for x in first if x not in self._reads[0]]
        for term, reads in zip(self._terms, self._reads, strict=True):
            outside += term.reads(reads)
        passes.make(outside)
        loop = passes.stage_loop(stage)
        loop.give(passes.env, outside)
        if own_results.carries(passes.reading.call):
            loop.carry_state()
        return loop

    def __call__(self, microbatch: Microbatch) -> Result:
        reading = self._passes.reading
        found = [self._run(microbatch, i) for i in range(len(self._terms))]
        loss, first = [x for x, _ in found], found[0][1]
        outputs = [microbatch.exported(x, first[x]) for x in self.exports]
        asked = own_results.count(reading.values.aux)
        own, state = own_results.of(reading.call, microbatch, asked, loss[0].weight)
        return Result(loss, (outputs, own), state)

    def _run(self, microbatch: Microbatch, i: int) -> tuple[Output, Values]:
        """The microbatch's loss for mean `i`, and its part of that one's results."""
        term, results, reading = self._terms[i], self._results[i], self._passes.reading
        whole = Totals(*(microbatch[x] for x in self._totals[i]))
        count = jnp.full_like(whole.count, microbatch.rows)
        if term.count:
            (own,) = microbatch.run([term.count], prints=False)
            count = own.astype(count.dtype).reshape(())
        all_rows = reading.batch.rows if reading.batch else reading.partition.total
        all_rows *= self._replicas
        by_count = rules.divide(count, whole.count)
        share = jnp.where(whole.count == 0, microbatch.rows / all_rows, by_count)
        once = self._divisors[i] * whole.penalty * share / _at_least_one(whole.count)
        microbatch.replay = dataclasses.replace(microbatch.replay, once=once)

        env = microbatch.given()
        term.start(env, whole.count)
        term.make(microbatch.replay, env, self._reads[i])
        parts = microbatch.run(results, self._prints and not i, env)
        found, is_counted = dict(zip(results, parts, strict=True)), None
        if self._guard:
            masked, rows = self._guard
            sums = {x: found[x] for x in term.sums if x.fact.summed}
            is_counted = masked.counts(microbatch[rows], [*sums.values()])
            found |= {x: jnp.where(is_counted, y, 0) for x, y in sums.items()}
            count = count if masked.is_proved else jnp.where(is_counted, count, 0)

        for x in term.sums:
            env[x] = found[x] if x.fact.summed else arrange.restore(x, found[x])
        term.make(microbatch.replay, env, [term.mean.value])
        part = jnp.astype(jaxprs.read(env, term.mean.value), count.dtype)
        part = part * once if term.mean.is_penalty else part
        part /= self._divisors[i]
        loss = _weighed(term.mean, part, count, whole, is_counted, self._in_window)
        return loss, found


def _weighed(
    mean: Mean,
    part: Array,
    count: Array,
    whole: Totals,
    is_counted: Array | None,
    in_window: bool,
) -> Output:
    """A microbatch's own loss, from its `part` of the whole batch's."""
    keeps = is_counted is None
    if mean.reduction is ReduceOp.SUM:
        return dataclasses.replace(
            empty_rows.marker(None, is_counted), value=part, dtype=part.dtype
        )
    weight = _at_least_one(count)
    value = part * (whole.guard * _at_least_one(whole.count) / weight)
    if is_counted is not None:
        has_penalty = (whole.count == 0) & (mean.has_penalty and not in_window)
        weight = jnp.where(is_counted | has_penalty | (count != 0), weight, 0)
    found = output("", value, weight, "mean")
    return dataclasses.replace(
        found,
        is_loss=True,
        may_be_empty=not keeps,
        count=count + 0 * whole.count,
        total=whole.count,
    )
