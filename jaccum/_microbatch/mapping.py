"""`microbatch`: the fold without a gradient, and a second fold for its derivative.

JAX's own derivative of the loop would save every microbatch's activations, or with
`jax.checkpoint` build each one's whole gradient and sum them in the parameters' dtype.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaccum._base import arrays, checks, mapped
from jaccum._base.types import ArrayTree, PyTree
from jaccum._core import rules
from jaccum._microbatch import mesh, weights
from jaccum._microbatch.backward import Backward, Targets
from jaccum._microbatch.call import Call, Inputs
from jaccum._microbatch.fold import Microbatch, fold
from jaccum._microbatch.mesh import Replica
from jaccum._microbatch.outputs import Output, Running, Tally
from jaccum._microbatch.settings import Settings


def evaluate(
    settings: Settings, args: Sequence[PyTree], kwargs: dict[str, PyTree]
) -> PyTree:
    call = Call(settings, args, kwargs)
    floats = {i for i, x in enumerate(call.inputs.shared) if checks.is_inexact_array(x)}
    model, common, own = mesh.run(call, _on_replica, varied=floats)
    return mesh.result(model, {**common, **own})[1]


def _on_replica(replica: Replica) -> ArrayTree:
    model = replica.model
    types = model.forward[model.split.size].types()
    tallies = [Tally.of(x, model.split) for x in types.outputs]

    def step(totals: list[Running], part: Microbatch) -> ArrayTree:
        outputs = model.forward[part.size](part.inputs).outputs
        added = zip(tallies, totals, outputs, strict=True)
        return [tally.add(total, x, part.number) for tally, total, x in added], []

    def run(inputs: Inputs) -> list[Running]:
        start = [tally.start() for tally in tallies]
        return fold(model, model.with_casts(inputs), step, start)[0]

    def forward(given: PyTree) -> ArrayTree:
        shared, rows = (
            {
                i: None
                for i, x in enumerate(xs)
                if x.perturbed and checks.is_inexact_array(x.value)
            }
            for xs in (given.shared, given.rows)
        )
        inputs = custom_vjp_primal_tree_values(given)
        totals = run(inputs)
        return totals, (inputs, totals, shared, rows)

    def backward(saved: ArrayTree, cotangents: list[Running]) -> tuple[Inputs]:
        inputs, totals, shared, rows = saved
        seeds = {
            i: (tallies[i], totals[i], cotangent)
            for i, cotangent in enumerate(cotangents)
            if checks.is_inexact_array(jax.tree.leaves(totals[i])[0])
            if not all(isinstance(x, SymbolicZero) for x in jax.tree.leaves(cotangent))
        }
        targets = Targets(list(seeds), list(shared), {}, list(rows))
        grads = _pull_back(
            replica._replace(inputs=inputs), targets, list(seeds.values())
        )
        by_shared = dict(zip(shared, grads, strict=False))
        by_rows = dict(zip(rows, grads[len(shared) :], strict=True))
        return (
            jax.tree.map(lambda _: None, inputs)._replace(
                shared=[by_shared.get(i) for i in range(len(inputs.shared))],
                rows=[by_rows.get(i) for i in range(len(inputs.rows))],
            ),
        )

    differentiable = jax.custom_vjp(run)
    differentiable.defvjp(forward, backward, symbolic_zeros=True)
    return mesh.finish(tallies, differentiable(replica.inputs), replica.axes)


def _seeds(
    seed: tuple[Tally, Running, Running], x: Output, index: Array
) -> tuple[Array, Array]:
    """The cotangents of one microbatch's value and weight, from their totals'."""
    tally, total, cotangent = seed

    def add(value: Array, weight: Array) -> ArrayTree:
        part = dataclasses.replace(x, value=value, weight=weight)
        added = tally.add(tally.start(), part, index)
        return jax.tree.leaves(added.total)[0], added.weight

    added, pull_back = jax.vjp(add, x.value, x.weight)
    given = jax.tree.leaves(cotangent.total)[0], cotangent.weight
    value, weight = (
        jnp.zeros_like(like) if isinstance(c, SymbolicZero) else c
        for c, like in zip(given, added, strict=True)
    )
    return pull_back((tally.rule.credit(value, total.total, index), weight))


def _pull_back(
    replica: Replica, targets: Targets, seeds: list[ArrayTree]
) -> list[Array]:
    """Runs each microbatch again, and sums the gradients of `targets`."""
    model, inputs, split = replica.model, replica.inputs, replica.model.split
    passes = {size: Backward(model, size, targets) for size in split.sizes}
    types, count = passes[split.size].grads, len(targets.shared)
    ways: list[rules.Rule] = [
        rules.Sum(arrays.at_least_float32(x.dtype)) for x in types[:count]
    ]
    ways += [split.along(model.call.row_axes[i]) for i in targets.rows]
    guarded = not model.uses_axes(replica.axes) and all(
        tally.like.may_be_empty and weights.varying([tally.like]) <= mapped.varying(x)
        for tally, *_ in seeds
        for x in types
    )

    def step(totals: list[Array], part: Microbatch) -> ArrayTree:
        result, saved = passes[part.size].forward(part.inputs)
        outputs = [result.outputs[i] for i in targets.outputs]
        given = [
            _seeds(seed, x, part.number) for seed, x in zip(seeds, outputs, strict=True)
        ]
        keep = ~weights.adds_nothing(outputs) if guarded and outputs else None
        grads = passes[part.size].backward(
            saved, given, dict(enumerate(totals[:count])), keep
        )
        for i in range(count, len(grads)):
            grad = grads[i] if keep is None else rules.weigh(grads[i], keep)
            grads[i] = ways[i].add(
                totals[i], grad.astype(types[i].dtype), None, part.number
            )
        return grads, []

    start = [rule.start(x) for rule, x in zip(ways, types, strict=True)]
    totals, _ = fold(model, model.with_casts(inputs), step, start)
    given = [
        *(inputs.shared[i] for i in targets.shared),
        *(inputs.rows[i] for i in targets.rows),
    ]
    return [
        arrays.shard_like(
            rule.finish(total, jnp.ones(())).astype(x.dtype), jax.typeof(x).to_ct_aval()
        )
        for rule, total, x in zip(ways, totals, given, strict=True)
    ]
