"""The fold that sums one replica's gradients, beside its loss, metrics and state."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaccum._base import mapped
from jaccum._base.types import ArrayTree, Total
from jaccum._core import align, row_rules, rules
from jaccum._microbatch import parameters, weights
from jaccum._microbatch.backward import Backward, Targets
from jaccum._microbatch.call import Inputs
from jaccum._microbatch.fold import Microbatch, fold
from jaccum._microbatch.mesh import Replica
from jaccum._microbatch.outputs import Running, Tally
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


class _Plan(NamedTuple):
    """What is known of the weights before the loop.

    Attributes:
        wholes: For each term. `None` if the only microbatch will tell.
        unit: Whether a gradient is made at its own scale, and weighed afterwards.
        undivided: Whether the total weight is known only after the loop.
        skipped: For each microbatch, whether it is left out.
        replaced: For each microbatch, whether another stands in for it.
    """

    wholes: list[Whole] | None
    unit: bool
    undivided: bool = False
    skipped: Array | None = None
    replaced: Array | None = None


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
        # A gradient that a rule adds by itself has to be weighed like the loss's.
        self._injects = (
            count == 1
            and not any(x.keep_max for x in params)
            and model.has_custom_vjp
            and self._passes[split.size].may_inject
        )

    def _can_be_empty(self) -> bool:
        terms = self.types.terms
        means = [x.weight for x in terms if x.is_loss and x.rule == "mean"]
        grads = parameters.tree(self._model.call, self._params, self._grads)
        align.refuse_presummed(grads, mapped.varying(means))
        own = weights.varying(terms)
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
        part a GPU's product from it. All that the microbatch gives must then count for
        nothing.
        """
        aux = self.types.outputs[len(self.types.terms) :]
        return self._passes[self._model.split.size].is_safe_at_zero and not (
            self._model.split.rest
            or self._settings.transform
            or self._injects
            or self.types.state
            or self._model.has_effects
            or any(x.sparse or x.keep_max for x in self._params)
            or any(x.is_loss or x.rule != "mean" for x in aux)
            or any(x.rule != "mean" for x in self.types.terms)
        )

    def _weigh(self, inputs: Inputs, estimate: bool, in_call: bool) -> _Plan:
        model, axes, terms = self._model, self._replica.axes, self.types.terms
        skips = self._settings.skip_empty and self._guarded
        unit, zero = (
            self._settings.transform is not None,
            jnp.zeros((), terms[0].weight.dtype),
        )
        if not terms[0].is_loss:
            rows = model.split.shards * model.split.length * lax.axis_size(axes)
            return _Plan([Whole(zero + rows, zero)], unit)
        if not skips and model.split.count == 1:
            return _Plan(None, unit)
        if model.runs_once:
            if not skips and len(terms) == 1:
                undivided = terms[0].rule == "mean"
                return _Plan([Whole(zero + 1, zero)], unit=True, undivided=undivided)
            weights.warn_of_second_pass()
        running, empty = weights.survey(
            model, inputs, self.tallies[: len(terms)], skips
        )
        wholes = [weights.over_batch(x, axes, estimate) for x in running]
        empty = weights.everywhere(empty, self._in_step)
        if skips:
            return _Plan(wholes, unit, skipped=empty)
        replaces = in_call and self._guarded and self._has_stand_ins()
        return _Plan(wholes, unit, replaced=empty if replaces else None)

    def run(self, into: Mapping[int, Array], estimate: bool = False) -> Sums:
        """Runs the loop.

        Args:
            into: Sums of earlier calls, for some parameters. They get each gradient
                times its weight, and not its share.
            estimate: Divide by this replica's weight times the number of replicas.
        """
        inputs = self._model.with_casts(self._replica.inputs)
        plan = self._weigh(inputs, estimate, in_call=not into)
        start = [
            into[i]
            if i in into
            else self._shard(x, self.rules[i].start(self._grads[i]))
            for i, x in enumerate(self._params)
        ]
        (grads, running), state = fold(
            self._model,
            inputs,
            functools.partial(self._step, plan, into.keys(), estimate),
            (start, [tally.start() for tally in self.tallies]),
            skipped=plan.skipped,
            source=weights.stand_ins(plan.replaced),
        )
        whole = weights.over_batch(running[0], self._replica.axes, estimate)
        if plan.undivided:
            grads = [
                x if i in into else row_rules.divide(x, whole.weight)
                for i, x in enumerate(grads)
            ]
        if plan.replaced is not None:  # If all were empty, none could stand in.
            grads = _keep_if(jnp.any(~plan.replaced), grads)
        return Sums(grads, running, state, whole.weight)

    def _shard(self, x: Parameter, total: Total) -> Total:
        """Lays out a sum like its gradient, but over the axes of the replicas."""
        is_plain = isinstance(total, Array) and x.place.is_given
        return x.place.shard(total, self._replica.axes) if is_plain else total

    def _step(
        self,
        plan: _Plan,
        into: Collection[int],
        estimate: bool,
        totals: tuple[list[Total], list[Running]],
        part: Microbatch,
    ) -> ArrayTree:
        result, saved = self._passes[part.size].forward(part.inputs)
        outputs, count = result.outputs, len(result.terms)
        if plan.replaced is not None:
            outputs = rules.fill(outputs, plan.replaced[part.number], 0)
        added = zip(self.tallies, totals[1], outputs, strict=True)
        running = [tally.add(total, x, part.number) for tally, total, x in added]
        axes = self._replica.axes
        wholes = plan.wholes or [
            weights.over_batch(x, axes, estimate) for x in running[:count]
        ]

        cotangents, factor = weights.seeds(
            outputs[:count], wholes, plan.unit or self._injects, constant=plan.unit
        )
        if plan.replaced is not None:
            cotangents = rules.fill(cotangents, plan.replaced[part.number], 0)
        weight = factor
        if self._guarded and plan.skipped is None and plan.replaced is None:
            empty = weights.adds_nothing(result.terms)
            keep = ~weights.everywhere(empty, self._in_step)
            weight = keep if factor is None else rules.weigh(factor, keep)
        stored = weight
        if into and outputs[0].rule == "mean":
            total = wholes[0].weight
            stored = total if weight is None else rules.weigh(total, weight)
            stored = jnp.where(jnp.isfinite(stored), stored, 0)

        # A transform needs the whole gradient, and a lone one has no sum to go into.
        summed = [i for i, x in enumerate(self.rules) if isinstance(x, rules.Sum)]
        in_place = into or (summed if self._model.split.count > 1 else ())
        sums = {i: totals[0][i] for i in in_place if self._settings.transform is None}
        sharded = {i: x.place.sharded for i, x in enumerate(self._params)}
        grads = self._passes[part.size].backward(
            saved, cotangents, sums, stored, sharded
        )
        if self._settings.transform is not None:
            grads = parameters.transform(self._model.call, self._params, grads)
        for i, x in enumerate(self._params):
            if x.keep_max and plan.unit and factor is not None:
                grads[i] = rules.weigh(grads[i], factor)
            if i not in sums:
                own = stored if i in into else weight
                grads[i] = self.rules[i].add(totals[0][i], grads[i], own, part.number)
            grads[i] = grads[i] if i in into else self._shard(x, grads[i])
        return (grads, running), result.state


def _keep_if(keep: Array, sums: list[Total]) -> list[Total]:
    """Clears `sums` unless `keep`, which nearly always holds.

    A branch spares an accelerator a pass over them. A CPU would copy them for it, which
    `test_no_second_gradient_exists` notices.
    """

    def select(sums: list[Total]) -> list[Total]:
        return row_rules.scale(sums, keep)

    return lax.platform_dependent(
        sums, cpu=select, default=lambda x: lax.cond(keep, lambda x: x, select, x)
    )
