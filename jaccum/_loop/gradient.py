"""A loop's results and gradients: each replica's sums, and one reduction after them."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaccum._base import arrays, mapped
from jaccum._base.types import Axes, PyTree, Total
from jaccum._core import row_rules
from jaccum._core.loss import Loss, refuse_terms
from jaccum._loop import mesh, method, parameters, placement, state, summing
from jaccum._loop import tallies as _tallies
from jaccum._loop.backward import Targets
from jaccum._loop.empties import Totals
from jaccum._loop.loop import Loop
from jaccum._loop.method import Problem
from jaccum._loop.model import Replica
from jaccum._loop.parameters import Parameter
from jaccum._loop.penalties import Penalties
from jaccum._loop.prepare import prepare
from jaccum._loop.tallies import Tally, Values
from jaccum._rows.slices import Gradient

_Common = TypeVar("_Common")
_Own = TypeVar("_Own")


class Others(NamedTuple):
    """The positions of the inputs that get cotangents, beside the parameters."""

    shared: Sequence[int] = ()
    rows: Sequence[int] = ()


class Combined(NamedTuple):
    """What the microbatches have returned, and the cotangents of the `Others`."""

    loss: PyTree
    aux: PyTree
    state: list[Array]
    cotangents: list[Array]


def _sum(
    loop: Loop,
    params: Sequence[Parameter],
    others: Others,
    window: Mapping[int, Array] | None,
    reduce: Callable[[Problem, Totals], tuple[_Common, _Own]],
) -> tuple[Combined, _Common, _Own]:
    """Sums the gradients on each replica. Returns the results, and what `reduce` made.

    Args:
        loop: What to run.
        params: What to differentiate.
        others: What else to differentiate.
        window: For a call in a window, the sums that some parameters have so far.
        reduce: From a replica's totals, makes what all replicas agree on, and what each
            has of its own. `window` and the latter have a leading axis, if jaccum maps.
    """
    count = len(params)
    extras = (parameters.extra(i, loop.inputs.shared[i].dtype) for i in others.shared)
    params = [*params, *extras]
    positions = [x.position for x in params]
    tables = {x.position: x.name for x in params if x.sparse}
    maxima = {x.position for x in params if x.keep_max}
    prepared = prepare(
        loop, Targets(positions, tables, maxima, others.rows), {*positions}
    )
    if prepared.penalties:
        params.append(parameters.extra(len(prepared.inputs.shared) - 1, jnp.float32))
    keeper, types = state.keeper(loop, prepared.model), prepared.full.result

    def on_replica(
        replica: Replica, given: Mapping[int, Array]
    ) -> tuple[
        tuple[Values, list[Array], list[Array], _Common],
        tuple[Values, list[Array]],
        _Own,
    ]:
        replica = replica._replace(inputs=replica.model.with_casts(replica.inputs))
        plan, axes = replica.plan, loop.joined_axes
        tallies = [Tally.of(x, plan) for x in types.outputs]
        ways = [x.rule(i, prepared.passes, plan) for i, x in enumerate(params)]
        ways += [plan.along(plan.row_axes[i]) for i in others.rows]
        into = None if window is None else frozenset(given)
        problem = Problem(loop, prepared, replica, params, ways, tallies, keeper, into)
        how = method.choose(problem)
        sums = [
            given[i] if i in given else way.start(like)
            for i, (way, like) in enumerate(zip(ways, prepared.full.grads, strict=True))
        ]
        totals = summing.run(replica, prepared.passes, how, sums, tallies, keeper)
        if prepared.penalties:
            totals = _with_penalties(prepared.penalties, problem, totals)
        with jax.named_scope("jaccum.reduce"):
            common, own = reduce(problem, totals._replace(grads=totals.grads[:count]))
            values, own_values = _tallies.finish(tallies, totals.outputs, axes)
            new = keeper.finish(replica.inputs.state, totals.state, axes)
            shared = mapped.psum(totals.grads[count:][: len(others.shared)], axes)
        by_row = zip(ways[len(params) :], totals.grads[len(params) :], strict=True)
        rows = [way.finish(total, jnp.ones(())) for way, total in by_row]
        return (values, new, shared, common), (own_values, rows), own

    (values, new, shared, common), (own_values, rows), own = mesh.run(
        loop.replicas, prepared, on_replica, window or {}
    )
    loss, aux = types.with_values(values | own_values)
    return Combined(loss, aux, new, [*shared, *rows]), common, own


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


def sums_of(
    loop: Loop,
    params: Sequence[Parameter],
    others: Others = Others(),  # noqa: B008 - immutable.
) -> tuple[Combined, list[Gradient]]:
    """The results, and the gradients for `finish`.

    A dense sum is still each replica's own, where the caller has mapped over them.
    """
    replicas = loop.replicas

    def reduce(
        problem: Problem, totals: Totals
    ) -> tuple[dict[int, Gradient], dict[int, Array]]:
        joined, unjoined = {}, {}
        parts = zip(params, problem.rules, totals.grads, strict=False)
        for i, (x, rule, total) in enumerate(parts):
            axes = replicas.mapped if x.is_summed else replicas.axes
            if x.is_summed and x.place.spans(axes):  # It is summed into its sharding.
                unjoined[i] = total
            else:
                total = rule.join(total, axes) if axes else total
                joined[i] = rule.finish(total, jnp.ones(()))
        return joined, unjoined

    combined, grads, stacks = _sum(loop, params, others, None, reduce)
    for i, stack in stacks.items():
        grads[i] = placement.sum_replicas(stack, params[i].place, replicas.mapped)
    return combined, [grads[i] for i in range(len(params))]


@jax.named_scope("jaccum.reduce")
def finish(x: Parameter, total: Gradient, bound: Axes) -> Gradient:
    """Adds up the replicas' dense sums, and gives a gradient its dtype and place."""
    if not isinstance(total, Array):
        return x.cast(total)
    if x.is_summed:
        total = placement.reduce_scatter(total, x.place.spec, bound)
    return x.place.put(total.astype(x.grad_dtype))


