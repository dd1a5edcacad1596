"""`microbatch`: the loop without a gradient, and a second loop for its derivative.

JAX's own derivative of the loop would save every microbatch's activations, or with
`jax.checkpoint` build each one's whole gradient and sum them in the parameters' dtype.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaccum._base import arrays, checks, mapped
from jaccum._base.types import Axes, PyTree
from jaccum._call.call import Inputs
from jaccum._core import rules
from jaccum._loop import (
    adders,
    custom_rules,
    empties,
    fold,
    forward,
    mesh,
    penalties,
    seeds,
    weights,
)
from jaccum._loop import tallies as _tallies
from jaccum._loop.backward import Backward, Targets
from jaccum._loop.custom_rules import Rule
from jaccum._loop.loop import Loop
from jaccum._loop.model import Model, Replica
from jaccum._loop.plan import Plan, Shape
from jaccum._loop.prepare import prepare
from jaccum._loop.results import Output
from jaccum._loop.summing import product
from jaccum._loop.tallies import Running, Tally, Values
from jaccum._rows import slices
from jaccum._tiles import skipping


def evaluate(loop: Loop, own_backward: bool = True) -> PyTree:
    """The combined `aux` of the loop's results.

    Without `own_backward`, JAX differentiates the loop, in forward mode too.
    """
    given, replicas = loop.inputs.shared, loop.replicas
    floats = {i for i, x in enumerate(given) if checks.is_inexact_array(x)}
    prepared = prepare(loop, None, floats)
    # Replicas add up an input's cotangents in its own dtype. So a narrow one has a
    # float32 twin, which nothing reads, and which takes the cotangents for it.
    shared = [*given, *prepared.inputs.shared[len(given) :]]
    twins = {
        i: x.astype(jnp.float32)
        for i, x in enumerate(shared)
        if own_backward
        and replicas.axes
        and checks.is_inexact_array(x)
        and x.dtype.itemsize < 4
    }
    twins = mapped.vary(twins, mapped.checked(replicas.bound))
    own = _Differentiable(
        prepared.model, replicas.axes, prepared.rules, loop.optimize, [*twins]
    )
    inputs = prepared.inputs._replace(shared=[*prepared.inputs.shared, *twins.values()])

    def on_replica(replica: Replica, _: None) -> tuple[Values, Values, None]:
        differentiable = jax.custom_vjp(own.run)
        differentiable.defvjp(own.forward, own.backward, symbolic_zeros=True)
        run = differentiable if own_backward else own.run
        totals = run(replica.plan, replica.inputs)
        return *_tallies.finish(
            own.tallies(replica.plan), totals, loop.joined_axes
        ), None

    prepared = prepared._replace(inputs=inputs)
    common, rows, _ = mesh.run(replicas, prepared, on_replica, None)
    return prepared.model.full.traced.types().with_values(common | rows)[1]


class _Saved(NamedTuple):
    """What the backward pass needs. The dicts' keys say which inputs have tangents."""

    plan: Plan
    inputs: Inputs
    totals: list[Running]
    shared: dict[int, None]
    rows: dict[int, None]


