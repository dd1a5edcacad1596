"""A call's value and gradient: each replica's sums, and one reduction after them."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaccum._base import arrays, mapped
from jaccum._base.types import PyTree, Total
from jaccum._call.call import Call
from jaccum._core import row_rules, rules
from jaccum._core.loss import Loss, refuse_terms
from jaccum._loop import mesh, method, parameters, placement, state, summing
from jaccum._loop import tallies as _tallies
from jaccum._loop.backward import Gradient, Targets
from jaccum._loop.empties import Totals
from jaccum._loop.method import Problem
from jaccum._loop.model import Replica
from jaccum._loop.parameters import Parameter
from jaccum._loop.penalties import Penalties
from jaccum._loop.prepare import prepare
from jaccum._loop.tallies import Tally, Values

_Common = TypeVar("_Common")
_Own = TypeVar("_Own")


def _sum(
    call: Call,
    params: Sequence[Parameter],
    window: Mapping[int, Array] | None,
    reduce: Callable[[Problem, Totals], tuple[_Common, _Own]],
) -> tuple[PyTree, _Common, _Own]:
    """Sums the gradients on each replica. Returns the value, and what `reduce` made.

    Args:
        call: The arguments.
        params: What to differentiate.
        window: For a call in a window, the sums that some parameters have so far.
        reduce: From a replica's totals, makes what all replicas agree on, and what each
            has of its own. `window` and the latter have a leading axis, if jaccum maps.
    """
    parameters.warn_of_fp8_state(params)
    positions = [x.position for x in params]
    tables = {x.position: x.name for x in params if x.sparse}
    targets = Targets(positions, tables, {x.position for x in params if x.keep_max})
    prepared = prepare(call, targets, {*positions})
    if prepared.penalties:
        params = [*params, parameters.extra(len(prepared.inputs.shared) - 1)]
    keeper, types = state.keeper(call, prepared.model), prepared.full.result

    def on_replica(
        replica: Replica, given: Mapping[int, Array]
    ) -> tuple[tuple[Values, list[Array], _Common], Values, _Own]:
        replica = replica._replace(inputs=replica.model.with_casts(replica.inputs))
        tallies = [Tally.of(x, replica.plan) for x in types.outputs]
        ways = [x.rule(i, prepared.passes, replica.plan) for i, x in enumerate(params)]
        into = None if window is None else frozenset(given)
        problem = Problem(call, prepared, replica, params, ways, tallies, keeper, into)
        how = method.choose(problem)
        sums = [
            given[i] if i in given else way.start(like)
            for i, (way, like) in enumerate(zip(ways, prepared.full.grads, strict=True))
        ]
        totals = summing.run(replica, prepared.passes, how, sums, tallies, keeper)
        if prepared.penalties:
            totals = _with_penalties(prepared.penalties, problem, totals)
        with jax.named_scope("jaccum.reduce"):
            common, own = reduce(problem, totals)
            values, own_values = _tallies.finish(tallies, totals.outputs, replica.axes)
            new = keeper.finish(replica.inputs.state, totals.state, replica.axes)
        return (values, new, common), own_values, own

    (values, new, common), own_values, own = mesh.run(
        call.replicas, prepared, on_replica, window or {}
    )
    loss, aux = types.with_values(values | own_values)
    value = [loss]
    value += [] if call.settings.state_argnum is None else [call.state_tree(new)]
    value += [aux] if call.settings.has_aux else []
    return tuple(value) if len(value) > 1 else loss, common, own


def _with_penalties(penalties: Penalties, problem: Problem, totals: Totals) -> Totals:
    replica, (*sums, cotangents) = problem.replica, totals.grads
    weight = jnp.ones(())
    if problem.window is not None and problem.terms[0].rule == "mean":
        total = mapped.psum(totals.outputs[0].weight, replica.axes)
        weight = jnp.where(jnp.isfinite(total), total, 0)
    by_position = {
        x.position: total for x, total in zip(problem.params, sums, strict=False)
    }
    added = penalties.add(by_position, cotangents, weight, replica)
    return totals._replace(grads=list(added.values()))


def value_and_grad(call: Call) -> tuple[PyTree, PyTree]:
    params, replicas = parameters.find(call), call.replicas

    def reduce(
        problem: Problem, totals: Totals
    ) -> tuple[dict[int, Gradient], dict[int, Array]]:
        joined, unjoined = {}, {}
        parts = zip(params, problem.rules, totals.grads, strict=False)
        for i, (x, rule, total) in enumerate(parts):
            axes = replicas.axes
            if isinstance(rule, rules.Sum):
                total = placement.reduce_scatter(total, x.place.spec, replicas.bound)
                axes = replicas.mapped
                if x.place.spans(axes):  # It is summed outside, into its sharding.
                    unjoined[i] = total
                    continue
            total = rule.join(total, axes) if axes else total
            joined[i] = x.cast(rule.finish(total, jnp.ones(())))
        return joined, unjoined

    value, grads, stacks = _sum(call, params, None, reduce)
    for i, stack in stacks.items():
        total = placement.sum_replicas(stack, params[i].place, replicas.mapped)
        grads[i] = params[i].cast(total)
    placed = [
        x.place.put(grad) if isinstance(grad := grads[i], Array) else grad
        for i, x in enumerate(params)
    ]
    return value, parameters.tree(call, params, placed)


class Added(NamedTuple):
    """A call whose gradient has not crossed replicas.

    Where `axis_name` is an axis of the mesh, all but `value` have a leading axis with
    an entry for each replica.

    Attributes:
        value: As from `value_and_grad`, over all replicas.
        sums: For each leaf of argument 0: its sum, with the replica's gradient added
            times its weight. That is 1 for a summed loss, and a bad one adds nothing.
        grads: For each leaf that was differentiated and had no sum, its gradient.
        loss: The replica's own.
    """

    value: PyTree
    sums: list[Array | None]
    grads: list[Gradient | None]
    loss: Loss


def add_to(
    call: Call, params: Sequence[Parameter], sums: Sequence[Array | None]
) -> Added:
    """Adds a call's gradient to `sums`, a list like the leaves of argument 0.

    A sparse or `keep_max` leaf has no use for one: its gradient comes back.
    """
    # A batch that the replicas do not divide is run by all of them together.
    together = call.replicas.unbound != call.replicas.mapped
    window = {
        i: total
        for i, x in enumerate(params)
        if (total := sums[x.leaf]) is not None
        if not (x.sparse or x.keep_max or together)
    }

    def own_results(
        problem: Problem, totals: Totals
    ) -> tuple[None, tuple[dict[int, Array], dict[int, Gradient], Loss]]:
        if len(problem.terms) > 1:
            refuse_terms(len(problem.terms), "weight")
        tally, running = problem.tallies[0], totals.outputs[0]
        own, is_mean = tally.finish(running, ()), tally.like.rule == "mean"
        # One replica's bad weight has kept every replica's gradient out.
        total = mapped.psum(running.weight, problem.replica.axes)
        weight = arrays.nan_if(~jnp.isfinite(total), running.weight)
        loss = Loss(
            own.value if isinstance(own, Loss) else own, weight, tally.like.rule
        )

        def gradient(i: int, total: Total) -> Gradient:
            grad, divides = (
                problem.rules[i].finish(total, weight),
                not params[i].keep_max,
            )
            return params[i].cast(
                row_rules.divide(grad, weight) if is_mean and divides else grad
            )

        grads = {
            i: gradient(i, x) for i, x in enumerate(totals.grads) if i not in window
        }
        return None, ({i: totals.grads[i] for i in window}, grads, loss)

    value, _, (added, grads, loss) = _sum(call, params, window, own_results)
    if together:
        grads, loss = mesh.on_first_replica(call.replicas, (grads, loss))
    new = dict(enumerate(sums)) | {params[i].leaf: x for i, x in added.items()}
    grads = parameters.by_leaf(call, params, [*map(grads.get, range(len(params)))])
    return Added(value, list(new.values()), grads, loss)