class Added(NamedTuple):
    """Gradients that have not crossed replicas, by the parameter's number.

    Where `axis_name` is an axis of the mesh, all have a leading axis with an entry for
    each replica.

    Attributes:
        sums: A window's, with the replica's gradients added times their weight. That is
            1 for a summed loss, and a bad one adds nothing.
        grads: The gradients that had no sum. They are divided by that weight, unless it
            is 0.
        loss: The replica's own.
    """

    sums: dict[int, Array]
    grads: dict[int, Gradient]
    loss: Loss


def add_to(
    loop: Loop,
    params: Sequence[Parameter],
    sums: Mapping[int, Array],
    others: Others = Others(),  # noqa: B008 - immutable.
) -> tuple[Combined, Added]:
    """Adds the loop's gradients to the `sums` that some of the parameters have.

    A sparse or `keep_max` leaf has no use for one: its gradient comes back.
    """
    # A batch that the replicas do not divide is run by all of them together.
    together = loop.replicas.unbound != loop.replicas.mapped
    window = {i: x for i, x in sums.items() if params[i].is_summed and not together}

    def own_results(problem: Problem, totals: Totals) -> tuple[None, Added]:
        if len(problem.terms) > 1:
            refuse_terms(len(problem.terms), "weight")
        tally, running = problem.tallies[0], totals.outputs[0]
        own, is_mean = tally.finish(running, ()), tally.like.rule == "mean"
        # One replica's bad weight has kept every replica's gradient out.
        total = mapped.psum(running.weight, problem.replica.axes)
        weight = arrays.nan_if(~jnp.isfinite(total), running.weight)
        value = own.value if isinstance(own, Loss) else own

        def gradient(i: int, total: Total) -> Gradient:
            grad = problem.rules[i].finish(total, weight)
            divides = is_mean and not params[i].keep_max
            return params[i].cast(row_rules.divide(grad, weight) if divides else grad)

        rest = enumerate(totals.grads)
        return None, Added(
            {i: totals.grads[i] for i in window},
            {i: gradient(i, x) for i, x in rest if i not in window},
            Loss(value, weight, tally.like.rule),
        )

    combined, _, (added, grads, loss) = _sum(loop, params, others, window, own_results)
    if together:
        grads, loss = mesh.on_first_replica(loop.replicas, (grads, loss))
    return combined, Added({**sums, **added}, grads, loss)
