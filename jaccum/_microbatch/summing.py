"""The fold that sums one replica's gradients, beside its loss, metrics and state."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaccum._base import mapped
from jaccum._base.types import ArrayTree, Total
from jaccum._core import align, row_rules, rules
from jaccum._microbatch import parameters, weights
from jaccum._microbatch.backward import Backward, Targets
from jaccum._microbatch.fold import Microbatch, fold
from jaccum._microbatch.mesh import Replica
from jaccum._microbatch.outputs import Output, Running, Tally
from jaccum._microbatch.parameters import Parameter
from jaccum._microbatch.weights import Whole


class Sums(NamedTuple):
    """One replica's totals.

    Attributes:
        grads: For each parameter, its microbatches' gradients times their shares.
        outputs: For each output.
        divisor: What the first term's weights were divided by, to make those shares.
    """

    grads: list[Total]
    outputs: list[Running]
    state: list[Array]
    divisor: Array


class Summing:
    """Sums the gradients of `params` on one replica.

    Attributes:
        types: Those of `fun`'s result.
        tallies: How each of its outputs combines.
        rules: How each gradient does.
    """

    def __init__(self, replica: Replica, params: Sequence[Parameter]) -> None:
        model = self._model = replica.model
        self._replica, self._params, split = replica, params, model.split
        self._settings = model.call.settings
        count = len(model.result_types(split.size).terms)
        if count > 1 and self._settings.transform is not None:
            raise ValueError(
                f"`transform` needs one weight for a microbatch's gradient, but the "
                f"`Loss` has {count} terms. Give them the same weights, and add them "
                "before `reduce_loss`; or leave `transform` out."
            )
        tables = {x.position: x.name for x in params if x.sparse}
        targets = Targets(range(count), [x.position for x in params], tables)
        self._passes = {n: Backward(model, n, targets) for n in split.sizes}
        self._grads = self._passes[split.size].grads
        self.types = self._passes[split.size].result
        self.tallies = [Tally.of(x, split) for x in self.types.outputs]
        by_size = zip(*(x.grads for x in self._passes.values()), strict=True)
        self.rules = [x.rule(g, split) for x, g in zip(params, by_size, strict=True)]
        # Replicas that exchange values must all run a microbatch, or all leave it out.
        self._in_step = replica.axes if model.uses_axes(replica.axes) else ()
        self._guarded = self._can_be_empty()

    def _can_be_empty(self) -> bool:
        terms = self.types.terms
        means = [x.weight for x in terms if x.is_loss and x.rule == "mean"]
        grads = parameters.tree(self._model.call, self._params, self._grads)
        align.refuse_presummed(grads, mapped.varying(means))
        own = mapped.varying([x.weight for x in terms])
        shared = any(not own <= mapped.varying(x) for x in self._grads)
        return all(x.may_be_empty for x in terms) and not shared

    @property
    def needs_total_weight(self) -> bool:
        """Whether shares of an estimate would be wrong, and not just out of scale."""
        narrow = any(x.keep_max or x.dtype.itemsize < 4 for x in self._params)
        return len(self.types.terms) > 1 or narrow or bool(self._in_step)

    def _has_stand_ins(self) -> bool:
        """Whether an empty microbatch can run on another's rows, at a share of 0.

        That keeps its NaNs out of the sum with no select before the add, which would
        part a GPU's product from it, and hold an all-reduce inside the loop. All that
        the microbatch gives must then count for nothing.
        """
        aux = self.types.outputs[len(self.types.terms) :]
        return not (
            self._model.split.rest
            or self.types.state
            or self._model.has_effects
            or any(x.sparse or x.keep_max for x in self._params)
            or any(x.is_loss or x.rule != "mean" for x in aux)
            or any(x.rule != "mean" for x in self.types.terms if aux)
        )

    def run(
        self, into: Mapping[int, Array] | None = None, estimate: bool = False
    ) -> Sums:
        """Runs the loop.

        Args:
            into: Sums of earlier calls, for some parameters. They get each gradient
                times its weight, and not its share.
            estimate: Divide by this replica's weight times the number of replicas.
        """
        model, axes, terms = self._model, self._replica.axes, self.types.terms
        inputs = model.with_casts(self._replica.inputs)
        skips = self._settings.skip_empty and self._guarded
        wholes = empty = sources = None
        if not terms[0].is_loss:
            rows = model.split.shards * model.split.length * lax.axis_size(axes)
            zero = jnp.zeros((), terms[0].weight.dtype)
            wholes = [Whole(zero + rows, zero)]
        elif model.split.count > 1 or skips:
            running, empty = weights.survey(
                model, inputs, self.tallies[: len(terms)], skips
            )
            wholes = [weights.over_batch(x, axes, estimate) for x in running]
            empty = weights.everywhere(empty, self._in_step)
            plain = into is None and self._settings.transform is None
            if self._guarded and plain and not skips and self._has_stand_ins():
                sources = weights.stand_ins(empty)

        def step(totals: ArrayTree, part: Microbatch) -> ArrayTree:
            result, saved = self._passes[part.size].forward(part.inputs)
            outputs, whole, keep = result.outputs, wholes, None
            if whole is None:  # The only microbatch is the whole batch.
                own = zip(self.tallies, result.terms, strict=False)
                own = [tally.add(tally.start(), x, part.index) for tally, x in own]
                whole = [weights.over_batch(x, axes, estimate) for x in own]
            if sources is not None:
                outputs = [_unless(empty[part.index], x) for x in outputs]
            elif self._guarded and not skips:
                keep = ~weights.everywhere(
                    weights.is_empty(result.terms), self._in_step
                )
            seeds = list(map(weights.seeds, outputs, whole))
            if sources is not None:
                seeds = rules.fill(seeds, empty[part.index], 0)
            grads = self._add(totals[0], part, saved, seeds, keep, into or {}, whole[0])
            added = zip(self.tallies, totals[1], outputs, strict=True)
            running = [tally.add(total, x, part.index) for tally, total, x in added]
            return (
                grads,
                running,
                whole[0].weight if wholes is None else None,
            ), result.state

        start = [
            into[i] if into and i in into else self._shard(x, rule.start(grad))
            for i, (x, rule, grad) in enumerate(
                zip(self._params, self.rules, self._grads, strict=True)
            )
        ]
        totals = start, [tally.start() for tally in self.tallies], None
        (grads, running, divisor), state = fold(
            model,
            inputs,
            step,
            totals,
            skipped=empty if skips else None,
            source=sources or (lambda index: index),
        )
        if sources is not None:  # With every microbatch empty, none could stand in.
            clear = functools.partial(row_rules.scale, factor=jnp.any(~empty))
            grads = lax.cond(jnp.any(~empty), lambda x: x, clear, grads)
        return Sums(
            grads, running, state, divisor if wholes is None else wholes[0].weight
        )

    def _shard(self, x: Parameter, total: Total) -> Total:
        """Lays out a sum like its gradient, but over the axes of the replicas."""
        is_plain = isinstance(total, Array) and x.place.is_given
        return x.place.shard(total, self._replica.axes) if is_plain else total

    def _add(
        self,
        totals: list[Total],
        part: Microbatch,
        saved: list[Array],
        seeds: list[tuple[Array, Array]],
        keep: Array | None,
        into: Mapping[int, Array],
        whole: Whole,
    ) -> list[Total]:
        """Runs the backward pass from `seeds`, and adds each gradient to its total."""
        terms, transforms = self.types.terms, self._settings.transform is not None
        share, weight = seeds[0][0], keep
        if transforms:
            seeds, weight = (
                [(jnp.ones_like(share), jnp.zeros_like(seeds[0][1]))],
                _times(keep, share),
            )
        elif len(terms) == 1 and terms[0].dtype.itemsize < 4:
            # A narrow loss rounds its seed, and the same way for every element.
            info = jnp.finfo(terms[0].dtype)
            rounded = lax.reduce_precision(share, info.nexp, info.nmant)
            rounded = jnp.where(share == 0, 0, jnp.maximum(rounded, float(info.tiny)))
            seeds, weight = (
                [(rounded, seeds[0][1])],
                _times(keep, rules.divide(share, rounded)),
            )
        weighted = weight
        if into and terms[0].rule == "mean":
            weighted = _times(weight, whole.weight)
            weighted = jnp.where(jnp.isfinite(weighted), weighted, 0)

        summed = into or [
            i for i, x in enumerate(self.rules) if isinstance(x, rules.Sum)
        ]
        unsplit = self._model.split.count == 1 and not into
        sums = {} if transforms or unsplit else {i: totals[i] for i in summed}
        sharded = {i: x.place.sharded for i, x in enumerate(self._params)}
        grads = self._passes[part.size].backward(saved, seeds, sums, weighted, sharded)
        if transforms:
            grads = parameters.transform(self._model.call, self._params, grads)

        def add(i: int, x: Parameter) -> Total:
            if i in sums:
                return grads[i]
            grad, own = grads[i], weighted if i in into else weight
            if x.keep_max and transforms:
                grad = rules.weigh(grad, share)
            return self.rules[i].add(totals[i], grad, own, part.index)

        return [
            add(i, x) if i in into else self._shard(x, add(i, x))
            for i, x in enumerate(self._params)
        ]


def _times(weight: Array | None, factor: Array) -> Array:
    return factor if weight is None else rules.weigh(factor, weight)


def _unless(empty: Array, x: Output) -> Output:
    value, weight = rules.fill((x.value, x.weight), empty, 0)
    return dataclasses.replace(x, value=value, weight=weight)