@dataclasses.dataclass(frozen=True)
class _Differentiable:
    """One replica's loop. It outlives the caller's trace, and so holds no array.

    Attributes:
        twinned: The shared inputs that have float32 twins, which follow all the rest.
    """

    model: Model
    axes: Axes
    rules: Sequence[Rule]
    optimize: bool
    twinned: list[int]

    def tallies(self, plan: Plan) -> list[Tally]:
        types = self.model.forward[plan.shapes[0]][0].types()
        return [Tally.of(x, plan) for x in types.outputs]

    def _for_model(self, inputs: Inputs) -> Inputs:
        own = inputs.shared[: len(self.model.shared)]
        return self.model.with_casts(inputs._replace(shared=own))

    def run(self, plan: Plan, inputs: Inputs) -> list[Running]:
        def run(
            inputs: Inputs, shape: Shape, _: object
        ) -> tuple[list[Output], list[Array]]:
            (traced, tiles), axes = (
                self.model.forward[shape],
                self.model.view.lockstep_axes,
            )
            return skipping.run(tiles, axes, lambda: traced(inputs).outputs), []

        return forward.totals(
            plan, self._for_model(inputs), run, self.tallies(plan), []
        )

    def forward(self, plan: Plan, given: PyTree) -> tuple[list[Running], _Saved]:
        shared, rows = (
            {
                i: None
                for i, x in enumerate(xs)
                if x.perturbed and checks.is_inexact_array(x.value)
            }
            for xs in (given.shared[: len(self.model.shared)], given.rows)
        )
        plan, inputs = custom_vjp_primal_tree_values((plan, given))
        totals = self.run(plan, inputs)
        return totals, _Saved(plan, inputs, totals, shared, rows)

    def backward(self, saved: _Saved, cotangents: list[Running]) -> tuple[None, Inputs]:
        plan, inputs, totals, shared, rows = saved
        tallies = self.tallies(plan)
        given = {
            i: _Cotangent(tallies[i], totals[i], cotangent)
            for i, cotangent in enumerate(cotangents)
            if checks.is_inexact_array(jax.tree.leaves(totals[i])[0])
            if not all(isinstance(x, SymbolicZero) for x in jax.tree.leaves(cotangent))
        }
        targets = Targets([*shared], {}, rows=[*rows], outputs=[*given])
        # Under `pmap` a replica differentiates its own copy of the result, and the
        # caller averages the gradients. Elsewhere the replicas' gradients add up.
        axes = tuple(dict.fromkeys((*self.model.view.axes, *mapped.checked(self.axes))))
        replica = Replica(self.model, plan, self._for_model(inputs), axes)
        sums = self._sum_with_penalties(replica, targets, given)
        twins = {at: i for i, at in enumerate(self.twinned, len(self.model.shared))}
        takers = [*(twins.get(i, i) for i in shared)]
        by_shared = dict(zip(takers, sums, strict=False))
        by_rows = dict(zip(rows, sums[len(shared) :], strict=True))
        return None, jax.tree.map(lambda _: None, inputs)._replace(
            shared=[_typed(by_shared.get(i), x) for i, x in enumerate(inputs.shared)],
            rows=[_typed(by_rows.get(i), x) for i, x in enumerate(inputs.rows)],
        )

    def _sum_with_penalties(
        self, replica: Replica, targets: Targets, given: dict[int, "_Cotangent"]
    ) -> list[Array]:
        found = penalties.split_off(self.model, targets) if self.optimize else None
        if found is None:
            return self._sum(replica, targets, given)
        shared, count = replica.inputs.shared, len(targets.shared)
        inputs = replica.inputs._replace(shared=[*shared, found.taps])
        tapped = replica._replace(model=found.model, inputs=inputs)
        sums = self._sum(tapped, targets.also(len(shared)), given)
        by_position = dict(zip(targets.shared, sums, strict=False))
        added = found.add(by_position, sums[count], jnp.ones(()), tapped)
        return [*added.values(), *sums[count + 1 :]]

    def _sum(
        self, replica: Replica, targets: Targets, given: dict[int, "_Cotangent"]
    ) -> list[Array]:
        """Runs each microbatch again, and sums the gradients of `targets`."""
        (model, plan, inputs, _), count = replica, len(targets.shared)
        passes = {shape: Backward(model, shape, targets) for shape in plan.shapes}
        types = passes[plan.shapes[0]].grads
        likes = [x.tally.like for x in given.values()]
        ways: list[rules.Rule] = [
            *(
                rules.Sum(arrays.at_least_float32(slices.dtype_of(x)))
                for x in types[:count]
            ),
            *(plan.along(plan.row_axes[i]) for i in targets.rows),
        ]
        needs = custom_rules.needs(self.rules, passes)
        can_be_empty = all(
            like.may_be_empty and weights.varying([like]) <= mapped.varying(x)
            for like in likes
            for x in types
        )
        guarded = likes and can_be_empty and not needs.injects
        guard = empties.Guard()
        if guarded and not model.uses_axes(self.axes):
            guard = empties.Masked(())
        if self.optimize:
            add, weighs = adders.AddInside(ways, model, range(count)), needs.row_weights
        else:
            are_means = all(x.rule == "mean" for x in likes)
            add, weighs = adders.AddAfter(ways), are_means or needs.row_weights
        seed = seeds.by_rows if weighs else seeds.as_whole_batch

        def step(sums: list[Array], shape: Shape, number: Array) -> list[Array]:
            result, saved = passes[shape].forward(
                fold.take(plan, inputs, shape, number)
            )
            outputs = [result.outputs[i] for i in given]
            pairs = zip(given.values(), outputs, strict=True)
            shares = [cotangent.of_part(x, number) for cotangent, x in pairs]
            seeded = seed(shares, replica.share_of_rows(shape))
            weight = product(seeded.factor, guard.keep(outputs, number))
            return add(sums, passes[shape], saved, seeded, weight, number)

        start = [way.start(x) for way, x in zip(ways, types, strict=True)]
        own = fold.with_skipping(step, passes, model.view)
        sums = zip(ways, fold.fold(plan, own, start), strict=True)
        return [way.finish(total, jnp.ones(())) for way, total in sums]


class _Cotangent(NamedTuple):
    """That of one output's `total`."""

    tally: Tally
    total: Running
    cotangent: Running

    def of_part(self, x: Output, number: Array) -> tuple[Array, Array]:
        """The cotangents of one microbatch's value and weight."""
        tally, cotangent = self.tally, self.cotangent

        def add(value: Array, weight: Array) -> tuple[Array, Array]:
            part = dataclasses.replace(x, value=value, weight=weight)
            added = tally.add(tally.start(), part, number)
            return jax.tree.leaves(added.total)[0], added.weight

        added, pull_back = jax.vjp(add, x.value, x.weight)
        given = jax.tree.leaves(cotangent.total)[0], cotangent.weight
        value, weight = (
            jnp.zeros_like(like) if isinstance(c, SymbolicZero) else c
            for c, like in zip(given, added, strict=True)
        )
        return pull_back((tally.rule.credit(value, self.total.total, number), weight))


def _typed(grad: Array | None, x: Array) -> Array | None:
    if grad is None:
        return None
    return arrays.shard_like(grad.astype(x.dtype), jax.typeof(x).to_ct_aval())
