"""The gradient of one mean, where each microbatch needs a loss of its own.

A microbatch's loss is its sum over its count, and the loop weighs it by that count. So
`transform` sees its own gradient, and a window gets a sum and a weight.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaccum._base import arrays
from jaccum._core import rules
from jaccum._core.loss import is_loss
from jaccum._core.rules import ReduceOp
from jaccum._jaxpr import jaxprs
from jaccum._loop.gradient import Combined, Others
from jaccum._loop.results import Output, Result, output
from jaccum._lower import empty_rows, own_results, parameters
from jaccum._lower.microbatch import Microbatch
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
) -> Added:
    """Adds the gradient of `means` to `sums`. `before` is as in `_totals`."""
    reading, stages, call = passes.reading, passes.stages, passes.reading.call
    terms = [_Term(passes, x) for x in means]
    totals = [_totals(passes, x, before) for x in means]
    summed = [x for term in terms for x in term.sums if x.fact.summed]
    # Any looped value that the sums read is made again, and so is differentiated.
    stage = Stage(0, reading.partition.total)
    own_stage = max(filter(None, map(stages.of, summed)), default=stage)
    masked = empty_rows.find(passes, [x for mean in means for x in mean.counts], summed)
    settings = call.settings
    is_guarded = masked and (
        is_loss(reading.values.loss) or settings.skip_empty or settings.transform
    )
    skips = bool(masked and masked.is_proved and settings.skip_empty)

    heads = [[*x.sums, *filter(None, [x.count])] for x in terms]
    reads = [
        [x for x in stages.body(stage, head, False)[1] if x.constant is None]
        for head in heads
    ]
    is_changed = any(
        x.mean.nested or (x.mean.guard and x.depends_on_count(y))
        for x, y in zip(terms, reads, strict=True)
    )
    wanted = [] if is_changed else passes.missing(own_stage)
    wanted = [x for x in wanted if not skips or (masked and x in masked.zero)]
    prints = own_stage == stage and stage not in passes.printed
    passes.printed.update([stage] * prints)
    heads[0] = list(dict.fromkeys([*heads[0], *wanted]))
    more = [x for x in stages.body(stage, heads[0], prints)[1] if x not in reads[0]]
    outside = [
        *more,
        *(x for term, own in zip(terms, reads, strict=True) for x in term.reads(own)),
    ]
    passes.make(outside)
    loop = passes.stage_loop(stage)
    loop.give(passes.env, outside)
    if own_results.carries(call):
        loop.carry_state()
    slots = [
        [loop.add(x, has_rows=False) for x in vars(own).values()] for own in totals
    ]
    counted = (
        loop.add(masked.counted_rows(passes), True) if masked and is_guarded else None
    )
    asked = own_results.count(reading.values.aux)
    all_rows = reading.batch.rows if reading.batch else reading.partition.total

    def body(microbatch: Microbatch) -> Result:
        loss, outputs = [], []
        for i, term in enumerate(terms):
            whole, env = Totals(*(microbatch[x] for x in slots[i])), microbatch.given()
            count = jnp.full_like(whole.count, microbatch.rows)
            if term.count:
                count = (
                    microbatch.run([term.count], False)[0]
                    .astype(count.dtype)
                    .reshape(())
                )
            share = jnp.where(
                whole.count == 0,
                microbatch.rows / all_rows,
                rules.divide(count, whole.count),
            )
            unit = _at_least_one(whole.count)
            once = whole.penalty * share / unit
            microbatch.replay = dataclasses.replace(microbatch.replay, once=once)
            term.start(env, whole.count)
            term.make(microbatch.replay, env, reads[i])
            found = dict(
                zip(
                    heads[i],
                    microbatch.run(heads[i], prints and not i, env),
                    strict=True,
                )
            )
            is_counted = None
            if masked and counted:
                own_sums = {x: found[x] for x in term.sums if x.fact.summed}
                is_counted = masked.counts(microbatch[counted], [*own_sums.values()])
                found |= {x: jnp.where(is_counted, y, 0) for x, y in own_sums.items()}
                count = count if masked.is_proved else jnp.where(is_counted, count, 0)
            outputs += [] if i else [microbatch.exported(x, found[x]) for x in wanted]
            env |= {
                x: found[x] if x.fact.summed else arrange.restore(x, found[x])
                for x in term.sums
            }
            term.make(microbatch.replay, env, [term.mean.value])
            part = jnp.astype(jaxprs.read(env, term.mean.value), count.dtype)
            part = part * once if term.mean.is_penalty else part
            loss.append(
                _weighed(term.mean, part, count, whole, is_counted, bool(before))
            )
        own, state = own_results.of(call, microbatch, asked, loss[0].weight)
        return Result(loss, (outputs, own), state)

    transform = settings.transform and functools.partial(
        parameters.transform, call, sums.params
    )
    rules_of_state = call.state_rules() if own_results.carries(call) else ()
    built = loop.loop(
        body, skip_empty=skips, transform=transform, state_rules=rules_of_state
    )
    combined = sums.run(built, Others())
    passes.keep(wanted, combined.aux[0])
    vanishes = bool(masked and masked.is_proved) or not any(x.counts for x in means)
    return Added(combined, combined.aux[1], [x.count for x in totals], vanishes)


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
